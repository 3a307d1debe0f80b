"""The few lines that the `repr` of a fitted model shows: its classes, inputs, options and main metrics."""

from typing import Any

from clearcbm.calibration.model import CalibratedModel
from clearcbm.reporting.completeness import (
    RESIDUAL_DEFINITION,
    uses_residual,
)
from clearcbm.reporting.evaluation.summary import format_agreement
from clearcbm.reporting.formatting import (
    format_level,
    format_metric,
)
from clearcbm.reporting.phrases import format_positive_classes
from clearcbm.reporting.warnings import MAX_LISTED_NAMES
from clearcbm.utils.errors import format_count, format_list


def format_model_overview(model: CalibratedModel) -> str:
    """Format the classes, inputs, options and main metrics of `model` as a few indented lines."""
    options = model.options
    target = model.reference_target
    noun = "yes/no labels" if model.label_names else "ordered grades" if model.task.is_ordered else "classes"
    lines = [
        f"{len(model.classes):,} {noun}: {format_list(model.classes, MAX_LISTED_NAMES)}",
        f"{format_count(len(model.schema), 'concept')}: {format_list(model.schema.names, MAX_LISTED_NAMES)}",
    ]
    if model.views:
        lines.append(f"views: {format_list(model.views)}")
    if covariates := model.covariate_indicators.covariates:
        lines.append(f"given: {format_list((covariate.name for covariate in covariates), MAX_LISTED_NAMES)}")
    training_size = format_count(int(target.class_sizes.sum()), "case")
    lines.append(f"{options.head} head, fitted on {training_size}, from {_describe_input(model)}")
    if uses_residual(model):
        lines.append(f"with a residual: {RESIDUAL_DEFINITION}")
    fold_note = f", measured in {options.folds} folds and not proved" if target.decision_rule.cross_validated else ""
    lines.append(f"sets at {format_level(options.confidence)} confidence, {options.coverage}{fold_note}")
    if model.positive_classes:
        lines.append(f"refers for {format_positive_classes(model)}")
    if metrics := model.evaluation:
        scope = "cross-validated" if "folds" in metrics else "held out"
        if model.label_names:
            auroc = format_metric("auroc", metrics["macro_auroc"])
            lines.append(f"{scope}: mean AUROC {auroc} (print `evaluation` for each label)")
        else:
            lines += _format_class_overview(metrics, scope)
    return "\n".join(f"  {line}" for line in lines)


def _format_class_overview(metrics: Any, scope: str) -> list[str]:
    lines = []
    if "positive" in metrics:
        values = (f"{name} {format_metric(name, metrics[name])}" for name in ("sensitivity", "specificity"))
        lines.append(f"{scope}: {', '.join(values)}")
    if "order" in metrics:
        lines.append(f"{scope}: {format_agreement(metrics)}")
    top1 = format_metric("top1", metrics["top1"])
    balanced_accuracy = format_metric("balanced_accuracy", metrics["balanced_accuracy"])
    lines.append(f"{scope}: top-1 {top1}, balanced accuracy {balanced_accuracy} (print `evaluation` for each class)")
    return lines


def _describe_input(model: CalibratedModel) -> str:
    if model.backbone is None:
        return f"{model.embedding_dim:,} features"
    noun = "volumes" if model.volume_settings else "images"
    return f"regions of {noun}" if model.column_mapping.region else noun
