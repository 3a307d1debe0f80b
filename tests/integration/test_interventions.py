"""Concept interventions: their effect on accuracy, explanations and coverage. The data are synthetic."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import make_clinic_table, make_synthetic_table, read_rows

import clearcbm as cc
from clearcbm.data.rows import Rows
from clearcbm.models.covariates import CovariateIndicators
from clearcbm.models.heads import InterventionEffects, RuleHead, compute_probabilities
from clearcbm.models.interventions import compute_intervened_distances
from clearcbm.training.calibration_scores import compute_worst_case_scores

CONCEPTS = ["texture", "sign", "shape"]


@pytest.fixture(scope="module")
def model():
    return cc.ConceptBottleneck().fit(*make_clinic_table())


def compute_log_loss(cases, labels):
    return -np.mean([np.log(case.probabilities[label]) for case, label in zip(cases, labels, strict=True)])


def test_predictive_intervention_improves_accuracy_and_is_queried_first(model):
    frame, features = make_clinic_table(2000, seed=1)
    baseline, intervened = (model.evaluate(frame, features, readings=intervene) for intervene in (False, True))
    assert intervened["top1"] > baseline["top1"] + 0.08 and intervened["set_size"] < baseline["set_size"]
    assert intervened["readings"]["without"]["top1"] == baseline["top1"] and "clinician and model together" in str(
        intervened
    )
    assert intervened["concept_macro_f1"] == baseline["concept_macro_f1"]
    assert {case.next_question() for case in model.predict(features=features[:50])} == {"sign"}


@pytest.mark.parametrize("annotated_fraction", [1, 0.1])
def test_true_interventions_do_not_increase_loss_when_scores_leak_the_class(annotated_fraction):
    new_frame, new_features = make_clinic_table(3000, seed=99, sign_accuracy=0.5)
    loss_changes = {"weighted": [], "logistic": []}
    for seed, head in itertools.product(range(4), loss_changes):
        frame, features = make_clinic_table(seed=seed, sign_accuracy=0.5)
        frame.loc[int(900 * annotated_fraction) :, CONCEPTS] = ""
        model = cc.ConceptBottleneck(head=head).fit(frame, features)
        before, after = (
            compute_log_loss(model.predict(new_frame, new_features, readings=intervene), new_frame.label)
            for intervene in (False, True)
        )
        loss_changes[head].append(after - before)
    assert np.mean(loss_changes["weighted"]) < 0.005 and np.mean(loss_changes["logistic"]) > 0.03


def test_uninformative_interventions_are_disabled_with_a_warning(cli, tmp_path, caplog):
    frame, features = make_clinic_table(1500, sign_accuracy=0.5)
    frame["texture"] = np.where(features[:, 0] + np.random.default_rng(0).normal(0, 2, 1500) > 0.6, "yes", "no")
    model = cc.ConceptBottleneck().fit(frame, features)
    case = model.predict(features=features[:1])[0]
    corrected = case.correct(frame.iloc[0])
    assert case.next_question() is None and "Readings do not change" in caplog.text
    assert (corrected.distances, corrected.label_set, corrected.guaranteed) == (case.distances, case.label_set, True)
    model.save(tmp_path / "m")
    np.save(tmp_path / "f.npy", features[:1])
    assert "Readings do not change" in cli("explain", tmp_path / "m", "--features", tmp_path / "f.npy").out
    assert "Readings do not change" in (tmp_path / "m/report.html").read_text()


def test_explanation_keeps_score_contributions_and_adds_intervention_terms(model):
    case = model.predict(features=make_clinic_table(seed=1)[1][:1])[0]
    corrected = case.correct({"sign": "no", "shape": "oval"}).correct({"sign": "yes"})
    for label in model.classes:
        before, after = case.explain(label).parts, corrected.explain(label).parts
        assert sum(after.values()) == pytest.approx(corrected.distances[label], abs=1e-9)
        assert {name: contribution for name, contribution in after.items() if "(reading)" not in name} == before
    assert (
        corrected.explain("malignant").parts["sign (reading)"] < 0 < corrected.explain("benign").parts["sign (reading)"]
    )
    assert f"sign: read as present (the image suggested {case.concepts['sign']:.0%}" in str(corrected.explain())
    assert corrected.concepts["sign"] == 1 and corrected.suggested["sign"] == case.concepts["sign"]
    assert corrected.explain().plot().render("png")


def test_counterfactuals_are_minimal_after_interventions(feature_model):
    schema = feature_model.model.calibrated_model.schema
    choices = itertools.product(*([None, *concept.values] for concept in schema.concepts))
    candidates = [
        {name: value for name, value in zip(schema.names, choice, strict=True) if value} for choice in choices
    ]
    for case in feature_model.model.predict(features=feature_model.features[:4]):
        case = case.correct({"veil": "yes"})
        outcomes = [(case.correct(interventions).nearest, len(interventions)) for interventions in candidates]
        for label in feature_model.model.classes:
            counterfactual = case.counterfactual(label)
            assert counterfactual.proven and case.correct(counterfactual.edits).nearest == label
            assert len(counterfactual.edits) == min(
                size for predicted_class, size in outcomes if predicted_class == label
            )


@given(st.integers(0, 10_000))
def test_worst_case_scores_bound_every_intervention_subset(seed):
    rng = np.random.default_rng(seed)
    effects = InterventionEffects(rng.normal(size=(3, 4)), np.full(4, 0.5), rng.uniform(0.3, 1), np.eye(4))
    head = RuleHead(rng.integers(2, size=(3, 4)), rng.random((3, 4)), rng.random(3), 1.3, effects)
    rows = Rows.from_scores(rng.random((6, 4)), np.arange(6) % 3, 3, rng.integers(2, size=(6, 4)).astype(float))
    bounds = compute_worst_case_scores(head, CovariateIndicators(), rows).intervention_scores[0]
    for is_intervened in map(np.array, list(itertools.product([False, True], repeat=4))[1:]):
        distances = compute_intervened_distances(head, rows.inputs, np.where(is_intervened, rows.annotations, np.nan))
        scores = 1 - compute_probabilities(head, distances)[np.arange(6), rows.labels]
        assert (scores <= bounds[:, is_intervened.sum() - 1] + 1e-9).all()
    assert scores == pytest.approx(bounds[:, -1])


def test_coverage_holds_under_adversarial_interventions():
    covered = {"worst": [], "queried": [], "all": []}
    for seed in range(8):
        model = cc.ConceptBottleneck(confidence=0.9).fit(*make_clinic_table(600, seed, sign_accuracy=0.75))
        new_frame, new_features = make_clinic_table(150, seed=100 + seed, sign_accuracy=0.75)
        for case, row in zip(model.predict(features=new_features), new_frame.to_dict("records"), strict=True):
            cases_by_concept = {name: case.correct({name: row[name]}) for name in CONCEPTS}
            cases_by_policy = {
                "worst": min(
                    cases_by_concept.values(), key=lambda corrected_case: corrected_case.probabilities[row["label"]]
                ),
                "queried": cases_by_concept[case.next_question()],
                "all": case.correct(pd.Series(row)),
            }
            for policy, corrected_case in cases_by_policy.items():
                assert corrected_case.guaranteed
                covered[policy].append(row["label"] in corrected_case.label_set)
    coverage = {policy: np.mean(hits) for policy, hits in covered.items()}
    assert min(coverage.values()) > 0.875 and coverage["all"] < 0.96


@pytest.mark.parametrize("val_annotated", ["none", "too few", "one class"])
def test_intervened_set_is_not_guaranteed_without_suitable_calibration_annotations(val_annotated):
    frame, features = make_clinic_table()
    frame["split"] = ["val"] * 300 + ["train"] * 600
    is_annotated = {"none": False, "too few": frame.index < 10, "one class": frame.label == "malignant"}[val_annotated]
    frame.loc[(frame.split == "val") & ~np.broadcast_to(is_annotated, 900), CONCEPTS] = ""
    model = cc.ConceptBottleneck().fit(frame, features)
    case = model.predict(features=features[:1])[0]
    assert case.guaranteed and case.correct({"sign": "yes"}).to_dict()["guaranteed"] is False
    assert (
        model.calibrate(*make_clinic_table(seed=1))
        .predict(features=features[:1])[0]
        .correct({"sign": "yes"})
        .guaranteed
    )


def test_clpc_intervention_replaces_its_score():
    frame, features = make_synthetic_table(300)
    model = cc.ConceptBottleneck(head="clpc").fit(frame, features)
    corrected = model.predict(features=features[:1])[0].correct({"veil": "yes"})
    assert list(corrected.distances.values()) == pytest.approx(
        np.abs(corrected.scores - model.calibrated_model.head.prototypes).sum(axis=1)
    )
    assert not corrected.guaranteed


def test_batch_interventions_are_the_filled_cells_of_each_row(cli, model, tmp_path):
    frame, features = make_clinic_table(40, seed=1)
    frame.loc[::2, "sign"] = np.nan
    frame.loc[::4, CONCEPTS] = None
    frame.drop(columns=["label", "shape"]).to_csv(tmp_path / "t.csv", index=False)
    np.save(tmp_path / "f.npy", features)
    model.save(tmp_path / "m")
    arguments = ("predict", tmp_path / "m", tmp_path / "t.csv", "--features", tmp_path / "f.npy", "--readings")
    cases = model.predict(frame, features)
    expected = [case.correct(frame.drop(columns="shape").iloc[row]).to_dict() for row, case in enumerate(cases)]
    assert list(map(json.loads, cli(*arguments).out.splitlines())) == expected
    assert [len(record.get("edits", ())) for record in expected[:4]] == [0, 2, 1, 2]
    cli(*arguments, "--out", tmp_path / "p.csv")
    assert [(row["edited"], row["guaranteed"]) for row in read_rows(tmp_path / "p.csv")[:2]] == [
        ("False", "True"),
        ("True", "True"),
    ]
    frame[["image"]].to_csv(tmp_path / "t.csv", index=False)
    assert "has no readings" in cli(*arguments, status=2).err
    frame.assign(sign="maybe").to_csv(tmp_path / "t.csv", index=False)
    assert "not 'maybe'" in cli(*arguments, status=2).err
