"""The `study` command."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.helpers import make_clinic_table, read_rows

import clearcbm as cc
from clearcbm.experiments import labels
from clearcbm.experiments.repeats import Experiment, summarize_measurements
from clearcbm.models.options import FitOptions
from clearcbm.training.preparation import prepare_dataset

pytestmark = pytest.mark.full

MIN_PLOT_BYTES = 5000


@pytest.fixture
def run_study(cli, feature_model, tmp_path):
    """A function that runs a study, checks its settings and plots, and returns the rows of its summary table."""

    def run_command(name, repeat_count=2, directory_name="out"):
        directory = tmp_path / directory_name
        inputs = (feature_model.table, "--features", feature_model.features_path)
        cli("study", name, *inputs, "--out", directory, "--repeats", repeat_count)
        assert json.loads((directory / f"{name}-settings.json").read_text())["repeats"] == repeat_count
        for suffix in (".png", ".svg"):
            assert (directory / f"{name}{suffix}").stat().st_size > MIN_PLOT_BYTES
        return read_rows(directory / f"{name}.csv")

    return run_command


def test_heads_study_is_deterministic_and_its_first_repeat_matches_fit(run_study, feature_model, tmp_path):
    rows = run_study("heads")
    assert len(rows) == 5
    assert rows == run_study("heads", directory_name="rerun")
    first_measurement = read_rows(tmp_path / "out/heads-runs.csv")[0]
    for name in ("top1", "coverage", "set_size", "concept_accuracy"):
        assert float(first_measurement[name]) == feature_model.model.evaluation[name]
    assert all(0.88 < float(row["coverage"]) < 0.995 for row in rows)
    set_sizes = {row["head"]: float(row["set_size"]) for row in rows}
    assert max(set_sizes.values()) < 2.5
    assert set_sizes["weighted (default)"] < set_sizes["CLPC"]


def test_noise_study_starts_at_the_model_accuracy_and_degrades(run_study, feature_model):
    accuracies = [float(row["top1"]) for row in run_study("noise", 20) if row["head"] == "weighted (default)"]
    assert len(accuracies) == 11
    assert accuracies[0] == pytest.approx(feature_model.model.evaluation["top1"])
    assert accuracies[-1] < 0.5


def test_interventions_study_finds_that_exact_search_needs_the_fewest(run_study):
    rows = run_study("interventions")
    counts = {row["method"]: float(row["edits"]) for row in rows if row["edits"]}
    assert 1 <= counts["LR, exact minimum"] <= counts["LR-Gain"] <= counts["LR-FI"]
    assert counts["CLPC, exact minimum"] <= counts["CLPC-Gain"]
    assert len({row["top1"] for row in rows if row["questions"] == "5"}) == 1


def test_labels_study_gives_the_same_measurements_in_parallel(feature_model, monkeypatch):
    monkeypatch.setattr(labels, "ANNOTATED_FRACTIONS", (0.2,))
    monkeypatch.setattr(labels, "METHODS", ("auto", "sant"))  # the closed-form trainer and the gradient trainer
    monkeypatch.setattr(labels, "get_cpu_count", lambda: 2)
    dataset = cc.read_table(feature_model.table, features=feature_model.features_path)
    experiment = Experiment(prepare_dataset(dataset, FitOptions()), FitOptions(), repeat_count=2)
    parallel_measurements = list(labels.run_experiment(experiment))
    assert [measurement["repeat"] for measurement in parallel_measurements] == [0, 0, 1, 1]
    serial_measurements = labels.run_experiment(replace(experiment, repeat_count=1))
    for actual, expected in zip(parallel_measurements[:2], serial_measurements, strict=True):
        assert actual == pytest.approx(expected, abs=0.01)


def test_labels_study_improves_with_annotations_and_writes_every_plot(run_study, tmp_path, monkeypatch):
    monkeypatch.setattr(labels, "ANNOTATED_FRACTIONS", (0.1, 1.0))
    monkeypatch.setattr("clearcbm.training.concepts.gradient.MIN_STEPS_PER_EPOCH", 8)
    f1_scores = {(row["method"], row["annotated"]): float(row["concept_macro_f1"]) for row in run_study("labels", 1)}
    assert len(f1_scores) == 10
    assert f1_scores["knn", "0.1"] < f1_scores["knn", "1.0"]
    plot_stems = {path.stem for path in (tmp_path / "out").glob("*.svg")}
    assert plot_stems == {"labels", "labels-ablation", "labels-correlations", "labels-mixture"}


def test_baselines_study_measures_every_method_on_different_splits(run_study, feature_model, tmp_path, monkeypatch):
    monkeypatch.setattr("clearcbm.experiments.baseline_training.MAX_EPOCHS", 4)
    rows = {row["method"]: row for row in run_study("baselines")}
    assert len(rows) == 9
    assert {"CBM", "CEM", "IntCEM", "residual"} <= rows.keys()
    probe = rows.pop("linear probe")
    assert probe["concept_macro_f1"] == probe["leakage"] == probe["top1_intervened_100"] == ""
    for method, row in rows.items():
        assert float(row["top1"]) > 0.8, method
        assert float(row["concept_macro_f1"]) > 0.9, method
        assert float(row["coverage"]) > 0.9, method
        assert abs(float(row["leakage"])) < 0.08, method  # the features depend on the class only through the concepts
        assert float(row["set_size_ci"]) > 0, method
    first_runs = {row["method"]: row for row in read_rows(tmp_path / "out/baselines-runs.csv") if row["repeat"] == "0"}
    assert float(first_runs["default"]["top1"]) == feature_model.model.evaluation["top1"]
    assert float(first_runs["linear probe"]["top1"]) == feature_model.model.evaluation["probe_top1"]


def test_baselines_study_without_its_extra_names_the_omitted_methods(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_concepts", None)
    monkeypatch.setattr("clearcbm.experiments.baseline_training.MAX_EPOCHS", 4)
    monkeypatch.setattr("clearcbm.reporting.plotting.Plot.write", lambda *_: None)
    frame, features = make_clinic_table(400)
    frame.loc[::3, "texture"] = None
    frame.to_csv(table := tmp_path / "cases.csv", index=False)
    np.save(tmp_path / "features.npy", features)
    inputs = (table, "--features", tmp_path / "features.npy", "--given", "_age")
    output = cli("study", "baselines", *inputs, "--out", tmp_path, "--repeats", 1)
    [notice] = [line for line in output.err.splitlines() if "Left out" in line]
    assert "CBM, CEM, IntCEM" in notice
    assert 'pip install ".[baselines]"' in notice
    rows = {row["method"]: row for row in read_rows(tmp_path / "baselines.csv")}
    assert len(rows) == 6
    # `sign` nearly determines the class, and the features do not show it.
    assert float(rows["default"]["top1_intervened_100"]) > float(rows["default"]["top1"]) + 0.03


def test_summary_uses_a_student_t_interval():
    measurements = [{"key": "a", "repeat": repeat, "x": value} for repeat, value in enumerate([1, 2, 3])]
    (row,) = summarize_measurements(measurements, ["key"])
    assert (row["x"], row["x_ci"]) == (2, pytest.approx(4.3027 / 3**0.5, abs=1e-4))
