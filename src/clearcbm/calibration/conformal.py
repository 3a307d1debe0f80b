"""Split-conformal quantiles of grouped scores (Eq. 13 of the CLPC paper), and quantile matching between score sets."""

import math
from dataclasses import replace

import numpy as np

from clearcbm.models.model import ScoreSet, WorstCaseScores
from clearcbm.utils.arrays import FloatArray, IntArray, factorize_values

RANK_TOLERANCE = 1e-9  # so that rounding in a product such as 20 * 0.95 cannot change a rank
MASS_TOLERANCE = 1e-7  # so that rounding in a cumulative sum of weights cannot change a rank


def get_min_group_count(confidence: float, miss_count: int = 0) -> int:
    """Return the number of groups needed for a finite threshold, if `miss_count` of them have infinite scores."""
    return math.ceil((miss_count + 1) / (1 - confidence) - 1 - RANK_TOLERANCE)


def get_class_conditional_level(confidence: float) -> float:
    """Return the target of balanced coverage in each class: twice the overall miscoverage, for a high `confidence`."""
    return max(2 * confidence - 1, confidence / 2)


def count_groups(groups: IntArray) -> int:
    return len(np.unique(groups))


def compute_group_weights(groups: IntArray) -> FloatArray:
    """Compute row weights that sum to 1 in each group, such as a patient."""
    group_indices = factorize_values(groups)
    return 1 / np.bincount(group_indices)[group_indices]


def compute_conformal_threshold(scores: FloatArray, groups: IntArray, confidence: float) -> float:
    """Compute the ceil((n + 1) * confidence)-th smallest score of n groups, or infinity if n is too small.

    With several rows in a group this is hierarchical conformal prediction, which is valid for a row of a new group.
    """
    order = np.argsort(scores, kind="stable")
    mass = np.cumsum(compute_group_weights(groups)[order])
    rank = confidence * (count_groups(groups) + 1)
    index = np.searchsorted(mass, rank - RANK_TOLERANCE * max(len(groups) / 1000, 1))
    return float(scores[order[index]]) if index < len(scores) else math.inf


def match_quantiles(scores: ScoreSet, reference: ScoreSet, pools: IntArray, z: float = 0) -> ScoreSet:
    """Replace each score with the `reference` score at the same quantile, within each pool of rows and each stratum.

    Both sets cover the same rows. A nonzero `z` moves each quantile to that end of its Wilson interval, but never past
    the pool's smallest or largest score. Every threshold that is derived from the scores moves with them.
    """

    def match_pools(values: FloatArray, reference_values: FloatArray, indices: IntArray) -> FloatArray:
        """Match `values`, whose first axis is that of the rows at `indices`."""
        matched = np.array(values, dtype=np.float64)
        for pool in np.unique(pools[indices]) if values.size else ():
            mask = pools[indices] == pool
            columns, reference_columns = (array[mask].reshape(mask.sum(), -1) for array in (values, reference_values))
            weights = compute_group_weights(scores.rows.groups[indices[mask]])
            matched[mask] = match_columns(columns, reference_columns, weights, z).reshape(-1, *values.shape[1:])
        return matched

    all_indices = np.arange(len(scores.rows))
    rows = replace(scores.rows, scores=match_pools(scores.rows.scores, reference.rows.scores, all_indices))
    worst_cases, reference_cases = scores.worst_cases, reference.worst_cases
    if worst_cases is None or reference_cases is None:
        return ScoreSet(rows, None)
    missing_scores = match_pools(
        worst_cases.missing_covariate_scores, reference_cases.missing_covariate_scores, all_indices
    )
    pairs = zip(worst_cases.intervention_scores, reference_cases.intervention_scores, strict=True)
    intervention_scores = np.stack([match_pools(*pair, worst_cases.annotated_indices) for pair in pairs])
    return ScoreSet(rows, WorstCaseScores(missing_scores, worst_cases.annotated_indices, intervention_scores))


def match_columns(values: FloatArray, reference: FloatArray, weights: FloatArray, z: float) -> FloatArray:
    """Match each column of the (rows, columns) `values` to that column of `reference`, as `match_quantiles` does."""
    row_count, column_count = values.shape
    group_count = weights.sum()
    order = np.argsort(values.T, axis=1, kind="stable")
    reference_order = np.argsort(reference.T, axis=1)  # the order of ties cannot change a quantile's value
    mass = np.cumsum(weights[order], axis=1)
    std = np.sqrt(mass * np.maximum(1 - mass / group_count, 0) + z**2 / 4)
    target_mass = (mass + z**2 / 2 + z * std) / (1 + z**2 / group_count)
    # An offset for each column turns the searches into one search of a sorted array.
    columns = np.arange(column_count)[:, None]
    offsets = columns * (group_count + 1)
    reference_mass = np.cumsum(weights[reference_order], axis=1) + offsets
    ranks = np.searchsorted(reference_mass.ravel(), target_mass + offsets - MASS_TOLERANCE) - columns * row_count
    matched = np.empty(values.shape)
    matched[order, columns] = reference[reference_order[columns, ranks.clip(max=row_count - 1)], columns]
    return matched


def compute_maximum_scores(first: ScoreSet, second: ScoreSet) -> ScoreSet:
    """Return the larger score of each row in each stratum."""
    rows = replace(first.rows, scores=np.maximum(first.rows.scores, second.rows.scores))
    first_cases, second_cases = first.worst_cases, second.worst_cases
    if first_cases is None or second_cases is None:
        return ScoreSet(rows, None)
    missing_scores = np.maximum(first_cases.missing_covariate_scores, second_cases.missing_covariate_scores)
    intervention_scores = np.maximum(first_cases.intervention_scores, second_cases.intervention_scores)
    return ScoreSet(rows, WorstCaseScores(missing_scores, first_cases.annotated_indices, intervention_scores))
