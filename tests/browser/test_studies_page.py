"""The review page pages through a case's images, and displays a volume in three planes."""

import base64
import io

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from playwright.sync_api import expect
from support.browser import fetch_json, get_case_id, open_page, press_keys, serve_app, wait_for_case
from support.server import create_review_app
from support.studies import VOLUME_GRID, fit_case_model, fit_view_model, fit_volume_model
from support.volumes import make_volume, replace_values, write_series, write_volume

pytestmark = pytest.mark.full


def read_pixels(canvas):
    """Return the (height, width, 3) pixels of `canvas`, which are black where it is transparent."""
    image = Image.open(io.BytesIO(base64.b64decode(canvas.evaluate("canvas => canvas.toDataURL().split(',')[1]"))))
    return np.asarray(image.convert("RGB"), dtype=int)


def test_reader_adds_a_case_and_pages_through_its_heat_maps(page, image_model, backbone, tmp_path):
    model = fit_case_model(image_model.table, backbone)
    with serve_app(create_review_app(model, [], tmp_path / "store")) as base_url:
        page.goto(base_url)
        expect(page.locator("#placeholder")).to_contain_text("no cases yet")
        page.set_input_files("#file-input", image_model.images[:3])
        page.get_by_role("button", name="Add", exact=True).click()
        wait_for_case(page)
        press_keys(page, "]", "PageDown", "]", "[")
        expect(page.locator("#image-name")).to_have_text(f"2 of 3 · image 2 · {image_model.images[1].name}")

        drivers = fetch_json(f"{base_url}api/cases/{get_case_id(page)}")["drivers"]
        score_name, (driver_index, _) = next(item for item in drivers.items() if item[1][0] != 1)
        page.locator(f"#concepts .heat-map-button[value='{score_name}']").click()
        expect(page.locator(".thumbnail[aria-current=true] .driver")).to_be_visible()
        expect(page.locator(f"#heat-map-layer img[src$='index={driver_index}']")).to_be_visible()
        page.locator(".thumbnail").nth(1).click()
        expect(page.locator("#heat-map-layer img[src$='index=1']")).to_be_visible()
        expect(page.locator("#image-layer img[src*='index=1']")).to_be_visible()


def test_reader_assigns_an_upload_to_a_view(page, image_model, backbone, tmp_path):
    with serve_app(create_review_app(fit_view_model(image_model.table, backbone), [], tmp_path / "store")) as base_url:
        page.goto(base_url)
        expect(page.locator("#placeholder")).to_contain_text("no cases yet")
        page.set_input_files("#file-input", image_model.images[0])
        page.select_option("dialog[open] select", "far")
        page.get_by_role("button", name="Add as one case").click()
        expect(page.locator("#image-name")).to_have_text(f"far · {image_model.images[0].name} · missing: near")


def test_volume_is_neither_mirrored_nor_stretched(page, tmp_path_factory, backbone, tmp_path):
    study = fit_volume_model(tmp_path_factory.getbasetemp() / "volume_study", backbone)
    volume = make_volume(**VOLUME_GRID, lesion_offset=(15, -10, 6), radius=10)  # left, anterior and superior
    mask = replace_values(volume, (sitk.GetArrayFromImage(volume) > -300).astype(np.uint8))
    series = write_series(sitk.DICOMOrient(volume, "RAI"), tmp_path / "series")
    with serve_app(create_review_app(study.model, study.paths[:1], tmp_path / "store")) as base_url:
        title = open_page(page, base_url)
        page.set_input_files("#file-input", [*series.iterdir(), write_volume(mask, tmp_path / "mask.nii.gz")])
        wait_for_case(page, other_than=title)
        canvases = page.locator(".pane canvas")
        pixels = read_pixels(canvases.first)
        assert (pixels[..., 2] - pixels[..., 0] > 80).sum() > 100  # the blue outline
        press_keys(page, "o")
        for index, expected_letters in enumerate(["LA", "LS", "AS"]):
            is_lesion = read_pixels(canvases.nth(index))[..., 0] > 128
            points = np.argwhere(is_lesion)
            y, x = points.mean(axis=0) - np.divide(is_lesion.shape, 2)
            height, width = np.ptp(points, axis=0)
            sides = ["right" if x > 0 else "left", "bottom" if y > 0 else "top"]
            pane = page.locator(".pane").nth(index)
            assert "".join(pane.locator(f".{side}").inner_text() for side in sides) == expected_letters
            assert width == pytest.approx(height, rel=0.15)

        labels = page.locator(".slice-label")
        expect(labels.first).to_have_text("Axial 7/10")
        press_keys(page, "d", "d", "s")
        expect(labels.first).to_have_text("Axial 8/10")
        canvases.nth(2).hover()
        page.mouse.wheel(0, 100)
        expect(labels.nth(2)).to_have_text("Sagittal 22/30")
        press_keys(page, "l")
        expect(page.locator("#window-width")).to_have_value("1500")
        page.fill("#window-level", "3000")
        press_keys(page, "Enter")
        assert not read_pixels(canvases.first).any()
        press_keys(page, "h")
        expect(page.locator("#heat-map-layer img")).to_be_visible()
        expect(page.locator("#image-name")).to_contain_text("as the model sees it")
