"""Precomputed embeddings, which replace a table's images."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from clearcbm.utils.array_api import to_numpy
from clearcbm.utils.arrays import Array, BoolArray, FloatArray, IntArray, iter_slices
from clearcbm.utils.errors import InputError

FeatureSource: TypeAlias = str | Path | ArrayLike  # a .npy file, or a (rows, embedding_dim) array or tensor

VALIDATION_BATCH_SIZE = 1024
MAX_MAGNITUDE = 1e15  # squares of larger numbers overflow float32
NUMERIC_KINDS = "fiub"  # floats, signed and unsigned integers, and booleans


def open_features(
    source: FeatureSource,
    row_count: int | None = None,
    embedding_dim: int | None = None,
    validate_values: bool = True,
    used_rows: IntArray | None = None,
) -> Array:
    """Return `source` as a validated (row_count, embedding_dim) array. A file is memory-mapped.

    Only the values of `used_rows` are validated, which default to all rows.
    """
    name = str(source) if isinstance(source, str | Path) else "the features"
    features = map_features(source)
    if features.ndim != 2 or features.dtype.kind not in NUMERIC_KINDS or not features.size:
        raise InputError(
            f"{name}: expected a numeric array of shape (rows, embedding_dim), not {features.dtype} {features.shape}"
        )
    if row_count is not None and len(features) != row_count:
        raise InputError(
            f"{name}: {len(features):,} rows of features for {row_count:,} table rows. The row counts must be equal"
        )
    if embedding_dim is not None and features.shape[1] != embedding_dim:
        raise InputError(
            f"{name}: the features have {features.shape[1]} columns, but the model was fitted on {embedding_dim}. "
            "Compute them with the encoder that was used for the fit"
        )
    if validate_values:
        is_used = np.ones(len(features), bool) if used_rows is None else np.isin(np.arange(len(features)), used_rows)
        _validate_values(name, source if isinstance(source, str | Path) else features, is_used)
    return features


def _validate_values(name: str, source: FeatureSource, is_used: BoolArray) -> None:
    for batch_index, batch in enumerate(iter_feature_batches(source, VALIDATION_BATCH_SIZE)):
        is_valid = np.abs(batch).max(axis=1) < MAX_MAGNITUDE  # False for NaN too
        is_valid |= ~is_used[batch_index * VALIDATION_BATCH_SIZE :][: len(batch)]
        if not is_valid.all():
            row_index = batch_index * VALIDATION_BATCH_SIZE + int(is_valid.argmin())
            raise InputError(
                f"{name}: row {row_index} (from 0) contains NaN, infinity or a magnitude of {MAX_MAGNITUDE:g} or more. "
                "Recompute it"
            )


def iter_feature_batches(source: FeatureSource, batch_size: int) -> Iterator[FloatArray]:
    """Yield float32 batches. A file is remapped for each batch, which releases the pages that were read."""
    if not isinstance(source, str | Path):
        source = to_numpy(source)
    row_count = len(map_features(source))
    return (np.array(map_features(source)[rows], dtype=np.float32) for rows in iter_slices(row_count, batch_size))


def map_features(source: FeatureSource) -> Array:
    """Return `source` as an array, without validation. A file is memory-mapped."""
    if not isinstance(source, str | Path):
        return to_numpy(source)
    try:
        return np.lib.format.open_memmap(source, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{source} cannot be read as a .npy array ({error}): write it with numpy.save") from None
