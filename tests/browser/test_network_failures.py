"""A request that fails at any moment raises no unhandled error, and the reader is told or the page recovers."""

import pytest
from playwright.sync_api import expect
from support.browser import intercept_requests, open_page, press_keys, serve_app, wait_for_case
from support.server import copy_table_with_images, create_review_app

pytestmark = pytest.mark.full


@pytest.fixture
def base_url(image_model, tmp_path):
    table = copy_table_with_images(image_model, tmp_path / "data", row_count=2)
    with serve_app(create_review_app(image_model.model, [table], tmp_path / "store")) as url:
        yield url


def test_failed_startup_request_is_reported_and_can_be_retried(page, base_url):
    for pattern in ("**/store.js", "**/api/model?*", "**/api/changes?*", "**/api/cases?*"):
        page.route(pattern, lambda route: route.abort())
        page.goto(base_url)
        expect(page.locator("#placeholder")).to_contain_text("The page could not start")
        page.unroute(pattern)
    page.get_by_role("button", name="Try again").click()
    wait_for_case(page)


def test_case_list_recovers_from_a_failed_request_after_each_action(page, base_url, image_model):
    def abort_list_request(route):
        return route.abort() if route.request.method == "GET" else route.fallback()

    def upload_image():
        page.set_input_files("#file-input", image_model.images[-1])
        expect(page.locator("#case-title")).to_have_text(image_model.images[-1].name)

    def remove_upload():
        page.click("#remove-upload")
        page.get_by_role("button", name="Remove", exact=True).click()

    open_page(page, base_url)
    for action, row_count in ((upload_image, 3), (remove_upload, 2), (lambda: page.check("#blind-mode"), 2)):
        intercept_requests(page, "**/api/cases?*", abort_list_request)
        action()
        expect(page.locator("#offline")).to_be_visible()
        page.unroute("**/api/cases?*")
        expect(page.locator("#offline")).to_be_hidden()
        expect(page.locator(".case-row")).to_have_count(row_count)


def test_each_action_reports_its_failed_request(page, base_url):
    open_page(page, base_url)
    expect(page.locator("#apply-counterfactual")).to_be_visible()
    intercept_requests(page, "**/api/**", lambda route: route.abort())
    for keys, selector, expected_text in (
        ("h", "#heat-map-caption", "could not be loaded"),
        ("w", "#error-list", "could not be tried"),
        ("1a", "#error-list", "Not saved"),
        ("j", "#placeholder", "cannot be shown"),
    ):
        press_keys(page, *keys)
        expect(page.locator(selector)).to_contain_text(expected_text)
    page.click("#export-button")
    expect(page.locator("#error-list")).to_contain_text("Nothing was exported")
    page.fill("#reader-name", "Second reader")
    press_keys(page, "Enter")
    expect(page.locator("#error-list")).to_contain_text("The name was not changed")
