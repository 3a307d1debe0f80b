"""The published concept models that `study baselines` compares with, as torch modules over frozen embeddings.

The CBM and the CEM use the layers of pytorch-concepts, composed as in its own models. That library has no
intervention-aware CEM and no post-hoc CBM.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from clearcbm.data.rows import Rows
from clearcbm.data.schema import MISSING
from clearcbm.training.concepts.gradient import compute_log_scores
from clearcbm.utils.errors import import_optional

CONCEPT_EMBEDDING_DIM = 8  # the default of pytorch-concepts
TRAINING_INTERVENTION_RATE = 0.25  # RandInt's, and that of the initial mask of IntCEM's rollouts
MAX_ROLLOUT_LENGTH = 6
ROLLOUT_DISCOUNT = 1.1  # the class loss after n steps has this weight to the power n, relative to that before them
POLICY_HIDDEN_UNITS = 64
UNAVAILABLE_LOGIT = -1e4
L1_RATIO = 0.99  # of the post-hoc CBM's elastic net


def import_pytorch_concepts() -> ModuleType:
    return import_optional("torch_concepts", "baselines")


@dataclass(frozen=True)
class Batch:
    """The tensors of some rows. A missing annotation or intervention is NaN."""

    embeddings: Tensor  # standardized
    indicators: Tensor  # of the covariates
    projections: Tensor  # (rows, scores) on the concept vectors of a post-hoc CBM, and otherwise (rows, 0)
    annotations: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: Any) -> "Batch":
        return Batch(*(tensor[indices] for tensor in vars(self).values()))


class Encoding(NamedTuple):
    """What a network computes before any intervention."""

    scores: Tensor  # (rows, scores)
    concept_loss: Tensor  # the mean over the annotated cells
    state_embeddings: Tensor | None = None  # (rows, scores, CONCEPT_EMBEDDING_DIM), in a CEM


class ConceptNetwork(nn.Module):
    """A concept model that is trained on the class loss plus `concept_weight` times each concept's loss.

    A subclass implements `encode_batch` and `compute_concept_term`. Covariates are a linear term of the class logits.
    """

    learning_rate: ClassVar[float] = 0.02

    def __init__(self, rows: Rows, batch: Batch, concept_weight: float = 0) -> None:
        super().__init__()
        self.schema = rows.schema
        self.class_count = len(rows.classes)
        self.embedding_dim = batch.embeddings.shape[1]
        self.concept_weight = concept_weight
        self.concept_indices = torch.from_numpy(rows.schema.concept_indices)
        self.covariate_weights = nn.Parameter(torch.zeros(batch.indicators.shape[1], self.class_count))
        self.embedding_layers = nn.ModuleDict()  # the layers whose input is the embedding, at a lower learning rate

    def encode_batch(self, batch: Batch) -> Encoding:
        raise NotImplementedError

    def compute_concept_term(self, encoding: Encoding, interventions: Tensor) -> Tensor:
        """Compute the (rows, classes) term of the class logits that passes through the concepts."""
        raise NotImplementedError

    def compute_direct_term(self, batch: Batch) -> Tensor:
        """Compute the (rows, classes) term of the class logits that no intervention changes."""
        return batch.indicators @ self.covariate_weights

    def compute_logits(self, batch: Batch, encoding: Encoding, interventions: Tensor | None = None) -> Tensor:
        if interventions is None:
            interventions = torch.full_like(batch.annotations, torch.nan)
        return self.compute_concept_term(encoding, interventions) + self.compute_direct_term(batch)

    def compute_loss(self, batch: Batch) -> Tensor:
        encoding = self.encode_batch(batch)
        return self.concept_weight * len(self.schema) * encoding.concept_loss + self.compute_task_loss(batch, encoding)

    def compute_task_loss(self, batch: Batch, encoding: Encoding) -> Tensor:
        return compute_class_loss(self.compute_logits(batch, encoding), batch.labels)

    def _encode_logits(self, logits: Tensor, annotations: Tensor) -> Encoding:
        log_scores = compute_log_scores(logits, self.schema)
        is_annotated = ~annotations.isnan()
        targets = annotations.nan_to_num()
        negative_terms = torch.from_numpy(self.schema.sigmoid_mask) * (1 - targets) * (log_scores - logits)
        cell_count = is_annotated[:, self.schema.score_offsets].sum().clamp(min=1)
        return Encoding(log_scores.exp(), -((targets * log_scores + negative_terms) * is_annotated).sum() / cell_count)


class BottleneckNetwork(ConceptNetwork):
    """The jointly trained CBM of Koh et al. (2020). An intervention replaces a concept's probabilities."""

    learning_rate = 0.1  # a head over inputs in [0, 1] needs large weights

    def __init__(self, rows: Rows, batch: Batch, concept_weight: float) -> None:
        super().__init__(rows, batch, concept_weight)
        layers = import_pytorch_concepts().nn
        self.embedding_layers["concepts"] = layers.LinearEmbeddingToConcept(self.embedding_dim, self.schema.score_count)
        self.head = layers.LinearConceptToConcept(self.schema.score_count, self.class_count)

    def encode_batch(self, batch: Batch) -> Encoding:
        return self._encode_logits(self.embedding_layers["concepts"](batch.embeddings), batch.annotations)

    def compute_concept_term(self, encoding: Encoding, interventions: Tensor) -> Tensor:
        return self.head(_replace_scores(encoding.scores, interventions))


class EmbeddingNetwork(ConceptNetwork):
    """The CEM of Espinosa Zarlenga et al. (2022), trained with random interventions (RandInt)."""

    def __init__(self, rows: Rows, batch: Batch, concept_weight: float) -> None:
        super().__init__(rows, batch, concept_weight)
        library = import_pytorch_concepts()
        concepts = self.schema.concepts
        annotations = library.Annotations(
            labels=[str(index) for index in range(len(concepts))],
            types=["binary" if concept.has_single_score else "categorical" for concept in concepts],
            cardinalities=[len(concept.score_names) for concept in concepts],
        )
        self.embedding_layers["states"] = library.nn.LinearEmbeddingEncoder(
            self.embedding_dim, CONCEPT_EMBEDDING_DIM, self.schema.score_count
        )
        self.scorer = library.nn.LinearEmbeddingToConcept(CONCEPT_EMBEDDING_DIM, 1)
        self.head = library.nn.MixConceptEmbeddingToConcept(annotations, CONCEPT_EMBEDDING_DIM, self.class_count)

    def encode_batch(self, batch: Batch) -> Encoding:
        state_embeddings = self.embedding_layers["states"](batch.embeddings)
        encoding = self._encode_logits(self.scorer(state_embeddings).squeeze(-1), batch.annotations)
        return encoding._replace(state_embeddings=state_embeddings)

    def compute_concept_term(self, encoding: Encoding, interventions: Tensor) -> Tensor:
        return self.head(_replace_scores(encoding.scores, interventions), encoding.state_embeddings)

    def compute_task_loss(self, batch: Batch, encoding: Encoding) -> Tensor:
        is_intervened = self._sample_intervention_mask(batch)[:, self.concept_indices]
        interventions = batch.annotations.where(is_intervened, torch.nan)
        return compute_class_loss(self.compute_logits(batch, encoding, interventions), batch.labels)

    def _sample_intervention_mask(self, batch: Batch) -> Tensor:
        return torch.rand(len(batch), len(self.schema)) < TRAINING_INTERVENTION_RATE


class InterventionAwareNetwork(EmbeddingNetwork):
    """The IntCEM of Espinosa Zarlenga et al. (2023): a CEM trained on the rollouts of a learned intervention policy.

    The policy imitates an oracle, which selects the intervention that most raises the true class's probability.
    """

    def __init__(self, rows: Rows, batch: Batch, concept_weight: float) -> None:
        super().__init__(rows, batch, concept_weight)
        self.policy = nn.Sequential(
            nn.Linear(len(self.schema) * (CONCEPT_EMBEDDING_DIM + 1), POLICY_HIDDEN_UNITS),
            nn.LeakyReLU(),
            nn.Linear(POLICY_HIDDEN_UNITS, len(self.schema)),
        )

    def compute_task_loss(self, batch: Batch, encoding: Encoding) -> Tensor:
        # The head is linear in the mixed embeddings, so each intervention adds a fixed vector to the class logits.
        mixed = self.head.mixture(encoding.scores, encoding.state_embeddings)
        shifts = self.head.mixture(_replace_scores(encoding.scores, batch.annotations), encoding.state_embeddings)
        shifts = shifts - mixed
        head_weights = self.head.predictor.weight.unflatten(1, mixed.shape[1:])
        effects = torch.einsum("rkd,ckd->rck", shifts.detach(), head_weights.detach())
        direct_term = self.compute_direct_term(batch)

        def mix_embeddings(mask: Tensor) -> Tensor:
            return (mixed + mask[..., None] * shifts).flatten(1)

        def compute_masked_logits(mask: Tensor) -> Tensor:
            return self.head.predictor(mix_embeddings(mask)) + direct_term

        is_annotated = ~batch.annotations[:, self.schema.score_offsets].isnan()
        mask = (self._sample_intervention_mask(batch) & is_annotated).float()
        initial_loss = compute_class_loss(compute_masked_logits(mask), batch.labels)
        step_count = int(torch.randint(1, min(MAX_ROLLOUT_LENGTH, len(self.schema)) + 1, ()))
        policy_loss = torch.zeros(())
        for _ in range(step_count):
            is_available = is_annotated & (mask < 0.5) & (batch.labels != MISSING)[:, None]
            with torch.no_grad():
                log_probabilities = (compute_masked_logits(mask)[..., None] + effects).log_softmax(dim=1)
                gains = log_probabilities[torch.arange(len(batch)), batch.labels]
                oracle_choices = gains.where(is_available, -torch.inf).argmax(dim=1)
            policy_logits = self.policy(torch.cat([mix_embeddings(mask), mask], dim=1))
            policy_logits = policy_logits.where(is_available, UNAVAILABLE_LOGIT)
            policy_loss = policy_loss + compute_class_loss(
                policy_logits, oracle_choices.where(is_available.any(dim=1), MISSING)
            )
            mask = mask + functional.gumbel_softmax(policy_logits, hard=True) * is_available
        final_weight = ROLLOUT_DISCOUNT**step_count
        final_loss = compute_class_loss(compute_masked_logits(mask), batch.labels)
        return (initial_loss + final_weight * final_loss) / (1 + final_weight) + policy_loss / step_count


class PostHocNetwork(ConceptNetwork):
    """The post-hoc CBM of Yuksekgonul et al. (2023): a sparse linear head on projections onto fixed concept vectors.

    An intervention replaces a projection with its regression on the annotation: for a binary concept, with its mean
    over the training rows that have that value.
    """

    learning_rate = 0.05

    def __init__(self, rows: Rows, batch: Batch, penalty: float) -> None:
        super().__init__(rows, batch)
        self.penalty = penalty
        self.projection_mean = batch.projections.mean(dim=0)
        self.projection_std = batch.projections.std(dim=0, correction=0).clamp(min=1e-3)
        self.annotation_mean = batch.annotations.nanmean(dim=0).nan_to_num()
        centered = batch.annotations - self.annotation_mean
        covariance = (centered * (batch.projections - self.projection_mean)).nanmean(dim=0)
        self.annotation_coefficients = (covariance / centered.square().nanmean(dim=0)).nan_to_num()
        self.head = _create_zero_layer(self.schema.score_count, self.class_count)

    def encode_batch(self, batch: Batch) -> Encoding:
        return Encoding(batch.projections, torch.zeros(()))

    def compute_concept_term(self, encoding: Encoding, interventions: Tensor) -> Tensor:
        expected = (interventions - self.annotation_mean) * self.annotation_coefficients
        return self.head(_replace_scores(encoding.scores - self.projection_mean, expected) / self.projection_std)

    def compute_task_loss(self, batch: Batch, encoding: Encoding) -> Tensor:
        weights = self.head.weight
        elastic_net = L1_RATIO * weights.abs().sum() + (1 - L1_RATIO) * weights.square().sum()
        return super().compute_task_loss(batch, encoding) + self.penalty * elastic_net / self.class_count


class HybridPostHocNetwork(ConceptNetwork):
    """PCBM-h: the trained and frozen `base` network, plus a linear function of the embedding with an L2 `penalty`."""

    def __init__(self, rows: Rows, batch: Batch, penalty: float, base: ConceptNetwork) -> None:
        super().__init__(rows, batch)
        self.penalty = penalty
        self.base = base.requires_grad_(False)
        self.embedding_layers["residual"] = _create_zero_layer(self.embedding_dim, self.class_count)

    def encode_batch(self, batch: Batch) -> Encoding:
        return self.base.encode_batch(batch)

    def compute_concept_term(self, encoding: Encoding, interventions: Tensor) -> Tensor:
        return self.base.compute_concept_term(encoding, interventions)

    def compute_direct_term(self, batch: Batch) -> Tensor:
        return self.base.compute_direct_term(batch) + self.embedding_layers["residual"](batch.embeddings)

    def compute_task_loss(self, batch: Batch, encoding: Encoding) -> Tensor:
        weights = self.embedding_layers["residual"].get_parameter("weight")
        return super().compute_task_loss(batch, encoding) + self.penalty * weights.square().sum()


def compute_class_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute the mean cross-entropy over the rows whose label is not MISSING, or 0 if there is none."""
    total = functional.cross_entropy(logits, labels, ignore_index=MISSING, reduction="sum")
    return total / (labels != MISSING).sum().clamp(min=1)


def _replace_scores(scores: Tensor, interventions: Tensor) -> Tensor:
    return scores.where(interventions.isnan(), interventions)


def _create_zero_layer(input_dim: int, output_dim: int) -> nn.Linear:
    layer = nn.Linear(input_dim, output_dim)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
