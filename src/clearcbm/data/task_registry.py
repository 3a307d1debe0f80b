"""The registry of tasks: what a table's labels mean. Other modules test a task's capabilities, and never its name.

An entry names its `models.tasks.Task` as "module:attribute", so this module imports no NumPy.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from clearcbm.utils.errors import InputError, format_list, format_option

DEFAULT_TASK = "multiclass"


@dataclass(frozen=True, kw_only=True)
class TaskSpec:
    """Where a task's decisions are implemented, and the properties that the reading of a table depends on."""

    task_class: str = "clearcbm.models.tasks:MulticlassTask"  # of each second stage
    is_ordered: bool = False  # whether the classes are grades, stored from the lowest to the highest
    has_several_labels: bool = False  # whether each label is yes, no or unknown, and has a binary second stage


TASKS = {
    "multiclass": TaskSpec(),
    "ordinal": TaskSpec(task_class="clearcbm.models.tasks:OrdinalTask", is_ordered=True),
    "multilabel": TaskSpec(has_several_labels=True),
}
ORDERED_TASK = next(name for name, spec in TASKS.items() if spec.is_ordered)
MULTILABEL_TASK = next(name for name, spec in TASKS.items() if spec.has_several_labels)


def format_multilabel_option() -> str:
    return format_option("task", MULTILABEL_TASK)


def resolve_task_name(task: str | None, order: Sequence[str] | None) -> str:
    """Return the validated `task`. If it is None, an `order` selects the ordinal task."""
    if task is None:
        return ORDERED_TASK if order else DEFAULT_TASK
    if task not in TASKS:
        raise InputError(f"{format_option('task', task)} is invalid: choose from {format_list(TASKS)}")
    if order and not TASKS[task].is_ordered:
        raise InputError(
            f"{format_option('order')} ranks the grades of {format_option('task', ORDERED_TASK)}, and the classes of "
            f"{format_option('task', task)} have no order: remove one of the two"
        )
    return task
