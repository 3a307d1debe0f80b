"""The choice of the functions that present an evaluation: those for one class, or those for yes/no labels."""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from clearcbm.reporting.evaluation.multilabel_summary import (
    build_label_summary,
    build_label_tables,
    format_label_summary,
    get_label_warnings,
)
from clearcbm.reporting.evaluation.summary import EvaluationSummary, build_summary, format_summary
from clearcbm.reporting.evaluation.tables import Table, build_metric_tables
from clearcbm.reporting.warnings import get_metric_warnings

if TYPE_CHECKING:
    from clearcbm.reporting.evaluation.charts import ChartFactories


class EvaluationFormat(NamedTuple):
    """Each function takes the evaluation's metrics."""

    build_summary: Callable[[Any], EvaluationSummary]
    format_summary: Callable[[Any, int | None], str]
    get_warnings: Callable[[Any], list[str]]
    build_tables: Callable[[Any], dict[str, Table]]
    chart_function: str  # as "module:attribute", since Matplotlib is slow to import
    default_table: str
    default_chart: str

    def get_chart_factories(self, metrics: Mapping[str, Any]) -> "ChartFactories":
        factories: ChartFactories = resolve_name(self.chart_function)(metrics)
        return factories


CLASS_FORMAT = EvaluationFormat(
    build_summary=build_summary,
    format_summary=format_summary,
    get_warnings=get_metric_warnings,
    build_tables=build_metric_tables,
    chart_function="clearcbm.reporting.evaluation.charts:get_chart_factories",
    default_table="classes",
    default_chart="confusion",
)
LABEL_FORMAT = EvaluationFormat(
    build_summary=build_label_summary,
    format_summary=lambda metrics, _: format_label_summary(metrics),  # no label is omitted
    get_warnings=get_label_warnings,
    build_tables=build_label_tables,
    chart_function="clearcbm.reporting.evaluation.charts:get_label_chart_factories",
    default_table="labels",
    default_chart="roc",
)


def get_evaluation_format(metrics: Mapping[str, Any]) -> EvaluationFormat:
    return LABEL_FORMAT if "targets" in metrics else CLASS_FORMAT
