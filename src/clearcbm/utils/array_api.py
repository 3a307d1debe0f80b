"""Interoperation with torch: converting a user's tensors, and running one forward pass on arrays or traced tensors.

A stage takes its namespace from an input, `xp = get_namespace(inputs)`, and calls only what both libraries spell
alike (`xp.amax(x, axis=1)`, `xp.where`, `xp.concat`, `x.clip`). It passes each NumPy parameter through `convert_like`,
reads the batch size as `x.shape[0]` since `len` would fix it in the graph, and never branches on an input's values.
The functions here cover the operations that differ. They never import torch: a tensor exists only if the caller has.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Tensor: TypeAlias = Any  # a NumPy array or a torch tensor

BLOCK_ROW_COUNT = 512


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_torch_module(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def convert_tensor(values: Any) -> Any:
    """Convert a tensor, or a list of tensors, on any device to an array. Return any other `values` unchanged.

    A float type that NumPy lacks, such as bfloat16, becomes float32, which is exact.
    """
    if isinstance(values, list | tuple) and values and is_tensor(values[0]):
        return np.stack(list(map(convert_tensor, values)))
    if not is_tensor(values):
        return values
    torch = sys.modules["torch"]
    tensor = values.detach().cpu().to_dense()
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        tensor = tensor.float()
    return tensor.numpy(force=True)


def to_numpy(values: object) -> NDArray[Any]:
    """Convert any array-like, including a tensor, to an array."""
    return np.asarray(convert_tensor(values))


def get_namespace(array: Tensor) -> ModuleType:
    """Return the `torch` module for a tensor, and `numpy` for anything else."""
    return np if isinstance(array, np.ndarray) or not is_tensor(array) else sys.modules["torch"]


def convert_like(parameter: NDArray[Any], reference: Tensor) -> Tensor:
    """Return `parameter` in the namespace of `reference`. As a tensor, a float parameter takes its dtype too."""
    xp = get_namespace(reference)
    if xp is np:
        return parameter
    if parameter.dtype.kind != "f":
        return xp.from_numpy(np.array(parameter))
    return xp.from_numpy(np.array(parameter, dtype=np.float64 if reference.dtype == xp.float64 else np.float32))


def cast_array(array: Tensor, dtype_name: str) -> Tensor:
    """Return `array` with the dtype `dtype_name`, copying only if that differs from its own."""
    xp = get_namespace(array)
    return np.asarray(array, dtype=dtype_name) if xp is np else array.to(getattr(xp, dtype_name))


def to_working_precision(array: Tensor) -> Tensor:
    """Return a NumPy array as float64. A tensor is unchanged, because an ONNX graph computes in float32."""
    return np.asarray(array, dtype=np.float64) if get_namespace(array) is np else array


def may_contain_true(mask: Tensor) -> bool:
    """Return `mask.any()`, or True for a traced tensor, whose values are unknown."""
    return get_namespace(mask) is not np or bool(mask.any())


def count_smaller_values(sorted_values: NDArray[Any], queries: Tensor) -> Tensor:
    """Return the number of `sorted_values` that are less than each of `queries`."""
    if get_namespace(queries) is np:
        return np.searchsorted(sorted_values, queries)
    return (convert_like(sorted_values, queries) < queries[:, None]).sum(axis=1)  # ONNX has no binary search


def map_row_blocks(function: Callable[[Tensor], tuple[Tensor, ...]], rows: Tensor) -> tuple[Tensor, ...]:
    """Return `function(rows)`. A long NumPy array is processed in blocks, so that temporaries stay in the cache."""
    if get_namespace(rows) is not np or len(rows) <= BLOCK_ROW_COUNT:
        return function(rows)
    outputs: tuple[Tensor, ...] = ()
    for start in range(0, len(rows), BLOCK_ROW_COUNT):
        block = slice(start, start + BLOCK_ROW_COUNT)
        results = function(rows[block])
        outputs = outputs or tuple(np.empty((len(rows), *result.shape[1:]), result.dtype) for result in results)
        for output, result in zip(outputs, results, strict=True):
            output[block] = result
    return outputs
