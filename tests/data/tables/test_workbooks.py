"""The xlsx, xls and ods readers: cell types, formulas, and merged and hidden cells."""

import datetime
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.xml.constants import SHARED_STRINGS
from python_calamine import CalamineWorkbook, CellError

from clearcbm import InputError, read_table
from clearcbm.data.tables.cells import format_cell
from clearcbm.data.tables.workbook import MergedRange, Sheet, read_sheets
from clearcbm.data.validation import check_cells

ROWS = [["image", "label", "veil"], *([f"{index}.png", "ab"[index % 2], index // 2 % 2] for index in range(6))]
WORKBOOK_DIRECTORY = Path(__file__).parent / "workbooks"
SHEET_MEMBER = "xl/worksheets/sheet1.xml"
XLSX_NAMESPACE = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
ODS_NAMESPACES = " ".join(
    f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
)


def make_workbook():
    workbook = openpyxl.Workbook()
    for row in ROWS:
        workbook.active.append(row)
    return workbook


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def write_members(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_formulas(path, stored_values, requests_recalculation):
    workbook = make_workbook()
    workbook.calculation.fullCalcOnLoad = requests_recalculation
    workbook.active["D1"] = "either"
    for row in range(2, 8):
        workbook.active[f"D{row}"] = f"=C{row}"
    workbook.save(path)
    members = read_members(path)
    sheet = members[SHEET_MEMBER].replace("<v />", "<v></v>").replace("<v/>", "<v></v>")
    members[SHEET_MEMBER] = sheet.replace("<v></v>", "<v>%d</v>") % tuple(stored_values)
    return write_members(path, members)


def write_sheet_xml(path, rows, shared_strings=""):
    """Write an xlsx file whose sheet and shared strings have this XML content."""
    openpyxl.Workbook().save(path)
    members = read_members(path)
    members[SHEET_MEMBER] = f'<worksheet xmlns="{XLSX_NAMESPACE}"><sheetData>{rows}</sheetData></worksheet>'
    members["xl/sharedStrings.xml"] = f'<sst xmlns="{XLSX_NAMESPACE}">{shared_strings}</sst>'
    declaration = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{SHARED_STRINGS}"/>'
    members["[Content_Types].xml"] = members["[Content_Types].xml"].replace("</Types>", f"{declaration}</Types>")
    return write_members(path, members)


def read_reference_cells(path):
    """Read the first sheet with calamine, an independent implementation."""
    source = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=True)
    sheet = Sheet(source.name)
    for row, values in enumerate(source.to_python(skip_empty_area=False, preserve_errors=True)):
        sheet.add_row(row, (value.value if isinstance(value, CellError) else format_cell(value) for value in values))
    sheet.fill_merged_cells(MergedRange(left, top, bottom) for (top, left), (bottom, _) in source.merged_cell_ranges)
    return sheet.cells


CELL_VALUES = st.one_of(
    st.sampled_from([" ", "#N/A", "007", "#DIV/0!", datetime.time(9, 30), datetime.timedelta(hours=30)]),
    st.text("ab é<&", max_size=4),
    st.booleans(),
    st.integers(-(10**12), 10**12),
    st.floats(-1e6, 1e6),
    st.dates(datetime.date(1950, 1, 1)),
    st.just(datetime.datetime(2026, 1, 2, 3, 4, 5)),
)


@given(
    values=st.dictionaries(st.tuples(st.integers(1, 8), st.integers(1, 6)), CELL_VALUES, max_size=20),
    merged_column=st.integers(1, 6),
    epoch=st.sampled_from([datetime.datetime(1899, 12, 30), datetime.datetime(1904, 1, 1)]),
)
def test_xlsx_reader_matches_calamine(tmp_path_factory, values, merged_column, epoch):
    workbook = openpyxl.Workbook()
    workbook.epoch = epoch
    for (row, column), value in values.items():
        workbook.active.cell(row, column, value)
    workbook.active.merge_cells(start_row=2, end_row=4, start_column=merged_column, end_column=merged_column)
    path = tmp_path_factory.mktemp("t") / "t.xlsx"
    workbook.save(path)
    assert read_sheets(path)[0].cells == read_reference_cells(path)


def test_xls_reader_matches_calamine():
    path = WORKBOOK_DIRECTORY / "libreoffice.xls"
    assert read_sheets(path)[0].cells == read_reference_cells(path)


def test_shared_strings_are_read_without_phonetic_runs_or_escapes(tmp_path):
    items = ["<r><t>blue </t></r><r><t>veil</t></r>", '<t>a</t><rPh sb="0" eb="1"><t>b</t></rPh>']
    items += ["<t>a_x000D_b</t>", "<t>tile_x1024_y2048</t>"]
    cells = "".join(f'<c t="s"><v>{index}</v></c>' for index in range(len(items)))
    path = write_sheet_xml(tmp_path / "t.xlsx", f"<row>{cells}</row>", "".join(f"<si>{item}</si>" for item in items))
    assert list(read_sheets(path)[0].iterate_rows()) == [["blue veil", "a", "a\rb", "tile_x1024_y2048"]]


def test_omitted_row_and_cell_references_are_consecutive(tmp_path):
    rows = '<row r="3"><c r="C3"><v>1</v></c><c><v>2</v></c></row><row><c t="d"><v>2026-01-02T00:00:00</v></c></row>'
    assert read_sheets(write_sheet_xml(tmp_path / "t.xlsx", rows))[0].cells == {
        2: {2: "1", 3: "2"},
        3: {0: "2026-01-02"},
    }


def test_out_of_range_row_number_is_rejected(tmp_path):
    path = write_sheet_xml(tmp_path / "t.xlsx", '<row r="9999999999"><c><v>1</v></c></row>')
    with pytest.raises(InputError, match="row 9999999999 is out of range"):
        read_table(path)


def test_strict_open_xml_is_read(tmp_path):
    make_workbook().save(tmp_path / "t.xlsx")
    strict_members = {
        name: content.replace(XLSX_NAMESPACE, "http://purl.oclc.org/ooxml/spreadsheetml/main").replace(
            "schemas.openxmlformats.org/officeDocument/2006", "purl.oclc.org/ooxml/officeDocument"
        )
        for name, content in read_members(tmp_path / "t.xlsx").items()
    }
    assert read_sheets(write_members(tmp_path / "strict.xlsx", strict_members)) == read_sheets(tmp_path / "t.xlsx")


def test_chart_sheet_is_ignored(tmp_path):
    workbook = make_workbook()
    workbook.create_chartsheet("Chart", 0).add_chart(openpyxl.chart.BarChart())
    workbook.save(tmp_path / "t.xlsx")
    assert len(read_table(tmp_path / "t.xlsx")) == 6


@pytest.mark.parametrize("number_format", ["[h]:mm:ss", "yyyy-mm-dd", "yyyy-mm-dd hh:mm", "hh:mm"])
def test_any_date_or_duration_in_an_unused_column_has_no_effect(tmp_path, number_format):
    make_workbook().save(tmp_path / "reference.xlsx")
    expected = read_table(tmp_path / "reference.xlsx")
    for number in [1.5, -1.5, 3e6, 1e10, -1e10, 1e15, -1e300, 1e300]:
        workbook = make_workbook()
        workbook.active["D1"] = "_time"
        workbook.active.cell(2, 4, number).number_format = number_format
        workbook.save(tmp_path / "t.xlsx")
        dataset = read_table(tmp_path / "t.xlsx")
        assert (dataset.images.names, dataset.schema) == (expected.images.names, expected.schema)
        assert (dataset.label.cells(), dataset.codes.tolist()) == (expected.label.cells(), expected.codes.tolist())


def test_out_of_range_duration_is_an_error_and_not_a_missing_value(tmp_path):
    workbook = make_workbook()
    workbook.active.cell(2, 3, 1e10).number_format = "[h]:mm:ss"
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="'veil' holds the spreadsheet error #VALUE!"):
        read_table(tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    ("raised", "expected"),
    [(type("PanicException", (BaseException,), {}), InputError), (KeyboardInterrupt, KeyboardInterrupt)],
)
def test_library_panic_becomes_input_error_and_interrupt_propagates(monkeypatch, raised, expected):
    def raise_error(*_):
        raise raised("index out of bounds")

    monkeypatch.setattr("clearcbm.data.tables.workbook.read_ods", raise_error)
    with pytest.raises(expected, match="index out of bounds"):
        read_table(WORKBOOK_DIRECTORY / "libreoffice.ods")


def test_placeholder_zeros_are_uncalculated_formulas(tmp_path):
    with pytest.raises(InputError, match="'either' has a formula with no stored value"):
        read_table(write_formulas(tmp_path / "t.xlsx", [0] * 6, True))


@pytest.mark.parametrize(("values", "requests_recalculation"), [([0] * 6, False), ([0, 0, 1, 1, 0, 0], True)])
def test_calculated_zeros_are_read(tmp_path, values, requests_recalculation):
    dataset = read_table(write_formulas(tmp_path / "t.xlsx", values, requests_recalculation))
    assert dataset.column("either").cells() == list(map(str, values))


def test_hidden_rows_and_columns_are_reported(tmp_path):
    workbook = make_workbook()
    for row in (3, 5, 40):
        workbook.active.row_dimensions[row].hidden = True
    workbook.active.column_dimensions["C"].hidden = True
    workbook.save(tmp_path / "t.xlsx")
    dataset = read_table(tmp_path / "t.xlsx")
    assert len(dataset) == 6
    row_warning, column_warning = check_cells(dataset).warnings
    assert "2 rows (3, 5)" in row_warning
    assert "1 column ('veil')" in column_warning


@pytest.mark.parametrize("suffix", ["ods", "xls"])
def test_libreoffice_workbook_is_read_with_its_merged_and_hidden_cells(suffix):
    """The synthetic files have merged groups, formulas in `either`, two hidden rows and a hidden column."""
    dataset = read_table(WORKBOOK_DIRECTORY / f"libreoffice.{suffix}")
    assert dataset.groups.cells() == ["000", "000", "001", "001", "002", "002"]
    assert dataset.codes.tolist() == [[0, 1], [1, 0]] * 3
    row_warning, column_warning = dataset.raw_table.warnings
    assert "2 rows (3, 5)" in row_warning
    assert "1 column ('veil')" in column_warning


def make_ods_cell(value, attributes=""):
    value_attributes = (
        'office:value-type="string"' if isinstance(value, str) else f'office:value-type="float" office:value="{value}"'
    )
    return f"<table:table-cell {value_attributes} {attributes}><text:p>{value}</text:p></table:table-cell>"


def make_ods_row(cells, attributes=""):
    content = "".join(cell if str(cell).startswith("<") else make_ods_cell(cell) for cell in cells)
    return f"<table:table-row {attributes}>{content}</table:table-row>"


def write_ods(path, *extra_rows):
    """Write ROWS and `extra_rows`, padded with repeated empty rows as LibreOffice does."""
    padding = make_ods_row(
        ['<table:table-cell table:number-columns-repeated="1024"/>'], 'table:number-rows-repeated="1048000"'
    )
    rows = "".join([*map(make_ods_row, ROWS), *extra_rows, padding])
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {ODS_NAMESPACES}><office:body><office:spreadsheet>"
            f'<table:table table:name="cases">{rows}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return path


def test_ods_file_is_read_with_its_merged_and_hidden_cells(tmp_path):
    merged = make_ods_row(["6.png", make_ods_cell("b", 'table:number-rows-spanned="2"'), 1])
    covered = make_ods_row(["7.png", "<table:covered-table-cell/>", 0], 'table:visibility="filter"')
    dataset = read_table(write_ods(tmp_path / "t.ods", merged, covered))
    assert "".join(dataset.label.cells()) == "abababbb"
    assert dataset.codes[:, 0].tolist() == [0, 0, 1, 1, 0, 0, 1, 0]
    assert "1 row (9)" in check_cells(dataset).warnings[0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (make_ods_row(["6.png", "a", '<table:table-cell table:formula="of:=1"/>']), "no stored value in row 8"),
        (
            make_ods_row(["6.png", "a", make_ods_cell("Err:502", 'table:formula="of:=1" office:string-value=""')]),
            "#ERROR!",
        ),
        (
            make_ods_row(
                [make_ods_cell(1, 'table:number-columns-repeated="999"')], 'table:number-rows-repeated="99999"'
            ),
            "limit",
        ),
        (
            make_ods_row([], 'table:number-rows-repeated="900000"') + make_ods_row(["stray"]),
            "too sparse to load",
        ),
    ],
    ids=["uncalculated", "error", "repeats", "sparse"],
)
def test_invalid_ods_file_is_rejected(tmp_path, row, cause):
    with pytest.raises(InputError, match=cause):
        read_table(write_ods(tmp_path / "t.ods", row))
