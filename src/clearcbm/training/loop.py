"""The gradient descent loop, shared by training on frozen embeddings and by fine-tuning."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Batch = TypeVar("Batch")


@dataclass
class EarlyStopping:
    """The validation losses of a run, and the state of `module` at the lowest one.

    `losses[k]` is the loss after epoch k, and `losses[0]` is that of the initial weights. To resume a run, restore
    `losses` and `best_state` from a checkpoint that `on_epoch_end` saved.
    """

    module: nn.Module
    compute_loss: Callable[[], float]
    max_stalled_epochs: int
    on_epoch_end: Callable[["EarlyStopping"], None]
    losses: list[float] = field(default_factory=list)
    best_state: dict[str, Tensor] = field(default_factory=dict)

    def record_epoch(self) -> None:
        self.losses.append(self.compute_loss())
        if self.losses[-1] == min(self.losses):
            self.best_state = {name: value.cpu().clone() for name, value in self.module.state_dict().items()}
        self.on_epoch_end(self)

    def should_stop(self) -> bool:
        """Return whether the last `max_stalled_epochs` epochs failed to improve on the best epoch before them.

        The initial loss is left out, because the first epochs of fine-tuning are often worse than it.
        """
        epoch_losses = self.losses[1:]
        return bool(epoch_losses) and len(epoch_losses) - 1 - int(np.argmin(epoch_losses)) >= self.max_stalled_epochs


def run_training_loop(
    optimizer: Optimizer,
    lr_scheduler: LRScheduler,
    iter_epoch_batches: Callable[[int], Iterable[Batch]],
    compute_gradients: Callable[[Batch], None],
    epoch_count: int,
    early_stopping: EarlyStopping | None = None,
) -> None:
    """Take one step of `optimizer` and `lr_scheduler` for each batch of epochs 1 to `epoch_count`.

    `iter_epoch_batches(epoch)` yields the batches of an epoch, and `compute_gradients(batch)` sets the parameters'
    `grad`. With `early_stopping`, training resumes after its last recorded epoch and ends by restoring its best state,
    which can be the initial one.
    """
    if early_stopping and not early_stopping.losses:
        early_stopping.record_epoch()
    first_epoch = len(early_stopping.losses) if early_stopping else 1
    for epoch in range(first_epoch, epoch_count + 1):
        if early_stopping and early_stopping.should_stop():
            break
        for batch in iter_epoch_batches(epoch):
            optimizer.zero_grad()
            with torch.enable_grad():
                compute_gradients(batch)
            optimizer.step()
            lr_scheduler.step()
        if early_stopping:
            early_stopping.record_epoch()
    if early_stopping:
        early_stopping.module.load_state_dict(early_stopping.best_state)
