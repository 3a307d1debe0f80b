"""The commands, run in this process."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from support.helpers import make_synthetic_table, read_rows

import clearcbm as cc

RECORD_FIELDS = "image label nearest label_set abstain outlier_p probabilities distances concepts error"


def test_fit_and_evaluate_with_custom_column_names(cli, tmp_path):
    frame, features = make_synthetic_table(400)
    frame = frame.rename(columns={"label": "Diagnosis"})
    frame = frame.assign(Patient=[f"p{index // 2}" for index in range(400)], site=["north", "south"] * 200)
    frame.to_excel(tmp_path / "cases.xlsx", index=False)
    np.save(tmp_path / "f.npy", features)
    features_flag = ("--features", tmp_path / "f.npy")
    column_flags = ("--label", "diagnosis", "--group", "patient", "--ignore", "site")
    output = cli("fit", tmp_path / "cases.xlsx", "--out", tmp_path / "m", *column_flags, *features_flag).out
    assert "clearcbm rules" in output

    frame[frame.columns[::-1]].to_csv(tmp_path / "reordered.csv", index=False)
    output_flags = ("--json", "--by", "site", "--out", tmp_path / "r.html")
    metrics = json.loads(cli("evaluate", tmp_path / "m", tmp_path / "reordered.csv", *features_flag, *output_flags).out)
    expected = cc.load(tmp_path / "m").evaluation
    assert {name: metrics[name] for name in expected} == expected
    assert metrics["by"]["north"]["rows"] + metrics["by"]["south"]["rows"] == metrics["rows"] == 2 * metrics["groups"]
    assert "north" in (tmp_path / "r.html").read_text()


def test_model_reuses_the_features_of_its_training_table(feature_model):
    dataset = cc.read_table(feature_model.table)
    model = cc.ConceptBottleneck(features=feature_model.features_path).fit(dataset)
    assert model.evaluate(dataset) == model.evaluate(feature_model.table) == feature_model.model.evaluation
    with pytest.raises(cc.InputError, match="no such file"):
        model.evaluate(make_synthetic_table(seed=1)[0])
    assert [case.image for case in model.predict(dataset)] == feature_model.frame.image.tolist()


def test_predict_continues_after_an_unreadable_image(cli, image_model, tmp_path):
    corrupt_path = tmp_path / "=bad.jpg"
    corrupt_path.write_bytes(b"broken")
    shutil.copy(image_model.images[0], tmp_path / "good.jpg")
    table_path = tmp_path / "list.csv"
    table_path.write_text("image\ngood\n=bad.jpg\n")
    output = cli("predict", image_model.directory, corrupt_path, tmp_path, table_path, status=3).out
    records = [json.loads(line) for line in output.splitlines()]
    assert [record["nearest"] is None for record in records] == [True, True, False, False, True]
    for record in records:
        assert " ".join(record) == RECORD_FIELDS
        assert bool(record["error"]) == (record["nearest"] is None)
        assert record["abstain"] == (not record["label_set"])

    for name in ("out.csv", "out.parquet"):
        cli("predict", image_model.directory, table_path, "--out", tmp_path / name, status=3)
    valid_row, error_row = read_rows(tmp_path / "out.csv")
    assert (error_row["image"], error_row["label"], error_row["concept:streaks"]) == ("'=bad.jpg", "", "")
    parquet = pd.read_parquet(tmp_path / "out.parquet")
    expected_distance = records[3]["distances"]["mole-like"]
    assert float(valid_row["distance:mole-like"]) == parquet["distance:mole-like"][0] == expected_distance
    assert list(parquet.label_set[0]) == valid_row["label_set"].split(" | ") == records[3]["label_set"]


@pytest.mark.parametrize(("suffix", "signature"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("html", b"<!doctype")])
def test_explain_applies_interventions_and_writes_each_format(cli, image_model, tmp_path, suffix, signature):
    output_path = tmp_path / f"e.{suffix}"
    flags = ("--set", "colour=pink", "--why-not", "melanoma-like", "--out", output_path)
    text = cli("explain", image_model.directory, image_model.images[0], *flags).out
    for expected in ("Edited", "(colour: pink)", "rule for melanoma-like"):
        assert expected in text
    is_guaranteed = image_model.model.predict(image_model.images[0])[0].correct({"colour": "pink"}).guaranteed
    assert ("each with 1 reading" if is_guaranteed else "no longer applies") in text
    assert output_path.read_bytes().startswith(signature)


def test_calibrate_rules_suggest_and_explain_accept_features(cli, feature_model, tmp_path):
    frame, features = make_synthetic_table(300, seed=1)
    frame[["image", "label"]].to_csv(tmp_path / "site.csv", index=False)
    np.save(tmp_path / "site.npy", features)
    site_inputs = (tmp_path / "site.csv", "--features", tmp_path / "site.npy")
    cli("calibrate", feature_model.directory, *site_inputs, "--out", tmp_path / "m", "--confidence", 0.9)
    decision_rule = cc.load(tmp_path / "m").calibrated_model.decision_rule
    assert (len(decision_rule.rows), decision_rule.confidence) == (300, 0.9)
    assert cli("rules", tmp_path / "m").out.strip() == str(feature_model.model.rules())

    features_flag = ("--features", feature_model.features_path)
    assert "fully annotated" in cli("suggest", feature_model.directory, feature_model.table, *features_flag).out
    report = json.loads(cli("explain", feature_model.directory, *features_flag, "--row", 3, "--json").out)
    assert report["case"]["concepts"] == feature_model.model.predict(features=feature_model.features)[3].concepts


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit nowhere.csv --out {output}", "nowhere.csv is missing"),
        ("fit {table} --out {output}", "no such file"),
        ("fit {table} --out {table} --features {features}", "also an input"),
        ("fit {table} --out {short} --features {features}", "not a writable directory"),
        ("fit {table} --out {output} --features {features} --confidence 95", "between 0.5 and"),
        ("fit {table} --out {output} --features {features} --finetune", "needs images"),
        ("fit {table} --out {output} --features {features} --group patient", "no column 'patient'"),
        ("fit {table} --out {output} --features {table}", "numpy.save"),
        ("fit {table} --out {output} --features {short}", "5 rows of features for 600"),
        ("fit {table} --out {output} --features {nan}", "row 7"),
        ("fit {image_table} --out {output} --backbone no_such_network", "neither a directory nor"),
        ("fit {image_table} --out {output} --backbone {backbone} --device tpu", "unknown device 'tpu'"),
        ("predict {model} --features {narrow}", "fitted on 24"),
        ("predict {model} {table} --features {short}", "5 rows of features for 600"),
        ("predict {model} {table}", "pass --features"),
        ("predict {model}", "no inputs to predict"),
        ("predict {model} {table} --features {features} --out {table}", "also an input"),
        ("predict {model} --features {features} --out {output}.xlsx", "must end in"),
        ("rules {output}", "does not exist"),
        ("evaluate {model} {table} --features {features} --by site", "column 'site'"),
        ("explain {model} --features {features}", "--row"),
        ("explain {model} --features {features} --row 0 --set veil", "concept=value"),
        ("explain {model} --features {features} --row 0 --why-not naevus", "choose from keratosis"),
        ("explain {image_model} nowhere.jpg", "nowhere.jpg: no such file"),
        ("calibrate {model} {table} --features {features} --out {output}", "used in training"),
        ("review {model} --host 192.0.2.1", "CLEARCBM_TOKEN"),
        ("demo --out {nonempty_directory}", "contains other files"),
    ],
)
def test_invalid_input_exits_with_status_2_and_no_output(
    cli, feature_model, image_model, backbone, tmp_path, command, message
):
    paths = {
        "table": feature_model.table,
        "features": feature_model.features_path,
        "model": feature_model.directory,
        "image_table": image_model.table,
        "image_model": image_model.directory,
        "backbone": backbone,
        "output": tmp_path / "output",
        "nonempty_directory": tmp_path,
    }
    features = feature_model.features
    invalid_features = {"short": features[:5], "narrow": features[:, :5], "nan": features.copy()}
    invalid_features["nan"][7, 2] = np.nan
    for name, array in invalid_features.items():
        paths[name] = tmp_path / f"{name}.npy"
        np.save(paths[name], array)
    captured = cli(*(token.format(**paths) for token in command.split()), status=2)
    assert message in captured.err
    assert not captured.out
    assert not paths["output"].exists()


def test_calibrate_changes_confidence_without_a_table(cli, feature_model, tmp_path):
    def predict_sets(model):
        return [case.label_set for case in model.predict(features=feature_model.features)]

    cli("calibrate", feature_model.directory, "--confidence", 0.8, "--coverage", "per-class", "--out", tmp_path / "m")
    refitted = cc.ConceptBottleneck(confidence=0.8, coverage="per-class")
    refitted.fit(feature_model.frame, feature_model.features)
    assert predict_sets(cc.load(tmp_path / "m")) == predict_sets(refitted) != predict_sets(feature_model.model)
    assert "no argument to apply" in cli("calibrate", feature_model.directory, "--out", tmp_path / "same", status=2).err
