"""Interventions by one reader, after a fit on a synthetic table that three readers annotated."""

import numpy as np
import pandas as pd
import pytest

import clearcbm as cc
from clearcbm.data.readers import sample_single_reader

CONCEPT_NAMES = ["veil", "streaks", "dots", "network", "vessels"]
CASE_COUNTS = {"split": 6000, "folds": 1200, "calibrate": 300}  # cases in the fit; 1,200 calibrate in each


def sample_table(case_count, reader_count, seed):
    """Return a table and weakly informative features. Each reader has an error rate of 0.2 on each concept."""
    rng = np.random.default_rng(seed)
    is_positive = rng.random(case_count) < 0.5
    concepts = rng.random((case_count, 5)) < 0.1 + 0.8 * is_positive[:, None]
    features = np.hstack([0.3 * concepts, np.ones((case_count, 3))]) + rng.normal(size=(case_count, 8))
    cases = np.repeat(np.arange(case_count), reader_count)
    frame = pd.DataFrame(concepts[cases] ^ (rng.random((len(cases), 5)) < 0.2), columns=CONCEPT_NAMES)
    frame["label"] = np.where(is_positive[cases], "malignant", "benign")
    frame["image"] = [f"{seed}-{case}.png" for case in cases]
    return frame, features[cases].astype(np.float32)


@pytest.mark.parametrize("calibration", ["split", "folds", "calibrate"])
def test_sensitivity_and_coverage_hold_for_one_reader(calibration):
    options = {"positive": "malignant", "coverage": "marginal", "folds": 2 if calibration == "folds" else None}
    model = cc.ConceptBottleneck(**options).fit(*sample_table(CASE_COUNTS[calibration], 3, seed=0))
    if calibration == "calibrate":
        model = model.calibrate(*sample_table(1200, 3, seed=1))
    one_reader = model.evaluate(*sample_table(3000, 1, seed=2), readings=True)
    assert one_reader["readings"]["not_guaranteed"] == 0
    assert one_reader["sensitivity"] > 0.92 and one_reader["coverage"] > 0.92

    three_readers = model.evaluate(*sample_table(3000, 3, seed=3))
    for name in ("top1", "sensitivity", "specificity"):
        assert three_readers["with_readings"][name] == pytest.approx(one_reader[name], abs=0.035)
    assert three_readers["corrections"][-1]["top1"] == pytest.approx(one_reader["top1"], abs=0.035)


def test_readers_are_sampled_uniformly_and_independently_of_row_order():
    case_indices = np.repeat(np.arange(0, 9000, 3), 3)
    annotations = np.tile([[0, 0], [0.5, 0.5], [1, np.nan]], (3000, 1))
    sampled = sample_single_reader(annotations, case_indices)
    assert np.unique(sampled[:, 0], return_counts=True)[1] / 9000 == pytest.approx([1 / 3] * 3, abs=0.03)
    is_complete = sampled[:, 0] < 1
    assert (sampled[is_complete, 0] == sampled[is_complete, 1]).all() and not np.isnan(sampled).any()
    assert np.array_equal(sample_single_reader(annotations[::-1], case_indices), sampled)
