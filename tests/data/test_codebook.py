"""A codebook maps a study's own table onto classes and concepts, in every command. All data is synthetic."""

import json
import re
import tomllib
from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.helpers import REPOSITORY, make_synthetic_table, read_rows, run_python

import clearcbm as cc
from clearcbm import InputError, read_table
from clearcbm.data.codebook import Codebook, read_codebook
from clearcbm.data.encoding import read_covariates
from clearcbm.data.inputs import InputSpec, expand_inputs
from clearcbm.data.tables.codebook_draft import draft_codebook
from clearcbm.data.tables.reading import resolve_codebook
from clearcbm.server.app import create_app
from clearcbm.server.case_payload import build_case_payload
from clearcbm.server.event_store import RequestContext
from clearcbm.server.export import Export
from clearcbm.server.queue import ReviewQueue

DESCRIPTION = "Radial <b>lines</b> at the edge"
CODEBOOK = f"""
image = "images/{{id}}.jpg"
label = "Diagnosis"
group = "patient"
region = "masks/{{id}}.png"
given = ["age"]
unknown = ["not available"]

[classes]
melanoma = ["melanoma*"]
keratosis = ["SK"]
other = ["*"]

[concepts.streaks]
values = ["absent", "regular", "irregular", "starburst"]
about = "{DESCRIPTION}"

[concepts.veil]
values = {{ yes = ["P"], no = ["A"] }}

[concepts.scale]
column = "Surface"
contains = "scale"

[concepts.dots]
column = "Surface"
contains = "dots"

[concepts.hair]
range = [1, 5]
"""
SITE_CODEBOOK = """
image = "file"
label = ["MM", "NV"]

[classes]
melanoma = ["MM"]
other = ["NV"]

[concepts.veil]
column = "Schleier"
values = { yes = ["ja"], no = ["nein"] }

[concepts.hair]
range = [0, 100]
"""


def make_study_table(row_count=300, seed=0):
    """Return a synthetic table with study-specific names and codes, its features, and the reference table."""
    frame, features = make_synthetic_table(row_count, seed)
    diagnoses = {"melanoma": "Melanoma (in situ)", "keratosis": "sk", "nevus": "blue nevus"}
    surface = np.where(frame.scale == "yes", "scale", "microscale") + np.where(frame.dots == "yes", "&dots", "&no dots")
    table = pd.DataFrame(
        {
            "id": [f"SECRET-{seed}-{row}" for row in range(row_count)],
            "patient": [f"PRIVATE-{seed}-{row // 2}" for row in range(row_count)],
            "age": 30 + np.arange(row_count) % 40,
            "sex": ["M", "F"] * (row_count // 2),
            "Diagnosis": frame.label.map(diagnoses),
            "streaks": frame.streaks.mask(np.arange(row_count) % 10 == 0, "not available"),
            "veil": frame.veil.map({"yes": "P", "no": "A"}),
            "Surface": surface,
            "hair": np.where(frame.hair == "yes", 4, 2),
        }
    )
    return table, features, frame


def write_study_files(directory, name, table, features, codebook):
    table.to_csv(directory / f"{name}.csv", index=False)
    np.save(directory / f"{name}.npy", features)
    (directory / f"{name}.toml").write_text(codebook, encoding="utf-8")
    return SimpleNamespace(
        table=directory / f"{name}.csv", features=directory / f"{name}.npy", codebook=directory / f"{name}.toml"
    )


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    table, features, reference = make_study_table()
    files = write_study_files(directory, "release", table, features, CODEBOOK)
    dataset = read_table(files.table, codebook=files.codebook, features=files.features)
    cc.ConceptBottleneck().fit(dataset).save(directory / "model")
    return SimpleNamespace(
        **vars(files),
        dataset=dataset,
        reference=reference,
        model_directory=directory / "model",
        model=cc.load(directory / "model"),
    )


def test_codebook_gives_the_reference_concepts(study):
    dataset = read_table(study.table, codebook=tomllib.loads(CODEBOOK))
    assert (dataset.images.names[1], dataset.images.region_cells[1]) == (
        "images/SECRET-0-1.jpg",
        "masks/SECRET-0-1.png",
    )
    assert dataset.label.cells() == study.reference.label.replace("nevus", "other").tolist()
    assert dataset.schema.names == ("streaks", "veil", "scale", "dots", "hair")
    assert dataset.schema.concepts[0].values == ("absent", "regular", "irregular", "starburst")
    assert dataset.column("streaks").cells() == study.reference.streaks.mask(np.arange(300) % 10 == 0, "").tolist()
    assert (dataset.annotations[:, 4:7] == (study.reference[["veil", "scale", "dots"]] == "yes")).all(axis=None)
    assert dataset.annotations[:, 7].tolist() == np.where(study.reference.hair == "yes", 0.75, 0.25).tolist()
    assert (len(dataset.groups.values), dataset.column_mapping.covariates) == (150, ("age",))


def test_option_overrides_its_codebook_key(study):
    dataset = read_table(
        study.table, codebook=study.codebook, image="id", given="sex", concepts="dots,veil", ignore="patient"
    )
    assert (dataset.images.names[0], dataset.column_mapping.covariates, dataset.schema.names) == (
        "SECRET-0-0",
        ("sex",),
        ("dots", "veil"),
    )
    assert dataset.groups is None
    assert read_table(study.table, codebook=study.codebook, ignore="Surface").schema.names == (
        "streaks",
        "veil",
        "hair",
    )


def test_first_match_has_priority_and_only_the_asterisk_is_a_wildcard():
    frame = pd.DataFrame(
        {"image": "a", "label": ["melanoma", "melanosis", "[b]?", "bx", "other"], "veil": list("10110")}
    )
    classes = {"first": ["mel*"], "second": ["melanosis", "[b]?"]}
    assert read_table(frame, codebook={"classes": classes}).label.cells() == ["first", "first", "second", "bx", "other"]


def test_model_stores_its_codebook_but_no_path_or_id(study):
    table, features, _ = make_study_table(100, seed=1)
    evaluation = study.model.evaluate(table, features)
    assert (evaluation["rows"], set(evaluation["concepts"])) == (100, set(study.dataset.schema.names))
    assert study.model.predict(table, features)[3].image == "images/SECRET-1-3.jpg"
    assert study.model.calibrated_model.column_mapping.concepts == study.dataset.column_mapping.concepts
    stored_bytes = b"".join(path.read_bytes() for path in study.model_directory.iterdir())
    assert [word for word in (b"SECRET", b"PRIVATE", str(study.table.parent).encode()) if word in stored_bytes] == []


def test_declared_value_without_rows_is_valid(study):
    case = study.model.predict(study.table, study.features)[0]
    assert case.concepts["streaks=starburst"] < 0.05
    assert case.correct({"streaks": "starburst"}).concepts["streaks=starburst"] == 1


def test_site_codebook_maps_its_table_to_the_model_schema(cli, study, tmp_path):
    model_table, features, reference = make_study_table(200, seed=2)
    mask = (reference.label != "keratosis").to_numpy()
    site_table = pd.DataFrame(
        {
            "file": reference.image,
            "MM": (reference.label == "melanoma") * 1,
            "NV": (reference.label == "nevus") * 1,
            "age": model_table.age,
            "Schleier": reference.veil.map({"yes": "ja", "no": "nein"}),
            "hair": (model_table.hair - 1) * 25,
            "streaks": "their own words",
        }
    )
    site = write_study_files(tmp_path, "site", site_table[mask], features[mask], SITE_CODEBOOK)
    inputs = (site.table, "--features", site.features, "--codebook", site.codebook)
    metrics = json.loads(cli("evaluate", study.model_directory, *inputs, "--json").out)
    expected = study.model.evaluate(model_table[mask].drop(columns="patient"), features[mask])  # the site has no groups
    assert metrics["top1"] == expected["top1"]
    annotated = {name: concept for name, concept in metrics["concepts"].items() if concept["rows"]}
    assert annotated == {name: expected["concepts"][name] for name in ("veil", "hair")}
    assert (
        json.loads(cli("predict", study.model_directory, *inputs).out.splitlines()[0])["image"]
        == site_table.file[mask].iloc[0]
    )
    assert (
        f"Calibrated on {mask.sum()}" in cli("calibrate", study.model_directory, *inputs, "--out", tmp_path / "m").out
    )
    assert study.model.evaluate(site.table, site.features, codebook=site.codebook)["top1"] == expected["top1"]


def test_streamed_table_interventions_are_recoded_by_the_codebook(study):
    calibrated_model = study.model.calibrated_model
    inputs = list(
        expand_inputs(
            study.table,
            InputSpec(calibrated_model.column_mapping, needs_images=False, intervention_schema=calibrated_model.schema),
        )
    )
    np.testing.assert_array_equal([case_input.interventions for case_input in inputs], study.dataset.annotations)


def test_unmapped_site_values_are_rejected(study):
    table, features, _ = make_study_table(100, seed=3)
    with pytest.raises(InputError, match=r"the model has no class 'MM'.*\[classes\]"):
        study.model.evaluate(table.assign(dx="MM"), features, codebook={"label": "dx"})
    with pytest.raises(InputError, match=r"holds '1' in rows 2, 3.*concepts\.veil\.values"):
        study.model.evaluate(table.assign(veil=1), features)
    assert len(study.model.calibrate(table.assign(veil=1), features).calibrated_model.decision_rule.rows) == 100


def test_description_is_shown_as_text_in_report_suggestions_and_api(cli, study, tmp_path):
    assert "Radial &lt;b&gt;lines&lt;/b&gt; at the edge" in (study.model_directory / "report.html").read_text()
    assert (
        f"streaks: {DESCRIPTION}"
        in cli("suggest", study.model_directory, study.table, "--features", study.features).out
    )
    with TestClient(create_app(ReviewQueue(study.model, [], tmp_path), None), base_url="http://127.0.0.1") as client:
        assert client.get("/api/model").json()["concepts"][0]["about"] == DESCRIPTION


def test_explain_describes_the_concept_that_it_recommends_checking(cli, feature_model, tmp_path):
    codebook = {
        "concepts": {name: {"about": f"All about {name}"} for name in feature_model.model.calibrated_model.schema.names}
    }
    cc.ConceptBottleneck().fit(read_table(feature_model.table, codebook=codebook), feature_model.features_path).save(
        tmp_path / "m"
    )
    output = cli("explain", tmp_path / "m", "--features", feature_model.features_path, "--row", 0).out
    assert re.search(r"Most worth checking: (\w+) \(All about \1\)", output)


def test_review_export_fits_with_and_without_the_codebook(cli, study, tmp_path):
    queue = ReviewQueue(study.model, [str(study.table)], tmp_path / "store", features=str(study.features))
    case_id = next(iter(queue.cases))
    queue.save_interventions(case_id, {"streaks": "starburst", "age": 99, "scale": "no", "dots": "yes", "veil": "yes"})
    queue.save_decision(case_id, "keratosis")
    for field in build_case_payload(queue, case_id, RequestContext())["fields"]:
        if field["kept"]:
            queue.confirm_replacement(case_id, field["name"], field["kept"], field["value"])
    (tmp_path / "export.csv").write_bytes(Export(queue).to_bytes())
    assert read_rows(tmp_path / "export.csv")[1]["_Diagnosis"] == make_study_table()[0].Diagnosis[1]
    exported = read_table(tmp_path / "export.csv", codebook=study.codebook, features=study.features)
    assert (exported.schema, exported.groups.cells()) == (study.dataset.schema, study.dataset.groups.cells())
    assert read_covariates(exported, exported.covariates)[:2, 0].tolist() == [99, 31]
    assert exported.label.cells() == ["keratosis", *study.dataset.label.cells()[1:]]
    assert exported.annotations[0, :7].tolist() == [0, 0, 0, 1, 1, 0, 1]
    np.testing.assert_array_equal(exported.annotations[1:], study.dataset.annotations[1:])
    assert read_table(tmp_path / "export.csv").schema.names == study.dataset.schema.names
    cli(
        "fit",
        tmp_path / "export.csv",
        "--features",
        study.features,
        "--codebook",
        study.codebook,
        "--out",
        tmp_path / "m",
    )
    assert cc.load(tmp_path / "m").evaluate(*make_study_table(100, seed=4)[:2], codebook=study.codebook)["rows"] == 100


def test_site_reviews_merge_into_the_training_table(cli, image_model, tmp_path):
    model_table = pd.read_csv(image_model.table, dtype=str)
    Image.open(image_model.images[0]).rotate(90).save(tmp_path / "new-7.png")
    pd.DataFrame({"n": [7], "Schleier": ["ja"], "sex": ["F"]}).to_csv(tmp_path / "site.csv", index=False)
    codebook = (
        'image = "new-{n}.png"\n[concepts.blue_veil]\ncolumn = "Schleier"\nvalues = { yes = ["ja"], no = ["nein"] }'
    )
    (tmp_path / "site.toml").write_text(codebook)
    queue_options = {"merge": image_model.table, "codebook": str(tmp_path / "site.toml")}
    queue = ReviewQueue(image_model.model, [str(tmp_path / "site.csv")], tmp_path / "store", **queue_options)
    queue.save_decision(next(iter(queue.cases)), image_model.model.classes[0])
    flags = ("--merge", image_model.table, "--codebook", tmp_path / "site.toml", "--store", tmp_path / "store")
    cli("review", image_model.directory, tmp_path / "site.csv", *flags, "--export", tmp_path / "export.csv")
    dataset = read_table(tmp_path / "export.csv")
    assert (dataset.schema, len(dataset)) == (image_model.model.calibrated_model.schema, len(model_table) + 1)
    assert (dataset.paths[-1], dataset.labels[-1], dataset.column("blue_veil").cells()[-1]) == (
        tmp_path / "new-7.png",
        0,
        "yes",
    )
    assert "ready to fit" in cli("check", tmp_path / "export.csv").out


def test_region_template_applies_to_fit_predict_and_export(image_model, backbone, tmp_path):
    frame = pd.read_csv(image_model.table, dtype=str).assign(left=np.arange(240) % 7, side=40)
    frame.to_csv(tmp_path / "cases.csv", index=False)
    codebook = {"region": "{left} 0 {side} {side}"}
    dataset = read_table(tmp_path / "cases.csv", codebook=codebook, root=image_model.table.parent)
    assert (dataset.images.region_cells[1], dataset.schema) == ("1 0 40 40", image_model.model.calibrated_model.schema)
    model = cc.ConceptBottleneck(backbone=backbone).fit(dataset)
    queue = ReviewQueue(model, [str(tmp_path / "cases.csv")], tmp_path / "store", root=str(image_model.table.parent))
    assert (
        list(queue.cases.values())[1].scores.tolist()
        == model.predict(dataset.paths[1], region=(1, 0, 40, 40))[0].scores.tolist()
    )
    queue.save_interventions(next(iter(queue.cases)), {"blue_veil": "yes"})
    (tmp_path / "export.csv").write_bytes(Export(queue).to_bytes())
    exported = read_table(tmp_path / "export.csv", codebook=codebook)
    assert (exported.images.region_cells, exported.column("blue_veil").cells()[0]) == (
        dataset.images.region_cells,
        "yes",
    )


def test_review_export_is_read_with_the_original_options(tmp_path):
    frame, features = make_synthetic_table(120)
    frame = frame.rename(columns={"label": "dx"}).assign(surface=["ulcer|crust", "crust", "none", "ulcer"] * 30)
    files = write_study_files(tmp_path, "cases", frame, features, "")
    flags = {"label": "dx", "concepts": "veil,surface", "features": files.features}
    model = cc.ConceptBottleneck().fit(read_table(files.table, **flags))
    queue = ReviewQueue(model, [str(files.table)], tmp_path / "store", features=str(files.features))
    case_id = next(iter(queue.cases))
    queue.save_interventions(case_id, {"surface: ulcer": "no"})
    queue.confirm_replacement(case_id, "surface: ulcer", ["yes"], "no")
    (tmp_path / "export.csv").write_bytes(Export(queue).to_bytes())
    dataset = read_table(tmp_path / "export.csv", **flags)
    assert (dataset.schema, dataset.codes[:2, 1:].tolist()) == (model.calibrated_model.schema, [[1, 0], [1, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('label = "Diagnosis"\ngroup = patient', "line 2"),
        ('lable = "Diagnosis"', "lable is not a key.*Did you mean label"),
        ('[classes]\nother = ["*"]\ngroup = "patient"', r"classes has the top-level key group: move it above"),
        ('[concepts.veil]\ngiven = ["age"]', r"concepts\.veil\.given is a top-level key: move it above"),
        ('[concepts.veil]\nvalue = ["P", "A"]', r"concepts\.veil\.value is not.*values"),
        ('[concepts.veil]\nvalues = "P, A"', r"concepts\.veil\.values must be"),
        ('[concepts.veil]\nvalues = ["P", "p"]', "'p' twice"),
        ('[concepts.veil]\nvalues = { yes = ["P"], no = ["N"] }', r"holds 'A' in rows.*concepts\.veil\.values"),
        ("[concepts.hair]\nrange = [5, 1]", r"concepts\.hair\.range must be"),
        ("[concepts.hair]\nrange = [1, 3]", r"holds '4' in rows.*concepts\.hair\.range"),
        ('[concepts.hair]\nrange = [1, 5]\ncontains = "4"', "both contains and range"),
        ('[concepts.dots]\ncolumn = "Surfase"', r"no column 'Surfase'.*concepts\.dots"),
        ('[concepts.streaks]\nvalues = { absent = ["absent"], present = ["*"] }', "holds 'not available'"),
        ('[concepts.streaks]\ncontains = "regular"', "holds 'not available'"),
        ('[concepts.lesion]\ncolumn = "Diagnosis"', "has another role"),
        ('region = "masks\\track.png"', "region contains a backslash"),
        ('[concepts.hair]\nunit = "mm"', r"concepts\.hair has `unit`.*add `range`"),
        ("[concepts.veil]\nvalues = {}", r"concepts\.veil\.values is empty"),
        ('[concepts."blue veil"]\nabout = 3', r'concepts\."blue veil"\.about must be text'),
        ("[concepts]\nveil = true", r"concepts\.veil must be a table"),
        ('given = ["age", " "]', r"c\.toml: given contains an empty string"),
        ('split = ["a"]\nlabel = []', r"label is empty.*\n.*c\.toml: split must be one column name"),
        ('region = "masks/{di}.png"', "no column 'di'"),
    ],
)
def test_invalid_codebook_error_names_the_line_or_key(study, tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_table(study.table, codebook=tmp_path / "c.toml", image="id", label="Diagnosis", group="patient")


def test_every_codebook_key_is_validated_and_can_be_overridden():
    keys = {field.name: "a" for field in fields(Codebook)} | {"classes": ["a"], "labels": ["a"], "concepts": ["a"]}
    keys |= {"task": "ordinal", "window": "lung", "crop_mm": 40, "residual": True}
    codebook = read_codebook(keys)
    assert None not in vars(codebook).values()
    del keys["classes"], keys["labels"], keys["concepts"], keys["window"], keys["crop_mm"], keys["residual"]
    assert resolve_codebook(keys) == read_codebook(keys)


def test_pydantic_is_imported_only_to_validate_a_codebook(study, feature_model):
    code = """
import sys
import clearcbm
from clearcbm.cli.parser import build_parser
build_parser().format_help()
clearcbm.load(sys.argv[1])
clearcbm.read_table(sys.argv[2])
print("pydantic" in sys.modules)
clearcbm.read_table(sys.argv[2], codebook={"label": "label"})
print("pydantic" in sys.modules)
"""
    assert run_python(code, study.model_directory, feature_model.table).split() == ["False", "True"]


ANY_TOML = st.recursive(
    st.one_of(
        st.sampled_from(["", "*", "veil", "label", "{", "{veil}", "yes"]), st.integers(), st.floats(), st.dates()
    ),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["veil", "values", "range", "contains", "column", "about", "yes", ""]), inner)
    ),
    max_leaves=6,
)


@given(
    st.dictionaries(st.sampled_from(["image", "label", "region", "given", "classes", "concepts"]), ANY_TOML, max_size=2)
)
def test_arbitrary_codebook_is_read_or_raises_input_error(codebook):
    frame = pd.DataFrame({"image": list("abc"), "label": list("xyy"), "veil": ["yes", "yes", "no"]})
    try:
        dataset = read_table(frame, codebook=codebook)
    except InputError as error:
        assert re.search("codebook|DataFrame|column", str(error))
    else:
        assert dataset.annotations.shape == (3, dataset.schema.score_count)


TEXT = st.text("ab\"'\\#[]=.é\x7f\x01 *?", min_size=1, max_size=6)


@given(TEXT, st.lists(TEXT, min_size=2, max_size=3))
def test_drafted_codebook_reproduces_the_inferred_schema_for_any_text(name, values):
    frame, _ = make_synthetic_table(40)
    frame[f"x{name}"] = np.resize([f"v{value}" for value in values], 40)
    frame["label"] = frame.label + name
    frame["rating"] = np.linspace(0, 1, 40)
    frame["surface"] = np.resize(["ulcer|crust", "crust", "none", "ulcer"], 40)
    inferred = read_table(frame)
    drafted = read_table(frame, codebook=tomllib.loads(draft_codebook(frame, {"features": np.ones((40, 1))})))
    assert (drafted.schema, drafted.classes) == (inferred.schema, inferred.classes)
    assert (drafted.annotations == inferred.annotations).all()


def test_drafted_codebook_resolves_ambiguities_and_contains_no_id(cli, study, tmp_path):
    inputs = ("check", study.table, "--features", study.features)
    cli(*inputs, "--label", "Diagnosis", "--write-codebook", tmp_path / "c.toml", status=2)
    text = (tmp_path / "c.toml").read_text()
    assert (tomllib.loads(text)["group"], "sex" in tomllib.loads(text)["ignore"]) == ("patient", True)
    assert not re.search("SECRET|PRIVATE", text)
    assert "ready to fit" in cli(*inputs, "--codebook", tmp_path / "c.toml").out


def test_no_command_overwrites_a_codebook(cli, study, tmp_path):
    inputs = (study.table, "--features", study.features, "--codebook")
    original_content = study.codebook.read_bytes()
    assert "manual edits" in cli("check", *inputs, study.codebook, "--write-codebook", study.codebook, status=2).err
    (tmp_path / "book.csv").symlink_to(study.codebook)
    error_message = cli(
        "predict", study.model_directory, *inputs, study.codebook, "--out", tmp_path / "book.csv", status=2
    ).err
    assert ("also an input" in error_message, study.codebook.read_bytes()) == (True, original_content)


@pytest.mark.parametrize(("directory", "page"), [("breast", "paper.md"), ("milk", "codebook.md")])
def test_documented_codebooks_reproduce_the_reference_tables(real_data, directory, page):
    text = re.search(
        r'^image = "images/.*?(?=^END|^```)', (REPOSITORY / "docs" / page).read_text(), re.DOTALL | re.MULTILINE
    )[0]
    release = read_table(real_data / directory / "release.csv", codebook=tomllib.loads(text))
    reference = read_table(real_data / directory / "cases.csv")
    indices = [release.images.names.index(image) for image in reference.images.names]
    assert len(text.splitlines()) <= 40
    assert (release.schema.score_names, release.classes) == (reference.schema.score_names, reference.classes)
    assert (release.labels[indices] == reference.labels).all()
    assert release.annotations[indices] == pytest.approx(reference.annotations, abs=1e-3)
