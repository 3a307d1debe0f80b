"""The instances of a source as pictures to display: a clip's frames, or a volume's sections."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw

from clearcbm.data.images.regions import Source, get_whole_image
from clearcbm.data.volumes.reading import is_stack
from clearcbm.data.volumes.settings import PLANE_AXES, PLANES
from clearcbm.encoders.preprocessing import Preprocessing
from clearcbm.reporting.case.images import IMAGE_TO_LINE_WIDTH_RATIO, PREVIEW_SIZE, draw_mask_outline
from clearcbm.utils.arrays import FloatArray

if TYPE_CHECKING:
    from clearcbm.data.volumes.instances import LocatedVolume
    from clearcbm.data.volumes.resampling import Section

# The patient's direction at the left edge and at the top edge: right, anterior, superior.
EDGE_LETTERS = {"axial": ("R", "A"), "coronal": ("R", "S"), "sagittal": ("A", "S")}
FONT_SIZE = 26
MARGIN = 6
MERGED_MAP_SIZE = 64


def list_instance_pictures(preprocessing: Preprocessing, source: Source) -> list[Source]:
    """Return a source for the decoder of pictures, for each instance of `source`."""
    decoder = preprocessing.create_instance_decoder()
    if preprocessing.volumes is not None:
        volume = decoder.locate_volume(source)
        return [_draw_section(volume, section) for section in volume.sections]
    return decoder.read_frames(source) if preprocessing.reads_clips and is_stack(get_whole_image(source)) else [source]


def _draw_section(volume: "LocatedVolume", section: "Section") -> Image.Image:
    """Draw `section` with the outline of its region, and letters that give its orientation."""
    from clearcbm.data.volumes.resampling import render_region, render_section

    image = Image.fromarray(render_section(volume.stack.image, section, volume.window, PREVIEW_SIZE)).convert("RGB")
    mask = render_region(volume.region, section, PREVIEW_SIZE) if volume.region else None
    if mask is not None:
        draw_mask_outline(image, Image.fromarray(mask * np.uint8(255)), PREVIEW_SIZE // IMAGE_TO_LINE_WIDTH_RATIO)
    left_letter, top_letter = EDGE_LETTERS[section.plane]
    draw = ImageDraw.Draw(image)
    for position, letter, anchor in (
        ((MARGIN, PREVIEW_SIZE / 2), left_letter, "lm"),
        ((PREVIEW_SIZE / 2, MARGIN), top_letter, "mt"),
    ):
        draw.text(position, letter, "white", anchor=anchor, stroke_width=2, stroke_fill="black", font_size=FONT_SIZE)
    return image


def merge_plane_maps(heat_maps: Sequence[FloatArray]) -> list[FloatArray]:
    """Sum the `heat_maps` of PLANES by position, into one map of the whole field for each orientation."""
    merged = {orientation: np.zeros((MERGED_MAP_SIZE, MERGED_MAP_SIZE)) for orientation in PLANE_AXES}
    for plane, heat_map in zip(PLANES, heat_maps, strict=True):
        size = round(MERGED_MAP_SIZE * plane.field_fraction)
        resized = Image.fromarray(heat_map.astype(np.float32)).resize((size, size), Image.Resampling.BICUBIC)
        merged[plane.orientation] += np.pad(np.asarray(resized), (MERGED_MAP_SIZE - size) // 2) * (
            heat_map.size / size**2
        )
    return list(merged.values())
