"""The head trainers, against the paper, brute force and scikit-learn. The data are synthetic."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from support.helpers import make_class_scores

from clearcbm.data.rows import Rows
from clearcbm.models.heads import RuleHead, compute_probabilities
from clearcbm.reporting.warnings import get_rule_warnings
from clearcbm.training.heads import baselines, clpc
from clearcbm.training.heads.weighted import add_noise, fit_weighted_head


def compute_equation_9(prototypes, scores, labels, sparsity, binarization=0.0):
    distances = np.abs(scores[:, None] - prototypes).sum(axis=2)
    true_class_distances = distances[np.arange(len(labels)), labels]
    other_class_distances = (distances.sum(axis=1) - true_class_distances) / (len(prototypes) - 1)
    return (
        (true_class_distances - other_class_distances).mean()
        + sparsity * prototypes.sum()
        + binarization * (prototypes * (1 - prototypes)).mean()
    )


def test_distance_matches_table_1_of_the_paper():
    head = RuleHead(np.array([[1, 1, 0, 1, 0, 1, 0, 0]]), np.ones((1, 8)), np.zeros(1))
    assert head.compute_distances(np.array([[0.7, 0.9, 0.1, 1, 0, 0.8, 0.5, 0.2]]))[0, 0] == pytest.approx(1.4)


@given(st.integers(0, 10_000))
def test_matrix_product_equals_weighted_manhattan_distance(seed):
    rng = np.random.default_rng(seed)
    head, scores = RuleHead(rng.integers(2, size=(4, 7)), rng.random((4, 7)), rng.random(4)), rng.random((5, 7))
    expected = head.offsets + (head.weights * np.abs(scores[:, None] - head.prototypes)).sum(axis=2)
    assert head.compute_distances(scores) == pytest.approx(expected)


@given(st.integers(0, 10_000), st.sampled_from([0, 0.001, 0.1]))
def test_exact_solver_matches_brute_force(seed, sparsity):
    rng = np.random.default_rng(seed)
    scores, labels = rng.random((12, 3)), np.append([0, 1, 2], rng.integers(3, size=9))
    min_loss = min(
        compute_equation_9(np.reshape(bits, (3, 3)), scores, labels, sparsity)
        for bits in itertools.product([0, 1], repeat=9)
    )
    assert compute_equation_9(
        clpc.fit_exact_prototypes(scores, labels, 3, sparsity).prototypes, scores, labels, sparsity
    ) == pytest.approx(min_loss)


def test_relaxed_gradient_matches_finite_differences_and_solvers_agree():
    scores, labels = make_class_scores()
    rng = np.random.default_rng(0)
    prototypes, step = rng.uniform(0.1, 0.9, (4, 12)), 1e-7 * rng.normal(size=(4, 12))
    loss_change = compute_equation_9(prototypes + step, scores, labels, 0.1, 0.5) - compute_equation_9(
        prototypes, scores, labels, 0.1, 0.5
    )
    assert (clpc.compute_relaxed_gradient(prototypes, scores, labels, 0.1, 0.5) * step).sum() == pytest.approx(
        loss_change, rel=1e-3
    )
    relaxed, exact = (
        clpc.fit_relaxed_prototypes(scores, labels, 4, 0.001, 0.01),
        clpc.fit_exact_prototypes(scores, labels, 4, 0.001),
    )
    assert (relaxed.prototypes == exact.prototypes).mean() > 0.9


@pytest.mark.parametrize("class_count", [2, 4])
def test_logistic_head_matches_scikit_learn(class_count):
    scores, labels = make_class_scores(class_count=class_count, noise_std=0.6)
    head, reference = baselines.fit_logistic_head(scores, labels), LogisticRegression(max_iter=500).fit(scores, labels)
    assert compute_probabilities(head, head.compute_distances(scores)) == pytest.approx(
        reference.predict_proba(scores), abs=1e-3
    )


def test_mlp_linearization_is_exact_at_each_input():
    scores, labels = make_class_scores()
    head = baselines.fit_mlp_head(scores, labels, 0)
    assert (head.compute_distances(scores).argmin(axis=1) == labels).mean() > 0.95
    for inputs in scores[:5]:
        assert head.linearize_at(inputs).compute_distances(inputs[None]) == pytest.approx(
            head.compute_distances(inputs[None])
        )


def test_clpc_prototypes_collapse_on_rare_classes_and_weighted_do_not():
    scores, labels = make_class_scores(2000)
    mask = (labels == 0) | (np.arange(2000) < 80)
    clpc_head = clpc.fit_exact_prototypes(scores[mask], labels[mask], 4, 0.001)
    assert get_rule_warnings(clpc_head, "abcd") == [
        "b, c, d have the same prototype, so no concept can tell them apart."
    ]
    weighted_head = fit_weighted_head(Rows.from_scores(scores[mask], labels[mask], 4)).head
    assert get_rule_warnings(weighted_head, "abcd") == []
    assert (weighted_head.compute_distances(scores).argmin(axis=1) == labels)[labels > 0].mean() > 0.95


@given(st.integers(0, 10_000))
def test_weighted_prototypes_agree_with_annotation_frequencies(seed):
    scores, labels = make_class_scores(60, class_count=3, score_count=5, seed=seed)
    annotations = np.random.default_rng(seed).random(scores.shape) < 0.5  # independent of the scores
    head = fit_weighted_head(Rows.from_scores(scores, labels, 3, annotations.astype(float))).head
    assert head.weights.min() >= 0
    for label, concept in zip(*np.nonzero(head.weights), strict=True):
        assert (
            annotations[labels == label, concept].mean() > annotations[labels != label, concept].mean()
        ) == head.prototypes[label, concept]


def test_weighted_probabilities_are_calibrated():
    head = fit_weighted_head(Rows.from_scores(*make_class_scores(3000, noise_std=0.75), 4)).head
    scores, labels = make_class_scores(6000, seed=1, noise_std=0.75)
    probabilities = compute_probabilities(head, head.compute_distances(scores))
    assert probabilities.max(axis=1).mean() == pytest.approx((probabilities.argmax(axis=1) == labels).mean(), abs=0.025)
    assert probabilities.max(axis=1).mean() < 0.9


def test_training_with_annotations_improves_accuracy_after_interventions():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=1500)
    # The first score leaks the class, though its concept is weakly predictive. The second is strongly predictive.
    annotations = np.column_stack([rng.random(1500) < 0.4 + 0.2 * labels, rng.random(1500) < 0.1 + 0.8 * labels])
    scores = np.column_stack([0.4 + 0.2 * labels + rng.normal(0, 0.08, 1500), 0.2 + 0.6 * annotations[:, 1]]).clip(0, 1)
    heads = [
        fit_weighted_head(Rows.from_scores(scores, labels, 2, targets)).head
        for targets in (None, annotations.astype(float))
    ]
    accuracy_without, accuracy_with = (
        (head.compute_distances(annotations.astype(float)).argmin(axis=1) == labels).mean() for head in heads
    )
    assert accuracy_without < 0.7 and accuracy_with > 0.85


@pytest.mark.parametrize("fraction", [0, 0.1, 0.5])
def test_noise_flips_exactly_the_requested_fraction(fraction):
    scores = np.random.default_rng(0).random((50, 20))
    noisy_scores = add_noise(scores, fraction, np.random.default_rng(1))
    assert ((noisy_scores != scores).sum(axis=1) == fraction * 20).all()
    assert ((noisy_scores >= 0.5) != (scores >= 0.5)).sum() == (noisy_scores != scores).sum()
