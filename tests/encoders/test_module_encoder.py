"""A user's `nn.Module` as the backbone, through the public interface."""

import json
import shutil
import zipfile
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import sklearn.base
import timm
import torch
import torchvision
from fastapi.testclient import TestClient
from safetensors import safe_open
from support.helpers import run_python
from torch import nn

import clearcbm as cc
from clearcbm.encoders.backbone import resolve_backbone
from clearcbm.encoders.module_encoder import export_module
from clearcbm.encoders.network import build_network
from clearcbm.encoders.openvino_runtime import OpenVinoRuntime
from clearcbm.server.app import create_app
from clearcbm.server.queue import ReviewQueue
from clearcbm.training.finetune import trainer

pytestmark = pytest.mark.full

IMAGE_SIZE = 32


class ResearchNetwork(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.normalize = torchvision.transforms.Normalize([0.5] * 3, [0.25] * 3)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(channels, 24, 3, stride=2), nn.BatchNorm2d(24), nn.ReLU(inplace=True))
            for channels in (3, 24)
        )
        self.dropout = nn.Dropout()

    def forward(self, images):
        features = self.normalize(images)
        for block in self.blocks:
            features = block(features)
        return self.dropout(features.mean(dim=(2, 3)))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


class InPlaceNetwork(nn.Module):
    """Has in-place writes, a plain tensor attribute, `no_grad`, tuple results and shapes that use the batch size."""

    def __init__(self):
        super().__init__()
        self.offset = torch.tensor([0.5, 0.4, 0.3]).view(1, 3, 1, 1)
        self.convolution = nn.Conv2d(3, 8, 8, stride=8)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.lstm = nn.LSTM(8, 4, batch_first=True)

    def forward(self, images):
        images -= self.offset
        with torch.no_grad():
            features = self.convolution(images)
        tokens = torch.zeros(len(images), 17, 8, device=images.device)
        tokens[:, 1:] = features.reshape(len(images) * 8, 16).view(-1, 8, 16).transpose(1, 2)
        return self.lstm(self.attention(tokens))[0][:, -1]


class ClosureNetwork(nn.Module):
    """Has a lambda and a hook that capture `self`, and a `train` that returns None."""

    def __init__(self):
        super().__init__()
        self.network = ResearchNetwork()
        self.run_network = lambda images: self.network(images)
        self.activations = {}
        self.network.blocks[0].register_forward_hook(lambda _, inputs, output: self.activations.update(first=output))

    def train(self, mode=True):
        super().train(mode)

    def forward(self, images):
        return torch.cat([self.run_network(images), self.activations["first"].amax(dim=(2, 3))], dim=1)


@pytest.fixture(scope="module")
def module_model(image_model, tmp_path_factory):
    module = ResearchNetwork()
    model = cc.ConceptBottleneck(backbone=module, image_size=IMAGE_SIZE, precision="fp32").fit(image_model.table)
    directory = tmp_path_factory.mktemp("module") / "model"
    model.save(directory)
    return SimpleNamespace(module=module, model=model, directory=directory)


@torch.no_grad()
def run_module(module, pixels):
    module.eval()
    return module(torch.tensor(pixels).permute(0, 3, 1, 2) / 255)


def test_embeddings_equal_the_output_of_the_module(module_model, image_model):
    paths = image_model.images[:3]
    pixels = np.stack([module_model.model.embedder().decode_pixels(path) for path in paths])
    assert module_model.module.training  # the user's object is not modified
    assert module_model.model.embed(paths) == pytest.approx(run_module(ResearchNetwork(), pixels).numpy(), abs=1e-5)
    assert module_model.model.evaluation["concepts"]["colour"]["trusted"]


@pytest.mark.parametrize(
    ("create_module", "has_feature_maps"),
    [
        (InPlaceNetwork, False),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1)), True),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveMaxPool2d(1), nn.Flatten()), False),
        (lambda: nn.DataParallel(ResearchNetwork()), True),
        (ClosureNetwork, False),
        (lambda: nn.Sequential(nn.utils.weight_norm(nn.Conv2d(3, 4, 3)), nn.Flatten()), False),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), Function(torch.squeeze)), True),
        (lambda: Function(lambda images: images[:, :, :1, :1].permute(0, 2, 3, 1)), False),
        (lambda: timm.create_model("vit_tiny_patch16_224", img_size=IMAGE_SIZE, depth=1, num_classes=0), False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_graph_reproduces_the_module_at_any_batch_size(create_module, has_feature_maps):
    module = create_module()
    backbone = resolve_backbone(str(export_module(module, IMAGE_SIZE)))
    network = build_network(backbone)
    assert backbone.has_feature_maps == has_feature_maps
    for batch_size in (1, 6):
        pixels = np.random.default_rng(batch_size).integers(256, size=(batch_size, 32, 32, 3), dtype=np.uint8)
        expected = run_module(module, pixels).reshape(batch_size, -1)
        assert torch.allclose(network(torch.tensor(pixels))[0], expected, atol=1e-5)


def test_compiled_module_is_exported_without_compilation():
    module = torch.compile(ResearchNetwork(), backend=lambda *arguments: pytest.fail("the module was compiled"))
    assert resolve_backbone(str(export_module(module, IMAGE_SIZE))).has_feature_maps


def test_closures_refer_to_the_copy_of_the_module():
    module = ClosureNetwork()
    module(torch.rand(2, 3, IMAGE_SIZE, IMAGE_SIZE))  # stores an activation that has an autograd history
    network = build_network(resolve_backbone(str(export_module(module, IMAGE_SIZE))))
    assert network.encoder.interpreter.graph.parameter_names == [name for name, _ in module.named_parameters()]
    assert module.network.blocks[0][1].num_batches_tracked == 1


@pytest.mark.parametrize(
    ("function", "embedding_dim", "grid_shape"),
    [
        (lambda images: images[:, :, ::8, ::8], 3, (4, 4, 3)),
        (lambda images: images[:, :, ::8, ::8].permute(0, 2, 3, 1), 3, (4, 4, 3)),
        (lambda images: images.flatten(2).transpose(1, 2)[:, :17], 6, (4, 4, 3)),
    ],
    ids=["channels first", "channels last", "class token and patches"],
)
def test_spatial_outputs_become_feature_maps(function, embedding_dim, grid_shape):
    network = build_network(resolve_backbone(str(export_module(Function(function), IMAGE_SIZE))))
    embedding, feature_map = network(torch.zeros(1, IMAGE_SIZE, IMAGE_SIZE, 3, dtype=torch.uint8))
    assert (embedding.shape[1], feature_map.shape[1:]) == (embedding_dim, grid_shape)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Conv2d(1, 4, 3), "It must take RGB images"),
        (Function(lambda images: {"features": images}), "returns a dict"),
        (Function(lambda images: images.mean(dim=(1, 2, 3))), r"tensor of shape \(4,\)"),
        (Function(lambda images: images / 0), "returns NaN or infinity"),
        (Function(lambda images: images / 255 if images.max() > 1 else images), "depends on the pixels"),
        (Function(lambda images: torch.stack([image.flatten() for image in images])), "depends on the batch size"),
        (Function(lambda images: nn.functional.dropout(images, training=True)), "does not reproduce"),
        (Function(lambda images: images * float(images.tolist()[0][0][0][0])), "cannot be saved|does not reproduce"),
        (nn.BatchNorm2d(3, track_running_stats=False), "does not reproduce"),
    ],
)
def test_unsupported_module_is_rejected_with_the_cause(image_model, module, message):
    with pytest.raises(cc.InputError, match=message):
        cc.ConceptBottleneck(backbone=module, image_size=IMAGE_SIZE).fit(image_model.table)


def test_saved_model_loads_without_the_source_the_cache_or_pickle(module_model, image_model, tmp_path, monkeypatch):
    directory = shutil.copytree(module_model.directory, tmp_path / "moved")
    monkeypatch.setenv("CLEARCBM_CACHE", str(tmp_path / "empty"))
    code = """import sys, clearcbm
sys.addaudithook(lambda event, arguments: event == "pickle.find_class" and sys.exit("a pickle was loaded"))
print(list(clearcbm.load(sys.argv[1]).predict(sys.argv[2])[0].concepts.values()))"""
    expected = list(module_model.model.predict(image_model.images[0])[0].concepts.values())
    assert json.loads(run_python(code, directory, image_model.images[0])) == expected
    files = [path for path in directory.rglob("*") if path.is_file()]
    assert not any(zipfile.is_zipfile(path) or str(tmp_path.parent).encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize("operator_name", ["from_file.default", "__class__.__call__", "os.system"])
def test_graph_with_another_kind_of_operator_is_rejected(tmp_path, operator_name):
    directory = shutil.copytree(export_module(ResearchNetwork(), IMAGE_SIZE), tmp_path / "backbone")
    with safe_open(directory / "model.safetensors", "pt") as file:
        graph = json.loads(file.metadata()["graph"])
    graph["calls"][0]["op"] = operator_name
    safetensors.torch.save_file({}, directory / "model.safetensors", {"graph": json.dumps(graph)})
    with pytest.raises(cc.InputError, match="is not a tensor operator"):
        build_network(resolve_backbone(str(directory)))


def test_cache_is_keyed_by_weights_and_graph(module_model, image_model, monkeypatch):
    modules = [ResearchNetwork(), ResearchNetwork(seed=1), nn.Sequential(ResearchNetwork(), nn.Tanh())]
    identities = [resolve_backbone(str(export_module(module, IMAGE_SIZE))).identity for module in modules]
    assert len(set(identities)) == 3
    monkeypatch.delattr(OpenVinoRuntime, "__call__")  # every embedding must come from the cache
    clone = sklearn.base.clone(module_model.model)
    assert clone.fit(image_model.table).evaluation == module_model.model.evaluation
    loaded_clone = sklearn.base.clone(cc.load(module_model.directory))
    assert loaded_clone.set_params(seed=1).fit(image_model.table).calibrated_model.backbone.identity == identities[0]


def test_setting_another_module_of_the_same_class_discards_the_fit(module_model, image_model):
    model = sklearn.base.clone(module_model.model).fit(image_model.table)
    with pytest.raises(cc.InputError, match="not fitted"):
        model.set_params(backbone=ResearchNetwork(seed=1)).predict(image_model.images[0])


def test_heat_map_is_on_the_grid_before_global_pooling(module_model, image_model):
    heat_maps = module_model.model.predict(image_model.images[0])[0].heat_maps()
    assert {heat_map.shape for heat_map in heat_maps.values()} == {(7, 7)}


def test_module_without_a_feature_map_explains_without_heat_maps(cli, image_model, tmp_path):
    module = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
    model = cc.ConceptBottleneck(backbone=module, image_size=IMAGE_SIZE).fit(image_model.table)
    model.save(tmp_path / "model")
    with pytest.raises(cc.InputError, match="no feature map"):
        model.predict(image_model.images[0])[0].heat_maps()
    cli("explain", tmp_path / "model", image_model.images[0], "--out", tmp_path / "case.html")
    assert (tmp_path / "case.html").read_text().count("<img") == 1
    client = TestClient(create_app(ReviewQueue(model, [], tmp_path / "store")), base_url="http://localhost")
    assert client.get("/api/model").json()["heat_maps"] is False


def test_onnx_export_matches_the_model(module_model, image_model, tmp_path):
    model = cc.load(module_model.directory)
    model.export(tmp_path / "model.onnx")
    paths = image_model.images[:5]
    pixels = np.stack([model.embedder().decode_pixels(path) for path in paths])
    (scores,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["concepts"], {"pixels": pixels})
    assert scores == pytest.approx(np.stack([case.scores for case in model.predict(paths)]), abs=1e-3)


def test_onnx_export_of_an_unsupported_operation_is_rejected_with_the_cause(image_model, tmp_path):
    channel_mask = torch.tensor([True, False, True])
    module = Function(lambda images: images[:, channel_mask])
    model = cc.ConceptBottleneck(backbone=module, image_size=IMAGE_SIZE).fit(image_model.table)
    with pytest.raises(cc.InputError, match=r"cannot export the backbone Function to ONNX .*data-dependent"):
        model.export(tmp_path / "model.onnx")


def test_finetuning_trains_the_last_block_of_a_copy(image_model, tmp_path, monkeypatch):
    losses = iter([3, 2])
    monkeypatch.setattr(trainer._Trainer, "_compute_held_out_loss", lambda instance: next(losses))
    module = ResearchNetwork()
    model = cc.ConceptBottleneck(backbone=module, image_size=IMAGE_SIZE, finetune=True, finetune_blocks=1, epochs=1)
    model.fit(image_model.table).save(tmp_path / "model")
    weights = safetensors.torch.load_file(next(tmp_path.glob("model/backbone-*/model.safetensors")))
    changed_names = {name for name, tensor in module.named_parameters() if not torch.equal(tensor, weights[name])}
    assert changed_names == {f"blocks.1.{index}.{name}" for index in (0, 1) for name in ("weight", "bias")}
    assert cc.load(tmp_path / "model").predict(image_model.images[0])[0].error is None
