"""95% confidence intervals that treat a group, not a row, as one observation."""

from collections.abc import Callable, Sequence

import numpy as np

from clearcbm.utils.arrays import Array, FloatArray, IntArray, factorize_values

Z_95 = 1.959964
RESAMPLE_COUNT = 400
# The exact lower 2.5% limits of a Poisson mean, for 0 to 3 events. Wilson's limit is too high for so few.
POISSON_LOWER_LIMITS = (0.0, 0.0253, 0.2422, 0.6187)


def compute_wilson_interval(proportion: float, observation_count: int) -> list[float]:
    """Compute the Wilson score interval of `proportion`, widened to the Poisson limit for 3 events or fewer.

    It also holds for a mean of per-group proportions, whose variance is at most binomial. Unlike a bootstrap interval,
    it has a nonzero width at 0 and 1.
    """
    shrinkage = Z_95**2 / observation_count
    center = (proportion + shrinkage / 2) / (1 + shrinkage)
    margin = np.sqrt(proportion * (1 - proportion) * shrinkage + shrinkage**2 / 4) / (1 + shrinkage)
    lower = min(center - margin, _compute_poisson_limit(proportion * observation_count) / observation_count)
    upper = max(center + margin, 1 - _compute_poisson_limit((1 - proportion) * observation_count) / observation_count)
    return [max(0.0, float(lower)), min(1.0, float(upper))]


def _compute_poisson_limit(event_count: float) -> float:
    """Interpolate `POISSON_LOWER_LIMITS`. Beyond its range, return infinity, so that Wilson's limit applies."""
    return float(np.interp(round(event_count, 6), range(len(POISSON_LOWER_LIMITS)), POISSON_LOWER_LIMITS, right=np.inf))


def compute_mean_interval(proportions: Sequence[float], intervals: Sequence[Sequence[float]]) -> list[float]:
    """Compute the interval of the mean of independent `proportions`. The margins of `intervals` add in quadrature."""
    margins = np.array(intervals) - np.array(proportions)[:, None]
    lower_margin, upper_margin = np.sqrt((margins**2).sum(axis=0)) / len(proportions)
    return [float(np.mean(proportions) - lower_margin), float(np.mean(proportions) + upper_margin)]


def compute_bootstrap_interval(
    counts: Array, groups: IntArray, statistic: Callable[[FloatArray], FloatArray]
) -> list[float]:
    """Compute the interval of `statistic` of the column totals of `counts`, by a Poisson bootstrap over `groups`.

    A percentile interval is too narrow for few groups, so the percentiles are expanded by Student's t distribution.
    """
    from scipy.special import ndtr, stdtrit

    group_indices = factorize_values(groups)
    group_count = int(group_indices.max()) + 1
    weights = np.random.default_rng(0).poisson(size=(RESAMPLE_COUNT, group_count)).astype(np.float32)
    weights = weights[weights.any(axis=1)]
    degrees_of_freedom = max(group_count - 1, 1)
    tail_probability = ndtr(stdtrit(degrees_of_freedom, 0.025) * np.sqrt(group_count / degrees_of_freedom))
    resampled = statistic(weights[:, group_indices] @ counts.astype(np.float32))
    return np.nanquantile(resampled, [tail_probability, 1 - tail_probability], method="weibull").tolist()
