"""The decomposition of one distance as text, JSON and a plot."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from typing import TYPE_CHECKING, Any

from clearcbm.data.schema import Concept
from clearcbm.explain.contributions import Decomposition, RuleTerm, is_absence
from clearcbm.reporting.completeness import RESIDUAL_DEFINITION
from clearcbm.reporting.contributions import (
    Contribution,
    ContributionKind,
    ContributionTable,
    format_intervention,
    format_observation,
    format_table_notes,
)
from clearcbm.reporting.model.checklist import build_points_table
from clearcbm.reporting.model.grade_scale import GradePoints
from clearcbm.reporting.phrases import format_levels, get_level_names
from clearcbm.reporting.reliability import ReliabilityFlag, get_reliability_flags
from clearcbm.utils.errors import format_count

if TYPE_CHECKING:
    from clearcbm.reporting.plotting import Plot

MAX_TEXT_ROWS = 8
SATISFIED_RANK_WEIGHT = 0.25  # rows are selected by `amount + SATISFIED_RANK_WEIGHT * satisfied_weight`


class Explanation(Decomposition):
    """A case's distance to one class, as additive contributions. It prints as a table, or as a plot in a notebook.

    Attributes
    ----------
    label : str
        The class.
    distance : float
    parts : dict
        The contribution of each concept score, covariate indicator and intervention, any residual, and the class
        offset. They sum exactly to `distance`.
    residual : float or None
        The part of `distance` that bypasses the concepts. None if the model has no residual.
    readings : tuple
        For each intervention that the head treats as evidence: its `concept` and `value`, the prediction `suggested`
        by the image, and its `change` to the distance.

    Examples
    --------
    >>> explanation = case.explain("melanoma")
    >>> max(explanation.parts, key=explanation.parts.get)
    >>> explanation.plot().savefig("case.png")
    """

    def plot(self, most: int = 20) -> "Plot":
        """Return a Matplotlib figure with bars for at most `most` concepts, as in Fig. 2 of the CLPC paper."""
        from clearcbm.reporting.case.plots import plot_contributions

        return plot_contributions(self.build_contribution_table(most))

    def to_dict(self) -> dict[str, Any]:
        """Return the explanation as JSON-serializable types."""
        return {
            "label": self.label,
            "distance": self.distance,
            "offset": self.offset,
            "parts": self.parts,
            "readings": [intervention._asdict() for intervention in self.readings],
            "lines": [contribution.to_dict() for contribution in self.build_contribution_table().contributions],
        }

    def build_contribution_table(self, max_rows: int | None = None) -> ContributionTable:
        """Tabulate the distance: at most `max_rows` concepts and covariates, the constant term, and the interventions.

        For a head with a point or grade scale, tabulate the points instead, which determine every distance.
        """
        if self.case and self.case.calibrated_model.head.point_scale:
            return build_points_table(self.case)
        if self.case and (scale := self.case.calibrated_model.head.grade_scale):
            total = self.from_prediction(self.case, 0, scale.total_head)
            return total._build_grade_table(GradePoints.from_model(self.case.calibrated_model), self.label, max_rows)
        terms, min_distance = self.compute_rule_terms()
        flags = get_reliability_flags(self.case.calibrated_model) if self.case else {}
        rows = [self._build_contribution(term, flags) for term in terms]
        rows.sort(key=lambda row: -row.amount - SATISFIED_RANK_WEIGHT * row.satisfied_weight)
        rows = _truncate_contributions(rows, max_rows, "other line")
        if self.residual:
            rows.insert(0, Contribution("residual", self.residual, f"residual: {RESIDUAL_DEFINITION}"))
        if abs(min_distance) > 1e-9:
            is_local = self.case is not None and self.case.calibrated_model.head.linear_rules is None
            description = f"(where the class starts{', near this case' if is_local else ''})"
            rows.append(Contribution("start", min_distance, description))
        rows += _truncate_contributions(self._build_intervention_contributions(), max_rows, "other reading")
        title = f"Distance to the rule for {self.label}: {self.distance:.2f}"
        return ContributionTable(title, "the rule asks for", tuple(rows), self.distance, "distance")

    def __repr__(self) -> str:
        table = self.build_contribution_table(MAX_TEXT_ROWS)
        return "\n".join([str(table), *format_table_notes([table])])

    def _repr_png_(self) -> bytes:
        return self.plot().render("png")

    def _build_grade_table(self, points: GradePoints, grade: str, max_rows: int | None) -> ContributionTable:
        """Tabulate the `points` of a case, from the explanation of its grade scale's total."""
        flags = get_reliability_flags(self.case.calibrated_model) if self.case else {}
        rows = [
            replace(
                self._build_contribution(term, flags),
                kind="points",
                condition=f"up to {term.weight:.2f} for {format_levels(term.variable, term.costly_levels)}",
                satisfied_weight=0,
            )
            for term in points.terms
        ]
        rows = _truncate_contributions(sorted(rows, key=lambda row: -row.amount), max_rows, "other line")
        rows += _truncate_contributions(self._build_intervention_contributions(), max_rows, "other reading")
        total = sum(row.amount for row in rows)
        return ContributionTable(points.format_title(total, grade), "the rule gives", tuple(rows), total, "points")

    def _build_contribution(self, term: RuleTerm, flags: Mapping[str, ReliabilityFlag]) -> Contribution:
        variable = term.variable
        observation, is_from_image = format_observation(variable, self.scores, self.case)
        cost = term.compute_cost(self.scores)
        is_unsatisfied_covariate = not isinstance(variable.source, Concept) and cost >= term.weight / 2
        return Contribution(
            kind="unwanted" if _requires_absence(term) else "missing",
            amount=cost,
            observation=observation,
            condition=format_levels(variable, term.preferred_levels),
            satisfied_weight=0 if is_unsatisfied_covariate else term.weight - cost,
            concept=variable.name,
            flag=flags.get(variable.name) if is_from_image else None,
        )

    def _build_intervention_contributions(self) -> list[Contribution]:
        """Return one contribution per intervention, in descending order of magnitude."""
        if self.case is None:
            return []
        schema = self.case.calibrated_model.schema
        rows = []
        for intervention in sorted(self.readings, key=lambda intervention: -abs(intervention.change)):
            concept = schema.concepts[schema.get_index(intervention.concept)]
            text = f"{format_intervention(concept, intervention.value)} (the image suggested {intervention.suggested})"
            rows.append(Contribution("reading", intervention.change, text, concept=concept.name))
        return rows


def _requires_absence(term: RuleTerm) -> bool:
    """Return whether `term` prefers only values that denote absence, or the low end of a graded concept."""
    variable = term.variable
    if variable.is_graded:
        return bool(term.preferred_levels[0])
    preferred_names = compress(get_level_names(variable), term.preferred_levels)
    return isinstance(variable.source, Concept) and all(map(is_absence, preferred_names))


def _truncate_contributions(ranked_rows: list[Contribution], max_rows: int | None, noun: str) -> list[Contribution]:
    """Reduce `ranked_rows` to `max_rows`: the leading rows sorted by magnitude, then one row that sums the rest."""
    retained_count = len(ranked_rows) if max_rows is None or len(ranked_rows) <= max_rows else max_rows - 1
    rows = sorted(ranked_rows[:retained_count], key=lambda row: -abs(row.amount))
    if remainder := ranked_rows[retained_count:]:
        kind: ContributionKind = "missing" if remainder[0].kind == "unwanted" else remainder[0].kind
        description = f"({format_count(len(remainder), noun)})"
        rows.append(Contribution(kind, sum(row.amount for row in remainder), description))
    return rows
