"""The solvers and array helpers, compared with NumPy and SciPy."""

import numpy as np
import pytest
from scipy import optimize, special

from clearcbm.utils.arrays import compute_row_argmin, factorize_values, softmax, take_per_row
from clearcbm.utils.optimize import (
    LOG_INVERSE_TEMPERATURE_BOUNDS,
    compute_cross_entropy,
    fit_inverse_temperature,
    minimize_bounded,
)


@pytest.mark.parametrize("seed", range(5))
def test_minimize_bounded_solves_bounded_least_squares(seed):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(80, 30)) + rng.normal(size=(80, 1))
    target = rng.normal(size=80) * 10
    lower_bounds = rng.normal(size=20)

    def compute_objective(parameters):
        residuals = matrix @ parameters - target
        return residuals @ residuals / 2, matrix.T @ residuals

    solution = minimize_bounded(compute_objective, np.zeros(30), lower_bounds, max_iterations=300, tolerance=1e-12)
    expected = optimize.lsq_linear(matrix, target, (np.append(lower_bounds, [-np.inf] * 10), np.inf), method="bvls").x
    assert (solution[:20] >= lower_bounds).all()
    assert solution == pytest.approx(expected, abs=0.01)


def test_minimize_bounded_returns_an_optimal_start_unchanged():
    solution = minimize_bounded(lambda parameters: (parameters.sum(), np.ones(3)), np.zeros(3), np.zeros(3))
    assert solution.tolist() == [0, 0, 0]


def test_cross_entropy_and_gradient_match_scipy():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(4, 9)) * 50
    labels = rng.integers(4, size=9)
    weights = rng.random(9)
    loss, gradient = compute_cross_entropy(logits.copy(), labels, weights)
    assert loss == pytest.approx(-weights @ take_per_row(special.log_softmax(logits, axis=0).T, labels))
    assert gradient == pytest.approx((special.softmax(logits, axis=0) - np.eye(4)[:, labels]) * weights)


@pytest.mark.parametrize("scale", [0.03, 1, 40])
@pytest.mark.parametrize("margin", [0.5, 20])
def test_inverse_temperature_maximizes_the_smoothed_likelihood(scale, margin):
    rng = np.random.default_rng(0)
    labels = rng.integers(5, size=300)
    logits = scale * (rng.normal(size=(300, 5)) + margin * np.eye(5)[labels])
    targets = np.eye(5)[labels] * (1 - 1 / 302) + 1 / 302 / 5

    def compute_loss(log_factor):
        return -(targets * special.log_softmax(logits * np.exp(log_factor), axis=1)).sum()

    expected = optimize.minimize_scalar(compute_loss, bounds=LOG_INVERSE_TEMPERATURE_BOUNDS).x
    assert np.log(fit_inverse_temperature(logits, labels)) == pytest.approx(expected, abs=3e-3)


def test_constant_or_inverted_logits_get_the_minimum_inverse_temperature():
    labels = np.arange(30) % 3
    expected = np.exp(LOG_INVERSE_TEMPERATURE_BOUNDS[0])
    for logits in (np.ones((30, 3)), -np.eye(3)[labels]):
        assert fit_inverse_temperature(logits, labels) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("column_count", range(1, 10))
def test_softmax_and_argmin_of_short_rows_match_numpy_bitwise(column_count):
    logits = np.random.default_rng(0).normal(size=(200, column_count)) * 5
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    assert np.array_equal(softmax(logits), exponentials / exponentials.sum(axis=1, keepdims=True))
    assert np.array_equal(softmax(logits[:1]), softmax(logits)[:1])
    tied_values = (logits / 5).round()
    assert np.array_equal(compute_row_argmin(tied_values), tied_values.argmin(axis=1))


@pytest.mark.parametrize(("lower", "upper"), [(0, 5), (3, 300), (-4, 20), (0, 10**12)])
def test_factorize_values_matches_numpy_unique(lower, upper):
    values = np.random.default_rng(0).integers(lower, upper, 60)
    assert np.array_equal(factorize_values(values), np.unique(values, return_inverse=True)[1])
