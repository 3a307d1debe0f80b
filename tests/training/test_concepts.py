"""The concept trainers, on synthetic features."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score
from support.helpers import CONCEPTS, make_synthetic_table, mark_as_full

import clearcbm as cc
from clearcbm.data.splits import TRAIN
from clearcbm.metrics.concepts import compute_aggregate_concept_metrics
from clearcbm.models.options import FitOptions
from clearcbm.training.concepts import ridge
from clearcbm.training.concepts.trainers import select_concept_trainer
from clearcbm.training.preparation import prepare_dataset


@pytest.fixture
def short_epochs(request, monkeypatch):
    """Cut gradient training to 30% of its default steps. The accuracy thresholds are those of the default."""
    if request.node.get_closest_marker("full"):
        monkeypatch.setattr("clearcbm.training.concepts.gradient.MIN_STEPS_PER_EPOCH", 15)


def make_sparse_table(missing_pattern):
    """Return a table and its features, with the training rows' cells missing as `missing_pattern` specifies."""
    frame, features = make_synthetic_table(900)
    frame["split"] = ["train"] * 500 + ["val"] * 100 + ["test"] * 300
    rng = np.random.default_rng(1)
    is_training = frame.split == "train"
    if missing_pattern in ("rows", "rows and labels"):
        frame.loc[is_training & (rng.random(900) < 0.9), CONCEPTS] = ""
    if missing_pattern == "rows and labels":
        frame.loc[is_training & (rng.random(900) < 0.5), "label"] = ""
    if missing_pattern == "cells":
        for name in CONCEPTS:
            frame.loc[is_training & (rng.random(900) < 0.85), name] = ""
    if missing_pattern == "one class":
        frame.loc[is_training & (frame.label == "keratosis"), CONCEPTS] = ""
    if missing_pattern == "one value":
        frame["hair"] = "no"
    return frame, features


@given(st.integers(0, 10_000), st.sampled_from([3, 40]), st.sampled_from([24, 10, 3]))
def test_held_out_predictions_equal_refitting_without_the_group(seed, feature_count, group_count):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(24, feature_count)).astype(np.float32)
    targets = rng.normal(size=(24, 2)).astype(np.float32)
    groups = rng.permutation(24) % group_count
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ridge, "RELATIVE_PENALTIES", np.array([0.5]))
        solver = ridge.GroupedRidge(inputs, groups)
    _, held_out_predictions = solver.fit(targets)
    for group in range(group_count):
        in_group = groups == group
        input_mean = inputs[~in_group].mean(axis=0)
        centered = inputs[~in_group] - input_mean
        regularized_gram = centered.T @ centered + solver.penalties[0] * np.eye(feature_count)
        weights = np.linalg.solve(regularized_gram, centered.T @ targets[~in_group])
        expected = (inputs[in_group] - input_mean) @ weights + targets[~in_group].mean(axis=0)
        assert held_out_predictions[in_group] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("method", ["auto", "supervised", mark_as_full("knn")])
def test_trainers_return_out_of_fold_scores(short_epochs, method):
    """With more noise features than rows, in-sample scores would predict the annotations almost perfectly."""
    frame, _ = make_synthetic_table(300)
    features = np.random.default_rng(0).normal(size=(300, 400)).astype(np.float32)
    options = FitOptions(concept_training=method)
    rows = prepare_dataset(cc.read_table(frame, features=features), options).select_rows(TRAIN)
    scores = select_concept_trainer(options).fit_concepts(ridge.DesignMatrix(rows)).held_out_scores
    assert scores.shape == rows.targets.shape
    majority_accuracy = np.maximum(rows.targets.mean(axis=0), 1 - rows.targets.mean(axis=0)).mean()
    assert ((scores > 0.5) == rows.targets).mean() < majority_accuracy + 0.05


@pytest.mark.parametrize("method", ["auto", "supervised", *map(mark_as_full, ("knn", "sant"))])
@pytest.mark.parametrize("missing_pattern", ["rows", "cells", "rows and labels", "one class", "one value"])
def test_model_is_accurate_for_every_missing_pattern(short_epochs, missing_pattern, method):
    metrics = cc.ConceptBottleneck(concept_training=method).fit(*make_sparse_table(missing_pattern)).evaluation
    assert metrics["concept_accuracy"] > 0.92
    assert metrics["top1"] > 0.85
    assert metrics["classes"]["keratosis"]["top1"] > 0.6


@pytest.mark.parametrize("strategy", ["independent", mark_as_full("joint")])
@pytest.mark.parametrize("head", ["weighted", "clpc", "logistic", "mlp"])
def test_every_head_supports_every_strategy(short_epochs, head, strategy):
    metrics = cc.ConceptBottleneck(head=head, strategy=strategy).fit(*make_sparse_table("rows")).evaluation
    assert metrics["concept_accuracy"] > 0.92
    assert metrics["top1"] > 0.75


@pytest.mark.full
def test_joint_training_without_concept_loss_predicts_classes_but_not_concepts():
    model = cc.ConceptBottleneck(strategy="joint", head="logistic", concept_weight=0).fit(*make_sparse_table(None))
    assert model.evaluation["top1"] > 0.85
    assert not model.evaluation["concepts"]["hair"]["trusted"]


def test_val_and_test_rows_do_not_affect_training():
    frame, features = make_sparse_table("rows")

    def fit_and_predict():
        cases = cc.ConceptBottleneck().fit(frame, features).predict(features=features[:50])
        return [(case.concepts, case.distances) for case in cases]

    expected = fit_and_predict()
    frame.loc[500:, ["label", *CONCEPTS]] = frame.loc[500:, ["label", *CONCEPTS]].to_numpy()[::-1]
    features[500:] *= -3
    assert fit_and_predict() == expected


def test_scores_are_calibrated_and_categories_sum_to_one():
    model = cc.ConceptBottleneck().fit(*make_synthetic_table(2000, noise=3))
    frame, features = make_synthetic_table(5000, seed=1, noise=3)
    scores = np.array([case.scores for case in model.predict(features=features)])
    assert scores[:, 4:].sum(axis=1) == pytest.approx(1)
    for lower in (0, 0.25, 0.5, 0.75):
        in_bin = (scores[:, 0] >= lower) & (scores[:, 0] < lower + 0.25)
        assert scores[in_bin, 0].mean() == pytest.approx((frame.veil[in_bin] == "yes").mean(), abs=0.07)


def test_concept_macro_f1_matches_scikit_learn(feature_model):
    dataset = cc.read_table(feature_model.frame)
    schema = dataset.schema
    rng = np.random.default_rng(0)
    scores = schema.apply_activation(rng.normal(size=(600, 7)))
    codes = np.where(rng.random((600, 5)) < 0.3, -1, dataset.codes)
    f1_scores = [
        f1_score(y_true[y_true >= 0], y_pred[y_true >= 0], average="macro")
        for y_true, y_pred in zip(codes.T, schema.predict_codes(scores).T, strict=True)
    ]
    metrics = compute_aggregate_concept_metrics(schema, scores, schema.encode_annotations(codes))
    assert metrics["concept_macro_f1"] == pytest.approx(np.mean(f1_scores))
