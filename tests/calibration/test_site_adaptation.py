"""Detecting a distribution shift, and calibrating for the new site. All data is synthetic."""

import json
from urllib.request import urlopen

import numpy as np
import pytest
from support.helpers import REPOSITORY, launch_review_server, make_synthetic_table

import clearcbm as cc

SHIFT_WARNING = "unlike the calibration images"
GUARANTEE_TEXT = "of the time"


def generate_covariate_shift(row_count, seed):
    return make_synthetic_table(row_count, seed, noise=1.0)


def generate_label_shift(row_count, seed):
    """Generate a table with noisier features, and without 90% of the most common class."""
    frame, features = make_synthetic_table(row_count, seed, noise=1.5)
    mask = ((frame["label"] != "nevus") | (np.arange(row_count) % 10 == 0)).to_numpy()
    return frame[mask].reset_index(drop=True), features[mask]


def generate_groups(group_count, seed):
    """Generate a table in which each of `group_count` groups has 1 to 12 near-duplicate rows."""
    frame, features = make_synthetic_table(group_count, seed)
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(group_count), rng.integers(1, 13, group_count))
    frame = frame.iloc[groups].assign(group=[f"{seed}-{group}" for group in groups])
    frame["image"] = [f"{seed}-{row}.jpg" for row in range(len(groups))]
    return frame, features[groups] + rng.normal(0, 0.01, features[groups].shape).astype(np.float32)


def compute_log_loss(cases, frame):
    return -np.mean([np.log(case.probabilities[label]) for case, label in zip(cases, frame["label"], strict=True)])


def write_inputs(directory, frame, features):
    frame.to_csv(directory / "site.csv", index=False)
    np.save(directory / "site.npy", features)
    return directory / "site.csv", "--features", directory / "site.npy"


@pytest.fixture
def detect_shift(caplog):
    """Return a function that predicts a batch, and returns whether `predict` logged a shift warning."""

    def predict_batch(model, features):
        caplog.clear()
        shifted = model.predict(features=features).shifted
        assert shifted == (SHIFT_WARNING in caplog.text)
        return shifted

    return predict_batch


def test_covariate_shift_is_detected_until_recalibration(feature_model, detect_shift):
    recalibrated = feature_model.model.calibrate(*generate_covariate_shift(200, seed=1))
    batches = [generate_covariate_shift(30, seed)[1] for seed in range(2, 52)]
    assert all(detect_shift(feature_model.model, batch) for batch in batches)
    assert sum(detect_shift(recalibrated, batch) for batch in batches) <= 2
    assert detect_shift(recalibrated, make_synthetic_table(30, seed=2)[1])


def test_small_batch_and_training_table_are_not_flagged(feature_model, detect_shift):
    assert not detect_shift(feature_model.model, generate_covariate_shift(9, seed=1)[1])
    assert not detect_shift(feature_model.model, feature_model.features)


@pytest.mark.parametrize(("calibration_size", "batch_size"), [(100, 30), (20, 2000)])
def test_false_alarms_are_rare(feature_model, detect_shift, calibration_size, batch_size):
    models = (feature_model.model.calibrate(*make_synthetic_table(calibration_size, seed)) for seed in range(100, 200))
    assert (
        sum(
            detect_shift(model, make_synthetic_table(batch_size, 1000 + index)[1]) for index, model in enumerate(models)
        )
        <= 3
    )


def test_false_alarms_are_rare_with_many_rows_per_group(feature_model, detect_shift):
    models = (feature_model.model.calibrate(*generate_groups(25, seed)) for seed in range(100, 200))
    assert sum(detect_shift(model, generate_groups(25, 1000 + index)[1]) for index, model in enumerate(models)) <= 3


def test_evaluate_uses_the_groups_of_the_batch(feature_model):
    frame, features = generate_covariate_shift(40, seed=1)
    assert feature_model.model.evaluate(frame, features)["shifted"]
    assert not feature_model.model.evaluate(frame.assign(group=["a", "b"] * 20), features)["shifted"]


def test_version_1_model_detects_shift(detect_shift):
    released_directory = REPOSITORY / "tests/compatibility/released/v1"
    model = cc.load(released_directory / "weighted")
    features = np.load(released_directory / "features.npy")
    noise = np.random.default_rng(0).normal(0, 2, (30, features.shape[1]))
    assert detect_shift(model, features.mean(axis=0) + noise)


def test_commands_report_a_shift_and_omit_the_guarantee(feature_model, cli, tmp_path):
    inputs = write_inputs(tmp_path, *generate_covariate_shift(60, seed=1))
    predicted = cli("predict", feature_model.directory, *inputs)
    assert predicted.err.count(SHIFT_WARNING) == 1 and len(predicted.out.splitlines()) == 60
    assert json.loads(cli("evaluate", feature_model.directory, *inputs, "--json").out)["shifted"] is True
    text = cli("evaluate", feature_model.directory, *inputs, "--out", tmp_path / "report.html").out
    assert "void" in text and "calibrate" in text and "confidence" not in text and "guarantees" not in text
    report = (tmp_path / "report.html").read_text()
    assert SHIFT_WARNING in report and "holds the true class" not in report
    assert feature_model.model.evaluation["shifted"] is False
    assert "holds the true class" in (feature_model.directory / "report.html").read_text()


@pytest.mark.parametrize(
    ("generate_table", "shifted"), [(generate_covariate_shift, True), (make_synthetic_table, False)]
)
def test_case_view_has_the_shift_warning_instead_of_the_guarantee(feature_model, tmp_path, generate_table, shifted):
    inputs = write_inputs(tmp_path, *generate_table(40, seed=1))
    with launch_review_server(feature_model.directory, *inputs, "--store", tmp_path / "store") as (_, address):
        cases_url = f"{address.rstrip('/')}/api/cases"
        last_entry = json.load(urlopen(cases_url))[-1]
        view = json.load(urlopen(f"{cases_url}/{last_entry['id']}"))
    assert bool(view["shift"]) == shifted
    assert (GUARANTEE_TEXT in view["guarantee"]) != shifted


@pytest.mark.parametrize("head", ["weighted", "logistic", "mlp"])
def test_calibrating_corrects_the_probabilities(feature_model, tmp_path, head):
    model = cc.ConceptBottleneck(head=head).fit(feature_model.frame, feature_model.features)
    site = generate_label_shift(500, seed=1)
    recalibrated = model.calibrate(*site)
    frame, features = generate_label_shift(1000, seed=2)
    cases = recalibrated.predict(features=features)
    assert compute_log_loss(cases, frame) < compute_log_loss(model.predict(features=features), frame) - 0.05

    recalibrated.save(tmp_path / "m")
    loaded = cc.load(tmp_path / "m")
    for variant in (loaded, loaded.calibrate(*site), loaded.calibrate(confidence=0.95)):
        variant_cases = variant.predict(features=features)
        assert [case.label_set for case in variant_cases] == [case.label_set for case in cases]
        assert compute_log_loss(variant_cases, frame) == pytest.approx(compute_log_loss(cases, frame))
    for case in (cases[0], cases[0].correct({"veil": "yes"})):
        for label, distance in case.distances.items():
            assert sum(case.explain(label).parts.values()) == pytest.approx(distance)


def test_correction_preserves_clpc_distances(feature_model):
    model = cc.ConceptBottleneck(head="clpc").fit(feature_model.frame, feature_model.features)
    recalibrated = model.calibrate(*make_synthetic_table(400, seed=1, noise=3))
    frame, features = make_synthetic_table(600, seed=2, noise=3)
    before = model.predict(features=features)
    after = recalibrated.predict(features=features)
    assert [case.distances for case in after] == [case.distances for case in before]
    assert compute_log_loss(after, frame) < compute_log_loss(before, frame) - 0.05


def test_correction_does_not_affect_the_thresholds(feature_model, monkeypatch):
    """This lets the same rows fit the correction and calibrate the thresholds."""
    site = generate_label_shift(500, seed=1)
    corrected = feature_model.model.calibrate(*site)
    monkeypatch.setattr("clearcbm.training.calibration.MIN_SITE_GROUP_COUNT", np.inf)
    uncorrected = feature_model.model.calibrate(*site)
    features = generate_label_shift(300, seed=2)[1]
    for corrected_case, uncorrected_case in zip(
        corrected.predict(features=features), uncorrected.predict(features=features), strict=True
    ):
        assert corrected_case.probabilities != uncorrected_case.probabilities
        for edits in ({}, {"veil": "yes"}):
            first = corrected_case.correct(edits)
            second = uncorrected_case.correct(edits)
            assert set(first.label_set) ^ set(second.label_set) <= {first.nearest, second.nearest}


def test_coverage_holds_at_the_new_site(feature_model):
    coverages = []
    for seed in range(1, 31):
        recalibrated = feature_model.model.calibrate(*generate_label_shift(150, seed), confidence=0.9)
        frame, features = generate_label_shift(500, 100 + seed)
        cases = recalibrated.predict(features=features)
        coverages.append(np.mean([label in case.label_set for case, label in zip(cases, frame["label"], strict=True)]))
    assert np.mean(coverages) > 0.9 - 2 * np.std(coverages) / np.sqrt(len(coverages))


@pytest.mark.parametrize(
    "site", [make_synthetic_table(300, seed=1), generate_label_shift(40, seed=1)], ids=["the same site", "few rows"]
)
def test_insignificant_correction_restores_the_trained_probabilities(feature_model, site):
    model = feature_model.model.calibrate(*generate_label_shift(500, seed=3)).calibrate(*site)
    features = feature_model.features[:1]
    expected = feature_model.model.predict(features=features)[0].probabilities
    assert model.predict(features=features)[0].probabilities == expected


def test_calibrate_reports_the_assumed_class_prevalence(feature_model, cli, tmp_path):
    inputs = write_inputs(tmp_path, *generate_label_shift(500, seed=1))
    assert "mix of classes" in cli("calibrate", feature_model.directory, *inputs, "--out", tmp_path / "m").out
    assert "mix of classes" in (tmp_path / "m/report.html").read_text()


@pytest.mark.full
def test_onnx_export_includes_the_correction(feature_model, tmp_path):
    import onnxruntime

    recalibrated = feature_model.model.calibrate(*generate_label_shift(500, seed=1))
    recalibrated.export(tmp_path / "m.onnx")
    features = generate_label_shift(300, seed=2)[1]
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    probabilities, sets = session.run(["probabilities", "label_set"], {"features": features})
    cases = recalibrated.predict(features=features)
    assert probabilities == pytest.approx(np.array([list(case.probabilities.values()) for case in cases]), abs=1e-3)
    assert sets.tolist() == [[name in case.label_set for name in recalibrated.classes] for case in cases]
