"""Raster images of one case: its preview, the outline of its region, and heat map overlays."""

import base64
import io
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from clearcbm.calibration.prediction import Prediction
from clearcbm.data.images.geometry import Size
from clearcbm.data.images.regions import ImageRegion, RegionCrop, Source
from clearcbm.data.schema import YES
from clearcbm.encoders.backbone import BackboneSpec
from clearcbm.reporting.phrases import format_head_input, format_percent, humanize_name
from clearcbm.reporting.reliability import ReliabilityFlag, get_reliability_flags
from clearcbm.utils.arrays import FloatArray

PREVIEW_SIZE = 480  # pixels, on the longer side
HIGHLIGHT_COLOR = (255, 214, 0)
OUTLINE_COLOR = (0, 229, 255)
WINDOW_COLOR = (255, 255, 255)
OUTSIDE_WINDOW_COLOR = (0, 0, 0, 165)  # darker than any pixel of a heat map
IMAGE_TO_LINE_WIDTH_RATIO = 200


class CaptionedImage(NamedTuple):
    image: Image.Image
    caption: str
    flag: ReliabilityFlag | None = None
    is_heat_map: bool = False

    def to_data_url(self) -> str:
        """Encode only the pixels as a JPEG data URL, since the source file's metadata can identify the patient."""
        buffer = io.BytesIO()
        Image.frombytes("RGB", self.image.size, self.image.convert("RGB").tobytes()).save(buffer, "JPEG", quality=90)
        return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def render_case_images(
    case: Prediction, backbone: BackboneSpec, source: Source, heat_maps: Mapping[int, FloatArray], label: str
) -> list[list[CaptionedImage]]:
    """Render one row for the full image and, if `source` has a region, a second row for its crop.

    Each row holds the plain image, then one overlay per entry of `heat_maps`, which is keyed by score index. The index
    after the last score is that of the residual, for the predicted class. `label` names the image.
    """
    decoder = backbone.preprocessing.create_decoder()
    preview = decoder.decode_preview(source, PREVIEW_SIZE)
    scores = np.append(case.inputs[: len(case.scores)], 1)
    layers = {index: render_heat_map(heat_map, scores[index]) for index, heat_map in heat_maps.items()}
    if not isinstance(source, ImageRegion):
        return [_render_image_row(case, CaptionedImage(preview, label), layers)]
    _, input_crop = decoder.crop_region(source, backbone.image_size)
    line_width = max(round(max(preview.size) / IMAGE_TO_LINE_WIDTH_RATIO), 1)
    preview = draw_region_outline(preview, input_crop, line_width)
    cropped_image, crop = decoder.crop_region(source, PREVIEW_SIZE)
    projected_layers = {index: project_layer(layer, crop, PREVIEW_SIZE) for index, layer in layers.items()}
    return [
        _render_image_row(case, CaptionedImage(preview, f"{label}, with its region"), projected_layers),
        _render_image_row(case, CaptionedImage(cropped_image, "all that the model sees"), layers),
    ]


def render_heat_map(heat_map: FloatArray, score: float = 1, image_size: int = 128) -> Image.Image:
    """Render an RGBA layer that highlights the positive cells of `heat_map` and dims the others.

    A low concept `score` reduces the opacity of the highlight.
    """
    max_magnitude = max(float(np.abs(heat_map).max()), 1e-12)
    normalized = min(1, 0.15 + 2 * score) * np.maximum(heat_map, 0) / max_magnitude
    resized = Image.fromarray(normalized.astype(np.float32)).resize((image_size, image_size), Image.Resampling.BICUBIC)
    intensity = np.clip(np.asarray(resized), 0, 1)[..., None]
    highlight_alpha = 0.65 * intensity
    alpha = highlight_alpha + 0.5 * np.clip(1 - 2.5 * intensity, 0, 1)
    color = np.array(HIGHLIGHT_COLOR) * highlight_alpha / alpha
    return Image.fromarray(np.concatenate([color, 255 * alpha], axis=2).astype(np.uint8))


def draw_region_outline(image: Image.Image, crop: RegionCrop, width: int) -> Image.Image:
    """Draw the region and the window of `crop` in place, with lines of `width` pixels, and return `image`.

    `image` is the full image at any scale, or a transparent layer with its aspect ratio.
    """
    left, top, right, bottom = crop.window.project_to_frame(crop.frame, image.size)
    outer_box = (left - width, top - width, right + width - 1, bottom + width - 1)
    ImageDraw.Draw(image).rectangle(outer_box, None, WINDOW_COLOR, width)
    draw_mask_outline(image, _rasterize_region(crop, image.size), width)
    return image


def draw_mask_outline(image: Image.Image, mask: Image.Image, width: int) -> None:
    """Draw the outline of `mask` on `image`. It lies outside the region, so that it covers none of the lesion."""
    dilated_mask = mask.filter(ImageFilter.MaxFilter(2 * width + 1))
    image.paste(OUTLINE_COLOR, mask=ImageChops.subtract(dilated_mask, mask))


def project_layer(layer: Image.Image, crop: RegionCrop, max_size: int) -> Image.Image:
    """Map `layer` from the window of `crop` onto the full image, scaled to `max_size`, and dim the area outside."""
    width, height = crop.frame.size
    scale = max_size / max(width, height)
    size = (max(round(width * scale), 1), max(round(height * scale), 1))
    box = crop.window.project_to_frame(crop.frame, size)
    projected = Image.new("RGBA", size, OUTSIDE_WINDOW_COLOR)
    projected.paste(layer.resize(box.size, Image.Resampling.BICUBIC), box)
    return projected


def _rasterize_region(crop: RegionCrop, size: Size) -> Image.Image:
    """Return a mask of the full image scaled to `size`, with 255 in every pixel that overlaps the region."""
    region = crop.region
    box = region.box.project_to_frame(crop.frame, size)
    mask = Image.new("L", size)
    if region.mask is None:
        mask.paste(255, box)
    else:
        overlap = region.mask.crop(region.box).convert("L").resize(box.size, Image.Resampling.BOX)
        mask.paste(255, box, Image.fromarray(np.asarray(overlap) > 0))
    return mask


def _render_image_row(
    case: Prediction, background: CaptionedImage, layers: Mapping[int, Image.Image]
) -> list[CaptionedImage]:
    """Return `background`, followed by its composite with each of `layers`, which is keyed by score index."""
    model = case.calibrated_model
    flags = get_reliability_flags(model)
    row = [background]
    for score_index, layer in layers.items():
        resized_layer = layer.resize(background.image.size, Image.Resampling.BICUBIC)
        composite = Image.alpha_composite(background.image.convert("RGBA"), resized_layer).convert("RGB")
        if score_index == model.schema.score_count:
            label = case.split_targets()[0].calibrated_model.classes[YES] if model.label_names else case.nearest
            row.append(CaptionedImage(composite, f"the residual for {label} (not a concept)", is_heat_map=True))
            continue
        concept = model.schema.concepts[model.schema.concept_indices[score_index]]
        score = case.inputs[score_index]
        if concept.range:
            caption = f"{humanize_name(concept.name)} (scores {concept.format_grade(score)})"
        else:
            score_name = format_head_input(model.schema, model.covariate_indicators, score_index)
            caption = f"{score_name} (scores {format_percent(score)})"
        row.append(CaptionedImage(composite, caption, flags.get(concept.name), is_heat_map=True))
    return row
