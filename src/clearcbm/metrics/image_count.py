"""The number of a case's images as a baseline. An examiner often saves more images of an abnormal finding."""

from statistics import NormalDist

import numpy as np

from clearcbm.calibration.model import CalibratedModel, PredictionBatch
from clearcbm.data.rows import Rows
from clearcbm.data.schema import YES
from clearcbm.metrics.classification import compute_outcome_weights
from clearcbm.metrics.clinical import compute_stratified_auroc, estimate_auroc
from clearcbm.metrics.schema import EvaluationMetrics, ImageCountBaseline
from clearcbm.utils.arrays import IntArray, factorize_values

SIGNIFICANCE_LEVEL = 0.05  # two-sided, over all the outcomes tested
MIN_SHORTCUT_AUROC = 0.6


def add_image_count_metrics(
    metrics: EvaluationMetrics, rows: Rows, predictions: PredictionBatch, model: CalibratedModel
) -> None:
    """Add `instances` if `rows` have bags, and with a case column, the baseline for the outcome of highest AUROC.

    The outcomes are each yes/no label, or else the positive classes together, or else each class.
    """
    if rows.bags is None:
        return
    metrics["instances"] = int(rows.bags.sizes.sum())
    if not model.column_mapping.case or np.ptp(rows.bags.sizes) == 0:
        return
    if model.label_names:
        outcomes = [(*target, [YES]) for target in zip(rows.split_targets(), predictions.targets, strict=True)]
    elif referral := model.decision_rule.referral:
        outcomes = [(rows, predictions, list(referral.positive))]
    else:  # of two classes, either one gives the same AUROC
        labels = np.unique(rows.labels).tolist()
        outcomes = [(rows, predictions, [label]) for label in labels[: 1 if len(labels) == 2 else None]]
    min_z_score = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / 2 / len(outcomes))
    baselines = filter(None, (_compute_baseline(*outcome, min_z_score) for outcome in outcomes))
    if best := max(baselines, key=lambda baseline: (baseline["is_shortcut"], baseline["auroc"]), default=None):
        metrics["image_count_baseline"] = best


def _compute_baseline(
    rows: Rows, predictions: PredictionBatch, classes: list[int], min_z_score: float
) -> ImageCountBaseline | None:
    """Score the image count for `classes` against the rest, or return None if only one outcome occurs."""
    scores = predictions.probabilities[rows.is_labeled][:, classes].sum(axis=1).clip(0, 1)
    rows = rows[rows.is_labeled]
    assert rows.bags is not None
    counts = rows.bags.sizes
    is_positive = np.isin(rows.labels, classes)
    if is_positive.all() or not is_positive.any():
        return None
    weights = compute_outcome_weights(is_positive, rows.groups)
    overall = compute_stratified_auroc(counts / counts.max(), is_positive, np.zeros_like(counts), weights)
    assert overall is not None
    z_score = (overall.auroc - 0.5) * (12 * overall.effective_count) ** 0.5  # ignoring ties makes it conservative
    estimate = estimate_auroc(np.copysign(counts, z_score), is_positive, rows.groups)
    assert estimate is not None
    stratified = compute_stratified_auroc(scores, is_positive, stratify_counts(counts), weights)
    return ImageCountBaseline(
        classes=[rows.classes[label] for label in classes],
        has_more_images=z_score >= 0,
        auroc=estimate.auroc,
        interval=estimate.interval,
        is_shortcut=abs(z_score) > min_z_score and estimate.auroc >= MIN_SHORTCUT_AUROC,
        model_auroc_within_strata=stratified.auroc if stratified else None,
    )


def stratify_counts(counts: IntArray) -> IntArray:
    """Return each count's stratum: 1, 2, 3, 4, 5 to 6, 7 to 9, and so on, in steps of half a doubling."""
    return factorize_values(np.rint(2 * np.log2(counts)))
