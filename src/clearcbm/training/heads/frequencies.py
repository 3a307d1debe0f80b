"""The frequency of each concept within and outside each class, and the weight signs that follow from it."""

import numpy as np

from clearcbm.data.rows import Rows
from clearcbm.models.concepts import ConceptFrequencies
from clearcbm.utils.arrays import FloatArray, IntArray, sum_by_index

MIN_FREQUENCY_GAP = 0.02  # between a class and the other classes, for an input to get a nonzero weight


def compute_concept_frequencies(rows: Rows) -> ConceptFrequencies:
    """Compute the frequencies from the annotations, or from the scores where a class or its complement has none."""
    estimated = estimate_concept_frequencies(rows)
    padding = ((0, 0), (0, rows.inputs.shape[1] - rows.annotation_mask.shape[1]))  # for inputs with no annotation
    counts = sum_by_index(rows.labels, np.pad(rows.annotation_mask, padding), len(rows.classes)).astype(np.int32)
    in_class, out_of_class = _compute_class_means(rows, np.pad(rows.targets, padding), counts)
    out_of_class_counts = counts.sum(axis=0) - counts
    return ConceptFrequencies(
        in_class=np.where(counts > 0, in_class, estimated.in_class),
        out_of_class=np.where(out_of_class_counts > 0, out_of_class, estimated.out_of_class),
        in_class_counts=counts,
    )


def estimate_concept_frequencies(rows: Rows) -> ConceptFrequencies:
    """Estimate the frequencies as the means of `rows.inputs`. The annotation counts are all 0."""
    class_sizes = np.bincount(rows.labels, minlength=len(rows.classes))
    in_class, out_of_class = _compute_class_means(rows, rows.inputs, class_sizes[:, None])
    return ConceptFrequencies(in_class, out_of_class, in_class_counts=np.zeros(in_class.shape, dtype=np.int32))


def compute_weight_signs(rows: Rows) -> FloatArray:
    """Return the (classes, inputs) sign constraints: 1 if an input is more frequent in the class, -1 if less, or 0."""
    frequencies = compute_concept_frequencies(rows)
    gaps = frequencies.in_class - frequencies.out_of_class
    return (np.sign(gaps) * (np.abs(gaps) >= MIN_FREQUENCY_GAP)).astype(np.float32)


def compute_trend_signs(rows: Rows) -> FloatArray:
    """Return the (inputs,) sign constraints: 1 if an input's frequency rises with the grade, -1 if it falls, or 0."""
    class_sizes = np.bincount(rows.labels, minlength=len(rows.classes))
    deviations = np.arange(len(rows.classes)) - rows.labels.mean()
    covariances = (class_sizes * deviations) @ compute_concept_frequencies(rows).in_class
    gaps = covariances / max(class_sizes @ deviations**2, 1) * np.ptp(deviations)  # over the whole scale
    return np.asarray(np.sign(gaps) * (np.abs(gaps) >= MIN_FREQUENCY_GAP))


def _compute_class_means(rows: Rows, values: FloatArray, counts: IntArray) -> tuple[FloatArray, FloatArray]:
    """Return the means of `values` within each class and within its complement, given each class's `counts`."""
    sums = sum_by_index(rows.labels, values, len(rows.classes)).astype(np.float64)
    complement_sums = sums.sum(axis=0) - sums
    complement_counts = counts.sum(axis=0) - counts
    return sums / np.maximum(counts, 1), complement_sums / np.maximum(complement_counts, 1)
