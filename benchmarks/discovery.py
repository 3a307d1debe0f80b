"""Whether `discover` finds a concept that was hidden from the model, and whether naming it shrinks the residual."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import ImageDraw

import clearcbm as cc
from benchmarks.common import Row
from benchmarks.datasets import SIGNALS, draw_cohort, read_wbcatt_frame
from clearcbm.data.datasets.synthetic import COLORS, draw_lesion
from clearcbm.metrics.clinical import compute_auroc

SYNTHETIC_IMAGE_COUNT = 600
# The probability of each finding in the two synthetic classes. The ruler is a shortcut.
SYNTHETIC_FREQUENCIES = {
    "ragged_border": (0.3, 0.7),
    "dark_dots": (0.5, 0.5),
    "streaks": (0.1, 0.7),
    "ruler": (0.05, 0.4),
}
NAMED_ROW_COUNT = 150  # training rows that get an annotation of the hidden concept, at random
NULL_COHORT_COUNT = 40


def benchmark_discovery(scratch_directory: Path) -> Iterator[Row]:
    yield "Data", "Hidden", "Value", "Direction", "AUROC", "The residual's fraction", "Once it is named"
    wbcatt = read_wbcatt_frame()
    yield from measure_hidden_concepts("wbcatt", wbcatt, ["granule_colour"], 154)
    yield from measure_hidden_concepts("wbcatt", wbcatt, ["granule_colour", "granule_type", "granularity"], 154)
    synthetic = write_synthetic_images(scratch_directory)
    yield from measure_hidden_concepts("synthetic", synthetic, ["streaks", "ruler"], 112, measured_count=2)
    # The embeddings of these cohorts depend on the class only through the concepts.
    cohorts = [draw_cohort(SIGNALS["weak"], 600, seed, max_images=2) for seed in range(NULL_COHORT_COUNT)]
    false_count = sum(bool(cc.ConceptBottleneck().fit(cohort).discover(cohort).directions) for cohort in cohorts)
    yield "synthetic cohorts", "nothing", "", f"any in {false_count} of {NULL_COHORT_COUNT}", "", "", ""


def measure_hidden_concepts(
    title: str, frame: pd.DataFrame, hidden_names: list[str], image_size: int, measured_count: int = 1
) -> Iterator[Row]:
    """Yield the best direction for each value of the first `measured_count` hidden concepts, over the training rows."""
    model = cc.ConceptBottleneck(residual=True, image_size=image_size)
    hidden_frame = frame.drop(columns=hidden_names)
    directions = model.fit(hidden_frame).discover(hidden_frame).directions
    fraction = format_residual_fraction(model)
    is_training = np.isfinite(directions[0]["scores"])
    named_rows = frame[is_training].sample(NAMED_ROW_COUNT, random_state=0)
    for name in hidden_names[:measured_count]:
        hidden_frame[name] = named_rows[name]
        named_fraction = format_residual_fraction(model.fit(hidden_frame))
        for value in sorted(set(frame[name]) - {"no"}):
            has_value = (frame[name] == value).to_numpy()[is_training]
            aurocs = np.array([compute_auroc(direction["scores"][is_training], has_value) for direction in directions])
            aurocs = np.maximum(aurocs, 1 - aurocs)  # a direction has two ends
            rank = f"{aurocs.argmax() + 1} of {len(directions)}"
            yield (
                title,
                ", ".join(hidden_names),
                f"{name}={value}",
                rank,
                f"{aurocs.max():.2f}",
                fraction,
                named_fraction,
            )


def format_residual_fraction(model: cc.ConceptBottleneck) -> str:
    residual = model.calibrated_model.residual
    assert residual is not None
    return f"{residual.decision_fraction:.0%}"


def write_synthetic_images(directory: Path) -> pd.DataFrame:
    """Write lesion-like images of two classes with `SYNTHETIC_FREQUENCIES`, and return their table."""
    rng = np.random.default_rng(0)
    records = []
    for index in range(SYNTHETIC_IMAGE_COUNT):
        label = index % 2
        color = str(rng.choice(list(COLORS)))
        findings = {name for name, frequencies in SYNTHETIC_FREQUENCIES.items() if rng.random() < frequencies[label]}
        image = draw_lesion(color, findings, rng)
        if "ruler" in findings:
            for x in range(20, 200, 9):
                ImageDraw.Draw(image).line([(x, 204), (x, 218)], "black", width=2)
        image.save(path := directory / f"synthetic-{index}.jpg", quality=92)
        annotations = {name: "yes" if name in findings else "no" for name in SYNTHETIC_FREQUENCIES}
        records.append({"image": path, "label": ("mole-like", "melanoma-like")[label], "colour": color, **annotations})
    return pd.DataFrame(records)
