"""The gradient loop and its early stopping, on a single parameter that increases by 1 at each step."""

import pytest
import torch

from clearcbm.training.loop import EarlyStopping, run_training_loop

pytestmark = pytest.mark.full
STEPS_PER_EPOCH = 2


def make_module():
    return torch.nn.ParameterDict({"step_count": torch.nn.Parameter(torch.zeros(()))})


def run_loop(module, epoch_count, early_stopping=None):
    """Return the epoch of each batch that was trained on."""
    optimizer = torch.optim.SGD(module.parameters(), lr=1)
    lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    batches = []

    def compute_gradients(batch):
        batches.append(batch)
        (-module["step_count"]).backward()

    run_training_loop(
        optimizer, lr_scheduler, lambda epoch: [epoch] * STEPS_PER_EPOCH, compute_gradients, epoch_count, early_stopping
    )
    assert lr_scheduler.last_epoch == len(batches)
    return batches


def make_early_stopping(module, losses, on_epoch_end=lambda early_stopping: None):
    return EarlyStopping(module, iter(losses).__next__, max_stalled_epochs=2, on_epoch_end=on_epoch_end)


def test_loop_takes_one_step_per_batch_even_under_no_grad():
    module = make_module()
    with torch.no_grad():
        assert run_loop(module, epoch_count=3) == [1, 1, 2, 2, 3, 3]
    assert module["step_count"].item() == 6


@pytest.mark.parametrize(
    ("losses", "best_epoch"),
    [([9, 5, 4, 6, 7], 2), ([1, 5, 4, 6, 7], 0), ([9, 8, 7, 6, 5, 4, 3], 6)],
    ids=["stalls", "initial weights are best", "improves until the last epoch"],
)
def test_early_stopping_restores_the_best_epoch(losses, best_epoch):
    module = make_module()
    recorded_losses = []
    early_stopping = make_early_stopping(module, losses, lambda state: recorded_losses.append(state.losses[-1]))
    assert run_loop(module, 6, early_stopping)[-1] == len(losses) - 1
    assert recorded_losses == losses
    assert module["step_count"].item() == best_epoch * STEPS_PER_EPOCH


@pytest.mark.parametrize(("recorded_losses", "expected_batches"), [([9, 5, 6], [3, 3]), ([9, 5, 6, 7], [])])
def test_loop_resumes_after_the_last_recorded_epoch(recorded_losses, expected_batches):
    module = make_module()
    early_stopping = make_early_stopping(module, [7])
    early_stopping.losses = list(recorded_losses)
    early_stopping.best_state = {"step_count": torch.tensor(42.0)}
    assert run_loop(module, 6, early_stopping) == expected_batches
    assert module["step_count"].item() == 42
