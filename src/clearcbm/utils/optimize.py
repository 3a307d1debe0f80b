"""Bounded L-BFGS, temperature scaling and the softmax cross-entropy, for the stages that train in NumPy.

The solvers do not use `scipy.optimize`. Importing it adds 0.17 s to a `fit` of 2.4 s and 0.35 s to a `calibrate` of
1.1 s, and its L-BFGS-B takes 1.6 times as long to fit the weighted head. docs/speed.md has the measurements.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from clearcbm.utils.arrays import (
    MIN_RELATIVE_LOGIT,
    BoolArray,
    FloatArray,
    IntArray,
    softmax,
    subsample_indices,
    take_per_row,
)

ObjectiveFunction = Callable[[FloatArray], tuple[float, FloatArray]]  # parameters -> (value, gradient)

HISTORY_SIZE = 8  # curvature pairs in the inverse Hessian approximation
MAX_BACKTRACKS = 20
ARMIJO_FRACTION = 1e-4  # of the first-order decrease, that a step must achieve
FLOAT32_RELATIVE_ERROR = 1e-7
MAX_TEMPERATURE_LOGITS = 4_000_000  # rows are subsampled to this many logits
LOG_INVERSE_TEMPERATURE_BOUNDS = (-5.0, 6.0)
LOG_TOLERANCE = 1e-3  # on the last Newton step. The remaining error is about its square
MAX_TEMPERATURE_ITERATIONS = 30


class _Iterate(NamedTuple):
    parameters: FloatArray
    value: float
    gradient: FloatArray


class _CurvaturePair(NamedTuple):
    step: FloatArray
    gradient_change: FloatArray
    curvature: float  # step @ gradient_change


def minimize_bounded(
    objective: ObjectiveFunction,
    start: FloatArray,
    lower_bounds: FloatArray,
    max_iterations: int = 100,
    tolerance: float = 1e-7,
) -> FloatArray:
    """Minimize `objective` by projected L-BFGS, in the dtype of `start`.

    `lower_bounds` applies to the first `lower_bounds.size` parameters. The solver stops when two consecutive
    iterations together decrease the value by at most `tolerance * max(abs(value), 1)`.
    """
    bounds = np.full_like(start, -np.inf)
    bounds[: lower_bounds.size] = lower_bounds.ravel()
    feasible_start = np.maximum(start, bounds)
    current = _Iterate(feasible_start, *objective(feasible_start))
    history: deque[_CurvaturePair] = deque(maxlen=HISTORY_SIZE)
    previous_value = math.inf
    for _ in range(max_iterations):
        is_free = (current.parameters > bounds) | (current.gradient < 0)
        candidate = _search_line(objective, current, _compute_direction(current.gradient, is_free, history), bounds)
        if candidate is None:
            break
        if previous_value - candidate.value <= tolerance * max(abs(candidate.value), 1):
            return candidate.parameters
        step = candidate.parameters - current.parameters
        gradient_change = (candidate.gradient - current.gradient) * is_free
        curvature = float(step @ gradient_change)
        if curvature > 0:
            history.append(_CurvaturePair(step, gradient_change, curvature))
        previous_value = current.value
        current = candidate
    return current.parameters


def _compute_direction(gradient: FloatArray, is_free: BoolArray, history: Sequence[_CurvaturePair]) -> FloatArray:
    """Apply the two-loop recursion to the free variables. With an empty `history`, the direction has unit norm."""
    direction = -gradient * is_free
    if not history:
        return direction / max(float(np.linalg.norm(direction)), 1e-12)
    alphas = []
    for pair in reversed(history):
        alphas.append(float(pair.step @ direction) / pair.curvature)
        direction -= alphas[-1] * pair.gradient_change
    latest = history[-1]
    direction *= latest.curvature / float(latest.gradient_change @ latest.gradient_change)
    for pair, alpha in zip(history, reversed(alphas), strict=True):
        direction += (alpha - float(pair.gradient_change @ direction) / pair.curvature) * pair.step
    return direction * is_free


def _search_line(
    objective: ObjectiveFunction, start: _Iterate, direction: FloatArray, bounds: FloatArray
) -> _Iterate | None:
    """Backtrack along the projection of `direction`. Return None if no decrease above rounding error is found."""
    step_size = 1.0
    for _ in range(MAX_BACKTRACKS):
        parameters = np.maximum(start.parameters + step_size * direction, bounds)
        expected_decrease = -float(start.gradient @ (parameters - start.parameters))
        if expected_decrease <= 0:  # the projected step is not a descent direction
            step_size /= 4
            continue
        value, gradient = objective(parameters)
        decrease = start.value - value
        if decrease >= ARMIJO_FRACTION * expected_decrease:
            return _Iterate(parameters, value, gradient)
        if expected_decrease < FLOAT32_RELATIVE_ERROR * abs(start.value):
            return None
        step_size *= max(0.1, expected_decrease / (2 * (expected_decrease - decrease)))  # quadratic interpolation
    return None


def compute_cross_entropy(
    logits: FloatArray, labels: IntArray, weights: FloatArray | float
) -> tuple[float, FloatArray]:
    """Return the weighted sum of the cross-entropies of (classes, rows) `logits`, and its gradient.

    The gradient overwrites `logits`.
    """
    label_indices = (labels, np.arange(len(labels)))
    logits -= logits.max(axis=0)
    label_logits = logits[label_indices]
    np.maximum(logits, MIN_RELATIVE_LOGIT, out=logits)
    np.exp(logits, out=logits)
    normalizers = logits.sum(axis=0)
    logits *= weights / normalizers
    logits[label_indices] -= weights
    return float((weights * (np.log(normalizers, dtype=np.float64) - label_logits)).sum()), logits


def fit_inverse_temperature(logits: FloatArray, labels: IntArray) -> float:
    """Return the factor on (rows, classes) held-out `logits` that maximizes the likelihood of `labels`.

    As in Platt scaling, the labels are smoothed by one uniform pseudo-observation, so separable data give a finite
    factor.
    """
    indices = subsample_indices(np.arange(len(labels)), MAX_TEMPERATURE_LOGITS // logits.shape[1], seed=0)
    logits = np.asfortranarray(logits[indices], dtype=np.float32)
    logits -= logits.max(axis=1, keepdims=True)
    smoothing = 1 / (len(indices) + 2)
    target = (1 - smoothing) * take_per_row(logits, labels[indices]).mean() + smoothing * logits.mean()
    lower, upper = LOG_INVERSE_TEMPERATURE_BOUNDS
    if target >= 0:  # the logits are constant within every row
        return math.exp(lower)
    log_factor = 0.0
    for _ in range(MAX_TEMPERATURE_ITERATIONS):
        # At the optimum `mean` equals `target`. Both are negative, and `mean` increases with the factor.
        mean, variance = _compute_moments(logits, math.exp(log_factor))
        if mean < target:
            lower = log_factor
        else:
            upper = log_factor
        step = math.log(mean / target) * -mean / (variance * math.exp(log_factor))  # Newton's method on log scales
        if not lower <= log_factor + step <= upper:
            step = (lower + upper) / 2 - log_factor
        log_factor += step
        if abs(step) < LOG_TOLERANCE:
            break
    return math.exp(log_factor)


def _compute_moments(logits: FloatArray, factor: float) -> tuple[float, float]:
    """Return the mean and variance of a row's logits under `softmax(factor * logits)`, averaged over the rows.

    Both are bounded away from 0.
    """
    terms = softmax(logits * factor)
    terms *= logits
    means = terms.sum(axis=1)
    terms *= logits
    variances = terms.sum(axis=1) - means**2
    return min(float(means.mean()), -1e-30), max(float(variances.mean()), 1e-30)
