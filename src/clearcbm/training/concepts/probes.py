"""Closed-form concept probes with Platt scaling. Every hyperparameter is selected on held-out training rows."""

from typing import NamedTuple

import numpy as np

from clearcbm.models.concepts import ClassPrior, LinearConceptPredictor, LinearLayer, compute_score_logits
from clearcbm.training.concepts.ridge import DesignMatrix, FittedConcepts, GroupedRidge
from clearcbm.utils.arrays import (
    Array,
    FloatArray,
    IntArray,
    average_by_index,
    encode_one_hot,
    factorize_values,
    subsample_indices,
    sum_by_index,
)
from clearcbm.utils.optimize import minimize_bounded

MAX_FULL_RANK_PATTERNS = 6  # with more annotation patterns, the regressions use only the leading principal axes
MIN_PRINCIPAL_AXES = 128
PSEUDO_COUNTS = (0.01, 0.1, 0.3, 1, 3)  # candidates, for shrinking a class's concept frequency to the overall one
MAX_SMOOTHING_ROWS = 5000
# The weight of the class prior cannot be estimated from few annotations. Its lower bound is this value times the
# fraction of rows that lack the annotation.
MIN_PRIOR_WEIGHT = 0.5
MAX_SCALING_CELLS = 1_000_000
MIN_SCALING_ROWS = 2000
POOLING_PENALTY = 1.0  # shrinks a score's Platt coefficients towards their mean over all scores
L2_PENALTY = 0.02  # keeps the Platt parameters finite for a constant or perfectly predicted concept


class PlattScaling(NamedTuple):
    coefficients: FloatArray  # (sources, score_count)
    intercepts: FloatArray  # (score_count,)
    scores: FloatArray  # (rows, score_count), calibrated


def fit_probes(design: DesignMatrix, use_class_prior: bool) -> FittedConcepts[LinearConceptPredictor]:
    """Regress each concept on the embedding, and calibrate the outputs by Platt scaling.

    `use_class_prior` adds a second Platt feature: the concept's expected frequency under the class probe. That probe
    also learns from rows without annotations.
    """
    rows = design.rows
    ridge_layer, ridge_outputs = fit_concept_ridges(design)
    # Dividing by the residual variance puts the ridge outputs approximately on the scale of log odds.
    scale = 1 / (_compute_masked_mean((ridge_outputs - rows.targets) ** 2, rows.annotation_mask) + 0.1)
    features = [ridge_outputs * scale]
    lower_bounds = [np.zeros(len(scale))]
    if use_class_prior:
        frequencies, expected_scores = _estimate_class_frequencies(design, ridge_outputs)
        features.append(compute_score_logits(expected_scores, rows.schema))
        lower_bounds.append(MIN_PRIOR_WEIGHT * (1 - rows.annotation_mask[rows.is_labeled].mean(axis=0)))
    coefficients, intercepts, scores = fit_platt_scaling(design, np.stack(features), np.stack(lower_bounds))
    layer = LinearLayer(
        ridge_layer.weights * scale * coefficients[0], ridge_layer.bias * scale * coefficients[0] + intercepts
    )
    prior = ClassPrior(frequencies, coefficients[1]) if use_class_prior else None
    return FittedConcepts(design.build_predictor(layer, prior), scores)


def predict_with_true_classes(design: DesignMatrix) -> FloatArray:
    """Fit the probes, and score `design.rows` with each known label replacing the class probe's probabilities."""
    predictor = fit_probes(design, use_class_prior=True).predictor
    rows = design.rows
    one_hot_labels = encode_one_hot(rows.labels, len(rows.classes))
    class_probabilities = np.where(rows.is_labeled[:, None], one_hot_labels, design.class_probabilities)
    return predictor.compute_scores(design.standardized, class_probabilities, rows.schema)


def fit_platt_scaling(design: DesignMatrix, features: FloatArray, lower_bounds: FloatArray) -> PlattScaling:
    """Fit `logits = sum(coefficients * features) + intercepts` to the annotations, with coefficients >= `lower_bounds`.

    `features` is (sources, rows, score_count) and held out. The labels are not targets, so they cannot distort a score.
    """
    rows = design.rows
    schema = rows.schema
    source_count, _, score_count = features.shape
    usable_indices = np.flatnonzero(rows.select_out_of_sample(rows.is_annotated))
    sample = subsample_indices(usable_indices, max(MAX_SCALING_CELLS // score_count, MIN_SCALING_ROWS), design.seed)
    targets = rows.targets[sample]
    mask = rows.annotation_mask[sample].astype(np.float32)
    feature_means = features.mean(axis=1)
    centered = (features[:, sample] - feature_means[:, None]).astype(np.float32)

    def split_parameters(parameters: FloatArray) -> tuple[FloatArray, FloatArray]:
        return parameters[:-score_count].reshape(source_count, score_count), parameters[-score_count:]

    def compute_objective(parameters: FloatArray) -> tuple[float, FloatArray]:
        coefficients, intercepts = split_parameters(parameters)
        logits = np.einsum("srw,sw->rw", centered, coefficients.astype(np.float32)) + intercepts.astype(np.float32)
        scores = schema.apply_activation(logits)
        residuals = (scores - targets) * mask
        deviations = coefficients - coefficients.mean(axis=1, keepdims=True)
        loss = (schema.compute_losses(scores, targets) * mask).sum(dtype=np.float64)
        loss += (POOLING_PENALTY * (deviations**2).sum() + L2_PENALTY * parameters @ parameters) / 2
        coefficient_gradient = np.einsum("srw,rw->sw", centered, residuals) + POOLING_PENALTY * deviations
        gradient = np.append(coefficient_gradient, residuals.sum(axis=0)) + L2_PENALTY * parameters
        return loss / len(sample), gradient / len(sample)

    start = np.append(np.full(source_count * score_count, 1 / source_count), np.zeros(score_count))
    solution = minimize_bounded(compute_objective, start, lower_bounds).astype(np.float32)
    coefficients, centered_intercepts = split_parameters(solution)
    intercepts = centered_intercepts - (coefficients * feature_means).sum(axis=0)
    scores = schema.apply_activation(np.einsum("srw,sw->rw", features, coefficients) + intercepts)
    return PlattScaling(coefficients, intercepts, scores)


def _compute_masked_mean(values: FloatArray, mask: Array) -> FloatArray:
    return (values * mask).sum(axis=0) / np.maximum(mask.sum(axis=0, dtype=np.float32), 1)


def _select_principal_axes(design: DesignMatrix) -> FloatArray | None:
    """Return the leading axes that keep the total cost of all patterns' regressions constant, or None to use all."""
    embedding_dim = design.standardized.shape[1]
    axis_count = max(int(embedding_dim * (MAX_FULL_RANK_PATTERNS / len(design.patterns)) ** 0.5), MIN_PRINCIPAL_AXES)
    max_annotation_count = design.rows.annotation_mask.sum(axis=0).max()
    return design.labeled_ridge.axes[:, :axis_count] if axis_count < min(embedding_dim, max_annotation_count) else None


def fit_concept_ridges(design: DesignMatrix) -> tuple[LinearLayer, FloatArray]:
    """Return a ridge regression for each concept on its annotated rows, and the held-out outputs for all rows.

    Concepts with the same annotation pattern share one eigendecomposition.
    """
    rows = design.rows
    axes = _select_principal_axes(design)
    inputs = design.standardized if axes is None else design.standardized @ axes
    weights = np.zeros((inputs.shape[1], rows.schema.score_count), dtype=np.float32)
    bias = np.zeros(rows.schema.score_count, dtype=np.float32)
    outputs = np.zeros_like(rows.targets)
    for row_mask, score_indices in design.patterns:
        if not row_mask.any():
            continue
        if axes is None and np.array_equal(row_mask, rows.is_labeled):
            ridge = design.labeled_ridge
        else:
            ridge = GroupedRidge(inputs[row_mask], rows.groups[row_mask])
        layer, held_out_outputs = ridge.fit(rows.targets[np.ix_(row_mask, score_indices)])
        weights[:, score_indices] = layer.weights
        bias[score_indices] = layer.bias
        outputs[:, score_indices] = layer(inputs)
        outputs[np.ix_(row_mask, score_indices)] = held_out_outputs
    return LinearLayer(weights if axes is None else axes @ weights, bias), outputs


def _estimate_class_frequencies(design: DesignMatrix, ridge_outputs: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the smoothed (classes, score_count) concept frequencies, and each row's expected scores under them.

    A row's expected scores exclude the annotations of its own group and class.
    """
    rows = design.rows
    is_labeled = rows.is_labeled
    class_count = len(rows.classes)
    labels = rows.labels[is_labeled]
    targets = rows.targets[is_labeled]
    mask = rows.annotation_mask[is_labeled].astype(np.float32)
    class_sums = sum_by_index(labels, targets, class_count)
    class_counts = sum_by_index(labels, mask, class_count)
    pair_indices = factorize_values(rows.groups[is_labeled] * class_count + labels)  # (group, class) pairs
    pair_count = pair_indices.max() + 1
    held_out_sums = class_sums[labels] - sum_by_index(pair_indices, targets, pair_count)[pair_indices]
    held_out_counts = class_counts[labels] - sum_by_index(pair_indices, mask, pair_count)[pair_indices]
    # A class with no annotation of a concept falls back to the mean ridge output of its rows.
    class_outputs = np.clip(average_by_index(labels, ridge_outputs[is_labeled], class_count), 0.02, 0.98)
    prior_means = np.where(class_counts > 0, _compute_masked_mean(rows.targets, rows.annotation_mask), class_outputs)

    def compute_held_out_frequencies(pseudo_count: float, indices: IntArray | slice) -> FloatArray:
        smoothed_sums = held_out_sums[indices] + pseudo_count * prior_means[labels[indices]]
        return smoothed_sums / (held_out_counts[indices] + pseudo_count)

    sample = subsample_indices(np.flatnonzero(mask.any(axis=1)), MAX_SMOOTHING_ROWS, design.seed)

    def compute_held_out_loss(pseudo_count: float) -> float:
        losses = rows.schema.compute_losses(compute_held_out_frequencies(pseudo_count, sample), targets[sample])
        return (losses * mask[sample]).sum()

    pseudo_count = min(PSEUDO_COUNTS, key=compute_held_out_loss)
    frequencies = ((class_sums + pseudo_count * prior_means) / (class_counts + pseudo_count)).astype(np.float32)
    class_probabilities = design.class_probabilities
    expected_scores = class_probabilities @ frequencies
    corrections = compute_held_out_frequencies(pseudo_count, slice(None)) - frequencies[labels]
    expected_scores[is_labeled] += class_probabilities[is_labeled, labels][:, None] * corrections
    return frequencies, expected_scores
