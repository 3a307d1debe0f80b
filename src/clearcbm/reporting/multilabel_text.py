"""Sentences about a multilabel model's guarantees, and about one of its cases."""

from typing import NamedTuple

from clearcbm.calibration.model import CalibratedModel
from clearcbm.calibration.prediction import Prediction
from clearcbm.data.schema import YES
from clearcbm.reporting.case import text as case_text
from clearcbm.reporting.completeness import predict_without_residual, uses_residual
from clearcbm.reporting.formatting import format_level
from clearcbm.reporting.phrases import format_probability
from clearcbm.reporting.referral import has_too_few_positives
from clearcbm.utils.errors import format_count, format_list

MAX_HEADLINE_LABELS = 5


class LabelRow(NamedTuple):
    """One label of a case, as text."""

    label: str
    probability: str
    probability_without_residual: str  # empty for a pure bottleneck
    label_set: str
    referral: str  # empty if the label is not referred for


LABEL_HEADER = LabelRow("label", "probability", "without residual", "set", "referred")


def describe_joint_coverage(model: CalibratedModel) -> str:
    """State the union bound on the probability that every label's set has its true value."""
    label_count = len(model.label_names)
    bound = round(1 - label_count * (1 - model.options.confidence), 6)
    if bound <= 0:
        return f"Nothing is guaranteed for all {label_count} sets together: a higher --confidence would give a bound."
    return f"For all {format_count(label_count, 'set')} together, the lower bound is {format_level(bound)}."


def format_label_headlines(case: Prediction) -> list[str]:
    """Return the referral decision, if the model makes one, and then the labels whose sets have yes."""
    if case.abstain:
        no_answer = case_text.format_prediction_headline(_find_abstaining_target(case))
        return ["Refer: the model cannot judge this image.", no_answer] if case.refer else [no_answer]
    targets = case.targets
    labels = [target.calibrated_model.classes[YES] for target in case.split_targets()]
    labels_by_verdict = {
        "Predicted": [name for name in labels if targets[name]["label_set"] == ["yes"]],
        "Undecided": [name for name in labels if len(targets[name]["label_set"]) != 1],
    }
    verdicts = [
        f"{verdict}: {format_list(names, MAX_HEADLINE_LABELS)}."
        for verdict, names in labels_by_verdict.items()
        if names
    ]
    prediction = " ".join(verdicts) or "No label is predicted."
    if case.refer is None:
        return [prediction]
    if referred_labels := [name for name in labels if targets[name]["refer"]]:
        return [f"Refer for {format_list(referred_labels, MAX_HEADLINE_LABELS)}.", prediction]
    return [f"Not referred for {format_list(case.calibrated_model.positive_classes, MAX_HEADLINE_LABELS)}.", prediction]


def _build_label_rows(case: Prediction) -> list[LabelRow]:
    """Return a row for each label of `case`, referred ones first. An abstention has none, nor has a one-class model."""
    if case.abstain or not case.calibrated_model.label_names:
        return []
    targets = case.targets
    bottleneck_probabilities = (
        predict_without_residual(case).probabilities if uses_residual(case.calibrated_model) else {}
    )
    rows = []
    for target in case.split_targets():
        name = target.calibrated_model.classes[YES]
        label_set = " or ".join(sorted(targets[name]["label_set"], reverse=True)) or "no answer"
        probability = format_probability(target.probabilities[name])
        without_residual = format_probability(bottleneck_probabilities[name]) if bottleneck_probabilities else ""
        rows.append(LabelRow(name, probability, without_residual, label_set, _format_referral(target)))
    return rows


def build_case_label_table(case: Prediction) -> list[tuple[str, ...]]:
    """Return a header and the rows of the labels, without the columns that are empty."""
    columns = zip(LABEL_HEADER, *_build_label_rows(case), strict=True)
    return list(zip(*(column for column in columns if any(column[1:])), strict=True))


def describe_labels(case: Prediction) -> list[str]:
    """Return the content of `build_case_label_table` as one sentence for each label, for a figure."""
    return [
        f"{row.label}: "
        + "; ".join(f"{title} {cell}" for title, cell in zip(LABEL_HEADER[1:], row[1:], strict=True) if cell)
        + "."
        for row in _build_label_rows(case)
    ]


def format_label_guarantee(case: Prediction, is_shifted: bool = False) -> str:
    """State what is guaranteed for the sets and referrals of `case`, or why nothing is."""
    model = case.calibrated_model
    if case.abstain or is_shifted:
        target = _find_abstaining_target(case) if case.abstain else case.split_targets()[0]
        return case_text.format_coverage_guarantee(target, is_shifted)
    targets = {name: case.select_target(name) for name in model.label_names}
    if names := [name for name, target in targets.items() if not target.guaranteed]:
        sentences = [f"For {format_list(names)}: {case_text.format_coverage_guarantee(targets[names[0]])}"]
    else:
        answered_targets = [target for target in targets.values() if not target.abstain]
        target = max(answered_targets, key=lambda target: len(target.influential_edits))
        sentences = [f"For each label alone: {case_text.format_coverage_guarantee(target)}"]
    if any(target.refer is False for target in targets.values()):
        sentences.append("A label that is not referred is not ruled out.")
    return " ".join(sentences)


def _find_abstaining_target(case: Prediction) -> Prediction:
    return next(target for target in case.split_targets() if target.abstain)


def _format_referral(target: Prediction) -> str:
    model = target.calibrated_model
    referral = model.decision_rule.referral
    thresholds = target.require_batch().referral_thresholds
    if referral is None or thresholds is None:
        return ""
    if has_too_few_positives(referral):
        return "always (too few calibration cases)"
    decision = "yes" if target.refer else "no"
    if model.site_correction:  # the threshold is on the uncorrected probability, which is not shown
        return decision
    return f"{decision} (threshold {format_probability(float(thresholds[target.row]))})"
