"""Nonconformity scores for calibration: their worst cases, those of training rows, and their transfer from folds.

A score is 1 - the probability of the true class or, for referral, of the `positive` classes together. In this module,
`rows.inputs` are a head's inputs, and a class's *margin* is the true class's distance minus its own.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clearcbm.calibration.conformal import compute_conformal_threshold, compute_maximum_scores, match_quantiles
from clearcbm.calibration.decision import compute_nonconformity
from clearcbm.calibration.model import CalibratedModel
from clearcbm.calibration.referral import compute_risk
from clearcbm.data.rows import Rows
from clearcbm.data.splits import assign_folds
from clearcbm.models.covariates import CovariateIndicators
from clearcbm.models.head_registry import NonconformityMeasure
from clearcbm.models.heads import Head, RuleHead, compute_probabilities
from clearcbm.models.interventions import compute_intervention_contributions, find_influential_concepts
from clearcbm.models.model import CalibrationRows, ScoreSet, WorstCaseScores
from clearcbm.training.heads.interventions import MAX_SEARCHED_WEIGHTS
from clearcbm.training.heads.trainer import HeadTrainer
from clearcbm.training.ood import OOD_THRESHOLD_QUANTILE
from clearcbm.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    factorize_values,
    iter_slices,
    softmax,
    subsample_indices,
    take_per_row,
)

BLOCK_CELL_COUNT = 2_000_000
MAX_CELL_COUNT = 100_000_000  # rows x classes x scores. Above this, worst cases use a random sample of the rows
MIN_ROW_COUNT = 200  # of that sample
SELECTION_BIAS_P_VALUE = 0.001  # below this, the annotated rows do not represent the class distribution

MAX_ROWS_PER_CLASS = 200  # a larger class is subsampled, and no single row of it has much influence on the head
REFIT_FOLD_COUNT = 4
MIN_REFIT_ROW_COUNT = 3  # a head fitted on fewer rows of a class does not represent the final head

# In logits, or in distance. Held-out concept scores are float32 and those of new cases float64. Without this margin,
# a model with constant output could fall on the wrong side of its threshold in every case.
ROUNDING_MARGIN = 1e-5


class Strata(NamedTuple):
    """The strata that worst-case scores are computed for."""

    concept_indices: IntArray  # the concepts that interventions can set
    annotated_indices: IntArray  # the rows that have an annotation for all of them
    has_missing: bool  # whether the head uses covariates, which can be missing


def compute_row_scores(
    head: Head, distances: FloatArray, labels: IntArray, measure: NonconformityMeasure, positive: tuple[int, ...] = ()
) -> FloatArray:
    """Compute each row's score: 1 - risk if there are `positive` classes, and otherwise `measure` of its label."""
    probabilities = compute_probabilities(head, distances)
    if positive:
        return 1 - compute_risk(probabilities, positive)
    return take_per_row(compute_nonconformity(measure, distances, probabilities), labels)


def compute_worst_case_scores(
    head: RuleHead,
    covariate_indicators: CovariateIndicators,
    rows: Rows,
    distances: FloatArray | None = None,
    positive: tuple[int, ...] = (),
) -> WorstCaseScores:
    """Compute each row's highest score over all choices of n interventions, and of missing covariates.

    A clinician, or `next_question`, chooses concepts adaptively, so calibrating on random choices is not valid. A
    threshold on the worst case covers every choice. The interventions are the row's own annotations. `distances` are
    those before any intervention or missing covariate, and default to the head's.
    """
    if distances is None:
        distances = rows.add_residuals(head.compute_distances(rows.inputs))
    concept_indices = np.flatnonzero(find_influential_concepts(head, rows.schema))
    annotated_indices = find_annotated_rows(rows, concept_indices, positive)
    strata = Strata(concept_indices, annotated_indices, has_missing=bool(covariate_indicators.items))
    return compute_strata_scores(head, covariate_indicators, rows, distances, strata, positive)


def compute_strata_scores(
    head: RuleHead,
    covariate_indicators: CovariateIndicators,
    rows: Rows,
    distances: FloatArray,
    strata: Strata,
    positive: tuple[int, ...],
) -> WorstCaseScores:
    """Compute the scores of `compute_worst_case_scores` for the specified `strata`."""
    concept_indices, annotated_indices, has_missing = strata
    signs = np.ones(len(rows.classes))  # 1 where a larger margin raises the score, and -1 where a smaller one does
    signs[list(positive)] = -1
    margins = -_subtract_true_class(distances, rows.labels)
    margin_variants = [margins]
    missing_scores: FloatArray = np.empty(0)
    if has_missing:
        missing_margins = margins + _compute_missing_covariate_margins(head, covariate_indicators, rows, signs)
        margin_variants.append(missing_margins)
        missing_scores = _compute_margin_scores(head, missing_margins[:, None], rows.labels, positive)[:, 0]
    scores = np.empty((len(margin_variants), len(annotated_indices), len(concept_indices)))
    for block in iter_slices(len(annotated_indices), max(1, BLOCK_CELL_COUNT // head.weights.size)):
        indices = annotated_indices[block]
        added_margins = _compute_intervention_margins(head, rows[indices], concept_indices, signs)
        for variant, base_margins in enumerate(margin_variants):
            total_margins = base_margins[indices, None] + added_margins
            scores[variant, block] = _compute_margin_scores(head, total_margins, rows.labels[indices], positive)
    return WorstCaseScores(missing_scores, annotated_indices, scores)


def _subtract_true_class(values: FloatArray, labels: IntArray) -> FloatArray:
    """Subtract each row's entry for its label from (rows, classes, ...) `values`."""
    return values - take_per_row(values, labels)[:, None]


def _compute_margin_scores(
    head: RuleHead, margins: FloatArray, labels: IntArray, positive: tuple[int, ...]
) -> FloatArray:
    """Compute (rows, strata) scores from (rows, strata, classes) `margins`."""
    probabilities = softmax(margins * head.inverse_temperature)
    if positive:
        return 1 - compute_risk(probabilities, positive)
    return 1 - probabilities[np.arange(len(labels)), :, labels]


def _compute_intervention_margins(
    head: RuleHead, rows: Rows, concept_indices: IntArray, signs: FloatArray
) -> FloatArray:
    """Compute (rows, n, classes): the worst change in each class's margin from n interventions."""
    score_contributions = compute_intervention_contributions(head, rows.inputs, rows.interventions)
    contributions = rows.schema.sum_by_concept(score_contributions)[:, :, concept_indices]
    descending_changes = -np.sort(_subtract_true_class(contributions, rows.labels) * signs[:, None], axis=2)
    return np.cumsum(descending_changes, axis=2).transpose(0, 2, 1) * signs


def _compute_missing_covariate_margins(
    head: RuleHead, indicators: CovariateIndicators, rows: Rows, signs: FloatArray
) -> FloatArray:
    """Compute (rows, classes): the worst change in each class's margin from any subset of missing covariates."""
    score_count = rows.schema.score_count
    input_changes = indicators.frequencies - rows.inputs[:, score_count:]
    margin_changes = np.zeros((len(rows), len(rows.classes)))
    for covariate_index in np.unique(indicators.covariate_indices):
        mask = indicators.covariate_indices == covariate_index
        distance_changes = (input_changes * mask) @ head.coefficients[:, score_count:].T
        margin_changes += np.maximum(-_subtract_true_class(distance_changes, rows.labels) * signs, 0)
    return margin_changes * signs


def find_annotated_rows(rows: Rows, concept_indices: IntArray, positive: tuple[int, ...] = ()) -> IntArray:
    """Return the indices of the rows, or the `positive` rows, that have all the concepts at `concept_indices`.

    The result is empty if being annotated depends on the class.
    """
    candidates = np.flatnonzero(np.isin(rows.labels, positive)) if positive else np.arange(len(rows))
    is_complete = np.all(rows.annotation_mask[candidates][:, rows.schema.score_offsets[concept_indices]], axis=1)
    if not concept_indices.size or not is_complete.any() or _has_selection_bias(rows.labels[candidates], is_complete):
        return np.empty(0, dtype=np.int64)
    max_row_count = max(MIN_ROW_COUNT, MAX_CELL_COUNT // (len(rows.classes) * rows.schema.score_count))
    return subsample_indices(candidates[is_complete], max_row_count, seed=0)


def _has_selection_bias(labels: IntArray, is_selected: BoolArray) -> bool:
    """Test by Pearson's chi-squared whether `is_selected` depends on `labels`, as if only one class is annotated."""
    if is_selected.all():
        return False
    from scipy.special import chdtrc

    class_sizes = np.bincount(labels)
    has_rows = class_sizes > 0
    fraction = is_selected.mean()
    residuals = np.bincount(labels, is_selected)[has_rows] - fraction * class_sizes[has_rows]
    statistic = (residuals**2 / (class_sizes[has_rows] * fraction * (1 - fraction))).sum()
    return bool(has_rows.sum() > 1 and chdtrc(has_rows.sum() - 1, statistic) < SELECTION_BIAS_P_VALUE)


def sample_scored_rows(rows: Rows, seed: int) -> IntArray:
    """Sample the row indices for `compute_training_scores`: at most `MAX_ROWS_PER_CLASS` of each class."""
    masks = (rows.is_out_of_sample & (rows.labels == label) for label in range(len(rows.classes)))
    return np.concatenate([subsample_indices(np.flatnonzero(mask), MAX_ROWS_PER_CLASS, seed) for mask in masks])


def compute_training_scores(
    head: Head,
    covariate_indicators: CovariateIndicators,
    sample: Rows,
    distances: FloatArray,
    ood_scores: FloatArray,
    measure: NonconformityMeasure,
) -> ScoreSet:
    """Compute held-out scores of a `sample` of the training rows, from their held-out `distances` and `ood_scores`.

    A rare class has too few calibration rows for its class-conditional threshold, and these supplement them.
    """
    scores = compute_row_scores(head, distances, sample.labels, measure)
    worst_cases = None
    if (rules := head.linear_rules) and measure == "probability":
        worst_cases = compute_worst_case_scores(rules, covariate_indicators, sample, distances)
    return ScoreSet(CalibrationRows(scores, ood_scores, sample.labels, factorize_values(sample.groups)), worst_cases)


def compute_held_out_distances(
    head: Head, trainer: HeadTrainer, rows: Rows, indices: IntArray, seed: int
) -> FloatArray:
    """Compute the distances of the rows at `indices`. A head overfits small classes, so theirs are cross-validated.

    `rows.inputs` must have held-out concept scores, and `trainer` must have fitted `head`.
    """
    inputs = rows.inputs[indices]
    labels = rows.labels[indices]
    class_count = len(rows.classes)
    distances = head.compute_distances(inputs)
    is_small = np.bincount(rows.labels, minlength=class_count) <= MAX_ROWS_PER_CLASS
    fold_count = 2 if class_count * inputs.shape[1] > MAX_SEARCHED_WEIGHTS else REFIT_FOLD_COUNT
    fold_indices = assign_folds(rows.groups, rows.labels, fold_count, seed)
    for fold in range(fold_count):
        is_training = fold_indices != fold
        has_enough_rows = np.bincount(rows.labels[is_training], minlength=class_count) >= MIN_REFIT_ROW_COUNT
        is_held_out = ~is_training[indices] & (is_small & has_enough_rows)[labels]
        if is_held_out.any():
            distances[is_held_out] = trainer.refit(rows[is_training]).compute_distances(inputs[is_held_out])
    return distances


def transfer_scores(
    fold_scores: ScoreSet, model: CalibratedModel, head_rows: Rows, concept_indices: IntArray, positive: tuple[int, ...]
) -> ScoreSet:
    """Raise each of `fold_scores` to the model's own score at the same quantile of its class, if that is larger.

    The folds' scores are held out, but with a weak signal each model's probabilities have a narrow range of their own.
    The model's own scores are on its scale, but its head was fitted to these rows. Each source fails where the other
    does not, so every threshold is made at least as conservative as both.

    `head_rows` are the same rows, with the model's held-out concept scores. `concept_indices` are the concepts that
    interventions can set. The scores are for referral if there are `positive` classes, and otherwise for the sets.
    """
    head = model.head
    rows = replace(head_rows, inputs=head_rows.inputs.astype(np.float64))
    distances = rows.add_residuals(head.compute_distances(rows.inputs))
    measure: NonconformityMeasure = "probability" if positive else model.decision_rule.measure

    def add_rounding_margin(scores: FloatArray) -> FloatArray:
        return scores + ROUNDING_MARGIN * (1 if measure == "distance" else scores * (1 - scores))

    row_scores = add_rounding_margin(compute_row_scores(head, distances, rows.labels, measure, positive))
    worst_cases = fold_scores.worst_cases
    if worst_cases is not None:
        rules = head.linear_rules
        assert rules is not None
        strata = Strata(concept_indices, worst_cases.annotated_indices, bool(worst_cases.missing_covariate_scores.size))
        worst_cases = compute_strata_scores(rules, model.covariate_indicators, rows, distances, strata, positive)
        worst_cases = replace(
            worst_cases,
            missing_covariate_scores=add_rounding_margin(worst_cases.missing_covariate_scores),
            intervention_scores=add_rounding_margin(worst_cases.intervention_scores),
        )
    model_scores = ScoreSet(replace(fold_scores.rows, scores=row_scores), worst_cases)
    return compute_maximum_scores(fold_scores, match_quantiles(fold_scores, model_scores, pools=rows.labels))


def transfer_ood_scores(rows: CalibrationRows, model: CalibratedModel) -> CalibrationRows:
    """Shift the upper tail of the folds' OOD scores so that it starts no lower than the model's own held-out tail.

    Each model standardizes its OOD scores by their median and 90th percentile, so only the tail needs a transfer.
    """
    tail_start = compute_conformal_threshold(rows.ood_scores, rows.groups, OOD_THRESHOLD_QUANTILE)
    shift = max(model.ood_detector.training_threshold - tail_start, 0)
    return replace(rows, ood_scores=np.where(rows.ood_scores >= tail_start, rows.ood_scores + shift, rows.ood_scores))
