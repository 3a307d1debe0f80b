"""The complete evaluation of a model, overall and by subgroup, as `evaluate` returns it and the report shows it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from clearcbm.calibration.conformal import compute_group_weights
from clearcbm.calibration.model import CalibratedModel, PredictionBatch
from clearcbm.calibration.shift import is_shifted
from clearcbm.data.dataset import Dataset
from clearcbm.data.rows import Rows
from clearcbm.data.tables.columns import Column
from clearcbm.data.text import parse_number, split_names, to_natural_sort_key
from clearcbm.metrics.classification import compute_group_mean, compute_set_metrics, compute_within_class_weights
from clearcbm.metrics.completeness import add_completeness_metrics
from clearcbm.metrics.concepts import (
    compute_aggregate_concept_metrics,
    compute_concept_correlations,
    compute_concept_metrics,
    compute_f1_counts,
    compute_macro_f1,
    compute_subgroup_f1,
    fill_absent_value_counts,
)
from clearcbm.metrics.image_count import add_image_count_metrics
from clearcbm.metrics.schema import (
    CalibrationBin,
    CalibrationMetrics,
    ClassMetrics,
    CommonMetrics,
    EvaluationMetrics,
    Interval,
    InterventionMetrics,
    InterventionPoint,
    SubgroupMetrics,
)
from clearcbm.metrics.scored import HeldOutPredictions, PredictionEvaluator, widen_intervals
from clearcbm.training.heads.interventions import sample_subset_mask
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray, encode_one_hot
from clearcbm.utils.errors import InputError, format_option
from clearcbm.utils.intervals import compute_bootstrap_interval, compute_mean_interval

VIEWS_COLUMN = "views"  # a column that `by` can name for a model of fixed views
MISSING_LABEL = "(blank)"
MAX_STORED_SUBGROUPS = 50
MAX_DISCRETE_VALUES = 30  # a numeric column with more distinct values is continuous, and is split at its quartiles

INTERVENTION_FRACTIONS = (0, 0.2, 0.4, 0.6, 0.8, 1)
MIN_INTERVENTION_SAMPLES = 2000  # random concept subsets for each fraction, over all rows
CALIBRATION_BIN_COUNT = 10


class Subgroup(NamedTuple):
    column: str
    value: str
    indices: IntArray  # into the evaluated rows


def resolve_subgroup_columns(by: str | Iterable[str] | None, data: Dataset) -> list[Column]:
    """Return the distinct columns of `data` that `by` names, as a list or as comma-separated text."""
    if by and data.column_mapping.views and not data.raw_table.find_column(VIEWS_COLUMN):
        data = data.replace_columns([_build_views_column(data)])
    if isinstance(by, str):
        by = split_names(by, (column.name for column in data.columns))
    columns_by_name = {column.name: column for column in map(data.column, by or ())}
    data.raw_table.reject_conflicts(columns_by_name)
    return list(columns_by_name.values())


def list_default_subgroups(data: Dataset) -> list[Column]:
    """Return the column of the fixed views that each case has, if the cases of `data` differ in them."""
    columns = [_build_views_column(data)] if data.column_mapping.views else []
    return [column for column in columns if len(column.values) > 1]


def _build_views_column(data: Dataset) -> Column:
    views = data.column_mapping.views
    selection = data.images.select_sources(np.arange(len(data)))
    view_mask = np.zeros((len(data), len(views)), dtype=bool)
    view_mask[selection.row_positions, selection.slots] = True
    distinct_masks, codes = np.unique(view_mask, axis=0, return_inverse=True)
    return Column(VIEWS_COLUMN, tuple(" + ".join(compress(views, mask)) for mask in distinct_masks), codes.ravel())


def check_subgroups_shareable(columns: Sequence[Column], data: Dataset) -> None:
    """Raise if the values of `columns` may identify patients. A saved model stores them, and is meant to be shared."""
    for column in columns:
        subgroup_count = len(list(find_subgroups([column], np.arange(len(data)))))
        is_group_column = data.groups is not None and column.name == data.groups.name
        if is_group_column or subgroup_count > MAX_STORED_SUBGROUPS:
            raise InputError(
                f"{format_option('by', column.name)} would store its {subgroup_count:,} values in the model, and they "
                "may identify patients. Pass it to `evaluate` instead, whose report is not stored in the model"
            )


def find_subgroups(columns: Sequence[Column], table_indices: IntArray) -> Iterator[Subgroup]:
    """Yield each column's subgroups of the rows at `table_indices`, in natural order, with missing values last."""
    for column in columns:
        codes = column.codes[table_indices]
        is_filled = column.is_filled[table_indices]
        numbers = np.array([parse_number(value) for value in column.values], dtype=float)
        if len(numbers) > MAX_DISCRETE_VALUES and not np.isnan(numbers).any():
            yield from _split_at_quartiles(column.name, np.append(numbers, np.nan)[codes])
        else:
            distinct_codes = np.unique(codes[is_filled]).tolist()
            for code in sorted(distinct_codes, key=lambda code: to_natural_sort_key(column.values[code])):
                yield Subgroup(column.name, column.values[code], np.flatnonzero(codes == code))
        if not is_filled.all():
            yield Subgroup(column.name, MISSING_LABEL, np.flatnonzero(~is_filled))


def _split_at_quartiles(column_name: str, numbers: FloatArray) -> Iterator[Subgroup]:
    is_filled = ~np.isnan(numbers)
    if not is_filled.any():
        return
    bin_indices = np.searchsorted(np.quantile(numbers[is_filled], [0.25, 0.5, 0.75], method="lower"), numbers)
    for bin_index in np.unique(bin_indices[is_filled]):
        indices = np.flatnonzero(is_filled & (bin_indices == bin_index))
        bounds = dict.fromkeys(f"{bound:.12g}" for bound in (numbers[indices].min(), numbers[indices].max()))
        yield Subgroup(column_name, " to ".join(bounds), indices)


def evaluate_model(
    model: CalibratedModel, rows: Rows, by: Sequence[Column] = (), interventions: FloatArray | None = None
) -> EvaluationMetrics:
    """Evaluate `model` on `rows`, and on the subgroups of the columns `by`. Concept metrics ignore `interventions`."""
    return evaluate_predictions(HeldOutPredictions.from_model(model, rows, interventions), model, by)


def evaluate_predictions(
    held_out: HeldOutPredictions, model: CalibratedModel, by: Sequence[Column] = ()
) -> EvaluationMetrics:
    """Evaluate `held_out` as an estimate for `model`, whether that model or its folds' models made the predictions."""
    rows = held_out.rows
    labels = rows.labels
    concepts = held_out.concept_predictions
    predictions = held_out.predictions
    predicted_classes = predictions.predicted_classes
    referral = model.decision_rule.referral
    evaluator = PredictionEvaluator(rows, predictions, referral.positive if referral else (), held_out.alternatives)
    class_sizes = np.bincount(labels, compute_group_weights(rows.groups), len(rows.classes))
    confidence = predictions.probabilities.max(axis=1)
    metrics = EvaluationMetrics(
        **evaluator.compute_metrics(),
        **compute_common_metrics(held_out, model),
        classes_not_scored=[name for name, size in zip(rows.classes, class_sizes, strict=True) if not size],
        top1_commonest_class=float(class_sizes.max() / class_sizes.sum()),
        top1_black_box=compute_group_mean(held_out.is_probe_correct, rows.groups),
        top1_hard_concepts=compute_group_mean(held_out.hard_concept_classes == labels, rows.groups),
        classes={rows.classes[label]: evaluator.compute_class_metrics(label) for label in np.unique(labels).tolist()},
        confusion=_count_confusion_pairs(rows, predicted_classes),
        calibration=_compute_calibration_metrics(confidence, predicted_classes == labels, rows.groups),
        concepts=compute_concept_metrics(rows, concepts.scores, model.concept_frequencies, held_out.class_reliance),
        corrections=_compute_intervention_curve(held_out),
        correlations=compute_concept_correlations(rows, concepts.scores),
    )
    bootstrap_intervals = _compute_bootstrap_intervals(rows, predictions, list(metrics["classes"].values()))
    metrics["intervals"] |= _widen_bootstrap_intervals(bootstrap_intervals, metrics, rows, held_out.alternatives)
    add_completeness_metrics(metrics, held_out, model)
    add_image_count_metrics(metrics, rows, predictions, model)
    if model.task.is_ordered:
        metrics["order"] = list(model.classes)
    if referral:
        metrics["positive"] = list(model.positive_classes)
        metrics["target_sensitivity"] = referral.sensitivity if referral.targets_sensitivity else None
    if held_out.interventions is not None:
        baseline = replace(evaluator, predictions=held_out.predict_with_interventions(None))
        metrics["readings"] = _compute_intervention_metrics(baseline, predictions)
    elif referral and rows.is_annotated.any() and model.influential_concepts.any():
        interventions = np.where(model.influential_concepts[rows.schema.concept_indices], rows.interventions, np.nan)
        intervened = held_out.predict_with_interventions(interventions)
        alternatives = held_out.predict_alternatives(interventions)
        intervened_evaluator = PredictionEvaluator(rows, intervened, referral.positive, alternatives)
        metrics["with_readings"] = intervened_evaluator.compute_metrics()
    if by:
        metrics["by_column"] = ", ".join(column.name for column in by)
        metrics["by"] = _compute_subgroup_metrics(evaluator, concepts.scores, by)
    return metrics


def compute_common_metrics(held_out: HeldOutPredictions, model: CalibratedModel) -> CommonMetrics:
    rows, concepts = held_out.rows, held_out.concept_predictions
    rule = model.reference_target.decision_rule
    group_count = len(np.unique(rows.groups))
    return CommonMetrics(
        **compute_aggregate_concept_metrics(rows.schema, concepts.scores, rows.annotations, rows.groups),
        groups=group_count,
        unit="group" if group_count < len(rows) else model.row_noun,
        confidence=model.options.confidence,
        coverage_kind=model.options.coverage,
        shifted=is_shifted(rule.rows, concepts.ood_scores, rows.groups, rule.view_rows, concepts.view_mask),
    )


def _count_confusion_pairs(rows: Rows, predicted_classes: IntArray) -> list[list[str | int]]:
    """Return the nonzero cells of the confusion matrix, as [true class, predicted class, row count]."""
    pairs, counts = np.unique([rows.labels, predicted_classes], axis=1, return_counts=True)
    return [
        [rows.classes[true_class], rows.classes[predicted_class], int(count)]
        for (true_class, predicted_class), count in zip(pairs.T, counts, strict=True)
    ]


def _compute_subgroup_metrics(
    evaluator: PredictionEvaluator, scores: FloatArray, by: Sequence[Column]
) -> dict[str, SubgroupMetrics]:
    rows = evaluator.rows
    schema = rows.schema
    f1_counts = compute_f1_counts(schema, schema.predict_codes(scores), rows.codes, rows.groups)
    metrics = {}
    for column, value, indices in find_subgroups(by, rows.table_indices):
        annotations, groups = rows.annotations[indices], rows.groups[indices]
        concept_metrics = compute_aggregate_concept_metrics(schema, scores[indices], annotations, groups)
        metrics[value if len(by) == 1 else f"{column}={value}"] = SubgroupMetrics(
            column=column,
            value=value,
            **evaluator.compute_metrics(indices),
            concept_accuracy=concept_metrics["concept_accuracy"],
            concept_macro_f1=compute_subgroup_f1(schema, f1_counts, rows, indices),
        )
    return metrics


def _compute_intervention_metrics(baseline: PredictionEvaluator, intervened: PredictionBatch) -> InterventionMetrics:
    """Compare the `intervened` predictions with the `baseline`, which has the same rows without interventions."""
    labels = baseline.rows.labels
    was_correct = baseline.predictions.predicted_classes == labels
    is_correct = intervened.predicted_classes == labels
    return InterventionMetrics(
        rows=int(np.any(~np.isnan(intervened.interventions), axis=1).sum()),
        mended=int((is_correct & ~was_correct).sum()),
        spoilt=int((was_correct & ~is_correct).sum()),
        not_guaranteed=int((~intervened.is_guaranteed).sum()),
        without=baseline.compute_metrics(),
    )


def _compute_bootstrap_intervals(
    rows: Rows, predictions: PredictionBatch, class_metrics: list[ClassMetrics]
) -> dict[str, Interval]:
    intervals = {"balanced_accuracy": _compute_balanced_accuracy_interval(rows, predictions, class_metrics)}
    set_sizes = predictions.sets.sum(axis=1)
    is_nonempty = set_sizes > 0
    if is_nonempty.any():
        groups = rows.groups[is_nonempty]
        counts = np.column_stack([set_sizes, is_nonempty])[is_nonempty] * compute_group_weights(groups)[:, None]
        intervals["set_size"] = compute_bootstrap_interval(counts, groups, lambda totals: totals[:, 0] / totals[:, 1])
    is_annotated = rows.is_annotated
    if is_annotated.any():
        groups = rows.groups[is_annotated]
        predicted_codes = rows.schema.predict_codes(predictions.scores[is_annotated])
        counts = compute_f1_counts(rows.schema, predicted_codes, rows.codes[is_annotated], groups)
        sample_totals = counts.sum(axis=0)
        intervals["concept_macro_f1"] = compute_bootstrap_interval(
            counts,
            groups,
            lambda totals: compute_macro_f1(rows.schema, fill_absent_value_counts(totals, sample_totals)),
        )
    return intervals


def _compute_balanced_accuracy_interval(
    rows: Rows, predictions: PredictionBatch, class_metrics: list[ClassMetrics]
) -> Interval:
    """Return the union of the bootstrap interval and the interval from the classes' own.

    The bootstrap captures the correlation between a group's classes, but gives no variance to a small class whose rows
    are all correct or all incorrect.
    """

    def compute_balanced_accuracy(totals: FloatArray) -> FloatArray:
        correct_counts, class_sizes = np.split(totals, 2, axis=1)
        return (correct_counts / np.maximum(class_sizes, 1e-9)).sum(axis=1) / (class_sizes > 0).sum(axis=1)

    weights = compute_within_class_weights(rows.labels, rows.groups)
    class_weights = encode_one_hot(rows.labels, len(rows.classes)) * weights[:, None]
    correct_weights = class_weights * (predictions.predicted_classes == rows.labels)[:, None]
    counts = np.hstack([correct_weights, class_weights])
    bootstrap_lower, bootstrap_upper = compute_bootstrap_interval(counts, rows.groups, compute_balanced_accuracy)
    lower, upper = compute_mean_interval(
        [metrics["top1"] for metrics in class_metrics], [metrics["intervals"]["top1"] for metrics in class_metrics]
    )
    return [min(bootstrap_lower, lower), max(bootstrap_upper, upper)]


def _widen_bootstrap_intervals(
    intervals: dict[str, Interval], metrics: EvaluationMetrics, rows: Rows, alternatives: Sequence[PredictionBatch]
) -> dict[str, Interval]:
    alternative_metrics = [
        {
            **compute_set_metrics(predictions.predicted_classes, predictions.sets, rows.labels, rows.groups),
            **compute_aggregate_concept_metrics(rows.schema, predictions.scores, rows.annotations, rows.groups),
        }
        for predictions in alternatives
    ]
    widened: dict[str, Interval] = {}
    for name, interval in intervals.items():
        bounds = (1.0, float(len(rows.classes))) if name == "set_size" else (0.0, 1.0)
        widened |= widen_intervals({name: interval}, metrics, alternative_metrics, bounds)
    return widened


def _compute_calibration_metrics(confidence: FloatArray, is_correct: BoolArray, groups: IntArray) -> CalibrationMetrics:
    """Compute the reliability diagram and the expected calibration error, in equal-width bins of `confidence`."""
    bin_indices = np.minimum((confidence * CALIBRATION_BIN_COUNT).astype(int), CALIBRATION_BIN_COUNT - 1)
    weights = compute_group_weights(groups)
    row_counts = np.bincount(bin_indices, minlength=CALIBRATION_BIN_COUNT)
    weight_sums = np.bincount(bin_indices, weights, CALIBRATION_BIN_COUNT)
    confidence_sums = np.bincount(bin_indices, confidence * weights, CALIBRATION_BIN_COUNT)
    correct_sums = np.bincount(bin_indices, is_correct * weights, CALIBRATION_BIN_COUNT)
    bins = [
        CalibrationBin(
            rows=int(row_counts[index]),
            confidence=float(confidence_sums[index] / weight_sums[index]),
            top1=float(correct_sums[index] / weight_sums[index]),
        )
        for index in np.flatnonzero(row_counts)
    ]
    return CalibrationMetrics(error=float(np.abs(confidence_sums - correct_sums).sum() / weight_sums.sum()), bins=bins)


def _compute_intervention_curve(held_out: HeldOutPredictions) -> list[InterventionPoint]:
    """Compute top-1 accuracy as a random fraction of each row's concepts is set to its annotation, where it has one."""
    rows = held_out.rows
    if not rows.is_annotated.any():
        return []
    repeat_count = max(1, MIN_INTERVENTION_SAMPLES // len(rows))
    indices = np.tile(np.arange(len(rows)), repeat_count)
    rng = np.random.default_rng(0)
    curve = []
    for fraction in INTERVENTION_FRACTIONS:
        is_intervened = sample_subset_mask((len(indices), len(rows.schema)), fraction, rng)
        interventions = np.where(is_intervened[:, rows.schema.concept_indices], rows.interventions[indices], np.nan)
        distances = held_out.compute_intervened_distances(indices, interventions)
        is_correct = distances.argmin(axis=1) == rows.labels[indices]
        row_accuracy = is_correct.reshape(repeat_count, len(rows)).mean(axis=0)
        curve.append(InterventionPoint(share=fraction, top1=compute_group_mean(row_accuracy, rows.groups)))
    return curve
