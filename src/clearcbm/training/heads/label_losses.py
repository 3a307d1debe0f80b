"""Differentiable label losses for joint training (L_Y in Eq. 3 of the CLPC paper).

Each maps (batch, scores) concept scores and (batch,) labels to one loss for each row.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from clearcbm.data.rows import Rows
from clearcbm.training.heads.frequencies import compute_weight_signs


class CrossEntropyLabelLoss(nn.Module):
    """The cross-entropy of `network`, which maps centered scores to logits."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.network(scores - 0.5), labels, reduction="none")


class SignConstrainedLinear(nn.Module):
    """A linear layer whose weights have the fixed (classes, scores) `signs`."""

    signs: Tensor

    def __init__(self, signs: Tensor) -> None:
        super().__init__()
        self.register_buffer("signs", signs)
        self.sizes = nn.Parameter(torch.full(signs.shape, -1.0))  # the weights' magnitudes, before the softplus
        self.bias = nn.Parameter(torch.zeros(len(signs)))

    def forward(self, scores: Tensor) -> Tensor:
        return functional.linear(scores, functional.softplus(self.sizes) * self.signs, self.bias)


class RelaxedPrototypeLoss(nn.Module):
    """Eq. 9 of the CLPC paper, on prototypes = sigmoid(logits)."""

    def __init__(self, class_count: int, score_count: int, sparsity: float, binarization: float) -> None:
        super().__init__()
        self.logits = nn.Parameter(0.1 * torch.randn(class_count, score_count))
        self.sparsity = sparsity
        self.binarization = binarization

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        prototypes = self.logits.sigmoid()
        distances = (scores[:, None] - prototypes).abs().sum(dim=2)
        true_class_distances = distances.gather(1, labels[:, None])[:, 0]
        other_class_distances = (distances.sum(dim=1) - true_class_distances) / (len(prototypes) - 1)
        penalties = self.sparsity * prototypes.sum() + self.binarization * (prototypes * (1 - prototypes)).mean()
        return true_class_distances - other_class_distances + penalties


def build_linear_loss(rows: Rows) -> nn.Module:
    return CrossEntropyLabelLoss(nn.Linear(rows.schema.score_count, len(rows.classes)))


def build_sign_constrained_loss(rows: Rows) -> nn.Module:
    """Build the loss of a linear classifier whose signs follow the annotations of `rows`."""
    # There are no scores yet, so a class with no annotations takes each concept's overall frequency.
    frequencies = rows.targets.sum(axis=0) / np.maximum(rows.annotation_mask.sum(axis=0), 1)
    signs = compute_weight_signs(rows.to_head_rows(np.broadcast_to(frequencies, rows.targets.shape)))
    return CrossEntropyLabelLoss(SignConstrainedLinear(torch.from_numpy(signs)))
