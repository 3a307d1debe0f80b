"""The metrics of referral come from one 2x2 table, and each states its threshold. The data are synthetic."""

import numpy as np
import pytest
from support.helpers import make_clinic_table

import clearcbm as cc
from clearcbm.reporting.phrases import format_probability


@pytest.fixture(scope="module")
def referral_model():
    frame, features = make_clinic_table(900)
    return cc.ConceptBottleneck(positive="malignant").fit(cc.read_table(frame, features=features, given="_age"))


def test_predictive_values_and_curves_satisfy_bayes_rule_with_mixed_label_groups(referral_model):
    frame, features = make_clinic_table(600, seed=1)
    frame["group"] = np.random.default_rng(0).geometric(0.01, 600)
    frame["_age"] = frame["_age"].fillna(55)
    metrics = referral_model.evaluate(frame, features, by="_site", against="_age:malignant")
    assert metrics["against"]["model"] == pytest.approx(metrics["auroc"])
    assert metrics["classes"]["malignant"]["referred"] == pytest.approx(metrics["sensitivity"])
    is_positive = frame["label"] == "malignant"
    assert metrics["prevalence"] == pytest.approx(is_positive.groupby(frame["group"]).mean().mean())
    for subset_metrics in (metrics, metrics["with_readings"], *metrics["by"].values()):
        prevalence = subset_metrics["prevalence"]
        true_positives, true_negatives = (
            prevalence * subset_metrics["sensitivity"],
            (1 - prevalence) * subset_metrics["specificity"],
        )
        referred = true_positives + 1 - prevalence - true_negatives
        assert subset_metrics["referred"] == pytest.approx(referred)
        assert subset_metrics["ppv"] == pytest.approx(true_positives / referred)
        assert subset_metrics["npv"] == pytest.approx(true_negatives / (1 - referred))

    cases = referral_model.predict(frame, features=features)
    is_above = frame.assign(above=[case.risk >= 0.3 for case in cases]).groupby(["label", "group"])["above"].mean()
    prevalence = metrics["prevalence"]
    expected = prevalence * is_above["malignant"].mean() - (1 - prevalence) * is_above["benign"].mean() * 3 / 7
    assert metrics["curves"]["decision"][29]["net_benefit"] == pytest.approx(expected)


def test_report_states_the_threshold_applied_to_each_subgroup(referral_model, tmp_path):
    frame, features = make_clinic_table(400, seed=2)
    frame["_age"] = frame["_age"].fillna(55).where(frame["_site"] != "face")
    metrics = referral_model.evaluate(frame, features, by="_site")
    for value, subset_metrics in metrics["by"].items():
        mask = (frame["_site"] == value).to_numpy()
        cases = referral_model.predict(frame[mask], features=features[mask])
        assert subset_metrics["min_threshold"] == subset_metrics["max_threshold"]
        assert all(case.refer == (case.risk >= subset_metrics["min_threshold"] or case.abstain) for case in cases)
    assert metrics["min_threshold"] == metrics["by"]["face"]["min_threshold"] < metrics["by"]["arm"]["min_threshold"]

    referral_model.report(tmp_path / "report.html", metrics)
    html = (tmp_path / "report.html").read_text()
    intervened = metrics["with_readings"]
    assert intervened["max_threshold"] != metrics["max_threshold"]
    for subset_metrics in (metrics, intervened):
        thresholds = " to ".join(format_probability(subset_metrics[key]) for key in ("min_threshold", "max_threshold"))
        assert f"<small>threshold {thresholds}<" in html and thresholds in str(metrics)
    assert f"{format_probability(metrics['min_threshold'])} with a missing covariate" in html
