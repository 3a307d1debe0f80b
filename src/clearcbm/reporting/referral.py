"""Text about a model's referral rule: its thresholds, in risk or in checklist points, and its sensitivity guarantee."""

import math
from itertools import product

from clearcbm.calibration.model import CalibratedModel
from clearcbm.calibration.referral import DEFAULT_SENSITIVITY, PointsReferral, Referral
from clearcbm.metrics.schema import ReferralMetrics
from clearcbm.reporting.formatting import format_level
from clearcbm.reporting.phrases import format_positive_classes, format_probability
from clearcbm.utils.errors import format_count, format_list

FRACTIONAL_TOTAL_NOTE = "An item that is not read counts by the model's score for it, so a total need not be whole."


def floor_points(total: float) -> float:
    """Round `total` down to two decimals, so that a total just below the threshold does not print as reaching it."""
    return math.floor(round(total * 100, 6)) / 100


def format_points(total: float) -> str:
    points = floor_points(total)
    return f"{points:g} point" + ("" if points == 1 else "s")


def format_points_threshold(referral: PointsReferral) -> str:
    return f"Refer at {format_points(referral.threshold)} or more"


def format_thresholds(metrics: ReferralMetrics) -> str:
    """Format the range of the referral thresholds that were applied to the rows behind `metrics`."""
    format_value = format_points if metrics["threshold_scale"] == "points" else format_probability
    return _format_range(format_value(metrics["min_threshold"]), format_value(metrics["max_threshold"]))


def has_too_few_positives(referral: Referral) -> bool:
    """Return whether `referral` refers every case, because its sensitivity needs more positive calibration cases."""
    return referral.positive_count < referral.min_positive_count


def format_too_few_positives(model: CalibratedModel) -> str:
    """State that `model` refers every case, how many positive calibration cases it needs, and how to fix that."""
    referral = model.decision_rule.referral
    assert referral is not None
    remedy = "Add such cases"
    if not model.decision_rule.cross_validated:
        remedy += " to the val rows, fit with --folds 5"
    return (
        f"Every case is referred: a sensitivity of {format_level(referral.sensitivity)} needs "
        f"{referral.min_positive_count:,} calibration cases of {format_positive_classes(model)}, "
        f"and there are {referral.positive_count:,}. {remedy}, or lower --sensitivity."
    )


def format_referral_guarantee(model: CalibratedModel, risk_threshold: float) -> str:
    """State `risk_threshold`, or a checklist's points threshold, and the sensitivity that it guarantees."""
    referral = model.decision_rule.referral
    assert referral is not None
    if isinstance(referral, PointsReferral):
        return format_checklist_guarantee(model, referral)
    scale = "a risk" if model.site_correction is None else "a risk, before the site's correction,"
    rule = f"Cases are referred from {scale} of {format_probability(risk_threshold)}"
    return _append_sensitivity_guarantee(model, rule)


def format_checklist_guarantee(model: CalibratedModel, referral: PointsReferral) -> str:
    """State the points threshold of `referral`, and its guaranteed sensitivity if it was calibrated for one."""
    rule = format_points_threshold(referral)
    if referral.threshold <= referral.min_total:
        rule += ", which is every case"
    if not referral.targets_sensitivity:
        referred_count, positive_count = referral.count_referred_positives()
        return (
            f"{rule}. That threshold was supplied, so no sensitivity is promised. With no item read, "
            f"{referred_count:,} of {format_count(positive_count, f'calibration {model.row_noun}')} of "
            f"{format_positive_classes(model)} reach it."
        )
    condition = ", with no item read"
    max_count = referral.max_intervention_count
    if max_count > 0 and referral.is_calibrated(max_count, has_missing=False):
        condition += " or with every one"
    return _append_sensitivity_guarantee(model, rule, condition)


def describe_referral_rule(model: CalibratedModel) -> list[str]:
    """Describe the referral thresholds of `model`. Return no lines if it has no referral rule or refers every case."""
    if model.label_names:
        return _describe_label_referral(model)
    referral = model.decision_rule.referral
    if referral is None or has_too_few_positives(referral):
        return []
    guarantee = format_referral_guarantee(model, referral.get_risk_threshold())
    return [" ".join([guarantee, *_describe_other_thresholds(model, referral)])]


def _describe_label_referral(model: CalibratedModel) -> list[str]:
    if not model.positive_classes:
        return []
    level = format_level(model.options.sensitivity or DEFAULT_SENSITIVITY)
    names = format_positive_classes(model)
    rule = f"A case is referred if it reaches the threshold probability of {names}."
    if model.reference_target.decision_rule.cross_validated:
        return [f"{rule} Each such label should refer about {level} of the cases that have it."]
    return [f"{rule} On average, each such label refers at least {level} of the cases that have it."]


def _append_sensitivity_guarantee(model: CalibratedModel, rule: str, condition: str = "") -> str:
    """Complete the clause `rule` with the sensitivity that holds under `condition`."""
    target = _format_sensitivity_target(model)
    if model.decision_rule.cross_validated:
        return (
            f"{rule}, so that about {target} should be referred{condition}. "
            "That is measured by cross-validation, not proved."
        )
    return (
        f"{rule}, so that on average at least {target} are referred{condition}, if they are like the calibration ones."
    )


def _format_sensitivity_target(model: CalibratedModel) -> str:
    """Return a phrase such as "95% of melanoma cases", with the per-class target for several positive classes."""
    referral = model.decision_rule.referral
    assert referral is not None
    positive_classes = model.positive_classes
    target = f"{format_level(referral.sensitivity)} of {format_positive_classes(model)} cases"
    if len(positive_classes) == 1:
        return target
    if len(referral.classes_without_threshold) == len(positive_classes):
        return f"{target} together"
    rare_classes = format_list(model.classes[label] for label in referral.classes_without_threshold)
    noun = "grade" if model.task.is_ordered else "class"
    exceptions = f" but {rare_classes}" if rare_classes else ""
    return f"{target} together, and {format_level(referral.class_sensitivity)} of each {noun}{exceptions},"


def _describe_other_thresholds(model: CalibratedModel, referral: Referral) -> list[str]:
    """State the thresholds after interventions and with a missing covariate, where they differ from the default."""
    missingness = (False, True) if model.covariate_indicators.items else (False,)
    strata = product(range(1, int(model.influential_concepts.sum()) + 1), missingness)
    thresholds = {
        "with a missing covariate": [referral.get_risk_threshold(0, has_missing) for has_missing in missingness[1:]],
        "after concept interventions": [referral.get_risk_threshold(*stratum) for stratum in strata],
    }
    phrases = [
        f"{_format_range(format_probability(min(values)), format_probability(max(values)))} {condition}"
        for condition, values in thresholds.items()
        if set(values) - {referral.get_risk_threshold()}
    ]
    return [f"The threshold is instead {', and '.join(phrases)}."] if phrases else []


def _format_range(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"
