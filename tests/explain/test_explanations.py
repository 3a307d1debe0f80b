"""Contributions, counterfactuals and intervention policies. The data are synthetic."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clearcbm as cc
from clearcbm.data.schema import Concept, ConceptSchema
from clearcbm.explain.counterfactuals import find_counterfactual
from clearcbm.explain.interventions import compute_intervention_gains, compute_query_utility, find_greedy_interventions
from clearcbm.models.head_registry import list_unrestricted_heads
from clearcbm.models.heads import MlpHead, RuleHead
from clearcbm.reporting.case.explanation import Explanation

SCHEMA = ConceptSchema(
    (Concept("a"), Concept("b", ("x", "y", "z")), Concept("c"), Concept("d", ("u", "v")), Concept("e"))
)


@settings(max_examples=150)
@given(st.integers(0, 100_000), st.booleans())
def test_counterfactual_size_matches_brute_force(seed, has_ties):
    rng = np.random.default_rng(seed)
    weights, offsets = (np.ones((7, 8)), np.zeros(7)) if has_ties else (rng.random((7, 8)), rng.random(7))
    head, target = RuleHead(rng.integers(2, size=(7, 8)), weights, offsets), int(rng.integers(7))
    scores = SCHEMA.apply_activation(rng.normal(0, 2, (1, 8)))
    scores = (SCHEMA.discretize_scores(scores) if has_ties else scores)[0].astype(float)

    def predicts_target(codes):
        return (
            head.compute_distances(
                np.where(np.isnan(SCHEMA.encode_interventions(codes)), scores, SCHEMA.encode_interventions(codes))[None]
            ).argmin()
            == target
        )

    choices = itertools.product(*([None, *range(len(concept.values))] for concept in SCHEMA.concepts))
    candidates = ({index: code for index, code in enumerate(choice) if code is not None} for choice in choices)
    min_size = min(map(len, filter(predicts_target, candidates)), default=None)
    codes, proven = find_counterfactual(head, SCHEMA, scores, SCHEMA.encode_interventions({}), target)
    assert proven
    assert codes is None if min_size is None else predicts_target(codes) and len(codes) == min_size


@pytest.mark.parametrize("head", list_unrestricted_heads())
def test_contributions_sum_to_distance_and_counterfactuals_reach_target_for_every_head(feature_model, head):
    model = cc.ConceptBottleneck(head=head).fit(feature_model.frame, feature_model.features)
    for case, label in itertools.product(model.predict(features=feature_model.features[:10]), model.classes):
        assert sum(case.explain(label).parts.values()) == pytest.approx(case.distances[label], abs=1e-9)
        assert case.correct(case.counterfactual(label).edits).nearest == label


def test_figure_2_cost_bars_sum_to_the_distance():
    rng, names = np.random.default_rng(0), tuple(f"$c_{index}$" for index in range(112))
    head = RuleHead(rng.integers(2, size=(1, 112)), np.ones((1, 112)), np.zeros(1))
    explanation = Explanation.from_head(head, rng.random(112), 0, "bird", names)
    green, yellow, red = explanation.plot().axes[0].containers
    assert len(yellow) + len(red) == 20
    assert sum(bar.get_width() for bar in (*yellow, *red)) == pytest.approx(explanation.distance)
    assert len({bars[0].get_hatch() for bars in (green, yellow, red)}) == 3
    assert explanation._repr_png_().startswith(b"\x89PNG")


def test_intervention_gains_match_the_paper():
    scores, coefficients = np.array([0.9, 0.2, 0.4]), np.array([[3.0, 2, -1], [0, 0, 0]])
    logistic = RuleHead.from_logits(coefficients, np.array([-3.5, 0]))
    assert compute_intervention_gains(logistic, scores, np.full(3, np.nan), 0) == pytest.approx(
        coefficients[0] * ((coefficients[0] > 0) - scores)
    )
    assert find_greedy_interventions(logistic, scores, np.full(3, np.nan), 0, "gain") == {1: 1}
    assert find_greedy_interventions(logistic, scores, np.full(3, np.nan), 0, "importance") == {0: 1, 1: 1}
    assert compute_intervention_gains(
        RuleHead(np.array([[0, 1, 1]]), np.ones((1, 3)), np.zeros(1)), scores, np.full(3, np.nan), 0
    ) == pytest.approx([0.9, 0.8, 0.6])
    rng = np.random.default_rng(0)
    mlp = MlpHead(rng.normal(size=(3, 9)), rng.normal(size=9), rng.normal(size=(9, 2)), np.zeros(2))
    gradient = (mlp.compute_distances(scores[None]) - mlp.compute_distances(scores + 1e-6 * np.eye(3)))[:, 0] / 1e-6
    assert compute_intervention_gains(mlp, scores, np.full(3, np.nan), 0) == pytest.approx(
        np.abs(gradient) * np.abs((gradient > 0) - scores), abs=1e-5
    )


def test_query_utility_is_highest_for_the_concept_that_can_change_the_prediction():
    schema = ConceptSchema((Concept("uncertain, zero weight"), Concept("certain"), Concept("decisive")))
    head = RuleHead.from_logits(np.array([[0, 4.0, 4], [0, 0, 0]]), np.array([-6.5, 0]))
    assert (
        compute_query_utility(head, schema, np.array([0.5, 0.999, 0.7]), schema.encode_interventions({})).argmax() == 2
    )


def test_correct_returns_a_new_case_marked_as_edited(feature_model):
    case = feature_model.model.predict(features=feature_model.features[:1])[0]
    original_record, corrected = case.to_dict(), case.correct({"Streaks": " IRREGULAR"}).correct({"veil": True})
    assert case.to_dict() == original_record and case.guaranteed and not case.edited
    assert corrected.edited and corrected.guaranteed
    assert corrected.to_dict()["edits"] == {"streaks": "irregular", "veil": "yes"}
    assert corrected.concepts == case.concepts | {
        "veil": 1,
        "streaks=absent": 0,
        "streaks=irregular": 1,
        "streaks=regular": 0,
    }
    assert corrected.probabilities["melanoma"] > case.probabilities["melanoma"]
    for interventions, message in (
        ({"vail": "yes"}, "unknown concept 'vail'"),
        ({"veil": "maybe"}, "yes or no"),
        ({"streaks": "x"}, "regular"),
    ):
        with pytest.raises(cc.InputError, match=message):
            case.correct(interventions)
    while case.next_question():
        case = case.correct({case.next_question(): "absent"})
    assert case.edits.keys() >= {"veil", "scale", "dots", "streaks"}


def test_rule_items_report_training_annotation_frequencies(feature_model):
    frame = feature_model.frame.assign(split=["train"] * 500 + ["val"] * 100)
    rule = cc.ConceptBottleneck().fit(frame, feature_model.features).rules()["melanoma"]
    veil, training_rows = next(item for item in rule.items if item.concept == "veil"), frame[:500]
    assert veil.present and veil.class_fraction == pytest.approx(
        (training_rows.veil[training_rows.label == "melanoma"] == "yes").mean()
    )
    assert veil.other_fraction == pytest.approx((training_rows.veil[training_rows.label != "melanoma"] == "yes").mean())
    assert any(not item.present for item in rule.items) and "absent" in str(rule)
