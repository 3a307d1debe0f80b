"""A multilabel model through the Python interface and the command line."""

import json
import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score
from support.multilabel import LABELS, make_multilabel_table

import clearcbm as cc

POSITIVE = ["effusion", "mass"]


def fit_labels(frame, features, given=None, **options):
    return cc.ConceptBottleneck(**options).fit(
        cc.read_table(frame, features=features, label=LABELS, given=given, task="multilabel")
    )


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("multilabel")
    frame, features, _ = make_multilabel_table(900)
    model = fit_labels(frame, features, positive=POSITIVE, sensitivity=0.9)
    model.save(directory / "model")
    new_frame, new_features, _ = make_multilabel_table(400, seed=1)
    new_frame.assign(_site=np.arange(400) % 2).to_csv(directory / "new.csv", index=False)
    np.save(directory / "new.npy", new_features)
    return SimpleNamespace(
        model=model,
        directory=directory / "model",
        frame=new_frame,
        features=new_features,
        cases=model.predict(features=new_features),
        table_arguments=(directory / "new.csv", "--features", directory / "new.npy"),
    )


def test_record_has_targets_in_place_of_one_class_and_refer_is_their_union(study):
    records = [case.to_dict() for case in study.cases]
    assert records[0].keys() >= {"targets", "refer", "abstain", "concepts"}
    assert not records[0].keys() & {"label", "nearest", "label_set", "probabilities", "distances", "risk"}
    for record in records:
        assert list(record["targets"]) == LABELS
        assert record["refer"] == any(record["targets"][name]["refer"] for name in POSITIVE)
        assert record["targets"]["hernia"]["refer"] is None
    assert {record["refer"] for record in records} == {False, True}
    label_sets = {tuple(sorted(target["label_set"])) for record in records for target in record["targets"].values()}
    assert label_sets - {()} == {("no",), ("yes",), ("no", "yes")}


def test_unfamiliar_case_abstains_on_every_label_and_is_referred(study):
    (case,) = study.model.predict(features=-study.features[:1])
    assert case.abstain and case.refer
    assert [target["label_set"] for target in case.targets.values()] == [[]] * 3


def test_unreadable_case_has_no_probability_and_is_referred(study):
    record = cc.Case("broken.jpg", study.model.calibrated_model, error="corrupt").to_dict()
    assert record["abstain"] and record["refer"]
    assert record["targets"]["mass"] == {"probability": None, "label_set": [], "refer": True}
    assert record["targets"]["hernia"]["refer"] is None


def test_metrics_match_scikit_learn_on_the_cases_where_each_label_is_known(study):
    evaluation = study.model.evaluate(study.frame, study.features)
    for name in LABELS:
        is_known = (study.frame[name] != "").to_numpy()
        truth = (study.frame[name] == "1").to_numpy()[is_known]
        targets = pd.DataFrame([case.targets[name] for case in study.cases])[is_known]
        decisions = (targets.refer if name in POSITIVE else targets.probability > 0.5).to_numpy(bool)
        is_covered = [
            ("yes" if value else "no") in items for value, items in zip(truth, targets.label_set, strict=True)
        ]
        expected = {
            "rows": is_known.sum(),
            "auroc": roc_auc_score(truth, targets.probability),
            "average_precision": average_precision_score(truth, targets.probability),
            "sensitivity": decisions[truth].mean(),
            "specificity": 1 - decisions[~truth].mean(),
            "coverage": np.mean(is_covered),
        }
        assert {key: evaluation["targets"][name][key] for key in expected} == pytest.approx(expected)
    for key in ("auroc", "average_precision", "sensitivity", "specificity"):
        assert evaluation[f"macro_{key}"] == pytest.approx(evaluation.to_frame()[key].mean())
    assert evaluation["macro_auroc"] > 0.8


def test_one_intervention_updates_every_label(study):
    case = max(study.cases[:50], key=lambda case: case.concepts["round"] * (1 - case.concepts["round"]))
    present, absent = (case.correct({"round": value, "opacity": value, "air": value}) for value in ("yes", "no"))
    assert all(present.probabilities[name] > absent.probabilities[name] for name in LABELS)
    assert cc.Case.from_dict(case.calibrated_model, present.to_dict()).targets == present.targets


def test_each_label_has_its_own_rule_explanation_and_counterfactual(study):
    assert [rule.lines[0].name for rule in study.model.rules().values()] == ["blunting", "round", "air"]
    case = next(case for case in study.cases if max(case.probabilities.values()) < 0.2)
    for name in LABELS:
        assert sum(case.explain(name).parts.values()) == pytest.approx(case.select_target(name).distances[name])
    corrected = case.correct(case.counterfactual("effusion").edits)
    assert corrected.probabilities["effusion"] > 0.5
    assert case.counterfactual("not effusion").edits == {}


def test_first_stage_is_stored_once_and_loaded_model_gives_the_same_records(study):
    stored_model = json.loads((study.directory / "model.json").read_text())["model"]
    assert "predictor" in stored_model and all("predictor" not in node for node in stored_model["targets"].values())
    loaded = pickle.loads(pickle.dumps(cc.load(study.directory)))
    assert [case.to_dict() for case in loaded.predict(features=study.features[:20])] == [
        case.to_dict() for case in study.cases[:20]
    ]
    assert "3 yes/no labels" in repr(loaded) and loaded.classes == tuple(LABELS)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_tables_of_records_have_columns_for_each_label(study, cli, tmp_path, suffix):
    cli("predict", study.directory, *study.table_arguments, "--out", path := tmp_path / f"records{suffix}")
    table = pd.read_csv(path) if suffix == ".csv" else pd.read_parquet(path)
    expected = study.cases.to_frame()
    assert list(table) == list(expected)
    assert np.allclose(table["probability:mass"], [case.targets["mass"]["probability"] for case in study.cases])
    assert table["refer:mass"].tolist() == [case.targets["mass"]["refer"] for case in study.cases]
    label_set = study.cases[0].targets["hernia"]["label_set"]
    assert list(np.atleast_1d(table["label_set:hernia"][0])) == (
        [" | ".join(label_set)] if suffix == ".csv" else label_set
    )


def test_commands_print_a_line_for_each_label(study, cli, tmp_path):
    summary = cli("evaluate", study.directory, *study.table_arguments, "--by", "_site", "--readings").out
    assert "  mass *  " in summary and "  hernia  " in summary and "The model alone has a mean AUROC" in summary
    assert "macro_auroc" in json.loads(cli("evaluate", study.directory, *study.table_arguments, "--json").out)
    assert cli("rules", study.directory).out.count(" against not ") == 3
    arguments = ("explain", study.directory, *study.table_arguments[1:], "--row", 0, "--why-not", "hernia")
    assert "For each label alone" in cli(*arguments, "--out", tmp_path / "case.html").out
    assert (tmp_path / "case.html").read_text().count("Distance to the rule for") == 3
    assert "| mass \\* |" in (study.directory / "README.md").read_text()
    assert "For all 3 sets together, the lower bound is 85%" in (study.directory / "report.html").read_text()


def test_calibration_on_another_form_of_the_table_changes_the_labels_to_refer_for(study):
    known = study.frame[study.frame.mass != ""]
    cells = ["|".join(name for name in LABELS if row[name] == "1") or "none" for _, row in known.iterrows()]
    dataset = study.model.read(
        known.drop(columns=LABELS).assign(findings=cells), study.features[known.index], label="findings"
    )
    model = study.model.calibrate(dataset, positive="hernia", sensitivity=0.8)
    referrals = [case.targets["hernia"]["refer"] for case in model.predict(features=study.features[known.index])]
    assert np.mean(np.array(referrals)[known.hernia == "1"]) >= 0.8 and np.mean(referrals) < 0.8
    assert model.predict(features=study.features[:1])[0].targets["mass"]["refer"] is None
    strict_cases = study.model.calibrate(confidence=0.99).predict(features=study.features)
    sizes = [sum(len(case.targets["effusion"]["label_set"]) for case in cases) for cases in (study.cases, strict_cases)]
    assert sizes[0] < sizes[1]


def test_new_spelling_of_a_listed_label_is_rejected_and_not_read_as_no():
    frame, features, labels = make_multilabel_table(200)
    cells = pd.Series(["|".join(np.array(LABELS)[row]) or "No Finding" for row in labels])
    frame = frame.drop(columns=LABELS).assign(label=cells)
    model = cc.ConceptBottleneck(task="multilabel").fit(frame, features)
    with pytest.raises(cc.InputError, match="holds 'masses', which is not known to mean yes or no"):
        model.evaluate(frame.assign(label=cells.str.replace("mass", "masses")), features)


def test_folds_residual_covariates_and_few_annotations_work_together(tmp_path):
    frame, features, labels = make_multilabel_table(500, residual_weight=3)
    frame.loc[100:, "blunting":] = ""
    frame.loc[frame.index[labels[:, 2]][1:], "hernia"] = "0"  # one case is left, so one fold trains without it
    frame = frame.assign(
        split="train", age=np.round(50 + 15 * labels[:, 1] + np.random.default_rng(0).normal(0, 10, 500))
    )
    dataset = cc.read_table(frame, features=features, label=LABELS, given="age", task="multilabel")
    model = cc.ConceptBottleneck(folds=3, residual=True, positive="effusion").fit(
        dataset, predictions=tmp_path / "held-out.csv"
    )
    records = pd.read_csv(tmp_path / "held-out.csv")
    auroc = roc_auc_score(records["true:effusion"] == "yes", records["probability:effusion"])
    assert auroc == pytest.approx(model.evaluation["targets"]["effusion"]["auroc"]) and auroc > 0.85
    assert records["true:mass"].isna().tolist() == (frame.mass == "").tolist()
    case = model.predict(features=features[:1], given={"age": 80})[0]
    assert case.explain("effusion").parts["(residual)"] == pytest.approx(case.residual["effusion"]) != 0
    assert case.correct({"age": 30}).probabilities["mass"] < case.probabilities["mass"]
    assert cc.Case.from_dict(model.calibrated_model, case.to_dict()).targets == case.targets


def test_suggest_questions_a_flipped_label():
    frame, features, _ = make_multilabel_table(400)
    frame = frame.assign(split="train", effusion=np.where(features[:, 0] > np.median(features[:, 0]), "1", "0"))
    frame.loc[row := features[:, 0].argmax(), "effusion"] = "0"
    issues = fit_labels(frame, features).suggest(frame, features).recheck_labels
    assert (row, "not effusion", "effusion") in [(issue["index"], issue["label"], issue["likely"]) for issue in issues]


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda study: study.cases[0].label, "use `targets`"),
        (lambda study: study.cases[0].label_set, "use `targets`"),
        (lambda study: study.cases[0].explain("edema"), "choose from not effusion, effusion"),
        (lambda study: study.model.rules(checklist="points.toml"), "a checklist needs one class"),
        (lambda study: study.model.evaluate(study.frame, study.features, against="air"), "compares predictions of one"),
        (lambda study: study.model.calibrate(study.frame.assign(mass=""), study.features), "no calibration row is yes"),
        (lambda study: fit_labels(study.frame, study.features, positive="edema"), "unknown label 'edema'"),
        (
            lambda study: fit_labels(study.frame.assign(mass="0"), study.features),
            "no training row has the class 'mass'",
        ),
        (lambda study: fit_labels(study.frame, study.features, strategy="joint"), "every label shares it"),
        (
            lambda study: fit_labels(study.frame, study.features, head="checklist", positive="mass"),
            "scores one outcome",
        ),
        (
            lambda study: cc.ConceptBottleneck(task="multilabel").fit(cc.read_table(study.frame, label="mass")),
            "pass task='multilabel' to read_table",
        ),
    ],
)
def test_operation_with_no_meaning_is_rejected_with_the_reason(study, operation, message):
    with pytest.raises(cc.InputError, match=message):
        operation(study)


@pytest.mark.full
def test_onnx_graph_gives_the_same_labels(study, tmp_path):
    import onnxruntime

    study.model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    values = session.run(None, {"features": study.features})
    outputs = dict(zip((output.name for output in session.get_outputs()), values, strict=True))
    frame = study.cases.to_frame()
    assert np.allclose(outputs["probabilities"], frame[[f"probability:{name}" for name in LABELS]], atol=1e-4)
    assert np.array_equal(outputs["label_refer"], frame[[f"refer:{name}" for name in POSITIVE]])
    assert np.array_equal(outputs["refer"], frame.refer) and np.array_equal(outputs["abstain"], frame.abstain)
    assert outputs["label_set"][:, 2, 1].tolist() == ["yes" in items for items in frame["label_set:hernia"]]
