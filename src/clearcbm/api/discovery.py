"""The search for missing concepts among a model's training rows, and the images that illustrate its results."""

from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

from clearcbm.api.case import Case
from clearcbm.api.predictions import predict_images
from clearcbm.api.state import ModelState
from clearcbm.data.dataset import Dataset
from clearcbm.data.images.regions import ImageRegion
from clearcbm.data.inputs import PredictionInput
from clearcbm.explain.saliency import Attribution, attribute_case
from clearcbm.metrics.discovery import discover_directions
from clearcbm.reporting.case.images import CaptionedImage, render_heat_map
from clearcbm.reporting.case.stack_images import list_instance_pictures
from clearcbm.reporting.discovery import Discovery
from clearcbm.reporting.instances import format_instance_label, has_planes
from clearcbm.training.suggestions import select_training_rows
from clearcbm.utils.arrays import FloatArray
from clearcbm.utils.errors import InputError, format_option

EXAMPLE_IMAGE_SIZE = 320  # pixels, on the longer side


def discover_concepts(state: ModelState, dataset: Dataset) -> tuple[Discovery, int]:
    """Search the rows of `dataset` that trained the model. Return the result and the number of unreadable images."""
    model = state.model
    model.require_single_target("discover")
    if model.backbone is not None and model.backbone.is_finetuned:
        raise InputError(
            "the backbone was fine-tuned on the training labels, so any direction would separate the training rows: "
            f"use a model that was fitted without {format_option('finetune', True)}"
        )
    rows, _, unreadable_count = select_training_rows(model, dataset, state.create_row_embedder())
    indicators = model.covariate_indicators.encode_values(rows.covariates)
    result = discover_directions(rows, indicators, model.options.seed)
    column_mapping = replace(dataset.column_mapping, covariates=model.column_mapping.covariates)
    dataset = replace(dataset.pool_readers(), schema=model.schema, column_mapping=column_mapping)
    render_images = partial(_render_images, state, dataset) if model.backbone else None
    return Discovery(result, model, dataset, rows, render_images), unreadable_count


def _render_images(
    state: ModelState, dataset: Dataset, index: int, weights: FloatArray, has_heat_map: bool
) -> list[CaptionedImage]:
    """Render one instance of row `index`, and if `has_heat_map`, its heat map for the direction `weights`."""
    backbone = state.require_backbone()
    decoder = backbone.preprocessing.create_decoder()
    case = next(predict_images(state, [PredictionInput(None, dataset.images.sources[index])]))
    attribution = attribute_case(state.model, case.instances, weights[:, np.newaxis])
    instance = _select_instance(case, attribution)
    source, frame_index = case.locate_instance(instance)
    picture = list_instance_pictures(backbone.preprocessing, source)[frame_index]
    if isinstance(picture, ImageRegion):
        image, _ = decoder.crop_region(picture, EXAMPLE_IMAGE_SIZE)
    else:
        image = decoder.decode_preview(picture, EXAMPLE_IMAGE_SIZE)
    images = [CaptionedImage(image, format_instance_label(case, instance) if case.instances else "")]
    if has_heat_map and backbone.has_feature_maps:
        feature_maps = state.get_embedder().compute_feature_maps(source, frame_index)
        heat_map = attribution.compute_heat_maps(instance, feature_maps)[-1]
        layer = render_heat_map(heat_map).resize(image.size, Image.Resampling.BICUBIC)
        overlay = Image.alpha_composite(image.convert("RGBA"), layer)
        images.append(CaptionedImage(overlay, "Its heat map", is_heat_map=True))
    return images


def _select_instance(case: Case, attribution: Attribution) -> int:
    """Select the instance that most raises the last output of `attribution`, among those that cases have in common.

    Different views, or planes of different scales, could not be compared side by side.
    """
    if case.instances is None:
        return 0
    model = case.calibrated_model
    is_comparable = np.ones(len(case.instances.slots), dtype=bool)
    if model.pooler is not None and model.pooler.slot_count:
        is_comparable &= case.instances.slots == np.linalg.norm(attribution.directions[:, :, -1], axis=1).argmax()
    if has_planes(model):
        is_comparable &= case.instances.frame_indices == 0
    return int(np.lexsort((attribution.contributions[:, -1], is_comparable))[-1])
