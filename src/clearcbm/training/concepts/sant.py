"""SANT-CBM: pseudo-labels from a feature bank, mixture weights that discount noisy ones, and the structural loss.

Without the mixture weights and the structural loss, it is the `knn` baseline.
"""

import numpy as np
import torch
from torch import Tensor, nn

from clearcbm.data.correlations import compute_correlations, read_reference_correlations
from clearcbm.models.options import ConceptOptions
from clearcbm.training.concepts.ridge import DesignMatrix
from clearcbm.utils.arrays import BoolArray, FloatArray, iter_slices, normalize_rows, sigmoid, subsample_indices

MAX_BANK_ROWS = 4096  # keeps the neighbor search linear in the row count
EM_ITERATIONS = 10
MIN_COMPONENT_VARIANCE = 0.01  # a narrower clean component would reject pseudo-labels that are correct but hard
MIN_COMPONENT_GAP = 0.02  # between the components' means, for the losses to count as bimodal


class SantLoss(nn.Module):
    """lambda_u L_denoise + lambda_s L_struct, with each training row's pseudo-labels and their weights."""

    pseudo_labels: Tensor
    is_missing: Tensor
    clean_weights: Tensor
    reference: Tensor

    def __init__(self, design: DesignMatrix, options: ConceptOptions, use_sant_modules: bool) -> None:
        super().__init__()
        rows = design.rows
        self.pseudo_weight = options.pseudo_weight
        self.structure_weight = options.structure_weight if use_sant_modules else 0
        self.denoise = options.denoise and use_sant_modules
        if options.reference:
            reference = read_reference_correlations(options.reference, rows.schema)
        elif use_sant_modules:
            reference = compute_correlations(rows.annotations)
        else:
            reference = np.empty((0, 0))
        self.register_buffer("pseudo_labels", torch.tensor(compute_pseudo_labels(design, options.neighbours)))
        self.register_buffer("is_missing", torch.tensor(~rows.annotation_mask))
        self.register_buffer("clean_weights", torch.ones(rows.annotation_mask.shape))
        self.register_buffer("reference", torch.tensor(reference, dtype=torch.float32))

    def forward(self, scores: Tensor, indices: Tensor) -> Tensor:
        """Compute the loss of `scores`, which belong to the training rows at `indices`."""
        loss = self.pseudo_weight * compute_denoising_loss(
            scores, self.pseudo_labels[indices], self.clean_weights[indices], self.is_missing[indices]
        )
        if self.structure_weight:  # rescaled, since it has score_count ** 2 terms and the other losses score_count
            loss = loss + self.structure_weight / scores.shape[1] * compute_structural_loss(scores, self.reference)
        return loss

    def update_weights(self, scores: FloatArray) -> None:
        """Refit the mixtures to the current `scores` of all training rows."""
        if self.denoise and self.is_missing.any():
            losses = (scores - self.pseudo_labels.cpu().numpy()) ** 2
            self.clean_weights.copy_(torch.from_numpy(compute_clean_weights(losses, self.is_missing.cpu().numpy())))


def compute_pseudo_labels(design: DesignMatrix, neighbor_count: int) -> FloatArray:
    """Return the (rows, score_count) annotations, with missing ones imputed from `neighbor_count` annotated rows.

    The neighbors are the nearest by cosine distance between embeddings, and are weighted by its inverse.
    """
    rows = design.rows
    pseudo_labels = rows.targets.copy()
    for row_mask, score_indices in design.patterns:
        bank_indices = subsample_indices(np.flatnonzero(row_mask), MAX_BANK_ROWS, design.seed)
        query_indices = np.flatnonzero(~row_mask)
        if not bank_indices.size or not query_indices.size:
            continue
        bank_embeddings = normalize_rows(rows.inputs[bank_indices])
        bank_targets = rows.targets[np.ix_(bank_indices, score_indices)]
        usable_count = min(neighbor_count, len(bank_indices))
        for block in iter_slices(len(query_indices), 1024):
            indices = query_indices[block]
            distances = 1 - normalize_rows(rows.inputs[indices]) @ bank_embeddings.T
            neighbors = np.argpartition(distances, usable_count - 1, axis=1)[:, :usable_count]
            weights = 1 / np.maximum(np.take_along_axis(distances, neighbors, axis=1), 1e-6)
            weights /= weights.sum(axis=1, keepdims=True)
            pseudo_labels[np.ix_(indices, score_indices)] = np.einsum("rk,rkc->rc", weights, bank_targets[neighbors])
    return pseudo_labels


def compute_clean_weights(losses: FloatArray, mask: BoolArray) -> FloatArray:
    """Return the posterior of the low-loss component of a two-Gaussian mixture, fitted to each column of `losses`.

    Only the cells in `mask` are fitted. A column whose losses are not bimodal has weight 1 throughout.
    """
    cell_weights = mask.astype(np.float32)
    mean = (losses * cell_weights).sum(axis=0) / np.maximum(cell_weights.sum(axis=0), 1)
    posteriors: FloatArray = (losses <= mean).astype(np.float32)
    for _ in range(EM_ITERATIONS):
        clean_mean, clean_log_density = _fit_gaussian_component(losses, posteriors * cell_weights)
        noisy_mean, noisy_log_density = _fit_gaussian_component(losses, (1 - posteriors) * cell_weights)
        posteriors = sigmoid(clean_log_density - noisy_log_density)
    # A wide noisy component would otherwise also dominate below the clean mean.
    posteriors = np.where(losses <= clean_mean, 1, posteriors)
    return np.where(noisy_mean - clean_mean > MIN_COMPONENT_GAP, posteriors, 1).astype(np.float32)


def _fit_gaussian_component(losses: FloatArray, responsibilities: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Fit one Gaussian to each column of `losses`. Return its mean, and its weighted log density at each loss."""
    total_weight = responsibilities.sum(axis=0) + 1e-6
    mean = (responsibilities * losses).sum(axis=0) / total_weight
    squared_deviations = (losses - mean) ** 2
    variance = (responsibilities * squared_deviations).sum(axis=0) / total_weight + MIN_COMPONENT_VARIANCE
    return mean, np.log(total_weight) - np.log(variance) / 2 - squared_deviations / (2 * variance)


def compute_denoising_loss(scores: Tensor, pseudo_labels: Tensor, weights: Tensor, is_missing: Tensor) -> Tensor:
    """Compute L_denoise: the weighted squared error on the missing cells, averaged over the rows that have any."""
    return (weights * is_missing * (scores - pseudo_labels) ** 2).sum() / is_missing.any(dim=1).sum().clamp(min=1)


def compute_structural_loss(scores: Tensor, reference: Tensor) -> Tensor:
    """Compute L_struct: the squared Frobenius distance of the correlations of `scores` from non-NaN `reference`."""
    centered = scores - scores.mean(dim=0)
    standardized = centered * (centered.square().mean(dim=0) + 1e-6).rsqrt()
    mask = ~reference.isnan() & ~torch.eye(len(reference), dtype=torch.bool, device=reference.device)
    return ((standardized.T @ standardized / len(scores) - reference.nan_to_num()) * mask).square().sum()
