"""The report on one case, as text, as an HTML page and as a figure."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Protocol

from clearcbm.calibration.model import CalibratedModel
from clearcbm.calibration.prediction import Prediction
from clearcbm.reporting.case import text as case_text
from clearcbm.reporting.case.explanation import MAX_TEXT_ROWS, Explanation
from clearcbm.reporting.completeness import describe_case_residual
from clearcbm.reporting.contributions import LEGEND_LABELS, ContributionTable, format_table_notes
from clearcbm.reporting.fixed_views import format_missing_views, format_swapped_views
from clearcbm.reporting.formatting import format_text_table
from clearcbm.reporting.instances import (
    describe_stack_reading,
    format_case_title,
    format_skipped_images,
    format_top_instances,
    format_unfamiliar_instances,
)
from clearcbm.reporting.model.rules import Rule, build_rule
from clearcbm.reporting.multilabel_text import (
    build_case_label_table,
    describe_labels,
    format_label_guarantee,
    format_label_headlines,
)
from clearcbm.reporting.phrases import (
    format_concept_prediction,
    format_percent,
    get_value_name,
    get_value_names,
    humanize_name,
)
from clearcbm.reporting.reliability import ReliabilityFlag, format_flag_notes, get_reliability_flags
from clearcbm.reporting.warnings import get_rule_warnings

if TYPE_CHECKING:
    from clearcbm.reporting.case.images import CaptionedImage
    from clearcbm.reporting.plotting import Plot

MAX_PLOT_ROWS = 14
HEAT_MAP_NOTE = (
    "A heat map lights up the parts of the image that raise the score named under it. It shows what the model uses, "
    "which need not be the structure itself."
)
REGION_NOTE = "This is about the marked region only. The model sees nothing beyond a margin round it."


class CaseReportData(Protocol):
    """The content of a report. `clearcbm.api.case_report.CaseReport` computes it."""

    @property
    def case(self) -> Prediction: ...

    @property
    def explanations(self) -> Sequence[Explanation]: ...

    @property
    def displayed_explanations(self) -> Sequence[Explanation]: ...

    @property
    def counterfactual(self) -> object | None: ...

    @property
    def next_question(self) -> str | None: ...

    @property
    def top_instances(self) -> Sequence[int]: ...

    def render_images(self) -> "list[list[CaptionedImage]]": ...


@dataclass(frozen=True)
class ConceptFinding:
    """One row of the page's table of concept scores."""

    name: str
    description: str
    prediction: str  # the most probable value, or the grade
    other_values: str  # the scores of a categorical concept's other values
    intervention: str | None
    flag: ReliabilityFlag | None


def format_case_report(report: CaseReportData) -> str:
    """Format `report` for a terminal."""
    tables = _build_contribution_tables(report, MAX_TEXT_ROWS)
    lines = [*_format_headlines(report.case), *_format_label_lines(report.case), *_format_details(report)]
    overview = f"{format_case_title(report.case) if report.case.images else report.case.image}: " + "\n".join(lines)
    return "\n\n".join(filter(None, [overview, *map(str, tables), "\n".join(format_table_notes(tables))]))


def plot_case_report(report: CaseReportData, is_raster: bool) -> "Plot":
    """Plot the text, images and contributions of `report`. `is_raster` is False if the output format is SVG."""
    from clearcbm.reporting.case.plots import CaseFigureContent, plot_case

    tables = _build_contribution_tables(report, MAX_PLOT_ROWS)
    image_rows = report.render_images()
    notes = format_table_notes(tables)
    if image_rows and image_rows[0][-1].is_heat_map:
        notes.append(HEAT_MAP_NOTE)
    sentences = [*describe_labels(report.case), *_format_details(report)]
    content = CaseFigureContent(_format_headlines(report.case), sentences, image_rows, tables, notes)
    return plot_case(content, is_raster)


def render_case_page(report: CaseReportData) -> str:
    """Render `report` as a self-contained HTML page."""
    from clearcbm.reporting.rendering import render_template

    case = report.case
    model = case.calibrated_model
    head = model.reference_target.head
    label_set = [] if model.label_names else case.label_set
    intervention_notice = case_text.format_intervention_notice(case)
    residual_notice = describe_case_residual(case)
    displayed_separately = (intervention_notice, residual_notice, label_set and case_text.format_prediction_set(case))
    is_explained = bool(report.displayed_explanations)
    folded_explanations = [] if case.abstain else report.explanations[len(report.displayed_explanations) :]
    return render_template(
        "case.html",
        # A directory name can identify the patient.
        file_name=format_case_title(case) if case.images else PureWindowsPath(case.image or "").name,
        image_noun="images" if len(case.images) > 1 else "image",
        headlines=_format_headlines(case),
        intervention_notice=intervention_notice,
        residual_notice=residual_notice,
        details=[line for line in _format_details(report) if line not in displayed_separately],
        label_set={label: case.probabilities[label] for label in label_set},
        label_table=build_case_label_table(case),
        folded_tables=[explanation.build_contribution_table(MAX_PLOT_ROWS) for explanation in folded_explanations],
        is_ordered=model.task.is_ordered,
        image_rows=report.render_images(),
        heat_map_note=HEAT_MAP_NOTE,
        findings=_build_concept_findings(case) if is_explained else [],
        flag_notes=format_flag_notes(get_reliability_flags(model).items()) if is_explained else [],
        tables=_build_contribution_tables(report, MAX_PLOT_ROWS),
        legend_labels=LEGEND_LABELS,
        rules=_build_rules(report),
        rule_warnings=get_rule_warnings(head, model.classes) if head.linear_rules is None else [],
    )


def _format_headlines(case: Prediction) -> list[str]:
    """Return the referral decision, if the model makes one, followed by the prediction set."""
    if case.calibrated_model.label_names:
        return format_label_headlines(case)
    referral = case_text.format_referral_headline(case)
    prediction = case_text.format_prediction_headline(case)
    if referral is None:
        return [prediction]
    lists_classes = 0 < len(case.label_set) <= case_text.MAX_HEADLINE_CLASSES
    is_prefixed = lists_classes and not case.calibrated_model.task.is_ordered
    return [referral, f"Possible class: {prediction}" if is_prefixed else prediction]


def _format_details(report: CaseReportData) -> list[str]:
    """Return the paragraphs that follow the headlines."""
    case = report.case
    model = case.calibrated_model
    outlier_text = f"Outlier p-value: {case.outlier_p:.2g}."
    paragraphs = [
        case_text.format_intervention_notice(case),
        format_swapped_views(case) or format_unfamiliar_instances(case),
        format_missing_views(case),
        format_skipped_images(case),
        describe_case_residual(case),
        *([outlier_text] if model.label_names else _describe_class_prediction(case, outlier_text)),
        format_top_instances(case, report.top_instances) if report.displayed_explanations else None,
        _describe_visible_area(model),
        case_text.format_covariates(case),
        format_label_guarantee(case) if model.label_names else case_text.format_coverage_guarantee(case),
        case_text.format_unused_interventions(case),
        str(report.counterfactual) if report.counterfactual else None,
    ]
    if report.next_question and not case.abstain:
        description = model.schema.descriptions.get(report.next_question)
        paragraphs.append(f"Most worth checking: {report.next_question}{f' ({description})' if description else ''}.")
    return list(filter(None, paragraphs))


def _describe_class_prediction(case: Prediction, outlier_text: str) -> list[str | None]:
    model = case.calibrated_model
    return [
        case_text.format_prediction_set(case),
        case_text.format_referral_rationale(case),
        outlier_text if case.abstain else f"{case_text.format_top_probabilities(case)} {outlier_text}",
        *(get_rule_warnings(model.head, model.classes) if model.head.point_scale and not case.abstain else []),
    ]


def _format_label_lines(case: Prediction) -> list[str]:
    table = build_case_label_table(case)
    return format_text_table(table, left_aligned_columns=range(len(table[0]))) if table else []


def _build_contribution_tables(report: CaseReportData, max_rows: int) -> list[ContributionTable]:
    """Return one table per displayed explanation, or a single table of points that all classes share."""
    explanations = report.displayed_explanations
    if report.case.calibrated_model.reference_target.head.has_shared_explanation:
        explanations = explanations[:1]
    return [explanation.build_contribution_table(max_rows) for explanation in explanations]


def _describe_visible_area(model: CalibratedModel) -> str | None:
    preprocessing = model.backbone.preprocessing if model.backbone else None
    if preprocessing and preprocessing.volumes:
        return describe_stack_reading(preprocessing)
    return REGION_NOTE if model.column_mapping.region else None


def _build_rules(report: CaseReportData) -> list[Rule]:
    """Return the rule of each explained class, or the one rule or checklist that the classes share."""
    rules = []
    for model in report.case.calibrated_model.targets.values():
        labels = [
            explanation.label for explanation in report.displayed_explanations if explanation.label in model.classes
        ]
        is_shared = len(model.classes) == 2 or model.head.has_shared_explanation
        rules += [build_rule(model, label) for label in labels[: 1 if is_shared else None]]
    return [rule.scale or rule for rule in rules]


def _build_concept_findings(case: Prediction) -> list[ConceptFinding]:
    schema = case.calibrated_model.schema
    flags = get_reliability_flags(case.calibrated_model)
    findings = []
    for concept, score_slice in zip(schema.concepts, schema.score_slices, strict=True):
        scores = case.inputs[score_slice]
        value_names = get_value_names(concept)
        other_codes = (-scores).argsort(kind="stable").tolist()[1:]
        intervention = case.edits.get(concept.name)
        finding = ConceptFinding(
            name=humanize_name(concept.name),
            description=concept.description,
            prediction=format_concept_prediction(concept, scores),
            other_values=", ".join(f"{value_names[code]} {format_percent(scores[code])}" for code in other_codes),
            intervention=intervention and get_value_name(concept, intervention),
            flag=flags.get(concept.name),
        )
        findings.append(finding)
    return findings
