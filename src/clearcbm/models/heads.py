"""Heads, the second stage: from (rows, inputs) concept scores to (rows, classes) distances.

The predicted class has the smallest distance. Other modules use a head only through the `Head` protocol: they test for
a capability, and never for a class or a name.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self, TypeAlias

import numpy as np

from clearcbm.utils.array_api import Tensor, convert_like
from clearcbm.utils.arrays import Array, BoolArray, FloatArray, IntArray, quantize_values, softmax

if TYPE_CHECKING:
    from clearcbm.models.checklist import PointScale
    from clearcbm.models.grade_scale import GradeScale

WEIGHT_BITS = 12
UNTRAINED_CLASS_MARGIN = 20.0  # added to the largest distance that a predicted class can have

# A head's stored form: JSON values, NumPy arrays and nested states. Its keys are part of the model format.
HeadState: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class InterventionEffects:
    """An intervention c_k adds coefficients_jk (c_k - e_k) to distance j, where e_k is its expected value.

    e_k = neutral_scores_k + reliance (s_k - neutral_scores_k), for the predicted score s_k. With `reliance` 1, e_k is
    s_k. With less, an intervention that confirms a confident score also changes the distances.
    """

    coefficients: FloatArray  # (classes, scores)
    neutral_scores: FloatArray  # (scores,): 1 / the concept's number of values
    reliance: float
    error_covariance: FloatArray  # (scores, scores), of the scores' errors. Used only to rank concepts to ask about

    def compute_expected_scores(self, scores: FloatArray) -> FloatArray:
        return self.neutral_scores + self.reliance * (scores - self.neutral_scores)

    def to_state(self) -> HeadState:
        return {
            "slopes": self.coefficients,
            "neutral": self.neutral_scores,
            "reliance": self.reliance,
            "error_covariance": self.error_covariance,
        }

    @classmethod
    def from_state(cls, state: HeadState) -> Self:
        return cls(state["slopes"], state["neutral"], state["reliance"], state["error_covariance"])


class Head(Protocol):
    """The contract of a head. Implement it as a frozen dataclass with the field `inverse_temperature: float = 1.0`.

    A subclass inherits the defaults of the capabilities, which are all None.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]  # calibration sets the temperature with `dataclasses.replace`
    kind: ClassVar[str]  # identifies the class in a saved model

    @property
    @abstractmethod
    def inverse_temperature(self) -> float:
        """The probabilities are softmax(-inverse_temperature * distances)."""

    @abstractmethod
    def compute_distances(self, inputs: Tensor) -> Tensor:
        """Map (rows, inputs) to (rows, classes), in any array namespace (see `utils.array_api`): ONNX traces it."""

    @abstractmethod
    def linearize_at(self, inputs: FloatArray) -> "RuleHead":
        """Return the linear head with the same distances and gradients at one case's `inputs`."""

    @abstractmethod
    def add_offsets(self, offsets: FloatArray) -> Self:
        """Return the head with the (classes,) `offsets` added to its distances."""

    @abstractmethod
    def add_untrained_classes(self, is_trained: BoolArray) -> Self:
        """Return the head with a class that is never predicted at each index where `is_trained` is false."""

    @abstractmethod
    def to_state(self) -> HeadState:
        """Return the stored form of the head's parameters."""

    @classmethod
    @abstractmethod
    def from_state(cls, state: HeadState) -> Self:
        """Build the head that `to_state` described."""

    def blend_logits(self, scale: float, coefficients: FloatArray, intercepts: FloatArray) -> "Head":
        """Return the head whose logits are `scale` times this one's, plus `inputs @ coefficients.T + intercepts`.

        Only a head whose `HeadSpec` has `supports_residual` implements it.
        """
        raise NotImplementedError(f"the {self.kind} head does not implement blend_logits")

    @property
    def linear_rules(self) -> "RuleHead | None":
        """The `RuleHead` that equals this head for all inputs, with the same temperature and intervention effects.

        With it, counterfactuals are proven minimal and the guarantees extend to interventions and missing covariates.
        """
        return None

    @property
    def intervention_effects(self) -> InterventionEffects | None:
        """The additive terms of interventions. Without them, an intervention replaces its score."""
        return None

    @property
    def point_scale(self) -> "PointScale | None":
        """The integer points that determine the risk. With them, referral and explanations are stated in points."""
        return None

    @property
    def grade_scale(self) -> "GradeScale | None":
        """The total that determines the predicted grade. With it, one rule and one explanation serve every grade."""
        return None

    @property
    def has_shared_explanation(self) -> bool:
        """Whether one table of points explains a case's distance to every class."""
        return bool(self.point_scale or self.grade_scale)

    def find_influential_scores(self, score_count: int) -> BoolArray:
        """Return (scores,): whether an intervention on the score can change a prediction."""
        if self.intervention_effects is None:
            return np.ones(score_count, dtype=bool)
        return np.ptp(self.intervention_effects.coefficients, axis=0) > 0


@dataclass(frozen=True)
class RuleHead(Head):
    """d_j = offsets_j + sum_k weights_jk |c_k - prototypes_jk|, with binary prototypes and weights >= 0.

    With unit weights and zero offsets this is Eq. 5 of the CLPC paper. Any linear classifier has this form.
    """

    kind: ClassVar[str] = "rules"

    prototypes: IntArray  # (classes, inputs) of 0 and 1
    weights: FloatArray  # (classes, inputs)
    offsets: FloatArray  # (classes,)
    inverse_temperature: float = 1.0
    intervention_effects: InterventionEffects | None = None

    @classmethod
    def from_logits(cls, coefficients: FloatArray, intercepts: FloatArray, exact: bool = False) -> "RuleHead":
        """Build the head whose distances are the negated logits `inputs @ coefficients.T + intercepts`.

        Unless `exact`, the weights are quantized to `WEIGHT_BITS` and the offsets shifted to a minimum of 0.
        """
        if not exact:
            coefficients = quantize_values(coefficients, WEIGHT_BITS)
        offsets = -intercepts - np.maximum(coefficients, 0).sum(axis=1)
        if not exact:
            offsets = quantize_values(offsets - offsets.min(), WEIGHT_BITS)
        return cls((coefficients > 0).astype(np.uint8), np.abs(coefficients), offsets)

    @cached_property
    def coefficients(self) -> FloatArray:
        """(classes, inputs): the derivative of each distance by each input, as |c - p| = p + c (1 - 2 p) on [0, 1]."""
        return self.weights * (1 - 2.0 * self.prototypes)

    @cached_property
    def intercepts(self) -> FloatArray:
        return self.offsets + (self.weights * self.prototypes).sum(axis=1)

    @cached_property
    def _float32_parameters(self) -> tuple[FloatArray, FloatArray]:
        return self.coefficients.astype(np.float32), self.intercepts.astype(np.float32)

    def compute_distances(self, inputs: Tensor, order: Literal["C", "F"] = "C") -> Tensor:
        """Compute the distances in the precision of `inputs`. `order` is the memory layout of a NumPy result."""
        is_float32 = inputs.dtype == np.float32
        coefficients, intercepts = self._float32_parameters if is_float32 else (self.coefficients, self.intercepts)
        weights = convert_like(coefficients.T, inputs)
        distances = inputs @ weights if order == "C" else np.matmul(inputs, weights, order=order)
        distances += convert_like(intercepts, inputs)
        return distances

    def linearize_at(self, inputs: FloatArray) -> "RuleHead":
        return self

    @property
    def linear_rules(self) -> "RuleHead":
        return self

    def add_offsets(self, offsets: FloatArray) -> Self:
        return replace(self, offsets=self.offsets + offsets)

    def blend_logits(self, scale: float, coefficients: FloatArray, intercepts: FloatArray) -> "RuleHead":
        return RuleHead.from_logits(coefficients - scale * self.coefficients, intercepts - scale * self.intercepts)

    def add_untrained_classes(self, is_trained: BoolArray) -> Self:
        """Give each untrained class zero weights, and an offset beyond the distance of any predicted class."""
        max_distances = self.offsets + self.weights.sum(axis=1)
        effects = self.intervention_effects
        if effects is not None:
            max_distances = max_distances + np.abs(effects.coefficients).sum(axis=1)
            effects = replace(effects, coefficients=pad_classes(effects.coefficients, is_trained))
        return replace(
            self,
            prototypes=pad_classes(self.prototypes, is_trained),
            weights=pad_classes(self.weights, is_trained),
            offsets=pad_classes(self.offsets, is_trained, max_distances.min() + UNTRAINED_CLASS_MARGIN),
            intervention_effects=effects,
        )

    def to_state(self) -> HeadState:
        return {
            "prototypes": self.prototypes,
            "weights": self.weights,
            "offsets": self.offsets,
            "evidence": self.intervention_effects and self.intervention_effects.to_state(),
            "inverse_temperature": self.inverse_temperature,
        }

    @classmethod
    def from_state(cls, state: HeadState, **subclass_fields: Any) -> Self:
        return cls(
            prototypes=state["prototypes"],
            weights=state["weights"],
            offsets=state["offsets"],
            intervention_effects=state["evidence"] and InterventionEffects.from_state(state["evidence"]),
            inverse_temperature=state["inverse_temperature"],
            **subclass_fields,
        )


@dataclass(frozen=True)
class MlpHead(Head):
    """A perceptron with one hidden ReLU layer. Its distances are its negated logits."""

    kind: ClassVar[str] = "mlp"

    hidden_weights: FloatArray  # (inputs, hidden)
    hidden_bias: FloatArray
    output_weights: FloatArray  # (hidden, classes)
    output_bias: FloatArray
    inverse_temperature: float = 1.0

    def compute_distances(self, inputs: Tensor) -> Tensor:
        hidden = self._compute_preactivations(inputs).clip(min=0)
        return -(hidden @ convert_like(self.output_weights, inputs) + convert_like(self.output_bias, inputs))

    def linearize_at(self, inputs: FloatArray) -> RuleHead:
        """Return the linear head of the ReLU region that contains one case's `inputs`. It is exact for that case."""
        is_active = self._compute_preactivations(inputs) > 0
        active_weights = self.output_weights * is_active[:, None]
        coefficients = (self.hidden_weights @ active_weights).T
        return RuleHead.from_logits(coefficients, self.hidden_bias @ active_weights + self.output_bias, exact=True)

    def add_offsets(self, offsets: FloatArray) -> Self:
        return replace(self, output_bias=self.output_bias - offsets)

    def blend_logits(self, scale: float, coefficients: FloatArray, intercepts: FloatArray) -> "MlpHead":
        """Add one hidden unit for each input. Inputs are not negative, so its ReLU is the identity."""
        input_count = len(self.hidden_weights)
        return MlpHead(
            np.hstack([self.hidden_weights, np.eye(input_count)]),
            np.append(self.hidden_bias, np.zeros(input_count)),
            np.vstack([scale * self.output_weights, coefficients.T]),
            scale * self.output_bias + intercepts,
        )

    def add_untrained_classes(self, is_trained: BoolArray) -> Self:
        """Give each untrained class a constant logit, below a lower bound on the logit of any predicted class."""
        max_activations = np.maximum(np.maximum(self.hidden_weights, 0).sum(axis=0) + self.hidden_bias, 0)
        min_logits = max_activations @ np.minimum(self.output_weights, 0) + self.output_bias
        return replace(
            self,
            output_weights=pad_classes(self.output_weights.T, is_trained).T,
            output_bias=pad_classes(self.output_bias, is_trained, min_logits.max() - UNTRAINED_CLASS_MARGIN),
        )

    def to_state(self) -> HeadState:
        return {
            "hidden_weights": self.hidden_weights,
            "hidden_bias": self.hidden_bias,
            "output_weights": self.output_weights,
            "output_bias": self.output_bias,
            "inverse_temperature": self.inverse_temperature,
        }

    @classmethod
    def from_state(cls, state: HeadState) -> Self:
        return cls(
            hidden_weights=state["hidden_weights"],
            hidden_bias=state["hidden_bias"],
            output_weights=state["output_weights"],
            output_bias=state["output_bias"],
            inverse_temperature=state["inverse_temperature"],
        )

    def _compute_preactivations(self, inputs: Tensor) -> Tensor:
        return inputs @ convert_like(self.hidden_weights, inputs) + convert_like(self.hidden_bias, inputs)


def pad_classes(values: Array, is_trained: BoolArray, fill_value: float = 0) -> Array:
    """Expand the first axis of `values` from the trained classes to all classes, with `fill_value` for the others."""
    padded = np.full((len(is_trained), *values.shape[1:]), fill_value, dtype=values.dtype)
    padded[is_trained] = values
    return padded


def compute_probabilities(head: Head, distances: Tensor) -> Tensor:
    return softmax(distances * -head.inverse_temperature)
