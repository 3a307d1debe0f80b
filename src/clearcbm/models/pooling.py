"""The poolers, which reduce a case's bag of instance embeddings to one vector. `data.bags` has their protocol."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from clearcbm.data.bags import PADDING, Pooler
from clearcbm.utils.array_api import Tensor, get_namespace
from clearcbm.utils.arrays import FloatArray, IntArray


class _UnorderedPooler:
    """A pooler that has no parameters, and treats all instances alike."""

    views: ClassVar[tuple[str, ...]] = ()

    @property
    def slot_count(self) -> int | None:
        return None

    def to_state(self) -> dict[str, Any]:
        return {}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        return cls()


@dataclass(frozen=True)
class MeanPooler(_UnorderedPooler):
    """The mean embedding, for instances that all show the finding, such as the planes through a lesion."""

    kind: ClassVar[str] = "mean"
    block_count: ClassVar[int] = 1

    def pool_features(self, embeddings: Tensor, slots: Tensor) -> Tensor:
        return compute_masked_mean(embeddings, slots != PADDING)

    def attribute_to_instances(self, embeddings: FloatArray, slots: IntArray) -> FloatArray:
        return np.full_like(embeddings, 1 / len(embeddings))[:, None]


@dataclass(frozen=True)
class BagPooler(_UnorderedPooler):
    """The mean and the maximum of each dimension, for a finding that only some of the instances may show."""

    kind: ClassVar[str] = "bag"
    block_count: ClassVar[int] = 2

    def pool_features(self, embeddings: Tensor, slots: Tensor) -> Tensor:
        mask = slots != PADDING
        blocks = [compute_masked_mean(embeddings, mask), compute_masked_max(embeddings, mask[:, :, None])]
        return get_namespace(embeddings).concat(blocks, axis=1)

    def attribute_to_instances(self, embeddings: FloatArray, slots: IntArray) -> FloatArray:
        is_maximum = embeddings == embeddings.max(axis=0)
        return np.stack([np.full_like(embeddings, 1 / len(embeddings)), is_maximum / is_maximum.sum(axis=0)], axis=1)


@dataclass(frozen=True)
class ViewPooler:
    """One block for each fixed view: the mean of its instances, or zeros if it is missing."""

    kind: ClassVar[str] = "views"
    views: tuple[str, ...]

    @property
    def block_count(self) -> int:
        return len(self.views)

    @property
    def slot_count(self) -> int:
        return len(self.views)

    def pool_features(self, embeddings: Tensor, slots: Tensor) -> Tensor:
        return pool_views(embeddings, slots, len(self.views))

    def attribute_to_instances(self, embeddings: FloatArray, slots: IntArray) -> FloatArray:
        is_in_view = slots[:, None] == np.arange(len(self.views))
        return (is_in_view / is_in_view.sum(axis=0).clip(min=1))[:, :, None] * np.ones_like(embeddings)[:, None]

    def to_state(self) -> dict[str, Any]:
        return {"views": list(self.views)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        return cls(tuple(state["views"]))


POOLERS: dict[str, type[Pooler]] = {pooler.kind: pooler for pooler in (MeanPooler, BagPooler, ViewPooler)}


def pool_views(embeddings: Tensor, slots: Tensor, view_count: int) -> Tensor:
    blocks = [compute_masked_mean(embeddings, slots == view) for view in range(view_count)]
    return get_namespace(embeddings).concat(blocks, axis=1)


def compute_masked_mean(embeddings: Tensor, mask: Tensor) -> Tensor:
    """Average (cases, instances, embedding_dim) `embeddings` over the instances in the (cases, instances) `mask`."""
    xp = get_namespace(embeddings)
    counts = xp.where(mask[:, :, None], xp.ones_like(embeddings[:, :, :1]), 0).sum(axis=1)
    return xp.where(mask[:, :, None], embeddings, 0).sum(axis=1) / counts.clip(min=1)


def compute_masked_max(values: Tensor, mask: Tensor) -> Tensor:
    """Return the maximum of `values` along axis 1, the instances, where `mask` is true."""
    xp = get_namespace(values)
    return xp.amax(xp.where(mask, values, -math.inf), axis=1)
