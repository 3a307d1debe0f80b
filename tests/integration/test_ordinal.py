"""`--task ordinal`, through the public interfaces. All data is synthetic."""

import json
import re
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.metrics import cohen_kappa_score
from support.grades import GRADES, make_grade_table
from support.helpers import read_rows
from support.server import create_client

import clearcbm as cc
from clearcbm.data.grades import report_empty_grades
from clearcbm.metrics.comparison import compare_kappas
from clearcbm.metrics.grades import compute_agreement_metrics
from clearcbm.models.grade_scale import find_grade_ranges
from clearcbm.models.tasks import get_task
from clearcbm.reporting.warnings import get_metric_warnings

POSITIVE = ("moderate", "severe")


def fit_grades(frame, features, **options):
    return cc.ConceptBottleneck(order=GRADES, **options).fit(cc.read_table(frame, features=features, given="age"))


def read_labels(labels, **keywords):
    frame = pd.DataFrame({"image": [f"{index}.png" for index in range(len(labels))], "label": labels, "sign": "yes"})
    return cc.read_table(frame, concepts="sign", **keywords)


def is_interval(label_set):
    return all(GRADES.index(upper) - GRADES.index(lower) == 1 for lower, upper in pairwise(label_set))


@pytest.fixture(scope="module")
def model():
    return fit_grades(*make_grade_table(), positive=POSITIVE)


@pytest.fixture(scope="module")
def new_table():
    return make_grade_table(300, seed=1)


@pytest.fixture(scope="module")
def cases(model, new_table):
    return model.predict(*new_table)


@pytest.mark.parametrize(
    "grades",
    [("-1", "0.5", "2", "10"), ("3", "4a", "4b", "5"), ("Grade 2", "grade 10"), ("stage IIa", "stage IV", "stage IX")],
)
def test_numbered_grades_are_in_numeric_order(grades):
    dataset = read_labels(grades[::-1], task="ordinal", accept="label")
    assert dataset.classes == grades and dataset.labels.tolist() == list(range(len(grades)))[::-1]


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (None, r"no numeric order.*order=\['none', 'mild', 'moderate', 'severe'\]"),
        ("none,mild,severe", "lacks 'moderate' of column 'label': list every grade"),
        ("none,mild,modrate,severe", "no row has 'modrate'. Did you mean 'moderate'"),
        ("none,mild,moderate,severe,Mild", "repeats 'mild'"),
    ],
)
def test_invalid_order_is_rejected(order, message):
    with pytest.raises(cc.InputError, match=message):
        read_labels(GRADES, task="ordinal", order=order)


def test_readers_grades_are_pooled_by_their_median():
    frame = pd.DataFrame({"image": [*"aaaabbccc"], "label": np.array(GRADES)[[0, 1, 2, 3, 0, 2, 0, 0, 3]]})
    dataset = cc.read_table(frame.assign(sign="yes"), concepts="sign", order=GRADES).pool_readers()
    assert dataset.labels[~dataset.is_repeat].tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("labels", "flags", "hint_count"),
    [
        (GRADES, [], 1),
        ("0123", [], 1),
        ("0123", ["--task", "multiclass"], 0),
        ("0101", [], 0),
        (("cat", "dog", "class 1", "class 2"), [], 0),
    ],
)
def test_check_hints_at_undeclared_grades(cli, tmp_path, labels, flags, hint_count):
    frame, features = make_grade_table(120)
    frame.assign(label=frame.label.map(dict(zip(GRADES, labels, strict=True)))).to_csv(tmp_path / "t.csv", index=False)
    np.save(tmp_path / "f.npy", features)
    output = cli("check", tmp_path / "t.csv", "--features", tmp_path / "f.npy", *flags).out
    assert output.count("--task ordinal") == hint_count


@pytest.mark.parametrize("positive", ["mild", "mild,moderate", "none,severe", "mild,severe"])
def test_positive_grades_must_be_one_end_of_the_order(model, new_table, positive):
    with pytest.raises(cc.InputError, match="is not one end of the order"):
        fit_grades(*new_table, positive=positive)
    with pytest.raises(cc.InputError, match="is not one end of the order"):
        model.calibrate(*new_table, positive=positive)


def test_referral_can_be_for_the_lowest_grades(model, new_table):
    case = model.calibrate(*new_table, positive="none,mild").predict(*new_table)[0]
    assert case.risk == pytest.approx(case.probabilities["none"] + case.probabilities["mild"])


@given(arrays(bool, (3, 6)))
def test_completed_set_is_the_smallest_interval_that_contains_it(sets):
    for original, completed in zip(sets, get_task("ordinal").complete_sets(sets), strict=True):
        indices = np.flatnonzero(original)
        assert np.flatnonzero(completed).tolist() == (list(range(indices[0], indices[-1] + 1)) if indices.size else [])


@pytest.mark.parametrize("coverage", ["marginal", "balanced", "per-class"])
def test_sets_are_intervals_and_cover_in_every_stratum(coverage):
    """`scar` makes "mild" unlike its neighbors, so thresholds alone would leave gaps."""
    model = fit_grades(*make_grade_table(is_monotonic=False), coverage=coverage, confidence=0.9)
    coverages = []
    for seed in range(2, 8):
        frame, features = make_grade_table(400, seed=100 + seed, is_monotonic=False)
        calibrated = model.calibrate(*make_grade_table(400, seed=seed, is_monotonic=False))
        for table, has_interventions in ((frame, False), (frame.assign(_age=np.nan), False), (frame, True)):
            cases = calibrated.predict(table, features, readings=has_interventions)
            assert all(is_interval(case.label_set) for case in cases)
            coverages.append(np.mean([label in case.label_set for label, case in zip(frame.label, cases, strict=True)]))
    assert np.mean(coverages) > 0.89 and min(coverages) > 0.84


def test_expected_grade_is_the_mean_position(cases, feature_model):
    frame = cases.to_frame()
    expected = frame[[f"probability:{grade}" for grade in GRADES]].to_numpy() @ np.arange(len(GRADES))
    assert frame.expected_grade.to_numpy() == pytest.approx(expected)
    assert cases[0].to_dict()["expected_grade"] == pytest.approx(expected[0])
    assert "expected_grade" not in feature_model.model.predict(features=feature_model.features[:1])[0].to_dict()


def test_kappa_and_mae_match_their_definitions(model, new_table, cases):
    true_grades = new_table[0].label.map(GRADES.index).to_numpy()
    predicted_grades = np.array([GRADES.index(case.nearest) for case in cases])
    metrics = model.evaluate(*new_table, by="_site")
    expected_kappa = cohen_kappa_score(true_grades, predicted_grades, weights="quadratic")
    assert metrics["quadratic_kappa"] == pytest.approx(expected_kappa)
    assert metrics["mae"] == pytest.approx(np.abs(true_grades - predicted_grades).mean())
    for subset in (metrics.metrics, metrics["by"]["north"]):
        for name in ("quadratic_kappa", "mae"):
            assert subset["intervals"][name][0] < subset[name] < subset["intervals"][name][1]


def test_agreement_intervals_contain_the_population_values():
    rng = np.random.default_rng(0)
    true_grades = rng.choice(4, 30_000, p=[0.4, 0.3, 0.2, 0.1])
    predicted_grades = np.clip(true_grades + np.rint(rng.normal(0, 0.8, len(true_grades))).astype(int), 0, 3)
    population = {
        "quadratic_kappa": cohen_kappa_score(true_grades, predicted_grades, weights="quadratic"),
        "mae": np.abs(true_grades - predicted_grades).mean(),
    }
    samples = np.arange(6000).reshape(100, 60)
    intervals = [compute_agreement_metrics(predicted_grades[rows], true_grades[rows], rows)[1] for rows in samples]
    for name, value in population.items():
        assert np.mean([interval[name][0] <= value <= interval[name][1] for interval in intervals]) > 0.9


def test_agreement_without_errors_or_variation_claims_no_certainty():
    grades = np.arange(20) % 4
    _, intervals = compute_agreement_metrics(grades, grades, np.arange(20))
    assert intervals["quadratic_kappa"][0] < 0.95 and intervals["mae"][1] > 0.1
    assert compute_agreement_metrics(grades, grades * 0, np.arange(20))[0]["quadratic_kappa"] is None


@given(arrays(float, 5, elements=st.floats(0.05, 2)), arrays(float, 5, elements=st.floats(-5, 5)), st.floats(-20, 20))
def test_grade_ranges_give_the_highest_logit(steps, intercepts, total):
    loadings = np.cumsum(steps)
    logits = intercepts + loadings * total
    grade = next(grade for grade, (_, high) in find_grade_ranges(loadings, intercepts).items() if total <= high)
    assert logits[grade] == pytest.approx(logits.max(), abs=1e-9)


def test_one_rule_says_what_raises_the_grade(model):
    rules = model.rules()
    assert list(rules) == list(GRADES) and str(rules).count("What raises the grade") == 1
    phrases = {line.phrase for line in rules["mild"].scale.lines}
    assert {"exudate: present", "bleeding: present", "clear margin: absent"} <= phrases


def test_total_of_the_explanation_gives_the_predicted_grade(model, cases):
    corrected_model = model.calibrate(*make_grade_table(600, seed=2, is_monotonic=False))
    corrected_cases = corrected_model.predict(*make_grade_table(20, seed=3))
    for variant, variant_cases in ((model, cases[:20]), (corrected_model, corrected_cases)):
        ranges = variant.rules()["none"].scale.points.ranges
        for case in (*variant_cases, *(case.correct({"bleeding": "yes", "exudate": "no"}) for case in variant_cases)):
            low, high = ranges[case.nearest]
            assert low - 0.01 < case.explain().build_contribution_table().total < high + 0.01
            assert sum(case.explain("mild").parts.values()) == pytest.approx(case.distances["mild"])


def test_each_grade_has_a_rule_where_one_rule_is_less_accurate():
    rules = fit_grades(*make_grade_table(is_monotonic=False)).rules()
    assert rules["mild"].scale is None and rules["mild"].lines[0].phrase == "scar: present"


def test_grade_that_no_row_has_keeps_its_position(new_table, caplog):
    order = ["none", "minimal", *GRADES[1:], "extreme"]
    model = cc.ConceptBottleneck(order=order).fit(*new_table)
    assert list(model.classes) == order and "no row has 'minimal', 'extreme'" in caplog.text
    assert not model.rules().warnings
    frame, features = make_grade_table(100, seed=2)
    errors = [order.index(case.nearest) for case in model.predict(frame, features)] - frame.label.map(order.index)
    assert model.evaluate(frame, features)["mae"] == pytest.approx(errors.abs().mean())
    with pytest.raises(cc.InputError, match="has 1 class, and a model needs 2"):
        cc.ConceptBottleneck(order=order).fit(frame.assign(label="mild"), features)


@pytest.mark.parametrize(("grades", "is_reported"), [("0134", True), ("1234", False), ("0246", False)])
def test_skipped_number_is_reported(grades, is_reported):
    warnings = list(report_empty_grades(read_labels(list(grades), task="ordinal").label))
    assert ["order=['0', '1', '2', '3', '4']" in warning for warning in warnings] == [True] * is_reported


def test_reader_and_model_are_compared_by_kappa(model, new_table):
    frame, features = new_table
    true_grades = frame.label.map(GRADES.index).to_numpy()
    reader_grades = np.clip(true_grades + np.arange(len(frame)) % 5 - 2, 0, 3)
    evaluation = model.evaluate(frame.assign(_reader=np.array(GRADES)[reader_grades]), features, against="_reader")
    comparison = evaluation["against"]
    assert comparison["model"] == pytest.approx(evaluation["quadratic_kappa"]) and comparison["p"] < 0.05
    assert comparison["other"] == pytest.approx(cohen_kappa_score(true_grades, reader_grades, weights="quadratic"))
    assert f"The quadratic kappa is {comparison['model']:.3f} for this model" in str(evaluation)
    comparison = model.evaluate(frame, features, against=model)["against"]
    assert comparison["interval"][0] < comparison["difference"] == 0 < comparison["interval"][1]


def test_kappa_comparison_keeps_its_significance_level():
    rng = np.random.default_rng(0)
    groups = np.arange(60) // 2
    p_values = []
    for _ in range(300):
        true_grades = rng.choice(4, 30)[groups]
        errors = np.rint(rng.normal(0, 0.8, (2, 30))).astype(int)[:, groups]
        p_values.append(compare_kappas(*np.eye(4)[np.clip(true_grades + errors, 0, 3)], true_grades, groups).p_value)
    assert 0.005 < np.mean(np.array(p_values) < 0.05) < 0.07


def test_summary_names_numeric_grades_and_a_recall_below_chance(new_table):
    frame, features = new_table
    frame = frame.assign(label=frame.label.map(GRADES.index))
    evaluation = cc.ConceptBottleneck(task="ordinal", positive="2,3").fit(frame, features).evaluation
    assert "grade 2 or 3 images" in str(evaluation)
    assert re.findall(r"^  (\d) ", evaluation.format_summary(max_classes=2), re.MULTILINE) == ["2", "3"]
    evaluation["classes"]["1"] |= {"top1": 0.02, "intervals": {"top1": [0.0, 0.1]}}
    assert "below a random guess's for grade 1 (2.0%)" in " ".join(get_metric_warnings(evaluation.metrics))


def test_grade_that_a_fold_lacks_keeps_its_position(new_table, tmp_path):
    frame, features = new_table
    is_retained = ((frame.label != "mild") | ~frame.label.duplicated()).to_numpy()
    model = cc.ConceptBottleneck(order=GRADES, folds=2)
    model.fit(frame[is_retained], features[is_retained], predictions=tmp_path / "p.csv")
    label_sets = [row["label_set"].split(" | ") for row in read_rows(tmp_path / "p.csv")]
    assert all(map(is_interval, label_sets)) and model.evaluation["quadratic_kappa"] > 0.6
    assert "No total predicts mild" in str(model.rules())


def test_command_line_keeps_the_order_with_folds_and_few_annotations(cli, tmp_path):
    frame, features = make_grade_table(240)
    frame.loc[60:, "exudate":"scar"] = None
    frame.to_csv(tmp_path / "t.csv", index=False)
    np.save(tmp_path / "f.npy", features)
    inputs = (tmp_path / "t.csv", "--features", tmp_path / "f.npy")
    flags = ("--task", "ordinal", "--order", ",".join(GRADES), "--folds", 2, "--predictions", tmp_path / "p.csv")
    output = cli("fit", *inputs, *flags, "--out", tmp_path / "model").out
    assert "Quadratic kappa" in output and re.findall(r"^  (\w+) +\d+ ", output, re.MULTILINE) == list(GRADES)
    assert [row["class"] for row in read_rows(tmp_path / "model/report-classes.csv")] == list(GRADES)
    assert all(is_interval(row["label_set"].split(" | ")) for row in read_rows(tmp_path / "p.csv"))
    assert "What raises the grade" in (tmp_path / "model/report.html").read_text()
    record = json.loads(cli("predict", tmp_path / "model", *inputs).out.splitlines()[0])
    assert list(record["probabilities"]) == list(GRADES) and "expected_grade" in record
    assert "points" in cli("explain", tmp_path / "model", *inputs[1:], "--row", 0, "--out", tmp_path / "c.html").out


def test_review_lists_grades_in_order_and_its_export_refits(model, new_table, tmp_path):
    frame, features = new_table
    frame.to_csv(tmp_path / "t.csv", index=False)
    np.save(tmp_path / "f.npy", features)
    client = create_client(model, [tmp_path / "t.csv"], tmp_path / "store", features=tmp_path / "f.npy")
    assert client.get("/api/model").json()["classes"] == list(GRADES)
    case_id = next(entry["id"] for entry in client.get("/api/cases").json() if entry["label"] == "severe")
    view = client.post(f"/api/cases/{case_id}/decide", json={"label": "severe"}).json()
    assert is_interval([item["label"] for item in view["chances"]]) and len(view["ledgers"]) == 1
    (tmp_path / "export.csv").write_bytes(client.get("/api/export").content)
    assert model.calibrate(tmp_path / "export.csv", features).classes == GRADES


@pytest.mark.full
def test_onnx_graph_gives_the_same_intervals(new_table, tmp_path):
    import onnxruntime

    model = fit_grades(*make_grade_table(is_monotonic=False), residual=True)
    model.export(tmp_path / "model.onnx")
    frame, features = new_table
    inputs = {"features": features, "given": frame[["_age"]].to_numpy(np.float32)}
    sets, grades = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["label_set", "expected_grade"], inputs)
    cases = model.predict(frame, features)
    assert [np.array(GRADES)[mask].tolist() for mask in sets] == [case.label_set for case in cases]
    assert grades == pytest.approx([case.expected_grade for case in cases], abs=1e-3)
