"""A user's `nn.Module` as a backbone.

The module is exported once to a backbone directory, with its graph in the metadata of the weights file. From there it
is cached, converted, fine-tuned and saved like any other backbone, and neither its source nor a pickle is needed.
"""

import copy
import hashlib
import json
import math
import os
import re
from pathlib import Path
from types import CellType, FunctionType
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from clearcbm.encoders.backbone import (
    CONFIG_FILENAME,
    DEFAULT_IMAGE_SIZE,
    MODULE_CONFIG_KEY,
    WEIGHTS_FILENAME,
    BackboneSpec,
)
from clearcbm.encoders.graph import Graph, GraphInterpreter, trace_graph
from clearcbm.encoders.network import EncoderOutput, PooledNetwork, reshape_tokens_to_grid
from clearcbm.utils.errors import InputError, format_option
from clearcbm.utils.files import get_cache_directory, write_bytes, write_text

GRAPH_METADATA_KEY = "graph"
RELATIVE_TOLERANCE = 1e-3  # of the largest output, between two computations of the same features
POOLING_TOLERANCE = 1e-5
MAX_PREFIX_TOKENS = 9  # a class token and 8 registers
BLOCK_NAME_PATTERN = re.compile(r"(?:.*?[._])??\d+\.|[^.]*")  # up to the first index, as in `layer4.1.`


class ModuleEncoder(nn.Module):
    def __init__(self, interpreter: GraphInterpreter, config: dict[str, Any]) -> None:
        super().__init__()
        self.interpreter = interpreter
        self.config = config

    def encode_images(self, images: Tensor) -> EncoderOutput:
        return _split_output(self.interpreter(images))

    def list_parameter_groups(self) -> list[list[nn.Parameter]]:
        names = self.interpreter.graph.parameter_names
        common_prefix = os.path.commonprefix(names).rpartition(".")[0]  # noqa: RUF071
        tensors = self.interpreter.get_tensors()
        groups: dict[str, list[nn.Parameter]] = {}
        for name in names:
            block_name = BLOCK_NAME_PATTERN.findall(name.removeprefix(f"{common_prefix}."))[0]
            groups.setdefault(block_name, []).append(tensors[name])
        return list(groups.values())

    def save_files(self, directory: Path) -> None:
        write_bytes(directory / WEIGHTS_FILENAME, self.serialize_weights())
        write_text(directory / CONFIG_FILENAME, json.dumps(self.config, indent=1))

    def serialize_weights(self) -> bytes:
        """Return the weights file. It includes the graph, so that its SHA-256 identifies the whole network."""
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in self.interpreter.get_tensors().items()}
        return safetensors.torch.save(tensors, {GRAPH_METADATA_KEY: json.dumps(self.interpreter.graph._asdict())})


def load_module_network(backbone: BackboneSpec) -> PooledNetwork:
    directory = backbone.resolve_directory()
    weights_path = directory / WEIGHTS_FILENAME
    try:
        with safe_open(weights_path, "pt") as file:
            graph = Graph(**json.loads(file.metadata()[GRAPH_METADATA_KEY]))
        interpreter = GraphInterpreter(graph, safetensors.torch.load_file(weights_path))
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"cannot load the network in {weights_path}: {error}") from None
    config = json.loads((directory / CONFIG_FILENAME).read_text(encoding="utf-8"))
    return PooledNetwork(ModuleEncoder(interpreter, config), backbone.preprocessing).eval()


def export_module(module: nn.Module, image_size: int | None) -> Path:
    """Export a float32 copy of `module` in evaluation mode to the cache, and return its backbone directory."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    image_size = image_size or DEFAULT_IMAGE_SIZE
    architecture = type(module).__name__
    generator = torch.Generator().manual_seed(0)
    trace_images, test_images = torch.rand(7, 3, image_size, image_size, generator=generator).split([3, 4])
    test_images *= torch.rand(4, 3, 1, 1, generator=generator)  # unlike the traced images in brightness and color
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.compiler.set_stance("force_eager"):
        try:
            module = _copy_module(module).to("cpu", torch.float32)
            module.eval()  # not chained, because an overridden `train` may return None
            expected = module(test_images.clone())
        except Exception as error:  # raised by the user's code
            raise InputError(
                f"a copy of the backbone {architecture} fails on a float32 input of shape {tuple(test_images.shape)} "
                f"({error}). It must take RGB images in [0, 1]; set {format_option('image_size')} for another size"
            ) from error
        _validate_output(architecture, expected, len(test_images))
        interpreter = _trace_module(module, trace_images, test_images, expected)
        if not _split_output(expected).feature_maps:
            # `PooledNetwork` computes the same mean as a final global pooling, whose input then gives heat maps.
            interpreter = interpreter.truncate_graph(test_images, lambda value: _is_pooled_into(value, expected))
        has_feature_maps = bool(_split_output(interpreter(test_images[:1])).feature_maps)
    config = {
        "architecture": architecture,
        "pretrained_cfg": {"input_size": [3, image_size, image_size], "mean": [0.0] * 3, "std": [1.0] * 3},
        MODULE_CONFIG_KEY: {"has_feature_maps": has_feature_maps},
    }
    encoder = ModuleEncoder(interpreter, config)
    digest = hashlib.sha256(json.dumps(config).encode() + encoder.serialize_weights()).hexdigest()
    directory = get_cache_directory().resolve() / "modules" / digest[:32]
    encoder.save_files(directory)
    return directory


def _copy_module(module: nn.Module) -> nn.Module:
    """Return a deep copy of `module` whose lambdas and hooks refer to the copy's submodules, not the original's."""
    # `deepcopy` rejects a tensor with an autograd history, such as `weight_norm` or a hook leaves in an attribute.
    attributes = tree_leaves([vars(submodule) for submodule in module.modules()])
    copies = {id(item): item.detach().clone() for item in attributes if isinstance(item, Tensor) and not item.is_leaf}
    module = copy.deepcopy(module, copies)
    for submodule in module.modules():
        namespaces: list[dict[Any, Any]] = [vars(submodule), submodule._forward_pre_hooks, submodule._forward_hooks]
        for namespace in namespaces:
            for key, value in namespace.items():
                if isinstance(value, FunctionType):  # which `deepcopy` shares with the original
                    namespace[key] = _rebind_closure(value, copies)
    return module


def _rebind_closure(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """Return `function` with each captured object replaced by its entry in `copies`, which is keyed by `id`."""
    cells = tuple(
        CellType(copies[id(cell.cell_contents)]) if cell != CellType() and id(cell.cell_contents) in copies else cell
        for cell in function.__closure__ or ()  # a cell that equals `CellType()` is empty
    )
    defaults = tuple(copies.get(id(value), value) for value in function.__defaults__ or ())
    rebound = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, cells)
    rebound.__kwdefaults__ = function.__kwdefaults__
    return rebound


def _validate_output(architecture: str, output: object, batch_size: int) -> None:
    if not isinstance(output, Tensor):
        problem = f"returns a {type(output).__name__}"
    elif output.ndim not in (2, 3, 4) or len(output) != batch_size or not output.is_floating_point():
        problem = f"returns a {output.dtype} tensor of shape {tuple(output.shape)} for N = {batch_size} images"
    elif not output.isfinite().all():
        problem = "returns NaN or infinity"
    else:
        return
    raise InputError(
        f"the backbone {architecture} {problem}. Its forward() must return one finite float tensor: "
        "embeddings (N, D), tokens (N, T, D) or a feature map (N, C, H, W)"
    )


def _trace_module(module: nn.Module, trace_images: Tensor, test_images: Tensor, expected: Tensor) -> GraphInterpreter:
    """Trace `module`, and verify that its graph maps `test_images` to `expected` in batches of other sizes."""
    architecture = type(module).__name__
    advice = f"Change its forward(), or compute the embeddings yourself and pass {format_option('features')}"
    try:
        interpreter = trace_graph(module, trace_images)
        outputs = torch.cat([interpreter(test_images[:1]), interpreter(test_images[1:])])
    except Exception as error:  # the user's code runs here too
        raise InputError(f"the backbone {architecture} cannot be saved as a graph: {error}. {advice}") from error
    if not _is_close(outputs, expected):
        raise InputError(
            f"the graph of the backbone {architecture} does not reproduce its output. Even in eval() mode, the output "
            f"is random, depends on the other images in the batch, or is partly computed outside torch. {advice}"
        )
    return interpreter


def _is_pooled_into(value: Tensor, embeddings: Tensor) -> bool:
    """Return whether `value` is a feature map whose spatial mean is `embeddings`."""
    feature_maps = _split_output(value).feature_maps if value.ndim == 4 and value.is_floating_point() else []
    return any(_is_close(item.mean(dim=(1, 2)), embeddings.flatten(1), POOLING_TOLERANCE) for item in feature_maps)


def _split_output(output: Tensor) -> EncoderOutput:
    """Interpret a module's output by its shape. The input is square, so a spatial grid is square too."""
    sizes = [int(size) for size in output.shape[1:]]
    if max(sizes) == math.prod(sizes):  # a vector, which may have axes of size 1 before or after it
        return EncoderOutput(output.flatten(1), [])
    if len(sizes) == 3 and sizes[1] == sizes[2] > 1:
        return EncoderOutput(None, [output.permute(0, 2, 3, 1)])
    if len(sizes) == 3 and sizes[0] == sizes[1] > 1:
        return EncoderOutput(None, [output])
    if len(sizes) == 3:
        return EncoderOutput(output.mean(dim=(2, 3)), [])
    prefix_count = sizes[0] - math.isqrt(sizes[0]) ** 2
    if sizes[0] < 4 or prefix_count > MAX_PREFIX_TOKENS:
        return EncoderOutput(output.mean(dim=1), [])
    return EncoderOutput(output[:, 0] if prefix_count else None, [reshape_tokens_to_grid(output)])


def _is_close(actual: Tensor, expected: Tensor, tolerance: float = RELATIVE_TOLERANCE) -> bool:
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= tolerance * expected.abs().max())
