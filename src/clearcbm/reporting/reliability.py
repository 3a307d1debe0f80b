"""Flags on the concepts whose predicted scores are unreliable or could not be evaluated.

Every page and text output takes its flags from this module.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from clearcbm.calibration.model import CalibratedModel
from clearcbm.data.schema import Concept
from clearcbm.metrics.schema import ConceptMetrics, ReliabilityReason, ValueMetrics, is_determined_by_class
from clearcbm.models.model import SecondStage
from clearcbm.reporting.phrases import format_alternatives, get_value_names, humanize_name
from clearcbm.utils.errors import format_count, format_list

MAX_VALUES_IN_FLAG = 2  # more values than this are counted instead of listed
# In order of precedence, for a concept whose values have different reasons.
REASON_TEXTS: dict[ReliabilityReason, str] = {
    "no better than guessing": "It is not clearly better than guessing.",
    "follows the class": "It follows the diagnosis: among images of one class, it does not tell which have it.",
    "determined by the class": "The class determines it, so detecting it cannot be told from recognising the class.",
    "too few cases": "Too few held-out images have each of its values.",
    "no variation": "The held-out images do not differ in it.",
    "not annotated": "No held-out image is annotated for it.",
}


class ReliabilityFlag(NamedTuple):
    label: str  # shown next to the concept name: "unreliable" or "not judged", optionally "for" some values
    reason: str  # one or more sentences

    def to_dict(self) -> dict[str, str]:
        return {"mark": self.label, "reason": self.reason}


NOT_EVALUATED_FLAG = ReliabilityFlag("not judged", "The fit did not measure it. `clearcbm evaluate` does.")


def get_reliability_flags(model: SecondStage) -> dict[str, ReliabilityFlag]:
    """Return {concept name: flag} for the concepts of `model` that are not known to be reliable.

    A flag describes the concept predictor, so it does not apply to an intervention, and a standalone head has none.
    """
    if not isinstance(model, CalibratedModel):
        return {}
    concept_metrics = model.concept_metrics
    if concept_metrics is None:
        return dict.fromkeys(model.schema.names, NOT_EVALUATED_FLAG)
    return {
        concept.name: _build_flag(concept, concept_metrics[concept.name])
        for concept in model.schema.concepts
        if not concept_metrics[concept.name]["trusted"]
    }


def merge_concept_metrics(
    stored_metrics: Mapping[str, ConceptMetrics] | None, new_metrics: Mapping[str, ConceptMetrics]
) -> dict[str, ConceptMetrics]:
    """Return `new_metrics`, falling back to `stored_metrics` for each concept whose new result is inconclusive.

    Release 0.2.0 stored "trusted" for a concept that the class determines, so that result is not used as a fallback.
    """
    merged = dict(new_metrics)
    for name, metrics in new_metrics.items():
        if not stored_metrics or metrics["trusted"] is not None:
            continue
        if not (stored_metrics[name]["trusted"] and is_determined_by_class(metrics)):
            merged[name] = stored_metrics[name]
    return merged


def append_flag(text: str, flag: ReliabilityFlag | None) -> str:
    return f"{text} [{flag.label}]" if flag else text


def format_flag_notes(concept_flags: Iterable[tuple[str, ReliabilityFlag | None]]) -> list[str]:
    """Return one footnote per distinct flag in `concept_flags`, which holds (concept name, flag) pairs."""
    names_by_flag: dict[ReliabilityFlag, list[str]] = {}
    for name, flag in dict.fromkeys(concept_flags):
        if flag:
            names_by_flag.setdefault(flag, []).append(humanize_name(name))
    return [
        f"[{flag.label}] The model's score for {format_list(names)}. {flag.reason}"
        for flag, names in names_by_flag.items()
    ]


def _build_flag(concept: Concept, metrics: ConceptMetrics) -> ReliabilityFlag:
    """Build the flag of `concept`. If some of its values are reliable, the flag names the others."""
    status = metrics["verdict"]
    if "grades" in metrics:
        return ReliabilityFlag(status, REASON_TEXTS[metrics["grades"]["finding"]])
    metrics_by_value = dict(zip(get_value_names(concept), metrics["values"].values(), strict=True))
    reason = _format_reason(metrics_by_value)
    reliable = [name for name, value in metrics_by_value.items() if value["verdict"] == "trusted"]
    if concept.is_boolean or not reliable:
        return ReliabilityFlag(status, reason)
    flagged = [name for name, value in metrics_by_value.items() if value["positives"] and name not in reliable]
    scope = format_alternatives(flagged) if len(flagged) <= MAX_VALUES_IN_FLAG else format_count(len(flagged), "value")
    return ReliabilityFlag(f"{status} for {scope}", f"{reason} It does see {format_list(map(repr, reliable))}.")


def _format_reason(metrics_by_value: Mapping[str, ValueMetrics]) -> str:
    """List the values with low recall, or else state the reason of highest precedence in `REASON_TEXTS`."""
    low_recall_values = [
        f"{name!r} ({metrics['found']:,} of {metrics['positives']:,} found)"
        for name, metrics in metrics_by_value.items()
        if metrics["finding"] == "mostly missed"
    ]
    if low_recall_values:
        return f"It misses most held-out cases that are {format_list(low_recall_values)}."
    reasons = {metrics["finding"] for metrics in metrics_by_value.values()}
    return next(text for reason, text in REASON_TEXTS.items() if reason in reasons)
