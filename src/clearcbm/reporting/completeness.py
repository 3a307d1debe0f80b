"""Sentences about what the concepts do not explain: the loss to the linear probe, and the residual."""

from dataclasses import replace

import numpy as np

from clearcbm.calibration.model import CalibratedModel
from clearcbm.calibration.prediction import Prediction
from clearcbm.data.schema import YES
from clearcbm.metrics.schema import EvaluationMetrics
from clearcbm.models.model import SecondStage
from clearcbm.models.residual import attribute_decisions
from clearcbm.reporting.formatting import format_metric
from clearcbm.reporting.phrases import (
    format_class_alternatives,
    format_percent,
    format_positive_classes,
    format_probability,
)
from clearcbm.utils.errors import format_list

MAX_LISTED_CLASSES = 6
RESIDUAL_DEFINITION = "image evidence that bypasses the concepts"
ZERO_RESIDUAL_NOTE = "The residual is zero: on the training rows, the image gave no clear gain over the concept scores."


def list_second_stages(model: SecondStage) -> list[SecondStage]:
    """Return the targets of a calibrated model, or a standalone head alone."""
    return [*model.targets.values()] if isinstance(model, CalibratedModel) else [model]


def uses_residual(model: SecondStage) -> bool:
    return any(stage.residual is not None and not stage.residual.is_zero for stage in list_second_stages(model))


def format_probe_difference(metrics: EvaluationMetrics) -> str:
    """Format the model's top-1 accuracy minus the probe's, with its interval, in percentage points."""
    lower, upper = metrics["intervals"]["probe_difference"]
    return f"{100 * metrics['probe_difference']:+.1f} points ({100 * lower:+.1f} to {100 * upper:+.1f})"


def describe_concept_loss(metrics: EvaluationMetrics) -> list[str]:
    """Name the classes that lose accuracy to the probe, and the remedies. Empty unless the loss is significant."""
    if not (names := metrics.get("unseparated_classes")):
        return []
    return [
        f"The concept scores do not separate {format_list(names, MAX_LISTED_CLASSES)} from the other classes as well "
        "as the linear probe does: recover the loss with --residual, or look for a missing concept with "
        "'clearcbm discover'."
    ]


def describe_residual_metrics(metrics: EvaluationMetrics) -> list[str]:
    """State the residual's part in the evaluated decisions. Empty if it has none."""
    residual = metrics.get("residual")
    if not residual or not residual["decision_fraction"]:
        return []
    subject = "In the folds' models, the residual" if "folds" in metrics else "The residual"
    return [
        f"{subject} ({RESIDUAL_DEFINITION}) supplies {residual['decision_fraction']:.0%} of the decision margin on "
        f"average, and changes the predicted class in {residual['changed']:.1%} of cases. Without it, top-1 is "
        f"{format_metric('top1', residual['top1_without'])}."
    ]


def describe_model_residual(model: SecondStage) -> str | None:
    """State that the rules of `model` are not its whole decision, or return None if they are."""
    fractions = [
        f"{stage.residual.decision_fraction:.0%}" + ("" if stage is model else f" for {stage.classes[YES]}")
        for stage in list_second_stages(model)
        if stage.residual and not stage.residual.is_zero
    ]
    if not fractions:
        return None
    return (
        f"The rules are not the whole decision: each distance also has a residual, {RESIDUAL_DEFINITION}. "
        f"On the training cases, it supplies {', '.join(fractions)} of the decision margin on average."
    )


def describe_case_residual(case: Prediction) -> str | None:
    """State the residual's part in the predicted class and in the referral of `case`, or return None without one.

    Of several labels, that is the first of `Prediction.split_targets`.
    """
    if case.abstain:
        return None
    case = case.split_targets()[0]
    model = case.calibrated_model
    if not uses_residual(model):
        return None
    batch, rows = case.require_batch(), [case.row]
    assert batch.residuals is not None
    attribution = attribute_decisions(batch.distances[rows], batch.residuals[rows])
    predicted, alternative = (
        format_class_alternatives([name], model.task.is_ordered)
        for name in (str(case.nearest), model.classes[attribution.alternative_classes[0]])
    )
    subject = f"The residual ({RESIDUAL_DEFINITION})"
    if attribution.bottleneck_classes[0] == attribution.alternative_classes[0]:
        text = f"{subject} decides this case: without it, the predicted class would be {alternative}, not {predicted}."
    elif fraction := attribution.fractions[0]:
        text = f"{subject} supplies {format_percent(fraction)} of the margin of {predicted} over {alternative}."
    else:
        text = f"{subject} favours {alternative} over {predicted}, and is outweighed."
    return text if case.risk is None else f"{text} {_describe_risk_without_residual(case)}"


def predict_without_residual(case: Prediction) -> Prediction:
    model, batch, rows = case.calibrated_model, case.require_batch(), [case.row]
    assert batch.residuals is not None
    concepts = replace(batch.concept_predictions.select_rows(rows), residuals=np.zeros_like(batch.residuals[rows]))
    return Prediction(
        None, model, model.predict_from_concepts(concepts, batch.covariates[rows], batch.interventions[rows])
    )


def _describe_risk_without_residual(case: Prediction) -> str:
    model = case.calibrated_model
    bottleneck = predict_without_residual(case)
    assert bottleneck.risk is not None
    names = format_positive_classes(model)
    text = f"Without the residual, the risk of {names} would be {format_probability(bottleneck.risk)}"
    if bottleneck.refer == case.refer:
        return f"{text}."
    return f"{text}, and the case would {'be' if bottleneck.refer else 'not be'} referred."
