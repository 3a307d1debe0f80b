"""Training of the first stage for fixed views. Each view is trained alone, and fused on its held-out outputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clearcbm.data.bags import PADDING
from clearcbm.data.rows import Rows
from clearcbm.data.schema import MISSING
from clearcbm.models.concepts import LinearLayer, PredictorOutputs, compute_score_logits
from clearcbm.models.fixed_views import (
    SWAP_OOD_SCORE,
    ViewFusion,
    ViewOodDetector,
    ViewPredictor,
    ViewProbe,
    compute_view_margins,
    decode_view_set,
    encode_view_sets,
    split_views,
)
from clearcbm.models.options import ConceptOptions
from clearcbm.training.concepts.ridge import GroupedRidge, LabelProbe
from clearcbm.training.concepts.trainers import FirstStage, fit_first_stage
from clearcbm.training.ood import OOD_THRESHOLD_QUANTILE, fit_ood_detector
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray, encode_one_hot, softmax, subsample_indices
from clearcbm.utils.errors import InputError, format_option
from clearcbm.utils.optimize import minimize_bounded

MIN_VIEW_ROWS = 10
MAX_FUSION_ROWS = 5000
POOLING_PENALTY = 1.0  # shrinks a concept's log weights towards their mean over all concepts
L2_PENALTY = 0.02  # keeps the weight of an uninformative view positive, for the cases that have no other
GAINS = np.linspace(0, 2, 9)  # candidates. With 2, the outputs of two equally weighted views are summed
SQUARED_ERROR_WEIGHT = 5.0  # puts the probe's squared error approximately on the scale of a log loss

MAX_CLASSIFIER_ROWS = 300  # of each view
MIN_SWAP_MARGIN = 0.25  # between one-hot regression outputs, so a clearly swapped image has a margin near 1

# Maps (rows, outputs) fused outputs to their total loss and its gradient.
FusionLoss = Callable[[FloatArray], tuple[float, FloatArray]]


class FittedViews(NamedTuple):
    """The predictors for fixed views, with each view's own held-out outputs on `rows`, as (rows, views, outputs)."""

    rows: Rows
    predictor: ViewPredictor
    view_outputs: PredictorOutputs
    label_probes: list[tuple[ViewProbe, FloatArray]]

    def fuse_views(self, view_set: int | None = None) -> FirstStage:
        """Return the first stage. Its held-out outputs are from each row's own views, or from those of `view_set`."""
        _, view_mask = split_views(self.rows.inputs, len(self.rows.views))
        if view_set is not None:
            view_mask = np.broadcast_to(decode_view_set(view_set, len(self.rows.views)), view_mask.shape)
        outputs = self.predictor.fuse_outputs(self.view_outputs, view_mask, self.rows.schema)
        label_probes = [
            LabelProbe(probe, probe.fusion(label_outputs, view_mask)[self.rows.is_labeled])
            for probe, label_outputs in self.label_probes
        ]
        return FirstStage(self.predictor, outputs, label_probes)


def fit_views(rows: Rows, options: ConceptOptions) -> FittedViews:
    """Train a concept predictor for each view, on the `rows` that have it, and fuse them."""
    view_rows, view_mask = _split_rows(rows)
    for name, subset in zip(rows.views, view_rows, strict=True):
        _check_view_rows(subset, name)
    stages = [fit_first_stage(subset, options) for subset in view_rows]
    scores = _stack_views([stage.held_out_outputs.scores for stage in stages], view_mask)
    probe_logits = _stack_views([stage.held_out_outputs.probe_logits for stage in stages], view_mask)
    predictor = ViewPredictor(
        predictors=tuple(stage.predictor for stage in stages),
        concept_fusion=_fit_concept_fusion(rows, compute_score_logits(scores, rows.schema), view_mask, options.seed),
        probe_fusion=_fit_probe_fusion(rows, probe_logits, view_mask, options.seed),
    )
    label_probes = []
    for target_rows, *probes in zip(rows.split_targets(), *(stage.label_probes for stage in stages), strict=False):
        outputs = _stack_views([probe.held_out_outputs for probe in probes], view_mask & rows.is_labeled[:, None])
        fusion = _fit_probe_fusion(target_rows, outputs, view_mask, options.seed)
        label_probes.append((ViewProbe(tuple(probe.layer for probe in probes), fusion), outputs))
    return FittedViews(rows, predictor, PredictorOutputs(scores, probe_logits), label_probes)


def fit_view_ood_detector(rows: Rows, probe_logits: FloatArray, seed: int) -> ViewOodDetector:
    """Fit a detector for each view. They share the fused, held-out `probe_logits`."""
    view_rows, view_mask = _split_rows(rows)
    pairs = zip(view_rows, view_mask.T, strict=True)
    detectors = tuple(fit_ood_detector(subset, probe_logits[is_present], seed) for subset, is_present in pairs)
    return ViewOodDetector(detectors, _fit_view_classifier(view_rows, seed))


def list_view_sets(rows: Rows) -> list[int]:
    """List the view sets that need their own calibration: all, except one that each of `rows` has exactly."""
    if not rows.views:
        return []
    view_sets = encode_view_sets(split_views(rows.inputs, len(rows.views))[1])
    return [view_set for view_set in range(1, 1 << len(rows.views)) if (view_sets != view_set).any()]


def restrict_to_view_set(rows: Rows, view_set: int) -> Rows:
    """Remove the other views from the bags of `rows`, and the labels from the rows that lack a view of `view_set`."""
    assert rows.bags is not None
    is_selected = decode_view_set(view_set, len(rows.views))
    has_views = split_views(rows.inputs, len(rows.views))[1][:, is_selected].all(axis=1)
    return replace(
        rows,
        bags=replace(rows.bags, slots=np.where(is_selected[rows.bags.slots], rows.bags.slots, PADDING)),
        labels=np.where(has_views, rows.labels, MISSING),
        binary_labels=None if rows.binary_labels is None else np.where(has_views[:, None], rows.binary_labels, MISSING),
    )


def _split_rows(rows: Rows) -> tuple[list[Rows], BoolArray]:
    """Return, for each view, the `rows` that have it, with its embeddings as their inputs; and the view mask."""
    blocks, view_mask = split_views(rows.inputs, len(rows.views))
    pairs = zip(blocks, view_mask.T, strict=True)
    return [replace(rows, inputs=block, bags=None, pooler=None)[is_present] for block, is_present in pairs], view_mask


def _stack_views(view_outputs: list[FloatArray], view_mask: BoolArray) -> FloatArray:
    """Return (rows, views, outputs): each view's outputs at its rows of `view_mask`, and otherwise 0."""
    stacked = np.zeros((*view_mask.shape, view_outputs[0].shape[1]))
    for view, outputs in enumerate(view_outputs):
        stacked[view_mask[:, view], view] = outputs
    return stacked


def _check_view_rows(rows: Rows, view_name: str) -> None:
    labels = rows.labels[rows.is_labeled]
    if len(labels) < MIN_VIEW_ROWS or len(np.unique(labels)) < 2 or not rows.is_annotated.any():
        raise InputError(
            f"the view {view_name!r} is present in {len(labels):,} labelled training rows. A view needs at least "
            f"{MIN_VIEW_ROWS}, of two or more classes, and some concept annotations: add images, or remove it from "
            f"{format_option('image')}"
        )


def _fit_concept_fusion(rows: Rows, logits: FloatArray, view_mask: BoolArray, seed: int) -> ViewFusion:
    schema = rows.schema
    indices = subsample_indices(np.flatnonzero(rows.is_annotated), MAX_FUSION_ROWS, seed)
    targets, mask = rows.targets[indices], rows.annotation_mask[indices]

    def compute_loss(fused_logits: FloatArray) -> tuple[float, FloatArray]:
        scores = schema.apply_activation(fused_logits)
        return float((schema.compute_losses(scores, targets) * mask).sum()), (scores - targets) * mask

    base_rates = (targets.sum(axis=0, dtype=np.float64) + 0.5) / (mask.sum(axis=0) + 1)
    center = compute_score_logits(base_rates, schema)
    return _fit_fusion(logits[indices], view_mask[indices], center, schema.concept_indices, compute_loss)


def _fit_probe_fusion(rows: Rows, outputs: FloatArray, view_mask: BoolArray, seed: int) -> ViewFusion:
    """Fit one weight for each view, by the squared error that the probes minimize."""
    indices = subsample_indices(np.flatnonzero(rows.is_labeled), MAX_FUSION_ROWS, seed)
    targets = encode_one_hot(rows.labels[indices], len(rows.classes))

    def compute_loss(fused_outputs: FloatArray) -> tuple[float, FloatArray]:
        errors = fused_outputs - targets
        return SQUARED_ERROR_WEIGHT * float((errors**2).sum()) / 2, SQUARED_ERROR_WEIGHT * errors

    center = targets.mean(axis=0, dtype=np.float64)
    return _fit_fusion(outputs[indices], view_mask[indices], center, np.zeros(len(center), np.int64), compute_loss)


def _fit_fusion(
    outputs: FloatArray, view_mask: BoolArray, center: FloatArray, weight_indices: IntArray, compute_loss: FusionLoss
) -> ViewFusion:
    """Fit the log weights of (rows, views, outputs) `outputs`, and then the gain.

    Outputs with the same value in `weight_indices` share their weights, as the categories of one concept do.
    """
    membership = encode_one_hot(weight_indices, weight_indices.max() + 1)
    shape = (view_mask.shape[1], membership.shape[1])

    def build_fusion(parameters: FloatArray) -> ViewFusion:
        weights = softmax(parameters.reshape(shape).T).T
        return ViewFusion(weights[:, weight_indices], center)

    def compute_objective(parameters: FloatArray) -> tuple[float, FloatArray]:
        fusion = build_fusion(parameters)
        fused = fusion(outputs, view_mask)
        loss, loss_gradient = compute_loss(fused)
        derivatives = fusion.compute_coefficients(view_mask) * (outputs - fused[:, None])
        gradient = np.einsum("rvo,ro->vo", derivatives, loss_gradient) @ membership
        log_weights = parameters.reshape(shape)
        deviations = log_weights - log_weights.mean(axis=1, keepdims=True)
        loss += (POOLING_PENALTY * (deviations**2).sum() + L2_PENALTY * parameters @ parameters) / 2
        gradient += POOLING_PENALTY * deviations + L2_PENALTY * log_weights
        return loss / len(outputs), gradient.ravel() / len(outputs)

    fusion = build_fusion(minimize_bounded(compute_objective, np.zeros(shape).ravel(), lower_bounds=np.empty(0)))
    candidates = (replace(fusion, gain=gain) for gain in GAINS.tolist())
    return min(candidates, key=lambda candidate: compute_loss(candidate(outputs, view_mask))[0])


def _fit_view_classifier(view_rows: list[Rows], seed: int) -> LinearLayer:
    """Regress each image's view on its embedding.

    The outputs are scaled so that few held-out margins reach `SWAP_OOD_SCORE`, even if the views look alike.
    """
    samples = [rows[subsample_indices(np.arange(len(rows)), MAX_CLASSIFIER_ROWS, seed)] for rows in view_rows]
    views = np.repeat(np.arange(len(samples)), list(map(len, samples)))
    embeddings = np.concatenate([sample.inputs for sample in samples])
    ridge = GroupedRidge(embeddings, np.concatenate([sample.groups for sample in samples]))
    layer, outputs = ridge.fit(encode_one_hot(views, len(samples)), share_penalty=True)
    margins = [compute_view_margins(outputs[views == view], view) for view in range(len(samples))]
    scale = SWAP_OOD_SCORE / max(MIN_SWAP_MARGIN, *(np.quantile(values, OOD_THRESHOLD_QUANTILE) for values in margins))
    return LinearLayer(layer.weights * scale, layer.bias * scale)
