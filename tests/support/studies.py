"""Small synthetic models whose cases are several images, fixed views or volumes. Each is fitted once for a run."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pandas as pd
from support.volumes import make_volume, write_volume

import clearcbm as cc

VOLUME_COUNT = 40
CROP_GRID = {"size": (20, 16, 10), "spacing": (2, 2.5, 4)}  # a cube of 40 mm
VOLUME_GRID = {"size": (30, 20, 10), "spacing": (2, 2.5, 4)}  # 60 x 50 x 40 mm


@cache
def read_sorted_rows(table):
    """Return the demo's annotated rows with absolute paths, sorted so that neighbors mostly share a label."""
    frame = pd.read_csv(table, dtype=str).dropna().sort_values("label", kind="stable").drop(columns="group")
    return frame.assign(image=[str(table.parent / image) for image in frame.image]).reset_index(drop=True)


@cache
def fit_case_model(table, backbone):
    """Fit cases of two images, whose cells are on their first row."""
    frame = read_sorted_rows(table).copy()
    frame.loc[1::2, frame.columns != "image"] = None
    frame["patient"] = frame.index // 2
    return cc.ConceptBottleneck(backbone=backbone, confidence=0.8).fit(cc.read_table(frame, case="patient"))


@cache
def fit_view_model(table, backbone):
    """Fit the views `near` and `far`, of which `far` is missing in every fifth case."""
    frame = read_sorted_rows(table).rename(columns={"image": "near"})
    frame = frame[:-1:2].assign(far=frame.near[1::2].to_numpy())
    frame.loc[::5, "far"] = None
    return cc.ConceptBottleneck(backbone=backbone, confidence=0.8).fit(cc.read_table(frame, image="near,far"))


@cache
def fit_volume_model(directory, backbone):
    """Fit volumes with a lesion at their center, which also accept a region."""
    directory.mkdir()
    is_large = np.arange(VOLUME_COUNT) % 2 == 1
    paths = [
        write_volume(
            make_volume(**CROP_GRID, radius=4 + 6 * large + index / 40, seed=index), directory / f"{index}.nii"
        )
        for index, large in enumerate(is_large)
    ]
    frame = pd.DataFrame({"image": paths, "label": np.where(is_large, "malignant", "benign"), "large": is_large})
    model = cc.ConceptBottleneck(backbone=backbone, confidence=0.8).fit(cc.read_table(frame, concepts="large"))
    return SimpleNamespace(model=model, paths=paths)
