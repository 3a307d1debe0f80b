"""The page and figures that `explain --out` writes. The page is opened in a browser at a phone's width."""

import numpy as np
import pandas as pd
import pytest
from support.helpers import make_synthetic_table

import clearcbm as cc
from clearcbm.api.case_report import CaseReport
from clearcbm.reporting.case.report import plot_case_report, render_case_page

pytestmark = pytest.mark.full

LONG_NAME = "a_long_name_of_a_class_that_differs_from_its_neighbours_{}_only_in_the_middle_of_all_of_its_many_words"
PHONE_WIDTH = 390
MIN_FONT_SIZE_SCRIPT = """() => Math.min(...[...document.querySelectorAll("body *")]
    .filter((element) => element.innerText).map((element) => parseFloat(getComputedStyle(element).fontSize)))"""


def open_at_phone_width(page, report):
    """Load `report` in `page`, and assert that it is legible without horizontal scrolling."""
    page.set_viewport_size({"width": PHONE_WIDTH, "height": 800})
    page.set_content(render_case_page(report))
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH
    assert page.evaluate(MIN_FONT_SIZE_SCRIPT) >= 12


def test_page_shows_the_case_and_omits_its_directory(page, image_model):
    image = image_model.images[0]
    case = image_model.model.predict(image)[0].correct({"colour": "pink"})
    report = CaseReport(case, "melanoma-like")
    open_at_phone_width(page, report)
    svg = plot_case_report(report, is_raster=False).render("svg").decode()
    assert image.name in page.content() and image.parent.parent.name + "/" not in page.locator("body").inner_text()
    assert str(image.parent) not in render_case_page(report) + svg
    assert page.locator("img").count() == page.locator("#image img").count() >= 1
    assert page.locator("#findings td:first-child").count() == len(case.calibrated_model.schema)
    assert "read as pink" in page.locator("#findings").inner_text()
    assert "not this patient's findings" in page.locator("#rule h2").inner_text()
    assert "Edited" in page.locator(".intervention-notice").inner_text() and "Edited" in svg


def test_large_prediction_set_with_long_and_non_latin_names_is_listed_in_full(page):
    rng = np.random.default_rng(0)
    names = ["黒色腫", "меланома", *(LONG_NAME.format(number) for number in range(33))]
    frame = pd.DataFrame({"label": names * 12, "青白いベール": rng.random(420) < 0.5})
    features = rng.normal(size=(420, 4)).astype(np.float32)
    case = cc.ConceptBottleneck(head="logistic").fit(frame, features).predict(["C:\\Jane Doe\\a.jpg"], features[:1])[0]
    report = CaseReport(case)
    text = str(report)
    assert len(case.label_set) > 30 and all(name in text for name in case.label_set)
    open_at_phone_width(page, report)
    assert page.locator("#prediction-set td:first-child").all_inner_texts() == case.label_set
    assert "Jane" not in page.content()


@pytest.mark.parametrize("head", ["weighted", "mlp"])
def test_bars_sum_to_the_distance(page, feature_model, head):
    model = cc.ConceptBottleneck(head=head).fit(feature_model.frame, feature_model.features)
    case = model.predict(features=feature_model.features[:1])[0].correct({"veil": "yes"})
    distance = case.distances[case.nearest]
    for max_rows in (2, 20):
        containers = case.explain().plot(max_rows).axes[0].containers
        widths = [bar.get_width() for bars in containers if "adds nothing" not in bars.get_label() for bar in bars]
        assert sum(widths) == pytest.approx(distance, abs=1e-4)
    open_at_phone_width(page, CaseReport(case))
    *amounts, total = map(float, page.locator("#contributions td.numeric").all_inner_texts())
    assert total == round(distance, 2) and sum(amounts) == pytest.approx(total, abs=0.005 * (len(amounts) + 1))


@pytest.mark.parametrize("absent_value", ["absent", "None", "no streaks"])
def test_default_heat_maps_select_only_present_findings(absent_value):
    frame, features = make_synthetic_table(200)
    dataset = cc.read_table(frame.replace({"absent": absent_value}), features=features, unknown="?")
    cases = [case for case in cc.ConceptBottleneck().fit(dataset).predict(features=features[:40]) if not case.abstain]
    assert any(case.concepts[f"streaks={absent_value}"] > 0.9 for case in cases)
    selected = [
        (case, list(case.concepts)[index]) for case in cases for index in CaseReport(case).select_salient_scores()
    ]
    assert selected and all(case.concepts[name] >= 0.5 and absent_value not in name for case, name in selected)


@pytest.mark.parametrize("head", ["weighted", "checklist"])
def test_referral_decision_is_the_first_headline(page, feature_model, head):
    frame, features = feature_model.frame, feature_model.features
    model = cc.ConceptBottleneck(head=head, positive="melanoma", sensitivity=0.9).fit(frame, features)
    cases = model.predict(frame[:30], features[:30])
    for is_referred, expected_prefix in ((True, "Refer: "), (False, "Not referred: ")):
        report = CaseReport(next(case for case in cases if case.refer == is_referred))
        open_at_phone_width(page, report)
        assert page.locator("h1").inner_text().startswith(expected_prefix)
        assert str(report).startswith(f"{report.case.image}: {expected_prefix}")
        assert plot_case_report(report, is_raster=True).subfigs[0].texts[0].get_text().startswith(expected_prefix)
        assert ("does not rule out melanoma" in page.content()) != is_referred


def test_long_names_and_missing_glyphs_render_as_distinct_pngs():
    frame, features = make_synthetic_table(200)
    pngs = set()
    for name in ("黒色腫", "母斑症", LONG_NAME.format(1), LONG_NAME.format(2)):
        model = cc.ConceptBottleneck(head="clpc").fit(frame.replace({"nevus": name}), features)
        pngs.add(model.predict(features=features[:1])[0].explain(name).plot().render("png"))
    assert len(pngs) == 4
