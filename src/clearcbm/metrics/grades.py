"""Agreement between predicted and true grades. A grade is its index in the order, and a group counts once."""

import numpy as np

from clearcbm.calibration.conformal import compute_group_weights, count_groups
from clearcbm.metrics.schema import AgreementMetrics, Interval
from clearcbm.utils.arrays import FloatArray, IntArray, factorize_values
from clearcbm.utils.intervals import compute_bootstrap_interval, compute_wilson_interval

METRIC_BOUNDS = {"quadratic_kappa": (-1.0, 1.0), "mae": (0.0, np.inf)}
MIN_VARIANCE = 1e-6  # below this, a resample has one grade, and no kappa


def compute_agreement_metrics(
    predicted_grades: IntArray, true_grades: IntArray, groups: IntArray
) -> tuple[AgreementMetrics, dict[str, Interval]]:
    """Return Cohen's quadratic weighted kappa and the mean absolute error, with their intervals.

    The kappa is None if all `true_grades` are equal. A bootstrap interval is too narrow when errors are few, so each
    extends at least to the value that errors of one grade would give, at the upper Wilson limit of the error rate.
    """
    errors = predicted_grades - true_grades
    weights = compute_group_weights(groups)
    moments = _compute_moments(predicted_grades, true_grades) * weights[:, None]
    totals = moments.sum(axis=0, keepdims=True)
    error_rate = float(np.average(errors != 0, weights=weights))
    max_error_rate = compute_wilson_interval(error_rate, count_groups(groups))[1]

    metrics = AgreementMetrics(quadratic_kappa=None, mae=float(_compute_mae(totals)[0]))
    lower, upper = compute_bootstrap_interval(moments, groups, _compute_mae)
    intervals = {"mae": [min(lower, metrics["mae"]), max(upper, metrics["mae"], max_error_rate)]}
    if np.ptp(true_grades):
        kappa = metrics["quadratic_kappa"] = float(_compute_kappa(totals)[0])
        lower, upper = compute_bootstrap_interval(moments, groups, _compute_kappa)
        wilson_lower = 1 - max_error_rate / float(_compute_chance_disagreement(totals)[0])
        intervals["quadratic_kappa"] = [max(min(lower, kappa, wilson_lower), -1.0), max(upper, kappa)]
    return metrics, intervals


def estimate_kappa_difference(
    first_votes: FloatArray, second_votes: FloatArray, true_grades: IntArray, groups: IntArray
) -> tuple[float, float, float]:
    """Return two raters' kappas, and the standard error of their difference by a jackknife over `groups`.

    Votes are (rows, grades): the fraction of a row's readers who chose each grade. The variance includes two
    pseudo-groups, in each of which one rater is off by one grade, so it is positive even if the raters never disagree.
    """
    weights = compute_group_weights(groups)
    group_indices = factorize_values(groups)
    group_count = count_groups(groups)
    kappas, jackknife_kappas, pseudo_variance = [], [], 0.0
    for votes in (first_votes, second_votes):
        rows, grades = np.nonzero(votes)
        moments = _compute_moments(grades, true_grades[rows]) * (votes[rows, grades] * weights[rows])[:, None]
        group_moments = np.column_stack([np.bincount(group_indices[rows], column) for column in moments.T])
        totals = group_moments.sum(axis=0, keepdims=True)
        kappas.append(float(_compute_kappa(totals)[0]))
        jackknife_kappas.append(np.nan_to_num(_compute_kappa(totals - group_moments)))
        pseudo_variance += float(group_count * _compute_chance_disagreement(totals)[0]) ** -2
    variance = (group_count - 1) * np.var(jackknife_kappas[0] - jackknife_kappas[1]) + pseudo_variance
    return kappas[0], kappas[1], float(np.sqrt(variance))


def _compute_moments(predicted_grades: IntArray, true_grades: IntArray) -> FloatArray:
    """Return the (rows, 6) terms whose weighted totals determine the kappa and the mean absolute error."""
    errors = predicted_grades - true_grades
    squares = true_grades**2 + predicted_grades**2
    return np.column_stack([np.ones(len(errors)), true_grades, predicted_grades, squares, errors**2, np.abs(errors)])


def _compute_mae(totals: FloatArray) -> FloatArray:
    total_weight, *_, absolute_errors = totals.T
    return np.asarray(absolute_errors / total_weight)


def _compute_kappa(totals: FloatArray) -> FloatArray:
    total_weight, *_, squared_errors, _ = totals.T
    return np.asarray(1 - squared_errors / total_weight / _compute_chance_disagreement(totals))


def _compute_chance_disagreement(totals: FloatArray) -> FloatArray:
    """Compute the mean squared error of grades that are paired at random, or NaN if that is 0."""
    true_mean, predicted_mean, mean_squares = (totals[:, 1:4] / totals[:, :1]).T
    disagreement = mean_squares - 2 * true_mean * predicted_mean
    return np.where(disagreement > MIN_VARIANCE, disagreement, np.nan)
