"""An ambiguous table is parsed correctly, or rejected with the options that resolve it. All data is synthetic."""

import codecs
import shlex
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import CONCEPTS, make_synthetic_table, read_rows

import clearcbm as cc
from clearcbm import InputError, read_table
from clearcbm.utils.files import write_csv

ROW_COUNT = 60


def build_table(**columns):
    """Return a table with three classes, one boolean concept and `columns`, each repeated to ROW_COUNT rows."""
    frame = pd.DataFrame({"image": [f"{row}.jpg" for row in range(ROW_COUNT)]})
    for name, cells in {"label": ["a", "b", "c"], "veil": ["yes", "no", "no", "yes", "no"], **columns}.items():
        frame[name] = np.resize(np.array(cells, dtype=object), ROW_COUNT)
    return frame


def write_inputs(directory, frame, features):
    frame.to_csv(directory / "cases.csv", index=False)
    np.save(directory / "features.npy", features)
    return directory / "cases.csv", "--features", directory / "features.npy"


@pytest.mark.parametrize(
    ("name", "id_format"),
    [
        ("patient_id", "P{}"),
        ("PatientID", "{}"),
        ("lesion id", "HAM_{}"),
        ("MRN", "{}"),
        ("who", "pt-{}"),
        ("_case", "{}"),
    ],
)
@pytest.mark.parametrize("concepts", [None, "veil"])
def test_an_undeclared_patient_id_column_is_ambiguous(name, id_format, concepts):
    frame = build_table(**{name: [id_format.format(row // 4) for row in range(ROW_COUNT)]})
    with pytest.raises(InputError, match=r"group=.* ignore="):
        read_table(frame, concepts=concepts)
    assert len(read_table(frame, concepts=concepts, group=name).groups.values) == 15
    assert read_table(frame, concepts=concepts, ignore=name).groups is None


def test_ids_that_are_unique_per_image_are_not_ambiguous():
    frame = build_table(patient_id=[f"P{row}" for row in range(ROW_COUNT)])
    assert read_table(pd.concat([frame, frame])).schema.names == ("veil",)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("sex", ["M", "F"]),
        ("Geschlecht", ["m", "f"]),
        ("localization", ["scalp", "ear"]),
        ("where", ["back", "face", "upper limb", "ear"]),
        ("left or right breast", ["LEFT", "RIGHT"]),
        ("image view", ["CC", "MLO"]),
        ("reader", ["R1", "R2"]),
        ("level_of_diagnostic_difficulty", ["low", "high"]),
        ("seven_point_score", [0, 1, 2, 3]),
        ("biopsed", [True, False]),
        ("management", ["excision", "none"]),
        ("dx_type", ["histo", "confocal"]),
        ("malignancy", [1, 2, 3, 4, 5]),
        ("risk", [0.1, 0.5, 0.9, 0.3]),
        ("b", ["no", "yes", "no"]),
    ],
)
def test_a_non_visual_column_is_a_concept_only_if_declared(name, cells):
    frame = build_table(**{name: cells})
    with pytest.raises(InputError, match="may be about"):
        read_table(frame)
    assert read_table(frame, ignore=name).schema.names == ("veil",)
    assert read_table(frame, concepts=["veil", name]).schema.names == ("veil", name)
    assert read_table(frame, given=name).column_mapping.covariates == (name,)


@pytest.mark.parametrize(
    "name", ["white_center", "lesion_shape", "fluid", "cleavage", "erythema_score", "has_back_color"]
)
def test_a_concept_whose_name_contains_a_non_visual_keyword_is_not_ambiguous(name):
    assert read_table(build_table(**{name: ["red", "red", "blue", "grey"]})).schema.names == ("veil", name)


@pytest.mark.parametrize(
    ("cells", "invalid_value"),
    [
        (["1.0", "0.0", "-1.0", ""], "-1"),
        (["True", "False", "UNK", "True"], "UNK"),
        (["yes", "no"] * 5 + ["equivocal"], "equivocal"),
        (["1", "-1", "", "1"], "-1"),
        (["0.25", "0.5", "0.75", "NA"], "NA"),
    ],
)
def test_an_invalid_value_is_ambiguous_and_the_suggested_keyword_marks_it_missing(cells, invalid_value):
    frame = build_table(extra=cells)
    dataset = read_table(frame, strict=False)
    assert repr(invalid_value) in dataset.diagnostics.ambiguities[0]
    resolved_dataset = read_table(frame, **dataset.diagnostics.suggested_keywords)
    assert resolved_dataset.schema.score_names == ("veil", "extra")
    assert np.isnan(resolved_dataset.annotations[frame.extra.str.startswith(invalid_value), 1]).all()


def test_suggested_missing_values_are_scoped_to_their_columns():
    frame = build_table(extra=["yes", "no", "none", "no"], shadow=["none", "faint"], itch=[0, 1] * 5 + [9])
    assert read_table(frame, strict=False).diagnostics.suggested_keywords == {"unknown": ("extra=none", "itch=9")}


def test_plus_and_minus_one_are_boolean_unless_another_column_also_has_zeros():
    dataset = read_table(build_table(extra=["1", "−1"]))
    assert dataset.schema.score_names == ("veil", "extra")
    assert dataset.annotations[:4, 1].tolist() == [1, 0, 1, 0]
    ambiguities = read_table(build_table(extra=[1, -1], oedema=[1, 0, -1, 0]), strict=False).diagnostics.ambiguities
    assert ["'extra'" in ambiguities[0], "'oedema'" in ambiguities[1]] == [True, True]


@pytest.mark.parametrize(
    ("cells", "expected_range", "needs_declaration"),
    [
        ([0, 0.25, 0.75, 1], (0, 1), False),
        (["0,1", "0,5", "0,25", "0,9"], (0, 1), False),
        ([1, 2.5, 3.25, 5], (1, 5), False),
        (range(20, 80, 3), (0, 100), True),
    ],
)
def test_a_fraction_or_a_rating_is_one_graded_concept(cells, expected_range, needs_declaration):
    dataset = read_table(build_table(extra=list(cells)), concepts="veil,extra" if needs_declaration else None)
    assert dataset.schema.concepts[1].range == expected_range
    low, high = expected_range
    grade = float(str(cells[1]).replace(",", "."))
    assert dataset.annotations[1, 1] == pytest.approx((grade - low) / (high - low))


def test_a_measurement_below_one_is_not_a_concept():
    assert read_table(build_table(pixel_spacing=[0.3, 0.5, 0.7, 0.9], extra=[0.007, 0.008])).schema.names == ("veil",)


@given(
    st.lists(
        st.lists(st.sampled_from(["crust", "scale", "thick scar", "ulcer"]), unique=True), min_size=1, max_size=20
    ),
    st.sampled_from(["|", "; ", "&"]),
)
def test_each_item_of_a_list_cell_is_a_concept(cells, separator):
    cells = [*cells, ["ulcer", "crust"], ["crust"], ["scale", "thick scar"]]
    dataset = read_table(build_table(extra=[separator.join(cell) or "none" for cell in cells]), concepts="extra")
    findings = [name.removeprefix("extra: ") for name in dataset.schema.score_names]
    assert findings == ["crust", "scale", "thick scar", "ulcer"]
    assert dataset.annotations[: len(cells)].tolist() == [[finding in cell for finding in findings] for cell in cells]


@pytest.mark.parametrize(
    "cells",
    [["ROUND", "OVAL", "ROUND-OVAL", "OVAL"], ["sharp", "not sharp - angular&blurred", "not sharp - blurred", "sharp"]],
)
def test_cells_that_may_be_lists_are_ambiguous(cells):
    with pytest.raises(InputError, match=r"several findings in a cell.*contains"):
        read_table(build_table(extra=cells))


@pytest.mark.parametrize(("yes", "no"), [("1.0", "0.0"), ("X", "")])
def test_one_hot_label_columns_must_be_declared_and_exclusive(yes, no):
    frame = build_table(MEL=[yes, no, no], NV=[no, yes, no], BKL=[no, no, yes]).drop(columns="label")
    with pytest.raises(InputError, match=r"label=\['MEL', 'NV', 'BKL'\]"):
        read_table(frame)
    with pytest.raises(InputError, match="'NV', 'BKL' may be about the outcome"):
        read_table(frame, label="MEL")
    frame.loc[3, "MEL"] = no
    dataset = read_table(frame, label="MEL,NV,BKL")
    assert (dataset.label.cells()[:4], dataset.schema.names) == (["MEL", "NV", "BKL", ""], ("veil",))
    frame.loc[0, "NV"] = yes
    with pytest.raises(InputError, match="row 2: more than one class"):
        read_table(frame, label=["MEL", "NV", "BKL"])


@pytest.mark.parametrize(("labels", "message"), [(["1", "01", "2"], "'01' and '1'"), (["a", "b", "a|b"], "several")])
def test_ambiguous_labels_are_rejected(labels, message):
    with pytest.raises(InputError, match=message):
        read_table(build_table(label=labels, veil=["yes", "no"]))


def test_a_bare_file_name_resolves_to_its_unique_subdirectory(tmp_path):
    for name in ("part_1/a.jpg", "part_2/deep/b.JPG", "part_1/c.jpg", "part_2/c.jpg", ".trash/a.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "part_1/loop").symlink_to(tmp_path)
    dataset = read_table(pd.DataFrame({"image": ["a", "b.jpg", "c", "other/a.jpg"], "label": "x"}), root=tmp_path)
    relative_paths = [path.relative_to(tmp_path).as_posix() for path in dataset.paths]
    assert relative_paths == ["part_1/a.jpg", "part_2/deep/b.JPG", "c", "other/a.jpg"]


def test_a_wrong_root_lists_only_the_first_missing_images(cli, tmp_path):
    build_table().to_csv(tmp_path / "cases.csv", index=False)
    report = cli("check", tmp_path / "cases.csv", status=2).out
    assert (report.count("no such file"), "and 55 more" in report) == (5, True)


def write_workbook(path, column, value):
    workbook = openpyxl.Workbook()
    frame = build_table(group=[f"P{row // 2}" for row in range(ROW_COUNT)], _spare=["x"])
    for row in [list(frame.columns), *frame.to_numpy().tolist()]:
        workbook.active.append(row)
    workbook.active.cell(5, list(frame.columns).index(column) + 1, value)
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    ("value", "message"), [("#N/A", "error #N/A"), ("#DIV/0!", "#DIV/0!"), ("=A1", "no stored value")]
)
def test_spreadsheet_errors_are_rejected_only_in_used_columns(tmp_path, feature_model, value, message):
    for column in ("image", "label", "group", "veil"):
        with pytest.raises(InputError, match=f"column '{column}'.*{message} in row 5"):
            read_table(write_workbook(tmp_path / "t.xlsx", column, value))
    with pytest.raises(InputError, match=f"column 'group'.*{message} in row 5"):
        feature_model.model.read(write_workbook(tmp_path / "t.xlsx", "group", value))
    assert len(read_table(write_workbook(tmp_path / "t.xlsx", "_spare", value))) == ROW_COUNT


def test_a_formula_whose_stored_value_is_empty_text_is_missing(tmp_path):
    with (
        zipfile.ZipFile(write_workbook(tmp_path / "a.xlsx", "veil", "=A1")) as source,
        zipfile.ZipFile(tmp_path / "b.xlsx", "w") as destination,
    ):
        for name in source.namelist():
            destination.writestr(name, source.read(name).replace(b'<c r="C5">', b'<c r="C5" t="str">'))
    assert read_table(tmp_path / "b.xlsx").codes[2:5, 0].tolist() == [0, -1, 0]


def test_csv_output_has_a_bom_and_loads_in_pandas(cli, tmp_path):
    frame, features = make_synthetic_table(200)
    inputs = write_inputs(tmp_path, frame.replace({"melanoma": "mélanome"}), features)
    cli("fit", *inputs, "--out", tmp_path / "model")
    cli("predict", tmp_path / "model", *inputs, "--out", tmp_path / "records.csv")
    write_csv(tmp_path / "other.csv", [["image", "nearest"], ["a.jpg", "mélanome"]])
    for path in (tmp_path / "records.csv", tmp_path / "other.csv"):
        assert path.read_bytes().startswith(codecs.BOM_UTF8)
        written_frame = pd.read_csv(path)
        assert (written_frame.columns[0], "mélanome" in set(written_frame.nearest)) == ("image", True)


def test_one_error_lists_every_ambiguity_and_its_suggested_command_succeeds(cli, tmp_path):
    frame, features = make_synthetic_table(240)
    frame["patient's id"] = [f"P{row // 3}" for row in range(240)]
    frame["sex, at birth"] = ["M", "F"] * 120
    frame["biopsy; $(taken)"] = ["yes", "no", "no"] * 80
    frame["oedema"] = ["1", "0", "-1", "0"] * 60
    frame["ulcer"] = ["X", "", "", "", ""] * 48
    frame["old"] = "x"
    message = cli(
        "fit", *write_inputs(tmp_path, frame, features), "--ignore", "old", "--out", tmp_path / "m", status=2
    ).err
    assert message.count("\n- column") == 5
    _, *tokens = shlex.split(message.splitlines()[-1])
    roles = dict(line.split(":", 1) for line in cli(*tokens).out.split("\n\n")[0].splitlines())
    assert roles["Group"].strip() == "patient's id"
    assert roles["Concepts"].strip() == ", ".join([*CONCEPTS, "oedema", "ulcer"])
    assert roles["Not used"].strip() == "sex, at birth, biopsy; $(taken), old"


def test_evaluate_ignores_ambiguous_columns_that_the_model_does_not_use(feature_model):
    frame, features = make_synthetic_table(90, seed=1)
    frame = frame.assign(sex=["M", "F"] * 45, patient_id=np.arange(90) // 3, itch=["1", "0", "#N/A"] * 30)
    assert feature_model.model.evaluate(frame, features)["rows"] == 90


def build_three_reader_table(case_count=200):
    frame, features = make_synthetic_table(case_count)
    reader_rows = pd.concat([frame, frame.assign(veil="yes", label=""), frame.assign(veil="", streaks="absent")])
    return reader_rows.assign(reader=np.repeat(["A", "B", "C"], case_count)), np.tile(features, (3, 1))


def test_several_readers_of_one_image_are_one_case(cli, tmp_path):
    frame, features = build_three_reader_table()
    dataset = read_table(frame, features=features, ignore="reader")
    pooled = dataset.pool_readers()
    first_reader = frame.iloc[:200]
    assert pooled.annotations[:200, 0].tolist() == np.where(first_reader.veil == "yes", 1, 0.5).tolist()
    assert pooled.annotations[:200, 4] == pytest.approx(np.where(first_reader.streaks == "absent", 1, 1 / 3))
    model = cc.ConceptBottleneck().fit(dataset)
    training_count = model.calibrated_model.class_sizes.sum()
    calibration_count = len(model.calibrated_model.decision_rule.rows)
    assert training_count + calibration_count + model.evaluation["rows"] == 200
    assert model.evaluate(dataset)["rows"] == model.evaluation["rows"]
    assert {item["index"] // 200 for item in model.suggest(dataset, count=500).recheck} <= {0}
    model.save(tmp_path / "model")
    cli("predict", tmp_path / "model", *write_inputs(tmp_path, frame, features), "--out", tmp_path / "records.csv")
    assert [row["image"] for row in read_rows(tmp_path / "records.csv")] == frame.image.tolist()


@given(st.permutations(range(7)))
def test_conflicting_labels_are_resolved_by_majority_in_any_row_order(order):
    frame = pd.DataFrame(
        {"image": list("aaabbcc"), "label": ["x", "y", "y", "x", "y", "", "x"], "veil": list("1101000")}
    )
    dataset = read_table(frame.iloc[order]).pool_readers()
    cases = {dataset.images.names[row]: dataset.label.cells()[row] for row in np.flatnonzero(~dataset.is_repeat)}
    assert cases == {"a": "y", "b": "", "c": "x"}


def test_rows_with_one_path_and_different_features_are_separate_cases_of_one_group():
    frame, features = make_synthetic_table(150)
    dataset = read_table(pd.concat([frame, frame]), features=np.vstack([features, features + 0.01]))
    calibration_rows = cc.ConceptBottleneck().fit(dataset).calibrated_model.decision_rule.rows
    assert len(calibration_rows) == 2 * len(np.unique(calibration_rows.groups))
