"""Volumes and clips from a table to predictions, explanations and exports."""

import re
import shlex
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from support.helpers import EXAMPLE_BLOCK, REPOSITORY
from support.images import encode_dicom
from support.volumes import make_volume, write_series, write_volume

import clearcbm as cc

pytestmark = pytest.mark.full

ROW_COUNT = 40
CROP = {"size": (20, 16, 10), "spacing": (2, 2.5, 4)}  # a cube of 40 mm


def build_frame(sources):
    """Return a table in which the odd rows have a large lesion."""
    is_large = np.arange(len(sources)) % 2 == 1
    return pd.DataFrame(
        {
            "image": pd.Series(sources, dtype=object),
            "label": np.where(is_large, "malignant", "benign"),
            "large": np.where(is_large, "yes", "no"),
        }
    )


def read_sources(sources):
    return cc.read_table(build_frame(sources), concepts="large")


def make_lesion(index, **settings):
    return make_volume(**CROP | settings, radius=4 + 6 * (index % 2) + index / ROW_COUNT, seed=index)


@pytest.fixture(scope="module")
def study(tmp_path_factory, backbone):
    directory = tmp_path_factory.mktemp("volumes")
    paths = [write_volume(make_lesion(index), directory / f"{index:02}.nii.gz") for index in range(ROW_COUNT)]
    frame = build_frame([path.name for path in paths]).assign(age=40 + np.arange(ROW_COUNT) % 7 * 5)
    frame.to_csv(table := directory / "cases.csv", index=False)
    dataset = cc.read_table(table, given="age", concepts="large")
    cc.ConceptBottleneck(backbone=backbone, folds=3, residual=True).fit(dataset).save(directory / "model")
    return SimpleNamespace(table=table, paths=paths, directory=directory / "model", model=cc.load(directory / "model"))


def test_the_same_lesion_gives_the_same_prediction_from_any_source(study, tmp_path):
    volume = make_lesion(101)
    rotated = sitk.DICOMOrient(volume, "AIR")
    sources = [volume, write_volume(rotated, tmp_path / "scan.nrrd"), write_series(rotated, tmp_path / "series")]
    expected, *others = cases = study.model.predict(sources)
    assert expected.nearest == "malignant"
    assert [case.image for case in study.model.predict(tmp_path)] == [case.image for case in others]
    scan = sitk.ConstantPad(volume, (30, 4, 9), (8, 20, 5), -750)
    cases += study.model.predict(scan, region="39.5 11.5 13.5")
    assert np.ptp([case.scores for case in cases], axis=0).max() < 1e-3
    assert "mark the lesion with region=" in study.model.predict(scan)[0].error


def test_the_explanation_shows_the_named_planes_with_heat_maps(study, cli, tmp_path):
    arguments = ("explain", study.directory, study.paths[1], "--heat", "large", "--region", "4 4 2 16 12 8")
    output = cli(*arguments, "--out", tmp_path / "case.html")
    assert "sees nothing outside them" in output.out
    page = (tmp_path / "case.html").read_text()
    assert all(f'alt="{name} plane' in page for name in ("axial", "coronal", "sagittal"))
    assert page.count('alt="Heat map: large') == 3


def test_check_reads_every_volume(study, cli, tmp_path):
    (tmp_path / "book.toml").write_text('given = ["age"]\nconcepts = ["large"]\nwindow = [-900, 100]\ncrop_mm = 30\n')
    output = cli("check", study.table, "--codebook", tmp_path / "book.toml", "--confidence", 0.8)
    assert "30 mm wide" in output.err and "The window is -900 to 100 HU" in output.err
    output = cli("check", study.table, "--codebook", tmp_path / "book.toml", "--window", "lung", "--confidence", 0.8)
    assert "-1350 to 150 HU (lung)" in output.err


def test_the_window_and_the_crop_are_part_of_the_cache_key(study, backbone):
    dataset = read_sources(study.paths[:24])
    models = [
        cc.ConceptBottleneck(backbone=backbone, folds=2, **options).fit(dataset)
        for options in ({"window": "lung"}, {"crop_mm": 20})
    ]
    embeddings = [model.embed(study.paths[0]) for model in (study.model, *models)]
    assert len({embedding.tobytes() for embedding in embeddings}) == 3


def test_slices_find_a_lesion_away_from_the_center(backbone):
    offsets = np.random.default_rng(0).choice([-24, 24], (40, 3))
    geometry = {"size": (20, 20, 6), "spacing": (4, 4, 16)}  # as many slices as there are planes
    volumes = [make_lesion(index, **geometry, lesion_offset=offset) for index, offset in enumerate(offsets)]
    model = cc.ConceptBottleneck(backbone=backbone, folds=2).fit(read_sources(volumes))
    assert model.calibrated_model.pooler.kind == "bag"
    assert model.evaluation.metrics["top1"] > 0.9


def test_a_table_may_mix_clips_and_pictures(backbone, tmp_path, image_model):
    paths = [tmp_path / f"{index}.dcm" for index in range(24)]
    for index, path in enumerate(paths):
        frames = np.clip(sitk.GetArrayFromImage(make_lesion(index)) // 4 + 230, 0, 255).astype(np.uint8)
        path.write_bytes(encode_dicom(frames[4 : 5 + index % 3].squeeze(), "MONOCHROME2", 8))
    model = cc.ConceptBottleneck(backbone=backbone, folds=2).fit(read_sources(paths))
    assert [len(case.instances.slots) for case in model.predict(paths[:3])] == [1, 2, 3]
    assert "2 frames, but the model reads only single 2-D images" in image_model.model.predict(paths[1])[0].error


def test_the_tutorial_runs_on_a_subset_of_lidc(real_data, backbone, cli, tmp_path, monkeypatch):
    real_data = real_data.absolute()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lidc").mkdir()
    (tmp_path / "lidc/volumes").symlink_to(real_data / "lidc/volumes")
    pd.read_csv(real_data / "lidc/cases.csv").dropna().head(60).to_csv("lidc/cases.csv", index=False)
    page = (REPOSITORY / "docs/tutorial-ct.md").read_text()
    (tmp_path / "lidc.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    variables = {}
    for language, code in EXAMPLE_BLOCK.findall(page):
        if language == "python":
            exec(code, variables)
            continue
        for _, *arguments in map(shlex.split, code.splitlines()):
            cli(*arguments, *(["--backbone", backbone] if arguments[0] == "fit" else []))
    assert "-1000 to 400 HU" in (tmp_path / "nodules/report.html").read_text()
    assert variables["case"].risk == pytest.approx(cc.load("nodules").predict(variables["cube"])[0].risk, abs=0.02)


def test_a_2d_box_format_is_refused_for_a_volume(study):
    with pytest.raises(cc.InputError, match="xywh: applies to 2-D boxes"):
        cc.read_table(build_frame(study.paths).assign(box="1 1 1 8 8 8"), region="xywh:{box}")


def test_finetuning_is_refused(study, backbone):
    with pytest.raises(cc.InputError, match="the table has volumes or clips"):
        cc.ConceptBottleneck(backbone=backbone, finetune=True).fit(read_sources(study.paths))
