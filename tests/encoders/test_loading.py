"""Decoding in worker processes, as for a GPU. The network here is a fake that returns some of its input pixels."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support.helpers import run_python

import clearcbm as cc
from clearcbm.encoders import embedder as embedder_module
from clearcbm.encoders import loading
from clearcbm.encoders.backbone import resolve_backbone
from clearcbm.encoders.cache import EmbeddingCache

pytestmark = pytest.mark.full


class PixelRuntime:
    name = "pixels"
    batch_size = 4

    def __init__(self):
        self.image_counts = []

    def __call__(self, pixels, return_feature_maps=False):
        self.image_counts.append(len(pixels))
        return [pixels[:, ::8, ::8].reshape(len(pixels), -1).astype(np.float32)]


@pytest.fixture
def embedder(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(embedder_module, "MIN_POOL_IMAGES", 8)
    monkeypatch.setattr(embedder_module, "_create_runtime", lambda *_: PixelRuntime())
    instance = embedder_module.Embedder(resolve_backbone(str(backbone)), thread_count=2)
    instance.cache = EmbeddingCache(tmp_path / "cache.sqlite")
    return instance


@pytest.fixture
def pools(monkeypatch):
    """The pools that were started."""
    started = []
    enter = loading.DecoderPool.__enter__
    monkeypatch.setattr(loading.DecoderPool, "__enter__", lambda pool: started.append(pool) or enter(pool))
    return started


@pytest.fixture
def paths(tmp_path):
    rng = np.random.default_rng(0)
    files = [tmp_path / f"{index}.jpg" for index in range(120)]
    for file in files:
        Image.fromarray(rng.integers(0, 256, (60, 50, 3), np.uint8)).save(file)
    return files


def summarize_results(results):
    return [(result.error, result.fingerprint, np.asarray(result.embedding).tolist()) for result in results]


def test_workers_give_the_results_of_threads_in_order(embedder, paths, pools, tmp_path):
    paths[9].write_bytes(b"damaged")
    sources = [*paths[:50], tmp_path / "missing.jpg", np.zeros((9, 9, 3), np.uint8), *paths[50:]]
    list(embedder(paths[20:27]))  # so that some batches mix cache hits with misses
    assert not pools
    actual = summarize_results(embedder(sources))
    assert len(pools) == 1
    assert sum(embedder.runtime.image_counts) == 120
    assert summarize_results(embedder(sources)) == actual
    assert sum(embedder.runtime.image_counts) == 121  # only the array is embedded again
    embedder.cache = None
    assert actual == summarize_results(result for source in sources for result in embedder([source]))


def test_closing_a_stream_stops_the_workers_and_frees_their_memory(embedder, paths, pools):
    stream = embedder(paths)
    next(stream)
    workers = list(pools[0]._executor._processes.values())
    stream.close()
    assert [worker.is_alive() for worker in workers] == [False, False]
    with pytest.raises(FileNotFoundError):
        loading.SharedMemory(pools[0]._memory.name)


def test_a_terminated_worker_gives_an_error_and_keeps_finished_images(embedder, paths, pools):
    stream = embedder(paths)
    next(stream)
    os.kill(next(iter(pools[0]._executor._processes)), 9)
    with pytest.raises(cc.InputError, match="decodes images was terminated"):
        list(stream)
    assert next(embedder(paths[:1])).uncached_digest is None


def test_threads_decode_if_shared_memory_is_too_small(embedder, paths, pools, monkeypatch):
    monkeypatch.setattr(loading, "SHARED_MEMORY_MOUNT", paths[0].parent)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert [result.error for result in embedder(paths)] == [None] * len(paths)
    assert not pools


def test_a_script_needs_no_main_guard(backbone, paths, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""from pathlib import Path
from clearcbm.encoders import backbone, loading
print("started")
with loading.DecoderPool(backbone.resolve_backbone({str(backbone)!r}).preprocessing, 1, 1, 1) as pool:
    with pool.load_batch([Path({str(paths[0])!r})], None) as batch:
        print(batch.results[0].is_pending)""")
    output = run_python("import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", Path(script))
    assert output.split() == ["started", "True"]
