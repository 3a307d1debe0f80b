"""Gradient training of a linear concept layer, for `knn`, `sant` and `joint`, and its loss, which fine-tuning shares.

The loss is Eq. 3 of the CLPC paper, with SANT-CBM's optional terms.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from clearcbm.data.schema import MISSING, ConceptSchema
from clearcbm.data.splits import assign_folds
from clearcbm.models.concepts import LinearConceptPredictor, LinearLayer
from clearcbm.models.options import ConceptOptions
from clearcbm.training.concepts.probes import fit_platt_scaling, predict_with_true_classes
from clearcbm.training.concepts.ridge import DesignMatrix, FittedConcepts
from clearcbm.training.concepts.sant import SantLoss
from clearcbm.training.heads.label_losses import build_linear_loss
from clearcbm.training.heads.trainer import create_head_trainer
from clearcbm.training.loop import run_training_loop
from clearcbm.utils.arrays import FloatArray, IntArray

CLASS_PRIOR_TARGET_WEIGHT = 0.5  # of a target imputed with the class prior, relative to an annotation

FOLD_COUNT = 3
HALF_BATCH_SIZE = 128  # one half is sampled from the annotated rows, and the other from all rows
EPOCH_COUNT = 8
WARMUP_EPOCHS = 2  # the mixture weights are refitted before each later epoch
MIN_STEPS_PER_EPOCH = 50
LEARNING_RATE_SCALE = 2.0  # divided by embedding_dim
MAX_LEARNING_RATE = 0.05
HEAD_LEARNING_RATE = 0.02
WEIGHT_DECAY_SCALE = 0.015  # multiplied by embedding_dim / the number of annotated rows
MIN_PLATT_COEFFICIENT = 0.25  # preserves what a concept with few annotations learned from the label loss


def compute_log_scores(logits: Tensor, schema: ConceptSchema) -> Tensor:
    """Compute the logarithm of `schema.apply_activation(logits)`, differentiably."""
    if not schema.categorical_slices:
        return functional.logsigmoid(logits)
    # Concepts with the same category count share one softmax, along an axis that leaves the batch axis contiguous.
    indices_by_count = _group_by_category_count(schema)
    blocks = []
    for category_count, score_indices in indices_by_count.items():
        block = logits.T.index_select(0, torch.tensor(score_indices, device=logits.device))
        if not category_count:
            blocks.append(functional.logsigmoid(block))
        else:
            blocks.append(block.unflatten(0, (-1, category_count)).log_softmax(dim=1).flatten(0, 1))
    inverse_permutation = np.argsort(np.concatenate(list(indices_by_count.values())))
    return torch.cat(blocks).index_select(0, torch.tensor(inverse_permutation, device=logits.device)).T


def _group_by_category_count(schema: ConceptSchema) -> dict[int, IntArray]:
    """Return {category count: score indices of the concepts with that count}. A binary concept's count is 0."""
    counts = np.array([len(concept.categories) for concept in schema.concepts])[schema.concept_indices]
    return {count: np.flatnonzero(counts == count) for count in np.unique(counts).tolist()}


class ConceptObjective(nn.Module):
    """The total loss. It holds the targets of all training rows, and the label predictor f if there is a label loss."""

    labels: Tensor
    targets: Tensor
    target_weights: Tensor
    sigmoid_mask: Tensor

    def __init__(self, design: DesignMatrix, options: ConceptOptions) -> None:
        super().__init__()
        rows = design.rows
        method = options.concept_method
        self.schema = rows.schema
        self.concept_weight = options.concept_weight
        targets = rows.targets
        target_weights = rows.annotation_mask.astype(np.float32)
        if method.uses_class_prior and not rows.annotation_mask.all():
            targets = np.where(rows.annotation_mask, targets, predict_with_true_classes(design))
            target_weights[~rows.annotation_mask] = CLASS_PRIOR_TARGET_WEIGHT
        self.register_buffer("labels", torch.tensor(rows.labels, dtype=torch.int64))
        self.register_buffer("targets", torch.tensor(targets, dtype=torch.float32))
        self.register_buffer("target_weights", torch.tensor(target_weights))
        self.register_buffer("sigmoid_mask", torch.tensor(self.schema.sigmoid_mask))
        self.sant = SantLoss(design, options, method.uses_sant_modules) if method.uses_neighbors else None
        self.label_loss = None
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(options.seed)
            if options.strategy == "joint":
                self.label_loss = create_head_trainer(options).build_label_loss(rows)
            elif self.sant:  # SANT-CBM's L_sup always has a label term. A linear f substitutes for the final head
                self.label_loss = build_linear_loss(rows)

    def forward(self, logits: Tensor, indices: Tensor) -> Tensor:
        """Compute the loss of the training rows at `indices`, summed over concepts and averaged over rows."""
        log_scores = compute_log_scores(logits, self.schema)
        scores = log_scores.exp()
        loss = self.concept_weight * self._compute_concept_loss(logits, log_scores, indices)
        if self.label_loss is not None:
            labels = self.labels[indices]
            is_labeled = labels != MISSING
            label_losses = self.label_loss(scores, labels.clamp(min=0)) * is_labeled
            loss = loss + label_losses.sum() / is_labeled.sum().clamp(min=1)
        if self.sant is not None:
            loss = loss + self.sant(scores, indices)
        return loss

    def _compute_concept_loss(self, logits: Tensor, log_scores: Tensor, indices: Tensor) -> Tensor:
        targets = self.targets[indices]
        weights = self.target_weights[indices]
        # For a sigmoid, log(1 - p) = log(p) - logit.
        log_likelihoods = targets * log_scores + self.sigmoid_mask * (1 - targets) * (log_scores - logits)
        return -(log_likelihoods * weights).sum() / weights.amax(dim=1).sum().clamp(min=1)

    def update_weights(self, scores: FloatArray) -> None:
        """Refit the pseudo-label weights to the current `scores` of all training rows. Call it between epochs."""
        if self.sant is not None:
            self.sant.update_weights(scores)


class TrainedLayer(NamedTuple):
    layer: LinearLayer  # from unstandardized embeddings to logits
    objective: ConceptObjective  # in its state after training


def fit_by_gradient_descent(design: DesignMatrix, options: ConceptOptions) -> FittedConcepts[LinearConceptPredictor]:
    """Train a layer on all rows, and Platt-scale it on the out-of-fold logits of `FOLD_COUNT` more layers."""
    rows = design.rows
    final_layer = train_linear_layer(design, options).layer
    logits = final_layer(rows.inputs)
    row_folds = assign_folds(rows.groups, rows.strata, FOLD_COUNT, design.seed)
    for fold in np.unique(row_folds):
        in_fold = row_folds == fold
        if (rows.is_annotated & rows.is_labeled)[~in_fold].any():
            fold_layer = train_linear_layer(DesignMatrix(rows[~in_fold], design.seed), options).layer
            logits[in_fold] = fold_layer(rows.inputs[in_fold])
    weights = final_layer.weights * design.scale[:, None]
    bias = final_layer.bias + design.mean @ final_layer.weights
    if options.concept_weight == 0:  # the scores were not trained to match the annotations, so they are not calibrated
        return FittedConcepts(design.build_predictor(LinearLayer(weights, bias)), rows.schema.apply_activation(logits))
    lower_bounds = np.full((1, len(bias)), MIN_PLATT_COEFFICIENT)
    [coefficients], intercepts, scores = fit_platt_scaling(design, logits[None], lower_bounds)
    calibrated_layer = LinearLayer(weights * coefficients, bias * coefficients + intercepts)
    return FittedConcepts(design.build_predictor(calibrated_layer), scores)


def train_linear_layer(design: DesignMatrix, options: ConceptOptions) -> TrainedLayer:
    """Minimize the `ConceptObjective` of `options` with Adam, starting from the concepts' base rates."""
    rows = design.rows
    rng = np.random.default_rng(design.seed)
    objective = ConceptObjective(design, options)
    embedding_dim = design.standardized.shape[1]
    annotated_indices = np.flatnonzero(rows.is_annotated)

    base_rates = (rows.targets.sum(axis=0) + 0.5) / (rows.annotation_mask.sum(axis=0) + 1)
    weights = torch.zeros(rows.schema.score_count, embedding_dim)
    bias = torch.tensor(np.log(base_rates) - rows.schema.sigmoid_mask * np.log1p(-base_rates), dtype=torch.float32)
    parameter_groups = [
        {
            "params": [weights],
            "lr": min(LEARNING_RATE_SCALE / embedding_dim, MAX_LEARNING_RATE),
            "weight_decay": 2 * WEIGHT_DECAY_SCALE * embedding_dim / len(annotated_indices),
        },
        {"params": [bias, *objective.parameters()], "lr": HEAD_LEARNING_RATE},
    ]
    optimizer = torch.optim.Adam(parameter_groups, fused=True)
    steps_per_epoch = max(MIN_STEPS_PER_EPOCH, len(rows) // (2 * HALF_BATCH_SIZE))
    lr_scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCH_COUNT * steps_per_epoch)
    # `layer` shares memory with the parameters. NumPy indexes and multiplies such thin matrices much faster than torch.
    layer = LinearLayer(weights.numpy().T, bias.numpy())

    def iter_epoch_batches(epoch: int) -> Iterator[IntArray]:
        if epoch > WARMUP_EPOCHS:
            objective.update_weights(rows.schema.apply_activation(layer(design.standardized)))
        for _ in range(steps_per_epoch):
            annotated_half = rng.choice(annotated_indices, HALF_BATCH_SIZE)
            yield np.append(annotated_half, rng.integers(len(rows), size=HALF_BATCH_SIZE))

    def compute_gradients(batch: IntArray) -> None:
        unique_indices, inverse = np.unique(batch, return_inverse=True)
        inputs = design.standardized[unique_indices]
        logits = torch.from_numpy(layer(inputs)).requires_grad_()
        objective(logits.index_select(0, torch.from_numpy(inverse)), torch.from_numpy(batch)).backward()
        assert logits.grad is not None
        weights.grad = torch.from_numpy(logits.grad.numpy().T @ inputs)
        bias.grad = logits.grad.sum(dim=0)

    with limit_torch_threads():
        run_training_loop(optimizer, lr_scheduler, iter_epoch_batches, compute_gradients, EPOCH_COUNT)
    unscaled_weights = layer.weights / design.scale[:, None]
    return TrainedLayer(LinearLayer(unscaled_weights, layer.bias - design.mean @ unscaled_weights), objective)


@contextmanager
def limit_torch_threads() -> Iterator[None]:
    """Run torch on one thread. The loss is too small to parallelize, and idle threads would spin against NumPy's."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
