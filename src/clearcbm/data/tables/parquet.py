"""Reading Parquet files within the table size limit, and formatting Arrow columns as text."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clearcbm.data.tables.cells import TextRows, check_table_size, format_cell
from clearcbm.utils.errors import InputError

BATCH_ROWS = 4096
BATCH_BYTES = 8 << 20
SCAN_BATCH_ROWS = 65_536
SCAN_BATCH_BYTES = 64 << 20
MIN_CELL_BYTES = 2  # a digit and a delimiter, the minimum size of a CSV cell
LIST_ITEM_BYTES = {"BOOLEAN": 4, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12}
PREFIX_ENCODING = "DELTA_BYTE_ARRAY"  # like dictionary encoding, it stores repeated bytes once
NON_DICTIONARY_ENCODINGS = frozenset({PREFIX_ENCODING, "DELTA_LENGTH_BYTE_ARRAY"})  # not readable as a dictionary
STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())
# Raised when a timestamp with nanoseconds, a year after 9999 or an unknown time zone is converted to Python.
_CONVERSION_ERRORS = (ValueError, OverflowError, KeyError, NotImplementedError)


def read_parquet_rows(path: Path) -> TextRows:
    """Yield the column names, then the rows."""
    try:
        byte_count = measure_uncompressed_size(path)
        with pq.ParquetFile(path) as file:
            yield list(file.schema_arrow.names)
            max_batch_rows = BATCH_BYTES * file.metadata.num_rows // max(byte_count, 1)
            for batch in file.iter_batches(min(max(max_batch_rows, 1), BATCH_ROWS)):
                yield from map(list, zip(*map(format_arrow_column, batch.columns), strict=True))
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}): export it again") from None


def format_arrow_column(column: pa.Array | pa.ChunkedArray) -> list[str]:
    """Format the cells of a column of any Arrow type. pandas need not be installed."""
    try:
        values = column.to_pylist()
    except _CONVERSION_ERRORS:
        return [_format_arrow_scalar(scalar) for scalar in column]
    return [format_cell(value) for value in values]


def _format_arrow_scalar(scalar: pa.Scalar) -> str:
    try:
        return format_cell(scalar.as_py())
    except UnicodeError:
        raise  # the file is corrupt
    except _CONVERSION_ERRORS:
        if isinstance(scalar, pa.DictionaryScalar):
            return _format_arrow_scalar(scalar.value)
        array_text = pa.repeat(scalar, 1).to_string(skip_new_lines=True)
        return array_text.removeprefix("[").removesuffix("]")


def measure_uncompressed_size(path: Path) -> int:
    """Return the decoded size in bytes, in bounded memory. Raise InputError as soon as a limit is exceeded.

    The metadata has only the sizes of the encoded pages, and a page can repeat a long value at almost no cost. So
    fixed-width values are counted, and strings are measured while they are still dictionary-encoded.
    """
    metadata = pq.read_metadata(path)
    cell_count = 0
    encoded_bytes = 0
    decoded_bytes = 0
    for column_index, chunk in _iterate_column_chunks(metadata):
        cell_count += chunk.num_values
        encoded_bytes += chunk.total_uncompressed_size
        decoded_bytes += chunk.num_values * _get_value_size(metadata.schema.column(column_index))
    check_table_size(path, byte_count=max(decoded_bytes, encoded_bytes), cell_count=cell_count)
    for batch in _iterate_dictionary_batches(path, metadata, decoded_bytes):
        decoded_bytes += sum(map(_count_string_bytes, batch.columns))
        check_table_size(path, byte_count=decoded_bytes)
    return decoded_bytes


def _iterate_column_chunks(metadata: pq.FileMetaData) -> Iterator[tuple[int, pq.ColumnChunkMetaData]]:
    """Yield the column index and the metadata of each column chunk of each row group."""
    for row_group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column_index in range(row_group.num_columns):
            yield column_index, row_group.column(column_index)


def _get_value_size(column: pq.ColumnSchema) -> int:
    """Return the size of one value in bytes, excluding the characters of a string."""
    if column.physical_type == "FIXED_LEN_BYTE_ARRAY":
        return max(column.length, MIN_CELL_BYTES)
    is_list_item = column.max_repetition_level > 0
    return LIST_ITEM_BYTES[column.physical_type] if is_list_item else MIN_CELL_BYTES


def _iterate_dictionary_batches(path: Path, metadata: pq.FileMetaData, fixed_bytes: int) -> Iterator[pa.RecordBatch]:
    """Yield the file in batches of about SCAN_BATCH_BYTES at most, with strings dictionary-encoded where possible."""
    string_columns = set()
    decoded_columns = set()
    max_value_bytes: dict[int, int] = {}
    for index, chunk in _iterate_column_chunks(metadata):
        if chunk.physical_type != "BYTE_ARRAY":
            continue
        string_columns.add(index)
        if NON_DICTIONARY_ENCODINGS.intersection(chunk.encodings):
            decoded_columns.add(index)
        if PREFIX_ENCODING in chunk.encodings or chunk.has_dictionary_page:
            max_value_bytes[index] = max(max_value_bytes.get(index, 0), chunk.total_uncompressed_size)
    # In the worst case, every row of a decoded column repeats the whole content of its chunk.
    row_bytes = sum(max_value_bytes.get(index, 0) for index in decoded_columns)
    row_bytes += fixed_bytes // max(metadata.num_rows, 1)
    batch_rows = min(SCAN_BATCH_BYTES // (row_bytes + 1) + 1, SCAN_BATCH_ROWS)
    with pq.ParquetFile(path, read_dictionary=sorted(string_columns - decoded_columns)) as file:
        for row_group in range(metadata.num_row_groups):  # a nested column cannot span two dictionaries in one batch
            yield from file.iter_batches(batch_rows, row_groups=[row_group])


def _count_string_bytes(column: pa.Array) -> int:
    """Return the total length of the strings in `column`, including nested ones."""
    if isinstance(column, pa.ExtensionArray):
        return _count_string_bytes(column.storage)
    if isinstance(column, pa.StructArray):
        return sum(map(_count_string_bytes, column.flatten()))
    if pa.types.is_nested(column.type):
        return _count_string_bytes(column.values)
    if isinstance(column, pa.DictionaryArray):
        lengths = pc.binary_length(column.dictionary).take(column.indices)
        return pc.sum(lengths).as_py() or 0
    return column.nbytes if column.type in STRING_TYPES else 0
