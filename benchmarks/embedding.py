"""Speed from JPEG files with an empty cache: prediction in Python, and a complete fit."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import clearcbm as cc
from benchmarks import peers
from benchmarks.common import CLEARCBM, COMPARISON_HEADER, Cost, Row, format_comparison, time_command, time_function
from benchmarks.datasets import fit_wbcatt, read_wbcatt_frame, write_large_jpegs
from clearcbm.encoders.cache import EmbeddingCache
from clearcbm.encoders.torch_runtime import TorchRuntime
from clearcbm.utils.arrays import normalize_rows

PEER_BATCH_SIZES = (1, 4, 16, 64)


def benchmark_embedding(scratch_directory: Path) -> Iterator[Row]:
    """Time `predict` on small and large JPEGs, against peers that only embed them."""
    dataset, _ = fit_wbcatt()
    model_directory = scratch_directory / "model"
    cc.ConceptBottleneck(image_size=224).fit(dataset).save(model_directory)  # the peers' image size
    default_model = cc.load(model_directory)
    fp32_model = cc.load(model_directory, precision="fp32")
    small_paths = dataset.paths[-128:]
    large_paths = write_large_jpegs(scratch_directory, 24)
    loops = {"timm loop": peers.create_timm_loop(), "pytorch-concepts": peers.create_pytorch_concepts_loop()}
    batch_sizes = {name: find_fastest_batch_size(loop, small_paths) for name, loop in loops.items()}
    yield COMPARISON_HEADER
    for title, paths, models in (
        ("128 images, 224 px", small_paths, (default_model, fp32_model)),
        ("24 images, 12 MP", large_paths, (default_model,)),
    ):
        costs = {
            model.embedder().runtime.name: time_uncached_predict(model, paths, scratch_directory) for model in models
        }
        for name, loop in loops.items():
            peer_cost = time_function(partial(loop, paths, batch_sizes[name]), 1)
            for runtime, cost in costs.items():
                yield format_comparison(f"{title} ({runtime})", cost, f"{name}, batch {batch_sizes[name]}", peer_cost)
    cost = time_uncached_predict(default_model, small_paths[:1], scratch_directory)
    peer_cost = time_function(partial(loops["timm loop"], small_paths[:1], 1))
    yield format_comparison("1 image, 224 px", cost, "timm loop", peer_cost)
    min_cosine = compute_min_cosine(default_model, small_paths[:32])
    yield "Lowest cosine to torch in fp32, 32 images", f"{min_cosine:.5f}", "", "", ""


def benchmark_cold_fit(scratch_directory: Path) -> Iterator[Row]:
    """Time `fit` on wbcatt with an empty cache, against pytorch-concepts' CBM, which also embeds each image once.

    BENCH_STEP=n uses every n-th row, for a shorter run.
    """
    frame = read_wbcatt_frame()[:: int(os.environ.get("BENCH_STEP", 1))]
    frame.to_csv(table := scratch_directory / "cases.csv", index=False)
    model_directory = scratch_directory / "model"
    yield f"{len(frame):,} images", "Time, peak memory", "Top-1", "Concept macro-F1"
    for title in ("clearcbm, cold", "clearcbm, warm"):
        cost = time_command(*CLEARCBM, "fit", table, "--out", model_directory, cache=scratch_directory / "cache")
        metrics = cc.load(model_directory).evaluation
        yield title, str(cost), f"{metrics['top1']:.2%}", f"{metrics['concept_macro_f1']:.2%}"
    batch_size = find_fastest_batch_size(peers.create_pytorch_concepts_loop(), list(frame.image))
    output_path = scratch_directory / "peer.txt"
    cost = time_command(sys.executable, "-m", "benchmarks.peers", "fit", table, batch_size, output_path)
    peer_metrics = (f"{float(value):.2%}" for value in output_path.read_text().split())
    yield f"pytorch-concepts, batch {batch_size}", str(cost), *peer_metrics


def find_fastest_batch_size(embed_files: peers.EmbedFiles, paths: Sequence[Path]) -> int:
    """Return the entry of `PEER_BATCH_SIZES` with the lowest time per image, after a warm-up call."""

    def time_per_image(batch_size: int) -> float:
        image_count = max(batch_size, 16)
        return time_function(partial(embed_files, paths[:image_count], batch_size), 1).seconds / image_count

    embed_files(paths[:4], 4)
    return min(PEER_BATCH_SIZES, key=time_per_image)


def time_uncached_predict(model: cc.ConceptBottleneck, paths: Sequence[Path], scratch_directory: Path) -> Cost:
    """Time `model.predict(paths)` after a warm-up call, with a new embedding cache for each repeat."""

    def predict_uncached() -> None:
        model.embedder().cache = EmbeddingCache(Path(tempfile.mkdtemp(dir=scratch_directory), "cache.sqlite"))
        model.predict(paths)

    model.predict(paths[0].read_bytes())
    return time_function(predict_uncached)


def compute_min_cosine(model: cc.ConceptBottleneck, paths: Sequence[Path]) -> float:
    """Return the minimum cosine similarity between the model's embeddings and those of torch in fp32 on the CPU."""
    embedder = model.embedder()
    pixels = np.stack([embedder.decode_pixels(path) for path in paths])
    expected = TorchRuntime(embedder.backbone, "fp32", "cpu", 32)(pixels)[0]
    return float((normalize_rows(model.embed(paths)) * normalize_rows(expected)).sum(axis=1).min())
