"""Training of the out-of-distribution (OOD) detector."""

from dataclasses import replace

import numpy as np

from clearcbm.data.bags import Bags
from clearcbm.data.rows import Rows
from clearcbm.data.splits import assign_folds
from clearcbm.models.ood import (
    OodDetector,
    compute_case_distances,
    compute_embedding_distances,
    compute_logit_distances,
)
from clearcbm.utils.arrays import FloatArray, average_by_index, normalize_rows, subsample_indices, sum_by_index

MAX_CENTROIDS = 256
ROWS_PER_CENTROID = 4
KMEANS_ITERATIONS = 2
FOLD_COUNT = 4
MAX_OOD_ROWS = 3000
MAX_OOD_INSTANCES = 6000
MIN_DISTANCE_SCALE = 0.05
OOD_THRESHOLD_QUANTILE = 0.99


def fit_ood_detector(rows: Rows, probe_logits: FloatArray, seed: int) -> OodDetector:
    """Fit the centroids, and standardize both distances on out-of-fold values, which match those of new images.

    `probe_logits` are the held-out outputs of the class probe for `rows`.
    """
    rng = np.random.default_rng(seed)
    sample = subsample_indices(np.arange(len(rows)), MAX_OOD_ROWS, seed)
    bags = (Bags.from_vectors(rows.inputs) if rows.bags is None else rows.bags)[sample]
    instances, instance_rows = bags.sample_instances(MAX_OOD_INSTANCES, seed)
    embeddings = normalize_rows(instances)
    row_folds = assign_folds(rows.groups[sample], rows.labels[sample], FOLD_COUNT, seed)
    embedding_distances = np.zeros(len(sample))
    for fold in np.unique(row_folds):
        in_fold = row_folds == fold
        centroids = _fit_centroids(embeddings[~in_fold[instance_rows]] if row_folds.any() else embeddings, rng)
        embedding_distances[in_fold] = (
            compute_embedding_distances(embeddings[in_fold], centroids)
            if rows.bags is None
            else compute_case_distances(bags[in_fold], centroids)
        )

    class_means = average_by_index(rows.labels[rows.is_labeled], probe_logits[rows.is_labeled], len(rows.classes))
    logit_distances = compute_logit_distances(probe_logits[sample], class_means)

    is_usable = rows.select_out_of_sample(np.ones(len(rows), dtype=bool))[sample]
    distances = (embedding_distances[is_usable], logit_distances[is_usable])
    medians, upper_deciles = np.quantile(distances, [0.5, 0.9], axis=1)
    scales = np.maximum(upper_deciles - medians, MIN_DISTANCE_SCALE)
    detector = OodDetector(_fit_centroids(embeddings, rng), class_means, medians, scales)
    ood_scores = detector.combine_distances(*distances).astype(np.float32)
    return replace(detector, training_threshold=float(np.quantile(ood_scores, OOD_THRESHOLD_QUANTILE, method="higher")))


def _fit_centroids(embeddings: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Run spherical k-means. Singleton clusters are dropped, so that the model stores no image's embedding."""
    centroids = rng.permutation(embeddings)[: np.clip(len(embeddings) // ROWS_PER_CENTROID, 1, MAX_CENTROIDS)]
    for _ in range(KMEANS_ITERATIONS):
        assignments = (embeddings @ centroids.T).argmax(axis=1)
        cluster_sizes = np.bincount(assignments, minlength=len(centroids))
        sums = sum_by_index(assignments, embeddings, len(centroids))
        centroids = normalize_rows(sums[cluster_sizes >= min(2, cluster_sizes.max())])
    return centroids
