"""Pooling of several readers' rows for one image into one case."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from clearcbm.data.fingerprints import compute_row_digests
from clearcbm.data.schema import MISSING
from clearcbm.utils.arrays import Array, BoolArray, FloatArray, IntArray, find_first_true

if TYPE_CHECKING:
    from clearcbm.data.images.collection import ImageCollection


@dataclass(frozen=True)
class ReaderPooling:
    """The partition of a table's rows into cases. Each array has one entry for each row."""

    case_indices: IntArray  # the index of the first row of each row's case
    is_disputed: BoolArray  # True if the case's rows have different labels
    row_labels: IntArray  # before pooling

    @cached_property
    def is_repeat(self) -> BoolArray:
        """True for each row of a case but its first."""
        return self.case_indices != np.arange(len(self.case_indices))

    @property
    def repeated_case_count(self) -> int:
        return len(np.unique(self.case_indices[self.is_repeat]))

    def average_annotations(self, annotations: FloatArray) -> FloatArray:
        """Give every row the mean of its case's (rows, scores) `annotations`, ignoring NaN."""
        is_annotated = ~np.isnan(annotations)
        sums = np.zeros_like(annotations)
        reader_counts = np.zeros_like(annotations)
        np.add.at(sums, self.case_indices, np.where(is_annotated, annotations, 0))
        np.add.at(reader_counts, self.case_indices, is_annotated)
        means = np.divide(sums, reader_counts, out=np.full_like(sums, np.nan), where=reader_counts > 0)
        return means[self.case_indices]

    def vote_labels(self, labels: IntArray) -> IntArray:
        """Give every row its case's most frequent label. A tie gives MISSING, so that the row order has no effect."""
        pooled_labels = self.fill_missing_values(labels, labels == MISSING)
        votes_by_case: dict[int, Counter[int]] = defaultdict(Counter)
        for index in np.flatnonzero(_find_disputed_rows(self.case_indices, labels) & (labels != MISSING)):
            votes_by_case[self.case_indices[index]][labels[index]] += 1
        for case_index, votes in votes_by_case.items():
            (top_label, top_count), (_, second_count) = votes.most_common(2)
            pooled_labels[case_index] = top_label if top_count > second_count else MISSING
        return pooled_labels[self.case_indices]

    def compute_median_grades(self, grades: IntArray) -> IntArray:
        """Give every row the median of its case's `grades`, rounded half up."""
        order = np.lexsort((grades, self.case_indices))
        order = order[grades[order] != MISSING]
        cases, starts, counts = np.unique(self.case_indices[order], return_index=True, return_counts=True)
        lower_grades, upper_grades = grades[order[starts + (counts - 1) // 2]], grades[order[starts + counts // 2]]
        medians = np.full_like(grades, MISSING)
        medians[cases] = (lower_grades + upper_grades + 1) // 2
        return medians[self.case_indices]

    def fill_missing_values(self, values: Array, is_missing: BoolArray) -> Array:
        """Replace each missing one of `values` by the first value in its case that is not missing."""
        source_indices = find_first_true(~is_missing, self.case_indices, len(values))[self.case_indices]
        return np.where(is_missing & (source_indices >= 0), values[source_indices], values)


def find_reader_pooling(
    images: "ImageCollection", features: Array | None, splits: IntArray | None, labels: IntArray
) -> ReaderPooling | None:
    """Pool the rows that have the same image path, features, region and split. Return None if no two rows do."""
    row_count = len(images)
    if images.has_bags:
        return None
    path_keys = _find_first_occurrences(map(_normalize_path, images.names))
    if len(np.unique(path_keys)) == row_count:
        return None
    keys = [path_keys]
    if features is None:  # rows with an empty image cell are never pooled
        keys.append(np.where([bool(name) for name in images.names], -1, np.arange(row_count)))
    else:
        keys.append(compute_row_digests(features))
    if images.region_cells is not None:
        keys.append(_find_first_occurrences(map(_normalize_path, images.region_cells)))
    if splits is not None:
        keys.append(splits)
    case_indices = _find_first_occurrences(zip(*(key.tolist() for key in keys), strict=True))
    if len(np.unique(case_indices)) == row_count:
        return None
    return ReaderPooling(case_indices, _find_disputed_rows(case_indices, labels), row_labels=labels)


def _find_disputed_rows(case_indices: IntArray, labels: IntArray) -> BoolArray:
    """Mark the rows of each case whose rows have different `labels`."""
    is_labeled = labels != MISSING
    pair_cases, _ = np.unique([case_indices[is_labeled], labels[is_labeled]], axis=1)
    return np.bincount(pair_cases, minlength=len(labels))[case_indices] > 1


def sample_single_reader(annotations: FloatArray, case_indices: IntArray) -> FloatArray:
    """Give every row of a case the (rows, scores) `annotations` of one of the case's readers, drawn at random.

    The readers' mean is the better training target. But a single clinician intervenes on a new case, and is less
    accurate than a consensus, so calibration and metrics with interventions use a single reader.

    A concept that this reader left missing comes from the next reader in the same random order. The draw is seeded,
    and depends on the order of the cases, but not on that of a case's rows.
    """
    canonical_order = np.lexsort((*annotations.T, case_indices))
    reader_order = np.random.default_rng(0).permutation(canonical_order)
    sampled = np.full_like(annotations, np.nan)
    for score_index, column in enumerate(annotations.T):
        annotated_rows = reader_order[~np.isnan(column[reader_order])]
        cases, first_occurrences = np.unique(case_indices[annotated_rows], return_index=True)
        sampled[cases, score_index] = column[annotated_rows[first_occurrences]]
    return sampled[case_indices]


def link_equal_paths(image_names: Sequence[str]) -> IntArray:
    """Return a key for `splits.link_rows`. An empty cell links no rows, and nor does a placeholder in every row."""
    first_occurrences = _find_first_occurrences(map(_normalize_path, image_names))
    is_linkable = np.array([bool(name) for name in image_names]) & first_occurrences.any()
    return np.where(is_linkable, first_occurrences, -1)


def _normalize_path(cell: str) -> str:
    return os.path.normpath(cell.replace("\\", "/"))


def _find_first_occurrences(values: Iterable[Hashable]) -> IntArray:
    """Return, for each of `values`, the index at which it first occurs."""
    index_by_value: dict[Hashable, int] = {}
    return np.array([index_by_value.setdefault(value, index) for index, value in enumerate(values)])
