"""The record of where a case's files are, so that it can be exported, or served as an upload, after a restart."""

import os
from pathlib import Path

from clearcbm.data.column_mapping import ColumnMapping
from clearcbm.data.images.bags import ImageBag
from clearcbm.data.images.paths import PathResolver
from clearcbm.data.text import escape_surrogates
from clearcbm.server.case_identity import CaseSource, ImageLocation, list_locations, list_slots
from clearcbm.server.event_store import EventStore, StoredBag, StoredImage


class SourceStore:
    """Converts between sources and an event store's rows. An upload's paths are relative, so the store can be moved."""

    def __init__(
        self, event_store: EventStore, upload_directory: Path, column_mapping: ColumnMapping, has_optional_regions: bool
    ) -> None:
        self._event_store = event_store
        self._upload_directory = upload_directory
        self._column_mapping = column_mapping
        self._has_optional_regions = has_optional_regions

    def save_source(self, content_id: str, source: CaseSource) -> None:
        """Store all of `source` but the path of a single image, which its events or its upload hold."""
        prefix = f"{self._upload_directory.resolve()}{os.sep}"
        locations = [
            ImageLocation(*(escape_surrogates(cell.removeprefix(prefix)) for cell in location))
            for location in list_locations(source)
        ]
        if isinstance(source, ImageBag):
            images = [
                StoredImage(location.image, location.region, slot, name or "")
                for location, slot, name in zip(locations, list_slots(source), source.names, strict=True)
            ]
            self._event_store.set_bag(
                content_id, StoredBag(source.case_id and escape_surrogates(source.case_id), images)
            )
        elif locations[0].region:
            self._event_store.set_region(content_id, locations[0].region)

    def load_source(self, content_id: str, image_path: Path, name: str) -> CaseSource | None:
        """Return the source of `content_id`, whose first image is `image_path` and is called `name`.

        Return None if it does not suit the column mapping: one store can serve several kinds of model.
        """
        mapping = self._column_mapping
        single_image = StoredImage(str(image_path), self._event_store.get_region(content_id), 0, name)
        case_name, images = self._event_store.get_bag(content_id) or StoredBag(None, [single_image])
        slots = tuple(image.view for image in images)
        has_repeated_slots = len(set(slots)) < len(slots)
        if max(slots) >= max(len(mapping.views), 1) or (has_repeated_slots and not mapping.case):
            return None
        if not self._has_optional_regions and any(bool(image.region) != bool(mapping.region) for image in images):
            return None
        resolver = PathResolver(self._upload_directory)
        sources = tuple(
            ImageLocation(item.image, item.region).to_source(resolver, bool(item.region)) for item in images
        )
        if not mapping.has_bags:
            return sources[0]
        return ImageBag(sources, tuple(image.name for image in images), slots if mapping.views else None, case_name)
