"""The review page states the residual's part in a prediction, and draws its heat map."""

import pandas as pd
import pytest
from playwright.sync_api import expect
from support.browser import open_page, serve_app
from support.server import create_review_app

import clearcbm as cc
from clearcbm.api.case_report import CaseReport

pytestmark = pytest.mark.full


def test_the_residual_has_a_note_a_bar_and_a_heat_map(page, image_model, backbone, tmp_path):
    frame = pd.read_csv(image_model.table)[["image", "label"]].assign(noise=lambda frame: frame.index % 2)
    dataset = cc.read_table(frame, root=image_model.table.parent)
    model = cc.ConceptBottleneck(backbone=backbone, residual=True, false_alarms=0).fit(dataset)
    case = model.predict(image_model.images[0])[0]
    heat_maps = [case.heat_maps(label=label)["(residual)"] for label in model.classes]
    assert heat_maps[0].any() and sum(heat_maps) == pytest.approx(0, abs=1e-4)
    assert CaseReport(case).render_images()[0][1].caption == f"the residual for {case.nearest} (not a concept)"

    with serve_app(create_review_app(model, image_model.images[:1], tmp_path / "store")) as base_url:
        open_page(page, base_url)
        expect(page.locator("#residual-note")).to_contain_text("image evidence that bypasses the concepts")
        expect(page.locator("#contributions i.residual")).to_have_count(2)
        page.click("#residual-note button")
        expect(page.locator("#heat-map-layer img")).to_be_visible()
        expect(page.locator("#heat-map-caption")).to_contain_text(f"where the residual favours {case.nearest}")
