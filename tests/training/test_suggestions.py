"""`suggest`: rows to annotate, and annotation and label issues."""

import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support.helpers import CONCEPTS, make_clinic_table, make_synthetic_table

import clearcbm as cc


@pytest.fixture
def table():
    frame, features = make_synthetic_table(1200)
    return frame.assign(split=["train"] * 800 + ["val"] * 100 + ["test"] * 300), features


def make_separable_table(row_count=600):
    """Return a table whose last 200 rows are val and test, and features that separate its classes."""
    frame, features = make_synthetic_table(row_count)
    features[:, :3] += 8 * (frame.label.to_numpy()[:, None] == np.unique(frame.label))
    return frame.assign(split=["train"] * (row_count - 200) + ["val"] * 100 + ["test"] * 100), features


def flip_annotations(frame, column, rows):
    frame.loc[rows, column] = frame[column][rows].map({"yes": "no", "no": "yes"})


def corrupt_labels(frame, rows):
    next_class = {"keratosis": "melanoma", "melanoma": "nevus", "nevus": "keratosis"}
    frame.loc[rows, "label"] = frame.label[rows].map(next_class)


def get_indices(records):
    return [record["index"] for record in records]


def test_selects_unannotated_training_rows_and_flags_flipped_annotations(feature_model, table):
    frame, features = table
    frame.loc[frame.index % 3 == 1, CONCEPTS] = ""
    is_flipped = (frame.index % 21 == 0) & (frame.veil != "")
    flip_annotations(frame, "veil", is_flipped)
    suggestions = feature_model.model.suggest(frame, features, count=15)
    selected_rows = frame.iloc[get_indices(suggestions.annotate)]
    assert len(set(selected_rows.image)) == 15
    assert (selected_rows.veil == "").all()
    assert (selected_rows.split == "train").all()
    is_checked = np.isfinite(suggestions.doubt[:, 0])
    assert roc_auc_score(is_flipped[is_checked], suggestions.doubt[is_checked, 0]) > 0.98
    assert len(suggestions.recheck) == 15
    assert all(is_flipped[record["index"]] and record["concept"] == "veil" for record in suggestions.recheck)


def test_val_and_test_annotations_are_neither_used_nor_flagged(table):
    frame, features = table
    flip_annotations(frame, "veil", frame.index % 20 == 0)
    model = cc.ConceptBottleneck().fit(frame, features)
    suggestions = model.suggest(frame, features, count=500)
    assert max(get_indices(suggestions.recheck)) < 800
    assert np.isnan(suggestions.doubt[800:]).all()
    assert "Left alone: 400 rows" in str(suggestions)
    flip_annotations(frame, "scale", frame.split != "train")
    assert np.array_equal(model.suggest(frame, features).doubt, suggestions.doubt, equal_nan=True)


def test_without_a_split_column_only_training_rows_are_used():
    frame, features = make_synthetic_table(600)
    flip_annotations(frame, "veil", frame.index % 15 == 0)
    model = cc.ConceptBottleneck().fit(frame, features)
    suggestions = model.suggest(frame, features, count=500)
    checked_count = np.isfinite(suggestions.doubt[:, 0]).sum()
    assert checked_count == model.calibrated_model.class_sizes.sum() == 600 - suggestions.held_out_count
    assert suggestions.recheck
    flip_annotations(frame, "veil", frame.index.isin(get_indices(suggestions.recheck)))
    assert model.evaluate(frame, features) == model.evaluation


def test_unpredictable_concept_is_never_flagged(table):
    frame, features = table
    # The concept correlates with melanoma, and is conditionally independent of the features.
    probabilities = np.where(frame.label == "melanoma", 0.3, 0.03)
    frame["regression"] = np.where(np.random.default_rng(0).random(1200) < probabilities, "yes", "no")
    suggestions = cc.ConceptBottleneck().fit(frame, features).suggest(frame, features, count=500)
    assert np.nanmax(suggestions.doubt[:, -1]) > 0.9
    assert "regression" not in {record["concept"] for record in suggestions.recheck}
    assert suggestions.not_checked == ["regression"]
    assert "does not see them reliably: regression" in str(suggestions)


def test_corrupt_training_labels_rank_first_despite_missing_values(feature_model):
    frame, features = make_separable_table()
    true_labels = frame.label.copy()
    is_corrupt = frame.index % 20 == 0
    corrupt_labels(frame, is_corrupt)
    frame.loc[frame.index % 3 == 1, CONCEPTS] = ""
    frame.loc[[1, 2, 3], "label"] = ""
    suggestions = feature_model.model.suggest(frame, features, count=10)
    is_checked = np.isfinite(suggestions.label_doubt)
    assert np.array_equal(is_checked, (frame.split == "train") & (frame.label != ""))
    assert roc_auc_score(is_corrupt[is_checked], suggestions.label_doubt[is_checked]) > 0.98
    indices = get_indices(suggestions.recheck_labels)
    assert indices == np.argsort(-np.nan_to_num(suggestions.label_doubt))[:10].tolist()
    assert is_corrupt[indices].all()
    assert [record["label"] for record in suggestions.recheck_labels] == frame.label[indices].tolist()
    assert [record["likely"] for record in suggestions.recheck_labels] == true_labels[indices].tolist()
    assert f"and {suggestions.labels_questioned - 10} more" in str(suggestions)


def test_val_and_test_labels_do_not_affect_label_error_scores(feature_model):
    frame, features = make_separable_table()
    expected = feature_model.model.suggest(frame, features)
    assert "No label is questioned" in str(expected)
    corrupt_labels(frame, frame.split != "train")
    actual = feature_model.model.suggest(frame, features)
    assert np.array_equal(actual.label_doubt, expected.label_doubt, equal_nan=True)


def test_rows_of_one_group_are_held_out_together():
    frame, features = make_separable_table(400)
    frame["patient"] = [f"p{index}" for index in frame.index]
    patient_indices = frame.index[frame.label == "nevus"][:6]
    frame.loc[patient_indices, "patient"] = "one"
    corrupt_labels(frame, patient_indices)
    # A feature that identifies this patient's images, such as a tattoo.
    features = np.column_stack([features, frame.patient == "one"]).astype(np.float32)

    def find_flagged_indices(**columns):
        dataset = cc.read_table(frame, features=features, **columns)
        return set(get_indices(cc.ConceptBottleneck().fit(dataset).suggest(dataset).recheck_labels))

    assert find_flagged_indices(group="patient") == set(patient_indices)
    assert find_flagged_indices(ignore=["patient"]) == set()


@pytest.mark.parametrize("class_size", [1, 4, 20])
def test_labels_of_an_unlearnable_class_are_not_flagged(feature_model, class_size):
    frame, features = make_separable_table()
    frame.loc[: class_size - 1, "label"] = "rare"
    corrupt_labels(frame, [100])
    suggestions = feature_model.model.suggest(frame, features, count=500)
    assert get_indices(suggestions.recheck_labels) == [100]
    assert np.isnan(suggestions.label_doubt[:class_size]).all()
    assert suggestions.classes_not_checked == ["rare"]
    assert "does not recognise it reliably: rare" in str(suggestions)


def test_covariates_improve_label_error_detection():
    frame, features = make_clinic_table(600, sign_accuracy=0.5)
    frame["_age"] += 25 * (frame.label == "malignant")
    is_corrupt = frame.index % 20 == 0
    frame.loc[is_corrupt, "label"] = frame.label[is_corrupt].map({"benign": "malignant", "malignant": "benign"})

    def compute_detection_auroc(**columns):
        model = cc.ConceptBottleneck().fit(cc.read_table(frame, features=features, **columns))
        error_scores = model.suggest(frame, features).label_doubt
        is_checked = np.isfinite(error_scores)
        return roc_auc_score(is_corrupt[is_checked], error_scores[is_checked])

    assert compute_detection_auroc(given="age,site") > compute_detection_auroc() + 0.05


def test_command_lists_label_issues_with_a_warning(cli, feature_model, tmp_path):
    frame, features = make_separable_table()
    corrupt_labels(frame, [7])
    frame.to_csv(tmp_path / "cases.csv", index=False)
    np.save(tmp_path / "features.npy", features)
    command = ("suggest", feature_model.directory, tmp_path / "cases.csv", "--features", tmp_path / "features.npy")
    output = cli(*command).out
    assert f"row 9      {frame.image[7]}: labelled {frame.label[7]}" in output
    assert "Never change a label just to agree with the model" in output
    suggestions = json.loads(cli(*command, "--json").out)
    assert [(record["row"], record["label"]) for record in suggestions["recheck_labels"]] == [(9, frame.label[7])]
    assert suggestions["labels_questioned"] == 1
    assert suggestions["classes_not_checked"] == []
