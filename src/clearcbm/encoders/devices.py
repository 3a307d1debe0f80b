"""Selection of the compute device."""

import ctypes
import os
import platform
import re
import sys

from clearcbm.utils.errors import InputError, format_option
from clearcbm.utils.progress import log


def choose_device(device: str) -> str:
    """Resolve `device` to cpu, mps or cuda:N. Under torchrun, auto and cuda give each local rank its own GPU.

    Importing torch takes seconds, so it is imported only if a GPU driver is installed.
    """
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise InputError(f"unknown device {device!r}: use auto, cpu, cuda, cuda:N or mps")
    if device == "cpu":
        return "cpu"
    if device == "auto":
        return _find_working_gpu() if _has_gpu_driver() else "cpu"
    gpus = _list_gpus()
    requested = next((gpu for gpu in gpus if gpu.startswith("cuda")), device) if device == "cuda" else device
    if requested not in gpus:
        raise InputError(f"torch finds no device {device!r} on this machine: use {format_option('device', 'cpu')}")
    error_message = _probe_gpu_error(requested)
    if error_message:
        raise InputError(
            f"torch cannot run on {requested} ({error_message}): "
            f"install a build for this GPU, or use {format_option('device', 'cpu')}"
        )
    return requested


def _find_working_gpu() -> str:
    for gpu in _list_gpus():
        error_message = _probe_gpu_error(gpu)
        if not error_message:
            return gpu
        log.warning(f"Not using {gpu}, because torch cannot run on it: {error_message}")
    return "cpu"


def _list_gpus() -> list[str]:
    """List the GPUs in order of preference, starting from the CUDA device of this process's LOCAL_RANK."""
    import torch

    cuda_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    gpus = [f"cuda:{(local_rank + offset) % cuda_count}" for offset in range(cuda_count)]
    if torch.backends.mps.is_available():
        gpus.append("mps")
    return gpus


def _probe_gpu_error(gpu: str) -> str | None:
    """Run a kernel on `gpu`, and return the error if any. torch also lists GPUs that its build has no kernels for."""
    import torch

    try:
        (torch.ones(1, device=gpu) + 1).item()
    except RuntimeError as error:
        return str(error).partition("\n")[0] or type(error).__name__
    return None


def _has_gpu_driver() -> bool:
    if sys.platform == "darwin":
        return platform.machine() == "arm64"
    if os.path.exists("/dev/kfd"):  # the ROCm driver
        return True
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True
