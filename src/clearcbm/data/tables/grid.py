"""Opening a table file, a DataFrame or a torch Dataset as a header and a stream of text rows."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol, TextIO, TypeAlias, TypeGuard

from clearcbm.data.images.opening import is_in_memory_image, to_lazy_image
from clearcbm.data.images.source import LazyImage
from clearcbm.data.tables.cells import (
    HEADER_SEARCH_ROWS,
    TextRows,
    check_table_size,
    compute_best_header_score,
    find_header,
    format_cell,
)
from clearcbm.data.tables.torch_dataset import (
    TORCH_DATASET_NAME,
    TorchDataset,
    is_torch_dataset,
    read_torch_dataset,
    reject_data_loader,
)
from clearcbm.data.text import normalize_text, to_key
from clearcbm.utils.arrays import iter_slices
from clearcbm.utils.errors import InputError
from clearcbm.utils.files import FORMULA_PREFIXES

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", *WORKBOOK_SUFFIXES)
DELIMITERS = ",;\t|"
SAMPLE_CHARACTERS = 1 << 17  # for delimiter detection
ENCODING_HINT = "save it again as 'CSV UTF-8' or xlsx, with the matching extension"
CODE_FENCE = "```"  # terminates a table that was copied from Markdown
TOTAL_LABELS = frozenset({"total", "totals", "total:", "grand total", "sum"})
_NUMERIC_CELL = re.compile(r"[-+\d.,%\s]*")
_UNIT_CELL = re.compile(r"[-–—]*|\(.*\)|\[.*\]")


class DataFrame(Protocol):
    """The subset of `pandas.DataFrame` that is used. pandas is not a dependency, so it is never imported."""

    @property
    def index(self) -> Any: ...

    def items(self) -> Iterator[tuple[Hashable, Any]]: ...

    def itertuples(self) -> Iterator[tuple[object, ...]]: ...


class _ExtensionArray(Protocol):
    """The subset of pandas' `ExtensionArray`, the values of one column, that is used."""

    @property
    def dtype(self) -> object: ...

    def __getitem__(self, rows: slice) -> "_ExtensionArray": ...

    def astype(self, dtype: type) -> Any: ...

    def isna(self) -> Any: ...


TableSource: TypeAlias = str | Path | DataFrame | TorchDataset
NumberedRow: TypeAlias = tuple[int, list[str]]  # the 1-based row number in the file, and the cells


@dataclass(frozen=True)
class Grid:
    """An open table. `rows` yields only the data rows, each with as many cells as `header`."""

    name: str
    header: list[str]
    rows: Iterator[NumberedRow]
    warnings: tuple[str, ...] = ()  # about the file, such as its hidden rows
    # By the text that represents each in its cell. A DataFrame's are added as `rows` is consumed.
    in_memory_images: Mapping[str, LazyImage] = field(default_factory=dict)

    def find_column_index(self, column_name: str) -> int | None:
        key = to_key(column_name)
        return next((index for index, name in enumerate(self.header) if to_key(name) == key), None)

    def has_column(self, column_name: str) -> bool:
        return self.find_column_index(column_name) is not None


def open_grid(source: TableSource, expected_names: Collection[str]) -> Grid:
    """Open a table. Of its first rows, the one that contains the most `expected_names` is the header."""
    expected_keys = set(map(to_key, expected_names))
    if is_dataframe(source):
        images: dict[str, LazyImage] = {}
        grid = _build_grid("the DataFrame", read_dataframe_rows(source, images), expected_keys)
        return replace(grid, in_memory_images=images)
    if is_torch_dataset(source):
        header, item_rows, images = read_torch_dataset(source)
        _reject_duplicate_names(TORCH_DATASET_NAME, header)
        return Grid(TORCH_DATASET_NAME, header, enumerate(item_rows), in_memory_images=images)
    reject_data_loader(source)
    if not isinstance(source, str | Path):
        raise InputError(
            f"a table must be a file path, a pandas DataFrame or a torch Dataset, not a {type(source).__name__}"
        )
    path = Path(source)
    rows, warnings = _read_file_rows(path, expected_keys)
    return replace(_build_grid(str(path), rows, expected_keys), warnings=tuple(warnings))


def is_dataframe(source: object) -> TypeGuard[DataFrame]:
    return hasattr(source, "itertuples")


def unescape_formula(cell: str) -> str:
    """Invert `utils.files.escape_formula`."""
    is_escaped = cell.startswith("'") and cell.lstrip(" '").startswith(FORMULA_PREFIXES)
    return cell[1:] if is_escaped else cell


def _read_file_rows(path: Path, expected_keys: Set[str]) -> tuple[TextRows, list[str]]:
    """Return the rows of a file, and warnings about it. The libraries for binary formats are imported on demand."""
    if not path.is_file():
        problem = "a directory" if path.is_dir() else "missing"
        raise InputError(f"{path} is {problem}: pass a CSV, xlsx, ods or Parquet table")
    check_table_size(path, byte_count=path.stat().st_size)
    suffix = path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        from clearcbm.data.tables.workbook import read_workbook_rows

        return read_workbook_rows(path, expected_keys)
    if suffix == ".parquet":
        from clearcbm.data.tables.parquet import read_parquet_rows

        return read_parquet_rows(path), []
    return read_delimited_rows(path, expected_keys), []


def _build_grid(table_name: str, rows: TextRows, expected_keys: Set[str]) -> Grid:
    first_rows = list(islice(rows, HEADER_SEARCH_ROWS))
    header_index = find_header(first_rows, expected_keys)
    if header_index is None:
        raise InputError(f"{table_name} is empty: it needs a header row, then one row for each image")
    raw_header = first_rows[header_index]
    header = [normalize_text(unescape_formula(cell)) for cell in raw_header]
    _reject_duplicate_names(table_name, header)
    numbered_rows = enumerate(chain(first_rows[header_index + 1 :], rows), start=header_index + 2)
    return Grid(table_name, header, filter_data_rows(table_name, raw_header, numbered_rows))


def _reject_duplicate_names(table_name: str, header: list[str]) -> None:
    for key, count in Counter(to_key(name) for name in header if name).items():
        if count > 1:
            raise InputError(f"{table_name} has two columns named {key!r}: rename or delete one")


def filter_data_rows(table_name: str, header: list[str], rows: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
    """Yield `rows` at the width of `header`, without empty rows, leading rows of units or a final row of totals."""
    column_count = len(header)
    is_first_row = True
    pending_total_row: NumberedRow | None = None  # buffered, since it is a data row unless it is the last
    for row_number, row in rows:
        first_cell = next(filter(None, map(str.strip, row)), "")
        if not first_cell or first_cell == CODE_FENCE:
            continue
        if row == header:  # concatenated files repeat the header
            continue
        if len(row) != column_count:
            row = _resize_row(table_name, row_number, row, column_count)
        if is_first_row and _is_unit_row(row):
            continue
        is_first_row = False
        if pending_total_row:
            yield pending_total_row
            pending_total_row = None
        if first_cell.lower() in TOTAL_LABELS and _has_one_text_cell(row):
            pending_total_row = row_number, row
        else:
            yield row_number, row


def _resize_row(table_name: str, row_number: int, row: list[str], column_count: int) -> list[str]:
    if any(map(str.strip, row[column_count:])):
        raise InputError(
            f"{table_name}, row {row_number}: {len(row)} cells, but the header has {column_count}. "
            "Quote any value that contains the delimiter"
        )
    return (row + [""] * column_count)[:column_count]


def _is_unit_row(row: list[str]) -> bool:
    """Detect a row such as `,,(mm),-`. A row with a filled first cell could be a case whose class is a dash."""
    return not row[0].strip() and all(_UNIT_CELL.fullmatch(cell.strip()) for cell in row)


def _has_one_text_cell(row: list[str]) -> bool:
    return sum(not _NUMERIC_CELL.fullmatch(cell) for cell in row) == 1


def read_delimited_rows(path: Path, expected_keys: Set[str]) -> TextRows:
    """Yield the rows of a text file, split at the delimiter that gives the highest header score."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            sample = file.read(SAMPLE_CHARACTERS)
            if "\0" in sample:
                raise InputError(f"{path} contains NUL characters, so it may be UTF-16 or binary: {ENCODING_HINT}")
            file.seek(0)
            yield from _parse_delimited_rows(path, file, _detect_delimiter(sample, expected_keys))
    except UnicodeError:
        raise InputError(f"{path} is not in the UTF-8 encoding: {ENCODING_HINT}") from None


def _detect_delimiter(sample: str, expected_keys: Set[str]) -> str:
    lines = sample.splitlines()
    return max(
        DELIMITERS,
        key=lambda delimiter: compute_best_header_score(csv.reader(lines, delimiter=delimiter), expected_keys),
    )


def _parse_delimited_rows(path: Path, file: TextIO, delimiter: str) -> TextRows:
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    start_line = 1
    try:
        for row in reader:
            # The csv module would silently read the rows after an unclosed quote as part of one cell.
            if reader.line_num > start_line and _has_unclosed_quote(row, delimiter):
                raise InputError(f"{path}, line {start_line}: unterminated quote. Close it, or delete it")
            start_line = reader.line_num + 1
            yield row
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Check for an unterminated quote") from None


def _has_unclosed_quote(row: list[str], delimiter: str) -> bool:
    """Return whether each continuation line of some cell has enough delimiters to be a row."""
    delimiters_per_row = max(len(row) - 1, 1)
    for cell in row:
        continuation_lines = cell.strip().splitlines()[1:]
        if continuation_lines and all(line.count(delimiter) >= delimiters_per_row for line in continuation_lines):
            return True
    return False


def read_dataframe_rows(frame: DataFrame, images: dict[str, LazyImage]) -> TextRows:
    """Yield the column names of `frame`, then its rows. Add each in-memory image to `images`, by its cell's text.

    That text is, for example, "<image in row 7>". Rows that share an object share its text, as if it were a path.
    """
    columns = [(name, series.array) for name, series in frame.items()]
    columns = _get_index_columns(frame, column_names={name for name, _ in columns}) + columns
    header = [_format_column_name(name) for name, _ in columns]
    text_by_id: dict[int, str] = {}

    def register_image(image: object, column_name: str, row_index: int) -> str:
        text = text_by_id.setdefault(id(image), f"<{column_name} in row {row_index + 2}>")
        images.setdefault(text, to_lazy_image(image))
        return text

    yield header
    for row_slice in iter_slices(len(frame.index)):
        text_columns = []
        for name, (_, values) in zip(header, columns, strict=True):
            cells = _read_cells(values[row_slice])
            if str(values.dtype) == "object":
                cells = [
                    register_image(cell, name, index) if is_in_memory_image(cell) else cell
                    for index, cell in enumerate(cells, row_slice.start)
                ]
            text_columns.append(list(map(format_cell, cells)))
        yield from map(list, zip(*text_columns, strict=True))


def _get_index_columns(frame: DataFrame, column_names: set[Hashable]) -> list[tuple[Hashable, _ExtensionArray]]:
    """Return the levels of a named index, as after `set_index("image")`, unless any is also in `column_names`."""
    level_names = list(frame.index.names)
    if not any(level_names) or column_names.intersection(level_names):
        return []
    return [
        (f"level_{level}" if name is None else name, frame.index.get_level_values(level).array)
        for level, name in enumerate(level_names)
    ]


def _format_column_name(name: Hashable) -> str:
    """Format `name`, joining the levels of a MultiIndex with spaces."""
    levels = name if isinstance(name, tuple) else (name,)
    return " ".join(filter(None, map(format_cell, levels)))


def _read_cells(values: _ExtensionArray) -> Sequence[object]:
    """Return `values` as objects for `format_cell`, with None for a missing one."""
    if hasattr(values.dtype, "pyarrow_dtype"):  # an Arrow column can hold dates that pandas cannot convert to objects
        import pyarrow

        from clearcbm.data.tables.parquet import format_arrow_column

        return format_arrow_column(pyarrow.array(values))
    cells = values.astype(object).tolist()
    try:
        missing_mask = values.isna().tolist()
    except ArithmeticError:  # pandas cannot test a signaling decimal NaN
        missing_mask = [False] * len(cells)
    return [None if is_missing else cell for cell, is_missing in zip(cells, missing_mask, strict=True)]
