"""The JSON payload of the queue: an entry for each case, and their order."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clearcbm.api.case import Case
from clearcbm.data.images.regions import format_region
from clearcbm.data.schema import YES
from clearcbm.data.text import escape_surrogates
from clearcbm.server.event_store import LABEL_FIELD, RequestContext, Review, get_label_field
from clearcbm.server.field_schema import LABEL_VALUES, UNKNOWN_VALUE, to_cell
from clearcbm.server.queue import ReviewQueue
from clearcbm.server.service import ReviewService

STATE_ORDER = ("abstained", "ambiguous", "unreadable", "clear")
HIDDEN_STATE = "hidden"  # the case has no prediction, or the reader is blinded
EMPTY_REVIEW = Review()
NO_LABEL_TEXT = "no label"


@dataclass(slots=True)
class QueueEntry:
    """One case in the queue. The prediction fields reflect the saved interventions, and are null in a blind read.

    For a multilabel model, `label`, `table_label` and `decision` list the labels that are yes, `probability` is that of
    the least certain label, and `risk` the highest of a label that the case is referred for.
    """

    # The field names are the JSON keys of /api/cases.
    id: str
    image: str
    region: str | None  # a box, or a mask's filename
    case: str | None = None  # its cell in the column of case ids
    state: str = HIDDEN_STATE
    label: str | None = None
    nearest: str | None = None
    probability: float = 0
    risk: float | None = None
    refer: bool | None = None  # None if the model has no positive classes
    table_label: str | None = None
    decision: str | None = None
    edited: bool = False
    finished: bool = False  # a reader marked the annotation as finished
    table_differs: bool = False  # the predicted class, or a predicted label, is not the table's
    decision_differs: bool = False  # the same for the readers' decision
    conflict: bool = False  # readers disagree on a field
    unconfirmed: bool = False  # the readers' value differs from the table's, and no replacement is confirmed


def build_queue_payload(service: ReviewService, context: RequestContext) -> list[QueueEntry]:
    """Return all entries, referred and uncertain cases first. The order ignores interventions, so it is stable."""
    with service.lock:
        reviews = service.get_reviews()
        case_ids = list(service.entries)
        if context.is_blind:
            case_ids.sort()  # pseudorandom: the model's order or the table's could reveal the class
        elif isinstance(service, ReviewQueue):
            case_ids.sort(key=lambda case_id: _compute_sort_key(service.cases[case_id]))
        return [
            build_queue_entry(service, case_id, reviews.get(service.entries[case_id].content_id, EMPTY_REVIEW), context)
            for case_id in case_ids
        ]


def build_queue_entry(
    service: ReviewService, case_id: str, review: Review, context: RequestContext, corrected_case: Case | None = None
) -> QueueEntry:
    """Return the entry of `case_id`. Pass `corrected_case` to avoid applying the interventions again."""
    case_entry = service.entries[case_id]
    content_id = case_entry.content_id
    region = format_region(case_entry.source)
    is_blind = review.is_blind_for(context)
    if is_blind:
        review = review.filter_by_reader(context.reader)
    entry = QueueEntry(
        id=case_id,
        image=case_entry.name,
        region=region and escape_surrogates(Path(region).name),
        case=case_entry.case_name,
        decision=review.decision or _format_label_values(review.label_decisions),
        edited=bool(review.interventions),
        finished=review.is_finished,
        conflict=bool(review.conflicts),
    )
    table_values = {
        field: next(iter(service.export_table.get_case_values(content_id, field)), "")
        for field in service.field_schema.decision_fields
    }
    if not is_blind:
        known_labels = {field.strip(): value for field, value in table_values.items() if field and value}
        entry.table_label = table_values.get(LABEL_FIELD) or _format_label_values(known_labels)
        entry.unconfirmed = any(
            get_unconfirmed_values(service, content_id, review, field) for field in review.agreed_values
        )
    if isinstance(service, ReviewQueue) and (not is_blind or service.cases[case_id].error):
        predicted_values = _set_prediction_fields(entry, corrected_case or service.get_corrected_case(case_id, review))
        entry.table_differs = _have_different_values(predicted_values, table_values)
        entry.decision_differs = _have_different_values(predicted_values, review.agreed_values)
    return entry


def get_unconfirmed_values(service: ReviewService, content_id: str, review: Review, field: str) -> list[str]:
    """Return the table's values of `field` that differ from the agreed value and have no confirmed replacement."""
    if not to_cell(field, review.agreed_values[field]):  # an unknown label contradicts nothing
        return []
    table = service.export_table
    replaceable_values = review.get_replaceable_values(field, table.get_export_timestamp(content_id))
    resolved_values = {review.agreed_values[field], *replaceable_values}
    return [value for value in table.get_case_values(content_id, field) if value not in resolved_values]


def _set_prediction_fields(entry: QueueEntry, case: Case) -> dict[str, str]:
    """Set the prediction fields of `entry`, and return the predicted values by field, or none after an abstention."""
    entry.state = _get_state(case)
    entry.probability = _get_max_probability(case)
    entry.refer = case.refer
    if case.batch is None:
        return {}
    if case.batch.targets:
        label_values = _get_predicted_values(case)
        entry.nearest = _format_label_values(label_values)
        values = {get_label_field(name): value for name, value in label_values.items()}
    else:
        entry.nearest = case.nearest
        values = {LABEL_FIELD: entry.nearest or ""}
    if entry.state == "abstained":
        return {}
    entry.label, entry.risk = entry.nearest, _get_risk(case)
    return values


def _have_different_values(predicted_values: Mapping[str, str], values: Mapping[str, str]) -> bool:
    """Return whether any of `values` is known, and differs from the predicted value of its field."""
    return any(to_cell(field, values.get(field, "")) not in ("", value) for field, value in predicted_values.items())


def _compute_sort_key(case: Case) -> tuple[bool, int, float]:
    """Order referrals first (those without a risk, then by decreasing risk), and other cases by STATE_ORDER."""
    state = _get_state(case)
    if not case.refer:
        return True, STATE_ORDER.index(state), _get_max_probability(case)
    risk = _get_risk(case)
    return False, risk is not None and state != "abstained", -(risk or 0)


def _get_risk(case: Case) -> float | None:
    return _get_highest_risk(case) if case.batch and case.batch.targets else case.risk


def _get_state(case: Case) -> str:
    if case.batch is None:
        return "unreadable"
    if case.abstain:
        return "abstained"
    return "clear" if np.all(case.batch.sets[case.row].sum(axis=-1) == 1) else "ambiguous"


def _get_max_probability(case: Case) -> float:
    return round(float(case.batch.probabilities[case.row].max(axis=-1).min()), 4) if case.batch else 0


def _format_label_values(values: Mapping[str, str]) -> str | None:
    """Summarize {label: yes, no or unknown} by the labels that are yes. Return None if `values` is empty."""
    if names := [name for name, value in values.items() if value == LABEL_VALUES[YES]]:
        return ", ".join(names)
    if not values:
        return None
    return UNKNOWN_VALUE if UNKNOWN_VALUE in values.values() else NO_LABEL_TEXT


def _get_predicted_values(case: Case) -> dict[str, str]:
    """Return {label: its more probable value}."""
    codes = case.require_batch().distances[case.row].argmin(axis=1)
    return {name: LABEL_VALUES[code] for name, code in zip(case.calibrated_model.label_names, codes, strict=True)}


def _get_highest_risk(case: Case) -> float | None:
    """Return the highest risk among the labels that `case` is referred for, or else among all positive labels."""
    referrals = [
        (bool(batch.refer[case.row]), float(batch.risk[case.row]))
        for batch in case.require_batch().targets
        if batch.refer is not None and batch.risk is not None
    ]
    return max(referrals)[1] if referrals else None
