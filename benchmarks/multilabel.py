"""Several labels for a case: accuracy and time against one model for each label, scale, and the guarantees."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import clearcbm as cc
from benchmarks.common import CLEARCBM, Cost, Row, format_means, time_command
from benchmarks.datasets import DATA_DIRECTORY, TABLE_EMBEDDING_DIM
from clearcbm.utils.arrays import BoolArray, FloatArray, iter_slices

APPENDIX_DIRECTORY = DATA_DIRECTORY / "appendix"
# {column: the value that means yes}
APPENDIX_LABELS = {"label": "appendicitis", "_management": "surgical", "_severity": "complicated"}
SEED_COUNT = 5
# Of the 14 synthetic labels, from 20% to 0.5%.
PREVALENCES = np.geomspace(0.2, 0.005, 14)
LABEL_NAMES = [f"finding_{letter}" for letter in "abcdefghijklmn"]
CONCEPT_COUNT = 20
SIMULATION_COUNT = 30


def benchmark_appendix_labels(scratch_directory: Path) -> Iterator[Row]:
    """Compare one model for appendix's three outcomes with a model for each, cross-validated by patient."""
    table = _write_appendix_table(scratch_directory)
    label_items = [f"{column}={value}" for column, value in APPENDIX_LABELS.items()]
    concepts = cc.read_table(table, root=APPENDIX_DIRECTORY, case="group").schema.names

    def evaluate_fit(seed: int, **table_options: Any) -> Any:
        dataset = cc.read_table(table, root=APPENDIX_DIRECTORY, case="group", concepts=concepts, **table_options)
        return cc.ConceptBottleneck(folds=5, seed=seed, image_size=224).fit(dataset).evaluation

    joint_aurocs, single_aurocs = np.empty((2, SEED_COUNT, len(APPENDIX_LABELS)))
    for seed in range(SEED_COUNT):
        targets = evaluate_fit(seed, label=label_items, task="multilabel")["targets"]
        joint_aurocs[seed] = [target["auroc"] for target in targets.values()]
        single_aurocs[seed] = [evaluate_fit(seed, label=column)["auroc"] for column in APPENDIX_LABELS]
    yield "AUROC", *APPENDIX_LABELS.values()
    yield "One model", *format_means(joint_aurocs, 3)
    yield "A model for each", *format_means(single_aurocs, 3)
    yield "Difference", *format_means(joint_aurocs - single_aurocs, 3)


def benchmark_multilabel_fits(scratch_directory: Path) -> Iterator[Row]:
    """Time warm fits of appendix's three outcomes, and a fit of 100,000 synthetic cases with 14 labels."""
    yield "Fit", "One model", "A model for each label"
    concepts = ",".join(cc.read_table(APPENDIX_DIRECTORY / "cases.csv").schema.names)
    labels = ",".join(f"{column}={value}" for column, value in APPENDIX_LABELS.items())
    tables = {
        "its split": [APPENDIX_DIRECTORY / "cases.csv"],
        "5 folds": [_write_appendix_table(scratch_directory), "--folds", 5],
    }
    for title, arguments in tables.items():
        command = [
            *CLEARCBM,
            "fit",
            *arguments,
            "--root",
            APPENDIX_DIRECTORY,
            "--case",
            "group",
            "--concepts",
            concepts,
        ]
        command += ["--image-size", 224, "--out", scratch_directory / "model"]
        time_command(*command)  # fills the cache
        joint_cost = time_command(*command, "--task", "multilabel", "--label", labels, repeats=3)
        seconds = sum(time_command(*command, "--label", column, repeats=3).seconds for column in APPENDIX_LABELS)
        yield f"appendix, {title}", str(joint_cost), str(Cost(seconds))
    table, features = write_multilabel_table(scratch_directory, 100_000)
    options = ["--task", "multilabel", "--label", ",".join(LABEL_NAMES), "--positive", ",".join(LABEL_NAMES[:4])]
    cost = time_command(*CLEARCBM, "fit", table, "--features", features, *options, "--out", scratch_directory / "large")
    yield f"100,000 cases, 14 labels, {CONCEPT_COUNT} concepts, {TABLE_EMBEDDING_DIM} features", str(cost), ""


def benchmark_multilabel_guarantees(scratch_directory: Path) -> Iterator[Row]:
    """Fit on samples of 6,000 synthetic cases, and measure each model's coverage and sensitivity on 50,000 others."""
    label_indices = [0, 5, 9]
    names = [LABEL_NAMES[index] for index in label_indices]
    _, population_features, population_labels = draw_multilabel_cases(50_000, seed=SIMULATION_COUNT, embedding_dim=32)
    truth = population_labels[:, label_indices]
    results = []
    for seed in range(SIMULATION_COUNT):
        frame, features, _ = draw_multilabel_cases(6000, seed, embedding_dim=32)
        concepts = [name for name in frame if name.startswith("concept")]
        dataset = cc.read_table(frame, features=features, label=names, concepts=concepts, task="multilabel")
        model = cc.ConceptBottleneck(positive=names, sensitivity=0.9, seed=seed).fit(dataset).calibrated_model
        batch = model.predict(population_features)
        is_covered = np.take_along_axis(batch.sets, truth[:, :, None].astype(int), axis=2)[:, :, 0]
        sensitivities = [target.refer[truth[:, index]].mean() for index, target in enumerate(batch.targets)]
        case_results = [is_covered.all(axis=1).mean(), batch.refer[truth.any(axis=1)].mean()]
        results.append([*is_covered.mean(axis=0), case_results[0], *sensitivities, case_results[1]])
    percentages = 100 * np.array(results)
    titles = [*(f"Prevalence {prevalence:.1%}" for prevalence in truth.mean(axis=0)), "The case"]
    yield "", *titles
    for title, values in zip(("Coverage", "Sensitivity"), np.split(percentages, 2, axis=1), strict=True):
        yield f"{title}, mean", *format_means(values, 1)
        yield f"{title}, worst sample", *(f"{value:.1f}" for value in values.min(axis=0))


def draw_multilabel_cases(row_count: int, seed: int, embedding_dim: int) -> tuple[pd.DataFrame, FloatArray, BoolArray]:
    """Return a table, its features and its true labels. A fifth of the label cells are unknown, and 90% of concepts."""
    parameter_rng, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    weights = parameter_rng.exponential(size=(CONCEPT_COUNT, len(PREVALENCES)))
    weights *= parameter_rng.random(weights.shape) < 0.25
    mixing_matrix = parameter_rng.normal(size=(CONCEPT_COUNT, embedding_dim)).astype(np.float32)

    def draw_liabilities(concepts: BoolArray, generator: np.random.Generator) -> FloatArray:
        return 2 * concepts @ weights + generator.logistic(size=(len(concepts), len(PREVALENCES)))

    reference = draw_liabilities(parameter_rng.random((50_000, CONCEPT_COUNT)) < 0.2, parameter_rng)
    thresholds = np.quantile(reference, 1 - PREVALENCES, axis=0).diagonal()
    concepts = rng.random((row_count, CONCEPT_COUNT)) < 0.2
    labels = draw_liabilities(concepts, rng) > thresholds
    features = np.empty((row_count, embedding_dim), np.float16)
    for block in iter_slices(row_count, 20_000):
        noise = rng.standard_normal((len(concepts[block]), embedding_dim), np.float32)
        features[block] = concepts[block] @ mixing_matrix + 0.25 * embedding_dim**0.5 * noise
    label_frame = pd.DataFrame(labels, columns=LABEL_NAMES).astype("Int8").mask(rng.random(labels.shape) < 0.2)
    annotations = pd.DataFrame(concepts).add_prefix("concept").astype("Int8")
    annotations[rng.random(row_count) > 0.1] = pd.NA
    return (
        pd.concat([pd.DataFrame({"image": np.arange(row_count)}), label_frame, annotations], axis=1),
        features,
        labels,
    )


def write_multilabel_table(directory: Path, row_count: int) -> tuple[Path, Path]:
    frame, features, _ = draw_multilabel_cases(row_count, 0, TABLE_EMBEDDING_DIM)
    frame.to_csv(directory / "labels.csv", index=False)
    np.save(directory / "labels.npy", features)
    return directory / "labels.csv", directory / "labels.npy"


def _write_appendix_table(directory: Path) -> Path:
    """Write appendix's table with every row marked train, so that folds score every patient."""
    frame = pd.read_csv(APPENDIX_DIRECTORY / "cases.csv", dtype=str).assign(split="train")
    frame.to_csv(directory / "appendix.csv", index=False)
    return directory / "appendix.csv"
