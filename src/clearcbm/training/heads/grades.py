"""The default head for ordered grades: one rule for the whole scale, unless a rule for each grade is more accurate."""

from collections.abc import Callable

import numpy as np

from clearcbm.data.rows import Rows
from clearcbm.data.splits import assign_folds
from clearcbm.models.grade_scale import GradeHead
from clearcbm.models.heads import Head, RuleHead, compute_probabilities
from clearcbm.training.heads.frequencies import compute_trend_signs
from clearcbm.training.heads.interventions import LOG_LOSS_TOLERANCE
from clearcbm.training.heads.weighted import (
    COVARIATE_SCALE,
    FOLD_COUNT,
    L1_PENALTY,
    SINGLE_FOLD_ROW_COUNT,
    WeightedTrainer,
    sample_weighted_rows,
)
from clearcbm.utils.arrays import FloatArray, take_per_row
from clearcbm.utils.optimize import compute_cross_entropy, fit_inverse_temperature, minimize_bounded

MIN_GRADE_COUNT = 3  # two classes always share one rule
MAX_EXCESS_Z = 2.0  # standard errors. With 1, chance would often reject a single rule that is the true model
MIN_STEP = 0.05  # between adjacent loadings, so that the order of the grades is strict
L2_PENALTY_PER_INPUT = 0.03  # so that the prior variance of the total does not depend on the number of inputs
STEP_PENALTY = 4.0  # L2, toward the equal steps of an adjacent-category logit
MAX_ITERATIONS = 300


class GradeTrainer(WeightedTrainer):
    _has_single_rule = False

    def fit_parameters(self, rows: Rows) -> RuleHead:
        separate_rules = super().fit_parameters(rows)
        self._has_single_rule = len(rows.classes) >= MIN_GRADE_COUNT and self._is_single_rule_as_accurate(rows)
        return self._fit_single_rule(rows) if self._has_single_rule else separate_rules

    def refit_parameters(self, rows: Rows) -> RuleHead:
        return self._fit_single_rule(rows) if self._has_single_rule else super().refit_parameters(rows)

    def select_residual_trainer(self) -> WeightedTrainer:
        """The head beside a residual has a rule for each grade, so its signs must follow each grade's frequencies."""
        return WeightedTrainer(self.options, self.covariate_indicators)

    def _fit_single_rule(self, rows: Rows) -> GradeHead:
        return fit_grade_head(rows, self.options.seed)

    def _is_single_rule_as_accurate(self, rows: Rows) -> bool:
        """Test whether its excess held-out log loss is within `LOG_LOSS_TOLERANCE`, or within `MAX_EXCESS_Z`."""
        single_losses = self._cross_validate(self._fit_single_rule, rows)
        excess_losses = single_losses - self._cross_validate(super().refit_parameters, rows)
        if not excess_losses.size:
            return True
        standard_error = excess_losses.std() / np.sqrt(len(excess_losses))
        return bool(excess_losses.mean() <= max(LOG_LOSS_TOLERANCE, MAX_EXCESS_Z * standard_error))

    def _cross_validate(self, fit: Callable[[Rows], Head], rows: Rows) -> FloatArray:
        """Return the held-out log loss of each row whose grade is also among its fold's training rows."""
        row_folds = assign_folds(rows.groups, rows.labels, FOLD_COUNT, self.options.seed)
        losses = [np.empty(0)]
        for fold in range(1 if len(rows) > SINGLE_FOLD_ROW_COUNT else FOLD_COUNT):
            training_rows = rows[row_folds != fold]
            held_out_rows = rows[(row_folds == fold) & np.isin(rows.labels, training_rows.labels)]
            if len(held_out_rows):
                head = self.run_fit(fit, training_rows)
                probabilities = compute_probabilities(head, head.compute_distances(held_out_rows.inputs))
                losses.append(-np.log(take_per_row(probabilities, held_out_rows.labels)))
        return np.concatenate(losses)


def fit_grade_head(rows: Rows, seed: int = 0) -> GradeHead:
    """Maximize the penalized likelihood of the stereotype logit. Each weight has the sign of its input's trend."""
    signs = compute_trend_signs(rows)
    indices, row_weights = sample_weighted_rows(rows.labels, len(rows.classes), np.random.default_rng(seed))
    rows = rows[indices]
    grade_count, input_count = len(rows.classes), len(signs)
    penalty = L2_PENALTY_PER_INPUT * input_count
    factors = signs * np.where(np.arange(input_count) < rows.schema.score_count, 1, COVARIATE_SCALE)
    center = rows.inputs.mean(axis=0, dtype=np.float64)
    inputs = (rows.inputs - center) * factors
    step_loadings = np.tri(grade_count, grade_count - 1, -1)  # from the steps to the centered loadings
    step_loadings -= step_loadings.mean(axis=0)
    boundaries = [input_count, input_count + grade_count - 1]

    def compute_objective(parameters: FloatArray) -> tuple[float, FloatArray]:
        magnitudes, steps, intercepts = np.split(parameters, boundaries)
        loadings, totals = step_loadings @ steps, inputs @ magnitudes
        logits = np.outer(loadings, totals) + intercepts[:, None]
        loss, logit_gradient = compute_cross_entropy(logits, rows.labels, row_weights)
        loss += magnitudes @ (L1_PENALTY + penalty / 2 * magnitudes) + STEP_PENALTY / 2 * np.square(steps - 1).sum()
        gradients = [
            loadings @ logit_gradient @ inputs + L1_PENALTY + penalty * magnitudes,
            logit_gradient @ totals @ step_loadings + STEP_PENALTY * (steps - 1),
            logit_gradient.sum(axis=1),
        ]
        return loss / len(rows), np.concatenate(gradients) / len(rows)

    start = np.concatenate([np.zeros(input_count), np.ones(grade_count - 1), np.zeros(grade_count)])
    lower_bounds = np.append(np.zeros(input_count), np.full(grade_count - 1, MIN_STEP))
    solution = minimize_bounded(compute_objective, start, lower_bounds, MAX_ITERATIONS)
    magnitudes, steps, intercepts = np.split(solution, boundaries)
    loadings = step_loadings @ steps / steps.mean()
    weights = magnitudes * factors * steps.mean()
    intercepts = intercepts - loadings * (weights @ center)
    factor = fit_inverse_temperature(np.outer(rows.inputs @ weights, loadings) + intercepts, rows.labels)
    return GradeHead.from_weights(factor * weights, loadings, factor * intercepts)
