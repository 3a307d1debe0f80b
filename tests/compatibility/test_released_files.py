"""Models and review stores that earlier releases wrote, from synthetic data, with the results that they gave."""

import json
import shutil
import sqlite3

import numpy as np
import pytest
from compatibility.released.answers import FEATURE_MODELS, IMAGE_MODELS, collect_answers
from support.helpers import REPOSITORY, mark_as_full, read_rows
from support.server import create_client, fetch_export

import clearcbm as cc

V1 = REPOSITORY / "tests/compatibility/released/v1"
V2 = REPOSITORY / "tests/compatibility/released/v2"
V2_RECORDED_DIRECTORY = "/srv/study/v2"  # the path recorded in its stores and exports
V1_IMAGES = sorted((V1 / "pictures").iterdir())
V1_FEATURE_MODELS = ["weighted", "clpc", "logistic", "mlp", "per-class"]
V1_IMAGE_MODELS = ["images", "fine-tuned"]


def load_v1_model(name, directory):
    return cc.load(directory, precision="fp32", backbone=V1 / "backbone" if name == "images" else None)


def assert_same_records(cases, records):
    for case, record in zip(cases, records, strict=True):
        actual = case.to_dict()
        assert actual["nearest"] == record["label"]
        assert actual["label"] == (None if record["abstain"] else record["label"])
        for field in ("label_set", "abstain", "error", "edits", "guaranteed"):
            assert field not in record or actual[field] == record[field]
        for field in ("outlier_p", "probabilities", "distances", "concepts"):
            assert actual[field] == pytest.approx(record[field], abs=1e-6 if case.image is None else 5e-3)


def assert_same_rules(rules, released):
    """Compare `rules` with the `released` dictionaries, ignoring keys that were added since."""
    assert rules.keys() == released.keys()
    for label, expected in released.items():
        actual = rules[label].to_dict()
        actual["items"] = [{name: item[name] for name in expected["items"][0]} for item in actual["items"]]
        assert {name: actual[name] for name in expected} == expected


@pytest.mark.parametrize("name", [*V1_FEATURE_MODELS, *map(mark_as_full, V1_IMAGE_MODELS)])
def test_version_1_model_reproduces_its_results_before_and_after_resaving(name, tmp_path):
    expected = json.loads((V1 / name / "expected.json").read_text())
    released = load_v1_model(name, V1 / name)
    assert released.identity == expected["identity"]
    load_v1_model(name, V1 / name).save(tmp_path / "m")
    for model in (released, cc.load(tmp_path / "m")):
        cases = (
            model.predict(V1_IMAGES)
            if name in V1_IMAGE_MODELS
            else model.predict(features=np.load(V1 / "features.npy"))
        )
        assert_same_records(cases, expected["records"])
        assert_same_records([case.correct(expected["edits"]) for case in cases], expected["corrected"])
        assert [case.next_question() for case in cases] == expected["questions"]
        assert [case.counterfactual(model.classes[0]).edits for case in cases] == expected["counterfactuals"]
        assert_same_rules(model.rules(None), expected["rules"])
        assert model.evaluation["top1"] == expected["top1"] and "Top-1" in str(model.evaluation)


@pytest.mark.full
def test_version_1_review_store_exports_every_review(cli, tmp_path):
    store = shutil.copytree(V1 / "review-store", tmp_path / "store")
    flags = ("--backbone", V1 / "backbone", "--store", store, "--export", tmp_path / "out.csv")
    cli("review", V1 / "images", *V1_IMAGES[:2], *flags)
    rows = read_rows(tmp_path / "out.csv")
    assert [(row["label"], row["colour"], row["streaks"]) for row in rows] == [
        ("", "pink", ""),
        ("melanoma-like", "", ""),
        ("mole-like", "", ""),
    ]
    assert rows[2]["image"].startswith(str(store / "uploads"))


@pytest.fixture
def v1_database(tmp_path):
    return shutil.copytree(V1 / "features-store", tmp_path / "store") / "reviews.sqlite"


def open_store(database):
    return create_client(cc.load(V1 / "weighted"), [V1 / "cases.csv"], database.parent, features=V1 / "features.npy")


def test_a_version_1_store_keeps_every_event_through_its_migration(v1_database):
    query = "SELECT id, case_id, image, time, model, edits, decision, undone FROM events"
    before = sqlite3.connect(v1_database).execute(query).fetchall()
    open_store(v1_database)
    client = open_store(v1_database)
    connection = sqlite3.connect(v1_database)
    assert connection.execute(query).fetchall() == before and connection.execute("PRAGMA user_version").fetchone() == (
        3,
    )
    assert [(row["label"], row["_review decision"], row["veil"], row["streaks"]) for row in fetch_export(client)] == [
        ("nevus", "melanoma", "yes", "irregular"),
        ("keratosis", "keratosis", "no", "absent"),
        ("melanoma", "", "yes", ""),
        ("", "", "", ""),
        ("nevus", "", "no", "regular"),
    ]
    key = next(entry["id"] for entry in client.get("/api/cases").json() if entry["image"] == "b.jpg")
    assert client.post(f"/api/cases/{key}/undo").json()["entry"]["decision"] == "nevus"


def test_failed_migration_leaves_the_version_1_store_unchanged(v1_database):
    sqlite3.connect(v1_database).execute("CREATE TABLE exports (in_the_way)")
    before = v1_database.read_bytes()
    with pytest.raises(cc.InputError, match="cannot be opened"):
        open_store(v1_database)
    assert v1_database.read_bytes() == before


def test_export_leaves_the_version_1_store_unchanged(cli, v1_database, tmp_path):
    before = v1_database.read_bytes()
    inputs = (V1 / "weighted", V1 / "cases.csv", "--features", V1 / "features.npy", "--store", v1_database.parent)
    for _ in range(2):
        stderr = cli("review", *inputs, "--export", tmp_path / "out.csv").err
    assert "table's own value is kept" in stderr and v1_database.read_bytes() == before


def assert_contains(actual, expected, tolerance, path="answers"):
    """Compare JSON data recursively. `actual` may have gained keys, and floats may differ by `tolerance`."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys() and bool(expected) == bool(actual), path
        for key, value in expected.items():
            assert_contains(actual[key], value, tolerance, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, tolerance, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance), path
    else:
        assert actual == expected, path


@pytest.mark.parametrize("name", [*FEATURE_MODELS, *map(mark_as_full, IMAGE_MODELS)])
def test_version_2_model_reproduces_its_results_before_and_after_resaving(name, tmp_path):
    expected = json.loads((V2 / name / "expected.json").read_text())
    backbone, tolerance = (V1 / "backbone", 5e-3) if name in IMAGE_MODELS else (None, 1e-5)
    released = cc.load(V2 / name, backbone=backbone)
    assert released.identity == expected["identity"]
    cc.load(V2 / name, backbone=backbone).save(tmp_path / "m")
    for model in (released, cc.load(tmp_path / "m")):
        assert_contains(collect_answers(model, name, V2), expected["answers"], tolerance)
        assert model.evaluation is None or "Top-1" in str(model.evaluation)


EXPORT_COMMANDS = {
    "review": ("review", V2 / "referral", V2 / "cases.csv", "--features", V2 / "features.npy"),
    "upload": ("review", V2 / "region"),
    "annotation": ("annotate", V2 / "diagnoses.csv", "--codebook", V2 / "concepts.toml"),
}


@pytest.mark.parametrize("name", EXPORT_COMMANDS)
def test_a_version_2_store_gives_the_released_export_and_replaces_it(cli, name, tmp_path):
    store = shutil.copytree(V2 / f"{name}-store", tmp_path / f"{name}-store")
    export = shutil.copy(V2 / f"{name}-export.csv", tmp_path / "export.csv")
    directory = str(tmp_path if name == "upload" else V2)
    expected = [
        {column: cell.replace(V2_RECORDED_DIRECTORY, directory) for column, cell in row.items()}
        for row in read_rows(export)
    ]
    if name == "review":  # the release wrote these two reads in the reverse order of their readers
        expected[0]["_blind label"] = "melanoma | nevus"
    cli(*EXPORT_COMMANDS[name], "--store", store, "--export", export)
    assert_contains(read_rows(export), expected, tolerance=0)


@pytest.mark.parametrize("name", EXPORT_COMMANDS)
def test_a_released_export_without_its_readers_column_is_not_replaced(cli, name, tmp_path):
    store = shutil.copytree(V2 / f"{name}-store", tmp_path / "store")
    edited = (V2 / f"{name}-export.csv").read_bytes().replace(b"_review readers", b"_who")
    (tmp_path / "export.csv").write_bytes(edited)
    message = cli(*EXPORT_COMMANDS[name], "--store", store, "--export", tmp_path / "export.csv", status=2).err
    assert "may contain manual edits" in message and (tmp_path / "export.csv").read_bytes() == edited


def test_a_version_2_store_serves_every_event(tmp_path):
    store = shutil.copytree(V2 / "review-store", tmp_path / "store")
    client = create_client(cc.load(V2 / "referral"), [V2 / "cases.csv"], store, features=V2 / "features.npy")
    entries = sorted(client.get("/api/cases").json(), key=lambda entry: entry["image"])
    histories = [client.get(f"/api/cases/{entry['id']}").json()["history"] for entry in entries]
    assert [[(event["reader"], event["blind"], event["undone"]) for event in events] for events in histories] == [
        [("A", True, False), ("B", True, False), ("A", True, False)],
        [("A", False, False), ("B", False, False)],
        [("A", False, False), ("A", False, False)],
        [("unnamed", False, True)],
        [],
        [],
    ]
    assert [(entry["conflict"], entry["decision"]) for entry in entries[:2]] == [(True, None), (False, "melanoma")]
