"""The evaluation of a multilabel model: each label on the cases where it is known, their means, and the whole case."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NotRequired, TypedDict, cast

import numpy as np

from clearcbm.calibration.model import CalibratedModel, PredictionBatch
from clearcbm.calibration.referral import DEFAULT_SENSITIVITY
from clearcbm.data.rows import Rows
from clearcbm.data.schema import NO, YES
from clearcbm.data.tables.columns import Column
from clearcbm.metrics.classification import compute_group_mean, compute_outcome_weights
from clearcbm.metrics.clinical import estimate_auroc, estimate_proportion
from clearcbm.metrics.concepts import compute_concept_metrics
from clearcbm.metrics.evaluation import compute_common_metrics, find_subgroups
from clearcbm.metrics.image_count import add_image_count_metrics
from clearcbm.metrics.schema import (
    CommonMetrics,
    ConceptMetrics,
    EvaluationMetrics,
    Interval,
    PredictionMetrics,
)
from clearcbm.metrics.scored import HeldOutPredictions, PredictionEvaluator, widen_intervals
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray
from clearcbm.utils.intervals import compute_wilson_interval

AVERAGED_METRICS = ("auroc", "average_precision", "sensitivity", "specificity")
DECISION_THRESHOLD = 0.5  # on the probability of a label that is not referred for


class LabelMetrics(PredictionMetrics):
    """One label's metrics. Its 2x2 table is of its referral or, if it has none, of its predicted class."""

    positives: int
    average_precision: float | None
    coverage_of_positives: float | None
    probe_auroc: NotRequired[float | None]  # of a linear probe on the embeddings, as is `probe_top1`
    probe_top1: NotRequired[float]


class MultilabelPredictionMetrics(TypedDict):
    """A mean weights the labels equally. Its interval is the mean of theirs, which allows for any correlation."""

    rows: int
    targets: dict[str, LabelMetrics]  # without a label that no row has as yes or no
    macro_auroc: float | None
    macro_average_precision: float | None
    macro_sensitivity: float | None
    macro_specificity: float | None
    joint_coverage: float  # the fraction of cases in which the set of every known label has its true value
    reject_ratio: float
    referred: NotRequired[float]  # this and the next two are of the case's `refer`
    case_sensitivity: NotRequired[float]  # among the cases with any positive label
    case_specificity: NotRequired[float]  # among the cases that are known to have none
    intervals: dict[str, Interval]


class MultilabelSubgroupMetrics(MultilabelPredictionMetrics):
    column: str
    value: str


class MultilabelMetrics(MultilabelPredictionMetrics, CommonMetrics):
    """The keys that `metrics.schema.EvaluationMetrics` also has mean the same."""

    labels_not_scored: list[str]
    macro_probe_auroc: float | None
    concepts: dict[str, ConceptMetrics]  # "within class" is within the strata of `data.labels.compute_label_strata`
    positive: NotRequired[list[str]]
    target_sensitivity: NotRequired[float]
    without_readings: NotRequired[MultilabelPredictionMetrics]  # if the other metrics are with interventions
    with_readings: NotRequired[MultilabelPredictionMetrics]
    left_out: NotRequired[dict[str, int]]
    folds: NotRequired[int]
    by: NotRequired[dict[str, MultilabelSubgroupMetrics]]
    by_column: NotRequired[str]


def evaluate_labels(held_out: HeldOutPredictions, model: CalibratedModel, by: Sequence[Column]) -> MultilabelMetrics:
    """Evaluate `held_out` as an estimate for the multilabel `model`, also on the subgroups of the columns `by`."""
    rows = held_out.rows
    concepts = held_out.concept_predictions
    evaluator = _MultilabelEvaluator(rows, held_out.predictions, held_out.alternatives)
    overall = evaluator.compute_metrics(np.arange(len(rows)), has_curves=True)
    assert concepts.probe_logits is not None
    for index, (name, label_rows) in enumerate(zip(model.targets, rows.split_targets(), strict=True)):
        if name in overall["targets"]:
            _add_probe_metrics(overall["targets"][name], label_rows, concepts.probe_logits[:, index])
    probe_aurocs = [auroc for label in overall["targets"].values() if (auroc := label["probe_auroc"]) is not None]
    reference = model.reference_target
    metrics = MultilabelMetrics(
        **overall,
        **compute_common_metrics(held_out, model),
        labels_not_scored=[name for name in model.targets if name not in overall["targets"]],
        macro_probe_auroc=float(np.mean(probe_aurocs)) if probe_aurocs else None,
        concepts=compute_concept_metrics(rows, concepts.scores, reference.concept_frequencies, held_out.class_reliance),
    )
    add_image_count_metrics(cast(EvaluationMetrics, metrics), rows, held_out.predictions, model)
    if model.positive_classes:
        metrics["positive"] = list(model.positive_classes)
        metrics["target_sensitivity"] = model.options.sensitivity or DEFAULT_SENSITIVITY

    def evaluate_interventions(interventions: FloatArray | None) -> MultilabelPredictionMetrics:
        predictions = held_out.predict_with_interventions(interventions)
        alternatives = held_out.predict_alternatives(interventions)
        return _MultilabelEvaluator(rows, predictions, alternatives).compute_metrics(np.arange(len(rows)))

    if held_out.interventions is not None:
        metrics["without_readings"] = evaluate_interventions(None)
    elif rows.is_annotated.any() and model.influential_concepts.any():
        metrics["with_readings"] = evaluate_interventions(rows.interventions)
    if by:
        metrics["by_column"] = ", ".join(column.name for column in by)
        metrics["by"] = {
            value if len(by) == 1 else f"{column}={value}": MultilabelSubgroupMetrics(
                column=column, value=value, **evaluator.compute_metrics(indices)
            )
            for column, value, indices in find_subgroups(by, rows.table_indices)
        }
    return metrics


def compute_average_precision(scores: FloatArray, is_positive: BoolArray, groups: IntArray) -> float:
    """Average the precision at each distinct threshold on `scores`, weighted by its increase in recall."""
    weights = compute_outcome_weights(is_positive, groups)
    _, ranks = np.unique(-scores, return_inverse=True)
    positive_weights = np.bincount(ranks, weights * is_positive)
    precisions = np.cumsum(positive_weights) / np.cumsum(np.bincount(ranks, weights))
    return min(float(precisions @ positive_weights / positive_weights.sum()), 1.0)


def _compute_positive_metrics(rows: Rows, batch: PredictionBatch, indices: IntArray) -> dict[str, float]:
    """Compute those of a label's metrics that are means over its positive groups, where they are defined."""
    is_positive, groups = rows.labels[indices] == YES, rows.groups[indices]
    if not is_positive.any():
        return {}
    metrics = {"coverage_of_positives": compute_group_mean(batch.sets[indices[is_positive], YES], groups[is_positive])}
    if not is_positive.all():
        metrics["average_precision"] = compute_average_precision(batch.probabilities[indices, YES], is_positive, groups)
    return metrics


def _add_probe_metrics(metrics: LabelMetrics, rows: Rows, logits: FloatArray) -> None:
    is_known = rows.is_labeled
    labels, groups = rows.labels[is_known], rows.groups[is_known]
    margins = (logits[:, YES] - logits[:, NO])[is_known]
    estimate = estimate_auroc(margins, labels == YES, groups)
    metrics["probe_auroc"] = estimate.auroc if estimate else None
    metrics["probe_top1"] = compute_group_mean((margins > 0) == (labels == YES), groups)


def _add_decisions(batch: PredictionBatch) -> PredictionBatch:
    """Give a label that is not referred for its predicted class as `refer`, so that it has a 2x2 table too."""
    if batch.refer is not None:
        return batch
    risk = batch.probabilities[:, YES]
    thresholds = np.full(len(risk), DECISION_THRESHOLD)
    return replace(batch, risk=risk, refer=batch.predicted_classes == YES, referral_thresholds=thresholds)


@dataclass(frozen=True)
class _MultilabelEvaluator:
    rows: Rows
    predictions: PredictionBatch
    alternatives: Sequence[PredictionBatch]  # see `HeldOutPredictions.predict_alternatives`

    def compute_metrics(self, indices: IntArray, has_curves: bool = False) -> MultilabelPredictionMetrics:
        """Compute the metrics of the rows at `indices`."""
        targets = {}
        for target_index, rows in enumerate(self.rows.split_targets()):
            if (known_indices := indices[rows.is_labeled[indices]]).size:
                targets[rows.classes[YES]] = self._compute_label_metrics(target_index, rows, known_indices)
                if not has_curves:
                    del targets[rows.classes[YES]]["curves"]
        metrics, intervals = self._compute_case_metrics(self.predictions, indices)
        alternative_metrics = [self._compute_case_metrics(batch, indices)[0] for batch in self.alternatives]
        intervals = widen_intervals(intervals, metrics, alternative_metrics)
        for name in AVERAGED_METRICS:
            labels = [cast(dict[str, Any], label) for label in targets.values() if name in label["intervals"]]
            metrics[f"macro_{name}"] = float(np.mean([label[name] for label in labels])) if labels else None
            if labels:
                intervals[f"macro_{name}"] = np.mean([label["intervals"][name] for label in labels], axis=0).tolist()
        record = {"rows": len(indices), "targets": targets, **metrics, "intervals": intervals}
        return cast(MultilabelPredictionMetrics, record)

    def _compute_label_metrics(self, target_index: int, rows: Rows, indices: IntArray) -> LabelMetrics:
        batches = [_add_decisions(batch.targets[target_index]) for batch in (self.predictions, *self.alternatives)]
        metrics = PredictionEvaluator(rows, batches[0], (YES,), batches[1:]).compute_metrics(indices)
        values, *alternative_values = (_compute_positive_metrics(rows, batch, indices) for batch in batches)
        positive_indices = indices[rows.labels[indices] == YES]
        group_count = len(np.unique(rows.groups[positive_indices]))
        intervals = {name: compute_wilson_interval(value, group_count) for name, value in values.items()}
        metrics["intervals"] |= widen_intervals(intervals, values, alternative_values)
        defaults = {"positives": len(positive_indices), "average_precision": None, "coverage_of_positives": None}
        return cast(LabelMetrics, {**metrics, **defaults, **values})

    def _compute_case_metrics(
        self, batch: PredictionBatch, indices: IntArray
    ) -> tuple[dict[str, Any], dict[str, Interval]]:
        assert self.rows.binary_labels is not None
        labels = self.rows.binary_labels[indices]
        is_missed = ((labels == YES) & ~batch.sets[indices, :, YES]) | ((labels == NO) & ~batch.sets[indices, :, NO])
        all_rows = np.ones(len(indices), dtype=bool)
        events = {
            "joint_coverage": (~is_missed.any(axis=1), all_rows),
            "reject_ratio": (batch.abstain[indices], all_rows),
        }
        if batch.refer is not None:
            refer = batch.refer[indices]
            positive_labels = labels[:, [target.refer is not None for target in batch.targets]]
            events["referred"] = refer, all_rows
            events["case_sensitivity"] = refer, (positive_labels == YES).any(axis=1)
            events["case_specificity"] = ~refer, (positive_labels == NO).all(axis=1)
        metrics, intervals = {}, {}
        for name, (values, mask) in events.items():
            if mask.any():
                metrics[name], intervals[name] = estimate_proportion(values[mask], self.rows.groups[indices[mask]])
        return metrics, intervals
