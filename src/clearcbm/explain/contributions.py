"""Additive explanations: a distance as a sum over concepts, covariates and interventions (CLPC, section 3.4)."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from clearcbm.calibration.prediction import Prediction
from clearcbm.data.covariates import Covariate
from clearcbm.data.schema import Concept, ConceptSchema
from clearcbm.data.text import FALSE_WORDS, to_key
from clearcbm.models.covariates import CovariateIndicators
from clearcbm.models.heads import Head, InterventionEffects
from clearcbm.models.interventions import apply_interventions, compute_residuals
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray

OFFSET_LABEL = "(class offset)"
RESIDUAL_LABEL = "(residual)"
ABSENCE_VALUES = FALSE_WORDS | {"none", "nil", "negative", "absence", "nothing"}
_NEGATION_PATTERN = re.compile(r"(no|not|without|absent)[ _-]")  # 'no shadowing', 'not_seen'


def is_absence(value: str) -> bool:
    """Return whether the concept `value` denotes absence, as "none" and "no shadowing" do."""
    return to_key(value) in ABSENCE_VALUES or _NEGATION_PATTERN.match(to_key(value)) is not None


def compute_presence_mask(schema: ConceptSchema) -> BoolArray:
    """Return a mask of the scores that denote presence: true for "streaks=irregular", false for "streaks=absent"."""
    values = (value for concept in schema.concepts for value in concept.categories or ("yes",))
    return np.array([not is_absence(value) for value in values])


@dataclass(frozen=True, eq=False)
class Variable:
    """A concept or a covariate, with the head inputs that encode it.

    It takes one level: a category, an endpoint of a grade's range, or a bin of a numeric covariate.
    """

    source: Concept | Covariate
    span: slice  # of the head's inputs
    level_inputs: FloatArray  # (levels, inputs in `span`): the input values at each level
    cut_points: tuple[float, ...] = ()  # between the bins of a numeric covariate, ascending

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def is_graded(self) -> bool:
        return isinstance(self.source, Concept) and self.source.range is not None

    def compute_effects(self, coefficients: FloatArray) -> FloatArray:
        """Compute each level's contribution to `coefficients @ inputs`."""
        return self.level_inputs @ coefficients[self.span]

    def compute_probabilities(self, inputs: FloatArray) -> FloatArray:
        """Compute each level's probability from the `inputs` of one case, or from the mean inputs of many."""
        values = inputs[self.span]
        if self.cut_points:
            return -np.diff([1, *values, 0])
        probabilities = self.level_inputs @ values
        is_reference = ~self.level_inputs.any(axis=1)  # such as "no", or a category too rare to have an indicator
        probabilities[is_reference] = (1 - values.sum()) / max(is_reference.sum(), 1)
        return probabilities


def build_variables(schema: ConceptSchema, covariate_indicators: CovariateIndicators) -> list[Variable]:
    """Build a variable for each concept, in order, and then for each covariate that has an indicator."""
    variables = [
        Variable(concept, span, np.stack([concept.encode_scores(code) for code in range(len(concept.values))]))
        for concept, span in zip(schema.concepts, schema.score_slices, strict=True)
    ]
    for covariate_index in np.unique(covariate_indicators.covariate_indices).tolist():
        indices = np.flatnonzero(covariate_indicators.covariate_indices == covariate_index).tolist()
        span = slice(schema.score_count + indices[0], schema.score_count + indices[-1] + 1)
        covariate = covariate_indicators.covariates[covariate_index]
        values = tuple(covariate_indicators.items[index].value for index in indices)
        if covariate.kind == "number":
            variables.append(Variable(covariate, span, np.tri(len(indices) + 1, len(indices), -1), values))
        else:
            level_inputs = np.equal.outer(np.arange(len(covariate.categories)), values).astype(np.float64)
            variables.append(Variable(covariate, span, level_inputs))
    return variables


@dataclass(frozen=True, eq=False)
class RuleTerm:
    """One variable's term in one class's distance."""

    variable: Variable
    costs: FloatArray  # (levels,): each level's contribution, minus the minimum over the levels

    @property
    def weight(self) -> float:
        return float(self.costs.max())

    @property
    def preferred_levels(self) -> BoolArray:
        """A mask of the levels whose cost is below half of `weight`."""
        return self.costs < self.weight / 2

    @property
    def costly_levels(self) -> BoolArray:
        return ~self.preferred_levels

    def compute_cost(self, inputs: FloatArray) -> float:
        return float(self.costs @ self.variable.compute_probabilities(inputs))


def split_into_terms(
    variables: list[Variable], coefficients: FloatArray, intercept: float
) -> tuple[list[RuleTerm], float]:
    """Split `intercept + coefficients @ inputs` into a term for each variable that affects it, and its minimum."""
    terms = []
    minimum = intercept
    for variable in variables:
        effects = variable.compute_effects(coefficients)
        minimum += float(effects.min())
        if np.ptp(effects) > 0:
            terms.append(RuleTerm(variable, effects - effects.min()))
    return terms, minimum


def compute_variable_weights(variables: list[Variable], coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the (rules, variables) weights for (rules, inputs) `coefficients`, and each rule's minimum sum."""
    variable_effects = [coefficients[:, variable.span] @ variable.level_inputs.T for variable in variables]
    weights = np.column_stack([np.ptp(effects, axis=1) for effects in variable_effects])
    return weights, np.sum([effects.min(axis=1) for effects in variable_effects], axis=0)


def compute_linear_range(variables: list[Variable], coefficients: FloatArray, intercept: float) -> tuple[float, float]:
    """Return the minimum and the maximum of `intercept + coefficients @ inputs` over the levels of `variables`."""
    terms, minimum = split_into_terms(variables, coefficients, intercept)
    return minimum, minimum + sum(term.weight for term in terms)


class InterventionContribution(NamedTuple):
    """One intervention's contribution to a distance. The field names are public."""

    concept: str
    value: str
    suggested: str  # the concept predictor's output for `value`, formatted
    change: float


@dataclass(frozen=True, repr=False)
class Decomposition:
    """The additive decomposition of a case's `distance` to the class `label`. The arrays are aligned with `names`.

    If the head has intervention effects, `scores` are the predicted ones, and `readings` holds the interventions'
    contributions. Otherwise the interventions replace their `scores`.
    """

    label: str
    names: tuple[str, ...]
    scores: FloatArray
    prototype: IntArray
    weights: FloatArray
    offset: float
    readings: tuple[InterventionContribution, ...] = ()
    residual: float | None = None  # None if the model has no residual
    case: Prediction | None = None  # None for a head without a model, whose inputs are treated as binary concepts

    @classmethod
    def from_head(cls, head: Head, inputs: FloatArray, target: int, label: str, names: tuple[str, ...]) -> Self:
        rules = head.linearize_at(inputs)
        return cls(label, names, inputs, rules.prototypes[target], rules.weights[target], float(rules.offsets[target]))

    @classmethod
    def from_prediction(cls, case: Prediction, target: int, head: Head | None = None) -> Self:
        """Decompose the distance `target` of `head`, which defaults to the model's."""
        model = case.calibrated_model
        head = head or model.head
        if head.intervention_effects is None:
            inputs = apply_interventions(case.inputs, case.interventions)
            contributions: tuple[InterventionContribution, ...] = ()
        else:
            inputs = case.inputs
            contributions = _list_intervention_contributions(case, head.intervention_effects, target)
        decomposition = cls.from_head(head, inputs, target, model.classes[target], model.input_names)
        return replace(
            decomposition, readings=contributions, residual=case.residual.get(decomposition.label), case=case
        )

    def compute_rule_terms(self) -> tuple[list[RuleTerm], float]:
        """Return the rule's term for each concept and covariate, and the minimum distance that any case can have."""
        if self.case is None:
            variables = build_variables(ConceptSchema(tuple(map(Concept, self.names))), CovariateIndicators())
        else:
            model = self.case.calibrated_model
            variables = build_variables(model.schema, model.covariate_indicators)
        coefficients = self.weights * (1 - 2.0 * self.prototype)
        return split_into_terms(variables, coefficients, self.offset + float(self.weights @ self.prototype))

    @property
    def contributions(self) -> FloatArray:
        return self.weights * np.abs(self.scores - self.prototype)

    @property
    def distance(self) -> float:
        intervention_sum = sum(item.change for item in self.readings)
        return float(self.offset + self.contributions.sum() + intervention_sum + (self.residual or 0))

    @property
    def parts(self) -> dict[str, float]:
        """The contribution of each input, each intervention, any residual and any offset. They sum to `distance`."""
        contributions = dict(zip(self.names, self.contributions.tolist(), strict=True))
        contributions |= {f"{item.concept} (reading)": item.change for item in self.readings}
        if self.residual is not None:
            contributions[RESIDUAL_LABEL] = self.residual
        if self.offset:
            contributions[OFFSET_LABEL] = self.offset
        return contributions


def _list_intervention_contributions(
    case: Prediction, effects: InterventionEffects, target: int
) -> tuple[InterventionContribution, ...]:
    if not case.edits:
        return ()
    schema = case.calibrated_model.schema
    score_changes = compute_residuals(effects, case.inputs, case.interventions) * effects.coefficients[target]
    concept_changes = schema.sum_by_concept(score_changes)
    contributions = []
    for name, value in case.edits.items():
        index = schema.get_index(name)
        concept = schema.concepts[index]
        scores = case.inputs[schema.score_slices[index]]
        if concept.range is not None:
            prediction_text = concept.format_grade(scores[0])
        else:
            probabilities = (1 - scores[0], scores[0]) if concept.has_single_score else scores
            prediction_text = f"{probabilities[int(concept.parse_value(value))]:.0%} for that"
        contributions.append(InterventionContribution(name, value, prediction_text, float(concept_changes[index])))
    return tuple(contributions)
