"""The out-of-distribution (OOD) score: the distance of an embedding from the training embeddings."""

from dataclasses import dataclass

import numpy as np

from clearcbm.data.bags import PADDING, Bags, CaseInstances, PaddedBags
from clearcbm.models.pooling import compute_masked_max
from clearcbm.utils.array_api import (
    Tensor,
    cast_array,
    convert_like,
    get_namespace,
    map_row_blocks,
    to_working_precision,
)
from clearcbm.utils.arrays import FloatArray, normalize_rows

MIN_DISTANCE = 1e-6  # keeps the logarithms finite


@dataclass(frozen=True)
class OodDetector:
    """Two log distances, each standardized so that its training median is 0 and its 90th percentile is 1.

    The embedding distance is the cosine distance to the nearest cluster center. It detects other kinds of image.
    The logit distance is from the probe's logits to the nearest class mean. It detects unseen classes.
    """

    cluster_centers: FloatArray  # (clusters, embedding_dim), of unit length
    class_logits: FloatArray  # (classes, classes): each class's mean probe logits
    median: FloatArray  # (2,)
    scale: FloatArray  # (2,)
    training_threshold: float = 0.0  # the 99th percentile of the held-out training scores

    def compute_scores(self, embeddings: Tensor | Bags | PaddedBags, probe_logits: Tensor) -> Tensor:
        """Compute (rows,) OOD scores. Rounding them to float32 makes them independent of the batch size."""
        embedding_distances = compute_case_distances(embeddings, self.cluster_centers)
        logit_distances = compute_logit_distances(probe_logits, self.class_logits)
        return cast_array(self.combine_distances(embedding_distances, logit_distances), "float32")

    def compute_instance_scores(self, instances: CaseInstances) -> FloatArray:
        """Compute each instance's standardized embedding distance. The case's OOD score is at least the largest."""
        distances = compute_case_distances(instances.embeddings, self.cluster_centers)
        return ((distances - self.median[0]) / self.scale[0]).astype(np.float32)

    def combine_distances(self, embedding_distances: Tensor, logit_distances: Tensor) -> Tensor:
        """Return `max(d, (d + l) / 2)`, for the standardized embedding distance d and logit distance l.

        l is averaged because it is heavy-tailed on in-distribution data.
        """
        xp = get_namespace(embedding_distances)
        distances = xp.stack([embedding_distances, logit_distances])
        centered = distances - convert_like(self.median[:, None], distances)
        standardized = centered / convert_like(self.scale[:, None], distances)
        return xp.maximum(standardized[0], (standardized[0] + standardized[1]) / 2)


def compute_case_distances(embeddings: Tensor | Bags | PaddedBags, cluster_centers: FloatArray) -> Tensor:
    """Compute each case's embedding distance. That of a bag is the largest among its instances."""

    def compute_distances(block: Tensor) -> Tensor:
        return compute_embedding_distances(to_working_precision(block), cluster_centers)

    def compute_bag_distances(instances: Tensor, slots: Tensor) -> Tensor:
        distances = compute_distances(instances.reshape(-1, instances.shape[2])).reshape(slots.shape)
        return compute_masked_max(distances, slots != PADDING)

    if isinstance(embeddings, Bags | PaddedBags):
        return embeddings.map_bags(compute_bag_distances)
    return map_row_blocks(lambda block: (compute_distances(block),), embeddings)[0]


def compute_embedding_distances(embeddings: Tensor, cluster_centers: FloatArray) -> Tensor:
    """Compute the log cosine distance from each embedding to the nearest of `cluster_centers`."""
    xp = get_namespace(embeddings)
    cosines = normalize_rows(embeddings) @ convert_like(cluster_centers.T, embeddings)
    return xp.log((1 - xp.amax(cosines, axis=1)).clip(min=MIN_DISTANCE))


def compute_logit_distances(logits: Tensor, class_logits: FloatArray) -> Tensor:
    """Compute the log squared Euclidean distance from each row of `logits` to the nearest row of `class_logits`."""
    xp = get_namespace(logits)
    class_norms = convert_like((class_logits**2).sum(axis=1), logits)
    cross_terms = 2 * logits @ convert_like(class_logits.T, logits)
    squared_distances = (logits**2).sum(axis=1) + xp.amin(class_norms - cross_terms, axis=1)
    return xp.log(squared_distances.clip(min=MIN_DISTANCE))
