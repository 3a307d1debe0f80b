"""The residual: an additive term of each class's distance, for class evidence that the concept scores lack."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from clearcbm.models.concepts import SCORE_BITS, LinearLayer
from clearcbm.utils.array_api import Tensor, convert_like
from clearcbm.utils.arrays import FloatArray, IntArray, quantize_values, take_per_row


@dataclass(frozen=True)
class ProbeScaling:
    """A multinomial regression on the probe's logits. A ridge regression alone rarely predicts a small class.

    A class's output depends on its own logit, and on those of a few large classes, which bounds the cost.
    """

    scales: FloatArray  # (classes,)
    mixed_classes: IntArray
    mixing: LinearLayer  # from the logits of `mixed_classes`, with the biases

    @classmethod
    def from_constant(cls, biases: FloatArray) -> Self:
        """Build the scaling that maps any logits to (classes,) `biases`."""
        return cls(np.zeros_like(biases), np.zeros(1, dtype=np.int64), LinearLayer(np.zeros((1, len(biases))), biases))

    def __call__(self, probe_logits: Tensor) -> Tensor:
        mixed_logits = probe_logits[:, convert_like(self.mixed_classes, probe_logits)]
        return probe_logits * convert_like(self.scales, probe_logits) + self.mixing(mixed_logits)


@dataclass(frozen=True)
class Residual:
    """The probe's scaled logits, minus their regression on the predicted concept scores.

    It depends on the image alone, so no intervention or covariate changes it.
    """

    probe_scaling: ProbeScaling  # fitted beside the head
    regression: LinearLayer  # from the concept scores to the scaled logits
    directions: FloatArray  # (embedding_dim, classes): the linear approximation of its distances, for heat maps
    decision_fraction: float  # the mean of `ResidualAttribution.fractions` over the out-of-fold training rows

    @property
    def is_zero(self) -> bool:
        """Whether the fit found no gain from it, so that the model is a pure bottleneck."""
        return not (self.probe_scaling.scales.any() or self.probe_scaling.mixing.weights.any())

    def compute_distances(self, scores: Tensor, probe_logits: Tensor) -> Tensor:
        """Compute the (rows, classes) term. A row sums to 0, and a negative value favors its class."""
        distances = self.regression(scores) - self.probe_scaling(probe_logits)
        return quantize_values(distances - distances.mean(axis=1)[:, None], SCORE_BITS)


class ResidualAttribution(NamedTuple):
    """The residual's part in each row's decision: its margin over the alternative class, relative to the total."""

    bottleneck_classes: IntArray  # predicted without the residual
    alternative_classes: IntArray  # the bottleneck's class if it is not the predicted one, and otherwise the runner-up
    fractions: FloatArray  # 0 if the residual opposes the predicted class, and 1 if it changed the class


def attribute_decisions(distances: FloatArray, residuals: FloatArray) -> ResidualAttribution:
    """Attribute the decisions of (rows, classes) `distances`, which include `residuals`."""
    predicted_classes, runner_up_classes = np.argsort(distances, axis=1, kind="stable")[:, :2].T
    bottleneck_classes = (distances - residuals).argmin(axis=1)
    is_changed = bottleneck_classes != predicted_classes
    alternative_classes = np.where(is_changed, bottleneck_classes, runner_up_classes)
    margins, residual_margins = (
        take_per_row(values, alternative_classes) - take_per_row(values, predicted_classes)
        for values in (distances, residuals)
    )
    fractions = np.where(is_changed, 1, np.clip(residual_margins / np.maximum(margins, 1e-12), 0, 1))
    return ResidualAttribution(bottleneck_classes, alternative_classes, fractions)
