"""The effect of the backbone's input on accuracy: the image size, and the crop around a region."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

import clearcbm as cc
from benchmarks.common import Row, format_means
from benchmarks.datasets import DATA_DIRECTORY, draw_splits, read_dataset
from clearcbm.data.images.decoding import read_region
from clearcbm.data.images.geometry import Box
from clearcbm.data.rows import Rows
from clearcbm.data.splits import TRAIN, assign_folds
from clearcbm.encoders.backbone import DEFAULT_IMAGE_SIZE
from clearcbm.encoders.embedder import Embedder
from clearcbm.encoders.preprocessing import REGION_SCALE
from clearcbm.experiments.repeats import Trial, resample_split
from clearcbm.metrics.concepts import compute_aggregate_concept_metrics
from clearcbm.models.heads import Head, compute_probabilities
from clearcbm.models.options import FitOptions
from clearcbm.training.pipeline import train_model
from clearcbm.training.preparation import EmbeddedDataset, prepare_dataset
from clearcbm.utils.arrays import FloatArray

RESOLUTION_SPLIT_COUNTS = {"wbcatt": 8, "milk": 30, "milk, graded": 30, "breast": 2}
BREAST_TABLE = DATA_DIRECTORY / "breast/cases.csv"
REGION_SPLIT_COUNT = 20
FOLD_COUNT = 5
FOLD_REPEATS = 5


def benchmark_resolution_search(scratch_directory: Path) -> Iterator[Row]:
    """Compare the image size that the default fit selects with a fixed `DEFAULT_IMAGE_SIZE`, on test rows."""
    suffixes = ("at 224", "changes by", "in the smaller fits by")
    yield "Data", "Sizes chosen", *(f"{metric} {suffix}" for suffix in suffixes for metric in ("Top-1", "Macro-F1"))
    for name, split_count in RESOLUTION_SPLIT_COUNTS.items():
        dataset = read_dataset(name)
        results = [
            [fit_at_image_size(draw_splits(dataset, seed), seed, size) for size in (None, DEFAULT_IMAGE_SIZE)]
            for seed in range(split_count)
        ]
        searched, fixed = np.array(results).transpose(1, 0, 2)
        size_counts = ", ".join(f"{size:.0f} in {count}" for size, count in Counter(searched[:, 0]).most_common())
        differences = (searched - fixed)[:, 1:]
        downscaled_differences = differences[searched[:, 0] < DEFAULT_IMAGE_SIZE]
        yield (
            name,
            size_counts,
            *(f"{mean:.2f}" for mean in fixed[:, 1:].mean(axis=0)),
            *format_means(differences),
            *(format_means(downscaled_differences) if len(downscaled_differences) > 1 else ("", "")),
        )


def fit_at_image_size(dataset: cc.Dataset, seed: int, image_size: int | None) -> list[float]:
    """Return the image size of the fitted model, then its top-1 accuracy and concept macro-F1 in percent."""
    model = cc.ConceptBottleneck(image_size=image_size, seed=seed).fit(dataset)
    metrics = model.evaluation
    return [model.calibrated_model.backbone.image_size, 100 * metrics["top1"], 100 * metrics["concept_macro_f1"]]


def benchmark_regions(scratch_directory: Path) -> Iterator[Row]:
    """Measure the gain from cropping to the region on breast ultrasound, and compare the candidate crops."""
    yield "Rows", "Input", "AUROC", "Concept macro-F1", "Top-1"
    uncropped = prepare_dataset(cc.read_table(BREAST_TABLE), FitOptions())
    cropped = prepare_dataset(cc.read_table(BREAST_TABLE, region="_mask"), FitOptions())
    for name, embeddings in iter_crop_embeddings(uncropped, cropped):
        means = evaluate_on_folds(replace(uncropped.select_rows(TRAIN), inputs=embeddings))
        yield "Folds of train", name, *(f"{mean:.1f}" for mean in means)
    uncropped_metrics = evaluate_on_splits(uncropped)
    cropped_metrics = evaluate_on_splits(cropped)
    gains = cropped_metrics - uncropped_metrics
    title = f"{REGION_SPLIT_COUNT} splits"
    yield title, "Whole image", *(f"{mean:.1f}" for mean in uncropped_metrics.mean(axis=0))
    yield title, "`--region _mask`", *(f"{mean:.1f}" for mean in cropped_metrics.mean(axis=0))
    yield title, "Gain", *format_means(gains, decimals=1)
    yield title, "Splits that gain", *map(str, (gains > 0).sum(axis=0))


def iter_crop_embeddings(uncropped: EmbeddedDataset, cropped: EmbeddedDataset) -> Iterator[tuple[str, FloatArray]]:
    """Yield the title of each candidate crop, and its embeddings of the training rows."""
    uncropped_embeddings = uncropped.select_rows(TRAIN).inputs
    rows = cropped.select_rows(TRAIN)
    yield "Whole image", uncropped_embeddings
    yield "Square of 1.5, as `--region` cuts it", rows.inputs
    yield "Square of 1.5 and the whole image, joined", np.hstack([rows.inputs, uncropped_embeddings])
    window_functions: dict[str, Callable[[Box, Image.Image], Box]] = {
        "Square of 1.2": lambda box, _: box.expand_to_square(1.2),
        "Square of 2": lambda box, _: box.expand_to_square(2),
        "Square of 3": lambda box, _: box.expand_to_square(3),
        "Square of 1.5, moved inside the image": compute_unpadded_window,
        "Square of 1.5, but at least half of the image": compute_min_size_window,
        "Box of 1.5, stretched to a square": compute_rectangular_window,
    }
    embedder = Embedder(uncropped.backbone)
    sources = [cropped.dataset.images.sources[index] for index in rows.table_indices]
    lesions = [(Image.open(source.image).convert("RGB"), read_region(source).box) for source in sources]
    for title, compute_window in window_functions.items():
        crops = (image.crop(compute_window(box, image)) for image, box in lesions)
        yield title, np.stack([result.embedding for result in embedder(crops)])


def compute_unpadded_window(box: Box, image: Image.Image) -> Box:
    """Return the default square around `box`, translated and clipped to lie inside `image`."""
    width, height = np.minimum(box.expand_to_square(REGION_SCALE).size, image.size).tolist()
    left = min(max((box.left + box.right - width) // 2, 0), image.width - width)
    top = min(max((box.top + box.bottom - height) // 2, 0), image.height - height)
    return Box(left, top, left + width, top + height)


def compute_min_size_window(box: Box, image: Image.Image) -> Box:
    """Return a square of at least half the shorter side of `image`, which limits a small lesion's magnification."""
    return box.expand_to_square(max(REGION_SCALE, min(image.size) / 2 / max(box.size)))


def compute_rectangular_window(box: Box, image: Image.Image) -> Box:
    """Return `box` scaled by `REGION_SCALE` about its center, at its own aspect ratio."""
    x_margin, y_margin = (round(length * (REGION_SCALE - 1) / 2) for length in box.size)
    return Box(box.left - x_margin, box.top - y_margin, box.right + x_margin, box.bottom + y_margin)


def evaluate_on_folds(rows: Rows) -> FloatArray:
    """Return the metrics of the out-of-fold predictions for `rows`, averaged over `FOLD_REPEATS` fold assignments."""
    metrics = []
    for seed in range(FOLD_REPEATS):
        fold_indices = assign_folds(rows.groups, rows.strata, FOLD_COUNT, seed)
        scores = np.zeros(rows.annotations.shape)
        probabilities = np.zeros((len(rows), len(rows.classes)))
        for fold in range(FOLD_COUNT):
            is_held_out = fold_indices == fold
            model = train_model(rows[~is_held_out], FitOptions(seed=seed))
            scores[is_held_out] = model.predict_concepts(rows.inputs[is_held_out]).scores
            probabilities[is_held_out] = predict_probabilities(model.head, scores[is_held_out])
        metrics.append(compute_metrics(rows, scores, probabilities))
    return np.mean(metrics, axis=0)


def evaluate_on_splits(embedded: EmbeddedDataset) -> FloatArray:
    """Return the test metrics, with one row per split."""
    metrics = []
    for seed in range(REGION_SPLIT_COUNT):
        trial = Trial(resample_split(embedded, seed), FitOptions(seed=seed))
        probabilities = predict_probabilities(trial.train_model("weighted").head, trial.test_scores)
        metrics.append(compute_metrics(trial.test_rows, trial.test_scores, probabilities))
    return np.array(metrics)


def predict_probabilities(head: Head, scores: FloatArray) -> FloatArray:
    return compute_probabilities(head, head.compute_distances(scores))


def compute_metrics(rows: Rows, scores: FloatArray, probabilities: FloatArray) -> list[float]:
    """Return the AUROC for malignancy, the concept macro-F1 and the top-1 accuracy, in percent."""
    malignant_label = rows.classes.index("malignant")
    return [
        100 * roc_auc_score(rows.labels == malignant_label, probabilities[:, malignant_label]),
        100 * compute_aggregate_concept_metrics(rows.schema, scores, rows.annotations)["concept_macro_f1"],
        100 * np.mean(probabilities.argmax(axis=1) == rows.labels),
    ]
