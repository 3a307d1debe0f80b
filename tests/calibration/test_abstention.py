"""On abstention, no interface reports a class as the label."""

import json

import numpy as np
import pandas as pd
import pytest
from support.helpers import CLASSES, read_rows


@pytest.fixture
def outlier_arguments(feature_model, tmp_path):
    """Return the CLI arguments for a model and two rows of features: an inlier, then an outlier."""
    np.save(tmp_path / "f.npy", [feature_model.features[0], np.random.default_rng(0).normal(0, 3, 24)])
    return feature_model.directory, "--features", tmp_path / "f.npy"


def test_abstention_has_a_null_label_but_a_nearest_class(cli, outlier_arguments, tmp_path):
    inlier, outlier = map(json.loads, cli("predict", *outlier_arguments).out.splitlines())
    assert inlier["label"] == inlier["nearest"] in CLASSES
    assert outlier["abstain"] and outlier["label"] is None and outlier["nearest"] in CLASSES
    cli("predict", *outlier_arguments, "--out", tmp_path / "p.csv")
    cli("predict", *outlier_arguments, "--out", tmp_path / "p.parquet")
    for rows in (read_rows(tmp_path / "p.csv"), pd.read_parquet(tmp_path / "p.parquet").fillna("").to_dict("records")):
        assert [(row["label"], row["nearest"]) for row in rows] == [(inlier["label"],) * 2, ("", outlier["nearest"])]


@pytest.mark.parametrize("suffix", ["html", "svg"])
def test_explanation_of_an_abstention_has_no_class_or_guarantee(cli, outlier_arguments, tmp_path, suffix):
    text = cli("explain", *outlier_arguments, "--row", 1, "--out", tmp_path / f"e.{suffix}").out
    for output in (text, (tmp_path / f"e.{suffix}").read_text()):
        assert "No answer" in output and not any(word in output for word in (*CLASSES, "95%"))
    assert "rule for nevus" in cli("explain", *outlier_arguments, "--row", 1, "--why-not", "nevus").out
