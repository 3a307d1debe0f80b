"""Concept names, kinds and values, and their encoding as scores."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from clearcbm.data.text import FALSE_WORDS, TRUE_WORDS, find_name_index, parse_number, to_key
from clearcbm.utils.arrays import Array, BoolArray, FloatArray, IntArray, sigmoid, softmax
from clearcbm.utils.errors import InputError

MISSING = -1  # the code of an empty cell
NO, YES = range(2)  # the class indices of each label of a multilabel task
YES_NO = ("no", "yes")


@dataclass(frozen=True)
class Concept:
    """One concept: boolean, categorical if it has `categories`, or graded if it has a `range`.

    A *code* is an index into `values`. A graded concept's values are the bounds of its range, and its code is any
    number in [0, 1].
    """

    name: str
    categories: tuple[str, ...] = ()
    range: tuple[float, float] | None = None
    description: str = ""  # from the codebook, for annotators

    @property
    def has_single_score(self) -> bool:
        """Whether it has one score, as boolean and graded concepts do, instead of one for each category."""
        return not self.categories

    @property
    def is_boolean(self) -> bool:
        return self.has_single_score and self.range is None

    @property
    def values(self) -> tuple[str, ...]:
        if self.range is not None:
            return self.format_code(0), self.format_code(1)
        return self.categories or YES_NO

    @property
    def score_names(self) -> tuple[str, ...]:
        return tuple(f"{self.name}={value}" for value in self.categories) or (self.name,)

    def parse_value(self, value: object) -> float:
        """Return the code of a raw `value`."""
        if self.categories:
            return find_name_index(value, self.categories, f"{self.name} value")
        if self.range is not None:
            low, high = self.range
            grade = parse_number(value)
            if grade is None or not low <= grade <= high:
                raise InputError(
                    f"{self.name} is graded from {low:g} to {high:g}: expected a number in that range, not {value!r}"
                )
            return (grade - low) / (high - low)
        if to_key(value) not in TRUE_WORDS | FALSE_WORDS:
            raise InputError(f"{self.name} is a yes/no concept: expected yes or no, not {value!r}")
        return int(to_key(value) in TRUE_WORDS)

    def format_code(self, code: float) -> str:
        """Return the value of `code`. This inverts `parse_value`."""
        if self.range is None:
            return self.values[int(code)]
        low, high = self.range
        return f"{low + code * (high - low):.6g}"

    def format_grade(self, score: float) -> str:
        """Format a graded concept's `score` in its own units, with a precision of about 1% of its range."""
        low, high = self.range or (0, 1)
        decimal_count = max(0, math.ceil(2 - math.log10(high - low) - 0.3))
        return f"{low + score * (high - low):.{decimal_count}f}"

    def format_estimate(self, code: float) -> str:
        """Format a predicted `code`. Unlike `format_code`, this drops a grade's insignificant digits."""
        return self.format_code(code) if self.range is None else self.format_grade(code)

    def encode_scores(self, code: float) -> FloatArray:
        """Return this concept's scores when its value is known to be `code`."""
        if self.has_single_score:
            return np.array([code], dtype=np.float64)
        return (np.arange(len(self.categories)) == code).astype(np.float64)


@dataclass(frozen=True)
class ConceptSchema:
    """The concepts of a table or a model.

    *Codes* are (rows, concepts) indices into each concept's values, or MISSING. *Scores* are (rows, score_count)
    numbers in [0, 1]: one for a boolean or graded concept, and one for each value of a categorical concept.
    *Annotations* and *interventions* are true values encoded as scores, with NaN for a missing one.
    """

    concepts: tuple[Concept, ...]

    def __hash__(self) -> int:
        return hash(self.names[:8])  # it is a cache key on hot paths, where hashing every concept would be slow

    def __len__(self) -> int:
        return len(self.concepts)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(concept.name for concept in self.concepts)

    @cached_property
    def descriptions(self) -> dict[str, str]:
        """{name: description} of the concepts that have one."""
        return {concept.name: concept.description for concept in self.concepts if concept.description}

    @cached_property
    def score_names(self) -> tuple[str, ...]:
        return tuple(name for concept in self.concepts for name in concept.score_names)

    @property
    def score_count(self) -> int:
        return len(self.score_names)

    @cached_property
    def concept_indices(self) -> IntArray:
        """(score_count,): the index of each score's concept."""
        return np.repeat(np.arange(len(self)), [len(concept.score_names) for concept in self.concepts])

    @cached_property
    def score_offsets(self) -> IntArray:
        """(concepts,): the index of each concept's first score."""
        return np.searchsorted(self.concept_indices, np.arange(len(self)))

    @cached_property
    def score_slices(self) -> tuple[slice, ...]:
        offsets = self.score_offsets.tolist()
        return tuple(map(slice, offsets, [*offsets[1:], self.score_count]))

    @cached_property
    def sigmoid_mask(self) -> BoolArray:
        """(score_count,): True for the scores of boolean and graded concepts, whose activation is a sigmoid."""
        return np.array([concept.has_single_score for concept in self.concepts], dtype=bool)[self.concept_indices]

    @cached_property
    def score_codes(self) -> IntArray:
        """(score_count,): the code for which each score is 1."""
        return np.arange(self.score_count) - self.score_offsets[self.concept_indices] + self.sigmoid_mask

    @cached_property
    def categorical_slices(self) -> tuple[slice, ...]:
        return tuple(
            columns for concept, columns in zip(self.concepts, self.score_slices, strict=True) if concept.categories
        )

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        return {to_key(name): index for index, name in enumerate(self.names)}

    def get_index(self, name: object) -> int:
        """Return the index of the concept `name`, or raise `InputError`."""
        return find_name_index(name, self.names, "concept")

    def find_index(self, name: object) -> int | None:
        """Return the index of the concept `name`, or None."""
        return self._index_by_name.get(to_key(name))

    def encode_annotations(self, codes: IntArray) -> FloatArray:
        """Encode (rows, concepts) `codes` as (rows, score_count) annotations."""
        codes_by_score = codes[:, self.concept_indices]
        annotations = (codes_by_score == self.score_codes).astype(np.float32)
        annotations[codes_by_score == MISSING] = np.nan
        return annotations

    def decode_annotations(self, annotations: FloatArray) -> IntArray:
        """Invert `encode_annotations`. A graded concept is thresholded at the midpoint of its range."""
        codes = self.predict_codes(annotations)
        codes[np.isnan(annotations[:, self.score_offsets])] = MISSING
        return codes

    def apply_activation(self, logits: FloatArray) -> FloatArray:
        """Convert `logits` to scores: a softmax over each categorical concept, and otherwise a sigmoid."""
        scores = sigmoid(logits)
        for columns in self.categorical_slices:
            scores[:, columns] = softmax(logits[:, columns])
        return scores

    def compute_losses(self, scores: FloatArray, targets: FloatArray) -> FloatArray:
        """Compute (rows, score_count) cross-entropy terms. Those of one concept sum to its negative log-likelihood."""
        positive_terms = targets * np.log(np.maximum(scores, 1e-7))
        negative_terms = self.sigmoid_mask * (1 - targets) * np.log(np.maximum(1 - scores, 1e-7))
        return -(positive_terms + negative_terms)

    def sum_by_concept(self, values: Array) -> Array:
        """Sum the last axis of `values` over each concept's scores."""
        return np.add.reduceat(values, self.score_offsets, axis=-1)

    def predict_codes(self, scores: FloatArray) -> IntArray:
        """Return the most probable code of each concept."""
        codes = (scores[:, self.score_offsets] >= 0.5).astype(np.int16)
        for columns in self.categorical_slices:
            codes[:, self.concept_indices[columns.start]] = scores[:, columns].argmax(axis=1)
        return codes

    def discretize_scores(self, scores: FloatArray) -> FloatArray:
        """Round each concept to its most probable value, or if it is graded, to a tenth of its range."""
        discretized = self.encode_annotations(self.predict_codes(scores))
        graded_columns = self.score_offsets[[concept.range is not None for concept in self.concepts]]
        discretized[:, graded_columns] = scores[:, graded_columns].round(1)
        return discretized

    def parse_interventions(self, interventions: Mapping[str, object]) -> dict[int, float]:
        """Convert {concept name: raw value} to {concept index: code}."""
        codes = {}
        for name, value in interventions.items():
            index = self.get_index(name)
            codes[index] = self.concepts[index].parse_value(value)
        return codes

    def format_interventions(self, interventions: Mapping[int, float]) -> dict[str, str]:
        """Convert {concept index: code} to {concept name: value}. This inverts `parse_interventions`."""
        return {self.names[index]: self.concepts[index].format_code(code) for index, code in interventions.items()}

    def encode_interventions(self, codes: Mapping[int, float], base: FloatArray | None = None) -> FloatArray:
        """Encode one case's {concept index: code} as (score_count,) interventions, overriding any in `base`."""
        interventions = np.full(self.score_count, np.nan) if base is None else base.copy()
        for index, code in codes.items():
            interventions[self.score_slices[index]] = self.concepts[index].encode_scores(code)
        return interventions

    def decode_interventions(self, interventions: FloatArray) -> dict[int, float]:
        """Convert one case's (score_count,) `interventions` to {concept index: code}."""
        codes = {}
        for index in np.flatnonzero(~np.isnan(interventions[self.score_offsets])).tolist():
            scores = interventions[self.score_slices[index]]
            codes[index] = scores.item() if self.concepts[index].has_single_score else int(scores.argmax())
        return codes


def get_label_classes(label: str) -> tuple[str, str]:
    """Return the names of the classes NO and YES of a multilabel task's `label`."""
    return f"not {label}", label
