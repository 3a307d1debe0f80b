"""The HTTP API of the review server."""

import io
import json
import mimetypes
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from support.helpers import read_rows
from support.server import create_client

import clearcbm as cc
from clearcbm.data.datasets.synthetic import draw_lesion
from clearcbm.server import security
from clearcbm.server.queue_payload import STATE_ORDER


@pytest.fixture
def client(image_model, tmp_path):
    return create_client(image_model.model, [image_model.table], tmp_path / "store")


def list_case_ids(client):
    return [entry["id"] for entry in client.get("/api/cases").json()]


def create_png_bytes():
    buffer = io.BytesIO()
    draw_lesion("pink", {"dark_dots"}, np.random.default_rng(1000)).save(buffer, "PNG")
    return buffer.getvalue()


def test_stateless_routes_match_the_python_api(client, image_model):
    case = image_model.model.predict(image_model.images[0])[0]
    record = client.post("/api/predict", files={"file": ("a.jpg", image_model.images[0].read_bytes())}).json()
    assert record == case.to_dict() | {"image": "a.jpg"}
    corrected_record = client.post("/api/correct", json={"case": record, "edits": {"streaks": True}}).json()
    assert corrected_record == case.correct({"streaks": "yes"}).to_dict() | {"image": "a.jpg"}
    for label in image_model.model.classes:
        response = client.post("/api/counterfactual", json={"case": record, "label": label})
        assert response.json() == vars(case.counterfactual(label))
    assert list(client.get("/api/rules").json()) == list(image_model.model.classes)
    assert client.get("/api/health").json()["model"] == image_model.model.identity
    assert {"/api/predict", "/api/cases/{case_id}/undo"} <= set(client.get("/openapi.json").json()["paths"])


def test_invalid_requests_state_the_cause_and_save_nothing(client):
    case_id = list_case_ids(client)[0]
    assert client.post("/api/predict", files={"file": ("a.jpg", b"broken")}).json()["error"]
    for path, body, expected_text in (
        ("correct", {"edits": {"colour": "green"}}, "pink"),
        ("decide", {"label": "?"}, "mole-like"),
        ("correct", {}, "edits"),
    ):
        response = client.post(f"/api/cases/{case_id}/{path}", json=body)
        assert response.status_code == 422
        assert expected_text in response.json()["detail"]
    assert client.get(f"/api/cases/{case_id}").json()["steps"] == 0
    assert client.get("/api/cases/unknown/image").status_code == 404


def test_queue_is_sorted_by_state(client):
    states = [entry["state"] for entry in client.get("/api/cases").json()]
    assert len(states) == 240
    assert len(set(states)) > 1
    assert states == sorted(states, key=STATE_ORDER.index)


def test_foreign_host_foreign_origin_and_oversized_upload_are_rejected(client, monkeypatch):
    assert client.get("/api/cases", headers={"host": "clinic.example"}).status_code == 403
    assert client.post("/api/cases/x/undo", headers={"origin": "http://clinic.example"}).status_code == 403
    response = client.get("/", headers={"origin": "http://localhost"})
    assert response.headers["content-security-policy"].startswith("default-src 'self'")
    monkeypatch.setattr(security, "MAX_UPLOAD_BYTES", 1000)
    assert client.post("/api/predict", files={"file": ("a.jpg", b"x" * 2000)}).status_code == 413
    chunked_body = iter([b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n', b"x" * 2000])
    headers = {"content-type": "multipart/form-data; boundary=b"}
    assert client.post("/api/predict", content=chunked_body, headers=headers).status_code == 413


def test_token_is_required_when_configured(image_model, tmp_path):
    client = create_client(image_model.model, [], tmp_path, token="a long secret")
    assert [client.get(path).status_code for path in ("/", "/api/health", "/?token=wrong")] == [401] * 3
    assert client.get("/api/health", headers={"authorization": "Bearer a long secret"}).status_code == 200
    assert client.get("/", params={"token": "a long secret"}).status_code == client.get("/api/cases").status_code == 200


def test_events_are_undone_in_reverse_order_and_survive_a_restart(client, image_model, tmp_path):
    case_id = client.post("/api/cases", files={"file": ("../new.png", create_png_bytes())}).json()["entry"]["id"]
    for path, body in (
        ("correct", {"edits": {"colour": "tan"}}),
        ("decide", {"label": "mole-like"}),
        ("correct", {"edits": {"colour": "pink"}}),
        ("undo", {}),
    ):
        client.post(f"/api/cases/{case_id}/{path}", json=body).raise_for_status()
    view = create_client(image_model.model, [], tmp_path / "store").get(f"/api/cases/{case_id}").json()
    assert (view["case"]["edits"], view["entry"]["decision"], view["entry"]["image"]) == (
        {"colour": "tan"},
        "mole-like",
        "../new.png",
    )
    assert [path.name for path in tmp_path.rglob("*.png")] == [f"{case_id}.png"]


def test_review_follows_a_moved_image_but_not_a_modified_one(image_model, tmp_path):
    image_path = shutil.copy(image_model.images[0], tmp_path / "a.jpg")
    client = create_client(image_model.model, [image_path], tmp_path / "store")
    client.post(f"/api/cases/{list_case_ids(client)[0]}/decide", json={"label": "mole-like"})
    moved_path = shutil.move(image_path, tmp_path / "b.jpg")
    shutil.copy(image_model.images[1], image_path)
    assert "a.jpg" not in create_client(image_model.model, [image_path], tmp_path / "store").get("/api/export").text
    entries = create_client(image_model.model, [image_path, moved_path], tmp_path / "store").get("/api/cases").json()
    assert {entry["image"]: entry["decision"] for entry in entries} == {
        str(image_path): None,
        str(moved_path): "mole-like",
    }


def test_concurrent_interventions_are_all_saved(client):
    case_id = list_case_ids(client)[0]

    def post_intervention(index):
        return client.post(f"/api/cases/{case_id}/correct", json={"edits": {"streaks": index % 2}})

    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(post_intervention, range(40)))
    assert {response.status_code for response in responses} == {200}
    assert client.get(f"/api/cases/{case_id}").json()["steps"] == 40


def test_export_contains_reader_values_and_no_predictions(image_model, tmp_path):
    client = create_client(image_model.model, image_model.images[:3], tmp_path / "store")
    first_id, second_id, _ = list_case_ids(client)
    client.post(f"/api/cases/{first_id}/correct", json={"edits": {"streaks": "yes"}})
    client.post(f"/api/cases/{second_id}/correct", json={"edits": {"blue_veil": "no"}})
    client.post(f"/api/cases/{second_id}/decide", json={"label": "mole-like"})
    (tmp_path / "out.csv").write_bytes(client.get("/api/export").content)
    dataset = cc.read_table(tmp_path / "out.csv")
    assert (dataset.schema.names, dataset.codes.tolist()) == (("blue_veil", "streaks"), [[-1, 1], [0, -1]])
    assert dataset.label.cells() == ["", "mole-like"]
    assert all(path.is_file() for path in dataset.paths)


def test_export_for_features_preserves_row_order(cli, feature_model, tmp_path):
    client = create_client(
        feature_model.model, [feature_model.table], tmp_path / "store", features=feature_model.features_path
    )
    entry = client.get("/api/cases").json()[0]
    client.post(f"/api/cases/{entry['id']}/decide", json={"label": "keratosis"})
    cli(
        "review",
        feature_model.directory,
        feature_model.table,
        "--features",
        feature_model.features_path,
        "--store",
        tmp_path / "store",
        "--export",
        tmp_path / "out.csv",
    )
    rows = read_rows(tmp_path / "out.csv")
    assert [row["image"] for row in rows] == feature_model.frame.image.tolist()
    assert [(row["image"], row["_review decision"]) for row in rows if row["reviewed_with_clearcbm"]] == [
        (entry["image"], "keratosis")
    ]


def test_merged_table_uses_its_own_root_and_empty_cell_convention(image_model, backbone, tmp_path):
    merged_table = shutil.copytree(image_model.table.parent, tmp_path / "old") / "cases.csv"
    frame = pd.read_csv(merged_table)
    frame.assign(streaks=frame.streaks.map({"yes": "X"})).to_csv(merged_table, index=False)
    dataset = cc.read_table(merged_table, blank_absent="streaks")
    (tmp_path / "new/images").mkdir(parents=True)
    (tmp_path / "new/images/synthetic-000.jpg").write_bytes(create_png_bytes())
    frame[["image"]][:1].to_csv(new_table := tmp_path / "new.csv", index=False)
    client = create_client(
        cc.ConceptBottleneck(backbone=backbone).fit(dataset),
        [new_table],
        tmp_path / "store",
        root=tmp_path / "new",
        merge=merged_table,
    )
    client.post(f"/api/cases/{list_case_ids(client)[0]}/decide", json={"label": "carcinoma-like"})
    (tmp_path / "out.csv").write_bytes(client.get("/api/export").content)
    for options in ({}, {"blank_absent": "streaks"}):
        exported_dataset = cc.read_table(tmp_path / "out.csv", **options)
        assert exported_dataset.paths == [*dataset.paths, tmp_path / "new/images/synthetic-000.jpg"]
        assert exported_dataset.codes.tolist() == [*dataset.codes.tolist(), [-1] * 5]


def test_lone_surrogate_is_rejected_in_every_field(client, image_model):
    record = image_model.model.predict(image_model.images[0])[0].to_dict()
    for body in (
        {"case": record | {"image": "\ud800"}, "edits": {}},
        {"case": record | {"edits": {"\ud800": "yes"}}, "edits": {}},
        {"case": record, "edits": {"colour": "\ud800"}},
    ):
        response = client.post("/api/correct", content=json.dumps(body), headers={"content-type": "application/json"})
        assert response.status_code == 422
        assert response.json()["detail"]


def test_invalid_contrast_class_saves_no_decision(client):
    case_id = list_case_ids(client)[0]
    assert client.post(f"/api/cases/{case_id}/decide?against=zz", json={"label": "mole-like"}).status_code == 422
    assert client.get(f"/api/cases/{case_id}").json()["steps"] == 0


def test_script_media_type_ignores_the_system_mapping(client, monkeypatch):
    mimetypes.init()
    monkeypatch.setitem(mimetypes.types_map, ".js", "text/plain")
    assert client.get("/main.js").headers["content-type"].startswith("text/javascript")


def test_referrals_are_sorted_first_and_declared_in_the_openapi_schema(feature_model, tmp_path):
    model = cc.ConceptBottleneck(positive="melanoma").fit(feature_model.table, feature_model.features_path)
    client = create_client(model, [feature_model.table], tmp_path, features=feature_model.features_path)
    entries = client.get("/api/cases").json()
    cases = {case.image: case for case in model.predict(feature_model.table, feature_model.features_path)}
    refer_flags = [entry["refer"] for entry in entries]
    assert refer_flags == sorted(refer_flags, reverse=True) == [cases[entry["image"]].refer for entry in entries]
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    assert {"refer", "risk"} <= schemas["Prediction"]["properties"].keys() & schemas["QueueEntry"]["properties"].keys()
    negative_entry = next(entry for entry in entries if entry["refer"] and entry["label"] not in (None, "melanoma"))
    view = client.get(f"/api/cases/{negative_entry['id']}").json()
    assert view["referral"].startswith("Refer")
    assert view["preselected"] is None


def test_checklist_has_one_contribution_table(feature_model, tmp_path):
    model = cc.ConceptBottleneck(positive="melanoma", head="checklist").fit(
        feature_model.table, feature_model.features_path
    )
    client = create_client(model, [], tmp_path, features=feature_model.features_path)
    view = client.get(f"/api/cases/{list_case_ids(client)[-1]}").json()
    assert "point" in view["referral"]
    assert [table["title"][:9] for table in view["ledgers"]] == ["Checklist"]


def test_blind_responses_omit_predictions_and_other_readers(client):
    blind_parameters = {"blind": True, "reader": "first"}
    entries = client.get("/api/cases", params=blind_parameters).json()
    assert [entry["id"] for entry in entries] == sorted(entry["id"] for entry in entries)
    case_url = f"/api/cases/{entries[0]['id']}"
    client.post(f"{case_url}/decide", params={"reader": "second"}, json={"label": "mole-like"})
    intervention_response = client.post(
        f"{case_url}/correct", params=blind_parameters, json={"edits": {"streaks": "yes"}}
    )
    for response in (
        intervention_response,
        client.get("/api/cases", params=blind_parameters),
        client.get("/api/changes", params=blind_parameters | {"since": 0}),
    ):
        assert "-like" not in response.text
        assert "second" not in response.text
    decided_view = client.post(f"{case_url}/decide", params=blind_parameters, json={"label": "mole-like"}).json()
    assert decided_view["case"]["edits"] == {"streaks": "yes"}
    assert not client.post(f"{case_url}/undo", params=blind_parameters).json()[
        "blind"
    ]  # the first decision unblinded the reader


def test_retried_request_is_idempotent(client):
    case_url = f"/api/cases/{list_case_ids(client)[0]}"
    first_view = client.post(f"{case_url}/decide?request=1", json={"label": "mole-like"}).json()
    client.post(f"{case_url}/decide?request=2", json={"label": "melanoma-like"})
    retry_view = client.post(f"{case_url}/decide?request=1", json={"label": "mole-like"}).json()
    assert (retry_view["event"], retry_view["steps"], retry_view["entry"]["decision"]) == (
        first_view["event"],
        2,
        "melanoma-like",
    )


def test_two_servers_share_one_store(client, image_model, tmp_path):
    second_client = create_client(image_model.model, [image_model.table], tmp_path / "store")
    case_url = f"/api/cases/{list_case_ids(client)[0]}"
    event_id = client.post(f"{case_url}/decide?reader=first", json={"label": "mole-like"}).json()["event"]
    assert second_client.post(f"{case_url}/decide?reader=second", json={"label": "melanoma-like"}).json()["entry"][
        "conflict"
    ]
    assert second_client.post(f"{case_url}/undo?reader=second&event={event_id}").status_code == 422
    second_client.post(f"{case_url}/undo?reader=second")
    assert [entry["decision"] for entry in client.get("/api/changes?since=1").json()["entries"]] == ["mole-like"]


def test_removed_upload_leaves_no_file_and_no_export_row(client, image_model, tmp_path):
    upload = {"file": ("new.png", create_png_bytes())}
    case_url = f"/api/cases/{client.post('/api/cases', files=upload).json()['entry']['id']}"
    client.post(f"{case_url}/decide", json={"label": "mole-like"})
    client.delete(case_url).raise_for_status()
    assert client.get(case_url).status_code == 404
    assert not list(tmp_path.rglob("*.png"))
    assert client.delete(f"/api/cases/{list_case_ids(client)[0]}").status_code == 422
    restarted_client = create_client(image_model.model, [], tmp_path / "store")
    assert restarted_client.get("/api/cases").json() == []
    assert "uploads" not in restarted_client.get("/api/export").text
    assert restarted_client.post("/api/cases", files=upload).json()["entry"]["decision"] == "mole-like"
