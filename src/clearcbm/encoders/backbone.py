"""The identity of a backbone, and the lookup of its files.

Loading a model imports this module, so the hub client is imported lazily.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from clearcbm.data.volumes.settings import IntensitySettings
from clearcbm.encoders.preprocessing import CURRENT_PREPROCESSING_VERSION, MODULE_PREPROCESSING_VERSION, Preprocessing
from clearcbm.utils.errors import InputError, format_option
from clearcbm.utils.files import compute_sha256

CONFIG_FILENAME = "config.json"  # the two files of a backbone directory, as timm names them
WEIGHTS_FILENAME = "model.safetensors"
MODULE_CONFIG_KEY = "clearcbm_module"  # present in the config of an exported `nn.Module`
CHECKPOINT_SUFFIXES = (".bin", ".ckpt", ".h5", ".npz", ".onnx", ".pkl", ".pt", ".pt2", ".pth", ".safetensors", ".tar")

DEFAULT_IMAGE_SIZE = 224
MAX_NATIVE_IMAGE_SIZE = 299  # a network that was trained on larger images runs at DEFAULT_IMAGE_SIZE
CONVOLUTION_STRIDE = 32  # pixels per cell of the last feature map, if the architecture's name has no patch size
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class UnsupportedImageSizeError(InputError):
    """The architecture does not run at the requested image size."""


@dataclass(frozen=True)
class BackboneSpec:
    """Identifies the network and the preprocessing that produced a model's embeddings."""

    source: str  # a name on the hub, or the absolute path of a backbone directory
    sha256: str  # of WEIGHTS_FILENAME
    architecture: str
    preprocessing: Preprocessing
    is_finetuned: bool = False
    has_feature_maps: bool = True  # False for a module whose output has no spatial layout, and so no heat maps
    model_args: str | None = None  # from the config, as canonical JSON. None if the model did not record them
    revision: str | None = None  # the hub commit. None for a directory, or if the model did not record it

    @property
    def image_size(self) -> int:
        return self.preprocessing.image_size

    @property
    def is_local(self) -> bool:
        return Path(self.source).is_absolute()

    @property
    def is_module(self) -> bool:
        """Whether the network is a user's exported `nn.Module`, rather than a timm architecture."""
        return self.preprocessing.version == MODULE_PREPROCESSING_VERSION

    @property
    def is_bundled(self) -> bool:
        """Whether the weights exist nowhere else, so that a saved model must contain them."""
        return self.is_finetuned or self.is_module

    @property
    def network_identity(self) -> str:
        """A digest that is equal for backbones that map the same pixels to the same embedding."""
        settings = self.preprocessing
        network = (self.sha256, self.architecture, self.model_args or self.source)  # unrecorded ones depend on `source`
        inputs = (settings.image_size, settings.mean, settings.std, settings.interpolation, settings.version)
        return _compute_identity_digest(*network, *inputs)

    @property
    def identity(self) -> str:
        """A digest that is equal for backbones that map the same file to the same embedding."""
        settings = self.preprocessing
        decoding = (settings.integer_range, settings.float_range, settings.region_scale)
        has_stack_settings = settings.volumes is not None or settings.intensity != IntensitySettings()
        stack_settings = [repr(settings.intensity), repr(settings.volumes)] if has_stack_settings else []
        return _compute_identity_digest(self.network_identity, *decoding, *stack_settings)

    def resolve_directory(self) -> Path:
        """Return the directory of the backbone's files, after verifying `sha256` and `model_args`."""
        mismatches = []
        for directory in _find_directories(self.source, self.revision):
            if compute_sha256(directory / WEIGHTS_FILENAME) != self.sha256:
                mismatches.append(f"the backbone weights in {directory}")
            elif self.model_args not in (None, _read_config(directory).model_args):
                mismatches.append(f"the model_args in {directory / CONFIG_FILENAME}")
            else:
                return directory
        raise InputError(
            f"{mismatches[0]} differ from those the model was fitted with: "
            f"set {format_option('backbone')} to the directory of the original files, or fit again"
        )

    def list_downscaled_specs(self, scale_factors: Iterable[float]) -> list[Self]:
        """Return copies at `scale_factors` times the image size, rounded to whole patches, in descending order."""
        if self.is_module:  # its graph is specialized to one image size
            return []
        patch_match = re.search(r"patch(\d+)", self.architecture)
        stride = int(patch_match[1]) if patch_match else CONVOLUTION_STRIDE
        sizes = {stride * round(factor * self.image_size / stride) for factor in scale_factors}
        return [
            replace(self, preprocessing=replace(self.preprocessing, image_size=size))
            for size in sorted(sizes, reverse=True)
            if stride < size < self.image_size
        ]

    def use_finetuned_weights(self, directory: Path) -> Self:
        """Return a copy that has the weights in `directory`, and the same preprocessing."""
        sha256 = compute_sha256(directory / WEIGHTS_FILENAME)
        return replace(self, source=str(directory.resolve()), sha256=sha256, is_finetuned=True, revision=None)


class _BackboneConfig(NamedTuple):
    architecture: str
    model_args: str  # canonical JSON
    pretrained_cfg: dict[str, Any]
    module: dict[str, Any] | None


def resolve_backbone(source: str, image_size: int | None = None) -> BackboneSpec:
    """Return the spec of `source`, a hub name or a directory. A hub backbone is downloaded on first use."""
    source = _normalize_source(source)
    is_local = Path(source).is_absolute()
    directory = _fetch_directory(source)
    config = _read_config(directory)
    architecture = config.architecture
    if not is_local and ":" not in source:
        # A timm name may use another architecture's repository, as the QuickGELU variants of CLIP do.
        architecture = source.partition(".")[0]
    preprocessing = Preprocessing(
        version=MODULE_PREPROCESSING_VERSION if config.module else CURRENT_PREPROCESSING_VERSION,
        image_size=_choose_image_size(config, image_size),
        mean=tuple(config.pretrained_cfg.get("mean", IMAGENET_MEAN)),
        std=tuple(config.pretrained_cfg.get("std", IMAGENET_STD)),
        interpolation=config.pretrained_cfg.get("interpolation", "bicubic"),
    )
    return BackboneSpec(
        source=source,
        sha256=compute_sha256(directory / WEIGHTS_FILENAME),
        architecture=architecture,
        preprocessing=preprocessing,
        has_feature_maps=config.module["has_feature_maps"] if config.module else True,
        model_args=config.model_args,
        revision=None if is_local else directory.name,  # the hub cache names each snapshot by its commit
    )


def _normalize_source(source: str) -> str:
    """Return the absolute path of a directory, or a hub name. A file name is rejected, so it never reaches the hub."""
    source = source.removeprefix("local-dir:")
    path = Path(source).expanduser()
    if path.is_dir():
        return str(path.resolve())
    if path.exists() or (path.suffix.lower() in CHECKPOINT_SUFFIXES and not source.startswith("hf-hub:")):
        raise InputError(
            f"{format_option('backbone', source)} names a file, and a checkpoint alone does not define a network. "
            f"Give a directory with timm's {CONFIG_FILENAME} and {WEIGHTS_FILENAME}, or load the network in Python "
            "and pass it as ConceptBottleneck(backbone=module)"
        )
    return source


def _choose_image_size(config: _BackboneConfig, requested_size: int | None) -> int:
    native_size = config.pretrained_cfg.get("input_size", [DEFAULT_IMAGE_SIZE])[-1]
    if config.module is None:
        return requested_size or (native_size if native_size <= MAX_NATIVE_IMAGE_SIZE else DEFAULT_IMAGE_SIZE)
    if requested_size not in (None, native_size):
        raise UnsupportedImageSizeError(
            f"the backbone {config.architecture} was exported at {native_size} pixels, and runs at no other size: "
            f"remove {format_option('image_size', requested_size)}, or pass the original torch module"
        )
    return native_size


def _read_config(directory: Path) -> _BackboneConfig:
    """Parse CONFIG_FILENAME. Older timm files have the keys of `pretrained_cfg` at the top level."""
    path = directory / CONFIG_FILENAME
    try:
        config = json.loads(path.read_text(encoding="utf-8"))
        return _BackboneConfig(
            architecture=config["architecture"],
            model_args=json.dumps(config.get("model_args") or {}, sort_keys=True),
            pretrained_cfg=dict(config.get("pretrained_cfg", config)),
            module=config.get(MODULE_CONFIG_KEY),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a timm configuration ({error!r}): save it with timm") from None


def _find_directories(source: str, revision: str | None) -> Iterable[Path]:
    """Return the candidate directories for a saved model's backbone. There is at least one."""
    if Path(source).is_absolute():
        return [_fetch_directory(source)]
    from clearcbm.encoders.hub import find_snapshots

    return find_snapshots(source, revision)


def _fetch_directory(source: str) -> Path:
    directory = Path(source)
    if not directory.is_absolute():
        from clearcbm.encoders.hub import fetch_snapshot

        return fetch_snapshot(source)
    for filename in (CONFIG_FILENAME, WEIGHTS_FILENAME):
        if not (directory / filename).is_file():
            raise InputError(
                f"the backbone directory {source} lacks {filename}: "
                f"set {format_option('backbone')} to a directory that has it"
            )
    return directory


def _compute_identity_digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
