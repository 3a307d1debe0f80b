"""Distribution shift: a test that detects it in a batch, and the correction of probabilities for a new site."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from clearcbm.models.fixed_views import encode_view_sets
from clearcbm.models.heads import Head
from clearcbm.models.model import CalibrationRows
from clearcbm.utils.array_api import Tensor, convert_like
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray, softmax

CRITICAL_Z = 2.576  # a two-sided significance level of 1%
MIN_SHIFT = 0.05  # with thousands of rows in both samples, a negligible shift would be significant
MIN_CASE_COUNT = 10
NEW_SITE_OOD_MEDIAN = 0.75  # the training images have a median OOD score near 0, and a 90th percentile near 1


@dataclass(frozen=True)
class SiteCorrection:
    """The parameters that recover the trained head from a site-corrected one.

    The correction is part of the head, so that distances, explanations and probabilities agree. It was fitted on the
    calibration rows, so thresholds from those rows are not valid for it: sets use the trained head's probabilities.
    """

    added_offsets: FloatArray  # (classes,), added to the distances
    trained_inverse_temperature: float

    def restore_trained_head(self, head: Head) -> Head:
        return adjust_head(head, -self.added_offsets, self.trained_inverse_temperature)

    def compute_trained_probabilities(self, distances: Tensor) -> Tensor:
        """Compute the trained head's probabilities from the corrected head's `distances`."""
        trained_distances = distances - convert_like(self.added_offsets, distances)
        return softmax(trained_distances * -self.trained_inverse_temperature)


def adjust_head(head: Head, offsets: FloatArray, inverse_temperature: float) -> Head:
    """Return `head` with `offsets` added to its distances, and with `inverse_temperature`."""
    return replace(head.add_offsets(offsets), inverse_temperature=inverse_temperature)


class ShiftTest:
    """The Wilcoxon rank-sum test of a batch's OOD scores against the calibration rows', in constant memory.

    The statistic is the probability that a batch image has a higher score than a calibration image. Under the null
    hypothesis its mean is 1/2 and its variance about (1/n + 1/m) / 12, for n and m independent cases. The images of a
    group are treated as perfectly correlated, which is the worst case.

    An OOD score grows with the number of fixed views, so a case is ranked among the `view_rows` of its own view set.
    """

    def __init__(
        self, calibration_rows: CalibrationRows, view_rows: Mapping[int, CalibrationRows] | None = None
    ) -> None:
        self._reference_scores = np.sort(calibration_rows.ood_scores)
        self._view_scores = {view_set: np.sort(rows.ood_scores) for view_set, rows in (view_rows or {}).items()}
        self._design_effect = _compute_design_effect(calibration_rows.groups)
        self._quantile_sum = 0.0
        self._reference_error_sum = 0.0  # of 1 / sqrt(n), for the n reference scores of each case
        self.image_count = 0

    def add_scores(self, ood_scores: FloatArray, view_mask: BoolArray | None = None) -> None:
        view_sets = np.zeros(len(ood_scores), dtype=np.int64) if view_mask is None else encode_view_sets(view_mask)
        for view_set in set(view_sets.tolist()):
            reference_scores = self._view_scores.get(view_set, self._reference_scores)
            if not reference_scores.size:
                continue
            scores = ood_scores[view_sets == view_set]
            min_ranks = np.searchsorted(reference_scores, scores, side="left")
            max_ranks = np.searchsorted(reference_scores, scores, side="right")
            self._quantile_sum += float((min_ranks + max_ranks).sum()) / 2 / len(reference_scores)
            self._reference_error_sum += len(scores) / math.sqrt(len(reference_scores))
            self.image_count += len(scores)

    def is_significant(self, groups: IntArray | None = None) -> bool:
        """Test the scores added so far. Without the batch's `groups`, assume the calibration rows' design effect."""
        case_count = self.image_count / (self._design_effect if groups is None else _compute_design_effect(groups))
        if case_count < MIN_CASE_COUNT:
            return False
        reference_count = (self.image_count / self._reference_error_sum) ** 2
        calibration_case_count = reference_count / self._design_effect
        standard_error = math.sqrt((1 / case_count + 1 / calibration_case_count) / 12)
        critical_shift = max(CRITICAL_Z * standard_error, MIN_SHIFT)
        shift = self._quantile_sum / self.image_count - 0.5
        # Training images score below the calibration rows, so low scores only count after calibration at a new site.
        is_at_new_site = bool(np.median(self._reference_scores) > NEW_SITE_OOD_MEDIAN)
        return shift > critical_shift or (is_at_new_site and -shift > critical_shift)


def is_shifted(
    calibration_rows: CalibrationRows,
    ood_scores: FloatArray,
    groups: IntArray | None = None,
    view_rows: Mapping[int, CalibrationRows] | None = None,
    view_mask: BoolArray | None = None,
) -> bool:
    """Run `ShiftTest` on a batch whose `ood_scores` are all in memory."""
    test = ShiftTest(calibration_rows, view_rows)
    test.add_scores(ood_scores, view_mask)
    return test.is_significant(groups)


def _compute_design_effect(groups: IntArray) -> float:
    """Compute the row-weighted mean group size: the factor by which perfect correlation inflates a mean's variance."""
    sizes = np.unique(groups, return_counts=True)[1]
    return float((sizes**2).sum() / sizes.sum()) if sizes.size else 1.0
