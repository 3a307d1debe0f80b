"""A cold default fit, and prediction with its model, against a plain fp32 torch loop that only embeds.

Each runs in a new process, first with the processor's native instruction set and then restricted to AVX2. The loop's
time is extrapolated from its start-up time and its steady rate on fewer images. Run as a script, this module executes
one of `PROBES`. It does not import torch at the top, so that the loop's start-up time includes that import.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import pandas as pd

import clearcbm as cc
from benchmarks.common import CLEARCBM, COMPARISON_HEADER, Cost, Row, format_comparison, time_command, time_function
from benchmarks.datasets import WBCATT_TABLE, read_wbcatt_frame

FIT_IMAGE_COUNT = 3000
PREDICT_IMAGE_COUNT = 1000
LOOP_IMAGE_COUNT = 192
LOOP_BATCH_SIZES = (1, 4, 16)
AVX2_ENVIRONMENT = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


def benchmark_throughput(scratch_directory: Path) -> Iterator[Row]:
    frame = read_wbcatt_frame().sample(FIT_IMAGE_COUNT + PREDICT_IMAGE_COUNT, random_state=0)
    frame[:FIT_IMAGE_COUNT].to_csv(fit_table := scratch_directory / "fit.csv", index=False)
    frame[FIT_IMAGE_COUNT:].to_csv(predict_table := scratch_directory / "predict.csv", index=False)
    yield COMPARISON_HEADER
    for title, environment in (("Native", {}), ("AVX2", AVX2_ENVIRONMENT)):
        with mock.patch.dict(os.environ, environment, CLEARCBM_CACHE=str(scratch_directory / f"{title}-cache")):
            yield from compare_with_loop(title, fit_table, predict_table, scratch_directory / title)


def compare_with_loop(title: str, fit_table: Path, predict_table: Path, model_directory: Path) -> Iterator[Row]:
    fit_cost = time_command(*CLEARCBM, "fit", fit_table, "--out", model_directory)
    startup_seconds, batch_size, seconds_per_image = map(float, run_probe("loop", fit_table).split())
    predict_cost = time_command(*CLEARCBM, "predict", model_directory, predict_table)
    peer_name = (
        f"timm loop, batch {batch_size:.0f}: {startup_seconds:.1f} s, then {1 / seconds_per_image:.1f} images/s "
        f"as timed on {LOOP_IMAGE_COUNT}"
    )

    def format_row(task: str, cost: Cost, image_count: int) -> Row:
        peer_cost = Cost(startup_seconds + image_count * seconds_per_image)
        return format_comparison(f"{title}: {task}", cost, peer_name, peer_cost)

    def format_fit_row(cost: Cost, image_count: int) -> Row:
        image_size = cc.load(model_directory).calibrated_model.backbone.image_size
        return format_row(f"cold `fit`, {image_count:,} images, {image_size} px", cost, image_count)

    yield format_fit_row(fit_cost, FIT_IMAGE_COUNT)
    yield format_row(f"`predict`, {PREDICT_IMAGE_COUNT:,} new images", predict_cost, PREDICT_IMAGE_COUNT)
    if title == "Native":  # a larger table amortizes the resolution search and the start-up
        empty_cache = model_directory.with_name("full-table-cache")
        full_cost = time_command(*CLEARCBM, "fit", WBCATT_TABLE, "--out", model_directory, cache=empty_cache)
        yield format_fit_row(full_cost, len(read_wbcatt_frame()))
    yield f"{title}: OpenVINO ran", run_probe("kernels", model_directory), "", "", ""


def run_probe(name: str, path: Path) -> str:
    """Return the output of `PROBES[name](path)` in a new process, which reads the instruction set restrictions."""
    command = [sys.executable, "-m", "benchmarks.throughput", name, str(path)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def measure_loop(table: Path) -> str:
    """Return the timm loop's start-up seconds, fastest batch size and seconds per image, separated by spaces."""
    paths = list(map(Path, pd.read_csv(table).image[:LOOP_IMAGE_COUNT]))
    start = time.perf_counter()
    from benchmarks.peers import create_timm_loop

    loop = create_timm_loop()
    startup_seconds = time.perf_counter() - start
    loop(paths[:4], 4)
    batch_size = min(LOOP_BATCH_SIZES, key=lambda size: time_function(lambda: loop(paths[:16], size), 1).seconds)
    return f"{startup_seconds} {batch_size} {time_function(lambda: loop(paths, batch_size), 1).seconds / len(paths)}"


def profile_kernels(model_directory: Path) -> str:
    """Return OpenVINO's precision, and the fraction of its profiled time that is spent in AVX-512 or AMX kernels."""
    from clearcbm.encoders.openvino_runtime import OpenVinoRuntime

    runtime = cc.load(model_directory).embedder().runtime
    assert isinstance(runtime, OpenVinoRuntime)
    settings = {"INFERENCE_PRECISION_HINT": runtime.precision, "PERF_COUNT": True}
    graph_path = runtime.converted_backbone.get_graph_path()
    request = runtime.core.compile_model(graph_path, "CPU", settings).create_infer_request()
    request.input_tensors[0].data[:] = 0
    for _ in range(10):
        request.infer()
    kernels = [(node.exec_type, node.cpu_time.total_seconds()) for node in request.profiling_info]
    total_seconds = sum(seconds for _, seconds in kernels)
    post_avx2_seconds = sum(seconds for name, seconds in kernels if "avx512" in name or "amx" in name)
    return f"{runtime.precision}, with {post_avx2_seconds / total_seconds:.0%} of its time in AVX-512 or AMX"


PROBES = {"loop": measure_loop, "kernels": profile_kernels}

if __name__ == "__main__":
    print(PROBES[sys.argv[1]](Path(sys.argv[2])))
