"""The exported ONNX graph agrees with the NumPy forward pass. All data is synthetic."""

import json
from dataclasses import dataclass, replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from support.helpers import REPOSITORY, make_clinic_table

import clearcbm as cc
from clearcbm.models.concepts import PredictorOutputs
from clearcbm.serialization import onnx
from clearcbm.utils.array_api import convert_like, get_namespace
from clearcbm.utils.arrays import softmax

pytestmark = pytest.mark.full


def assert_outputs_match(path, inputs, cases):
    session = onnxruntime.InferenceSession(path)
    outputs = dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))
    classes = np.array(json.loads(session.get_modelmeta().custom_metadata_map["classes"]))
    assert outputs["concepts"] == pytest.approx(np.array([case.scores for case in cases]), abs=1e-3)
    assert outputs["distances"] == pytest.approx(np.array([list(case.distances.values()) for case in cases]), abs=1e-2)
    assert outputs["outlier_p"] == pytest.approx([case.outlier_p for case in cases], abs=0.03)
    assert classes[outputs["nearest"]].tolist() == [case.nearest for case in cases]
    # A calibration row lies exactly on a threshold, so it may fall to either side.
    label_sets = [set(classes[mask]) for mask in outputs["label_set"]]
    assert sum(actual != set(case.label_set) for actual, case in zip(label_sets, cases, strict=True)) <= 2
    assert outputs["probabilities"] == pytest.approx(
        np.array([list(case.probabilities.values()) for case in cases]), abs=2e-3
    )
    assert outputs["abstain"][-1] == cases[-1].abstain
    assert (outputs["label"] == outputs["nearest"])[~outputs["abstain"]].all()
    assert (outputs["label"][outputs["abstain"]] < -len(classes)).all()


def test_image_model_graph_matches_and_abstains(cli, image_model, tmp_path):
    cli("export", image_model.directory, "--out", tmp_path / "m.onnx")
    model = cc.load(image_model.directory, precision="fp32")
    images = np.stack(
        [*map(model.embedder().decode_pixels, image_model.images[:60]), np.full((48, 48, 3), (0, 255, 0), np.uint8)]
    )
    cases = model.predict(images)
    assert cases[-1].abstain
    assert_outputs_match(tmp_path / "m.onnx", {"pixels": images}, cases)
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    assert str(REPOSITORY).encode() not in (tmp_path / "m.onnx").read_bytes()


@pytest.mark.parametrize(
    "options", [{"head": "clpc"}, {"head": "mlp", "concept_training": "supervised", "coverage": "per-class"}]
)
def test_feature_model_graph_matches_for_other_heads(feature_model, tmp_path, options):
    model = cc.ConceptBottleneck(**options).fit(feature_model.frame, feature_model.features)
    model.export(tmp_path / "m.onnx")
    assert_outputs_match(
        tmp_path / "m.onnx",
        {"features": feature_model.features[:100]},
        model.predict(features=feature_model.features[:100]),
    )


def test_referral_matches_with_missing_covariates_and_a_site_correction(tmp_path):
    frame, features = make_clinic_table()
    model = cc.ConceptBottleneck(positive="malignant").fit(cc.read_table(frame, given="_age"), features)
    site_frame, site_features = make_clinic_table(1500, seed=1)
    mask = (site_frame.label == "benign") | (np.arange(1500) % 5 == 0)
    model = model.calibrate(site_frame[mask], site_features[mask])
    assert model.calibrated_model.site_correction
    model.export(tmp_path / "m.onnx")
    frame, features = make_clinic_table(400, seed=2)
    frame.loc[::3, "_age"] = np.nan
    features[-1] *= -40
    inputs = {"features": features, "given": frame[["_age"]].to_numpy(np.float32)}
    risk, refer = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["risk", "refer"], inputs)
    cases = model.predict(frame, features)
    assert risk == pytest.approx([case.risk for case in cases], abs=1e-4)
    assert refer.tolist() == [case.refer for case in cases]
    assert 0.2 < refer.mean() < 0.9


def test_checklist_points_and_referral_match(tmp_path):
    frame, features = make_clinic_table(400)
    model = cc.ConceptBottleneck(head="checklist", positive="malignant", sensitivity=0.8)
    model.fit(cc.read_table(frame, given="_age"), features).export(tmp_path / "m.onnx")
    inputs = {"features": features, "given": frame[["_age"]].to_numpy(np.float32)}
    points, risk, refer = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["points", "risk", "refer"], inputs)
    cases = model.predict(frame, features).to_frame()
    assert points == pytest.approx(cases.points, abs=1e-4) and risk == pytest.approx(cases.risk, abs=1e-4)
    assert refer.tolist() == cases.refer.tolist() and 0.2 < refer.mean() < 0.9


def test_oversized_backbone_is_rejected_before_tracing(image_model, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx, "MAX_BYTES", 400_000)
    monkeypatch.setattr(onnx, "ExportModule", None)
    with pytest.raises(cc.InputError, match="limit of 2 GB"):
        image_model.model.export(tmp_path / "m.onnx")


def test_a_constant_risk_that_ties_with_its_threshold_is_referred_in_float32(tmp_path):
    """The concept is equally common in both classes, so the head gives it no weight."""
    frame = pd.DataFrame({"label": np.repeat(["benign", "malignant"], [224, 88]), "veil": ["yes", "no"] * 156})
    frame["split"] = ["train", "train", "val", "val"] * 78
    features = np.random.default_rng(0).normal(1, 1, (312, 8)).astype(np.float32)
    model = cc.ConceptBottleneck(positive="malignant").fit(frame, features)
    cases = model.predict(features=features)
    assert len({case.risk for case in cases}) == 1 and all(case.refer for case in cases)
    model.export(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    refer, label_sets = session.run(["refer", "label_set"], {"features": features})
    assert refer.all() and label_sets.sum(axis=1).tolist() == [len(case.label_set) for case in cases]


@dataclass(frozen=True)
class TanhPredictor:
    """A concept predictor that the package does not define."""

    weights: np.ndarray
    embedding_dim: int = 24

    def predict_concepts(self, embeddings, schema):
        hidden = get_namespace(embeddings).tanh(embeddings @ convert_like(self.weights, embeddings))
        return PredictorOutputs(softmax(hidden), hidden[:, :3])


@dataclass(frozen=True)
class EuclideanHead:
    """A head that the package does not define."""

    centers: np.ndarray
    inverse_temperature: float = 2.0
    point_scale = None

    def compute_distances(self, inputs):
        return ((inputs[:, None] - convert_like(self.centers, inputs)) ** 2).sum(axis=2)


def test_new_predictor_and_head_export_without_onnx_code(feature_model, tmp_path):
    rng = np.random.default_rng(0)
    model = feature_model.model.calibrated_model
    score_count = model.schema.score_count
    predictor = TanhPredictor(rng.normal(0, 0.2, (24, score_count)))
    model = replace(model, predictor=predictor, head=EuclideanHead(rng.random((3, score_count))))
    onnx.export_onnx(model, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for row_count in (1, 600):
        features = feature_model.features[:row_count]
        scores, distances, sets = session.run(["concepts", "distances", "label_set"], {"features": features})
        expected = model.predict(features)
        assert scores == pytest.approx(expected.scores, abs=1e-5)
        assert distances == pytest.approx(expected.distances, abs=1e-4)
        assert np.array_equal(sets, expected.sets)


def test_oversized_feature_model_is_rejected_after_tracing(feature_model, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx, "MAX_BYTES", 1000)
    with pytest.raises(cc.InputError, match="limit of 2 GB"):
        feature_model.model.export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
