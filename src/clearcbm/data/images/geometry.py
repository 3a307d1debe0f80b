"""Image geometry: EXIF orientations, resizing, and boxes."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from PIL import Image

from clearcbm.data.images.source import UnreadableImageError, iter_row_strips

Size: TypeAlias = tuple[int, int]  # width, height

CHANNELWISE_MIN_PIXELS = 30_000_000  # a larger image is resized one channel at a time, to save memory
BOX_ERROR_PREFIX = "the box"  # starts the message of every error about a box
# `ImageOps.exif_transpose` also rewrites the EXIF tags, and fails if any one has the wrong type.
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # every other orientation is its own inverse
# EXIF orientations that swap the axes, that reverse the upright image's columns, and that reverse its rows.
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
REVERSED_COLUMN_ORIENTATIONS = (2, 3, 6, 7)
REVERSED_ROW_ORIENTATIONS = (3, 4, 7, 8)


def get_upright_size(image: Image.Image, orientation: int) -> Size:
    return (image.height, image.width) if orientation in TRANSPOSED_ORIENTATIONS else image.size


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Return `image` upright, given its EXIF `orientation`."""
    return image.transpose(TRANSPOSE_BY_ORIENTATION[orientation]) if orientation in TRANSPOSE_BY_ORIENTATION else image


def restore_orientation(upright_image: Image.Image, orientation: int) -> Image.Image:
    """Return `upright_image` as its file stores it. This inverts `apply_orientation`."""
    return apply_orientation(upright_image, INVERSE_ORIENTATIONS.get(orientation, orientation))


def resize_image(image: Image.Image, orientation: int, size: Size, resample: Image.Resampling) -> Image.Image:
    """Convert an 8-bit `image` of any mode to a new upright RGB image of `size`.

    Pillow resizes each channel independently, so all three branches give the same pixels.
    """

    def resize_upright(layer: Image.Image) -> Image.Image:
        return apply_orientation(layer, orientation).resize(size, resample)

    is_opaque = not image.has_transparency_data
    if image.mode == "L" and is_opaque:
        return resize_upright(image).convert("RGB")
    needs_no_copy = image.mode == "RGB" and is_opaque and orientation not in TRANSPOSE_BY_ORIENTATION
    if needs_no_copy or image.width * image.height < CHANNELWISE_MIN_PIXELS:
        return resize_upright(_composite_on_white(image))
    return Image.merge("RGB", [resize_upright(_extract_channel(image, name)) for name in "RGB"])


def _composite_on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _extract_channel(image: Image.Image, channel_name: str) -> Image.Image:
    """Return one channel of `_composite_on_white(image)`, using 1 byte of memory per pixel instead of 12."""
    channel = Image.new("L", image.size)
    for rows in iter_row_strips(*image.size):
        strip = image.crop((0, rows.start, image.width, rows.stop))
        channel.paste(_composite_on_white(strip).getchannel(channel_name), (0, rows.start))
    return channel


class Box(NamedTuple):
    """Pixel coordinates from the top left of the upright image. `right` and `bottom` are exclusive, as in Pillow."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> Size:
        return self.right - self.left, self.bottom - self.top

    def expand_to_square(self, scale: float) -> "Box":
        """Return the concentric square of `scale` times the longer side. It may extend outside the image."""
        side_length = math.ceil(scale * max(self.size))
        left = (self.left + self.right - side_length) // 2
        top = (self.top + self.bottom - side_length) // 2
        return Box(left, top, left + side_length, top + side_length)

    def clip_to_image(self, size: Size) -> "Box":
        """Return the intersection with an image of `size`."""
        width, height = size
        return Box(max(self.left, 0), max(self.top, 0), min(self.right, width), min(self.bottom, height))

    def project_to_frame(self, frame: "Box", size: Size) -> "Box":
        """Return the coordinates in a crop of `frame` resized to `size`, rounded outward so that the box has area."""
        width, height = size
        frame_width, frame_height = frame.size
        return Box(
            math.floor((self.left - frame.left) * width / frame_width),
            math.floor((self.top - frame.top) * height / frame_height),
            math.ceil((self.right - frame.left) * width / frame_width),
            math.ceil((self.bottom - frame.top) * height / frame_height),
        )

    def undo_orientation(self, upright_size: Size, orientation: int) -> "Box":
        """Return the coordinates before the EXIF `orientation` is applied, so that only the crop needs transposing."""
        width, height = upright_size
        left, top, right, bottom = self
        if orientation in REVERSED_COLUMN_ORIENTATIONS:
            left, right = width - right, width - left
        if orientation in REVERSED_ROW_ORIENTATIONS:
            top, bottom = height - bottom, height - top
        if orientation in TRANSPOSED_ORIENTATIONS:
            return Box(top, left, bottom, right)
        return Box(left, top, right, bottom)


def format_box(coordinates: Sequence[float]) -> str:
    return " ".join(f"{coordinate:.12g}" for coordinate in coordinates)


def validate_box(coordinates: Sequence[float]) -> Box:
    """Return the smallest box of whole pixels that contains `coordinates`, or raise `UnreadableImageError`."""
    subject = f'{BOX_ERROR_PREFIX} "{format_box(coordinates)}"'
    if len(coordinates) != len(Box._fields) or not all(map(math.isfinite, coordinates)):
        raise UnreadableImageError(f"{subject} is not four numbers: expected left, top, right and bottom, in pixels")
    left, top, right, bottom = coordinates
    if right <= left or bottom <= top:
        raise UnreadableImageError(
            f"{subject} is empty: expected left, top, right and bottom, not a width and a height"
        )
    if max(coordinates) <= 1:
        raise UnreadableImageError(f"{subject} appears to be in fractions of the image size: use pixel coordinates")
    return Box(math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom))
