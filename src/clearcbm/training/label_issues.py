"""Detection of concept annotations and class labels that may be wrong, from held-out predictions.

Where a model disagrees with an expert, the model is usually the one in error. So a cell is flagged only if the model
predicts its value reliably on the other rows.
"""

from typing import NamedTuple

import numpy as np

from clearcbm.data.rows import Rows
from clearcbm.data.schema import MISSING
from clearcbm.explain.counterfactuals import get_value_table
from clearcbm.training.concepts.ridge import DesignMatrix, GroupedRidge
from clearcbm.training.pipeline import select_covariate_indicators
from clearcbm.utils.arrays import (
    Array,
    BoolArray,
    FloatArray,
    IntArray,
    encode_one_hot,
    factorize_values,
    softmax,
    sum_by_index,
    take_per_row,
)
from clearcbm.utils.intervals import compute_wilson_interval
from clearcbm.utils.optimize import minimize_bounded

MIN_RECALL = 0.75  # the lower 95% confidence limit that a concept value needs for its annotations to be checked
MIN_ANNOTATION_ERROR_SCORE = 0.8
MAX_CORRECT_GRADE_ERROR = 0.25  # as a fraction of a graded concept's range
MIN_FLAGGED_GRADE_ERROR = 0.5  # likewise
MAX_RELATIVE_GRADE_ERROR = 0.75  # relative to the error of always predicting the mean grade
MIN_LABEL_ERROR_SCORE = 0.9
MIN_ACCEPTED_FRACTION = 0.7  # the lower 95% confidence limit of the fraction of a class's rows that are not suspect


class AnnotationIssues(NamedTuple):
    """Arrays of shape (rows, concepts)."""

    error_scores: FloatArray  # 1 - the annotation's held-out probability, or a grade's absolute error; NaN if missing
    annotated: Array  # the annotated code or grade
    predicted: Array  # the predicted code or grade
    recall: FloatArray  # of the annotated value
    is_checked: BoolArray  # the annotated value is predicted reliably
    is_flagged: BoolArray


class LabelIssues(NamedTuple):
    """Arrays with one entry for each labeled row."""

    error_scores: FloatArray  # 1 - the label's held-out probability; NaN in a class that is not checked
    predicted: IntArray
    recall: FloatArray  # of the row's class
    is_checked: BoolArray
    is_flagged: BoolArray


def find_annotation_issues(rows: Rows, scores: FloatArray, image_only_scores: FloatArray) -> AnnotationIssues:
    """Compare the annotations of `rows` with held-out `scores`, and `image_only_scores`, which use no class prior."""
    categorical_issues = _find_categorical_issues(rows, scores, image_only_scores)
    graded_issues = _find_graded_issues(rows, scores, image_only_scores)
    is_graded = np.array([concept.range is not None for concept in rows.schema.concepts])
    field_pairs = zip(graded_issues, categorical_issues, strict=True)
    return AnnotationIssues(*(np.where(is_graded, *pair) for pair in field_pairs))


def _find_categorical_issues(rows: Rows, scores: FloatArray, image_only_scores: FloatArray) -> AnnotationIssues:
    """Flag an annotation only if `image_only_scores` reliably recall both the annotated and the predicted value."""
    value_table = get_value_table(rows.schema)
    is_annotated = rows.codes != MISSING
    value_indices = value_table.starts + np.maximum(rows.codes, 0)  # into the values of all concepts
    probabilities = np.take_along_axis(value_table.compute_probabilities(scores), value_indices, axis=1)
    error_scores = np.where(is_annotated, 1 - probabilities, np.nan)
    predicted_codes = rows.schema.predict_codes(scores)
    image_only_codes = rows.schema.predict_codes(image_only_scores)

    annotation_counts = np.bincount(value_indices[is_annotated], minlength=len(value_table.codes))
    correct_counts = np.bincount(value_indices[image_only_codes == rows.codes], minlength=len(value_table.codes))
    recall = correct_counts / np.maximum(annotation_counts, 1)
    is_reliable = _is_recall_reliable(recall, annotation_counts)

    is_checked = is_annotated & is_reliable[value_indices]
    is_contradicted = (predicted_codes != rows.codes) & (image_only_codes == predicted_codes)
    is_suspect = is_contradicted & (error_scores > MIN_ANNOTATION_ERROR_SCORE)
    is_flagged = is_checked & is_suspect & is_reliable[value_table.starts + predicted_codes]
    return AnnotationIssues(error_scores, rows.codes, predicted_codes, recall[value_indices], is_checked, is_flagged)


def _find_graded_issues(rows: Rows, scores: FloatArray, image_only_scores: FloatArray) -> AnnotationIssues:
    """Check a graded concept only if its error is usually small, and well below that of predicting the mean grade."""
    offsets = rows.schema.score_offsets
    grades = rows.annotations[:, offsets]
    is_annotated = rows.annotation_mask[:, offsets]
    annotation_counts = is_annotated.sum(axis=0)
    errors = np.abs(scores[:, offsets] - grades)
    image_only_errors = np.abs(image_only_scores[:, offsets] - grades)
    recall = (image_only_errors < MAX_CORRECT_GRADE_ERROR).sum(axis=0) / np.maximum(annotation_counts, 1)
    baseline_errors = np.abs(np.nansum(grades, axis=0) / np.maximum(annotation_counts, 1) - grades)
    max_total_errors = MAX_RELATIVE_GRADE_ERROR * np.nansum(baseline_errors, axis=0)
    is_reliable = _is_recall_reliable(recall, annotation_counts) & (np.nansum(image_only_errors, 0) < max_total_errors)
    is_checked = is_annotated & is_reliable
    is_flagged = is_checked & (np.minimum(errors, image_only_errors) > MIN_FLAGGED_GRADE_ERROR)
    cell_recall = np.broadcast_to(recall, errors.shape)
    return AnnotationIssues(errors, grades, scores[:, offsets], cell_recall, is_checked, is_flagged)


def _is_recall_reliable(recall: FloatArray, annotation_counts: IntArray) -> BoolArray:
    intervals = map(compute_wilson_interval, recall, np.maximum(annotation_counts, 1))
    return np.array([lower >= MIN_RECALL for lower, _ in intervals])


def find_label_issues(design: DesignMatrix) -> LabelIssues:
    """Flag labels with a low held-out probability. The backbone must not have been trained on these labels.

    A model that cannot learn a class gives all its rows a low probability, so a class is checked only if most of its
    rows are accepted.
    """
    rows = design.rows[design.rows.is_labeled]
    probabilities = _predict_held_out_probabilities(rows, design.probe.held_out_outputs[design.rows.is_labeled])
    error_scores = 1 - take_per_row(probabilities, rows.labels)
    predicted_classes = probabilities.argmax(axis=1)
    is_suspect = (error_scores > MIN_LABEL_ERROR_SCORE) & (predicted_classes != rows.labels)
    recall = np.zeros(len(rows))
    is_checked = np.zeros(len(rows), dtype=bool)
    for label in np.unique(rows.labels):
        in_class = rows.labels == label
        group_count = len(np.unique(rows.groups[in_class]))
        accepted_fraction = 1 - is_suspect[in_class].mean()
        recall[in_class] = np.mean(predicted_classes[in_class] == label)
        is_checked[in_class] = compute_wilson_interval(accepted_fraction, group_count)[0] >= MIN_ACCEPTED_FRACTION
    error_scores = np.where(is_checked, error_scores, np.nan)
    return LabelIssues(error_scores, predicted_classes, recall, is_checked, is_checked & is_suspect)


def _predict_held_out_probabilities(rows: Rows, image_outputs: FloatArray) -> FloatArray:
    """Return (rows, classes) `softmax(log(prior) + sum of weight * (output - prior) / sqrt(prior))`.

    The sum is over two ridge regressions: `image_outputs`, and one on the annotations and covariates. Both, and the
    class priors, hold out the row's group. The square root offsets the lower variance of a rare class's output.
    """
    targets = encode_one_hot(rows.labels, len(rows.classes))
    _, tabular_outputs = GroupedRidge(_build_tabular_features(rows), rows.groups).fit(targets, share_penalty=True)
    priors = _compute_held_out_class_priors(targets, rows.groups)
    log_priors = np.log(priors)
    features = (np.stack([image_outputs, tabular_outputs]) - priors) / np.sqrt(priors)

    def compute_probabilities(weights: FloatArray) -> FloatArray:
        return softmax(log_priors + np.tensordot(weights, features, axes=1))

    def compute_objective(weights: FloatArray) -> tuple[float, FloatArray]:
        probabilities = compute_probabilities(weights)
        loss = -np.log(take_per_row(probabilities, rows.labels) + 1e-300).mean()
        return loss, np.tensordot(features, probabilities - targets, axes=2) / len(rows)

    return compute_probabilities(minimize_bounded(compute_objective, np.ones(len(features)), np.zeros(len(features))))


def _build_tabular_features(rows: Rows) -> FloatArray:
    """Return each row's annotations and covariate indicators, with missing values imputed by the column mean."""
    means = rows.targets.sum(axis=0) / np.maximum(rows.annotation_mask.sum(axis=0), 1)
    annotations = np.where(rows.annotation_mask, rows.targets, means)
    return select_covariate_indicators(rows).build_head_inputs(annotations, rows.covariates).astype(np.float32)


def _compute_held_out_class_priors(targets: FloatArray, groups: IntArray) -> FloatArray:
    """Return the (rows, classes) class frequencies outside each row's group. An absent class has a count of 0.5."""
    group_indices = factorize_values(groups)
    in_group_counts = sum_by_index(group_indices, targets, group_indices.max() + 1)[group_indices]
    counts = np.maximum(targets.sum(axis=0, dtype=np.float64) - in_group_counts, 0.5)
    return counts / counts.sum(axis=1, keepdims=True)
