"""Predictions for held-out rows, from one model or from each row's cross-validation fold, and their metrics.

On test rows, a metric describes the saved model with its own thresholds. A cross-validated metric comes from other
models, whose thresholds were estimated from the evaluated rows. So it is recomputed from alternative predictions, and
the changes are added to its sampling error, so that its interval contains the saved model's value.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np

from clearcbm.calibration.conformal import compute_group_weights, match_columns, match_quantiles
from clearcbm.calibration.decision import DecisionRule
from clearcbm.calibration.model import CalibratedModel, PredictionBatch
from clearcbm.data.rows import Rows
from clearcbm.metrics.classification import compute_set_metrics
from clearcbm.metrics.clinical import (
    AurocEstimate,
    compute_curves,
    compute_referral_metrics,
    estimate_auroc,
    estimate_mean_auroc,
    estimate_proportion,
)
from clearcbm.metrics.grades import METRIC_BOUNDS, compute_agreement_metrics
from clearcbm.metrics.schema import ClassMetrics, Interval, PredictionMetrics, SetMetrics
from clearcbm.models.interventions import compute_intervened_distances
from clearcbm.models.model import ConceptPredictions, ScoreSet
from clearcbm.training.fitting import CrossValidation, Fold, concatenate_in_row_order
from clearcbm.utils.arrays import Array, BoolArray, FloatArray, IntArray, subsample_indices
from clearcbm.utils.intervals import Z_95, compute_wilson_interval

BatchT = TypeVar("BatchT", ConceptPredictions, PredictionBatch)

ALL_ROWS = slice(None)
MAX_RELIANCE_ROWS = 500  # for each fold
THRESHOLD_SHIFTS = (-Z_95, Z_95)
# Each row trains the models that score the others, so cross-validated errors are correlated. In simulations with a weak
# signal, a metric's standard deviation is about this multiple of that for independent rows.
CORRELATION_FACTOR = 1.2


@dataclass(frozen=True)
class HeldOutPredictions:
    """Held-out `rows`, each with the model that predicts it. A single model is treated as one fold."""

    rows: Rows
    folds: Sequence[Fold]
    interventions: FloatArray | None = None
    validation: CrossValidation | None = None

    @classmethod
    def from_model(cls, model: CalibratedModel, rows: Rows, interventions: FloatArray | None = None) -> Self:
        return cls(rows, [Fold(model, np.arange(len(rows)))], interventions)

    @classmethod
    def from_cross_validation(cls, validation: CrossValidation) -> Self:
        return cls(validation.rows, validation.folds, validation=validation)

    @cached_property
    def concept_predictions(self) -> ConceptPredictions:
        batches = [model.predict_concepts(self.rows.model_inputs[indices]) for model, indices in self.folds]
        return self._concatenate_batches(batches)

    @cached_property
    def predictions(self) -> PredictionBatch:
        return self.predict_with_interventions(self.interventions)

    @cached_property
    def alternatives(self) -> list[PredictionBatch]:
        """The alternatives to `predictions`: see `predict_alternatives`."""
        return self.predict_alternatives(self.interventions)

    def predict_with_interventions(self, interventions: FloatArray | None) -> PredictionBatch:
        return self._predict_from_concepts(self.folds, interventions)

    def predict_alternatives(self, interventions: FloatArray | None) -> list[PredictionBatch]:
        """Return the predictions that bound how the saved model can differ from the folds', or none without folds.

        Two are the folds' at the ends of their thresholds' 95% intervals. The third is the saved model's own, from its
        held-out concept scores. That one is optimistic, since its head was fitted to them.
        """
        if self.validation is None:
            return []
        validation = self.validation
        concepts = replace(self.concept_predictions, scores=validation.concept_scores, residuals=validation.residuals)
        saved_model_predictions = validation.model.predict_from_concepts(concepts, self.rows.covariates, interventions)
        shifted_predictions = [self._predict_from_concepts(folds, interventions) for folds in self._shifted_folds]
        return [*shifted_predictions, saved_model_predictions]

    @property
    def class_reliance(self) -> FloatArray:
        """For each score, the fraction of its logit that comes from the class probe, averaged over the folds."""
        fractions = []
        for model, indices in self.folds:
            embeddings = self.rows.inputs[subsample_indices(indices, MAX_RELIANCE_ROWS, seed=0)]
            fractions.append(model.predictor.compute_prior_fractions(embeddings, self.rows.schema))
        return np.mean(fractions, axis=0)

    @property
    def is_probe_correct(self) -> BoolArray:
        probe_classes = self.concept_predictions.probe_classes
        assert probe_classes is not None
        return probe_classes == self.rows.labels

    @property
    def hard_concept_classes(self) -> IntArray:
        """The predicted classes when the concept scores are discretized."""
        concepts = self.concept_predictions
        concepts = replace(concepts, scores=self.rows.schema.discretize_scores(concepts.scores))
        classes = []
        for model, indices in self.folds:
            rows = model.build_head_rows(self.rows[indices], concepts.select_rows(indices))
            classes.append(rows.add_residuals(model.head.compute_distances(rows.inputs)).argmin(axis=1))
        return self._restore_row_order(classes)

    def compute_intervened_distances(self, row_indices: IntArray, interventions: FloatArray) -> FloatArray:
        """Compute the distances of the rows at `row_indices`, which may repeat, under aligned `interventions`."""
        distances = np.empty((len(row_indices), len(self.rows.classes)))
        scores = self.concept_predictions.scores
        for model, fold_indices in self.folds:
            is_in_fold = np.isin(row_indices, fold_indices)
            indices = row_indices[is_in_fold]
            inputs = model.covariate_indicators.build_head_inputs(scores[indices], self.rows.covariates[indices])
            distances[is_in_fold] = compute_intervened_distances(model.head, inputs, interventions[is_in_fold])
        residuals = self.concept_predictions.residuals
        return distances if residuals is None else distances + residuals[row_indices]

    @cached_property
    def _shifted_folds(self) -> list[list[Fold]]:
        return [[Fold(shift_thresholds(model, z), indices) for model, indices in self.folds] for z in THRESHOLD_SHIFTS]

    def _predict_from_concepts(self, folds: Sequence[Fold], interventions: FloatArray | None) -> PredictionBatch:
        """Predict each fold's rows. The result's `inputs` omit the covariate indicators, which differ between folds."""
        batches = []
        for model, indices in folds:
            concepts = self.concept_predictions.select_rows(indices)
            fold_interventions = None if interventions is None else interventions[indices]
            batch = model.predict_from_concepts(concepts, self.rows.covariates[indices], fold_interventions)
            targets = tuple(replace(target, inputs=concepts.scores) for target in batch.targets)
            batches.append(replace(batch, inputs=concepts.scores, targets=targets))
        return self._concatenate_batches(batches)

    def _restore_row_order(self, fold_arrays: Sequence[Array]) -> Array:
        if len(fold_arrays) == 1:
            return fold_arrays[0]
        return concatenate_in_row_order(fold_arrays, [fold.indices for fold in self.folds])

    def _concatenate_batches(self, batches: Sequence[BatchT]) -> BatchT:
        """Merge the folds' `batches`. A field is None, an array, or a tuple of batches."""
        merged: dict[str, Any] = {}
        for field in fields(batches[0]):
            values = [getattr(batch, field.name) for batch in batches]
            if isinstance(values[0], tuple):
                merged[field.name] = tuple(map(self._concatenate_batches, zip(*values, strict=True)))
            elif values[0] is not None:
                merged[field.name] = self._restore_row_order(values)
        return replace(batches[0], **merged)


def shift_thresholds(model: CalibratedModel, z: float) -> CalibratedModel:
    """Move the thresholds of `model` by `z` standard errors. A positive `z` gives larger sets and more referrals."""
    return model.replace_targets([_shift_target_thresholds(target, z) for target in model.targets.values()])


def _shift_target_thresholds(model: CalibratedModel, z: float) -> CalibratedModel:
    return replace(model, decision_rule=model.decision_rule.map_rules(lambda rule: _shift_rule(rule, z)))


def _shift_rule(rule: DecisionRule, z: float) -> DecisionRule:
    if not len(rule.rows):
        return rule
    labels = rule.rows.labels
    scores = ScoreSet(rule.rows, rule.worst_cases)
    shifted = match_quantiles(scores, scores, labels if rule.is_per_class else np.zeros_like(labels), z)
    ood_scores = rule.rows.ood_scores[:, None]
    shifted_ood_scores = match_columns(ood_scores, ood_scores, compute_group_weights(rule.rows.groups), z)[:, 0]
    shifted = shifted._replace(rows=replace(shifted.rows, ood_scores=shifted_ood_scores))
    referral = rule.referral
    if referral:
        scores = ScoreSet(referral.rows, referral.worst_cases)
        outcomes = np.isin(labels, referral.positive).astype(np.int64)
        referral = replace(referral, **match_quantiles(scores, scores, outcomes, z)._asdict())
    return replace(rule, **shifted._asdict(), referral=referral)


def widen_intervals(
    intervals: Mapping[str, Interval],
    metrics: Mapping[str, Any],
    alternative_metrics: Sequence[Mapping[str, Any]],
    bounds: tuple[float, float] = (0.0, 1.0),
) -> dict[str, Interval]:
    """Scale each side of each interval, and add in quadrature the largest change in `alternative_metrics` on that side.

    Without `alternative_metrics` the rows are not cross-validated, and the intervals are returned unchanged.
    """
    if not alternative_metrics:
        return dict(intervals)
    widened = {}
    for name, (lower, upper) in intervals.items():
        estimate = metrics[name]
        values = [estimate, *(other[name] for other in alternative_metrics if other.get(name) is not None)]
        lower_margin = math.hypot(CORRELATION_FACTOR * (estimate - lower), estimate - min(values))
        upper_margin = math.hypot(CORRELATION_FACTOR * (upper - estimate), max(values) - estimate)
        minimum, maximum = METRIC_BOUNDS.get(name, bounds)
        widened[name] = [max(estimate - lower_margin, minimum), min(estimate + upper_margin, maximum)]
    return widened


@dataclass(frozen=True)
class PredictionEvaluator:
    """Computes the metrics of `predictions` on all `rows`, on a subset, or on one class."""

    rows: Rows
    predictions: PredictionBatch
    positive: tuple[int, ...]
    alternative_predictions: Sequence[PredictionBatch] = ()  # see `HeldOutPredictions.predict_alternatives`

    def compute_metrics(self, indices: IntArray | slice = ALL_ROWS) -> PredictionMetrics:
        metrics = self._compute_unwidened_metrics(indices)
        alternative_metrics = [evaluator.compute_metrics(indices) for evaluator in self._alternative_evaluators]
        metrics["intervals"] = widen_intervals(metrics["intervals"], metrics, alternative_metrics)
        return metrics

    def compute_class_metrics(self, label: int) -> ClassMetrics:
        indices = np.flatnonzero(self.rows.labels == label)
        set_metrics, intervals = self._compute_set_metrics(indices)
        metrics = ClassMetrics(**set_metrics, auroc=None, intervals=intervals)
        if estimate := self._class_aurocs[label]:
            metrics["auroc"], intervals["auroc"] = estimate.auroc, estimate.interval
        if (refer := self.predictions.refer) is not None:
            metrics["referred"], intervals["referred"] = estimate_proportion(refer[indices], self.rows.groups[indices])
        alternative_metrics = [evaluator.compute_class_metrics(label) for evaluator in self._alternative_evaluators]
        metrics["intervals"] = widen_intervals(intervals, metrics, alternative_metrics)
        return metrics

    @cached_property
    def _alternative_evaluators(self) -> list["PredictionEvaluator"]:
        return [PredictionEvaluator(self.rows, batch, self.positive) for batch in self.alternative_predictions]

    @cached_property
    def _predicted_classes(self) -> IntArray:
        return self.predictions.predicted_classes

    @cached_property
    def _is_positive(self) -> BoolArray:
        return np.isin(self.rows.labels, self.positive)

    @cached_property
    def _class_aurocs(self) -> list[AurocEstimate | None]:
        """The one-vs-rest AUROCs on all rows, shared by the mean AUROC and the class metrics."""
        return [self._estimate_class_auroc(label, ALL_ROWS) for label in range(len(self.rows.classes))]

    def _compute_unwidened_metrics(self, indices: IntArray | slice) -> PredictionMetrics:
        set_metrics, intervals = self._compute_set_metrics(indices)
        metrics = PredictionMetrics(**set_metrics, auroc=None, intervals=intervals)
        if estimate := self._estimate_overall_auroc(indices):
            metrics["auroc"], intervals["auroc"] = estimate
        if self.predictions.expected_grades is not None:
            agreement_metrics, agreement_intervals = compute_agreement_metrics(
                self._predicted_classes[indices], self.rows.labels[indices], self.rows.groups[indices]
            )
            intervals |= agreement_intervals
            metrics = {**metrics, **agreement_metrics}
        risk, refer = self.predictions.risk, self.predictions.refer
        thresholds = self.predictions.referral_thresholds
        if risk is None or refer is None or thresholds is None:
            return metrics
        risk, refer, thresholds = risk[indices], refer[indices], thresholds[indices]
        is_positive = self._is_positive[indices]
        groups = self.rows.groups[indices]
        referral_metrics, referral_intervals = compute_referral_metrics(risk, refer, is_positive, groups)
        intervals |= referral_intervals
        referral_metrics["min_threshold"] = float(thresholds.min())
        referral_metrics["max_threshold"] = float(thresholds.max())
        referral_metrics["threshold_scale"] = "risk" if self.predictions.points is None else "points"
        return {**metrics, **referral_metrics, "curves": compute_curves(risk, is_positive, groups)}

    def _compute_set_metrics(self, indices: IntArray | slice) -> tuple[SetMetrics, dict[str, Interval]]:
        groups = self.rows.groups[indices]
        labels = self.rows.labels[indices]
        metrics = compute_set_metrics(self._predicted_classes[indices], self.predictions.sets[indices], labels, groups)
        group_count = len(np.unique(groups))
        rates = {"top1": metrics["top1"], "coverage": metrics["coverage"], "reject_ratio": metrics["reject_ratio"]}
        return metrics, {name: compute_wilson_interval(rate, group_count) for name, rate in rates.items()}

    def _estimate_overall_auroc(self, indices: IntArray | slice) -> tuple[float, Interval] | None:
        """Estimate the AUROC of the risk or, without positive classes, the mean one-vs-rest AUROC."""
        if (risk := self.predictions.risk) is not None:
            estimate = estimate_auroc(risk[indices], self._is_positive[indices], self.rows.groups[indices])
        elif len(self.rows.classes) == 2:
            estimate = self._get_class_auroc(1, indices)
        else:
            labels = np.unique(self.rows.labels[indices]).tolist()
            estimates = [self._get_class_auroc(label, indices) for label in labels]
            return estimate_mean_auroc(list(filter(None, estimates))) if len(estimates) > 1 else None
        return None if estimate is None else (estimate.auroc, estimate.interval)

    def _get_class_auroc(self, label: int, indices: IntArray | slice) -> AurocEstimate | None:
        return self._class_aurocs[label] if indices is ALL_ROWS else self._estimate_class_auroc(label, indices)

    def _estimate_class_auroc(self, label: int, indices: IntArray | slice) -> AurocEstimate | None:
        probabilities = self.predictions.probabilities[indices, label]
        return estimate_auroc(probabilities, self.rows.labels[indices] == label, self.rows.groups[indices])
