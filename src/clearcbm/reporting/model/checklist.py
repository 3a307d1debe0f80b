"""A checklist head as text: its points, threshold and risks, one case's points, and its editable TOML file."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from clearcbm.calibration.model import CalibratedModel
from clearcbm.calibration.prediction import Prediction
from clearcbm.calibration.referral import PointsReferral
from clearcbm.data.codebook import format_toml_key, format_toml_string
from clearcbm.data.schema import Concept
from clearcbm.explain.contributions import Variable, build_variables, compute_linear_range
from clearcbm.models.checklist import ChecklistItem, PointScale
from clearcbm.models.interventions import apply_interventions
from clearcbm.reporting.contributions import Contribution, ContributionTable, format_observation
from clearcbm.reporting.formatting import align_columns
from clearcbm.reporting.phrases import (
    Frequency,
    format_head_input,
    format_percent,
    format_positive_classes,
    format_probability,
    get_value_names,
    humanize_name,
)
from clearcbm.reporting.referral import (
    FRACTIONAL_TOTAL_NOTE,
    floor_points,
    format_checklist_guarantee,
    format_points,
    format_points_threshold,
    format_too_few_positives,
    has_too_few_positives,
)
from clearcbm.reporting.reliability import ReliabilityFlag, append_flag, get_reliability_flags
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray, sigmoid
from clearcbm.utils.errors import InputError, format_count, format_option
from clearcbm.utils.files import require_suffix, write_text

MAX_RISK_TOTALS = 12  # the number of totals whose risk is listed


@dataclass(frozen=True)
class ChecklistLine:
    name: str  # the name of the concept or covariate
    phrase: str
    points: int
    positive_frequency: Frequency  # of the item, among the training cases of the positive classes
    other_frequency: Frequency
    flag: ReliabilityFlag | None

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "phrase": self.phrase,
            "points": self.points,
            "in_positive": self.positive_frequency.to_dict(),
            "in_others": self.other_frequency.to_dict(),
            "doubt": self.flag and self.flag.to_dict(),
        }


@dataclass(frozen=True)
class ChecklistSummary:
    """A checklist's lines, threshold and risks. It prints as a table."""

    title: str
    positive_classes: tuple[str, ...]
    negative_name: str  # the name of the only negative class, or "the other classes"
    positive_case_count: int  # in the training rows
    lines: tuple[ChecklistLine, ...]
    threshold: int
    guarantee: str
    risks: dict[int, float]  # {total: risk}, for evenly spaced integer totals

    @property
    def subtitle(self) -> str:
        return f"{format_count(self.positive_case_count, 'training case')}, against {self.negative_name}"

    @property
    def column_titles(self) -> tuple[str, str]:
        """The titles of the two frequency columns."""
        positive_name = self.positive_classes[0] if len(self.positive_classes) == 1 else "those classes"
        return f"in {positive_name}", f"in {self.negative_name}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "positive": list(self.positive_classes),
            "threshold": self.threshold,
            "lines": [line.to_dict() for line in self.lines],
            "risks": [{"points": total, "risk": risk} for total, risk in self.risks.items()],
            "promise": self.guarantee,
        }

    def format_endnotes(self) -> list[str]:
        risks = ", ".join(f"{format_probability(risk)} at {total}" for total, risk in self.risks.items())
        return [self.guarantee, f"The model's risk is {risks} points.", FRACTIONAL_TOTAL_NOTE]

    def format_table(self) -> str:
        rows = [["points", "item", *self.column_titles]]
        for line in self.lines:
            frequencies = [str(line.positive_frequency), str(line.other_frequency)]
            rows.append([f"{line.points:+}", append_flag(line.phrase, line.flag), *frequencies])
        endnotes = (f"  {note}" for note in self.format_endnotes())
        return "\n".join([f"{self.title} ({self.subtitle})", *align_columns(rows), *endnotes])

    def __str__(self) -> str:
        return self.format_table()


def build_checklist_summary(model: CalibratedModel) -> ChecklistSummary:
    """Summarize the checklist of `model`, whose head must have a point scale."""
    scale, referral = _get_scale_and_referral(model)
    checklist = scale.checklist
    variables = build_variables(model.schema, model.covariate_indicators)
    is_positive = np.isin(np.arange(len(model.classes)), scale.positive)
    positive_statistics = _pool_frequencies(model, is_positive)
    negative_statistics = _pool_frequencies(model, ~is_positive)
    flags = get_reliability_flags(model)
    lines = []
    for item in checklist.items:
        variable = _find_variable(item, variables)
        level_mask = variable.level_inputs[:, item.input_index - variable.span.start] == item.is_present
        line = ChecklistLine(
            name=variable.name,
            phrase=_format_item(model, item, variable),
            points=item.points,
            positive_frequency=Frequency.from_levels(variable, level_mask, *positive_statistics),
            other_frequency=Frequency.from_levels(variable, level_mask, *negative_statistics),
            flag=flags.get(variable.name),
        )
        lines.append(line)
    min_total, max_total = map(round, compute_linear_range(variables, checklist.coefficients, checklist.base_points))
    totals = np.arange(min_total, max_total + 1)
    totals = totals[(totals - referral.threshold) % math.ceil(len(totals) / MAX_RISK_TOTALS) == 0]
    negative_classes = [name for name in model.classes if name not in model.positive_classes]
    if has_too_few_positives(referral):
        guarantee = format_too_few_positives(model)
    else:
        guarantee = format_checklist_guarantee(model, referral)
    return ChecklistSummary(
        title=f"Checklist for {format_positive_classes(model)}",
        positive_classes=model.positive_classes,
        negative_name=negative_classes[0] if len(negative_classes) == 1 else "the other classes",
        positive_case_count=int(model.class_sizes[is_positive].sum()),
        lines=tuple(lines),
        threshold=referral.threshold,
        guarantee=guarantee,
        risks=dict(zip(totals.tolist(), sigmoid(scale.compute_log_odds(totals)).tolist(), strict=True)),
    )


def build_points_table(case: Prediction) -> ContributionTable:
    """Tabulate the points that each checklist item contributes to the total of `case`."""
    model = case.calibrated_model
    scale, referral = _get_scale_and_referral(model)
    variables = build_variables(model.schema, model.covariate_indicators)
    inputs = apply_interventions(case.inputs, case.interventions)
    flags = get_reliability_flags(model)
    contributions = []
    for item in scale.checklist.items:
        variable = _find_variable(item, variables)
        score = inputs[item.input_index]
        observation, is_from_image = format_observation(variable, inputs, case)
        code = item.input_index - variable.span.start
        if is_from_image and isinstance(variable.source, Concept) and inputs[variable.span].argmax() != code:
            observation += f", {get_value_names(variable.source)[code]} ({format_percent(score)})"
        contribution = Contribution(
            kind="points",
            amount=item.points * float(score if item.is_present else 1 - score),
            observation=observation,
            condition=f"{item.points:+} for {_format_item(model, item, variable)}",
            concept=variable.name,
            flag=flags.get(variable.name) if is_from_image else None,
        )
        contributions.append(contribution)
    total = float(scale.checklist.compute_totals(inputs))
    positive_names = format_positive_classes(model)
    title = f"Checklist for {positive_names}: {format_points(total)}. {format_points_threshold(referral)}."
    return ContributionTable(title, "the checklist gives", tuple(contributions), floor_points(total), "points")


def _get_scale_and_referral(model: CalibratedModel) -> tuple[PointScale, PointsReferral]:
    scale = model.head.point_scale
    referral = model.decision_rule.referral
    assert scale is not None and isinstance(referral, PointsReferral)
    return scale, referral


def _format_item(model: CalibratedModel, item: ChecklistItem, variable: Variable) -> str:
    source = variable.source
    if isinstance(source, Concept) and source.range:
        zero_points_grade, full_points_grade = source.values if item.is_present else source.values[::-1]
        return f"{humanize_name(source.name)}, by grade from {zero_points_grade} to {full_points_grade}"
    return format_head_input(model.schema, model.covariate_indicators, item.input_index, item.is_present)


def _find_variable(item: ChecklistItem, variables: list[Variable]) -> Variable:
    return next(variable for variable in variables if item.input_index < variable.span.stop)


def _pool_frequencies(model: CalibratedModel, class_mask: BoolArray) -> tuple[FloatArray, IntArray]:
    """Return the mean of each head input over the classes in `class_mask`, and its number of annotated cases.

    For an input with no annotated case, the means are estimated from scores, so they are weighted by class size.
    """
    frequencies = model.concept_frequencies
    case_counts = frequencies.in_class_counts[class_mask]
    weights = np.where(case_counts.any(axis=0), case_counts, model.class_sizes[class_mask, None])
    return np.average(frequencies.in_class[class_mask], axis=0, weights=weights), case_counts.sum(axis=0)


def write_checklist(model: CalibratedModel, path: Path) -> None:
    """Write the points and the threshold of `model` to `path`. Raise if `path` exists with different content."""
    model.require_single_target("a checklist")
    if model.head.point_scale is None:
        raise InputError(
            f"this model has a {model.options.head} head, which has no points: fit one with "
            f"{format_option('head', 'checklist')} and {format_option('positive')}"
        )
    require_suffix(path, [".toml"])
    scale, referral = _get_scale_and_referral(model)
    positive = format_toml_string(",".join(model.positive_classes))
    lines = [
        f"# Edit it, then run: clearcbm fit TABLE --checklist THIS.toml --positive {positive}",
        "# Add --sensitivity, or delete the threshold, to have a threshold chosen for the edited points.",
        f"threshold = {referral.threshold}  # refer at this many points or more",
        "",
        "[points]",
        *(f"{format_toml_key(_format_toml_item_name(model, item))} = {item.points}" for item in scale.checklist.items),
    ]
    text = "\n".join(lines) + "\n"
    if path.is_file() and path.read_bytes() != text.encode():
        raise InputError(f"{path} exists and may contain manual edits: choose another path, or delete it")
    write_text(path, text)


def _format_toml_item_name(model: CalibratedModel, item: ChecklistItem) -> str:
    schema = model.schema
    if item.input_index >= schema.score_count:
        indicators = model.covariate_indicators
        indicator_index = item.input_index - schema.score_count
        indicator = indicators.items[indicator_index]
        covariate = indicators.covariates[indicator.covariate_index]
        if covariate.kind == "category" and not item.is_present:
            return f"{covariate.name} is not {covariate.to_json_value(indicator.value)}"
        return indicators.format_indicator(indicator_index, item.is_present)
    if item.is_present:
        return schema.score_names[item.input_index]
    concept = schema.concepts[schema.concept_indices[item.input_index]]
    if concept.categories:
        return f"{concept.name} is not {concept.categories[schema.score_codes[item.input_index]]}"
    return f"{concept.name}={'no' if concept.is_boolean else 'low'}"
