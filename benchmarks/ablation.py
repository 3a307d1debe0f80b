"""SANT-CBM's ablation with a fine-tuned backbone, on skin and blood images.

On a GPU it uses the full tables at 224 pixels. On a CPU that would take days, so it uses fewer rows and pixels.
"""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.common import Row, format_means
from benchmarks.datasets import draw_splits, read_dataset
from clearcbm.encoders.devices import choose_device
from clearcbm.experiments.labels import ABLATION_FRACTION, build_method_options, compute_trial_metrics
from clearcbm.experiments.repeats import Trial, withhold_annotations
from clearcbm.models.options import FitOptions
from clearcbm.training.preparation import prepare_dataset
from clearcbm.utils.arrays import FloatArray, normalize_rows

IMAGE_SIZE, ROW_COUNT, DRAW_COUNT = (84, 1100, 3) if choose_device("auto") == "cpu" else (224, None, 5)
SPLIT_FRACTIONS = (0.55, 0.05, 0.4)
METRIC_NAMES = ("top1", "concept_accuracy", "concept_macro_f1")
METHOD_TITLES = {"knn": "Neither", "sant, mixture only": "Mixture", "sant, structure only": "Structure", "sant": "Both"}
MIN_UNCHANGED_COSINE = 0.9999  # a lower mean cosine to the frozen embeddings shows that a run kept a trained epoch


def benchmark_ablation(scratch_directory: Path) -> Iterator[Row]:
    yield "Data", "Modules", "Top-1", "Concept accuracy", "Concept macro-F1", "Runs that kept a trained epoch"
    baseline_title, *titles = METHOD_TITLES.values()
    for name in ("milk", "wbcatt"):
        with (
            tempfile.TemporaryDirectory(dir=scratch_directory) as cache_directory,  # each run leaves its weights there
            mock.patch.dict(os.environ, CLEARCBM_CACHE=cache_directory),
        ):
            baseline, *variants = np.stack([measure_methods(name, seed) for seed in range(DRAW_COUNT)], axis=1)
        yield name, baseline_title, *format_means(baseline[:, :-1]), f"{baseline[:, -1].sum():.0f} of {DRAW_COUNT}"
        for title, results in zip(titles, variants, strict=True):
            gains = format_means((results - baseline)[:, :-1])
            yield name, f"{title}, less neither", *gains, f"{results[:, -1].sum():.0f} of {DRAW_COUNT}"


def measure_methods(name: str, seed: int) -> FloatArray:
    """Return one row per method: `METRIC_NAMES` in percent, then whether fine-tuning changed the backbone.

    The methods share their rows and batches.
    """
    options = FitOptions(image_size=IMAGE_SIZE, seed=seed)
    dataset = draw_splits(read_dataset(name, row_count=ROW_COUNT, seed=seed), seed, SPLIT_FRACTIONS)
    frozen = withhold_annotations(prepare_dataset(dataset, options), ABLATION_FRACTION, seed)
    frozen_vectors = normalize_rows(frozen.embeddings.vectors)
    results = []
    for method in METHOD_TITLES:
        method_options = replace(build_method_options(options, method, seed), finetune=True)
        finetuned = prepare_dataset(frozen.dataset, method_options)
        mean_cosine = (normalize_rows(finetuned.embeddings.vectors) * frozen_vectors).sum(axis=1).mean()
        metrics = compute_trial_metrics(Trial(finetuned, method_options))
        results.append([*(100 * metrics[metric] for metric in METRIC_NAMES), mean_cosine < MIN_UNCHANGED_COSINE])
    return np.array(results)
