"""Volumes: accuracy and cost on LIDC's nodules, and the cost of a whole synthetic scan."""

import csv
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import clearcbm as cc
from benchmarks.common import CLEARCBM, Row, time_command

RATINGS = ("subtlety", "sphericity", "margin", "lobulation", "spiculation", "texture", "calcified")
CONCEPTS = (*RATINGS, "diameter")
SEEDS = range(3)
SCAN_SHAPE = (400, 512, 512)
SCAN_REGION = "256 256 200"


def write_unsplit_table(directory: Path) -> Path:
    """Write LIDC's table with absolute paths and no split, so that every nodule is cross-validated."""
    root = Path(os.environ["CLEARCBM_DATA"], "lidc").absolute()
    with open(root / "cases.csv", newline="") as file:
        rows = [row | {"image": root / row["image"]} for row in csv.DictReader(file)]
    with open(path := directory / "lidc.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, ["image", "group", "_suspicious", *CONCEPTS], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def benchmark_lidc_accuracy(scratch_directory: Path) -> Iterator[Row]:
    yield "Concepts", "AUROC, mean of 3 seeds", "Lowest", "Highest"
    table = write_unsplit_table(scratch_directory)
    for name, concepts in (("Seven ratings", RATINGS), ("With the diameter", CONCEPTS)):
        dataset = cc.read_table(table, label="_suspicious", concepts=concepts)
        aurocs = [cc.ConceptBottleneck(folds=5, seed=seed).fit(dataset).evaluation.metrics["auroc"] for seed in SEEDS]
        yield name, *(f"{value:.3f}" for value in (np.mean(aurocs), min(aurocs), max(aurocs)))


def write_scans(directory: Path) -> dict[str, Path]:
    """Write one synthetic scan in several formats. Its noise makes it compress as badly as a real one."""
    scan = sitk.GetImageFromArray(np.random.default_rng(0).integers(-900, -800, SCAN_SHAPE, dtype=np.int16))
    scan.SetSpacing((0.7, 0.7, 1))
    paths = {suffix: directory / f"scan{suffix}" for suffix in (".nii", ".nii.gz", ".nrrd")}
    for path in paths.values():
        sitk.WriteImage(scan, str(path))
    (series := directory / "series").mkdir()
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for index in range(scan.GetDepth()):
        image = scan[:, :, index]
        tags = {"0008|0060": "CT", "0020|000e": "1.2.3", "0020|0032": f"0\\0\\{index}", "0020|0037": r"1\0\0\0\1\0"}
        for tag, value in tags.items():
            image.SetMetaData(tag, value)
        writer.SetFileName(str(series / f"{index}.dcm"))
        writer.Execute(image)
    return paths | {"DICOM series": series}


def benchmark_volume_costs(scratch_directory: Path) -> Iterator[Row]:
    yield "Command", "Time and peak memory"
    table = write_unsplit_table(scratch_directory)
    cache = scratch_directory / "cache"
    model = scratch_directory / "model"
    fit = (*CLEARCBM, "fit", table, "--label", "_suspicious", "--concepts", ",".join(CONCEPTS), "--folds", 5)
    yield "`fit`, 713 nodules, empty cache", str(time_command(*fit, "--out", model, cache=cache))
    for name, path in write_scans(scratch_directory).items():
        cost = time_command(*CLEARCBM, "predict", model, path, "--region", SCAN_REGION, cache=cache)
        yield f"`predict`, 512 x 512 x 400, {name}", str(cost)
