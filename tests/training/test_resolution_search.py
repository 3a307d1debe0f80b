"""The default image size, on synthetic images and a tiny backbone."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster
from PIL import Image
from support.helpers import save_backbone

import clearcbm as cc
from clearcbm.data.splits import TRAIN
from clearcbm.encoders.backbone import UnsupportedImageSizeError, resolve_backbone
from clearcbm.encoders.embedder import Embedder
from clearcbm.models.options import FitOptions
from clearcbm.training import preparation, resolution_search

pytestmark = pytest.mark.full


FULL_SIZE = 96
ROW_COUNT = 1540
TINTS = ["red", "green", "blue"]


@pytest.fixture(scope="module")
def backbone_directory(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("network"), image_size=FULL_SIZE)


@pytest.fixture(scope="module")
def frame(tmp_path_factory):
    """A table with tints, visible at any size, and `grain`: a rare one-pixel checkerboard that downscaling removes."""
    directory = tmp_path_factory.mktemp("tinted")
    rng = np.random.default_rng(0)
    tints = rng.random((ROW_COUNT, 3)) < 0.5
    grain = rng.random(ROW_COUNT) < 0.03
    checkerboard = np.indices((FULL_SIZE, FULL_SIZE, 1)).sum(axis=0) % 2 * 2 - 1
    for row in range(ROW_COUNT):
        pixels = 90 + 70 * tints[row] + 3 * grain[row] * checkerboard + rng.normal(0, 8, (FULL_SIZE, FULL_SIZE, 3))
        Image.fromarray(pixels.round().astype(np.uint8)).save(directory / f"{row}.bmp")
    frame = pd.DataFrame(np.where(np.column_stack([tints, grain]), "yes", "no"), columns=[*TINTS, "grain"])
    label = np.where(tints[:, 0] & tints[:, 1], "yellow", "other")
    return frame.assign(image=[str(directory / f"{row}.bmp") for row in range(ROW_COUNT)], label=label)


@pytest.fixture(scope="module")
def tint_frame(frame):
    return frame.drop(columns="grain")


@pytest.fixture
def searches(monkeypatch):
    """The row indices of each resolution search."""
    searched_rows = []

    def record_search(data, rows, *arguments):
        searched_rows.append(rows)
        return resolution_search.search_resolution(data, rows, *arguments)

    monkeypatch.setattr(preparation, "search_resolution", record_search)
    return searched_rows


def test_size_is_reduced_and_reported_when_no_detail_is_needed(tint_frame, backbone_directory, cli, tmp_path):
    tint_frame.to_csv(tmp_path / "cases.csv", index=False)
    output = cli("fit", tmp_path / "cases.csv", "--out", tmp_path / "model", "--backbone", backbone_directory)
    model = cc.load(tmp_path / "model")
    assert model.calibrated_model.backbone.image_size == 48
    assert "reads images at 48 pixels" in output.out
    assert model.evaluation["top1"] == model.evaluation["concept_macro_f1"] == 1
    assert [case.nearest for case in model.predict(list(tint_frame.image[:20]))] == list(tint_frame.label[:20])


def test_one_rare_concept_that_needs_detail_keeps_the_full_size(frame, backbone_directory):
    automatic = cc.ConceptBottleneck(backbone=backbone_directory).fit(frame)
    forced = cc.ConceptBottleneck(backbone=backbone_directory, image_size=64).fit(frame)
    assert (automatic.calibrated_model.backbone.image_size, forced.calibrated_model.backbone.image_size) == (
        FULL_SIZE,
        64,
    )
    assert automatic.evaluation["concept_macro_f1"] > 0.98 > 0.93 > forced.evaluation["concept_macro_f1"]


def test_a_class_that_needs_detail_keeps_the_full_size(frame, tint_frame, backbone_directory):
    by_grain = tint_frame.assign(label=np.where(frame.grain == "yes", "grainy", "smooth"))
    assert (
        cc.ConceptBottleneck(backbone=backbone_directory).fit(by_grain).calibrated_model.backbone.image_size
        == FULL_SIZE
    )


def test_uninformative_search_keeps_the_full_size(tint_frame, backbone_directory):
    shuffled = tint_frame.assign(image=np.random.default_rng(0).permutation(tint_frame.image))
    assert (
        preparation.prepare_dataset(
            cc.read_table(shuffled), FitOptions(backbone=backbone_directory), search_resolution=True
        ).backbone.image_size
        == FULL_SIZE
    )


@pytest.mark.parametrize(("copy_name", "search_count"), [("same.bmp", 1), ("recoded.png", 2)])
def test_search_uses_only_training_rows_and_leaves_the_split_unchanged(
    tint_frame, backbone_directory, searches, tmp_path, copy_name, search_count
):
    """Identical pixels in different files change the split after the first search."""
    Image.open(tint_frame.image[0]).save(tmp_path / copy_name)
    table = pd.concat([tint_frame[:1].assign(image=str(tmp_path / copy_name)), tint_frame])
    searched = preparation.prepare_dataset(
        cc.read_table(table), FitOptions(backbone=backbone_directory), search_resolution=True
    )
    fixed_size = preparation.prepare_dataset(
        cc.read_table(table), FitOptions(backbone=backbone_directory, image_size=searched.backbone.image_size)
    )
    assert len(searches) == search_count
    assert len(searches[-1]) == resolution_search.MIN_SAMPLE_ROWS
    assert (searched.plan.splits[searches[-1]] == TRAIN).all()
    assert np.array_equal(searched.plan.splits, fixed_size.plan.splits)
    assert np.array_equal(searched.embeddings.vectors, fixed_size.embeddings.vectors)


def test_unreadable_sampled_images_are_reported_or_skipped(tint_frame, backbone_directory, tmp_path):
    table = tint_frame.assign(split=np.resize(["train", "train", "val", "test"], ROW_COUNT))
    for row in range(0, 80, 4):
        (tmp_path / f"{row}.png").write_text(f"not image {row}")
        table.loc[row, "image"] = str(tmp_path / f"{row}.png")
    with pytest.raises(cc.InputError, match="20 images"):
        cc.ConceptBottleneck(backbone=backbone_directory).fit(table)
    model = cc.ConceptBottleneck(backbone=backbone_directory, skip_unreadable=True).fit(table)
    assert (model.unreadable_count, model.calibrated_model.backbone.image_size) == (20, 48)


def test_small_tables_folds_and_few_annotations_keep_the_full_size(tint_frame, backbone_directory, searches):
    def get_selected_size(table, **options):
        return preparation.prepare_dataset(
            cc.read_table(table), FitOptions(backbone=backbone_directory, **options), search_resolution=True
        ).backbone.image_size

    assert get_selected_size(tint_frame[:1500]) == get_selected_size(tint_frame, folds=3) == FULL_SIZE
    assert not searches
    sparse = tint_frame.copy()
    sparse.loc[200:, TINTS] = ""
    assert get_selected_size(sparse) == FULL_SIZE


def test_unsupported_size_is_skipped(tint_frame, backbone_directory):
    full_size_backbone = resolve_backbone(str(backbone_directory))

    def create_embedder(backbone):
        if backbone != full_size_backbone:
            raise UnsupportedImageSizeError("only one size")
        return Embedder(backbone)

    assert (
        resolution_search.search_resolution(
            cc.read_table(tint_frame), np.arange(256), full_size_backbone, create_embedder, seed=0
        )
        == full_size_backbone
    )


def test_search_crops_to_regions(tint_frame, backbone_directory):
    table = cc.read_table(tint_frame.assign(box="24,24,72,72"), region="box")
    backbone = preparation.prepare_dataset(
        table, FitOptions(backbone=backbone_directory), search_resolution=True
    ).backbone
    assert backbone.preprocessing.region_scale and backbone.image_size < FULL_SIZE


def test_dask_workers_give_the_same_size_and_embeddings(tint_frame, backbone_directory, tmp_path):
    data = cc.read_table(tint_frame)
    local = preparation.prepare_dataset(data, FitOptions(backbone=backbone_directory), search_resolution=True)
    cluster_arguments = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with LocalCluster(n_workers=1, processes=False, protocol="tcp://", **cluster_arguments) as cluster:
        remote = preparation.prepare_dataset(
            data, FitOptions(backbone=backbone_directory), cluster.scheduler_address, search_resolution=True
        )
    assert remote.backbone == local.backbone
    assert np.array_equal(remote.embeddings.vectors, local.embeddings.vectors)


def test_candidate_sizes_are_multiples_of_the_patch_size(backbone_directory):
    def list_sizes(architecture, size):
        backbone = replace(resolve_backbone(str(backbone_directory), size), architecture=architecture)
        return [spec.image_size for spec in backbone.list_downscaled_specs(resolution_search.SCALE_FACTORS)]

    assert list_sizes("vit_small_patch14_dinov2", 224) == [154, 112]
    assert list_sizes("vit_base_patch16_224", 224) == [160, 112]
    assert list_sizes("resnet50", 224) == [160, 128]
    assert list_sizes("resnet50", 32) == []
