"""One rule for a whole scale of grades: Anderson's stereotype logit with ordered loadings.

    logit_j = intercept_j + loading_j x total,  where  total = weights @ inputs

The loadings rise with the grade, by 1 on average, so a weight is the log odds ratio between adjacent grades. Each logit
is linear in the inputs. The head is therefore a `RuleHead`, and calibration and counterfactuals need no other code.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np

from clearcbm.models.heads import HeadState, RuleHead, pad_classes
from clearcbm.utils.arrays import BoolArray, FloatArray


@dataclass(frozen=True)
class GradeScale:
    """The capability of a head whose predicted grade rises with one total, which is linear in the inputs."""

    direction: FloatArray  # (classes, 1): the unit vector along which the total moves the logits
    total_head: RuleHead  # its only distance is the total, also after interventions
    ranges: dict[int, tuple[float, float]]  # {class: the totals at which it is predicted}, for each that ever is


@dataclass(frozen=True, kw_only=True)
class GradeHead(RuleHead):
    kind: ClassVar[str] = "grades"

    loadings: FloatArray  # (classes,), with a sum of 0; NaN for a class with no training row

    @classmethod
    def from_weights(cls, weights: FloatArray, loadings: FloatArray, intercepts: FloatArray) -> Self:
        """Build the head whose logits are `intercepts + loadings * (weights @ inputs)`."""
        rules = RuleHead.from_logits(np.outer(loadings, weights), intercepts)
        return cls(rules.prototypes, rules.weights, rules.offsets, loadings=loadings)

    @cached_property
    def grade_scale(self) -> GradeScale:
        """The scale of this head, including any site correction of its offsets."""
        loadings = np.nan_to_num(self.loadings)
        norm = np.linalg.norm(loadings)
        projection = -loadings[None] / norm**2  # from the distances to the total
        total_head = RuleHead.from_logits(-projection @ self.coefficients, np.zeros(1), exact=True)
        if effects := self.intervention_effects:
            total_effects = replace(effects, coefficients=projection @ effects.coefficients)
            total_head = replace(total_head, intervention_effects=total_effects)
        return GradeScale(loadings[:, None] / norm, total_head, find_grade_ranges(self.loadings, -self.intercepts))

    def add_untrained_classes(self, is_trained: BoolArray) -> Self:
        head = super().add_untrained_classes(is_trained)
        return replace(head, loadings=pad_classes(self.loadings, is_trained, np.nan))

    def to_state(self) -> HeadState:
        return super().to_state() | {"loadings": self.loadings}

    @classmethod
    def from_state(cls, state: HeadState, **subclass_fields: Any) -> Self:
        return super().from_state(state, loadings=state["loadings"], **subclass_fields)


def find_grade_ranges(loadings: FloatArray, intercepts: FloatArray) -> dict[int, tuple[float, float]]:
    """Return {j: the range of totals at which `intercepts + loadings * total` is highest at j}, in ascending order.

    The `loadings` that are not NaN must increase strictly. A grade that is never the highest has no range.
    """

    def compute_cut_point(lower_grade: int, upper_grade: int) -> float:
        step = loadings[upper_grade] - loadings[lower_grade]
        return float((intercepts[lower_grade] - intercepts[upper_grade]) / step)

    grades: list[int] = []
    for grade in np.flatnonzero(~np.isnan(loadings)).tolist():
        while len(grades) > 1 and compute_cut_point(grades[-1], grade) <= compute_cut_point(*grades[-2:]):
            grades.pop()
        grades.append(grade)
    cut_points = [-math.inf, *(compute_cut_point(*pair) for pair in pairwise(grades)), math.inf]
    return dict(zip(grades, pairwise(cut_points), strict=True))
