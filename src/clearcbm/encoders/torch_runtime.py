"""The torch runtime: for GPUs, and for architectures that OpenVINO cannot convert."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import nn

from clearcbm.encoders.backbone import BackboneSpec
from clearcbm.utils.arrays import Array, FloatArray, iter_slices
from clearcbm.utils.errors import InputError, format_option
from clearcbm.utils.progress import log


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` supports bf16 natively. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Keep fp32 operations in IEEE fp32. By default cuDNN rounds a convolution's inputs to a 10-bit mantissa."""
    backends = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)  # type: ignore[attr-defined]
    previous = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend, precision in zip(backends, previous, strict=True):
            backend.fp32_precision = precision


class TorchRuntime:
    """Serializes access to the device, because MPS is not thread-safe, even for a copy."""

    def __init__(self, backbone: BackboneSpec, precision: str, device: str, batch_size: int) -> None:
        self.backbone = backbone
        self.device = torch.device(device)
        self.batch_size = batch_size
        self.uses_bf16 = precision == "auto" and has_bf16(self.device)
        self.name = f"torch {self.device.type} {'bf16' if self.uses_bf16 else 'fp32'}"
        self.lock = threading.Lock()

    def __call__(self, pixels: Array, return_feature_maps: bool = False) -> list[FloatArray]:
        with self.lock:
            while True:
                try:
                    batch_outputs = [
                        self._run_batch(pixels[rows], return_feature_maps)
                        for rows in iter_slices(len(pixels), self.batch_size)
                    ]
                    return [np.concatenate(outputs) for outputs in zip(*batch_outputs, strict=True)]
                except RuntimeError as error:
                    if not _is_out_of_memory(error):
                        raise
                self._halve_batch_size()

    @cached_property
    def module(self) -> nn.Module:
        """The network on the device. It is built on first use, because importing timm takes seconds."""
        from clearcbm.encoders.network import build_network

        module = build_network(self.backbone)
        try:
            return module.to(self.device)
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            raise self._build_memory_error() from None

    def _run_batch(self, pixels: Array, return_feature_maps: bool) -> list[FloatArray]:
        module = self.module  # built outside inference mode and autocast
        # Kernels are chosen by shape. Padding every batch to one size keeps an image's result the same in any batch.
        padded_batch = torch.zeros(
            self.batch_size, *pixels.shape[1:], dtype=torch.uint8, pin_memory=self.device.type == "cuda"
        )
        padded_batch.numpy()[: len(pixels)] = pixels
        with torch.inference_mode(), torch.autocast(self.device.type, torch.bfloat16, self.uses_bf16), disable_tf32():
            outputs = module(padded_batch.to(self.device, non_blocking=True))
        requested = outputs if return_feature_maps else outputs[:1]
        return [output[: len(pixels)].cpu().numpy() for output in requested]

    def _halve_batch_size(self) -> None:
        if self.batch_size == 1:
            raise self._build_memory_error()
        self.batch_size //= 2
        log.info(f"{self.device} ran out of memory, so the batch size is now {self.batch_size}.")

    def _build_memory_error(self) -> InputError:
        return InputError(
            f"{self.device} has too little free memory for this backbone: "
            f"free device memory, or use {format_option('device', 'cpu')}"
        )


def _is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether `error` is an allocation failure. MPS raises a plain `RuntimeError` for one."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
