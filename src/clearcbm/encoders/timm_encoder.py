"""The encoder for timm architectures, and the checks that a checkpoint matches its architecture."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import safetensors.torch
import timm
import torch
from safetensors import SafetensorError, safe_open
from timm.models import Beit, Eva, VisionTransformer, VisionTransformerRelPos, group_parameters
from torch import Tensor, nn

from clearcbm.encoders.backbone import CONFIG_FILENAME, WEIGHTS_FILENAME, BackboneSpec, UnsupportedImageSizeError
from clearcbm.encoders.network import EncoderOutput, PooledNetwork, reshape_tokens_to_grid
from clearcbm.encoders.preprocessing import CURRENT_PREPROCESSING_VERSION, INITIAL_PREPROCESSING_VERSION
from clearcbm.utils.errors import InputError, format_count, format_list, format_option
from clearcbm.utils.files import write_bytes, write_text

TimmNetwork: TypeAlias = Any  # timm's architectures have common methods, but no base class that declares them

# Networks that are one stack of blocks over one grid of tokens. DINOv3 is an `Eva`.
TRANSFORMER_TYPES = (VisionTransformer, VisionTransformerRelPos, Eva, Beit)
# Matches the top-level name of a classifier or a pre-training head. The embedding is computed before those.
HEAD_NAME_PATTERN = re.compile(
    r"head|classif|logits|aux|^fc|last_linear|attn_pool|decoder|^proj|predictor|mask_token", re.I
)


class TimmEncoder(nn.Module):
    def __init__(self, backbone: BackboneSpec, directory: Path, pretrained: bool) -> None:
        """Create the network from a fixed seed, so that weights that were not loaded can be identified."""
        super().__init__()
        self.backbone = backbone
        self.config = json.loads((directory / CONFIG_FILENAME).read_text(encoding="utf-8"))
        pretrained_cfg = self.config.get("pretrained_cfg", self.config)
        size_arguments = {"img_size": backbone.image_size} if pretrained_cfg.get("fixed_input_size") else {}
        # With a classifier declared, timm drops it from the checkpoint whatever the config says, and checks no names.
        overlay = {"num_classes": 1, "classifier": pretrained_cfg.get("classifier") or "head"}
        model_name = f"local-dir:{directory}"
        if self.config["architecture"] != backbone.architecture:
            model_name = backbone.architecture
            overlay["file"] = str(directory / WEIGHTS_FILENAME)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.network: TimmNetwork = timm.create_model(
                model_name, pretrained, pretrained_cfg_overlay=overlay, num_classes=0, **size_arguments
            )
        is_initial_version = backbone.preprocessing.version == INITIAL_PREPROCESSING_VERSION
        self.is_transformer = isinstance(self.network, VisionTransformer if is_initial_version else TRANSFORMER_TYPES)

    def encode_images(self, images: Tensor) -> EncoderOutput:
        if self.is_transformer:
            return self._extract_transformer_layers(images)
        return EncoderOutput(None, self._extract_last_stages(images))

    def list_parameter_groups(self) -> list[list[nn.Parameter]]:
        if not hasattr(self.network, "group_matcher"):
            return []
        return list(group_parameters(self.network, self.network.group_matcher(coarse=False), True).values())

    def save_files(self, directory: Path) -> None:
        config = self.config | {"architecture": self.backbone.architecture, "num_classes": 0}
        input_size = [3, self.backbone.image_size, self.backbone.image_size]
        config.get("pretrained_cfg", config).update(input_size=input_size, num_classes=0)
        weights = {name: tensor.cpu().contiguous() for name, tensor in self.network.state_dict().items()}
        write_bytes(directory / WEIGHTS_FILENAME, safetensors.torch.save(weights))
        write_text(directory / CONFIG_FILENAME, json.dumps(config, indent=1))

    def _extract_transformer_layers(self, images: Tensor) -> EncoderOutput:
        """Return the class token, and the patch tokens after each quarter of the blocks."""
        block_count = len(self.network.blocks)
        indices = sorted({max(block_count * quarter // 4, 1) - 1 for quarter in (1, 2, 3, 4)})
        outputs = self.network.forward_intermediates(
            images, indices=indices, return_prefix_tokens=True, norm=True, output_fmt="NLC", intermediates_only=True
        )
        patch_tokens = [output[0] if isinstance(output, tuple) else output for output in outputs]
        class_token = outputs[-1][1][:, 0] if self.network.num_prefix_tokens else None
        return EncoderOutput(class_token, [reshape_tokens_to_grid(tokens) for tokens in reversed(patch_tokens)])

    def _extract_last_stages(self, images: Tensor) -> list[Tensor]:
        """Return the last two feature maps, or only the last if the network exposes no intermediates."""
        if hasattr(self.network, "forward_intermediates"):
            stages = self.network.forward_intermediates(images, indices=2, intermediates_only=True)
            return [stage.permute(0, 2, 3, 1) for stage in reversed(stages)]
        features = self.network.forward_features(images)
        if features.ndim == 3:
            return [reshape_tokens_to_grid(features)]
        is_channels_last = getattr(self.network, "output_fmt", "") == "NHWC"
        return [features if is_channels_last else features.permute(0, 2, 3, 1)]


def load_timm_network(backbone: BackboneSpec) -> PooledNetwork:
    """Load the network of `backbone`. Raise `InputError` unless the checkpoint's tensors match its parameters."""
    directory = backbone.resolve_directory()
    weights_path = directory / WEIGHTS_FILENAME
    try:
        with safe_open(weights_path, "pt") as file:
            stored_names = set(file.keys())
    except SafetensorError as error:
        raise InputError(f"{weights_path} is corrupt ({error}): delete it, and download it again") from None
    try:
        with _record_unexpected_keys() as unexpected_keys:
            encoder = TimmEncoder(backbone, directory, pretrained=True)
        network = PooledNetwork(encoder, backbone.preprocessing).eval()
        with torch.no_grad():
            network.embed_black_image()
            missing_names = _find_missing_weights(encoder, directory, stored_names)
    except Exception as error:  # each architecture raises its own exception type
        raise UnsupportedImageSizeError(
            f"the backbone {backbone.source} does not run at {backbone.image_size} pixels ({error}): "
            f"try another {format_option('image_size')} or {format_option('backbone')}"
        ) from error
    if missing_names:
        raise InputError(
            f"{weights_path} lacks {format_count(len(missing_names), 'tensor')} of {backbone.architecture}: "
            f"{format_list(missing_names, 3)}. It has {format_list(sorted(stored_names), 3) or 'none'}. "
            "Save the timm model's own state_dict(), with no prefix on its names"
        )
    dropped_names = _find_dropped_weights(encoder.network, unexpected_keys)
    # A model with an earlier preprocessing version was fitted without the dropped tensors, so it must still load.
    if dropped_names and backbone.preprocessing.version == CURRENT_PREPROCESSING_VERSION:
        raise InputError(
            f"{weights_path} has {format_count(len(dropped_names), 'tensor')} that {backbone.architecture} has no "
            f"parameter for: {format_list(dropped_names, 3)}. Correct `architecture` or `model_args` in its "
            f"{CONFIG_FILENAME}, or delete those tensors if they are not part of the encoder"
        )
    return network


@contextmanager
def _record_unexpected_keys() -> Iterator[set[str]]:
    """Collect the keys that `load_state_dict` rejects, for modules created in this context.

    timm renames a checkpoint's keys, loads it with `strict=False`, and does not return the result.
    """
    unexpected_keys: set[str] = set()

    def record_keys(module: nn.Module, result: Any) -> None:
        unexpected_keys.update(result.unexpected_keys)

    def attach_hook(parent: nn.Module, name: str, child: nn.Module) -> None:
        hooks.enter_context(parent.register_load_state_dict_post_hook(record_keys))

    with ExitStack() as hooks, nn.modules.module.register_module_module_registration_hook(attach_hook):
        yield unexpected_keys


def _find_dropped_weights(network: TimmNetwork, unexpected_keys: set[str]) -> list[str]:
    """Return the `unexpected_keys` that belong neither to a head nor to a buffer that the network computes itself."""
    buffer_names = {name.rpartition(".")[2] for name, _ in network.named_buffers()} - {"running_mean", "running_var"}
    return sorted(
        key
        for key in unexpected_keys
        if not HEAD_NAME_PATTERN.search(key.partition(".")[0]) and key.rpartition(".")[2] not in buffer_names
    )


def _find_missing_weights(encoder: TimmEncoder, directory: Path, stored_names: set[str]) -> list[str]:
    """Return the names of the tensors that were not loaded, if the embedding depends on any of them."""
    loaded_state = encoder.network.state_dict()
    candidates = [name for name in loaded_state if name not in stored_names and loaded_state[name].is_floating_point()]
    if not candidates:
        return []
    # timm renames the tensors of some checkpoints. Those that it did not find still have their initial values.
    untrained = TimmEncoder(encoder.backbone, directory, pretrained=False)
    initial_state = untrained.network.state_dict()
    missing_names = [name for name in candidates if torch.equal(loaded_state[name], initial_state[name])]
    for name in missing_names:
        initial_state[name].fill_(torch.nan)
    embedding = PooledNetwork(untrained, encoder.backbone.preprocessing).eval().embed_black_image()
    return missing_names if embedding.isnan().any() else []
