"""The report's layout in a browser, and its CSV and SVG attachments. All data are synthetic."""

from datetime import date
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from support.helpers import make_clinic_table, read_rows

import clearcbm as cc

pytestmark = pytest.mark.full

LONG_NAME = "Cutaneous squamous cell carcinoma, {} differentiated, of the head and neck, not otherwise specified"
NAMES = [
    LONG_NAME.format("well"),
    LONG_NAME.format("poorly"),
    "悪性黒色腫（表在拡大型）",
    "悪性黒色腫（結節型）",
    "=1+1",
]
NAMES += [f"stage {number}" for number in range(1, 96)]
USER_CONTENT = "written by the user"


@pytest.fixture(scope="module")
def many_class_directory(tmp_path_factory):
    """The directory of a model with 100 classes, of which the first five share a prototype."""
    rng = np.random.default_rng(0)
    labels = np.concatenate([np.arange(3000) % 100, np.arange(600) % 5])
    prototypes = rng.random((100, 14)) < 0.5
    prototypes[:5] = prototypes[0]
    features = (prototypes[labels] + rng.normal(0, 0.2, (3600, 14))).astype(np.float32)
    frame = pd.DataFrame(prototypes[labels], columns=[*NAMES[:4], *"abcdefghij"]).assign(label=np.array(NAMES)[labels])
    frame["_site"] = rng.choice(NAMES[:4], 3600)
    directory = tmp_path_factory.mktemp("many_classes") / "skin-100"
    cc.ConceptBottleneck(positive=NAMES[2:4]).fit(frame, features, by="_site").save(directory)
    return directory


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """A directory with two tables, their features, and the model `triage` fitted on the first."""
    directory = tmp_path_factory.mktemp("study")
    for name, seed in (("first", 0), ("second", 1)):
        frame, features = make_clinic_table(400, seed)
        frame = frame.assign(_id=range(400), _name=[f"p{row}" for row in range(400)])
        frame.to_csv(directory / f"{name}.csv", index=False)
        np.save(directory / f"{name}.npy", features)
    model = cc.ConceptBottleneck(positive="malignant").fit(directory / "first.csv", directory / "first.npy", by="_site")
    model.save(directory / "triage")
    return directory


def build_evaluate_command(study_directory, table=None):
    table = table or study_directory / "second.csv"
    return ["evaluate", study_directory / "triage", table, "--features", study_directory / "second.npy"]


def read_svg_text(path):
    return " ".join(text for element in ElementTree.parse(path).findall(".//{*}text") for text in element.itertext())


@pytest.mark.parametrize(("media", "width"), [("screen", 390), ("print", 700)])
def test_report_with_100_classes_fits_phone_and_print_widths(page, many_class_directory, media, width):
    page.set_viewport_size({"width": width, "height": 844})
    page.emulate_media(media=media)
    page.set_content((many_class_directory / "report.html").read_text())
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    font_sizes = page.eval_on_selector_all(
        "td, th, small, p", "elements => elements.map(element => parseFloat(getComputedStyle(element).fontSize))"
    )
    assert min(font_sizes) >= (12 if media == "screen" else 10)
    if media == "screen":
        scales = page.eval_on_selector_all("img", "images => images.map(image => image.width / image.naturalWidth)")
        assert min(scales) > 0.95
        assert page.locator(".key-results").bounding_box()["y"] < 200
    else:  # a printed page cannot scroll
        overflows = page.eval_on_selector_all(
            ".scrollable", "elements => elements.map(element => element.scrollWidth - element.clientWidth)"
        )
        assert max(overflows) <= 1
    summary_classes = page.locator("#classes td.label bdi").all_inner_texts()
    recalls = {row["class"]: float(row["top1"]) for row in read_rows(many_class_directory / "report-classes.csv")}
    assert set(summary_classes[:2]) == set(NAMES[2:4]) and recalls[summary_classes[2]] == min(recalls.values())
    all_classes = page.locator("#all_classes td.label bdi").all_inner_texts()
    assert [name for name in all_classes if name.startswith("stage")] == NAMES[5:]


def test_long_and_non_latin_names_remain_distinct_text_in_svg_charts(many_class_directory):
    for chart in ("confusion", "correlations", "roc-by-site"):
        text = read_svg_text(many_class_directory / f"report-{chart}.svg")
        assert all(word in text for word in ("well", "poorly", "表在拡大型", "結節型")), text
    assert "'=1+1" in [row["class"] for row in read_rows(many_class_directory / "report-classes.csv")]


def test_attachments_match_the_metrics_and_are_replaced_on_rewrite(cli, study_directory, tmp_path):
    command = build_evaluate_command(study_directory)
    cli(*command, "--by", "_site,_age", "--out", tmp_path / "r.html")
    html = (tmp_path / "r.html").read_text()
    assert all(word in html for word in ("triage", "second.csv", date.today().isoformat()))
    assert str(study_directory) not in html
    assert len(list(tmp_path.glob("r-*.svg"))) == html.count("<img") == 13
    model = cc.load(study_directory / "triage")
    metrics = model.evaluate(study_directory / "second.csv", study_directory / "second.npy", by="_site")
    overall_row = read_rows(tmp_path / "r-overall.csv")[0]
    assert float(overall_row["sensitivity_low"]) == metrics["intervals"]["sensitivity"][0]
    face_row = next(row for row in read_rows(tmp_path / "r-by.csv") if row["value"] == "face")
    assert float(face_row["auroc"]) == metrics["by"]["face"]["auroc"]
    roc_point_count = sum(row["cases"] == "face" for row in read_rows(tmp_path / "r-roc.csv"))
    assert roc_point_count == len(metrics["by"]["face"]["curves"]["roc"])

    (tmp_path / "r-notes.csv").write_text(USER_CONTENT)
    cli(*command, "--out", tmp_path / "r.html")
    assert not list(tmp_path.glob("r-*by*")) and (tmp_path / "r-notes.csv").read_text() == USER_CONTENT


def test_report_does_not_overwrite_its_input_table(cli, study_directory, tmp_path):
    original_bytes = (study_directory / "second.csv").read_bytes()
    table = tmp_path / "r-classes.csv"
    table.write_bytes(original_bytes)
    cli(*build_evaluate_command(study_directory, table), "--out", tmp_path / "r.html", status=2)
    assert table.read_bytes() == original_bytes


def test_report_does_not_modify_unlisted_files(cli, study_directory, tmp_path):
    command = build_evaluate_command(study_directory)
    (tmp_path / "r-comparison.csv").write_text(USER_CONTENT)
    cli(*command, "--readings", "--by", "_site", "--out", tmp_path / "r.html")
    assert (tmp_path / "r-comparison.csv").read_text() == USER_CONTENT
    baseline_row, intervention_row = read_rows(tmp_path / "r-overall.csv")
    assert (baseline_row["cases"], intervention_row["cases"]) == ("all", "all, with readings")
    assert baseline_row["auroc"] < intervention_row["auroc"]
    assert read_rows(tmp_path / "r-by.csv")[0]["readings"] == "True"
    (tmp_path / "s-roc.svg").write_text(USER_CONTENT)
    assert "s-roc.svg" in cli(*command, "--out", tmp_path / "s.html", status=2).err
    assert [path.read_text() for path in tmp_path.glob("s*")] == [USER_CONTENT]


def test_saving_over_a_model_deletes_its_stale_attachments(study_directory, feature_model, tmp_path):
    cc.load(study_directory / "triage").save(tmp_path / "model")
    assert (tmp_path / "model/report-roc-by-site.svg").exists()
    feature_model.model.save(tmp_path / "model")
    assert not list(tmp_path.glob("model/report-roc*"))


def test_fit_rejects_a_subgroup_column_that_identifies_patients(study_directory):
    with pytest.raises(cc.InputError, match="may identify patients"):
        cc.ConceptBottleneck().fit(study_directory / "first.csv", study_directory / "first.npy", by="_name")
