"""Spatial pooling of feature maps into an embedding, and attribution of a linear output back to the cells."""

import numpy as np

from clearcbm.utils.arrays import FloatArray

CENTER_WEIGHT_STD = 0.18  # as a fraction of the image size


def compute_pooling_weights(row_count: int, column_count: int, map_index: int) -> FloatArray:
    """Return (rows, columns, 1) weights that sum to 1: uniform for `map_index` 0, otherwise a centered Gaussian."""
    if map_index == 0:
        weights = np.ones((row_count, column_count))
    else:
        squared_distance = _compute_cell_centers(row_count)[:, None] ** 2 + _compute_cell_centers(column_count) ** 2
        weights = np.exp(-squared_distance / (2 * CENTER_WEIGHT_STD**2))
    return (weights / weights.sum())[..., None].astype(np.float32)


def attribute_to_cells(feature_maps: list[FloatArray], mean: FloatArray, weights: FloatArray) -> FloatArray:
    """Return (rows, columns, outputs) terms that sum to the contribution of `feature_maps` to a linear output.

    The output is `(embedding - mean) @ weights`. The terms are on the grid of the finest map.
    """
    max_row_count = max(feature_map.shape[0] for feature_map in feature_maps)
    max_column_count = max(feature_map.shape[1] for feature_map in feature_maps)
    total = np.zeros((max_row_count, max_column_count, weights.shape[1]))
    offset = len(mean) - sum(feature_map.shape[2] for feature_map in feature_maps)  # skips the class token
    for map_index, feature_map in enumerate(feature_maps):
        row_count, column_count, channel_count = feature_map.shape
        channels = slice(offset, offset + channel_count)
        pooling_weights = compute_pooling_weights(row_count, column_count, map_index)
        terms = (feature_map - mean[channels]) @ weights[channels] * pooling_weights
        row_upsampling = _build_upsampling_matrix(row_count, max_row_count)
        column_upsampling = _build_upsampling_matrix(column_count, max_column_count)
        total += np.einsum("ia,abk,jb->ijk", row_upsampling, terms, column_upsampling, optimize=True)
        offset += channel_count
    return total


def _compute_cell_centers(cell_count: int) -> FloatArray:
    """Return the center of each cell, in [-0.5, 0.5]."""
    return (np.arange(cell_count) + 0.5) / cell_count - 0.5


def _build_upsampling_matrix(coarse_size: int, fine_size: int) -> FloatArray:
    """Return a (fine_size, coarse_size) matrix that divides each coarse cell evenly among the fine cells in it."""
    is_inside = (np.arange(fine_size) * coarse_size // fine_size)[:, None] == np.arange(coarse_size)
    return is_inside / is_inside.sum(axis=0)
