"""The CUDA path on a real device. These tests are skipped where there is none."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.helpers import save_backbone

from clearcbm.encoders.backbone import resolve_backbone
from clearcbm.encoders.torch_runtime import TorchRuntime
from clearcbm.utils.arrays import normalize_rows

pytestmark = [pytest.mark.full, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 64, 64, 3), np.uint8)


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    return resolve_backbone(str(save_backbone(tmp_path_factory.mktemp("transformer"), image_size=64)))


def embed_on_cpu(backbone):
    return TorchRuntime(backbone, "fp32", "cpu", batch_size=8)(PIXELS)[0]


@pytest.mark.parametrize("architecture", ["vit_tiny_patch16_224", "resnet18", "convnext_atto"])
def test_fp32_matches_the_cpu_even_if_the_caller_enables_tf32(tmp_path, tf32_backends, architecture):
    backbone = resolve_backbone(str(save_backbone(tmp_path, architecture, image_size=64)))
    runtime = TorchRuntime(backbone, "fp32", "cuda:0", batch_size=16)
    expected = embed_on_cpu(backbone)
    assert np.linalg.norm(runtime(PIXELS)[0] - expected) < 2e-5 * np.linalg.norm(expected)


def test_an_embedding_is_the_same_in_any_batch_and_thread(transformer):
    runtime = TorchRuntime(transformer, "auto", "cuda:0", batch_size=16)
    expected = runtime(PIXELS)[0]
    rng = np.random.default_rng(0)
    selections = [rng.choice(len(PIXELS), size) for size in rng.integers(1, 40, 300)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda selection: runtime(PIXELS[selection])[0], selections))
    assert np.array_equal(np.concatenate(results), expected[np.concatenate(selections)])
    assert np.array_equal(runtime(PIXELS[:1], return_feature_maps=True)[0], expected[:1])
    assert (normalize_rows(expected) * normalize_rows(embed_on_cpu(transformer))).sum(axis=1).min() > 0.999
