"""The checklist head: its points, its threshold, its file and its presentation."""

import itertools
import json
import tomllib

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from support.helpers import make_clinic_table, make_synthetic_table, read_rows

import clearcbm as cc
from clearcbm.api.case_report import CaseReport
from clearcbm.data.checklist import ItemCondition, read_checklist
from clearcbm.data.codebook import format_toml_key
from clearcbm.data.covariates import Covariate
from clearcbm.data.schema import Concept, ConceptSchema
from clearcbm.training.heads.checklist import PointsProblem, fit_logistic_regression, optimize_points

PUBLISHED_CHECKLIST = (
    'threshold = 3\n[points]\nsign = 2\ntexture = 1\n"shape=oval" = -1\n"age over 57" = 2\n"site=face" = 1\n'
)
SCHEMA = ConceptSchema(
    (Concept("blue_veil"), Concept("streaks", ("absent", "irregular")), Concept("redness", range=(1, 5)))
)
COVARIATES = (
    Covariate("_age", "number"),
    Covariate("sex", "category", ("female", "male")),
    Covariate("itch", "yes/no", ("no", "yes")),
)


def fit_model(row_count=900, seed=0, **options):
    frame, features = make_clinic_table(row_count, seed)
    return cc.ConceptBottleneck(positive="malignant", **options).fit(cc.read_table(frame, given="age,site"), features)


def write_checklist_file(directory, text):
    (path := directory / "score.toml").write_text(text, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def learned_model():
    return fit_model(head="checklist")


def test_logistic_regression_matches_scikit_learn():
    rng = np.random.default_rng(0)
    inputs, weights = rng.random((200, 3)), rng.random(200)
    targets = rng.random(200) < inputs[:, 0]
    reference = LogisticRegression(C=0.5, tol=1e-8).fit(inputs, targets, weights)
    assert fit_logistic_regression(inputs, targets * 1.0, weights, np.full(3, 2)).coefficients == pytest.approx(
        reference.coef_[0], abs=5e-3
    )


@settings(max_examples=10)
@given(st.integers(0, 10_000))
def test_point_search_is_close_to_brute_force(seed):
    rng = np.random.default_rng(seed)
    inputs = (rng.random((300, 3)) < 0.4) * 1.0
    signs = rng.choice([-1, 1], 3)
    targets = (rng.logistic(size=300) < (inputs - 0.4) @ (signs * rng.uniform(0.5, 3, 3))) * 1.0
    problem = PointsProblem(inputs, targets, np.ones(300), np.ones(3), signs)
    min_loss = min(problem.compute_loss(signs * magnitudes) for magnitudes in itertools.product(range(6), repeat=3))
    points = optimize_points(problem)
    assert (points * signs >= 0).all() and problem.compute_loss(points) <= min_loss + 0.3


def test_learned_checklist_has_few_integer_items_and_no_absence_values():
    rng = np.random.default_rng(0)
    is_positive = rng.random(800) < 0.4
    signs = rng.random((800, 14)) < 0.25 + 0.3 * is_positive[:, None]
    frame = pd.DataFrame(
        {
            f"sign_{index}": np.where(signs[:, index], rng.choice(["fine", "coarse"], 800), "absent")
            for index in range(14)
        }
    )
    features = (signs + rng.normal(0, 0.3, signs.shape)).astype(np.float32)
    model = cc.ConceptBottleneck(head="checklist", positive="ill").fit(
        frame.assign(label=np.where(is_positive, "ill", "well")), features
    )
    lines = model.rules()["ill"].checklist.lines
    assert len(lines) == 8 and all(line.points in range(1, 6) and "absent" not in line.phrase for line in lines)


def test_checklist_auroc_is_close_to_weighted_and_risk_is_calibrated(learned_model):
    frame, features = make_clinic_table(3000, seed=1)
    is_positive = frame.label == "malignant"
    checklist_records, weighted_records = (
        model.predict(frame, features).to_frame() for model in (learned_model, fit_model())
    )
    assert (
        roc_auc_score(is_positive, checklist_records.points) > roc_auc_score(is_positive, weighted_records.risk) - 0.02
    )
    assert (checklist_records.risk - is_positive).groupby(pd.qcut(checklist_records.risk, 4)).mean().abs().mean() < 0.04
    assert "age over" in str(learned_model.rules())


@pytest.mark.parametrize("folds", [None, 3])
def test_learned_threshold_reaches_sensitivity_with_and_without_interventions(folds):
    frame, features = make_clinic_table(1200, seed=99)
    is_positive = (frame.label == "malignant").to_numpy()
    referral_rates = []
    for seed in range(6):
        model = fit_model(400, seed, head="checklist", sensitivity=0.85, folds=folds)
        frames = [model.predict(frame, features, readings=intervene).to_frame() for intervene in (False, True)]
        referral_rates.append(
            [(records.refer[is_positive].mean(), records.refer[~is_positive].mean()) for records in frames]
        )
    sensitivities, false_positive_rates = np.mean(referral_rates, axis=0).T
    assert sensitivities.min() >= 0.83 and false_positive_rates.max() < 0.7


def test_threshold_is_the_highest_integer_that_calibration_allows():
    frame, features = make_clinic_table()
    frame["split"] = ["train"] * 600 + ["val"] * 300
    model = cc.ConceptBottleneck(head="checklist", positive="malignant", sensitivity=0.9).fit(frame, features)
    is_positive = (frame.split == "val") & (frame.label == "malignant")
    allowed_misses = int(0.1 * (is_positive.sum() + 1)) - 1
    totals = [
        np.sort(model.predict(frame, features, readings=intervene).to_frame().points[is_positive])
        for intervene in (False, True)
    ]
    assert model.rules()["malignant"].checklist.threshold == min(
        np.floor(sorted_totals[allowed_misses]) for sorted_totals in totals
    )


def test_supplied_checklist_is_used_as_is_and_stored_in_the_model(tmp_path):
    path = write_checklist_file(tmp_path, PUBLISHED_CHECKLIST)
    fit_model(checklist=path).save(tmp_path / "m")
    path.unlink()
    model = cc.load(tmp_path / "m")
    assert str(tmp_path) not in (tmp_path / "m/model.json").read_text()
    frame, features = make_clinic_table(300, seed=1)
    frame["_age"] = frame["_age"].fillna(57)
    expected_points = 2 * (frame.sign == "yes") + (frame.texture == "yes") - (frame["shape"] == "oval")
    expected_points += 2 * (frame["_age"] > 57) + (frame["_site"] == "face")
    assert [case.points for case in model.predict(frame, features, readings=True)] == expected_points.tolist()
    for variant, intervene in itertools.product(
        (model, model.calibrate(*make_clinic_table(400, seed=2))), (False, True)
    ):
        cases = variant.predict(frame, features, readings=intervene)
        assert all(case.refer == (case.points >= 3 or case.abstain) for case in cases)
    for text in (str(model.rules()), str(CaseReport(cases[0])), (tmp_path / "m/report.html").read_text()):
        assert "no sensitivity is promised" in text
    assert model.evaluation["target_sensitivity"] is None
    for variant in (
        fit_model(checklist=write_checklist_file(tmp_path, PUBLISHED_CHECKLIST), sensitivity=0.95),
        model.calibrate(sensitivity=0.95),
    ):
        assert variant.rules()["malignant"].checklist.threshold < 3 and "at least 9" in str(variant.rules())


@pytest.mark.parametrize("folds", [None, 3])
def test_exported_checklist_reproduces_points_and_referrals(tmp_path, folds):
    model = fit_model(500, head="checklist", folds=folds)
    model.rules(checklist=tmp_path / "c.toml")
    refitted_model = fit_model(500, checklist=tmp_path / "c.toml", folds=folds)
    for intervene in (False, True):
        first, second = (
            variant.predict(*make_clinic_table(300, seed=1), readings=intervene).to_frame()
            for variant in (model, refitted_model)
        )
        assert first[["points", "refer", "risk"]].equals(second[["points", "refer", "risk"]])


def test_cross_validation_counts_cases_that_reach_a_supplied_threshold(tmp_path):
    frame, features = make_clinic_table(300)
    table = cc.read_table(frame.assign(split="train"), given="age")
    path = write_checklist_file(tmp_path, 'threshold = 1\n[points]\n"age over 60" = 1')
    model = cc.ConceptBottleneck(checklist=path, positive="malignant", folds=3).fit(table, features)
    ages = frame["_age"][frame.label == "malignant"]
    assert f"{(ages > 60).sum()} of {len(ages)} calibration images" in str(model.rules())


@pytest.mark.full
def test_points_over_http(image_model, backbone, tmp_path):
    from support.server import create_client

    model = cc.ConceptBottleneck(backbone=backbone, head="checklist", positive="melanoma-like").fit(image_model.table)
    client = create_client(model, image_model.images[:2], tmp_path / "store")
    case = model.predict(image_model.images[0])[0]
    record = client.post("/api/predict", files={"file": ("a.jpg", image_model.images[0].read_bytes())}).json()
    edits = dict.fromkeys(("streaks", "blue_veil", "ragged_border", "dark_dots"), "yes") | {"colour": "pink"}
    corrected = client.post("/api/correct", json={"case": record, "edits": edits}).json()
    assert (record["points"], corrected["points"]) == (case.points, round(case.correct(edits).points))


def test_negated_items_and_special_characters_round_trip(tmp_path):
    frame, features = make_clinic_table(300)
    name = 'a.b "c" = 色\\'
    frame = frame.rename(columns={"sign": name})
    items = {f"{name}=no": -2, "shape is not oval": 1, "age 40 or under": -1, "site is not arm": 1}
    path = write_checklist_file(
        tmp_path, "[points]\n" + "".join(f"{format_toml_key(item)} = {points}\n" for item, points in items.items())
    )
    model = cc.ConceptBottleneck(checklist=path, positive="malignant").fit(
        cc.read_table(frame, given="age,site"), features
    )
    model.rules(checklist=tmp_path / "written.toml")
    assert tomllib.loads((tmp_path / "written.toml").read_text(encoding="utf-8"))["points"] == items
    assert (
        model.predict(frame[:1], features[:1])[0]
        .correct({name: "no", "shape": "round", "age": 40, "site": "arm"})
        .points
        == -2
    )


def test_multiclass_checklist_separates_positive_classes_from_the_rest():
    frame, features = make_synthetic_table()
    model = cc.ConceptBottleneck(head="checklist", positive="melanoma,keratosis").fit(frame, features)
    card = model.rules()["nevus"].checklist
    assert "only tells keratosis, melanoma from the rest" in str(model.rules())
    assert model.evaluate(*make_synthetic_table(1000, seed=1))["coverage"] > 0.92
    for case in model.predict(frame[:20], features[:20], readings=True):
        assert card.risks.get(case.points, case.risk) == pytest.approx(case.risk)
        assert sum(case.explain().parts.values()) == pytest.approx(case.distances[case.nearest])
        assert sum(entry.amount for entry in case.explain().build_contribution_table().contributions) == case.points
        assert case.correct(case.counterfactual("nevus").edits).nearest == "nevus"
    with pytest.raises(cc.InputError, match="fit a new model"):
        model.calibrate(*make_synthetic_table(200, seed=1), positive="nevus")


def test_checklist_with_inverted_points_warns(tmp_path):
    model = fit_model(300, checklist=write_checklist_file(tmp_path, '[points]\n"age over 55" = -2'))
    assert "more points do not mean more risk" in str(model.rules())


def test_cli_fits_exports_predicts_and_explains_a_checklist(cli, tmp_path):
    frame, features = make_clinic_table(400)
    frame.to_csv(table := tmp_path / "cases.csv", index=False)
    np.save(tmp_path / "f.npy", features)
    inputs = (table, "--features", tmp_path / "f.npy")
    model = tmp_path / "m"
    assert "add --positive" in cli("fit", *inputs, "--head", "checklist", "--out", model, status=2).err
    cli("fit", *inputs, "--head", "checklist", "--positive", "malignant", "--out", model)
    assert "Checklist for malignant" in cli("rules", model, "--checklist", tmp_path / "c.toml").out
    card = json.loads(cli("rules", model, "--json").out)["malignant"]["checklist"]
    assert tomllib.loads((tmp_path / "c.toml").read_text())["threshold"] == card["threshold"]
    (tmp_path / "c.toml").write_text("edited")
    assert "may contain manual edits" in cli("rules", model, "--checklist", tmp_path / "c.toml", status=2).err
    points = [json.loads(line)["points"] for line in cli("predict", model, *inputs).out.splitlines()]
    for suffix in ("csv", "parquet"):
        cli("predict", model, *inputs, "--out", tmp_path / f"p.{suffix}")
    assert [float(row["points"]) for row in read_rows(tmp_path / "p.csv")] == points
    assert pd.read_parquet(tmp_path / "p.parquet").points.tolist() == points
    output = cli("explain", model, *inputs[1:], "--row", 0, "--out", tmp_path / "c.html").out
    assert output.startswith(("row 0: Refer: ", "row 0: Not referred: "))
    for text in (output, (tmp_path / "c.html").read_text(), (model / "report.html").read_text()):
        assert "Checklist for malignant" in text and "Distance to" not in text


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Blue veil: present", ItemCondition(0)),
        ("no blue_veil", ItemCondition(0, is_affirmed=False)),
        ("streaks = Irregular", ItemCondition(2)),
        ("redness", ItemCondition(3)),
        ("Age > 60", ItemCondition(None, 0, 60)),
        ("_age over 1,5", ItemCondition(None, 0, 1.5)),
        ("age <= 60", ItemCondition(None, 0, 60, is_affirmed=False)),
        ("sex is male", ItemCondition(None, 1, 1)),
        ("itch", ItemCondition(None, 2, 1)),
    ],
)
def test_item_name_variants_are_parsed(tmp_path, name, expected):
    path = write_checklist_file(
        tmp_path, f'\ufeff[Points]\r\n"{name}" = "+2"\r\n"streaks=absent" = 0\r\nthreshold = 2.0'
    )
    assert read_checklist(path, SCHEMA, COVARIATES) == ({expected: 2}, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[points]\nblue_vail = 1", "did you mean 'blue_veil'"),
        ("[points]\nstreaks = 1", "write 'streaks=absent', 'streaks=irregular'"),
        ('[points]\n"age >= 60" = 1', "write over 59"),
        ('[points]\n"size over 6" = 1', "given="),
        ("[points]\nstreaks=irregular = 1", "straight quotes"),
        ("[points]\nstreaks.irregular = 1", "one name in quotes"),
        ("[points]\nitch = 1.5", "an integer"),
        ("[points]\nitch = true", "an integer"),
        ("[points]\nitch = nan", "an integer"),
        ("[points]\nitch = 100000", "must lie between"),
        ('[points]\nitch = 1\n"itch=yes" = 2', "duplicates an earlier item"),
        ("threshold = 2.5\n[points]\nitch = 1", "threshold must be an integer"),
        ("treshold = 2\n[points]\nitch = 1", "out of place"),
        ("[points]\nitch = 0", "no item has nonzero points"),
        ("", "needs one .points. line"),
    ],
)
def test_invalid_checklist_file_is_rejected_with_its_cause(tmp_path, text, message):
    with pytest.raises(cc.InputError, match=f"score.toml.*{message}"):
        read_checklist(write_checklist_file(tmp_path, text), SCHEMA, COVARIATES)


def test_unreachable_threshold_is_rejected(tmp_path):
    with pytest.raises(cc.InputError, match="maximum total is 2 points"):
        fit_model(
            200,
            checklist=write_checklist_file(tmp_path, 'threshold = 3\n[points]\n"shape=oval" = 2\n"shape=round" = 2'),
        )
