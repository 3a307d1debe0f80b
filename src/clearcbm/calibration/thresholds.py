"""The thresholds of the prediction sets, for each class and stratum, and of abstention on OOD cases."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from clearcbm.calibration.conformal import (
    compute_conformal_threshold,
    compute_group_weights,
    count_groups,
    get_min_group_count,
)
from clearcbm.models.model import CalibrationRows, ScoreSet
from clearcbm.utils.array_api import (
    Tensor,
    cast_array,
    convert_like,
    count_smaller_values,
    get_namespace,
    may_contain_true,
)
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray

# On the joint scale, an OOD score just above the training threshold equals a true class of this probability,
OOD_BASE_PROBABILITY = 0.2
OOD_DECAY_SCALE = 0.3  # and that probability falls by a factor of e for each such increase of the OOD score.

UNTRAINED_CLASS_SCORE = 0.99  # a class with no training row enters the sets when a class of probability 1% would
# An integer rank exceeds the target level. That is a useful margin, but with this many classes it makes sets large.
MIN_INTERPOLATION_CLASS_COUNT = 20


@dataclass(frozen=True, kw_only=True)
class AbstentionBudget:
    """Counts abstentions as misses in calibration, so that the coverage guarantee includes them."""

    rows: CalibrationRows
    confidence: float
    is_per_class: bool
    false_alarm_rate: float
    training_ood_threshold: float
    uses_joint_scores: bool

    @cached_property
    def ood_threshold(self) -> float:
        """The OOD threshold that calibration accounts for. It uses at most half of the allowed miscoverage."""
        if not self.false_alarm_rate:
            return math.inf
        rows = self.rows
        level = 1 - min(self.false_alarm_rate, (1 - self.confidence) / 2)
        threshold = compute_conformal_threshold(rows.ood_scores, rows.groups, level)
        if math.isinf(threshold):  # too few rows for `level`: use the maximum of calibration and training
            threshold = float(rows.ood_scores.max(initial=self.training_ood_threshold))
        if self.is_per_class:
            threshold = max([threshold, *map(self._compute_class_threshold, np.unique(rows.labels).tolist())])
        return threshold

    @cached_property
    def abstention_mask(self) -> BoolArray:
        """(rows,): the calibration rows that count as misses because of their OOD score."""
        return (self.rows.ood_scores >= self.ood_threshold) & ~self.joint_score_mask

    @cached_property
    def joint_score_mask(self) -> BoolArray:
        """(rows,): the rows of a pool (all rows, or a class) that has a finite threshold only if no row is a miss.

        Such a row's score is the maximum of its nonconformity and its OOD score, mapped to a fixed common scale. One
        conformal threshold on this joint score bounds wrong sets and abstentions together.
        """
        rows = self.rows
        mask = np.zeros(len(rows), dtype=bool)
        if not self.uses_joint_scores or not self.false_alarm_rate:
            return mask
        pools = rows.labels if self.is_per_class else np.zeros_like(rows.labels)
        min_count = get_min_group_count(self.confidence)
        min_count_with_miss = get_min_group_count(self.confidence, miss_count=1)
        for pool in np.unique(pools):
            in_pool = pools == pool
            mask[in_pool] = min_count <= count_groups(rows.groups[in_pool]) < min_count_with_miss
        return mask

    def adjust_scores(self, scores: FloatArray, row_indices: IntArray) -> FloatArray:
        """Return the `scores` of the rows at `row_indices`, as joint scores or as infinity where the row is a miss."""
        excess = np.maximum(self.rows.ood_scores[row_indices].astype(np.float64) - self.training_ood_threshold, 0)
        ood_nonconformity = np.where(excess > 0, 1 - OOD_BASE_PROBABILITY * np.exp(-excess / OOD_DECAY_SCALE), 0)
        scores = np.where(self.joint_score_mask[row_indices], np.maximum(scores, ood_nonconformity), scores)
        return np.where(self.abstention_mask[row_indices], math.inf, scores)

    def to_ood_score(self, joint_score: float) -> float:
        """Return the highest OOD score that maps to at most `joint_score`."""
        if joint_score >= 1:
            return math.inf
        excess = OOD_DECAY_SCALE * max(math.log(OOD_BASE_PROBABILITY / (1 - joint_score)), 0)
        return self.training_ood_threshold + excess

    def _compute_class_threshold(self, label: int) -> float:
        in_class = self.rows.labels == label
        ood_scores = self.rows.ood_scores[in_class]
        threshold = compute_conformal_threshold(ood_scores, self.rows.groups[in_class], self.confidence)
        return min(threshold, float(ood_scores.max()))


class OutlierTest:
    """The conformal p-value of an OOD score, with each group of calibration rows weighted equally."""

    def __init__(self, rows: CalibrationRows) -> None:
        order = np.argsort(rows.ood_scores)
        weights = compute_group_weights(rows.groups)[order]
        tail_weights = np.append(np.cumsum(weights[::-1])[::-1], 0)
        self._sorted_scores = rows.ood_scores[order]
        self._p_values = (1 + tail_weights) / (1 + tail_weights[0])  # by rank. The new case counts itself

    def compute_p_values(self, ood_scores: Tensor) -> Tensor:
        """Compute the probability that an in-distribution case has an OOD score at least as high as each one."""
        return convert_like(self._p_values, ood_scores)[count_smaller_values(self._sorted_scores, ood_scores)]


class BatchStrata(NamedTuple):
    """The stratum of each case of a batch."""

    strata: list[tuple[int, bool]]  # (intervention_count, has_missing)
    indices: Tensor  # (rows,), into `strata`

    @classmethod
    def from_cases(cls, has_missing: Tensor, intervention_counts: IntArray | None = None) -> "BatchStrata":
        if intervention_counts is None:
            strata = [(0, False), (0, True)] if may_contain_true(has_missing) else [(0, False)]
            return cls(strata, cast_array(has_missing, "int64"))
        codes = 2 * intervention_counts + has_missing
        distinct_codes = sorted(set(codes.tolist())) or [0]  # an empty batch needs a stratum for its results' shape
        return cls([(code // 2, bool(code % 2)) for code in distinct_codes], np.searchsorted(distinct_codes, codes))

    def map_strata(self, function: Callable[[int, bool], object]) -> Tensor:
        """Return `function(intervention_count, has_missing)` for each case, calling it once for each stratum."""
        results = np.array([function(*stratum) for stratum in self.strata])
        return get_namespace(self.indices).asarray(results)[self.indices]


class StratumThresholds(NamedTuple):
    thresholds: FloatArray  # (classes,)
    is_guaranteed: bool


class ClassConditionalThresholds(NamedTuple):
    thresholds: FloatArray  # (classes,); minus infinity for a class with no row
    has_enough_groups: BoolArray  # if false, the threshold is only the class's largest score


@dataclass(frozen=True, kw_only=True)
class ConformalCalibrator:
    """The thresholds on which the coverage guarantee rests: one for all classes, or one from each class's rows."""

    score_set: ScoreSet
    abstention_budget: AbstentionBudget
    confidence: float
    is_per_class: bool
    has_fixed_score: BoolArray  # (classes,): whether the class's rows all score `UNTRAINED_CLASS_SCORE`

    def compute_thresholds(self, intervention_count: int, has_missing: bool) -> FloatArray:
        scores, row_indices = self.score_set.get_stratum_scores(intervention_count, has_missing)
        labels = self.score_set.rows.labels[row_indices]
        groups = self.score_set.rows.groups[row_indices]
        scores = np.where(self.has_fixed_score[labels], UNTRAINED_CLASS_SCORE, scores)
        scores = self.abstention_budget.adjust_scores(scores, row_indices)
        class_count = len(self.has_fixed_score)
        if not self.is_per_class:
            return np.full(class_count, compute_conformal_threshold(scores, groups, self.confidence))
        masks = (labels == label for label in range(class_count))
        return np.array([compute_conformal_threshold(scores[mask], groups[mask], self.confidence) for mask in masks])

    def compute_min_ood_threshold(self) -> float:
        """Compute the lowest OOD threshold at which the guarantee holds in every stratum."""
        budget = self.abstention_budget
        if not budget.joint_score_mask.any():
            return budget.ood_threshold
        worst_cases = self.score_set.worst_cases
        missing_states = (False, True) if worst_cases and worst_cases.missing_covariate_scores.size else (False,)
        joint_classes = np.unique(self.score_set.rows.labels[budget.joint_score_mask])
        max_threshold = 0.0
        for stratum in product(range(self.score_set.max_intervention_count + 1), missing_states):
            thresholds = self.compute_thresholds(*stratum)[joint_classes]
            max_threshold = thresholds[np.isfinite(thresholds)].max(initial=max_threshold)
        return max(budget.ood_threshold, budget.to_ood_score(max_threshold))


@dataclass(frozen=True, kw_only=True)
class ClassConditionalCalibrator:
    """The per-class thresholds of balanced coverage. They only enlarge sets, so no guarantee depends on them."""

    score_sets: tuple[ScoreSet, ...]  # of the calibration rows, and of any held-out training rows
    class_count: int
    level: float

    def compute_thresholds(
        self, intervention_count: int, has_missing: bool, ood_threshold: float
    ) -> ClassConditionalThresholds:
        """Compute each class's threshold at `level`, with abstentions as misses, capped at its largest score.

        With interventions, a class with too few annotated rows has at least its threshold without them.
        """
        rows = self._pool_rows(intervention_count, has_missing)
        scores = np.where(rows.ood_scores > ood_threshold, math.inf, rows.scores)
        interpolates = self.class_count >= MIN_INTERPOLATION_CLASS_COUNT
        compute_quantile = _interpolate_threshold if interpolates else compute_conformal_threshold
        thresholds = np.full(self.class_count, -math.inf)
        has_enough_groups = np.zeros(self.class_count, dtype=bool)
        for label in np.unique(rows.labels):
            mask = rows.labels == label
            quantile = compute_quantile(scores[mask], rows.groups[mask], self.level)
            thresholds[label] = min(quantile, rows.scores[mask].max())
            has_enough_groups[label] = count_groups(rows.groups[mask]) >= get_min_group_count(self.level)
        if intervention_count:
            base_thresholds = self.compute_thresholds(0, has_missing, ood_threshold).thresholds
            thresholds = np.where(has_enough_groups, thresholds, np.maximum(thresholds, base_thresholds))
        return ClassConditionalThresholds(thresholds, has_enough_groups)

    def compute_min_ood_threshold(self) -> float:
        """Compute the lowest OOD threshold at which no class's abstention rate exceeds 1 - `level`.

        A whole rare class can have high OOD scores. Each class may lose one group, so that a single outlier does not
        raise the threshold.
        """
        rows = self._pool_rows(0, has_missing=False)
        threshold = -math.inf
        for label in np.unique(rows.labels):
            mask = rows.labels == label
            group_count = count_groups(rows.groups[mask])
            if group_count >= max(get_min_group_count(self.level), 2):
                rank = min(math.ceil(self.level * group_count), group_count - 1)
                level = rank / (group_count + 1)
                threshold = max(threshold, compute_conformal_threshold(rows.ood_scores[mask], rows.groups[mask], level))
        return threshold

    def _pool_rows(self, intervention_count: int, has_missing: bool) -> CalibrationRows:
        """Concatenate the rows of `score_sets` in one stratum, keeping the groups of different sets distinct."""
        parts = []
        for set_index, score_set in enumerate(self.score_sets):
            scores, indices = score_set.get_stratum_scores(intervention_count, has_missing)
            rows = score_set.rows
            groups = len(self.score_sets) * rows.groups[indices].astype(np.int64) + set_index
            parts.append((scores, rows.ood_scores[indices], rows.labels[indices], groups))
        return CalibrationRows(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(frozen=True)
class SetThresholds:
    """Combines both calibrators into the OOD threshold and each stratum's thresholds, computed on first use."""

    conformal: ConformalCalibrator
    class_conditional: ClassConditionalCalibrator | None  # None unless the coverage is balanced
    _cache: dict[tuple[int, bool], StratumThresholds] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def ood_threshold(self) -> float:
        """The model abstains on an OOD score above this. It is the lowest value that both calibrators allow."""
        threshold = self.conformal.compute_min_ood_threshold()
        if self.class_conditional is None or math.isinf(threshold):
            return threshold
        return max(threshold, self.class_conditional.compute_min_ood_threshold())

    def compute_class_conditional_thresholds(
        self, intervention_count: int = 0, has_missing: bool = False
    ) -> ClassConditionalThresholds:
        """Compute one stratum's class-conditional thresholds, which requires balanced coverage."""
        assert self.class_conditional is not None
        return self.class_conditional.compute_thresholds(intervention_count, has_missing, self.ood_threshold)

    def get_stratum_thresholds(self, intervention_count: int, has_missing: bool) -> StratumThresholds:
        """Return one stratum's thresholds. If it cannot be calibrated, return a simpler one's, with no guarantee."""
        stratum = (intervention_count, has_missing)
        if stratum not in self._cache:
            self._cache[stratum] = self._compute_stratum_thresholds(*stratum)
        return self._cache[stratum]

    def _compute_stratum_thresholds(self, intervention_count: int, has_missing: bool) -> StratumThresholds:
        worst_cases = self.conformal.score_set.worst_cases
        if worst_cases is None and (intervention_count or has_missing):
            return self.get_stratum_thresholds(0, False)._replace(is_guaranteed=False)
        conformal_thresholds = self.conformal.compute_thresholds(intervention_count, has_missing)
        if worst_cases is not None and intervention_count:
            was_finite = np.isfinite(self.conformal.compute_thresholds(0, has_missing))
            if not worst_cases.annotated_indices.size or (np.isinf(conformal_thresholds) & was_finite).any():
                return self.get_stratum_thresholds(0, has_missing)._replace(is_guaranteed=False)
        thresholds = conformal_thresholds
        if self.class_conditional is not None:
            by_class = self.compute_class_conditional_thresholds(intervention_count, has_missing)
            thresholds = np.maximum(thresholds, by_class.thresholds)
        # A class with a fixed score is in every set or in none.
        fixed_thresholds = np.where(conformal_thresholds >= UNTRAINED_CLASS_SCORE, math.inf, -math.inf)
        return StratumThresholds(np.where(self.conformal.has_fixed_score, fixed_thresholds, thresholds), True)


def _interpolate_threshold(scores: FloatArray, groups: IntArray, level: float) -> float:
    """Compute the conformal threshold, interpolated between integer ranks if there are enough groups."""
    threshold = compute_conformal_threshold(scores, groups, level)
    group_count = count_groups(groups)
    if group_count < get_min_group_count(level, miss_count=2) or math.isinf(threshold):
        return threshold
    order = np.argsort(scores)
    order = order[scores[order] <= threshold]
    mass = np.cumsum(compute_group_weights(groups)[order])
    return float(np.interp(level * (group_count + 1), mass, scores[order]))
