"""Fixed views: dermoscopy with and without the photograph on milk, and the guarantees when views are missing."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import clearcbm as cc
from benchmarks.common import Row, format_means
from benchmarks.datasets import DATA_DIRECTORY

SEED_COUNT = 3
FOLD_COUNT = 5
MILK_IMAGE_SIZE = 154
MILK_POSITIVE_CLASSES = ("AKIEC", "BCC", "MAL_OTH", "MEL", "SCCKA")
MILK_METRICS = ("top1", "balanced_accuracy", "auroc", "probe_top1", "coverage")

STUDY_COUNT = 20
STUDY_SIZE = 500
TEST_SIZE = 1000
CONCEPT_COUNT = 4
VIEW_NOISE = {"strong": 1.0, "weak": 5.0}
MIXING_MATRICES = np.random.default_rng(0).normal(size=(len(VIEW_NOISE), CONCEPT_COUNT, 16))
# The probability that a case has both views, only the strong one, and only the weak one.
STUDY_MIXES = {"5% lack each": (0.9, 0.05, 0.05), "a third have both": (0.34, 0.33, 0.33)}
USE_MIXES = {"both": (1, 0, 0), "strong only": (0, 1, 0), "weak only": (0, 0, 1)}


def benchmark_views(scratch_directory: Path) -> Iterator[Row]:
    yield "Views", "Residual", "Top-1", "Balanced accuracy", "AUROC", "Probe's top-1", "Coverage", "Set size"
    for residual in (False, True):
        for image, ignore in (("image", "split,photograph"), ("image,photograph", "split")):
            dataset = cc.read_table(DATA_DIRECTORY / "milk/pairs.csv", image=image, ignore=ignore)
            runs = []
            for seed in range(SEED_COUNT):
                model = cc.ConceptBottleneck(residual=residual, folds=FOLD_COUNT, image_size=MILK_IMAGE_SIZE, seed=seed)
                metrics = model.fit(dataset).evaluation
                assert metrics is not None
                runs.append([*(100 * metrics[name] for name in MILK_METRICS), metrics["set_size"]])
            yield image, "yes" if residual else "no", *format_means(np.array(runs))


def benchmark_views_in_use(scratch_directory: Path) -> Iterator[Row]:
    """Fit on complete pairs, and predict the test rows with one view, and with the two swapped."""
    yield "Views in use", "Top-1", "Coverage", "Sensitivity", "Specificity", "Set size", "Abstentions"
    table = DATA_DIRECTORY / "milk/pairs.csv"
    model = cc.ConceptBottleneck(residual=True, positive=MILK_POSITIVE_CLASSES, image_size=MILK_IMAGE_SIZE)
    model.fit(cc.read_table(table, image="image,photograph")).save(scratch_directory / "model")
    frame = pd.read_csv(table).query("split == 'test'")
    is_positive = frame["label"].isin(MILK_POSITIVE_CLASSES).to_numpy()
    frames = {
        "both": frame,
        "dermoscopy only": frame.assign(photograph=""),
        "photograph only": frame.assign(image=""),
        "swapped": frame.assign(image=frame["photograph"], photograph=frame["image"]),
    }
    for name, variant in frames.items():
        cases = model.predict(variant, root=table.parent)
        records = cases.to_frame()
        is_covered = [label in case.label_set for label, case in zip(frame["label"], cases, strict=True)]
        is_correct = records["nearest"].to_numpy() == frame["label"].to_numpy()
        rates = (is_correct, is_covered, records["refer"][is_positive], ~records["refer"][~is_positive])
        set_size = f"{records['label_set'].map(len).mean():.2f}"
        yield (
            name,
            *(f"{100 * np.mean(rate):.1f}" for rate in rates),
            set_size,
            f"{100 * records['abstain'].mean():.1f}",
        )


def benchmark_missing_views(scratch_directory: Path) -> Iterator[Row]:
    yield "Calibration", "Views in the study", "Views in use", "Coverage", "Sensitivity", "Set size"
    for folds in (None, FOLD_COUNT):
        for study_name, study_mix in STUDY_MIXES.items():
            results: dict[str, list[list[float]]] = {name: [] for name in USE_MIXES}
            for seed in range(STUDY_COUNT):
                rng = np.random.default_rng(seed)
                frame, features = draw_cases(STUDY_SIZE, study_mix, rng)
                model = cc.ConceptBottleneck(positive="positive", coverage="marginal", folds=folds, seed=seed)
                model.fit(cc.read_table(frame, image=list(VIEW_NOISE), features=features))
                for name, use_mix in USE_MIXES.items():
                    results[name].append(measure_guarantees(model, *draw_cases(TEST_SIZE, use_mix, rng)))
            for name, runs in results.items():
                yield "folds" if folds else "val rows", study_name, name, *format_means(np.array(runs))


def draw_cases(count: int, mix: tuple[float, ...], rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray]:
    """Draw a synthetic table, and one row of features for each of its images."""
    is_positive = rng.random(count) < 0.4
    concepts = rng.random((count, CONCEPT_COUNT)) < np.where(is_positive, 0.75, 0.25)[:, None]
    frame = pd.DataFrame(concepts.astype(int), columns=[f"sign{index}" for index in range(CONCEPT_COUNT)])
    frame["label"] = np.where(is_positive, "positive", "negative")
    view_mask = np.array([[True, True], [True, False], [False, True]])[rng.choice(3, count, p=mix)]
    for view, is_present in zip(VIEW_NOISE, view_mask.T, strict=True):
        frame[view] = np.where(is_present, [f"{view}-{index}.png" for index in range(count)], "")
    signals = (concepts @ MIXING_MATRICES).transpose(1, 0, 2)
    features = signals + np.array(list(VIEW_NOISE.values()))[:, None] * rng.normal(size=signals.shape)
    return frame, features[view_mask].astype(np.float32)


def measure_guarantees(model: cc.ConceptBottleneck, frame: pd.DataFrame, features: np.ndarray) -> list[float]:
    """Return the coverage and the sensitivity, in percent, and the mean set size."""
    pairs = list(zip(frame["label"], model.predict(frame, features=features), strict=True))
    return [
        100 * float(np.mean([label in case.label_set for label, case in pairs])),
        100 * float(np.mean([bool(case.refer) for label, case in pairs if label == "positive"])),
        float(np.mean([len(case.label_set) for _, case in pairs])),
    ]
