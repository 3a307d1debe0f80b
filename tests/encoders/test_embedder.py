import os
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from support.helpers import COMMAND, run_python, save_backbone

import clearcbm as cc
from clearcbm.encoders.backbone import resolve_backbone
from clearcbm.encoders.cache import EmbeddingCache
from clearcbm.encoders.embedder import CPU_CACHE_WRITE_INTERVAL, Embedder
from clearcbm.encoders.pooling import attribute_to_cells
from clearcbm.encoders.torch_runtime import TorchRuntime
from clearcbm.utils.arrays import normalize_rows

pytestmark = pytest.mark.full


def compute_embeddings(embedder, sources):
    return np.stack([result.embedding for result in embedder(sources)])


def record_network_calls(embedder):
    """Return a list that gains an item for each image that reaches the network."""
    runtime = embedder.runtime
    calls = []

    def record_call(pixels):
        calls.append(1)
        return runtime(pixels)

    record_call.batch_size = 1
    embedder.runtime = record_call
    return calls


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [("vit_tiny_patch16_224", {"reg_tokens": 2}), ("resnet10t", {}), ("convnext_atto", {})],
)
def test_the_runtimes_agree_with_torch_in_fp32(image_model, tmp_path, architecture, arguments):
    backbone = resolve_backbone(str(save_backbone(tmp_path, architecture, image_size=64, **arguments)))
    default_embedder = Embedder(backbone, "cpu")
    fp32_embedder = Embedder(backbone, "cpu", "fp32")
    torch_runtime = TorchRuntime(backbone, "fp32", "cpu", batch_size=4)
    pixels = np.stack([default_embedder.decode_pixels(path) for path in image_model.images[:3]])
    reference = torch_runtime(pixels)[0]
    assert fp32_embedder.runtime.name == "openvino f32"
    assert compute_embeddings(fp32_embedder, image_model.images[:3]) == pytest.approx(reference, rel=1e-3, abs=1e-4)
    assert (
        normalize_rows(compute_embeddings(default_embedder, image_model.images[:3])) * normalize_rows(reference)
    ).sum(axis=1).min() > 0.999
    assert (torch_runtime(pixels[:1])[0] == reference[:1]).all()


def test_cell_attributions_sum_to_the_pooled_contribution(image_model, backbone):
    embedder = Embedder(resolve_backbone(str(backbone)), "cpu", "fp32")
    rng = np.random.default_rng(0)
    mean = rng.normal(size=240)
    weights = rng.normal(size=(240, 3))
    expected = (compute_embeddings(embedder, image_model.images[:1])[0] - mean)[48:] @ weights[48:]
    terms = attribute_to_cells(embedder.compute_feature_maps(image_model.images[0]), mean, weights)
    assert terms.sum(axis=(0, 1)) == pytest.approx(expected, abs=1e-3)


def test_cache_is_keyed_by_content_not_by_name_or_mtime(image_model, backbone, tmp_path, monkeypatch):
    monkeypatch.setenv("CLEARCBM_CACHE", str(tmp_path / "cache"))
    embedder = Embedder(resolve_backbone(str(backbone)))
    file = tmp_path / "a.bmp"
    calls = record_network_calls(embedder)
    embeddings = []
    for image in (image_model.images[0], image_model.images[1], image_model.images[0]):
        Image.open(image).save(file)
        os.utime(file, (1, 1))
        embeddings.append(compute_embeddings(embedder, [file]))
    assert (embeddings[0] != embeddings[1]).any() and (embeddings[0] == embeddings[2]).all() and len(calls) == 2
    other_embedder = Embedder(resolve_backbone(str(save_backbone(tmp_path / "other", seed=1))))
    assert (compute_embeddings(other_embedder, [file]) != embeddings[0]).any()


def test_killed_run_preserves_the_cache_and_the_previous_output(image_model, tmp_path, monkeypatch):
    monkeypatch.setenv("CLEARCBM_CACHE", str(tmp_path / "cache"))
    (output_path := tmp_path / "out.jsonl").write_text("earlier")
    script = """import os, sys, clearcbm.cli.main, clearcbm.api.case
def kill_process(case):
    if case.image.endswith('150.jpg'): os.kill(os.getpid(), 9)
    return {}
clearcbm.api.case.Case.to_dict = kill_process
clearcbm.cli.main.main(sys.argv[1:])"""
    killed_run = subprocess.run(
        [COMMAND[0], "-c", script, "predict", image_model.directory, image_model.table, "--out", output_path]
    )
    assert killed_run.returncode == -9 and output_path.read_text() == "earlier"
    model = cc.load(image_model.directory)
    calls = record_network_calls(model.embedder())
    assert [case.to_dict() for case in model.predict(image_model.images)] == [
        case.to_dict() for case in image_model.model.predict(image_model.images)
    ]
    assert len(calls) <= 240 - 150 + CPU_CACHE_WRITE_INTERVAL


def test_first_images_on_several_threads_never_deadlock(image_model):
    code = """import os, signal, sys, numpy, clearcbm, clearcbm.encoders.openvino_runtime
model = clearcbm.load(sys.argv[1], device="cpu")
for _ in range(30):  # each child uses the runtime for the first time in its process
    if not os.fork():
        signal.alarm(30)
        list(model.embedder()([numpy.zeros((8, 8, 3), "uint8")] * 8))
        os._exit(0)
    print(os.wait()[1])"""
    assert set(run_python(code, image_model.directory).split()) == {"0"}


def test_two_runs_share_one_cache(image_model, tmp_path, monkeypatch):
    monkeypatch.setenv("CLEARCBM_CACHE", str(tmp_path / "cache"))
    processes = [
        subprocess.Popen(
            [*COMMAND, "predict", image_model.directory, image_model.table, "--out", tmp_path / f"{name}.jsonl"],
            stderr=subprocess.PIPE,
        )
        for name in "ab"
    ]
    assert [b"without the cache" in process.communicate()[1] or process.returncode for process in processes] == [0, 0]
    assert (tmp_path / "a.jsonl").read_text() == (tmp_path / "b.jsonl").read_text()


def test_changed_weights_are_rejected_and_moved_weights_load(image_model, backbone, tmp_path):
    directory = shutil.copytree(backbone, tmp_path / "backbone")
    cc.ConceptBottleneck(backbone=directory).fit(image_model.table).save(tmp_path / "m")
    save_backbone(directory, seed=1)
    with pytest.raises(cc.InputError, match="differ from those the model was fitted with"):
        cc.load(tmp_path / "m").predict(image_model.images[0])
    assert (
        cc.load(tmp_path / "m", backbone=backbone).predict(image_model.images[0])[0].concepts
        == image_model.model.predict(image_model.images[0])[0].concepts
    )


def test_a_warm_prediction_needs_no_torch(image_model):
    code = """import sys, clearcbm
case = clearcbm.load(sys.argv[1], device="cpu").predict(open(sys.argv[2], "rb").read())[0]
print(case.error, "torch" in sys.modules)"""
    assert run_python(code, image_model.directory, image_model.images[0]).split() == ["None", "False"]


def flip_embedding_bit(path, vector):
    content = bytearray(path.read_bytes())
    content[content.index(vector.tobytes()[:16]) + 3] ^= 0x40
    path.write_bytes(content)


@pytest.mark.parametrize(
    "corrupt_file",
    [
        flip_embedding_bit,
        lambda path, _: path.write_bytes(b"damaged" * 100),
        lambda path, _: path.write_bytes(path.read_bytes()[:5000]),
        lambda path, _: path.write_bytes(path.read_bytes().replace(b"record BLOB", b"recurd BLOB")),
        lambda path, _: path.write_bytes(path.read_bytes().replace(b"CREATE TABLE", b"CREATE \xff\xffBLE")),
    ],
    ids=["embedding", "overwritten", "truncated", "column", "schema"],
)
def test_corrupt_cache_is_rebuilt(image_model, backbone, tmp_path, corrupt_file):
    def create_embedder():
        embedder = Embedder(resolve_backbone(str(backbone)))
        embedder.cache = EmbeddingCache(tmp_path / "cache.sqlite")
        return embedder

    expected = compute_embeddings(create_embedder(), image_model.images[:1])
    corrupt_file(tmp_path / "cache.sqlite", expected[0])
    for expected_call_count in (1, 0):
        embedder = create_embedder()
        calls = record_network_calls(embedder)
        assert (compute_embeddings(embedder, image_model.images[:1]) == expected).all()
        assert len(calls) == expected_call_count


def test_corrupt_conversion_is_rebuilt_and_abandoned_staging_is_removed(backbone, tmp_path, monkeypatch):
    monkeypatch.setenv("CLEARCBM_CACHE", str(tmp_path))
    image = np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)
    expected = compute_embeddings(Embedder(resolve_backbone(str(backbone)), "cpu"), [image])
    graph = next(tmp_path.glob("backbones/*/graph.xml"))
    weights = graph.with_suffix(".bin")
    abandoned_staging = graph.parent.with_name(f".{graph.parent.stem}.0123abcd.part{graph.parent.suffix}")
    for corrupt_file in (graph.unlink, lambda: weights.write_bytes(bytes(weights.stat().st_size))):
        corrupt_file()
        abandoned_staging.mkdir()
        assert (compute_embeddings(Embedder(resolve_backbone(str(backbone)), "cpu"), [image]) == expected).all()
        assert not abandoned_staging.exists()


def test_backbone_runs_when_onednn_is_limited_to_avx2(image_model, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    code = (
        "import sys, clearcbm as cc; model = cc.load(sys.argv[1], device='cpu');"
        "print(model.predict(open(sys.argv[2], 'rb').read())[0].nearest, model.embedder().runtime.name)"
    )
    assert run_python(code, image_model.directory, image_model.images[0]).strip().endswith(" openvino f32")
