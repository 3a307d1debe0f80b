"""Stacking: a multinomial regression of the labels on the probe's held-out logits, and on those of a head."""

from typing import NamedTuple

import numpy as np

from clearcbm.data.rows import Rows
from clearcbm.models.concepts import LinearLayer
from clearcbm.models.residual import ProbeScaling
from clearcbm.training.heads.weighted import sample_weighted_rows
from clearcbm.utils.arrays import FloatArray, IntArray, factorize_values, iter_slices
from clearcbm.utils.optimize import compute_cross_entropy, fit_inverse_temperature, minimize_bounded

MAX_MIXED_CLASSES = 16
# The penalties apply to the coefficients of standardized logits.
POOLING_PENALTY = 50.0  # shrinks each class's scale towards one that all classes share
MIXING_PENALTY = 30.0
L2_PENALTY = 0.01  # keeps the parameters finite for separable classes, and for a class with no row
TOLERANCE = 1e-5
MIN_STD = 1e-6


class StackedRegression(NamedTuple):
    probe_scaling: ProbeScaling
    term_weights: FloatArray  # (terms,)

    def compute_logits(self, probe_logits: FloatArray, terms: FloatArray) -> FloatArray:
        return self.probe_scaling(probe_logits) + np.tensordot(self.term_weights, terms, 1)


def restore_intercepts(probe_logits: FloatArray, rows: Rows) -> FloatArray:
    """Give the leave-one-group-out `probe_logits` of `rows` the intercepts of the fit to all rows.

    Holding out a group lowers the intercept of its own class. Without a signal, that alone would reveal the label.
    """
    from scipy.sparse import csr_array

    group_indices = factorize_values(rows.groups)
    group_sizes = np.bincount(group_indices)[group_indices, None]
    shape = (group_indices.max() + 1, probe_logits.shape[1])
    class_counts = csr_array((np.ones(len(rows)), (group_indices, rows.labels)), shape)
    frequencies = class_counts.sum(axis=0) / len(rows)
    restored = probe_logits.copy()
    for block in iter_slices(len(rows)):
        excess_counts = class_counts[group_indices[block]].toarray() - group_sizes[block] * frequencies
        restored[block] += excess_counts / np.maximum(len(rows) - group_sizes[block], 1)
    return restored


def fit_probe_scaling(probe_logits: FloatArray, rows: Rows, seed: int) -> ProbeScaling:
    """Fit the probe's scaling to the (rows, classes) held-out `probe_logits` of the labeled `rows`."""
    is_usable = rows.select_out_of_sample(rows.is_labeled)
    probe_logits = restore_intercepts(probe_logits, rows)[is_usable]
    return fit_stack(probe_logits, np.empty((0, *probe_logits.shape)), rows.labels[is_usable], seed).probe_scaling


def fit_stack(
    probe_logits: FloatArray, terms: FloatArray, labels: IntArray, seed: int, term_penalties: FloatArray | float = 0
) -> StackedRegression:
    """Fit a scaling of `probe_logits`, and one weight for each of the (terms, rows, classes) logit `terms`.

    Rare classes are weighted as in the default head. Scales and term weights are not negative, and the weights have
    the L2 `term_penalties`.
    """
    class_count = probe_logits.shape[1]
    mixed_classes = np.argsort(-np.bincount(labels, minlength=class_count), kind="stable")[:MAX_MIXED_CLASSES]
    indices, row_weights = sample_weighted_rows(labels, class_count, np.random.default_rng(seed))
    labels, row_weights = labels[indices], row_weights.astype(np.float32)
    probe_logits, terms = probe_logits[indices], terms[:, indices]
    means, stds = probe_logits.mean(axis=0), probe_logits.std(axis=0)
    inverse_stds = (stds > MIN_STD) / np.maximum(stds, MIN_STD)
    term_means = terms.mean(axis=1)
    standardized = np.ascontiguousarray(((probe_logits - means) * inverse_stds).T, dtype=np.float32)
    mixed_logits = standardized[mixed_classes]
    centered_terms = np.ascontiguousarray((terms - term_means[:, None]).transpose(0, 2, 1), dtype=np.float32)
    shared_slopes = stds / max(np.linalg.norm(stds), MIN_STD)  # the unit vector of one scale for all classes
    boundaries = np.cumsum([class_count, len(terms), class_count])

    def split_parameters(parameters: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        slopes, term_weights, intercepts, mixing = np.split(parameters, boundaries)
        return slopes, term_weights, intercepts, mixing.reshape(class_count, -1)

    def compute_objective(parameters: FloatArray) -> tuple[float, FloatArray]:
        slopes, term_weights, intercepts, mixing = split_parameters(parameters.astype(np.float32))
        logits = mixing @ mixed_logits
        logits += slopes[:, None] * standardized + intercepts[:, None] + np.tensordot(term_weights, centered_terms, 1)
        loss, logit_gradient = compute_cross_entropy(logits, labels, row_weights)
        deviations = slopes - shared_slopes * (shared_slopes @ slopes)
        penalty = POOLING_PENALTY * deviations @ deviations + MIXING_PENALTY * np.square(mixing).sum()
        penalty += (term_penalties * term_weights) @ term_weights
        loss += float(penalty + L2_PENALTY * parameters @ parameters) / 2
        gradients = [
            np.einsum("cr,cr->c", logit_gradient, standardized) + POOLING_PENALTY * deviations,
            np.tensordot(centered_terms, logit_gradient) + term_penalties * term_weights,
            logit_gradient.sum(axis=1),
            (logit_gradient @ mixed_logits.T + MIXING_PENALTY * mixing).ravel(),
        ]
        return loss / len(labels), (np.concatenate(gradients) + L2_PENALTY * parameters) / len(labels)

    scale = fit_inverse_temperature(probe_logits, labels)  # a warm start, which matters with many classes
    start = np.concatenate(
        [scale * stds, np.zeros(len(terms)), scale * means, np.zeros(class_count * len(mixed_classes))]
    )
    solution = minimize_bounded(compute_objective, start, np.zeros(boundaries[1]), tolerance=TOLERANCE)
    slopes, term_weights, intercepts, mixing = split_parameters(solution)
    scales, mixing_weights = slopes * inverse_stds, (mixing * inverse_stds[mixed_classes]).T
    biases = intercepts - scales * means - means[mixed_classes] @ mixing_weights - term_weights @ term_means
    return StackedRegression(ProbeScaling(scales, mixed_classes, LinearLayer(mixing_weights, biases)), term_weights)
