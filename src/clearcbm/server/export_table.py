"""The user's tables, merged into the one table that is exported."""

import io
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from clearcbm.data.column_mapping import REVIEW_TIME_COLUMN, ColumnMapping, decode_templates, get_scale_column_name
from clearcbm.data.column_values import get_missing_keys
from clearcbm.data.images.paths import PathResolver
from clearcbm.data.splits import SPLIT_BY_NAME, SPLIT_NAMES, TRAIN
from clearcbm.data.tables.cases import CASE_COLUMN
from clearcbm.data.tables.grid import Grid, open_grid, unescape_formula
from clearcbm.data.tables.model_tables import build_canonical_grid, build_canonical_header, build_canonical_mapping
from clearcbm.data.tables.reading import TableOptions
from clearcbm.data.tables.roles import REGION_COLUMN
from clearcbm.data.text import CHECK_MARKS, to_key
from clearcbm.server.case_identity import (
    CaseLocation,
    CaseSource,
    ContentIdCache,
    combine_content_ids,
    list_images,
    list_locations,
)
from clearcbm.server.event_store import LABEL_FIELD, is_decision_field
from clearcbm.server.field_schema import FieldSchema
from clearcbm.server.table_rows import Cells, Line, Row, SourceColumns
from clearcbm.utils.errors import InputError, format_list
from clearcbm.utils.files import write_csv_rows

VALUE_SEPARATOR = " | "


class TableSource(NamedTuple):
    """A table's path and the options for reading it."""

    path: Path
    root: Path  # the base directory of its relative image paths
    image: str | None = None
    region: str | None = None
    codebook: str | None = None
    case: str | None = None
    fill_down: Sequence[str] | None = None


class ExportTable:
    """The union of the user's tables. Reviews use canonical values, so a table with a codebook is translated."""

    def __init__(
        self,
        field_schema: FieldSchema,
        sources: Sequence[TableSource],
        content_ids: ContentIdCache,
        is_positional: bool = False,
    ) -> None:
        """Read `sources`. With `is_positional`, cases are feature rows, and the caller must fill `rows_by_content`."""
        self.field_schema = field_schema
        self.is_positional = is_positional
        self.rows: list[Row] = []
        self.rows_by_content: dict[str | CaseLocation, list[Row]] = {}  # keyed by location if the file is missing
        self.column_names: dict[str, str] = {}  # by column key
        self.mismatch_count = 0  # cells in which two tables differ for the same image
        self.sources_without_images: list[TableSource] = []
        self._content_ids = content_ids
        self._column_keys: dict[str, str] = {}
        self._line_positions = count()
        self._case_keys: set[str] = set()
        self._image_ids: set[str | None] = set()  # the content id of each image of each row

        model_mapping = field_schema.column_mapping
        image_column = next((source.image for source in sources if source.image), model_mapping.image)
        region_column = next((source.region for source in sources if source.region), model_mapping.region)
        case_column = next((source.case for source in sources if source.case), model_mapping.case)
        raw_mapping = replace(model_mapping, image=image_column, region=region_column, case=case_column)
        has_renamed_views = raw_mapping.views and decode_templates(image_column) != raw_mapping.views
        is_translated = bool(
            raw_mapping.requires_translation
            or any(source.codebook for source in sources)
            or has_renamed_views
            or (raw_mapping.views and region_column)
        )
        model_mapping = replace(model_mapping, region=region_column, case=case_column)
        self.column_mapping = mapping = build_canonical_mapping(model_mapping) if is_translated else raw_mapping
        self.source_columns = SourceColumns.from_mapping(mapping)
        self.add_columns([mapping.case or "", *(mapping.views or [mapping.image])])
        self.add_columns(map(self.get_column_name, field_schema.decision_fields))
        if is_translated:
            self.add_columns(build_canonical_header(model_mapping, field_schema.concept_schema))
        read_grid = self._read_translated_grid if is_translated else self._read_raw_grid
        grids = [(source, read_grid(source)) for source in sources]
        if not is_positional:  # an earlier export comes first, so that manual edits to it take precedence
            grids.sort(key=lambda pair: not pair[1].has_column(REVIEW_TIME_COLUMN))
        for source, grid in grids:
            self._add_grid(source, grid)
        self.add_columns([*field_schema.concept_schema.names, *mapping.covariates, REVIEW_TIME_COLUMN])

    @property
    def has_splits(self) -> bool:
        return bool(self.column_mapping.split) and self.has_column(self.column_mapping.split)

    def copy(self) -> "ExportTable":
        table = copy(self)
        row_copies = {id(row): copy(row) for row in self.rows}
        table.rows = list(row_copies.values())
        table.rows_by_content = {
            key: [row_copies[id(row)] for row in rows] for key, rows in self.rows_by_content.items()
        }
        table.column_names = dict(self.column_names)
        return table

    def has_column(self, column: str) -> bool:
        return to_key(column) in self.column_names

    def get_column_name(self, field: str) -> str:
        if field == LABEL_FIELD:
            return self.column_mapping.label
        if is_decision_field(field):
            return field.strip()
        model_columns = self.field_schema.column_mapping.covariates
        return dict(zip(model_columns, self.column_mapping.covariates, strict=True)).get(field, field)

    def get_cell(self, row: Row, column: str) -> str:
        if column not in self._column_keys:  # `to_key` is too slow to call for every cell
            self._column_keys[column] = to_key(column)
        return row.get(self._column_keys[column], "")

    def set_cell(self, row: Row, column: str, cell: str) -> None:
        """Set `column` of `row` to `cell`. A new column is added only for a non-empty `cell`."""
        if cell or self.has_column(column):
            self.add_columns([column])
            row[to_key(column)] = cell

    def get_field_value(self, row: Row, field: str) -> str:
        return self.field_schema.normalize_cell(field, self.get_cell(row, self.get_column_name(field)))

    def get_case_values(self, content_id: str, field: str) -> list[str]:
        """Return the distinct non-empty values of `field` in the rows of `content_id`."""
        values = (self.get_field_value(row, field) for row in self.rows_by_content.get(content_id, ()))
        return list(dict.fromkeys(filter(None, values)))

    def get_export_timestamp(self, content_id: str) -> str:
        """Return the latest review timestamp in the rows of `content_id`, or "" if none comes from an export."""
        rows = self.rows_by_content.get(content_id, ())
        return max((self.get_cell(row, REVIEW_TIME_COLUMN) for row in rows), default="")

    def get_split(self, row: Row) -> int:
        return SPLIT_BY_NAME.get(to_key(self.get_cell(row, self.column_mapping.split)), TRAIN)

    def get_held_out_split(self, content_id: str) -> str | None:
        """Return "test" if a row of `content_id` is in that split, else "val" if one is in that, else None."""
        split = max(map(self.get_split, self.rows_by_content.get(content_id, ())), default=TRAIN)
        return None if split == TRAIN else SPLIT_NAMES[split]

    def add_columns(self, names: Iterable[str]) -> None:
        for name in filter(None, names):
            self.column_names.setdefault(to_key(name), name)

    def contains_any_image(self, source: CaseSource) -> bool:
        """Return whether an image of `source` belongs to one of the rows."""
        return any(map(self._image_ids.__contains__, filter(None, self._list_image_ids(source))))

    def add_named_row(self, name: str) -> None:
        """Append a row for a row of features."""
        self._append_row([{self.source_columns.images[0]: name}], name)

    def add_case(self, content_id: str, source: CaseSource, case_name: str | None) -> Row:
        """Append a row with the paths of `source`, and no other cells."""
        mapping = self.column_mapping
        if not mapping.region and any(location.region for location in list_locations(source)):
            mapping = build_canonical_mapping(replace(mapping, region=REGION_COLUMN))
        self.add_columns(decode_templates(mapping.region or ""))
        columns = replace(self.source_columns, regions=SourceColumns.from_mapping(mapping).regions)
        row = self._append_row(columns.build_cells(source), case_name or content_id)
        self.rows_by_content.setdefault(content_id, []).append(row)
        self._image_ids.update(self._list_image_ids(source))
        return row

    def to_csv(self) -> str:
        graded_concepts = [concept for concept in self.field_schema.concept_schema.concepts if concept.range]
        scales = {get_scale_column_name(concept.name): " to ".join(concept.values) for concept in graded_concepts}
        self.add_columns(scales)
        scale_cells = {to_key(column): cell for column, cell in scales.items()}
        default_cells = {to_key(self.column_mapping.split): SPLIT_NAMES[TRAIN]}
        lines = sorted((line for row in self.rows for line in row.build_lines()), key=lambda line: line.position)
        rows = (default_cells | line.cells | scale_cells for line in lines)
        buffer = io.StringIO()
        write_csv_rows(buffer, [list(self.column_names.values())])
        write_csv_rows(buffer, ([row.get(key, "") for key in self.column_names] for row in rows))
        return buffer.getvalue()

    def _read_translated_grid(self, source: TableSource) -> Grid:
        schema = self.field_schema
        options = TableOptions(
            root=source.root,
            image=source.image,
            region=source.region,
            codebook=source.codebook,
            case=source.case,
            fill_down=source.fill_down,
        )
        return build_canonical_grid(
            schema.column_mapping, schema.concept_schema, source.path, not self.is_positional, **options
        )

    def _read_raw_grid(self, source: TableSource) -> Grid:
        """Read `source` unchanged, except that its case, image and region columns get this table's names."""
        model_mapping = self.field_schema.column_mapping
        default_image_columns = [model_mapping.image, ColumnMapping.image, self.column_mapping.image]
        image_columns = [source.image] if source.image else default_image_columns
        grid = open_grid(source.path, [*(model_mapping.views or image_columns), model_mapping.label])
        if case_column := self.column_mapping.case:
            case_columns = [source.case or model_mapping.case or case_column, CASE_COLUMN, case_column]
            grid = _rename_column(grid, case_columns, case_column)
        if model_mapping.views or (self.is_positional and not any(map(grid.has_column, image_columns))):
            return grid
        grid = _rename_column(grid, image_columns, self.column_mapping.image)
        if self.column_mapping.region and model_mapping.region and not self.is_positional:
            default_region_columns = [model_mapping.region, REGION_COLUMN, self.column_mapping.region]
            region_columns = [source.region] if source.region else default_region_columns
            grid = _rename_column(grid, region_columns, self.column_mapping.region)
        return grid

    def _add_grid(self, source: TableSource, grid: Grid) -> None:
        self.add_columns(grid.header)
        if self.is_positional:
            self.rows += map(Row, self._iter_case_lines(grid))
            return
        resolver = PathResolver(source.root)
        existing_keys = set(filter(None, self.rows_by_content))  # cases with no image have nothing in common
        has_images = False
        for lines in self._iter_case_lines(grid):
            bag = self.source_columns.resolve_paths(lines, resolver)
            image_ids = self._list_image_ids(bag)
            self._image_ids.update(image_ids)
            has_images |= any(image_ids)
            content_key = combine_content_ids(image_ids) or frozenset(list_locations(bag))
            if content_key in existing_keys:
                self._merge_row(Row(lines), self.rows_by_content[content_key][0])
            else:
                self.rows.append(self._rename_duplicate_case(Row(lines)))
                self.rows_by_content.setdefault(content_key, []).append(self.rows[-1])
        if not has_images:
            self.sources_without_images.append(source)

    def _iter_case_lines(self, grid: Grid) -> Iterator[list[Line]]:
        keys = [to_key(name) for name in grid.header]
        all_lines = [
            Line(next(self._line_positions), dict(zip(keys, map(unescape_formula, cells), strict=True)))
            for _, cells in grid.rows
        ]
        is_export = grid.has_column(REVIEW_TIME_COLUMN)
        for lines in self.source_columns.group_lines(all_lines):
            if not is_export:
                _apply_cell_conventions([line.cells for line in lines], self.column_mapping)
            yield lines

    def _list_image_ids(self, source: CaseSource) -> list[str | None]:
        return list(map(self._content_ids.get_content_id, list_images(source)))

    def _append_row(self, line_cells: Sequence[Cells], case_name: str) -> Row:
        row = Row([Line(next(self._line_positions), cells) for cells in line_cells])
        if self.source_columns.case:
            row[self.source_columns.case] = case_name
        self.rows.append(self._rename_duplicate_case(row))
        return row

    def _rename_duplicate_case(self, row: Row) -> Row:
        """Give `row` a case id that no earlier row has, since `fit` would otherwise combine two tables' patients."""
        if key := self.source_columns.case:
            names = chain([row[key]], (f"{row[key]} ({number})" for number in count(2)))
            row[key] = next(name for name in names if to_key(name) not in self._case_keys)
            self._case_keys.add(to_key(row[key]))
        return row

    def _merge_row(self, row: Row, target_row: Row) -> None:
        """Fill the empty cells of `target_row` from `row`, and write differing values to "_other" columns."""
        is_export = bool(self.get_cell(target_row, REVIEW_TIME_COLUMN))
        for field in self.field_schema.fields:
            column = self.get_column_name(field)
            target_value, value = self.get_field_value(target_row, field), self.get_field_value(row, field)
            original_cell = self.get_cell(target_row, get_original_column_name(column))
            replaced_values = original_cell.split(VALUE_SEPARATOR) if is_export else []
            if target_value and value and value not in (target_value, *replaced_values):
                self.mismatch_count += 1
                other_column = f"_other {column}"
                other_values = [*filter(None, self.get_cell(target_row, other_column).split(VALUE_SEPARATOR)), value]
                self.set_cell(target_row, other_column, VALUE_SEPARATOR.join(dict.fromkeys(other_values)))
        image_keys = {*self.source_columns.images, *self.source_columns.regions}
        target_row.fill_empty_cells(row, image_keys)


def get_original_column_name(column: str) -> str:
    """Return the export column that preserves the values of `column` that a reader replaced."""
    return f"_original {column}"


def _rename_column(grid: Grid, candidates: Sequence[str], new_name: str) -> Grid:
    """Rename the first of `candidates` in `grid` to `new_name`. Another column of that name gets a "_" prefix."""
    old_name = next(filter(grid.has_column, candidates), None)
    if old_name is None:
        raise InputError(f"{grid.name} has no column {candidates[0]!r}. Its columns are {format_list(grid.header, 30)}")
    new_names = {to_key(new_name): f"_{new_name}", to_key(old_name): new_name}
    return replace(grid, header=[new_names.get(to_key(column), column) for column in grid.header])


def _apply_cell_conventions(lines: Sequence[Cells], mapping: ColumnMapping) -> None:
    """Expand check marks, empty cells and missing-value codes, so that an empty exported cell always means missing.

    `lines` are those of one case, and are changed in place.
    """
    for key in lines[0].keys() & map(to_key, (*mapping.blank_absent, *mapping.blank_unknown)):
        is_absent = mapping.get_empty_cell_meaning(key) == "absent" and not any(cells[key].strip() for cells in lines)
        for cells in lines:
            cells[key] = "no" if is_absent else "yes" if to_key(cells[key]) in CHECK_MARKS else cells[key].strip()
    for cells in lines if mapping.unknown else ():
        cells.update({key: "" for key, cell in cells.items() if to_key(cell) in get_missing_keys(key, mapping.unknown)})
