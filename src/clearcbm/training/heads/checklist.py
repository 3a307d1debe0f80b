"""The checklist head: integer points, learned or supplied, and the risk of each total.

Points are learned in the manner of FasterRisk (Liu et al., NeurIPS 2022). A beam search finds sparse logistic
regressions. Each is scaled and rounded in several ways, and a local search improves the best rounding. Every stage
minimizes one objective: the log loss, a ridge penalty, and a cost for each item.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from clearcbm.calibration.referral import resolve_positive_classes
from clearcbm.data.checklist import ChecklistSpec, read_checklist
from clearcbm.data.rows import Rows
from clearcbm.data.schema import ConceptSchema
from clearcbm.explain.contributions import build_variables, compute_linear_range, compute_presence_mask
from clearcbm.models.checklist import MIN_FACTOR, Checklist, ChecklistHead, ChecklistItem
from clearcbm.models.covariates import CovariateIndicators
from clearcbm.models.heads import Head
from clearcbm.models.interventions import apply_interventions
from clearcbm.models.tasks import get_task
from clearcbm.training.heads.frequencies import compute_weight_signs
from clearcbm.training.heads.trainer import HeadTrainer
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray, sigmoid, subsample_indices
from clearcbm.utils.errors import InputError, format_list, format_option

if TYPE_CHECKING:
    from torch import nn

MAX_ITEMS = 8
MAX_POINTS = 5
ITEM_COST = 0.3  # in log likelihood
CONCEPT_PENALTY = 1.0  # L2, on a score's coefficient
COVARIATE_PENALTY = 3.0  # larger, because covariate indicators are many and noisy
FACTOR_PENALTY = 0.1  # L2, on the log odds per point
MIN_VARIANCE_RATIO = 0.1
INTERVENTION_WEIGHT = 0.25  # the fraction of an annotated row's weight that goes to its fully intervened copy
MAX_ROWS = 3000  # of each outcome

BEAM_WIDTH = 4
BRANCHING_FACTOR = 6  # candidate inputs for each regression in the beam
ROUNDING_CANDIDATE_COUNT = 4  # regressions that are rounded
ROUNDING_SCALES = np.arange(1, MAX_POINTS + 0.5, 0.5)  # targets for a regression's largest coefficient
MAX_NEWTON_STEPS = 25


class ChecklistTrainer(HeadTrainer):
    """Learns the points, or reads them from `options.checklist`. A refit keeps the points and recalibrates the risk."""

    _checklist: Checklist
    _positive: tuple[int, ...]

    def fit_parameters(self, rows: Rows) -> ChecklistHead:
        assert self.options.positive is not None
        self._positive = resolve_positive_classes(self.options.positive, rows.classes, get_task(self.options.task))
        _require_both_outcomes(rows, self._positive)
        if spec := self._read_spec(rows):
            self._checklist = resolve_checklist(spec, rows.schema, self.covariate_indicators)
        else:
            annotations_only = self.options.strategy == "independent"
            self._checklist = fit_checklist_points(rows, self._positive, annotations_only)
        return self.refit_parameters(rows)

    def refit_parameters(self, rows: Rows) -> ChecklistHead:
        return calibrate_checklist(self._checklist, rows, self._positive)

    def run_fit(self, fit: Callable[[Rows], Head], rows: Rows) -> Head:
        """Pass `rows` unchanged: the risk is always calibrated on scores, and a class may have no rows."""
        return fit(rows)

    def needs_temperature(self, has_in_sample_scores: bool = False) -> bool:
        """Return False, because `calibrate_checklist` fits the risk to out-of-sample scores under every strategy."""
        return False

    def get_required_indicators(self, rows: Rows) -> list[tuple[int, float]]:
        spec = self._read_spec(rows)
        conditions = spec.points if spec else ()
        return [(item.covariate_index, item.value) for item in conditions if item.covariate_index is not None]

    def build_label_loss(self, rows: Rows) -> "nn.Module":
        from clearcbm.training.heads.label_losses import build_sign_constrained_loss

        return build_sign_constrained_loss(rows)

    def _read_spec(self, rows: Rows) -> ChecklistSpec | None:
        path = self.options.checklist
        return read_checklist(path, rows.schema, rows.covariate_columns) if path else None


def fit_checklist_points(rows: Rows, positive: tuple[int, ...], annotations_only: bool = False) -> Checklist:
    """Learn points that separate the `positive` classes from the others. `rows.inputs` are the head's inputs.

    With `annotations_only`, an annotated row contributes its annotations and not its scores.
    """
    is_positive = np.isin(rows.labels, positive)
    input_count = rows.inputs.shape[1]
    signs = _compute_point_signs(rows, is_positive)
    inputs, targets, weights = _build_training_set(rows, is_positive, 1 if annotations_only else INTERVENTION_WEIGHT)
    penalties = np.full(input_count, COVARIATE_PENALTY)
    penalties[: rows.schema.score_count] = CONCEPT_PENALTY * _compute_variance_ratios(rows)
    points = optimize_points(PointsProblem(inputs, targets, weights, penalties, signs))
    if not points.any():
        raise InputError(
            "no checklist can be learned: in the training rows, no concept or covariate differs between the positive "
            f"classes and the others. Check {format_option('positive')}, or add concepts"
        )
    order = np.argsort(-points, kind="stable").tolist()
    items = tuple(ChecklistItem(index, True, int(points[index])) for index in order if points[index])
    return Checklist(items, input_count)


def calibrate_checklist(checklist: Checklist, rows: Rows, positive: tuple[int, ...]) -> ChecklistHead:
    """Fit Platt scaling to the totals of the held-out scores and, with less weight, of the annotations."""
    class_sizes = np.bincount(rows.labels, minlength=len(rows.classes))
    rows = rows[rows.select_out_of_sample(rows.is_labeled)]
    is_positive = np.isin(rows.labels, positive)
    inputs, targets, weights = _build_training_set(rows, is_positive, INTERVENTION_WEIGHT)
    smoothed_targets = np.where(targets, 1 - 1 / (is_positive.sum() + 2), 1 / ((~is_positive).sum() + 2))
    totals = checklist.compute_totals(inputs)
    fit = fit_logistic_regression(totals[:, None], smoothed_targets, weights, np.array([FACTOR_PENALTY]))
    factor, intercept = float(fit.coefficients[0]), fit.intercept
    if factor < MIN_FACTOR:
        prevalence = np.average(smoothed_targets, weights=weights)
        factor = MIN_FACTOR
        intercept = float(np.log(prevalence / (1 - prevalence)) - MIN_FACTOR * totals.mean())
    return ChecklistHead.from_checklist(checklist, positive, class_sizes, factor, intercept)


def _require_both_outcomes(rows: Rows, positive: tuple[int, ...]) -> None:
    is_positive = np.isin(rows.labels, positive)
    if is_positive.all() or not is_positive.any():
        names = format_list(rows.classes[label] for label in positive)
        raise InputError(
            f"a checklist needs training rows of {names} and of other classes, also in every cross-validation fold: "
            "add labeled rows"
        )


def resolve_checklist(
    spec: ChecklistSpec, schema: ConceptSchema, covariate_indicators: CovariateIndicators
) -> Checklist:
    """Map the items of `spec` to head inputs. `covariate_indicators` must include those that the items refer to."""
    indicator_inputs = {
        (indicator.covariate_index, indicator.value): input_index
        for input_index, indicator in enumerate(covariate_indicators.items, start=schema.score_count)
    }
    items = []
    for target, points in spec.points.items():
        if target.covariate_index is None:
            input_index = target.score_index
        else:
            input_index = indicator_inputs[target.covariate_index, target.value]
        assert input_index is not None
        items.append(ChecklistItem(input_index, target.is_affirmed, points))
    checklist = Checklist(tuple(items), schema.score_count + len(covariate_indicators.items), spec.threshold)
    variables = build_variables(schema, covariate_indicators)
    min_total, max_total = compute_linear_range(variables, checklist.coefficients, checklist.base_points)
    if min_total == max_total:
        raise InputError(f"the checklist's total is {min_total:g} points for every case, because its items cancel out")
    if spec.threshold is not None and spec.threshold > max_total:
        raise InputError(
            f"the checklist's threshold is {spec.threshold}, but its maximum total is {max_total:g} points: "
            "lower the threshold"
        )
    return checklist


def _compute_point_signs(rows: Rows, is_positive: BoolArray) -> FloatArray:
    """Return the sign of each input's points, from the annotations. It is 0 for a value that denotes absence."""
    _, signs = compute_weight_signs(replace(rows, classes=("others", "positive"), labels=is_positive.astype(np.int64)))
    is_eligible = np.ones(len(signs), dtype=bool)
    is_eligible[: rows.schema.score_count] = compute_presence_mask(rows.schema)
    return (signs * is_eligible).astype(np.float64)


def _compute_variance_ratios(rows: Rows) -> FloatArray:
    """Compute each score's annotation variance, relative to a Bernoulli variable of the same mean.

    The ratio scales the penalty, because grades of low variance need large coefficients.
    """
    counts = np.maximum(rows.annotation_mask.sum(axis=0), 1)
    means = rows.targets.sum(axis=0) / counts
    variances = (rows.targets**2).sum(axis=0) / counts - means**2
    return np.maximum((variances + 1e-6) / (means * (1 - means) + 1e-6), MIN_VARIANCE_RATIO)


def _build_training_set(
    rows: Rows, is_positive: BoolArray, intervention_weight: float
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the inputs, targets and weights of a sample of `rows`.

    An annotated row appears twice: with its annotations at `intervention_weight`, and with its scores at the remainder.
    """
    outcome_indices = [np.flatnonzero(is_positive), np.flatnonzero(~is_positive)]
    sample_indices = np.concatenate([subsample_indices(indices, MAX_ROWS, seed=0) for indices in outcome_indices])
    sample = rows[sample_indices]
    targets = is_positive[sample_indices]
    weights = np.where(targets, *(max(len(indices) / MAX_ROWS, 1) for indices in outcome_indices))
    is_annotated = sample.is_annotated
    intervened_inputs = apply_interventions(sample.inputs, sample.interventions)[is_annotated]
    score_weights = weights * (1 - intervention_weight * is_annotated)
    return (
        np.concatenate([sample.inputs, intervened_inputs], dtype=np.float64),
        np.concatenate([targets, targets[is_annotated]], dtype=np.float64),
        np.concatenate([score_weights, intervention_weight * weights[is_annotated]]),
    )


class LogisticFit(NamedTuple):
    loss: float
    coefficients: FloatArray
    intercept: float


def fit_logistic_regression(
    inputs: FloatArray, targets: FloatArray, weights: FloatArray, penalties: FloatArray
) -> LogisticFit:
    """Minimize the weighted log loss plus `penalties @ coefficients**2 / 2` by Newton's method. Targets may be soft."""
    design = np.column_stack([inputs, np.ones(len(inputs))])
    ridge = np.append(penalties, 0) + 1e-6

    def compute_loss(parameters: FloatArray) -> float:
        logits = design @ parameters
        return float(weights @ (np.logaddexp(0, logits) - targets * logits) + ridge @ parameters**2 / 2)

    parameters = np.zeros(design.shape[1])
    loss = compute_loss(parameters)
    for _ in range(MAX_NEWTON_STEPS):
        probabilities = sigmoid(design @ parameters)
        gradient = (weights * (probabilities - targets)) @ design + ridge * parameters
        hessian = (design.T * (weights * probabilities * (1 - probabilities))) @ design + np.diag(ridge)
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < 1e-5:
            break
        while (new_loss := compute_loss(parameters - step)) > loss:
            step /= 2
        parameters = parameters - step
        loss = new_loss
    return LogisticFit(loss, parameters[:-1], float(parameters[-1]))


@dataclass(frozen=True)
class PointsProblem:
    inputs: FloatArray  # (rows, inputs)
    targets: FloatArray
    weights: FloatArray
    penalties: FloatArray  # (inputs,)
    signs: FloatArray  # (inputs,): the required sign of each input's points; 0 excludes the input

    def fit_regression(self, support: Iterable[int]) -> LogisticFit:
        """Fit the inputs whose indices are in `support`. The other coefficients are 0."""
        indices = sorted(support)
        fit = fit_logistic_regression(self.inputs[:, indices], self.targets, self.weights, self.penalties[indices])
        coefficients = np.zeros(len(self.signs))
        coefficients[indices] = fit.coefficients
        return LogisticFit(fit.loss + ITEM_COST * len(indices), coefficients, fit.intercept)

    def fit_scale(self, points: IntArray) -> LogisticFit:
        """Fit the log odds per point and the intercept, for fixed `points`."""
        support = np.flatnonzero(points)
        totals = self.inputs[:, support] @ points[support]
        penalty = np.array([self.penalties @ points**2])
        return fit_logistic_regression(totals[:, None], self.targets, self.weights, penalty)

    def compute_loss(self, points: IntArray) -> float:
        """Compute the objective of `points`. It is infinite if the risk does not increase with the total."""
        fit = self.fit_scale(points)
        return fit.loss + ITEM_COST * int(np.count_nonzero(points)) if fit.coefficients[0] > 0 else np.inf


def optimize_points(problem: PointsProblem) -> IntArray:
    """Return the points of each input. All are 0 if no eligible input is associated with the targets."""
    fits = sorted(_run_beam_search(problem), key=lambda fit: fit.loss)[:ROUNDING_CANDIDATE_COUNT]
    if not fits:
        return np.zeros(len(problem.signs), dtype=np.int64)
    roundings = [
        np.rint(fit.coefficients * (scale / np.abs(fit.coefficients).max())).astype(np.int64)
        for fit in fits
        for scale in ROUNDING_SCALES
    ]
    best_rounding = min(np.unique(roundings, axis=0), key=problem.compute_loss)
    return _rescale_points(problem, _run_local_search(problem, best_rounding))


def _run_beam_search(problem: PointsProblem) -> Iterator[LogisticFit]:
    """Yield the best `BEAM_WIDTH` regressions of each support size up to `MAX_ITEMS`."""
    beam = [problem.fit_regression([])]
    for _ in range(MAX_ITEMS):
        supports = {
            tuple(sorted([*np.flatnonzero(parent.coefficients).tolist(), candidate]))
            for parent in beam
            for candidate in _select_candidate_inputs(problem, parent).tolist()
        }
        fits = map(problem.fit_regression, sorted(supports))
        valid_fits = (fit for fit in fits if fit.coefficients.any() and (fit.coefficients * problem.signs >= 0).all())
        beam = sorted(valid_fits, key=lambda fit: fit.loss)[:BEAM_WIDTH]
        yield from beam


def _select_candidate_inputs(problem: PointsProblem, parent: LogisticFit) -> IntArray:
    """Select the inputs outside the support of `parent` that have the largest score statistic in their sign."""
    probabilities = sigmoid(problem.inputs @ parent.coefficients + parent.intercept)
    curvature = problem.weights * probabilities * (1 - probabilities)
    gradient = (problem.weights * (problem.targets - probabilities)) @ problem.inputs
    variance = curvature @ problem.inputs**2 - (curvature @ problem.inputs) ** 2 / curvature.sum()
    statistics = problem.signs * gradient / np.sqrt(variance + problem.penalties) * (parent.coefficients == 0)
    candidates = np.argsort(-statistics, kind="stable")[:BRANCHING_FACTOR]
    return candidates[statistics[candidates] > 0]


def _run_local_search(problem: PointsProblem, points: IntArray) -> IntArray:
    """Change one item by one point at a time, until the loss stops decreasing."""
    loss = problem.compute_loss(points)
    indices = np.arange(len(points))
    while True:
        neighbors = [points + step * (indices == index) for index in np.flatnonzero(points) for step in (-1, 1)]
        neighbors = [neighbor for neighbor in neighbors if 0 < np.abs(neighbor).max() <= MAX_POINTS]
        losses = [problem.compute_loss(neighbor) for neighbor in neighbors]
        if min(losses) >= loss - 1e-3:
            return points
        points = neighbors[np.argmin(losses)]
        loss = min(losses)


def _rescale_points(problem: PointsProblem, points: IntArray) -> IntArray:
    """Return the smallest `points` of the same ratios for which one point at most doubles the odds.

    The referral threshold is an integer, so larger steps would make it too coarse.
    """
    points = points // np.gcd.reduce(points)
    multiplier = np.ceil(problem.fit_scale(points).coefficients[0] / np.log(2))
    return points * int(np.clip(multiplier, 1, MAX_POINTS // np.abs(points).max()))
