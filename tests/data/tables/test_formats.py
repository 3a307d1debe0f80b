"""Any content of a Parquet file or a DataFrame, and any corrupt file, is read or rejected in bounded memory."""

import json
import sys
import zipfile
from decimal import Decimal
from fractions import Fraction

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import run_python

from clearcbm import InputError, read_table
from clearcbm.data.column_mapping import ColumnMapping
from clearcbm.data.inputs import InputSpec, expand_inputs

BASE_COLUMNS = {"image": ["a.jpg", "b.jpg", "c.jpg"], "label": ["x", "y", "y"], "veil": ["yes", "yes", "no"]}
EXPECTED_CONTENT = [["a.jpg", "b.jpg", "c.jpg"], ["x", "y", "y"], ["veil"], [[1], [1], [0]]]
HUGE_TIMESTAMP = 2**62
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")


def get_content(dataset):
    return [list(dataset.images.names), dataset.label.cells(), list(dataset.schema.names), dataset.codes.tolist()]


def read_in_subprocess(*paths):
    """Read `paths` in a process without pandas. Return each content or error message, and the peak memory in MB."""
    code = """
import json, pathlib, re, sys
class PandasImportBlocker:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, PandasImportBlocker())
from clearcbm import InputError, read_table
results = []
for path in sys.argv[1:]:
    try:
        data = read_table(path)
        results.append([data.images.names, data.label.cells(), data.schema.names, data.codes.tolist()])
    except InputError as error:
        results.append(str(error))
status = pathlib.Path("/proc/self/status")
peak = int(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]) >> 10 if status.exists() else None
print(json.dumps([results, peak]))
"""
    return json.loads(run_python(code, *paths))


def make_arrow_columns():
    """Return a column of two distinct values and a null for each Arrow type that is hard to convert."""
    nanoseconds = pa.array([1, 2, None], pa.timestamp("ns"))
    out_of_range_dates = pa.array([2**30, -(2**30), None], pa.date32())
    return {
        "nanoseconds": nanoseconds,
        "zoned": pa.array([1, 2, None], pa.timestamp("ns", "Europe/Paris")),
        "unknown_zone": pa.array([1, 2, None], pa.timestamp("us", "Mars/Olympus")),
        "out_of_range_time": pa.array([HUGE_TIMESTAMP, -HUGE_TIMESTAMP, None], pa.timestamp("us")),
        "out_of_range_zoned": pa.array([HUGE_TIMESTAMP, -HUGE_TIMESTAMP, None], pa.timestamp("ms", "+02:00")),
        "out_of_range_date": out_of_range_dates,
        "short_duration": pa.array([1, 2, None], pa.duration("ns")),
        "long_duration": pa.array([HUGE_TIMESTAMP, -HUGE_TIMESTAMP, None], pa.duration("s")),
        "time_of_day": pa.array([1001, 2001, None], pa.time64("ns")),
        "decimal": pa.array([Decimal("1.5"), Decimal(0), None], pa.decimal256(50, 10)),
        "half": pa.array(np.array([1.5, np.inf, np.nan], np.float16)),
        "binary": pa.array([b"\xff\x00", b"\xfe" * 5000, None]),
        "fixed": pa.array([b"\xff\x00", b"ab", None], pa.binary(2)),
        "uuid": pa.array([b"a" * 16, b"b" * 16, None], pa.uuid()),
        "json": pa.array(["{}", "[]", None], pa.json_()),
        "large": pa.array(["a", "b", None], pa.large_string()),
        "dictionary": nanoseconds.dictionary_encode(),
        "list": pa.array([[1], [2, None], None], pa.list_(pa.timestamp("ns"))),
        "words": pa.array([["a"], ["b", None], None]),
        "embedding": pa.array([[0.5] * 768, [0.25] * 768, None]),
        "struct": pa.StructArray.from_arrays(
            [out_of_range_dates, nanoseconds], ["a", "b"], mask=out_of_range_dates.is_null()
        ),
        "map": pa.array([[("a", 1)], [("a", 2)], None], pa.map_(pa.string(), pa.duration("ns"))),
    }


@pytest.mark.parametrize("name", make_arrow_columns())
def test_any_arrow_type_is_read_with_distinct_values(tmp_path, name):
    table = pa.table(BASE_COLUMNS | {"_extra": make_arrow_columns()[name]})
    pq.write_table(table, tmp_path / "t.parquet")
    for source in (tmp_path / "t.parquet", table.to_pandas(types_mapper=pd.ArrowDtype)):
        dataset = read_table(source)
        assert get_content(dataset) == EXPECTED_CONTENT
        assert sorted(dataset.column("_extra").codes[:2]) == [0, 1]
        assert dataset.column("_extra").cells()[2] == ""


def test_parquet_needs_no_pandas(tmp_path):
    extras = {f"_{name}": column for name, column in make_arrow_columns().items()}
    visits = {"visit": pa.array([1, 2, 2], pa.timestamp("ns"))}
    pq.write_table(pa.table(BASE_COLUMNS | extras | visits), tmp_path / "t.parquet")
    assert read_in_subprocess(tmp_path / "t.parquet")[0] == [EXPECTED_CONTENT]


def test_bytes_and_decimals_are_formatted_as_text(tmp_path):
    columns = {
        "image": [name.encode() for name in BASE_COLUMNS["image"]],
        "veil": pa.array([Decimal(1), Decimal(1), Decimal(0)], pa.decimal128(20, 10)),
    }
    pq.write_table(pa.table(BASE_COLUMNS | columns), tmp_path / "t.parquet")
    assert get_content(read_table(tmp_path / "t.parquet")) == EXPECTED_CONTENT


OBJECTS = st.recursive(
    st.one_of(
        st.none(),
        st.floats(),
        st.decimals(),
        st.binary(),
        st.text(st.characters(categories=["Cs", "Ll", "Cc"])),
        st.datetimes(),
        st.timedeltas(),
        st.complex_numbers(),
        st.sampled_from([pd.NA, pd.NaT, Fraction(1, 3), np.datetime64("20000-01-01")]),
        st.integers(0, 3).map(lambda dimensions: np.ones((5,) * dimensions)),
        st.builds(np.zeros, st.just(0)),
        st.builds(pd.Series, st.just([1, 2])),
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@given(st.lists(OBJECTS, min_size=3, max_size=3))
def test_arbitrary_objects_in_an_unused_column_have_no_effect(values):
    cells = np.empty(3, dtype=object)
    for row, value in enumerate(values):
        cells[row] = value
    dataset = read_table(pd.DataFrame(BASE_COLUMNS).assign(_extra=pd.Series(cells, dtype=object)))
    assert get_content(dataset) == EXPECTED_CONTENT
    assert all(cell.encode().decode() == cell for cell in dataset.column("_extra").cells())


@pytest.mark.parametrize(
    "values",
    [
        pd.to_datetime([1, 2, None]).tz_localize("Asia/Tokyo"),
        pd.to_timedelta([1, 2, None]),
        np.array(["20000-01-01", "-5000-01-01", "NaT"], "datetime64[s]"),
        pd.PeriodIndex(["2026-01", "2026-02", None], freq="M"),
        pd.cut([1, 5, np.nan], 2),
        pd.arrays.SparseArray([1.0, 2.0, np.nan]),
        pd.array([1, 2, None], "Int64"),
        pd.Series([np.zeros(768), np.ones(768), None]),
        pd.Series([10**5000, Decimal(1), Decimal("sNaN")], dtype=object),
    ],
    ids=lambda values: str(values.dtype),
)
def test_any_pandas_type_is_read_with_distinct_values(values):
    dataset = read_table(pd.DataFrame(BASE_COLUMNS).assign(_extra=values))
    assert get_content(dataset) == EXPECTED_CONTENT
    assert sorted(dataset.column("_extra").codes[:2]) == [0, 1]
    assert dataset.column("_extra").cells()[2] == ""


def test_named_indexes_and_column_levels_are_read_as_columns():
    frame = pd.DataFrame(BASE_COLUMNS)
    assert get_content(read_table(frame.set_index(["image", "label"]))) == EXPECTED_CONTENT
    assert get_content(read_table(frame.set_index("image", drop=False))) == EXPECTED_CONTENT
    levels = pd.MultiIndex.from_tuples([("image", ""), ("label", ""), ("blue", "veil")])
    assert read_table(frame.set_axis(levels, axis=1)).schema.names == ("blue veil",)
    for duplicated in (frame[["image", "label", "veil", "veil"]], frame.set_index(["veil", "veil"])):
        with pytest.raises(InputError, match="two columns named 'veil'"):
            read_table(duplicated)


def test_lone_surrogates_are_escaped():
    columns = {"image": ["\udce9.jpg", "b.jpg", "c.jpg"], "label": ["\ud800", "y", "y"]}
    frame = pd.DataFrame(BASE_COLUMNS | columns, dtype=object)
    dataset = read_table(frame)
    assert dataset.classes == ("\\ud800", "y")
    assert dataset.paths[0].name == "\udce9.jpg"  # Python's representation of a file name that is not UTF-8
    for source in (frame, dataset):
        assert next(expand_inputs(source, InputSpec(ColumnMapping())))[0] == "\\udce9.jpg"


def write_decompression_bombs(directory):
    """Write files under 100 kB that each decode to more than a gigabyte."""
    long_string = pa.array(["x" * 1_000_000])
    repeated = pa.DictionaryArray.from_arrays(np.zeros(5000, np.int32), long_string)
    columns = {
        "dictionary": repeated,
        "one_list": pa.ListArray.from_arrays([0, 5000], repeated),
        "struct": pa.StructArray.from_arrays([repeated], ["text"]),
        "fixed": pa.chunked_array([pa.array([b"x" * 1_000_000], pa.binary(1_000_000))] * 1100),
        "prefixes": pa.chunked_array([long_string] * 1100),
    }
    for name, column in columns.items():
        encoding = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"} if name == "prefixes" else {}
        settings = {"compression": "zstd", "store_schema": False, "write_statistics": False, **encoding}
        settings["dictionary_pagesize_limit"] = 1 << 22
        pq.write_table(pa.table({"image": column}), directory / f"{name}.parquet", **settings)
        assert (directory / f"{name}.parquet").stat().st_size < 100_000
    return [directory / f"{name}.parquet" for name in columns]


@linux_only
def test_parquet_decompression_bomb_is_rejected_in_bounded_memory(tmp_path):
    results, peak_memory_mb = read_in_subprocess(*write_decompression_bombs(tmp_path))
    assert [result for result in results if "exceeds the size limit" not in result] == []
    assert peak_memory_mb < 500


@pytest.mark.parametrize(
    "column",
    [
        pa.array([[0] * 100_000] * 3),
        pa.array(["x" * 500_000] * 3, pa.large_string()),
        pa.array(["x" * 500_000] * 3, pa.json_()),
        pa.array([[("key", "x" * 500_000)]] * 3, pa.map_(pa.string(), pa.string())),
    ],
    ids=lambda column: str(column.type),
)
def test_repeated_values_count_towards_the_limit_each_time(tmp_path, monkeypatch, column):
    pq.write_table(pa.table(BASE_COLUMNS | {"_extra": column}), tmp_path / "t.parquet")
    monkeypatch.setattr("clearcbm.data.tables.cells.MAX_TABLE_BYTES", 3_000_000)
    assert get_content(read_table(tmp_path / "t.parquet")) == EXPECTED_CONTENT
    monkeypatch.setattr("clearcbm.data.tables.cells.MAX_TABLE_BYTES", 1_000_000)
    with pytest.raises(InputError, match="exceeds the size limit"):
        read_table(tmp_path / "t.parquet")


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY", None])
def test_every_string_encoding_is_read_across_row_groups(tmp_path, encoding):
    settings = {"use_dictionary": False, "column_encoding": encoding} if encoding else {}
    table = pa.table(BASE_COLUMNS | {"_tags": [["a"], ["b"], ["c"]]})
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=2, **settings)
    assert get_content(read_table(tmp_path / "t.parquet")) == EXPECTED_CONTENT


def make_workbook():
    workbook = openpyxl.Workbook()
    for row in [list(BASE_COLUMNS), *zip(*BASE_COLUMNS.values(), strict=True)]:
        workbook.active.append(row)
    return workbook


@linux_only
def test_sparse_xlsx_sheet_is_read_in_bounded_memory(tmp_path):
    references = ["A1048576", "Z1048576", "XFD2", "XFD5000", "XFD1048576"]
    for reference in references:
        workbook = make_workbook()
        workbook.active[reference] = " "
        workbook.create_sheet("Notes")[reference] = "checked"
        workbook.save(tmp_path / f"{reference}.xlsx")
    results, peak_memory_mb = read_in_subprocess(*(tmp_path / f"{reference}.xlsx" for reference in references))
    assert results == [EXPECTED_CONTENT] * len(references)
    assert peak_memory_mb < 200


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
@given(random=st.randoms(use_true_random=True))
def test_corrupt_file_is_read_or_raises_input_error(tmp_path_factory, suffix, random):
    def corrupt_bytes(raw):
        start = random.randrange(len(raw))
        return raw[:start] + random.randbytes(2) + raw[start + 2 :]

    path = tmp_path_factory.mktemp("t") / f"t.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.table(BASE_COLUMNS), path, store_schema=False)
        path.write_bytes(corrupt_bytes(path.read_bytes()))
    else:
        make_workbook().save(path)
        with zipfile.ZipFile(path) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
        corrupt_member = random.choice(sorted(parts))
        with zipfile.ZipFile(path, "w") as archive:
            for name, raw in parts.items():
                archive.writestr(name, corrupt_bytes(raw) if name == corrupt_member else raw)
    try:
        dataset = read_table(path)
    except InputError as error:
        assert path.name in str(error)
    else:
        assert dataset.codes.shape == (len(dataset), len(dataset.schema))
