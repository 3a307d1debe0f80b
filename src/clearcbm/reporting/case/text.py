"""Sentences about one prediction, shared by the case report and the review server.

In each function, `is_shifted` is whether distribution shift was detected in the case's batch.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from clearcbm.calibration.prediction import Prediction
from clearcbm.calibration.referral import MAX_RISK_THRESHOLD, PointsReferral, Referral, compute_risk
from clearcbm.reporting.formatting import format_level
from clearcbm.reporting.phrases import (
    format_alternatives,
    format_grade_interval,
    format_grade_name,
    format_interventions,
    format_positive_classes,
    format_probability,
)
from clearcbm.reporting.referral import (
    FRACTIONAL_TOTAL_NOTE,
    format_checklist_guarantee,
    format_points,
    format_points_threshold,
    format_referral_guarantee,
    format_too_few_positives,
    has_too_few_positives,
)
from clearcbm.reporting.warnings import SHIFTED_CASE_WARNING, describe_ineffective_interventions
from clearcbm.utils.errors import format_count, format_list

MAX_HEADLINE_CLASSES = 4


def format_prediction_headline(case: Prediction) -> str:
    """Format the prediction set of `case`, or its abstention, as a headline."""
    label_set = case.label_set
    if not label_set:
        if case.calibrated_model.decision_rule.includes_predicted_class:
            subject = "an image of this case" if len(case.images) > 1 and case.unfamiliar_images else _get_subject(case)
            return f"No answer: {subject} is unlike the images that the model knows."
        return f"No answer: {_get_subject(case)} is far from every rule."
    if case.calibrated_model.task.is_ordered:
        return f"Possible grade: {format_grade_interval(label_set)}"
    if len(label_set) <= MAX_HEADLINE_CLASSES:
        return format_alternatives(label_set)
    return f"One of {len(label_set)} classes; {label_set[0]} is nearest."


def format_prediction_set(case: Prediction) -> str | None:
    """List the prediction set of `case`, or return None if the headline already lists it."""
    label_set = case.label_set
    return f"The set: {', '.join(label_set)}." if len(label_set) > MAX_HEADLINE_CLASSES else None


def select_displayed_probabilities(case: Prediction, top_count: int, classes: Collection[str] = ()) -> dict[str, float]:
    """Return {class: probability} for the `top_count` most probable classes and for `classes`, in display order."""
    model = case.calibrated_model
    probabilities = case.require_batch().probabilities[case.row]
    ranking = np.argsort(-probabilities, kind="stable")
    indices = ranking[[rank < top_count or model.classes[index] in classes for rank, index in enumerate(ranking)]]
    sorted_indices = model.task.sort_classes(indices, -probabilities[indices])
    return {model.classes[index]: float(probabilities[index]) for index in sorted_indices}


def format_top_probabilities(case: Prediction) -> str:
    top_classes = select_displayed_probabilities(case, MAX_HEADLINE_CLASSES).items()
    if case.calibrated_model.task.is_ordered:
        items = (f"{format_grade_name(name)}, {format_probability(value)}" for name, value in top_classes)
        return f"Probabilities: {'; '.join(items)}."
    return "Probabilities: " + ", ".join(f"{name} {format_probability(value)}" for name, value in top_classes) + "."


def format_coverage_guarantee(case: Prediction, is_shifted: bool = False) -> str:
    """State the coverage guarantee for the prediction set of `case`, or the reason that it does not apply."""
    if case.abstain:
        return "Judge it yourself: the model's scores for it may mean nothing."
    if is_shifted:
        return SHIFTED_CASE_WARNING
    decision_rule = case.calibrated_model.decision_rule
    intervention_count = len(case.influential_edits)
    claim = "the measured coverage" if decision_rule.cross_validated else "the guarantee"
    if _has_out_of_range_covariate(case):
        return f"A given number is far outside those that the model has seen, so {claim} does not apply. Check it."
    if not case.guaranteed and intervention_count:
        return f"Concepts were edited, and the model is not calibrated for that, so {claim} no longer applies."
    if not case.guaranteed:
        return f"A given column is blank, and this head is not calibrated for that, so {claim} does not apply."
    population = f"many cases{' of each class' if decision_rule.is_per_class else ''} like the calibration ones"
    if intervention_count:
        interventions = format_count(intervention_count, "reading")
        population += f", each with {interventions} as accurate as one reader's in the training table"
    confidence = format_level(decision_rule.confidence)
    guarantee = f"the set holds the true class at least {confidence} of the time"
    if decision_rule.cross_validated:
        guarantee = (
            f"the set should hold the true class about {confidence} of the time. "
            "That is measured by cross-validation, not proved"
        )
    rare_class_note = "" if decision_rule.is_per_class else " For a rare class it can be less."
    return f"Over {population}, {guarantee}.{rare_class_note}"


def format_covariates(case: Prediction) -> str | None:
    if not case.given:
        return None
    values = (f"{name} {'not given' if value is None else value}" for name, value in case.given.items())
    return f"Given: {', '.join(values)}."


def format_intervention_notice(case: Prediction) -> str | None:
    """List the interventions of `case` and state whether the model used them, or return None if it has none."""
    if not case.edited:
        return None
    interventions = format_interventions(case.calibrated_model.schema, case.edits)
    if not case.influential_edits:
        return f"Edited, but the model did not use the readings, so its answer ignores them ({interventions})."
    return f"Edited: this rests on readings as well as the image ({interventions})."


def format_unused_interventions(case: Prediction) -> str | None:
    """State which interventions cannot change the prediction, or return None if there are none."""
    model = case.calibrated_model
    if not model.influential_concepts.any():
        return describe_ineffective_interventions(model)
    unused_names = [name for name in case.edits if name not in case.influential_edits]
    return f"No rule gives weight to a reading of {format_list(unused_names)}." if unused_names else None


def format_referral_headline(case: Prediction) -> str | None:
    """Format the referral decision and the risk as a headline, or return None if the model has no positive class."""
    if case.refer is None:
        return None
    if case.abstain or case.risk is None:
        return f"Refer: the model cannot judge {_get_subject(case)}."
    reason = f"the risk of {format_positive_classes(case.calibrated_model)} is {format_probability(case.risk)}"
    if case.points is not None:
        reason = f"{format_points(case.points)}, and {reason}"
    return f"Refer: {reason}." if case.refer else f"Not referred: {reason}."


def format_referral_rationale(case: Prediction, is_shifted: bool = False) -> str | None:
    """State the threshold applied to `case` and its sensitivity guarantee, or return None if none was applied."""
    model = case.calibrated_model
    referral = model.decision_rule.referral
    if referral is None or case.abstain:
        return None
    if has_too_few_positives(referral):
        return format_too_few_positives(model)
    case = _select_referral_rule(case)
    model = case.calibrated_model
    referral = model.decision_rule.referral or referral
    if has_too_few_positives(referral):
        return "Too few positive calibration cases have these views, so every case with only these is referred."
    is_out_of_distribution = is_shifted or _has_out_of_range_covariate(case)
    if isinstance(referral, PointsReferral):
        sentences = _describe_points_threshold(case, referral, is_out_of_distribution)
    else:
        has_missing = bool(model.covariate_indicators.has_missing(case.require_batch().covariates[[case.row]])[0])
        if is_out_of_distribution or (has_missing and referral.worst_cases is None):
            return "No sensitivity is promised for this case, so do not rely on it to rule anything out."
        sentences = _describe_risk_threshold(case, referral, has_missing)
    if not case.refer:
        sentences.append(f"This does not rule out {format_positive_classes(model)}.")
    return " ".join(sentences)


def _select_referral_rule(case: Prediction) -> Prediction:
    """Return `case` with the decision rule of its views, if that rule set its referral threshold."""
    model, batch = case.calibrated_model, case.require_batch()
    if batch.view_mask is None or batch.referral_thresholds is None:
        return case
    rows = [case.row]
    for rule, _ in model.decision_rule.match_view_rules(batch.view_mask[rows]):
        view_model = replace(model, decision_rule=rule)
        concepts = batch.concept_predictions.select_rows(rows)
        view_batch = view_model.predict_from_concepts(concepts, batch.covariates[rows], batch.interventions[rows])
        if view_batch.referral_thresholds == batch.referral_thresholds[rows]:
            return replace(case, calibrated_model=view_model)
    return case


def _describe_risk_threshold(case: Prediction, referral: Referral, has_missing: bool) -> list[str]:
    """State the risk threshold of `case`, and explain any referral that the headline's risk does not account for."""
    model = case.calibrated_model
    intervention_count = len(case.influential_edits)
    threshold = referral.get_risk_threshold(intervention_count, has_missing)
    sentences = [format_referral_guarantee(model, threshold)]
    batch = case.require_batch()
    if model.site_correction is None:
        risk = float(compute_risk(batch.probabilities[case.row], referral.positive))
    else:
        probabilities = model.site_correction.compute_trained_probabilities(batch.distances[case.row])
        risk = float(compute_risk(probabilities, referral.positive))
        sentences.append(f"On that scale, this case's risk is {format_probability(risk)}.")
    if format_probability(risk) == format_probability(threshold):
        sentences.append(f"This case lies just {'above' if risk >= threshold else 'below'} the threshold.")
    if risk < threshold and case.nearest in model.positive_classes:
        sentences.append(f"It is referred because {case.nearest} is its nearest class.")
    if not referral.is_calibrated(intervention_count, has_missing):
        sentences.append("This model is not calibrated for readings, so they cannot clear a case that it would refer.")
    return sentences


def _describe_points_threshold(case: Prediction, referral: PointsReferral, is_out_of_distribution: bool) -> list[str]:
    """State a checklist's threshold, and whether its sensitivity guarantee applies to `case`."""
    model = case.calibrated_model
    has_missing = _has_missing_items(case)
    intervention_count = len(case.influential_edits)
    sentences = []
    if not case.refer and (case.risk or 0) >= MAX_RISK_THRESHOLD:
        positive_names = format_positive_classes(model)
        sentences.append(f"The threshold clears this case, but the model thinks {positive_names} likely.")
    if referral.targets_sensitivity and is_out_of_distribution:
        sentences.append(f"{format_points_threshold(referral)}. No sensitivity is promised for this case.")
    elif referral.targets_sensitivity and not referral.meets_sensitivity(intervention_count, has_missing):
        cause = "a given column is blank" if has_missing else "these items are read"
        sentences.append(f"{format_points_threshold(referral)}. No sensitivity is promised where {cause}.")
    else:
        sentences.append(format_checklist_guarantee(model, referral))
    is_fractional = case.points is not None and not case.points.is_integer()
    if is_fractional and intervention_count < model.influential_concepts.sum():
        sentences.append(FRACTIONAL_TOTAL_NOTE)
    return sentences


def _get_subject(case: Prediction) -> str:
    return "this case" if len(case.images) > 1 else "this image"


def _has_out_of_range_covariate(case: Prediction) -> bool:
    covariates = case.require_batch().covariates[[case.row]]
    return bool(case.calibrated_model.covariate_indicators.is_out_of_range(covariates)[0])


def _has_missing_items(case: Prediction) -> bool:
    """Return whether `case` lacks a covariate that the model's checklist uses."""
    model = case.calibrated_model
    scale = model.head.point_scale
    assert scale is not None
    is_used = scale.checklist.coefficients[model.schema.score_count :] != 0
    covariate_indices = model.covariate_indicators.covariate_indices[is_used]
    return bool(np.isnan(case.require_batch().covariates[case.row, covariate_indices]).any())
