"""`--case`: one answer for all the images of a case."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from support.cases import make_case_table
from support.helpers import read_rows

import clearcbm as cc
from clearcbm.data.bags import PADDING
from clearcbm.data.images.bags import MAX_CASE_IMAGES
from clearcbm.models.concepts import compute_score_logits
from clearcbm.models.pooling import BagPooler, MeanPooler
from clearcbm.utils.errors import InputError


def read_cases(frame, features, **keywords):
    return cc.read_table(frame, case="study", features=features, **keywords)


def list_outputs(cases):
    return {case.case: (case.concepts, case.distances, case.label_set, case.outlier_p) for case in cases}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cases")
    frame, features = make_case_table(500)
    model = cc.ConceptBottleneck(positive="sick", concept_training="supervised").fit(read_cases(frame, features))
    model.save(directory / "model")
    return SimpleNamespace(frame=frame, features=features, model=cc.load(directory / "model"), directory=directory)


@pytest.fixture(scope="module")
def image_study(tmp_path_factory, image_model, backbone):
    """The demo's images, as cases of up to three images of one class."""
    directory = tmp_path_factory.mktemp("image_cases")
    frame = pd.read_csv(image_model.table).drop(columns=["split", "group"], errors="ignore")
    frame["image"] = [str(image_model.table.parent / name) for name in frame.image]
    frame["study"] = frame.label + (frame.groupby("label").cumcount() // 3).astype(str)
    frame.loc[frame.study.duplicated(), frame.columns.difference(["image", "study"])] = None
    frame.to_csv(table := directory / "cases.csv", index=False)
    model = cc.ConceptBottleneck(backbone=backbone, confidence=0.8).fit(cc.read_table(table, case="study"))
    model.save(directory / "model")
    images = frame.image[frame.study == frame.study[0]].tolist()
    return SimpleNamespace(frame=frame, table=table, model=model, directory=directory / "model", images=images)


@pytest.mark.parametrize("pooler", [MeanPooler(), BagPooler()])
@given(arrays(np.float32, st.tuples(st.integers(1, 5), st.just(3)), elements=st.integers(-3, 3)))
def test_pooling_ignores_padding_and_equals_its_attribution(pooler, embeddings):
    slots = np.zeros(len(embeddings), dtype=int)
    padded = np.vstack([np.full((1, 3), 99, np.float32), embeddings])
    pooled = pooler.pool_features(padded[None], np.append(PADDING, slots)[None])[0]
    weights = pooler.attribute_to_instances(embeddings, slots)
    assert (weights * embeddings[:, None]).sum(axis=0).ravel() == pytest.approx(pooled, abs=1e-5)


def test_prediction_is_bitwise_independent_of_image_order_and_repeats(study):
    frame, features = make_case_table(60, seed=1)
    order = np.random.default_rng(0).permutation([*range(len(frame)), *range(0, len(frame), 3)])
    cases = study.model.predict(frame.iloc[order], features[order])
    assert list_outputs(cases) == list_outputs(study.model.predict(frame, features))
    assert [case.case for case in cases] == frame.study.iloc[order].unique().tolist()
    is_first = (frame.study == cases[0].case).to_numpy()
    assert cases[0].to_dict()["images"] == frame.image.iloc[order[is_first[order]]].tolist()
    assert study.model.predict_case(features=features[is_first]).distances == cases[0].distances


def test_case_cells_may_be_repeated_filled_once_or_on_a_row_without_an_image():
    frame, features = make_case_table(120)
    case_columns = ["label", "mass", "fluid", "_age"]
    filled_once = frame.copy()
    filled_once.loc[frame.study.duplicated(keep="last"), case_columns] = None
    header_rows = frame.drop_duplicates("study")[["study", *case_columns]]
    redcap = pd.concat([header_rows, frame[["study", "image"]]])
    redcap["redcap_repeat_instance"] = redcap.groupby("study").cumcount().replace(0, None)
    padded_features = np.vstack([np.full((len(header_rows), features.shape[1]), np.nan), features]).astype(np.float32)
    variants = [(frame, features), (filled_once, features), (redcap, features), (redcap, padded_features)]
    models = [cc.ConceptBottleneck().fit(read_cases(*variant, given="_age")) for variant in variants]
    expected, *others = (list_outputs(model.predict(*variant)) for model, variant in zip(models, variants, strict=True))
    assert len(expected) == 120 and all(outputs == expected for outputs in others)


@pytest.mark.parametrize("column", ["label", "mass", "split", "group", "_age"])
def test_conflicting_cells_are_refused_by_row(column):
    frame = pd.DataFrame({"study": list("aabb"), "image": list("1234"), "label": list("xxyy"), "_age": [7, 7, 9, 9]})
    frame = frame.assign(mass=["yes", "yes", "no", "no"], split=["train", "train", "val", "val"], group=list("ppqq"))
    frame.loc[1, column] = frame.loc[2, column]
    with pytest.raises(InputError, match=f"'{column}' conflicts within the case 'a': .* in row 2, .* in row 3"):
        cc.read_table(frame, case="study", given="_age", concepts="mass")


def test_conflicts_are_refused_in_a_multilabel_table_and_in_a_form_status():
    frame = pd.DataFrame({"study": list("aabb"), "image": list("1234"), "label": ["x|y", None, "y", None]})
    frame = frame.assign(mass=["yes", "no", "no", "no"], fluid=["yes", None, "no", None], form_complete=[2, 0, 2, 2])
    with pytest.raises(InputError, match="'mass' conflicts"):
        cc.read_table(frame, case="study", task="multilabel", concepts="mass")
    with pytest.raises(InputError, match="'form_complete' conflicts"):
        _ = cc.read_table(frame, case="study", label="fluid", concepts="label", unannotated="form_complete=0").codes


def test_redcap_table_gets_the_options_that_read_it(tmp_path):
    frame, _ = make_case_table(30)
    case_rows = frame.drop_duplicates("study")[["study", "label", "mass"]]
    redcap = pd.concat([case_rows, frame[["study", "image"]]]).rename(columns={"study": "record_id"})
    for options in ({}, {"group": "record_id"}):
        with pytest.raises(InputError, match=r"labels are on rows with no image .* pass case='record_id'"):
            cc.read_table(redcap, **options)
    redcap.to_csv(table := tmp_path / "cases.csv", index=False, na_rep="NA")  # as R writes it
    with pytest.raises(InputError, match="If 'NA' means missing, pass unknown="):
        cc.read_table(table, case="record_id")
    assert cc.read_table(table, case="record_id", unknown="NA").images.flatten().names == tuple(frame.image)


@pytest.mark.parametrize(("case_id", "message"), [("1.23457E+11", "rounded"), ("NA", "would be one case")])
def test_predict_refuses_ids_that_merge_patients(study, case_id, message):
    frame, features = make_case_table(5, seed=1)
    with pytest.raises(InputError, match=message):
        study.model.predict(frame.replace({"S1-0": case_id, "S1-1": case_id}), features)


def test_invalid_cases_are_refused(study, feature_model):
    frame, features = study.frame, study.features
    with pytest.raises(InputError, match="row 4: column 'study' is empty"):
        read_cases(frame.assign(study=frame.study.mask(frame.index == 2)), features)
    with pytest.raises(InputError, match="case column 'study' holds both"):
        read_cases(frame.assign(study=frame.study.replace("S0-1", "s0_00")), features)
    with pytest.raises(InputError, match=f"over the limit of {MAX_CASE_IMAGES:,}"):
        cc.read_table(frame.assign(study="a"), case="study")
    with pytest.raises(InputError, match="'_shows_mass' conflicts"):
        study.model.evaluate(frame, features, by="_shows_mass")
    with pytest.raises(InputError, match="no column 'study'"):
        study.model.predict(frame.drop(columns="study"), features)
    with pytest.raises(InputError, match="read as single images"):
        study.model.calibrate(cc.read_table(frame, group="study", features=features))
    with pytest.raises(InputError, match="one 2-D image for each case"):
        feature_model.model.predict(feature_model.table, feature_model.features, case="label")


def test_contributions_add_up_and_name_the_image_that_shows_a_finding(study):
    frame, features = make_case_table(200, seed=2)
    cases = study.model.predict(frame, features)
    witnesses = set(frame.image[frame._shows_mass])
    is_found = [
        case.images[case.find_top_instance("mass")] in witnesses for case in cases if witnesses & {*case.images}
    ]
    assert np.mean(is_found) > 0.9
    schema = study.model.calibrated_model.schema
    logits = compute_score_logits(np.array([case.scores for case in cases]), schema)[:, schema.get_index("mass")]
    intercepts = logits - [case.image_contributions()["mass"].sum() for case in cases]
    assert np.ptp(intercepts[np.abs(logits) < 9]) < 1e-3  # larger logits are clipped


def test_an_unfamiliar_image_is_named_and_false_alarms_are_rare(study):
    frame, features = make_case_table(400, seed=3)
    assert np.mean([case.abstain for case in study.model.predict(frame, features)]) < 0.04
    is_foreign = ~frame.study.duplicated().to_numpy()
    features[is_foreign, ::2] *= -1
    cases = study.model.predict(frame, features)
    assert all(case.abstain and case.refer and case.images[0] in case.unfamiliar_images for case in cases)
    assert np.mean([len(case.to_dict()["unfamiliar_images"]) > 1 for case in cases]) < 0.04


@pytest.mark.parametrize("folds", [None, 3])
def test_coverage_and_sensitivity_hold_for_cases(folds):
    test_frame, test_features = make_case_table(1000, seed=99, has_count_shortcut=True, finding_size=2)
    results = []
    for seed in range(5):
        frame, features = make_case_table(500, seed, has_count_shortcut=True, finding_size=2)
        model = cc.ConceptBottleneck(positive="sick", confidence=0.9, sensitivity=0.9, folds=folds, seed=seed)
        cases = model.fit(read_cases(frame, features)).predict(test_frame, test_features)
        pairs = list(zip(cases, test_frame.drop_duplicates("study").label, strict=True))
        coverage = np.mean([label in case.label_set for case, label in pairs])
        results.append([coverage, np.mean([case.refer for case, label in pairs if label == "sick"])])
    assert (np.mean(results, axis=0) > 0.88).all() and np.min(results) > 0.79


def test_the_image_count_is_reported_only_where_it_is_a_shortcut(study):
    assert not study.model.evaluation["image_count_baseline"]["is_shortcut"]
    assert "shortcut" not in str(study.model.evaluation) and "held-out cases" in str(study.model.evaluation)
    frame, features = make_case_table(600, has_count_shortcut=True)
    evaluation = cc.ConceptBottleneck().fit(read_cases(frame, features)).evaluation
    assert evaluation["image_count_baseline"]["auroc"] > 0.7 and "cases of sick have more" in str(evaluation)


def test_cases_that_share_an_image_stay_in_one_split(study, caplog):
    frame, features = make_case_table(200, seed=4)
    last_rows = frame.index[frame.study.duplicated() & ~frame.study.duplicated(keep="last")]
    frame["split"] = np.where(frame.index <= last_rows[70], "train", "test")
    test_count = frame.study[frame.split == "test"].nunique()
    features[last_rows[-1]] = features[last_rows[0]]
    features[last_rows[20:-20]] = 3  # a title screen, which links no cases
    model = cc.ConceptBottleneck().fit(read_cases(frame, features))
    assert model.evaluation["rows"] == model.evaluate(frame, features)["rows"] == test_count - 1
    assert "1 case in val or test, with a duplicate" in caplog.text

    new_frame, new_features = make_case_table(60, seed=5)
    trained_case = next(case for case in study.model.predict(study.frame, study.features) if len(case.images) > 2)
    new_features[5] = study.features[study.frame.image == trained_case.images[-1]]
    assert study.model.evaluate(new_frame, new_features)["left_out"]["seen"] == 1


@pytest.mark.parametrize("is_filled_once", [False, True])
def test_a_group_with_one_label_gets_a_hint(study, caplog, is_filled_once):
    frame = study.frame.assign(label=study.frame.label.mask(study.frame.study.duplicated() & is_filled_once))
    cc.ConceptBottleneck().fit(cc.read_table(frame, group="study", features=study.features))
    assert caplog.text.count("decides for each image. For one answer per group, pass case='study'") == 1
    caplog.clear()
    cc.ConceptBottleneck().fit(read_cases(study.frame, study.features, group="study"))
    assert "decides for each image" not in caplog.text


def test_commands_count_cases(study, cli, tmp_path):
    frame, features = make_case_table(150, seed=6)
    frame.to_csv(table := tmp_path / "cases.csv", index=False)
    np.save(tmp_path / "features.npy", features)
    inputs = (table, "--features", tmp_path / "features.npy")
    output = cli("check", *inputs, "--case", "study", "--write-codebook", tmp_path / "codebook.toml").out
    assert "150 cases" in output and f"{len(frame)} images: 1 to 4 for each case" in output
    arguments = ("--codebook", tmp_path / "codebook.toml", "--folds", 3, "--predictions", tmp_path / "held-out.csv")
    assert "150 labelled cases" in cli("fit", *inputs, *arguments, "--residual", "--out", tmp_path / "model").out
    assert [row["case"] for row in read_rows(tmp_path / "held-out.csv")] == frame.study.unique().tolist()
    model_directory = study.directory / "model"
    assert json.loads(cli("evaluate", model_directory, *inputs, "--json").out)["rows"] == 150
    assert "Calibrated on 150 cases" in cli("calibrate", model_directory, *inputs, "--out", tmp_path / "site").out
    cli("predict", model_directory, *inputs, "--keep", "_age", "--out", tmp_path / "records.parquet")
    assert pd.read_parquet(tmp_path / "records.parquet").images.str.count(".png").sum() == len(frame)
    report = json.loads(cli("explain", tmp_path / "model", *inputs, "--id", "S6-7", "--json").out)
    assert report["case"]["case"] == "S6-7" and set(report["top_images"].values()) <= set(report["case"]["images"])
    assert "--id" in cli("explain", model_directory, *inputs, status=2).err
    frame.assign(study=frame.study.mask(frame.study.duplicated())).to_csv(sparse := tmp_path / "ids.csv", index=False)
    assert len(cli("predict", model_directory, sparse, *inputs[1:], "--fill-down", "study").out.splitlines()) == 150
    cli("study", "heads", *inputs, "--case", "study", "--repeats", 1, "--out", tmp_path / "study")


def test_images_of_one_case_are_predicted_and_explained(image_study, cli, tmp_path, caplog):
    model, images = image_study.model, image_study.images
    cases = model.predict(image_study.table)
    assert model.predict_case([Image.open(path) for path in images]).concepts == pytest.approx(
        cases[0].concepts, abs=0.1
    )
    assert model.predict([images[::-1]])[0].distances == cases[0].distances
    assert list_outputs(model.predict(image_study.table, model.embed(image_study.table))) == list_outputs(cases)
    name = model.calibrated_model.schema.score_names[0]
    top_map = cases[0].heat_maps(instance=cases[0].find_top_instance(name))[name]
    assert np.array_equal(cases[0].heat_maps()[name], top_map)
    output = cli("explain", image_study.directory, *images, "--heat", name, "--out", tmp_path / "case.html").out
    page = (tmp_path / "case.html").read_text()
    assert output.startswith("3 images: ") and page.count('alt="image ') == 3 and page.count('alt="Heat map') == 1
    assert len(model.predict(images)) == 3 and "taken as a whole case" in caplog.text


def test_an_unreadable_image_fails_its_case_unless_it_is_skipped(image_study, backbone):
    frame = pd.concat([image_study.frame, pd.DataFrame({"study": image_study.frame.study[:1], "image": "absent.png"})])
    first_case, second_case = image_study.model.predict(frame)[:2]
    assert "absent.png" in first_case.error and first_case.abstain and second_case.error is None
    model = cc.ConceptBottleneck(backbone=backbone, confidence=0.8)
    with pytest.raises(InputError, match=f"row {len(frame) + 1}: absent.png"):
        model.fit(cc.read_table(frame, case="study"))
    case = model.set_params(skip_unreadable=True).fit(cc.read_table(frame, case="study")).predict(frame)[0]
    assert case.skipped_images == ["absent.png"] and model.unreadable_count == 1
    assert case.distances == image_study.model.predict_case(image_study.images).distances


def test_each_image_has_its_own_region(image_study, backbone):
    size = Image.open(image_study.images[0]).width
    frame = image_study.frame.assign(
        box=[
            f"{size // 2 - 9 - index % 7} {size // 2 - 9} {size // 2 + 9} {size // 2 + 9}"
            for index in range(len(image_study.frame))
        ]
    )
    model = cc.ConceptBottleneck(backbone=backbone, confidence=0.8).fit(
        cc.read_table(frame, case="study", region="box")
    )
    boxes = frame.box[frame.study == frame.study[0]].tolist()
    case = model.predict_case(image_study.images, region=boxes)
    assert case.distances == model.predict_case(frame, case_id=frame.study[0]).distances
    assert case.distances != model.predict_case(image_study.images, region=boxes[::-1]).distances
    assert case.heat_maps()


@pytest.mark.full
def test_onnx_takes_padded_cases(study, tmp_path):
    import onnxruntime

    frame, features = make_case_table(40, seed=7)
    features[0, ::2] *= -1
    cases = study.model.predict(frame, features)
    positions = (pd.factorize(frame.study)[0], 5 - frame.groupby("study").cumcount())
    padded, mask = np.full((40, 6, features.shape[1]), np.nan, np.float32), np.zeros((40, 6), bool)
    padded[positions], mask[positions] = features, True
    study.model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    risk, abstain = session.run(["risk", "abstain"], {"features": padded, "mask": mask})
    assert risk == pytest.approx([case.risk for case in cases], abs=1e-4)
    assert abstain.tolist() == [case.abstain for case in cases] and abstain[0]
