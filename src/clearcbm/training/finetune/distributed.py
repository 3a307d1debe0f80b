"""Training on several processes under torchrun."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor, distributed


class DistributedContext:
    """Each rank runs the backbone on its shard of a batch. All ranks then compute the loss of the full batch.

    The structural loss depends on every row at once, so averaging the losses of separate shards would be wrong.
    """

    def __init__(self, device: str) -> None:
        self.world_size = int(os.environ.get("WORLD_SIZE", 1))
        self.rank = int(os.environ.get("RANK", 0))
        self.device = torch.device(device)
        self._owns_group = False
        self._cpu_group: distributed.ProcessGroup | None = None
        self._nccl_group: distributed.ProcessGroup | None = None

    def __enter__(self) -> Self:
        if self.world_size == 1:
            return self
        self._owns_group = not distributed.is_initialized()
        if self._owns_group:
            distributed.init_process_group("gloo")
        self._cpu_group = _create_group("gloo")
        if self._can_use_nccl():
            torch.cuda.set_device(self.device)
            self._nccl_group = _create_group("nccl")
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._owns_group:
            distributed.destroy_process_group()

    def _can_use_nccl(self) -> bool:
        """Return whether every rank has a distinct CUDA device, as NCCL requires."""
        is_supported = self.device.type == "cuda" and distributed.is_nccl_available()
        device_id = str(torch.cuda.get_device_properties(self.device).uuid) if is_supported else None
        device_ids: list[str | None] = [None] * self.world_size
        distributed.all_gather_object(device_ids, device_id, self._cpu_group)
        return len(set(device_ids) - {None}) == self.world_size

    def _sum_over_processes(self, tensor: Tensor) -> Tensor:
        """All-reduce `tensor`. Without NCCL the sum goes through host memory, because gloo accepts no MPS tensors."""
        buffer = tensor.to("cpu" if self._nccl_group is None else self.device)
        distributed.all_reduce(buffer, group=self._nccl_group or self._cpu_group)
        return buffer.to(tensor.device)

    def get_local_slice(self, batch_size: int) -> slice:
        """Return this rank's shard of a batch. Shards may be uneven or empty; no row is repeated."""
        return slice(batch_size * self.rank // self.world_size, batch_size * (self.rank + 1) // self.world_size)

    def gather_outputs(self, local_outputs: Tensor, batch_size: int) -> Tensor:
        """Return the outputs of the full batch, with gradients flowing to `local_outputs`."""
        if self.world_size == 1:
            return local_outputs
        shard = self.get_local_slice(batch_size)
        gathered = local_outputs.new_zeros(batch_size, local_outputs.shape[1])
        gathered[shard] = local_outputs.detach()
        gathered = self._sum_over_processes(gathered)
        return torch.cat([gathered[: shard.start], local_outputs, gathered[shard.stop :]])

    def sum_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Sum the gradients of `parameters`, which precede the gather. Later ones already have the full gradient."""
        if self.world_size > 1:
            parameters = list(parameters)
            flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
            flat = self._sum_over_processes(flat)
            for parameter, gradient in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
                parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))

    def is_true_on_all_ranks(self, condition: bool) -> bool:
        """Return whether `condition` holds on every rank. Ranks on other machines can have other caches."""
        true_count = torch.tensor(int(condition))
        if self.world_size > 1:
            true_count = self._sum_over_processes(true_count)
        return int(true_count) == self.world_size

    @contextmanager
    def run_rank_zero_first(self) -> Iterator[None]:
        """Block the other ranks until rank 0 has left the context."""
        if self.rank:
            distributed.barrier(self._cpu_group)
        yield
        if self.world_size > 1 and not self.rank:
            distributed.barrier(self._cpu_group)


def _create_group(backend: str) -> distributed.ProcessGroup:
    group = distributed.new_group(backend=backend)
    assert isinstance(group, distributed.ProcessGroup)  # every process is a member
    return group
