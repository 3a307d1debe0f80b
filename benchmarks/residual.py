"""The pure bottleneck, the linear probe and the residual, as means over new splits of the real data sets."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.common import Row
from benchmarks.datasets import read_dataset
from benchmarks.interventions import SPLIT_COUNTS
from clearcbm.data.rows import Rows
from clearcbm.experiments.repeats import Trial, resample_split
from clearcbm.metrics.evaluation import evaluate_model
from clearcbm.metrics.schema import EvaluationMetrics
from clearcbm.models.options import FitOptions
from clearcbm.training.calibration import calibrate_model
from clearcbm.training.preparation import EmbeddedDataset, prepare_dataset

DATASET_NAMES = ("milk, graded", "skincon", "breast", "cub100", "wbcatt")
IMAGE_SIZES = {"milk, graded": 154, "wbcatt": 154}  # those that a default fit selects


def benchmark_residual(scratch_directory: Path) -> Iterator[Row]:
    yield "Data", "Measure", "Result"
    for name in DATASET_NAMES:
        embedded = prepare_dataset(read_dataset(name), FitOptions(image_size=IMAGE_SIZES.get(name)))
        splits = [measure_split(embedded, seed) for seed in range(SPLIT_COUNTS[name])]
        for title in splits[0]:
            means = np.mean([measures[title] for measures in splits], axis=0)
            yield name, title, ", ".join(f"{mean:.2f}" for mean in means)


def measure_split(embedded: EmbeddedDataset, seed: int) -> dict[str, list[float]]:
    """Measure the default model and one with a residual, on the split that `seed` draws."""
    trial = Trial(resample_split(embedded, seed), FitOptions(seed=seed))
    residual_model = trial.first_stage.train_head(replace(trial.options, residual=True))
    measures = collect_measures(
        evaluate_model(trial.train_model("weighted"), trial.test_rows),
        evaluate_model(calibrate_model(residual_model, trial.val_rows), trial.test_rows),
    )
    explained_fraction = compute_explained_fraction(trial.first_stage.attach_residuals(residual_model))
    return measures | {"Residual: variance that the scores explain": [100 * explained_fraction]}


def compute_explained_fraction(rows: Rows) -> float:
    """Compute the adjusted R-squared of an unconstrained regression of `rows.residuals` on the concept scores."""
    residuals = rows.residuals
    if residuals is None or not residuals.any():
        return 0
    inputs = np.column_stack([rows.scores, np.ones(len(rows))])
    errors = residuals - inputs @ np.linalg.lstsq(inputs, residuals)[0]
    adjustment = (len(rows) - 1) / (len(rows) - inputs.shape[1])
    return float(1 - adjustment * errors.var(axis=0).sum() / residuals.var(axis=0).sum())


def collect_measures(default: EvaluationMetrics, residual: EvaluationMetrics) -> dict[str, list[float]]:
    """Return {title: values} for one split. All but the set sizes are percentages."""
    attribution = residual["residual"]
    fractions = {
        "Top-1: default, probe, residual": [default["top1"], default["probe_top1"], residual["top1"]],
        "Balanced accuracy: default, probe, residual": [
            default["balanced_accuracy"],
            default["probe_balanced_accuracy"],
            residual["balanced_accuracy"],
        ],
        "Coverage: default, residual": [default["coverage"], residual["coverage"]],
        "Residual: top-1 with 0 to 100% interventions": [point["top1"] for point in residual["corrections"]],
        "Residual: fits that use it, part of the margin, changed classes": [
            attribution["decision_fraction"] > 0,
            attribution["decision_fraction"],
            attribution["changed"],
        ],
        "Default: fits that report a loss": [bool(default["unseparated_classes"])],
    }
    set_sizes = {"Set size: default, residual": [metrics["set_size"] or 0 for metrics in (default, residual)]}
    return {title: [100 * value for value in values] for title, values in fractions.items()} | set_sizes
