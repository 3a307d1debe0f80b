"""`HeadTrainer`, the base class of every head's trainer, with the steps that all heads share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, TypeAlias

import numpy as np

from clearcbm.data.rows import Rows
from clearcbm.models.covariates import CovariateIndicators
from clearcbm.models.head_registry import HEADS
from clearcbm.models.heads import Head, RuleHead
from clearcbm.models.interventions import apply_interventions
from clearcbm.models.options import HeadOptions
from clearcbm.utils.arrays import BoolArray, FloatArray
from clearcbm.utils.optimize import fit_inverse_temperature

if TYPE_CHECKING:
    from torch import nn

Refit: TypeAlias = Callable[[Rows], Head]  # fits the same head to a subset of its rows, for cross-validation


class HeadTrainer(ABC):
    """Trains one head. A subclass implements `fit_parameters`, and overrides the other methods where it differs.

    In every method but `get_required_indicators` and `build_label_loss`, `rows.inputs` are the head's inputs: the
    held-out concept scores, followed by the `covariate_indicators`. Import heavy libraries inside the methods.
    """

    # Whether `fit_parameters` maximizes the likelihood of the labels, so that its probabilities are calibrated.
    maximizes_likelihood: ClassVar[bool] = False

    def __init__(self, options: HeadOptions, covariate_indicators: CovariateIndicators | None = None) -> None:
        self.options = options
        self.covariate_indicators = covariate_indicators or CovariateIndicators()

    @abstractmethod
    def fit_parameters(self, rows: Rows) -> Head:
        """Fit the head to `rows`, which have at least two classes and at least one row of each."""

    def refit_parameters(self, rows: Rows) -> Head:
        """Fit the head to other `rows` after `fit_parameters`. An override can reuse that fit's hyperparameters."""
        return self.fit_parameters(rows)

    def add_intervention_effects(self, head: Head, rows: Rows, refit: Refit) -> Head:
        """Return `head` with its `intervention_effects` fitted. By default it has none."""
        return head

    def get_weight_signs(self, rows: Rows) -> FloatArray | None:
        """Return the (classes, inputs) signs that the coefficients of the logits must have, or None if any may."""
        return None

    def select_residual_trainer(self) -> "HeadTrainer":
        """Return the trainer of the head beside a residual. By default it is this one."""
        return self

    @property
    def fits_intervention_effects(self) -> bool:
        """False for a head that is fitted to the annotations: an intervention is the input that it was trained on."""
        return self.options.strategy != "independent"

    def get_required_indicators(self, rows: Rows) -> Collection[tuple[int, float]]:
        """Return the (covariate index, value) pairs that must be among the head's inputs."""
        return ()

    def build_label_loss(self, rows: Rows) -> "nn.Module":
        """Build the head's differentiable loss for joint training. The default is that of a linear classifier."""
        from clearcbm.training.heads.label_losses import build_linear_loss

        return build_linear_loss(rows)

    def needs_temperature(self, has_in_sample_scores: bool = False) -> bool:
        """Return whether the head was fitted by an objective other than the likelihood of held-out scores."""
        return not self.maximizes_likelihood or self.options.strategy == "independent" or has_in_sample_scores

    def fit(self, rows: Rows, for_interventions: bool = False) -> Head:
        """Fit the head to the held-out scores (Eq. 2b of the CLPC paper) or, if independent, the annotations (Eq. 1b).

        `for_interventions` also fits the intervention effects, if `fits_intervention_effects`.
        """

        def fit_with_effects(training_rows: Rows) -> Head:
            head = self.fit_parameters(training_rows)
            return self.add_intervention_effects(head, training_rows, self.refit_parameters)

        needs_effects = for_interventions and self.fits_intervention_effects
        return self.run_fit(fit_with_effects if needs_effects else self.fit_parameters, rows)

    def refit(self, rows: Rows) -> Head:
        """Fit the head to a subset of the rows of `fit`, without intervention effects, to get held-out distances."""
        return self.run_fit(self.refit_parameters, rows)

    def run_fit(self, fit: Callable[[Rows], Head], rows: Rows) -> Head:
        """Call `fit` with the strategy's inputs, on the classes that have rows, and add the other classes back."""
        if self.options.strategy == "independent":
            rows = _substitute_annotations(rows)
        is_trained = np.bincount(rows.labels, minlength=len(rows.classes)) > 0
        if is_trained.all():
            return fit(rows)
        if is_trained.sum() > 1:
            return fit(drop_untrained_classes(rows, is_trained)).add_untrained_classes(is_trained)
        shape = (1, rows.inputs.shape[1])
        constant_head = RuleHead(np.zeros(shape, dtype=np.uint8), np.zeros(shape), np.zeros(1))
        return constant_head.add_untrained_classes(is_trained)


def create_head_trainer(options: HeadOptions, covariate_indicators: CovariateIndicators | None = None) -> HeadTrainer:
    """Create the trainer that is registered for `options.head`."""
    trainer: HeadTrainer = HEADS[options.head].import_trainer(options.task_spec)(options, covariate_indicators)
    return trainer


def calibrate_temperature(head: Head, rows: Rows) -> Head:
    """Return `head` with the inverse temperature that maximizes the likelihood of `rows`."""
    return replace(head, inverse_temperature=fit_inverse_temperature(-head.compute_distances(rows.inputs), rows.labels))


def _substitute_annotations(rows: Rows) -> Rows:
    """Keep the annotated rows, with their annotations as inputs, and all rows of a class that has no annotation."""
    is_unannotated_class = ~np.isin(rows.labels, rows.labels[rows.is_annotated])
    rows = replace(rows, inputs=apply_interventions(rows.inputs, rows.annotations))
    return rows[rows.is_annotated | is_unannotated_class]


def drop_untrained_classes(rows: Rows, is_trained: BoolArray) -> Rows:
    """Remove the classes that have no rows, and renumber the labels."""
    classes = tuple(rows.classes[label] for label in np.flatnonzero(is_trained))
    return replace(rows, classes=classes, labels=(np.cumsum(is_trained) - 1)[rows.labels])
