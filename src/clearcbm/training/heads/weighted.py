"""The default head: a sign-constrained linear classifier, trained on rows augmented with noise and interventions."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from clearcbm.data.rows import Rows
from clearcbm.data.splits import assign_folds
from clearcbm.models.concepts import LinearLayer
from clearcbm.models.heads import Head, RuleHead
from clearcbm.models.interventions import apply_interventions
from clearcbm.training.heads.frequencies import compute_weight_signs
from clearcbm.training.heads.interventions import (
    LOG_LOSS_TOLERANCE,
    MAX_SEARCHED_WEIGHTS,
    fit_intervention_effects,
    sample_subset_mask,
)
from clearcbm.training.heads.trainer import HeadTrainer, Refit
from clearcbm.utils.arrays import FloatArray, IntArray, softmax, take_per_row
from clearcbm.utils.optimize import compute_cross_entropy, fit_inverse_temperature, minimize_bounded

if TYPE_CHECKING:
    from torch import nn

L1_PENALTY = 0.2
L2_PENALTIES = (5.0, 1.2, 0.25)  # the candidates, strongest first: even weights are more robust to noise
FOLD_COUNT = 4
SINGLE_FOLD_ROW_COUNT = 2000  # with more rows, one fold is enough to select the L2 penalty
MAX_ROWS = 12_000  # with more rows, the large classes are subsampled
MIN_ROWS_PER_CLASS = 20  # after subsampling
CLASS_WEIGHT_EXPONENT = 0.25  # a row's weight is its class size to the power of minus this
COVARIATE_SCALE = 0.4  # covariate indicators are many and noisy. Scaling them down increases their effective penalty

# The solver stops when an iteration decreases the loss by less than its tolerance.
FINAL_TOLERANCE = 1e-6
LARGE_HEAD_TOLERANCE = 1e-5  # above MAX_SEARCHED_WEIGHTS, where the last iterations are expensive
SEARCH_TOLERANCE = 1e-4  # for the penalty search and for refits

# The loss weight of each augmentation, relative to 1 for the original row.
NOISE_WEIGHT = 0.1
PARTIAL_INTERVENTION_WEIGHT = 0.3
FULL_INTERVENTION_WEIGHT = 0.2
MAX_NOISE_FRACTION = 0.4
MIN_AUGMENTED_ROWS = 3000


class WeightedTrainer(HeadTrainer):
    maximizes_likelihood = True
    _penalty = L2_PENALTIES[0]

    def fit_parameters(self, rows: Rows) -> RuleHead:
        head, self._penalty = fit_weighted_head(rows, self.options.seed)
        return head

    def refit_parameters(self, rows: Rows) -> RuleHead:
        """Fit with the L2 penalty that `fit_parameters` selected, to `SEARCH_TOLERANCE`."""
        rng = np.random.default_rng(self.options.seed)
        signs = compute_weight_signs(rows)
        rows, row_weights = _subsample_rows(rows, rng)
        layer = _Solver(rows, row_weights, signs, rng).fit_layer(self._penalty, SEARCH_TOLERANCE)
        return _build_head(layer, rows)

    def add_intervention_effects(self, head: Head, rows: Rows, refit: Refit) -> RuleHead:
        assert isinstance(head, RuleHead)
        return fit_intervention_effects(head, refit, rows, self.options.seed)

    def get_weight_signs(self, rows: Rows) -> FloatArray:
        return compute_weight_signs(rows)

    def build_label_loss(self, rows: Rows) -> "nn.Module":
        from clearcbm.training.heads.label_losses import build_sign_constrained_loss

        return build_sign_constrained_loss(rows)


class WeightedFit(NamedTuple):
    head: RuleHead
    penalty: float  # the selected L2 penalty


def fit_weighted_head(rows: Rows, seed: int = 0) -> WeightedFit:
    """Minimize the cross-entropy of softmax(-distances) over the weights. Concept frequencies fix the prototypes."""
    rng = np.random.default_rng(seed)
    signs = compute_weight_signs(rows)
    rows, row_weights = _subsample_rows(rows, rng)
    is_searched = signs.size <= MAX_SEARCHED_WEIGHTS
    penalty = _select_penalty(rows, row_weights, signs, rng, seed) if is_searched else L2_PENALTIES[0]
    tolerance = FINAL_TOLERANCE if is_searched else LARGE_HEAD_TOLERANCE
    layer = _Solver(rows, row_weights, signs, rng).fit_layer(penalty, tolerance)
    return WeightedFit(_build_head(layer, rows), penalty)


def add_noise(scores: FloatArray, fraction: float | FloatArray, rng: np.random.Generator) -> FloatArray:
    """Replace a `fraction` of each row's `scores` by uniform values on the other side of 0.5 (CLPC, section 4.2)."""
    is_flipped = sample_subset_mask(scores.shape, fraction, rng)
    flipped_scores = (rng.random(scores.shape, dtype=np.float32) + (scores < 0.5)) / 2
    return np.where(is_flipped, flipped_scores, scores)


def _build_head(layer: LinearLayer, rows: Rows) -> RuleHead:
    """Convert the logit `layer` to a head, with its temperature calibrated on the unaugmented `rows`."""
    inverse_temperature = fit_inverse_temperature(layer(rows.inputs), rows.labels)
    return RuleHead.from_logits(layer.weights.T * inverse_temperature, layer.bias * inverse_temperature)


def _select_penalty(
    rows: Rows, row_weights: FloatArray, signs: FloatArray, rng: np.random.Generator, seed: int
) -> float:
    """Return the strongest of `L2_PENALTIES` whose held-out log loss is within `LOG_LOSS_TOLERANCE` of the best."""
    row_folds = assign_folds(rows.groups, rows.labels, FOLD_COUNT, seed)
    fold_count = 1 if len(rows) > SINGLE_FOLD_ROW_COUNT else FOLD_COUNT
    usable_folds = [fold for fold in range(fold_count) if 0 < (row_folds == fold).sum() < len(rows)]
    if not usable_folds:
        return L2_PENALTIES[-1]
    logits_by_penalty = np.zeros((len(L2_PENALTIES), len(rows), len(rows.classes)), dtype=np.float32)
    for fold in usable_folds:
        is_held_out = row_folds == fold
        solver = _Solver(rows[~is_held_out], row_weights[~is_held_out], signs, rng)
        for logits, penalty in zip(logits_by_penalty, L2_PENALTIES, strict=True):
            logits[is_held_out] = solver.fit_layer(penalty, SEARCH_TOLERANCE)(rows.inputs[is_held_out])
    is_scored = np.isin(row_folds, usable_folds)
    labels = rows.labels[is_scored]
    losses = np.array([_compute_calibrated_loss(logits[is_scored], labels) for logits in logits_by_penalty])
    return L2_PENALTIES[int(np.argmax(losses <= losses.min() + LOG_LOSS_TOLERANCE))]


def _compute_calibrated_loss(logits: FloatArray, labels: IntArray) -> float:
    probabilities = softmax(logits * fit_inverse_temperature(logits, labels))
    return float(-np.log(take_per_row(probabilities, labels)).mean())


def _subsample_rows(rows: Rows, rng: np.random.Generator) -> tuple[Rows, FloatArray]:
    indices, row_weights = sample_weighted_rows(rows.labels, len(rows.classes), rng)
    return rows[indices], row_weights


def sample_weighted_rows(labels: IntArray, class_count: int, rng: np.random.Generator) -> tuple[IntArray, FloatArray]:
    """Subsample the large classes above `MAX_ROWS`. The row weights undo the sampling and upweight rare classes."""
    class_sizes = np.maximum(np.bincount(labels, minlength=class_count), 1)
    sampling_rates = np.ones(class_count)
    if class_sizes.sum() > MAX_ROWS:
        sampling_rates = np.minimum(1, max(MAX_ROWS / class_count, MIN_ROWS_PER_CLASS) / class_sizes)
    indices = np.flatnonzero(rng.random(len(labels)) < sampling_rates[labels])
    row_weights = (class_sizes**-CLASS_WEIGHT_EXPONENT / sampling_rates)[labels[indices]]
    return indices, row_weights / row_weights.mean()


class _Augmentation(NamedTuple):
    row_indices: IntArray
    inputs: FloatArray
    weight: float


def _repeat_indices(indices: IntArray) -> tuple[IntArray, int]:
    """Tile `indices` up to `MIN_AUGMENTED_ROWS`, and return them with the repeat count."""
    repeat_count = max(1, MIN_AUGMENTED_ROWS // len(indices))
    return np.tile(indices, repeat_count), repeat_count


def _augment_rows(rows: Rows, rng: np.random.Generator) -> list[_Augmentation]:
    """Return the rows unchanged, with noise, with all their concepts intervened on, and with a random subset."""
    inputs = rows.inputs.astype(np.float32)
    all_indices = np.arange(len(rows))
    indices, repeat_count = _repeat_indices(all_indices)
    noisy_inputs = add_noise(inputs[indices], rng.uniform(0, MAX_NOISE_FRACTION, (len(indices), 1)), rng)
    augmentations = [
        _Augmentation(all_indices, inputs, 1.0),
        _Augmentation(indices, noisy_inputs, NOISE_WEIGHT / repeat_count),
    ]
    annotated_indices = np.flatnonzero(rows.is_annotated)
    if not annotated_indices.size:
        return augmentations
    fully_intervened = apply_interventions(rows.inputs, rows.annotations)[annotated_indices]
    indices, repeat_count = _repeat_indices(annotated_indices)
    is_intervened = sample_subset_mask((len(indices), len(rows.schema)), rng.random((len(indices), 1)), rng)
    interventions = np.where(is_intervened[:, rows.schema.concept_indices], rows.annotations[indices], np.nan)
    partly_intervened = apply_interventions(inputs[indices], interventions)
    return [
        *augmentations,
        _Augmentation(annotated_indices, fully_intervened, FULL_INTERVENTION_WEIGHT),
        _Augmentation(indices, partly_intervened, PARTIAL_INTERVENTION_WEIGHT / repeat_count),
    ]


class _Solver:
    """The augmented, centered training set. Each solution is the warm start of the next."""

    def __init__(self, rows: Rows, row_weights: FloatArray, signs: FloatArray, rng: np.random.Generator) -> None:
        batches = _augment_rows(rows, rng)
        self.inputs = np.concatenate([batch.inputs for batch in batches], dtype=np.float32)
        self.labels = np.concatenate([rows.labels[batch.row_indices] for batch in batches])
        weights = [row_weights[batch.row_indices] * batch.weight for batch in batches]
        self.row_weights = np.concatenate(weights, dtype=np.float32)
        self.center = self.inputs.mean(axis=0)
        is_score = np.arange(len(self.center)) < rows.schema.score_count
        self.scale = np.where(is_score, 1, COVARIATE_SCALE).astype(np.float32)
        self.inputs -= self.center
        self.inputs *= self.scale
        self.signs = signs
        self.solution: FloatArray = np.zeros(signs.size + len(signs), dtype=np.float32)

    def fit_layer(self, penalty: float, tolerance: float) -> LinearLayer:
        """Fit the map from inputs to logits under the L2 `penalty`."""
        signs = self.signs
        total_weight = float(self.row_weights.sum())

        def compute_objective(parameters: FloatArray) -> tuple[float, FloatArray]:
            magnitudes = parameters[: signs.size].reshape(signs.shape)
            logits = (magnitudes * signs) @ self.inputs.T
            logits += parameters[signs.size :, None]
            loss, logit_gradient = compute_cross_entropy(logits, self.labels, self.row_weights)
            loss += float((magnitudes * (L1_PENALTY + penalty / 2 * magnitudes)).sum(dtype=np.float64))
            magnitude_gradient = (logit_gradient @ self.inputs) * signs + L1_PENALTY + penalty * magnitudes
            gradient = np.append(magnitude_gradient, logit_gradient.sum(axis=1))
            return loss / total_weight, gradient / total_weight

        self.solution = minimize_bounded(compute_objective, self.solution, np.zeros(signs.size), tolerance=tolerance)
        coefficients = self.solution[: signs.size].reshape(signs.shape) * signs * self.scale
        return LinearLayer(coefficients.T, self.solution[signs.size :] - coefficients @ self.center)
