"""The HTML report, its CSV and SVG attachments, and the model card. They hold aggregates only: no image, path or id."""

from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from pathlib import Path, PurePath
from typing import Any, cast

import numpy as np

from clearcbm.calibration.conformal import get_class_conditional_level
from clearcbm.calibration.model import CalibratedModel
from clearcbm.data.schema import Concept
from clearcbm.data.text import escape_surrogates
from clearcbm.metrics.concepts import STATUS_BY_REASON
from clearcbm.metrics.schema import ConceptMetrics, EvaluationMetrics, ValueMetrics, split_by_interventions
from clearcbm.reporting.completeness import describe_model_residual
from clearcbm.reporting.evaluation.charts import MAX_CURVES, get_subgroup_suffixes
from clearcbm.reporting.evaluation.formats import get_evaluation_format
from clearcbm.reporting.evaluation.multilabel_summary import LABEL_COLUMNS, SUBGROUP_COLUMNS, build_label_table
from clearcbm.reporting.evaluation.tables import Table, format_csv
from clearcbm.reporting.fixed_views import compute_view_weights, describe_view_weights
from clearcbm.reporting.formatting import format_level
from clearcbm.reporting.instances import describe_stack_reading
from clearcbm.reporting.model.rules import Rules, build_rules
from clearcbm.reporting.multilabel_text import describe_joint_coverage
from clearcbm.reporting.phrases import get_value_names
from clearcbm.reporting.plotting import to_svg_data_url
from clearcbm.reporting.referral import describe_referral_rule
from clearcbm.reporting.reliability import get_reliability_flags, merge_concept_metrics
from clearcbm.reporting.rendering import render_template
from clearcbm.reporting.warnings import describe_site_correction, get_model_warnings
from clearcbm.serialization.model_directory import MODEL_CARD_FILE, REPORT_FILE, get_attachment_name, list_attachments
from clearcbm.utils.errors import InputError, format_list
from clearcbm.utils.files import check_output_is_not_input, replace_atomically, require_suffix

MAX_SUMMARY_CLASSES = 15  # rows of the first class table; further classes appear in the report's last section


def render_model_documents(
    model: CalibratedModel, metrics: EvaluationMetrics | None, model_name: str, table_path: str | None
) -> dict[str, str]:
    """Return {file name: text} for the report, its attachments and the model card in a model's directory.

    `table_path` is the table that `metrics` were computed on, if known.
    """
    files = _render_report_files(REPORT_FILE, model, metrics, model_name, table_path)
    return files | {MODEL_CARD_FILE: render_template("model_card.md", **_build_shared_context(model, metrics))}


def write_report(
    path: Path,
    model: CalibratedModel,
    metrics: EvaluationMetrics | None,
    model_name: str | None,
    table_path: str | None,
) -> None:
    """Write the report to `path`, with its attachments in the same directory.

    The attachments of a previous report at `path` are replaced or deleted, so that none is mistaken for a new one.
    Raises `InputError` instead of overwriting any other file, or the evaluated table at `table_path`.
    """
    require_suffix(path, [".html"])
    previous_attachments = list_attachments(path)
    for attachment in previous_attachments:
        check_output_is_not_input(attachment, [table_path])
    files = _render_report_files(path.name, model, metrics, model_name, table_path)
    replaceable_paths = (path, *previous_attachments)
    conflicts = [
        target.name for target in map(path.with_name, files) if target.exists() and target not in replaceable_paths
    ]
    if conflicts:
        raise InputError(
            f"writing the report to {path} would overwrite {format_list(conflicts, 3)}, which no previous report at "
            "that path lists as an attachment: choose another file name for the report"
        )
    with ExitStack() as replacements:
        for file_name, text in files.items():
            replacements.enter_context(replace_atomically(path.with_name(file_name))).write_bytes(text.encode())
    for attachment in previous_attachments:
        if attachment.name not in files:
            attachment.unlink(missing_ok=True)


def _render_report_files(
    file_name: str,
    model: CalibratedModel,
    metrics: EvaluationMetrics | None,
    model_name: str | None,
    table_path: str | None,
) -> dict[str, str]:
    """Return {file name: text} for the report named `file_name` and for its attachments."""
    charts = {}
    tables = {}
    has_reliability_metrics = metrics is not None and _has_reliability_metrics(metrics)
    if metrics:
        evaluation_format = get_evaluation_format(metrics)
        charts = {
            name: plot().render("svg").decode() for name, plot in evaluation_format.get_chart_factories(metrics).items()
        }
        tables = evaluation_format.build_tables(metrics)
        if has_reliability_metrics:
            model = replace(model, concept_metrics=merge_concept_metrics(model.concept_metrics, metrics["concepts"]))
    rules = build_rules(model)
    tables["rules"] = _build_rule_table(rules)
    attachments = {f"{name}.svg": svg for name, svg in charts.items()}
    attachments |= {f"{name}.csv": format_csv(table) for name, table in tables.items() if table}
    html = render_template(
        "report.html",
        attachments=list(attachments),
        model_name=model_name and escape_surrogates(model_name),
        table_name=metrics and table_path and escape_surrogates(PurePath(table_path).name),
        today=date.today().isoformat(),
        rules=rules,
        flags=get_reliability_flags(model),
        chart_urls={name: to_svg_data_url(svg) for name, svg in charts.items()},
        chart_suffixes=get_subgroup_suffixes(metrics) if metrics else {},
        has_reliability_metrics=has_reliability_metrics,
        has_intervention_effects=bool(model.reference_target.head.intervention_effects),
        has_site_corrected_risk=any(
            target.site_correction and not target.head.point_scale for target in model.targets.values()
        ),
        select_displayed_values=_select_displayed_values,
        split_by_interventions=split_by_interventions,
        status_by_reason=STATUS_BY_REASON,
        max_classes=MAX_SUMMARY_CLASSES,
        max_curves=MAX_CURVES,
        label_columns=LABEL_COLUMNS,
        label_subgroup_columns=SUBGROUP_COLUMNS,
        **_build_shared_context(model, metrics),
    )
    return {file_name: html} | {get_attachment_name(file_name, suffix): text for suffix, text in attachments.items()}


def _build_shared_context(model: CalibratedModel, metrics: EvaluationMetrics | None) -> dict[str, object]:
    """Return the template variables that the report and the model card share."""
    targets = model.targets.values()
    decision_rule = model.reference_target.decision_rule
    summary = get_evaluation_format(metrics).build_summary(metrics) if metrics else None
    has_intervention_guarantee = all(
        target.decision_rule.set_thresholds.get_stratum_thresholds(1, False).is_guaranteed
        for target in targets
        if target.influential_concepts.any()
    )
    return {
        "options": model.options,
        "row_noun": model.row_noun,
        "pools_images": bool(model.column_mapping.case),
        "backbone": model.backbone,
        "embedding_dim": model.embedding_dim,
        "classes": model.classes,
        "is_multilabel": bool(model.label_names),
        "label_table": model.label_names and metrics and build_label_table(cast(Any, metrics)),
        "joint_coverage_note": model.label_names and describe_joint_coverage(model),
        "concepts": model.schema.concepts,
        "covariate_names": [covariate.name for covariate in model.covariate_indicators.covariates],
        "stack_reading": model.backbone and describe_stack_reading(model.backbone.preprocessing),
        "views": model.views,
        "view_weights": compute_view_weights(model),
        "view_note": describe_view_weights(model),
        "uses_regions": bool(model.column_mapping.region),
        "is_cross_validated": decision_rule.cross_validated,
        "has_intervention_guarantee": has_intervention_guarantee,
        "confidence": format_level(model.options.confidence),
        "class_conditional_level": format_level(get_class_conditional_level(model.options.confidence)),
        "training_count": max(int(target.class_sizes.sum()) for target in targets),
        "calibration_count": len(decision_rule.rows),
        "calibration_group_count": len(np.unique(decision_rule.rows.groups)),
        "residual_note": describe_model_residual(model),
        "referral_rule": describe_referral_rule(model),
        "site_correction_note": any(target.site_correction for target in targets) and describe_site_correction(model),
        "metrics": metrics,
        "summary": summary,
        "shift_warnings": summary.shift_warnings if summary else [],
        "warnings": get_model_warnings(model) + (summary.warnings if summary else []),
    }


def _has_reliability_metrics(metrics: EvaluationMetrics) -> bool:
    """Return whether `metrics` rate each concept's reliability. Those stored by release 0.1.0 do not."""
    concepts = metrics["concepts"]
    return bool(concepts) and all("verdict" in concept_metrics for concept_metrics in concepts.values())


def _select_displayed_values(concept: Concept, metrics: ConceptMetrics) -> list[tuple[str, ValueMetrics]]:
    """Return (value name, metrics) for each row that `concept` has in the report.

    A boolean concept's "absent" row mirrors its "present" row, so it is included only if its recall is low.
    """
    rows = list(zip(get_value_names(concept), metrics["values"].values(), strict=True))
    if not concept.is_boolean:
        return rows
    absent_row, present_row = rows
    return [present_row, absent_row] if absent_row[1]["finding"] == "mostly missed" else [present_row]


def _build_rule_table(rules: Rules) -> Table:
    return [
        {
            "rule": rule.title,
            "line": line.phrase,
            "weight": line.weight,
            "in_class": str(line.class_frequency),
            "in_others": str(line.other_frequency),
            "doubt": line.flag and line.flag.label,
        }
        for rule in rules.get_distinct_rules()
        for line in rule.lines
    ]
