"""Counterfactuals: the smallest set of concept interventions that makes a target class the predicted one.

For a linear head this is a covering problem: against every other class, the gains of the selected interventions must
add up to that class's margin, with at most one intervention for each concept.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from clearcbm.data.schema import ConceptSchema
from clearcbm.models.heads import Head
from clearcbm.models.interventions import compute_intervened_distances, compute_intervention_response
from clearcbm.utils.arrays import FloatArray, IntArray

TIE_MARGIN = 1e-7  # the minimum margin of the target over a class that would win a tie
SOLVER_TIMEOUT_SECONDS = 10
CONSTRAINT_SCALE = 1e3  # keeps small requirements well above the solver's feasibility tolerance
STATUS_OPTIMAL = 0
STATUS_INFEASIBLE = 2


class ConceptValueTable:
    """Every (concept, value) pair of a schema. Entry i is the value `codes[i]` of the concept `concepts[i]`."""

    def __init__(self, schema: ConceptSchema) -> None:
        self.schema = schema
        self.concepts = np.repeat(np.arange(len(schema)), [len(concept.values) for concept in schema.concepts])
        self.starts = np.searchsorted(self.concepts, np.arange(len(schema)))  # each concept's first entry
        self.codes = np.arange(len(self.concepts)) - self.starts[self.concepts]
        score_offsets = schema.score_offsets[self.concepts]
        is_binary = schema.sigmoid_mask[score_offsets]
        # An entry sets its score to 1, except for the "no" of a binary concept, which sets it to 0.
        self.score_indices = score_offsets + np.where(is_binary, 0, self.codes)
        self.sets_score = ~is_binary | (self.codes == 1)

    def compute_probabilities(self, scores: FloatArray) -> FloatArray:
        """Compute the (..., entries) probability of each value from the concept `scores`."""
        return np.where(self.sets_score, scores[..., self.score_indices], 1 - scores[..., self.score_indices])

    def compute_distance_changes(self, coefficients: FloatArray, origin: FloatArray) -> FloatArray:
        """Compute the (classes, entries) effect of each intervention, from `compute_intervention_response`."""
        new_contributions = coefficients[:, self.score_indices] * self.sets_score
        current_contributions = self.schema.sum_by_concept(coefficients * origin)[:, self.concepts]
        return new_contributions - current_contributions


get_value_table = lru_cache(maxsize=8)(ConceptValueTable)


class CounterfactualSolution(NamedTuple):
    interventions: dict[int, int] | None  # {concept index: value code}; None if no solution was found
    proven: bool  # whether the solution is proven minimal, or the problem infeasible


def find_counterfactual(
    head: Head, schema: ConceptSchema, inputs: FloatArray, interventions: FloatArray, target: int
) -> CounterfactualSolution:
    """Find the fewest additions to the `interventions` of one case that make `target` its predicted class."""
    if head.linear_rules is None:
        return _solve_by_linearization(head, schema, inputs, interventions, target)
    return _solve_linear_counterfactual(head, schema, inputs, interventions, target)


def _solve_linear_counterfactual(
    head: Head, schema: ConceptSchema, inputs: FloatArray, interventions: FloatArray, target: int
) -> CounterfactualSolution:
    """Solve the covering problem for the linearization of `head` at the case."""
    distances = compute_intervened_distances(head, inputs[None], interventions[None])[0]
    if distances.argmin() == target:
        return CounterfactualSolution({}, proven=True)
    table = get_value_table(schema)
    changes = table.compute_distance_changes(*compute_intervention_response(head, inputs, interventions))
    classes = np.arange(len(distances))
    required_gains = distances[target] - distances + TIE_MARGIN * (classes < target)
    gains = changes - changes[target]
    is_other_class = classes != target
    cover = find_minimum_cover(gains[is_other_class], required_gains[is_other_class], table.concepts)
    if cover.columns is None:
        return CounterfactualSolution(None, cover.proven)
    codes = {int(table.concepts[entry]): int(table.codes[entry]) for entry in sorted(cover.columns)}
    return CounterfactualSolution(codes, cover.proven)


def _solve_by_linearization(
    head: Head, schema: ConceptSchema, inputs: FloatArray, interventions: FloatArray, target: int
) -> CounterfactualSolution:
    """Alternate between linearizing `head` and solving, until `target` is predicted. The result may not be minimal."""
    codes: dict[int, int] = {}
    for _ in range(len(schema) + 1):
        combined = schema.encode_interventions(codes, interventions)
        if compute_intervened_distances(head, inputs[None], combined[None]).argmin() == target:
            return CounterfactualSolution(codes, proven=not codes)
        new_codes = _solve_linear_counterfactual(head, schema, inputs, combined, target).interventions
        if not new_codes:  # restart from the values that minimize the linearized distance to `target`
            coefficients = compute_intervention_response(head, inputs, combined).coefficients[None, target]
            new_codes = dict(enumerate(schema.predict_codes(0.5 - coefficients)[0].tolist()))
        codes |= new_codes
    return CounterfactualSolution(None, proven=False)


class Cover(NamedTuple):
    columns: list[int] | None  # None if no cover was found
    proven: bool  # whether the cover is proven minimal, or the problem infeasible


def find_minimum_cover(gains: FloatArray, requirements: FloatArray, column_groups: IntArray) -> Cover:
    """Find the fewest columns of `gains` whose sum reaches `requirements` in every row, at most one from each group.

    `column_groups` gives each column's group, ascending from 0.
    """
    # Each row alone gives a lower bound on the size: take its best columns in descending order.
    group_starts = np.searchsorted(column_groups, np.arange(column_groups[-1] + 1))
    best_gains = np.maximum(np.maximum.reduceat(gains, group_starts, axis=1), 0)
    cumulative_gains = np.cumsum(-np.sort(-best_gains, axis=1), axis=1)
    if (cumulative_gains[:, -1] < requirements).any():
        return Cover(None, proven=True)
    lower_bounds = (cumulative_gains < requirements[:, None]).sum(axis=1) + (requirements > 0)
    greedy_cover = _find_greedy_cover(gains, requirements, column_groups)
    if greedy_cover is not None and len(greedy_cover) <= lower_bounds.max():
        return Cover(greedy_cover, proven=True)
    return _solve_cover_milp(gains, requirements, column_groups, lower_bounds, greedy_cover)


def _find_greedy_cover(gains: FloatArray, requirements: FloatArray, column_groups: IntArray) -> list[int] | None:
    """Repeatedly select the column that minimizes the squared deficit. Return None if the columns run out."""
    columns = []
    is_available = np.ones(len(column_groups), dtype=bool)
    max_gain = np.abs(gains).max()
    while (requirements > 0).any():
        if not is_available.any():
            return None
        is_active = requirements > -max_gain  # no single column can give the other rows a deficit
        deficits = (np.maximum(requirements[is_active, None] - gains[is_active], 0) ** 2).sum(axis=0)
        column = int(np.where(is_available, deficits, np.inf).argmin())
        columns.append(column)
        requirements = requirements - gains[:, column]
        is_available &= column_groups != column_groups[column]
    return columns


def _solve_cover_milp(
    gains: FloatArray,
    requirements: FloatArray,
    column_groups: IntArray,
    lower_bounds: IntArray,
    incumbent: list[int] | None,
) -> Cover:
    """Solve by constraint generation: start with the rows of the largest `lower_bounds`, and add violated rows."""
    from scipy.optimize import Bounds, LinearConstraint, milp

    options = {"time_limit": SOLVER_TIMEOUT_SECONDS, "presolve": False}
    is_active = lower_bounds == lower_bounds.max()
    while True:
        candidates = np.flatnonzero((gains[is_active] > 0).any(axis=0))
        ones = np.ones(len(candidates))
        scaled_gains = gains[np.ix_(is_active, candidates)] * CONSTRAINT_SCALE
        constraints = [LinearConstraint(scaled_gains, lb=requirements[is_active] * CONSTRAINT_SCALE)]
        shared_groups = np.flatnonzero(np.bincount(column_groups[candidates]) > 1)
        if shared_groups.size:
            constraints.append(LinearConstraint(shared_groups[:, None] == column_groups[candidates], ub=1))
        if incumbent is not None:  # only a smaller cover matters, and the linear relaxation often excludes one
            constraints.append(LinearConstraint(ones, ub=len(incumbent) - 1))
        for integrality in (np.zeros_like(ones), ones):
            result = milp(ones, constraints=constraints, integrality=integrality, bounds=Bounds(0, 1), options=options)
            if result.status != STATUS_OPTIMAL:
                return Cover(incumbent, proven=result.status == STATUS_INFEASIBLE)
        columns = candidates[result.x > 0.5]
        is_covered = gains[:, columns].sum(axis=1) >= requirements
        if is_covered.all():
            return Cover(columns.tolist(), proven=True)
        if (is_covered | is_active).all():
            return Cover(incumbent, proven=False)
        is_active |= ~is_covered
