"""The review page's image viewer, keyboard shortcuts, case list and blind mode."""

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from support.browser import (
    fetch_exported_rows,
    fetch_json,
    get_value_button,
    intercept_requests,
    open_page,
    press_keys,
    serve_app,
    wait_for_case,
)
from support.helpers import make_clinic_table, make_synthetic_table
from support.server import copy_table_with_images, create_review_app

import clearcbm as cc

pytestmark = pytest.mark.full


@pytest.fixture
def base_url(image_model, tmp_path):
    table = copy_table_with_images(image_model, tmp_path / "data")
    with serve_app(create_review_app(image_model.model, [table], tmp_path / "store")) as base_url:
        yield base_url


def test_image_fits_the_viewport_and_zooms_to_full_resolution(page, image_model, tmp_path):
    Image.open(image_model.images[0]).resize((2400, 1800)).save(tmp_path / "large.jpg")
    image = page.locator("#image-layer img")
    with serve_app(create_review_app(image_model.model, [tmp_path / "large.jpg"], tmp_path / "store")) as base_url:
        open_page(page, base_url)
        for width, height in ((820, 1180), (1024, 768), (1366, 768)):
            page.set_viewport_size({"width": width, "height": height})
            page.evaluate("document.getElementById('panel-body').scrollTop = 1e9")
            page.wait_for_function("() => Math.abs(layers.offsetLeft * layers.offsetTop) <= 1")
            expect(image).to_be_in_viewport(ratio=0.99)
            expect(page.locator("#record-button")).to_be_in_viewport(ratio=1)
            fitted_box = image.bounding_box()
            assert fitted_box["width"] / fitted_box["height"] == pytest.approx(4 / 3, abs=0.01)
            assert fitted_box["height"] > 450
            for selector in ("body", "#panel-body"):
                assert page.locator(selector).evaluate("(element) => element.scrollWidth <= element.clientWidth")
        press_keys(page, "+", "+", "+", "+")
        expect(image).to_have_js_property("naturalWidth", 2400)
        zoomed_box = image.bounding_box()
        page.mouse.move(600, 400)
        page.mouse.down()
        page.mouse.move(500, 400)
        page.mouse.up()
        press_keys(page, "Shift+ArrowDown")
        panned_box = image.bounding_box()
        assert zoomed_box["width"] > 2400
        assert (zoomed_box["x"] - panned_box["x"], zoomed_box["y"] - panned_box["y"]) == pytest.approx((100, 80), abs=1)
        press_keys(page, "f")
        assert image.bounding_box() == fitted_box


def test_next_image_is_prefetched(page, base_url):
    second_id = fetch_json(f"{base_url}api/cases")[1]["id"]
    with page.expect_request_finished(lambda request: f"{second_id}/image" in request.url):
        title = open_page(page, base_url)
    intercept_requests(page, "**/image?*", lambda route: route.abort())
    press_keys(page, "j")
    wait_for_case(page, other_than=title)
    assert second_id in page.locator("#image-layer img").get_attribute("src")


def test_review_is_operable_by_keyboard_alone(page, base_url):
    title = open_page(page, base_url)
    page.focus("#case-list")
    press_keys(page, "Tab")
    assert page.evaluate("!document.activeElement.closest('nav')")
    press_keys(page, "/")
    page.keyboard.type("colour: pi")
    expect(page.locator("#concepts .concept:visible")).to_have_count(1)
    press_keys(page, "Enter", "p", "ArrowRight", "ArrowRight", "h")
    focused_label = page.evaluate("document.activeElement.ariaLabel")
    expect(page.locator("#heat-map-caption")).to_contain_text(f"Lit: what raises the score of “{focused_label}”")
    assert focused_label.split(": ")[1].replace(" ", "+") in page.locator("#heat-map-layer img").get_attribute("src")
    expect(page.locator("#history-section")).to_be_hidden()  # showing a heat map saves no event
    press_keys(page, "Enter")
    expect(get_value_button(page, focused_label)).to_have_attribute("aria-pressed", "true")
    expect(get_value_button(page, focused_label)).to_be_focused()
    press_keys(page, "2", "a")
    wait_for_case(page, other_than=title)
    expect(page.locator("#heat-map-layer img")).to_have_count(0)
    row = fetch_exported_rows(base_url)[title]
    assert (row["_review decision"], row.get("_reading colour") or row["colour"]) == (
        "melanoma-like",
        focused_label[8:],
    )


def test_abstained_case_preselects_no_class(page, feature_model, tmp_path):
    np.save(tmp_path / "outlier.npy", 50 * feature_model.features[:1])
    app = create_review_app(feature_model.model, [], tmp_path / "store", features=tmp_path / "outlier.npy")
    with serve_app(app) as base_url:
        open_page(page, base_url)
        expect(page.locator("#prediction-summary")).to_contain_text("No answer")
        assert "%" not in page.inner_text("main")
        press_keys(page, "a")
        expect(page.locator("#status")).to_contain_text("Choose a class first")
        press_keys(page, "2", "a")
        expect(page.locator("#decision-status")).to_contain_text("Recorded as melanoma")


def test_long_class_list_supports_type_ahead(page, tmp_path):
    frame, features = make_synthetic_table()
    frame["label"] += [f" {'abcde'[row % 5]}" for row in range(len(frame))]
    np.save(tmp_path / "features.npy", features[:2])
    model = cc.ConceptBottleneck().fit(frame, features)
    app = create_review_app(model, [], tmp_path / "store", features=tmp_path / "features.npy")
    with serve_app(app) as base_url:
        first_title = open_page(page, base_url)
        page.locator("#classes select").focus()
        page.select_option("#classes select", "nevus b")
        press_keys(page, "a")
        second_title = wait_for_case(page, other_than=first_title)
        press_keys(page, "c")
        page.keyboard.type("melanoma d")
        press_keys(page, "Enter", "a")
        expect(page.locator("#progress")).to_have_text("2 of 2 decided")
        rows = fetch_exported_rows(base_url)
    assert (rows[first_title]["label"], rows[second_title]["label"]) == ("nevus b", "melanoma d")


def test_case_list_updates_and_filters_survive_a_reload(page, base_url):
    title = open_page(page, base_url)
    row = fetch_exported_rows(base_url)[title]
    expect(page.locator("#table-label")).to_have_text(f"The table says {row['label']}.")
    expect(page.locator("#concepts .note").first).to_have_text(f"table: {row['colour']}")
    page.select_option("#filter", "open")
    page.fill("#search", "synthetic")
    page.reload()
    wait_for_case(page)
    expect(page.locator("#search")).to_have_value("synthetic")
    second_title = page.locator(".case-row b").nth(1).inner_text()
    press_keys(page, "1", "a")
    assert wait_for_case(page, other_than=title) == second_title
    expect(page.locator(".case-row")).to_have_count(5)
    page.fill("#concept-search", "blue veil")
    expect(page.locator("#concepts .concept:visible")).to_have_count(1)


def test_referral_is_displayed_first_and_hidden_until_a_blind_decision(page, tmp_path):
    frame, features = make_clinic_table()
    model = cc.ConceptBottleneck(positive="malignant").fit(cc.read_table(frame, given="_age"), features)
    frame[:30].assign(_age=60).to_csv(tmp_path / "cases.csv", index=False)
    np.save(tmp_path / "features.npy", features[:30])
    app = create_review_app(
        model, [tmp_path / "cases.csv"], tmp_path / "store", blind=True, features=tmp_path / "features.npy"
    )
    with serve_app(app) as base_url:
        title = open_page(page, base_url)
        expect(page.locator("#prediction-summary")).to_have_text("Blind read")
        expect(page.get_by_label("age", exact=True)).to_have_value("60")
        expect(
            page.locator(".class-button[aria-pressed=true], .badge, .reliability-flag, #referral:visible")
        ).to_have_count(0)
        assert "%" not in page.inner_text("main")
        assert "table:" not in page.inner_text("main")
        press_keys(page, "1", "a")
        expect(page.locator("#referral")).to_contain_text("the risk of malignant")
        assert page.inner_text("#panel").startswith(page.inner_text("#referral"))
        expect(page.locator("#concepts .reliability-flag").first).to_be_visible()
        press_keys(page, "2", "a")
        wait_for_case(page, other_than=title)
        row = fetch_exported_rows(base_url)[title]
        assert (row["_blind label"], row["_review decision"]) == ("benign", "malignant")

        page.uncheck("#blind-mode")
        expect(page.locator("#referral")).to_be_visible()
        page.select_option("#filter", "refer")
        referred_count = sum(case.refer for case in model.predict(tmp_path / "cases.csv", features[:30]))
        expect(page.locator("#filtered-count")).to_have_text(f"{referred_count} listed")
        expect(page.locator(".case-row .refer").first).to_be_visible()


def test_intervention_updates_the_case_list(page, feature_model, tmp_path):
    np.save(tmp_path / "features.npy", feature_model.features[:1])
    model = cc.ConceptBottleneck(head="logistic", false_alarms=0).fit(feature_model.table, feature_model.features_path)
    interventions = model.predict(features=feature_model.features[:1])[0].counterfactual("melanoma").edits
    app = create_review_app(model, [], tmp_path / "store", features=tmp_path / "features.npy")
    with serve_app(app) as base_url:
        open_page(page, base_url)
        page.fill("#search", "melanoma")
        expect(page.locator(".case-row")).to_have_count(0)
        for concept, value in interventions.items():
            value_title = {"yes": "present", "no": "absent"}.get(value, value)
            get_value_button(page, f"{concept}: {value_title}").click()
        expect(page.locator(".case-row")).to_have_count(1)


def test_large_case_list_is_virtualized_and_escapes_markup(page, tmp_path):
    markup = "<img src=x onerror=boom()>"
    frame, features = make_synthetic_table(10_000)
    frame = frame.replace({"nevus": markup}).rename(columns={"veil": markup}).assign(image=markup + frame.image)
    frame.to_csv(tmp_path / "cases.csv", index=False)
    np.save(tmp_path / "features.npy", features)
    model = cc.ConceptBottleneck().fit(frame[:400], features[:400])
    app = create_review_app(model, [tmp_path / "cases.csv"], tmp_path / "store", features=tmp_path / "features.npy")
    with serve_app(app) as base_url:
        first_title = open_page(page, base_url)
        assert markup in first_title
        press_keys(page, "1", "a")
        wait_for_case(page, other_than=first_title)
        page.evaluate("document.getElementById('case-list').scrollTop = 1e9")
        expect(page.locator(".case-row").last).to_have_css("top", f"{9_999 * 52}px")
        assert page.locator(".case-row").count() < 40
        assert page.locator("img").count() == 0


def test_distribution_shift_shows_a_warning(page, feature_model, tmp_path):
    np.save(tmp_path / "site.npy", make_synthetic_table(40, seed=1, noise=1.0)[1])
    app = create_review_app(feature_model.model, [], tmp_path / "store", features=tmp_path / "site.npy")
    with serve_app(app) as base_url:
        open_page(page, f"{base_url}?show=clear")
        expect(page.locator("#shift-warning")).to_be_visible()
        expect(page.locator("#guarantee")).to_contain_text("No guarantee")
