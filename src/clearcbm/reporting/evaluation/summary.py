"""The text summary of an evaluation. Every interval in it is a 95% confidence interval."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from clearcbm.data.text import to_natural_sort_key
from clearcbm.metrics.schema import EvaluationMetrics, PredictionMetrics, SubgroupMetrics, get_row_noun
from clearcbm.reporting.completeness import (
    describe_residual_metrics,
    format_probe_difference,
)
from clearcbm.reporting.evaluation.comparison import describe_comparison
from clearcbm.reporting.formatting import (
    FormattedMetric,
    format_level,
    format_metric,
    format_metric_with_interval,
    format_metrics,
    get_display_width,
    pad_right,
)
from clearcbm.reporting.phrases import format_class_alternatives, format_grade_name
from clearcbm.reporting.referral import format_thresholds
from clearcbm.reporting.warnings import SHIFT_WARNING, get_metric_warnings
from clearcbm.utils.errors import format_count, format_list

MAX_LOW_RECALL_CLASSES = 3
POSITIVE_CLASS_HINT = (
    "If a class must not be missed, name it with --positive: cases are then referred at a set sensitivity."
)
READER_BIAS_NOTE = "Readers who knew the diagnosis would flatter this."

# Each of these maps metric names to titles.
REFERRAL_METRIC_TITLES = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "auroc": "AUROC",
    "referred": "Referred",
}
CLASSIFICATION_METRIC_TITLES = {
    "quadratic_kappa": "Quadratic kappa",
    "mae": "Mean absolute error",
    "top1": "Top-1 accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "auroc": "AUROC",
    "coverage": "True class in the set",
    "set_size": "Mean set size",
    "reject_ratio": "Abstentions",
    "concept_macro_f1": "Concept macro-F1",
}
CLASS_COLUMNS = {
    "referred": "referred",
    "top1": "recall",
    "coverage": "coverage",
    "set_size": "set size",
    "reject_ratio": "abstain",
}
AGREEMENT_COLUMNS = {"quadratic_kappa": "kappa", "mae": "MAE"}
SUBGROUP_COLUMNS = {
    **AGREEMENT_COLUMNS,
    "top1": "top-1",
    "auroc": "AUROC",
    "coverage": "coverage",
    "set_size": "set size",
    "reject_ratio": "abstain",
    "concept_macro_f1": "F1",
}
REFERRAL_SUBGROUP_COLUMNS = {
    "sensitivity": "sens.",
    "specificity": "spec.",
    "auroc": "AUROC",
    **AGREEMENT_COLUMNS,
    "top1": "top-1",
    "coverage": "coverage",
}


@dataclass(frozen=True, kw_only=True)
class EvaluationSummary:
    """The parts that the printed summary, the report and the model card share. One that does not apply is empty."""

    key_results: list[str]  # the missed cases, which overall accuracy hides
    group_suffix: str  # follows the image count, if the metrics weight groups equally
    referral_metrics: list[FormattedMetric] = field(default_factory=list)
    classification_metrics: list[FormattedMetric]
    probe_comparison: str
    residual_notes: list[str] = field(default_factory=list)
    referral_notes: list[str]
    cross_validation_notes: list[str]
    intervention_notes: list[str]
    comparison: list[str] = field(default_factory=list)  # a heading, then sentences
    # Grades are in their order. Otherwise, positive classes are first, then the others by ascending recall.
    listed_classes: list[str] = field(default_factory=list)
    subgroups: dict[str, dict[str, SubgroupMetrics]]  # {column: {value: metrics}}
    shift_warnings: list[str]
    warnings: list[str]


def build_summary(metrics: EvaluationMetrics) -> EvaluationSummary:
    has_referral = "positive" in metrics
    is_grouped = metrics.get("unit") == "group"
    # With positive classes, "auroc" is that of the risk, so it is listed among the referral metrics.
    titles = {
        name: title for name, title in CLASSIFICATION_METRIC_TITLES.items() if not has_referral or name != "auroc"
    }
    return EvaluationSummary(
        key_results=_describe_referral_outcomes(metrics) if has_referral else _describe_recalls(metrics),
        group_suffix=f" of {format_count(metrics['groups'], 'group')}, counting each group once" if is_grouped else "",
        referral_metrics=format_metrics(metrics, REFERRAL_METRIC_TITLES) if has_referral else [],
        classification_metrics=format_metrics(metrics, titles),
        probe_comparison=_format_probe_comparison(metrics),
        residual_notes=describe_residual_metrics(metrics),
        referral_notes=_describe_referral_metrics(metrics) if has_referral else [],
        cross_validation_notes=describe_cross_validation(metrics) if "folds" in metrics else [],
        intervention_notes=_describe_interventions(metrics) if "readings" in metrics else [],
        comparison=describe_comparison(metrics) if "against" in metrics else [],
        listed_classes=list(metrics["classes"]) if "order" in metrics else _sort_classes_by_recall(metrics),
        subgroups=group_by_column(metrics),
        shift_warnings=[SHIFT_WARNING] if metrics.get("shifted") else [],
        warnings=get_metric_warnings(metrics),
    )


def group_by_column(metrics: EvaluationMetrics) -> dict[str, dict[str, SubgroupMetrics]]:
    """Return the subgroups in `metrics["by"]` as {column: {value: metrics}}."""
    subgroups: dict[str, dict[str, SubgroupMetrics]] = {}
    for subgroup in metrics.get("by", {}).values():
        subgroups.setdefault(subgroup["column"], {})[subgroup["value"]] = subgroup
    return subgroups


def format_summary(metrics: EvaluationMetrics, max_classes: int | None = None) -> str:
    """Format `metrics` for a terminal. `max_classes` limits the class table, which keeps every positive class."""
    summary = build_summary(metrics)
    scope = "Cross-validated on" if "folds" in metrics else "On"
    row_count = format_count(metrics["rows"], f"held-out {get_row_noun(metrics)}")
    heading = f"{scope} {row_count}{summary.group_suffix}, with 95% intervals:"
    guarantee = f"at {format_level(metrics['confidence'])} confidence"
    baselines = (
        f"  Top-1 of the commonest class {metrics['top1_commonest_class']:.1%}, "
        f"from hard concepts{' and the residual' if summary.residual_notes else ''} {metrics['top1_hard_concepts']:.1%}"
    )
    subgroup_columns = REFERRAL_SUBGROUP_COLUMNS if "positive" in metrics else SUBGROUP_COLUMNS
    paragraphs = [
        summary.shift_warnings,
        [heading, *summary.key_results],
        [*_format_metric_lines(summary.referral_metrics), *summary.referral_notes],
        [
            f"The nearest class, and the sets {'with no guarantee' if summary.shift_warnings else guarantee}:",
            *_format_metric_lines(summary.classification_metrics),
            baselines,
            f"  {summary.probe_comparison}",
        ],
        summary.residual_notes,
        summary.cross_validation_notes,
        summary.intervention_notes,
        summary.comparison,
        _format_class_table(metrics, summary.listed_classes, max_classes),
        *(_format_metric_table(column, values, subgroup_columns) for column, values in summary.subgroups.items()),
        summary.warnings,
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _format_probe_comparison(metrics: EvaluationMetrics) -> str:
    text = f"Top-1 of a linear probe on the embeddings {metrics['top1_black_box']:.1%}"
    if "probe_difference" not in metrics:
        return text
    return f"{text}; model minus probe {format_probe_difference(metrics)}"


def _sort_classes_by_recall(metrics: EvaluationMetrics) -> list[str]:
    classes = metrics["classes"]
    positive = metrics.get("positive", [])
    return sorted(classes, key=lambda name: (name not in positive, classes[name]["top1"], to_natural_sort_key(name)))


def _describe_recalls(metrics: EvaluationMetrics) -> list[str]:
    """State the recall of both classes of a two-class model, or else the lowest recalls."""
    classes = metrics["classes"]
    names = _sort_classes_by_recall(metrics)
    if len(classes) + len(metrics.get("classes_not_scored", [])) == 2:
        return [*(_format_recall(metrics, name) for name in names), POSITIVE_CLASS_HINT]
    titles = {name: f"{format_grade_name(name)} has" if "order" in metrics else name for name in names}
    recalls = [
        f"{titles[name]} {format_metric('top1', classes[name]['top1'])} of {classes[name]['rows']:,}"
        for name in names[:MAX_LOW_RECALL_CLASSES]
        if classes[name]["top1"] < 1
    ]
    return [f"The lowest recalls: {format_list(recalls)}."] if recalls else []


def _format_recall(metrics: EvaluationMetrics, class_name: str) -> str:
    class_metrics = metrics["classes"][class_name]
    row_count = class_metrics["rows"]
    correct_count = sum(
        int(count)
        for true_class, predicted_class, count in metrics["confusion"]
        if true_class == predicted_class == class_name
    )
    errors = f"{row_count - correct_count:,} of {format_count(row_count, get_row_noun(metrics))} missed"
    return f"The recall of {class_name} is {format_metric_with_interval(class_metrics, 'top1')}: {errors}."


def _describe_referral_outcomes(metrics: EvaluationMetrics) -> list[str]:
    """State how many positive and negative rows were referred."""
    outcomes = metrics["outcomes"]
    true_positives = outcomes["true_positives"]
    false_positives = outcomes["false_positives"]
    positive_count = true_positives + outcomes["false_negatives"]
    negative_count = false_positives + outcomes["true_negatives"]
    names = format_class_alternatives(metrics["positive"], "order" in metrics)
    noun = get_row_noun(metrics)
    if not positive_count:
        return [
            f"No scored {noun} is of {names}, so the sensitivity is unknown. "
            f"{false_positives:,} of the others were referred."
        ]
    target = metrics["target_sensitivity"]
    target_note = "" if target is None else f" Its target is {format_level(target)}."
    subject = "With the readings, the model" if "readings" in metrics else "The model"
    positive_text = (
        f"{subject} referred {true_positives:,} of the {format_count(positive_count, f'{names} {noun}')}, "
        f"and missed {outcomes['false_negatives']:,}.{target_note}"
    )
    if not negative_count:
        return [positive_text, f"No scored {noun} is of another class, so the specificity is unknown."]
    return [
        positive_text,
        f"It also referred {false_positives:,} of the {format_count(negative_count, f'other {noun}')}.",
    ]


def _describe_referral_metrics(metrics: EvaluationMetrics) -> list[str]:
    """State the thresholds and prevalence behind the referral metrics, and their values under full intervention."""
    notes = []
    if "threshold_scale" in metrics:
        notes.append(f"The referral threshold for these figures was {format_thresholds(metrics)}.")
    if metrics["prevalence"] not in (0, 1):
        prevalence = format_metric("prevalence", metrics["prevalence"])
        names = format_class_alternatives(metrics["positive"], "order" in metrics)
        notes.append(f"PPV and NPV hold only where {prevalence} of cases are {names}, as here.")
    if "with_readings" in metrics:
        clause = _format_clinical_metrics(metrics["with_readings"])
        notes += [f"With the table's annotations as a clinician's readings, {clause}.", READER_BIAS_NOTE]
    return notes


def _format_clinical_metrics(metrics: PredictionMetrics) -> str:
    """Format the sensitivity, specificity, AUROC and threshold in `metrics` as a clause."""
    titles = {"sensitivity": "sensitivity", "specificity": "specificity", "auroc": "AUROC"}
    clause = ", ".join(
        f"the {title} is {format_metric_with_interval(metrics, name)}"
        for name, title in titles.items()
        if metrics.get(name) is not None
    )
    if "threshold_scale" in metrics:
        return f"{clause}, with a referral threshold of {format_thresholds(metrics)}"
    return clause


def format_agreement(metrics: PredictionMetrics) -> str:
    kappa, mae = (format_metric_with_interval(metrics, name) for name in AGREEMENT_COLUMNS)
    return f"quadratic kappa {kappa}, mean absolute error {mae}"


def describe_cross_validation(metrics: Mapping[str, Any]) -> list[str]:
    noun = get_row_noun(metrics)
    return [
        f"No row is marked test, so these figures are cross-validated in {metrics['folds']} folds.",
        f"Each {noun} was scored by a model that never saw it, with thresholds from the other folds.",
        f"The saved model was trained on all the {noun}s, and has not itself been tested.",
        "The intervals are widened for how it, and its thresholds, can differ from the folds' models.",
    ]


def _describe_interventions(metrics: EvaluationMetrics) -> list[str]:
    """Compare `metrics`, which include concept interventions, with the metrics of the model alone."""
    effects = metrics["readings"]
    baseline = effects["without"]
    intervened_rows = format_count(effects["rows"], get_row_noun(metrics))
    notes = [
        f"These figures are for clinician and model together: {intervened_rows} had readings.",
        f"The model alone has a top-1 of {baseline['top1']:.1%}, a coverage of {baseline['coverage']:.1%} "
        f"and a set size of {format_metric('set_size', baseline['set_size'])}.",
    ]
    if "positive" in metrics:
        notes.append(f"Alone, {_format_clinical_metrics(baseline)}.")
    if "order" in metrics:
        notes.append(f"Alone, it has {format_agreement(baseline)}.")
    notes.append(f"The readings put {effects['mended']:,} right and {effects['spoilt']:,} wrong. {READER_BIAS_NOTE}")
    if effects["not_guaranteed"] and not metrics.get("shifted"):
        notes.append(f"The guarantee does not reach {format_count(effects['not_guaranteed'], 'set')}.")
    return notes


def _format_metric_lines(metrics: list[FormattedMetric]) -> list[str]:
    return [f"  {title:22} {value:>6}   {f'({interval})' if interval else ''}" for title, value, interval in metrics]


def _format_class_table(metrics: EvaluationMetrics, class_names: list[str], max_classes: int | None) -> list[str]:
    row_limit = max_classes and max(max_classes, len(metrics.get("positive", [])))
    selected_names = set(_sort_classes_by_recall(metrics)[:row_limit])
    names = [name for name in class_names if name in selected_names]
    title = "class" if len(names) == len(class_names) else f"class ({len(names)} of {len(class_names)})"
    return _format_metric_table(title, {name: metrics["classes"][name] for name in names}, CLASS_COLUMNS)


def _format_metric_table(title: str, subsets: Mapping[str, Mapping[str, Any]], columns: Mapping[str, str]) -> list[str]:
    """Format one line per entry of `subsets`, with its size and each metric in `columns` that the subsets have."""
    first_subset = next(iter(subsets.values()))
    metric_names = [name for name in columns if name in first_subset]
    rows = [["rows", *(["positive"] if "outcomes" in first_subset else []), *(columns[name] for name in metric_names)]]
    for metrics in subsets.values():
        counts = [metrics["rows"]]
        if "outcomes" in metrics:
            counts.append(metrics["outcomes"]["true_positives"] + metrics["outcomes"]["false_negatives"])
        rows.append(
            [*(f"{count:,}" for count in counts), *(format_metric(name, metrics[name]) for name in metric_names)]
        )
    row_titles = [title, *subsets]
    title_width = max(map(get_display_width, row_titles))
    return [
        f"  {pad_right(row_title, title_width)}" + "".join(f"{cell:>10}" for cell in cells)
        for row_title, cells in zip(row_titles, rows, strict=True)
    ]
