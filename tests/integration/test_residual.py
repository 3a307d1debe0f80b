"""Incomplete concepts: the comparison with the probe, and the residual in every interface. All data is synthetic."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support.helpers import make_synthetic_table
from support.server import create_client

import clearcbm as cc
from clearcbm.api.case_report import CaseReport
from clearcbm.data.rows import Rows
from clearcbm.models.residual import attribute_decisions
from clearcbm.training.stacking import restore_intercepts

CLASSES = np.array(["cyst", "melanoma", "nevus"])
CONCEPTS = ["fluid", "veil", "dots"]


def make_incomplete_table(row_count, seed, hidden_signal=2.5):
    """Return a table and its features. "fluid" identifies cysts, and a hidden feature separates the other classes."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=row_count)
    probabilities = np.array([[0.95, 0.3, 0.5], [0.05, 0.65, 0.5], [0.05, 0.35, 0.5]])
    concepts = rng.random((row_count, 3)) < probabilities[labels]
    hidden = hidden_signal * (labels == 1) + rng.normal(size=row_count)
    mixing = np.random.default_rng(99).normal(size=(4, 16))
    features = np.column_stack([concepts, hidden]) @ mixing + 1.2 * rng.normal(size=(row_count, 16))
    frame = pd.DataFrame(np.where(concepts, "yes", "no"), columns=CONCEPTS)
    frame["label"] = CLASSES[labels]
    frame["_age"] = rng.normal(50 + 10 * (labels == 1), 10).round()
    return frame, features.astype(np.float32)


def read_incomplete_table(row_count, seed, **arguments):
    frame, features = make_incomplete_table(row_count, seed, **arguments)
    return cc.read_table(frame, features=features, given="_age")


def fit_residual_model(seed=0, **options):
    return cc.ConceptBottleneck(residual=True, positive="melanoma", **options).fit(read_incomplete_table(900, seed))


def stack_values(cases, name):
    return np.array([list(getattr(case, name).values()) for case in cases])


@pytest.fixture(scope="module")
def model():
    return fit_residual_model()


@pytest.fixture(scope="module")
def cases(model):
    return model.predict(*make_incomplete_table(300, seed=100))


def test_a_clear_loss_names_its_classes_and_the_residual_recovers_it(model):
    bottleneck = cc.ConceptBottleneck(concept_training="supervised").fit(*drop_age(make_incomplete_table(900, 0)))
    metrics = bottleneck.evaluation
    assert metrics["probe_difference"] == pytest.approx(metrics["top1"] - metrics["probe_top1"])
    assert metrics["intervals"]["probe_difference"][1] < 0
    assert set(metrics["unseparated_classes"]) == {"melanoma", "nevus"}
    assert metrics["classes"]["melanoma"]["probe_difference"] < -0.1
    assert "--residual, or look for a missing concept with 'clearcbm discover'" in str(metrics)
    assert "residual" not in bottleneck.predict(features=np.zeros((1, 16)))[0].to_dict()
    assert model.evaluation["top1"] > metrics["probe_top1"] - 0.01
    assert model.evaluation["residual"]["top1_without"] < model.evaluation["top1"] - 0.03
    assert "discover" not in str(model.evaluation)


def drop_age(table):
    return table[0].drop(columns="_age"), table[1]


def test_complete_concepts_give_no_advice_and_a_zero_residual(feature_model):
    frame, features = make_synthetic_table()
    model = cc.ConceptBottleneck(residual=True).fit(frame, features)
    assert feature_model.model.evaluation["unseparated_classes"] == []
    for case, expected in zip(*(item.predict(features=features) for item in (model, feature_model.model)), strict=True):
        assert case.to_dict() == expected.to_dict() | {"residual": dict.fromkeys(model.classes, 0)}
    assert "residual" not in f"{model.rules()}{CaseReport(case)}"


def test_random_labels_rarely_give_a_residual():
    rng = np.random.default_rng(0)
    is_zero = []
    for _ in range(5):
        frame = pd.DataFrame({"label": rng.choice(["a", "b"], 100), "veil": rng.integers(2, size=100)})
        model = cc.ConceptBottleneck(residual=True, head="logistic").fit(frame, rng.normal(size=(100, 300)))
        is_zero.append(model.calibrated_model.residual.is_zero)
    assert sum(is_zero) >= 4


@pytest.mark.parametrize("options", [{}, {"head": "logistic"}, {"head": "mlp"}, {"strategy": "independent"}])
def test_explanations_and_counterfactuals_include_the_residual(model, options):
    model = fit_residual_model(**options) if options else model
    assert model.evaluation["probe_difference"] > -0.02
    for case in model.predict(*make_incomplete_table(8, seed=100)):
        for corrected in (case, case.correct({"veil": "yes", "_age": 70})):
            assert corrected.residual == case.residual
            for label in model.classes:
                explanation = corrected.explain(label)
                assert explanation.parts["(residual)"] == case.residual[label] != 0
                assert sum(explanation.parts.values()) == pytest.approx(corrected.distances[label])
                amounts = [line["amount"] for line in explanation.to_dict()["lines"]]
                assert sum(amounts) == pytest.approx(corrected.distances[label])
                if (counterfactual := corrected.counterfactual(label)).reachable:
                    assert corrected.correct(counterfactual.edits).nearest == label


def test_the_concept_scores_explain_little_of_the_residual(model):
    cases = model.predict(*make_incomplete_table(2000, seed=101))
    residuals = stack_values(cases, "residual")
    inputs = np.column_stack([stack_values(cases, "concepts"), np.ones(len(cases))])
    unexplained = residuals - inputs @ np.linalg.lstsq(inputs, residuals, rcond=None)[0]
    assert unexplained.var(axis=0).sum() > 0.9 * residuals.var(axis=0).sum()
    for rule in model.rules(None).values():
        assert all(item.class_fraction > item.other_fraction for item in rule.items)


def test_numeric_grades_have_rules_that_agree_with_their_frequencies():
    frame, features = make_incomplete_table(600, 0)
    frame["label"] = frame.label.map({"cyst": "0", "nevus": "1", "melanoma": "2"})
    model = cc.ConceptBottleneck(residual=True, task="ordinal")
    model.fit(cc.read_table(frame, features=features, given="_age", task="ordinal"))
    for rule in model.rules(None).values():
        assert all(item.class_fraction > item.other_fraction for item in rule.items)
    cases = model.predict(frame[:9], features[:9])
    assert any("margin of grade 2 over grade 1" in str(CaseReport(case)) for case in cases)


def test_every_output_says_when_the_residual_decides(model, cases, tmp_path):
    bottleneck_classes = CLASSES[(stack_values(cases, "distances") - stack_values(cases, "residual")).argmin(axis=1)]
    answered = [(case, label) for case, label in zip(cases, bottleneck_classes, strict=True) if not case.abstain]
    for case, label in answered[:60]:
        assert (f"predicted class would be {label}" in str(CaseReport(case))) == (label != case.nearest)
    case = next(case for case, label in answered if label != case.nearest)
    CaseReport(case).write(tmp_path / "case.html")
    assert "decides this case" in (tmp_path / "case.html").read_text()
    assert any("the case would not be referred" in str(CaseReport(case)) for case, _ in answered)
    for text in (model.rules(), model.rules()["nevus"], model.evaluation):
        assert "of the decision margin" in str(text)


def test_restored_intercepts_do_not_depend_on_the_held_out_labels():
    labels, groups = np.array([0, 0, 1, 2, 1, 1, 0, 2]), np.array([0, 0, 0, 1, 2, 2, 3, 4])
    one_hot = np.eye(3)[labels]
    intercepts = np.array([one_hot[groups != group].mean(axis=0) for group in groups])
    rows = replace(Rows.from_scores(np.zeros((8, 1)), labels, 3), groups=groups)
    assert restore_intercepts(intercepts, rows) == pytest.approx(np.tile(one_hot.mean(axis=0), (8, 1)))


@given(arrays(np.float64, (2, 5, 3), elements=st.integers(-8, 8)))
def test_attribution_is_a_fraction_and_is_complete_where_the_class_changes(values):
    head_distances, residuals = values
    attribution = attribute_decisions(head_distances + residuals, residuals)
    is_changed = head_distances.argmin(axis=1) != (head_distances + residuals).argmin(axis=1)
    assert ((attribution.fractions >= 0) & (attribution.fractions <= 1)).all()
    assert (attribution.fractions[is_changed] == 1).all()
    assert not attribute_decisions(head_distances, np.zeros((5, 3))).fractions.any()


@pytest.mark.parametrize("folds", [None, 3])
def test_coverage_and_sensitivity_hold_with_interventions_and_missing_covariates(folds):
    rates = []
    for seed in range(1 if folds else 3):
        model = fit_residual_model(seed, folds=folds, confidence=0.9, sensitivity=0.9).calibrated_model
        frame, features = make_incomplete_table(3000, seed + 200)
        labels = np.searchsorted(CLASSES, frame.label)
        ages = frame[["_age"]].to_numpy()
        annotations = (frame[CONCEPTS] == "yes").to_numpy(float)
        for covariates, interventions in ((ages, None), (None, None), (ages, annotations), (None, annotations)):
            batch = model.predict(features, covariates, interventions)
            assert batch.is_guaranteed.all()
            rates.append([batch.sets[np.arange(3000), labels].mean(), batch.refer[labels == 1].mean()])
            assert batch.sets.sum(axis=1).mean() < 1.8
    assert (np.mean(rates, axis=0) > 0.89).all()
    assert (np.min(rates, axis=0) > [0.86, 0.8]).all()


def test_site_correction_keeps_the_residual_and_the_coverage(model, tmp_path):
    def read_site(row_count, seed):
        frame, features = make_incomplete_table(row_count, seed, hidden_signal=1.2)
        return cc.read_table(frame, features=features, given="_age")

    site_model = model.calibrate(read_site(500, 300))
    assert site_model.calibrated_model.site_correction is not None
    assert site_model.evaluate(read_site(1500, 301))["coverage"] > 0.93
    site_model.report(tmp_path / "report.html")
    assert "<b>The rules are not the whole decision" in (tmp_path / "report.html").read_text()
    case, original = (item.predict(*make_incomplete_table(1, 302))[0] for item in (site_model, model))
    assert case.residual == original.residual
    assert sum(case.explain().parts.values()) == pytest.approx(case.distances[case.nearest])


def test_a_class_that_one_fold_lacks_keeps_the_residual(tmp_path):
    frame, features = drop_age(make_incomplete_table(600, 0))
    frame.loc[0, "label"] = "angioma"
    model = cc.ConceptBottleneck(residual=True, folds=2).fit(frame, features, predictions=tmp_path / "held-out.csv")
    records = pd.read_csv(tmp_path / "held-out.csv")
    assert records.nearest[0] != "angioma"
    assert (records.filter(like="residual:").abs().sum(axis=1) > 0).all()
    assert model.evaluation["probe_difference"] > -0.02


def test_commands_read_the_codebook_key_and_write_the_residual(cli, tmp_path):
    frame, features = drop_age(make_incomplete_table(600, 0))
    frame.assign(image=frame.index).to_csv(table := tmp_path / "cases.csv", index=False)
    np.save(tmp_path / "features.npy", features)
    (tmp_path / "codebook.toml").write_text("residual = true\n")
    inputs = [table, "--features", tmp_path / "features.npy"]
    cli("fit", *inputs, "--codebook", tmp_path / "codebook.toml", "--out", directory := tmp_path / "model")
    for name in ("report.html", "README.md"):
        assert "of the decision margin" in (directory / name).read_text()
    assert json.loads(cli("evaluate", directory, *inputs, "--json").out)["probe_top1"] > 0.7
    expected = stack_values(cc.load(directory).predict(features=features), "residual")
    assert expected.any()
    for name, read_records in (("out.csv", pd.read_csv), ("out.parquet", pd.read_parquet)):
        cli("predict", directory, *inputs, "--out", tmp_path / name)
        assert read_records(tmp_path / name).filter(like="residual:").to_numpy() == pytest.approx(expected)


@pytest.mark.parametrize("options", [{"head": "clpc"}, {"head": "checklist"}, {"checklist": "points.toml"}])
def test_heads_with_fixed_weights_reject_the_residual(options):
    with pytest.raises(cc.InputError, match=rf"residual=True cannot be used with {next(iter(options))}="):
        cc.ConceptBottleneck(residual=True, positive="melanoma", **options)


def test_http_records_carry_the_residual(model, cases, tmp_path):
    np.save(tmp_path / "features.npy", make_incomplete_table(3, seed=100)[1])
    case = next(case for case in cases if not case.abstain)
    with create_client(model, [], tmp_path / "store", features=tmp_path / "features.npy") as client:
        body = {"case": case.to_dict(), "edits": {"veil": "yes"}}
        assert client.post("/api/correct", json=body).json() == case.correct({"veil": "yes"}).to_dict()
        del body["case"]["residual"]
        assert "needs `residual`" in client.post("/api/correct", json=body).text


@pytest.mark.full
def test_the_onnx_graph_includes_the_residual(model, tmp_path):
    import onnxruntime

    frame, features = make_incomplete_table(50, seed=100)
    model.export(tmp_path / "model.onnx")
    inputs = {"features": features, "given": frame[["_age"]].to_numpy(np.float32)}
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["distances", "residual"], inputs)
    for name, values in zip(["distances", "residual"], outputs, strict=True):
        assert values == pytest.approx(stack_values(model.predict(frame, features), name), abs=1e-3)
