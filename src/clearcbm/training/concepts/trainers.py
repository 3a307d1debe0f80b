"""Training of the first stage, by the concept trainer that the options `concept_training` and `strategy` select."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from clearcbm.data.rows import Rows
from clearcbm.models.concepts import ConceptPredictor, PredictorOutputs
from clearcbm.models.options import ConceptOptions
from clearcbm.training.concepts.probes import fit_probes
from clearcbm.training.concepts.ridge import DesignMatrix, FittedConcepts, LabelProbe


class ConceptTrainer(Protocol):
    def fit_concepts(self, design: DesignMatrix) -> FittedConcepts[ConceptPredictor]:
        """Return a concept predictor trained on `design.rows`, and the out-of-fold scores of those rows."""


@dataclass(frozen=True)
class ProbeTrainer:
    """Ridge probes, whose leave-one-group-out scores have a closed form. It does not import torch."""

    use_class_prior: bool

    def fit_concepts(self, design: DesignMatrix) -> FittedConcepts[ConceptPredictor]:
        return fit_probes(design, self.use_class_prior)


@dataclass(frozen=True)
class GradientTrainer:
    """A linear layer trained by gradient descent, once on all rows and once for each fold."""

    options: ConceptOptions

    def fit_concepts(self, design: DesignMatrix) -> FittedConcepts[ConceptPredictor]:
        from clearcbm.training.concepts.gradient import fit_by_gradient_descent

        return fit_by_gradient_descent(design, self.options)


def select_concept_trainer(options: ConceptOptions) -> ConceptTrainer:
    """Return the closed-form trainer, unless the loss has a label or pseudo-label term, which needs gradients."""
    method = options.concept_method
    if options.strategy == "joint" or method.uses_neighbors:
        return GradientTrainer(options)
    return ProbeTrainer(method.uses_class_prior)


class FirstStage(NamedTuple):
    predictor: ConceptPredictor
    held_out_outputs: PredictorOutputs  # each row's, from a fit without its group
    label_probes: list[LabelProbe]  # one for each yes/no label of a multilabel task


def fit_first_stage(rows: Rows, options: ConceptOptions) -> FirstStage:
    design = DesignMatrix(rows, options.seed)
    predictor, scores = select_concept_trainer(options).fit_concepts(design)
    label_probes = design.fit_label_probes() if rows.label_names else []
    return FirstStage(predictor, PredictorOutputs(scores, design.probe.held_out_outputs), label_probes)
