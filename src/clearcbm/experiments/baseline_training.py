"""Tuning and training of the networks in `baseline_networks`, on the training rows only."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from clearcbm.data.rows import Rows
from clearcbm.data.splits import assign_folds
from clearcbm.experiments.baseline_networks import (
    Batch,
    ConceptNetwork,
    HybridPostHocNetwork,
    PostHocNetwork,
    compute_class_loss,
)
from clearcbm.models.concepts import LinearLayer
from clearcbm.training.concepts.gradient import limit_torch_threads
from clearcbm.training.concepts.probes import fit_concept_ridges
from clearcbm.training.concepts.ridge import DesignMatrix
from clearcbm.training.loop import EarlyStopping, run_training_loop
from clearcbm.training.pipeline import select_covariate_indicators
from clearcbm.utils.arrays import FloatArray, softmax

NetworkFactory: TypeAlias = Callable[[Rows, Batch, float], ConceptNetwork]  # the float is the tuned hyperparameter

CONCEPT_WEIGHTS = (0.3, 3.0)  # of each concept's loss, relative to the class loss
SPARSITY_PENALTIES = (0.001, 0.01, 0.1)
RESIDUAL_PENALTIES = (0.1, 1.0, 10.0)
VALIDATION_FOLD_COUNT = 5  # one fold of the training rows selects the hyperparameter and the epoch count
BATCH_SIZE = 128
MIN_STEPS_PER_EPOCH = 10
MAX_EPOCHS = 30
MAX_STALLED_EPOCHS = 3
EMBEDDING_LEARNING_RATE_SCALE = 1.0  # divided by embedding_dim
LEARNING_RATE_DECAY = 0.9  # per epoch
WEIGHT_DECAY_SCALE = 0.02  # the first step shrinks the embedding weights by this times embedding_dim / rows
MAX_WEIGHT_DECAY_PER_STEP = 0.3


class BatchBuilder:
    """Converts rows to a network's tensors, with statistics of the training rows."""

    def __init__(self, rows: Rows, has_concept_vectors: bool) -> None:
        self.design = DesignMatrix(rows)
        self.indicators = select_covariate_indicators(rows)
        if has_concept_vectors:
            self.concept_vectors, held_out_projections = fit_concept_ridges(self.design)
        else:
            self.concept_vectors = LinearLayer(np.empty((rows.inputs.shape[1], 0)), np.empty(0))
            held_out_projections = np.empty((len(rows), 0))
        self.training_batch = self.build_batch(rows, held_out_projections)

    def build_batch(self, rows: Rows, projections: FloatArray | None = None) -> Batch:
        embeddings = (rows.inputs - self.design.mean) / self.design.scale
        indicators = self.indicators.encode_values(rows.covariates)
        if projections is None:
            projections = self.concept_vectors(embeddings)
        return Batch(
            embeddings=_convert_to_tensor(embeddings),
            indicators=_convert_to_tensor(indicators),
            projections=_convert_to_tensor(projections),
            annotations=_convert_to_tensor(rows.annotations),
            labels=torch.tensor(rows.labels, dtype=torch.int64),
        )


@dataclass(frozen=True)
class NetworkClassifier:
    """A trained network, as a `baselines.Classifier`."""

    network: ConceptNetwork
    batch_builder: BatchBuilder

    @torch.no_grad()
    def predict_scores(self, rows: Rows) -> FloatArray:
        return self.network.encode_batch(self.batch_builder.build_batch(rows)).scores.clamp(0, 1).numpy()

    @torch.no_grad()
    def predict_probabilities(self, rows: Rows, interventions: FloatArray | None = None) -> FloatArray:
        batch = self.batch_builder.build_batch(rows)
        tensor = None if interventions is None else _convert_to_tensor(interventions)
        return softmax(self.network.compute_logits(batch, self.network.encode_batch(batch), tensor).double().numpy())


def fit_joint_network(create_network: NetworkFactory, rows: Rows, seed: int) -> NetworkClassifier:
    """Fit a network that learns its concepts and classes together, and tune the weight of its concept loss."""
    builder = BatchBuilder(rows, has_concept_vectors=False)
    return NetworkClassifier(tune_network(create_network, CONCEPT_WEIGHTS, rows, builder.training_batch, seed), builder)


def fit_post_hoc_network(rows: Rows, seed: int, is_hybrid: bool) -> NetworkClassifier:
    """Fit a post-hoc CBM, and if `is_hybrid` then its residual. Tune the penalty of each."""
    builder = BatchBuilder(rows, has_concept_vectors=True)
    network = tune_network(PostHocNetwork, SPARSITY_PENALTIES, rows, builder.training_batch, seed)
    if is_hybrid:
        create_hybrid = partial(HybridPostHocNetwork, base=network)
        network = tune_network(create_hybrid, RESIDUAL_PENALTIES, rows, builder.training_batch, seed)
    return NetworkClassifier(network, builder)


def tune_network(
    create_network: NetworkFactory, candidates: Sequence[float], rows: Rows, batch: Batch, seed: int
) -> ConceptNetwork:
    """Select one of `candidates` and the epoch count on a fold of `rows`, then train on all of `rows`."""
    is_held_out = torch.from_numpy(assign_folds(rows.groups, rows.strata, VALIDATION_FOLD_COUNT, seed) == 0)
    tuning_batch, validation_batch = batch[~is_held_out], batch[is_held_out]
    runs = []
    with limit_torch_threads(), torch.random.fork_rng(devices=[]):
        for candidate in candidates:
            torch.manual_seed(seed)
            network = create_network(rows, tuning_batch, candidate)
            compute_loss = partial(_compute_validation_loss, network, validation_batch)
            early_stopping = EarlyStopping(network, compute_loss, MAX_STALLED_EPOCHS, on_epoch_end=lambda _: None)
            _train_network(network, tuning_batch, MAX_EPOCHS, early_stopping)
            runs.append((min(early_stopping.losses), int(np.argmin(early_stopping.losses)), candidate))
        _, epoch_count, candidate = min(runs)
        torch.manual_seed(seed)
        network = create_network(rows, batch, candidate)
        _train_network(network, batch, epoch_count)
    return network


@torch.no_grad()
def _compute_validation_loss(network: ConceptNetwork, batch: Batch) -> float:
    """Sum the class loss with no intervention, that with all of them, and the concept loss: what the study reports."""
    encoding = network.encode_batch(batch)
    class_losses = (
        compute_class_loss(network.compute_logits(batch, encoding, interventions), batch.labels)
        for interventions in (None, batch.annotations)
    )
    return float(sum(class_losses) + encoding.concept_loss)


def _train_network(
    network: ConceptNetwork, batch: Batch, epoch_count: int, early_stopping: EarlyStopping | None = None
) -> None:
    embedding_weights = [parameter for parameter in network.embedding_layers.parameters() if parameter.ndim == 2]
    other_parameters = [parameter for parameter in network.parameters() if parameter not in set(embedding_weights)]
    embedding_rate = min(EMBEDDING_LEARNING_RATE_SCALE / network.embedding_dim, network.learning_rate)
    decay_per_step = min(WEIGHT_DECAY_SCALE * network.embedding_dim / len(batch), MAX_WEIGHT_DECAY_PER_STEP)
    parameter_groups = [
        {"params": embedding_weights, "lr": embedding_rate, "weight_decay": decay_per_step / embedding_rate},
        {"params": other_parameters, "lr": network.learning_rate, "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(parameter_groups, fused=True)
    batch_count = math.ceil(len(batch) / BATCH_SIZE)
    pass_count = math.ceil(MIN_STEPS_PER_EPOCH / batch_count)  # over the rows, in one epoch
    lr_scheduler = torch.optim.lr_scheduler.ExponentialLR(
        optimizer, LEARNING_RATE_DECAY ** (1 / (batch_count * pass_count))
    )

    def iter_epoch_batches(epoch: int) -> Iterator[Tensor]:
        for _ in range(pass_count):
            yield from torch.randperm(len(batch)).tensor_split(batch_count)

    def compute_gradients(indices: Tensor) -> None:
        network.compute_loss(batch[indices]).backward()

    run_training_loop(optimizer, lr_scheduler, iter_epoch_batches, compute_gradients, epoch_count, early_stopping)


def _convert_to_tensor(values: FloatArray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)
