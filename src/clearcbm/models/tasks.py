"""Tasks: how the classes of one second stage relate to each other, and what that implies for sets and referral.

A multilabel model has one binary second stage for each label, so each of them is a `MulticlassTask`.
"""

from collections.abc import Sequence
from functools import cache
from pkgutil import resolve_name
from typing import ClassVar, Protocol

import numpy as np

from clearcbm.data.task_registry import TASKS
from clearcbm.utils.array_api import Tensor, cast_array, convert_like
from clearcbm.utils.arrays import FloatArray, IntArray
from clearcbm.utils.errors import InputError, format_list, format_option


class Task(Protocol):
    """The contract of a task. A method that takes a `Tensor` works in any array namespace: ONNX traces it."""

    is_ordered: ClassVar[bool]  # if so, a class's index is its grade, and every output lists the classes by index

    def complete_sets(self, sets: Tensor) -> Tensor:
        """Add classes to the (rows, classes) `sets`. None is removed, so every coverage guarantee still holds."""

    def sort_classes(self, class_indices: IntArray, keys: FloatArray) -> IntArray:
        """Return `class_indices` in display order. Unordered classes are sorted by their ascending `keys`."""

    def compute_expected_grades(self, probabilities: Tensor) -> Tensor | None:
        """Map (rows, classes) `probabilities` to the (rows,) mean class index, or to None if that has no meaning."""

    def validate_positive(self, positive: tuple[int, ...], classes: Sequence[str]) -> None:
        """Raise `InputError` if referral for the sorted class indices `positive` makes no sense."""


class MulticlassTask(Task):
    """Mutually exclusive classes with no order."""

    is_ordered = False

    def complete_sets(self, sets: Tensor) -> Tensor:
        return sets

    def sort_classes(self, class_indices: IntArray, keys: FloatArray) -> IntArray:
        return class_indices[keys.argsort(kind="stable")]

    def compute_expected_grades(self, probabilities: Tensor) -> None:
        return None

    def validate_positive(self, positive: tuple[int, ...], classes: Sequence[str]) -> None:
        """Accept any subset of the classes."""


class OrdinalTask(Task):
    """Ordered grades. A set is an interval, and referral is for one end of the order."""

    is_ordered = True

    def complete_sets(self, sets: Tensor) -> Tensor:
        """Add every grade between a set's lowest and highest. An empty set stays empty."""
        counts = cast_array(sets, "int64").cumsum(1)
        has_grade_below = counts > 0
        has_grade_above = counts < counts[:, -1:]
        return sets | (has_grade_below & has_grade_above)

    def sort_classes(self, class_indices: IntArray, keys: FloatArray) -> IntArray:
        return np.sort(class_indices)

    def compute_expected_grades(self, probabilities: Tensor) -> Tensor:
        grades = np.arange(probabilities.shape[1], dtype=np.float64)
        return (probabilities * convert_like(grades, probabilities)).sum(axis=1)

    def validate_positive(self, positive: tuple[int, ...], classes: Sequence[str]) -> None:
        upper_end = range(positive[0], len(classes))
        lower_end = range(positive[-1] + 1)
        if len(positive) in (len(upper_end), len(lower_end)):
            return
        requested = format_option("positive", [classes[index] for index in positive])
        example = upper_end if len(upper_end) < len(classes) else upper_end[-1:]
        raise InputError(
            f"{requested} is not one end of the order ({format_list(classes, 20)}): a case beyond those grades would "
            "not be referred. Name the highest or the lowest grades, with none skipped, such as "
            f"{format_option('positive', [classes[index] for index in example])}"
        )


@cache
def get_task(name: str) -> Task:
    """Return the task that is registered as `name`."""
    task: Task = resolve_name(TASKS[name].task_class)()
    return task
