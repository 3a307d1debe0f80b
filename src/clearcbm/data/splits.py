"""Seeded, stratified splits and folds that keep each group of rows together.

A *group* is a set of rows that must not be separated, such as one patient's. A *stratum* is a set of rows to distribute
evenly, such as one class.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clearcbm.utils.arrays import Array, IntArray, factorize_values

SPLIT_NAMES = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
EXCLUDED = -1
SPLIT_BY_NAME = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "cal", "calibration"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
}


class _GroupOrder(NamedTuple):
    group_indices: IntArray  # of each row, from 0 with no gaps
    order: IntArray  # the groups, sorted by stratum from the rarest, and shuffled within each


def find_connected_components(node_count: int, edges: IntArray) -> IntArray:
    """Label each node with its component, given undirected (2, count) `edges`.

    Components are numbered from 0 in the order of their lowest nodes. Seeded splits depend on that order.
    """
    edges = edges[:, edges[0] != edges[1]]
    if not edges.size:  # avoids importing SciPy
        return np.arange(node_count)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(node_count, node_count))
    _, components = connected_components(graph, directed=False)
    _, lowest_nodes = np.unique(components, return_index=True)
    return factorize_values(lowest_nodes[components])


def link_rows(*keys: IntArray) -> IntArray:
    """Return each row's group. Rows are linked, transitively, by an equal non-negative value in any of `keys`."""
    edges = []
    for key in keys:
        indices = np.flatnonzero(key >= 0)
        _, first_occurrences, inverse = np.unique(key[indices], return_index=True, return_inverse=True)
        edges.append(np.stack([indices, indices[first_occurrences[inverse]]]))
    return find_connected_components(len(keys[0]), np.hstack(edges))


def assign_splits(groups: IntArray, strata: Array, fractions: Sequence[float], seed: int) -> IntArray:
    """Return each row's split. A group falls in split i with probability `fractions[i]`, whatever its size or stratum.

    This is systematic sampling from a random start, over the groups sorted by stratum. So each stratum is divided in
    nearly the same fractions, and if `fractions[0]` is at least 0.5, a stratum of two groups keeps a group in split 0.
    """
    group_indices, remaining_groups = _shuffle_groups(groups, strata, seed)
    rng = np.random.default_rng([seed, 1])
    split_by_group = np.zeros(len(remaining_groups), dtype=np.int8)
    for split in range(1, len(fractions)):
        if not sum(fractions[split:]):
            break
        sampling_rate = sum(fractions[split:]) / sum(fractions[split - 1 :])
        cumulative_counts = np.floor(rng.random() + sampling_rate * np.arange(len(remaining_groups) + 1))
        remaining_groups = remaining_groups[np.diff(cumulative_counts) > 0]
        split_by_group[remaining_groups] = split
    return split_by_group[group_indices]


def assign_folds(groups: IntArray, strata: Array, fold_count: int, seed: int) -> IntArray:
    """Return each row's fold. Groups are assigned round-robin, so a rare stratum reaches as many folds as possible."""
    group_indices, order = _shuffle_groups(groups, strata, seed)
    fold_by_group = np.empty(len(order), dtype=np.int8)
    fold_by_group[order] = np.arange(len(order)) % fold_count
    return fold_by_group[group_indices]


def _shuffle_groups(groups: IntArray, strata: Array, seed: int) -> _GroupOrder:
    """Order the groups by stratum, then at random. A group's stratum is the rarest among its rows."""
    group_indices = factorize_values(groups)
    _, stratum_indices, stratum_sizes = np.unique(strata, return_inverse=True, return_counts=True)
    size_ranks = np.argsort(np.argsort(stratum_sizes, kind="stable"), kind="stable")
    rank_by_group = np.full(int(group_indices.max()) + 1, len(stratum_sizes))
    np.minimum.at(rank_by_group, group_indices, size_ranks[stratum_indices])
    random_keys = np.random.default_rng(seed).random(len(rank_by_group))
    return _GroupOrder(group_indices, order=np.lexsort((random_keys, rank_by_group)))
