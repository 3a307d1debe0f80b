"""Display names for concepts, covariates and their values, and formatting of probabilities and frequencies.

All user-facing text names a concept score through this module.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from clearcbm.data.covariates import Covariate
from clearcbm.data.schema import Concept, ConceptSchema
from clearcbm.data.text import parse_number
from clearcbm.explain.contributions import Variable, is_absence
from clearcbm.models.covariates import CovariateIndicators
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray

if TYPE_CHECKING:
    from clearcbm.calibration.model import CalibratedModel

INTEGER_TOLERANCE = 0.01  # a count this close to an integer prints as one; disagreeing readers give fractional counts


@dataclass(frozen=True)
class Frequency:
    """The fraction of a subset of the training cases that satisfies a condition, or a graded concept's mean grade."""

    fraction: float
    case_count: int  # the denominator of `fraction`; 0 if `fraction` is estimated from predicted scores
    source: Literal["annotated", "known"]  # "annotated" for a concept, "known" for a covariate
    mean_grade: str | None

    @classmethod
    def from_levels(
        cls, variable: Variable, level_mask: BoolArray, mean_inputs: FloatArray, case_counts: IntArray
    ) -> Self:
        """Compute the frequency of the levels of `variable` in `level_mask`.

        `mean_inputs` and `case_counts` have one entry per head input.
        """
        source = variable.source
        first_index = variable.span.start
        mean_grade = None
        if isinstance(source, Concept) and source.range:
            mean_grade = source.format_grade(mean_inputs[first_index])
        return cls(
            fraction=float(np.clip(variable.compute_probabilities(mean_inputs)[level_mask].sum(), 0, 1)),
            case_count=int(case_counts[first_index]),
            source="annotated" if isinstance(source, Concept) else "known",
            mean_grade=mean_grade,
        )

    def to_dict(self) -> dict[str, object]:
        return {"share": self.fraction, "cases": self.case_count, "estimated": not self.case_count, "text": str(self)}

    def __str__(self) -> str:
        if not self.case_count:
            if self.source == "known":
                return "none known"
            estimate = f"about {self.fraction:.0%}" if self.mean_grade is None else f"mean about {self.mean_grade}"
            return f"{estimate}, estimated from scores"
        denominator = f"{self.case_count:,} {self.source}"
        if self.mean_grade is not None:
            return f"mean {self.mean_grade} in {denominator}"
        numerator = self.fraction * self.case_count
        if abs(numerator - round(numerator)) > INTEGER_TOLERANCE:
            return f"{self.fraction:.0%} of {denominator}"
        return f"{round(numerator):,} of {denominator} ({self.fraction:.0%})"


def humanize_name(name: str) -> str:
    """Replace underscores and "::" in a column name or value with spaces."""
    return " ".join(name.replace("::", " ").replace("_", " ").split()) or name


def format_alternatives(names: Sequence[str]) -> str:
    """Join `names` as "a", "a or b" or "a, b or c"."""
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} or {names[-1]}"


def format_class_alternatives(classes: Sequence[str], is_ordered: bool) -> str:
    """Join `classes` with "or". Numbers get the prefix "class" or "grade", so that they are not misread as counts."""
    if is_ordered:
        return format_alternatives([*map(format_grade_name, classes[:1]), *classes[1:]])
    return format_alternatives([name if parse_number(name) is None else f"class {name}" for name in classes])


def format_positive_classes(model: "CalibratedModel") -> str:
    return format_class_alternatives(model.positive_classes, model.task.is_ordered)


def format_grade_name(grade: str) -> str:
    """Format `grade` for use beside a figure. A numeric name gets the prefix "grade"."""
    return grade if parse_number(grade) is None else f"grade {grade}"


def format_grade_interval(grades: Sequence[str]) -> str:
    """Format consecutive `grades` as "mild", "mild or moderate" or "mild to severe"."""
    return f"{grades[0]} to {grades[-1]}" if len(grades) > 2 else format_alternatives(grades)


def format_percent(probability: float) -> str:
    """Format `probability` as an integer percentage. It is an estimate, so it is never rounded to 0% or 100%."""
    if probability < 0.005:
        return "under 1%"
    return "over 99%" if probability >= 0.995 else f"{probability:.0%}"


def format_probability(probability: float) -> str:
    """Format `probability` as a percentage, with one decimal below 10%, where a referral threshold can lie."""
    if probability < 0.001:
        return "under 0.1%"
    return f"{probability:.1%}" if probability < 0.1 else format_percent(probability)


def get_value_names(concept: Concept) -> tuple[str, ...]:
    """Return the display name of each value of `concept`, in the order of their codes."""
    if concept.categories:
        return tuple(map(humanize_name, concept.categories))
    return ("absent", "present") if concept.is_boolean else ("low", "high")


def get_value_name(concept: Concept, value: str) -> str:
    """Return the display name of `value`, which is spelled as in `Case.edits`. A grade is returned unchanged."""
    return value if concept.range else get_value_names(concept)[int(concept.parse_value(value))]


def get_level_names(variable: Variable) -> tuple[str, ...]:
    """Return the display name of each level of `variable`: its values, or the bins of a numeric covariate."""
    source = variable.source
    if isinstance(source, Concept):
        return get_value_names(source)
    if cut_points := variable.cut_points:
        return tuple(_format_bin_range(source, cut_points, index, index) for index in range(len(cut_points) + 1))
    return tuple(map(humanize_name, source.categories))


def format_interventions(schema: ConceptSchema, interventions: Mapping[str, str]) -> str:
    """Format {concept name: value} as "streaks: irregular; veil: present"."""
    return "; ".join(
        f"{humanize_name(name)}: {get_value_name(schema.concepts[schema.get_index(name)], value)}"
        for name, value in interventions.items()
    )


def format_head_input(
    schema: ConceptSchema, covariate_indicators: CovariateIndicators, input_index: int, is_present: bool = True
) -> str:
    """Format the head input at `input_index`, or its negation: "streaks: irregular", "veil: absent", "age over 60"."""
    if input_index >= schema.score_count:
        return humanize_name(covariate_indicators.format_indicator(input_index - schema.score_count, is_present))
    concept = schema.concepts[schema.concept_indices[input_index]]
    value_mask = np.arange(len(concept.values)) == schema.score_codes[input_index]
    return f"{humanize_name(concept.name)}: {_format_selection(get_value_names(concept), value_mask == is_present)}"


def format_levels(variable: Variable, level_mask: BoolArray) -> str:
    """Format the condition that `variable` takes one of the levels in `level_mask`."""
    source = variable.source
    name = humanize_name(variable.name)
    if isinstance(source, Concept):
        return f"{name}: {_format_selection(get_level_names(variable), level_mask)}"
    if source.kind == "yes/no":
        return name if level_mask[1] else f"not {name}"
    if source.kind == "category":
        return f"{name} is {_format_selection(get_level_names(variable), level_mask)}"
    runs = [list(run) for is_selected, run in groupby(range(len(level_mask)), level_mask.__getitem__) if is_selected]
    return f"{name} " + ", or ".join(_format_bin_range(source, variable.cut_points, run[0], run[-1]) for run in runs)


def format_concept_prediction(concept: Concept, scores: FloatArray) -> str:
    """Format the `scores` of `concept` as its most probable value with that probability, or as its grade."""
    if concept.range:
        return f"{concept.format_grade(scores[0])} on a scale of {concept.format_code(0)} to {concept.format_code(1)}"
    probabilities = np.array([1 - scores[0], scores[0]]) if concept.has_single_score else scores
    return f"{get_value_names(concept)[probabilities.argmax()]} ({format_percent(probabilities.max())})"


def _format_selection(names: Sequence[str], mask: BoolArray) -> str:
    """List the `names` in `mask`, or negate the others if that is shorter and is not a double negative."""
    selected = [name for name, is_selected in zip(names, mask, strict=True) if is_selected]
    excluded = [name for name, is_selected in zip(names, mask, strict=True) if not is_selected]
    if len(selected) <= len(excluded) or any(map(is_absence, excluded)):
        return format_alternatives(selected)
    return f"not {excluded[0]}" if len(excluded) == 1 else f"anything but {format_alternatives(excluded)}"


def _format_bin_range(covariate: Covariate, cut_points: Sequence[float], first_bin: int, last_bin: int) -> str:
    """Format the interval from `first_bin` to `last_bin`. Bin i is (cut_points[i - 1], cut_points[i]]."""
    if first_bin == 0:
        return f"{covariate.to_json_value(cut_points[last_bin])} or under"
    lower_bound = f"over {covariate.to_json_value(cut_points[first_bin - 1])}"
    if last_bin == len(cut_points):
        return lower_bound
    return f"{lower_bound} up to {covariate.to_json_value(cut_points[last_bin])}"
