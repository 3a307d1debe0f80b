"""Attribution of a linear output of the embedding to a case's instances, and to the cells of each instance."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from clearcbm.data.bags import CaseInstances, find_distinct_instances
from clearcbm.encoders.pooling import attribute_to_cells
from clearcbm.models.model import UncalibratedModel
from clearcbm.utils.arrays import FloatArray, IntArray


@dataclass(frozen=True)
class Attribution:
    """The decomposition of `(pooled - origin) @ directions`, where each block of `pooled` is a weighted sum."""

    embeddings: FloatArray  # (instances, embedding_dim)
    weights: FloatArray  # (instances, blocks, embedding_dim), from `Pooler.attribute_to_instances`
    origin: FloatArray  # (blocks, embedding_dim)
    directions: FloatArray  # (blocks, embedding_dim, outputs)
    # For fixed views. Otherwise a view of negligible weight would be the top instance of every low output.
    follows_sign: bool = False

    @cached_property
    def contributions(self) -> FloatArray:
        """(instances, outputs): each instance's term of each output."""
        return np.tensordot(self.weights * (self.embeddings[:, None] - self.origin), self.directions)

    @property
    def top_instances(self) -> IntArray:
        """(outputs,): the instance with the largest contribution, in the direction of the sum if `follows_sign`."""
        signs = np.sign(self.contributions.sum(axis=0)) if self.follows_sign else 1
        return (self.contributions * signs).argmax(axis=0)

    def compute_heat_maps(self, instance_index: int, feature_maps: list[FloatArray]) -> FloatArray:
        """Divide an instance's contributions among its cells, as (outputs, rows, columns).

        `feature_maps` are the backbone's layers that its embedding pools. The class token has no cell, and is excluded.
        """
        blocks = zip(self.origin, self.weights[instance_index][:, :, None] * self.directions, strict=True)
        terms = [attribute_to_cells(feature_maps, origin, directions) for origin, directions in blocks]
        return np.sum(terms, axis=0).transpose(2, 0, 1)


def attribute_case(
    model: UncalibratedModel, instances: CaseInstances | None, extra_directions: FloatArray | None = None
) -> Attribution:
    """Attribute the concept logits of a case, followed by the outputs of (pooled length, outputs) `extra_directions`.

    `instances` is None if `model` has no pooler. The result then gives only heat maps.
    """
    shape = (-1, model.embedding_dim)
    weights: FloatArray
    if instances is None or model.pooler is None:
        origin, logit_directions = model.predictor.linearize_at(None, model.schema)
        embeddings, weights = origin[None], np.ones((1, 1, len(origin)), dtype=np.float32)
    else:
        embeddings = instances.embeddings
        distinct, inverse = find_distinct_instances(embeddings, instances.slots)
        bag = (embeddings[distinct], instances.slots[distinct])
        copy_counts = np.bincount(inverse)[inverse]  # copies of an instance share its weights
        weights = model.pooler.attribute_to_instances(*bag)[inverse] / copy_counts[:, None, None]
        pooled = model.pooler.pool_features(bag[0][None], bag[1][None])[0]
        origin, logit_directions = model.predictor.linearize_at(pooled, model.schema)
    directions = logit_directions if extra_directions is None else np.hstack([logit_directions, extra_directions])
    return Attribution(
        embeddings, weights, origin.reshape(shape), directions.reshape(*shape, directions.shape[1]), bool(model.views)
    )
