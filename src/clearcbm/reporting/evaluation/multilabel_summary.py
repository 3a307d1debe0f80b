"""The evaluation of a multilabel model as text, as warnings and as flat tables."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from clearcbm.metrics.schema import EvaluationMetrics
from clearcbm.reporting.evaluation.summary import (
    READER_BIAS_NOTE,
    EvaluationSummary,
    describe_cross_validation,
    group_by_column,
)
from clearcbm.reporting.evaluation.tables import CURVE_KEYS, Table, build_concept_tables, flatten_metrics
from clearcbm.reporting.formatting import (
    format_level,
    format_metric,
    format_metric_with_interval,
    format_metrics,
    format_text_table,
)
from clearcbm.reporting.warnings import (
    MIN_SPECIFICITY,
    SHIFT_WARNING,
    check_abstention_rate,
    check_concept_reliability,
    check_excluded_rows,
    check_image_count,
    list_below_target,
)
from clearcbm.utils.errors import format_count, format_list

if TYPE_CHECKING:
    from clearcbm.metrics.multilabel import MultilabelMetrics, MultilabelPredictionMetrics

LABEL_COLUMNS = {
    "auroc": "AUROC",
    "average_precision": "AP",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "coverage": "coverage",
}
COLUMNS_WITH_INTERVALS = ("auroc", "sensitivity")  # in a terminal
OVERALL_METRIC_TITLES = {
    "macro_auroc": "Mean AUROC",
    "macro_average_precision": "Mean average precision",
    "macro_sensitivity": "Mean sensitivity",
    "macro_specificity": "Mean specificity",
    "joint_coverage": "Coverage of all labels at once",
    "reject_ratio": "Abstentions",
}
SUBGROUP_COLUMNS = {
    "macro_auroc": "mean AUROC",
    "macro_average_precision": "mean AP",
    "macro_sensitivity": "mean sens.",
    "macro_specificity": "mean spec.",
    "joint_coverage": "joint coverage",
}
REFERRAL_MARK = " *"


def build_label_summary(metrics: "MultilabelMetrics") -> EvaluationSummary:
    shared_metrics = cast(EvaluationMetrics, metrics)  # for the keys that both schemas have
    group_suffix = f" of {format_count(metrics['groups'], 'group')}, counting each group once"
    probe_auroc = format_metric("auroc", metrics["macro_probe_auroc"])
    return EvaluationSummary(
        key_results=_describe_case_referral(metrics),
        group_suffix=group_suffix if metrics["unit"] == "group" else "",
        classification_metrics=format_metrics(metrics, OVERALL_METRIC_TITLES),
        probe_comparison=f"A linear probe on the embeddings has a mean AUROC of {probe_auroc}",
        referral_notes=[_describe_columns(metrics)],
        cross_validation_notes=describe_cross_validation(metrics) if "folds" in metrics else [],
        intervention_notes=_describe_interventions(metrics),
        subgroups=group_by_column(shared_metrics),
        shift_warnings=[SHIFT_WARNING] if metrics["shifted"] else [],
        warnings=get_label_warnings(metrics),
    )


def format_label_summary(metrics: "MultilabelMetrics") -> str:
    """Format `metrics` for a terminal, with one line for each label."""
    summary = build_label_summary(metrics)
    scope = "Cross-validated on" if "folds" in metrics else "On"
    heading = f"{scope} {format_count(metrics['rows'], 'held-out case')}{summary.group_suffix}, with 95% intervals:"
    joint_coverage = format_metric_with_interval(metrics, "joint_coverage")
    paragraphs = [
        summary.shift_warnings,
        [heading, *format_text_table(build_label_table(metrics)), *summary.referral_notes],
        [
            *summary.key_results,
            f"The sets covered all the known labels at once in {joint_coverage} of cases.",
            f"{summary.probe_comparison}.",
            *summary.intervention_notes,
        ],
        summary.cross_validation_notes,
        *(_format_subgroup_table(column, subgroups) for column, subgroups in summary.subgroups.items()),
        summary.warnings,
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def build_label_table(metrics: "MultilabelMetrics") -> list[list[str]]:
    """Return the cells of a header, a row for each label, and a row of means."""

    def format_cell(values: Mapping[str, Any], name: str, prefix: str = "") -> str:
        if prefix + name not in values:
            return ""
        if name in COLUMNS_WITH_INTERVALS:
            return format_metric_with_interval(values, prefix + name)
        return format_metric(name, values[prefix + name])

    rows = [["label", "yes of known", *LABEL_COLUMNS.values()]]
    for name, label in metrics["targets"].items():
        title = name + (REFERRAL_MARK if name in metrics.get("positive", ()) else "")
        counts = f"{label['positives']:,} of {label['rows']:,}"
        rows.append([title, counts, *(format_cell(label, column) for column in LABEL_COLUMNS)])
    return [*rows, ["mean", "", *(format_cell(metrics, column, "macro_") for column in LABEL_COLUMNS)]]


def get_label_warnings(metrics: "MultilabelMetrics") -> list[str]:
    """Return the warnings that follow from `metrics`, in descending order of severity."""
    shared_metrics = cast(EvaluationMetrics, metrics)
    return [
        *check_abstention_rate(shared_metrics),
        *_check_referrals(metrics),
        *_check_labels(metrics),
        *check_image_count(shared_metrics),
        *check_excluded_rows(shared_metrics),
        *check_concept_reliability(shared_metrics),
    ]


def build_label_tables(metrics: "MultilabelMetrics") -> dict[str, Table]:
    """Return the non-empty tables of `metrics` by name, as `reporting.evaluation.tables.build_metric_tables` does."""
    has_interventions = "without_readings" in metrics
    subsets: dict[str, MultilabelPredictionMetrics | None] = {
        "all": metrics.get("without_readings", metrics),
        "all, with readings": metrics if has_interventions else metrics.get("with_readings"),
    }
    tables: dict[str, Table] = {
        "overall": [{"cases": name, **flatten_metrics(subset)} for name, subset in subsets.items() if subset],
        "labels": [
            {"label": name, "readings": has_interventions, **flatten_metrics(label)}
            for name, label in metrics["targets"].items()
        ],
        "by": [
            {"column": subgroup["column"], "value": subgroup["value"], "label": name, **flatten_metrics(label)}
            for subgroup in metrics.get("by", {}).values()
            for name, label in subgroup["targets"].items()
        ],
        **build_concept_tables(metrics["concepts"]),
    }
    for table_name, key in CURVE_KEYS.items():
        tables[table_name] = [
            {"label": name, **flatten_metrics(point)}
            for name, label in metrics["targets"].items()
            for point in cast(Mapping[str, Any], label["curves"])[key]
        ]
    return {name: table for name, table in tables.items() if table}


def _describe_columns(metrics: "MultilabelMetrics") -> str:
    """Define average precision's abbreviation, and the decision behind each label's sensitivity and specificity."""
    prefix = "AP is average precision. Sensitivity and specificity are"
    if "positive" not in metrics:
        return f"{prefix} at a probability of 50%: name a label in --positive to refer at a set sensitivity."
    others = (
        "" if set(metrics["targets"]) <= set(metrics["positive"]) else ", and for the others at a probability of 50%"
    )
    level = format_level(metrics["target_sensitivity"])
    return f"{prefix} of referral for a label marked *, with a target of {level}{others}."


def _describe_case_referral(metrics: "MultilabelMetrics") -> list[str]:
    if "case_sensitivity" not in metrics:
        return []
    sensitivity = format_metric_with_interval(metrics, "case_sensitivity")
    sentence = f"The model referred {sensitivity} of the cases with any label marked *"
    if "case_specificity" not in metrics:
        return [f"{sentence}."]
    return [f"{sentence}, and cleared {format_metric_with_interval(metrics, 'case_specificity')} of those with none."]


def _describe_interventions(metrics: "MultilabelMetrics") -> list[str]:
    if "without_readings" in metrics:
        auroc = format_metric("auroc", metrics["without_readings"]["macro_auroc"])
        sentence = (
            f"These figures are with the table's concept interventions. The model alone has a mean AUROC of {auroc}."
        )
    elif "with_readings" in metrics:
        auroc = format_metric("auroc", metrics["with_readings"]["macro_auroc"])
        sentence = f"With the table's annotations as concept interventions, the mean AUROC is {auroc}."
    else:
        return []
    return [f"{sentence} {READER_BIAS_NOTE}"]


def _format_subgroup_table(column: str, subgroups: Mapping[str, Mapping[str, Any]]) -> list[str]:
    rows = [
        [value, f"{subgroup['rows']:,}", *(format_metric(name, subgroup[name]) for name in SUBGROUP_COLUMNS)]
        for value, subgroup in subgroups.items()
    ]
    return format_text_table([[column, "rows", *SUBGROUP_COLUMNS.values()], *rows])


def _check_referrals(metrics: "MultilabelMetrics") -> Iterator[str]:
    if "positive" not in metrics:
        return
    if metrics.get("case_specificity", 1) < MIN_SPECIFICITY:
        yield f"The sensitivity comes from referring nearly everyone: {metrics['referred']:.1%} of the cases."
    target = metrics["target_sensitivity"]
    level = format_level(target)
    labels = {name: label for name, label in metrics["targets"].items() if name in metrics["positive"]}
    if names := list_below_target(labels, "sensitivity", target):
        yield f"The sensitivity misses its target of {level} for {names}. Calibrate on more cases like these."
    subgroup_labels = {
        f"{name} in {subgroup['column']} {subgroup['value']}": label
        for subgroup in metrics.get("by", {}).values()
        for name, label in subgroup["targets"].items()
        if name in labels
    }
    if names := list_below_target(subgroup_labels, "sensitivity", target):
        yield f"The sensitivity is below {level} for {names}. It is not guaranteed within a subgroup."


def _check_labels(metrics: "MultilabelMetrics") -> Iterator[str]:
    labels = metrics["targets"]
    if names := [name for name, label in labels.items() if label["intervals"].get("auroc", [1])[0] <= 0.5]:
        yield f"The AUROC is not clearly better than chance for {format_list(names)}."
    level = format_level(metrics["confidence"])
    if listed_names := list_below_target(labels, "coverage", metrics["confidence"]):
        yield f"The coverage misses its target of {level} for {listed_names}. Calibrate on more cases like these."
    if listed_names := list_below_target(labels, "coverage_of_positives", metrics["confidence"]):
        hint = "Only --coverage per-class calibrates for that."
        if metrics["coverage_kind"] == "per-class":
            hint = "Their calibration cases were unlike these."
        yield f"Among the cases that have the label, coverage is below {level} for {listed_names}. {hint}"
    if names := [*metrics["labels_not_scored"], *(name for name, label in labels.items() if label["auroc"] is None)]:
        yield f"The scored cases lack a yes or a no for {format_list(names)}, so the mean AUROC leaves that out."
