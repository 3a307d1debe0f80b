"""A synthetic multilabel table: correlated labels, of which one is rare and one is often unknown."""

import numpy as np
import pandas as pd

LABELS = ["effusion", "mass", "hernia"]
CONCEPTS = ["blunting", "opacity", "round", "air", "wire"]
LABEL_WEIGHTS = np.array([[3.5, 1.5, 0, 0, 0], [0, 2, 3.5, 0, 0], [0, 0, 1, 4, 0]])
LABEL_INTERCEPTS = np.array([-2.5, -4.2, -5.6])  # prevalences of about 36%, 19% and 6%


def make_multilabel_table(row_count=600, seed=0, unknown_fraction=0.3, residual_weight=0.0):
    """Return a table, its features and the (rows, labels) true values. `mass` is unknown in `unknown_fraction`.

    `residual_weight` makes `effusion` depend on a direction of the features that no concept describes.
    """
    rng = np.random.default_rng(seed)
    concepts = rng.random((row_count, len(CONCEPTS))) < [0.3, 0.4, 0.25, 0.15, 0.5]
    hidden = rng.normal(size=(row_count, 1))
    logits = concepts @ LABEL_WEIGHTS.T + LABEL_INTERCEPTS + hidden * [residual_weight, 0, 0]
    labels = rng.logistic(size=logits.shape) < logits
    mixing = np.random.default_rng(99).normal(size=(len(CONCEPTS) + 1, 16))
    features = (np.hstack([concepts, hidden]) @ mixing + rng.normal(size=(row_count, 16)) + 2).astype(np.float32)
    frame = pd.DataFrame(np.where(np.hstack([labels, concepts]), "1", "0"), columns=[*LABELS, *CONCEPTS])
    frame.loc[rng.random(row_count) < unknown_fraction, "mass"] = ""
    frame.insert(0, "image", [f"case-{seed}-{index}.jpg" for index in range(row_count)])
    return frame, features, labels
