"""A nearest-centroid head that the package does not define. It is the one module that adding a head takes."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from clearcbm.models.heads import UNTRAINED_CLASS_MARGIN, Head, RuleHead, pad_classes
from clearcbm.training.heads.trainer import HeadTrainer
from clearcbm.utils.array_api import convert_like


@dataclass(frozen=True)
class CentroidHead(Head):
    """The distance to a class is its offset plus the squared Euclidean distance to its centroid."""

    kind: ClassVar[str] = "centroid"

    centroids: np.ndarray  # (classes, inputs)
    offsets: np.ndarray
    inverse_temperature: float = 1.0

    def compute_distances(self, inputs):
        differences = inputs[:, None] - convert_like(self.centroids, inputs)
        return (differences**2).sum(axis=2) + convert_like(self.offsets, inputs)

    def linearize_at(self, inputs):
        gradients = 2 * (inputs - self.centroids)
        intercepts = self.compute_distances(inputs[None])[0] - gradients @ inputs
        return RuleHead.from_logits(-gradients, -intercepts, exact=True)

    def add_offsets(self, offsets):
        return replace(self, offsets=self.offsets + offsets)

    def add_untrained_classes(self, is_trained):
        max_distance = self.offsets.max() + self.centroids.shape[1]
        offsets = pad_classes(self.offsets, is_trained, max_distance + UNTRAINED_CLASS_MARGIN)
        return replace(self, centroids=pad_classes(self.centroids, is_trained), offsets=offsets)

    def to_state(self):
        return {"centroids": self.centroids, "offsets": self.offsets, "inverse_temperature": self.inverse_temperature}

    @classmethod
    def from_state(cls, state):
        return cls(state["centroids"], state["offsets"], state["inverse_temperature"])


class CentroidTrainer(HeadTrainer):
    def fit_parameters(self, rows):
        centroids = [rows.inputs[rows.labels == label].mean(axis=0) for label in range(len(rows.classes))]
        return CentroidHead(np.array(centroids, dtype=np.float64), np.zeros(len(centroids)))
