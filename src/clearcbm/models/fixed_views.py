"""The first stage for fixed views: a concept predictor and an OOD detector for each view, and their fusion.

A case's pooled embedding has one block for each view, which is zero if the view is missing. A case's *view set* is the
bit mask of the views that it has.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from clearcbm.data.bags import Bags, CaseInstances, PaddedBags
from clearcbm.data.schema import ConceptSchema
from clearcbm.models.concepts import (
    SCORE_BITS,
    ConceptPredictor,
    Layer,
    LinearLayer,
    PredictorOutputs,
    compute_score_logits,
)
from clearcbm.models.ood import OodDetector
from clearcbm.models.pooling import compute_masked_max, pool_views
from clearcbm.utils.array_api import Tensor, cast_array, convert_like, get_namespace, to_working_precision
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray, quantize_values

# The view classifier's margin that at most 1% of correctly supplied images exceed. It is a typical OOD threshold.
SWAP_OOD_SCORE = 2.0


def split_views(embeddings: Tensor, view_count: int) -> tuple[list[Tensor], Tensor]:
    """Return each view's (rows, embedding_dim) block of pooled `embeddings`, and (rows, views) whether it is present.

    A row of zeros counts as having every view, so that it has a prediction, and an OOD score that rejects it.
    """
    blocks = embeddings.reshape(embeddings.shape[0], view_count, embeddings.shape[1] // view_count)
    view_mask = (blocks != 0).any(axis=2)
    return [blocks[:, view] for view in range(view_count)], view_mask | ~view_mask.any(axis=1)[:, None]


def encode_view_sets(view_mask: Tensor) -> Tensor:
    """Convert a (rows, views) `view_mask` to (rows,) view sets."""
    return (view_mask * convert_like(1 << np.arange(view_mask.shape[1]), view_mask)).sum(axis=1)


def decode_view_set(view_set: int, view_count: int) -> BoolArray:
    """Invert `encode_view_sets` for one case."""
    return (view_set >> np.arange(view_count)) % 2 == 1


@dataclass(frozen=True)
class ViewFusion:
    """A weighted mean of the outputs of the views that are present. A single view's outputs are unchanged.

    A mean of calibrated outputs with partly independent errors is underconfident. So its deviation from `center` is
    multiplied by `1 + gain * (1 - sum(a ** 2))`, for the case's normalized weights a.
    """

    weights: FloatArray  # (views, outputs), positive
    center: FloatArray  # (outputs,): the outputs without an image, from the base rates
    gain: float = 0.0

    def __call__(self, outputs: Tensor, view_mask: Tensor) -> Tensor:
        """Fuse (rows, views, outputs) `outputs` into (rows, outputs)."""
        return convert_like(self.center, outputs) + self.compute_terms(outputs, view_mask).sum(axis=1)

    def compute_terms(self, outputs: Tensor, view_mask: Tensor) -> Tensor:
        """Compute (rows, views, outputs): each view's additive term of the fused outputs, relative to `center`."""
        return self.compute_coefficients(view_mask) * (outputs - convert_like(self.center, outputs))

    def compute_coefficients(self, view_mask: Tensor) -> Tensor:
        """Compute (rows, views, outputs) coefficients. They are 0 where the (rows, views) `view_mask` is false."""
        weights = view_mask[:, :, None] * convert_like(self.weights, view_mask)
        normalized = weights / weights.sum(axis=1, keepdims=True)
        return normalized * (1 + self.gain * (1 - (normalized**2).sum(axis=1, keepdims=True)))


@dataclass(frozen=True)
class ViewPredictor:
    """A `ConceptPredictor` that fuses the logits of one predictor for each view."""

    predictors: tuple[ConceptPredictor, ...]
    concept_fusion: ViewFusion
    probe_fusion: ViewFusion

    @property
    def embedding_dim(self) -> int:
        return sum(predictor.embedding_dim for predictor in self.predictors)

    def predict_concepts(self, embeddings: Tensor, schema: ConceptSchema) -> PredictorOutputs:
        return self.fuse_outputs(*self.predict_views(embeddings, schema), schema)

    def predict_views(self, embeddings: Tensor, schema: ConceptSchema) -> tuple[PredictorOutputs, Tensor]:
        """Return each view's own outputs, as (rows, views, ...), and (rows, views) whether it is present."""
        blocks, view_mask = split_views(embeddings, len(self.predictors))
        pairs = zip(self.predictors, blocks, strict=True)
        outputs = zip(*(predictor.predict_concepts(block, schema) for predictor, block in pairs), strict=True)
        return PredictorOutputs(*(get_namespace(embeddings).stack(arrays, axis=1) for arrays in outputs)), view_mask

    def fuse_outputs(self, outputs: PredictorOutputs, view_mask: Tensor, schema: ConceptSchema) -> PredictorOutputs:
        """Fuse the results of `predict_views`."""
        logits = self.concept_fusion(compute_score_logits(outputs.scores, schema), view_mask)
        scores = quantize_values(schema.apply_activation(logits), SCORE_BITS)
        return PredictorOutputs(scores, self.probe_fusion(outputs.probe_logits, view_mask))

    def linearize_at(self, embedding: FloatArray | None, schema: ConceptSchema) -> tuple[FloatArray, FloatArray]:
        """Concatenate the views' own origins and directions, the latter times the views' coefficients."""
        blocks, view_mask = split_views(
            np.zeros((1, self.embedding_dim)) if embedding is None else embedding[None], len(self.predictors)
        )
        pairs = zip(self.predictors, blocks, strict=True)
        origins, directions = zip(
            *(predictor.linearize_at(block[0], schema) for predictor, block in pairs), strict=True
        )
        coefficients = self.concept_fusion.compute_coefficients(view_mask)[0]
        return np.concatenate(origins), np.concatenate(np.array(directions) * coefficients[:, None])

    def fit_directions(self, embeddings: FloatArray, values: FloatArray) -> FloatArray:
        """Fit each view's block of the directions on the rows that have that view, and apply its probe's weight."""
        blocks, view_mask = split_views(embeddings, len(self.predictors))
        views = zip(self.predictors, blocks, view_mask.T, self.probe_fusion.weights[:, 0].tolist(), strict=True)
        return np.concatenate(
            [weight * predictor.fit_directions(block[mask], values[mask]) for predictor, block, mask, weight in views]
        )

    def compute_prior_fractions(self, embeddings: FloatArray, schema: ConceptSchema) -> FloatArray:
        """Average the views' own fractions with their weights."""
        blocks, view_mask = split_views(embeddings, len(self.predictors))
        views = np.flatnonzero(view_mask.any(axis=0))
        fractions = [
            self.predictors[view].compute_prior_fractions(blocks[view][view_mask[:, view]], schema) for view in views
        ]
        return np.average(fractions, axis=0, weights=self.concept_fusion.weights[views])


@dataclass(frozen=True)
class ViewProbe:
    """Fuses one linear layer for each view, as the probe of one label of a multilabel model."""

    layers: tuple[Layer, ...]
    fusion: ViewFusion

    def __call__(self, embeddings: Tensor) -> Tensor:
        blocks, view_mask = split_views(embeddings, len(self.layers))
        outputs = [layer(block) for layer, block in zip(self.layers, blocks, strict=True)]
        return self.fusion(get_namespace(embeddings).stack(outputs, axis=1), view_mask)


@dataclass(frozen=True)
class ViewOodDetector:
    """The highest OOD score of a case's views, which also detects an image that was supplied as the wrong view."""

    detectors: tuple[OodDetector, ...]
    # From one view's embedding to a logit for each view. A difference of logits is on the scale of the OOD scores.
    view_classifier: LinearLayer

    @property
    def training_threshold(self) -> float:
        return max(detector.training_threshold for detector in self.detectors)

    def compute_scores(self, bags: Tensor | Bags | PaddedBags, probe_logits: Tensor) -> Tensor:
        xp = get_namespace(probe_logits)
        view_count = len(self.detectors)
        blocks, view_mask = split_views(bags.map_bags(partial(pool_views, view_count=view_count)), view_count)
        scores = []
        for view, (detector, block) in enumerate(zip(self.detectors, blocks, strict=True)):
            margins = compute_view_margins(self.view_classifier(to_working_precision(block)), view)
            scores.append(xp.maximum(detector.compute_scores(block, probe_logits), margins))
        return cast_array(compute_masked_max(xp.stack(scores, axis=1), view_mask), "float32")

    def compute_instance_scores(self, instances: CaseInstances) -> FloatArray:
        """Compute the score of each instance's view, without the term of the probe, which all views share."""
        blocks = self._pool_instances(instances)
        scores = [
            max(
                detector.compute_instance_scores(instances._replace(embeddings=blocks[[view]]))[0],
                compute_view_margins(self.view_classifier(blocks[[view]]), view)[0],
            )
            for view, detector in enumerate(self.detectors)
        ]
        return np.array(scores, dtype=np.float32)[instances.slots]

    def classify_views(self, instances: CaseInstances) -> IntArray:
        """Return, for each view, another one that its image resembles by over `SWAP_OOD_SCORE`, or else itself."""
        logits = self.view_classifier(self._pool_instances(instances))
        margins = logits - logits.diagonal()[:, None]
        return np.where(margins.max(axis=1) > SWAP_OOD_SCORE, margins.argmax(axis=1), np.arange(len(logits)))

    def _pool_instances(self, instances: CaseInstances) -> FloatArray:
        """Return one case's (views, embedding_dim) blocks."""
        view_count = len(self.detectors)
        pooled = pool_views(instances.embeddings[None], instances.slots[None], view_count)
        return to_working_precision(pooled).reshape(view_count, -1)


def compute_view_margins(logits: Tensor, view: int) -> Tensor:
    """Compute (rows,): the highest of the other views' (rows, views) `logits`, minus that of `view`."""
    other_views = [index for index in range(logits.shape[1]) if index != view]
    return get_namespace(logits).amax(logits[:, other_views], axis=1) - logits[:, view]
