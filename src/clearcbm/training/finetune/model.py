"""A backbone with a linear concept layer, and the gradients of one training step."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from clearcbm.data.schema import MISSING
from clearcbm.encoders.network import Encoder, PooledNetwork
from clearcbm.encoders.torch_runtime import has_bf16
from clearcbm.models.options import FinetuneOptions
from clearcbm.training.concepts.gradient import ConceptObjective, compute_log_scores
from clearcbm.training.concepts.probes import fit_probes
from clearcbm.training.concepts.ridge import DesignMatrix
from clearcbm.training.finetune.distributed import DistributedContext
from clearcbm.utils.arrays import IntArray
from clearcbm.utils.errors import InputError, format_option


class FinetuningModel(nn.Module):
    """Stays in evaluation mode, so normalization layers keep their statistics whatever the batch or shard size."""

    mean: Tensor
    scale: Tensor

    def __init__(
        self,
        backbone: PooledNetwork,
        design: DesignMatrix,
        options: FinetuneOptions,
        distributed_context: DistributedContext,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.distributed_context = distributed_context
        self.score_count = design.rows.schema.score_count
        self.objective = ConceptObjective(design, options)
        self.uses_bf16 = options.precision == "auto" and has_bf16(distributed_context.device)
        # `auto` also trains the backbone on the classes, through an auxiliary classifier that prediction ignores.
        self.class_weight = float(options.concept_method.uses_class_prior)
        # Initializing from the frozen probes avoids the large gradients of a random layer.
        initial, scores = fit_probes(design, use_class_prior=False)
        self.register_buffer("mean", torch.tensor(initial.mean))
        self.register_buffer("scale", torch.tensor(initial.scale))
        self.latest_scores = nn.Buffer(torch.tensor(scores, dtype=torch.float32))  # from each row's last forward pass
        class_layer = initial.probe.linear
        inverse_temperature = initial.probe.inverse_temperature
        self.weights = nn.Parameter(
            torch.tensor(np.hstack([initial.linear.weights, class_layer.weights * inverse_temperature])).float()
        )
        self.bias = nn.Parameter(
            torch.tensor(np.append(initial.linear.bias, class_layer.bias * inverse_temperature)).float()
        )
        _freeze_unused_parameters(backbone)
        _freeze_early_blocks(backbone.encoder, options.finetune_blocks)
        for module in backbone.modules():
            if distributed_context.device.type == "cpu" and hasattr(module, "fused_attn"):
                # On a CPU, unfused attention trains about 20% faster.
                setattr(module, "fused_attn", False)  # noqa: B010
        self.to(distributed_context.device).eval()

    def list_trainable_parameters(self) -> list[Tensor]:
        """Return the parameters that each rank differentiates on its own shard of a batch."""
        return [*(p for p in self.backbone.parameters() if p.requires_grad), self.weights, self.bias]

    def forward(self, pixels: Tensor, batch_size: int) -> Tensor:
        """Return the concept logits, then the class logits, of the full batch. `pixels` is this rank's shard."""
        device = self.distributed_context.device
        embeddings = self.mean.new_zeros(0, len(self.mean))
        if len(pixels):
            with torch.autocast(device.type, torch.bfloat16, enabled=self.uses_bf16):
                embeddings = self.backbone(pixels)[0]
        logits = (embeddings - self.mean) / self.scale @ self.weights + self.bias
        return self.distributed_context.gather_outputs(logits, batch_size)

    def compute_gradients(self, pixels: Tensor, batch: IntArray) -> None:
        """Accumulate the gradients of the full `batch` in the parameters."""
        rows = torch.from_numpy(batch).to(self.distributed_context.device)
        outputs = self(pixels, len(batch))
        logits = outputs[:, : self.score_count]
        labels = self.objective.labels[rows]
        class_logits = outputs[:, self.score_count :]
        class_loss = functional.cross_entropy(class_logits, labels, ignore_index=MISSING, reduction="sum")
        (self.objective(logits, rows) + self.class_weight * class_loss / len(batch)).backward()
        self.distributed_context.sum_gradients(self.list_trainable_parameters())
        self.latest_scores[rows] = compute_log_scores(logits.detach(), self.objective.schema).exp()


def _freeze_unused_parameters(backbone: PooledNetwork) -> None:
    """Freeze the parameters that the embedding does not depend on, such as MobileNetV3's `conv_head`."""
    parameters = list(backbone.requires_grad_().parameters())
    with torch.enable_grad():
        embedding = backbone.embed_black_image()
        if not embedding.requires_grad:
            raise InputError(f"the backbone has no trainable parameters: remove {format_option('finetune', True)}")
        gradients = torch.autograd.grad(embedding.sum(), parameters, allow_unused=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.requires_grad_(gradient is not None)


def _freeze_early_blocks(encoder: Encoder, trainable_block_count: int) -> None:
    """Freeze all but the last `trainable_block_count` blocks that are still trainable. 0 freezes none."""
    groups = encoder.list_parameter_groups()
    # A final normalization layer forms a group of its own, which is not a block.
    block_indices = [index for index, group in enumerate(groups) if any(p.requires_grad and p.ndim > 1 for p in group)]
    if not trainable_block_count or not block_indices:
        return
    for group in groups[: block_indices[-min(trainable_block_count, len(block_indices))]]:
        for parameter in group:
            parameter.requires_grad_(False)
