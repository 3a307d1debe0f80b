"""A multilabel model over HTTP, and its export. All data is synthetic."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support.multilabel import LABELS, make_multilabel_table
from support.server import create_client, fetch_export

import clearcbm as cc
from clearcbm.data.schema import Concept, ConceptSchema
from clearcbm.server.annotation import AnnotationInputs, AnnotationService
from clearcbm.server.export import Export
from clearcbm.server.field_schema import FieldSchema

ALL_UNKNOWN = dict.fromkeys(LABELS, "unknown")


@pytest.fixture(scope="module")
def table():
    return make_multilabel_table(300)


@pytest.fixture(scope="module")
def model(table):
    dataset = cc.read_table(table[0], features=table[1], task="multilabel", label=LABELS)
    return cc.ConceptBottleneck(positive="effusion,mass", sensitivity=0.8, confidence=0.9).fit(dataset)


def start_review(model, frame, features, directory):
    frame.to_csv(directory / "cases.csv", index=False)
    np.save(directory / "features.npy", features)
    client = create_client(model, [directory / "cases.csv"], directory / "store", features=directory / "features.npy")
    routes_by_image = {entry["image"]: f"/api/cases/{entry['id']}" for entry in client.get("/api/cases").json()}
    return client, [routes_by_image[image] for image in frame.image]


@pytest.fixture
def review(model, table, tmp_path):
    """A client, and the route of each of 40 cases. The first has no label in the table."""
    frame = table[0][:40].copy()
    frame.loc[0, LABELS] = ""
    frame.loc[1, LABELS] = ["1", "0", "0"]
    return start_review(model, frame, table[1][:40], tmp_path)


def test_queue_starts_with_the_highest_referred_risks(model, table, review):
    entries = review[0].get("/api/cases").json()
    cases = {case.image: case for case in model.predict(table[0][:40], table[1][:40])}
    assert [entry["refer"] for entry in entries] == sorted((case.refer for case in cases.values()), reverse=True)
    referred_entries = [entry for entry in entries if entry["refer"] and entry["state"] != "abstained"]
    expected_risks = [
        max(target["probability"] for target in cases[entry["image"]].targets.values() if target["refer"])
        for entry in referred_entries
    ]
    assert [entry["risk"] for entry in referred_entries] == pytest.approx(sorted(expected_risks, reverse=True))


def test_one_intervention_updates_every_label(model, table, review):
    client, routes = review
    edits = {"opacity": "yes", "round": "yes"}
    before = client.get(routes[2]).json()
    after = client.post(f"{routes[2]}/correct?against=mass", json={"edits": edits}).json()
    expected = model.predict(table[0][2:3], table[1][2:3])[0].correct(edits)
    assert {label["name"]: label["probability"] for label in after["labels"]} == pytest.approx(expected.probabilities)
    assert all(old != new for old, new in zip(before["labels"][:2], after["labels"][:2], strict=True))
    assert after["explained_label"] == "mass" and all("mass" in ledger["title"] for ledger in after["ledgers"])
    stateless = client.post("/api/correct", json={"case": before["case"], "edits": edits}).json()
    assert stateless["targets"] == after["case"]["targets"]
    counterfactual = client.post("/api/counterfactual", json={"case": before["case"], "label": "mass"}).json()
    assert counterfactual["target"] == "mass" and list(client.get("/api/rules").json()) == LABELS


def test_no_value_is_preselected_where_the_model_is_undecided_or_refers(review):
    client, routes = review
    labels = [label for route in routes for label in client.get(route).json()["labels"]]
    assert {label["preselected"] for label in labels if len(label["set"]) != 1} == {"unknown"}
    assert "no" not in {label["preselected"] for label in labels if label["refer"]}


@pytest.mark.parametrize(
    ("action", "body", "message"),
    [
        ("decide", {"label": "mass"}, "send `labels`"),
        ("decide", {"labels": {"mas": "yes"}}, "unknown label 'mas'"),
        ("decide", {"labels": {"mass": "maybe"}}, "yes, no or unknown, not 'maybe'"),
        ("correct", {"edits": {"mass": "yes"}}, "record it with /decide"),
    ],
)
def test_invalid_decision_saves_nothing(review, action, body, message):
    client, routes = review
    response = client.post(f"{routes[0]}/{action}", json=body)
    assert response.status_code == 422 and message in response.json()["detail"]
    assert client.get(routes[0]).json()["history"] == []


def test_blind_read_hides_every_label_until_a_decision(review):
    client, routes = review
    view = client.get(f"{routes[1]}?blind=true").json()
    assert not {"case", "labels"} & view.keys() and not any(field["table"] for field in view["fields"])
    assert not any(view["entry"][name] for name in ("label", "table_label", "refer", "table_differs"))
    view = client.post(f"{routes[1]}/decide?blind=true", json={"labels": ALL_UNKNOWN | {"mass": True}}).json()
    assert len(view["labels"]) == len(LABELS) and view["entry"]["decision"] == "mass"
    row = fetch_export(client)[1]
    assert (row["_blind mass"], row["_blind hernia"]) == ("yes", "unknown")


def test_readers_conflict_only_on_the_label_where_they_differ(review):
    client, routes = review
    client.post(f"{routes[0]}/decide?reader=A", json={"labels": {"effusion": "yes", "mass": "yes"}})
    client.post(f"{routes[0]}/decide?reader=B", json={"labels": {"effusion": "yes", "mass": "no"}})
    row = fetch_export(client)[0]
    assert [row[name] for name in LABELS] == ["yes", "", ""]
    assert row["_review conflicts"] == "A: mass=yes | B: mass=no"


def test_export_fills_blanks_replaces_confirmed_values_and_reads_back(model, table, review, tmp_path):
    client, routes = review
    for route in routes[:2]:
        client.post(f"{route}/decide", json={"labels": {"effusion": "unknown", "mass": "yes", "hernia": "no"}})
    assert [[row[name] for name in LABELS] for row in fetch_export(client)[:2]] == [
        ["", "yes", "no"],
        ["yes", "no", "no"],
    ]
    for name, old, new in (("effusion", "yes", "unknown"), ("mass", "no", "yes")):
        assert client.post(f"{routes[1]}/replace", json={"name": name, "old": [old], "new": new}).status_code == 200
    (export := tmp_path / "export.csv").write_bytes(client.get("/api/export").content)
    features = table[1][:40]
    for dataset in (model.read(export, features), cc.read_table(export, task="multilabel", label=LABELS)):
        assert [label.codes[:2].tolist() for label in dataset.targets] == [[-1, -1], [1, 1], [0, 0]]
        assert dataset.targets[0].cells()[2:] == model.read(table[0][2:40], features[2:]).targets[0].cells()


def test_export_keeps_a_column_of_label_lists(table, tmp_path):
    frame, features, labels = table
    cells = [";".join(np.array(LABELS)[row]) or "No Finding" for row in labels]
    frame = frame.drop(columns=LABELS).assign(findings=["", "", "effusion", *cells[3:]])
    options = {"task": "multilabel", "label": "findings", "features": features}
    model = cc.ConceptBottleneck().fit(cc.read_table(frame, **options))
    client, routes = start_review(model, frame, features, tmp_path)
    client.post(f"{routes[0]}/decide", json={"labels": {"effusion": "yes", "mass": "yes", "hernia": "unknown"}})
    client.post(f"{routes[1]}/decide", json={"labels": dict.fromkeys(LABELS, "no")})
    client.post(f"{routes[2]}/decide", json={"labels": {"effusion": "no"}})
    client.post(f"{routes[2]}/replace", json={"name": "effusion", "old": ["yes"], "new": "no"})
    expected_cells = ["effusion;mass", "No Finding", "No Finding", *cells[3:]]
    assert [row["findings"] for row in fetch_export(client)] == expected_cells
    (export := tmp_path / "export.csv").write_bytes(client.get("/api/export").content)
    dataset = cc.read_table(export, **options)
    assert {label.name: label.codes[0] for label in dataset.targets} == {"effusion": 1, "hernia": -1, "mass": 1}
    assert dataset.schema.names == model.calibrated_model.schema.names


def test_label_with_the_name_of_a_concept_is_rejected(model):
    field_schema = FieldSchema.from_model(model.calibrated_model)
    with pytest.raises(cc.InputError, match="'mass' is both a label and a concept"):
        replace(field_schema, concept_schema=ConceptSchema((Concept("Mass"),)))


def test_annotation_export_keeps_the_labels_and_splits_by_them(table, tmp_path):
    frame = table[0][["image", *LABELS]]
    for image in frame.image:
        (tmp_path / image).write_text(image)  # an export decodes no image
    frame.to_csv(tmp_path / "cases.csv", index=False)
    codebook = {"task": "multilabel", "label": LABELS, "concepts": {"wire": {"values": ["no", "yes"]}}}
    service = AnnotationService(AnnotationInputs(tmp_path / "cases.csv", {"codebook": codebook}), tmp_path / "store", 0)
    service.save_interventions(next(iter(service.entries)), {"wire": "yes"})
    Export(service).write_file(tmp_path / "export.csv")
    export = pd.read_csv(tmp_path / "export.csv", dtype=str, keep_default_na=False)
    assert export.mass.tolist() == frame.mass.map({"1": "yes", "0": "no", "": ""}).tolist()
    assert set(export.split[export.hernia == "yes"]) == {"train", "val", "test"}
    assert cc.read_table(tmp_path / "export.csv", codebook=codebook).codes[0].tolist() == [1]
