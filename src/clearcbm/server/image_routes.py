"""The routes that serve a case's pictures, outlines, heat maps and volume slices, without the files' metadata."""

import io
from typing import Annotated

from fastapi import FastAPI, HTTPException, Query, Response
from PIL import Image

from clearcbm.data.images.regions import ImageRegion, RegionCrop
from clearcbm.data.volumes.settings import WINDOW_PRESETS
from clearcbm.reporting.case.images import draw_region_outline
from clearcbm.server.case_display import CaseDisplay, DisplayImage
from clearcbm.server.schemas import OrjsonResponse, declare_response

# Sizes are the maximum of width and height, in pixels.
DEFAULT_PREVIEW_SIZE = 900
OVERLAY_SIZE = 900
MAX_JPEG_SIZE = 65_500
ENCODER_OPTIONS = {"jpeg": {"quality": 95, "subsampling": 0}, "png": {"compress_level": 1}}

IndexQuery = Annotated[int, Query(ge=0, description="The position in /api/cases/ID/images")]


def add_image_routes(app: FastAPI, display: CaseDisplay) -> None:
    preprocessing = display.preprocessing

    @app.get("/api/cases/{case_id}/images", responses=declare_response(list[DisplayImage]))
    def list_images(case_id: str) -> Response:
        """List the case's pictures, each frame of its clips, and its volumes with the sections that the model sees."""
        return OrjsonResponse(display.list_images(case_id))

    @app.get("/api/cases/{case_id}/image", response_class=Response)
    def get_image(
        case_id: str,
        index: IndexQuery = 0,
        longest: Annotated[int, Query(ge=1, le=MAX_JPEG_SIZE)] = DEFAULT_PREVIEW_SIZE,
    ) -> Response:
        """Return a JPEG whose width and height are at most `longest` pixels. The image is never upscaled."""
        preview = preprocessing.create_decoder().decode_preview(display.load_picture(case_id, index), longest)
        return build_image_response(preview, "jpeg")

    @app.get("/api/cases/{case_id}/outline", response_class=Response)
    def get_outline(case_id: str, index: IndexQuery = 0) -> Response:
        """Return a transparent PNG overlay with the region's outline and the square crop that the model receives."""
        crop = compute_region_crop(display, case_id, index)
        if crop is None:
            raise HTTPException(404, f"image {index} of case {case_id} has no region")
        width, height = crop.frame.size
        scale = OVERLAY_SIZE / max(width, height)
        overlay = Image.new("RGBA", (max(round(width * scale), 1), max(round(height * scale), 1)))
        return build_image_response(draw_region_outline(overlay, crop, width=2), "png")


def add_volume_routes(app: FastAPI, display: CaseDisplay) -> None:
    is_ct = bool(display.preprocessing.intensity.is_ct)

    @app.get("/api/cases/{case_id}/volume")
    def describe_volume(case_id: str, index: IndexQuery = 0) -> Response:
        """Describe a volume's grid, whose axes increase towards the head, the back and the patient's left."""
        volume = display.load_volume(case_id, index)
        section = volume.sections[0]
        return OrjsonResponse(
            {
                "shape": volume.size[::-1],
                "spacing": volume.spacing[::-1].tolist(),
                "center": volume.center[::-1].tolist(),
                "crop_mm": None if section.thickness_mm else float(section.field_mm),
                "windows": {"default": list(map(float, volume.window)), **(WINDOW_PRESETS if is_ct else {})},
                "unit": "HU" if is_ct else "",
            }
        )

    @app.get("/api/cases/{case_id}/slice", response_class=Response)
    def get_slice(
        case_id: str,
        axis: Annotated[int, Query(ge=0, le=2)],
        position: Annotated[int, Query(ge=0)],
        index: IndexQuery = 0,
    ) -> Response:
        """Return a slice's little-endian float32 values in row-major order, then any region's mask as one byte each."""
        values, mask = display.load_slice(case_id, index, axis, position)
        content = values.astype("<f4").tobytes() + (b"" if mask is None else mask.tobytes())
        return Response(content, media_type="application/octet-stream")


def compute_region_crop(display: CaseDisplay, case_id: str, index: int) -> RegionCrop | None:
    """Return the position of the model's input in picture `index`, or None if that is the whole picture."""
    preprocessing = display.preprocessing
    source = preprocessing.region_scale and display.load_picture(case_id, index)
    if not isinstance(source, ImageRegion):
        return None
    return preprocessing.create_decoder().crop_region(source, preprocessing.image_size)[1]


def build_image_response(image: Image.Image, image_format: str) -> Response:
    """Encode `image` as `image_format` without its metadata, which may identify a patient."""
    buffer = io.BytesIO()
    image.info.clear()
    image.save(buffer, image_format, **ENCODER_OPTIONS[image_format])
    return Response(buffer.getvalue(), media_type=f"image/{image_format}")
