"""Fitting `InterventionEffects`: how far a concept intervention moves each class's distance.

A predicted score carries information about the class beyond its concept, so replacing it with the true value discards
information. The score s is kept, and the residual of the intervention c is added with coefficients of its own:

    logit_j = logit_j(s) + sum, over the intervened scores k, of V_jk (c_k - s_k)

V = W, the head's own weights, is plain replacement. V is regularized toward `scale * W`. The scale is selected on
held-out rows, which also show whether interventions help at all. A scale above 1 weights an intervention more than its
score. The score is then subtracted only once (see `InterventionEffects`), or it would count against its own class.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from clearcbm.data.rows import Rows
from clearcbm.data.schema import ConceptSchema
from clearcbm.data.splits import assign_folds
from clearcbm.models.heads import WEIGHT_BITS, InterventionEffects, RuleHead, compute_probabilities
from clearcbm.models.interventions import compute_residuals
from clearcbm.training.heads.frequencies import compute_trend_signs, compute_weight_signs
from clearcbm.training.heads.trainer import Refit
from clearcbm.utils.arrays import BoolArray, FloatArray, quantize_values, softmax, subsample_indices, take_per_row
from clearcbm.utils.optimize import compute_cross_entropy, minimize_bounded

MAX_SEARCHED_WEIGHTS = 100_000  # a head with more weights gets no hyperparameter search
LOG_LOSS_TOLERANCE = 0.01  # a smaller difference in mean held-out log loss is negligible

SCALES = np.array([0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3])
# The prior over `SCALES` is normal in these coordinates, which are logarithmic above 1, where scales differ little.
PRIOR_COORDINATES = np.where(SCALES > 1, 1 + np.log(np.maximum(SCALES, 1)) / 2, SCALES)
PRIOR_STD = 0.5
SUFFICIENT_ANNOTATED_ROWS = 300  # with fewer, in a table that has many more rows, the prior is narrower
L2_PENALTY = 8.0  # on V - scale * W
MIN_LIKELIHOOD_GAIN = 1.0  # in held-out log likelihood, for interventions to count as helpful

# Where the scores explain most of the annotations' variance, large residuals are too rare to show a gain, so only harm
# disables interventions. If the predictions are also confident, the scale must be large enough to overturn one.
HIGH_EXPLAINED_VARIANCE = 0.7
HIGH_CONFIDENCE = 0.9  # the mean probability of the predicted class
MIN_CONFIDENT_SCALE = 0.5

FOLD_COUNT = 4
SINGLE_FOLD_ROW_COUNT = 2000  # with more annotated rows, one fold is enough
SAMPLE_COUNT = 3000  # random concept subsets, over all rows
MAX_SAMPLES_PER_ROW = 32
MAX_ROWS = 6000
SEARCH_ITERATIONS = 8
FINAL_ITERATIONS = 25


def fit_intervention_effects(head: RuleHead, refit: Refit, rows: Rows, seed: int) -> RuleHead:
    """Return `head` with intervention effects, whose coefficients are all 0 if interventions do not help.

    `refit` fits the same head on a subset of `rows`, for cross-validation.
    """
    scale = _select_scale(head, refit, rows, seed) if rows.is_annotated.any() else None
    if scale is None:
        effects = _build_zero_effects(rows.schema, len(rows.classes), scale=0)
    else:
        samples = _InterventionSamples.from_rows(rows, head, np.random.default_rng(seed))
        effects = samples.fit_effects(_compute_signs(head, rows), scale, FINAL_ITERATIONS)
    coefficients = quantize_values(effects.coefficients, WEIGHT_BITS)
    effects = replace(effects, coefficients=coefficients, error_covariance=_compute_error_covariance(rows))
    return replace(head, intervention_effects=effects)


def sample_subset_mask(shape: tuple[int, ...], fraction: float | FloatArray, rng: np.random.Generator) -> BoolArray:
    """Return a mask that selects a random `fraction` of each row. `fraction` is a scalar, or has shape (rows, 1)."""
    return rng.permuted(np.broadcast_to(np.arange(shape[1]) < np.rint(fraction * shape[1]), shape), axis=1)


def _compute_signs(head: RuleHead, rows: Rows) -> FloatArray:
    """Return the (rules, inputs) signs of `head`, which has one rule for each class or one for its grade scale."""
    return compute_trend_signs(rows)[None] if head.grade_scale else compute_weight_signs(rows)


def _build_zero_effects(schema: ConceptSchema, class_count: int, scale: float) -> InterventionEffects:
    uniform_scores = 1 / np.array([len(concept.values) for concept in schema.concepts])[schema.concept_indices]
    coefficients = np.zeros((class_count, schema.score_count))
    return InterventionEffects(coefficients, uniform_scores, 1 / max(scale, 1), np.zeros((0, 0)))


def _compute_error_covariance(rows: Rows) -> FloatArray:
    """Compute the covariance of the score errors. Missing annotations count as 0, to keep it positive semidefinite."""
    errors = ((rows.targets - rows.scores) * rows.annotation_mask)[rows.is_annotated]
    return (errors.T @ errors / max(len(errors), 1)).astype(np.float32)


def _select_scale(head: RuleHead, refit: Refit, rows: Rows, seed: int) -> float | None:
    """Return the posterior mean of the scale, or None if interventions do not help.

    A score that tracks its concept closely carries little other information, so the prior mean is the squared fraction
    of the annotations' variance that the scores explain.
    """
    explained_variance = _compute_explained_variance(head, rows)
    prior_mean = explained_variance**2
    if head.weights.size > MAX_SEARCHED_WEIGHTS:
        return prior_mean
    gains, held_out_count = _cross_validate_scales(refit, rows, seed)
    # If a few annotations shaped every row's scores, they leak into the held-out heads and bias the gains toward W.
    sufficiency = min(1, rows.is_annotated.sum() / SUFFICIENT_ANNOTATED_ROWS)
    prior_std = PRIOR_STD * max(rows.is_annotated.mean(), sufficiency)
    posterior = softmax(gains - ((PRIOR_COORDINATES - prior_mean) / prior_std) ** 2 / 2)
    scale = float(posterior @ SCALES)
    gain = np.interp(scale, SCALES, gains)
    if explained_variance < HIGH_EXPLAINED_VARIANCE:
        # Few rows give small coefficients, which risk little, so they need a smaller gain.
        return scale if gain > MIN_LIKELIHOOD_GAIN * sufficiency else None
    confidence = compute_probabilities(head, rows.add_residuals(head.compute_distances(rows.inputs))).max(axis=1).mean()
    if confidence < HIGH_CONFIDENCE:
        return scale if gain > -MIN_LIKELIHOOD_GAIN else None
    max_gain_deficit = max(MIN_LIKELIHOOD_GAIN, LOG_LOSS_TOLERANCE * held_out_count)
    is_within_tolerance = np.interp(MIN_CONFIDENT_SCALE, SCALES, gains) > -max_gain_deficit
    return max(scale, MIN_CONFIDENT_SCALE) if is_within_tolerance else scale


def _compute_explained_variance(head: RuleHead, rows: Rows) -> float:
    """Compute the fraction of the annotations' variance that the scores explain, weighting concepts as `head` does."""
    schema = rows.schema
    mask = rows.annotation_mask
    means = rows.targets.sum(axis=0) / np.maximum(mask.sum(axis=0), 1)
    total_squares = schema.sum_by_concept((((rows.targets - means) * mask) ** 2).sum(axis=0))
    residual_squares = schema.sum_by_concept((((rows.targets - rows.scores) * mask) ** 2).sum(axis=0))
    # Half a pseudo-error shrinks the estimate from few rows toward 0.
    fractions = np.clip(1 - (residual_squares + 0.5) / (total_squares + 0.5), 0, 1)
    concept_weights = schema.sum_by_concept(head.weights[:, : schema.score_count].sum(axis=0)) + 1e-9
    return float(np.average(fractions, weights=concept_weights))


def _cross_validate_scales(refit: Refit, rows: Rows, seed: int) -> tuple[FloatArray, int]:
    """Return the held-out log likelihood that interventions add at each of `SCALES`, and the held-out row count."""
    rng = np.random.default_rng(seed)
    row_folds = assign_folds(rows.groups, rows.strata, FOLD_COUNT, seed)
    gains = np.zeros(len(SCALES))
    held_out_count = 0
    for fold in range(1 if rows.is_annotated.sum() > SINGLE_FOLD_ROW_COUNT else FOLD_COUNT):
        training_rows = rows[row_folds != fold]
        held_out_rows = rows[row_folds == fold]
        if not training_rows.is_annotated.any() or not held_out_rows.is_annotated.any():
            continue
        head = refit(training_rows)
        assert isinstance(head, RuleHead)
        signs = _compute_signs(head, training_rows)
        training_samples = _InterventionSamples.from_rows(training_rows, head, rng)
        held_out_samples = _InterventionSamples.from_rows(held_out_rows, head, rng)
        candidates = (training_samples.fit_effects(signs, scale, SEARCH_ITERATIONS) for scale in SCALES)
        gains += [held_out_samples.compute_likelihood_gain(effects) for effects in candidates]
        held_out_count += int(held_out_rows.is_annotated.sum())
    return gains, held_out_count


@dataclass(frozen=True)
class _InterventionSamples:
    """Repeats of the annotated rows, each with interventions on a random subset of the concepts."""

    head: RuleHead
    rows: Rows
    interventions: FloatArray
    logits: FloatArray  # before the interventions
    weight: float  # of one sample, so that a row's samples sum to 1

    @classmethod
    def from_rows(cls, rows: Rows, head: RuleHead, rng: np.random.Generator) -> Self:
        annotated_indices = subsample_indices(np.flatnonzero(rows.is_annotated), MAX_ROWS, seed=0)
        repeat_count = int(np.clip(SAMPLE_COUNT // len(annotated_indices), 1, MAX_SAMPLES_PER_ROW))
        samples = rows[np.tile(annotated_indices, repeat_count)]
        concept_count = len(rows.schema)
        subset_sizes = rng.integers(1, concept_count + 1, (len(samples), 1))
        is_intervened = sample_subset_mask((len(samples), concept_count), subset_sizes / concept_count, rng)
        interventions = np.where(is_intervened[:, rows.schema.concept_indices], samples.interventions, np.nan)
        distances = samples.add_residuals(head.compute_distances(samples.inputs))
        logits = (distances * -head.inverse_temperature).astype(np.float32)
        return cls(head, samples, interventions, logits, 1 / repeat_count)

    def compute_likelihood_gain(self, effects: InterventionEffects) -> float:
        intervened_logits = self.logits - self._compute_residuals(effects) @ effects.coefficients.T
        return self._compute_log_loss(self.logits) - self._compute_log_loss(intervened_logits)

    def fit_effects(self, signs: FloatArray, scale: float, max_iterations: int) -> InterventionEffects:
        """Fit V with the head's `signs`, so an intervention that matches a prototype never increases its distance.

        With a grade scale, V is one row times the head's loadings, so that an intervention changes only the total.
        """
        schema = self.rows.schema
        signs = signs[:, : schema.score_count]
        prior_magnitudes = scale * np.abs(self._project_to_rules(self.head.coefficients[:, : schema.score_count]))
        effects = _build_zero_effects(schema, len(self.rows.classes), scale)
        residuals = self._compute_residuals(effects)
        base_logits = np.ascontiguousarray(self.logits.T)
        total_weight = self.weight * len(self.rows)

        def compute_objective(parameters: FloatArray) -> tuple[float, FloatArray]:
            magnitudes = parameters.reshape(signs.shape)
            logits = self._expand_to_classes(magnitudes * signs).astype(np.float32) @ residuals.T
            logits += base_logits
            loss, logit_gradient = compute_cross_entropy(logits, self.rows.labels, self.weight)
            loss += L2_PENALTY * ((magnitudes - prior_magnitudes) ** 2).sum() / 2
            gradient = self._project_to_rules(logit_gradient @ residuals) * signs
            gradient = gradient + L2_PENALTY * (magnitudes - prior_magnitudes)
            return loss / total_weight, gradient.ravel() / total_weight

        solution = minimize_bounded(compute_objective, prior_magnitudes.ravel(), np.zeros(signs.size), max_iterations)
        return replace(effects, coefficients=self._expand_to_classes(-signs * solution.reshape(signs.shape)))

    def _expand_to_classes(self, rule_values: FloatArray) -> FloatArray:
        scale = self.head.grade_scale
        return rule_values if scale is None else scale.direction @ rule_values

    def _project_to_rules(self, class_values: FloatArray) -> FloatArray:
        scale = self.head.grade_scale
        return class_values if scale is None else scale.direction.T @ class_values

    def _compute_residuals(self, effects: InterventionEffects) -> FloatArray:
        residuals = compute_residuals(effects, self.rows.inputs, self.interventions)
        return (residuals * self.head.inverse_temperature).astype(np.float32)

    def _compute_log_loss(self, logits: FloatArray) -> float:
        true_probabilities = take_per_row(softmax(logits), self.rows.labels)
        return float(-self.weight * np.log(true_probabilities, dtype=np.float64).sum())
