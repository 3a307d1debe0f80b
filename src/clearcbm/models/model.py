"""A trained model before calibration, and the held-out scores from which it is calibrated without a table.

A *stratum* is a case's number of interventions, and whether it has a missing covariate. Each has its own thresholds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from clearcbm.data.bags import Bags, PaddedBags, Pooler
from clearcbm.data.rows import Rows
from clearcbm.data.schema import ConceptSchema
from clearcbm.models.concepts import ConceptFrequencies, ConceptPredictor, Layer
from clearcbm.models.covariates import CovariateIndicators
from clearcbm.models.fixed_views import ViewOodDetector, split_views
from clearcbm.models.heads import Head
from clearcbm.models.interventions import find_influential_concepts
from clearcbm.models.ood import OodDetector
from clearcbm.models.options import FitOptions
from clearcbm.models.residual import ProbeScaling, Residual
from clearcbm.models.tasks import Task, get_task
from clearcbm.utils.array_api import Tensor, map_row_blocks, to_working_precision
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray
from clearcbm.utils.errors import InputError, format_option


@dataclass(frozen=True)
class CalibrationRows:
    """Held-out rows, scored with no intervention and with their covariates as recorded."""

    scores: FloatArray  # nonconformity: that of the true class for sets, and 1 - risk for referral
    ood_scores: FloatArray
    labels: IntArray
    groups: IntArray

    def __len__(self) -> int:
        return len(self.labels)

    def select_rows(self, indices: IntArray) -> "CalibrationRows":
        return CalibrationRows(**{field.name: getattr(self, field.name)[indices] for field in fields(self)})


@dataclass(frozen=True)
class WorstCaseScores:
    """Each row's highest score over all choices of missing covariates, and of n interventions."""

    missing_covariate_scores: FloatArray  # (rows,); empty if the head uses no covariate
    annotated_indices: IntArray  # the rows that have an annotation for every influential concept
    intervention_scores: FloatArray  # (has_missing, annotated rows, n - 1)


class ScoreSet(NamedTuple):
    """The scores for sets or for referral, in every stratum."""

    rows: CalibrationRows
    worst_cases: WorstCaseScores | None

    @property
    def max_intervention_count(self) -> int:
        """The largest number of interventions that has scores."""
        return self.worst_cases.intervention_scores.shape[2] if self.worst_cases else 0

    def get_stratum_scores(self, intervention_count: int, has_missing: bool) -> tuple[FloatArray, IntArray]:
        """Return the scores in one stratum, and the indices of the rows that have one."""
        worst_cases = self.worst_cases
        all_indices = np.arange(len(self.rows))
        if worst_cases is not None and not worst_cases.missing_covariate_scores.size:
            has_missing = False  # a fold's model can use a covariate that the final model does not
        if worst_cases is not None:
            intervention_count = min(intervention_count, self.max_intervention_count)  # and likewise more concepts
        if not intervention_count and not has_missing:
            return self.rows.scores, all_indices
        if worst_cases is None:
            return np.empty(0), all_indices[:0]
        if not intervention_count:
            return worst_cases.missing_covariate_scores, all_indices
        scores = worst_cases.intervention_scores[int(has_missing), :, intervention_count - 1]
        return scores, worst_cases.annotated_indices

    def drop_rows(self, indices: IntArray) -> "ScoreSet":
        remaining = np.setdiff1d(np.arange(len(self.rows)), indices)
        rows = self.rows.select_rows(remaining)
        worst_cases = self.worst_cases
        if worst_cases is None:
            return ScoreSet(rows, None)
        missing_scores = worst_cases.missing_covariate_scores
        if missing_scores.size:
            missing_scores = missing_scores[remaining]
        mask = np.isin(worst_cases.annotated_indices, remaining)
        annotated_indices = np.searchsorted(remaining, worst_cases.annotated_indices[mask])
        intervention_scores = worst_cases.intervention_scores[:, mask]
        return ScoreSet(rows, WorstCaseScores(missing_scores, annotated_indices, intervention_scores))


@dataclass(frozen=True)
class ConceptPredictions:
    """The outputs of the first stage for a batch of cases."""

    scores: FloatArray  # (rows, scores)
    ood_scores: FloatArray
    probe_classes: IntArray | None = None  # the predictions of the linear probe on the embeddings, for evaluation
    residuals: FloatArray | None = None  # (rows, classes): the residual's term of each distance, if the model has one
    probe_logits: FloatArray | None = None  # (rows, classes): those behind `probe_classes`
    view_mask: BoolArray | None = None  # (rows, views): which fixed views each case has, if the model has any

    def select_rows(self, indices: IntArray | list[int]) -> "ConceptPredictions":
        return replace(self, **{name: values[indices] for name, values in vars(self).items() if values is not None})


@dataclass(frozen=True, kw_only=True)
class SecondStage:
    """A head, with the names and training statistics that its rules are stated in."""

    schema: ConceptSchema
    classes: tuple[str, ...]
    class_sizes: IntArray
    covariate_indicators: CovariateIndicators
    head: Head
    concept_frequencies: ConceptFrequencies
    residual: Residual | None = None  # None for a pure bottleneck

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return self.schema.score_names + self.covariate_indicators.names

    @cached_property
    def influential_concepts(self) -> BoolArray:
        """(concepts,): whether an intervention on the concept can change a prediction."""
        return find_influential_concepts(self.head, self.schema)


@dataclass(frozen=True, kw_only=True)
class UncalibratedModel(SecondStage):
    """Both trained stages. They give concept scores and distances, but no prediction sets."""

    options: FitOptions
    pooler: Pooler | None = None  # None if a case is one picture
    predictor: ConceptPredictor
    ood_detector: OodDetector | ViewOodDetector
    # For one label of several, the probe that replaces the predictor's as the baseline and the input of the residual.
    label_probe: Layer | None = None  # on the pooled embeddings, before standardization
    probe_scaling: ProbeScaling | None = None  # None before format version 4
    training_scores: ScoreSet | None = None  # calibration moves them to the decision rule

    @property
    def task(self) -> Task:
        return get_task(self.options.task)

    @property
    def embedding_dim(self) -> int:
        """The length of one instance's embedding."""
        return self.predictor.embedding_dim // (self.pooler.block_count if self.pooler else 1)

    @property
    def views(self) -> tuple[str, ...]:
        """The names of the fixed views. Empty if the model has none."""
        return self.pooler.views if self.pooler else ()

    @property
    def row_noun(self) -> str:
        """The noun for what the model decides on, in messages."""
        return "case" if self.pooler else "image"

    def require_pooler(self) -> None:
        """Raise `InputError` if the model cannot combine several instances of a case."""
        if self.pooler is None:
            raise InputError(
                "this model was fitted on one 2-D image for each case, so it cannot combine several: pass each image "
                f"alone, or fit a model with {format_option('case')}"
            )

    def pool_embeddings(self, inputs: Tensor | Bags | PaddedBags) -> Tensor:
        """Return one vector for each case. `inputs` are bags if and only if the model has a pooler."""
        if not isinstance(inputs, Bags | PaddedBags):
            assert self.pooler is None, "pass `Rows.model_inputs`, since the OOD score needs each instance"
            return inputs
        assert self.pooler is not None
        return inputs.map_bags(self.pooler.pool_features)

    def predict_concepts(self, inputs: Tensor | Bags | PaddedBags) -> ConceptPredictions:
        return predict_target_concepts([self], inputs)[0]

    def build_head_rows(self, rows: Rows, concepts: ConceptPredictions) -> Rows:
        """Return `rows` with the head's inputs and any residuals, from their `concepts`."""
        inputs = self.covariate_indicators.build_head_inputs(concepts.scores, rows.covariates)
        return replace(rows, inputs=inputs, residuals=concepts.residuals)


def predict_target_concepts(
    models: Sequence[UncalibratedModel], inputs: Tensor | Bags | PaddedBags
) -> list[ConceptPredictions]:
    """Return the concept predictions of each of `models`, whose shared first stage runs once."""
    first_model = models[0]
    embeddings = first_model.pool_embeddings(inputs)
    scores, shared_logits = first_model.predictor.predict_concepts(embeddings, first_model.schema)
    ood_scores = first_model.ood_detector.compute_scores(inputs, shared_logits)
    label_logits = apply_layers([model.label_probe for model in models if model.label_probe], embeddings)
    view_mask = split_views(embeddings, len(first_model.views))[1] if first_model.views else None
    predictions = []
    for model, probe_logits in zip(models, label_logits or [shared_logits], strict=True):
        scaled_logits = model.probe_scaling(probe_logits) if model.probe_scaling else probe_logits
        residuals = model.residual.compute_distances(scores, probe_logits) if model.residual else None
        predictions.append(
            ConceptPredictions(scores, ood_scores, scaled_logits.argmax(axis=1), residuals, scaled_logits, view_mask)
        )
    return predictions


def apply_layers(layers: Sequence[Layer], embeddings: Tensor) -> tuple[Tensor, ...]:
    """Apply each of `layers` to `embeddings` in the working precision, converting each block of rows once."""

    def apply_to_block(block: Tensor) -> tuple[Tensor, ...]:
        converted = to_working_precision(block)
        return tuple(layer(converted) for layer in layers)

    return map_row_blocks(apply_to_block, embeddings) if layers else ()
