"""The metrics of an evaluation as flat tables, for CSV files and DataFrames."""

import io
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any, TypeAlias

from clearcbm.metrics.schema import ConceptMetrics, EvaluationMetrics, PredictionMetrics, split_by_interventions
from clearcbm.reporting.formatting import sort_class_names
from clearcbm.utils.files import write_csv_rows

Table: TypeAlias = list[dict[str, Any]]  # one {column: value} per row

# {table name: its key in metrics["curves"]}
CURVE_KEYS = {"roc": "roc", "risk-calibration": "risk_calibration", "decision-curve": "decision"}
BYTE_ORDER_MARK = "\ufeff"  # makes Excel decode the file as UTF-8


def build_metric_tables(metrics: EvaluationMetrics) -> dict[str, Table]:
    """Return the non-empty tables of `metrics` by name. An interval becomes the columns NAME_low and NAME_high."""
    classes = metrics["classes"]
    intervention_column = {"readings": "readings" in metrics}
    tables: dict[str, Table] = {
        "overall": [
            {"cases": name, **flatten_metrics(overall_metrics)}
            for name, overall_metrics in _get_overall_metrics(metrics).items()
        ],
        "classes": [
            {"class": name, **intervention_column, **flatten_metrics(classes[name])}
            for name in sort_class_names(metrics, classes)
        ],
        "by": [
            {"column": None, "value": None, **intervention_column, **flatten_metrics(subgroup)}
            for subgroup in metrics.get("by", {}).values()
        ],
        **build_concept_tables(metrics["concepts"]),
        "confusion": [
            {"true": true_class, "nearest": predicted_class, "rows": row_count, **intervention_column}
            for true_class, predicted_class, row_count in metrics["confusion"]
        ],
        "calibration": [
            {**calibration_bin, **intervention_column} for calibration_bin in metrics["calibration"]["bins"]
        ],
        "corrections": [dict(point) for point in metrics["corrections"]],
        "correlations": list(_iter_correlation_rows(metrics)) if metrics["corrections"] else [],
    }
    if "against" in metrics:
        comparison = metrics["against"]
        intervals = {"difference": comparison["interval"]}
        tables["comparison"] = [flatten_metrics({**comparison, **intervention_column, "intervals": intervals})]
    if "curves" in metrics:
        tables |= {name: list(_iter_curve_rows(metrics, key)) for name, key in CURVE_KEYS.items()}
    return {name: table for name, table in tables.items() if table}


def build_concept_tables(concepts: Mapping[str, ConceptMetrics]) -> dict[str, Table]:
    return {
        "concepts": [
            {"concept": name, **flatten_metrics(concept_metrics), **concept_metrics.get("grades", {})}
            for name, concept_metrics in concepts.items()
        ],
        "values": [
            {"concept": name, "value": value, **flatten_metrics(value_metrics)}
            for name, concept_metrics in concepts.items()
            for value, value_metrics in concept_metrics.get("values", {}).items()
        ],
    }


def format_csv(table: Table) -> str:
    """Format `table` as CSV with a byte order mark. Its columns are the union of the keys of its rows."""
    columns = list(dict.fromkeys(column for row in table for column in row))
    buffer = io.StringIO()
    write_csv_rows(buffer, [columns, *([row.get(column) for column in columns] for row in table)])
    return BYTE_ORDER_MARK + buffer.getvalue()


def _get_overall_metrics(metrics: EvaluationMetrics) -> dict[str, PredictionMetrics]:
    return {
        "all, with readings" if has_interventions else "all": overall_metrics
        for has_interventions, overall_metrics in split_by_interventions(metrics).items()
    }


def flatten_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return one table row with the scalars of `metrics`, their interval bounds, and any outcome counts."""
    intervals = metrics.get("intervals", {})
    row = {}
    for name, value in metrics.items():
        if not isinstance(value, dict | list):
            row[name] = value
        if name in intervals:
            row[f"{name}_low"], row[f"{name}_high"] = intervals[name]
    return row | metrics.get("outcomes", {})


def _iter_curve_rows(metrics: EvaluationMetrics, key: str) -> Iterator[dict[str, Any]]:
    """Yield one row per point of the curve `key`, first for all cases and then for each subgroup."""
    subsets: list[tuple[str, str, PredictionMetrics]] = [
        ("", name, overall_metrics) for name, overall_metrics in _get_overall_metrics(metrics).items()
    ]
    suffix = ", with readings" if "readings" in metrics else ""
    subsets += [
        (subgroup["column"], subgroup["value"] + suffix, subgroup) for subgroup in metrics.get("by", {}).values()
    ]
    for column, name, subset_metrics in subsets:
        curves: Mapping[str, Any] = subset_metrics["curves"]
        yield from ({"column": column, "cases": name, **flatten_metrics(point)} for point in curves[key])


def _iter_correlation_rows(metrics: EvaluationMetrics) -> Iterator[dict[str, Any]]:
    correlations = metrics["correlations"]
    for (row, first_name), (column, second_name) in combinations(enumerate(correlations["names"]), 2):
        yield {
            "first": first_name,
            "second": second_name,
            "annotated": correlations["annotated"][row][column],
            "predicted": correlations["predicted"][row][column],
        }
