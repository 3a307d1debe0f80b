"""Missing-value codes and quantities with a unit, in training tables and in inference tables."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from support.helpers import make_synthetic_table

from clearcbm import ConceptBottleneck, InputError, load, read_table
from clearcbm.data.column_values import split_items
from clearcbm.data.encoding import format_annotations, read_covariates
from clearcbm.data.numeric_values import find_missing_codes
from clearcbm.utils.errors import join_items

ROW_COUNT = 240
AGES = np.random.default_rng(0).integers(24, 86, ROW_COUNT)


def find_codes(numbers):
    values, counts = np.unique(np.asarray(numbers, dtype=float), return_counts=True)
    return find_missing_codes([f"{value:g}" for value in values], values.tolist(), counts.tolist())


def make_table(seed=0, **columns):
    frame, features = make_synthetic_table(ROW_COUNT, seed)
    return frame.assign(**columns), features


def write_table(directory, name, seed=0, **columns):
    frame, features = make_table(seed, **columns)
    frame.to_csv(directory / f"{name}.csv", index=False)
    np.save(directory / f"{name}.npy", features)
    return [directory / f"{name}.csv", "--features", directory / f"{name}.npy"]


def extract_flag(message, name):
    return shlex.split(re.search(rf"pass (--{name} [^\s;]+?)[.;]?(\s|$)", message)[1])


def replace_every_tenth(values, code):
    return [code if index % 10 == 0 else value for index, value in enumerate(values)]


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        (AGES, [999]),
        (AGES, [999.9]),
        (AGES, [-99]),
        (AGES, [-1]),
        (AGES, [888, 9999]),
        (AGES, [99] * 20),
        (AGES, [88] * 20 + [99] * 20),
        (AGES, [0] * 5),
        (AGES / 10 - 5, [-999]),
        ([1, 2, 3] * 50, [-9, -8]),
        ([1, 2, 3] * 50, [88, 99]),
        ([0, 1, 2, 3, 4, 5] * 30, [9, 9]),
        ([0, 1] * 50, [8, 9]),
        ([0, 1, 2, 3, 4, 5, 6] * 30, [9] * 10),
        (AGES, [255] * 20),
        (AGES, [-32768] * 20),
        (AGES, [-3, -1]),
    ],
)
def test_isolated_codes_are_found(values, codes):
    assert find_codes([*values, *codes]) == [f"{code:g}" for code in sorted(set(codes))]


@pytest.mark.parametrize(
    "values",
    [
        [*AGES, 88, 99],
        [1, 2, 3] * 50 + [5],
        [0, 1, 2] * 50 + [7],
        [-2, -1, 0, 1, 2] * 9,
        [-1, 1] * 9,
        [0, 2, 3] * 9,
        [6, 7, 8, 9] * 30,
        [*range(88, 100)] * 9,
        [0, 1, 5, 10, 90, 95, 99] * 9,
        [0, 30, 50, 70, 99] * 9,
        [*AGES, *[0] * 100],
        [*AGES, -80, -95],
    ],
)
def test_valid_values_are_not_codes(values):
    assert find_codes(values) == []


def test_skewed_measurements_and_counts_have_no_codes():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        size = rng.integers(50, 500)
        samples = [rng.lognormal(2, 1.3, size).round(seed % 2), rng.poisson(1.5, size), rng.normal(0, 9, size).round()]
        assert [find_codes(sample) for sample in samples] == [[], [], []], seed


def test_items_with_commas_and_quotes_round_trip():
    items = ("size, mm=999", 'note=a "b"', "NA")
    assert split_items(join_items(items)) == items


def test_code_in_label_or_concept_is_ambiguous_and_becomes_missing_in_its_column_only():
    labels = replace_every_tenth([1, 2] * 120, -9)
    frame, _ = make_table(label=labels, border=replace_every_tenth([1, 2, 3] * 80, 9), _count=[9, 8] * 120)
    suggestions = read_table(frame, strict=False).diagnostics.suggested_keywords
    assert suggestions == {"unknown": ("label=-9", "border=9")}
    dataset = read_table(frame, **suggestions)
    assert (dataset.classes, dataset.column("border").values) == (("1", "2"), ("1", "2", "3"))
    assert dataset.column("_count").is_filled.all()
    assert read_table(frame, accept="label=-9,border=9").classes == ("-9", "1", "2")
    with pytest.raises(InputError, match="holds -9"):
        read_table(frame, concepts="veil", codebook={"classes": {"a": ["1"], "b": ["*"]}})
    with pytest.raises(InputError, match="no column 'lable'"):
        read_table(frame, unknown="lable=-9")


@pytest.mark.parametrize("code", ["(9)", "9-"])
def test_negative_code_in_accounting_format_is_ambiguous(code):
    frame, _ = make_table(border=replace_every_tenth([1, 2, 3] * 80, code))
    assert read_table(frame, strict=False).diagnostics.suggested_keywords == {"unknown": (f"border={code}",)}


def test_code_among_value_labels_is_ambiguous():
    frame, _ = make_table(border=replace_every_tenth(["smooth", "rough"] * 120, 99), sex=["M", "F", 9] * 80)
    frame["label"] = replace_every_tenth(frame.label, -9)
    assert read_table(frame, given="sex", strict=False).diagnostics.suggested_keywords == {
        "unknown": ("label=-9", "sex=9", "border=99")
    }


@pytest.mark.parametrize("cells", [["2D", "3D"], ["1a", "2a", "3a"], [a + b for a in "1234" for b in "abc"]])
def test_grade_letter_is_not_a_unit(cells):
    frame, _ = make_table(stage=np.resize(cells, ROW_COUNT))
    assert read_table(frame, given="stage").covariates[0].categories == tuple(cells)


def test_both_suggested_flags_work_and_preserve_the_codebook_unknown_key(cli, tmp_path):
    table = write_table(tmp_path, "t", age=["NA", *replace_every_tenth(AGES, 999)[1:]])
    (tmp_path / "c.toml").write_text('given = ["age"]\nunknown = ["NA"]')
    command = ["check", *table, "--codebook", tmp_path / "c.toml"]
    message = cli(*command, status=2).out
    assert re.search(r"age +24 .*highest 85", cli(*command, *extract_flag(message, "unknown")).out)
    assert re.search(r"age +1 .*highest 999", cli(*command, *extract_flag(message, "accept")).out)


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    frame, features = make_table(age=replace_every_tenth(AGES, -9))
    directory = tmp_path_factory.mktemp("ages") / "model"
    ConceptBottleneck().fit(read_table(frame, features=features, given="age", unknown="age=-9")).save(directory)
    return directory


@pytest.mark.parametrize("command", ["predict", "evaluate", "calibrate"])
def test_unseen_code_at_inference_is_ambiguous(cli, tmp_path, saved_model, command):
    table = write_table(tmp_path, "new", seed=1, age=[999, -9, *AGES[2:]])
    arguments = [command, saved_model, *table, *(["--out", tmp_path / "m"] if command == "calibrate" else [])]
    message = cli(*arguments, status=2).err
    assert "holds 999, while the model was fitted on 24 to 85" in message
    for flag_name in ("accept", "unknown"):
        cli(*arguments, *extract_flag(message, flag_name))


@pytest.mark.parametrize("ages", [[99], [50, 51, 99], [50, 51, 52, 88], [50, 55, 60, 90, 90], [50, 52, 60, 99, 99]])
def test_small_batch_with_a_high_age_is_predicted(ages):
    frame, features = make_table(age=AGES % 20 + 50)
    model = ConceptBottleneck().fit(read_table(frame, features=features, given="age"))
    cases = model.predict(frame[: len(ages)].assign(age=ages), features[: len(ages)])
    assert [case.given["age"] for case in cases] == ages
    with pytest.raises(InputError, match="holds 999"):
        model.predict(frame[:1].assign(age=999), features[:1])


def test_inference_table_is_read_with_the_stored_codes_and_units(saved_model):
    model = load(saved_model)
    frame, features = make_synthetic_table(4, seed=1)
    cases = model.predict(frame.assign(age=["058Y", "018M", -9, 999]), features, codebook={"unknown": ["age=999"]})
    assert [case.given["age"] for case in cases] == [58, 1.5, None, None]
    with pytest.raises(InputError, match="'58 kg' is invalid"):
        model.predict(frame.assign(age="58 kg"), features)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["058Y", "018M", "040Y"], [58, 1.5, 40]),
        (["58 y", "61 years", "40"], [58, 61, 40]),
        (["12 mm", "1.2 cm", "30mm"], [12, 12, 30]),
        (["5 mg/L", "7,5 mg/l", "9 mg/L"], [5, 7.5, 9]),
    ],
)
def test_quantities_are_converted_to_a_common_unit(cells, expected):
    dataset = read_table(make_synthetic_table(3)[0].assign(label=list("aab"), x=cells), concepts="veil", given="x")
    assert read_covariates(dataset, dataset.covariates)[:, 0].tolist() == expected


@pytest.mark.parametrize("cells", [["12", "14", "1.2 cm"], [f"{size} mm" for size in range(20)] + ["3 kg"]])
def test_incompatible_units_are_rejected(cells):
    frame = make_synthetic_table(len(cells))[0].assign(x=cells)
    with pytest.raises(InputError, match="write those as plain numbers"):
        _ = read_table(frame, concepts="veil", given="x").covariates


def test_saved_model_converts_quantities_to_its_units(tmp_path):
    sizes = [f"{age} mm" for age in AGES]
    frame, features = make_table(depth=sizes, extent=sizes)
    dataset = read_table(frame, features=features, concepts="veil,extent", given="depth")
    ConceptBottleneck().fit(dataset).save(tmp_path / "model")
    model = load(tmp_path / "model")
    later_dataset = model.read(frame.assign(depth="4.5 cm", extent="5 cm"), features)
    assert read_covariates(later_dataset, model.calibrated_model.covariate_indicators.covariates)[0, 0] == 45
    assert format_annotations(later_dataset, model.calibrated_model.schema.concepts[1])[0] == "50"


def test_sparse_categories_are_ambiguous():
    frame, _ = make_table(band=[f"aged {age}" for age in AGES // 2])
    with pytest.raises(InputError, match=r"31 categories in 240 rows.*accept=\['band'\]"):
        read_table(frame, given="band")
    assert read_table(frame, given="band", accept="band").covariates[0].kind == "category"


@pytest.mark.parametrize(
    ("name", "grades", "is_incomplete"),
    [("_birads", (1, 2, 3, 4), True), ("_score", (2, 3, 4, 5), True), ("_score", (1, 2, 3, 4), False)],
)
def test_comparator_score_of_zero_that_may_mean_incomplete_is_ambiguous(name, grades, is_incomplete):
    frame, features = make_table()
    is_melanoma = frame.label == "melanoma"
    scores = pd.Series(np.take(grades, 2 * is_melanoma + frame.index % 2)).mask(~is_melanoma & (frame.index < 40), 0)
    frame = frame.assign(label=np.where(is_melanoma, "melanoma", "other"), **{name: scores})

    def fit_with_comparator(**options):
        dataset = read_table(frame, features=features, **options)
        return ConceptBottleneck().fit(dataset, against=f"{name}:melanoma").evaluation["against"]

    if is_incomplete:
        with pytest.raises(InputError, match=rf"unknown=\['{name}=0'\].*accept=\['{name}=0'\]"):
            fit_with_comparator()
        assert fit_with_comparator(unknown=f"{name}=0")["left_out"] > 0
    assert fit_with_comparator(accept=f"{name}=0" if is_incomplete else None)["left_out"] == 0


def test_comparator_score_of_zero_with_non_monotonic_risk_is_ambiguous():
    frame, features = make_table()
    is_melanoma = frame.label == "melanoma"
    scores = np.where(frame.index < 80, 0, 1 + 2 * is_melanoma + frame.index % 2)
    frame = frame.assign(label=np.where(is_melanoma, "melanoma", "other"), _score=scores)
    with pytest.raises(InputError, match=r"unknown=\['_score=0'\]"):
        ConceptBottleneck().fit(read_table(frame, features=features), against="_score")
