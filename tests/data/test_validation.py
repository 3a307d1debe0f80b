"""Splits, and the validation of a table before a fit."""

import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.helpers import make_synthetic_table

import clearcbm as cc
from clearcbm.data.split_plan import plan_splits
from clearcbm.data.splits import EXCLUDED, assign_folds, assign_splits, link_rows
from clearcbm.data.text import find_near_duplicates


@given(st.integers(0, 10_000), st.integers(5, 300))
def test_groups_and_duplicates_never_span_splits_or_folds(seed, row_count):
    rng = np.random.default_rng(seed)
    groups, images = rng.integers(-1, row_count, row_count), rng.integers(4 * row_count, size=row_count)
    linked_groups, labels = link_rows(images, groups), rng.integers(3, size=row_count)
    for splits in (
        assign_splits(linked_groups, labels, (0.6, 0.2, 0.2), seed),
        assign_folds(linked_groups, labels, 4, seed),
    ):
        for key in (groups, images):
            assert all(len(set(splits[key == value])) == 1 for value in set(key) - {-1})


def test_sampled_splits_are_seeded_and_stratified():
    frame, features = make_synthetic_table(1000)
    frame.loc[:49, "label"] = ""
    dataset = cc.read_table(frame, features=features)
    first, repeated, reseeded = (plan_splits(dataset, np.arange(1000), seed)[0].splits for seed in (0, 0, 1))
    assert (first == repeated).all() and (first != reseeded).any()
    assert (first[:50] == 0).all()
    for label in range(3):
        assert np.bincount(first[dataset.labels == label]) / (dataset.labels == label).sum() == pytest.approx(
            [0.6, 0.2, 0.2], abs=0.01
        )


def test_a_duplicate_of_a_training_row_neither_calibrates_nor_scores():
    frame, features = make_synthetic_table(300)
    frame["split"] = np.repeat(["train", "val", "test"], 100)
    features[[100, 200]], features[201] = features[0], features[101]
    model = cc.ConceptBottleneck().fit(frame, features)
    assert (len(model.calibrated_model.decision_rule.rows), model.evaluation["rows"]) == (99, 98)
    digests = np.unique(features, axis=0, return_inverse=True)[1]
    splits = plan_splits(cc.read_table(frame), digests, 0)[0].splits
    assert np.flatnonzero(splits == EXCLUDED).tolist() == [100, 200, 201]


def test_misspellings_are_detected_but_distinct_values_are_not():
    assert find_near_duplicates(["melanoma", "melanoam", "blue-white", "blue white"]) == [
        ("melanoma", "melanoam"),
        ("blue-white", "blue white"),
    ]
    assert (
        find_near_duplicates(["typical", "atypical", "regular", "irregular", "grade 1", "grade 2", "type a", "type b"])
        == []
    )


def test_check_lists_every_problem_in_one_pass(cli, image_model, tmp_path):
    directory = shutil.copytree(image_model.table.parent, tmp_path / "data")
    frame = pd.read_csv(directory / "cases.csv", dtype=str).assign(split="train", ulcer="")
    frame.loc[200:, "split"] = "val"
    frame.loc[0, "group"], frame.loc[3, "label"], frame.loc[4, "ulcer"] = frame.group[220], "mole-lik", "X"
    (directory / frame.image[1]).unlink()
    (directory / frame.image[2]).write_bytes(b"corrupt")
    frame.loc[230, "image"] = "copy.png"
    Image.open(directory / frame.image[9]).save(directory / "copy.png")
    frame.to_csv(directory / "cases.csv", index=False)
    report = cli("check", directory / "cases.csv", status=2).out
    expected = [
        "melanoma-like",
        "blue_veil",
        "synthetic-001.jpg: no such file",
        "synthetic-002.jpg: not a JPEG",
        "'mole-lik'",
    ]
    expected += ["more than one split", "duplicate", "row 232", "absent or unknown", "fewer than the 19"]
    assert [text for text in expected if text not in report] == []
    assert "more than one split" in cli("fit", directory / "cases.csv", "--out", tmp_path / "m", status=2).err


def test_fit_never_drops_an_unreadable_image_silently(cli, image_model, backbone, tmp_path):
    directory = shutil.copytree(image_model.table.parent, tmp_path / "data")
    (directory / "images/synthetic-005.jpg").write_bytes(b"corrupt")
    command = ("fit", directory / "cases.csv", "--out", tmp_path / "m", "--backbone", backbone)
    assert "row 7: images/synthetic-005.jpg" in cli(*command, status=2).err
    assert not (tmp_path / "m").exists()
    assert "synthetic-005.jpg" in cli(*command, "--skip-unreadable", status=3).err
    assert cc.load(tmp_path / "m").classes == image_model.model.classes
    assert "Annotate next" in cli("suggest", tmp_path / "m", directory / "cases.csv", "--skip-unreadable", status=3).out


def test_label_proxies_and_missing_groups_are_warned_of(caplog):
    frame, features = make_synthetic_table(200)
    frame = frame.assign(group=[chr(97 + i % 25) * 5 for i in range(200)], worrying=frame.label == "melanoma")
    model = cc.ConceptBottleneck().fit(frame, features)
    assert "the label alone determines 'worrying'" in caplog.text
    model.calibrate(*make_synthetic_table(50, seed=1))
    assert "has no column 'group'" in caplog.text
