"""`folds` and `predictions`, on synthetic tables."""

import json
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from support.helpers import CONCEPTS, make_clinic_table, make_synthetic_table, mark_as_full, read_rows

import clearcbm as cc
from clearcbm.metrics.scored import HeldOutPredictions
from clearcbm.reporting.case.text import format_coverage_guarantee


def fit_with_folds(frame, features, covariates="", predictions=None, folds=3, **options):
    dataset = cc.read_table(frame, features=features, given=covariates)
    return cc.ConceptBottleneck(folds=folds, **options).fit(dataset, predictions=predictions)


def fit_with_records(directory, frame, features, **options):
    """Return the model and its held-out prediction records."""
    path = directory / "held-out.jsonl"
    model = fit_with_folds(frame, features, predictions=path, **options)
    return model, [json.loads(line) for line in path.read_text().splitlines()]


def write_inputs(directory, frame, features):
    """Write the table and its features, and return the command-line arguments that name them."""
    frame.to_csv(directory / "cases.csv", index=False)
    np.save(directory / "features.npy", features)
    return directory / "cases.csv", "--features", directory / "features.npy"


def make_random_label_table(seed):
    """Return 150 patients with random labels and three near-duplicate rows each.

    A patient's first row is unlabeled, but its annotation would also leak the label.
    """
    rng = np.random.default_rng(seed)
    patients = np.repeat(np.arange(150), 3)
    features = (rng.normal(size=(150, 200))[patients] + 0.05 * rng.normal(size=(450, 200))).astype(np.float32)
    labels = rng.permutation(np.resize(["a", "b"], 150))[patients]
    frame = pd.DataFrame({"image": [f"{index}.jpg" for index in range(450)], "label": labels, "group": patients})
    frame["sign"] = np.where((labels == "a") ^ (rng.random(150) < 0.1)[patients], "yes", "no")
    frame.loc[::3, "label"] = None
    return frame, features


def test_all_rows_except_test_rows_train_and_calibrate(tmp_path):
    frame, features = make_synthetic_table(200)
    frame["split"] = np.resize(["train", "val", "train", "test"], 200)
    is_test = (frame.split == "test").to_numpy()
    model, records = fit_with_records(tmp_path, frame, features)
    assert model.calibrated_model.class_sizes.sum() == len(model.calibrated_model.decision_rule.rows) == 150
    assert model.evaluation["rows"] == 50
    assert "folds" not in model.evaluation
    assert [record["fold"] == "test" for record in records] == list(is_test)
    expected_probabilities = [case.probabilities for case in model.predict(features=features[is_test])]
    assert [record["probabilities"] for record in records[3::4]] == expected_probabilities

    frame.loc[is_test, "label"] = "nevus"
    refitted_model = fit_with_folds(frame, np.where(is_test[:, None], -features, features))
    expected_records = [case.to_dict() for case in model.predict(features=features)]
    assert [case.to_dict() for case in refitted_model.predict(features=features)] == expected_records


def test_records_reproduce_the_cross_validated_metrics(tmp_path):
    frame, features = make_synthetic_table(200, noise=1.5)
    frame.loc[::9, "label"] = None
    frame.loc[::4, CONCEPTS] = None
    model, records = fit_with_records(tmp_path, frame, features)
    labeled_rows = frame[frame.label.notna()]
    assert [record["image"] for record in records] == list(labeled_rows.image)
    assert [record["true_label"] for record in records] == list(labeled_rows.label)
    metrics = model.evaluation
    assert (metrics["folds"], metrics["rows"]) == (3, len(labeled_rows))
    is_correct = [record["nearest"] == record["true_label"] for record in records]
    is_covered = [record["true_label"] in record["label_set"] for record in records]
    assert metrics["top1"] == pytest.approx(np.mean(is_correct))
    assert metrics["coverage"] == pytest.approx(np.mean(is_covered))


def test_fold_is_predicted_with_the_model_and_threshold_of_the_other_folds(tmp_path):
    frame, features = make_synthetic_table(150, noise=2)
    options = {"coverage": "marginal", "confidence": 0.8, "false_alarms": 0}
    _, records = fit_with_records(tmp_path, frame, features, **options)
    in_fold = np.array([record["fold"] == "1" for record in records])
    fold_model = fit_with_folds(frame[~in_fold], features[~in_fold], **options)
    fold_records = [record for record in records if record["fold"] == "1"]
    for record, case in zip(fold_records, fold_model.predict(features=features[in_fold]), strict=True):
        assert record["probabilities"] == pytest.approx(case.probabilities)

    scores = sorted(1 - record["probabilities"][record["true_label"]] for record in records if record["fold"] != "1")
    threshold = scores[int(np.ceil(0.8 * (len(scores) + 1))) - 1]
    for record in fold_records:
        expected = {name for name, probability in record["probabilities"].items() if 1 - probability <= threshold}
        assert set(record["label_set"]) == expected | {record["nearest"]}


def test_groups_prevent_label_leakage_between_folds():
    accuracies = [fit_with_folds(*make_random_label_table(seed)).evaluation["top1"] for seed in range(5)]
    assert abs(np.mean(accuracies) - 0.5) < 0.06
    frame, features = make_random_label_table(0)
    assert fit_with_folds(frame.drop(columns="group"), features).evaluation["top1"] > 0.7


def test_coverage_holds_on_new_cases_with_interventions_and_missing_covariates():
    new_frame, new_features = make_clinic_table(600, seed=99)
    frame_without_covariates = new_frame.assign(_age=None, _site=None)
    coverages = []
    for seed in range(6):
        model = fit_with_folds(
            *make_clinic_table(160, seed), covariates="_age,_site", confidence=0.9, coverage="marginal", seed=seed
        )
        coverages.append(
            [
                model.evaluate(frame, features=new_features, readings=use_interventions)["coverage"]
                for frame in (new_frame, frame_without_covariates)
                for use_interventions in (False, True)
            ]
        )
    mean_coverages = np.mean(coverages, axis=0)
    assert (mean_coverages > 0.88).all()
    assert mean_coverages[0] < 0.94


@pytest.mark.parametrize(
    "options",
    [
        *({"head": head} for head in ("weighted", "clpc", "logistic", "mlp")),
        {"strategy": "independent"},
        {"concept_training": "supervised"},
        mark_as_full({"strategy": "joint"}),
        mark_as_full({"concept_training": "knn"}),
        mark_as_full({"concept_training": "sant"}),
    ],
    ids=str,
)
def test_class_or_concept_may_be_absent_from_a_fold(tmp_path, monkeypatch, request, options):
    if request.node.get_closest_marker("full"):  # these train 12 layers, and need not converge
        monkeypatch.setattr("clearcbm.training.concepts.gradient.MIN_STEPS_PER_EPOCH", 8)
    frame, features = make_synthetic_table(120)
    frame.loc[5, "label"] = "angioma"
    frame.loc[::3, CONCEPTS] = None
    frame["rare"] = ["yes", "no", *[None] * 118]
    frame["group"] = [0, *range(119)]
    model, records = fit_with_records(tmp_path, frame, features, folds=2, **options)
    assert records[5]["nearest"] != "angioma"
    assert records[5]["probabilities"]["angioma"] < 0.02
    assert model.evaluation["top1"] > 0.7
    assert model.evaluation["top1_black_box"] > 0.7
    model.save(tmp_path / "model")
    assert cc.load(tmp_path / "model").evaluation == model.evaluation


def test_metrics_and_comparison_share_the_alternative_predictions():
    frame, features = make_clinic_table(90)
    original = HeldOutPredictions.predict_alternatives
    with mock.patch.object(HeldOutPredictions, "predict_alternatives", autospec=True, side_effect=original) as spy:
        model = cc.ConceptBottleneck(folds=2).fit(frame, features, against="_age:malignant")
    assert "against" in model.evaluation
    assert spy.call_count == 1


def test_readers_of_one_image_form_one_case(tmp_path):
    frame, features = make_synthetic_table(90)
    repeated_indices = np.repeat(np.arange(90), 2)
    model, records = fit_with_records(tmp_path, frame.iloc[repeated_indices], features[repeated_indices])
    assert model.evaluation["rows"] == 90
    assert [record["row"] == record["case_row"] for record in records] == [True, False] * 90
    assert [record["distances"] for record in records[::2]] == [record["distances"] for record in records[1::2]]


def test_coverage_is_described_as_empirical_until_recalibration_on_new_rows(tmp_path, cli):
    frame, features = make_synthetic_table(150)
    inputs = write_inputs(tmp_path, frame, features)
    output = cli("fit", *inputs, "--out", tmp_path / "model", "--folds", 3).out
    assert "Cross-validated on 150" in output
    assert "measured, not proved" in output
    assert "is small" not in output
    for filename in ("report.html", "README.md"):
        text = (tmp_path / "model" / filename).read_text()
        assert "not a theorem" in text
        assert "cross-validated in 3 folds" in text
        assert "at least 95%" not in text

    stricter_model = cc.load(tmp_path / "model").calibrate(confidence=0.97)
    assert "not proved" in format_coverage_guarantee(stricter_model.predict(features=features[:1])[0])
    site_model = stricter_model.calibrate(*make_synthetic_table(100, seed=1))
    assert "not proved" not in format_coverage_guarantee(site_model.predict(features=features[:1])[0])

    assert "its own report" in cli("evaluate", tmp_path / "model", *inputs, status=2).err
    assert "used in training" in cli("calibrate", tmp_path / "model", *inputs, "--out", tmp_path / "2", status=2).err
    assert "--folds 5" in cli("fit", *inputs, "--out", tmp_path / "split").out


def test_suggestions_include_val_rows_and_exclude_test_rows(caplog):
    frame, features = make_synthetic_table(150)
    frame["split"] = np.resize(["train", "val", "test"], 150)
    error_scores = fit_with_folds(frame, features).suggest(frame, features).doubt
    assert list(np.isnan(error_scores).all(axis=1)) == list(frame.split == "test")
    assert "inflate the next fit's cross-validated metrics" in caplog.text


def test_csv_and_parquet_records_agree_and_csv_escapes_formulas(tmp_path, cli):
    frame, features = make_synthetic_table(90)
    frame["label"] = frame.label.replace("nevus", "=nevus")
    inputs = write_inputs(tmp_path, frame, features)
    for suffix in ("csv", "parquet"):
        cli("fit", *inputs, "--out", tmp_path / "model", "--folds", 2, "--predictions", tmp_path / f"out.{suffix}")
    csv_rows = read_rows(tmp_path / "out.csv")
    parquet_frame = pd.read_parquet(tmp_path / "out.parquet")
    assert list(parquet_frame.true_label) == list(frame.label)
    assert list(map(int, parquet_frame.row)) == list(range(2, 92))
    assert [row["true_label"] for row in csv_rows] == list(frame.label.replace("=nevus", "'=nevus"))
    assert [float(row["probability:melanoma"]) for row in csv_rows] == list(parquet_frame["probability:melanoma"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--folds 1", "between 2 and 20"),
        ("--folds 3 --finetune", "--finetune"),
        ("--predictions out.csv", "needs --folds"),
        ("--folds 3 --predictions out.txt", "must end in"),
        ("--folds 3 --predictions cases.csv", "also an input"),
        ("--folds 3 --predictions cases.csv/out.csv", "not a writable directory"),
        ("--folds 3 --predictions model/out.csv", "outside --out"),
    ],
)
def test_invalid_flags_are_rejected_before_training(tmp_path, cli, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    inputs = write_inputs(tmp_path, *make_synthetic_table(60))
    error_output = cli("fit", *inputs, "--out", "model", *flags.split(), status=2).err
    assert message in error_output
    assert "Learning" not in error_output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cases.csv", "features.npy"]


def test_python_fit_does_not_overwrite_its_input_table(tmp_path):
    table_path, _, features_path = write_inputs(tmp_path, *make_synthetic_table(60))
    with pytest.raises(cc.InputError, match="also an input"):
        cc.ConceptBottleneck(folds=3).fit(table_path, features_path, predictions=table_path)


def test_fewer_groups_than_folds_are_rejected():
    frame, features = make_synthetic_table(60)
    frame["group"] = np.arange(60) % 4
    with pytest.raises(cc.InputError, match=r"folds=5 requires .* there are 4: use fewer folds"):
        fit_with_folds(frame, features, folds=5)
