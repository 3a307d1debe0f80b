"""Evaluation metrics against scikit-learn and SciPy, and their warnings. The data are synthetic."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import auc, brier_score_loss, confusion_matrix, recall_score, roc_auc_score
from support.helpers import CONCEPTS, make_clinic_table, make_synthetic_table

import clearcbm as cc
from clearcbm.metrics.clinical import compute_stratified_auroc, estimate_auroc


@pytest.fixture(scope="module")
def model():
    return cc.ConceptBottleneck(positive="malignant").fit(*make_clinic_table())


@pytest.fixture(scope="module")
def evaluated_rows(model):
    frame, features = make_clinic_table(600, seed=1)
    frame["_ward"] = np.array(["2", "10", "1", ""])[np.arange(600) % 4]
    records = model.predict(frame, features).to_frame().assign(is_positive=frame.label == "malignant")
    return model.evaluate(frame, features, by="_site,_ward,_age"), pd.concat([records, frame.filter(like="_")], axis=1)


def assert_matches_reference_metrics(metrics, records):
    is_positive, refer, risk = records.is_positive, records.refer, records.risk
    assert metrics["auroc"] == pytest.approx(roc_auc_score(is_positive, risk))
    assert metrics["brier"] == pytest.approx(brier_score_loss(is_positive, risk))
    (true_negatives, false_positives), (false_negatives, true_positives) = confusion_matrix(is_positive, refer)
    counts = {
        "sensitivity": (true_positives, false_negatives),
        "specificity": (true_negatives, false_positives),
        "ppv": (true_positives, false_positives),
        "npv": (true_negatives, false_negatives),
    }
    for name, (successes, failures) in counts.items():
        assert metrics[name] == pytest.approx(successes / (successes + failures))
        wilson = stats.binomtest(int(successes), int(successes + failures)).proportion_ci(method="wilson")
        lower, upper = wilson
        if 0 < failures <= 3:
            upper = max(upper, 1 - stats.gamma.ppf(0.025, failures) / (successes + failures))
        if 0 < successes <= 3:
            lower = min(lower, stats.gamma.ppf(0.025, successes) / (successes + failures))
        assert metrics["intervals"][name] == pytest.approx([lower, upper], abs=1e-5)
    roc = pd.DataFrame(metrics["curves"]["roc"])
    assert auc(1 - roc.specificity, roc.sensitivity) == pytest.approx(metrics["auroc"])
    for point in roc[1:].itertuples():
        assert point.sensitivity == pytest.approx(recall_score(is_positive, risk >= point.threshold - 1e-12))
    bins = pd.DataFrame(metrics["curves"]["risk_calibration"])
    observed, predicted = calibration_curve(is_positive, risk, n_bins=len(bins), strategy="quantile")
    assert bins[["observed", "risk"]].to_numpy() == pytest.approx(np.column_stack([observed, predicted]))
    for point in metrics["curves"]["decision"]:
        is_referred, odds = risk >= point["threshold"], point["threshold"] / (1 - point["threshold"])
        assert point["net_benefit"] == pytest.approx(
            (is_referred & is_positive).mean() - odds * (is_referred & ~is_positive).mean()
        )
        assert point["net_benefit_of_referring_all"] == pytest.approx(
            is_positive.mean() - odds * (1 - is_positive.mean())
        )


def test_clinical_metrics_match_reference_overall_and_by_subgroup(evaluated_rows):
    metrics, records = evaluated_rows
    assert_matches_reference_metrics(metrics, records)
    assert_matches_reference_metrics(metrics["by"]["_site=face"], records[records._site == "face"])
    assert_matches_reference_metrics(metrics["by"]["_ward=10"], records[records._ward == "10"])
    json.dumps(metrics, allow_nan=False)


def test_subgroups_are_in_numeric_order_and_continuous_columns_are_binned(evaluated_rows):
    metrics, records = evaluated_rows
    subgroups = metrics.subgroups
    assert list(subgroups["_ward"]) == ["1", "2", "10", "(blank)"]
    *bins, missing = subgroups["_age"].values()
    assert (len(bins), missing["rows"]) == (4, records._age.isna().sum())
    for subgroup in bins:
        assert subgroup["rows"] == records._age.between(*map(float, subgroup["value"].split(" to "))).sum()


def test_auroc_interval_matches_bootstrap_and_covers_with_groups():
    rng = np.random.default_rng(0)
    is_positive = np.arange(300) < 100
    scores = rng.normal(size=300) + is_positive
    bootstrap_result = stats.bootstrap(
        (scores[is_positive], scores[~is_positive]),
        lambda positive_scores, negative_scores: (
            stats.mannwhitneyu(positive_scores, negative_scores).statistic / 20_000
        ),
        n_resamples=500,
        rng=0,
        method="percentile",
    )
    assert estimate_auroc(scores, is_positive, np.arange(300)).interval == pytest.approx(
        bootstrap_result.confidence_interval, abs=0.015
    )
    groups = np.repeat(np.arange(60), 5)
    samples = (rng.normal(size=60)[groups] * 0.8 + rng.normal(size=300) * 0.6 + is_positive for _ in range(400))
    intervals = np.array([estimate_auroc(scores, is_positive, groups).interval for scores in samples])
    true_auroc = stats.norm.cdf(2**-0.5)
    assert ((intervals[:, 0] < true_auroc) & (true_auroc < intervals[:, 1])).mean() > 0.92
    assert estimate_auroc(is_positive * 1.0, is_positive, groups).interval[0] < 0.9


def test_stratified_auroc_is_the_weighted_mean_of_class_aurocs():
    rng = np.random.default_rng(0)
    labels, is_true = rng.integers(3, size=200), rng.random(200) < 0.3
    scores = np.clip(rng.normal(0.4 + 0.2 * is_true, 0.3), 0, 1).round(1)
    strata = [(is_true[labels == label], scores[labels == label]) for label in range(3)]
    expected = np.average(
        [roc_auc_score(*pair) for pair in strata], weights=[targets.var() * len(targets) for targets, _ in strata]
    )
    assert compute_stratified_auroc(scores, is_true, labels, np.ones(200)).auroc == pytest.approx(expected)


def test_auroc_is_one_vs_rest_without_positive_classes(feature_model):
    frame, features = make_synthetic_table(seed=1)
    probabilities = feature_model.model.predict(frame, features).to_frame().filter(like="probability:")
    metrics = feature_model.model.evaluate(frame, features)
    assert metrics["auroc"] == pytest.approx(roc_auc_score(frame.label, probabilities, multi_class="ovr"))
    assert "sensitivity" not in metrics


def test_stored_intervention_metrics_equal_an_evaluation_with_interventions(model, evaluated_rows):
    intervened_metrics = model.evaluate(*make_clinic_table(600, seed=1), readings=True)
    assert all(
        intervened_metrics[name] == value
        for name, value in evaluated_rows[0]["with_readings"].items()
        if name != "intervals"
    )
    assert intervened_metrics["auroc"] > evaluated_rows[0]["auroc"] + 0.05


def test_score_is_compared_with_the_risk_of_several_positive_classes():
    model = cc.ConceptBottleneck(positive="melanoma,keratosis").fit(*make_synthetic_table())
    frame, features = make_synthetic_table(seed=1)
    frame["_score"] = np.random.default_rng(0).normal(frame.label != "nevus")
    metrics = model.evaluate(frame, features, against="_score")
    assert metrics["against"]["model"] == pytest.approx(metrics["auroc"])
    assert metrics["against"]["other"] == pytest.approx(roc_auc_score(frame.label != "nevus", frame._score))


def test_summary_starts_with_false_negatives(evaluated_rows):
    text = str(evaluated_rows[0])
    assert f"missed {evaluated_rows[0]['outcomes']['false_negatives']}" in text.splitlines()[1]
    assert text.index("Sensitivity") < text.index("Top-1")
    lines = str(cc.ConceptBottleneck().fit(*make_clinic_table()).evaluation).splitlines()
    assert "recall of malignant" in lines[1] and "recall of benign" in lines[2] and "--positive" in lines[3]


@pytest.fixture(scope="module")
def unreliable_study():
    """`streaks` has a rare value that is independent of the features, and `echo` depends only on the class."""
    frame, features = make_synthetic_table(4000, noise=0.3)
    rng = np.random.default_rng(0)
    frame.loc[rng.random(4000) < 0.04, "streaks"] = "radial"
    frame["label"] = np.where(frame.veil == "yes", "melanoma", "nevus")
    del frame["veil"]
    frame["echo"] = (frame.label == "melanoma") == (rng.random(4000) < 0.9)
    frame["split"] = rng.choice(["train", "val", "test"], 4000)
    frame.loc[frame.split == "test", ["scale", "dots"]] = ["", "no"]
    return cc.ConceptBottleneck().fit(frame, features), frame, features


def test_reliability_is_assessed_per_value(unreliable_study):
    model, frame, features = unreliable_study
    concepts = model.evaluation["concepts"]
    assert {name: concept_metrics["verdict"] for name, concept_metrics in concepts.items()} == {
        "hair": "trusted",
        **dict.fromkeys(["scale", "dots"], "not judged"),
        **dict.fromkeys(["streaks", "echo"], "unreliable"),
    }
    is_test = frame.split == "test"
    scores = model.predict(frame[is_test], features[is_test]).to_frame()
    radial = concepts["streaks"]["values"]["radial"]
    assert (radial["positives"], radial["recall"]) == ((frame.streaks[is_test] == "radial").sum(), 0)
    echo = concepts["echo"]["values"]["yes"]
    assert echo["auroc"] == pytest.approx(roc_auc_score(frame.echo[is_test], scores["concept:echo"]))
    assert echo["auroc"] > 0.85 and echo["auroc_within_class"] < 0.6 and echo["finding"] == "follows the class"
    assert echo["leaning"] > 0.5 > concepts["hair"]["values"]["yes"]["leaning"]


def test_reliability_flags_persist_after_recalibration(unreliable_study, tmp_path):
    unreliable_study[0].calibrate(confidence=0.9).save(tmp_path / "m")
    assert "It follows the diagnosis" in str(cc.load(tmp_path / "m").rules(None))


def join_warnings(model, frame, features, **keywords):
    return " ".join(model.evaluate(frame, features, **keywords).get_warnings())


def test_missed_target_warns_overall_and_per_subgroup(model, evaluated_rows):
    assert not any("target" in warning or "below" in warning for warning in model.evaluation.get_warnings())
    frame, features = make_clinic_table(600, seed=1)
    frame.loc[frame._site == "face", "label"] = frame.label.map({"benign": "malignant", "malignant": "benign"})
    warning_text = join_warnings(model, frame, features, by="_site")
    assert "The coverage, " in warning_text and "The sensitivity, " in warning_text
    assert (
        "Coverage is below 95% for _site face" in warning_text
        and "sensitivity is below 95% for _site face" in warning_text
    )
    assert "_site arm" not in warning_text


def test_per_class_coverage_is_not_recommended_when_already_enabled(model):
    frame, features = make_clinic_table(600, seed=1)
    frame["label"] = frame.label.sample(frac=1, random_state=0).to_numpy()
    assert "--coverage per-class" in join_warnings(model, frame, features)
    warning_text = join_warnings(model.calibrate(coverage="per-class"), frame, features)
    assert "Coverage is below" in warning_text and "per-class" not in warning_text


def test_abstaining_on_every_image_warns(model):
    frame, features = make_clinic_table(100, seed=1)
    assert "abstained on every image" in join_warnings(model, frame, features - 100)


def test_baseline_is_the_majority_class_of_evaluated_rows_and_warns_if_not_beaten():
    frame, features = make_clinic_table(600)
    frame["label"] = np.where(np.arange(600) % 4, "benign", "malignant")
    model = cc.ConceptBottleneck().fit(frame, features)
    frame, features = make_clinic_table(200, seed=1)
    frame["label"] = np.where(np.arange(200) % 4, "malignant", "benign")
    metrics = model.evaluate(frame, features)
    assert metrics["top1_commonest_class"] == 0.75
    assert "no better than always naming" in str(metrics) and "never named malignant" in str(metrics)


def test_excluded_rows_and_classes_are_counted(feature_model):
    frame, features = make_synthetic_table(100, seed=1)
    frame.loc[frame.label == "keratosis", "label"] = ""
    unlabeled_count = (frame.label == "").sum()
    metrics = feature_model.model.evaluate(
        pd.concat([frame, feature_model.frame]), np.vstack([features, feature_model.features])
    )
    assert metrics["left_out"] == {
        "unreadable": 0,
        "unlabelled": unlabeled_count,
        "seen": 600 - feature_model.model.evaluation["rows"],
        "other_split": 0,
    }
    assert f"{unlabeled_count} images with no label" in str(metrics)
    assert "No scored image is of keratosis" in join_warnings(feature_model.model, frame, features)


def test_subgroup_f1_is_not_inflated_by_absent_rare_values(unreliable_study):
    model, frame, features = unreliable_study
    frame = frame.assign(
        _part=np.where(frame.streaks == "radial", "radial", np.where(np.arange(4000) < 15, "few", "rest"))
    )
    metrics = model.evaluate(frame, features, by="_part")
    assert metrics["by"]["rest"]["concept_macro_f1"] == pytest.approx(metrics["concept_macro_f1"], abs=0.01)
    assert metrics["by"]["few"]["concept_macro_f1"] is None


def test_intervention_curve_endpoints_match_top1(feature_model):
    frame, features = make_synthetic_table(seed=1, noise=2)
    frame.loc[20:, CONCEPTS] = ""
    metrics = feature_model.model.evaluate(frame, features)
    assert metrics["corrections"][0]["top1"] == pytest.approx(metrics["top1"])
    assert metrics["corrections"][-1]["top1"] == pytest.approx(
        feature_model.model.evaluate(frame, features, readings=True)["top1"]
    )


def test_reliability_flag_names_its_values(unreliable_study):
    assert "[unreliable for radial]" in str(unreliable_study[0].rules(None))


def test_predictive_values_are_none_without_positive_cases(model):
    frame, features = make_clinic_table(200, seed=1)
    metrics = model.evaluate(frame[frame.label == "benign"], features[frame.label == "benign"])
    assert [metrics[name] for name in ("sensitivity", "ppv", "npv", "auroc")] == [None] * 4
    assert "NPV" not in str(metrics) and " is -" not in str(metrics)


def test_supplied_threshold_that_misses_positives_warns(tmp_path):
    (tmp_path / "score.toml").write_text("threshold = 3\n[points]\nsign = 2\ntexture = 1\n")
    model = cc.ConceptBottleneck(positive="malignant", checklist=tmp_path / "score.toml").fit(*make_clinic_table())
    assert "The supplied threshold misses 100%" in str(model.evaluation)
