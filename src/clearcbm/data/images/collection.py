"""The images of a table's rows: files or in-memory images, with their regions."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clearcbm.data.images.decoding import read_image_size
from clearcbm.data.images.paths import PathResolver
from clearcbm.data.images.regions import ImageRegion, Region, Source, parse_box
from clearcbm.data.images.source import LazyImage, UnreadableImageError
from clearcbm.utils.arrays import IntArray
from clearcbm.utils.errors import format_list

EMPTY_CELL_NAME = "<empty cell>"
MIN_SAMPLED_BOXES = 8
MAX_SAMPLED_BOXES = 32
MAX_MEAN_CENTER = 0.48  # as a fraction of the image's size. The corners of a centered lesion give 0.5


class SourceSelection(NamedTuple):
    """The images of `row_count` selected rows. Each array has one entry for each image."""

    indices: IntArray  # into `ImageCollection.flatten()`
    row_positions: IntArray  # into the selected rows
    slots: IntArray  # see `data.bags`
    row_count: int


@dataclass(frozen=True, eq=False)
class ImageCollection:
    """One image for each row of a table, and optionally one region. Each path is resolved once, on first use."""

    names: tuple[str, ...]  # each row's image cell: a path, a key of `in_memory_images`, or "" for none
    row_numbers: IntArray
    resolver: PathResolver
    region_cells: tuple[str, ...] | None = None  # each row's box, mask path or key of `in_memory_images`, or ""
    in_memory_images: Mapping[str, LazyImage] = field(default_factory=dict, repr=False)
    _path_by_cell: dict[str, Path] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def root(self) -> Path:
        """The directory that relative paths start from."""
        return self.resolver.root

    @property
    def has_regions(self) -> bool:
        return self.region_cells is not None

    @property
    def has_bags(self) -> bool:
        """Whether a row can have several images."""
        return self.flatten() is not self

    @cached_property
    def whole_images(self) -> list[Path | LazyImage]:
        """Each row's image, without its region. A cell that matches no single file gives `root / cell`."""
        return list(map(self._resolve_image, self.names))

    @cached_property
    def sources(self) -> Sequence[Source]:
        """Each row's input to the decoder: its image, paired with its region if the table has regions."""
        if self.region_cells is None:
            return self.whole_images
        regions = map(self._resolve_region, self.region_cells)
        return list(map(ImageRegion, self.whole_images, regions, self.row_numbers.tolist()))

    @cached_property
    def has_top_left_boxes(self) -> bool:
        """Whether a sample of the boxes, read as corners, are all centered in their images' top left quarter.

        That always holds for (left, top, width, height), since left + width is at most the image's width. True corners
        refute it within a few images, so few are opened.
        """
        boxes = map(parse_box, self.region_cells or ())
        index_by_box = {box: index for index, box in enumerate(boxes) if box and len(box) == 4}
        if len(index_by_box) < MIN_SAMPLED_BOXES:
            return False
        centers = []
        for box, index in list(index_by_box.items())[:: max(len(index_by_box) // MAX_SAMPLED_BOXES, 1)]:
            try:
                image_size = np.array(read_image_size(self.whole_images[index]))
            except UnreadableImageError:
                continue  # reported with the other unreadable images
            corner_sums = np.add(box[:2], box[2:])
            if (corner_sums > image_size + 1).any():  # allows 1 pixel of rounding
                return False
            centers.append(corner_sums / 2 / image_size)
        return len(centers) >= MIN_SAMPLED_BOXES and bool(np.mean(centers) <= MAX_MEAN_CENTER)

    def flatten(self) -> "ImageCollection":
        """Return a collection with one entry for each image. It differs only if a row can have several."""
        return self

    def select_sources(self, rows: IntArray) -> SourceSelection:
        return SourceSelection(rows, np.arange(len(rows)), np.zeros(len(rows), dtype=np.int64), len(rows))

    def select_images(self, indices: IntArray) -> "ImageCollection":
        """Return the entries `indices` of a flat collection."""
        names = tuple(self.names[index] for index in indices)
        region_cells = self.region_cells and tuple(self.region_cells[index] for index in indices)
        return replace(self, names=names, row_numbers=self.row_numbers[indices], region_cells=region_cells)

    def get_feature_layouts(self) -> dict[int, IntArray]:
        """Return {a valid number of rows of features: each image's row, or -1 if it has none}."""
        return {len(self): np.arange(len(self))}

    def name_by_row_numbers(self) -> "ImageCollection":
        """Return a copy with names such as "row 7", for a table that has features and no image column."""
        return replace(self, names=tuple(f"row {number}" for number in self.row_numbers))

    def remove_regions(self) -> "ImageCollection":
        return replace(self, region_cells=None)

    def find_path_errors(self, indices: IntArray) -> dict[int, str]:
        """Return {index: error} for those of the rows `indices` whose image or mask matches no single file."""
        errors = {}
        for index in indices.tolist():
            error = self._find_image_error(self.names[index])
            if error is None and self.region_cells is not None:
                error = self._find_region_error(self.region_cells[index])
            if error is not None:
                errors[index] = error
        return errors

    def _find_matches(self, cell: str) -> list[Path]:
        """Return the files that match `cell`. Only a unique match is cached, since the user may add a missing file."""
        if cell in self._path_by_cell:
            return [self._path_by_cell[cell]]
        matches = self.resolver.find_matches(cell)
        if len(matches) == 1:
            self._path_by_cell[cell] = matches[0]
        return matches

    def _resolve_image(self, cell: str) -> Path | LazyImage:
        if not cell:
            return self.root / EMPTY_CELL_NAME  # `root` itself could be read as a DICOM series
        return self.in_memory_images.get(cell) or self.resolver.select_match(cell, self._find_matches(cell))

    def _resolve_region(self, cell: str) -> Region | None:
        return (parse_box(cell) or self._resolve_image(cell)) if cell else None

    def _find_image_error(self, cell: str) -> str | None:
        if cell in self.in_memory_images:
            return None
        matches = self._find_matches(cell)
        if len(matches) > 1:
            return f"it could be {format_list((os.path.relpath(path, self.root) for path in matches), 4)}"
        if not matches:
            return "no such file" if cell else "the image cell is empty"
        return None

    def _find_region_error(self, cell: str) -> str | None:
        if not cell:
            return "the region cell is empty"
        if cell in self.in_memory_images or parse_box(cell):
            return None
        matches = self._find_matches(cell)
        if len(matches) > 1:
            return f"the mask {cell} could be {format_list(path.name for path in matches)}"
        return None if matches else f'the region {cell!r} is neither a file nor a box "left top right bottom"'
