"""Simulations of the coverage guarantee, class-conditional thresholds and intervals, on synthetic tables."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from support.helpers import REPOSITORY, make_class_scores, make_clinic_table, make_synthetic_table

import clearcbm as cc
from clearcbm.data.splits import assign_splits
from clearcbm.experiments.repeats import summarize_measurements

CONCEPT_COUNT = 8
PARAMETER_RNG = np.random.default_rng(7)
PROTOTYPES = PARAMETER_RNG.random((60, CONCEPT_COUNT)) < 0.4
MIXING_MATRIX = PARAMETER_RNG.normal(size=(CONCEPT_COUNT, 16))
FAST_OPTIONS = {"head": "logistic"}  # the split and the decision rule are the same for every head


class Table(NamedTuple):
    frame: pd.DataFrame
    features: np.ndarray


def generate_table(labels, rng, noise=1.2, groups=None):
    """Generate concepts from `labels`, and features from the concepts. A group's rows are near-duplicates."""
    case_indices = np.arange(len(labels)) if groups is None else groups
    concepts = PROTOTYPES[labels] ^ (rng.random((len(labels), CONCEPT_COUNT)) < 0.1)
    features = concepts @ MIXING_MATRIX + np.reshape(noise, (-1, 1)) * rng.normal(size=(len(labels), 16))
    frame = pd.DataFrame(concepts[case_indices].astype(int), columns=[f"sign{index}" for index in range(CONCEPT_COUNT)])
    frame["label"] = [f"class {label:02}" for label in labels[case_indices]]
    if groups is not None:
        frame["group"] = [f"{rng.bit_generator.state['state']['state'] % 10**9}-{group}" for group in groups]
    return Table(frame, (features[case_indices] + rng.normal(0, 0.05, (len(case_indices), 16))).astype(np.float32))


def generate_groups(group_count, rng):
    """Generate `group_count` groups, of which 15% have high noise and 12 rows each."""
    is_noisy = rng.random(group_count) < 0.15
    groups = np.repeat(np.arange(group_count), np.where(is_noisy, 12, 1))
    return generate_table(rng.integers(3, size=group_count), rng, np.where(is_noisy, 3.5, 1.0), groups)


def is_covered(model, test_table, **keywords):
    cases = model.predict(test_table.frame, features=test_table.features, **keywords)
    return np.array([label in case.label_set for label, case in zip(test_table.frame["label"], cases, strict=True)])


def reaches_target(coverages, target):
    """Return whether the mean of `coverages` exceeds `target` less 2.5 standard errors, each under 0.03."""
    standard_error = np.std(coverages, ddof=1) / np.sqrt(len(coverages))
    return standard_error < 0.03 and np.mean(coverages) > target - 2.5 * standard_error


def test_split_probability_is_independent_of_group_size_and_class():
    groups = np.array([0, 1, 2, 3, 4, 5, *[6] * 30, *range(7, 16)])
    labels = np.array([0, 1, 1, 2, 2, 2, *[3] * 39])
    draws = np.array([assign_splits(groups, labels, (0.6, 0.2, 0.2), seed) for seed in range(2000)])
    for split, fraction in enumerate((0.6, 0.2, 0.2)):
        assert (draws == split).mean(axis=0) == pytest.approx(fraction, abs=0.04)
    assert (draws[:, 1:3] == 0).any(axis=1).all()


@pytest.mark.parametrize("tail", [[3] * 20, [1] * 40])
def test_coverage_holds_with_long_tailed_classes(tail):
    labels = np.repeat(np.arange(3 + len(tail)), [80, 80, 80, *tail])
    coverages = []
    for seed in range(16):
        rng = np.random.default_rng(seed)
        model = cc.ConceptBottleneck(seed=seed, coverage="marginal", **FAST_OPTIONS).fit(*generate_table(labels, rng))
        coverages.append(is_covered(model, generate_table(labels, rng)).mean())
    assert reaches_target(coverages, 0.95) and np.mean(coverages) > 0.93


@pytest.mark.parametrize("head", ["weighted", "clpc", "logistic", "mlp"])
def test_untrained_class_is_logged_and_never_predicted(head, caplog, tmp_path):
    data = generate_table(np.repeat(np.arange(9), [100, 100, 100, *[1] * 6]), np.random.default_rng(0))
    cc.ConceptBottleneck(head=head).fit(*data).save(tmp_path / "m")
    model = cc.load(tmp_path / "m")
    untrained = [name for name, size in zip(model.classes, model.calibrated_model.class_sizes, strict=True) if not size]
    assert len(model.classes) == 9 and f"No training row has {untrained[0]}" in caplog.text
    assert "No training row has" in (tmp_path / "m/README.md").read_text()
    cases = model.predict(data.frame, features=data.features, readings=True) + model.predict(features=data.features)
    assert not {case.nearest for case in cases} & set(untrained)
    assert not cases[0].counterfactual(untrained[0]).reachable


def test_balanced_coverage_holds_for_a_class_of_20_rows_with_interventions():
    sizes = [300, 200, 20]
    coverages = {"marginal": [], "balanced": [], "intervened": []}
    for seed in range(16):
        rng = np.random.default_rng(seed)
        model = cc.ConceptBottleneck(seed=seed).fit(*generate_table(np.repeat(np.arange(3), sizes), rng, noise=2.5))
        rare = generate_table(np.full(150, 2), rng, noise=2.5)
        intervened = Table(rare.frame[["label", "sign0", "sign3"]], rare.features)
        coverages["balanced"].append(is_covered(model, rare).mean())
        coverages["intervened"].append(is_covered(model, intervened, readings=True).mean())
        coverages["marginal"].append(is_covered(model.calibrate(coverage="marginal"), rare).mean())
    assert reaches_target(coverages["balanced"], 0.9) and reaches_target(coverages["intervened"], 0.9)
    assert np.mean(coverages["marginal"]) < 0.8


def test_balanced_sets_contain_marginal_sets_and_hold_with_missing_covariates():
    frame, features = make_clinic_table(1500)
    selection = (frame["label"] == "benign") | (np.arange(1500) % 8 == 0)
    model = cc.ConceptBottleneck().fit(
        cc.read_table(frame[selection], features=features[selection], given="_age,_site")
    )
    marginal = model.calibrate(coverage="marginal")
    frame, features = make_clinic_table(1500, seed=1)
    missing_age = Table(frame.assign(_age=np.nan), features)
    is_rare = frame["label"] == "malignant"
    balanced_hits = is_covered(model, missing_age)
    marginal_hits = is_covered(marginal, missing_age)
    assert (balanced_hits >= marginal_hits).all()
    assert balanced_hits[is_rare].mean() > 0.85 > marginal_hits[is_rare].mean()


def test_only_the_same_calibration_rows_keep_the_training_scores(feature_model):
    assert feature_model.model.options.coverage == "balanced"
    assert cc.ConceptBottleneck(head="clpc").options.coverage == "marginal"
    assert cc.ConceptBottleneck(head="clpc", coverage="balanced").options.coverage == "balanced"
    assert (
        feature_model.model.calibrate(*make_synthetic_table(200, seed=5)).calibrated_model.decision_rule.training_scores
        is None
    )
    frame, features = make_synthetic_table(300)
    frame["split"] = ["train", "train", "val"] * 100
    model = cc.ConceptBottleneck(coverage="marginal").fit(frame, features)
    recalibrated = model.calibrate(frame, features, coverage="balanced").calibrated_model.decision_rule
    assert recalibrated.training_scores is not None
    expected = cc.ConceptBottleneck().fit(frame, features).calibrated_model.decision_rule.thresholds
    assert recalibrated.thresholds == pytest.approx(expected)


def test_version_1_model_and_estimator_support_balanced_coverage():
    released = cc.load(REPOSITORY / "tests/compatibility/released/v1/weighted")
    marginal = released.calibrate(confidence=0.8).calibrated_model.decision_rule
    balanced = released.calibrate(confidence=0.8, coverage="balanced").calibrated_model.decision_rule
    class_thresholds = balanced.set_thresholds.compute_class_conditional_thresholds().thresholds
    assert balanced.training_scores is None and np.isfinite(class_thresholds).all()
    assert balanced.thresholds == pytest.approx(np.maximum(marginal.thresholds, class_thresholds))
    scores, labels = make_class_scores(4000, noise_std=0.7)
    selection = np.flatnonzero((labels[:2000] > 0) | (np.arange(2000) % 8 == 0))
    head = cc.PrototypeClassifier().fit(scores[selection[::2]], labels[selection[::2]])
    rare = scores[2000:][labels[2000:] == 0]
    marginal, balanced = (
        head.conformalize(scores[selection[1::2]], labels[selection[1::2]], coverage=coverage)
        .predict_set(rare)[:, 0]
        .mean()
        for coverage in ("marginal", "balanced")
    )
    assert balanced > 0.8 > marginal


@pytest.mark.parametrize("calibration_size", [19, 30, 38])
def test_few_calibration_rows_give_partial_sets_and_abstain_on_outliers(calibration_size):
    rng = np.random.default_rng(0)
    model = cc.ConceptBottleneck(coverage="marginal").fit(*generate_table(rng.integers(4, size=200), rng))
    test_table = generate_table(rng.integers(4, size=500), rng)
    outliers = rng.normal(-30 * MIXING_MATRIX.mean(axis=0), 3, (20, 16))  # opposite in direction to every case
    coverages, sizes, detection_rates = [], [], []
    for _ in range(60):
        calibrated = model.calibrate(*generate_table(rng.integers(4, size=calibration_size), rng))
        cases = calibrated.predict(features=test_table.features)
        coverages.append(
            np.mean([label in case.label_set for label, case in zip(test_table.frame["label"], cases, strict=True)])
        )
        sizes.append(np.mean([len(case.label_set) for case in cases]))
        detection_rates.append(np.mean([case.abstain for case in calibrated.predict(features=outliers)]))
    assert reaches_target(coverages, 0.95)
    assert max(sizes) < 3.9 and np.mean(detection_rates) > 0.8


def test_guarantee_and_metrics_weight_unequal_groups_equally():
    coverages = []
    for seed in range(16):
        model = cc.ConceptBottleneck(seed=seed, confidence=0.8, **FAST_OPTIONS).fit(
            *generate_groups(200, np.random.default_rng(seed))
        )
        test_table = generate_groups(150, np.random.default_rng(100 + seed))
        coverages.append(pd.Series(is_covered(model, test_table)).groupby(test_table.frame["group"]).mean().mean())
    metrics = model.evaluate(*test_table)
    assert reaches_target(coverages, 0.8) and metrics["coverage"] == pytest.approx(coverages[-1])
    assert metrics["unit"] == "group" and "of 150 groups, counting each group once" in str(metrics)


def test_intervals_cover_the_population_value_with_unequal_groups():
    rng = np.random.default_rng(0)
    model = cc.ConceptBottleneck(**FAST_OPTIONS).fit(*generate_groups(400, rng))
    population_metrics = model.evaluate(*generate_groups(8000, rng))
    samples = [model.evaluate(*generate_groups(60, rng))["intervals"] for _ in range(400)]
    for name in population_metrics["intervals"]:
        interval_coverage = np.mean(
            [sample[name][0] <= population_metrics[name] <= sample[name][1] for sample in samples]
        )
        assert interval_coverage > 0.91, name


def test_study_intervals_account_for_overlapping_splits():
    rng = np.random.default_rng(0)
    hits_by_overlap = {0: [], 0.25: []}
    for _ in range(300):
        is_correct = rng.random(200) < 0.7
        runs = [{"repeat": repeat, "top1": rng.permutation(is_correct)[:40].mean()} for repeat in range(20)]
        for overlap, hits in hits_by_overlap.items():
            row = summarize_measurements(runs, [], overlap)[0]
            hits.append(abs(row["top1"] - 0.7) <= row["top1_ci"])
    assert np.mean(hits_by_overlap[0.25]) > 0.92 and np.mean(hits_by_overlap[0]) < 0.75
