"""`study baselines` on the five data sets, with each method's paired difference from the better of our two heads."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.common import Row
from benchmarks.datasets import read_dataset
from clearcbm.experiments.baselines import run_experiment
from clearcbm.experiments.repeats import Experiment, Measurement, summarize_measurements
from clearcbm.models.options import FitOptions
from clearcbm.training.preparation import prepare_dataset

IMAGE_SIZES = {"breast": 224, "skincon": None, "milk, graded": 154, "wbcatt": 154, "cub100": None}
REPEAT_COUNT = 5
OWN_METHODS = ["default", "residual"]
COMPARED_METRICS = ("top1", "top1_intervened_100")
# {column of the study: (heading, format)}
COLUMNS = {
    "top1": ("Top-1", ".1%"),
    "top1_intervened_100": ("All intervened on", ".1%"),
    "balanced_accuracy": ("Balanced accuracy", ".1%"),
    "concept_macro_f1": ("Concept F1", ".1%"),
    "set_size": ("Set size", ".2f"),
    "leakage": ("Leakage", "z.1%"),
    "cpu_seconds": ("CPU seconds", ".1f"),
}


def benchmark_baselines(scratch_directory: Path) -> Iterator[Row]:
    yield "Data", "Method", *(heading for heading, _ in COLUMNS.values())
    for name, image_size in IMAGE_SIZES.items():
        options = FitOptions(image_size=image_size)
        experiment = Experiment(prepare_dataset(read_dataset(name), options), options, REPEAT_COUNT)
        yield from format_rows(name, list(run_experiment(experiment)), experiment.test_train_ratio)


def format_rows(name: str, measurements: list[Measurement], test_train_ratio: float) -> Iterator[Row]:
    """Yield each method's means. `COMPARED_METRICS` also have the paired difference from the better of our heads."""
    frame = pd.DataFrame(measurements)
    for metric in COMPARED_METRICS:
        own_values = frame.pivot(index="repeat", columns="method", values=metric)[OWN_METHODS]
        frame[f"{metric}_gap"] = frame[metric] - frame["repeat"].map(own_values[own_values.mean().idxmax()])
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    for row in summarize_measurements(records, ["method"], test_train_ratio):
        yield name, row["method"], *(format_cell(row, column) for column in COLUMNS)


def format_cell(row: Measurement, column: str) -> str:
    if row[column] is None:
        return ""
    text = format(row[column], COLUMNS[column][1]).removesuffix("%")
    if margin := row.get(f"{column}_gap_ci"):
        text += f" ({100 * row[f'{column}_gap']:+z.1f} ± {100 * margin:.1f})"
    return text
