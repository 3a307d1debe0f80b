"""Classification metrics and the row weights behind them, shared by the evaluation and the experiments."""

import numpy as np

from clearcbm.calibration.conformal import compute_group_weights
from clearcbm.calibration.model import PredictionBatch
from clearcbm.metrics.schema import SetMetrics
from clearcbm.utils.arrays import Array, BoolArray, FloatArray, IntArray, factorize_values, take_per_row


def compute_group_mean(values: Array, groups: IntArray | None) -> float:
    """Average `values`, weighting `groups` equally, or the rows if `groups` is None."""
    return float(np.average(values, weights=None if groups is None else compute_group_weights(groups)))


def compute_top1(distances: FloatArray, labels: IntArray, groups: IntArray | None = None) -> float:
    return compute_group_mean(distances.argmin(axis=1) == labels, groups)


def compute_within_class_weights(labels: IntArray, groups: IntArray) -> FloatArray:
    """Return row weights that sum to 1 for each (group, label) pair."""
    return compute_group_weights(factorize_values(groups) * (int(labels.max()) + 1) + labels)


def compute_outcome_weights(is_positive: BoolArray, groups: IntArray) -> FloatArray:
    """Return the row weights of the 2x2 table, from which every metric of a binary outcome is computed.

    A group counts once among the positive rows and once among the negative rows, as in calibration. Each outcome is
    then scaled to its total under `compute_group_weights`, so that the prevalence is the mean of the groups'.
    """
    outcomes = is_positive.astype(np.int64)
    weights = compute_within_class_weights(outcomes, groups)
    scales = np.bincount(outcomes, compute_group_weights(groups))[outcomes] / np.bincount(outcomes, weights)[outcomes]
    return weights * scales


def compute_set_metrics(
    predicted_classes: IntArray, sets: BoolArray, labels: IntArray, groups: IntArray | None = None
) -> SetMetrics:
    """Compute the accuracy of `predicted_classes` and the coverage of the (rows, classes) `sets` against `labels`."""
    if groups is None:
        groups = np.arange(len(labels))
    is_correct = predicted_classes == labels
    is_covered = take_per_row(sets, labels)
    is_nonempty = np.any(sets, axis=1)
    weights = compute_within_class_weights(labels, groups)
    class_sizes = np.bincount(labels, weights)
    recalls = np.bincount(labels, is_correct * weights)[class_sizes > 0] / class_sizes[class_sizes > 0]

    def average_over_nonempty_sets(values: Array) -> float | None:
        return compute_group_mean(values[is_nonempty], groups[is_nonempty]) if is_nonempty.any() else None

    return SetMetrics(
        rows=len(labels),
        top1=compute_group_mean(is_correct, groups),
        balanced_accuracy=float(recalls.mean()),
        coverage=compute_group_mean(is_covered, groups),
        set_accuracy=average_over_nonempty_sets(is_covered),
        set_size=average_over_nonempty_sets(sets.sum(axis=1)),
        reject_ratio=compute_group_mean(~is_nonempty, groups),
    )


def compute_summary_metrics(
    predictions: PredictionBatch, labels: IntArray, groups: IntArray | None = None
) -> dict[str, float | None]:
    """Compute the top-1 accuracy, log loss, coverage and mean set size of `predictions`, weighting `groups` equally."""
    metrics = compute_set_metrics(predictions.predicted_classes, predictions.sets, labels, groups)
    return {
        "top1": metrics["top1"],
        "log_loss": compute_group_mean(-np.log(take_per_row(predictions.probabilities, labels)), groups),
        "coverage": metrics["coverage"],
        "set_size": metrics["set_size"],
    }
