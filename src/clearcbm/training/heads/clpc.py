"""The CLPC paper's head: one binary prototype for each class (Eq. 6-10)."""

from typing import TYPE_CHECKING

import numpy as np

from clearcbm.data.rows import Rows
from clearcbm.models.heads import RuleHead
from clearcbm.training.heads.trainer import HeadTrainer
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray, iter_slices, sigmoid, sum_by_index

if TYPE_CHECKING:
    from torch import nn

# The paper's settings for the relaxed solver.
BATCH_SIZE = 64
LEARNING_RATE = 0.01


class ClpcTrainer(HeadTrainer):
    def fit_parameters(self, rows: Rows) -> RuleHead:
        options = self.options
        class_count = len(rows.classes)
        if options.solver == "exact":
            return fit_exact_prototypes(rows.inputs, rows.labels, class_count, options.sparsity)
        return fit_relaxed_prototypes(
            rows.inputs, rows.labels, class_count, options.sparsity, options.binarisation, options.seed
        )

    def build_label_loss(self, rows: Rows) -> "nn.Module":
        from clearcbm.training.heads.label_losses import RelaxedPrototypeLoss

        options = self.options
        return RelaxedPrototypeLoss(len(rows.classes), rows.schema.score_count, options.sparsity, options.binarisation)


def fit_exact_prototypes(scores: FloatArray, labels: IntArray, class_count: int, sparsity: float) -> RuleHead:
    """Find the binary prototypes that minimize Eq. 9. Eq. 8 is 0 for all of them, so the bits are independent."""
    return _build_head(compute_loss_gradient(scores, labels, class_count) + sparsity < 0)


def compute_loss_gradient(scores: FloatArray, labels: IntArray, class_count: int) -> FloatArray:
    """Compute the (classes, inputs) gradient of the mean of Eq. 6, which is linear in binary prototypes."""
    class_sizes = np.bincount(labels, minlength=class_count)
    in_class = class_sizes[:, None] - 2 * sum_by_index(labels, scores, class_count).astype(np.float64)
    out_of_class = in_class.sum(axis=0) - in_class
    return (in_class - out_of_class / (class_count - 1)) / len(labels)


def fit_relaxed_prototypes(
    scores: FloatArray,
    labels: IntArray,
    class_count: int,
    sparsity: float,
    binarization: float,
    seed: int = 0,
    epochs: int = 50,
) -> RuleHead:
    """Minimize Eq. 9 as the paper does: run Adam on prototypes = sigmoid(logits), then threshold them (Eq. 10)."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 0.1, (class_count, scores.shape[1]))
    first_moment = np.zeros_like(logits)
    second_moment = np.zeros_like(logits)
    step = 0
    for _ in range(epochs):
        order = rng.permutation(len(labels))
        for batch in iter_slices(len(order), BATCH_SIZE):
            indices = order[batch]
            prototypes = sigmoid(logits)
            gradient = compute_relaxed_gradient(prototypes, scores[indices], labels[indices], sparsity, binarization)
            gradient = gradient * prototypes * (1 - prototypes)
            step += 1
            first_moment += 0.1 * (gradient - first_moment)
            second_moment += 0.001 * (gradient**2 - second_moment)
            denominator = np.sqrt(second_moment / (1 - 0.999**step)) + 1e-8
            logits -= LEARNING_RATE * first_moment / (1 - 0.9**step) / denominator
    return _build_head(logits >= 0)


def compute_relaxed_gradient(
    prototypes: FloatArray, scores: FloatArray, labels: IntArray, sparsity: float, binarization: float
) -> FloatArray:
    """Compute the gradient of Eq. 9 for `prototypes` in [0, 1]. Eq. 8 is averaged, as in the authors' settings."""
    class_count = len(prototypes)
    distance_weights = np.where(labels[:, None] == np.arange(class_count), 1, -1 / (class_count - 1)) / len(labels)
    distance_gradient = np.einsum("ij,ijk->jk", distance_weights, np.sign(prototypes - scores[:, None]))
    return distance_gradient + sparsity + binarization * (1 - 2 * prototypes) / prototypes.size


def _build_head(prototypes: BoolArray) -> RuleHead:
    return RuleHead(prototypes.astype(np.uint8), np.ones(prototypes.shape), np.zeros(len(prototypes)))
