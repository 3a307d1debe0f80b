"""The single rule of a grade scale in points: what each variable adds, and each grade's range of totals."""

import math
from dataclasses import dataclass
from typing import Self

from clearcbm.explain.contributions import RuleTerm, build_variables, split_into_terms
from clearcbm.models.model import SecondStage
from clearcbm.reporting.phrases import format_grade_name
from clearcbm.utils.errors import format_list


@dataclass(frozen=True)
class GradePoints:
    """A grade scale whose total is shifted, so that the lowest that a case can have without interventions is 0."""

    terms: list[RuleTerm]  # in descending order of weight. A term's `costs` are its points
    ranges: dict[str, tuple[float, float]]  # {grade: the totals at which it is predicted}
    unpredicted_grades: list[str]

    @classmethod
    def from_model(cls, model: SecondStage) -> Self:
        scale = model.head.grade_scale
        assert scale is not None
        variables = build_variables(model.schema, model.covariate_indicators)
        terms, minimum = split_into_terms(variables, scale.total_head.coefficients[0], 0)
        ranges = {model.classes[grade]: (low - minimum, high - minimum) for grade, (low, high) in scale.ranges.items()}
        unpredicted_grades = [grade for grade in model.classes if grade not in ranges]
        return cls(sorted(terms, key=lambda term: -term.weight), ranges, unpredicted_grades)

    def to_dict(self) -> dict[str, list[float | None]]:
        """Return `ranges` as JSON types, with None for an open end."""
        return {grade: [end if math.isfinite(end) else None for end in ends] for grade, ends in self.ranges.items()}

    def format_ranges(self) -> list[str]:
        """State which totals give each grade."""
        clauses = [f"{format_grade_name(grade)} {self._format_range(grade)}" for grade in self.ranges]
        sentences = [f"The model predicts {'; '.join(clauses)}."]
        if self.unpredicted_grades:
            names = format_list(map(format_grade_name, self.unpredicted_grades))
            sentences.append(f"No total predicts {names}, but a set may hold any grade.")
        return sentences

    def format_title(self, total: float, grade: str) -> str:
        """State a case's `total`, and the totals at which `grade` is predicted."""
        name = format_grade_name(grade)
        if grade not in self.ranges:
            return f"Total: {total:.2f} points. No total predicts {name}."
        return f"Total: {total:.2f} points. The model predicts {name} {self._format_range(grade)}."

    def _format_range(self, grade: str) -> str:
        low, high = self.ranges[grade]
        if math.isinf(low):
            return f"below {high:.2f} points"
        return f"above {low:.2f} points" if math.isinf(high) else f"from {low:.2f} to {high:.2f} points"
