"""Referral: flagging the cases in which the positive classes cannot be ruled out at the target sensitivity.

A case's risk is the total probability of the positive classes. Its threshold is split-conformal, from the positive
calibration rows alone. A common class could mask a rare one's misses, so the threshold is lowered until each positive
class with enough rows also reaches `class_sensitivity`. Any other reason for referral, such as abstention, can only
increase the sensitivity.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from clearcbm.calibration.conformal import (
    compute_conformal_threshold,
    count_groups,
    get_class_conditional_level,
    get_min_group_count,
)
from clearcbm.calibration.thresholds import BatchStrata
from clearcbm.data.text import find_name_index, split_names
from clearcbm.models.model import CalibrationRows, ScoreSet, WorstCaseScores
from clearcbm.models.tasks import Task
from clearcbm.utils.array_api import Tensor, get_namespace
from clearcbm.utils.arrays import BoolArray, FloatArray, sigmoid
from clearcbm.utils.errors import InputError, format_list, format_option

DEFAULT_SENSITIVITY = 0.95
MAX_RISK_THRESHOLD = 0.5  # a case with this risk is referred even if the sensitivity does not require it
POINTS_TOLERANCE = 1e-4  # an integer total, converted to a risk and back, must not round down to the next integer


def resolve_positive_classes(positive: str | Sequence[str], classes: Sequence[str], task: Task) -> tuple[int, ...]:
    """Return the sorted indices in `classes` of `positive`, a sequence of names or a comma-separated string."""
    names = split_names(positive, classes) if isinstance(positive, str) else positive
    indices = tuple(sorted({find_name_index(name, classes, "class") for name in names}))
    if not 0 < len(indices) < len(classes):
        raise InputError(
            f"{format_option('positive')} names {len(indices)} of the {len(classes)} classes ({format_list(classes)}). "
            "It must name a non-empty proper subset: the classes that require referral"
        )
    task.validate_positive(indices, classes)
    return indices


def compute_risk(probabilities: Tensor, positive: tuple[int, ...]) -> Tensor:
    """Sum the last axis of `probabilities` over the `positive` classes."""
    return probabilities[..., list(positive)].sum(-1).clip(max=1)


class ReferralInputs(NamedTuple):
    """The model outputs that a referral rule can use. Each is (rows,)."""

    risk: Tensor
    trained_risk: Tensor  # before any site correction. The calibrated threshold applies to this
    points: Tensor | None  # a checklist's totals
    predicted_classes: Tensor
    abstain: Tensor


@dataclass(frozen=True, kw_only=True)
class Referral:
    """Referral by a threshold on the risk, for each stratum."""

    positive: tuple[int, ...]
    sensitivity: float
    has_class_thresholds: bool
    rows: CalibrationRows
    worst_cases: WorstCaseScores | None = None

    @cached_property
    def positive_count(self) -> int:
        """The number of groups with a positive calibration row."""
        return count_groups(self.rows.groups[np.isin(self.rows.labels, self.positive)])

    @property
    def min_positive_count(self) -> int:
        """If `positive_count` is below this, every case is referred."""
        return get_min_group_count(self.sensitivity)

    @property
    def targets_sensitivity(self) -> bool:
        """Whether the threshold was calibrated for `sensitivity`, rather than read from a checklist's file."""
        return True

    @property
    def class_sensitivity(self) -> float:
        """The target sensitivity within each positive class."""
        return get_class_conditional_level(self.sensitivity)

    @cached_property
    def classes_without_threshold(self) -> tuple[int, ...]:
        """The positive classes for which `class_sensitivity` is not enforced, as with too few calibration rows."""
        if not self.has_class_thresholds:
            return self.positive
        min_count = get_min_group_count(self.class_sensitivity)
        rows = self.rows
        return tuple(label for label in self.positive if count_groups(rows.groups[rows.labels == label]) < min_count)

    def describe_target(self) -> dict[str, float | None]:
        """Return the target `sensitivity` and the `threshold` in points, with None for one that does not apply."""
        return {"sensitivity": self.sensitivity if self.targets_sensitivity else None, "threshold": None}

    def replace_sensitivity(self, sensitivity: float) -> Self:
        """Return a copy whose threshold is calibrated for `sensitivity`, even if one was supplied."""
        return replace(self, sensitivity=sensitivity)

    def compute_referrals(
        self, inputs: ReferralInputs, strata: BatchStrata, tolerance: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Return whether each case is referred, and its threshold, which is lowered by the fraction `tolerance`."""
        xp = get_namespace(inputs.risk)
        # Scaled before tracing: the ONNX optimizer removes a multiplication by a constant this close to 1.
        thresholds = strata.map_strata(lambda *stratum: self.get_risk_threshold(*stratum) * (1 - tolerance))
        is_predicted_positive = (inputs.predicted_classes[:, None] == xp.asarray(self.positive)).any(axis=1)
        has_high_risk = (inputs.trained_risk >= thresholds) | (inputs.risk >= MAX_RISK_THRESHOLD)
        return has_high_risk | is_predicted_positive | inputs.abstain, thresholds

    def find_irreversible_cases(self, strata: BatchStrata) -> BoolArray:
        """Return (rows,): whether the case's interventions are uncalibrated, and so must not cancel a referral."""
        return ~strata.map_strata(self.is_calibrated)

    def get_risk_threshold(self, intervention_count: int = 0, has_missing: bool = False) -> float:
        """Return the lowest risk that is referred. An uncalibrated stratum has the threshold for no interventions."""
        has_missing = has_missing and self.worst_cases is not None
        if not self.is_calibrated(intervention_count, has_missing):
            intervention_count = 0
        score_threshold = self._get_score_threshold(intervention_count, has_missing)
        # A score is 1 - risk. Without the epsilon, rounding could put the threshold above the risk of its own row.
        return min(max(1 - score_threshold - np.finfo(float).eps, 0.0), MAX_RISK_THRESHOLD)

    def is_calibrated(self, intervention_count: int, has_missing: bool) -> bool:
        """Return whether enough positive rows are annotated to calibrate for `intervention_count` interventions."""
        if not intervention_count:
            return True
        if self.worst_cases is None or not self.worst_cases.annotated_indices.size:
            return False
        return math.isfinite(self._get_score_threshold(intervention_count, has_missing))

    def _get_score_threshold(self, intervention_count: int, has_missing: bool) -> float:
        stratum = (intervention_count, has_missing)
        if stratum not in self._threshold_cache:
            self._threshold_cache[stratum] = self._compute_score_threshold(*stratum)
        return self._threshold_cache[stratum]

    def _compute_score_threshold(self, intervention_count: int, has_missing: bool) -> float:
        scores, row_indices = ScoreSet(self.rows, self.worst_cases).get_stratum_scores(intervention_count, has_missing)
        labels, groups = self.rows.labels[row_indices], self.rows.groups[row_indices]
        is_positive = np.isin(labels, self.positive)
        threshold = compute_conformal_threshold(scores[is_positive], groups[is_positive], self.sensitivity)
        for label in self.positive if self.has_class_thresholds else ():
            mask = labels == label
            class_threshold = compute_conformal_threshold(scores[mask], groups[mask], self.class_sensitivity)
            if math.isfinite(class_threshold):
                threshold = max(threshold, class_threshold)
        return threshold

    @cached_property
    def _threshold_cache(self) -> dict[tuple[int, bool], float]:
        return {}


@dataclass(frozen=True, kw_only=True)
class PointsReferral(Referral):
    """Referral by one integer threshold on a checklist's total, for every stratum.

    The threshold is calibrated on risks rather than totals, because each fold of a cross-validation has its own points.
    """

    factor: float  # the log odds before any site correction are `factor * total + intercept`
    intercept: float
    min_total: int  # the lowest total that a case can have
    totals: FloatArray  # of the calibration rows, with no intervention; with folds, from held-out concept scores
    supplied_threshold: int | None = None  # from the checklist's file. It overrides `sensitivity`

    @cached_property
    def threshold(self) -> int:
        """The supplied threshold, or the highest that reaches `sensitivity` with no and with all interventions."""
        if self.supplied_threshold is not None:
            return self.supplied_threshold
        return min(self._compute_point_threshold(count, False) for count in (0, self.max_intervention_count))

    @property
    def max_intervention_count(self) -> int:
        """The number of interventions that determines every item."""
        return ScoreSet(self.rows, self.worst_cases).max_intervention_count

    @property
    def targets_sensitivity(self) -> bool:
        return self.supplied_threshold is None

    @property
    def min_positive_count(self) -> int:
        return super().min_positive_count if self.targets_sensitivity else 0

    def describe_target(self) -> dict[str, float | None]:
        return super().describe_target() | {"threshold": self.threshold}

    def replace_sensitivity(self, sensitivity: float) -> Self:
        return replace(self, sensitivity=sensitivity, supplied_threshold=None)

    def compute_referrals(
        self, inputs: ReferralInputs, strata: BatchStrata, tolerance: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """Ignore `strata` and `tolerance`: there is one threshold, and the totals are rounded."""
        assert inputs.points is not None
        thresholds = get_namespace(inputs.points).full_like(inputs.points, self.threshold)
        return (inputs.points >= self.threshold) | inputs.abstain, thresholds

    def find_irreversible_cases(self, strata: BatchStrata) -> BoolArray:
        """Return no case, because a checklist's referral depends on its current total alone."""
        return np.zeros(len(strata.indices), dtype=bool)

    def get_risk_threshold(self, intervention_count: int = 0, has_missing: bool = False) -> float:
        return float(sigmoid(np.array(self.factor * self.threshold + self.intercept)))

    def meets_sensitivity(self, intervention_count: int, has_missing: bool) -> bool:
        """Return whether `threshold` reaches `sensitivity` in the worst case of a stratum."""
        stratum = (intervention_count, has_missing)
        return self.is_calibrated(*stratum) and self.threshold <= self._compute_point_threshold(*stratum)

    def count_referred_positives(self) -> tuple[int, int]:
        """Count the positive calibration rows that reach `threshold` with no intervention, and all positive rows."""
        totals = self.totals[np.isin(self.rows.labels, self.positive)]
        return int((totals >= self.threshold).sum()), len(totals)

    def _compute_point_threshold(self, intervention_count: int, has_missing: bool) -> int:
        """Convert a stratum's calibrated risk threshold to a total, rounded down."""
        risk = super().get_risk_threshold(intervention_count, has_missing)
        if risk <= 0:
            return self.min_total
        total = (math.log(risk / (1 - risk)) - self.intercept) / self.factor
        return max(math.floor(total + POINTS_TOLERANCE), self.min_total)
