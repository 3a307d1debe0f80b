"""Device selection and the torch runtime. The GPUs here are fakes."""

import numpy as np
import pytest
import torch

import clearcbm as cc
from clearcbm.encoders import devices
from clearcbm.encoders.backbone import resolve_backbone
from clearcbm.encoders.torch_runtime import TorchRuntime
from clearcbm.training.finetune.distributed import DistributedContext
from clearcbm.utils import parallel

pytestmark = pytest.mark.full


PIXELS = np.random.default_rng(0).integers(0, 256, (7, 48, 48, 3), np.uint8)


@pytest.mark.parametrize(("supported", "expected"), [(["cuda:1"], "cuda:1"), ([], "cpu")])
def test_a_gpu_that_torch_has_no_kernels_for_is_not_used(monkeypatch, supported, expected):
    def create_ones(size, device):
        if device not in supported:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nFor debugging")
        return torch.zeros(size)

    monkeypatch.setattr(devices, "_has_gpu_driver", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "ones", create_ones)
    assert devices.choose_device("auto") == expected
    with pytest.raises(cc.InputError, match=r"cannot run on cuda:0 \(CUDA error: no kernel image"):
        devices.choose_device("cuda")


@pytest.mark.parametrize(
    ("requested", "expected"),
    [("auto", [0, 1, 2, 0]), ("cuda", [0, 1, 2, 0]), ("cuda:2", [2, 2, 2, 2])],
)
def test_each_rank_gets_its_own_gpu_unless_an_index_is_given(monkeypatch, requested, expected):
    monkeypatch.setattr(devices, "_has_gpu_driver", lambda: True)
    monkeypatch.setattr(devices, "_probe_gpu_error", lambda gpu: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setenv("WORLD_SIZE", "4")
    for local_rank, index in enumerate(expected):
        monkeypatch.setenv("LOCAL_RANK", str(local_rank))
        assert DistributedContext(devices.choose_device(requested)).device == torch.device("cuda", index)


def test_gloo_receives_only_cpu_tensors(monkeypatch):
    class MpsTensor:
        device = torch.device("cpu")

        def to(self, device):
            return torch.ones(1) if device == "cpu" else self

    reduced = []
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor, group: reduced.append(tensor))
    DistributedContext("mps")._sum_over_processes(MpsTensor())
    assert [type(tensor) for tensor in reduced] == [torch.Tensor]


def test_tf32_is_disabled_only_while_the_network_runs(backbone, tf32_backends):
    precisions = []
    runtime = TorchRuntime(resolve_backbone(str(backbone)), "fp32", "cpu", batch_size=8)
    runtime.module.register_forward_pre_hook(
        lambda *_: precisions.extend(backend.fp32_precision for backend in tf32_backends)
    )
    runtime(PIXELS)
    assert precisions == ["ieee", "ieee"]
    assert [backend.fp32_precision for backend in tf32_backends] == ["tf32", "tf32"]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("MPS backend out of memory")])
def test_batch_size_is_halved_on_out_of_memory(backbone, error):
    runtime = TorchRuntime(resolve_backbone(str(backbone)), "fp32", "cpu", batch_size=8)
    expected = runtime(PIXELS)[0]
    max_batch_size = 3

    def simulate_allocation(module, inputs):
        if len(inputs[0]) > max_batch_size:
            raise error

    runtime.module.register_forward_pre_hook(simulate_allocation)
    assert runtime(PIXELS)[0] == pytest.approx(expected, abs=1e-5)
    assert runtime.batch_size == 2
    max_batch_size = 0
    with pytest.raises(cc.InputError, match="too little free memory"):
        runtime(PIXELS)


def test_results_are_copied_to_the_host_under_the_device_lock(backbone, monkeypatch):
    runtime = TorchRuntime(resolve_backbone(str(backbone)), "fp32", "cpu", batch_size=8)
    lock_states = []

    def record_lock_state(tensor):
        lock_states.append(runtime.lock.locked())
        return tensor

    monkeypatch.setattr(torch.Tensor, "cpu", record_lock_state)
    runtime(PIXELS)
    assert lock_states == [True]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "6400000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_cpu_count_respects_the_cgroup_quota(tmp_path, monkeypatch, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(parallel, "CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert parallel.get_cpu_count() == expected
