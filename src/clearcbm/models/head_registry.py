"""The registry of heads. Adding a head takes one module, with its `Head` and `HeadTrainer`, and one entry in `HEADS`.

An entry names its classes as "module:attribute" and imports them on first use, so this module imports no NumPy and
loading a model imports no trainer.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal

from clearcbm.data.task_registry import TaskSpec

# The nonconformity score of a class: its raw distance (Eq. 11 of the CLPC paper), or 1 - its probability.
NonconformityMeasure = Literal["distance", "probability"]

DEFAULT_HEAD = "weighted"


@dataclass(frozen=True, kw_only=True)
class HeadSpec:
    """Where a head is implemented, and the properties that options and calibration need before it is imported."""

    title: str  # in the experiments' tables and plots
    trainer: str  # a subclass of `training.heads.trainer.HeadTrainer`
    ordered_trainer: str | None = None  # replaces `trainer` for ordered grades
    head_class: str = "clearcbm.models.heads:RuleHead"  # what a trainer returns, if not a plain `RuleHead`
    requires_positive: bool = False  # whether it needs the `positive` option
    implied_by: str | None = None  # an option that selects this head when it is set
    default_coverage: str = "balanced"
    nonconformity_measure: NonconformityMeasure = "probability"
    abstains_by_empty_set: bool = False  # if so, a set may omit the predicted class, and there is no OOD test
    supports_residual: bool = False  # whether its weights are free to absorb a linear term: see `Head.blend_logits`
    is_prototype_method: bool = False  # whether `PrototypeClassifier` offers it. The head must have `linear_rules`

    def import_trainer(self, task: TaskSpec) -> Any:
        return resolve_name(self.ordered_trainer if task.is_ordered and self.ordered_trainer else self.trainer)

    def import_head_class(self) -> Any:
        return resolve_name(self.head_class)


HEADS = {
    "weighted": HeadSpec(
        title="weighted (default)",
        trainer="clearcbm.training.heads.weighted:WeightedTrainer",
        ordered_trainer="clearcbm.training.heads.grades:GradeTrainer",
        head_class="clearcbm.models.grade_scale:GradeHead",
        supports_residual=True,
        is_prototype_method=True,
    ),
    "clpc": HeadSpec(
        title="CLPC",
        trainer="clearcbm.training.heads.clpc:ClpcTrainer",
        default_coverage="marginal",
        nonconformity_measure="distance",
        abstains_by_empty_set=True,
        is_prototype_method=True,
    ),
    "logistic": HeadSpec(
        title="logistic", trainer="clearcbm.training.heads.baselines:LogisticTrainer", supports_residual=True
    ),
    "mlp": HeadSpec(
        title="MLP",
        trainer="clearcbm.training.heads.baselines:MlpTrainer",
        head_class="clearcbm.models.heads:MlpHead",
        supports_residual=True,
    ),
    "checklist": HeadSpec(
        title="checklist",
        trainer="clearcbm.training.heads.checklist:ChecklistTrainer",
        head_class="clearcbm.models.checklist:ChecklistHead",
        requires_positive=True,
        implied_by="checklist",
    ),
}


def list_unrestricted_heads() -> list[str]:
    """Return the names of the heads that fit any table, without positive classes."""
    return [name for name, spec in HEADS.items() if not spec.requires_positive]
