"""Concept predictors, the first stage: from embeddings to concept scores."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from clearcbm.data.schema import ConceptSchema
from clearcbm.utils.array_api import Tensor, convert_like, get_namespace, map_row_blocks, to_working_precision
from clearcbm.utils.arrays import FloatArray, IntArray, quantize_values, softmax

SCORE_BITS = 30
SCORE_EPSILON = 1e-4
RANK_TOLERANCE = 1e-5  # relative. The float32 logits of a softmax are collinear only up to rounding


Layer: TypeAlias = Callable[[Tensor], Tensor]  # from (rows, inputs) to (rows, outputs)


class PredictorOutputs(NamedTuple):
    scores: Tensor  # (rows, scores), in [0, 1]
    probe_logits: Tensor  # (rows, classes), of a classifier on the embeddings. The OOD detector takes them


class ConceptPredictor(Protocol):
    """g in the CLPC paper. Prediction, heat maps, metrics and ONNX export use a predictor only through this."""

    @property
    def embedding_dim(self) -> int: ...

    def predict_concepts(self, embeddings: Tensor, schema: ConceptSchema) -> PredictorOutputs:
        """Predict from (rows, embedding_dim) `embeddings` of any array namespace (see `utils.array_api`)."""
        ...

    def linearize_at(self, embedding: FloatArray | None, schema: ConceptSchema) -> tuple[FloatArray, FloatArray]:
        """Return an origin, and (embedding_dim, scores) directions, for heat maps (see `explain.saliency`).

        Near `embedding`, or the origin if it is None, the logits vary as `(embedding - origin) @ directions`.
        """
        ...

    def fit_directions(self, embeddings: FloatArray, values: FloatArray) -> FloatArray:
        """Fit (embedding_dim, outputs) directions to `values`, a function of the outputs for `embeddings`."""
        ...

    def compute_prior_fractions(self, embeddings: FloatArray, schema: ConceptSchema) -> FloatArray:
        """Compute (scores,): the fraction of each logit's variation over `embeddings` that is due to the class."""
        ...


@dataclass(frozen=True)
class LinearLayer:
    """An affine map from (rows, inputs) to (rows, outputs)."""

    weights: FloatArray
    bias: FloatArray

    def __call__(self, inputs: Tensor) -> Tensor:
        return inputs @ convert_like(self.weights, inputs) + convert_like(self.bias, inputs)


@dataclass(frozen=True)
class ClassProbe:
    """A linear classifier on the standardized embeddings: the baseline that uses no concepts."""

    linear: LinearLayer
    inverse_temperature: float

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return softmax(logits * self.inverse_temperature)


@dataclass(frozen=True)
class ClassPrior:
    """The term of each score's logit that comes from the probe's class probabilities."""

    frequencies: FloatArray  # (classes, scores): the mean of each score in each class
    prior_weights: FloatArray  # (scores,)

    def compute_logits(self, class_probabilities: Tensor, schema: ConceptSchema) -> Tensor:
        """Compute the (rows, scores) term from (rows, classes) `class_probabilities`."""
        expected_scores = class_probabilities @ convert_like(self.frequencies, class_probabilities)
        return convert_like(self.prior_weights, expected_scores) * compute_score_logits(expected_scores, schema)


@dataclass(frozen=True)
class LinearConceptPredictor:
    """A `ConceptPredictor` that is linear in the standardized embeddings, plus an optional class prior."""

    mean: FloatArray
    scale: FloatArray
    linear: LinearLayer
    probe: ClassProbe
    prior: ClassPrior | None = None

    @property
    def embedding_dim(self) -> int:
        return len(self.mean)

    def predict_concepts(self, embeddings: Tensor, schema: ConceptSchema) -> PredictorOutputs:
        def predict_block(block: Tensor) -> tuple[Tensor, Tensor]:
            standardized = self._standardize_embeddings(block)
            probe_logits = self.probe.linear(standardized)
            class_probabilities = self.probe.compute_probabilities(probe_logits)
            return self.compute_scores(standardized, class_probabilities, schema), probe_logits

        return PredictorOutputs(*map_row_blocks(predict_block, embeddings))

    def compute_scores(self, standardized: Tensor, class_probabilities: Tensor, schema: ConceptSchema) -> Tensor:
        """Compute the scores of `standardized` embeddings, with the prior for (rows, classes) `class_probabilities`."""
        logits = self.linear(standardized)
        if self.prior is not None:
            logits += self.prior.compute_logits(class_probabilities, schema)
        return quantize_values(schema.apply_activation(logits), SCORE_BITS)

    def linearize_at(self, embedding: FloatArray | None, schema: ConceptSchema) -> tuple[FloatArray, FloatArray]:
        """Return the mean training embedding and the linear term's weights. The class prior is excluded."""
        weights = self.linear.weights / self.scale[:, None]
        for scores in schema.categorical_slices:  # a softmax depends only on the differences between its logits
            weights[:, scores] -= weights[:, scores].mean(axis=1, keepdims=True)
        return self.mean, weights

    def fit_directions(self, embeddings: FloatArray, values: FloatArray) -> FloatArray:
        """Regress `values` on the linear layers' outputs, which determine the scores and the probe's logits."""
        weights = np.hstack([self.linear.weights, self.probe.linear.weights])
        outputs = self._standardize_embeddings(embeddings) @ weights
        coefficients = np.linalg.lstsq(outputs - outputs.mean(axis=0), values, rcond=RANK_TOLERANCE)[0]
        return (weights @ coefficients / self.scale[:, None]).astype(np.float32)

    def compute_prior_fractions(self, embeddings: FloatArray, schema: ConceptSchema) -> FloatArray:
        """Compute p / (p + l), for the standard deviations p of the prior's term and l of the linear term."""
        if self.prior is None:
            return np.zeros(schema.score_count)
        standardized = self._standardize_embeddings(embeddings)
        class_probabilities = self.probe.compute_probabilities(self.probe.linear(standardized))
        prior_std = self.prior.compute_logits(class_probabilities, schema).std(axis=0)
        return prior_std / np.maximum(prior_std + self.linear(standardized).std(axis=0), 1e-12)

    def _standardize_embeddings(self, embeddings: Tensor) -> Tensor:
        centered = to_working_precision(embeddings) - convert_like(self.mean, embeddings)
        return centered / convert_like(self.scale, embeddings)


def compute_score_logits(scores: Tensor, schema: ConceptSchema) -> Tensor:
    """Invert `ConceptSchema.apply_activation`. `scores` are clipped by `SCORE_EPSILON` to keep the logits finite."""
    xp = get_namespace(scores)
    clipped = scores.clip(SCORE_EPSILON, 1 - SCORE_EPSILON)
    return xp.log(clipped) - convert_like(schema.sigmoid_mask, scores) * xp.log1p(-clipped)


@dataclass(frozen=True)
class ConceptFrequencies:
    """The mean of each head input over the training rows. Every array is (classes, inputs)."""

    in_class: FloatArray
    out_of_class: FloatArray  # over all other classes together
    in_class_counts: IntArray  # the annotated rows behind `in_class`; 0 where predicted scores were used instead

    @cached_property
    def out_of_class_counts(self) -> IntArray:
        """The number of annotated rows behind `out_of_class`."""
        return self.in_class_counts.sum(axis=0) - self.in_class_counts
