"""The charts of an evaluation, drawn from its metrics alone."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from textwrap import fill
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from clearcbm.metrics.schema import (
    CalibrationBin,
    EvaluationMetrics,
    InterventionPoint,
    PredictionMetrics,
    SubgroupMetrics,
    split_by_interventions,
)
from clearcbm.reporting.formatting import format_metric_with_interval, get_display_width, sort_class_names, wrap_text
from clearcbm.reporting.phrases import humanize_name
from clearcbm.reporting.plotting import (
    BLUE,
    GRAY,
    MARKERS,
    NARROW_WIDTH,
    SERIES_COLORS,
    Plot,
    format_distinct_labels,
    format_label,
    style_axes,
)

if TYPE_CHECKING:
    from clearcbm.metrics.multilabel import MultilabelMetrics

MetricsByLabel: TypeAlias = Mapping[str, PredictionMetrics]  # keyed by legend label
ChartFactories: TypeAlias = dict[str, Callable[[], Plot]]

MAX_CONFUSION_CLASSES = 16
MAX_COLUMN_LABEL_WIDTH = 12  # characters; with a longer class name, the confusion matrix numbers its columns
MAX_CLASS_LABEL_LENGTH = 44
MAX_CURVES = len(SERIES_COLORS)  # further curves would repeat a color
MIN_CURVE_ROWS = 10
MAX_LEGEND_LABEL_LENGTH = 36
LEGEND_LINE_HEIGHT = 0.19  # inches
MAX_PANELS = 20  # the report's CSV files have the curves of every label
MAX_PANEL_COLUMNS = 4
MAX_PANEL_TITLE_LENGTH = 24
PANEL_SIZE = 2.3  # inches
PANEL_MARGIN = 0.7


def get_chart_factories(metrics: EvaluationMetrics) -> ChartFactories:
    """Return {chart name: a function that plots it}, for the charts that `metrics` has the data for."""
    factories = _get_clinical_factories(metrics) if "curves" in metrics else {}
    factories["confusion"] = partial(_plot_confusion_matrix, metrics)
    factories["calibration"] = partial(_plot_reliability_diagram, metrics["calibration"]["bins"])
    if metrics["corrections"]:
        correlations = metrics["correlations"]
        matrices = {
            "Annotations": np.array(correlations["annotated"]),
            "Predicted scores": np.array(correlations["predicted"]),
        }
        factories["corrections"] = partial(_plot_intervention_curve, metrics["corrections"])
        factories["correlations"] = partial(plot_correlation_matrices, correlations["names"], matrices)
    return factories


def get_subgroup_suffixes(metrics: EvaluationMetrics) -> dict[str, str]:
    """Return {subgroup column: the unique suffix of its chart names}, such as "-by-skin-type"."""
    suffixes: dict[str, str] = {}
    for column in dict.fromkeys(subgroup["column"] for subgroup in metrics.get("by", {}).values()):
        suffix = "-by-" + ("-".join(re.findall(r"[^\W_]+", column.lower()))[:40] or "column")
        suffixes[column] = f"{suffix}_{len(suffixes) + 1}" if suffix in suffixes.values() else suffix
    return suffixes


def plot_correlation_matrices(names: Sequence[str], matrices: Mapping[str, ArrayLike]) -> Plot:
    """Plot `matrices`, keyed by title, side by side on one color scale. Undefined correlations are gray."""
    matrix_size = max(0.14 * len(names), 2.2)
    plot = Plot(3.4 + 0.7 * matrix_size * len(matrices), matrix_size + 0.7)
    all_axes = plot.subplots(1, len(matrices), sharey=True, squeeze=False)[0]
    for axes, (title, matrix) in zip(all_axes, matrices.items(), strict=True):
        values = np.array(matrix, dtype=float)
        image = axes.imshow(values, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="none", aspect="auto")
        axes.set(facecolor="#bbbbbb", xticks=[], xlabel="the same, in order")
        axes.set_title(title, fontsize=11)
    labels = format_distinct_labels([humanize_name(name).replace("=", ": ") for name in names], 38)
    all_axes[0].set_yticks(range(len(names)), labels, fontsize=8.5)
    for axes in all_axes[1:]:
        axes.tick_params(left=False)
    plot.colorbar(image, ax=all_axes, shrink=0.8, label="correlation")
    return plot


def _plot_confusion_matrix(metrics: EvaluationMetrics) -> Plot:
    """Plot the (true class, predicted class, row count) triples of `metrics`, for the most confused classes."""
    confusion = metrics["confusion"]
    cells = [(str(true_class), str(predicted_class), int(count)) for true_class, predicted_class, count in confusion]
    error_counts = Counter[str]()
    class_sizes = Counter[str]()
    for true_class, predicted_class, count in cells:
        class_sizes[true_class] += count
        error_counts.update(dict.fromkeys((true_class, predicted_class), 0 if true_class == predicted_class else count))
    names = sort_class_names(metrics, (name for name, _ in error_counts.most_common(MAX_CONFUSION_CLASSES)))
    labels = format_distinct_labels(names, MAX_CLASS_LABEL_LENGTH)
    has_short_names = max(map(get_display_width, names)) <= MAX_COLUMN_LABEL_WIDTH
    if not has_short_names:
        line_width = MAX_CLASS_LABEL_LENGTH // 2 + 4
        labels = [f"{fill(label, line_width)} [{number}]" for number, label in enumerate(labels, start=1)]
    matrix_size = max(0.36 * len(names), 1.8)
    label_width = 0.08 * max(get_display_width(line) for label in labels for line in label.splitlines())
    bottom_margin = 0.9 + 0.7 * label_width if has_short_names else 0.9
    plot = Plot(matrix_size + label_width + 0.6, matrix_size + bottom_margin)
    axes = plot.add_subplot()
    fractions = np.zeros((len(names), len(names)))
    for true_class, predicted_class, count in cells:
        if true_class in names and predicted_class in names:
            row = names.index(true_class)
            column = names.index(predicted_class)
            fractions[row, column] = count / class_sizes[true_class]
            text_color = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, f"{count:,}", ha="center", va="center", fontsize=9, color=text_color)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none", aspect="auto")
    ticks = range(len(names))
    if has_short_names:
        axes.set_xticks(ticks, labels, rotation=40, ha="right", rotation_mode="anchor", fontsize=9)
    else:
        axes.set_xticks(ticks, [f"[{index + 1}]" for index in ticks], fontsize=9)
    axes.set_yticks(ticks, labels, fontsize=9)
    title = f"The {MAX_CONFUSION_CLASSES} most confused classes" if len(error_counts) > MAX_CONFUSION_CLASSES else ""
    axes.set(xlabel="nearest class", ylabel="true class", title=title)
    return plot


def _plot_reliability_diagram(bins: Sequence[CalibrationBin]) -> Plot:
    plot = Plot(NARROW_WIDTH, 3.2)
    axes = style_axes(plot.add_subplot(), "both")
    confidences = np.array([calibration_bin["confidence"] for calibration_bin in bins])
    accuracies = np.array([calibration_bin["top1"] for calibration_bin in bins])
    row_counts = np.array([calibration_bin["rows"] for calibration_bin in bins])
    _draw_diagonal(axes)
    marker_areas = 14 + 220 * row_counts / row_counts.max()
    axes.scatter(100 * confidences, 100 * accuracies, s=marker_areas, color=BLUE, clip_on=False)
    axes.set(xlabel="stated probability (%)", ylabel="right (%)", xlim=(0, 104), ylim=(-4, 106))
    return plot


def _plot_intervention_curve(curve: Sequence[InterventionPoint]) -> Plot:
    plot = Plot(NARROW_WIDTH, 3.2)
    axes = style_axes(plot.add_subplot())
    top1 = [100 * point["top1"] for point in curve]
    axes.plot([100 * point["share"] for point in curve], top1, color=BLUE, marker="o")
    axes.set(xlabel="concepts read (%)", ylabel="top-1 (%)", ylim=(min(top1) - 5, min(max(top1) + 5, 100.5)))
    return plot


def _get_clinical_factories(metrics: EvaluationMetrics) -> ChartFactories:
    """Return the factories of the referral curves, for all rows and for the subgroups of each column."""
    overall_series = {
        "with readings" if has_interventions else "model alone": series_metrics
        for has_interventions, series_metrics in split_by_interventions(metrics).items()
    }
    factories = _get_curve_factories(overall_series, suffix="", title="")
    for column, suffix in get_subgroup_suffixes(metrics).items():
        subgroups = [subgroup for subgroup in metrics["by"].values() if subgroup["column"] == column]
        title = format_label(column, MAX_LEGEND_LABEL_LENGTH // 2)
        if "readings" in metrics:
            title += ", with readings"
        factories |= _get_curve_factories(_select_largest_subgroups(subgroups), suffix, title)
    return factories


def _select_largest_subgroups(subgroups: list[SubgroupMetrics]) -> MetricsByLabel:
    """Select the `MAX_CURVES` largest `subgroups` that have at least `MIN_CURVE_ROWS` rows, in their given order."""
    eligible = [subgroup for subgroup in subgroups if subgroup["rows"] >= MIN_CURVE_ROWS]
    indices = sorted(range(len(eligible)), key=lambda index: -eligible[index]["rows"])[:MAX_CURVES]
    selected = [eligible[index] for index in sorted(indices)]
    labels = format_distinct_labels([subgroup["value"] for subgroup in selected], MAX_LEGEND_LABEL_LENGTH)
    return dict(zip(labels, selected, strict=True))


def _get_curve_factories(series: MetricsByLabel, suffix: str, title: str) -> ChartFactories:
    if not series:
        return {}
    draw_functions = dict(CURVE_DRAWERS)
    if not any(metrics["curves"]["roc"] for metrics in series.values()):
        del draw_functions["roc"]
    return {name + suffix: partial(_plot_curves, draw, series, title) for name, draw in draw_functions.items()}


def _plot_curves(draw: Callable[[Axes, MetricsByLabel], None], series: MetricsByLabel, title: str) -> Plot:
    """Plot `series` with `draw`, above a legend that lists every line with a `gid`."""
    plot = Plot(NARROW_WIDTH, NARROW_WIDTH)
    axes = style_axes(plot.add_subplot(), "both")
    draw(axes, series)
    lines = [line for line in axes.lines if line.get_gid()]
    labels = ["\n".join(wrap_text(str(line.get_label()), MAX_LEGEND_LABEL_LENGTH + 8)) for line in lines]
    legend_line_count = bool(title) + sum(label.count("\n") + 1 for label in labels)
    plot.set_figheight(NARROW_WIDTH - 0.3 + LEGEND_LINE_HEIGHT * legend_line_count)
    plot.legend(lines, labels, loc="outside lower left", title=title, alignment="left", frameon=False, fontsize=9)
    return plot


def _draw_diagonal(axes: Axes) -> None:
    axes.plot([0, 100], [0, 100], color=GRAY, linestyle="--", linewidth=1)


def _draw_series(axes: Axes, index: int, label: str, x: list[float], y: list[float], **style: Any) -> None:
    axes.plot(x, y, label=label, gid=f"series-{len(axes.lines)}", color=SERIES_COLORS[index], **style)


def _draw_roc_curves(axes: Axes, series: MetricsByLabel) -> None:
    _draw_diagonal(axes)
    for index, (label, metrics) in enumerate(series.items()):
        if metrics["sensitivity"] is None or metrics["specificity"] is None:
            continue
        points = metrics["curves"]["roc"]
        false_positive_rates = [100 * (1 - point["specificity"]) for point in points]
        sensitivities = [100 * point["sensitivity"] for point in points]
        auroc = format_metric_with_interval(metrics, "auroc")
        _draw_series(axes, index, f"{label}: {auroc}", false_positive_rates, sensitivities)
        operating_point = 100 * (1 - metrics["specificity"]), 100 * metrics["sensitivity"]
        axes.plot(*operating_point, marker=MARKERS[index], color=SERIES_COLORS[index], markeredgecolor="black")
    axes.set(xlabel="100 - specificity (%)", ylabel="sensitivity (%)", xlim=(-3, 103), ylim=(-3, 103))


def _draw_risk_calibration(axes: Axes, series: MetricsByLabel) -> None:
    _draw_diagonal(axes)
    max_value = 0.0
    for index, (label, metrics) in enumerate(series.items()):
        bins = metrics["curves"]["risk_calibration"]
        risks = [100 * risk_bin["risk"] for risk_bin in bins]
        observed = [100 * risk_bin["observed"] for risk_bin in bins]
        lower_bounds, upper_bounds = 100 * np.array([risk_bin["intervals"]["observed"] for risk_bin in bins]).T
        _draw_series(axes, index, label, risks, observed, marker=MARKERS[index], markersize=5, linewidth=1)
        axes.vlines(risks, lower_bounds, upper_bounds, color=SERIES_COLORS[index], alpha=0.35)
        max_value = max(max_value, *risks, *upper_bounds)
    limits = -0.03 * max_value, 1.03 * max_value
    axes.set(xlabel="stated risk (%)", ylabel="positive cases (%)", xlim=limits, ylim=limits)


def _draw_decision_curves(axes: Axes, series: MetricsByLabel) -> None:
    prevalences = {metrics["prevalence"] or 0.0 for metrics in series.values()}
    for index, (label, metrics) in enumerate(series.items()):
        points = metrics["curves"]["decision"]
        thresholds = [100 * point["threshold"] for point in points]
        _draw_series(axes, index, label, thresholds, [point["net_benefit"] for point in points])
        refer_all_benefits = [point["net_benefit_of_referring_all"] for point in points]
        color = "black" if len(prevalences) == 1 else SERIES_COLORS[index]
        axes.plot(thresholds, refer_all_benefits, color=color, linestyle="--", linewidth=1)
    axes.plot([], [], color="black", linestyle="--", linewidth=1, label="refer all", gid="all")
    axes.plot([0, 100], [0, 0], color="black", linewidth=1, label="refer none", gid="none")
    max_benefit = max(*prevalences, 0.01)
    y_limits = -0.15 * max_benefit, 1.05 * max_benefit
    axes.set(xlabel="risk from which to refer (%)", ylabel="net benefit", xlim=(0, 100), ylim=y_limits)


CURVE_DRAWERS = {
    "roc": _draw_roc_curves,
    "risk-calibration": _draw_risk_calibration,
    "decision-curve": _draw_decision_curves,
}


def get_label_chart_factories(metrics: "MultilabelMetrics") -> ChartFactories:
    """Return {chart name: a function that plots it}, for the labels that have both outcomes."""
    labels = dict([(name, label) for name, label in metrics["targets"].items() if label["curves"]["roc"]][:MAX_PANELS])
    return {name: partial(_plot_panels, CURVE_DRAWERS[name], labels) for name in ("roc", "risk-calibration") if labels}


def _plot_panels(draw: Callable[[Axes, MetricsByLabel], None], labels: MetricsByLabel) -> Plot:
    """Draw each of `labels` in a panel. The layout is fixed, since solving it takes longer than drawing."""
    column_count = min(len(labels), MAX_PANEL_COLUMNS)
    row_count = math.ceil(len(labels) / column_count)
    width, height = PANEL_SIZE * column_count + PANEL_MARGIN / 2, PANEL_SIZE * row_count + PANEL_MARGIN / 2
    plot = Plot(width, height)
    plot.set_layout_engine(None)
    plot.subplots_adjust(
        PANEL_MARGIN / width, PANEL_MARGIN / height, 1 - 0.1 / width, 1 - 0.3 / height, wspace=0.25, hspace=0.35
    )
    titles = format_distinct_labels(list(labels), MAX_PANEL_TITLE_LENGTH)
    for number, (title, metrics) in enumerate(zip(titles, labels.values(), strict=True), start=1):
        axes = style_axes(plot.add_subplot(row_count, column_count, number), "both")
        draw(axes, {title: metrics})
        axis_labels = axes.get_xlabel(), axes.get_ylabel()
        axes.set(xlabel="", ylabel="")
        axes.set_title(title, fontsize=10)
        axes.locator_params(nbins=3)
    plot.supxlabel(axis_labels[0], fontsize=10)
    plot.supylabel(axis_labels[1], fontsize=10, x=0.05 / width)
    return plot
