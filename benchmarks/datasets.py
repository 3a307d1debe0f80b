"""The benchmarks' inputs: the real data sets in CLEARCBM_DATA, and synthetic tables, cohorts and images."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

import clearcbm as cc
from clearcbm.data.splits import assign_splits
from clearcbm.models.options import FitOptions
from clearcbm.training.preparation import EmbeddedDataset, prepare_dataset
from clearcbm.utils.arrays import IntArray, iter_slices

DATA_DIRECTORY = Path(os.environ["CLEARCBM_DATA"])
WBCATT_TABLE = DATA_DIRECTORY / "wbcatt/cases.csv"
FEATURE_DATASETS = ("cub100", "skincon")  # these have embeddings instead of images
TABLE_EMBEDDING_DIM = 768

COHORT_PREVALENCE = 0.3
COHORT_CONCEPT_COUNT = 6
COHORT_EMBEDDING_DIM = 48
COHORT_MIXING_MATRIX = np.random.default_rng(0).normal(size=(COHORT_CONCEPT_COUNT, COHORT_EMBEDDING_DIM))


class Signal(NamedTuple):
    """The effect sizes of a synthetic cohort."""

    concept_gap: float  # a concept's frequency in the positive class minus that in the negative class
    concept_scale: float  # the scale of the concepts in the embeddings, whose noise has a standard deviation of 1
    age_gap: float | None = None  # in years; None for a cohort without covariates


SIGNALS = {
    "none": Signal(0, 0),
    "weak": Signal(0.2, 0.25),
    "strong": Signal(0.45, 0.5, age_gap=8),
}


def read_dataset(name: str, covariates: str = "", row_count: int | None = None, seed: int = 0) -> cc.Dataset:
    """Read the real data set `name`. For a data set of images, `row_count` draws a random sample of its rows.

    "milk" binarizes its graded scores at 0.4, and "milk, graded" keeps them.
    """
    directory = DATA_DIRECTORY / name.partition(",")[0]
    if name in FEATURE_DATASETS:
        ignored_columns = ["skin_type"] if name == "skincon" else []
        return cc.read_table(directory / "cases.csv", features=directory / "features.npy", ignore=ignored_columns)
    frame = pd.read_csv(directory / "cases.csv", keep_default_na=False)
    if row_count:
        frame = frame.sample(row_count, random_state=seed).sort_index()
    if name == "milk":
        score_columns = [column for column in frame.columns[3:] if not column.startswith("_")]
        frame[score_columns] = (frame[score_columns] >= 0.4).astype(int)
    return cc.read_table(frame, root=directory, given=covariates)


def read_wbcatt_frame() -> pd.DataFrame:
    """Read wbcatt's table with absolute image paths, so that a subset can be saved in any directory."""
    frame = pd.read_csv(WBCATT_TABLE)
    return frame.assign(image=[WBCATT_TABLE.absolute().parent / image for image in frame.image])


@cache
def fit_wbcatt() -> tuple[cc.Dataset, cc.ConceptBottleneck]:
    """Return wbcatt and its default model. The fit uses the user's cache, so only the first run embeds the images."""
    dataset = cc.read_table(WBCATT_TABLE)
    return dataset, cc.ConceptBottleneck().fit(dataset)


def attach_embeddings(dataset: cc.Dataset) -> cc.Dataset:
    """Return `dataset` with its embeddings as features, so that repeated fits do not read the images again."""
    return replace(dataset, features=prepare_dataset(dataset, FitOptions()).embeddings.vectors)


def draw_splits(dataset: cc.Dataset, seed: int, fractions: tuple[float, float, float] = (0.6, 0.2, 0.2)) -> cc.Dataset:
    """Return `dataset` with new train, val and test splits of `fractions`, stratified by class."""
    return replace(dataset, splits=assign_splits(np.arange(len(dataset)), dataset.labels, fractions, seed))


def merge_splits(embedded: EmbeddedDataset, source_split: int, target_split: int) -> EmbeddedDataset:
    """Return `embedded` with the rows of `source_split` moved to `target_split`."""
    splits: IntArray = np.where(embedded.plan.splits == source_split, target_split, embedded.plan.splits)
    return replace(embedded, plan=replace(embedded.plan, splits=splits))


def write_large_jpegs(directory: Path, count: int) -> list[Path]:
    """Write `count` 12-megapixel JPEGs: upscaled wbcatt images, with noise that gives them a photograph's file size."""
    noise = np.random.default_rng(0).normal(0, 4, (3000, 4000, 1)).astype(np.int16)
    paths = [directory / f"large-{index}.jpg" for index in range(count)]
    for path, source in zip(paths, fit_wbcatt()[0].paths, strict=False):
        pixels = np.asarray(Image.open(source).resize((4000, 3000), Image.Resampling.BILINEAR)) + noise
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return paths


def write_synthetic_table(
    directory: Path, row_count: int, class_count: int, concept_count: int, annotated_fraction: float = 0.1
) -> tuple[Path, Path]:
    """Write a table of binary concepts and its features to `directory`, and return both paths."""
    rng = np.random.default_rng(0)
    labels = np.arange(row_count) % class_count
    prototypes = rng.random((class_count, concept_count)) < 0.3
    mixing_matrix = rng.normal(size=(concept_count, TABLE_EMBEDDING_DIM)).astype(np.float32)
    concepts = prototypes[labels] ^ (rng.random((row_count, concept_count), dtype=np.float32) < 0.1)
    table_path = directory / f"{row_count}-{class_count}.csv"
    features_path = table_path.with_suffix(".npy")
    features = np.lib.format.open_memmap(features_path, "w+", np.float16, (row_count, TABLE_EMBEDDING_DIM))
    for block in iter_slices(row_count, 20_000):
        noise = rng.standard_normal((block.stop - block.start, TABLE_EMBEDDING_DIM), np.float32)
        features[block] = concepts[block] @ mixing_matrix + 8 * noise
    features.flush()
    annotations = pd.DataFrame(concepts.astype(np.int8)).add_prefix("concept").astype("Int8")
    annotations[rng.random(row_count) > annotated_fraction] = pd.NA
    frame = pd.concat([pd.DataFrame({"image": np.arange(row_count), "label": labels}), annotations], axis=1)
    frame.to_csv(table_path, index=False)
    return table_path, features_path


def draw_cohort(signal: Signal, patient_count: int, seed: int, max_images: int = 1) -> cc.Dataset:
    """Draw a two-class cohort of any size, on which a model's population performance can be measured.

    Each patient has 1 to `max_images` images, with one label, one set of concepts and correlated embeddings.
    """
    rng = np.random.default_rng(seed)
    is_positive = rng.random(patient_count) < COHORT_PREVALENCE
    concepts = rng.random((patient_count, COHORT_CONCEPT_COUNT)) < 0.25 + signal.concept_gap * is_positive[:, None]
    frame = pd.DataFrame(concepts.astype(int), columns=[f"sign_{name}" for name in "abcdef"])
    frame["label"] = np.where(is_positive, "malignant", "benign")
    frame["_site"] = rng.choice(["north", "south"], patient_count)
    frame["_age"] = rng.normal(55 + (signal.age_gap or 0) * is_positive, 10).round()
    patient_noise = 0.8 * rng.normal(size=(patient_count, COHORT_EMBEDDING_DIM))
    embeddings = signal.concept_scale * concepts @ COHORT_MIXING_MATRIX + patient_noise + 1
    patient_indices = np.repeat(np.arange(patient_count), rng.integers(1, max_images + 1, patient_count))
    if max_images > 1:
        frame["group"] = [f"patient-{seed}-{index}" for index in range(patient_count)]
    features = embeddings[patient_indices] + 0.6 * rng.normal(size=(len(patient_indices), COHORT_EMBEDDING_DIM))
    frame["_clinician"] = np.where(is_positive ^ (rng.random(patient_count) < 0.25), "malignant", "benign")
    covariates = "" if signal.age_gap is None else "_age"
    return cc.read_table(frame.iloc[patient_indices], features=features.astype(np.float32), given=covariates)
