"""The effect of concept interventions on a head's distances. Every interface applies them through this module.

A head's `inputs` are the predicted concept scores, followed by any covariate indicators. `interventions` have the
layout of the scores alone, with NaN for a concept that has no intervention.
"""

from typing import NamedTuple

import numpy as np

from clearcbm.data.schema import ConceptSchema
from clearcbm.models.concepts import SCORE_BITS
from clearcbm.models.heads import Head, InterventionEffects, RuleHead
from clearcbm.utils.arrays import BoolArray, FloatArray, quantize_values


class InterventionResponse(NamedTuple):
    """One more intervention c_k changes a case's distance j by coefficients_jk (c_k - origin_k)."""

    coefficients: FloatArray  # (classes, scores)
    origin: FloatArray  # (scores,)


def apply_interventions(inputs: FloatArray, interventions: FloatArray) -> FloatArray:
    """Return `inputs` with each intervened score replaced by its intervention."""
    score_count = interventions.shape[-1]
    scores = np.where(np.isnan(interventions), inputs[..., :score_count], interventions)
    indicator_count = inputs.shape[-1] - score_count
    if not indicator_count:
        return scores
    indicators = np.broadcast_to(inputs[..., score_count:], (*scores.shape[:-1], indicator_count))
    return np.concatenate([scores, indicators], axis=-1)


def compute_residuals(effects: InterventionEffects, inputs: FloatArray, interventions: FloatArray) -> FloatArray:
    """Compute each intervention minus its expected value, with 0 where there is no intervention."""
    residuals = interventions - effects.compute_expected_scores(inputs[..., : interventions.shape[-1]])
    return quantize_values(np.where(np.isnan(interventions), 0, residuals), SCORE_BITS)


def compute_intervened_distances(head: Head, inputs: FloatArray, interventions: FloatArray) -> FloatArray:
    """Compute (rows, classes) distances. Without `head.intervention_effects`, an intervention replaces its score."""
    effects = head.intervention_effects
    if effects is None:
        return head.compute_distances(apply_interventions(inputs, interventions))
    return head.compute_distances(inputs) + compute_residuals(effects, inputs, interventions) @ effects.coefficients.T


def compute_intervention_contributions(head: RuleHead, inputs: FloatArray, interventions: FloatArray) -> FloatArray:
    """Compute (rows, classes, scores): each intervention's additive contribution to each distance."""
    effects = head.intervention_effects
    if effects is not None:
        return compute_residuals(effects, inputs, interventions)[:, None] * effects.coefficients
    score_count = interventions.shape[1]
    changes = apply_interventions(inputs, interventions) - inputs
    return changes[:, None, :score_count] * head.coefficients[:, :score_count]


def compute_intervention_response(head: Head, inputs: FloatArray, interventions: FloatArray) -> InterventionResponse:
    """Compute the response of one case, which already has `interventions`, to one more."""
    score_count = len(interventions)
    effects = head.intervention_effects
    if effects is not None:
        expected_scores = effects.compute_expected_scores(inputs[:score_count])
        return InterventionResponse(effects.coefficients, apply_interventions(expected_scores, interventions))
    intervened = apply_interventions(inputs, interventions)
    return InterventionResponse(head.linearize_at(intervened).coefficients[:, :score_count], intervened[:score_count])


def find_influential_concepts(head: Head, schema: ConceptSchema) -> BoolArray:
    """Return (concepts,): whether an intervention on the concept can change a prediction."""
    return schema.sum_by_concept(head.find_influential_scores(schema.score_count).astype(np.float64)) > 0
