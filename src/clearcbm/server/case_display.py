"""The images that a reader pages through for one case: pictures, a clip's frames, volumes and their sections."""

import threading
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Literal

from clearcbm.data.images.bags import ImageBag
from clearcbm.data.images.regions import Source, get_whole_image
from clearcbm.data.text import escape_surrogates
from clearcbm.data.volumes.reading import is_stack
from clearcbm.encoders.preprocessing import Preprocessing
from clearcbm.server.case_identity import list_images, list_slots
from clearcbm.server.service import ReviewService
from clearcbm.utils.arrays import Array
from clearcbm.utils.errors import InputError

if TYPE_CHECKING:
    from clearcbm.data.volumes.display import DisplayVolume

MAX_VOLUME_SIZE = 512  # voxels along each axis
MAX_CACHED_STACKS = 2
MAX_CACHED_LISTS = 64


@dataclass(frozen=True)
class DisplayImage:
    """One item of /api/cases/ID/images. The field names are its JSON keys."""

    label: str  # unique within the case
    name: str  # of its file
    source: int  # the index of that file among the case's images
    view: str | None  # the name of its fixed view
    frame: int | None = 0  # the index of its instance within that file. None for a whole volume
    kind: Literal["picture", "volume"] = "picture"
    plane: str | None = None  # of a volume's section


class CaseDisplay:
    """Loads the images of a service's cases. It caches recently used volumes and clips, which are slow to decode."""

    def __init__(self, service: ReviewService, preprocessing: Preprocessing) -> None:
        self._service = service
        self.preprocessing = preprocessing
        self._decoder = preprocessing.create_instance_decoder()
        self._lock = threading.RLock()  # concurrent requests for one stack decode it once
        self._list_cached_images = lru_cache(MAX_CACHED_LISTS)(self._build_image_list)
        self._load_cached_volume = lru_cache(MAX_CACHED_STACKS)(self._read_volume)
        self._load_cached_frames = lru_cache(MAX_CACHED_STACKS)(self._read_frames)

    def list_images(self, case_id: str) -> list[DisplayImage]:
        with self._lock:
            return self._list_cached_images(case_id)

    def get_image(self, case_id: str, index: int) -> DisplayImage:
        images = self.list_images(case_id)
        if index >= len(images):
            raise InputError(f"`index` must be under {len(images)}, the number of images of case {case_id}")
        return images[index]

    def load_picture(self, case_id: str, index: int) -> Source:
        """Return image `index` as a source for the decoder of pictures. For a volume, it is the first section."""
        image = self.get_image(case_id, index)
        if self._is_stack(case_id, image.source):
            with self._lock:
                return self._load_cached_frames(case_id, image.source)[image.frame or 0]
        return self._service.load_image_source(case_id, image.source)

    def load_volume(self, case_id: str, index: int) -> "DisplayVolume":
        image = self.get_image(case_id, index)
        if image.kind != "volume":
            raise InputError(f"image {index} of case {case_id} is not a volume")
        with self._lock:
            return self._load_cached_volume(case_id, image.source)

    def load_slice(self, case_id: str, index: int, axis: int, position: int) -> tuple[Array, Array | None]:
        """Return a slice of the volume that is image `index`. See `DisplayVolume.resample_slice`."""
        volume = self.load_volume(case_id, index)
        if position >= (slice_count := volume.size[2 - axis]):
            raise InputError(f"`position` must be under {slice_count} along `axis` {axis}")
        with self._lock:  # ITK's filters modify their input's pipeline state
            return volume.resample_slice(axis, position)

    def _build_image_list(self, case_id: str) -> list[DisplayImage]:
        entry = self._service.entries[case_id]
        assert entry.source is not None
        names = entry.source.names if isinstance(entry.source, ImageBag) else (entry.name,)
        views = self._service.field_schema.column_mapping.views
        slots = list_slots(entry.source)
        images = []
        for index, (name, slot) in enumerate(zip(names, slots, strict=True)):
            view = views[slot] if views else None
            label = f"{view or 'image'} {index + 1}" if slots.count(slot) > 1 else view or ""
            image = DisplayImage(label, escape_surrogates(PureWindowsPath(name or "").name), index, view)
            images += self._expand_stack(case_id, image) if self._is_stack(case_id, index) else [image]
        return images

    def _is_stack(self, case_id: str, source_index: int) -> bool:
        source = self._service.entries[case_id].source
        assert source is not None
        return self.preprocessing.reads_stacks and is_stack(get_whole_image(list_images(source)[source_index]))

    def _expand_stack(self, case_id: str, image: DisplayImage) -> list[DisplayImage]:
        """Return a clip's frames, or a volume followed by the sections that a model receives."""
        prefix = f"{image.label}, " if image.label else ""
        if self.preprocessing.volumes is None:
            frame_count = len(self._load_cached_frames(case_id, image.source))
            return [replace(image, label=f"{prefix}frame {index + 1}", frame=index) for index in range(frame_count)]
        sections = self._load_cached_volume(case_id, image.source).sections if self._service.has_model else []
        return [replace(image, label=f"{prefix}volume", frame=None, kind="volume")] + [
            replace(image, label=prefix + section.name, frame=index, plane=section.plane)
            for index, section in enumerate(sections)
        ]

    def _read_volume(self, case_id: str, source_index: int) -> "DisplayVolume":
        from clearcbm.data.volumes.display import load_display_volume  # imports SimpleITK, which is optional

        source = self._service.load_image_source(case_id, source_index)
        return load_display_volume(source, self._decoder, MAX_VOLUME_SIZE)

    def _read_frames(self, case_id: str, source_index: int) -> list[Source]:
        source = self._service.load_image_source(case_id, source_index)
        if self.preprocessing.volumes is not None:
            return list(self._decoder.decode_instances(source).pixels[..., 0])  # the others are projections
        return self._decoder.read_frames(source)
