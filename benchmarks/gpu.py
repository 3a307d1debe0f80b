"""`predict` and a cold `fit` on CUDA, against a bf16 DataLoader loop that only embeds, and against the network alone.

The files are synthetic variants of wbcatt's images. BENCH_IMAGES sets their number.
"""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed
from PIL import Image

import clearcbm as cc
from benchmarks import peers
from benchmarks.common import CLEARCBM, COMPARISON_HEADER, Cost, Row, format_comparison, time_command, time_function
from benchmarks.datasets import read_wbcatt_frame
from benchmarks.embedding import compute_min_cosine, time_uncached_predict
from clearcbm.utils.arrays import iter_slices

IMAGE_COUNT = int(os.environ.get("BENCH_IMAGES", 30_000))
FILE_SIZES = ((224, 224), (1024, 768))
PEER_BATCH_SIZES = (64, 256)
MAX_CROP = 12  # pixels from each edge


def write_variants(sources: Sequence[Path], paths: Sequence[Path], size: tuple[int, int], seed: int) -> None:
    """Write a random crop of each source. Sensor-like noise gives an enlarged one a photograph's file size."""
    rng = np.random.default_rng(seed)
    noise = Image.fromarray(rng.integers(256, size=size[::-1], dtype=np.uint8)).convert("RGB")
    for source, path in zip(sources, paths, strict=True):
        image = Image.open(source)
        left, top, right, bottom = rng.uniform(0, MAX_CROP, 4)
        variant = image.resize(size, Image.Resampling.BILINEAR, (left, top, image.width - right, image.height - bottom))
        Image.blend(variant, noise, 0.04).save(path, quality=90)


def write_table(directory: Path, size: tuple[int, int]) -> tuple[Path, list[Path]]:
    """Write `IMAGE_COUNT` variants of `size` and their table, in which each keeps its source's split."""
    frame = read_wbcatt_frame().sample(IMAGE_COUNT, replace=True, random_state=0)
    sources = list(frame.image)
    paths = [directory / f"{index:06}.jpg" for index in range(IMAGE_COUNT)]
    Parallel(-1)(
        delayed(write_variants)(sources[block], paths[block], size, block.start)
        for block in iter_slices(IMAGE_COUNT, 256)
    )
    frame.assign(image=[path.name for path in paths]).to_csv(directory / "cases.csv", index=False)
    return directory / "cases.csv", paths


def time_network(batch_size: int = 256) -> Cost:
    """Time the peer's network on IMAGE_COUNT images that are already on the device."""
    network = peers.create_timm_network()[0].cuda()
    images = torch.randn(batch_size, 3, 224, 224, device="cuda")

    def run_batches() -> None:
        with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16):
            for _ in range(20):
                network(images)
        torch.cuda.synchronize()

    return Cost(time_function(run_batches).seconds / (20 * batch_size) * IMAGE_COUNT)


def time_cold_command(directory: Path, *arguments: object) -> Cost:
    with tempfile.TemporaryDirectory(dir=directory) as cache:
        return time_command(*CLEARCBM, *arguments, cache=Path(cache))


def compare_with_dataloader(directory: Path, size: tuple[int, int]) -> Iterator[Row]:
    table, paths = write_table(directory, size)
    title = f"{IMAGE_COUNT:,} JPEGs of {size[0]} x {size[1]}"
    loop = peers.create_dataloader_loop()
    loop(paths[:256], 256)
    batch_size = min(
        PEER_BATCH_SIZES, key=lambda candidate: time_function(lambda: loop(paths[:8192], candidate), 1).seconds
    )
    peer = f"DataLoader, batch {batch_size}"
    peer_process = time_command(sys.executable, "-m", "benchmarks.peers", "dataloader", directory, batch_size)

    model_directory = directory / "model"
    fit_cost = time_cold_command(directory, "fit", table, "--image-size", 224, "--out", model_directory)
    yield format_comparison(f"{title}: cold `fit`", fit_cost, peer, peer_process)
    predict_cost = time_cold_command(directory, "predict", model_directory, table, "--out", directory / "out.csv")
    yield format_comparison(f"{title}: `predict`", predict_cost, peer, peer_process)

    model = cc.load(model_directory)
    loop_cost = time_function(lambda: loop(paths, batch_size), 1)
    yield format_comparison(
        f"{title}: Python, after start-up", time_uncached_predict(model, paths, directory), peer, loop_cost
    )


def benchmark_gpu(scratch_directory: Path) -> Iterator[Row]:
    yield COMPARISON_HEADER
    if not torch.cuda.is_available():
        yield "Skipped: there is no CUDA device", "", "", "", ""
        return
    yield f"The network alone, on {torch.cuda.get_device_name()}", "", "timm in bf16", str(time_network()), ""
    for size in FILE_SIZES:
        directory = scratch_directory / str(size[0])
        directory.mkdir()
        yield from compare_with_dataloader(directory, size)
    paths = list(read_wbcatt_frame().image[:64])
    content = paths[0].read_bytes()
    for precision in ("auto", "fp32"):
        model = cc.load(directory / "model", precision=precision)
        name = model.embedder().runtime.name
        yield f"Lowest cosine to the CPU, 64 images ({name})", f"{compute_min_cosine(model, paths):.7f}", "", "", ""
        yield format_comparison(f"One image ({name})", time_function(partial(model.predict, content), 21))
