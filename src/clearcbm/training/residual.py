"""Training of the residual, and of the head beside it.

1. The pure bottleneck's cross-validated logits are stacked with the probe's held-out logits.
2. If that does not lower the cross-validated log loss, the residual is zero and the head is the bottleneck's.
3. Otherwise the probe's term is regressed on the concept scores, and the fitted part moves into the head's weights.
   That changes no prediction. Regressing before the stacking is less accurate.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from clearcbm.data.rows import Rows
from clearcbm.data.splits import assign_folds
from clearcbm.models.concepts import LinearLayer
from clearcbm.models.heads import Head, pad_classes
from clearcbm.models.residual import ProbeScaling, Residual, attribute_decisions
from clearcbm.training.calibration_scores import MIN_REFIT_ROW_COUNT
from clearcbm.training.heads.interventions import LOG_LOSS_TOLERANCE
from clearcbm.training.heads.trainer import HeadTrainer, drop_untrained_classes
from clearcbm.training.stacking import StackedRegression, fit_stack, restore_intercepts
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray, factorize_values, softmax, take_per_row
from clearcbm.utils.optimize import minimize_bounded

FOLD_COUNT = 4
MIN_GAIN_Z = 2.0  # standard errors by which the probe must lower the cross-validated log loss
# On the weights of the concepts' term and the covariates'. The probe already holds most of what the first one does.
TERM_PENALTIES = np.array([40.0, 0.0])
REGRESSION_PENALTY = 0.25  # keeps the weights of nearly constant or collinear scores finite
REGRESSION_ITERATIONS = 300


class FittedResidual(NamedTuple):
    residual: Residual  # without `directions`, which depend on the concept predictor
    head: Head
    held_out_distances: FloatArray  # (rows, classes), as `compute_held_out_distances` gives for a head alone


def fit_residual(trainer: HeadTrainer, rows: Rows, probe_logits: FloatArray) -> FittedResidual | None:
    """Fit the residual and the head of `trainer`, or return None if the probe adds nothing to the concept scores.

    `rows` are head rows, and `probe_logits` are their (rows, classes) held-out outputs of the probe.
    """
    trainer = trainer.select_residual_trainer()
    is_trained = np.bincount(rows.labels, minlength=len(rows.classes)) > 0
    rows = drop_untrained_classes(rows, is_trained)
    probe_logits = restore_intercepts(probe_logits[:, is_trained], rows)
    seed = trainer.options.seed
    bottleneck = trainer.fit(rows)
    row_folds = assign_folds(rows.groups, rows.labels, FOLD_COUNT, seed)
    terms, is_usable = _cross_validate_terms(trainer, bottleneck, rows, row_folds)
    if len(np.unique(row_folds[is_usable])) < 2:
        return None
    data = _StackingData(probe_logits, terms, rows.labels, is_usable, seed, TERM_PENALTIES)
    stacked_logits = data.cross_validate(row_folds)
    baseline_data = replace(data, probe_logits=np.zeros_like(probe_logits), term_penalties=0)
    baseline_logits = baseline_data.cross_validate(row_folds)
    if not _has_lower_loss(stacked_logits[is_usable], baseline_logits[is_usable], rows[is_usable]):
        return None

    stack = data.fit_subset(is_usable)
    signs = trainer.get_weight_signs(rows)
    head_coefficients = stack.term_weights[0] * _get_coefficients(bottleneck, rows)
    regression = _regress_on_scores(stack.probe_scaling(probe_logits), rows.scores, head_coefficients, signs)
    update = _HeadUpdate(stack, regression, rows)
    head = update.apply_to(bottleneck)
    residual = Residual(stack.probe_scaling, regression, directions=np.empty(0), decision_fraction=0.0)
    residuals = residual.compute_distances(rows.scores, probe_logits)
    rows = replace(rows, residuals=residuals)
    distances = rows.add_residuals(head.compute_distances(rows.inputs))
    fractions = attribute_decisions(distances, residuals).fractions
    if trainer.fits_intervention_effects:
        head = trainer.add_intervention_effects(head, rows, lambda subset: update.apply_to(trainer.refit(subset)))

    residual = replace(residual, decision_fraction=float(fractions.mean()))
    is_refitted = _count_training_rows(rows.labels, row_folds) >= MIN_REFIT_ROW_COUNT
    held_out_distances = np.where(is_refitted[:, None], -stacked_logits, distances)
    return _add_untrained_classes(FittedResidual(residual, head, held_out_distances), is_trained)


def build_zero_residual(rows: Rows, embedding_dim: int) -> Residual:
    """Build the residual of a model whose concept scores explain all that the probe adds."""
    class_count = len(rows.classes)
    regression = LinearLayer(np.zeros((rows.schema.score_count, class_count)), np.zeros(class_count))
    scaling = ProbeScaling.from_constant(np.zeros(class_count))
    return Residual(scaling, regression, np.zeros((embedding_dim, class_count)), decision_fraction=0.0)


def _add_untrained_classes(fitted: FittedResidual, is_trained: BoolArray) -> FittedResidual:
    if is_trained.all():
        return fitted
    residual, head, distances = fitted

    def pad_outputs(layer: LinearLayer) -> LinearLayer:
        return LinearLayer(pad_classes(layer.weights.T, is_trained).T, pad_classes(layer.bias, is_trained))

    scaling = residual.probe_scaling
    mixed_classes = np.flatnonzero(is_trained)[scaling.mixed_classes]
    scaling = ProbeScaling(pad_classes(scaling.scales, is_trained), mixed_classes, pad_outputs(scaling.mixing))
    residual = replace(residual, probe_scaling=scaling, regression=pad_outputs(residual.regression))
    padded_distances = pad_classes(distances.T, is_trained, np.inf).T
    return FittedResidual(residual, head.add_untrained_classes(is_trained), padded_distances)


def _count_training_rows(labels: IntArray, row_folds: IntArray) -> IntArray:
    """Count, for each row, the rows of its class in the other folds."""
    cell_indices = labels * FOLD_COUNT + row_folds
    return np.bincount(labels)[labels] - np.bincount(cell_indices)[cell_indices]


def _get_coefficients(head: Head, rows: Rows) -> FloatArray:
    """Return the (classes, inputs) derivatives of the logits of `head`, at the mean input of `rows`."""
    return -head.linearize_at(rows.inputs.mean(axis=0)).coefficients


def _get_covariate_coefficients(head: Head, rows: Rows) -> FloatArray:
    return _get_coefficients(head, rows) * (np.arange(rows.inputs.shape[1]) >= rows.schema.score_count)


def _compute_terms(head: Head, rows: Rows, indices: BoolArray | slice) -> FloatArray:
    """Split the logits of `head` into (2, rows, classes): the term of the concept scores, and that of the covariates.

    The probe can replace the first, but not the second, so each has its own weight in the stack.
    """
    inputs = rows.inputs[indices]
    covariate_logits = inputs @ _get_covariate_coefficients(head, rows).T
    terms = np.stack([-head.compute_distances(inputs) - covariate_logits, covariate_logits])
    return terms - np.median(terms, axis=2, keepdims=True)


def _cross_validate_terms(
    trainer: HeadTrainer, head: Head, rows: Rows, row_folds: IntArray
) -> tuple[FloatArray, BoolArray]:
    """Return the held-out `_compute_terms` of `rows`, and a mask of the rows for which every input is held out.

    A fold that has all the rows of a class keeps the terms of `head` for that class.
    """
    terms = _compute_terms(head, rows, slice(None))
    is_usable = rows.select_out_of_sample(rows.is_labeled) & (_count_training_rows(rows.labels, row_folds) > 0)
    for fold in np.unique(row_folds):
        is_held_out = row_folds == fold
        is_trained = np.isin(np.arange(len(rows.classes)), rows.labels[~is_held_out])
        if is_trained.any():
            fold_terms = _compute_terms(trainer.refit(rows[~is_held_out]), rows, is_held_out)
            terms[:, is_held_out] = np.where(is_trained, fold_terms, terms[:, is_held_out])
    return terms, is_usable


@dataclass(frozen=True)
class _StackingData:
    """The arguments of `fit_stack` for all rows. Only the `is_usable` ones may train it."""

    probe_logits: FloatArray
    terms: FloatArray
    labels: IntArray
    is_usable: BoolArray
    seed: int
    term_penalties: FloatArray | float

    def fit_subset(self, mask: BoolArray) -> StackedRegression:
        return fit_stack(
            self.probe_logits[mask], self.terms[:, mask], self.labels[mask], self.seed, self.term_penalties
        )

    def cross_validate(self, row_folds: IntArray) -> FloatArray:
        """Compute each row's logits from the stack of the other folds."""
        logits = np.empty(self.probe_logits.shape)
        for fold in np.unique(row_folds):
            is_held_out = row_folds == fold
            stack = self.fit_subset(self.is_usable & ~is_held_out)
            logits[is_held_out] = stack.compute_logits(self.probe_logits[is_held_out], self.terms[:, is_held_out])
        return logits


def _has_lower_loss(logits: FloatArray, baseline_logits: FloatArray, rows: Rows) -> bool:
    """Test whether `logits` have a lower log loss on `rows`, by `LOG_LOSS_TOLERANCE` and by `MIN_GAIN_Z`."""
    gains = np.log(take_per_row(softmax(logits), rows.labels) / take_per_row(softmax(baseline_logits), rows.labels))
    group_indices = factorize_values(rows.groups)
    group_gains = np.bincount(group_indices, gains) / np.bincount(group_indices)
    standard_error = group_gains.std() / np.sqrt(len(group_gains))
    return bool(group_gains.mean() > max(LOG_LOSS_TOLERANCE, MIN_GAIN_Z * standard_error))


def _regress_on_scores(
    logits: FloatArray, scores: FloatArray, head_coefficients: FloatArray, signs: FloatArray | None
) -> LinearLayer:
    """Regress the differences between the classes' `logits` on `scores`, by penalized least squares.

    The sum of the weights and the (classes, inputs) `head_coefficients` must have `signs`, unless that is None.
    """
    score_count = scores.shape[1]
    score_means = scores.mean(axis=0, dtype=np.float64)
    centered = scores - score_means
    gram, cross_products = centered.T @ centered, logits.T @ centered
    if signs is None:
        factors, lower_bounds = np.ones(cross_products.shape), np.empty(0)
    else:
        factors, lower_bounds = signs[:, :score_count], -np.abs(head_coefficients[:, :score_count])
    slope = cross_products - cross_products.mean(axis=0)
    total_squares = float(np.square(logits - logits.mean(axis=0)).sum()) + 1e-12

    def compute_objective(parameters: FloatArray) -> tuple[float, FloatArray]:
        weights = parameters.reshape(factors.shape) * factors
        contrasts = weights - weights.mean(axis=0)
        curvature = contrasts @ gram + REGRESSION_PENALTY * weights
        loss = float((weights * (curvature / 2 - slope)).sum())
        return loss / total_squares, ((curvature - slope) * factors).ravel() / total_squares

    solution = minimize_bounded(compute_objective, np.zeros(factors.size), lower_bounds, REGRESSION_ITERATIONS)
    weights = (solution.reshape(factors.shape) * factors).T
    return LinearLayer(weights, logits.mean(axis=0) - score_means @ weights)


@dataclass(frozen=True)
class _HeadUpdate:
    """Turns a bottleneck's head into the head beside the residual: `stack`, with `regression` in place of the probe."""

    stack: StackedRegression
    regression: LinearLayer
    rows: Rows

    def apply_to(self, head: Head) -> Head:
        concept_weight, covariate_weight = self.stack.term_weights
        coefficients = (covariate_weight - concept_weight) * _get_covariate_coefficients(head, self.rows)
        coefficients[:, : self.rows.schema.score_count] += self.regression.weights.T
        return head.blend_logits(concept_weight, coefficients, self.regression.bias)
