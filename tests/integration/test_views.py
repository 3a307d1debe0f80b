"""Fixed views, `image="A,B"`, on synthetic tables: reading, fusion, missing and swapped views, and every interface."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support.helpers import read_rows

import clearcbm as cc
from clearcbm.api.case_report import CaseReport
from clearcbm.data.column_mapping import decode_templates, encode_templates
from clearcbm.data.images.bags import ImageBag
from clearcbm.models.fixed_views import ViewFusion

VIEWS = ["derm", "photo"]
BOTH, DERM_ONLY, PHOTO_ONLY = np.eye(3)
MIXING_MATRICES = np.random.default_rng(0).normal(size=(2, 4, 12))
VIEW_MEANS = np.random.default_rng(1).normal(0, 2, size=(2, 12))


def draw_cases(count, seed, mix=(0.8, 0.1, 0.1), noise=(1.0, 6.0), separation=1):
    """Return a table and its images' features. `mix` is the probability of both views, derm only and photo only."""
    rng = np.random.default_rng(seed)
    is_positive = rng.random(count) < 0.45
    concepts = rng.random((count, 4)) < np.where(is_positive, 0.8, 0.2)[:, None]
    frame = pd.DataFrame(concepts.astype(int), columns=["veil", "dots", "scale", "streaks"])
    frame["label"] = np.where(is_positive, "melanoma", "nevus")
    view_mask = np.array([[True, True], [True, False], [False, True]])[rng.choice(3, count, p=mix)]
    for view, is_present in zip(VIEWS, view_mask.T, strict=True):
        frame[view] = np.where(is_present, [f"{view}-{seed}-{index}.png" for index in range(count)], "")
    frame["_age"] = rng.normal(50 + 8 * is_positive, 10).round()
    signals = (concepts @ MIXING_MATRICES).transpose(1, 0, 2) + separation * VIEW_MEANS
    features = signals + np.array(noise)[:, None] * rng.normal(size=signals.shape)
    return frame, features[view_mask].astype(np.float32)


def fit_views(frame, features, given=None, **options):
    return cc.ConceptBottleneck(**options).fit(cc.read_table(frame, image=VIEWS, features=features, given=given))


def compute_brier_score(model, frame, features):
    scores = np.array([case.scores for case in model.predict(frame, features=features)])
    return ((scores - frame[list(model.calibrated_model.schema.names)].to_numpy()) ** 2).mean()


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("views")
    frame, features = draw_cases(500, seed=0)
    model = fit_views(frame, features, given="_age", positive="melanoma", residual=True, head="logistic")
    model.save(directory / "model")
    return SimpleNamespace(frame=frame, features=features, model=cc.load(directory / "model"), directory=directory)


@given(st.lists(st.text(st.characters(exclude_categories=["Cc", "Cs"])), min_size=2, max_size=4))
def test_template_encoding_round_trips(templates):
    assert decode_templates(encode_templates(templates)) == tuple(templates)


@pytest.mark.parametrize(
    ("image", "expected_names"),
    [
        ("Derm, photo", ("d.png", "p.png")),
        ("file, left", ("l.png",)),
        ("file, left,photo", ("l.png", "p.png")),
        ("{id},{side}.png", ("7,x.png",)),
        ("a,b/{id}.png", ("a,b/7.png",)),
        ("derm/{id}.png,photo/{id}.png", ("derm/7.png", "photo/7.png")),
        (["t1/{id}", "t2/{id}"], ("t1/7", "t2/7")),
        ("derm,unfilled,photo", ("d.png", "p.png")),
    ],
)
def test_comma_separates_views_unless_it_is_part_of_a_column_or_template(image, expected_names):
    cells = {"derm": "d.png", "photo": "p.png", "file, left": "l.png", "id": 7, "side": "x", "unfilled": "NA"}
    frame = pd.DataFrame([cells | {"label": "a", "veil": "yes"}])
    for options in ({"image": image}, {"codebook": {"image": image}}):
        assert cc.read_table(frame, concepts="veil", strict=False, **options).images.flatten().names == expected_names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": "derm,clinic"}, "no column 'clinic'"),
        ({"image": "derm,DERM"}, "a different column for each view"),
        ({"image": list("abcdefg")}, "over the limit of 6"),
        ({"image": VIEWS, "region": "veil"}, "one column for each view"),
    ],
)
def test_invalid_view_lists_are_rejected(options, message):
    with pytest.raises(cc.InputError, match=message):
        cc.read_table(draw_cases(20, seed=0)[0], **options)


@pytest.mark.parametrize("cell", [None, "", np.nan, pd.NA])
def test_empty_cell_is_a_missing_view(cell):
    assert ImageBag.from_views(VIEWS, {"derm": cell, "photo": np.zeros((8, 8))}).slots == (1,)


def test_rows_of_a_case_can_each_hold_one_view():
    frame = pd.DataFrame({"id": ["a", "b", "a"], "derm": ["", "2.png", "3.png"], "photo": ["1.png", "", ""]})
    dataset = cc.read_table(frame.assign(label=["x", "y", ""], veil="yes"), image=VIEWS, case="id", strict=False)
    bags = [(bag.case_id, dict(zip(bag.slots, bag.names, strict=True))) for bag in dataset.images.sources]
    assert bags == [("a", {0: "3.png", 1: "1.png"}), ("b", {0: "2.png"})]


def test_view_with_too_few_training_rows_is_rejected():
    with pytest.raises(cc.InputError, match="the view 'photo' is present in"):
        fit_views(*draw_cases(100, seed=0, mix=(0.04, 0.96, 0)))


@given(st.integers(0, 2**32 - 1), st.floats(0, 2), st.integers(0, 2))
def test_fusion_of_one_view_returns_its_outputs(seed, gain, view):
    rng = np.random.default_rng(seed)
    fusion = ViewFusion(rng.uniform(1e-4, 1, (3, 5)), rng.normal(size=5), gain)
    outputs = rng.normal(size=(1, 3, 5))
    assert fusion(outputs, np.eye(3, dtype=bool)[[view]]) == pytest.approx(outputs[:, view])


@pytest.mark.parametrize(("noise", "max_ratio"), [((2.0, 50.0), 1.02), ((3.0, 3.0), 0.85)])
def test_noise_view_does_no_harm_and_an_equal_view_helps(noise, max_ratio):
    for seed in range(2):
        (frame, features), (test_frame, test_features) = (
            draw_cases(count, seed + count, BOTH, noise) for count in (400, 500)
        )
        single_view = cc.read_table(frame, image="derm", ignore="photo", features=features[::2])
        baseline = compute_brier_score(
            cc.ConceptBottleneck(head="logistic").fit(single_view), test_frame, test_features[::2]
        )
        assert (
            compute_brier_score(fit_views(frame, features, head="logistic"), test_frame, test_features)
            < max_ratio * baseline
        )


@pytest.mark.parametrize("folds", [None, 2])
def test_coverage_and_sensitivity_hold_when_a_view_is_always_missing_in_use(folds):
    options = {
        "positive": "melanoma",
        "coverage": "marginal",
        "head": "logistic",
        "confidence": 0.9,
        "sensitivity": 0.9,
    }
    rates = []
    for seed in range(4):
        model = fit_views(*draw_cases(600, seed, (0.9, 0.05, 0.05)), folds=folds, seed=seed, **options)
        frame, features = draw_cases(1200, seed + 100, PHOTO_ONLY)
        pairs = list(zip(frame["label"], model.predict(frame, features=features), strict=True))
        coverage = np.mean([label in case.label_set for label, case in pairs])
        rates.append([coverage, np.mean([case.refer for label, case in pairs if label == "melanoma"])])
    # The means have a standard error near 0.01. With the thresholds of complete cases, they are about 0.8.
    assert (np.mean(rates, axis=0) > 0.87).all() and np.min(rates) > 0.8


def test_missing_weak_view_does_not_enlarge_the_sets(study):
    def compute_mean_set_size(mix):
        frame, features = draw_cases(400, seed=1, mix=mix)
        return np.mean([len(case.label_set) for case in study.model.predict(frame, features=features)])

    assert compute_mean_set_size(DERM_ONLY) < compute_mean_set_size(BOTH) + 0.15 < compute_mean_set_size(PHOTO_ONLY)


def test_view_that_no_calibration_case_has_gives_every_class_and_a_warning(study, caplog):
    frame, features = draw_cases(150, seed=2, mix=DERM_ONLY)
    model = study.model.calibrate(frame.drop(columns="photo"), features=features, confidence=0.9)
    assert "there is no column for 'photo'" in caplog.text and "have these views: photo." in caplog.text
    frame, features = draw_cases(30, seed=3, mix=(0.5, 0, 0.5))
    cases = [case for case in model.predict(frame, features=features) if not case.abstain]
    photo_cases = [case for case in cases if case.views == ["photo"]]
    assert photo_cases and all(case.refer and len(case.label_set) == 2 for case in photo_cases)
    assert "every case with only these is referred" in str(CaseReport(photo_cases[0]))
    assert any(len(case.label_set) == 1 for case in cases)


def test_more_views_than_in_calibration_are_not_a_distribution_shift():
    model = fit_views(*draw_cases(900, seed=0, mix=(0.2, 0.4, 0.4)), head="logistic")
    frame, features = draw_cases(400, seed=1, mix=BOTH)
    assert not model.predict(frame, features=features).shifted
    assert model.predict(frame, features=features * np.resize([[1], [-1]], (800, 1))).shifted


def test_swapped_or_unfamiliar_view_abstains_and_is_named():
    model = fit_views(*draw_cases(300, seed=0, noise=(1, 2), separation=3), head="logistic", positive="melanoma")
    frame, features = draw_cases(40, seed=1, mix=BOTH, noise=(1, 2), separation=3)
    swapped = model.predict(frame, features=features.reshape(40, 2, -1)[:, ::-1].reshape(80, -1))
    assert np.mean([case.abstain for case in swapped]) > 0.9
    assert np.mean(["The views may be swapped: the image given as" in str(CaseReport(case)) for case in swapped]) > 0.8
    features[0] = -features[0]
    case = model.predict(frame, features=features)[0]
    assert case.abstain and case.refer and case.unfamiliar_images == [frame["derm"][0]]


def test_record_lists_the_views_and_restores_their_thresholds(study):
    frame, features = draw_cases(40, seed=1, mix=(0.3, 0.3, 0.4))
    for case, (_, row) in zip(study.model.predict(frame, features=features), frame.iterrows(), strict=True):
        record = json.loads(json.dumps(case.to_dict()))
        assert dict(zip(record["views"], record["images"], strict=True)) == {v: row[v] for v in VIEWS if row[v]}
        restored = cc.Case.from_dict(study.model.calibrated_model, record).correct({"veil": 1})
        expected = case.correct({"veil": 1})
        assert (restored.label_set, restored.refer) == (expected.label_set, expected.refer)


def test_image_option_selects_views_by_name_or_position(study):
    frame, features = draw_cases(5, seed=1, mix=BOTH)

    def predict_risks(table, features, image=None):
        return [case.risk for case in study.model.predict(table, features=features, image=image)]

    expected = predict_risks(frame, features)
    assert predict_risks(frame, features, "photo,derm") == expected
    renamed = frame.rename(columns={"derm": "a", "photo": "b"})
    assert predict_risks(renamed, features, "a,b") == expected
    expected = predict_risks(frame.drop(columns="derm"), features[1::2])
    assert predict_risks(frame, features[1::2], "photo") == predict_risks(renamed, features[1::2], ",b") == expected
    with pytest.raises(cc.InputError, match="Name one for each view"):
        predict_risks(renamed, features, "b")
    partly_renamed = frame.rename(columns={"derm": "a"})
    with pytest.raises(cc.InputError, match="at another position"):
        predict_risks(partly_renamed, features, "photo,a")
    with pytest.raises(cc.InputError, match="at another position"):
        study.model.evaluate(cc.read_table(partly_renamed, image="photo,a", features=features, strict=False))
    with pytest.raises(cc.InputError, match="pass it too"):
        study.model.predict(features=features)
    with pytest.raises(cc.InputError, match="other views than the model's"):
        study.model.evaluate(cc.read_table(frame, image=VIEWS[::-1], features=features, strict=False))


def test_report_states_the_weights_and_the_metrics_by_views(study):
    assert set(study.model.evaluation["by"]) == {"derm", "photo", "derm + photo"}
    assert (
        "Mean weight of each view in the concept scores: derm " in (study.directory / "model/report.html").read_text()
    )


def test_multilabel_model_of_views_is_saved_and_loaded(tmp_path):
    frame, features = draw_cases(200, seed=0)
    frame = frame.assign(melanoma=frame.pop("label") == "melanoma", ulcer=frame["veil"] & frame["dots"])
    dataset = cc.read_table(frame, image=VIEWS, features=features, label="melanoma,ulcer", task="multilabel")
    model = cc.ConceptBottleneck(task="multilabel", folds=2, head="logistic").fit(dataset)
    model.save(tmp_path / "model")
    records = [[case.to_dict() for case in item.predict(dataset)] for item in (model, cc.load(tmp_path / "model"))]
    assert records[0] == records[1] and model.evaluation["macro_auroc"] > 0.8


@pytest.mark.full
def test_onnx_graph_matches_the_model_with_missing_views(study):
    import onnxruntime

    study.model.export(path := study.directory / "model.onnx")
    frame, features = draw_cases(60, seed=1, mix=(0.3, 0.3, 0.4))
    mask = (frame[VIEWS] != "").to_numpy()
    padded = np.full((*mask.shape, features.shape[1]), np.nan, dtype=np.float32)
    padded[mask] = features
    inputs = {"features": padded, "mask": mask, "given": np.full((60, 1), 55, dtype=np.float32)}
    risk, sets, refer = onnxruntime.InferenceSession(path).run(["risk", "label_set", "refer"], inputs)
    cases = study.model.predict(frame.assign(_age=55), features=features)
    assert risk == pytest.approx([case.risk for case in cases], abs=1e-4)
    assert refer.tolist() == [case.refer for case in cases]
    assert sets.tolist() == [[name in case.label_set for name in study.model.classes] for case in cases]


def test_commands_on_images_with_regions(image_model, backbone, cli, tmp_path):
    frame = pd.read_csv(image_model.table).drop(columns="split", errors="ignore")[:80]
    frame["derm"] = [str(image_model.table.parent / name) for name in frame.pop("image")]
    frame["photo"] = [str(tmp_path / f"{index}.png") if index % 4 else "" for index in range(len(frame))]
    for derm, photo in frame[frame["photo"] != ""][VIEWS].to_numpy():
        ImageOps.invert(Image.open(derm).resize((48, 48))).save(photo)
    frame["_derm_box"], frame["_photo_box"] = "10 10 60 60", np.where(frame["photo"] == "", "", "4 4 44 44")
    frame.to_csv(table := tmp_path / "cases.csv", index=False)
    flags = ["--image", "derm,photo", "--region", "_derm_box,_photo_box"]
    assert "derm, photo (missing in 20 cases)" in cli("check", table, *flags).out
    cli("fit", table, *flags, "--backbone", backbone, "--head", "logistic", "--out", directory := tmp_path / "model")
    cli("predict", directory, table, "--out", tmp_path / "records.csv")
    assert [row["views"] for row in read_rows(tmp_path / "records.csv")[:2]] == ["derm", "derm | photo"]
    assert (
        "a single image is ambiguous"
        in cli("predict", directory, frame["derm"][0], "--region", "10 10 60 60", status=2).err
    )

    model = cc.load(directory)
    case = model.predict_case(
        {"photo": frame["photo"][1], "derm": frame["derm"][1]}, region=["10 10 60 60", "4 4 44 44"]
    )
    assert case.probabilities == pytest.approx(model.predict(table)[1].probabilities)
    for name, contributions in case.image_contributions().items():
        assert case.find_top_instance(name) == np.abs(contributions).argmax()
    text = cli(
        "explain", directory, frame["derm"][0], "", "--region", "10 10 60 60", "--out", tmp_path / "case.html"
    ).out
    assert "Missing view: photo" in text and "derm view (" in (tmp_path / "case.html").read_text()
