"""Intervention policies: the order in which to intervene on the concepts of one case.

The greedy policies of the CLPC paper (section 3.5) need a target class. The query policies do not.
"""

from collections.abc import Sequence

import numpy as np

from clearcbm.data.schema import ConceptSchema
from clearcbm.explain.counterfactuals import get_value_table
from clearcbm.models.heads import Head, InterventionEffects, compute_probabilities
from clearcbm.models.interventions import (
    apply_interventions,
    compute_intervened_distances,
    compute_intervention_response,
    find_influential_concepts,
)
from clearcbm.utils.arrays import FloatArray
from clearcbm.utils.errors import InputError

MAX_CANDIDATE_CLASSES = 8
MIN_VALUE_PROBABILITY = 0.01  # added to every value's probability, because a confident score can be wrong
COVARIANCE_RIDGE = 1e-4


def compute_intervention_gains(head: Head, inputs: FloatArray, interventions: FloatArray, target: int) -> FloatArray:
    """Compute Eq. 15, |df/dc| |c* - c|: LR-Gain (Eq. 16) for a logistic head, and CLPC-Gain (Eq. 18) for CLPC."""
    coefficients, origin = compute_intervention_response(head, inputs, interventions)
    return np.abs(coefficients[target]) * np.abs((coefficients[target] < 0) - origin)


def find_greedy_interventions(
    head: Head, inputs: FloatArray, interventions: FloatArray, target: int, by: str = "gain"
) -> dict[int, int] | None:
    """Return {score index: 0 or 1} in the order applied until `target` is predicted, or None if it never is.

    `by` is "gain", or "importance" for the magnitude of the coefficient. As in the paper, scores are set one at a time,
    so a categorical concept may pass through invalid states.
    """
    if by not in ("gain", "importance"):
        raise InputError(f"by must be 'gain' or 'importance', not {by!r}")
    coefficients = compute_intervention_response(head, inputs, interventions).coefficients[target]
    target_values = coefficients < 0
    priorities = (
        compute_intervention_gains(head, inputs, interventions, target) if by == "gain" else np.abs(coefficients)
    )
    order = np.argsort(-priorities, kind="stable")
    is_applied = np.argsort(order) < np.arange(len(order) + 1)[:, None]  # row n has the first n interventions
    distances = compute_intervened_distances(head, inputs[None], np.where(is_applied, target_values, interventions))
    predicts_target = distances.argmin(axis=1) == target
    if not predicts_target.any():
        return None
    return {int(index): int(target_values[index]) for index in order[: predicts_target.argmax()]}


def rank_concept_queries(head: Head, schema: ConceptSchema, inputs: FloatArray, interventions: FloatArray) -> list[int]:
    """Return the indices of the influential concepts that have no intervention yet, by descending utility."""
    return rank_shared_queries([head], schema, inputs, interventions)


def rank_shared_queries(
    heads: Sequence[Head], schema: ConceptSchema, inputs: FloatArray, interventions: FloatArray
) -> list[int]:
    """Rank as `rank_concept_queries` does, by the total utility to `heads`, which have the same inputs."""
    is_influential = np.any([find_influential_concepts(head, schema) for head in heads], axis=0)
    is_candidate = is_influential & np.isnan(interventions[schema.score_offsets])
    utilities = np.sum([compute_query_utility(head, schema, inputs, interventions) for head in heads], axis=0)
    order = np.argsort(-utilities, kind="stable")
    return order[is_candidate[order]].tolist()


def compute_query_utility(
    head: Head, schema: ConceptSchema, inputs: FloatArray, interventions: FloatArray
) -> FloatArray:
    """Compute, for each concept, the expected change in the class probabilities from an intervention on it.

    The change is the KL divergence if `head` has intervention effects, and otherwise the L1 distance.
    """
    table = get_value_table(schema)
    distances = compute_intervened_distances(head, inputs[None], interventions[None])[0]
    classes = np.argsort(distances, kind="stable")[:MAX_CANDIDATE_CLASSES]
    coefficients, origin = compute_intervention_response(head, inputs, interventions)
    distance_changes = table.compute_distance_changes(coefficients[classes], origin)
    prior = compute_probabilities(head, distances[classes])
    posteriors = compute_probabilities(head, distances[classes] + distance_changes.T)
    scores = inputs[: schema.score_count]
    if head.intervention_effects is None:
        value_probabilities = table.compute_probabilities(apply_interventions(scores, interventions))
        divergences = np.abs(posteriors - prior).sum(axis=1)
    else:
        conditional_scores = _compute_conditional_scores(head.intervention_effects, scores, interventions)
        value_probabilities = table.compute_probabilities(conditional_scores) + MIN_VALUE_PROBABILITY
        divergences = (posteriors * np.log(posteriors / prior)).sum(axis=1)
    return np.add.reduceat(value_probabilities * divergences, table.starts)


def compute_concept_entropy(schema: ConceptSchema, scores: FloatArray) -> FloatArray:
    """Compute the (..., concepts) entropy of each concept: the uncertainty policy, a baseline in the experiments."""
    table = get_value_table(schema)
    probabilities = table.compute_probabilities(scores)
    return np.add.reduceat(-probabilities * np.log(np.maximum(probabilities, 1e-12)), table.starts, axis=-1)


def _compute_conditional_scores(
    effects: InterventionEffects, scores: FloatArray, interventions: FloatArray
) -> FloatArray:
    """Shift `scores` by the conditional mean of their errors, given the errors that `interventions` revealed."""
    observed = np.flatnonzero(~np.isnan(interventions))
    if not observed.size:
        return scores
    covariance = effects.error_covariance
    observed_covariance = covariance[np.ix_(observed, observed)] + COVARIANCE_RIDGE * np.eye(len(observed))
    observed_errors = interventions[observed] - scores[observed]
    expected_errors = covariance[:, observed] @ np.linalg.solve(observed_covariance, observed_errors)
    return np.clip(scores + expected_errors, 0, 1)
