"""The decision rule: a model's calibration scores and targets, and the sets and abstentions that follow from them.

The Python API, the scikit-learn estimator, the experiments and the ONNX graph all use `DecisionRule.compute_sets`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from clearcbm.calibration.conformal import get_class_conditional_level
from clearcbm.calibration.referral import Referral
from clearcbm.calibration.thresholds import (
    AbstentionBudget,
    BatchStrata,
    ClassConditionalCalibrator,
    ConformalCalibrator,
    OutlierTest,
    SetThresholds,
)
from clearcbm.models.fixed_views import encode_view_sets
from clearcbm.models.head_registry import NonconformityMeasure
from clearcbm.models.model import CalibrationRows, ScoreSet, WorstCaseScores
from clearcbm.utils.array_api import Tensor, convert_like, get_namespace, may_contain_true
from clearcbm.utils.arrays import FloatArray


def compute_nonconformity(measure: NonconformityMeasure, distances: Tensor, probabilities: Tensor) -> Tensor:
    return distances if measure == "distance" else 1 - probabilities


@dataclass(frozen=True, kw_only=True)
class DecisionRule:
    """The fields are what a model file stores. Each derived component is built from them on first use."""

    rows: CalibrationRows
    worst_cases: WorstCaseScores | None = None  # None for a nonlinear head, raw distances, or format version 1
    class_count: int
    measure: NonconformityMeasure
    includes_predicted_class: bool  # whether every set contains the predicted class, which can only add coverage
    confidence: float
    coverage: str  # one of options.COVERAGE_MODES
    false_alarm_rate: float  # 0 disables abstention on OOD scores
    training_ood_threshold: float
    # Held-out training rows, for the class-conditional thresholds only. None after calibration on other rows.
    training_scores: ScoreSet | None = None
    untrained_classes: tuple[int, ...] = ()  # the classes with no training row
    uses_joint_scores: bool = True  # see `AbstentionBudget.joint_score_mask`; false for format version 1
    cross_validated: bool = False  # the scores are from the folds' models, so coverage is estimated, not guaranteed
    referral: Referral | None = None  # None without positive classes
    # {view set: the rule from the calibration rows that have those views, scored without any other}. It applies to a
    # case with exactly those views, in addition to this rule, so the guarantees hold at any rate of missing views.
    view_rules: "Mapping[int, DecisionRule]" = field(default_factory=dict)

    @property
    def is_per_class(self) -> bool:
        return self.coverage == "per-class"

    @property
    def is_balanced(self) -> bool:
        return self.coverage == "balanced"

    @cached_property
    def abstention_budget(self) -> AbstentionBudget:
        return AbstentionBudget(
            rows=self.rows,
            confidence=self.confidence,
            is_per_class=self.is_per_class,
            false_alarm_rate=self.false_alarm_rate,
            training_ood_threshold=self.training_ood_threshold,
            uses_joint_scores=self.uses_joint_scores,
        )

    @cached_property
    def outlier_test(self) -> OutlierTest:
        return OutlierTest(self.rows)

    @cached_property
    def set_thresholds(self) -> SetThresholds:
        score_set = ScoreSet(self.rows, self.worst_cases)
        is_untrained = np.isin(np.arange(self.class_count), self.untrained_classes)
        conformal = ConformalCalibrator(
            score_set=score_set,
            abstention_budget=self.abstention_budget,
            confidence=self.confidence,
            is_per_class=self.is_per_class,
            # An untrained class has a valid raw distance, but no meaningful probability.
            has_fixed_score=is_untrained & (self.measure == "probability"),
        )
        if not self.is_balanced:
            return SetThresholds(conformal, None)
        class_conditional = ClassConditionalCalibrator(
            score_sets=(score_set,) if self.training_scores is None else (score_set, self.training_scores),
            class_count=self.class_count,
            level=get_class_conditional_level(self.confidence),
        )
        return SetThresholds(conformal, class_conditional)

    @property
    def thresholds(self) -> FloatArray:
        """(classes,), for a case with no intervention and no missing covariate."""
        return self.set_thresholds.get_stratum_thresholds(0, False).thresholds

    @property
    def view_rows(self) -> dict[int, CalibrationRows]:
        return {view_set: rule.rows for view_set, rule in self.view_rules.items()}

    def map_rules(self, function: "Callable[[DecisionRule], DecisionRule]") -> "DecisionRule":
        """Apply `function` to this rule and to each of `view_rules`."""
        return replace(function(self), view_rules={key: function(rule) for key, rule in self.view_rules.items()})

    def has_too_few_rows(self, view_set: int) -> bool:
        """Return whether the rule of `view_set` lacks the rows for a finite threshold that this rule has."""
        rule = self.view_rules[view_set]
        lacks_positives = [
            referral.positive_count < referral.min_positive_count
            for referral in (self.referral, rule.referral)
            if referral
        ]
        return lacks_positives == [False, True] or bool(
            ((rule.thresholds == math.inf) & (self.thresholds < math.inf)).any()
        )

    def match_view_rules(self, view_mask: Tensor | None) -> "list[tuple[DecisionRule, Tensor]]":
        """Return those of `view_rules` that apply to a case of the (rows, views) `view_mask`, each with its cases.

        With too few calibration rows that have every view, such a case has this rule alone. Otherwise an extra view
        would put every class in its set.
        """
        if view_mask is None:
            return []
        view_sets = encode_view_sets(view_mask)
        complete_set = (1 << view_mask.shape[1]) - 1
        return [
            (rule, mask)
            for view_set, rule in self.view_rules.items()
            if may_contain_true(mask := view_sets == view_set)
            and not (view_set == complete_set and self.has_too_few_rows(view_set))
        ]

    def get_batch_thresholds(self, strata: BatchStrata, tolerance: float = 0.0) -> tuple[Tensor, Tensor]:
        """Return each case's (rows, classes) thresholds, and (rows,) whether the coverage guarantee holds for them.

        A threshold is raised by the fraction `tolerance` of the distance, or of the probability, that it represents.
        """
        get_stratum = self.set_thresholds.get_stratum_thresholds

        def relax_thresholds(intervention_count: int, has_missing: bool) -> FloatArray:
            thresholds = get_stratum(intervention_count, has_missing).thresholds
            if not tolerance:
                return thresholds
            magnitudes = np.abs(thresholds if self.measure == "distance" else 1 - thresholds)
            return thresholds + tolerance * np.where(np.isfinite(thresholds), magnitudes, 0)

        return strata.map_strata(relax_thresholds), strata.map_strata(lambda *key: get_stratum(*key).is_guaranteed)

    def compute_sets(
        self, distances: Tensor, probabilities: Tensor, ood_scores: Tensor, thresholds: Tensor | None = None
    ) -> Tensor:
        """Compute (rows, classes) prediction sets (Eq. 12 of the CLPC paper). An empty set is an abstention.

        `thresholds` are those of `get_batch_thresholds`, and default to `self.thresholds`.
        """
        xp = get_namespace(distances)
        if thresholds is None:
            thresholds = convert_like(self.thresholds, distances)
        sets = compute_nonconformity(self.measure, distances, probabilities) <= thresholds
        if self.includes_predicted_class:
            sets = sets | (distances.argmin(axis=1)[:, None] == xp.arange(self.class_count))
        ood_threshold = self.set_thresholds.ood_threshold
        if math.isfinite(ood_threshold):
            sets = sets & (ood_scores <= ood_threshold)[:, None]
        return sets
