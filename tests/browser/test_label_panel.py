"""The review page of a multilabel model. All data is synthetic."""

import numpy as np
import pytest
from playwright.sync_api import expect
from support.browser import fetch_exported_rows, open_page, press_keys, serve_app, wait_until_saved
from support.multilabel import LABELS, make_multilabel_table
from support.server import create_review_app

import clearcbm as cc

pytestmark = pytest.mark.full


def test_labels_are_read_blind_then_explained_and_updated_by_an_intervention(page, tmp_path):
    frame, features, _ = make_multilabel_table(300)
    model = cc.ConceptBottleneck().fit(cc.read_table(frame, features=features, task="multilabel", label=LABELS))
    np.save(tmp_path / "features.npy", features[:1])
    app = create_review_app(model, [], tmp_path / "store", blind=True, features=tmp_path / "features.npy")
    with serve_app(app) as base_url:
        open_page(page, base_url)
        expect(page.locator("#labels")).not_to_contain_text("%")
        expect(page.locator("#record-button")).to_be_disabled()
        press_keys(page, "0", "1", "1", "3")
        expect(page.locator("#record-label")).to_have_text("Record 1 yes, 1 no, 1 unknown")
        press_keys(page, "a")
        expect(page.locator("#decision-status")).to_contain_text("Recorded as effusion by")
        (row,) = fetch_exported_rows(base_url).values()
        assert [row[name] for name in LABELS] == ["yes", "no", ""]

        page.get_by_role("group", name="hernia").get_by_role("button", name="why").click()
        expect(page.locator("#contributions")).to_contain_text("the rule for not hernia")
        probabilities = page.locator(".label-prediction b").all_inner_texts()
        page.locator("#concepts .value-button:not(.predicted)[aria-label^=opacity]").click()
        wait_until_saved(page)
        assert page.locator(".label-prediction b").all_inner_texts()[:2] != probabilities[:2]
        expect(page.locator("#contrast-class")).to_have_value("hernia")
