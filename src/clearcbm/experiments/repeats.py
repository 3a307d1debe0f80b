"""What the studies share: repeated fits on one embedded table, and the means and intervals over the repeats."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from scipy.special import stdtrit

from clearcbm.calibration.conformal import compute_group_weights
from clearcbm.calibration.model import CalibratedModel
from clearcbm.data.encoding import mask_annotations
from clearcbm.data.schema import MISSING
from clearcbm.data.split_plan import SplitPlan
from clearcbm.data.splits import EXCLUDED, TEST, TRAIN, VAL, assign_splits
from clearcbm.models.head_registry import DEFAULT_HEAD, HEADS
from clearcbm.models.heads import Head
from clearcbm.models.options import FitOptions
from clearcbm.reporting.plotting import MARKERS, SERIES_COLORS, Plot, style_axes
from clearcbm.training.calibration import calibrate_model
from clearcbm.training.heads.trainer import create_head_trainer
from clearcbm.training.pipeline import ConceptStage
from clearcbm.training.preparation import EmbeddedDataset
from clearcbm.utils.arrays import FloatArray
from clearcbm.utils.progress import track_progress

Measurement: TypeAlias = dict[str, Any]  # a CSV row: the study's `key_columns`, `repeat`, and metrics


class Trial:
    """One trained concept predictor and its scores on the test rows, which every head of a repeat shares."""

    def __init__(self, embedded_dataset: EmbeddedDataset, options: FitOptions) -> None:
        self.options = options
        self.first_stage = ConceptStage(embedded_dataset.select_rows(TRAIN), options)
        self.val_rows = embedded_dataset.select_rows(VAL)
        self.test_rows = embedded_dataset.select_rows(TEST)
        self.test_scores, _ = self.first_stage.predictor.predict_concepts(self.test_rows.inputs, self.test_rows.schema)
        self.head_inputs = self.append_covariates(self.test_scores)

    def append_covariates(self, scores: FloatArray) -> FloatArray:
        """Return the head inputs of the test rows, with `scores` as their concept scores."""
        return self.first_stage.covariate_indicators.build_head_inputs(scores, self.test_rows.covariates)

    def train_head(self, head_name: str) -> Head:
        """Train a head that only predicts the class: it has no intervention effects and no calibration."""
        trainer = create_head_trainer(replace(self.options, head=head_name), self.first_stage.covariate_indicators)
        return trainer.fit(self.first_stage.head_rows)

    def train_model(self, head_name: str) -> CalibratedModel:
        """Train a complete model with the head `head_name`, and calibrate it on the val rows."""
        options = replace(self.options, head=head_name)
        if options.coverage == HEADS[DEFAULT_HEAD].default_coverage:  # each head then takes its own default
            options = replace(options, coverage=HEADS[head_name].default_coverage)
        return calibrate_model(self.first_stage.train_head(options), self.val_rows)


@dataclass(frozen=True)
class Experiment:
    """The inputs of one execution of a study."""

    embedded_dataset: EmbeddedDataset
    options: FitOptions
    repeat_count: int

    @property
    def test_train_ratio(self) -> float:
        """The number of test groups, divided by the number of training and calibration groups."""
        plan = self.embedded_dataset.plan
        test_group_count = len(np.unique(plan.groups[plan.splits == TEST]))
        return test_group_count / len(np.unique(plan.groups[np.isin(plan.splits, (TRAIN, VAL))]))

    def iterate_splits(self) -> Iterator[tuple[int, EmbeddedDataset, FitOptions]]:
        """Yield each repeat's index, dataset and options. Repeat 0 uses the table's split; later ones resample it."""
        for repeat in track_progress(range(self.repeat_count), "Repeats", unit="repeat"):
            options = replace(self.options, seed=self.options.seed + repeat)
            dataset = resample_split(self.embedded_dataset, options.seed) if repeat else self.embedded_dataset
            yield repeat, dataset, options

    def iterate_trials(self) -> Iterator[tuple[int, Trial]]:
        """Yield each repeat's index, and the trial on its split."""
        return ((repeat, Trial(dataset, options)) for repeat, dataset, options in self.iterate_splits())


@dataclass(frozen=True)
class Study:
    """The definition of a study."""

    key_columns: tuple[str, ...]  # measurements that agree in these columns are averaged
    run_experiment: Callable[[Experiment], Iterator[Measurement]]
    plot_results: Callable[[Experiment, list[Measurement]], dict[str, Plot]]  # by file stem
    resamples_split: bool
    default_repeat_count: int = 5
    unprinted_columns: tuple[str, ...] = ()  # only in the CSV files


def resample_split(embedded_dataset: EmbeddedDataset, seed: int) -> EmbeddedDataset:
    """Draw a new split of the groups, with the same fraction of the labeled groups in each split."""
    plan = embedded_dataset.plan
    labels = embedded_dataset.dataset.labels
    is_eligible = (plan.splits != EXCLUDED) & (labels != MISSING)
    groups = plan.groups[is_eligible]
    group_counts = np.bincount(plan.splits[is_eligible], compute_group_weights(groups))
    fractions = (group_counts / group_counts.sum()).tolist()
    group_splits = np.full(len(labels), TRAIN, dtype=np.int8)
    group_splits[groups] = assign_splits(groups, labels[is_eligible], fractions, seed)
    splits = group_splits[plan.groups]
    splits[(plan.splits == EXCLUDED) | ((splits != TRAIN) & ~is_eligible)] = EXCLUDED
    return replace(embedded_dataset, plan=SplitPlan(splits, plan.groups))


def withhold_annotations(embedded_dataset: EmbeddedDataset, kept_fraction: float, seed: int) -> EmbeddedDataset:
    """Mask the annotations of all but `kept_fraction` of each class's annotated training rows."""
    dataset = embedded_dataset.dataset
    rng = np.random.default_rng(seed)
    is_withheld = np.zeros(len(dataset), dtype=bool)
    is_annotated = (embedded_dataset.plan.splits == TRAIN) & (dataset.codes != MISSING).any(axis=1)
    for label in np.unique(dataset.labels[is_annotated]):
        indices = rng.permutation(np.flatnonzero(is_annotated & (dataset.labels == label)))
        kept_count = max(1, round(kept_fraction * len(indices)))
        is_withheld[indices[kept_count:]] = True
    return replace(embedded_dataset, dataset=mask_annotations(dataset, is_withheld))


def summarize_measurements(
    measurements: Sequence[Measurement], key_columns: Sequence[str], test_train_ratio: float = 0
) -> list[Measurement]:
    """Group `measurements` by `key_columns`. Return each metric's mean, and as `_ci` its 95% t interval's half-width.

    Resampled splits of one table share rows, so more repeats cannot shrink an interval to zero. Following Nadeau and
    Bengio, the variance of the mean is s^2 * (1 / repeat count + `test_train_ratio`).
    """
    measurements_by_key: dict[tuple[object, ...], list[Measurement]] = {}
    for measurement in measurements:
        key = tuple(measurement.get(column) for column in key_columns)
        measurements_by_key.setdefault(key, []).append(measurement)
    metric_names = [name for name in list_columns(measurements) if name not in (*key_columns, "repeat")]
    summary_rows = []
    for key, repeats in measurements_by_key.items():
        row: Measurement = dict(zip(key_columns, key, strict=True)) | {"repeats": len(repeats)}
        for name in metric_names:
            values = np.array([repeat[name] for repeat in repeats if repeat.get(name) is not None], dtype=float)
            row[name] = float(values.mean()) if values.size else None
            row[f"{name}_ci"] = _compute_half_width(values, test_train_ratio) if values.size > 1 else None
        summary_rows.append(row)
    return summary_rows


def list_columns(rows: Sequence[Measurement]) -> list[str]:
    """Return the keys that occur in any of `rows`, in order of first occurrence."""
    return list(dict.fromkeys(column for row in rows for column in row))


def _compute_half_width(values: FloatArray, test_train_ratio: float) -> float:
    return float(stdtrit(values.size - 1, 0.975) * values.std(ddof=1) * np.sqrt(1 / values.size + test_train_ratio))


def plot_curves(
    axes: Axes, rows: Sequence[Measurement], series_column: str, x_column: str, y_column: str, x_scale: float = 1
) -> None:
    """Plot `y_column` in percent against `x_column`, as a line and an interval band for each `series_column` value."""
    for index, series_name in enumerate(dict.fromkeys(row[series_column] for row in rows)):
        series_rows = [row for row in rows if row[series_column] == series_name]
        x = _get_column_values(series_rows, x_column, x_scale)
        y = _get_column_values(series_rows, y_column, 100)
        half_widths = np.nan_to_num(_get_column_values(series_rows, f"{y_column}_ci", 100))
        cycle, style_index = divmod(index, len(SERIES_COLORS))
        color = SERIES_COLORS[style_index]
        line_style = "--" if cycle else "-"
        axes.plot(x, y, line_style, color=color, marker=MARKERS[style_index], markersize=4, label=series_name)
        axes.fill_between(x, y - half_widths, np.minimum(y + half_widths, 100), color=color, alpha=0.15, linewidth=0)
    style_axes(axes).legend(frameon=False, fontsize=9)


def plot_points(axes: Axes, rows: Sequence[Measurement], label_column: str, x_column: str, scale: float = 1) -> None:
    """Plot each row's `x_column` as a labeled point with its interval."""
    values = _get_column_values(rows, x_column, scale)
    half_widths = np.nan_to_num(_get_column_values(rows, f"{x_column}_ci", scale))
    axes.errorbar(values, range(len(rows)), xerr=half_widths, fmt="o", color=SERIES_COLORS[0], markersize=4, capsize=2)
    decimals = 1 if scale > 1 else 2
    for index, value in enumerate(values):
        text = f"{value:.{decimals}f}"
        axes.annotate(text, (value, index), (0, 5), textcoords="offset points", ha="center", fontsize=8)
    style_axes(axes, "x").set_yticks(range(len(rows)), [row[label_column] for row in rows], fontsize=9)
    axes.set_ylim(len(rows) - 0.5, -0.7)
    axes.margins(x=0.15)
    axes.ticklabel_format(axis="x", useOffset=False)


def _get_column_values(rows: Sequence[Measurement], column: str, scale: float) -> FloatArray:
    return scale * np.array([row[column] for row in rows], dtype=float)
