"""A table's cases as rows. A case may span several lines of the file, with one image on each, or one for each view."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from clearcbm.data.column_mapping import ColumnMapping, decode_templates
from clearcbm.data.images.bags import ImageBag
from clearcbm.data.images.paths import PathResolver
from clearcbm.data.text import MISSING_MARKERS, to_key
from clearcbm.server.case_identity import CaseSource, ImageLocation, list_images, list_slots

Cells: TypeAlias = dict[str, str]  # by column key


class Line(NamedTuple):
    """One line of a table."""

    position: int  # the sort key of the export's lines
    cells: Cells


class Row(dict[str, str]):
    """The cells of one case by column key: in each column, the first one of its `lines` that is not empty.

    A changed cell applies to all the lines, so that they never conflict. The others stay on their own lines.
    """

    def __init__(self, lines: Sequence[Line]) -> None:
        super().__init__(lines[0].cells)
        for line in lines[1:]:
            self.update(
                {key: cell for key, cell in line.cells.items() if cell.strip() and not self.get(key, "").strip()}
            )
        self.lines = lines
        self._initial_cells = dict(self)

    def build_lines(self) -> list[Line]:
        """Return the lines with the changed cells applied."""
        changes = {key: cell for key, cell in self.items() if cell != self._initial_cells.get(key)}
        return [Line(position, cells | changes) for position, cells in self.lines]

    def fill_empty_cells(self, other: "Row", image_keys: Collection[str]) -> None:
        """Copy cells from `other`, which is the same case in another table, except those of `image_keys`.

        A column that varies within the case describes an image, so it is copied between lines with equal `image_keys`.
        """
        varying_keys = {key for line in other.lines for key, cell in line.cells.items() if cell not in ("", other[key])}
        for key in other.keys() - varying_keys - set(image_keys):
            if not self.get(key, "").strip():
                self[key] = other[key]
        cells_by_image = {tuple(map(cells.get, image_keys)): cells for _, cells in other.lines}
        for _, cells in self.lines:
            other_cells = cells_by_image.get(tuple(map(cells.get, image_keys)), {})
            cells.update({key: other_cells[key] for key in varying_keys & other_cells.keys() if not cells.get(key)})


@dataclass(frozen=True)
class SourceColumns:
    """The keys of the columns that locate a case's images. `images` and `regions` have one for each fixed view."""

    images: tuple[str, ...]
    regions: tuple[str, ...]  # empty if whole images are used
    case: str | None

    @classmethod
    def from_mapping(cls, mapping: ColumnMapping) -> "SourceColumns":
        return cls(
            images=tuple(map(to_key, mapping.views or [mapping.image])),
            regions=tuple(map(to_key, decode_templates(mapping.region))) if mapping.region else (),
            case=mapping.case and to_key(mapping.case),
        )

    @property
    def has_views(self) -> bool:
        return len(self.images) > 1

    def group_lines(self, lines: Sequence[Line]) -> list[list[Line]]:
        """Return the lines of each case, in the order of their first lines."""
        groups: dict[object, list[Line]] = {}
        for line in lines:
            case_key = self.case and to_key(line.cells.get(self.case, ""))
            groups.setdefault(case_key or line.position, []).append(line)
        return list(groups.values())

    def resolve_paths(self, lines: Sequence[Line], resolver: PathResolver) -> ImageBag:
        """Make the paths in `lines` absolute, and return their images."""
        sources = []
        for cells, slot in self._iter_images(lines):
            sources.append(self._get_location(cells, slot).to_source(resolver, bool(self.regions)))
            self._set_location(cells, slot, ImageLocation.from_source(sources[-1]))
        return ImageBag(tuple(sources), (None,) * len(sources))

    def list_image_paths(self, lines: Sequence[Line]) -> list[str]:
        return [self._get_location(cells, slot).image for cells, slot in self._iter_images(lines)]

    def replace_paths(self, lines: Sequence[Line], new_locations: Mapping[ImageLocation, ImageLocation]) -> None:
        """Replace each location in `lines` by its value in `new_locations`."""
        for cells, slot in self._iter_images(lines):
            self._set_location(cells, slot, new_locations[self._get_location(cells, slot)])

    def build_cells(self, source: CaseSource) -> list[Cells]:
        """Return the image and region cells of each line of a new case."""
        images = list_images(source)
        lines: list[Cells] = [{} for _ in images] if self.case else [{}]
        for index, (image, slot) in enumerate(zip(images, list_slots(source), strict=True)):
            self._set_location(lines[index if self.case else 0], slot, ImageLocation.from_source(image))
        return lines

    def _iter_images(self, lines: Sequence[Line]) -> Iterator[tuple[Cells, int]]:
        """Yield (cells, slot) for each image cell that is filled."""
        missing_keys = {"", *MISSING_MARKERS} if self.has_views or self.case else {""}
        for _, cells in lines:
            for slot, key in enumerate(self.images):
                if cells.get(key, "").strip().casefold() not in missing_keys:
                    yield cells, slot

    def _get_location(self, cells: Cells, slot: int) -> ImageLocation:
        region = cells.get(self.regions[slot], "") if self.regions else ""
        return ImageLocation(cells[self.images[slot]].strip(), region.strip())

    def _set_location(self, cells: Cells, slot: int, location: ImageLocation) -> None:
        cells[self.images[slot]] = location.image
        if self.regions:
            cells[self.regions[slot]] = location.region
