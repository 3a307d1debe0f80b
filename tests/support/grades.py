"""A synthetic table of ordered grades."""

import numpy as np
import pandas as pd

GRADES = ("none", "mild", "moderate", "severe")  # neither alphabetical nor in order of frequency


def make_grade_table(row_count=500, seed=0, is_monotonic=True):
    """Return a table and its features. A latent severity sets the grade and each concept.

    Unless `is_monotonic`, `scar` marks the grade "mild" alone, which one rule for the whole scale cannot express.
    """
    rng = np.random.default_rng(seed)
    severity = rng.normal(size=row_count)
    grades = np.searchsorted([-0.6, 0.3, 1.1], severity + 0.35 * rng.normal(size=row_count))
    concepts = {
        "exudate": severity + 0.5 * rng.normal(size=row_count) > -0.5,
        "bleeding": severity + 0.5 * rng.normal(size=row_count) > 0.8,
        "clear_margin": severity + 0.6 * rng.normal(size=row_count) < 0.2,
        "scar": rng.random(row_count) < (0.3 if is_monotonic else np.where(grades == 1, 0.9, 0.05)),
    }
    mixing = np.random.default_rng(99).normal(size=(len(concepts), 12))
    features = np.column_stack(list(concepts.values())) @ mixing + 0.8 * rng.normal(size=(row_count, 12))
    frame = pd.DataFrame({name: np.where(values, "yes", "no") for name, values in concepts.items()})
    frame.insert(0, "image", [f"case-{seed}-{index}.jpg" for index in range(row_count)])
    frame.insert(1, "label", np.array(GRADES)[grades])
    frame["_age"] = np.where(rng.random(row_count) < 0.1, np.nan, np.round(rng.normal(60 + 6 * severity, 8)))
    frame["_site"] = rng.choice(["north", "south"], row_count)
    return frame, features.astype(np.float32)
