"""Selects the image size by a search on a sample of the training rows.

A backbone's cost grows with an image's area. Many data sets lose almost no accuracy at half the area, and others do.
So the probes are fitted on the same rows at each size, and their held-out losses are compared row by row.

The loss of each concept, and of the class, is its squared error divided by that of a constant predictor. Like macro-F1,
this weights rare and common concepts equally.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clearcbm.data.dataset import Dataset
from clearcbm.data.rows import Rows
from clearcbm.data.schema import MISSING
from clearcbm.data.split_plan import compute_groups
from clearcbm.encoders.backbone import BackboneSpec, UnsupportedImageSizeError
from clearcbm.training.concepts.probes import fit_probes
from clearcbm.training.concepts.ridge import DesignMatrix
from clearcbm.training.embedding import Embeddings, EmbedFunction, build_rows, embed_rows
from clearcbm.utils.arrays import FloatArray, IntArray, encode_one_hot, factorize_values, sum_by_index
from clearcbm.utils.progress import log

SCALE_FACTORS = (0.7, 0.5)  # of the full image size: half the area, then a quarter
SAMPLE_FRACTION = 1 / 12  # of the table's rows, clipped to the next two limits
MIN_SAMPLE_ROWS = 256
MAX_SAMPLE_ROWS = 512
MIN_ROWS_PER_CLASS = 6  # takes precedence over MAX_SAMPLE_ROWS
MAX_SAMPLE_FRACTION = 1 / 6  # of the table. A larger search would cost most of the time that it saves
MIN_ANNOTATED_ROWS = 150
MAX_BASELINE_LOSS = 0.9  # mean over concepts. Weaker probes cannot measure the effect of the size
# Non-inferiority margins on the loss. The first two correspond to about half a point of macro-F1 or top-1.
MEAN_CONCEPT_TOLERANCE = 0.01
CLASS_TOLERANCE = 0.02
PER_CONCEPT_TOLERANCE = 0.03
SIGNIFICANCE_Z_SCORE = 2  # standard errors


def should_search_resolution(data: Dataset) -> bool:
    return _compute_sample_size(data) <= MAX_SAMPLE_FRACTION * len(data)


def _compute_sample_size(data: Dataset) -> int:
    return max(
        int(np.clip(SAMPLE_FRACTION * len(data), MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS)),
        MIN_ROWS_PER_CLASS * len(data.classes),
    )


def sample_search_rows(data: Dataset, training_indices: IntArray, seed: int) -> IntArray:
    """Sample the search rows from `training_indices`. Return none if fewer than MIN_ANNOTATED_ROWS are annotated."""
    is_annotated = (data.codes != MISSING).any(axis=1)
    random_keys = np.random.default_rng(seed).random(len(data))
    labeled = training_indices[data.labels[training_indices] != MISSING]
    row_order = labeled[np.lexsort((random_keys[labeled], ~is_annotated[labeled]))]
    ranked = row_order[np.argsort(_compute_round_robin_ranks(data, row_order), kind="stable")]
    selected = np.sort(ranked[: _compute_sample_size(data)])
    return selected if is_annotated[selected].sum() >= MIN_ANNOTATED_ROWS else training_indices[:0]


def _compute_round_robin_ranks(data: Dataset, row_order: IntArray) -> IntArray:
    """Return the round in which each row is selected, if every class and concept value selects one row per round.

    This includes the rare values that a uniform sample would miss.
    """
    ranks = np.full(len(row_order), len(row_order))
    for codes in (data.labels[row_order], *data.codes[row_order].T):
        for code in np.unique(codes[codes != MISSING]):
            positions = np.flatnonzero(codes == code)
            ranks[positions] = np.minimum(ranks[positions], np.arange(len(positions)))
    return ranks


def search_resolution(
    data: Dataset,
    sample_indices: IntArray,
    full_size_backbone: BackboneSpec,
    embedder_factory: Callable[[BackboneSpec], EmbedFunction],
    seed: int,
) -> BackboneSpec:
    """Return the backbone at the smallest size whose loss on `sample_indices` is within the tolerances.

    The first reduction needs only its point estimate within them. A further one needs its upper confidence bound.
    """
    candidates = full_size_backbone.list_downscaled_specs(SCALE_FACTORS)
    if not sample_indices.size or not candidates:
        return full_size_backbone
    log.info(f"Trying smaller images on {len(sample_indices):,} training rows.")
    embeddings, _ = embed_rows(embedder_factory(full_size_backbone), data, sample_indices)
    if embeddings.is_readable.sum() < MIN_ANNOTATED_ROWS:
        return full_size_backbone
    rows = _build_readable_rows(data, sample_indices, embeddings)
    baseline = compute_held_out_losses(rows, seed)
    if baseline[:, :-1].sum(axis=0).mean() > MAX_BASELINE_LOSS:
        log.info(
            f"The sample is too small to compare sizes, so the images stay at {full_size_backbone.image_size} pixels."
        )
        return full_size_backbone
    selected = full_size_backbone
    for backbone in candidates:
        try:
            downscaled, _ = embed_rows(embedder_factory(backbone), data, rows.table_indices)
        except UnsupportedImageSizeError:
            break
        loss_increase = LossIncrease(compute_held_out_losses(replace(rows, inputs=downscaled.vectors), seed) - baseline)
        if loss_increase.is_tolerable(z_score=0 if selected is full_size_backbone else SIGNIFICANCE_Z_SCORE):
            selected = backbone
        log.info(
            f"At {backbone.image_size} pixels, {loss_increase}: {'no worse' if selected is backbone else 'not taken'}."
        )
        if not loss_increase.is_tolerable(z_score=SIGNIFICANCE_Z_SCORE):
            break
    return selected


def _build_readable_rows(data: Dataset, sample_indices: IntArray, embeddings: Embeddings) -> Rows:
    fingerprints = np.full(len(data), -1)
    fingerprints[sample_indices] = embeddings.fingerprints
    groups = factorize_values(compute_groups(data, fingerprints)[sample_indices])
    return build_rows(data, sample_indices, embeddings.vectors, groups)[embeddings.is_readable]


def compute_held_out_losses(rows: Rows, seed: int) -> FloatArray:
    """Return each group's contribution to the loss of each annotated concept and, in the last column, of the class."""
    design = DesignMatrix(rows, seed)
    class_targets = encode_one_hot(rows.labels, len(rows.classes))
    is_annotated = (rows.codes != MISSING).any(axis=0)

    def compute_squared_errors(scores: FloatArray, class_probabilities: FloatArray) -> FloatArray:
        concept_errors = rows.schema.sum_by_concept((scores - rows.targets) ** 2 * rows.annotation_mask)
        return np.column_stack(
            [concept_errors[:, is_annotated], ((class_probabilities - class_targets) ** 2).sum(axis=1)]
        )

    errors = compute_squared_errors(
        fit_probes(design, use_class_prior=True).held_out_scores, design.class_probabilities
    )
    frequencies = rows.targets.sum(axis=0) / np.maximum(rows.annotation_mask.sum(axis=0), 1)
    constant_errors = (
        compute_squared_errors(frequencies, class_targets.mean(axis=0)).sum(axis=0) + 1
    )  # a concept may never vary
    groups = factorize_values(rows.groups)
    return sum_by_index(groups, errors / constant_errors, groups.max() + 1)


class LossIncrease(NamedTuple):
    """The losses at a smaller size minus those at the full size."""

    group_contributions: FloatArray  # (groups, concepts + 1), as from `compute_held_out_losses`

    def is_tolerable(self, z_score: float) -> bool:
        """Return whether the increases plus `z_score` standard errors are within tolerance, and no concept degrades."""
        concept_contributions = self.group_contributions[:, :-1]
        return bool(
            _compute_confidence_bound(concept_contributions.mean(axis=1), z_score) <= MEAN_CONCEPT_TOLERANCE
            and _compute_confidence_bound(self.group_contributions[:, -1], z_score) <= CLASS_TOLERANCE
            and _compute_confidence_bound(concept_contributions, -SIGNIFICANCE_Z_SCORE).max() <= PER_CONCEPT_TOLERANCE
        )

    def __str__(self) -> str:
        *concept_increases, class_increase = self.group_contributions.sum(axis=0)
        concept_increase = np.mean(concept_increases)
        return f"the loss changes by {concept_increase:+.3f} for the concepts and {class_increase:+.3f} for the class"


def _compute_confidence_bound(group_contributions: FloatArray, z_score: float) -> FloatArray:
    """Return the sum over groups, plus `z_score` times its standard error."""
    return group_contributions.sum(axis=0) + z_score * group_contributions.std(axis=0) * len(group_contributions) ** 0.5
