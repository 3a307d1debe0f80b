"""`read_table` on text files, and the inference of concept columns."""

import csv
import doctest
import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clearcbm import Dataset, InputError, read_table
from clearcbm.data.tables.cells import MAX_TABLE_BYTES
from clearcbm.utils.files import write_csv

ROWS = [
    ["image", "label", "split", "group", "veil", "streaks"],
    ["img/a.jpg", "melanoma", "train", "007", "yes", "irregular"],
    ["img/b.jpg", "nevus", "val", "006", "no", "NA"],
    ["img/c.jpg", "", "train", "008", "", "None"],
    ["img/d.jpg", "nevus", "test", "009", "yes", ""],
    ["img/e.jpg", "nevus", "train", "007", "no", "irregular"],
]
EXPECTED_CONTENT = {
    "images": [f"img/{name}.jpg" for name in "abcde"],
    "labels": ["melanoma", "nevus", "", "nevus", "nevus"],
    "splits": [0, 1, 0, 2, 0],
    "groups": ["007", "006", "008", "009", "007"],
    "scores": ["veil", "streaks=irregular", "streaks=na", "streaks=none"],
    "codes": [[1, 0], [0, 1], [-1, 2], [1, -1], [0, 0]],
}


def get_content(dataset):
    return {
        "images": [path.relative_to(dataset.images.root).as_posix() for path in dataset.paths],
        "labels": [label.lower() for label in dataset.label.cells()],
        "splits": dataset.splits.tolist(),
        "groups": dataset.groups.cells(),
        "scores": [name.lower() for name in dataset.schema.score_names],
        "codes": dataset.codes.tolist(),
    }


def read_csv_content(tmp_path, text, **options):
    (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(tmp_path / "t.csv", **options)


def read_with_column(values, name="extra", **options):
    labels = [("a", "b")[i % 2] for i in range(len(values))]
    veil = [("yes", "yes", "no")[i % 3] for i in range(len(values))]
    return read_table(pd.DataFrame({"image": "x.jpg", "label": labels, "veil": veil, name: values}), **options)


@given(
    delimiter=st.sampled_from(",;\t"),
    line_terminator=st.sampled_from(["\n", "\r\n", "\r"]),
    flags=st.lists(st.booleans(), min_size=7, max_size=7),
    boolean_words=st.sampled_from(
        [("yes", "no"), ("1", "0"), ("1.0", "0.000e+00"), ("１", "０"), ("TRUE", "False"), ("present", "absent")]
    ),
    random=st.randoms(use_true_random=False),
)
def test_formatting_variants_do_not_change_the_content(
    tmp_path_factory, delimiter, line_terminator, flags, boolean_words, random
):
    has_bom, has_title, has_gaps, has_index, has_backslashes, is_quoted, is_reordered = flags
    replacements = {"yes": boolean_words[0], "no": boolean_words[1], "val": "valid"}
    rows = []
    for row_index, row in enumerate(ROWS):
        cells = [random.choice([str, str.upper, str.title])(replacements.get(cell, cell)) for cell in row]
        cells[0] = row[0].replace("/", "\\") if has_backslashes else row[0]
        cells = [" " * random.randint(0, 1) + cell + random.choice(["", " ", "\xa0"]) for cell in cells]
        cells = cells[:4][::-1] + cells[4:] if is_reordered else cells
        rows.append([str(row_index or "")] * has_index + cells[:2] + [""] * has_gaps + cells[2:] + [""] * has_gaps)
        rows += [[], [""] * 3] * has_gaps
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=line_terminator, quoting=int(is_quoted))
    writer.writerows([["Clinic list, 2026; draft"], []] * has_title + rows)
    assert (
        get_content(read_csv_content(tmp_path_factory.mktemp("t"), "\ufeff" * has_bom + text.getvalue()))
        == EXPECTED_CONTENT
    )


@pytest.mark.parametrize(
    ("before", "after_header", "after"),
    [("```csv\n", "", "```\n"), ("", ",,,,-,(type)\n", ""), ("", "", "\nTotal,,,,2,\n"), ("", "", ",SUM,,,2,40%\n")],
)
def test_code_fences_and_unit_and_total_rows_are_skipped(tmp_path, before, after_header, after):
    header, *data_rows = (",".join(row) + "\n" for row in ROWS)
    assert (
        get_content(read_csv_content(tmp_path, before + header + after_header + "".join(data_rows) + after))
        == EXPECTED_CONTENT
    )


def test_data_rows_that_resemble_totals_or_units_are_kept(tmp_path):
    dataset = read_csv_content(tmp_path, "image,label\n(1),-\ntotal,1\nsum,0\ntotal,a\n")
    assert dataset.images.names == ("(1)", "total", "sum", "total")


@pytest.mark.parametrize("table_format", ["xlsx", "parquet", "frame"])
def test_xlsx_parquet_and_dataframe_give_the_same_content(tmp_path, table_format):
    frame = pd.DataFrame(ROWS[1:], columns=ROWS[0]).assign(veil=[1, 0, np.nan, 1, 0]).replace("", None)
    if table_format == "xlsx":
        with pd.ExcelWriter(tmp_path / "t.xlsx") as writer:
            pd.DataFrame({"notes": ["read me"]}).to_excel(writer, sheet_name="About")
            frame.to_excel(writer, sheet_name="Cases", startrow=2, startcol=1)
    if table_format == "parquet":
        frame.set_index(pd.Index([5, 3, 8, 1, 0])).to_parquet(tmp_path / "t.parquet")
    assert (
        get_content(read_table(frame if table_format == "frame" else tmp_path / f"t.{table_format}"))
        == EXPECTED_CONTENT
    )


def test_merged_cell_value_is_copied_to_each_row(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as writer:
        pd.DataFrame(ROWS[1:], columns=ROWS[0]).to_excel(writer, sheet_name="Cases", index=False)
        writer.sheets["Cases"].merge_cells("D2:D4")
    assert read_table(tmp_path / "t.xlsx").groups.cells() == ["007", "007", "007", "009", "007"]


@given(st.binary(max_size=200) | st.text(',;"\n\rab 1', max_size=80).map(lambda text: f"image,label\n{text}".encode()))
def test_arbitrary_bytes_are_read_or_raise_input_error(tmp_path_factory, raw):
    try:
        dataset = read_csv_content(tmp_path_factory.mktemp("t"), raw)
    except InputError as error:
        assert "t.csv" in str(error)
    else:
        assert dataset.codes.shape == (len(dataset), len(dataset.schema))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,label\né.jpg,a\n".encode("cp1252"), "CSV UTF-8"),
        ("image,label\na.jpg,a\n".encode("utf-16"), "CSV UTF-8"),
        ("image,label\na.jpg,a\0\n", "NUL characters.*CSV UTF-8"),
        ("", "is empty"),
        ("image,label\n", "no rows"),
        ("file,label\na.jpg,a\n", "no column 'image'.*image="),
        ("image,label,veil,Veil\na.jpg,a,1,0\n", "two columns named 'veil'"),
        ("image,label\na.jpg,a\nb,c.jpg,a\n", "row 3: 3 cells"),
        ('image,label,veil\na.jpg,a,"1\nb.jpg,b,0\nc.jpg,b,0\n', "line 2: unterminated quote"),
        ("image,label,split\na.jpg,a,train\nb.jpg,a,holdout\n", "row 3.*'holdout'"),
        ("image,label,split\na.jpg,a,train\nb.jpg,a,\n", "row 3.*is empty"),
    ],
)
def test_error_message_names_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_csv_content(tmp_path, text)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["X", "", "", "x"], "absent or unknown"),
        (["1", "", "", "1"], "absent or unknown"),
        (["0", "1", "NA", "1"], r"unknown=\['NA'\]"),
        (["yes", "no", "yse", "yes"], "'yse'"),
        (["0", "1", "#N/A", "1"], "spreadsheet error"),
    ],
)
def test_ambiguous_column_raises_input_error(values, message):
    with pytest.raises(InputError, match=message):
        read_with_column(values)


def test_options_resolve_ambiguous_columns():
    assert read_with_column(["X", "", "", "x"], blank_absent="extra").codes[:, 1].tolist() == [1, 0, 0, 1]
    assert read_with_column(["X", "", "", "x"], blank_unknown="extra").codes[:, 1].tolist() == [1, -1, -1, 1]
    assert read_with_column(["0", "1", "NA", "0"], unknown="NA").codes[:, 1].tolist() == [0, 1, -1, 0]
    assert read_with_column(["0", "1", "NA", "0"], concepts="extra").schema.score_names == (
        "extra=0",
        "extra=1",
        "extra=NA",
    )


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("extra", [f"P{i:03}" for i in range(40)]),
        ("patient_id", [f"P{i % 5}" for i in range(40)]),
        ("extra", [f"{i % 4}.5" for i in range(40)]),
        ("extra", [str(30 + i % 17) for i in range(40)]),
        ("extra", [f"2026-01-0{1 + i % 3}" for i in range(40)]),
        ("extra", [f"seen again after {i % 3} weeks by a colleague" for i in range(40)]),
        ("extra", [str(i % 2) for i in range(40)]),
    ],
)
def test_ids_measurements_notes_and_label_duplicates_are_concepts_only_if_declared(name, values):
    dataset = read_with_column(values, name)
    assert dataset.schema.names == ("veil",)
    assert name in dataset.diagnostics.skipped_columns
    assert read_with_column(values, name, concepts=[name]).schema.names == (name,)


def test_image_path_is_resolved_if_exactly_one_file_matches(tmp_path):
    (tmp_path / "Img").mkdir()
    for name in ("A.JPG", "b.png", "c.png", "c.jpg"):
        (tmp_path / "Img" / name).touch()
    dataset = read_csv_content(tmp_path, "image,label\nimg\\a.jpg,x\nImg/b,y\nImg/c,y\n")
    assert [path.relative_to(tmp_path).as_posix() for path in dataset.paths] == ["Img/A.JPG", "Img/b.png", "Img/c"]


def test_oversized_table_is_rejected_before_parsing(tmp_path, monkeypatch):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(MAX_TABLE_BYTES + 1)
    with pytest.raises(InputError, match="exceeds the size limit"):
        read_table(tmp_path / "t.csv")
    monkeypatch.setattr("clearcbm.data.tables.cells.MAX_TABLE_BYTES", 100_000)
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", " " * 1_000_000)
    with pytest.raises(InputError, match="exceeds the size limit"):
        read_table(tmp_path / "t.xlsx")


def test_escaped_formulas_round_trip(tmp_path):
    write_csv(tmp_path / "t.csv", [["image", "label"], ["=1+1.jpg", "@sum"], ["'-a.jpg", "+ve"]])
    assert (tmp_path / "t.csv").read_text().splitlines()[1:] == ["'=1+1.jpg,'@sum", "''-a.jpg,'+ve"]
    dataset = read_table(tmp_path / "t.csv")
    assert (dataset.images.names, dataset.classes) == (("=1+1.jpg", "'-a.jpg"), ("+ve", "@sum"))


@pytest.mark.parametrize("documented_object", [read_table, Dataset])
def test_docstring_examples_pass(documented_object):
    example = doctest.DocTestParser().get_doctest(documented_object.__doc__, {}, documented_object.__name__, None, None)
    failure_count, example_count = doctest.DocTestRunner().run(example)
    assert example_count and not failure_count
