"""`Evaluation`, the dictionary of metrics that `fit` and `evaluate` return."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from clearcbm.metrics.schema import EvaluationMetrics, SubgroupMetrics
from clearcbm.reporting.evaluation.formats import get_evaluation_format
from clearcbm.reporting.evaluation.summary import group_by_column
from clearcbm.reporting.formatting import PrettyPrintMixin
from clearcbm.utils.errors import InputError, format_list

if TYPE_CHECKING:
    import pandas

    from clearcbm.reporting.plotting import Plot

# {table name: the columns that index its DataFrame}
INDEX_COLUMNS = {
    "overall": ["cases"],
    "classes": ["class"],
    "labels": ["label"],
    "concepts": ["concept"],
    "values": ["concept", "value"],
}


class Evaluation(PrettyPrintMixin, dict[str, Any]):
    """A model's metrics as a dictionary, with proportions in [0, 1]. It prints as a summary.

    `clearcbm.metrics.schema.EvaluationMetrics` lists the keys.

    Examples
    --------
    >>> evaluation = model.evaluate("new-site.csv", by="scanner")
    >>> evaluation["top1"], evaluation["intervals"]["top1"], evaluation["classes"]["melanoma"]["coverage"]
    """

    def __init__(self, metrics: Mapping[str, Any], table: str | None = None) -> None:
        super().__init__(metrics)
        self.table_path = table  # the source of the evaluated rows, if known

    @property
    def metrics(self) -> EvaluationMetrics:
        """This dictionary, typed for static checkers."""
        return cast(EvaluationMetrics, self)

    @property
    def subgroups(self) -> dict[str, dict[str, SubgroupMetrics]]:
        """{column: {value: metrics}}, for the columns that were passed as `by`."""
        return group_by_column(self.metrics)

    def get_warnings(self) -> list[str]:
        """Return the warnings that follow from the metrics, in descending order of severity."""
        return get_evaluation_format(self).get_warnings(self)

    def format_summary(self, max_classes: int | None = None) -> str:
        """Format the summary. `max_classes` limits its table to the positive classes and those of lowest recall."""
        return get_evaluation_format(self).format_summary(self, max_classes)

    def to_frame(self, of: str | None = None) -> "pandas.DataFrame":
        """Return one of the report's tables, with both bounds of each interval. Requires pandas.

        Parameters
        ----------
        of : str, optional
            "overall", "classes", "by", "concepts", "values", "confusion", "roc" and so on, as the report's CSV files
            are named. The default is the subgroups if `by` was passed, and otherwise the classes or "labels".

        Examples
        --------
        >>> model.evaluate("cases.csv", by="site").to_frame()
        """
        import pandas

        evaluation_format = get_evaluation_format(self)
        tables = evaluation_format.build_tables(self)
        name = of or ("by" if "by" in self else evaluation_format.default_table)
        if name not in tables:
            raise InputError(f"this evaluation has no table {name!r}: set `of` to one of {format_list(tables, 20)}")
        frame = pandas.DataFrame(tables[name])
        if name == "by" and "label" in frame:
            return frame.set_index(["column", "value", "label"])
        if name == "by":
            return frame.set_index(pandas.Index(list(self["by"]), name=self["by_column"]))
        return frame.set_index(INDEX_COLUMNS[name]) if name in INDEX_COLUMNS else frame

    def plot(self, chart: str | None = None) -> "Plot":
        """Return one of the report's charts as a Matplotlib figure.

        Parameters
        ----------
        chart : str, optional
            "confusion", the default, or "calibration". With annotated rows, also "corrections" or "correlations". With
            positive classes, also "roc", "risk-calibration" or "decision-curve", and for subgroups, such as
            "roc-by-site". A multilabel model has "roc", its default, and "risk-calibration".

        Examples
        --------
        >>> model.evaluation.plot("calibration").savefig("calibration.svg")
        """
        evaluation_format = get_evaluation_format(self)
        factories = evaluation_format.get_chart_factories(self)
        chart = chart or evaluation_format.default_chart
        if chart not in factories:
            raise InputError(
                f"this evaluation has no chart {chart!r}: set `chart` to one of {format_list(factories, 20)}"
            )
        return factories[chart]().apply_fallback_fonts()

    def __repr__(self) -> str:
        return self.format_summary()
