"""SANT-CBM's pseudo-labels, mixture weights and losses."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.neighbors import KNeighborsRegressor
from support.helpers import CONCEPTS, make_synthetic_table

import clearcbm as cc
from clearcbm.data.correlations import compute_correlations, read_reference_correlations
from clearcbm.data.splits import TRAIN
from clearcbm.models.options import FitOptions
from clearcbm.training.concepts.gradient import ConceptObjective, compute_log_scores, train_linear_layer
from clearcbm.training.concepts.ridge import DesignMatrix
from clearcbm.training.concepts.sant import (
    compute_clean_weights,
    compute_denoising_loss,
    compute_pseudo_labels,
    compute_structural_loss,
)
from clearcbm.training.preparation import prepare_dataset

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def design():
    frame, features = make_synthetic_table(400, noise=2)
    frame.loc[60:, CONCEPTS] = ""
    return DesignMatrix(prepare_dataset(cc.read_table(frame, features=features), FitOptions()).select_rows(TRAIN))


def test_pseudo_labels_match_distance_weighted_knn(design):
    rows = design.rows
    in_bank = rows.is_annotated
    regressor = KNeighborsRegressor(3, weights="distance", metric="cosine")
    regressor.fit(rows.inputs[in_bank], rows.targets[in_bank])
    pseudo_labels = compute_pseudo_labels(design, 3)
    assert pseudo_labels[~in_bank] == pytest.approx(regressor.predict(rows.inputs[~in_bank]), abs=1e-3)
    assert (pseudo_labels[in_bank] == rows.targets[in_bank]).all()


def test_mixture_separates_bimodal_losses_and_ignores_degenerate_columns():
    rng = np.random.default_rng(0)
    bimodal_losses = np.append(rng.uniform(0, 0.05, 160), rng.uniform(0.6, 1, 40))
    losses = np.column_stack([bimodal_losses, np.zeros(200), np.full(200, 0.4), bimodal_losses])
    mask = np.ones((200, 4), dtype=bool)
    mask[:, 3] = False
    weights = compute_clean_weights(losses, mask)
    assert weights[:160, 0].min() > 0.99
    assert weights[160:, 0].max() < 0.01
    assert (weights[:, 1:] == 1).all()


def test_losses_match_the_published_equations():
    rng = np.random.default_rng(0)
    scores, pseudo_labels, weights = rng.random((3, 9, 4))
    reference = np.corrcoef(rng.random((4, 9)))
    is_missing = np.repeat(np.arange(9) > 2, 4).reshape(9, 4)
    denoising_loss = compute_denoising_loss(*map(torch.tensor, (scores, pseudo_labels, weights, is_missing)))
    assert denoising_loss.item() == pytest.approx((weights * (scores - pseudo_labels) ** 2)[3:].sum() / 6)
    structural_loss = compute_structural_loss(torch.tensor(scores), torch.tensor(reference))
    assert structural_loss.item() == pytest.approx(np.linalg.norm(reference - np.corrcoef(scores.T)) ** 2, rel=1e-3)


def test_log_scores_match_the_schema_activation(design):
    schema = design.rows.schema
    logits = np.random.default_rng(0).normal(size=(5, 7))
    scores = compute_log_scores(torch.tensor(logits), schema).exp().numpy()
    assert scores == pytest.approx(schema.apply_activation(logits))


def test_loss_is_finite_for_constant_scores_and_an_unannotated_batch(design):
    logits = torch.zeros(8, 7, requires_grad=True)
    indices = torch.tensor(np.flatnonzero(~design.rows.is_annotated)[:8])
    loss = ConceptObjective(design, FitOptions(concept_training="sant"))(logits, indices)
    loss.backward()
    assert loss.isfinite()
    assert logits.grad.isfinite().all()


def test_sant_equals_knn_only_with_both_modules_disabled(design):
    def train_weights(method="sant", **options):
        return train_linear_layer(design, FitOptions(concept_training=method, **options)).layer.weights

    knn_weights = train_weights("knn")
    assert (train_weights(denoise=False, structure_weight=0) == knn_weights).all()
    assert np.abs(train_weights(denoise=False) - knn_weights).max() > 1e-3
    assert np.abs(train_weights(structure_weight=0) - knn_weights).max() > 1e-3


def test_correlations_use_pairwise_complete_rows():
    rng = np.random.default_rng(0)
    values = (rng.random((50, 4)) < [0.5, 0.3, 0.6, 0]).astype(float)
    mask = rng.random((50, 4)) < 0.7
    expected = pd.DataFrame(values).where(mask).corr().to_numpy()
    assert compute_correlations(np.where(mask, values, np.nan)) == pytest.approx(expected, nan_ok=True)


def test_partial_reference_constrains_the_listed_pair(design, tmp_path):
    schema = design.rows.schema
    path = tmp_path / "pairs.csv"
    path.write_text("Concept_A;concept_b;correlation\nHair;streaks=regular;0,9\n")
    assert np.argwhere(np.isfinite(read_reference_correlations(path, schema))).tolist() == [[3, 6], [6, 3]]
    layer = train_linear_layer(design, FitOptions(concept_training="sant", reference=path, structure_weight=50)).layer
    assert np.corrcoef(schema.apply_activation(layer(design.rows.inputs)).T)[3, 6] > 0.7


@pytest.mark.parametrize(
    ("row", "message"), [("hair,veils,0.5", "row 2: unknown concept 'veils'"), ("hair,veil,2", "between -1 and 1")]
)
def test_invalid_reference_is_rejected(design, tmp_path, row, message):
    path = tmp_path / "pairs.csv"
    path.write_text(f"concept_a,concept_b,correlation\n{row}\n")
    with pytest.raises(cc.InputError, match=message):
        read_reference_correlations(path, design.rows.schema)
