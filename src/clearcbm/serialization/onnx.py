"""Export of a whole model as one ONNX file, by tracing its backbone and `CalibratedModel.predict`.

This module has no model arithmetic. Any stage that is written with `utils.array_api` exports unchanged.
"""

import json
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import nn

from clearcbm import __version__
from clearcbm.calibration.model import CalibratedModel, PredictionBatch
from clearcbm.data.bags import PADDING, Bags, PaddedBags
from clearcbm.data.schema import YES
from clearcbm.encoders.backbone import WEIGHTS_FILENAME, BackboneSpec
from clearcbm.encoders.network import build_network
from clearcbm.utils.array_api import Tensor, get_namespace
from clearcbm.utils.errors import InputError, format_option, import_optional
from clearcbm.utils.files import require_suffix, write_bytes

MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less an allowance for the graph's nodes
NO_LABEL = -(2**31)  # on abstention. As a class index, -1 would silently select the last class
# Relative. A case that ties with a threshold in float64 must reach it here. With a constant output, every case ties.
FLOAT32_TOLERANCE = 1e-6
EXAMPLE_BAG_SIZE = 5


class ExportModule(nn.Module):
    """The torch module that the exporter traces. It takes pixels if `model` has a backbone, and otherwise features."""

    def __init__(self, model: CalibratedModel) -> None:
        super().__init__()
        self.model = model
        self.backbone = build_network(model.backbone) if model.backbone else None

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """Predict from the `inputs` that `_build_example_inputs` names."""
        embeddings: Tensor = inputs.get("features")
        mask = inputs.get("mask")
        if self.backbone is not None:
            pixels = inputs["pixels"]
            embeddings = self.backbone(pixels if mask is None else pixels.flatten(0, 1))[0]
        if mask is not None:
            embeddings = embeddings.reshape(*mask.shape, self.model.embedding_dim)
            has_fixed_slots = self.model.pooler and self.model.pooler.slot_count
            slots = torch.where(mask, torch.arange(mask.shape[1]) if has_fixed_slots else 0, PADDING)
            # Padding may hold anything, including NaN.
            embeddings = PaddedBags(torch.where(mask[:, :, None], embeddings, 0), slots)
        batch = self.model.predict(embeddings, inputs.get("given"), tolerance=FLOAT32_TOLERANCE)
        return tuple(_collect_outputs(batch).values())


def export_onnx(model: CalibratedModel, path: Path) -> None:
    """Write `model` to `path` with a dynamic batch size. docs/deployment.md lists the inputs and outputs."""
    require_suffix(path, [".onnx"])
    onnx = import_optional("onnx", "onnx")
    import_optional("onnxscript", "onnx")
    if model.backbone:
        _check_size(_count_backbone_bytes(model.backbone))  # before tracing, which takes minutes at this size
    example_inputs = _build_example_inputs(model)
    example_embeddings = np.ones((1, model.embedding_dim))
    example_batch = model.predict(Bags.from_vectors(example_embeddings) if model.pooler else example_embeddings)
    case_axes = {0: torch.export.Dim("batch")}
    has_variable_size = model.pooler and model.pooler.slot_count is None
    image_axes = case_axes | {1: torch.export.Dim("images")} if has_variable_size else case_axes
    try:
        with _suppress_exporter_warnings():
            program = torch.onnx.export(
                ExportModule(model).eval(),
                (example_inputs, {}),  # the exporter takes a final dict as keyword arguments
                input_names=list(example_inputs),
                output_names=list(_collect_outputs(example_batch)),
                dynamic_shapes=({name: case_axes if name == "given" else image_axes for name in example_inputs},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        if model.backbone is None:
            raise
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise InputError(
            f"torch cannot export the backbone {model.backbone.architecture} to ONNX ({cause}). "
            "Replace the unsupported operation in its forward(), or deploy the saved model directory instead"
        ) from error
    assert program is not None
    constants = [value.const_value for value in program.model.graph.initializers.values()]
    _check_size(sum(constant.nbytes for constant in constants if constant is not None))
    proto = program.model_proto
    graph = proto.graph
    for message in (proto, graph, *graph.node, *graph.value_info, *graph.input, *graph.initializer):
        del message.metadata_props[:]  # the exporter's stack traces contain local paths
    onnx.helper.set_model_props(proto, {name: json.dumps(value) for name, value in _build_metadata(model).items()})
    write_bytes(path, proto.SerializeToString())


def _build_example_inputs(model: CalibratedModel) -> dict[str, torch.Tensor]:
    """Build the graph's inputs by name. They have 2 rows, because the exporter treats a size of 1 as constant."""
    shape = (2, model.pooler.slot_count or EXAMPLE_BAG_SIZE) if model.pooler else (2,)
    if model.backbone:
        size = model.backbone.image_size
        inputs = {"pixels": torch.ones(*shape, size, size, 3, dtype=torch.uint8)}
    else:
        inputs = {"features": torch.ones(*shape, model.embedding_dim)}
    if model.pooler:
        inputs["mask"] = torch.ones(shape, dtype=torch.bool)
    if model.covariate_indicators.items:
        inputs["given"] = torch.ones(2, len(model.covariate_indicators.covariates))
    return inputs


def _collect_outputs(batch: PredictionBatch) -> dict[str, Tensor]:
    """Return the graph's outputs by name, without those that the model does not produce."""
    xp = get_namespace(batch.sets)
    outputs = {
        "concepts": batch.scores,
        "distances": batch.distances,
        "probabilities": batch.probabilities,
        "label": None if batch.targets else xp.where(batch.abstain, NO_LABEL, batch.predicted_classes),
        "label_set": batch.sets,
        "abstain": batch.abstain,
        "outlier_p": batch.outlier_p,
        "nearest": batch.predicted_classes,
        "expected_grade": batch.expected_grades,
        "risk": batch.risk,
        "refer": batch.refer,
        "points": batch.points,
        "residual": batch.residuals,
    }
    if batch.targets:
        referrals = [target.refer for target in batch.targets if target.refer is not None]
        outputs |= {
            "probabilities": batch.probabilities[:, :, YES],
            "residual": None if batch.residuals is None else batch.residuals[:, :, YES],
            "label_refer": xp.stack(referrals, axis=1) if referrals else None,
        }
        outputs |= dict.fromkeys(("distances", "nearest"))
    return {name: values for name, values in outputs.items() if values is not None}


def _count_backbone_bytes(backbone: BackboneSpec) -> int:
    """Count the bytes of the backbone's weights in float32, from their shapes alone."""
    with safe_open(backbone.resolve_directory() / WEIGHTS_FILENAME, "pt") as file:
        return 4 * sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise InputError(
            f"this model's weights take {byte_count / 1e9:.1f} GB, over the ONNX file size limit of 2 GB: "
            f"fit with a smaller {format_option('backbone')}"
        )


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _build_metadata(model: CalibratedModel) -> dict[str, object]:
    referral = next(filter(None, (target.decision_rule.referral for target in model.targets.values())), None)
    return {
        "classes": model.classes,
        "concepts": model.schema.score_names,
        **({"views": model.views} if model.views else {}),
        "given": [
            {"name": covariate.name, "kind": covariate.kind, "values": covariate.categories}
            for covariate in model.covariate_indicators.covariates
        ],
        "ranges": {concept.name: concept.range for concept in model.schema.concepts if concept.range},
        "preprocessing": model.backbone and model.backbone.preprocessing.to_onnx_metadata(),
        "confidence": model.options.confidence,
        "coverage": model.options.coverage,
        "positive": model.positive_classes,
        **(referral.describe_target() if referral else dict.fromkeys(("sensitivity", "threshold"))),
        "clearcbm": __version__,
    }
