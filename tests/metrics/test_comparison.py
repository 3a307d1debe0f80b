"""Comparison with a column or another model, and its paired tests. The data are synthetic."""

import json

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score
from support.helpers import make_clinic_table, make_synthetic_table

import clearcbm as cc
from clearcbm.metrics.comparison import compare_accuracies, compare_aurocs


def build_reader_table(row_count=400, seed=0):
    """Build a table with a reader's diagnosis and a score from 1 to 5 that increases with malignancy."""
    frame, features = make_clinic_table(row_count, seed)
    rng = np.random.default_rng(seed + 100)
    is_malignant = (frame.label == "malignant").to_numpy()
    frame["split"] = np.resize(["train", "val", "test", "test"], row_count)
    frame["_doctor"] = np.where(is_malignant ^ (rng.random(row_count) < 0.05), "Malignant", "benign")
    frame["_score"] = np.clip(np.round(2 + 2.4 * is_malignant + rng.normal(0, 0.8, row_count)), 1, 5)
    return frame, features


@pytest.fixture(scope="module")
def reader_study():
    frame, features = build_reader_table()
    return frame, features, cc.ConceptBottleneck().fit(frame, features)


def predict_test_rows(model, frame, features):
    is_test = (frame.split == "test").to_numpy()
    return frame[is_test], model.predict(features=features[is_test])


def test_class_column_is_compared_by_exact_mcnemar_test(reader_study):
    frame, features, model = reader_study
    metrics = model.evaluate(frame, features, against="_doctor")
    test_rows, cases = predict_test_rows(model, frame, features)
    model_correct = np.array([case.nearest for case in cases]) == test_rows.label
    reader_correct = test_rows._doctor.str.lower() == test_rows.label
    comparison = metrics["against"]
    assert comparison["difference"] == pytest.approx(model_correct.mean() - reader_correct.mean())
    assert comparison["p"] == pytest.approx(
        stats.binomtest((model_correct & ~reader_correct).sum(), (model_correct != reader_correct).sum()).pvalue
    )
    assert comparison["interval"][0] < comparison["difference"] < comparison["interval"][1] < 0
    assert "this model is worse than _doctor" in str(metrics)


def test_score_column_is_compared_by_auroc_in_either_direction_without_missing_rows(reader_study):
    frame, features, model = reader_study
    frame = frame.assign(_score=frame._score.mask(frame.index % 7 == 0))
    frame["_comfort"] = -frame._score
    test_rows, cases = predict_test_rows(model, frame, features)
    is_filled = test_rows._score.notna().to_numpy()
    is_malignant = test_rows.label[is_filled] == "malignant"
    risk = np.array([case.probabilities["malignant"] for case in cases])[is_filled]
    for column, high_score_class in {"_score": "malignant", "_comfort": "benign"}.items():
        metrics = model.evaluate(frame, features, against=column)
        comparison = metrics["against"]
        assert comparison["model"] == pytest.approx(roc_auc_score(is_malignant, risk))
        assert comparison["other"] == pytest.approx(roc_auc_score(is_malignant, test_rows._score[is_filled]))
        assert (comparison["left_out"], comparison["direction"]) == ((~is_filled).sum(), "other rows")
        assert f"A higher {column} is taken to mean {high_score_class}" in str(metrics)
    stated = model.evaluate(frame, features, against="_score:benign")["against"]
    assert stated["other"] == pytest.approx(1 - comparison["other"])


def test_duplicated_rows_of_a_group_do_not_change_the_comparison(reader_study):
    frame, features, model = reader_study
    frame = frame.assign(group=frame.index)
    row_indices = np.repeat(frame.index, np.where(frame.index % 5, 1, 6))
    duplicated_frame = frame.loc[row_indices].assign(image=[f"copy-{row}.jpg" for row in range(len(row_indices))])
    for column in ("_doctor", "_score"):
        original = model.evaluate(model.read(frame, features, group="group"), against=column)["against"]
        duplicated = model.evaluate(model.read(duplicated_frame, features[row_indices], group="group"), against=column)[
            "against"
        ]
        assert duplicated["rows"] > duplicated["groups"] == original["groups"]
        assert [duplicated["difference"], duplicated["p"], *duplicated["interval"]] == pytest.approx(
            [original["difference"], original["p"], *original["interval"]]
        )


def test_multiple_readers_are_averaged(reader_study):
    frame, features, model = reader_study
    row_indices = np.repeat(frame.index, 2)
    two_reader_frame = frame.loc[row_indices].reset_index(drop=True)
    two_reader_frame["_doctor"] = np.where(two_reader_frame.index % 2, two_reader_frame.label, "benign")
    comparison = model.evaluate(two_reader_frame, features[row_indices], against="_doctor")["against"]
    assert comparison["rows"] == 200
    assert comparison["other"] == pytest.approx((1 + (frame.label[frame.split == "test"] == "benign").mean()) / 2)


def test_model_comparison_excludes_rows_used_by_either_model(tmp_path, cli):
    frame, features = build_reader_table()
    frame.to_csv(tmp_path / "cases.csv", index=False)
    np.save(tmp_path / "features.npy", features)
    table_arguments = (tmp_path / "cases.csv", "--features", tmp_path / "features.npy")
    overlapping_frame = frame.assign(split=frame.split.mask(frame.index % 4 == 2, "train"))
    other_model = cc.ConceptBottleneck(head="logistic").fit(overlapping_frame, features)
    other_model.save(tmp_path / "secret-name")

    output = cli("fit", *table_arguments, "--out", tmp_path / "model", "--against", tmp_path / "secret-name").out
    assert "leaves out 100 scored images that trained or calibrated the other model" in output
    metrics = json.loads(
        cli("evaluate", tmp_path / "model", *table_arguments, "--against", tmp_path / "secret-name", "--json").out
    )
    assert metrics["against"] == cc.load(tmp_path / "model").evaluation["against"]
    assert metrics["against"]["other"] == pytest.approx(other_model.evaluation["top1"])
    assert "the other model" in (tmp_path / "model/report.html").read_text()
    assert not any(b"secret-name" in file.read_bytes() for file in (tmp_path / "model").iterdir())


def test_zero_difference_is_not_reported_as_equivalence(reader_study):
    frame, features, model = reader_study
    metrics = model.evaluate(frame, features, against=model)
    comparison = metrics["against"]
    assert (comparison["difference"], comparison["p"]) == (0, 1) and comparison["interval"][0] < 0 < comparison[
        "interval"
    ][1]
    assert "does not show that the two are equivalent" in str(metrics)


def test_cross_validated_fit_compares_every_row_and_escapes_the_column_name(tmp_path):
    frame, features = build_reader_table(200)
    frame = frame.drop(columns="split").rename(columns={"_score": "_<b>score"})
    model = cc.ConceptBottleneck(folds=3).fit(frame, features, against="_<b>score")
    assert model.evaluation["against"]["rows"] == 200 and "approximate" in str(model.evaluation)
    model.save(tmp_path / "model")
    report = (tmp_path / "model/report.html").read_text()
    assert "&lt;b&gt;score" in report and "<b>score" not in report


@pytest.mark.parametrize(
    ("against", "message"),
    [
        ("_nothing", "neither a model directory nor a column"),
        ("label", "the label column"),
        ("_site", "all be classes"),
        ("_mixed", "Invalid: '4a'"),
        ("_score:nevus", "unknown class 'nevus'"),
        ("_training_only", "missing in every evaluated row"),
        ("_benign_only", "malignant has 0"),
    ],
)
def test_invalid_comparator_column_is_rejected(reader_study, against, message):
    frame, features, model = reader_study
    frame = frame.assign(
        _mixed=frame._score.astype(str).replace("4.0", "4a"),
        _training_only=frame._doctor.where(frame.split == "train"),
        _benign_only=frame._score.where(frame.label == "benign"),
    )
    with pytest.raises(cc.InputError, match=message):
        model.evaluate(frame, features, against=against)


def test_lettered_grades_are_ranked_when_the_high_score_class_is_stated(reader_study):
    frame, features, model = reader_study
    grades = frame._score.rank(pct=True).mul(5).clip(upper=4).astype(int)
    frame = frame.assign(_rank=grades, _grade=np.array(["3", "4a", "4B", "4c", "10"])[grades])
    actual, expected = (model.evaluate(frame, features, against=f"{name}:malignant") for name in ("_grade", "_rank"))
    assert actual["against"]["other"] == expected["against"]["other"]
    with pytest.raises(cc.InputError, match="must be a number"):
        model.evaluate(frame.replace({"_grade": {"3": "4"}}), features, against="_grade:malignant")


def test_score_comparator_requires_two_classes():
    frame, features = make_synthetic_table(90)
    with pytest.raises(cc.InputError, match="needs two classes"):
        cc.ConceptBottleneck().fit(frame.assign(_score=np.arange(90)), features, against="_score")


def test_auroc_difference_matches_delong_standard_error():
    rng = np.random.default_rng(0)
    is_positive = np.arange(1000) < 400
    first, second = np.round(is_positive + rng.normal(size=(2, 1000)))
    concordance = [(np.sign(score[is_positive, None] - score[~is_positive]) + 1) / 2 for score in (first, second)]
    differences = concordance[0] - concordance[1]
    standard_error = np.sqrt(differences.mean(axis=1).var(ddof=1) / 400 + differences.mean(axis=0).var(ddof=1) / 600)
    result = compare_aurocs(first, second, is_positive, np.arange(1000))
    assert result.interval == pytest.approx(differences.mean() + 1.96 * standard_error * np.array([-1, 1]), abs=2e-4)
    assert result.p_value == pytest.approx(2 * stats.norm.sf(abs(differences.mean()) / standard_error), abs=2e-3)


@pytest.mark.parametrize("max_group_size", [1, 8])
def test_paired_tests_control_the_type_1_error_rate(max_group_size):
    rng = np.random.default_rng(0)
    rejections = []
    for _ in range(400):
        groups = np.repeat(np.arange(50), rng.integers(1, max_group_size + 1, 50))
        is_positive = groups < 15
        scores = is_positive + rng.normal(size=(2, 50))[:, groups] + 0.5 * rng.normal(size=(2, len(groups)))
        is_correct = ((scores > 0.5) == is_positive).astype(float)
        results = compare_accuracies(*is_correct, groups), compare_aurocs(*scores, is_positive, groups)
        rejections.append(
            [(result.p_value < 0.05, not result.interval[0] <= 0 <= result.interval[1]) for result in results]
        )
    rates = np.mean(rejections, axis=0)
    assert (rates > 0.01).all() and (rates < 0.075).all()
