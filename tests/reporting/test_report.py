"""The content of the report, the model card and the case report."""

import json
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
from support.helpers import make_synthetic_table

import clearcbm as cc
from clearcbm.api.case_report import CaseReport
from clearcbm.utils.intervals import compute_wilson_interval

MARKUP_NAME = r'<img src=x onerror="alert(1)">$\frac{$'


def parse_attributes(html):
    """Return the attributes of each start tag in `html`, as one dictionary per tag."""
    elements = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: elements.append(dict(attributes))
    parser.feed(html)
    return elements


def test_report_is_self_contained_and_has_every_section(feature_model):
    html = (feature_model.directory / "report.html").read_text()
    expected_sections = [
        "Rules",
        "Classes",
        "Confusion",
        "calibration",
        "corrections",
        "leakage",
        "go together",
        "limits",
    ]
    headings = " ".join(re.findall("<h[23].*?>(.*?)</h", html))
    assert [section for section in expected_sections if section not in headings] == []
    assert f"{feature_model.model.evaluation['top1']:.1%}" in html
    elements = parse_attributes(html)
    links = [attributes[name] for attributes in elements for name in ("src", "href") if name in attributes]
    anchors = {f"#{attributes['id']}" for attributes in elements if "id" in attributes}
    assert sum(link.startswith("data:") for link in links) == 4
    assert {link for link in links if not link.startswith("data:")} == anchors


def test_markup_in_class_and_concept_names_is_escaped(tmp_path):
    frame, features = make_synthetic_table(200)
    frame = frame.replace({"nevus": MARKUP_NAME}).rename(columns={"veil": MARKUP_NAME})
    model = cc.ConceptBottleneck().fit(frame, features)
    model.save(tmp_path / "model")
    CaseReport(model.predict([MARKUP_NAME], features[:1])[0], MARKUP_NAME).write(tmp_path / "case.html")
    for path in (tmp_path / "model/report.html", tmp_path / "case.html"):
        assert "&lt;img src=x" in path.read_text()
        assert not any("onerror" in attributes for attributes in parse_attributes(path.read_text()))
    assert not re.search(r"(?<!\\)<img", (tmp_path / "model/README.md").read_text())


def test_wilson_interval_matches_reference_values():
    bounds = [*compute_wilson_interval(0.5, 100), *compute_wilson_interval(1, 20)]
    assert [round(bound, 4) for bound in bounds] == [0.4038, 0.5962, 0.8389, 1]


def test_explain_lists_every_class_of_a_large_prediction_set(cli, tmp_path):
    """The synthetic features separate two common classes, and carry no signal for five rare ones."""
    rng = np.random.default_rng(0)
    labels = rng.choice(list("ABCDEFG"), 1500, p=[0.45, 0.45, *[0.02] * 5])
    concept = np.where(np.isin(labels, ["A", "B"]), labels == "A", rng.random(1500) < 0.5)
    features = (concept[:, None] + rng.normal(0, 0.5, (1500, 4))).astype(np.float32)
    model = cc.ConceptBottleneck().fit(pd.DataFrame({"label": labels, "mark": concept}), features)
    assert "never named C, D, E, F, G" in str(model.evaluation)
    model.save(tmp_path / "model")
    np.save(tmp_path / "features.npy", features[:1])
    expected_set = ", ".join(model.predict(features=features[:1])[0].label_set)
    output = cli("explain", tmp_path / "model", "--features", tmp_path / "features.npy").out
    assert f"The set: {expected_set}." in output


def test_explanation_json_has_stable_keys(cli, feature_model):
    output = cli(
        "explain", feature_model.directory, "--features", feature_model.features_path, "--row", 0, "--json"
    ).out
    (explanation,) = json.loads(output)["explanations"]
    assert list(explanation) == ["label", "distance", "offset", "parts", "readings", "lines"]
    assert list(explanation["lines"][0]) == ["kind", "amount", "subject", "asks", "met", "concept", "doubt"]
