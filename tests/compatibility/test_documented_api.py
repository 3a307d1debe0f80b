"""Every Python name, keyword and attribute that the user docs of release 0.3.0 show still works."""

import inspect

import numpy as np
import pytest
from support.helpers import make_class_scores, make_synthetic_table

import clearcbm as cc

# {callable: "positional parameters, in order * other keywords"}
SIGNATURES = {
    cc.read_table: "source * codebook image label split group region concepts given ignore root features unknown "
    "blank_absent blank_unknown",
    cc.load: "folder device precision backbone",
    cc.ConceptBottleneck: "* features scheduler head checklist strategy concept_training confidence coverage "
    "false_alarms positive sensitivity folds seed backbone image_size device precision skip_unreadable finetune "
    "finetune_blocks epochs learning_rate augment batch_size solver sparsity binarisation concept_weight neighbours "
    "pseudo_weight structure_weight denoise reference",
    cc.ConceptBottleneck.fit: "self data features predictions against by",
    cc.ConceptBottleneck.evaluate: "self data * by readings against",
    cc.ConceptBottleneck.calibrate: "self data * confidence coverage sensitivity positive",
    cc.ConceptBottleneck.predict: "self inputs features * readings given region codebook keep",
    cc.ConceptBottleneck.stream: "self inputs features * readings given region codebook keep",
    cc.ConceptBottleneck.embed: "self inputs",
    cc.ConceptBottleneck.rules: "self most checklist",
    cc.ConceptBottleneck.suggest: "self data * count",
    cc.ConceptBottleneck.report: "self file evaluation",
    cc.ConceptBottleneck.save: "self folder",
    cc.ConceptBottleneck.export: "self file",
    cc.Case.explain: "self label",
    cc.Case.correct: "self edits",
    cc.Case.counterfactual: "self label",
    cc.Case.greedy_edits: "self label by",
    cc.Case.heat_maps: "self close_up",
    cc.PrototypeClassifier: "method",
    cc.PrototypeClassifier.fit: "self X y concepts",
    cc.PrototypeClassifier.conformalize: "self X y * confidence coverage groups",
}
CASE_FIELDS = (
    "image label nearest label_set abstain outlier_p probabilities distances concepts error risk refer "
    "edited edits suggested given guaranteed"
)
EVALUATION_KEYS = (
    "top1 auroc coverage set_size concept_macro_f1 classes concepts intervals shifted sensitivity specificity ppv npv "
    "referred prevalence outcomes brier mean_risk curves with_readings balanced_accuracy reject_ratio "
    "top1_commonest_class left_out classes_not_scored by"
)
SUGGESTION_FIELDS = (
    "annotate recheck doubt not_checked recheck_labels labels_questioned label_doubt classes_not_checked"
)
TABLE_NAMES = "overall classes by concepts values comparison"
PLOT_NAMES = "roc risk-calibration decision-curve confusion calibration corrections correlations"


@pytest.fixture(scope="module")
def dataset():
    frame, features = make_synthetic_table(400)
    frame = frame.assign(age=20 + np.arange(400) % 60, _site=["north", "south"] * 200, _doctor=frame.label)
    frame.loc[::5, "veil"] = None
    return cc.read_table(frame, given="age", features=features)


@pytest.fixture(scope="module")
def model(dataset):
    return cc.ConceptBottleneck(positive="melanoma").fit(dataset, against="_doctor", by="_site")


def find_missing_attributes(value, names):
    return [name for name in names.split() if not hasattr(value, name)]


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__qualname__)
def test_signature_keeps_its_documented_parameters(function):
    positional_names, _, keywords = SIGNATURES[function].partition("*")
    parameters = list(inspect.signature(function).parameters)
    assert parameters[: len(positional_names.split())] == positional_names.split()
    assert set(keywords.split()) <= set(parameters)


def test_cases_keep_their_fields_and_methods(model, dataset):
    cases = model.predict(dataset, keep=["_site"])
    assert isinstance(dataset, cc.Dataset) and isinstance(cases[0], cc.Case)
    assert cases.shifted is False
    assert "_site" in cases.to_frame()
    case = cases[0].correct({"streaks": "irregular", "age": 63})
    assert find_missing_attributes(case, CASE_FIELDS) == []
    assert case.to_dict().keys() == {*CASE_FIELDS.split(), "_site"}
    explanation = case.explain()
    assert sum(explanation.parts.values()) == pytest.approx(explanation.distance)
    assert explanation.plot().axes
    counterfactual = cases[0].counterfactual("nevus")
    assert counterfactual.reachable and counterfactual.proven
    assert cases[0].correct(counterfactual.edits).nearest == "nevus"
    assert cases[0].next_question() in dataset.schema.names


def test_a_checklist_case_keeps_its_points(dataset, tmp_path):
    model = cc.ConceptBottleneck(head="checklist", positive="melanoma").fit(dataset)
    model.rules(checklist=tmp_path / "points.toml")
    refitted = cc.ConceptBottleneck(checklist=tmp_path / "points.toml", positive="melanoma").fit(dataset)
    assert refitted.predict(dataset)[0].points == model.predict(dataset)[0].points


def test_evaluation_keeps_its_keys_tables_and_plots(model):
    evaluation = model.evaluation
    assert set(EVALUATION_KEYS.split()) <= evaluation.keys()
    assert {"metric", "model", "other", "difference", "interval", "p", "rows", "groups", "left_out"} <= set(
        evaluation["against"]
    )
    for name in f"{TABLE_NAMES} {PLOT_NAMES}".split():
        assert len(evaluation.to_frame(of=name))
    for name in PLOT_NAMES.split():
        assert evaluation.plot(chart=name).axes


def test_rules_and_suggestions_keep_their_fields(model, dataset):
    rule = model.rules(most=None)["melanoma"]
    assert find_missing_attributes(rule, "lines items offset") == []
    assert find_missing_attributes(rule.items[0], "present weight") == []
    suggestions = model.suggest(dataset, count=10)
    assert find_missing_attributes(suggestions, SUGGESTION_FIELDS) == []
    assert {"index", "row", "image"} <= suggestions.annotate[0].keys()


def test_prototype_classifier_keeps_its_attributes_and_methods():
    classifier = cc.PrototypeClassifier(method="weighted").fit(*make_class_scores())
    scores, labels = make_class_scores(seed=1)
    classifier.conformalize(scores, labels, confidence=0.95)
    assert classifier.prototypes_.shape == (4, 12)
    assert classifier.predict_set(scores)[np.arange(len(scores)), classifier.predict(scores)].all()
    assert str(classifier.rules()) and str(classifier.explain(scores[0]))


def test_input_error_is_a_value_error():
    assert issubclass(cc.InputError, ValueError)
