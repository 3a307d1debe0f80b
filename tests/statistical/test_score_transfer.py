"""With folds, the thresholds hold for the saved model, and the intervals account for them. All data is synthetic."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from support.helpers import make_clinic_table

import clearcbm as cc
from clearcbm.calibration.conformal import compute_conformal_threshold, compute_maximum_scores, match_quantiles
from clearcbm.models.model import CalibrationRows, ScoreSet


def generate_noise(row_count, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((row_count, 3)) < 0.3, columns=["veil", "dots", "streaks"])
    frame["label"] = np.where(rng.random(row_count) < 0.3, "malignant", "benign")
    return frame, rng.normal(1, 1, (row_count, 32)).astype(np.float32)


def test_every_fit_on_noise_keeps_its_sensitivity_and_coverage():
    frame, features = generate_noise(400, seed=999)
    is_positive = (frame["label"] == "malignant").to_numpy()
    for seed in range(12):
        model = cc.ConceptBottleneck(positive="malignant", folds=2, seed=seed).fit(*generate_noise(200, seed))
        for has_interventions in (False, True):
            cases = model.predict(frame, features=features, readings=has_interventions)
            is_covered = np.array([label in case.label_set for label, case in zip(frame["label"], cases, strict=True)])
            assert np.array([case.refer for case in cases])[is_positive].mean() > 0.85, seed
            assert is_covered.mean() > 0.9 and is_covered[is_positive].mean() > 0.75, seed


def test_cross_validated_intervals_cover_the_saved_model_and_the_mean_over_fits():
    population = make_clinic_table(2000, seed=999)
    names = ("sensitivity", "specificity", "ppv", "auroc", "top1", "coverage", "set_size", "concept_macro_f1")
    intervals, true_values = [], []
    for seed in range(20):
        model = cc.ConceptBottleneck(positive="malignant", folds=3, head="logistic", seed=seed).fit(
            *make_clinic_table(150, seed)
        )
        metrics = model.evaluate(*population)
        intervals.append([model.evaluation["intervals"][name] for name in names])
        true_values.append([metrics[name] for name in names])
    low, high = np.moveaxis(intervals, 2, 0)
    for expected in (true_values, np.mean(true_values, axis=0)):
        assert ((low <= expected) & (expected <= high)).mean(axis=0).min() >= 0.85
    assert (high - low)[:, names.index("specificity")].mean() < 0.6


@pytest.mark.parametrize("seed", range(5))
def test_transferred_thresholds_are_at_least_those_of_both_sources(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(60, size=150)
    labels = groups % 2
    first, second = (
        ScoreSet(CalibrationRows(rng.normal(0, std, 150).round(1), np.zeros(150), labels, groups), None)
        for std in (1, 2)
    )
    combined = compute_maximum_scores(first, match_quantiles(first, second, labels))
    for mask in (labels == 0, labels == 1, labels >= 0):
        for level in (0.3, 0.5, 0.8, 0.9, 0.95):
            thresholds = [
                compute_conformal_threshold(score_set.rows.scores[mask], groups[mask], level)
                for score_set in (first, second, combined)
            ]
            assert thresholds[2] >= max(thresholds[:2])
    assert np.array_equal(match_quantiles(first, first, labels).rows.scores, first.rows.scores)


def test_cross_validated_p_value_agrees_with_its_widened_interval():
    frame, features = make_clinic_table(300)
    model = cc.ConceptBottleneck(positive="malignant", folds=2, head="logistic")
    comparison = model.fit(frame, features, against="_age:malignant").evaluation["against"]
    difference = comparison["difference"]
    margin = abs(comparison["interval"][int(difference < 0)] - difference)
    assert comparison["p"] == pytest.approx(2 * norm.sf(1.96 * abs(difference) / margin), abs=0.01)
