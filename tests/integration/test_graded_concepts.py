"""A graded concept remains issue score, in its column's units, through every stage."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from fastapi.testclient import TestClient

import clearcbm as cc
from clearcbm.server.app import create_app
from clearcbm.server.export import Export
from clearcbm.server.queue import ReviewQueue

pytestmark = pytest.mark.full


CODEBOOK = {
    "concepts": {
        "spiculation": {"column": "Spic", "range": [1, 5]},
        "faint": {"range": [0, 100]},
        "solid": {"column": "Texture", "values": {"yes": ["S"], "no": ["G"]}},
    }
}


def generate_nodules(rows=1200, seed=0):
    """Return a synthetic table and features. The class depends on a noisily encoded grade; `faint` is at most 40."""
    rng = np.random.default_rng(seed)
    spiculation = rng.integers(1, 6, rows)
    faint = rng.uniform(0, 40, rows)
    solid = rng.random(rows) < 0.5
    is_malignant = spiculation + rng.normal(0, 0.5, rows) > 3.5
    signal = np.column_stack([spiculation + rng.normal(0, 1, rows), faint / 5, solid * 3.0])
    features = np.hstack([signal, np.zeros((rows, 5))]) + rng.normal(0, 0.3, (rows, 8))
    frame = pd.DataFrame({"label": np.where(is_malignant, "malignant", "benign"), "Spic": spiculation, "faint": faint})
    return frame.assign(Texture=np.where(solid, "S", "G")), features.astype(np.float32)


def fit_model(frame=None, **options):
    default_frame, features = generate_nodules()
    table = cc.read_table(default_frame if frame is None else frame, features=features, codebook=CODEBOOK)
    return cc.ConceptBottleneck(**options).fit(table)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    fit_model().save(model_directory := tmp_path_factory.mktemp("graded") / "m")
    return model_directory


@pytest.mark.parametrize(
    "options",
    [{}, {"concept_training": "knn"}, {"concept_training": "sant"}, {"strategy": "joint"}, {"head": "clpc"}],
    ids=str,
)
def test_score_tracks_the_grade_for_every_trainer(options):
    frame = generate_nodules()[0]
    frame.loc[400:, ["Spic", "faint", "Texture"]] = None
    test_frame, features = generate_nodules(500, seed=1)
    scores = fit_model(frame, **options).predict(features=features).to_frame()
    assert np.corrcoef(scores["concept:spiculation"], test_frame.Spic)[0, 1] > 0.7
    assert np.abs(100 * scores["concept:faint"] - test_frame.faint).mean() < 8


def test_rules_and_explanations_use_the_grade_scale(model_directory):
    model = cc.load(model_directory)
    frame, features = generate_nodules()
    item = model.rules()["malignant"].items[0]
    assert (item.present, item.concept, item.phrase) == (True, "spiculation", "spiculation: high")
    mean_grade = item.to_dict()["grade"]
    assert float(mean_grade) == pytest.approx(frame.Spic[frame.label == "malignant"].mean(), abs=0.15)
    assert f"mean {mean_grade}" in str(model.rules()["malignant"])
    assert f"mean {mean_grade}" in (model_directory / "report.html").read_text()
    case = model.predict(features=features[:1])[0]
    assert f"{1 + 4 * case.concepts['spiculation']:.2f} on a scale of 1 to 5" in str(case.explain("malignant"))


def test_grade_confined_to_half_of_its_range_is_evaluated_by_correlation(model_directory):
    faint = cc.load(model_directory).evaluation["concepts"]["faint"]
    assert faint["trusted"] and faint["correlation"] > 0.9
    frame = generate_nodules()[0]
    shuffled = frame.assign(faint=frame.faint.to_numpy()[::-1])
    assert not fit_model(shuffled).evaluation["concepts"]["faint"]["trusted"]


def test_intervention_uses_column_units_and_changes_risk_monotonically(model_directory):
    case = cc.load(model_directory).predict(features=generate_nodules()[1][:1])[0]
    risks = [case.correct({"spiculation": grade}).probabilities["malignant"] for grade in (1, 2.5, 3, 4, 5)]
    assert np.all(np.diff(risks) > 0)
    corrected = case.correct({"spiculation": "4"})
    assert corrected.concepts["spiculation"] == 0.75
    assert sum(corrected.explain("benign").parts.values()) == pytest.approx(corrected.distances["benign"])
    with pytest.raises(cc.InputError, match="from 1 to 5"):
        case.correct({"spiculation": 0.5})


def test_counterfactual_reaches_its_target_class(model_directory):
    for case in cc.load(model_directory).predict(features=generate_nodules()[1][:20]):
        for label in ("benign", "malignant"):
            assert case.correct(case.counterfactual(label).edits).nearest == label


def test_intervention_from_a_raw_row_matches_table_interventions(model_directory):
    model = cc.load(model_directory)
    frame, features = generate_nodules(5, seed=1)
    frame.loc[2, "faint"] = None
    batch_cases = model.predict(frame, features, readings=True)
    for row, case in enumerate(model.predict(frame, features)):
        corrected = case.correct(frame.iloc[row])
        assert corrected.edits == batch_cases[row].edits
        assert corrected.edits["spiculation"] == str(frame.Spic[row])
        assert corrected.distances == pytest.approx(batch_cases[row].distances)


def test_suggest_flags_only_large_grade_errors_in_column_units():
    frame, features = generate_nodules()
    corrupted_rows = frame.index[frame.faint < 10][:12]
    frame.loc[corrupted_rows, "faint"] = 93
    model = fit_model(frame)
    issues = [issue for issue in model.suggest(frame, features, count=100).recheck if issue["concept"] == "faint"]
    assert issues and {issue["annotated"] for issue in issues} == {"93"}
    assert all(float(issue["likely"]) < 20 for issue in issues)


def test_http_api_accepts_a_grade(model_directory, tmp_path):
    model = cc.load(model_directory)
    np.save(tmp_path / "f.npy", generate_nodules()[1][:1])
    queue = ReviewQueue(model, [], tmp_path / "store", features=str(tmp_path / "f.npy"))
    client = TestClient(create_app(queue), base_url="http://localhost")
    case_id = client.get("/api/cases").json()[0]["id"]
    view = client.post(f"/api/cases/{case_id}/correct", json={"edits": {"spiculation": "4.5"}}).json()
    assert (view["case"]["concepts"]["spiculation"], view["case"]["nearest"]) == (0.875, "malignant")
    assert any(line["asks"].endswith("spiculation: high") for line in view["ledgers"][0]["lines"])


def test_onnx_scores_match_numpy_scores(model_directory, tmp_path):
    model = cc.load(model_directory)
    model.export(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    features = generate_nodules()[1][:8]
    (scores,) = session.run(["concepts"], {session.get_inputs()[0].name: features})
    assert scores == pytest.approx(np.array([case.scores for case in model.predict(features=features)]), abs=1e-5)
    assert "spiculation" in session.get_modelmeta().custom_metadata_map["ranges"]


SITE_CODEBOOK = {
    "classes": {"malignant": ["MAL"], "benign": ["*"]},
    "concepts": {"spiculation": {"column": "Spic", "range": [0, 10]}},
}


def generate_second_site(rows, seed):
    """Return a table with the same columns, but other label names and another grade scale, and its features."""
    frame, features = generate_nodules(rows, seed)
    return frame.assign(
        label=frame.label.map({"malignant": "MAL", "benign": "B"}), Spic=(frame.Spic - 1) * 2.5
    ), features


def test_wildcard_does_not_match_labels_absent_from_training():
    frame, features = generate_nodules()
    codebook = CODEBOOK | {"classes": {"malignant": [], "other": ["*"]}}
    model = cc.ConceptBottleneck().fit(cc.read_table(frame, features=features, codebook=codebook))
    assert set(model.evaluate(*generate_nodules(200, seed=1))["classes"]) == {"malignant", "other"}
    with pytest.raises(cc.InputError, match="no class 'B', 'MAL'"):
        model.evaluate(*generate_second_site(200, seed=1))


def test_calibrated_model_stores_the_site_codebook(model_directory, tmp_path):
    cc.load(model_directory).calibrate(*generate_second_site(300, seed=1), codebook=SITE_CODEBOOK).save(tmp_path / "m")
    model = cc.load(tmp_path / "m")
    test_data = generate_second_site(200, seed=2)
    assert model.evaluate(*test_data, readings=True) == model.evaluate(
        *test_data, readings=True, codebook=SITE_CODEBOOK
    )
    assert model.predict(*test_data, readings=True)[0].edits == {
        "spiculation": str(generate_nodules(200, seed=2)[0].Spic[0])
    }


def test_row_intervention_uses_the_codebook_of_the_prediction(model_directory):
    frame, features = generate_second_site(3, seed=1)
    case = cc.load(model_directory).predict(frame, features, codebook=SITE_CODEBOOK)[0]
    assert case.correct(frame.iloc[0]).edits == {"spiculation": str(generate_nodules(3, seed=1)[0].Spic[0])}
    assert case.correct(pd.Series({"Spic": 10})).edits == {"spiculation": "5"}
    for invalid_row in (pd.Series({"Spik": 10}), frame.iloc[[0]], next(frame.itertuples())):
        with pytest.raises(cc.InputError, match="row"):
            case.correct(invalid_row)


def test_exported_grades_are_equal_under_both_codebooks(model_directory, tmp_path):
    model = cc.load(model_directory)
    frame, features = generate_second_site(60, seed=1)
    frame.to_csv(tmp_path / "site.csv", index=False)
    np.save(tmp_path / "f.npy", features)
    (tmp_path / "site.toml").write_text(
        '[classes]\nmalignant = ["MAL"]\nbenign = ["B"]\n[concepts]\nspiculation = { column = "Spic", range = [0, 10] }'
    )
    codebook = str(tmp_path / "site.toml")
    options = {"features": str(tmp_path / "f.npy"), "codebook": codebook}
    queue = ReviewQueue(model, [str(tmp_path / "site.csv")], tmp_path / "s", **options)
    (tmp_path / "out.csv").write_bytes(Export(queue).to_bytes())
    expected = frame.Spic.to_numpy() / 10
    for export_codebook in (None, codebook):
        cases = model.predict(tmp_path / "out.csv", features, readings=True, codebook=export_codebook)
        assert [case.concepts["spiculation"] for case in cases] == pytest.approx(expected)
    reloaded = cc.read_table(tmp_path / "out.csv", features=features, codebook=codebook)
    assert reloaded.annotations[:, 0] == pytest.approx(expected)
