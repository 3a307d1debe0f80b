"""Each class's rule as text and JSON: one line per concept or covariate, and one item per head input."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from clearcbm.calibration.model import CalibratedModel
from clearcbm.data.schema import YES
from clearcbm.explain.contributions import RuleTerm, build_variables, compute_variable_weights, split_into_terms
from clearcbm.models.heads import RuleHead
from clearcbm.models.model import SecondStage
from clearcbm.reporting.completeness import describe_model_residual
from clearcbm.reporting.formatting import PrettyPrintMixin, align_columns
from clearcbm.reporting.model.checklist import ChecklistSummary, build_checklist_summary
from clearcbm.reporting.model.grade_scale import GradePoints
from clearcbm.reporting.phrases import Frequency, format_grade_name, format_head_input, format_levels, get_level_names
from clearcbm.reporting.reliability import ReliabilityFlag, append_flag, format_flag_notes, get_reliability_flags
from clearcbm.reporting.warnings import collect_target_texts, get_rule_warnings
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray
from clearcbm.utils.errors import format_count

DEFAULT_MAX_LINES = 6
RULES_INTRODUCTION = (
    "A case gets the nearest class. Each line adds to the distance from its class: the less a case meets it, the more, "
    "up to its weight. The counts are of training cases that meet the line."
)
GRADE_INTRODUCTION = (
    "One rule serves the whole scale. The more a case meets a line, the more points it gets, up to the line's weight, "
    "and the total gives its grade. The counts are of training cases that meet the line."
)
CHECKLIST_INTRODUCTION = (
    "A case gets the points of each item that it has. The counts are of training cases that have the item."
)


@dataclass(frozen=True)
class RuleItem:
    """A rule's term for one head input, as the head stores it. Text output shows `RuleLine`s instead."""

    concept: str  # the name of a concept score, or of a covariate indicator such as "age over 60"
    present: bool  # the prototype's value for this input
    weight: float  # added to the distance if the input is the opposite of `present`
    phrase: str  # the condition as text
    class_fraction: float  # the mean agreement with `present` over the class's training cases
    other_fraction: float  # the same over the other classes' cases
    class_case_count: int  # the denominator of `class_fraction`; 0 if that is estimated from predicted scores
    other_case_count: int  # the same for `other_fraction`
    mean_grades: tuple[str, str] | None  # for a graded concept: in the class and in the others, in its own units
    covariate_condition: str | None  # for a covariate indicator: the indicator, or its negation if not `present`

    def to_dict(self) -> dict[str, Any]:
        record = {
            "concept": self.concept,
            "present": self.present,
            "weight": self.weight,
            "share": self.class_fraction,
            "others": self.other_fraction,
            "annotated": self.class_case_count,
            "others_annotated": self.other_case_count,
            "phrase": self.phrase,
        }
        if self.mean_grades is not None:
            record["grade"], record["others_grade"] = self.mean_grades
        if self.covariate_condition is not None:
            record["given"] = self.covariate_condition
        return record


@dataclass(frozen=True)
class RuleLine:
    """A rule's condition on one concept or covariate."""

    name: str
    phrase: str  # such as "streaks: irregular or regular", or "age over 60"
    weight: float  # the maximum that the line adds to the distance
    costs: Mapping[str, float]  # {value: the amount that it adds}
    class_frequency: Frequency  # of the condition, among the class's training cases
    other_frequency: Frequency
    flag: ReliabilityFlag | None

    @property
    def cost_breakdown(self) -> str:
        """The cost of each value as text. Empty if there are at most two distinct costs, which are 0 and `weight`."""
        values_by_cost: dict[str, list[str]] = {}
        for value, cost in sorted(self.costs.items(), key=lambda pair: pair[1]):
            values_by_cost.setdefault(f"{cost:.2f}", []).append(value)
        phrases = [f"{cost} for {', '.join(values)}" for cost, values in values_by_cost.items()]
        return f"adds {'; '.join(phrases)}" if len(phrases) > 2 else ""

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "phrase": self.phrase,
            "weight": self.weight,
            "costs": self.costs,
            "in_class": self.class_frequency.to_dict(),
            "in_others": self.other_frequency.to_dict(),
            "doubt": self.flag and self.flag.to_dict(),
        }


@dataclass(frozen=True)
class Rule:
    """One class's rule. It prints as a table of its lines.

    Attributes
    ----------
    label : str
        The class.
    cases : int
        The number of training cases of the class.
    lines : tuple of RuleLine
        One per concept or covariate, in descending order of weight.
    omitted_lines : int
        The number of further lines in the full rule. None has a greater weight than any of `lines`.
    start : float
        The distance of a case to which every line adds 0.
    against : str or None
        The other class of a two-class model. The lines then describe the difference between the two distances.
    limit : float or None
        For a two-class model, `label` is the predicted class while the sum of the lines is below this threshold.
    mirror_of : str or None
        The other class of a two-class model, if that class's rule is the one displayed for both.
    checklist : ChecklistSummary or None
        A checklist head's points and threshold, which all classes share. The rule then prints as the checklist.
    scale : GradeRule or None
        The rule for the whole scale, if ordered grades share one. The rule then prints as that.
    residual_note : str or None
        If the model has a residual, a sentence on its part in the decisions, which the lines do not explain.
    items, omitted, offset
        The same rule per head input: the items of greatest weight, the number of further items, and the constant term
        of the distance.
    """

    label: str
    cases: int
    offset: float
    items: tuple[RuleItem, ...]
    omitted: int
    lines: tuple[RuleLine, ...]
    omitted_lines: int
    start: float
    against: str | None
    limit: float | None
    mirror_of: str | None
    checklist: ChecklistSummary | None
    residual_note: str | None
    scale: "GradeRule | None" = None

    @property
    def title(self) -> str:
        return self.label if self.against is None else f"{self.label} against {self.against}"

    @property
    def subtitle(self) -> str:
        sample_size = format_count(self.cases, "training case")
        if self.against is not None:
            return f"{sample_size} of {self.label}"
        return f"{sample_size}, starts {self.start:.2f} away" if abs(self.start) >= 0.005 else sample_size

    @property
    def column_titles(self) -> tuple[str, str, str]:
        """The titles of the condition column and of the two frequency columns."""
        return f"speaks for {self.label}", f"in {self.label}", f"in {self.against or 'the other classes'}"

    def to_dict(self) -> dict[str, Any]:
        """Return the rule as JSON-serializable types."""
        return {
            "label": self.label,
            "cases": self.cases,
            "offset": self.offset,
            "items": [item.to_dict() for item in self.items],
            "omitted": self.omitted,
            "lines": [line.to_dict() for line in self.lines],
            "omitted_lines": self.omitted_lines,
            "start": self.start,
            "against": self.against,
            "limit": self.limit,
            "mirror_of": self.mirror_of,
            "checklist": self.checklist and self.checklist.to_dict(),
            **({"residual_note": self.residual_note} if self.residual_note else {}),
            **({"scale": self.scale.to_dict()} if self.scale else {}),
        }

    def get_flags(self) -> list[tuple[str, ReliabilityFlag | None]]:
        """Return (name, reliability flag) for each displayed line."""
        return [(line.name, line.flag) for line in (self.checklist or self.scale or self).lines]

    def format_endnotes(self) -> list[str]:
        """Return the notes below the table: the number of omitted lines, and the two-class decision threshold."""
        notes = []
        if self.omitted_lines:
            weight_bound = f", of weight {self.lines[-1].weight:.2f} or less" if self.lines else ""
            notes.append(f"And {format_count(self.omitted_lines, 'more line')}{weight_bound}.")
        elif not self.lines:
            return ["No concept speaks for or against it."]
        if self.limit is not None:
            terms = "all the lines and the residual" if self.residual_note else "all the lines"
            condition = f"While {terms} add less than {self.limit:.2f}"
            notes.append(f"{condition}, {self.label} is the nearer class; otherwise {self.against} is.")
        return notes

    def format_table(self, show_costs: bool = False) -> str:
        """Format the rule as a text table. `show_costs` adds a column with the cost of each value."""
        if self.checklist:
            return self.checklist.format_table()
        if self.scale:
            return self.scale.format_table(show_costs)
        rows = [["weight", *self.column_titles, ""]]
        for line in self.lines:
            frequencies = [str(line.class_frequency), str(line.other_frequency)]
            costs = line.cost_breakdown if show_costs else ""
            rows.append([f"{line.weight:.2f}", append_flag(line.phrase, line.flag), *frequencies, costs])
        table = align_columns(rows) if self.lines else []
        return "\n".join([f"{self.title} ({self.subtitle})", *table, *(f"  {note}" for note in self.format_endnotes())])

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.format_table(), self.residual_note, *format_flag_notes(self.get_flags())]))


@dataclass(frozen=True, kw_only=True)
class GradeRule(Rule):
    """The rule of a whole scale. Its `lines` raise the grade, from the lowest, `against`, to the highest, `label`."""

    points: GradePoints

    @property
    def title(self) -> str:
        return "What raises the grade"

    @property
    def subtitle(self) -> str:
        return format_count(self.cases, "training case")

    @property
    def column_titles(self) -> tuple[str, str, str]:
        return "finding", f"in {format_grade_name(self.label)}", f"in {format_grade_name(str(self.against))}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "highest": self.label,
            "lowest": self.against,
            "lines": [line.to_dict() for line in self.lines],
            "omitted_lines": self.omitted_lines,
            "ranges": self.points.to_dict(),
        }

    def format_endnotes(self) -> list[str]:
        return [*super().format_endnotes(), *self.points.format_ranges()]


class Rules(PrettyPrintMixin, dict[str, Rule]):
    """{class: Rule}. It prints as one table per class, or as a single table for a two-class model."""

    warnings: Sequence[str] = ()
    residual_note: str | None = None
    show_costs = False  # whether the tables include the cost of each value

    @property
    def introduction(self) -> str:
        rule = next(iter(self.values()))
        text = GRADE_INTRODUCTION if rule.scale else CHECKLIST_INTRODUCTION if rule.checklist else RULES_INTRODUCTION
        return f"{text} {self.residual_note}" if self.residual_note else text

    def get_distinct_rules(self) -> list[Rule]:
        """Return the rules to display: two classes share one rule, and all share a checklist or a scale."""
        rules = [rule for rule in self.values() if rule.mirror_of is None]
        if rules[0].scale:
            return [rules[0].scale]
        return rules[:1] if rules[0].checklist else rules

    def format_notes(self) -> list[str]:
        """Return the footnotes for the reliability flags of the displayed rules."""
        return format_flag_notes(pair for rule in self.get_distinct_rules() for pair in rule.get_flags())

    def __repr__(self) -> str:
        tables = [rule.format_table(self.show_costs) for rule in self.get_distinct_rules()]
        return "\n\n".join(filter(None, [self.introduction, *self.warnings, *tables, "\n".join(self.format_notes())]))


def build_rules(model: SecondStage, max_lines: int | None = DEFAULT_MAX_LINES) -> Rules:
    """Build the rule of every class or label of `model`, with at most `max_lines` lines each, or all lines for None."""
    if isinstance(model, CalibratedModel) and model.label_names:
        rules = Rules({name: build_rule(target, name, max_lines) for name, target in model.targets.items()})
        rules.warnings = collect_target_texts(model, lambda target: get_rule_warnings(target.head, target.classes))
    else:
        rules = Rules({rule.label: rule for rule in _iter_rules(model, list(range(len(model.classes))), max_lines)})
        rules.warnings = get_rule_warnings(model.head, model.classes, np.flatnonzero(model.class_sizes == 0).tolist())
    rules.residual_note = describe_model_residual(model)
    rules.show_costs = max_lines is None
    return rules


def build_rule(model: SecondStage, class_name: str, max_lines: int | None = DEFAULT_MAX_LINES) -> Rule:
    """Build the rule of `class_name`, with at most `max_lines` lines, or all lines for None."""
    return next(_iter_rules(model, [model.classes.index(class_name)], max_lines))


def _iter_rules(model: SecondStage, labels: list[int], max_lines: int | None) -> Iterator[Rule]:
    """Yield the rule of each of `labels`. Ranking is vectorized over classes; only displayed lines are formatted."""
    frequencies = model.concept_frequencies
    linear_heads = [(label, model.head.linearize_at(frequencies.in_class[label])) for label in labels]
    variables = build_variables(model.schema, model.covariate_indicators)
    coefficients = np.stack([head.coefficients[label] for label, head in linear_heads])
    weights, min_sums = compute_variable_weights(variables, coefficients)
    min_distances = min_sums + [head.intercepts[label] for label, head in linear_heads]
    is_binary = len(model.classes) == 2
    if is_binary:
        # Only the difference of the two distances matters. Halving it preserves the weights of complementary rules.
        coefficients = (coefficients - [head.coefficients[1 - label] for label, head in linear_heads]) / 2
        weights, min_sums = compute_variable_weights(variables, coefficients)
    cost_differences = coefficients * (frequencies.out_of_class - frequencies.in_class)[labels]
    separations = np.add.reduceat(cost_differences, [variable.span.start for variable in variables], axis=1)
    flags = get_reliability_flags(model)
    checklist = (
        build_checklist_summary(model) if isinstance(model, CalibratedModel) and model.head.point_scale else None
    )
    scale = _build_grade_rule(model, max_lines, flags) if model.head.grade_scale else None
    for row, (label, head) in enumerate(linear_heads):
        ranking = np.lexsort((-separations[row], -weights[row]))[: np.count_nonzero(weights[row])]
        terms, _ = split_into_terms([variables[index] for index in ranking[:max_lines]], coefficients[row], 0)
        items, omitted_item_count = _build_items(model, head, label, max_lines)
        samples = [
            (frequencies.in_class[label], frequencies.in_class_counts[label]),
            (frequencies.out_of_class[label], frequencies.out_of_class_counts[label]),
        ]
        other_class = threshold = None
        if is_binary:
            other_class = model.classes[1 - label]
            threshold = float((head.intercepts[1 - label] - head.intercepts[label]) / 2 - min_sums[row])
        yield Rule(
            label=model.classes[label],
            cases=int(model.class_sizes[label]),
            offset=float(head.offsets[label]),
            items=items,
            omitted=omitted_item_count,
            lines=tuple(_build_line(term, term.preferred_levels, samples, flags) for term in terms),
            omitted_lines=len(ranking) - len(terms),
            start=float(min_distances[row]),
            against=other_class,
            limit=threshold,
            mirror_of=None if label == _get_displayed_class(model) else other_class,
            checklist=checklist,
            residual_note=describe_model_residual(model),
            scale=scale,
        )


def _build_grade_rule(model: SecondStage, max_lines: int | None, flags: Mapping[str, ReliabilityFlag]) -> GradeRule:
    points = GradePoints.from_model(model)
    lowest, highest = np.flatnonzero(model.class_sizes)[[0, -1]]
    frequencies = model.concept_frequencies
    samples = [(frequencies.in_class[grade], frequencies.in_class_counts[grade]) for grade in (highest, lowest)]
    lines = tuple(_build_line(term, term.costly_levels, samples, flags) for term in points.terms[:max_lines])
    return GradeRule(
        label=model.classes[highest],
        against=model.classes[lowest],
        cases=int(model.class_sizes.sum()),
        lines=lines,
        omitted_lines=len(points.terms) - len(lines),
        points=points,
        offset=0,
        items=(),
        omitted=0,
        start=0,
        limit=None,
        mirror_of=None,
        checklist=None,
        residual_note=describe_model_residual(model),
    )


def _get_displayed_class(model: SecondStage) -> int:
    """Return the class whose rule a two-class model displays: a label's yes, the positive, or the rarer."""
    if isinstance(model, CalibratedModel) and model.label_probe:
        return YES
    if isinstance(model, CalibratedModel) and model.positive_classes:
        return model.classes.index(model.positive_classes[0])
    return int(model.class_sizes.argmin())


def _build_line(
    term: RuleTerm,
    levels: BoolArray,
    samples: Sequence[tuple[FloatArray, IntArray]],
    flags: Mapping[str, ReliabilityFlag],
) -> RuleLine:
    """Build the line whose condition is `levels`. `samples` has the (mean inputs, case counts) of its two columns."""
    variable = term.variable
    class_frequency, other_frequency = (Frequency.from_levels(variable, levels, *sample) for sample in samples)
    return RuleLine(
        name=variable.name,
        phrase=format_levels(variable, levels),
        weight=term.weight,
        costs=dict(zip(get_level_names(variable), term.costs.tolist(), strict=True)),
        class_frequency=class_frequency,
        other_frequency=other_frequency,
        flag=flags.get(variable.name),
    )


def _build_items(
    model: SecondStage, head: RuleHead, label: int, max_items: int | None
) -> tuple[tuple[RuleItem, ...], int]:
    """Return the `max_items` items of greatest weight, most discriminative first, and the number omitted."""
    schema = model.schema
    frequencies = model.concept_frequencies
    class_means = frequencies.in_class[label]
    other_means = frequencies.out_of_class[label]
    other_counts = frequencies.out_of_class_counts[label]
    weights = head.weights[label]
    is_present = head.prototypes[label] == 1
    class_fractions = np.where(is_present, class_means, 1 - class_means)
    other_fractions = np.where(is_present, other_means, 1 - other_means)
    separations = weights * (class_fractions - other_fractions)
    ranking = np.flatnonzero(weights > 0)
    ranking = ranking[np.argsort(-separations[ranking], kind="stable")]
    selected_indices = ranking[np.sort(np.argsort(-weights[ranking], kind="stable")[:max_items])].tolist()

    def build_item(index: int) -> RuleItem:
        present = bool(is_present[index])
        mean_grades = covariate_condition = None
        if index >= schema.score_count:
            covariate_condition = model.covariate_indicators.format_indicator(index - schema.score_count, present)
        elif (concept := schema.concepts[schema.concept_indices[index]]).range is not None:
            mean_grades = concept.format_grade(class_means[index]), concept.format_grade(other_means[index])
        return RuleItem(
            concept=model.input_names[index],
            present=present,
            weight=float(weights[index]),
            phrase=format_head_input(schema, model.covariate_indicators, index, present),
            class_fraction=float(class_fractions[index]),
            other_fraction=float(other_fractions[index]),
            class_case_count=int(frequencies.in_class_counts[label, index]),
            other_case_count=int(other_counts[index]),
            mean_grades=mean_grades,
            covariate_condition=covariate_condition,
        )

    return tuple(map(build_item, selected_indices)), len(ranking) - len(selected_indices)
