"""Reading xlsx, xls and OpenDocument workbooks, with their merged cells, hidden cells and uncalculated formulas."""

import datetime
import io
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, fromstring, iterparse

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import is_timedelta_format
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from clearcbm.data.tables.cells import (
    HEADER_SEARCH_ROWS,
    TextRows,
    check_table_size,
    compute_best_header_score,
    find_header,
    format_cell,
)
from clearcbm.data.text import SPREADSHEET_ERRORS, UNCALCULATED_FORMULA, to_key
from clearcbm.utils.errors import InputError, format_count, format_list, format_option

MAX_XLSX_ROWS = 1 << 20
STRICT_NAMESPACES = {
    b"purl.oclc.org/ooxml/spreadsheetml/": b"schemas.openxmlformats.org/spreadsheetml/2006/",
    b"purl.oclc.org/ooxml/officeDocument/": b"schemas.openxmlformats.org/officeDocument/2006/",
}
ODS_CONTENT = "content.xml"
ODS_BYTES_PER_CELL = 100  # the approximate XML size of a cell. Repeated cells count toward the size limit at this rate
# calamine allocates a dense array over a sheet's bounding box, at 32 bytes per cell.
ODS_MAX_UNCHECKED_AREA = 500_000
ODS_MAX_AREA_PER_CELL = 10
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_XML_TRUE = ("1", "true")


class MergedRange(NamedTuple):
    """The first column of a merged range. Indices are 0-based, and `last_row` is inclusive."""

    column: int
    first_row: int
    last_row: int


@dataclass
class Sheet:
    """A worksheet whose non-empty `cells` are stored sparsely, as {row: {column: text}} with 0-based indices."""

    name: str
    cells: dict[int, dict[int, str]] = field(default_factory=dict)
    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: list[range] = field(default_factory=list)

    def add_row(self, row: int, texts: Iterable[str]) -> None:
        if filled_cells := {column: text for column, text in enumerate(texts) if text.strip()}:
            self.cells[row] = filled_cells

    def fill_merged_cells(self, merged_ranges: Iterable[MergedRange]) -> None:
        """Copy the value of each merged range, such as a patient id, to every row that it spans."""
        last_filled_row = max(self.cells, default=0)
        for column, first_row, last_row in merged_ranges:
            text = self.cells.get(first_row, {}).get(column)
            if text is None:
                continue
            for row in range(first_row + 1, min(last_row, last_filled_row) + 1):
                self.cells.setdefault(row, {})[column] = text

    def get_filled_columns(self) -> list[int]:
        return sorted(set().union(*self.cells.values()))

    def iterate_rows(self) -> TextRows:
        """Yield every row up to the last non-empty one, without the empty columns."""
        columns = self.get_filled_columns()
        for row in range(max(self.cells, default=-1) + 1):
            filled_cells = self.cells.get(row)
            yield [filled_cells.get(column, "") for column in columns] if filled_cells else []


def read_workbook_rows(path: Path, expected_keys: Set[str]) -> tuple[TextRows, list[str]]:
    """Return the rows of the sheet whose header has the most `expected_keys`, and warnings about its hidden cells."""
    try:
        sheets = read_sheets(path)
    except (InputError, MemoryError):
        raise
    except BaseException as error:
        # A corrupt file can raise almost any exception. calamine's Rust panic is a non-importable BaseException.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise InputError(f"{path} cannot be read as a workbook ({error}): save it again as xlsx or CSV") from None
    sheet = _select_sheet(path, sheets, expected_keys)
    check_table_size(path, cell_count=len(sheet.cells) * len(sheet.get_filled_columns()))
    return sheet.iterate_rows(), list(_describe_hidden_cells(sheet, expected_keys))


def read_sheets(path: Path) -> list[Sheet]:
    """Read every worksheet. The format is detected from the content, not from the suffix."""
    if not zipfile.is_zipfile(path):
        return read_xls(path)
    with zipfile.ZipFile(path) as archive:
        check_table_size(path, byte_count=sum(member.file_size for member in archive.infolist()))
        if ODS_CONTENT in archive.namelist():
            return read_ods(path, archive)
        return read_xlsx(archive)


def _select_sheet(path: Path, sheets: list[Sheet], expected_keys: Set[str]) -> Sheet:
    if not sheets:
        return Sheet("")
    counts = [compute_best_header_score(sheet.iterate_rows(), expected_keys).expected_name_count for sheet in sheets]
    max_count = max(counts)
    candidates = [sheet for sheet, count in zip(sheets, counts, strict=True) if count == max_count]
    if max_count and len(candidates) > 1:
        names = format_list(sheet.name for sheet in candidates)
        raise InputError(f"{path}: sheets {names} all have the expected columns. Keep one, or merge them")
    return candidates[0]


def _describe_hidden_cells(sheet: Sheet, expected_keys: Set[str]) -> Iterator[str]:
    header_row = find_header(list(islice(sheet.iterate_rows(), HEADER_SEARCH_ROWS)), expected_keys)
    if header_row is None:
        return
    row_numbers = sorted(row + 1 for row in sheet.hidden_rows & sheet.cells.keys() if row > header_row)
    if row_numbers:
        yield (
            f"the sheet hides or filters out {format_count(len(row_numbers), 'row')} ({format_list(row_numbers)}). "
            "Hidden rows are read like any other: to exclude them, delete them"
        )
    header = sheet.cells[header_row]
    names = [repr(name) for column, name in header.items() if any(column in span for span in sheet.hidden_columns)]
    if names:
        yield (
            f"the sheet hides {format_count(len(names), 'column')} ({format_list(names)}). Hidden columns are read "
            f"like any other: to exclude them, use {format_option('ignore')}"
        )


def _format_serial_date(number: float, number_format: str | None, epoch: datetime.datetime) -> str:
    """Format `number` days since `epoch` as a date, a time or a duration, according to `number_format`."""
    try:
        return _format_temporal(from_excel(number, epoch, timedelta=is_timedelta_format(number_format)))
    except (OverflowError, ValueError):
        return "#VALUE!"


def _format_temporal(value: object) -> str:
    is_date = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    return format_cell(value).removesuffix(" 00:00:00") if is_date else format_cell(value)


class _SheetParser(WorkSheetParser):
    """openpyxl's streaming parser. Unlike a read-only worksheet, it is sparse, and has the merged and hidden cells."""

    def parse_cell(self, element: Element) -> dict[str, Any]:
        cell = super().parse_cell(element)
        cell["has_formula"] = element.find(FORMULA_TAG) is not None
        is_text = element.get("t") in ("str", "inlineStr")  # a formula's result can be empty text
        if cell["has_formula"] and cell["value"] is None and not is_text:
            cell["value"] = UNCALCULATED_FORMULA
        return cell


def read_xlsx(archive: zipfile.ZipFile) -> list[Sheet]:
    """Read an xlsx workbook with openpyxl.

    calamine is faster, but it allocates each sheet's bounding box, and reports neither hidden cells nor formulas.
    """
    with warnings.catch_warnings(action="ignore"):  # they are about what saving the workbook again would lose
        reader = ExcelReader(_convert_to_transitional(archive), read_only=True, data_only=True, keep_links=False)
        reader.read()
        # openpyxl's own `calculation` object defaults this attribute to true.
        properties = fromstring(reader.archive.read(reader.parser.workbook_part_name)).iterfind("{*}calcPr")
        requests_recalculation = any(element.get("fullCalcOnLoad") in _XML_TRUE for element in properties)
        return [_read_xlsx_sheet(worksheet, requests_recalculation) for worksheet in reader.wb.worksheets]


def _convert_to_transitional(archive: zipfile.ZipFile) -> io.BytesIO:
    """Copy the XML of `archive` with the namespaces of Strict Open XML replaced, since openpyxl rejects those."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as converted:
        for name in archive.namelist():
            content = archive.read(name)
            for strict_namespace, namespace in STRICT_NAMESPACES.items():
                content = content.replace(strict_namespace, namespace)
            converted.writestr(name, content)
    return buffer


def _read_xlsx_sheet(worksheet: Any, requests_recalculation: bool) -> Sheet:
    workbook = worksheet.parent
    sheet = Sheet(worksheet.title)
    formula_cells = []
    parser = _SheetParser(
        worksheet._get_source(),
        worksheet._shared_strings,
        data_only=True,
        epoch=workbook.epoch,
        date_formats=workbook._date_formats,
        timedelta_formats=workbook._timedelta_formats,
    )
    for row_number, cells in parser.parse():
        if not 0 < row_number <= MAX_XLSX_ROWS:
            raise ValueError(f"row {row_number} is out of range")
        for cell in cells:
            text = _format_temporal(cell["value"]).replace("_x000D_", "\r")  # openpyxl leaves this escape
            if text.strip():
                sheet.cells.setdefault(row_number - 1, {})[cell["column"] - 1] = text
            if cell["has_formula"] and text != UNCALCULATED_FORMULA:
                formula_cells.append((row_number - 1, cell["column"] - 1))
    if requests_recalculation:
        _mark_placeholder_zeros(sheet, formula_cells)
    merged_ranges = parser.merged_cells.mergeCell if parser.merged_cells else []
    sheet.fill_merged_cells(MergedRange(item.min_col - 1, item.min_row - 1, item.max_row - 1) for item in merged_ranges)
    for row_number, attributes in parser.row_dimensions.items():
        if attributes.get("hidden") in _XML_TRUE:
            sheet.hidden_rows.add(int(row_number) - 1)
    for attributes in parser.column_dimensions.values():
        if attributes.get("hidden") in _XML_TRUE:
            sheet.hidden_columns.append(range(int(attributes["min"]) - 1, int(attributes["max"])))
    return sheet


def _mark_placeholder_zeros(sheet: Sheet, formula_cells: list[tuple[int, int]]) -> None:
    """Mark as uncalculated each column whose `formula_cells` all store 0.

    XlsxWriter stores 0 as the value of every formula, and requests a recalculation on load.
    """
    calculated_columns = {column for row, column in formula_cells if sheet.cells.get(row, {}).get(column) != "0"}
    for row, column in formula_cells:
        if column not in calculated_columns:
            sheet.cells[row][column] = UNCALCULATED_FORMULA


def read_xls(path: Path) -> list[Sheet]:
    """Read an Excel 97-2003 workbook with xlrd."""
    import xlrd

    workbook = xlrd.open_workbook(
        path, logfile=io.StringIO(), formatting_info=True, ragged_rows=True, ignore_workbook_corruption=True
    )
    epoch = MAC_EPOCH if workbook.datemode else WINDOWS_EPOCH

    def format_xls_cell(cell: xlrd.sheet.Cell) -> str:
        if cell.ctype == xlrd.XL_CELL_DATE:
            number_format = workbook.format_map[workbook.xf_list[cell.xf_index].format_key].format_str
            return _format_serial_date(cell.value, number_format, epoch)
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return xlrd.error_text_from_code.get(cell.value, "#ERROR!")
        return format_cell(bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value)

    sheets = []
    for source in workbook.sheets():
        sheet = Sheet(source.name)
        for row, cells in enumerate(source.get_rows()):
            sheet.add_row(row, map(format_xls_cell, cells))
        sheet.fill_merged_cells(MergedRange(column, start, stop - 1) for start, stop, column, _ in source.merged_cells)
        sheet.hidden_rows = {row for row, info in source.rowinfo_map.items() if info.hidden}
        sheet.hidden_columns = [range(column, column + 1) for column, info in source.colinfo_map.items() if info.hidden]
        sheets.append(sheet)
    return sheets


@dataclass
class _OdsSheetScan:
    """The properties of an OpenDocument sheet that calamine omits. Indices are 0-based, with repeats expanded."""

    row_count: int = 0
    column_count: int = 0
    cell_count: int = 0
    merged_ranges: list[MergedRange] = field(default_factory=list)
    errors: list[tuple[range, range, str]] = field(default_factory=list)  # rows, columns and error text
    hidden_rows: list[range] = field(default_factory=list)
    hidden_columns: list[range] = field(default_factory=list)

    @property
    def is_sparse(self) -> bool:
        return self.row_count * self.column_count > max(ODS_MAX_UNCHECKED_AREA, ODS_MAX_AREA_PER_CELL * self.cell_count)

    def add_row(self, element: Element, rows: range) -> None:
        columns = range(0)
        for cell in element:
            columns = _get_next_range(columns, cell, "columns")
            error = _get_formula_error(cell)
            if error:
                self.errors.append((rows, columns, error))
            if error or len(cell) or cell.get(f"{_ODS_OFFICE}value-type"):
                self.row_count = rows.stop
                self.column_count = max(self.column_count, columns.stop)
                self.cell_count += len(rows) * len(columns)
            if (row_span := int(cell.get(f"{_ODS_TABLE}number-rows-spanned", 1))) > 1:
                self.merged_ranges.append(MergedRange(columns.start, rows.start, rows.start + row_span - 1))


def read_ods(path: Path, archive: zipfile.ZipFile) -> list[Sheet]:
    """Read an OpenDocument spreadsheet with calamine, after a scan of its XML has bounded the memory needed."""
    from python_calamine import CalamineWorkbook

    scans = list(_scan_ods_sheets(archive))
    check_table_size(path, byte_count=ODS_BYTES_PER_CELL * sum(scan.cell_count for scan in scans))
    if any(scan.is_sparse for scan in scans):
        raise InputError(
            f"{path} has a cell far outside its data range, so the sheet is too sparse to load: delete that cell, or "
            "save the file as xlsx or CSV"
        )
    sheets = []
    with CalamineWorkbook.from_path(path) as workbook:
        for name, scan in zip(workbook.sheet_names, scans, strict=True):
            sheet = Sheet(name, hidden_columns=scan.hidden_columns)
            source = workbook.get_sheet_by_name(name, load_merged_cells=False)
            for row, values in enumerate(source.to_python(skip_empty_area=False)):
                sheet.add_row(row, map(format_cell, values))
            for rows, columns, error in scan.errors:
                for row in rows:
                    sheet.cells.setdefault(row, {}).update(dict.fromkeys(columns, error))
            sheet.fill_merged_cells(scan.merged_ranges)
            for rows in scan.hidden_rows:
                sheet.hidden_rows.update(range(rows.start, min(rows.stop, scan.row_count)))
            sheets.append(sheet)
    return sheets


def _scan_ods_sheets(archive: zipfile.ZipFile) -> Iterator[_OdsSheetScan]:
    scan = _OdsSheetScan()
    rows = columns = range(0)
    with archive.open(ODS_CONTENT) as content:
        for _, element in iterparse(content):
            is_hidden = element.get(f"{_ODS_TABLE}visibility", "visible") != "visible"
            if element.tag == f"{_ODS_TABLE}table-column":
                columns = _get_next_range(columns, element, "columns")
                if is_hidden:
                    scan.hidden_columns.append(columns)
            elif element.tag == f"{_ODS_TABLE}table-row":
                rows = _get_next_range(rows, element, "rows")
                scan.add_row(element, rows)
                if is_hidden:
                    scan.hidden_rows.append(rows)
                element.clear()
            elif element.tag == f"{_ODS_TABLE}table":
                yield scan
                scan = _OdsSheetScan()
                rows = columns = range(0)


def _get_next_range(previous: range, element: Element, axis: str) -> range:
    repeat_count = max(int(element.get(f"{_ODS_TABLE}number-{axis}-repeated", 1)), 1)
    return range(previous.stop, previous.stop + repeat_count)


def _get_formula_error(cell: Element) -> str | None:
    """Return the error text of a formula that failed or has no stored value. calamine reads it as empty or as 0."""
    if cell.get(f"{_ODS_TABLE}formula") is None:
        return None
    if not len(cell) and cell.get(f"{_ODS_OFFICE}value-type") is None:
        return UNCALCULATED_FORMULA
    text = cell.findtext("{*}p", "")
    if text.startswith("Err:"):  # LibreOffice's numbered errors
        return "#ERROR!"
    return text if to_key(text) in SPREADSHEET_ERRORS else None
