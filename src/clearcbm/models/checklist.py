"""The checklist head: integer points for a few findings, whose total gives the risk of the positive classes.

    log odds = factor x total + intercept

Within the positive classes, and within the others, each class has its fraction of the training rows. The head is
therefore a `RuleHead`, and sets, explanations and counterfactuals need no checklist-specific code.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from clearcbm.models.heads import HeadState, RuleHead
from clearcbm.utils.array_api import Tensor, convert_like
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray, softmax

TOTAL_DECIMALS = 6  # totals are rounded, so that grades whose exact sum is an integer reach that integer
MIN_FACTOR = 2**-10  # positive, so that the risk never falls as the total rises
MIN_LOG_FRACTION = -40.0  # for a class with no training row


class ChecklistItem(NamedTuple):
    input_index: int  # among the head's inputs: a concept score or a covariate indicator
    is_present: bool  # whether the points are for the input's presence or for its absence
    points: int


@dataclass(frozen=True)
class Checklist:
    items: tuple[ChecklistItem, ...]
    input_count: int
    threshold: int | None = None  # set only if the checklist's file has one

    @cached_property
    def coefficients(self) -> FloatArray:
        """(inputs,): the total is `base_points + inputs @ coefficients`."""
        coefficients = np.zeros(self.input_count)
        for item in self.items:
            coefficients[item.input_index] += item.points if item.is_present else -item.points
        return coefficients

    @property
    def base_points(self) -> int:
        """The total when every input is 0."""
        return sum(item.points for item in self.items if not item.is_present)

    def compute_totals(self, inputs: Tensor) -> Tensor:
        """Compute each case's expected total, which is an integer if the input of every item is 0 or 1."""
        totals = self.base_points + inputs @ convert_like(self.coefficients, inputs)
        return totals.round(decimals=TOTAL_DECIMALS)


@dataclass(frozen=True, kw_only=True)
class PointScale:
    """The capability of a head whose log odds of the `positive` classes are linear in the total of a `checklist`."""

    checklist: Checklist
    positive: tuple[int, ...]
    log_odds_per_point: float
    base_log_odds: float  # at a total of `checklist.base_points`
    is_flat: bool = False  # whether the risk did not rise with the total in the training rows

    def compute_log_odds(self, totals: FloatArray) -> FloatArray:
        return self.base_log_odds + self.log_odds_per_point * (totals - self.checklist.base_points)


@dataclass(frozen=True, kw_only=True)
class ChecklistHead(RuleHead):
    kind: ClassVar[str] = "checklist"

    checklist: Checklist
    positive: tuple[int, ...]
    factor: float

    @classmethod
    def from_checklist(
        cls, checklist: Checklist, positive: tuple[int, ...], class_sizes: IntArray, factor: float, intercept: float
    ) -> Self:
        """Build the head whose log odds of the `positive` classes are `factor * total + intercept`."""
        is_positive = np.isin(np.arange(len(class_sizes)), positive)
        outcome_sizes = np.where(is_positive, class_sizes[is_positive].sum(), class_sizes[~is_positive].sum())
        log_fractions = np.log(np.maximum(class_sizes / np.maximum(outcome_sizes, 1), np.exp(MIN_LOG_FRACTION)))
        half_signs = is_positive - 0.5
        coefficients = np.outer(half_signs, factor * checklist.coefficients)
        intercepts = half_signs * (factor * checklist.base_points + intercept) + log_fractions
        rules = RuleHead.from_logits(coefficients, intercepts, exact=True)
        offsets = rules.offsets - rules.offsets.min()
        return cls(rules.prototypes, rules.weights, offsets, checklist=checklist, positive=positive, factor=factor)

    @cached_property
    def point_scale(self) -> PointScale:
        """The scale of the checklist, including any site correction of the offsets and the temperature."""
        base_probabilities = softmax(self.intercepts * -self.inverse_temperature)
        is_positive = np.isin(np.arange(len(base_probabilities)), self.positive)
        return PointScale(
            checklist=self.checklist,
            positive=self.positive,
            log_odds_per_point=self.inverse_temperature * self.factor,
            base_log_odds=np.log(base_probabilities[is_positive].sum() / base_probabilities[~is_positive].sum()),
            is_flat=self.factor <= MIN_FACTOR,
        )

    def find_influential_scores(self, score_count: int) -> BoolArray:
        return self.checklist.coefficients[:score_count] != 0

    def to_state(self) -> HeadState:
        items = [
            {"input": item.input_index, "holds": item.is_present, "points": item.points}
            for item in self.checklist.items
        ]
        return super().to_state() | {
            "items": items,
            "threshold": self.checklist.threshold,
            "positive": list(self.positive),
            "factor": self.factor,
        }

    @classmethod
    def from_state(cls, state: HeadState, **subclass_fields: Any) -> Self:
        items = tuple(ChecklistItem(item["input"], item["holds"], item["points"]) for item in state["items"])
        checklist = Checklist(items, state["weights"].shape[1], state["threshold"])
        return super().from_state(
            state, checklist=checklist, positive=tuple(state["positive"]), factor=state["factor"], **subclass_fields
        )
