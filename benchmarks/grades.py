"""Ordered grades on lidc, cross-validated by patient, beside the same grades as unordered classes."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import cohen_kappa_score

import clearcbm as cc
from benchmarks.common import Row, format_means
from benchmarks.datasets import DATA_DIRECTORY

SEED_COUNT = 5
FOLD_COUNT = 5


def benchmark_grades(scratch_directory: Path) -> Iterator[Row]:
    yield "Task", "Quadratic kappa", "MAE", "Top-1", "Coverage", "Set size", "Sets with a gap", "Fits with one rule"
    dataset = cc.read_table(DATA_DIRECTORY / "lidc/cases.csv", ignore="split")
    for task in ("multiclass", "ordinal"):
        runs = [cross_validate_task(dataset, task, seed, scratch_directory / "p.parquet") for seed in range(SEED_COUNT)]
        metrics, has_single_rule = zip(*runs, strict=True)
        yield task, *format_means(np.array(metrics), decimals=3), f"{sum(has_single_rule)} of {SEED_COUNT}"


def cross_validate_task(dataset: cc.Dataset, task: str, seed: int, path: Path) -> tuple[list[float], bool]:
    """Return the metrics of the held-out records, in which each patient counts once, and whether there is one rule."""
    model = cc.ConceptBottleneck(task=task, folds=FOLD_COUNT, seed=seed).fit(dataset, predictions=path)
    assert model.evaluation is not None and dataset.groups is not None
    records = pd.read_parquet(path)
    weights = 1 / dataset.groups.value_counts[dataset.groups.codes]
    true_grades, predicted_grades = records.true_label.astype(int), records.nearest.astype(int)
    has_gap = [len(grades) > 0 and np.ptp(grades.astype(int)) >= len(grades) for grades in records.label_set]
    metrics = [
        cohen_kappa_score(true_grades, predicted_grades, weights="quadratic", sample_weight=weights),
        np.average(np.abs(true_grades - predicted_grades), weights=weights),
        *(model.evaluation[name] for name in ("top1", "coverage", "set_size")),
        np.average(has_gap, weights=weights),
    ]
    return metrics, model.calibrated_model.head.grade_scale is not None
