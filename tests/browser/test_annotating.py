"""Keyboard input on the annotation page changes only the active concept."""

import pandas as pd
import pytest
from playwright.sync_api import expect
from support.browser import (
    fetch_history,
    get_case_id,
    get_value_button,
    open_page,
    press_keys,
    serve_app,
    set_clock,
    wait_for_case,
    wait_until_saved,
)

from clearcbm.models.options import FitOptions
from clearcbm.server.active_learning import ActiveLearningScheduler
from clearcbm.server.annotation import AnnotationInputs, AnnotationService
from clearcbm.server.app import create_app

pytestmark = pytest.mark.full


CODEBOOK = {
    "concepts": {
        "colour": {"values": ["brown", "pink", "tan"]},
        "border": {"values": ["smooth", "ragged"]},
        "shape": {"values": ["round", "oval"]},
        "redness": {"range": [-100, 100]},
    }
}


@pytest.fixture
def base_url(image_model, backbone, tmp_path):
    pd.read_csv(image_model.table)[["image", "label"]][:20].to_csv(tmp_path / "cases.csv", index=False)
    inputs = AnnotationInputs(tmp_path / "cases.csv", {"codebook": CODEBOOK, "root": image_model.table.parent})
    service = AnnotationService(inputs, tmp_path / "store", seed=0)
    scheduler = ActiveLearningScheduler(service, FitOptions(backbone=backbone))
    with serve_app(create_app(service, scheduler=scheduler)) as base_url:
        yield base_url


def get_saved_values(page, base_url, case_id=None):
    """Return the values of each active event, after all pending saves. A finish event has none."""
    wait_until_saved(page)
    history = fetch_history(base_url, case_id or get_case_id(page))
    return [event["values"] for event in history if not event["undone"]]


def drag_image(page):
    page.mouse.move(500, 400)
    page.mouse.down()
    page.mouse.move(540, 420)
    page.mouse.up()


VIEW_CHANGES = {
    "drag": drag_image,
    "zoom button": lambda page: page.click("#zoom-in"),
    "zoom and pan keys": lambda page: press_keys(page, "+", "Shift+ArrowLeft"),
}


@pytest.mark.parametrize("change_view", VIEW_CHANGES.values(), ids=VIEW_CHANGES)
def test_digits_apply_to_the_active_concept_after_pan_and_zoom(page, base_url, change_view):
    open_page(page, base_url)
    for keys in ("2", "n", "1", "-42"):
        change_view(page)
        press_keys(page, *keys)
    press_keys(page, "Enter")
    change_view(page)
    press_keys(page, "n", "1")
    assert get_saved_values(page, base_url) == [{"colour": "pink"}, {"shape": "round"}, {"redness": "-42"}]


@pytest.mark.parametrize("click_count", [1, 2])
def test_digit_after_a_click_applies_to_the_next_unannotated_concept(page, base_url, click_count):
    open_page(page, base_url)
    get_value_button(page, "colour: tan").click(click_count=click_count)
    press_keys(page, "2")
    get_value_button(page, "colour: pink").click(click_count=click_count)
    press_keys(page, "1")
    expected = [{"colour": "tan"}, {"border": "ragged"}, {"colour": "pink"}, {"shape": "round"}]
    assert get_saved_values(page, base_url) == expected


def test_digit_after_enter_or_undo_applies_to_the_active_concept(page, base_url):
    open_page(page, base_url)
    press_keys(page, "ArrowRight", "Enter", "2", "u")
    expect(page.locator("#status")).to_contain_text("Undone")
    press_keys(page, "1")
    assert get_saved_values(page, base_url) == [{"colour": "brown"}, {"border": "smooth"}]


def test_reopened_case_ignores_digits_until_a_concept_is_activated(page, base_url):
    open_page(page, f"{base_url}?show=all")
    page.locator(".case-row").nth(1).click()
    title, case_id = wait_for_case(page), get_case_id(page)
    press_keys(page, "2")
    expect(page.locator("#history li")).to_have_count(1)
    page.reload()
    wait_for_case(page)
    press_keys(page, "2", "a")
    wait_for_case(page, other_than=title)
    expected = [{"colour": "pink"}, {"border": "ragged"}, {}]
    assert get_saved_values(page, base_url, case_id) == expected

    def open_with_next_arrow():
        page.locator(".case-row").first.click()
        page.click("#next-case")

    for reopen_case in (lambda: press_keys(page, "b"), open_with_next_arrow):
        reopen_case()
        expect(page.locator("#case-title")).to_have_text(title)
        wait_for_case(page)
        press_keys(page, "1")
        assert get_saved_values(page, base_url) == expected
    expect(page.locator("#status")).to_contain_text("No concept is marked")
    press_keys(page, "n", "1")
    assert get_saved_values(page, base_url) == [*expected, {"colour": "brown"}]


def test_double_tap_of_a_finishes_only_one_case(page, base_url):
    title = open_page(page, base_url)
    set_clock(page, 0)
    press_keys(page, "1", "a")
    second_title, second_id = wait_for_case(page, other_than=title), get_case_id(page)
    press_keys(page, "a")
    page.click("#record-button")
    assert get_saved_values(page, base_url, second_id) == []
    set_clock(page, 1)
    press_keys(page, "a")
    wait_for_case(page, other_than=second_title)
    assert get_saved_values(page, base_url, second_id) == [{}]


def test_key_auto_repeat_enters_only_one_value(page, base_url):
    def hold_key(key):
        for _ in range(4):
            page.keyboard.down(key)
        page.keyboard.up(key)

    open_page(page, base_url)
    for key in ("1", "2", "2", "7", "Enter"):
        hold_key(key)
    expected = [{"colour": "brown"}, {"border": "ragged"}, {"shape": "oval"}, {"redness": "7"}]
    assert get_saved_values(page, base_url) == expected
