import os
import shutil
import socket
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import safetensors.numpy
import torch
from support.helpers import REPOSITORY, save_backbone

import clearcbm as cc
from clearcbm.encoders import embedder
from clearcbm.encoders.backbone import resolve_backbone
from clearcbm.encoders.network import build_network
from clearcbm.encoders.torch_runtime import TorchRuntime
from clearcbm.models.options import FitOptions
from clearcbm.training.finetune import trainer
from clearcbm.training.finetune.trainer import Augmentation
from clearcbm.training.preparation import split_and_finetune

pytestmark = pytest.mark.full


def run_torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    subprocess.run(
        [*command, *map(str, arguments)], check=True, timeout=200, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )


def load_weights(model):
    return safetensors.numpy.load_file(model.calibrated_model.backbone.resolve_directory() / "model.safetensors")


@pytest.fixture(scope="module")
def finetuned_model_directory(image_model, backbone, tmp_path_factory):
    model = cc.ConceptBottleneck(backbone=backbone, finetune=True, epochs=1)
    model.fit(image_model.table).save(directory := tmp_path_factory.mktemp("tuned") / "m")
    return directory


def test_only_the_last_blocks_are_trained(image_model, backbone, monkeypatch):
    losses = iter([3, 2])
    monkeypatch.setattr(trainer._Trainer, "_compute_held_out_loss", lambda instance: next(losses))
    model = cc.ConceptBottleneck(backbone=backbone, finetune=True, finetune_blocks=1, epochs=1).fit(image_model.table)
    before = load_weights(image_model.model)
    after = load_weights(model)
    assert {name[:8] for name in before if (before[name] != after[name]).any()} == {"blocks.3", "norm.wei", "norm.bia"}


@pytest.mark.parametrize("architecture", ["ghostnet_050", "mobilenetv3_small_050"])
def test_the_trained_blocks_are_those_that_the_embedding_uses(image_model, tmp_path, monkeypatch, architecture):
    losses = iter([3, 2])
    monkeypatch.setattr(trainer._Trainer, "_compute_held_out_loss", lambda instance: next(losses))
    directory = save_backbone(tmp_path, architecture, image_size=64)
    options = FitOptions(backbone=directory, finetune=True, finetune_blocks=1, epochs=1, batch_size=64)
    monkeypatch.setattr(
        embedder, "_create_runtime", lambda backbone, *_: TorchRuntime(backbone, "fp32", "cpu", batch_size=32)
    )
    tuned_backbone = split_and_finetune(cc.read_table(image_model.table), options).backbone
    pixels = torch.tensor(tuned_backbone.preprocessing.create_decoder().decode_pixels(image_model.images[0])[None])
    assert not torch.equal(
        build_network(tuned_backbone)(pixels)[0], build_network(resolve_backbone(str(directory)))(pixels)[0]
    )


@pytest.mark.parametrize(("kind", "orientation_count"), [("none", 1), ("mirror", 2), ("turn", 8)])
def test_augmentation_gives_the_orientations_of_its_kind(kind, orientation_count):
    image = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    margin = 0 if kind == "none" else 2
    padded = np.pad(image, ((margin, margin), (margin, margin), (0, 0)), "reflect")
    offsets = range(2 * margin + 1)
    orientations = {
        np.rot90(padded[top : top + 40, left : left + 40][:, ::step], turns).tobytes(): 2 * turns + (step < 0)
        for top, left, step, turns in product(offsets, offsets, (1, -1), range(4))
    }
    augmentation = Augmentation.sample_transforms(kind, 200, 40, np.random.default_rng(1))
    outputs = augmentation.transform_pixels(torch.from_numpy(image).expand(200, -1, -1, -1)).numpy()
    assert {orientations[output.tobytes()] for output in outputs} == set(range(orientation_count))


def test_model_bundles_finetuned_weights_reused_from_another_model(
    cli, image_model, finetuned_model_directory, tmp_path
):
    directory = shutil.copytree(finetuned_model_directory, tmp_path / "m")
    fit_command = (
        "fit",
        image_model.table,
        "--backbone",
        next(directory.glob("backbone-*")),
        "--head",
        "logistic",
        "--out",
    )
    assert "was fine-tuned on these images" in cli(*fit_command, tmp_path / "leaky", "--seed", 1, status=2).err
    cli(*fit_command, tmp_path / "second")
    cli(*fit_command, directory)
    moved = shutil.move(directory, tmp_path / "moved")
    for model in map(cc.load, (moved, tmp_path / "second")):
        assert (
            model.options.head == "logistic"
            and model.calibrated_model.backbone.sha256
            == cc.load(finetuned_model_directory).calibrated_model.backbone.sha256
        )
        assert model.predict(image_model.images[0].read_bytes())[0].error is None


def test_suggest_skips_label_checks_with_a_finetuned_backbone(image_model, finetuned_model_directory):
    suggestions = cc.load(finetuned_model_directory).suggest(image_model.table)
    assert not suggestions.recheck_labels
    assert np.isnan(suggestions.label_doubt).all()
    assert "fine-tuning may have taught the backbone" in str(suggestions)


def test_corrupt_cached_run_is_recomputed(image_model, backbone, tmp_path, monkeypatch):
    monkeypatch.setenv("CLEARCBM_CACHE", str(tmp_path))
    options = {"backbone": backbone, "finetune": True, "epochs": 1}
    original = cc.ConceptBottleneck(**options).fit(image_model.table).calibrated_model.backbone
    file = original.resolve_directory() / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    file.with_name("checkpoint.pt").write_bytes(b"damaged")
    assert cc.ConceptBottleneck(**options).fit(image_model.table).calibrated_model.backbone.sha256 == original.sha256


def test_early_stopping_keeps_the_best_epoch(image_model, backbone, monkeypatch):
    losses = iter([1, 5, 4, 3, 6, 6, 6])  # training continues while the loss falls; an eighth call would raise
    monkeypatch.setattr(trainer._Trainer, "_compute_held_out_loss", lambda instance: next(losses))
    model = cc.ConceptBottleneck(backbone=backbone, finetune=True, epochs=50, batch_size=64).fit(image_model.table)
    assert model.calibrated_model.backbone.is_finetuned and next(losses, None) is None
    assert all((load_weights(model)[name] == value).all() for name, value in load_weights(image_model.model).items())


def test_an_interrupted_run_resumes_to_the_same_weights(image_model, backbone, tmp_path, monkeypatch):
    options = {"backbone": backbone, "finetune": True, "concept_training": "sant", "epochs": 2, "batch_size": 64}
    monkeypatch.setattr(trainer._Trainer, "_compute_held_out_loss", lambda instance: -instance.lr_scheduler.last_epoch)
    uninterrupted = cc.ConceptBottleneck(**options).fit(image_model.table)
    iter_epoch_batches = trainer._Trainer._iter_epoch_batches
    started_epochs = []

    def interrupt_second_epoch(instance, epoch):
        started_epochs.append(epoch)
        if started_epochs == [1, 2]:
            raise KeyboardInterrupt
        return iter_epoch_batches(instance, epoch)

    monkeypatch.setenv("CLEARCBM_CACHE", str(tmp_path))
    monkeypatch.setattr(trainer._Trainer, "_iter_epoch_batches", interrupt_second_epoch)
    with pytest.raises(KeyboardInterrupt):
        cc.ConceptBottleneck(**options).fit(image_model.table)
    resumed = cc.ConceptBottleneck(**options).fit(image_model.table)
    assert started_epochs == [1, 2, 2]
    assert resumed.calibrated_model.backbone.sha256 == uninterrupted.calibrated_model.backbone.sha256


@pytest.mark.parametrize(("architecture", "size"), [("resnet50", 48), ("inception_v3", 80)])
def test_clpc_paper_backbones_finetune(image_model, tmp_path, architecture, size):
    directory = save_backbone(tmp_path, architecture, image_size=size)
    options = {
        "finetune": True,
        "finetune_blocks": 1,
        "epochs": 1,
        "batch_size": 32,
        "strategy": "joint",
        "head": "clpc",
    }
    metrics = cc.ConceptBottleneck(backbone=directory, **options).fit(image_model.table).evaluation
    assert metrics["concepts"]["colour"]["trusted"]


def test_two_processes_match_single_process_gradients(image_model, backbone, tmp_path):
    script = [REPOSITORY / "tests/training/gradients_worker.py", image_model.table, backbone]
    subprocess.run(
        [sys.executable, *script, tmp_path / "one.npy"],
        check=True,
        timeout=200,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    run_torchrun(*script, tmp_path / "two.npy")
    single_process, two_processes = np.load(tmp_path / "one.npy"), np.load(tmp_path / "two.npy")
    assert np.linalg.norm(single_process - two_processes) < 1e-3 * np.linalg.norm(single_process)


def test_fit_runs_under_torchrun(image_model, backbone, tmp_path):
    run_torchrun(
        "-m",
        "clearcbm",
        "fit",
        image_model.table,
        "--out",
        tmp_path / "m",
        "--backbone",
        backbone,
        "--finetune",
        "--epochs",
        1,
    )
    assert cc.load(tmp_path / "m").evaluation["concepts"]["colour"]["trusted"]


def test_in_python_every_process_under_torchrun_gets_the_model(image_model, backbone, tmp_path):
    (tmp_path / "fit.py").write_text(f"""import os, clearcbm
model = clearcbm.ConceptBottleneck(backbone={str(backbone)!r}, finetune=True, epochs=1, seed=5)
model.fit({str(image_model.table)!r})
model.save({str(tmp_path)!r} + "/m" + os.environ["RANK"])""")
    run_torchrun(tmp_path / "fit.py")
    assert cc.load(tmp_path / "m0").identity == cc.load(tmp_path / "m1").identity
