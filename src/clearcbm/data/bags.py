"""Bags of instance embeddings, and the `Pooler` protocol that reduces each bag to one vector.

An *instance* is one 2-D image that the backbone receives: a picture, a volume's plane or a clip's frame. A case's *bag*
has the instances of all its sources. An instance's *slot* is the index of its fixed view, and otherwise 0.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias

import numpy as np

from clearcbm.utils.array_api import Tensor
from clearcbm.utils.arrays import (
    Array,
    BoolArray,
    FloatArray,
    IntArray,
    concatenate_ranges,
    iter_slices,
    subsample_indices,
)

PADDING = -1  # the slot of a position that holds no instance
BLOCK_INSTANCE_COUNT = 1024

# Maps (cases, instances, embedding_dim) embeddings and their (cases, instances) slots to (cases, ...) results.
BagFunction: TypeAlias = Callable[[Tensor, Tensor], Tensor]


class Pooler(Protocol):
    """Reduces each bag to one vector: `block_count` blocks of embedding_dim values. It is fitted on no data."""

    kind: ClassVar[str]  # its key in `models.pooling.POOLERS`, and in a saved model

    @property
    def block_count(self) -> int: ...

    @property
    def slot_count(self) -> int | None:
        """The number of fixed views, or None if a bag is unordered."""

    @property
    def views(self) -> tuple[str, ...]:
        """The name of each slot's fixed view. Empty if a bag is unordered."""

    def pool_features(self, embeddings: Tensor, slots: Tensor) -> Tensor:
        """Pool padded bags of any array namespace (see `BagFunction` and `utils.array_api`)."""
        ...

    def attribute_to_instances(self, embeddings: FloatArray, slots: IntArray) -> FloatArray:
        """Return (instances, block_count, embedding_dim) weights for the instances of one bag.

        Each pooled block is the sum over instances of its weights times `embeddings`.
        """
        ...

    def to_state(self) -> dict[str, Any]: ...

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self: ...


@dataclass(frozen=True)
class Bags:
    """The bags of several cases. Indexing selects cases, and copies no embedding."""

    embeddings: Array  # (stored instances, embedding_dim)
    indices: IntArray  # into `embeddings`, with each bag's instances adjacent
    slots: IntArray  # one for each of `indices`
    starts: IntArray  # (cases,), into `indices`
    sizes: IntArray  # (cases,): the number of instances, which is 0 if no source is readable

    @classmethod
    def from_vectors(cls, vectors: Array) -> "Bags":
        """Create a bag of one instance from each row of `vectors`."""
        indices = np.arange(len(vectors))
        return cls(vectors, indices, np.zeros_like(indices), indices, np.ones_like(indices))

    @classmethod
    def from_instances(
        cls, embeddings: Array, indices: IntArray, slots: IntArray, case_indices: IntArray, case_count: int
    ) -> "Bags":
        """Group the instances `embeddings[indices]` by `case_indices`.

        Each bag is sorted by slot and content, and has no repeats. Its pooled vector then depends on neither the order
        of its images nor a repeated image, even in its rounding errors.
        """
        order = np.argsort(case_indices, kind="stable")
        sizes = np.bincount(case_indices, minlength=case_count)
        if sizes.max(initial=0) > 1:
            bags = np.split(order, np.cumsum(sizes)[:-1])
            distinct = (bag[find_distinct_instances(embeddings[indices[bag]], slots[bag])[0]] for bag in bags)
            order = np.concatenate(list(distinct))
            sizes = np.bincount(case_indices[order], minlength=case_count)
        return cls(embeddings, indices[order], slots[order], np.cumsum(sizes) - sizes, sizes)

    @classmethod
    def from_cases(cls, cases: Sequence["CaseInstances"]) -> "Bags":
        slots = np.concatenate([case.slots for case in cases])
        case_indices = np.repeat(np.arange(len(cases)), [len(case.slots) for case in cases])
        embeddings = np.concatenate([case.embeddings for case in cases])
        return cls.from_instances(embeddings, np.arange(len(slots)), slots, case_indices, len(cases))

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, selection: IntArray | BoolArray | slice) -> "Bags":
        return replace(self, starts=self.starts[selection], sizes=self.sizes[selection])

    def sample_instances(self, max_count: int, seed: int) -> tuple[FloatArray, IntArray]:
        """Return the embeddings of at most `max_count` random instances, and the index of each one's bag."""
        positions = concatenate_ranges(self.starts, self.sizes)
        sample = subsample_indices(np.arange(len(positions)), max_count, seed)
        embeddings = np.asarray(self.embeddings[self.indices[positions[sample]]], dtype=np.float32)
        return embeddings, np.repeat(np.arange(len(self)), self.sizes)[sample]

    def map_bags(self, function: BagFunction) -> Array:
        """Return `function`'s result for each bag, or zeros for an empty one. Bags of one size form a batch."""
        results = None
        for size in np.unique(self.sizes[self.sizes > 0]).tolist():
            same_size_cases = np.flatnonzero(self.sizes == size)
            for block in iter_slices(len(same_size_cases), max(BLOCK_INSTANCE_COUNT // size, 1)):
                cases = same_size_cases[block]
                positions = self.starts[cases, None] + np.arange(size)
                embeddings = np.asarray(self.embeddings[self.indices[positions]], dtype=np.float32)
                block_results = function(embeddings, self.slots[positions])
                if results is None:
                    results = np.zeros((len(self), *block_results.shape[1:]), block_results.dtype)
                results[cases] = block_results
        return np.zeros((len(self), 0), np.float32) if results is None else results


class PaddedBags(NamedTuple):
    """Bags that are padded to one size, as in an ONNX graph."""

    embeddings: Tensor  # (cases, instances, embedding_dim)
    slots: Tensor  # (cases, instances), with PADDING where there is no instance

    def map_bags(self, function: BagFunction) -> Tensor:
        return function(self.embeddings, self.slots)


class CaseInstances(NamedTuple):
    """One case's instances, in the order of its sources."""

    embeddings: FloatArray  # (instances, embedding_dim)
    slots: IntArray
    source_indices: IntArray  # of each instance, into the case's sources
    frame_indices: IntArray  # of each instance within its source, which is 0 for a picture


def find_distinct_instances(embeddings: Array, slots: IntArray) -> tuple[IntArray, IntArray]:
    """Return the indices of one bag's distinct instances, sorted by slot and content, and each one's rank there."""
    keys = list(zip(slots.tolist(), (row.tobytes() for row in embeddings.astype(np.float32)), strict=True))
    rank_by_key = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    ranks = np.array([rank_by_key[key] for key in keys], dtype=np.int64)
    return np.unique(ranks, return_index=True)[1], ranks
