"""Synthetic cases of several images."""

import numpy as np
import pandas as pd

EMBEDDING_DIM = 16
FINDINGS = ("mass", "fluid")


def make_case_table(case_count=300, seed=0, has_count_shortcut=False, finding_size=4.0):
    """Return a table with one row for each image, and its features. A finding shows in one image of its case.

    `_shows_mass` marks that image for the finding `mass`.
    """
    rng = np.random.default_rng(seed)
    is_sick = rng.random(case_count) < 0.45
    has_finding = rng.random((case_count, len(FINDINGS))) < np.where(is_sick, 0.8, 0.15)[:, None]
    counts = rng.integers(1, 5, case_count) + has_count_shortcut * is_sick * rng.integers(0, 4, case_count)
    case_indices = np.repeat(np.arange(case_count), counts)
    features = rng.normal(size=(len(case_indices), EMBEDDING_DIM)) + 3
    frame = pd.DataFrame({"image": [f"{seed}-{index}.png" for index in range(len(case_indices))]})
    frame["study"] = [f"S{seed}-{index}" for index in case_indices]
    frame["label"] = np.where(is_sick, "sick", "well")[case_indices]
    for column, name in enumerate(FINDINGS):
        witnesses = (np.cumsum(counts) - counts + rng.integers(counts))[has_finding[:, column]]
        features[witnesses, column] += finding_size
        frame[name] = np.where(has_finding[:, column], "yes", "no")[case_indices]
        frame[f"_shows_{name}"] = np.isin(np.arange(len(frame)), witnesses)
    frame["_age"] = np.round(rng.normal(40 + 8 * is_sick, 10))[case_indices]
    return frame, features.astype(np.float32)
