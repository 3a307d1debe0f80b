"""A multilabel model: one first stage, and an ordinary two-class second stage and decision rule for each label.

Each label is calibrated alone, on the rows where it is known, so each has the guarantees of a two-class model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, reduce
from operator import and_, or_
from typing import TYPE_CHECKING, Any

from clearcbm.calibration.model import CalibratedModel, PredictionBatch
from clearcbm.data.schema import YES
from clearcbm.data.task_registry import DEFAULT_TASK
from clearcbm.data.text import find_name_index, split_names
from clearcbm.models.model import ConceptPredictions, predict_target_concepts
from clearcbm.models.options import FitOptions
from clearcbm.utils.array_api import Tensor, get_namespace
from clearcbm.utils.arrays import BoolArray, FloatArray

if TYPE_CHECKING:
    from clearcbm.data.bags import Bags, PaddedBags

# The fields of a `CalibratedModel` that each label has its own value of. All the labels share the others.
REQUIRED_LABEL_FIELDS = ("class_sizes", "head", "concept_frequencies", "decision_rule")
LABEL_FIELDS = (*REQUIRED_LABEL_FIELDS, "classes", "label_probe", "probe_scaling", "residual", "site_correction")


@dataclass(frozen=True)
class MultilabelBatch(PredictionBatch):
    """`distances`, `probabilities`, `sets` and `residuals` are (rows, labels, 2), for no and yes."""

    @cached_property
    def abstain(self) -> BoolArray:
        """(rows,): whether a label that is referred for has an empty set or, without referral, any label has.

        Labels that are known on different rows have slightly different OOD thresholds. This way, an abstention is
        always a referral.
        """
        targets = [target for target in self.targets if target.refer is not None] or self.targets
        abstain: BoolArray = reduce(or_, (target.abstain for target in targets))
        return abstain

    @property
    def predicted_classes(self) -> Tensor:
        return self.distances.argmin(axis=2)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class MultilabelModel(CalibratedModel):
    """Its `classes` are the labels' names. It has no second stage of its own: each of `targets` has one."""

    label_models: tuple[CalibratedModel, ...]  # only their LABEL_FIELDS are used
    class_sizes: Any = field(init=False)
    head: Any = field(init=False)
    concept_frequencies: Any = field(init=False)
    decision_rule: Any = field(init=False)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in REQUIRED_LABEL_FIELDS:
                self.require_single_target("this operation")
            raise AttributeError(name)

    @property
    def label_names(self) -> tuple[str, ...]:
        return self.classes

    @cached_property
    def targets(self) -> dict[str, CalibratedModel]:
        shared_fields: dict[str, Any] = _get_shared_fields(self) | {"evaluation": None}
        del shared_fields["options"]
        options = split_options(self.options, self.classes)
        return {
            name: replace(model, **shared_fields, options=label_options)
            for name, model, label_options in zip(self.classes, self.label_models, options, strict=True)
        }

    def replace_targets(self, targets: Sequence[CalibratedModel]) -> "MultilabelModel":
        return replace(self, label_models=tuple(targets))

    @cached_property
    def influential_concepts(self) -> BoolArray:
        mask: BoolArray = reduce(or_, (model.influential_concepts for model in self.targets.values()))
        return mask

    @property
    def positive_classes(self) -> tuple[str, ...]:
        return tuple(name for model in self.label_models for name in model.positive_classes)

    def predict_concepts(self, inputs: "Tensor | Bags | PaddedBags") -> ConceptPredictions:
        """Run the first stage once. The probes' outputs and the residuals have the labels on their second axis."""
        concepts = predict_target_concepts(list(self.targets.values()), inputs)
        return replace(concepts[0], **_stack_fields(concepts, ("probe_classes", "probe_logits", "residuals")))

    def predict_from_concepts(
        self,
        concepts: ConceptPredictions,
        covariates: Tensor | None = None,
        interventions: FloatArray | None = None,
        tolerance: float = 0.0,
    ) -> MultilabelBatch:
        """Run every label's second stage on the same `concepts`, `covariates` and `interventions`."""
        batches = []
        for index, model in enumerate(self.targets.values()):
            residuals = None if concepts.residuals is None else concepts.residuals[:, index]
            label_concepts = replace(concepts, residuals=residuals)
            batches.append(model.predict_from_concepts(label_concepts, covariates, interventions, tolerance))
        referrals = [batch.refer for batch in batches if batch.refer is not None]
        case_fields: dict[str, Any] = {
            "targets": tuple(batches),
            "is_guaranteed": reduce(and_, (batch.is_guaranteed for batch in batches)),
            "refer": reduce(or_, referrals) if referrals else None,
            "risk": None,
            "referral_thresholds": None,
        }
        stacked_fields = _stack_fields(batches, ("distances", "probabilities", "sets", "residuals"))
        reference_batch = batches[self.classes.index(self.reference_target.classes[YES])]
        return MultilabelBatch(**vars(reference_batch) | stacked_fields | case_fields)


def join_targets(targets: Sequence[CalibratedModel], options: FitOptions) -> CalibratedModel:
    """Return the model of `options` whose targets are `targets`, which share their first stage."""
    if not options.task_spec.has_several_labels:
        return targets[0]
    labels = tuple(target.classes[YES] for target in targets)
    shared_fields: dict[str, Any] = _get_shared_fields(targets[0]) | {"options": options}
    return MultilabelModel(**shared_fields, classes=labels, label_models=tuple(targets))


def split_options(options: FitOptions, labels: Sequence[str]) -> list[FitOptions]:
    """Return the options of each target. A label's are those of a two-class model, which refers if it is positive."""
    if not options.task_spec.has_several_labels:
        return [options]
    names = split_names(options.positive, labels) if isinstance(options.positive, str) else options.positive or ()
    positive_labels = {labels[find_name_index(name, labels, "label")] for name in names}
    base_options = replace(options, task=DEFAULT_TASK, positive=None, sensitivity=None)
    return [
        replace(base_options, positive=(label,), sensitivity=options.sensitivity)
        if label in positive_labels
        else base_options
        for label in labels
    ]


def _get_shared_fields(model: CalibratedModel) -> dict[str, Any]:
    return {item.name: getattr(model, item.name) for item in fields(CalibratedModel) if item.name not in LABEL_FIELDS}


def _stack_fields(records: Sequence[Any], names: Sequence[str]) -> dict[str, Tensor]:
    """Stack each field of `records` that is among `names`, and is not None, along a new second axis."""
    arrays = {name: [getattr(record, name) for record in records] for name in names}
    return {
        name: get_namespace(items[0]).stack(items, axis=1) for name, items in arrays.items() if items[0] is not None
    }
