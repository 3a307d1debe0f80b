"""Array type aliases and the NumPy helpers that every stage shares."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from clearcbm.utils.array_api import Tensor, get_namespace, to_working_precision

Array: TypeAlias = NDArray[Any]
FloatArray: TypeAlias = NDArray[np.floating[Any]]
BoolArray: TypeAlias = NDArray[np.bool_]
IntArray: TypeAlias = NDArray[np.integer[Any]]
T = TypeVar("T")

# NumPy has a fixed overhead for each row that it reduces, so rows up to this length are reduced column by column.
# At this length the summation order is the same either way, so the results are bitwise identical.
MAX_SHORT_ROW_LENGTH = 7
MIN_RELATIVE_LOGIT = -60  # relative to the row maximum. Lower logits give denormal numbers, which are slow


def softmax(logits: Tensor) -> Tensor:
    """Compute the softmax of `logits` along the last axis."""
    if get_namespace(logits) is not np:
        return logits.softmax(-1)
    if logits.shape[-1] <= MAX_SHORT_ROW_LENGTH and not logits.flags.f_contiguous:
        return np.ascontiguousarray(softmax(np.asfortranarray(logits)))
    shifted = logits - logits.max(axis=-1, keepdims=True)
    np.maximum(shifted, MIN_RELATIVE_LOGIT, out=shifted)
    np.exp(shifted, out=shifted)
    shifted /= shifted.sum(axis=-1, keepdims=True)
    return shifted


def sigmoid(logits: Tensor) -> Tensor:
    return 1 / (1 + get_namespace(logits).exp(-logits.clip(-40, 40)))


def compute_row_argmin(matrix: FloatArray) -> IntArray:
    """Return `matrix.argmin(axis=1)`, avoiding its per-row overhead on short rows."""
    if matrix.shape[1] > MAX_SHORT_ROW_LENGTH:
        return matrix.argmin(axis=1)
    row_minima = matrix.min(axis=1)
    is_before_minimum = np.ones(len(matrix), dtype=bool)
    indices = np.zeros(len(matrix), dtype=np.uint8)
    for column in matrix.T[:-1]:
        is_before_minimum &= column > row_minima
        indices += is_before_minimum
    return indices.astype(np.intp)


def encode_one_hot(codes: IntArray, category_count: int) -> FloatArray:
    """Return a (rows, category_count) float32 matrix. A negative code gives a row of zeros."""
    return (codes[:, None] == np.arange(category_count)).astype(np.float32)


def take_per_row(matrix: Array, columns: IntArray) -> Array:
    """Return `matrix[i, columns[i]]` for each row i."""
    return matrix[np.arange(len(columns)), columns]


def factorize_values(values: Array) -> IntArray:
    """Return the index of each of `values` among the sorted distinct values."""
    is_dense = values.dtype.kind == "i" and values.size and 0 <= values.min() <= values.max() < 8 * values.size
    if is_dense:  # small non-negative integers, such as group ids, need no sort
        return (np.cumsum(np.bincount(values) > 0) - 1)[values]
    return np.unique(values, return_inverse=True)[1]


def normalize_rows(matrix: Tensor) -> Tensor:
    """Scale each row of `matrix` to unit L2 norm. A zero row stays zero."""
    return matrix / get_namespace(matrix).linalg.norm(matrix, axis=1, keepdims=True).clip(min=1e-12)


def concatenate_ranges(starts: IntArray, sizes: IntArray) -> IntArray:
    """Return `range(start, start + size)` for each of `starts` and `sizes`, concatenated."""
    return np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())


def find_first_true(mask: BoolArray, index: IntArray, count: int) -> IntArray:
    """Return, for each i under `count`, the first position where `mask` is true and `index` is i, or -1 if none."""
    positions = np.flatnonzero(mask)
    present, first_occurrences = np.unique(index[positions], return_index=True)
    first_positions = np.full(count, -1)
    first_positions[present] = positions[first_occurrences]
    return first_positions


def iter_slices(row_count: int, size: int = 4096) -> Iterator[slice]:
    """Yield consecutive slices of at most `size` rows that cover `row_count` rows."""
    return (slice(start, min(start + size, row_count)) for start in range(0, row_count, size))


def iter_batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield consecutive lists of at most `size` items."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def subsample_indices(indices: IntArray, max_count: int, seed: int) -> IntArray:
    """Return `indices`, or a sorted random sample of `max_count` of them if there are more."""
    if len(indices) <= max_count:
        return indices
    return np.sort(np.random.default_rng(seed).choice(indices, max_count, replace=False))


def sum_by_index(index: IntArray, values: Array, count: int) -> FloatArray:
    """Return a (count, columns) matrix whose row i is the sum of `values[index == i]`."""
    from scipy.sparse import csr_array

    ones = np.ones(len(index), dtype=np.result_type(values, np.float32))
    return csr_array((ones, (index, np.arange(len(index)))), shape=(count, len(index))) @ values


def average_by_index(index: IntArray, values: Array, count: int) -> FloatArray:
    """Return a (count, columns) matrix whose row i is the mean of `values[index == i]`, or 0 if that is empty."""
    return sum_by_index(index, values, count) / np.maximum(np.bincount(index, minlength=count), 1)[:, None]


def quantize_values(values: Tensor, bits: int) -> Tensor:
    """Round `values` to multiples of 2 ** -bits, as float64.

    Sums of products of such numbers are exact, so they do not depend on the summation order of a matrix product.
    That makes a case's result independent of its batch.
    """
    return (to_working_precision(values) * 2.0**bits).round() / 2.0**bits
