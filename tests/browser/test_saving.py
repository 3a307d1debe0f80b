"""The review page saves exactly the events that the reader enters."""

from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect
from support.browser import (
    fetch_exported_rows,
    fetch_history,
    fetch_json,
    get_case_id,
    get_value_button,
    open_page,
    press_keys,
    serve_app,
    set_clock,
    wait_for_case,
    wait_until_saved,
)
from support.helpers import make_clinic_table, read_rows
from support.server import copy_table_with_images, create_review_app

import clearcbm as cc
from clearcbm.utils.files import write_bytes

pytestmark = pytest.mark.full


CLASS_BY_DIGIT = {"1": "carcinoma-like", "2": "melanoma-like", "3": "mole-like"}


@pytest.fixture
def table(image_model, tmp_path):
    return copy_table_with_images(image_model, tmp_path / "data", split="test")


@pytest.fixture
def base_url(image_model, table, tmp_path):
    with serve_app(create_review_app(image_model.model, [table], tmp_path / "store")) as url:
        yield url


def get_unselected_digit(page):
    """Return the shortcut digit of a class that is not selected."""
    return page.locator(".class-button[aria-pressed=false] kbd").first.inner_text()


def undo_and_reopen_case(page):
    press_keys(page, "u")
    expect(page.locator("#status")).to_contain_text("Undone")
    wait_for_case(page)


def test_selected_class_survives_an_intervention_and_a_contrast_change(page, base_url):
    title = open_page(page, base_url)
    digit = get_unselected_digit(page)
    press_keys(page, digit)
    get_value_button(page, "colour: pink").click()
    expect(get_value_button(page, "colour: pink")).to_have_attribute("aria-pressed", "true")
    contrast_class = page.locator("#contrast-class option:not([disabled]):not(:checked)").inner_text()
    page.focus("#contrast-class")
    page.select_option("#contrast-class", contrast_class)
    expect(page.locator("#contributions")).to_contain_text(f"rule for {contrast_class}")
    press_keys(page, "a")
    wait_for_case(page, other_than=title)
    assert fetch_exported_rows(base_url)[title]["_review decision"] == CLASS_BY_DIGIT[digit]


def test_decision_replaces_the_table_label_only_after_confirmation(page, base_url, table):
    original_labels = [row["label"] for row in read_rows(table)]
    open_page(page, base_url)
    for decided_count in range(1, 7):
        wait_for_case(page)
        press_keys(page, "1", "a")
        expect(page.locator("#progress")).to_have_text(f"{decided_count} of 6 decided")
    rows = fetch_exported_rows(base_url).values()
    assert [row["label"] for row in rows] == original_labels
    assert set(original_labels) != {"carcinoma-like"}
    assert {row["_review decision"] for row in rows} == {"carcinoma-like"}

    page.select_option("#filter", "reader-table")
    expect(page.locator(".case-row")).to_have_count(6 - original_labels.count("carcinoma-like"))
    page.locator(".case-row").first.click()
    title = wait_for_case(page)
    old_value = fetch_exported_rows(base_url)[title]["label"]
    press_keys(page, "r")
    expect(page.locator("dialog[open]")).to_contain_text(f"replace {old_value} with carcinoma-like")
    expect(page.locator("dialog[open]")).to_contain_text("This is a test row")
    press_keys(page, "Enter")  # Cancel has the focus
    expect(page.locator("dialog[open]")).to_have_count(0)
    assert fetch_exported_rows(base_url)[title]["label"] == old_value
    press_keys(page, "r", "Tab", "Enter")
    expect(page.locator("#discrepancies")).to_be_hidden()
    row = fetch_exported_rows(base_url)[title]
    assert (row["label"], row["_original label"]) == ("carcinoma-like", old_value)
    page.click("#export-button")
    expect(page.locator("dialog[open]")).to_contain_text("Val or test cells were replaced")


def test_what_if_is_not_saved(page, base_url):
    initial_rows = fetch_exported_rows(base_url)
    open_page(page, base_url)
    contrast_class = page.input_value("#contrast-class")
    page.click("#apply-counterfactual")
    expect(page.locator(".contribution-table h3").first).to_contain_text(f"rule for {contrast_class}")
    get_value_button(page, "colour: pink").click()
    expect(page.locator("#what-if")).to_contain_text("colour: pink")
    press_keys(page, "a", "Escape")
    expect(page.locator("#what-if")).to_be_hidden()
    assert fetch_exported_rows(base_url) == initial_rows
    assert fetch_history(base_url, get_case_id(page)) == []


def test_undo_applies_to_the_latest_event_and_not_to_the_displayed_case(page, base_url):
    first_title = open_page(page, base_url)
    press_keys(page, "j")
    second_title = wait_for_case(page, other_than=first_title)
    second_id = get_case_id(page)
    get_value_button(page, "colour: pink").click()
    expect(get_value_button(page, "colour: pink")).to_have_attribute("aria-pressed", "true")
    press_keys(page, "k")
    wait_for_case(page, other_than=second_title)
    press_keys(page, "1", "a", "u")
    expect(page.locator("#status")).to_contain_text(f"Undone for {first_title}")
    expect(page.locator("#case-title")).to_have_text(first_title)
    assert [event["undone"] for event in fetch_history(base_url, get_case_id(page))] == [True]
    assert [event["undone"] for event in fetch_history(base_url, second_id)] == [False]


def test_double_click_on_the_suggested_concept_saves_one_value(page, base_url):
    open_page(page, base_url)
    suggested_concept = page.locator("#suggested-concept b").inner_text()
    box = page.locator("#suggested-concept .value-button").first.bounding_box()
    page.mouse.move(box["x"] + 10, box["y"] + 10)
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#suggested-concept b")).not_to_have_text(suggested_concept)
    page.locator("#suggested-concept .value-button").first.dispatch_event("click", {"detail": 2})
    press_keys(page, "1", "a")
    expect(page.locator("#progress")).to_have_text("1 of 6 decided")
    undo_and_reopen_case(page)
    expect(page.locator("#history li")).to_have_count(2)
    page.locator("#suggested-concept .value-button").first.dblclick(delay=100)
    press_keys(page, "1", "a")
    expect(page.locator("#progress")).to_have_text("1 of 6 decided")
    undo_and_reopen_case(page)
    expect(page.locator("#history li")).to_have_count(4)


def test_conflicting_readers_are_both_stored_and_cannot_undo_each_other(open_tab, base_url):
    first_tab, second_tab = open_tab(), open_tab()
    title = open_page(first_tab, base_url)
    open_page(second_tab, base_url)
    second_tab.locator("#reader-name").select_text()
    second_tab.keyboard.type("Second reader")
    with second_tab.expect_response("**/cases/*reader=Second*"):
        press_keys(second_tab, "Enter")
    wait_for_case(second_tab)
    press_keys(first_tab, "1", "a")
    expect(second_tab.locator("#decision-status")).to_contain_text("Recorded as carcinoma-like by Reader")  # by polling
    press_keys(second_tab, "u")
    expect(second_tab.locator("#status")).to_contain_text("nothing to undo")
    expect(second_tab.locator("#history button")).to_have_count(0)
    press_keys(second_tab, "3", "a")
    expect(second_tab.locator("#discrepancies")).to_contain_text("says carcinoma-like; Second reader says mole-like")
    expect(first_tab.locator(".badge.conflict")).to_have_count(1)
    row = fetch_exported_rows(base_url)[title]
    assert not row["_review decision"]
    assert "Second reader: label=mole-like" in row["_review conflicts"]

    press_keys(first_tab, "u")
    expect(first_tab.locator("#decision-status")).to_have_text("Recorded as mole-like by Second reader.")
    press_keys(first_tab, "2", "a")
    first_tab.get_by_role("button", name="Settle on mole-like").click()
    expect(second_tab.locator("#history li")).to_have_count(4)
    expect(second_tab.locator(".conflict")).to_have_count(0)


def test_two_tabs_of_one_reader_conflict_on_a_case_open_in_both(open_tab, base_url):
    first_tab = open_tab()
    open_page(first_tab, base_url)
    second_tab = open_tab(sibling=first_tab)
    open_page(second_tab, base_url)
    press_keys(first_tab, "1", "a")
    expect(second_tab.locator("#progress")).to_have_text("1 of 6 decided")
    press_keys(second_tab, "3", "a")
    expect(second_tab.locator("#discrepancies")).to_contain_text("Conflict about diagnosis")
    second_tab.get_by_role("button", name="Settle on mole-like").click()
    expect(second_tab.locator("#decision-status")).to_contain_text("Recorded as mole-like")


def test_failed_save_is_reported_and_retried_without_blocking_later_saves(page, image_model, table, tmp_path):
    with serve_app(create_review_app(image_model.model, [table], tmp_path / "store")) as base_url:
        title = open_page(page, base_url)
    press_keys(page, "1", "a")
    expect(page.locator("#error-list")).to_contain_text(f"Not saved for {title}: diagnosis: carcinoma-like")
    press_keys(page, "j")
    expect(page.locator("#placeholder")).to_contain_text("cannot be shown")
    expect(page.locator("#offline")).to_be_visible()
    with serve_app(create_review_app(image_model.model, [table], tmp_path / "store"), urlsplit(base_url).port):
        second_title = wait_for_case(page, other_than=title)
        press_keys(page, "3", "a")
        expect(page.locator("#progress")).to_have_text("1 of 6 decided")
        page.get_by_role("button", name="Retry").click()
        expect(page.locator("#progress")).to_have_text("2 of 6 decided")
        expect(page.locator(".error-message")).to_have_count(0)
        rows = fetch_exported_rows(base_url)
    assert (rows[title]["_review decision"], rows[second_title]["_review decision"]) == ("carcinoma-like", "mole-like")


def test_case_is_hidden_and_read_only_until_its_image_loads(page, base_url):
    delayed_id = fetch_json(f"{base_url}api/cases")[3]["id"]
    pending_routes = []
    page.route(f"**/{delayed_id}/image*", lambda route: pending_routes.append(route))
    open_page(page, base_url)
    expect(page.locator("#apply-counterfactual")).to_be_visible()
    with page.expect_response(f"**/cases/{delayed_id}?*"):
        page.locator(".case-row").nth(3).click()
    press_keys(page, "1", "a")
    expect(page.locator("#placeholder")).to_have_text("Loading…")
    expect(page.locator("#prediction-summary")).to_be_hidden()
    expect(page.locator("#viewport img")).to_have_count(0)
    expect(page.locator("#counterfactual")).to_be_empty()
    pending_routes[0].continue_()
    wait_for_case(page)
    assert delayed_id in page.locator("#image-layer img").get_attribute("src")
    assert fetch_history(base_url, delayed_id) == []


def test_modified_file_becomes_a_new_case(page, base_url, image_model, table):
    title = open_page(page, base_url)
    press_keys(page, "1", "a")
    expect(page.locator("#progress")).to_have_text("1 of 6 decided")
    page.locator(".case-row").first.click()
    wait_for_case(page)
    expect(page.locator("#decision-status")).to_contain_text("Recorded")
    old_value = get_case_id(page)
    write_bytes(table.parent / "images" / title, image_model.images[-1].read_bytes())  # atomic: the page is polling
    assert not fetch_exported_rows(base_url)[title]["reviewed_with_clearcbm"]
    expect(page.locator("#error-list")).to_contain_text(f"{title} was modified")
    expect(page.locator("#decision-status")).to_have_text("Not yet decided.")
    view = fetch_json(f"{base_url}api/cases/{get_case_id(page)}")
    expected = image_model.model.predict(image_model.images[-1])[0].scores
    assert get_case_id(page) != old_value
    assert np.allclose(list(view["case"]["concepts"].values()), expected)
    assert get_case_id(page) in page.locator("#image-layer img").get_attribute("src")
    page.click("#export-button")
    expect(page.locator("dialog[open]")).to_contain_text("Not in the export, as the image has changed")


def test_rejected_decision_is_not_saved(page, base_url):
    open_page(page, base_url)
    status_code = page.evaluate(
        """async (id) => {
            const headers = { "content-type": "application/json" };
            const request = { method: "POST", headers, body: '{"label": "mole-like"}' };
            return (await fetch(`api/cases/${id}/decide?against=zz`, request)).status;
        }""",
        get_case_id(page),
    )
    assert status_code == 422
    assert fetch_history(base_url, get_case_id(page)) == []


def test_failed_export_shows_an_error(page, base_url, table):
    open_page(page, base_url)
    table.unlink()
    page.click("#export-button")
    expect(page.locator("#error-list")).to_contain_text(f"Nothing was exported. {table} is missing")


@pytest.fixture(scope="module")
def covariate_model(tmp_path_factory):
    """A model with a graded concept and two covariates, and 30 cases whose categorical covariate is missing."""
    directory = tmp_path_factory.mktemp("covariate_model")
    frame, features = make_clinic_table(400)
    frame["texture"] = (features[:, 1] + features[:, 0]).clip(0, 4).round(2) / 4
    dataset = cc.read_table(frame, features=features, given="_age,_site")
    model = cc.ConceptBottleneck(positive="malignant").fit(dataset)
    frame[:30].assign(_site="").to_csv(directory / "cases.csv", index=False)
    np.save(directory / "features.npy", features[:30])
    return SimpleNamespace(model=model, table=directory / "cases.csv", features=str(directory / "features.npy"))


@pytest.fixture
def covariate_url(covariate_model, tmp_path):
    app = create_review_app(
        covariate_model.model, [covariate_model.table], tmp_path / "store", features=covariate_model.features
    )
    with serve_app(app) as url:
        yield url


def test_wheel_arrow_and_digit_keys_save_no_unintended_value(page, covariate_url):
    risks = [entry["risk"] for entry in fetch_json(f"{covariate_url}api/cases") if entry["refer"] and entry["risk"]]
    assert len(risks) > 5
    assert risks == sorted(risks, reverse=True)
    title = open_page(page, covariate_url)
    case_id = get_case_id(page)
    page.get_by_label("site", exact=True).focus()
    press_keys(page, "ArrowDown")
    page.get_by_label("age", exact=True).click()
    page.mouse.wheel(0, 120)
    press_keys(page, "ArrowUp", "Escape")
    page.locator("#concepts .concept").nth(1).focus()
    press_keys(page, "p", "1", "a")
    wait_for_case(page, other_than=title)
    assert [event["values"] for event in fetch_history(covariate_url, case_id)] == [{"": "benign"}]
    press_keys(page, "k")
    expect(page.locator("#case-title")).to_have_text(title)
    wait_for_case(page)
    press_keys(page, "a")
    wait_for_case(page, other_than=title)
    assert len(fetch_history(covariate_url, case_id)) == 1


def test_rejected_number_blocks_navigation_and_enter_commits_a_select(page, covariate_url):
    title = open_page(page, covariate_url)
    page.locator("#concepts .number-input").click()
    press_keys(page, "2", "3", "1", "a")
    expect(page.locator("#error-list")).to_contain_text("231")
    page.get_by_label("site", exact=True).focus()
    press_keys(page, "ArrowDown", "Enter")
    expect(page.locator("#history li")).to_have_count(1)
    assert wait_for_case(page) == title
    assert [event["values"] for event in fetch_history(covariate_url, get_case_id(page))] == [{"_site": "arm"}]


def test_case_revealed_in_one_tab_is_not_blind_in_another(open_tab, base_url):
    first_tab = open_tab()
    open_page(first_tab, base_url)
    case_id = get_case_id(first_tab)
    first_tab.check("#blind-mode")
    second_tab = open_tab(sibling=first_tab)
    open_page(second_tab, f"{base_url}#{case_id}")
    press_keys(second_tab, "1", "a")
    expect(second_tab.locator("#progress")).to_have_text("1 of 6 decided")
    assert [event["blind"] for event in fetch_history(base_url, case_id)] == [False]


def test_events_under_a_generated_name_can_be_reassigned(page, base_url):
    title = open_page(page, base_url)
    case_id = get_case_id(page)
    press_keys(page, "1", "a")
    wait_for_case(page, other_than=title)
    page.locator("#reader-name").select_text()
    page.locator("#reader-name").press_sequentially("Second reader")
    press_keys(page, "Enter")
    with page.expect_response("**/cases/*reader=Second*"):
        page.get_by_role("button", name="Yes, it is mine").click()
    wait_for_case(page)
    page.locator(".case-row", has_text=title).click()
    expect(page.locator("#decision-status")).to_contain_text("by Second reader")
    press_keys(page, "u")
    expect(page.locator("#progress")).to_have_text("0 of 6 decided")
    assert [(event["reader"], event["undone"]) for event in fetch_history(base_url, case_id)] == [
        ("Second reader", True)
    ]


def test_tab_retains_its_reader_and_blind_mode_after_a_reload(open_tab, base_url):
    first_tab = open_tab()
    open_page(first_tab, base_url)
    second_tab = open_tab(sibling=first_tab)
    open_page(second_tab, base_url)
    first_name, case_id = first_tab.input_value("#reader-name"), get_case_id(first_tab)
    second_tab.locator("#reader-name").select_text()
    with second_tab.expect_response("**/cases/*reader=B*"):
        press_keys(second_tab, "B", "Enter")
    wait_for_case(second_tab)
    press_keys(second_tab, "1", "a")
    expect(second_tab.locator("#progress")).to_have_text("1 of 6 decided")
    second_tab.check("#blind-mode")
    first_tab.reload()
    wait_for_case(first_tab)
    assert first_tab.input_value("#reader-name") == first_name
    assert not first_tab.is_checked("#blind-mode")
    press_keys(first_tab, "3", "a")
    expect(first_tab.locator("#discrepancies")).to_contain_text("Conflict about diagnosis")
    assert [event["reader"] for event in fetch_history(base_url, case_id)] == ["B", first_name]

    third_tab = open_tab(sibling=first_tab)
    third_tab.goto(base_url)
    expect(third_tab.locator("dialog[open] button")).to_have_count(3)
    third_tab.locator("dialog[open]").get_by_role("button", name=first_name, exact=True).click()
    wait_for_case(third_tab)
    assert third_tab.input_value("#reader-name") == first_name


def test_existing_tab_becomes_blind_when_the_server_restarts_in_blind_mode(page, image_model, table, tmp_path):
    with serve_app(create_review_app(image_model.model, [table], tmp_path / "store")) as base_url:
        open_page(page, base_url)
    with serve_app(
        create_review_app(image_model.model, [table], tmp_path / "store", blind=True), urlsplit(base_url).port
    ):
        page.reload()
        wait_for_case(page)
        expect(page.locator("#blind-mode")).to_be_checked()


@pytest.mark.parametrize("is_blind", [False, True])
def test_repeated_a_key_is_debounced(page, base_url, is_blind):
    def count_events():
        wait_until_saved(page)
        return sum(len(fetch_history(base_url, entry["id"])) for entry in fetch_json(f"{base_url}api/cases"))

    page.add_init_script(f"localStorage.setItem('blind', '{str(is_blind).lower()}')")
    title = open_page(page, base_url)
    set_clock(page, 0)
    press_keys(page, "1", "a")
    if is_blind:
        expect(page.locator("#class-probabilities")).not_to_be_empty()
    else:
        wait_for_case(page, other_than=title)
    for seconds in (0.1, 0.4, 0.7, 1.0):  # a remote desktop sends a held key as separate taps
        set_clock(page, seconds)
        press_keys(page, "a")
        assert count_events() == 1
    set_clock(page, 2)
    page.keyboard.down("a")
    wait_for_case(page, other_than=title)
    assert count_events() == 2
    wait_for_case(page)
    set_clock(page, 9)
    page.keyboard.down("a")  # auto-repeat
    assert count_events() == 2


def test_n_key_continues_from_the_active_concept_after_zooming(page, base_url):
    open_page(page, base_url)
    rows = page.locator("#concepts .concept")
    rows.nth(1).focus()
    page.click("#zoom-in")
    press_keys(page, "n")
    expect(rows.nth(2)).to_be_focused()
