"""The export contains every saved value, and overwrites a table's value only after confirmation."""

import shutil
import sqlite3

import numpy as np
import pandas as pd
import pytest
from support.helpers import make_clinic_table, read_rows
from support.server import copy_table_with_images, create_client, fetch_export

import clearcbm as cc

NEW_LABEL = "carcinoma-like"


@pytest.fixture
def table(image_model, tmp_path):
    return copy_table_with_images(
        image_model, tmp_path / "data", row_count=3, label=["mole-like", "", "mole-like"], streaks=["no", "", "no"]
    )


@pytest.fixture
def start_review(image_model, tmp_path):
    return lambda *inputs, **options: create_client(image_model.model, inputs, tmp_path / "store", **options)


@pytest.fixture
def run_export(cli, image_model, tmp_path):
    def run_command(*inputs, name="out.csv", status=0):
        flags = ("--store", tmp_path / "store", "--export", tmp_path / name)
        return cli("review", image_model.directory, *inputs, *flags, status=status).err

    return run_command


def list_case_urls(client):
    """Return the URL of each case, sorted by image name."""
    entries = sorted(client.get("/api/cases").json(), key=lambda entry: entry["image"])
    return [f"/api/cases/{entry['id']}" for entry in entries]


def decide_all_cases(client):
    for case_url in list_case_urls(client):
        client.post(f"{case_url}/decide", json={"label": NEW_LABEL}).raise_for_status()


def fetch_warnings(client):
    return " ".join(client.get("/api/export/notes").json()["notes"])


def test_intervention_fills_an_empty_cell_and_replaces_only_confirmed_values(start_review, table):
    client = start_review(table)
    for case_url in list_case_urls(client):
        client.post(f"{case_url}/correct", json={"edits": {"streaks": "yes"}})
    last_url = list_case_urls(client)[2]
    replacement = {"name": "streaks", "old": ["no"], "new": "yes"}
    for invalid_fields in ({"old": ["maybe"]}, {"old": []}, {"new": "no"}, {"name": ""}, {"name": "zz"}):
        assert client.post(f"{last_url}/replace", json=replacement | invalid_fields).status_code == 422
    client.post(f"{last_url}/replace", json=replacement).raise_for_status()
    cells = [(row["streaks"], row["_reading streaks"], row["_original streaks"]) for row in fetch_export(client)]
    assert cells == [("no", "yes", ""), ("yes", "", ""), ("yes", "", "no")]
    client.post(f"{last_url}/undo")
    assert fetch_export(client)[2]["streaks"] == "no"


def test_confirmation_expires_when_either_value_changes(start_review, table):
    client = start_review(table)
    first_url, _, last_url = list_case_urls(client)
    decide_all_cases(client)
    for case_url in (first_url, last_url):
        client.post(f"{case_url}/replace", json={"name": "", "old": ["mole-like"], "new": NEW_LABEL}).raise_for_status()
    client.post(f"{first_url}/decide", json={"label": "melanoma-like"})
    pd.read_csv(table).assign(label=["mole-like", "", "melanoma-like"]).to_csv(table, index=False)
    assert [row["label"] for row in fetch_export(client)] == ["mole-like", NEW_LABEL, "melanoma-like"]


def test_unblinded_value_in_a_test_row_produces_a_warning(start_review, image_model, tmp_path):
    client = start_review(copy_table_with_images(image_model, tmp_path / "data", row_count=2, label="", split="test"))
    blind_url, unblinded_url = list_case_urls(client)
    client.post(f"{blind_url}/decide?blind=true", json={"label": NEW_LABEL})
    assert fetch_warnings(client) == ""
    client.post(f"{unblinded_url}/decide", json={"label": NEW_LABEL})
    assert "Val or test blanks were filled" in fetch_warnings(client)


def test_reviews_survive_a_directory_rename(start_review, table, tmp_path):
    client = start_review(table.parent / "images")
    decide_all_cases(client)
    renamed_directory = table.parent.rename(tmp_path / "renamed")
    assert client.get(list_case_urls(client)[0]).status_code == 409
    for current_client in (client, start_review()):
        assert sorted(row["image"] for row in fetch_export(current_client)) == sorted(
            map(str, renamed_directory.glob("images/*"))
        )
        assert "Found in a renamed folder" in fetch_warnings(current_client)
    shutil.rmtree(renamed_directory)
    assert [row["label"] for row in fetch_export(client)] == [NEW_LABEL] * 3
    assert "no longer exists" in fetch_warnings(client)


def test_request_for_a_modified_file_saves_nothing(start_review, image_model, table):
    client = start_review(table)
    first_url = list_case_urls(client)[0]
    shutil.copy(image_model.images[-1], min(table.parent.glob("images/*")))
    assert client.get(f"{first_url}/image").status_code == 409
    response = client.post(f"{first_url}/decide", json={"label": NEW_LABEL})
    assert response.status_code == 409
    assert list_case_urls(client)[0].endswith(response.json()["successor"])
    assert client.get("/api/changes").json()["revision"] == 0


def test_review_of_a_duplicate_is_exported_to_the_original_row(start_review, table, tmp_path):
    client = start_review(shutil.copytree(table.parent / "images", tmp_path / "copies"), merge=table)
    decide_all_cases(client)
    assert [(row["label"], row["_review decision"]) for row in fetch_export(client)] == [
        ("mole-like", NEW_LABEL),
        (NEW_LABEL, NEW_LABEL),
        ("mole-like", NEW_LABEL),
    ]


def test_duplicate_inputs_share_one_review(start_review, image_model, tmp_path):
    client = start_review(image_model.images[0], shutil.copy(image_model.images[0], tmp_path / "copy.jpg"))
    client.post(f"{list_case_urls(client)[1]}/decide", json={"label": NEW_LABEL})
    assert [entry["decision"] for entry in client.get("/api/cases").json()] == [NEW_LABEL] * 2
    assert len(fetch_export(client)) == 1


def test_tables_with_different_image_columns_are_merged_by_content(start_review, table):
    second_frame = pd.read_csv(table)[["image"]].rename(columns={"image": "file"}).assign(streaks="yes", _site="arm")
    second_frame.to_csv(table.with_name("second.csv"), index=False)
    client = start_review(table.with_name("second.csv"), image="file", merge=table)
    rows = fetch_export(client)
    assert [(row["streaks"], row["_other streaks"], row["_site"]) for row in rows] == [
        ("no", "yes", "arm"),
        ("yes", "", "arm"),
        ("no", "yes", "arm"),
    ]
    assert "image" not in rows[0]
    assert "Two tables differ in 2 cells" in fetch_warnings(client)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [(None, "is missing"), ("photo,label\na.jpg,x\n", "no column 'image'"), ("image,label\na.jpg,x\n", "merge_root=")],
)
def test_invalid_merge_table_is_rejected_at_startup(start_review, image_model, tmp_path, content, expected_message):
    if content:
        (tmp_path / "wrong.csv").write_text(content)
    with pytest.raises(cc.InputError, match=expected_message):
        start_review(image_model.images[0], merge=tmp_path / "wrong.csv")
    assert not (tmp_path / "store").exists()


def test_manual_edit_of_an_export_is_preserved(start_review, run_export, table, tmp_path):
    client = start_review(table)
    decide_all_cases(client)
    client.post(f"{list_case_urls(client)[0]}/replace", json={"name": "", "old": ["mole-like"], "new": NEW_LABEL})
    run_export(table)
    client.post(f"{list_case_urls(client)[1]}/correct", json={"edits": {"streaks": "yes"}})
    run_export(table)  # an unedited export is overwritten
    edited_labels = ["mole-like", "", "melanoma-like"]
    pd.read_csv(tmp_path / "out.csv", dtype=str).assign(label=edited_labels).to_csv(tmp_path / "out.csv", index=False)
    assert "may contain manual edits" in run_export(table, status=2)
    for inputs in ([tmp_path / "out.csv"], [table, "--merge", tmp_path / "out.csv"], [table, tmp_path / "out.csv"]):
        run_export(*inputs, name="next.csv")
        assert [row["label"] for row in read_rows(tmp_path / "next.csv")] == edited_labels
    client.post(f"{list_case_urls(client)[1]}/decide", json={"label": "mole-like"})
    run_export(tmp_path / "out.csv", name="next.csv")
    assert read_rows(tmp_path / "next.csv")[1]["label"] == "mole-like"


def test_export_works_with_a_read_only_store_and_no_cache(start_review, run_export, table, tmp_path, monkeypatch):
    decide_all_cases(start_review(table))
    connect = sqlite3.connect

    def connect_read_only(*args, **kwargs):
        connection = connect(*args, **kwargs)
        connection.execute("PRAGMA query_only = ON")
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_read_only)
    monkeypatch.setenv("CLEARCBM_CACHE", str(table / "not a directory"))
    run_export(table)
    assert read_rows(tmp_path / "out.csv")[1]["label"] == NEW_LABEL


def test_reader_name_is_escaped_against_formula_injection(start_review, table):
    client = start_review(table)
    client.post(f"{list_case_urls(client)[0]}/decide", params={"reader": "=1+1"}, json={"label": NEW_LABEL})
    assert fetch_export(client)[0]["_review readers"] == "'=1+1"


@pytest.fixture
def start_review_of_export(start_review, run_export, table, tmp_path):
    """A factory of clients whose input is an export with the first label replaced and the second filled."""
    client = start_review(table)
    decide_all_cases(client)
    client.post(f"{list_case_urls(client)[0]}/replace", json={"name": "", "old": ["mole-like"], "new": NEW_LABEL})
    run_export(table)
    return lambda: start_review(tmp_path / "out.csv")


def test_confirmation_does_not_override_a_later_manual_edit(start_review_of_export, tmp_path):
    pd.read_csv(tmp_path / "out.csv", dtype=str).assign(label="mole-like").to_csv(tmp_path / "out.csv", index=False)
    client = start_review_of_export()
    view = client.post(f"{list_case_urls(client)[0]}/decide", json={"label": NEW_LABEL}).json()
    assert view["fields"][0]["kept"] == ["mole-like"]
    assert fetch_export(client)[0]["label"] == "mole-like"


def test_undo_reverts_a_value_in_a_reimported_export(start_review_of_export):
    client = start_review_of_export()
    for case_url in list_case_urls(client)[:2]:
        client.post(f"{case_url}/undo")
        client.post(f"{case_url}/undo")
    first_row, second_row, _ = fetch_export(client)
    assert (first_row["label"], first_row["_original label"], first_row["_review decision"]) == ("mole-like", "", "")
    assert second_row["_review decision"] == ""
    assert "Its cell still has the value" in fetch_warnings(client)


def test_table_without_splits_produces_a_warning(start_review, table):
    pd.read_csv(table, dtype=str).drop(columns="split", errors="ignore").to_csv(table, index=False)
    client = start_review(table)
    decide_all_cases(client)
    assert "With no split column" in fetch_warnings(client)


def test_anonymous_client_cannot_undo_a_named_readers_event(start_review, table):
    client = start_review(table)
    client.post(f"{list_case_urls(client)[0]}/decide?reader=A", json={"label": NEW_LABEL})
    assert client.post(f"{list_case_urls(client)[0]}/undo").status_code == 422


@pytest.mark.parametrize("modification", ["readers column deleted", "another table", "one cell changed"])
def test_file_that_is_not_an_unedited_export_is_never_overwritten(
    start_review, run_export, table, tmp_path, modification
):
    decide_all_cases(start_review(table))
    run_export(table)
    exported_table = pd.read_csv(tmp_path / "out.csv", dtype=str)
    edited_table = {
        "readers column deleted": exported_table.drop(columns="_review readers"),
        "another table": pd.read_csv(table, dtype=str),
        "one cell changed": exported_table.replace("mole-like", "melanoma-like"),
    }[modification]
    edited_table.to_csv(tmp_path / "out.csv", index=False)
    original_content = (tmp_path / "out.csv").read_bytes()
    for _ in range(2):
        assert "may contain manual edits" in run_export(table.parent / "images", status=2)
    assert (tmp_path / "out.csv").read_bytes() == original_content


def test_downloaded_export_and_empty_file_are_overwritten(start_review, run_export, table, tmp_path):
    client = start_review(table)
    (tmp_path / "download.csv").write_bytes(client.get("/api/export").content)
    (tmp_path / "empty.csv").touch()
    decide_all_cases(client)
    for name in ("download.csv", "empty.csv"):
        run_export(table, name=name)
        assert [row["_review decision"] for row in read_rows(tmp_path / name)] == [NEW_LABEL] * 3


def test_each_blind_read_is_exported_with_its_reader(start_review, run_export, table, tmp_path):
    client = start_review(table)
    first_url, second_url, third_url = list_case_urls(client)
    client.post(f"{first_url}/correct?reader=A&blind=true", json={"edits": {"streaks": "yes"}})
    client.post(f"{first_url}/decide?reader=B&blind=true", json={"label": "mole-like"})
    client.post(f"{first_url}/decide?reader=A&blind=true", json={"label": NEW_LABEL})
    client.post(f"{second_url}/decide?reader=A", json={"label": NEW_LABEL})
    client.post(f"{second_url}/decide?reader=B&blind=true", json={"label": "mole-like"})
    client.post(f"{third_url}/decide?reader=B&blind=true", json={"label": NEW_LABEL})

    def read_blind_cells(client):
        columns = ("_review readers", "_blind label", "_blind streaks", "_review blind reads")
        return [tuple(row[column] for column in columns) for row in fetch_export(client)]

    assert read_blind_cells(client) == [
        ("A | B", f"{NEW_LABEL} | mole-like", "yes", f"A: streaks=yes | A: label={NEW_LABEL} | B: label=mole-like"),
        ("A | B", " | mole-like", "", "B: label=mole-like"),
        ("B", NEW_LABEL, "", f"B: label={NEW_LABEL}"),
    ]

    # An undone blind read is removed from a reimported export. Otherwise it would be attributed to the other reader.
    run_export(table)
    for case_url, reader in ((first_url, "A"), (first_url, "A"), (second_url, "B"), (third_url, "B")):
        client.post(f"{case_url}/undo?reader={reader}").raise_for_status()
    assert read_blind_cells(start_review(tmp_path / "out.csv")) == [
        ("B", "mole-like", "", "B: label=mole-like"),
        ("A", "", "", ""),
        ("", "", "", ""),
    ]


def test_missing_value_code_applies_only_to_its_column(tmp_path):
    frame, features = make_clinic_table(300)
    frame["_record"] = "999"
    frame.loc[0, "_age"] = 999
    frame.to_csv(table := tmp_path / "cases.csv", index=False, float_format="%g")
    np.save(feature_file := tmp_path / "features.npy", features)
    model = cc.ConceptBottleneck().fit(cc.read_table(table, features=feature_file, given="_age", unknown="age=999"))
    row = fetch_export(create_client(model, [table], tmp_path / "store", features=str(feature_file)))[0]
    assert (row["_age"], row["_record"]) == ("", "999")
