"""`discover`, and the loop through `annotate` and `fit` that removes a missing concept."""

import base64
import re
import tomllib

import numpy as np
import pandas as pd
import pytest
from support.helpers import read_rows

import clearcbm as cc
from clearcbm.metrics.clinical import compute_auroc
from clearcbm.server.annotation import AnnotationInputs, AnnotationService

# The probability of each finding in the two classes.
FREQUENCIES = {"veil": (0.3, 0.7), "dots": (0.5, 0.5), "streaks": (0.1, 0.8), "ruler": (0.05, 0.5)}
HIDDEN_NAMES = ["streaks", "ruler"]


def make_cohort(seed, row_count=900):
    """Return a synthetic table and its features, which depend on the class only through `FREQUENCIES`."""
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) % 2
    findings = rng.random((row_count, len(FREQUENCIES))) < np.array(list(FREQUENCIES.values())).T[labels]
    features = findings @ rng.normal(size=(len(FREQUENCIES), 32)) + 0.8 * rng.normal(size=(row_count, 32))
    frame = pd.DataFrame(np.where(findings, "yes", "no"), columns=list(FREQUENCIES))
    frame["image"] = [f"<i>{index}</i>.jpg" for index in range(row_count)]
    frame["label"] = np.array(["<b>benign", 'malignant"'])[labels]
    frame["split"] = rng.choice(["train", "val", "test"], row_count, p=[0.7, 0.15, 0.15])
    return frame, features.astype(np.float32)


def discover_concepts(frame, features, file=None):
    dataset = cc.read_table(frame, features=features)
    return cc.ConceptBottleneck(head="logistic").fit(dataset).discover(dataset, file)


@pytest.mark.parametrize("seed", range(3))
def test_each_hidden_factor_gets_a_direction_and_complete_concepts_get_none(seed):
    frame, features = make_cohort(seed)
    is_training = (frame.split == "train").to_numpy()
    directions = discover_concepts(frame.drop(columns=HIDDEN_NAMES), features).directions
    best_indices = set()
    for name in HIDDEN_NAMES:
        has_finding = (frame[name] == "yes").to_numpy()[is_training]
        aurocs = np.array([compute_auroc(direction["scores"][is_training], has_finding) for direction in directions])
        assert np.abs(aurocs - 0.5).max() > 0.45, name
        best_indices.add(np.abs(aurocs - 0.5).argmax())
    assert len(best_indices) == 2
    for high_index, low_index in directions[0]["examples"]:
        assert (frame.label[high_index], frame.label[low_index]) == directions[0]["classes"]
        assert frame.loc[high_index, ["veil", "dots"]].equals(frame.loc[low_index, ["veil", "dots"]])

    complete = discover_concepts(frame, features)
    assert not complete.directions
    assert "No evidence of a missing concept" in str(complete)


def test_concept_with_few_annotations_is_not_reported_as_missing():
    frame, features = make_cohort(0)
    frame.loc[120:, list(FREQUENCIES)] = None
    features += 1.5 * np.random.default_rng(0).normal(size=features.shape).astype(np.float32)
    assert not discover_concepts(frame, features).directions
    assert discover_concepts(frame.drop(columns=HIDDEN_NAMES), features).directions


def test_gain_is_held_out_when_the_features_outnumber_the_rows():
    frame, _ = make_cohort(0, row_count=200)
    noise = np.random.default_rng(0).normal(size=(len(frame), 400)).astype(np.float32)
    assert not discover_concepts(frame.drop(columns=HIDDEN_NAMES), noise).pairs


def test_page_ignores_held_out_rows_and_escapes_names(tmp_path):
    frame, features = make_cohort(0)
    frame = frame.drop(columns=HIDDEN_NAMES)
    is_held_out = (frame.split != "train").to_numpy()
    discovery = discover_concepts(frame, features, tmp_path / "first.html")
    assert np.array_equal(np.isnan(discovery.directions[0]["scores"]), is_held_out)
    features[is_held_out] *= -1
    discover_concepts(frame, features, tmp_path / "second.html")
    page = (tmp_path / "first.html").read_text()
    assert page == (tmp_path / "second.html").read_text()
    assert "&lt;i&gt;" in page
    assert "<i>" not in page
    assert "<b>benign" not in page
    assert list(tomllib.loads(discovery.directions[0]["codebook_entry"])["concepts"]) == ["finding_1"]


def test_covariate_that_records_a_finding_is_not_a_missing_concept():
    frame, features = make_cohort(0)
    dataset = cc.read_table(frame, features=features, given=HIDDEN_NAMES)
    discovery = cc.ConceptBottleneck(head="logistic").fit(dataset).discover(frame, features=features)
    assert not discovery.directions
    assert tomllib.loads(discovery.codebook)["given"] == HIDDEN_NAMES


def test_page_is_never_written_into_a_model(cli, feature_model):
    inputs = (feature_model.directory, feature_model.table, "--features", feature_model.features_path)
    path = feature_model.directory / "pages/missing.html"
    assert "patient images" in cli("discover", *inputs, "--out", path, status=2).err
    assert not path.parent.exists()


def test_annotating_the_drafted_concept_shrinks_the_residual(cli, image_model, backbone, tmp_path):
    truth = pd.read_csv(image_model.table, keep_default_na=False)
    truth["image"] = [str(image_model.table.parent / image) for image in truth.image]
    truth[["image", "label", "group", "dark_dots"]].to_csv(table := tmp_path / "cases.csv", index=False)
    model = cc.ConceptBottleneck(backbone=backbone, residual=True).fit(table)
    model.save(tmp_path / "model")
    assert "1. Higher in" in cli("discover", tmp_path / "model", table, "--out", tmp_path / "missing.html").out
    page = (tmp_path / "missing.html").read_text()
    assert 'alt="Its heat map"' in page
    assert all(url.startswith(("data:", "#")) for url in re.findall(r'(?:src|href)="([^"]*)"', page))

    codebook = base64.b64decode(re.search(r"data:application/toml;base64,([^\"]+)", page)[1]).decode()
    entry = '[concepts.colour]\nvalues = ["tan", "dark brown", "pink"]'
    (codebook_path := tmp_path / "study.toml").write_text(f"{codebook}\n{entry}")
    inputs = AnnotationInputs(table, {"codebook": codebook_path, "concepts": "colour"})
    service = AnnotationService(inputs, tmp_path / "cases-annotations", seed=0)
    assert service.field_schema.concept_schema.names == ("colour",)
    colors = dict(zip(truth.image, truth.colour, strict=True))
    for case_id, case_entry in service.entries.items():
        if colors[case_entry.name]:
            service.save_interventions(case_id, {"colour": colors[case_entry.name]})
    cli("annotate", table, "--codebook", codebook_path, "--concepts", "colour", "--export", tmp_path / "annotated.csv")
    assert [row["dark_dots"] for row in read_rows(tmp_path / "annotated.csv")] == list(truth.dark_dots)

    dataset = cc.read_table(tmp_path / "annotated.csv", codebook=codebook_path)
    refitted = cc.ConceptBottleneck(backbone=backbone, residual=True).fit(dataset)
    before, after = (fitted.calibrated_model.residual.decision_fraction for fitted in (model, refitted))
    assert after < before / 2
