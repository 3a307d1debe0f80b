"""A torch module as plain data: a JSON list of ATen operator calls, and named tensors.

torch's own formats do not serve. TorchScript and `torch.export` archives hold pickles, so loading one can run arbitrary
code, and `torch.export` rejects common modules such as torchvision's `Normalize`. A graph here calls only ATen.

A call is `{"op": "conv2d.default", "args": [...], "kwargs": {...}}`. An argument is a JSON scalar, a list, or an object
with one of these keys:

- `value`: an index into the tensors computed so far. 0 is the input, and each call appends its results.
- `tensor`: the name of a stored tensor.
- `batch`: `[a, b]`, for the integer `a * batch_size + b`.
- `torch`: the name of a dtype, layout or memory format.
- `device`: the input's device.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Argument: TypeAlias = Any
Call: TypeAlias = dict[str, Any]

FILE_OPERATORS = ("from_file", "save")  # the ATen operators that access the file system
# A view may need other strides on another device, and a constant must not be modified in place.
OPERATOR_REPLACEMENTS = {"view.default": "reshape.default", "lift_fresh.default": "clone.default"}
TORCH_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format)
TRACE_BATCH_SIZE = 2  # and one more. Size 1 would take broadcasting and squeezing paths


class Graph(NamedTuple):
    calls: list[Call]
    output_index: int  # of the value that the graph returns
    parameter_names: list[str]  # the trainable tensors, in order of first use


class TraceError(ValueError):
    """The module cannot be represented as a static graph."""


def trace_graph(module: nn.Module, inputs: Tensor) -> "GraphInterpreter":
    """Record `module`, which maps one tensor to one tensor, on the first 2 and the first 3 of `inputs`.

    The integers that differ between the two recordings are those that depend on the batch size.
    """
    graph, tensors = _record_calls(module, inputs[:TRACE_BATCH_SIZE])
    larger_graph, _ = _record_calls(module, inputs[: TRACE_BATCH_SIZE + 1])
    return GraphInterpreter(graph._replace(calls=_generalize_batch_size(graph.calls, larger_graph.calls)), tensors)


def _record_calls(module: nn.Module, inputs: Tensor) -> tuple[Graph, dict[str, Tensor]]:
    inputs = inputs.clone()
    recorder = _CallRecorder(module, inputs)
    was_fastpath_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # the fused transformer layer has no gradient and no ONNX form
    try:
        # In inference mode, composite operators such as `conv2d` arrive whole, and not as device-specific kernels.
        with torch.inference_mode(), recorder:
            output = module(inputs)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fastpath_enabled)
    if id(output) not in recorder.input_dependent_ids:
        raise TraceError("its output is not computed from the input by torch operators")
    parameters = dict(module.named_parameters())
    parameter_names = [name for name in recorder.tensors if name in parameters and parameters[name].is_floating_point()]
    graph = Graph(recorder.calls, recorder.references[id(output)]["value"], parameter_names)
    return graph, {name: tensor.clone() for name, tensor in recorder.tensors.items()}  # no longer inference tensors


class _CallRecorder(TorchDispatchMode):
    def __init__(self, module: nn.Module, inputs: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.tensors: dict[str, Tensor] = {}
        self.references: dict[int, Argument] = {id(inputs): {"value": 0}}
        self.input_dependent_ids = {id(inputs)}
        self._values = [inputs]
        self._constants: list[Tensor] = []  # kept alive, like `_values`, so that no `id` is reused
        self._names = {id(tensor): name for name, tensor in (*module.named_parameters(), *module.named_buffers())}

    def __torch_dispatch__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function.namespace == "profiler":
            return function(*args, **kwargs)
        name = str(function).removeprefix("aten.")
        keywords = {keyword: self._encode_argument(value) for keyword, value in kwargs.items()}
        call = {"op": OPERATOR_REPLACEMENTS.get(name, name), "args": self._encode_argument(args), "kwargs": keywords}
        depends_on_input = any(id(leaf) in self.input_dependent_ids for leaf in tree_leaves((args, kwargs)))
        result = function(*args, **kwargs)
        outputs = _list_tensors(result)
        if not outputs and result is not None:
            if depends_on_input:
                raise TraceError(f"it reads a value that depends on the pixels into Python, through {function}")
            return result
        if name.startswith("squeeze."):  # on a batch of size 1, it would remove the batch axis too
            call = {"op": "reshape.default", "args": [call["args"][0], list(result.shape)], "kwargs": {}}
        self.calls.append(call)
        for output in outputs:
            self.references[id(output)] = {"value": len(self._values)}
            self._values.append(output)
        if depends_on_input:
            self.input_dependent_ids.update(map(id, outputs))
            # An in-place write through a view also changes the tensors that share its storage.
            storages = {output.untyped_storage().data_ptr() for output in outputs if function._schema.is_mutable}
            aliases = (value for value in self._values if storages and value.untyped_storage().data_ptr() in storages)
            self.input_dependent_ids.update(map(id, aliases))
        return result

    def _encode_argument(self, argument: Any) -> Argument:
        if isinstance(argument, Tensor):
            if id(argument) not in self.references:
                name = self._names.get(id(argument), f"constant {len(self._constants)}")
                self._constants.append(argument)
                self.tensors[name] = argument.detach().clone()
                self.references[id(argument)] = {"tensor": name}
            return self.references[id(argument)]
        if isinstance(argument, list | tuple):
            return list(map(self._encode_argument, argument))
        if isinstance(argument, torch.device):
            return {"device": None}
        if isinstance(argument, TORCH_CONSTANT_TYPES):
            return {"torch": str(argument).removeprefix("torch.")}
        if argument is None or isinstance(argument, int | float | str):
            return argument
        raise TraceError(f"it passes a {type(argument).__name__} to a torch operator")


def _generalize_batch_size(argument: Argument, larger_argument: Argument) -> Argument:
    """Merge the same part of two recordings, whose batch sizes are TRACE_BATCH_SIZE and one more."""
    if isinstance(argument, list) and isinstance(larger_argument, list) and len(argument) == len(larger_argument):
        return list(map(_generalize_batch_size, argument, larger_argument))
    if argument == larger_argument:
        return argument
    if isinstance(argument, dict) and argument.keys() == larger_argument.keys() and "value" not in argument:
        return {key: _generalize_batch_size(argument[key], larger_argument[key]) for key in argument}
    if isinstance(argument, int) and isinstance(larger_argument, int):
        slope = larger_argument - argument
        return {"batch": [slope, argument - slope * TRACE_BATCH_SIZE]}
    raise TraceError("its sequence of operators depends on the batch size")


def _resolve_operator(name: str) -> Callable[..., Any]:
    base_name, _, overload_name = name.partition(".")
    function = getattr(getattr(torch.ops.aten, base_name, None), overload_name, None)
    if base_name in FILE_OPERATORS or not isinstance(function, torch._ops.OpOverload):
        raise TraceError(f"it calls {name}, which is not a tensor operator of torch {torch.__version__}")
    return function


def _list_tensors(result: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def _find_value_indices(call: Call) -> set[int]:
    leaves = tree_leaves([call["args"], list(call["kwargs"].values())], lambda node: isinstance(node, dict))
    return {leaf["value"] for leaf in leaves if isinstance(leaf, dict) and "value" in leaf}


class GraphInterpreter(nn.Module):
    """Runs a `Graph`. It is differentiable and traceable, like the module that the graph came from."""

    def __init__(self, graph: Graph, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.graph = graph
        self._operators = [_resolve_operator(call["op"]) for call in graph.calls]
        self._attribute_names = {name: f"tensor_{index}" for index, name in enumerate(sorted(tensors))}
        for name, attribute_name in self._attribute_names.items():
            setattr(self, attribute_name, (nn.Parameter if name in graph.parameter_names else nn.Buffer)(tensors[name]))
        # For each call, the values that no later call reads. Without them, every activation would stay in memory.
        self._expired_indices: list[set[int]] = []
        live_indices = {graph.output_index}
        for call in reversed(graph.calls):
            self._expired_indices.insert(0, _find_value_indices(call) - live_indices)
            live_indices |= self._expired_indices[0]

    def get_tensors(self) -> dict[str, Any]:
        return {name: getattr(self, attribute_name) for name, attribute_name in self._attribute_names.items()}

    def truncate_graph(self, inputs: Tensor, is_output: Callable[[Tensor], bool]) -> "GraphInterpreter":
        """Return the graph that ends at the last value for which `is_output` holds on `inputs`, if there is one."""
        graph = self.graph

        def record_output(call_count: int, value_index: int, value: Tensor) -> None:
            nonlocal graph
            if is_output(value):
                graph = self.graph._replace(calls=self.graph.calls[:call_count], output_index=value_index)

        self(inputs, record_output)
        return GraphInterpreter(graph, self.get_tensors())

    def forward(self, inputs: Tensor, observe_value: Callable[[int, int, Tensor], None] | None = None) -> Tensor:
        """Run the graph. `observe_value` receives the number of calls so far, and each result's index and value."""
        tensors = self.get_tensors()
        batch_size = int(inputs.shape[0]) if torch.jit.is_tracing() else inputs.shape[0]
        values: list[Any] = [inputs.clone(memory_format=torch.contiguous_format)]  # the graph may modify it in place

        def decode_argument(argument: Argument) -> Any:
            match argument:
                case list():
                    return list(map(decode_argument, argument))
                case {"value": index}:
                    return values[index]
                case {"tensor": name}:
                    return tensors[name]
                case {"batch": [slope, intercept]}:
                    return slope * batch_size + intercept
                case {"device": _}:
                    return inputs.device
                case {"torch": name} if isinstance(getattr(torch, name), TORCH_CONSTANT_TYPES):
                    return getattr(torch, name)
            return argument

        for call_index, call in enumerate(self.graph.calls):
            keywords = {name: decode_argument(value) for name, value in call["kwargs"].items()}
            for value in _list_tensors(self._operators[call_index](*decode_argument(call["args"]), **keywords)):
                if observe_value:
                    observe_value(call_index + 1, len(values), value)
                values.append(value)
            for value_index in self._expired_indices[call_index]:
                values[value_index] = None
        return values[self.graph.output_index]
