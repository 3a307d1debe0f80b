"""Concept metrics: the agreement of scores with annotations, and whether each concept is predicted reliably.

Reliability is assessed for each value separately, because a frequent value would mask a rare one.
"""

import numpy as np

from clearcbm.data.correlations import compute_correlations, select_high_variance_columns
from clearcbm.data.rows import Rows
from clearcbm.data.schema import MISSING, ConceptSchema
from clearcbm.explain.counterfactuals import get_value_table
from clearcbm.metrics.clinical import StratifiedAuroc, compute_stratified_auroc
from clearcbm.metrics.schema import (
    AggregateConceptMetrics,
    ConceptMetrics,
    Correlations,
    GradeMetrics,
    ReliabilityReason,
    ReliabilityStatus,
    ValueMetrics,
)
from clearcbm.models.concepts import ConceptFrequencies
from clearcbm.utils.arrays import (
    Array,
    BoolArray,
    FloatArray,
    IntArray,
    average_by_index,
    factorize_values,
    sum_by_index,
)

MIN_F1_GROUPS = 20  # annotated groups, for a subgroup to get an F1
MIN_CASES = 5  # with a value and without it, to assess the value
MIN_WITHIN_CLASS_CASES = 20  # exceptions to their class, to conclude that a score only tracks the class
MIN_WITHIN_CLASS_VARIANCE = 0.25  # of the annotations' variance; with less, the class nearly determines the concept
MIN_RECALL = 0.5
MIN_CORRELATION = 0.3  # for a graded concept; the threshold is higher with few rows
ONE_SIDED_Z = 1.645
STATUS_BY_REASON: dict[ReliabilityReason, ReliabilityStatus] = {
    "seen": "trusted",
    "mostly missed": "unreliable",
    "no better than guessing": "unreliable",
    "follows the class": "unreliable",
    "determined by the class": "not judged",
    "too few cases": "not judged",
    "no variation": "not judged",
    "not annotated": "not judged",
}


def compute_cell_weights(is_annotated: BoolArray, groups: IntArray | None) -> FloatArray:
    """Return (rows, columns) weights that sum to 1 over a group's annotated cells in each column.

    If `groups` is None, every annotated cell has weight 1.
    """
    if groups is None or len(np.unique(groups)) == len(groups):
        return is_annotated.astype(np.float32)
    group_indices = factorize_values(groups)
    cell_counts = sum_by_index(group_indices, is_annotated, int(group_indices.max()) + 1)
    return is_annotated / np.maximum(cell_counts[group_indices], 1)


def compute_f1_counts(
    schema: ConceptSchema, predicted_codes: IntArray, true_codes: IntArray, groups: IntArray | None = None
) -> FloatArray:
    """Return each row's terms of F1 for every concept value: the numerators 2 TP, then the denominators 2 TP + FP + FN.

    The shape is (rows, 2 * values), so that a sum over any subset of the rows gives that subset's F1.
    """
    table = get_value_table(schema)
    true_codes = true_codes[:, table.concepts]
    is_annotated = true_codes != MISSING
    is_predicted = (predicted_codes[:, table.concepts] == table.codes) & is_annotated
    is_true = true_codes == table.codes
    weights = compute_cell_weights(is_annotated, groups)
    return np.hstack([2 * weights * (is_predicted & is_true), weights * is_predicted + weights * is_true])


def compute_concept_f1(schema: ConceptSchema, totals: Array) -> FloatArray:
    """Compute the (..., concepts) F1 from sums of `compute_f1_counts`, or NaN for a concept without annotations.

    A concept's F1 is the mean over its values that were annotated or predicted.
    """
    numerators, denominators = np.split(totals, 2, axis=-1)
    starts = get_value_table(schema).starts
    with np.errstate(invalid="ignore"):
        f1_sums = np.add.reduceat(numerators / np.maximum(denominators, 1e-9), starts, axis=-1)
        return f1_sums / np.add.reduceat(denominators > 0, starts, axis=-1, dtype=float)


def compute_macro_f1(schema: ConceptSchema, totals: Array) -> FloatArray:
    concept_f1 = compute_concept_f1(schema, totals)
    with np.errstate(invalid="ignore"):
        return np.nansum(concept_f1, axis=-1) / np.isfinite(concept_f1).sum(axis=-1)


def compute_aggregate_concept_metrics(
    schema: ConceptSchema, scores: FloatArray, annotations: FloatArray, groups: IntArray | None = None
) -> AggregateConceptMetrics:
    """Compute the accuracy of `scores` thresholded at 0.5, and the F1 averaged over values and then over concepts."""
    is_annotated = ~np.isnan(annotations)
    if not is_annotated.any():
        return AggregateConceptMetrics(concept_accuracy=None, concept_macro_f1=None)
    counts = compute_f1_counts(schema, schema.predict_codes(scores), schema.decode_annotations(annotations), groups)
    is_correct = (scores >= 0.5) == (annotations >= 0.5)
    weights = compute_cell_weights(is_annotated, groups)[is_annotated].astype(float)
    return AggregateConceptMetrics(
        concept_accuracy=float(np.average(is_correct[is_annotated], weights=weights)),
        concept_macro_f1=float(compute_macro_f1(schema, counts.sum(axis=0, dtype=float))),
    )


def compute_accuracy_and_f1(
    rows: Rows, predicted_codes: IntArray, weights: FloatArray
) -> tuple[list[float | None], list[float | None]]:
    """Return each concept's accuracy and F1, or None without annotations. `weights` are `compute_cell_weights`."""
    with np.errstate(invalid="ignore"):
        accuracy = ((predicted_codes == rows.codes) * weights).sum(axis=0) / weights.sum(axis=0)
    totals = compute_f1_counts(rows.schema, predicted_codes, rows.codes, rows.groups).sum(axis=0, dtype=float)
    return _convert_nan_to_none(accuracy), _convert_nan_to_none(compute_concept_f1(rows.schema, totals))


def compute_subgroup_f1(schema: ConceptSchema, counts: Array, rows: Rows, indices: IntArray) -> float | None:
    """Compute the macro-F1 of the rows at `indices`, from the `counts` that `compute_f1_counts` gave for all `rows`.

    A value that is absent from the subgroup takes its F1 from all the rows. Otherwise a subgroup without the rare
    values, which are the hard ones, would score better than the whole.
    """
    if len(np.unique(rows.groups[indices][rows.is_annotated[indices]])) < MIN_F1_GROUPS:
        return None
    table = get_value_table(schema)
    has_value = (rows.codes[indices][:, table.concepts] == table.codes).any(axis=0)
    totals = np.where(np.tile(has_value, 2), counts[indices].sum(axis=0, dtype=float), counts.sum(axis=0, dtype=float))
    return float(compute_macro_f1(schema, totals))


def fill_absent_value_counts(resample_totals: Array, sample_totals: Array) -> FloatArray:
    """Use `sample_totals` for each value that is absent from a bootstrap resample, whose macro-F1 would jump."""
    _, denominators = np.split(resample_totals, 2, axis=-1)
    return np.where(np.tile(denominators > 0, 2), resample_totals, sample_totals)


def compute_concept_correlations(rows: Rows, scores: FloatArray) -> Correlations:
    """Compute the correlation matrices of the annotations and of `scores`, for the scores of highest variance."""

    def compute_matrix(values: FloatArray) -> list[list[float | None]]:
        return [_convert_nan_to_none(row) for row in compute_correlations(values).round(2)]

    columns = select_high_variance_columns(scores)
    return Correlations(
        names=[rows.schema.score_names[column] for column in columns],
        annotated=compute_matrix(rows.annotations[:, columns]),
        predicted=compute_matrix(scores[:, columns]),
    )


def _convert_nan_to_none(values: FloatArray) -> list[float | None]:
    return [None if np.isnan(value) else value for value in values.tolist()]


def compute_concept_metrics(
    rows: Rows, scores: FloatArray, concept_frequencies: ConceptFrequencies, class_reliance: FloatArray
) -> dict[str, ConceptMetrics]:
    """Compute each concept's metrics and reliability. `class_reliance` is `HeldOutPredictions.class_reliance`."""
    schema = rows.schema
    weights = compute_cell_weights(rows.codes != MISSING, rows.groups).astype(float)
    predicted_codes = schema.predict_codes(scores)
    frequencies = np.average(concept_frequencies.in_class, axis=0, weights=concept_frequencies.in_class_counts + 1e-9)
    majority_codes = np.broadcast_to(schema.predict_codes(frequencies[None, : schema.score_count]), rows.codes.shape)
    accuracy, f1 = compute_accuracy_and_f1(rows, predicted_codes, weights)
    constant_accuracy, constant_f1 = compute_accuracy_and_f1(rows, majority_codes, weights)
    table = get_value_table(schema)
    probabilities = table.compute_probabilities(scores)
    metrics_by_concept = {}
    for index, concept in enumerate(schema.concepts):
        is_annotated = rows.codes[:, index] != MISSING
        labels = rows.labels[is_annotated]
        value_metrics = {}
        grade_metrics = None
        if concept.range:
            column = schema.score_offsets[index]
            grades = rows.annotations[is_annotated, column]
            grade_metrics = _compute_grade_metrics(scores[is_annotated, column], grades, labels, class_reliance[column])
            status = STATUS_BY_REASON[grade_metrics["finding"]]
        else:
            for code, value in enumerate(concept.values):
                entry = table.starts[index] + code
                value_metrics[value] = _compute_value_metrics(
                    probabilities[is_annotated, entry],
                    is_true=rows.codes[is_annotated, index] == code,
                    is_predicted=predicted_codes[is_annotated, index] == code,
                    labels=labels,
                    weights=weights[is_annotated, index],
                    class_reliance=class_reliance[table.score_indices[entry]],
                )
            status = _aggregate_status(list(value_metrics.values()))
        metrics = ConceptMetrics(
            accuracy=accuracy[index],
            f1=f1[index],
            constant_accuracy=constant_accuracy[index],
            constant_f1=constant_f1[index],
            rows=int(is_annotated.sum()),
            trusted=None if status == "not judged" else status == "trusted",
            verdict=status,
            values=value_metrics,
        )
        if grade_metrics:
            metrics["correlation"] = grade_metrics["correlation"]
            metrics["grades"] = grade_metrics
        metrics_by_concept[concept.name] = metrics
    return metrics_by_concept


def _compute_value_metrics(
    probabilities: FloatArray,
    is_true: BoolArray,
    is_predicted: BoolArray,
    labels: IntArray,
    weights: FloatArray,
    class_reliance: float,
) -> ValueMetrics:
    overall = compute_stratified_auroc(probabilities, is_true, np.zeros_like(labels), weights)
    within_class = compute_stratified_auroc(probabilities, is_true, labels, weights)
    recall = float(np.average(is_predicted[is_true], weights=weights[is_true])) if is_true.any() else None
    reason: ReliabilityReason = "seen"
    if overall is None or recall is None:
        reason = "no variation" if is_true.size else "not annotated"
    elif round(min(weights[is_true].sum(), weights[~is_true].sum())) < MIN_CASES:
        reason = "too few cases"
    elif recall < MIN_RECALL:
        reason = "mostly missed"
    elif not _is_above_chance(overall):
        reason = "no better than guessing"
    elif within_class and within_class.effective_count >= MIN_WITHIN_CLASS_CASES and not _is_above_chance(within_class):
        reason = "follows the class"
    elif _is_confounded_with_class(overall, within_class):
        reason = "determined by the class"
    return ValueMetrics(
        positives=int(is_true.sum()),
        found=int((is_true & is_predicted).sum()),
        recall=recall,
        auroc=overall.auroc if overall else None,
        auroc_within_class=within_class.auroc if within_class else None,
        leaning=float(class_reliance),
        finding=reason,
        verdict=STATUS_BY_REASON[reason],
    )


def _is_above_chance(estimate: StratifiedAuroc) -> bool:
    return estimate.auroc - 0.5 > ONE_SIDED_Z / np.sqrt(12 * estimate.effective_count)


def _is_confounded_with_class(overall: StratifiedAuroc, within_class: StratifiedAuroc | None) -> bool:
    """Return whether the class nearly determines the value, and the exceptions do not show that the score detects it.

    `effective_count` is the annotations' sum of squares within the strata, so the ratio is 1 - R² of the class.
    """
    if within_class is None:
        return True
    is_detected = within_class.effective_count >= MIN_CASES and _is_above_chance(within_class)
    return within_class.effective_count < MIN_WITHIN_CLASS_VARIANCE * overall.effective_count and not is_detected


def _aggregate_status(values: list[ValueMetrics]) -> ReliabilityStatus:
    """Combine the statuses of a concept's `values`. A value too rare to assess is ignored, unless its recall is low."""
    statuses = {value["verdict"] for value in values}
    if "unreliable" in statuses:
        return "unreliable"
    if any(value["finding"] == "determined by the class" for value in values):
        return "not judged"
    has_low_recall = any(value["recall"] is not None and value["recall"] < MIN_RECALL for value in values)
    return "trusted" if "trusted" in statuses and not has_low_recall else "not judged"


def _compute_grade_metrics(
    scores: FloatArray, grades: FloatArray, labels: IntArray, class_reliance: float
) -> GradeMetrics:
    """Assess a graded concept by correlation. Recall is uninformative if all `grades` lie in one half of the range."""
    overall = within_class = None
    reason: ReliabilityReason = "no variation" if grades.size else "not annotated"
    if grades.size and np.ptp(grades) > 0:
        pairs = np.column_stack([scores, grades]).astype(np.float64)
        residuals = pairs - average_by_index(labels, pairs, labels.max() + 1)[labels]
        overall = _compute_correlation(pairs)
        within_class = _compute_correlation(residuals) if np.ptp(residuals[:, 1]) > 1e-6 else None
        within_class_variance = float(residuals[:, 1].var() / pairs[:, 1].var())
        reason = _classify_correlations(overall, within_class, len(grades), within_class_variance)
    return GradeMetrics(
        correlation=overall, correlation_within_class=within_class, leaning=float(class_reliance), finding=reason
    )


def _compute_correlation(pairs: FloatArray) -> float:
    return float(np.nan_to_num(compute_correlations(pairs)[0, 1]))


def _classify_correlations(
    overall: float, within_class: float | None, row_count: int, within_class_variance: float
) -> ReliabilityReason:
    """Classify a graded concept. `within_class_variance` is the fraction of its variance that the class leaves."""
    standard_error = row_count**-0.5
    if row_count < 2 * MIN_CASES:
        return "too few cases"
    if overall <= max(MIN_CORRELATION, 2.5 * standard_error):
        return "no better than guessing"
    if within_class is not None and within_class > ONE_SIDED_Z * standard_error:
        return "seen"
    if within_class_variance < MIN_WITHIN_CLASS_VARIANCE:
        return "determined by the class"
    return "follows the class" if row_count >= 4 * MIN_WITHIN_CLASS_CASES else "seen"
