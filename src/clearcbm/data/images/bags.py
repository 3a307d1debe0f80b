"""A case's several images as one source, and the images of a table whose rows are such cases."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from clearcbm.data.images.collection import ImageCollection, SourceSelection
from clearcbm.data.images.regions import ImageRegion
from clearcbm.data.text import find_name_index, is_missing_value
from clearcbm.utils.arrays import IntArray, concatenate_ranges

MAX_CASE_IMAGES = 1000


@dataclass(frozen=True, eq=False)
class ImageBag:
    """The images of one case. It is accepted wherever a prediction takes one image."""

    sources: tuple[Any, ...]  # each is unvalidated until it is decoded
    names: tuple[str | None, ...]  # None for an in-memory image that is not in a table
    slots: tuple[int, ...] | None = None  # each image's fixed view, or None if the images are unordered
    case_id: str | None = None

    @classmethod
    def from_views(cls, views: Sequence[str], sources: Mapping[str, Any]) -> "ImageBag":
        """Create a case from {one of `views`: its image}. A view is missing if it is omitted, None, NaN or ''."""
        source_by_slot = {find_name_index(name, views, "view"): source for name, source in sources.items()}
        slots = tuple(slot for slot in sorted(source_by_slot) if not _is_empty_cell(source_by_slot[slot]))
        images = [source_by_slot[slot] for slot in slots]
        whole_images = (image.image if isinstance(image, ImageRegion) else image for image in images)
        names = tuple(str(image) if isinstance(image, str | Path) else None for image in whole_images)
        return cls(tuple(Path(image) if isinstance(image, str) else image for image in images), names, slots)


def _is_empty_cell(image: object) -> bool:
    return (isinstance(image, str) or not isinstance(image, Sized | ImageRegion)) and is_missing_value(image)


@dataclass(frozen=True, eq=False, kw_only=True)
class BagCollection(ImageCollection):
    """Several images for each row. The inherited fields describe each row's first image."""

    members: ImageCollection  # every image, with those of one row adjacent
    offsets: IntArray  # (rows + 1,), into `members`
    slots: IntArray | None  # of each member, or None if the images are unordered
    ids: tuple[str, ...] | None  # each row's case id
    # {a valid number of rows of features: the row of each member}
    feature_layouts: dict[int, IntArray]

    @classmethod
    def from_members(
        cls,
        members: ImageCollection,
        offsets: IntArray,
        slots: IntArray | None,
        ids: tuple[str, ...] | None,
        feature_layouts: dict[int, IntArray],
    ) -> "BagCollection":
        """Group `members` into rows. Every row needs a member, which has an empty name if the row has no image."""
        first_members = members.select_images(offsets[:-1])
        return cls(
            first_members.names,
            first_members.row_numbers,
            members.resolver,
            first_members.region_cells,
            members.in_memory_images,
            members=members,
            offsets=offsets,
            slots=slots,
            ids=ids,
            feature_layouts=feature_layouts,
        )

    @cached_property
    def sources(self) -> Sequence[Any]:
        """Each row's `ImageBag`."""
        return self.build_bags(self.members.sources)

    def build_bags(self, member_sources: Sequence[Any]) -> list[ImageBag]:
        """Group `member_sources`, one for each of `members`, into each row's bag."""
        return [
            ImageBag(
                sources=tuple(member_sources[start:end]),
                names=self.members.names[start:end],
                slots=None if self.slots is None else tuple(self.slots[start:end].tolist()),
                case_id=self.ids[row] if self.ids else None,
            )
            for row, (start, end) in enumerate(pairwise(self.offsets.tolist()))
        ]

    def flatten(self) -> ImageCollection:
        return self.members

    def select_sources(self, rows: IntArray) -> SourceSelection:
        sizes = np.diff(self.offsets)[rows]
        indices = concatenate_ranges(self.offsets[rows], sizes)
        slots = np.zeros_like(indices) if self.slots is None else self.slots[indices]
        return SourceSelection(indices, np.repeat(np.arange(len(rows)), sizes), slots, len(rows))

    def get_feature_layouts(self) -> dict[int, IntArray]:
        return self.feature_layouts

    def name_by_row_numbers(self) -> ImageCollection:
        return replace(self, names=super().name_by_row_numbers().names, members=self.members.name_by_row_numbers())

    def remove_regions(self) -> ImageCollection:
        return replace(self, region_cells=None, members=self.members.remove_regions())

    def find_path_errors(self, indices: IntArray) -> dict[int, str]:
        """Return {index: the error of its first such image} for those of the rows `indices` that have one."""
        selection = self.select_sources(indices)
        row_by_member = dict(zip(selection.indices.tolist(), indices[selection.row_positions].tolist(), strict=True))
        errors = self.members.find_path_errors(selection.indices)
        return {row_by_member[index]: error for index, error in reversed(errors.items())}
