"""The CPU runtime. The converted graph is cached, so that later runs do not import torch."""

import os
import shutil
import sys
import threading
import warnings
import zlib
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeAlias

import numpy as np

from clearcbm.encoders.backbone import BackboneSpec
from clearcbm.utils.arrays import Array, FloatArray
from clearcbm.utils.files import get_cache_directory, reserve_staging_path
from clearcbm.utils.progress import log

# Importing OpenVINO sends telemetry, unless the import of this module fails.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402

InferRequest: TypeAlias = Any  # OpenVINO's types are not checked

GRAPH_FILENAME = "graph.xml"
GRAPH_WEIGHTS_FILENAME = "graph.bin"
CHECKSUM_FILENAME = "checksum"
CONVERSION_TOLERANCE = 1e-3  # as a fraction of the largest value in the embedding
ISAS_WITHOUT_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")


class ConversionError(RuntimeError):
    """OpenVINO cannot express this architecture."""


class ConvertedBackbone:
    """The cached OpenVINO graph of a backbone, converted on first use. `get_graph_path` verifies its checksum."""

    def __init__(self, backbone: BackboneSpec) -> None:
        self.backbone = backbone
        openvino_version = openvino.__version__.split("-")[0]
        self.directory = get_cache_directory() / "backbones" / f"{backbone.network_identity}-{openvino_version}"
        if not (self.directory / CHECKSUM_FILENAME).is_file():
            self._rebuild_graph()

    def get_graph_path(self) -> Path:
        if not _has_valid_checksum(self.directory):
            self._rebuild_graph()
        return self.directory / GRAPH_FILENAME

    def _rebuild_graph(self) -> None:
        from filelock import FileLock

        parent = self.directory.parent
        parent.mkdir(parents=True, exist_ok=True)
        with FileLock(parent / "lock"):
            if _has_valid_checksum(self.directory):  # another process converted it while this one waited
                return
            shutil.rmtree(self.directory, ignore_errors=True)
            log.info("Preparing the backbone for this processor. This happens once.")
            _save_graph(_convert_backbone(self.backbone), self.directory)


def _convert_backbone(backbone: BackboneSpec) -> openvino.Model:
    import torch

    from clearcbm.encoders.network import build_network

    module = build_network(backbone)
    shape = (1, backbone.image_size, backbone.image_size, 3)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            traced = torch.jit.trace(module, torch.zeros(shape, dtype=torch.uint8), check_trace=False)
            graph = openvino.convert_model(traced, input=[(openvino.PartialShape(shape), openvino.Type.u8)])
            if backbone.is_module:  # it may use operators that no test here covers
                pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
                expected = module(torch.from_numpy(pixels))[0].numpy()
                actual = openvino.Core().compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(pixels)[0]
                np.testing.assert_allclose(actual, expected, atol=CONVERSION_TOLERANCE * np.abs(expected).max())
            return graph
    except Exception as error:  # the tracer and the converter have many error types
        raise ConversionError(str(error)) from error


def _save_graph(graph: openvino.Model, directory: Path) -> None:
    try:
        with reserve_staging_path(directory) as staging:
            staging.mkdir()
            openvino.save_model(graph, staging / GRAPH_FILENAME, compress_to_fp16=False)
            (staging / CHECKSUM_FILENAME).write_bytes(_compute_checksum(staging))
            staging.rename(directory)
    except (OSError, RuntimeError) as error:
        raise OSError(f"cannot write to the cache in {directory.parent}: check the free disk space") from error


def _has_valid_checksum(directory: Path) -> bool:
    try:
        return (directory / CHECKSUM_FILENAME).read_bytes() == _compute_checksum(directory)
    except OSError:
        return False


def _compute_checksum(directory: Path) -> bytes:
    """Compute a CRC-32 of the graph files. It runs at every start-up, and only has to detect accidental corruption."""
    crc = 0
    for name in (GRAPH_FILENAME, GRAPH_WEIGHTS_FILENAME):
        with (directory / name).open("rb") as file:
            while block := file.read(1 << 20):
                crc = zlib.crc32(block, crc)
    return f"{crc:08x}".encode()


def _has_bf16(core: openvino.Core) -> bool:
    """Return whether bf16 works. OpenVINO reports it even if ONEDNN_MAX_CPU_ISA excludes it, then fails to compile."""
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in ISAS_WITHOUT_BF16:
        return False
    return core.get_property("CPU", "INFERENCE_PRECISION_HINT") == openvino.Type.bf16


class OpenVinoRuntime:
    """Runs one image per core, which keeps the CPU caches warm and makes results independent of the batch."""

    batch_size = 1

    def __init__(self, backbone: BackboneSpec, precision: str, thread_count: int) -> None:
        self.thread_count = thread_count
        self.core = openvino.Core()
        self.precision = "bf16" if precision == "auto" and _has_bf16(self.core) else "f32"
        self.name = f"openvino {self.precision}"
        self.converted_backbone = ConvertedBackbone(backbone)
        self.lock = threading.Lock()
        self.idle_requests: SimpleQueue[InferRequest] | None = None  # not compiled while the cache has every image

    def __call__(self, pixels: Array, return_feature_maps: bool = False) -> list[FloatArray]:
        with self.lock:
            if self.idle_requests is None:
                self.idle_requests = self._compile_graph()
        request = self.idle_requests.get()
        try:
            request.input_tensors[0].data[:] = pixels
            request.start_async()
            request.wait()
            outputs = request.output_tensors if return_feature_maps else request.output_tensors[:1]
            return [np.array(tensor.data) for tensor in outputs]
        finally:
            self.idle_requests.put(request)

    def _compile_graph(self) -> SimpleQueue[InferRequest]:
        config = {
            "NUM_STREAMS": self.thread_count,
            "INFERENCE_NUM_THREADS": self.thread_count,
            "INFERENCE_PRECISION_HINT": self.precision,
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": True,
        }
        compiled = self.core.compile_model(self.converted_backbone.get_graph_path(), "CPU", config)
        requests: SimpleQueue[InferRequest] = SimpleQueue()
        for _ in range(self.thread_count):
            request = compiled.create_infer_request()
            # The bindings deadlock if two threads make their first use of `Tensor.data` at once, so it is made here.
            request.input_tensors[0].data[:] = 0
            requests.put(request)
        return requests
