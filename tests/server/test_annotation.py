"""`clearcbm annotate`, from a table of class labels to a fitted model."""

import time
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pandas as pd
import pytest
from support.helpers import launch_review_server, read_rows

import clearcbm as cc
from clearcbm.models.options import FitOptions
from clearcbm.server.active_learning import ActiveLearningScheduler
from clearcbm.server.annotation import AnnotationInputs, AnnotationService

REFIT_TIMEOUT_SECONDS = 120
CODEBOOK = """
label = "Diagnosis"
group = "patient"

[concepts.colour]
values = ["dark brown", "pink", "tan", "violet"]

[concepts.dots]
column = "Dots seen"
values = { yes = ["P"], no = ["A"] }
"""


@pytest.fixture
def inputs(image_model, backbone, tmp_path):
    """The paths and command-line arguments for a table that has class labels and no concepts."""
    frame = pd.read_csv(image_model.table).rename(columns={"label": "Diagnosis", "group": "patient"})
    frame[["image", "Diagnosis", "patient"]].to_csv(tmp_path / "cases.csv", index=False)
    (tmp_path / "codebook.toml").write_text(CODEBOOK)
    table, codebook = tmp_path / "cases.csv", tmp_path / "codebook.toml"
    arguments = (table, "--codebook", codebook, "--root", image_model.table.parent, "--backbone", backbone)
    return SimpleNamespace(table=table, codebook=codebook, arguments=arguments)


def test_exported_annotations_fit_a_model_that_matches_the_reported_metrics(
    cli, inputs, image_model, backbone, tmp_path
):
    ground_truth = pd.read_csv(image_model.table, keep_default_na=False).set_index("image")
    with (
        launch_review_server(*inputs.arguments, command_name="annotate") as (_, base_url),
        httpx2.Client(base_url=f"{base_url}api") as client,
    ):
        first_id, second_id = (client.get("/next", params={"session": name}).json()["id"] for name in "ab")
        assert first_id != second_id
        assert client.post(f"/cases/{first_id}/decide", json={"label": "mole-like"}).status_code == 405
        scheduled_images = []
        for _ in range(120):
            case_url = f"/cases/{client.get('/next?session=a').json()['id']}"
            view = client.get(case_url).json()
            assert "case" not in view
            assert view["entry"]["nearest"] is None
            row = ground_truth.loc[view["entry"]["image"]]
            client.post(f"{case_url}/correct", json={"edits": {"colour": row.colour, "dots": row.dark_dots}})
            client.post(f"{case_url}/finish").raise_for_status()
            scheduled_images.append(Path(row.name).name)
        deadline = time.monotonic() + REFIT_TIMEOUT_SECONDS
        while (progress := client.get("/quality").json())["refitting"] and not progress["problem"]:
            assert time.monotonic() < deadline, f"the refit did not finish within {REFIT_TIMEOUT_SECONDS} s"
            time.sleep(0.2)
        assert progress["problem"] is None
    color_curve = progress["concepts"][0]
    assert (len(set(scheduled_images)), progress["training"], progress["scoring"]) == (120, 80, 40)
    assert color_curve["unseen"] == ["violet"]
    assert color_curve["curve"][-1]["quality"] > color_curve["guessing"] + 0.2

    cli("annotate", *inputs.arguments, "--export", tmp_path / "export.csv")
    export = pd.read_csv(tmp_path / "export.csv")
    splits = dict(zip((Path(image).name for image in export.image), export.split, strict=True))
    assert [splits[name] for name in scheduled_images] == ["train", "train", "test"] * 40
    assert export.groupby("group").split.nunique().max() == 1
    cli(
        "fit",
        tmp_path / "export.csv",
        "--codebook",
        inputs.codebook,
        "--backbone",
        backbone,
        "--out",
        tmp_path / "model",
    )
    model = cc.load(tmp_path / "model")
    metrics = model.evaluation["concepts"]["colour"]
    assert metrics["rows"] == color_curve["scored"]
    assert metrics["f1"] == pytest.approx(color_curve["curve"][-1]["quality"], abs=0.05)
    assert model.predict(image_model.images[0])[0].correct({"colour": "violet"}).edited

    inputs.codebook.write_text(CODEBOOK.replace('"pink"', '"rose"'))
    assert "no longer has" in cli("annotate", *inputs.arguments, "--export", tmp_path / "renamed.csv").err
    assert "pink" not in set(pd.read_csv(tmp_path / "renamed.csv").colour)
    inputs.codebook.write_text(CODEBOOK)

    # Stored splits are unaffected by a different subset of rows, row order and seed.
    pd.read_csv(inputs.table)[:20:-1].to_csv(inputs.table, index=False)
    cli("annotate", *inputs.arguments, "--seed", 5, "--export", tmp_path / "reordered.csv")
    reordered_rows = read_rows(tmp_path / "reordered.csv")[:219]
    assert [row["split"] for row in reordered_rows] == [splits[Path(row["image"]).name] for row in reordered_rows]


def test_concept_determined_by_the_class_gets_no_reliability_status(image_model, backbone, tmp_path):
    frame = pd.read_csv(image_model.table)[["image", "label"]]
    frame["flat"] = (frame.label == "mole-like").map({True: "yes", False: "no"})
    frame["split"] = ["train", "val", "test"] * 80
    frame.to_csv(tmp_path / "cases.csv", index=False)
    options = {"codebook": {"concepts": {"flat": {"values": ["no", "yes"]}}}, "root": image_model.table.parent}
    service = AnnotationService(AnnotationInputs(tmp_path / "cases.csv", options), tmp_path / "store", seed=0)
    [curve] = ActiveLearningScheduler(service, FitOptions(backbone=backbone)).curves
    assert curve.status == "The class determines it, so it cannot be judged"


@pytest.mark.parametrize(
    ("codebook", "expected_message"),
    [
        ('label = "Diagnosis"', "no concept to annotate"),
        ("[concepts.veil]", "no column 'label'"),
        ('label = "Diagnosis"\n[concepts.split]', "rename that concept"),
        ('label = "Diagnosis"\nignore = ["split"]\n[concepts.veil]', "scoring sample"),
        ('label = "Diagnosis"\nimage = "lost/{image}.jpg"\ngroup = "patient"\n[concepts.veil]', "none of its images"),
    ],
)
def test_invalid_codebook_is_rejected_at_startup(cli, inputs, tmp_path, codebook, expected_message):
    inputs.codebook.write_text(codebook)
    assert expected_message in cli("annotate", *inputs.arguments, "--port", 0, status=2).err
    assert not (tmp_path / "cases-annotations").exists()
