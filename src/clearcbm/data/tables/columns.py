"""Dictionary-encoded columns, and the table of raw columns before any role is assigned."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

import numpy as np

from clearcbm.data.column_mapping import REVIEW_TIME_COLUMN
from clearcbm.data.column_values import get_missing_keys
from clearcbm.data.images.source import LazyImage
from clearcbm.data.schema import MISSING
from clearcbm.data.tables.grid import Grid, unescape_formula
from clearcbm.data.text import normalize_text, to_key
from clearcbm.utils.arrays import BoolArray, IntArray, iter_batches
from clearcbm.utils.errors import InputError, format_list

BATCH_ROWS = 1024


@dataclass(frozen=True)
class Column:
    """A dictionary-encoded column. `codes` has shape (rows,) and indexes `values`, with MISSING for a missing cell."""

    name: str
    values: tuple[str, ...]
    codes: IntArray

    @property
    def is_filled(self) -> BoolArray:
        return self.codes != MISSING

    @property
    def value_counts(self) -> IntArray:
        """The row count of each of `values`."""
        return np.bincount(self.codes[self.is_filled], minlength=len(self.values))

    @property
    def value_keys(self) -> set[str]:
        return set(map(to_key, self.values))

    def cells(self) -> list[str]:
        """Return each row's text, with "" for a missing cell."""
        values = (*self.values, "")  # MISSING is -1, so it selects the last item
        return [values[code] for code in self.codes.tolist()]

    def map_codes(self, codes: Collection[int], missing_code: int = MISSING) -> IntArray:
        """Return each row's new code, where `codes` has one new code for each of `values`."""
        return np.array([*codes, missing_code], dtype=np.int32)[self.codes]

    def match_keys(self, keys: Set[str]) -> BoolArray:
        """Return the mask of rows whose value's key is in `keys`. The key of a missing cell is the empty string."""
        return self.map_codes([to_key(value) in keys for value in self.values], missing_code="" in keys).astype(bool)

    def replace_values(self, name: str, values: Sequence[str]) -> "Column":
        """Return a normalized copy with a new `name` and new `values`. An empty value becomes missing."""
        return Column(name, tuple(values), self.codes).normalize_values()

    def clear_values(self, keys: Set[str]) -> "Column":
        """Return a copy in which the values with these `keys` are empty. The other values are not normalized."""
        return Column(self.name, tuple("" if to_key(value) in keys else value for value in self.values), self.codes)

    def fill_down(self) -> "Column":
        """Return a copy in which each missing cell has the nearest preceding value."""
        source_rows = np.maximum.accumulate(np.where(self.is_filled, np.arange(len(self.codes)), 0))
        return Column(self.name, self.values, self.codes[source_rows])

    def normalize_values(self, unknown: Collection[str] = ()) -> "Column":
        """Return a copy with one value per key, sorted by key, in which empty and `unknown` values are missing.

        Values that have the same key are merged under their most frequent spelling.
        """
        keys = [to_key(value) for value in self.values]
        missing_keys = {"", *get_missing_keys(self.name, tuple(unknown))}
        spelling_counts: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        for key, value, row_count in zip(keys, self.values, self.value_counts.tolist(), strict=True):
            if row_count and key not in missing_keys:
                spelling_counts[key][normalize_text(value)] += row_count
        code_by_key = {key: code for code, key in enumerate(sorted(spelling_counts))}
        return Column(
            name=self.name,
            values=tuple(_find_most_frequent(spelling_counts[key]) for key in code_by_key),
            codes=self.map_codes([code_by_key.get(key, MISSING) for key in keys]),
        )


def _find_most_frequent(counts: dict[str, int]) -> str:
    """Return the spelling with the highest count. Ties are broken by sort order, so row order has no effect."""
    return max(counts, key=lambda spelling: (counts[spelling], spelling))


@dataclass(frozen=True)
class RawTable:
    """A table's columns with their cell text as read, before normalization."""

    name: str
    header: Sequence[str]  # of the whole table, even if `columns` is a subset
    columns: Sequence[Column]
    row_numbers: IntArray  # 1-based, as a spreadsheet shows them
    warnings: tuple[str, ...] = ()  # about the file, such as its hidden rows
    in_memory_images: Mapping[str, LazyImage] = field(default_factory=dict, repr=False)  # by their cells' text
    # In a table of merged cases, {column key: error} for the columns whose cells differ within a case.
    conflicts: Mapping[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.row_numbers)

    @cached_property
    def is_review_export(self) -> bool:
        return to_key(REVIEW_TIME_COLUMN) in map(to_key, self.header)

    def find_column(self, name: str) -> Column | None:
        return self._columns_by_key.get(to_key(name))

    def require_column(self, name: str, hint: str) -> Column:
        """Return the column `name`, or raise an InputError whose message ends with `hint`."""
        column = self.find_column(name)
        if column is None:
            raise self.build_missing_column_error(name, hint)
        return column

    def reject_conflicts(self, names: Iterable[str]) -> None:
        """Raise an InputError if the cells of any of the columns `names` differ within a case."""
        keys = filter(self.conflicts.__contains__, dict.fromkeys(map(to_key, names)))
        if errors := [f"{self.name}: {self.conflicts[key]}" for key in keys]:
            raise InputError("\n".join(errors))

    def build_missing_column_error(self, name: str, hint: str) -> InputError:
        names = format_list(filter(None, self.header), 30)
        return InputError(f"{self.name} has no column {name!r}. Its columns are {names}. {hint}")

    def rejoin_names(self, fragments: Sequence[str], keep_repeats: bool = False) -> tuple[str, ...]:
        """Restore the column names that contain commas, in the `fragments` of a comma-separated list."""
        name_by_keys = {_split_name_keys(name): name for name in self.header if "," in name}
        names = []
        remaining = list(fragments)
        while remaining:
            keys = tuple(map(to_key, remaining))
            length = max((len(prefix) for prefix in name_by_keys if keys[: len(prefix)] == prefix), default=0)
            names.append(name_by_keys[keys[:length]] if length else remaining[0])
            del remaining[: length or 1]
        return tuple(names if keep_repeats else dict.fromkeys(names))

    def format_rows(self, mask: BoolArray) -> str:
        """Format the row numbers that `mask` selects, as "row 7" or "rows 7, 9"."""
        row_numbers = self.row_numbers[mask].tolist()
        return f"{'row' if len(row_numbers) == 1 else 'rows'} {format_list(row_numbers)}"

    def format_rows_with_values(self, column: Column, values: Sequence[str]) -> str:
        codes = [code for code, value in enumerate(column.values) if value in values]
        return self.format_rows(np.isin(column.codes, codes))

    @cached_property
    def _columns_by_key(self) -> dict[str, Column]:
        return {to_key(column.name): column for column in self.columns if column.name}


def _split_name_keys(name: str) -> tuple[str, ...]:
    return tuple(filter(None, map(to_key, name.split(","))))


class _ColumnEncoder:
    """Dictionary-encodes the cells of one column, with codes in order of first occurrence."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._code_by_cell: dict[str, int] = defaultdict(count().__next__)
        self._code_batches: list[IntArray] = []

    def add_cells(self, cells: Collection[str]) -> None:
        codes = map(self._code_by_cell.__getitem__, cells)  # executes no Python bytecode per cell
        self._code_batches.append(np.fromiter(codes, np.int32, len(cells)))

    def build_column(self) -> Column:
        values = tuple(unescape_formula(cell).strip() for cell in self._code_by_cell)
        return Column(self._name, values, np.concatenate(self._code_batches))


def read_columns(grid: Grid) -> tuple[list[Column], IntArray]:
    """Consume `grid`, and return its raw columns and its row numbers."""
    encoders = [_ColumnEncoder(name) for name in grid.header]
    row_numbers: list[int] = []
    for batch in iter_batches(grid.rows, BATCH_ROWS):
        batch_row_numbers, rows = zip(*batch, strict=True)
        row_numbers.extend(batch_row_numbers)
        for encoder, cells in zip(encoders, zip(*rows, strict=True), strict=True):
            encoder.add_cells(cells)
    if not row_numbers:
        raise InputError(f"{grid.name} has a header but no rows: add one row for each image")
    return [encoder.build_column() for encoder in encoders], np.array(row_numbers)
