"""Selection of evaluation and calibration rows from a table with a split column."""

import numpy as np
import pandas as pd
import pytest
from support.helpers import make_synthetic_table

from clearcbm import ConceptBottleneck, InputError, load, read_table


def make_table(seed):
    frame, features = make_synthetic_table(300, seed)
    return frame.assign(split=["train", "val", "test"] * 100), features


@pytest.fixture(scope="module")
def model():
    frame, features = make_table(0)
    return ConceptBottleneck().fit(read_table(frame, features=features))


def test_external_table_is_evaluated_on_all_splits(model):
    frame, features = make_table(1)
    evaluation = model.evaluate(frame, features)
    assert evaluation["rows"] == 300
    assert evaluation["top1"] == model.evaluate(frame.drop(columns="split"), features)["top1"]


def test_explicit_split_is_respected_and_excluded_rows_are_counted(model):
    evaluation = model.evaluate(model.read(*make_table(1), split="split"))
    assert (evaluation["rows"], evaluation["left_out"]["other_split"]) == (100, 200)
    assert "200 images not marked test" in str(evaluation)


def test_training_table_split_is_respected_with_recomputed_features(model):
    frame, features = make_table(0)
    assert model.evaluate(frame, features)["rows"] == 100
    perturbed = features + np.random.default_rng(0).normal(0, 0.05, features.shape).astype(np.float32)
    assert model.evaluate(frame, perturbed)["rows"] == 100
    assert len(model.calibrate(frame, perturbed).calibrated_model.decision_rule.rows) == 100


def test_calibration_on_an_external_table_uses_train_rows_and_reserves_test_rows(model):
    calibrated = model.calibrate(*make_table(1))
    assert len(calibrated.calibrated_model.decision_rule.rows) == 200
    evaluation = calibrated.evaluate(*make_table(1))
    assert (evaluation["rows"], evaluation["left_out"]["seen"]) == (100, 200)


@pytest.mark.parametrize("decimals", [3, 6])
def test_training_table_subset_with_rounded_features_is_evaluated_on_test_rows_only(model, tmp_path, decimals):
    model.save(tmp_path / "model")
    frame, features = make_table(0)
    indices = np.random.default_rng(0).permutation(300)[:150]
    frame, features = frame.iloc[indices], features[indices].round(decimals)
    for table in (frame, frame.drop(columns="split")):
        assert load(tmp_path / "model").evaluate(table, features)["rows"] == (frame.split == "test").sum()
    with pytest.raises(InputError, match="used in training"):
        model.calibrate(frame.drop(columns="split"), features)


@pytest.mark.parametrize(
    "sample_features", [lambda rng: rng.normal(size=(300, 1)), lambda rng: 1.0 * (rng.random((300, 32)) < 0.5)]
)
def test_new_scalar_or_binary_features_are_not_matched_to_training_rows(sample_features):
    rng = np.random.default_rng(0)
    model = ConceptBottleneck().fit(read_table(make_table(0)[0], features=sample_features(rng)))
    assert model.evaluate(make_table(1)[0], sample_features(rng))["rows"] == 300


def test_rows_appended_to_the_training_table_are_evaluated_or_counted(model):
    frames, features = zip(make_table(0), make_table(1), strict=True)
    evaluation = model.evaluate(pd.concat(frames), np.vstack(features))
    assert (evaluation["rows"], evaluation["left_out"]["other_split"]) == (200, 400)
