"""Covariates as inputs of the head, in the Python API, the CLI, ONNX and the HTTP API."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import make_clinic_table, read_rows

import clearcbm as cc
from clearcbm.models.head_registry import list_unrestricted_heads
from clearcbm.server.app import create_app
from clearcbm.server.queue import ReviewQueue
from clearcbm.training.pipeline import _find_shortest_decimal

pytestmark = pytest.mark.full


def fit_model(**options):
    frame, features = make_clinic_table(1500)
    return cc.ConceptBottleneck(**options).fit(cc.read_table(frame, features=features, given="age,_site"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    fit_model().save(directory := tmp_path_factory.mktemp("given") / "m")
    return cc.load(directory)


def test_covariates_improve_accuracy_and_appear_in_rules(model):
    test_data = make_clinic_table(3000, seed=1)
    assert (
        model.evaluate(*test_data)["top1"]
        > cc.ConceptBottleneck().fit(*make_clinic_table(1500)).evaluate(*test_data)["top1"] + 0.03
    )
    rules = model.rules(None)
    assert str(rules["malignant"]).count("age over ") == 1 and "site is face" in str(rules["malignant"])
    assert str(rules["benign"]).count(" or under") == 1 and "site is not face" in str(rules["benign"])
    assert model.calibrated_model.schema.names == ("texture", "sign", "shape")


@pytest.mark.parametrize("head", list_unrestricted_heads())
def test_covariates_are_decomposed_exactly_and_excluded_from_counterfactuals(head):
    model = fit_model(head=head)
    for case in model.predict(*make_clinic_table(20, seed=1)):
        assert not any("age" in name for name in case.concepts) and case.next_question() in ("sign", "texture", "shape")
        for label in model.classes:
            assert sum(case.explain(label).parts.values()) == pytest.approx(case.distances[label], abs=1e-9)
            counterfactual = case.counterfactual(label)
            assert counterfactual.edits.keys() <= {"sign", "texture", "shape"}
            assert not counterfactual.reachable or case.correct(counterfactual.edits).nearest == label


def test_table_keyword_and_cli_covariates_give_the_same_record(cli, model, tmp_path):
    frame, features = make_clinic_table(1, seed=1)
    expected = model.predict(frame.assign(_age=63, _site="Face"), features)[0].to_dict()
    assert expected["given"] == {"age": 63, "site": "face"} and "edits" not in expected
    assert model.predict(frame.image[0], features, given={"age": "63.0", "_site": "face"})[0].to_dict() == expected
    assert model.predict(frame.assign(age=63, site="face")[["image", "age", "site"]], features)[0].to_dict() == expected
    model.save(tmp_path / "m")
    np.save(tmp_path / "f.npy", features)
    arguments = (tmp_path / "m", frame.image[0], "--features", tmp_path / "f.npy")
    assert json.loads(cli("predict", *arguments, "--set", "age=63", "--set", "site=face").out) == expected
    assert "Given: age 63, site not given." in cli("explain", *arguments, "--set", "age=63").out
    assert "Nothing was given for 1 image" in cli("predict", *arguments).err


def test_coverage_holds_with_missing_covariates():
    frame, features = make_clinic_table(3000)
    frame["_age"] = np.where(frame.label == "benign", 30, 70) + frame.index % 20
    model = cc.ConceptBottleneck().fit(cc.read_table(frame, features=features, given="age"))
    test_frame, test_features = make_clinic_table(3000, seed=1)
    assert model.evaluation["set_size"] < 1.1
    assert model.evaluate(test_frame.assign(_age=None), test_features)["coverage"] > 0.935


@pytest.mark.parametrize(
    ("modify_frame", "message"),
    [
        (lambda frame: frame.drop(columns="_site"), "no column '_site'"),
        (lambda frame: frame.assign(_site="fase"), "row 2: unknown site value 'fase'"),
        (lambda frame: frame.assign(_age="old"), "age is a numeric covariate"),
    ],
)
def test_invalid_covariate_column_is_named_in_the_error(model, modify_frame, message):
    frame, features = make_clinic_table(1, seed=1)
    with pytest.raises(cc.InputError, match=message):
        model.predict(modify_frame(frame), features)


def test_covariate_keyword_requires_a_single_image(model):
    with pytest.raises(cc.InputError, match="one image"):
        model.predict(features=make_clinic_table(2)[1], given={"age": 63})


@pytest.mark.parametrize(
    ("cell", "message"),
    [("NA", r"unknown=\['NA'\]"), ("over 90", "numbers, but also 'over 90'"), ("1,250", "plain numbers")],
)
def test_fit_rejects_an_ambiguous_covariate_column(cell, message):
    frame, features = make_clinic_table(200)
    frame["_age"] = [cell, *frame["_age"][1:]]
    with pytest.raises(cc.InputError, match=message):
        cc.ConceptBottleneck().fit(cc.read_table(frame, features=features, given="age"))


@given(st.floats(-1e6, 1e6), st.floats(1e-3, 1e6))
def test_cut_point_lies_within_its_bounds(low, width):
    assert low - 1e-6 * width <= _find_shortest_decimal(low, low + width) <= low + width * (1 + 1e-6)


def test_cut_points_have_the_fewest_significant_digits():
    bounds = [(57, 62), (63, 68), (0.31, 0.34), (1180, 1420)]
    assert [_find_shortest_decimal(low, high) for low, high in bounds] == [60, 65, 0.31, 1200]


def test_onnx_model_accepts_covariates(model, tmp_path):
    frame, features = make_clinic_table(200, seed=1)
    frame.loc[::7, "_site"] = None
    model.export(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    age, site = json.loads(session.get_modelmeta().custom_metadata_map["given"])
    values = np.column_stack(
        [frame["_age"], frame["_site"].map({name: code for code, name in enumerate(site["values"])})]
    )
    probabilities, sets = session.run(
        ["probabilities", "label_set"], {"features": features, "given": values.astype("f4")}
    )
    cases = model.predict(frame, features)
    assert (age["name"], age["kind"]) == ("age", "number")
    assert probabilities == pytest.approx(np.array([list(case.probabilities.values()) for case in cases]), abs=1e-4)
    assert [set(np.array(model.classes)[row]) for row in sets] == [set(case.label_set) for case in cases]


def test_http_api_accepts_and_exports_covariates(image_model, backbone, tmp_path):
    frame = pd.read_csv(image_model.table)
    frame["age"] = np.where(frame.label == "mole-like", 25, 60) + frame.index % 20
    model = cc.ConceptBottleneck(backbone=backbone).fit(
        cc.read_table(frame, root=image_model.table.parent, given="age")
    )
    image = image_model.images[0]
    client = TestClient(create_app(ReviewQueue(model, [str(image)], tmp_path / "store")), base_url="http://localhost")
    case = model.predict(image, given={"age": 63})[0]
    upload = {"file": (str(image), image.read_bytes())}
    record = client.post("/api/predict", files=upload, data={"given": '{"age": 63}'}).json()
    assert record == case.to_dict()
    for interventions in ({"streaks": "yes"}, {"age": 30.5, "colour": "tan"}, {"streaks": "no"}):
        record = client.post("/api/correct", json={"case": record, "edits": interventions}).json()
        case = case.correct(interventions)
        assert record == case.to_dict()
    incomplete_response = client.post("/api/correct", json={"case": record | {"suggested": {}}, "edits": {}})
    assert (
        incomplete_response.status_code
        == client.post("/api/predict", files=upload, data={"given": "63"}).status_code
        == 422
    )
    case_id = client.get("/api/cases").json()[0]["id"]
    assert client.post(f"/api/cases/{case_id}/correct", json={"edits": {"age": 71}}).json()["case"]["given"] == {
        "age": 71
    }
    (tmp_path / "out.csv").write_bytes(client.get("/api/export").content)
    assert read_rows(tmp_path / "out.csv")[0]["age"] == "71"
    queue_response = client.post(
        "/api/cases", files={"file": image_model.images[1].read_bytes()}, data={"given": '{"age": 44}'}
    )
    assert queue_response.json()["case"]["given"] == {"age": 44}


def test_out_of_range_covariate_voids_the_guarantee(model, caplog):
    frame, features = make_clinic_table(5, seed=1)
    case = model.predict(features=features[:1], given=frame.iloc[0][["_age", "_site"]])[0]
    assert case.correct({"age": 63}).guaranteed
    assert not case.correct({"age": 630}).guaranteed and not case.correct({"age": -5}).guaranteed
    cases_in_months = model.predict(frame.assign(_age=12 * 70), features)[:3]
    assert not cases_in_months.to_frame()["guaranteed"].any() and "age is 840" in caplog.text
