"""Rules and explanations agree with the model's distances, and their text is unambiguous."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import make_clinic_table, make_synthetic_table

import clearcbm as cc
from clearcbm.data.covariates import Covariate
from clearcbm.data.schema import Concept, ConceptSchema
from clearcbm.explain.contributions import build_variables, split_into_terms
from clearcbm.models.covariates import CovariateIndicator, CovariateIndicators
from clearcbm.reporting.phrases import format_levels

SCHEMA = ConceptSchema(
    (Concept("blue_veil"), Concept("streaks", ("absent", "irregular", "regular")), Concept("redness", range=(1, 5)))
)
INDICATORS = CovariateIndicators(
    (Covariate("_age", "number"), Covariate("site", "category", ("arm", "back", "face", "sole"))),
    (
        CovariateIndicator(0, 60, 0.5),
        CovariateIndicator(0, 80, 0.1),
        CovariateIndicator(1, 0, 0.3),
        CovariateIndicator(1, 2, 0.2),
    ),
)
VARIABLES = build_variables(SCHEMA, INDICATORS)
INPUT_COUNT = 9


@given(st.integers(0, 10_000))
def test_term_costs_sum_to_the_distance(seed):
    rng = np.random.default_rng(seed)
    covariates = np.where(rng.random(2) < 0.3, np.nan, [rng.integers(40, 100), rng.integers(4)])
    inputs = INDICATORS.build_head_inputs(SCHEMA.apply_activation(rng.normal(0, 2, (1, 5))), covariates[None])[0]
    coefficients = rng.normal(size=INPUT_COUNT) * (rng.random(INPUT_COUNT) < 0.7)
    terms, min_distance = split_into_terms(VARIABLES, coefficients, 0.7)
    total_cost = sum(term.compute_cost(inputs) for term in terms)
    assert min_distance + total_cost == pytest.approx(0.7 + coefficients @ inputs, abs=1e-5)
    assert all(-1e-6 <= term.compute_cost(inputs) <= term.weight + 1e-6 for term in terms)


@pytest.mark.parametrize(
    ("nonzero_coefficients", "expected_phrase"),
    [
        ({0: 1}, "blue veil: absent"),
        ({1: 1}, "streaks: irregular or regular"),
        ({1: -1, 2: 0.2}, "streaks: absent"),
        ({2: 1}, "streaks: not irregular"),
        ({4: -1}, "redness: high"),
        ({5: 1, 6: -0.1}, "age 60 or under"),
        ({5: 1, 6: -1}, "age 60 or under, or over 80"),
        ({5: -1, 6: 1}, "age over 60 up to 80"),
        ({5: -1, 6: -0.2}, "age over 60"),
        ({8: 1}, "site is not face"),
    ],
)
def test_each_variable_formats_as_one_condition(nonzero_coefficients, expected_phrase):
    coefficients = np.array([nonzero_coefficients.get(index, 0.0) for index in range(INPUT_COUNT)])
    (term,), _ = split_into_terms(VARIABLES, coefficients, 0)
    assert format_levels(term.variable, term.preferred_levels) == expected_phrase


def test_frequencies_count_annotated_cases_or_are_labeled_as_estimates():
    frame, features = make_synthetic_table(400)
    frame["split"] = ["train"] * 300 + ["val"] * 100
    melanoma_rows = frame.index[:300][frame.label[:300] == "melanoma"]
    frame.loc[melanoma_rows[:2], "veil"] = "yes"
    frame.loc[melanoma_rows[2:], "veil"] = ""
    frame.loc[melanoma_rows, "dots"] = ""
    rule = cc.ConceptBottleneck().fit(frame, features).rules(None)["melanoma"]
    lines = {line.name: line for line in rule.lines}
    assert str(lines["veil"].class_frequency) == "2 of 2 annotated (100%)"
    assert "estimated from scores" in str(lines["dots"].class_frequency)
    assert lines["dots"].to_dict()["in_class"]["estimated"]
    other_rows = frame[:300][frame.label[:300] != "melanoma"]
    assert f"{(other_rows.veil == 'yes').sum()} of {len(other_rows)} annotated" in str(rule)


@pytest.mark.parametrize("max_lines", [1, 2, 3])
def test_truncated_rule_keeps_the_greatest_weights(feature_model, max_lines):
    for label, full_rule in feature_model.model.rules(None).items():
        rule = feature_model.model.rules(max_lines)[label]
        assert len({line.name for line in full_rule.lines}) == len(full_rule.lines) == max_lines + rule.omitted_lines
        for terms, all_terms in ((rule.lines, full_rule.lines), (rule.items, full_rule.items)):
            assert sorted(term.weight for term in terms) == sorted(term.weight for term in all_terms)[-max_lines:]


@pytest.mark.parametrize("head", ["weighted", "clpc", "logistic"])
def test_two_classes_share_one_rule_whose_limit_is_the_decision_boundary(cli, tmp_path, head):
    frame, features = make_clinic_table(400)
    model = cc.ConceptBottleneck(head=head).fit(frame, features)
    model.save(tmp_path / "model")
    assert cli("rules", tmp_path / "model").out.count("speaks for") == 1
    assert (tmp_path / "model/report.html").read_text().count('class="rule"') == 1
    rules = json.loads(cli("rules", tmp_path / "model", "--json", "--all").out)
    assert (rules["benign"]["mirror_of"], rules["malignant"]["mirror_of"]) == ("malignant", None)
    rule = rules["malignant"]
    for case in model.predict(features=features[:20]):
        total_cost = 0
        for line in rule["lines"]:
            for value, cost in line["costs"].items():
                score = case.concepts[line["name"] if value in ("present", "absent") else f"{line['name']}={value}"]
                total_cost += cost * (1 - score if value == "absent" else score)
        expected_margin = (case.distances["malignant"] - case.distances["benign"]) / 2
        assert total_cost - rule["limit"] == pytest.approx(expected_margin, abs=1e-5)


def test_text_output_contains_no_raw_score_names(feature_model):
    case = feature_model.model.predict(features=feature_model.features[:1])[0].correct({"streaks": "absent"})
    results = [method(label) for label in case.distances for method in (case.explain, case.counterfactual)]
    assert "=" not in "".join(map(str, [feature_model.model.rules(None), *results]))
