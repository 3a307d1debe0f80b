"""Fig. 3 of the CLPC paper: top-1 accuracy against the fraction of corrupted concept scores."""

from collections.abc import Iterator

import numpy as np

from clearcbm.experiments.repeats import Experiment, Measurement, Study, Trial, plot_curves
from clearcbm.metrics.classification import compute_top1
from clearcbm.models.head_registry import HEADS, list_unrestricted_heads
from clearcbm.reporting.plotting import Plot
from clearcbm.training.heads.weighted import add_noise
from clearcbm.utils.progress import track_progress

NOISE_LEVELS = tuple(percent / 100 for percent in range(0, 55, 5))


def run_experiment(experiment: Experiment) -> Iterator[Measurement]:
    """Train the heads once, then evaluate all of them on the same new noise sample in each repeat."""
    trial = Trial(experiment.embedded_dataset, experiment.options)
    rows = trial.test_rows
    rng = np.random.default_rng(experiment.options.seed)
    heads = {HEADS[name].title: trial.train_head(name) for name in list_unrestricted_heads()}
    for repeat in track_progress(range(experiment.repeat_count), "Repeats", unit="repeat"):
        for noise_level in NOISE_LEVELS:
            noisy_inputs = trial.append_covariates(add_noise(trial.test_scores, noise_level, rng))
            for head_label, head in heads.items():
                accuracy = compute_top1(head.compute_distances(noisy_inputs), rows.labels, rows.groups)
                yield {"head": head_label, "noise": noise_level, "repeat": repeat, "top1": accuracy}


def plot_results(experiment: Experiment, rows: list[Measurement]) -> dict[str, Plot]:
    plot = Plot(5.5, 3.8)
    axes = plot.add_subplot()
    plot_curves(axes, rows, "head", "noise", "top1", x_scale=100)
    axes.set(xlabel="Concept scores corrupted (%)", ylabel="Top-1 (%)")
    return {"noise": plot}


STUDY = Study(("head", "noise"), run_experiment, plot_results, resamples_split=False, default_repeat_count=100)
