"""Backbone lookup and weight loading. The networks are small and have random weights."""

import json
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from support.helpers import run_python, save_backbone

import clearcbm as cc
from clearcbm.encoders.backbone import resolve_backbone
from clearcbm.encoders.embedder import Embedder
from clearcbm.encoders.network import build_network
from clearcbm.encoders.preprocessing import INITIAL_PREPROCESSING_VERSION
from clearcbm.serialization.codecs.stages import decode_backbone, encode_backbone

pytestmark = pytest.mark.full


IMAGE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
SMALL_MODEL_ARGS = {"img_size": 64, "patch_size": 16, "embed_dim": 48, "depth": 4, "num_heads": 2}


def compute_embedding(backbone):
    with torch.no_grad():
        return build_network(backbone)(
            torch.tensor(backbone.preprocessing.create_decoder().decode_pixels(IMAGE))[None]
        )[0][0].numpy()


def set_preprocessing_version(backbone, version):
    return replace(backbone, preprocessing=replace(backbone.preprocessing, version=version))


def transform_weights(directory, transform):
    file = directory / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(transform(weights), file)


def update_pretrained_cfg(directory, **values):
    config = json.loads((directory / "config.json").read_text())
    config["pretrained_cfg"] |= values
    (directory / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    "transform",
    [
        lambda weights: {f"encoder_q.{name}": tensor for name, tensor in weights.items()},
        lambda weights: {name: tensor for name, tensor in weights.items() if "blocks.3" not in name},
        lambda weights: {name: tensor for name, tensor in weights.items() if name != "norm.bias"},
        lambda weights: {},
    ],
    ids=["prefix", "a block", "a bias", "empty"],
)
def test_checkpoint_with_missing_weights_is_rejected(cli, image_model, tmp_path, transform):
    directory = save_backbone(tmp_path / "backbone")
    update_pretrained_cfg(directory, classifier="head", num_classes=1000)
    transform_weights(directory, transform)
    stderr = cli("fit", image_model.table, "--out", tmp_path / "m", "--backbone", directory, status=2).err
    assert "lacks" in stderr and "vit_tiny_patch16_224" in stderr


@pytest.mark.parametrize(
    "arguments", [{"depth": 5}, {"init_values": 0.1}, {"qk_norm": True}, {"reg_tokens": 2}, {"pre_norm": True}]
)
def test_weights_without_a_parameter_are_rejected(tmp_path, arguments):
    config = (save_backbone(tmp_path, no_embed_class=True) / "config.json").read_text()
    weights = load_file(tmp_path / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    save_backbone(tmp_path, no_embed_class=True, **arguments)
    transform_weights(tmp_path, lambda extended: weights | extended)
    (tmp_path / "config.json").write_text(config)
    backbone = resolve_backbone(str(tmp_path))
    with pytest.raises(cc.InputError, match="has no parameter for"):
        build_network(backbone)
    assert np.isfinite(
        compute_embedding(set_preprocessing_version(backbone, "whole-image/fixed-range/five-pools"))
    ).all()


def test_model_args_are_part_of_the_identity(tmp_path):
    original = resolve_backbone(str(save_backbone(tmp_path)))
    changed = resolve_backbone(str(save_backbone(tmp_path, num_heads=4)))
    assert changed.sha256 == original.sha256
    assert changed.network_identity != original.network_identity and changed.identity != original.identity
    with pytest.raises(cc.InputError, match=r"the model_args in .* differ"):
        original.resolve_directory()


def test_saved_backbone_resolves_after_the_hub_branch_changes(tmp_path, monkeypatch):
    repository = tmp_path / "models--owner--name"
    (repository / "refs").mkdir(parents=True)
    downloads = []

    def publish_commit(commit, seed):
        (repository / "refs" / "main").write_text(commit)
        return save_backbone(repository / "snapshots" / commit, seed=seed)

    def download_file(repository_id, name, revision):
        downloads.append(revision)
        return save_backbone(repository / "snapshots" / revision, seed=1) / name

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("clearcbm.encoders.hub.hf_hub_download", download_file)
    snapshot = publish_commit("a" * 40, seed=1)
    saved_backbone = decode_backbone(encode_backbone(resolve_backbone("hf-hub:owner/name")))
    version_2_backbone = replace(saved_backbone, revision=None, model_args=None)
    publish_commit("b" * 40, seed=2)
    assert resolve_backbone("hf-hub:owner/name").revision == "b" * 40
    assert saved_backbone.resolve_directory() == version_2_backbone.resolve_directory() == snapshot
    assert not downloads
    shutil.rmtree(snapshot)
    with pytest.raises(cc.InputError, match="differ from those the model was fitted with"):
        version_2_backbone.resolve_directory()
    assert saved_backbone.resolve_directory() == snapshot
    assert set(downloads) == {"a" * 40}


def test_truncated_checkpoint_is_rejected(tmp_path):
    file = save_backbone(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(cc.InputError, match="is corrupt"):
        build_network(resolve_backbone(str(tmp_path)))


@pytest.mark.parametrize(
    ("architecture", "transform"),
    [
        ("vit_tiny_patch16_224", lambda weights: weights | {"head.weight": torch.ones(9, 48)}),
        (
            "vit_tiny_patch16_224",
            lambda weights: (
                weights | {name: torch.ones(48) for name in ("mask_token", "decoder.0.bias", "head.mlp.bias")}
            ),
        ),
        (
            "convnext_atto",
            lambda weights: {name: value for name, value in weights.items() if "head.norm.b" not in name},
        ),
    ],
)
def test_classifier_weights_do_not_affect_the_embedding(tmp_path, architecture, transform):
    expected = compute_embedding(resolve_backbone(str(save_backbone(tmp_path, architecture, seed=1))))
    transform_weights(tmp_path, transform)
    assert (compute_embedding(resolve_backbone(str(tmp_path))) == expected).all()


def test_position_embeddings_are_resized(backbone):
    assert build_network(resolve_backbone(str(backbone), image_size=64)).encoder.network.pos_embed.shape[1] == 1 + 8 * 8


@pytest.mark.parametrize(
    "architecture", ["vit_small_patch16_dinov3", "eva02_tiny_patch14_224", "beit_base_patch16_224"]
)
def test_other_transformers_have_a_class_token_and_four_layers(tmp_path, architecture):
    backbone = resolve_backbone(str(save_backbone(tmp_path, architecture, image_size=64, **SMALL_MODEL_ARGS)))
    embedding = compute_embedding(backbone)
    images = (torch.tensor(IMAGE).permute(2, 0, 1)[None] / 255 - 0.5) / 0.25
    class_token = build_network(backbone).encoder.network.forward_features(images)[0, 0].detach().numpy()
    assert len(embedding) == 5 * 48
    assert embedding[:48] == pytest.approx(class_token, abs=1e-4)
    assert next(Embedder(backbone, "cpu", "fp32")([IMAGE])).embedding == pytest.approx(embedding, abs=1e-3)
    assert len(compute_embedding(set_preprocessing_version(backbone, INITIAL_PREPROCESSING_VERSION))) == 2 * 48


def test_hiera_gives_its_last_two_stages(tmp_path):
    save_backbone(tmp_path, "hiera_tiny_224", image_size=64, img_size=(64, 64), embed_dim=16, stages=(1, 1, 1, 1))
    update_pretrained_cfg(tmp_path, fixed_input_size=True)
    backbone = resolve_backbone(str(tmp_path))
    embedder = Embedder(backbone, "cpu", "fp32")
    assert [layer.shape for layer in embedder.compute_feature_maps(IMAGE)] == [(2, 2, 128), (4, 4, 64)]
    assert next(embedder([IMAGE])).embedding == pytest.approx(compute_embedding(backbone), abs=1e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first_call", ["inference", "trace", "export"])
def test_pooling_weights_are_memoized_and_support_autograd(backbone, monkeypatch, first_call):
    module = build_network(resolve_backbone(str(backbone)))
    pixels = torch.tensor(IMAGE[None, :48, :48])
    expected = module(pixels)[0]
    state_names = list(module.state_dict())
    module._pooling_weights.clear()
    if first_call == "inference":
        with torch.inference_mode():
            module(pixels)
    elif first_call == "trace":
        torch.jit.trace(module, pixels, check_trace=False)
    else:
        torch.export.export(module, (pixels,))
    module(pixels)[0].sum().backward()
    monkeypatch.delattr("clearcbm.encoders.network.compute_pooling_weights")
    assert torch.equal(module(pixels)[0], expected)
    assert list(module.state_dict()) == state_names


def test_unknown_preprocessing_version_is_rejected(backbone):
    with pytest.raises(cc.InputError, match="unknown preprocessing version 'centre-crop': upgrade"):
        set_preprocessing_version(resolve_backbone(str(backbone)), "centre-crop")


def test_timm_name_determines_the_architecture(tmp_path, monkeypatch):
    """The QuickGELU variants of CLIP share their repositories with the plain ones."""
    name = "vit_base_patch32_clip_quickgelu_224.openai"
    directory = save_backbone(
        tmp_path, "vit_base_patch32_clip_224", image_size=64, patch_size=32, embed_dim=768, depth=12
    )
    monkeypatch.setattr("clearcbm.encoders.hub.fetch_snapshot", lambda _: directory)
    monkeypatch.setattr("clearcbm.encoders.hub.find_snapshots", lambda *_: [directory])
    network = build_network(resolve_backbone(name)).encoder.network
    assert isinstance(network.blocks[0].mlp.act, timm.layers.QuickGELU)
    assert torch.equal(network.cls_token, load_file(directory / "model.safetensors")["cls_token"])


@pytest.fixture
def hub(backbone, tmp_path, monkeypatch):
    """A fake hub on loopback, which serves the same backbone in every repository."""
    requests = SimpleNamespace(paths=[], agents=[])

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.paths.append(self.path)
            requests.agents.append(self.headers["User-Agent"])
            file = backbone / self.path.rpartition("/")[2]
            content = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", f'"{file.stem}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", str(10**9))  # too large for the HTTP client
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield requests
        server.shutdown()


RESOLVE_SCRIPT = """import sys
from clearcbm import InputError
from clearcbm.encoders.backbone import resolve_backbone
for name in sys.argv[1:]:
    try:
        print(resolve_backbone(name).image_size, "torch" in sys.modules)
    except InputError as error:
        print(error)"""


def test_names_are_looked_up_in_their_own_repositories_once(hub):
    names = ["hf-hub:a/b@v2", "resnet18.a1_in1k", "rdnet_tiny.nv_in1k"]
    run_python(RESOLVE_SCRIPT, *names)
    assert {path.rpartition("/")[0] for path in hub.paths} == {
        "/a/b/resolve/v2",
        "/timm/resnet18.a1_in1k/resolve/main",
        "/naver-ai/rdnet_tiny.nv_in1k/resolve/main",
    }
    hub.paths.clear()
    assert run_python(RESOLVE_SCRIPT, *names).splitlines() == ["48 False", "48 False", "48 True"]
    assert not hub.paths


def test_telemetry_is_off_even_if_the_hub_client_was_imported_first(hub, monkeypatch):
    for name in ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        monkeypatch.delenv(name, raising=False)
    preamble = "from huggingface_hub import constants; assert not constants.HF_HUB_DISABLE_TELEMETRY\n"
    run_python(preamble + RESOLVE_SCRIPT, "hf-hub:a/b")
    assert hub.paths and all(path.startswith("/a/b/resolve/") for path in hub.paths)
    assert not any("torch/" in agent or "agent/" in agent for agent in hub.agents)


def test_unwritable_hub_cache_is_reported(hub, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "file" / "hub"))
    assert "set HF_HUB_CACHE to a writable directory" in run_python(RESOLVE_SCRIPT, "hf-hub:a/b")


def test_local_file_is_never_looked_up_on_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    existing_names = ["weights.pth", "resnet18.a1_in1k", "site_7_patients.final"]
    for name in existing_names:
        (tmp_path / name).touch()
    names = [*existing_names, "mistyped.safetensors", "runs/best.ckpt"]
    assert ["names a file" in line for line in run_python(RESOLVE_SCRIPT, *names).splitlines()] == [True] * len(names)
    assert not hub.paths
