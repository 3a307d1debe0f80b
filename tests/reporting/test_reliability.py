"""Reliability flags, for concepts that are unpredictable or that the class determines. The data are synthetic."""

from dataclasses import replace

import numpy as np
import pytest
from support.helpers import make_synthetic_table

import clearcbm as cc
from clearcbm.reporting.model.rules import build_rules


@pytest.fixture(scope="module")
def class_level_model():
    frame, features = make_synthetic_table(1000, noise=0.3)
    rng = np.random.default_rng(0)
    is_nevus = frame["label"] == "nevus"
    frame["exact"] = np.where(is_nevus, "yes", "no")
    frame["nearly"] = np.where(is_nevus ^ (rng.random(1000) < 0.01), "yes", "no")
    frame["one_value"] = np.where(is_nevus, "flat", np.where(frame["hair"] == "yes", "raised", "sunken"))
    is_visible = is_nevus ^ (rng.random(1000) < 0.05)
    frame["visible"] = np.where(is_visible, "yes", "no")
    frame["graded"] = 0.123 + 0.7 * is_nevus + rng.uniform(0, 0.001, 1000)
    return cc.ConceptBottleneck().fit(frame, np.column_stack([features, 5 * is_visible]).astype(np.float32))


def test_concept_independent_of_the_features_is_flagged_unreliable():
    frame, features = make_synthetic_table(1500)
    frame["hair"] = ["yes" if row % 9 == 0 else "no" for row in range(1500)]
    evaluation = cc.ConceptBottleneck().fit(frame, features).evaluation
    assert [name for name, metrics in evaluation["concepts"].items() if not metrics["trusted"]] == ["hair"]
    assert "not to be trusted: hair" in str(evaluation)


@pytest.mark.parametrize("name", ["exact", "nearly", "one_value", "graded"])
def test_class_determined_concept_is_inconclusive(class_level_model, name):
    metrics = class_level_model.evaluation["concepts"][name]
    assert metrics["verdict"] == "not judged" and metrics["trusted"] is None
    (warning,) = (text for text in class_level_model.evaluation.get_warnings() if name in text)
    assert "cannot be judged, because the class determines them" in warning


def test_concept_with_predictable_within_class_variation_is_reliable(class_level_model):
    concepts = class_level_model.evaluation["concepts"]
    assert concepts["visible"]["verdict"] == concepts["hair"]["verdict"] == "trusted"


def test_rules_flag_each_line_and_print_each_footnote_once(class_level_model):
    text = str(class_level_model.rules(most=None))
    assert text.count("[not judged]") > 3 and "[not judged for flat]" in text
    assert text.count("[not judged] The model's score for") == 1 and "The class determines it" in text


def test_unevaluated_concepts_are_flagged_in_rules_and_explanations(feature_model):
    model = replace(feature_model.model.calibrated_model, concept_metrics=None)
    rules = build_rules(model)
    assert "veil: present [not judged]" in str(rules)
    assert rules["melanoma"].to_dict()["lines"][0]["doubt"]["mark"] == "not judged"
    case = replace(feature_model.model.predict(features=feature_model.features[:1])[0], calibrated_model=model)
    assert "%) [not judged]" in str(case.explain())
