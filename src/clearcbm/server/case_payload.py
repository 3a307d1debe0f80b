"""The JSON payload of one case. It holds every number shown, so the page does no model arithmetic."""

from collections.abc import Mapping

import numpy as np

from clearcbm.api.case import Case
from clearcbm.data.schema import YES
from clearcbm.data.text import find_name_index
from clearcbm.explain.counterfactuals import get_value_table
from clearcbm.reporting.case import text as case_text
from clearcbm.reporting.completeness import describe_case_residual
from clearcbm.reporting.contributions import LEGEND_LABELS, ContributionTable, format_signed
from clearcbm.reporting.fixed_views import format_swapped_views
from clearcbm.reporting.multilabel_text import format_label_guarantee, format_label_headlines
from clearcbm.reporting.phrases import format_percent, format_probability
from clearcbm.reporting.warnings import SHIFT_WARNING
from clearcbm.server.event_store import Event, RequestContext, Review
from clearcbm.server.field_schema import LABEL_VALUES, UNKNOWN_VALUE
from clearcbm.server.queue import ReviewQueue
from clearcbm.server.queue_payload import (
    build_queue_entry,
    get_unconfirmed_values,
)
from clearcbm.server.service import ReviewService

MIN_DISPLAYED_CLASSES = 3
MAX_DISPLAYED_CLASSES = 30
MAX_CONTRIBUTIONS = 10


def build_case_payload(
    service: ReviewService,
    case_id: str,
    context: RequestContext,
    contrast_class: str | None = None,
    what_if_interventions: Mapping[str, object] | None = None,
) -> dict[str, object]:
    """Return the payload of `case_id`, omitting whatever a blind read hides.

    The predicted class is compared with `contrast_class`, by default the second most probable class.
    `what_if_interventions` are unsaved, and affect only the prediction.
    """
    with service.lock:
        revision = service.revision
        review = service.get_review(case_id)
        case_entry = service.entries[case_id]
        is_blind = review.is_blind_for(context)
        visible_review = review.filter_by_reader(context.reader) if is_blind else review
        case = service.get_corrected_case(case_id, review) if isinstance(service, ReviewQueue) else None
        payload: dict[str, object] = {
            "entry": build_queue_entry(service, case_id, review, context, case),
            "revision": revision,
            "blind": is_blind,
            "has_image": service.backbone is not None,
            "uploaded": case_entry.is_upload,
            "held_out": service.export_table.get_held_out_split(case_entry.content_id),
            "has_splits": service.export_table.has_splits,
            "steps": len(visible_review.active_events),
            "seen": max((event.id for event in visible_review.events), default=0),
            "fields": _build_field_payloads(service, case_entry.content_id, visible_review, is_blind),
            "history": [_build_event_payload(event) for event in visible_review.events],
        }
    if isinstance(service, ReviewQueue) and case and (case.error or not is_blind):
        if what_if_interventions:
            case = case.correct(what_if_interventions)
        payload |= _build_prediction_payload(case, service.is_shifted, contrast_class)
    return payload


def list_instance_positions(case: Case) -> list[tuple[int, int]]:
    """Return the `source` and the `frame` of each instance of `case`, as in `DisplayImage`."""
    if case.instances is None:
        return [(0, 0)]
    return list(zip(case.instances.source_indices.tolist(), case.instances.frame_indices.tolist(), strict=True))


def _build_prediction_payload(case: Case, is_shifted: bool, contrast_class: str | None) -> dict[str, object]:
    payload: dict[str, object] = {"case": case.to_dict(), "shift": SHIFT_WARNING if is_shifted else None}
    if case.error:
        return payload
    build_target_payload = _build_multilabel_payload if case.calibrated_model.label_names else _build_class_payload
    return {
        **payload,
        **_build_instance_payload(case),
        **build_target_payload(case, is_shifted, contrast_class),
        "next_question": case.next_question(),
        "concepts": _build_concept_payloads(case),
    }


def _build_class_payload(case: Case, is_shifted: bool, contrast_class: str | None) -> dict[str, object]:
    return {
        "referral": case_text.format_referral_headline(case),
        "verdict": case_text.format_prediction_headline(case),
        "chances": _build_class_probability_payloads(case),
        "guarantee": case_text.format_coverage_guarantee(case, is_shifted),
        "residual_note": describe_case_residual(case),
        "idle_readings": case_text.format_unused_interventions(case),
        "referral_basis": case_text.format_referral_rationale(case, is_shifted),
        "preselected": _get_preselected_class(case),
        **_build_explanation_payload(case, contrast_class),
    }


def _build_multilabel_payload(case: Case, is_shifted: bool, explained_label: str | None) -> dict[str, object]:
    """Describe every label, and explain `explained_label`, by default the first of `Case.split_targets`."""
    target = case.split_targets()[0] if explained_label is None else case.select_target(explained_label)
    *referral, verdict = format_label_headlines(case)
    notes = [
        describe_case_residual(target),
        case_text.format_referral_rationale(target, is_shifted),
        case_text.format_unused_interventions(target),
    ]
    return {
        "referral": "".join(referral),
        "verdict": verdict,
        "labels": _build_label_payloads(case),
        "guarantee": format_label_guarantee(case, is_shifted),
        "explained_label": target.calibrated_model.classes[YES],
        "label_notes": " ".join(filter(None, notes)),
        **_build_explanation_payload(target, None),
    }


def _build_explanation_payload(case: Case, contrast_class: str | None) -> dict[str, object]:
    """Explain the predicted class of `case`, which has one target, against `contrast_class`."""
    predicted_class, contrast_class = _select_compared_classes(case, contrast_class)
    has_points = case.calibrated_model.head.has_shared_explanation
    explained_classes = [predicted_class] if has_points else [predicted_class, contrast_class]
    tables = [case.explain(label).build_contribution_table(MAX_CONTRIBUTIONS) for label in explained_classes]
    return {"against": contrast_class, "ledgers": [_build_contribution_payload(table) for table in tables]}


def _build_instance_payload(case: Case) -> dict[str, object]:
    """Return the positions of the unfamiliar instances, and of the one that raises each score most, if any does."""
    positions = list_instance_positions(case)
    if len(positions) == 1:
        return {}
    contributions = case.image_contributions()
    top_instances = case.find_top_instances()
    return {
        "drivers": {name: positions[index] for name, index in top_instances.items() if contributions[name][index] > 0},
        "swapped_views": format_swapped_views(case),
        "unfamiliar": [positions[instance] for instance in case.unfamiliar_instances],
    }


def _build_class_probability_payloads(case: Case) -> list[dict[str, object]]:
    """List the prediction set and the most probable classes. After an abstention they would mislead, so list none."""
    prediction_set = case.label_set
    if not prediction_set:
        return []
    probabilities = case_text.select_displayed_probabilities(case, MIN_DISPLAYED_CLASSES, prediction_set)
    return [
        {"label": label, "chance": format_probability(probability), "in_set": label in prediction_set}
        for label, probability in probabilities.items()
    ][:MAX_DISPLAYED_CLASSES]


def _get_preselected_class(case: Case) -> str | None:
    """Return the predicted label, unless it is negative for a referred case: one keystroke must not record that."""
    contradicts_referral = case.refer and case.label not in case.calibrated_model.positive_classes
    return None if contradicts_referral else case.label


def _select_compared_classes(case: Case, contrast_class: str | None) -> tuple[str, str]:
    """Return the predicted class and a different one: `contrast_class` if possible, or else the second nearest."""
    classes = case.calibrated_model.classes
    predicted_class, second_class = sorted(classes, key=case.distances.__getitem__)[:2]
    if contrast_class is not None:
        contrast_class = classes[find_name_index(contrast_class, classes, "class")]
    if contrast_class is None or contrast_class == predicted_class:
        return predicted_class, second_class
    return predicted_class, contrast_class


def _build_concept_payloads(case: Case) -> list[dict[str, object]]:
    """Return each concept's predicted value probabilities, before any intervention."""
    schema = case.calibrated_model.schema
    value_table = get_value_table(schema)
    all_probabilities = value_table.compute_probabilities(case.inputs[: schema.score_count])
    probabilities_by_concept = np.split(all_probabilities, value_table.starts[1:])
    return [
        {
            "chances": probabilities.tolist(),
            "percents": list(map(format_percent, probabilities)),
            "likeliest": int(probabilities.argmax()),
            "grade": concept.range and concept.format_grade(probabilities[-1]),
        }
        for concept, probabilities in zip(schema.concepts, probabilities_by_concept, strict=True)
    ]


def _build_contribution_payload(table: ContributionTable) -> dict[str, object]:
    lines = [
        {
            "kind": contribution.kind,
            "subject": contribution.observation,
            "asks": contribution.condition and f"{table.condition_heading} {contribution.condition}",
            "amount": contribution.amount,
            "signed": format_signed(contribution.amount),
            "met": contribution.satisfied_weight,
            "doubt": contribution.flag and contribution.flag.to_dict(),
        }
        for contribution in table.contributions
    ]
    return {"title": table.title, "lines": lines, "legend": {kind: LEGEND_LABELS[kind] for kind in table.kinds}}


def _build_field_payloads(
    service: ReviewService, content_id: str, review: Review, is_blind: bool
) -> list[dict[str, object]]:
    """Return the table's and the readers' values for the label, each concept and each covariate, in that order."""
    covariate_columns = {covariate.column for covariate in service.field_schema.covariates}
    payloads: list[dict[str, object]] = []
    for field in service.field_schema.fields:
        is_table_visible = field in covariate_columns or not is_blind
        is_comparable = is_table_visible and field in review.agreed_values
        reader_values = [
            {"id": event.id, "reader": event.context.reader, "value": event.values[field]}
            for event in review.effective_events.get(field, ())
        ]
        payloads.append(
            {
                "name": field,
                "table": service.export_table.get_case_values(content_id, field) if is_table_visible else [],
                "value": review.agreed_values.get(field),
                "claims": reader_values,
                "kept": get_unconfirmed_values(service, content_id, review, field) if is_comparable else [],
            }
        )
    return payloads


def _build_event_payload(event: Event) -> dict[str, object]:
    return {
        "id": event.id,
        "time": event.timestamp,
        "reader": event.context.reader,
        "blind": event.context.is_blind,
        "values": event.values,
        "replaces": event.replaced_values,
        "undone": bool(event.undo_timestamp),
    }


def _build_label_payloads(case: Case) -> list[dict[str, object]]:
    """Return each label's probability, set and referral, and the value that the page selects to begin with.

    That value is unknown unless the set has one value, and that is not no for a referred label: one keystroke must not
    record what the model leaves open.
    """
    payloads: list[dict[str, object]] = []
    for name, target in case.targets.items():
        values = [] if case.abstain else target["label_set"]
        is_settled = len(values) == 1 and (values[0] == LABEL_VALUES[YES] or not target["refer"])
        payloads.append(
            {
                "name": name,
                "probability": target["probability"] if values else None,
                "percent": format_probability(target["probability"] or 0) if values else None,
                "set": sorted(values, reverse=True),
                "refer": target["refer"],
                "preselected": values[0] if is_settled else UNKNOWN_VALUE,
            }
        )
    return payloads
