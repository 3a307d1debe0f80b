"""Referral, through the public interface. All the data here is synthetic."""

import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from support.helpers import CONCEPTS, make_clinic_table, make_synthetic_table, read_rows

import clearcbm as cc
from clearcbm.api.case_report import CaseReport
from clearcbm.data.rows import Rows
from clearcbm.models.covariates import CovariateIndicators
from clearcbm.models.heads import RuleHead, compute_probabilities
from clearcbm.models.interventions import compute_intervened_distances
from clearcbm.training.calibration_scores import compute_worst_case_scores


@pytest.fixture(scope="module")
def model():
    frame, features = make_clinic_table()
    return cc.ConceptBottleneck(positive="malignant").fit(cc.read_table(frame, given="_age"), features)


def predict_referrals(model, frame, features, **keywords):
    return np.array([case.refer for case in model.predict(frame, features, **keywords)])


@pytest.mark.parametrize("sensitivity", [0.8, 0.95])
def test_mean_sensitivity_over_calibration_sets_is_just_above_the_target(model, sensitivity):
    frame, features = make_clinic_table(1500, seed=1)
    frame["_age"] = frame["_age"].fillna(55)
    is_positive = (frame.label == "malignant").to_numpy()
    sensitivities = []
    for seed in range(2, 42):
        recalibrated = model.calibrate(*make_clinic_table(120, seed), sensitivity=sensitivity)
        referrals = [
            predict_referrals(recalibrated, frame, features, readings=intervenes) for intervenes in (False, True)
        ]
        sensitivities.append(np.array(referrals)[:, is_positive].mean(axis=1))
    tolerance = np.std(sensitivities, axis=0) / np.sqrt(len(sensitivities)) + 0.01
    assert (np.mean(sensitivities, axis=0) > sensitivity - tolerance).all()
    assert np.mean(sensitivities, axis=0)[0] < sensitivity + 0.05


def test_rare_positive_class_reaches_its_class_sensitivity():
    def generate_table(row_count, seed):
        rng = np.random.default_rng(seed)
        labels = rng.choice(["common", "rare", "harmless"], row_count, p=[0.5, 0.05, 0.45])
        signal = pd.Series(labels).map({"common": 3, "rare": 0.8, "harmless": 0}).to_numpy() + rng.normal(
            size=row_count
        )
        features = np.column_stack([signal, rng.normal(size=(row_count, 3))]).astype(np.float32)
        return pd.DataFrame({"label": labels, "mark": signal + rng.normal(0, 2, row_count) > 1.5}), features

    model = cc.ConceptBottleneck(positive="common,rare").fit(*generate_table(4000, 0))
    frame, features = generate_table(6000, 1)
    refer = np.mean(
        [predict_referrals(model.calibrate(*generate_table(800, seed)), frame, features) for seed in range(2, 22)],
        axis=0,
    )
    assert refer[frame.label == "rare"].mean() > 0.87
    assert refer[frame.label == "harmless"].mean() < 0.9
    assert predict_referrals(model.calibrate(coverage="marginal"), frame, features)[frame.label == "rare"].mean() < 0.7


def test_worst_case_scores_bound_the_risk_for_all_interventions():
    rng = np.random.default_rng(0)
    head = RuleHead.from_logits(rng.normal(size=(4, 5)), rng.normal(size=4))
    annotations = (rng.random((30, 5)) < 0.5).astype(np.float32)
    rows = Rows.from_scores(rng.random((30, 5)), rng.integers(2, size=30), 4, annotations)
    bounds = 1 - compute_worst_case_scores(head, CovariateIndicators(), rows, positive=(0, 1)).intervention_scores[0]
    for intervention_count in range(1, 6):
        risks = []
        for concept_indices in combinations(range(5), intervention_count):
            interventions = np.where(np.isin(range(5), concept_indices), annotations, np.nan)
            distances = compute_intervened_distances(head, rows.inputs, interventions)
            risks.append(compute_probabilities(head, distances)[:, :2].sum(axis=1))
        assert (np.min(risks, axis=0) >= bounds[:, intervention_count - 1] - 1e-9).all()
    assert risks[0] == pytest.approx(bounds[:, -1])


@pytest.mark.parametrize("head", ["weighted", "clpc", "logistic", "mlp"])
def test_risk_is_the_positive_probability_and_positive_predictions_are_referred(head):
    model = cc.ConceptBottleneck(head=head, positive=["Melanoma", "keratosis"], sensitivity=0.6).fit(
        *make_synthetic_table()
    )
    cases = model.predict(*make_synthetic_table(seed=1))
    for case in cases:
        assert case.risk == pytest.approx(1 - case.probabilities["nevus"])
        assert case.refer or case.label == "nevus"
    assert not all(case.refer for case in cases)


def test_uncalibrated_interventions_add_referrals_but_cancel_none():
    model = cc.ConceptBottleneck(head="mlp", positive="melanoma").fit(*make_synthetic_table(noise=2))
    frame, features = make_synthetic_table(seed=1, noise=2)
    without_interventions = predict_referrals(model, frame, features)
    with_interventions = predict_referrals(model, frame[["image", *CONCEPTS]], features, readings=True)
    assert with_interventions[without_interventions].all()
    assert with_interventions.sum() > without_interventions.sum()


def test_abstention_is_referred(model):
    case = model.predict(features=np.full((1, 12), -300, np.float32))[0]
    referral = model.calibrated_model.decision_rule.referral
    assert case.abstain and case.risk < referral.get_risk_threshold(has_missing=True)
    assert case.refer is True


def test_too_few_positives_refer_every_case_and_log_the_required_count(caplog):
    frame, features = make_clinic_table(150)
    model = cc.ConceptBottleneck(positive="malignant").fit(frame, features)
    assert predict_referrals(model, *make_clinic_table(seed=1)).all()
    assert "needs 19 calibration cases of malignant" in caplog.text
    assert not predict_referrals(model.calibrate(sensitivity=0.8), *make_clinic_table(seed=1)).all()


def test_a_group_of_many_images_counts_as_one_positive_case():
    frame, features = make_clinic_table(600)
    frame["group"] = np.where(frame.label == "malignant", np.arange(600) % 30, 100 + np.arange(600))
    model = cc.ConceptBottleneck(positive="malignant").fit(frame, features)
    assert predict_referrals(model, *make_clinic_table(seed=1)).all()


def test_folds_set_the_threshold_from_every_training_row(tmp_path):
    frame, features = make_clinic_table(150)
    model = cc.ConceptBottleneck(positive="malignant", folds=5).fit(frame, features, tmp_path / "p.csv")
    frame, features = make_clinic_table(2000, seed=1)
    refer = predict_referrals(model, frame, features)
    assert refer[frame.label == "malignant"].mean() > 0.9
    assert refer[frame.label == "benign"].mean() < 0.9
    records = pd.read_csv(tmp_path / "p.csv")
    assert records.risk.tolist() == pytest.approx(records["probability:malignant"].tolist())
    assert records.refer[records.true_label == "malignant"].mean() == model.evaluation["sensitivity"]


def test_commands_load_recalibrate_and_write_referrals(cli, model, tmp_path):
    frame, features = make_clinic_table(200, seed=1)
    frame.to_csv(tmp_path / "t.csv", index=False)
    np.save(tmp_path / "f.npy", features)
    model.save(tmp_path / "m")
    arguments = [tmp_path / "t.csv", "--features", tmp_path / "f.npy"]
    records = [json.loads(line) for line in cli("predict", tmp_path / "m", *arguments).out.splitlines()]
    assert [record["refer"] for record in records] == predict_referrals(model, frame, features).tolist()
    output = cli("calibrate", tmp_path / "m", "--sensitivity", 0.8, "--out", tmp_path / "n").out
    assert "at least 80% of malignant" in output
    cli("predict", tmp_path / "n", *arguments, "--out", tmp_path / "p.csv")
    cli("predict", tmp_path / "n", *arguments, "--out", tmp_path / "p.parquet")
    refer = pd.read_parquet(tmp_path / "p.parquet").refer
    assert refer.sum() < sum(record["refer"] for record in records)
    rows = read_rows(tmp_path / "p.csv")
    assert [float(row["risk"]) for row in rows] == [record["risk"] for record in records]
    assert [row["refer"] for row in rows] == refer.map(str).tolist()


def test_adding_positive_classes_requires_a_calibration_table():
    base_model = cc.ConceptBottleneck().fit(*make_clinic_table())
    record = base_model.predict(*make_clinic_table(5, seed=1))[0].to_dict()
    assert "refer" not in record and "risk" not in record
    with pytest.raises(cc.InputError, match="needs a table"):
        base_model.calibrate(positive="malignant")
    with pytest.raises(cc.InputError, match="name them with positive="):
        base_model.calibrate(sensitivity=0.9)
    assert (
        0.4
        < predict_referrals(
            base_model.calibrate(*make_clinic_table(seed=1), positive="malignant"), *make_clinic_table(seed=2)
        ).mean()
        < 0.95
    )


@pytest.mark.parametrize(
    ("positive", "message"),
    [("cancer", "choose from benign, malignant"), ("benign,malignant", "proper subset"), ("", "non-empty")],
)
def test_invalid_positive_classes_are_rejected(positive, message):
    with pytest.raises(cc.InputError, match=message):
        cc.ConceptBottleneck(positive=positive).fit(*make_clinic_table(60))


@pytest.mark.parametrize(("name", "positive"), [("cancer, invasive", "cancer, invasive"), ("1", 1)])
def test_positive_class_may_contain_a_comma_or_be_numeric(name, positive):
    frame, features = make_clinic_table(200)
    frame["label"] = frame.label.map({"malignant": name, "benign": "0"})
    case = cc.ConceptBottleneck(positive=positive).fit(frame, features).predict(features=features[:1])[0]
    assert case.risk == case.probabilities[name]


def test_case_report_states_unused_interventions_and_names_a_numeric_class():
    frame, features = make_clinic_table(sign_accuracy=0.5)
    frame["label"] = (frame.label == "malignant").astype(int)
    model = cc.ConceptBottleneck(positive=1).fit(frame.drop(columns="texture"), features)
    assert not model.calibrated_model.influential_concepts.any()
    report = str(CaseReport(model.predict(features=features[:1])[0].correct({"sign": "yes"})))
    assert "did not use the readings" in report.splitlines()[2] and "1 reading" not in report
    assert "the risk of class 1 is" in report
