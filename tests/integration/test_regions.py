"""Regions through every interface, on synthetic images that each contain two lesions."""

import io
import json
import math
import shutil
from types import SimpleNamespace

import httpx2
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect
from support.helpers import launch_review_server, read_rows

import clearcbm as cc
from clearcbm.reporting.case.images import OUTLINE_COLOR

pytestmark = pytest.mark.full


IMAGE_SIZE = (160, 96)
LESION_SIZE = 24


def write_lesions(directory, image_count=60):
    """Write images with a red and a blue square each, so that only the region determines a row's label."""
    rng = np.random.default_rng(0)
    rows = []
    for index in range(image_count):
        image = Image.fromarray(rng.integers(90, 130, (*IMAGE_SIZE[::-1], 3), dtype=np.uint8))
        for half, color in enumerate(rng.permutation(["red", "blue"])):
            left = 80 * half + int(rng.integers(0, 80 - LESION_SIZE))
            top = int(rng.integers(0, IMAGE_SIZE[1] - LESION_SIZE))
            box = (left, top, left + LESION_SIZE, top + LESION_SIZE)
            image.paste(str(color), box)
            mask = Image.new("1", IMAGE_SIZE)
            mask.paste(1, box)
            mask.save(directory / f"{index}_{half}.png")
            row = {"image": f"{index}.png", "label": f"{color}-kind", "red": "yes" if color == "red" else "no"}
            rows.append(row | {"mask": f"{index}_{half}.png", "_box": " ".join(map(str, box))})
        image.save(directory / f"{index}.png")
    frame = pd.DataFrame(rows)
    frame.loc[118:, "red"] = "no"  # a column that only restates the label is reported as its proxy
    frame.to_csv(directory / "cases.csv", index=False)
    return frame


@pytest.fixture(scope="module")
def region_model(tmp_path_factory, backbone):
    root = tmp_path_factory.mktemp("regions")
    frame = write_lesions(root)
    table = root / "cases.csv"
    model = cc.ConceptBottleneck(backbone=backbone, false_alarms=0).fit(cc.read_table(table, region="mask"))
    model.save(root / "model")
    box = tuple(map(int, frame["_box"][0].split()))
    first_case = SimpleNamespace(image=root / "0.png", mask=root / "0_0.png", box=box, label=frame.label[0])
    return SimpleNamespace(
        root=root, frame=frame, table=table, model=model, directory=root / "model", first_case=first_case
    )


def write_table_arguments(region_model, tmp_path, frame):
    frame.to_csv(tmp_path / "changed.csv", index=False)
    return tmp_path / "changed.csv", "--root", region_model.root


def test_two_lesions_in_one_image_are_two_cases_in_one_split(cli, region_model):
    assert region_model.model.evaluation["top1"] == 1
    assert region_model.model.evaluation["rows"] == 2 * region_model.model.evaluation["groups"] == 24
    assert region_model.model.calibrated_model.schema.names == ("red",)
    assert [case.label for case in cc.load(region_model.directory).predict(region_model.table)] == list(
        region_model.frame.label
    )
    check_output = cli("check", region_model.table, "--region", "mask").out
    assert "ready to fit" in check_output and "different labels" not in check_output
    assert "marked region" in (region_model.directory / "README.md").read_text()


def test_label_conflicts_and_cross_split_images_are_reported(cli, region_model, tmp_path):
    frame = region_model.frame.assign(split=["train"] * 81 + ["val"] * 19 + ["test"] * 20)
    frame.loc[1, "mask"] = frame["_box"][0]
    check_output = cli("check", *write_table_arguments(region_model, tmp_path, frame), "--region", "mask").out
    assert "identical images have different labels: rows 2, 3\n" in check_output
    assert "will not calibrate or score the model: row 83\n" in check_output


def test_a_training_image_is_recognized_with_another_region(cli, region_model, tmp_path):
    table = write_table_arguments(
        region_model, tmp_path, region_model.frame.assign(mask=["5 5 70 70", "6 6 70 70"] * 60)
    )
    assert json.loads(cli("evaluate", region_model.directory, *table, "--json").out)["rows"] == 24
    assert "used in training" in cli("calibrate", region_model.directory, *table, "--out", tmp_path / "m", status=2).err


def test_every_form_of_a_region_gives_the_same_case(cli, region_model):
    first_case = region_model.first_case
    expected = region_model.model.predict(region_model.table)[0].concepts
    mask = Image.open(first_case.mask)
    for region in (
        first_case.box,
        region_model.frame["_box"][0],
        first_case.mask,
        str(first_case.mask),
        mask,
        np.asarray(mask),
    ):
        for image in (first_case.image, np.asarray(Image.open(first_case.image))):
            assert region_model.model.predict(image, region=region)[0].concepts == expected
    box_output = cli("predict", region_model.directory, region_model.table, "--region", "_box").out
    assert box_output == cli("predict", region_model.directory, region_model.table).out
    assert (
        json.loads(cli("predict", region_model.directory, first_case.image, "--region", first_case.mask).out)[
            "concepts"
        ]
        == expected
    )
    explanation = cli(
        "explain", region_model.directory, first_case.image, "--region", region_model.frame["_box"][0], "--json"
    ).out
    assert json.loads(explanation)["case"]["concepts"] == expected


def test_the_cache_key_includes_the_mask_content(region_model, tmp_path):
    for row in (0, 1):
        mask = shutil.copy(region_model.root / region_model.frame["mask"][row], tmp_path / "mask.png")
        assert (
            region_model.model.predict(region_model.first_case.image, region=mask)[0].label
            == region_model.frame.label[row]
        )
    sources = cc.read_table(region_model.table, region="mask").images.sources
    assert not any(result.uncached_digest for result in region_model.model.embedder()(sources))


def test_missing_and_unexpected_regions_are_rejected(cli, region_model, image_model, feature_model, tmp_path):
    image = region_model.first_case.image
    table_without_regions = write_table_arguments(region_model, tmp_path, region_model.frame.drop(columns="mask"))
    for command in (
        ("predict", image),
        ("explain", image),
        ("predict", *table_without_regions),
        ("predict", region_model.table, image),
        ("evaluate", *table_without_regions),
        ("suggest", *table_without_regions),
        ("calibrate", *table_without_regions, "--out", tmp_path / "m"),
    ):
        assert "fitted on regions" in cli(command[0], region_model.directory, *command[1:], status=2).err
    with pytest.raises(cc.InputError, match="fitted on regions"):
        region_model.model.evaluate(cc.read_table(region_model.table))
    for command, source, region in (
        ("predict", image, "1 1 9 9"),
        ("explain", image, "1 1 9 9"),
        ("predict", region_model.table, "mask"),
        ("evaluate", region_model.table, "mask"),
    ):
        assert "fitted on whole images" in cli(command, image_model.directory, source, "--region", region, status=2).err
    assert "one image" in cli("predict", region_model.directory, image, image, "--region", "1 1 9 9", status=2).err
    with_features = (
        feature_model.table,
        "--features",
        feature_model.features_path,
        "--region",
        "hair",
        "--out",
        tmp_path / "m",
    )
    assert "cannot be used with features" in cli("fit", *with_features, status=2).err


def test_the_error_of_an_invalid_region_names_its_row(cli, region_model, backbone, tmp_path):
    Image.new("L", IMAGE_SIZE).save(tmp_path / "empty.png")
    Image.open(region_model.first_case.mask).resize((80, 48)).save(tmp_path / "small.png")
    expected_errors = {
        str(tmp_path / "empty.png"): "is empty",
        str(tmp_path / "small.png"): "80 x 48 pixels, and the image 160 x 96",
        "100 50 170 90": "outside the image",
        "": "cell is empty",
        "lost.png": "lost.png",
    }
    frame = region_model.frame.copy()
    frame.loc[:4, "mask"] = list(expected_errors)
    table = write_table_arguments(region_model, tmp_path, frame)
    fit = ("fit", *table, "--region", "mask", "--backbone", backbone, "--out", tmp_path / "m")
    for output in (
        cli("check", *table, "--region", "mask", status=2).out,
        cli("predict", region_model.directory, *table, status=3).err,
        cli(*fit, "--skip-unreadable", status=3).err,
    ):
        for row, message in enumerate(expected_errors.values(), start=2):
            assert any(f"row {row}:" in line and message in line for line in output.splitlines())
    assert "row 6:" in cli(*fit, status=2).err


def test_a_row_with_neither_a_label_nor_a_region_is_excluded(cli, region_model, backbone, tmp_path):
    frame = region_model.frame.copy()
    frame.loc[:1, ["label", "mask"]] = ""
    table = write_table_arguments(region_model, tmp_path, frame)
    output = cli("fit", *table, "--region", "mask", "--backbone", backbone, "--out", tmp_path / "m")
    assert "neither a label nor a region" in output.err and "with no label" in output.out
    table = write_table_arguments(region_model, tmp_path, frame.assign(mask=""))
    cli("fit", *table, "--region", "mask", "--backbone", backbone, "--out", tmp_path / "m", status=2)


def test_heat_maps_are_projected_onto_the_whole_image(cli, region_model, tmp_path):
    case = region_model.model.predict(region_model.first_case.image, region=(100, 20, 124, 44))[0]
    heat_map = case.heat_maps()["red"]
    rows, columns = np.nonzero(heat_map)
    cell = IMAGE_SIZE[0] / heat_map.shape[1]
    edges = cell * np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    assert edges == pytest.approx([94, 14, 130, 50], abs=cell)
    assert heat_map.sum() == pytest.approx(case.heat_maps(close_up=True)["red"].sum())
    explain = (
        "explain",
        region_model.directory,
        region_model.first_case.image,
        "--region",
        region_model.first_case.mask,
        "--heat",
        "red",
    )
    assert "marked region only" in cli(*explain, "--out", tmp_path / "case.png").out
    pixels = np.asarray(Image.open(tmp_path / "case.png").convert("RGB")).astype(int)
    assert (np.abs(pixels - OUTLINE_COLOR).sum(axis=2) < 60).sum() > 50


def test_suggest_and_study_use_the_regions(cli, region_model, backbone, tmp_path):
    frame = region_model.frame.copy()
    frame.loc[:19, "red"] = ""
    suggestions = json.loads(
        cli("suggest", region_model.directory, *write_table_arguments(region_model, tmp_path, frame), "--json").out
    )
    assert suggestions["annotate"] and all(suggestion["index"] < 20 for suggestion in suggestions["annotate"])
    cli(
        "study",
        "heads",
        region_model.table,
        "--region",
        "mask",
        "--backbone",
        backbone,
        "--repeats",
        2,
        "--out",
        tmp_path,
    )
    assert float(read_rows(tmp_path / "heads.csv")[0]["top1"]) == 1


def test_fine_tuning_uses_the_regions_in_training_and_in_its_checkpoint_key(region_model, backbone):
    def fit_finetuned_model(frame):
        model = cc.ConceptBottleneck(backbone=backbone, finetune=True, epochs=1)
        return model.fit(cc.read_table(frame, root=region_model.root, region="mask"))

    model = fit_finetuned_model(region_model.frame)
    assert model.evaluation["top1"] == 1
    assert (
        fit_finetuned_model(
            region_model.frame.assign(mask=["5 5 70 70", "6 6 70 70"] * 60)
        ).calibrated_model.backbone.source
        != model.calibrated_model.backbone.source
    )


def test_dask_gives_the_local_result(cli, region_model, scheduler, tmp_path, monkeypatch):
    local_output = cli("predict", region_model.directory, region_model.table).out
    monkeypatch.setenv("CLEARCBM_CACHE", str(tmp_path / "cache"))
    for _ in ("embedded", "cached"):
        assert (
            cli("predict", region_model.directory, region_model.table, "--scheduler", scheduler[0]).out == local_output
        )


def test_the_onnx_metadata_reproduces_the_crop(region_model, tmp_path):
    region_model.model.export(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    preprocessing = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    size = preprocessing["size"]
    image = Image.open(region_model.first_case.image)
    model = cc.load(region_model.directory, precision="fp32")
    for box in (region_model.first_case.box, (0, 3, 31, 20), (90, 10, 160, 96)):
        left, top, right, bottom = box
        side_length = math.ceil(preprocessing["region_scale"] * max(right - left, bottom - top))
        corner = np.array([left + right - side_length, top + bottom - side_length]) // 2
        start = np.maximum(corner, 0)
        end = np.minimum(corner + side_length, image.size)
        target_start = np.floor((start - corner) * size / side_length).astype(int)
        target_end = np.ceil((end - corner) * size / side_length).astype(int)
        crop = image.crop([*start.tolist(), *end.tolist()])
        crop = crop.resize(
            (target_end - target_start).tolist(), Image.Resampling[preprocessing["interpolation"].upper()]
        )
        square = Image.new("RGB", (size, size))
        square.paste(crop, target_start.tolist())
        case = model.predict(image, region=box)[0]
        assert np.array_equal(square, model.embedder().decode_pixels(case.source))
        assert session.run(["concepts"], {"pixels": np.asarray(square)[None]})[0][0] == pytest.approx(
            case.scores, abs=1e-3
        )


def test_http_accepts_and_stores_a_box_or_a_mask(cli, region_model, backbone, tmp_path):
    first_case = region_model.first_case
    image = {"file": ("new.png", first_case.image.read_bytes())}
    with_mask = image | {"region": ("mask.png", first_case.mask.read_bytes())}
    store = ("--store", tmp_path / "store")
    with (
        launch_review_server(region_model.directory, *store) as (_, address),
        httpx2.Client(base_url=f"{address}api") as client,
    ):
        by_box = client.post("/predict", files=image, data={"region": region_model.frame["_box"][0]}).json()
        assert by_box["label"] == first_case.label
        assert client.post("/predict", files=with_mask).json() == by_box
        for route in ("/predict", "/cases"):
            for form, message in (({}, "fitted on regions"), ({"region": str(first_case.mask)}, "an uploaded mask")):
                response = client.post(route, files=image, data=form)
                assert response.status_code == 422 and message in response.json()["detail"]
        client.post("/cases", files=with_mask)
        client.post("/cases", files=image, data={"region": region_model.frame["_box"][1]})
        queue = client.get("/cases").json()
        assert {entry["label"] for entry in queue} == {"red-kind", "blue-kind"}
        for entry in queue:
            client.post(f"/cases/{entry['id']}/decide", json={"label": entry["label"]})
    shutil.move(tmp_path / "store", tmp_path / "moved")
    export = tmp_path / "reviewed.csv"
    cli(
        "review",
        region_model.directory,
        "--store",
        tmp_path / "moved",
        "--merge",
        region_model.table,
        "--export",
        export,
    )
    rows = read_rows(export)
    assert len(rows) == 121  # the upload with its mask is a copy of the first row
    assert [case.label for case in region_model.model.predict(export)] == [row["label"] for row in rows]


def test_the_review_page_overlays_each_region(cli, page, region_model, tmp_path):
    store = ("--store", tmp_path / "store")
    with launch_review_server(region_model.directory, region_model.table, *store) as (_, address):
        queue = httpx2.get(f"{address}api/cases").json()
        assert len({entry["id"].partition("-")[0] for entry in queue}) == 120
        case_id = next(entry["id"] for entry in queue if entry["region"] == "0_0.png")
        layer = Image.open(io.BytesIO(httpx2.get(f"{address}api/cases/{case_id}/heat?concept=red").content))
        opacity = np.asarray(layer.resize(IMAGE_SIZE, Image.Resampling.NEAREST))[..., 3]
        left, top, right, bottom = region_model.first_case.box
        assert opacity[top:bottom, left:right].mean() < opacity[:, 100:].min()
        page.goto(f"{address}#{case_id}")
        expect(page.locator("#case-title")).to_have_text("0.png, region 0_0.png")
        expect(page.locator("#outline-layer img")).to_be_visible()
        page.keyboard.press("o")
        expect(page.locator("#outline-layer img")).to_be_hidden()
        page.locator("#concepts .heat-map-button").first.click()
        expect(page.locator("#heat-map-layer img")).to_have_js_property("naturalWidth", 900)
        page.click("#record-button")
        expect(page.locator("#progress")).to_have_text("1 of 120 decided")
        page.set_input_files("#file-input", region_model.root / "1.png")
        expect(page.locator("#error-list")).to_contain_text("needs its region")
        page.set_input_files("#file-input", [region_model.root / "1_1.png", region_model.root / "1.png"])
        expect(page.locator("#case-title")).to_have_text("1.png, region 1_1.png")
    for inputs, rows in (([region_model.table], 120), ([], 1)):
        cli("review", region_model.directory, *inputs, *store, "--export", tmp_path / "reviewed.csv")
        exported = read_rows(tmp_path / "reviewed.csv")
        assert len(exported) == rows
        assert [row["mask"] for row in exported if row["reviewed_with_clearcbm"]] == [str(region_model.first_case.mask)]
