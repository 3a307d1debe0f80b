"""The `Encoder` protocol, and the torch module that maps uint8 pixels through an encoder to one embedding."""

import math
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from clearcbm.encoders.backbone import BackboneSpec
from clearcbm.encoders.pooling import compute_pooling_weights
from clearcbm.encoders.preprocessing import Preprocessing


class EncoderOutput(NamedTuple):
    global_features: Tensor | None  # (batch, channels) with no spatial layout, such as a class token
    feature_maps: list[Tensor]  # each (batch, rows, columns, channels), the deepest first


class Encoder(Protocol):
    """A backbone network. Implementations are `nn.Module`s, so that their parameters can be moved and trained."""

    def encode_images(self, images: Tensor) -> EncoderOutput:
        """Compute the features of normalized (batch, 3, image_size, image_size) `images`."""

    def list_parameter_groups(self) -> list[list[nn.Parameter]]:
        """Return the parameters of each block, from input to output. It is empty if the blocks are unknown."""

    def save_files(self, directory: Path) -> None:
        """Write the current weights as a backbone directory."""


class PooledNetwork(nn.Module):
    """Normalizes pixels, runs an encoder, and pools its feature maps.

    The deepest map is pooled uniformly and the earlier ones with center weighting. Clinical concepts are often colors
    and textures, which the earlier layers preserve better than the last.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, encoder: Encoder, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.encoder = encoder
        self.image_size = preprocessing.image_size
        self.register_buffer("mean", torch.tensor(preprocessing.mean).view(-1, 1, 1) * 255)
        self.register_buffer("std", torch.tensor(preprocessing.std).view(-1, 1, 1) * 255)
        self._pooling_weights: dict[tuple[int, int, int, torch.device], Tensor] = {}

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Map (batch, image_size, image_size, 3) `pixels` to the embedding, followed by the feature maps.

        The embedding concatenates the global features, if any, and the weighted mean of each feature map.
        """
        images = (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std
        global_features, feature_maps = self.encoder.encode_images(images)
        feature_maps = [feature_map.float() for feature_map in feature_maps]
        pooled = [] if global_features is None else [global_features.float()]
        for map_index, feature_map in enumerate(feature_maps):
            pooled.append((feature_map * self._get_pooling_weights(feature_map, map_index)).sum(dim=(1, 2)))
        return torch.cat(pooled, dim=1), *feature_maps

    def embed_black_image(self) -> Tensor:
        """Return the (1, embedding_dim) embedding of an all-zero image, to probe the network."""
        return self(torch.zeros(1, self.image_size, self.image_size, 3, dtype=torch.uint8))[0]

    def _get_pooling_weights(self, feature_map: Tensor, map_index: int) -> Tensor:
        """Return the pooling weights on the device of `feature_map`, memoized because the copy synchronizes a GPU."""
        grid = (int(feature_map.shape[1]), int(feature_map.shape[2]), map_index)
        device = feature_map.device
        key = (*grid, device)
        if key in self._pooling_weights:
            return self._pooling_weights[key]
        if torch.jit.is_tracing() or torch.compiler.is_compiling():  # a traced or fake tensor must not be memoized
            return torch.from_numpy(compute_pooling_weights(*grid)).to(device)
        with torch.inference_mode(False):  # autograd cannot save an inference tensor for the backward pass
            self._pooling_weights[key] = torch.from_numpy(compute_pooling_weights(*grid)).to(device)
        return self._pooling_weights[key]


def build_network(backbone: BackboneSpec) -> PooledNetwork:
    """Load the network of `backbone` with its weights, in evaluation mode."""
    if backbone.is_module:
        from clearcbm.encoders.module_encoder import load_module_network

        return load_module_network(backbone)
    from clearcbm.encoders.timm_encoder import load_timm_network

    return load_timm_network(backbone)


def reshape_tokens_to_grid(tokens: Tensor) -> Tensor:
    """Reshape the trailing square number of (batch, tokens, channels) `tokens` to (batch, rows, columns, channels)."""
    grid_size = math.isqrt(int(tokens.shape[1]))
    return tokens[:, -grid_size * grid_size :].reshape(-1, grid_size, grid_size, int(tokens.shape[2]))
