"""Conformal thresholds, abstention and the outlier p-value. All data is synthetic."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import make_synthetic_table

import clearcbm as cc
from clearcbm.calibration.conformal import compute_conformal_threshold, get_min_group_count
from clearcbm.calibration.decision import DecisionRule
from clearcbm.models.model import CalibrationRows
from clearcbm.training.ood import MAX_CENTROIDS


@given(st.integers(0, 400), st.sampled_from([80, 90, 95, 99]))
def test_threshold_is_the_score_at_the_conformal_rank(row_count, percent):
    rank = -(-(row_count + 1) * percent // 100)
    scores = np.random.default_rng(row_count).permutation(row_count) + 1.0
    assert compute_conformal_threshold(scores, np.arange(row_count), percent / 100) == (
        rank if rank <= row_count else math.inf
    )
    assert (row_count >= get_min_group_count(percent / 100)) == (rank <= row_count)


def test_threshold_is_invariant_to_duplicates_within_a_group():
    scores = np.random.default_rng(0).random(45)
    groups = np.repeat(np.arange(45), np.arange(45) % 7 + 1)
    expected = compute_conformal_threshold(scores, np.arange(45), 0.9)
    assert compute_conformal_threshold(scores[groups], groups, 0.9) == expected
    assert compute_conformal_threshold(np.arange(500.0), np.arange(500) % 10, 0.95) == math.inf


def build_decision_rule(scores, ood_scores, labels, coverage="marginal"):
    return DecisionRule(
        rows=CalibrationRows(scores, ood_scores, labels, np.arange(len(labels))),
        class_count=2,
        measure="probability",
        includes_predicted_class=True,
        confidence=0.9,
        coverage=coverage,
        false_alarm_rate=0.04,
        training_ood_threshold=2.0,
    )


@pytest.mark.parametrize(("row_count", "is_per_class"), [(25, False), (40, False), (250, False), (250, True)])
def test_coverage_holds_with_abstentions_as_misses(row_count, is_per_class):
    rng = np.random.default_rng(0)
    coverages, abstention_rates = [], []

    def draw_rows(size):  # the rare class has higher nonconformity and OOD scores
        labels = (rng.random(size) < 0.2).astype(int)
        return rng.normal(labels), rng.normal(1.5 * labels), labels

    for _ in range(1500):
        rule = build_decision_rule(*draw_rows(row_count), coverage="per-class" if is_per_class else "marginal")
        scores, ood_scores, labels = draw_rows(200)
        is_covered = (scores <= rule.thresholds[labels]) & (ood_scores <= rule.set_thresholds.ood_threshold)
        coverages.append([is_covered.mean(), is_covered[labels == 0].mean(), is_covered[labels == 1].mean()])
        abstention_rates.append((ood_scores > rule.set_thresholds.ood_threshold).mean())
    overall, common, rare = np.mean(coverages, axis=0)
    assert 0.897 < overall < 0.95
    assert 0.005 < np.mean(abstention_rates) < 0.042
    assert min(common, rare) > 0.897 if is_per_class else rare < 0.85


def test_outlier_p_is_the_conformal_p_value():
    scores = np.arange(9.0)
    rule = build_decision_rule(scores, scores, np.zeros(9, dtype=int))
    assert rule.outlier_test.compute_p_values(np.array([-1, 8, 8.5, 4.5])) == pytest.approx([1, 0.2, 0.1, 0.5])


def test_too_few_rows_give_full_sets_and_log_the_required_count(caplog):
    frame, features = make_synthetic_table(200)
    model = cc.ConceptBottleneck().fit(frame.assign(split=["val"] * 10 + ["train"] * 190), features)
    assert "has 10, needs 19" in caplog.text
    assert all(len(case.label_set) == 3 for case in model.predict(features=features[:20]))


def test_model_with_40_calibration_rows_abstains_on_outliers():
    frame, features = make_synthetic_table(100)
    model = cc.ConceptBottleneck().fit(frame.assign(split=["val"] * 40 + ["train"] * 60), features)
    outliers = model.predict(features=np.random.default_rng(0).normal(0, 3, (50, 24)))
    assert all(case.abstain and case.label_set == [] and case.outlier_p == 1 / 41 for case in outliers)
    assert np.mean([case.abstain for case in model.predict(features=make_synthetic_table(1000, seed=1)[1])]) < 0.03


def test_cluster_centers_are_bounded_and_equal_no_training_row():
    frame, features = make_synthetic_table(6000)
    centers = cc.ConceptBottleneck().fit(frame, features).calibrated_model.ood_detector.cluster_centers
    assert len(centers) <= MAX_CENTROIDS
    assert (features / np.linalg.norm(features, axis=1, keepdims=True) @ centers.T).max() < 0.9999


def test_calibrating_for_a_shifted_site_restores_coverage(feature_model):
    (site_frame, site_features), (test_frame, test_features) = (
        make_synthetic_table(1500, seed, noise=1.6) for seed in (1, 2)
    )
    recalibrated = feature_model.model.calibrate(site_frame, site_features)
    assert feature_model.model.evaluate(test_frame, test_features)["coverage"] < 0.85
    assert recalibrated.evaluate(test_frame, test_features)["coverage"] > 0.93
    assert all(recalibrated.rules()[label].items == rule.items for label, rule in feature_model.model.rules().items())


def test_calibrating_on_training_rows_or_groups_is_rejected():
    (frame, features), (new_frame, new_features) = make_synthetic_table(300), make_synthetic_table(100, seed=1)
    model = cc.ConceptBottleneck().fit(frame.assign(group=[f"p{index // 2}" for index in range(300)]), features)
    with pytest.raises(cc.InputError, match="used in training"):
        model.calibrate(frame, features)
    with pytest.raises(cc.InputError, match="used in training"):
        model.calibrate(new_frame.assign(group=[f"P{index}" for index in range(100)]), new_features)
    few_groups_model = model.calibrate(new_frame.assign(group=[f"q{index % 10}" for index in range(100)]), new_features)
    assert np.isinf(few_groups_model.calibrated_model.decision_rule.thresholds).all()
