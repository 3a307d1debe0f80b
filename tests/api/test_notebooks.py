"""The interactive API: DataFrames, plots, `repr` and embeddings."""

import json

import numpy as np
import pandas as pd
import pytest
from support.helpers import read_rows

import clearcbm as cc


@pytest.fixture(scope="module")
def table(feature_model):
    """The training table, with extra columns to keep."""
    indices = np.arange(len(feature_model.frame))
    extra_columns = {
        "id": [f"{index:04}" for index in indices],
        "age": np.where(indices % 7, 20 + indices % 60, np.nan),
        "note, free": np.where(indices % 2, "=1+1", "Plain"),
        "site": np.where(indices % 3, "north", "south"),
    }
    return feature_model.frame.assign(**extra_columns)


def test_to_frame_includes_kept_columns(feature_model, table):
    cases = feature_model.model.predict(table, feature_model.features, keep=["id", "AGE", "label", "note, free"])
    frame = cases.to_frame()
    assert frame["id"].tolist() == table["id"].tolist()
    assert frame["age"].equals(table["age"])
    assert frame["note, free"].tolist() == table["note, free"].tolist()
    assert frame["table:label"].fillna("").tolist() == table["label"].fillna("").tolist()
    assert frame["nearest"].tolist() == [case.nearest for case in cases]
    class_name = feature_model.model.classes[1]
    assert frame[f"probability:{class_name}"].tolist() == [case.probabilities[class_name] for case in cases]


@pytest.mark.parametrize("column", ["case", "images", "views", "residual", "expected_grade", "targets"])
def test_kept_column_has_its_own_name_if_the_model_lacks_that_field(feature_model, table, column):
    case = feature_model.model.predict(table.assign(**{column: "text"}), feature_model.features, keep=column)[0]
    assert case.to_dict()[column] == "text"


def test_kept_column_is_text_in_parquet_even_if_it_starts_with_a_boolean_field(feature_model, table, cli, tmp_path):
    table.assign(**{"edited:by": "reader 2"}).to_csv(tmp_path / "t.csv", index=False)
    command = ("predict", feature_model.directory, tmp_path / "t.csv", "--features", feature_model.features_path)
    cli(*command, "--keep", "edited:by", "--out", tmp_path / "p.parquet")
    assert set(pd.read_parquet(tmp_path / "p.parquet")["edited:by"]) == {"reader 2"}


def test_keep_applies_to_a_dataset(feature_model, table):
    dataset = feature_model.model.read(table, feature_model.features)
    assert feature_model.model.predict(dataset, keep="site")[0].kept == {"site": "south"}


def test_every_output_format_includes_kept_columns(feature_model, table, cli, tmp_path):
    table.to_csv(tmp_path / "t.csv", index=False)
    command = ("predict", feature_model.directory, tmp_path / "t.csv", "--features", feature_model.features_path)
    keep_flag = ("--keep", "id,note, free,label")
    record = json.loads(cli(*command, *keep_flag).out.splitlines()[1])
    assert (record["id"], record["note, free"], record["table:label"]) == ("0001", "=1+1", table["label"][1])
    cli(*command, *keep_flag, "--out", tmp_path / "p.parquet")
    assert pd.read_parquet(tmp_path / "p.parquet")["id"].tolist() == table["id"].tolist()
    cli(*command, *keep_flag, "--out", tmp_path / "p.csv")
    row = read_rows(tmp_path / "p.csv")[1]
    assert (row["id"], row["note, free"], row["nearest"]) == ("0001", "'=1+1", record["nearest"])
    assert "no column 'ward'" in cli(*command, "--keep", "ward", status=2).err


def test_keep_requires_a_table(feature_model, image_model):
    with pytest.raises(cc.InputError, match="columns of a table"):
        feature_model.model.predict(features=feature_model.features, keep="id")
    with pytest.raises(cc.InputError, match="columns of a table"):
        image_model.model.predict(image_model.images[0], keep="id")


def test_evaluation_converts_to_frames_and_plots(feature_model, table):
    evaluation = feature_model.model.evaluate(table, feature_model.features, by="site")
    site_frame = evaluation.to_frame()
    assert site_frame.index.name == "site"
    assert site_frame.loc["north", "top1"] == evaluation["by"]["north"]["top1"]
    overall = evaluation.to_frame("overall").loc["all"]
    assert [overall["top1_low"], overall["top1_high"]] == evaluation["intervals"]["top1"]
    assert evaluation.to_frame("classes")["rows"].sum() == evaluation["rows"]
    assert list(evaluation.to_frame("concepts").index) == list(feature_model.model.calibrated_model.schema.names)
    assert sum(int(cell.get_text()) for cell in evaluation.plot().axes[0].texts) == evaluation["rows"]
    with pytest.raises(cc.InputError, match="calibration"):
        evaluation.plot("pie")


def test_repr_shows_changed_options_and_the_fit(feature_model):
    assert repr(cc.ConceptBottleneck(confidence=0.9)) == "ConceptBottleneck(confidence=0.9)"
    assert repr(cc.ConceptBottleneck(head="clpc")) == "ConceptBottleneck(head='clpc')"
    text = repr(cc.load(feature_model.directory))
    assert feature_model.model.classes[0] in text
    assert f"top-1 {feature_model.model.evaluation['top1']:.1%}" in text


def test_embeddings_give_the_same_predictions_as_their_images(image_model):
    model = image_model.model
    actual = model.predict(image_model.table, model.embed(image_model.table)).to_frame()
    pd.testing.assert_frame_equal(actual, model.predict(image_model.table).to_frame(), atol=1e-4)
    with pytest.raises(cc.InputError, match="missing"):
        model.embed([image_model.images[0], "missing.png"])


def test_backbone_of_another_type_is_rejected():
    with pytest.raises(cc.InputError, match="pass its embeddings as features"):
        cc.ConceptBottleneck(backbone=lambda images: images)


@pytest.mark.parametrize("method", ["weighted", "clpc"])
def test_prototype_classifier_rules_and_explanations_use_column_names(method):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=300) * 5
    scores = pd.DataFrame({"veil": (labels / 8 + rng.random(300) * 0.35), "noise": rng.random(300)})
    classifier = cc.PrototypeClassifier(method).fit(scores, labels)
    first_item = classifier.rules()["5"].items[0]
    assert (first_item.concept, first_item.present) == ("veil", True)
    assert first_item.class_fraction == pytest.approx(scores.veil[labels == 5].mean())
    for class_index, label in enumerate(classifier.classes_):
        contributions = classifier.explain(scores.iloc[3], label).parts
        assert sum(contributions.values()) == pytest.approx(classifier.distances(scores)[3, class_index])
    assert classifier.explain(scores.iloc[[3]]).label == str(labels[3])
