"""Cases of several images, fixed views and volumes over HTTP, in the store and in the export."""

import io
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from fastapi.testclient import TestClient
from PIL import Image
from support.images import encode_dicom
from support.server import create_client, fetch_export
from support.studies import VOLUME_GRID, fit_case_model, fit_view_model, fit_volume_model
from support.volumes import make_volume, replace_values, write_series, write_volume

import clearcbm as cc
from clearcbm.encoders.loading import EmbeddingResult
from clearcbm.models.options import FitOptions
from clearcbm.server.active_learning import ActiveLearningScheduler
from clearcbm.server.annotation import AnnotationInputs, AnnotationService, compute_row_groups
from clearcbm.server.app import create_app

pytestmark = pytest.mark.full

# As REDCap exports it: the rows of two cases alternate, and a case's cells may be on a row with no image.
CASE_TABLE = """patient,image,label,colour,_probe
7,,mole-like,,
7,images/0.jpg,,tan,linear
8,images/2.jpg,,,curved
7,images/1.jpg,,,curved
8,images/3.jpg,,,linear
"""


@pytest.fixture
def case_model(image_model, backbone):
    return fit_case_model(image_model.table, backbone)


@pytest.fixture
def view_model(image_model, backbone):
    return fit_view_model(image_model.table, backbone)


@pytest.fixture
def volume_study(tmp_path_factory, backbone):
    return fit_volume_model(tmp_path_factory.getbasetemp() / "volume_study", backbone)


@pytest.fixture
def images(image_model, tmp_path):
    (tmp_path / "images").mkdir()
    return [Path(shutil.copy(image_model.images[index], tmp_path / f"images/{index}.jpg")) for index in range(6)]


def write_table(path, text):
    path.write_text(text)
    return path


def build_files(paths, field="file"):
    return [(field, (path.name, path.read_bytes())) for path in paths]


def get_ids_by_name(client):
    return {entry["case"]: entry["id"] for entry in client.get("/api/cases").json()}


def post_decision(client, case_id, label):
    assert client.post(f"/api/cases/{case_id}/decide", json={"label": label}).status_code == 200


def save_export(client, path):
    path.write_bytes(client.get("/api/export").content)
    return path


def test_uploaded_case_gets_the_python_prediction_and_survives_a_moved_store(case_model, images, tmp_path):
    table = write_table(tmp_path / "cases.csv", CASE_TABLE)
    client = create_client(case_model, [], tmp_path / "store")
    record = client.post("/api/predict", files=build_files(images[1::-1])).json()
    assert record["images"] == ["1.jpg", "0.jpg"]
    assert record["concepts"] == pytest.approx(case_model.predict(table)[0].concepts, abs=1e-4)
    corrected = client.post("/api/correct", json={"case": record, "edits": {"colour": "pink"}}).json()
    assert corrected["images"] == record["images"]
    case_id = client.post("/api/cases", files=build_files(images[:2])).json()["entry"]["id"]
    assert client.post("/api/cases", files=build_files([images[1], *images[:2]])).json()["entry"]["id"] == case_id
    post_decision(client, case_id, "mole-like")

    client = create_client(case_model, [], (tmp_path / "store").rename(tmp_path / "moved"))
    (case,) = case_model.predict(save_export(client, tmp_path / "export.csv"))
    assert case.concepts == pytest.approx(record["concepts"], abs=1e-4)
    assert [image["name"] for image in client.get(f"/api/cases/{case_id}/images").json()] == ["0.jpg", "1.jpg"]
    assert client.delete(f"/api/cases/{case_id}").status_code == 200
    assert not list((tmp_path / "moved/uploads").iterdir())


@pytest.mark.parametrize("has_codebook", [False, True])
def test_export_retains_every_line_and_gives_a_case_one_value(case_model, images, tmp_path, has_codebook):
    table = write_table(tmp_path / "cases.csv", CASE_TABLE)
    options = {"codebook": write_table(tmp_path / "site.toml", 'case = "patient"')} if has_codebook else {}
    client = create_client(case_model, [table], tmp_path / "store", **options)
    case_ids = get_ids_by_name(client)
    for case_id in case_ids.values():
        post_decision(client, case_id, "melanoma-like")  # differs from the table's label of case 7, unconfirmed
        client.post(f"/api/cases/{case_id}/correct", json={"edits": {"colour": "pink"}})
    client.post(f"/api/cases/{case_ids['7']}/replace", json={"name": "colour", "old": ["tan"], "new": "pink"})
    rows = fetch_export(client)
    assert [(Path(row["image"]).name, row["_probe"]) for row in rows] == [
        ("", ""),
        ("0.jpg", "linear"),
        ("2.jpg", "curved"),
        ("1.jpg", "curved"),
        ("3.jpg", "linear"),
    ]
    export = save_export(client, tmp_path / "export.csv")
    dataset = cc.read_table(export, case="patient", concepts="colour", **options)
    assert (dataset.label.cells(), dataset.columns[0].cells()) == (["mole-like", "melanoma-like"], ["pink", "pink"])

    header, *lines = export.read_text().splitlines()
    reordered = write_table(tmp_path / "reordered.csv", "\n".join([header, *lines[::-1]]))
    client = create_client(case_model, [reordered], tmp_path / "store")
    assert get_ids_by_name(client) == case_ids
    assert [row["_review decision"] for row in fetch_export(client)] == ["melanoma-like"] * 5


def test_cases_of_two_tables_with_one_id_stay_separate(case_model, images, tmp_path):
    table = write_table(tmp_path / "cases.csv", CASE_TABLE)
    other_lines = ["7,images/4.jpg,", "9,images/3.jpg,high", "9,images/2.jpg,low"]
    other_table = write_table(tmp_path / "other.csv", "\n".join(["patient,image,_gain", *other_lines]))
    client = create_client(case_model, [table, other_table], tmp_path / "store")
    rows = fetch_export(client)
    assert [(row["patient"], row["_gain"]) for row in rows[2:]] == [
        ("8", "low"),
        ("7", ""),
        ("8", "high"),
        ("7 (2)", ""),
    ]


def test_review_follows_a_renamed_directory_but_not_a_regrouped_case(case_model, images, tmp_path):
    table = write_table(tmp_path / "cases.csv", CASE_TABLE)
    client = create_client(case_model, [table], tmp_path / "store")
    for case_id in get_ids_by_name(client).values():
        post_decision(client, case_id, "mole-like")
    (tmp_path / "images").rename(tmp_path / "renamed")
    assert [Path(row["image"]).parent.name for row in fetch_export(client)[1:]] == ["renamed"] * 4
    (tmp_path / "renamed").rename(tmp_path / "images")

    write_table(table, CASE_TABLE + "8,images/4.jpg,,,\n")
    client = create_client(case_model, [table], tmp_path / "store")
    assert [bool(row["_review decision"]) for row in fetch_export(client)] == [row == "7" for row in "778788"]
    assert client.get("/api/export/notes").json()["notes"][0].startswith("Not in the export")


def test_view_names_the_driving_and_the_unfamiliar_image_unless_blind(case_model, images, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 2, (16, 16, 3), np.uint8) * 255).save(images[3])
    table = write_table(tmp_path / "cases.csv", CASE_TABLE)
    client = create_client(case_model, [table], tmp_path / "store")
    case_ids = get_ids_by_name(client)
    case = case_model.predict(table)[0]
    view = client.get(f"/api/cases/{case_ids['7']}").json()
    raised_scores = [name for name, values in case.image_contributions().items() if values.max() > 0]
    assert 0 < len(raised_scores) < len(case.concepts)
    assert view["drivers"] == {name: [case.find_top_instance(name), 0] for name in raised_scores}
    assert [1, 0] in client.get(f"/api/cases/{case_ids['8']}").json()["unfamiliar"]
    blind_view = client.get(f"/api/cases/{case_ids['8']}", params={"blind": True}).json()
    assert not blind_view.keys() & {"drivers", "unfamiliar", "case"}
    heat_url = f"/api/cases/{case_ids['7']}/heat?concept=streaks&index="
    assert client.get(f"{heat_url}0").content != client.get(f"{heat_url}1").content
    assert client.get(f"{heat_url}2").status_code == 422
    shutil.copy(images[5], images[1])
    assert client.get(f"/api/cases/{case_ids['7']}/image").status_code == 409


def test_views_are_uploaded_by_name_and_exported_in_their_columns(view_model, images, tmp_path):
    table = write_table(tmp_path / "cases.csv", "a,b,label\nimages/0.jpg,images/1.jpg,\nNA,images/2.jpg,\n")
    expected = view_model.predict(table, image="a,b")
    client = create_client(view_model, [table], tmp_path / "store", image="a,b")
    forms = [build_files(images[1:2], "far") + build_files(images[:1], "near"), build_files(images[2:3], "far")]
    for case, files in zip(expected, forms, strict=True):
        record = client.post("/api/predict", files=files).json()
        assert record["concepts"] == pytest.approx(case.concepts, abs=1e-4)
        assert client.post("/api/correct", json={"case": record, "edits": {}}).json()["label_set"] == case.label_set
    swapped = build_files(images[:1], "far") + build_files(images[1:2], "near")
    assert "as other views" in client.post("/api/cases", files=swapped).json()["detail"]
    for files in (build_files(images[:1]), forms[1] + build_files(images[:1], "naer"), build_files(images[:2], "far")):
        assert client.post("/api/predict", files=files).status_code == 422

    post_decision(
        client, client.post("/api/cases", files=build_files(images[3:4], "far")).json()["entry"]["id"], "mole-like"
    )
    export = save_export(client, tmp_path / "export.csv")
    assert [(bool(row["near"]), bool(row["far"])) for row in fetch_export(client)] == [
        (True, True),
        *[(False, True)] * 2,
    ]
    for options in ({}, {"image": "a,b"}):
        assert [len(case.images) for case in view_model.predict(export, **options)] == [2, 1, 1]


def test_model_of_single_images_rejects_several_files(image_model, images, tmp_path):
    response = create_client(image_model.model, [], tmp_path / "store").post("/api/predict", files=build_files(images))
    assert (response.status_code, response.json()["detail"]) == (
        422,
        "`file` has 6 files, and this model takes one image",
    )


def test_volume_has_one_prediction_and_one_display_in_any_format_and_orientation(volume_study, tmp_path):
    volume = make_volume(**VOLUME_GRID, lesion_offset=(15, -10, 6))
    mask = replace_values(volume, (sitk.GetArrayFromImage(volume) > -300).astype(np.uint8))
    region = build_files([write_volume(mask, tmp_path / "mask.nii.gz")], "region")
    rotated = sitk.DICOMOrient(volume, "AIR")
    forms = [
        build_files([write_volume(rotated, tmp_path / "scan.nii.gz")]) + region,
        build_files(sorted(write_series(volume, tmp_path / "series").iterdir())) + region,
    ]
    expected = volume_study.model.predict(volume, region=mask)[0].concepts
    client = create_client(volume_study.model, [], tmp_path / "store")
    with patch.object(EmbeddingResult, "to_cache_entry", autospec=True, return_value=None) as to_cache_entry:
        for files in forms:
            assert client.post("/api/predict", files=files).json()["concepts"] == pytest.approx(expected, abs=1e-3)
    assert [call.args[0].uncached_digest for call in to_cache_entry.call_args_list] == [None, None]
    case_ids = [client.post("/api/cases", files=files).json()["entry"]["id"] for files in forms]

    client = create_client(volume_study.model, [], tmp_path / "store")
    for case_id in case_ids:
        description = client.get(f"/api/cases/{case_id}/volume").json()
        assert description["shape"] == [10, 20, 30]
        assert description["spacing"] == pytest.approx([4, 2.5, 2])
        assert description["center"] == pytest.approx([6, 5.5, 22], abs=0.5)
        content = client.get(f"/api/cases/{case_id}/slice?axis=1&position=5").content
        assert np.frombuffer(content, "<f4", 300) == pytest.approx(sitk.GetArrayFromImage(volume)[:, 5].ravel(), abs=2)
        assert content[1200:] == sitk.GetArrayFromImage(mask)[:, 5].tobytes()
        assert client.get(f"/api/cases/{case_id}/slice?axis=0&position=10").status_code == 422
        post_decision(client, case_id, "benign")
    cases = volume_study.model.predict(save_export(client, tmp_path / "export.csv"), region="_region")
    assert [case.concepts for case in cases] == [pytest.approx(expected, abs=1e-3)] * 2


@pytest.mark.parametrize("suffix", [".mhd", ".nhdr"])
def test_uploaded_header_cannot_name_a_data_file(volume_study, tmp_path, suffix):
    header = write_volume(make_volume(**VOLUME_GRID), tmp_path / f"scan{suffix}")
    header.write_text(header.read_text().replace("scan.raw", str(tmp_path / "scan.raw")))
    client = create_client(volume_study.model, [], tmp_path / "store")
    for files in (build_files([header]), build_files(volume_study.paths[:1]) + build_files([header], "region")):
        for route in ("/api/predict", "/api/cases"):
            response = client.post(route, files=files)
            assert response.status_code == 422 and "separate data file" in response.text
    assert not (tmp_path / "store/uploads").exists()


def test_annotation_takes_cases_with_a_clip_and_splits_them_whole(image_model, backbone, tmp_path):
    frames = np.stack([np.asarray(Image.open(path).convert("L")) for path in image_model.images[-3:]])
    (tmp_path / "clip.dcm").write_bytes(encode_dicom(frames, "MONOCHROME2", 8))
    frame = pd.DataFrame({"image": [tmp_path / "clip.dcm", *image_model.images[:23]], "label": list("aabb" * 6)})
    frame["patient"] = [f"p{index // 2}" if index % 2 == 0 else "" for index in range(24)]
    frame.to_csv(table := tmp_path / "cases.csv", index=False)
    options = {"codebook": {"concepts": {"veil": {"values": ["no", "yes"]}}}, "case": "patient", "fill_down": "patient"}
    service = AnnotationService(AnnotationInputs(table, options), tmp_path / "store", seed=0)
    scheduler = ActiveLearningScheduler(service, FitOptions(backbone=backbone))
    client = TestClient(create_app(service, scheduler=scheduler), base_url="http://localhost")
    case_ids = get_ids_by_name(client)
    labels = [image["label"] for image in client.get(f"/api/cases/{case_ids['p0']}/images").json()]
    assert labels == ["image 1, frame 1", "image 1, frame 2", "image 1, frame 3", "image 2"]
    picture = Image.open(io.BytesIO(client.get(f"/api/cases/{case_ids['p0']}/image?index=2").content))
    assert np.abs(np.asarray(picture.convert("L"), dtype=float) - frames[2]).mean() < 3
    assert client.get("/api/next").json()["id"] in case_ids.values()
    for case_id, value in zip(case_ids.values(), ["yes", "no"] * 6, strict=True):
        client.post(f"/api/cases/{case_id}/correct", json={"edits": {"veil": value}})
    assert client.get("/api/next").json()["id"] is None
    dataset = cc.read_table(save_export(client, tmp_path / "export.csv"), **options)
    assert (len(dataset), len(dataset.images.flatten()), set(dataset.splits)) == (12, 24, {0, 1, 2})
    assert sorted(dataset.columns[0].cells()) == ["no"] * 6 + ["yes"] * 6


def test_annotation_groups_cases_by_any_shared_image_and_not_by_a_missing_view(images, tmp_path):
    rows = ["images/0.jpg,images/1.jpg,x", "images/2.jpg,images/1.jpg,x", "NA,images/3.jpg,y", "NA,images/4.jpg,y"]
    table = write_table(tmp_path / "cases.csv", "\n".join(["near,far,label", *rows]))
    options = {"codebook": {"concepts": {"veil": {"values": ["no", "yes"]}}}, "image": "near,far"}
    service = AnnotationService(AnnotationInputs(table, options), tmp_path / "store", seed=0)
    assert compute_row_groups(service.reload_table()).tolist() == [0, 0, 1, 2]
