"""The rows of text to which every table format is converted: cell formatting, size limits and header detection."""

import zlib
from collections.abc import Iterable, Iterator, Sequence, Set
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from clearcbm.data.text import to_key
from clearcbm.utils.array_api import is_tensor, to_numpy
from clearcbm.utils.errors import InputError

TextRows: TypeAlias = Iterator[list[str]]  # every row of a file, including title rows, the header and empty rows

MAX_TABLE_BYTES = 1 << 30
MAX_CELLS = 500_000_000
HEADER_SEARCH_ROWS = 50
# A longer value, such as an image or an embedding, is replaced by a checksum, which keeps distinct values distinct.
MAX_ARRAY_ITEMS = 64
MAX_CELL_CHARACTERS = 1000


def check_table_size(path: Path, *, byte_count: int = 0, cell_count: int = 0) -> None:
    """Raise InputError if the uncompressed `byte_count` or the `cell_count` exceeds its limit."""
    if byte_count > MAX_TABLE_BYTES or cell_count > MAX_CELLS:
        limit = f"{MAX_TABLE_BYTES >> 30} GiB uncompressed and {MAX_CELLS:,} cells"
        raise InputError(f"{path} exceeds the size limit for a table ({limit}): split it, or drop columns")


def format_cell(value: object) -> str:
    """Format `value` as the text of a CSV cell: empty for None and NaN, and without decimals for an integer."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, float | np.floating):
        return _format_float(value)
    if isinstance(value, Decimal):
        return _format_decimal(value)
    if isinstance(value, bytes | bytearray):
        return _format_checksum(value) if len(value) > MAX_CELL_CHARACTERS else value.decode(errors="backslashreplace")
    if isinstance(value, np.ndarray):
        return _format_checksum(value.tobytes()) if value.size > MAX_ARRAY_ITEMS else format_cell(value.tolist())
    if not isinstance(value, int) and is_tensor(value):
        return format_cell(to_numpy(value)[()])
    try:
        text = str(value)
    except (ValueError, OverflowError, RecursionError):  # such as for an integer with thousands of digits
        return f"a {type(value).__name__} that cannot be written as text"
    return _format_checksum(text.encode(errors="backslashreplace")) if len(text) > MAX_CELL_CHARACTERS else text


def _format_float(value: float | np.floating) -> str:
    if value != value:
        return ""
    return str(int(value)) if value.is_integer() else str(value)


def _format_decimal(value: Decimal) -> str:
    if value.is_nan():
        return ""
    return "0" if value.is_zero() else str(value)  # str() gives 0E-10 for a zero with ten decimal places


def _format_checksum(content: bytes | bytearray) -> str:
    return f"{len(content)} bytes with the checksum {zlib.crc32(content):08x}"


class HeaderScore(NamedTuple):
    """The score of a candidate header row. Scores are compared lexicographically."""

    expected_name_count: int
    filled_cell_count: int


def score_header(row: Sequence[str], expected_keys: Set[str]) -> HeaderScore:
    """Score `row` as a header. `expected_keys` has the keys of the expected column names."""
    return HeaderScore(
        expected_name_count=len(expected_keys & {to_key(cell) for cell in row}),
        filled_cell_count=sum(bool(cell.strip()) for cell in row),
    )


def compute_best_header_score(rows: Iterable[Sequence[str]], expected_keys: Set[str]) -> HeaderScore:
    """Return the highest score among the first `rows`, which is used to select a delimiter or a sheet."""
    scores = (score_header(row, expected_keys) for row in islice(rows, HEADER_SEARCH_ROWS))
    return max(scores, default=HeaderScore(0, 0))


def find_header(rows: Sequence[Sequence[str]], expected_keys: Set[str]) -> int | None:
    """Return the index of the header in `rows`, or None if every row is empty."""
    scores = [score_header(row, expected_keys) for row in rows]
    best_score = max(scores, default=HeaderScore(0, 0))
    if not best_score.filled_cell_count:
        return None
    if best_score.expected_name_count:
        return scores.index(best_score)
    # No row has an expected name, so use the first row that is within one cell of the maximum width.
    min_cell_count = max(best_score.filled_cell_count - 1, 1)
    return next(index for index, score in enumerate(scores) if score.filled_cell_count >= min_cell_count)
