"""How complete the concepts are: the paired comparison with the linear probe, and the residual's part in decisions."""

import numpy as np

from clearcbm.calibration.model import CalibratedModel, PredictionBatch
from clearcbm.data.rows import Rows
from clearcbm.metrics.classification import compute_group_mean
from clearcbm.metrics.comparison import compare_accuracies
from clearcbm.metrics.schema import ClassMetrics, EvaluationMetrics, ResidualMetrics
from clearcbm.metrics.scored import HeldOutPredictions, widen_intervals
from clearcbm.models.head_registry import HEADS
from clearcbm.models.residual import attribute_decisions
from clearcbm.utils.arrays import BoolArray, IntArray
from clearcbm.utils.intervals import compute_wilson_interval

MIN_TOP1_LOSS = 0.01  # a smaller loss is not reported, even if it is significant
MIN_LOSS_FRACTION = 0.1  # of the rows that the probe gains, for a class to be named without a significant loss


def add_completeness_metrics(metrics: EvaluationMetrics, held_out: HeldOutPredictions, model: CalibratedModel) -> None:
    """Add the probe's accuracy and the model's difference from it to `metrics`, overall and for each class."""
    rows = held_out.rows
    batches = [held_out.predictions, *held_out.alternatives]
    is_correct = np.stack([batch.predicted_classes == rows.labels for batch in batches])
    is_probe_correct = held_out.is_probe_correct
    _add_probe_comparison(metrics, is_correct, is_probe_correct, rows.groups)
    for label in np.unique(rows.labels).tolist():
        mask = rows.labels == label
        class_metrics = metrics["classes"][rows.classes[label]]
        _add_probe_comparison(class_metrics, is_correct[:, mask], is_probe_correct[mask], rows.groups[mask])
    metrics["probe_balanced_accuracy"] = float(np.mean([item["probe_top1"] for item in metrics["classes"].values()]))
    if model.residual:
        metrics["residual"] = _compute_residual_metrics(rows, held_out.predictions)
    elif HEADS[model.options.head].supports_residual:  # another head may lose through its own constraints
        metrics["unseparated_classes"] = _find_unseparated_classes(metrics)


def _add_probe_comparison(
    metrics: EvaluationMetrics | ClassMetrics, is_correct: BoolArray, is_probe_correct: BoolArray, groups: IntArray
) -> None:
    """Add the paired comparison to `metrics`. `is_correct` has a row for the model, then one for each alternative."""
    test = compare_accuracies(is_correct[0].astype(np.float64), is_probe_correct.astype(np.float64), groups)
    metrics["probe_top1"] = test.second
    metrics["probe_difference"] = test.first - test.second
    alternatives = [{"probe_difference": compute_group_mean(values, groups) - test.second} for values in is_correct[1:]]
    metrics["intervals"]["probe_top1"] = compute_wilson_interval(test.second, len(np.unique(groups)))
    metrics["intervals"] |= widen_intervals({"probe_difference": test.interval}, metrics, alternatives, (-1.0, 1.0))


def _find_unseparated_classes(metrics: EvaluationMetrics) -> list[str]:
    """Return the classes that account for a significant loss to the probe, by descending loss. Empty without one."""
    if metrics["intervals"]["probe_difference"][1] >= 0 or metrics["probe_difference"] > -MIN_TOP1_LOSS:
        return []
    classes = metrics["classes"]
    losses = {name: -item["probe_difference"] * item["rows"] for name, item in classes.items()}
    min_loss = min(MIN_LOSS_FRACTION * sum(max(loss, 0) for loss in losses.values()), max(losses.values()))
    return [
        name
        for name in sorted(losses, key=lambda name: -losses[name])
        if losses[name] >= min_loss or classes[name]["intervals"]["probe_difference"][1] < 0
    ]


def _compute_residual_metrics(rows: Rows, predictions: PredictionBatch) -> ResidualMetrics:
    assert predictions.residuals is not None
    attribution = attribute_decisions(predictions.distances, predictions.residuals)
    return ResidualMetrics(
        decision_fraction=compute_group_mean(attribution.fractions, rows.groups),
        changed=compute_group_mean(attribution.bottleneck_classes != predictions.predicted_classes, rows.groups),
        top1_without=compute_group_mean(attribution.bottleneck_classes == rows.labels, rows.groups),
    )
