"""A case's distance or points as a table of signed contributions, shared by the text output, pages and plots."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias

from clearcbm.calibration.prediction import Prediction
from clearcbm.data.covariates import Covariate
from clearcbm.data.schema import Concept
from clearcbm.explain.contributions import Variable
from clearcbm.reporting.formatting import align_columns
from clearcbm.reporting.phrases import format_concept_prediction, get_value_name, humanize_name
from clearcbm.reporting.reliability import ReliabilityFlag, append_flag, format_flag_notes
from clearcbm.utils.arrays import FloatArray

# These values are part of the JSON output.
ContributionKind: TypeAlias = Literal["missing", "unwanted", "start", "reading", "residual", "points"]

# {bar kind: legend label}. A "met" bar shows a contribution's `satisfied_weight`.
LEGEND_LABELS: dict[str, str] = {
    "met": "as far as it is met, which adds nothing",
    "missing": "as far as it is not met",
    "unwanted": "as far as something is there that should be absent",
    "start": "where the class starts",
    "reading": "what a reading changed",
    "residual": "the residual, which is not a concept",
    "points": "points",
}


@dataclass(frozen=True)
class Contribution:
    kind: ContributionKind
    amount: float  # added to the total
    observation: str  # the case's value, or a description of a term that has none
    condition: str = ""  # the rule's condition; displayed after `observation`, or it would be misread as a finding
    satisfied_weight: float = 0  # the line's weight minus `amount`
    concept: str = ""
    flag: ReliabilityFlag | None = None

    def to_dict(self) -> dict[str, object]:
        return {
            "kind": self.kind,
            "amount": self.amount,
            "subject": self.observation,
            "asks": self.condition,
            "met": self.satisfied_weight,
            "concept": self.concept,
            "doubt": self.flag and self.flag.to_dict(),
        }


@dataclass(frozen=True)
class ContributionTable:
    """Contributions that sum to `total`. It prints as a table."""

    title: str
    condition_heading: str
    contributions: tuple[Contribution, ...]
    total: float
    total_name: str  # "distance" or "points"

    @property
    def kinds(self) -> list[str]:
        """The kinds of bar that the table's plot has, in the order of `LEGEND_LABELS`."""
        kinds: set[str] = {row.kind for row in self.contributions}
        if any(row.satisfied_weight for row in self.contributions):
            kinds.add("met")
        return [kind for kind in LEGEND_LABELS if kind in kinds]

    @property
    def extent(self) -> tuple[float, float]:
        """The minimum and maximum end point of the bars, extended to include [0, 0.1]."""
        end_points = [row.amount + row.satisfied_weight for row in self.contributions]
        return min([0, *end_points]), max([0.1, *end_points])

    def map_text(self, transform: Callable[[str], str]) -> Self:
        """Return a copy with `transform` applied to each text that can contain a user-defined name."""
        contributions = tuple(
            replace(row, observation=transform(row.observation), condition=transform(row.condition))
            for row in self.contributions
        )
        return replace(self, title=transform(self.title), contributions=contributions)

    def __str__(self) -> str:
        rows = [
            (format_signed(row.amount), append_flag(row.observation, row.flag), row.condition)
            for row in self.contributions
        ]
        return "\n".join([self.title, *align_columns([("adds", "this case", self.condition_heading), *rows])])


def format_signed(amount: float) -> str:
    """Format `amount` with a sign and two decimals. An amount that rounds to zero has no sign."""
    return f"{amount:+.2f}" if abs(amount) >= 0.005 else "0.00"


def format_table_notes(tables: Iterable[ContributionTable]) -> list[str]:
    """Return the footnotes for the reliability flags in `tables`."""
    return format_flag_notes((row.concept, row.flag) for table in tables for row in table.contributions)


def format_observation(variable: Variable, inputs: FloatArray, case: Prediction | None) -> tuple[str, bool]:
    """Return the value of `variable` as text, and whether it was predicted from the image.

    `case` is None for a standalone head.
    """
    source = variable.source
    name = humanize_name(source.name)
    if isinstance(source, Covariate):
        value = case.given[source.name] if case else None
        return f"{name}: {'not given, so an average stands in' if value is None else humanize_name(str(value))}", False
    prediction = f"{name}: {format_concept_prediction(source, inputs[variable.span])}"
    if case is None or source.name not in case.edits:
        return prediction, True
    if case.calibrated_model.head.intervention_effects:
        return f"{prediction}, before the reading", True
    return format_intervention(source, case.edits[source.name]), False


def format_intervention(concept: Concept, value: str) -> str:
    return f"{humanize_name(concept.name)}: read as {get_value_name(concept, value)}"
