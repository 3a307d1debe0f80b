"""Regions of interest: an image paired with a box or a mask, mask binarization, and the crop that a model receives."""

import hashlib
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeAlias

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from clearcbm.data.images.geometry import Box, Size, apply_orientation, format_box, get_upright_size, resize_image
from clearcbm.data.images.opening import compute_image_digest, normalize_source, to_lazy_image
from clearcbm.data.images.paths import PathResolver
from clearcbm.data.images.source import ImageSource, LazyImage, Raster, Samples, UnreadableImageError, read_bytes
from clearcbm.data.images.versions import PreprocessingVersion
from clearcbm.data.volumes.files import is_itk_image, is_volume_path
from clearcbm.utils.array_api import is_tensor, to_numpy
from clearcbm.utils.arrays import Array, BoolArray, FloatArray
from clearcbm.utils.errors import InputError, format_option

MAX_GRID_SIZE = 256  # cells along the longer side of a heat map of the whole image
UNEXPECTED_REGION_ERROR = (
    "this model was fitted on whole images, so it cannot use a region: omit the region, or refit with regions"
)
BOX_SEPARATORS = re.compile(r"[\s,;()\[\]]+")

BoxCoordinates: TypeAlias = tuple[float, ...]  # unvalidated until the image is decoded
Region: TypeAlias = BoxCoordinates | ImageSource  # a box or a mask

SIGNS_TO_LPS = {"LPS": (1, 1, 1), "RAS": (-1, -1, 1)}  # by the name that follows a volume's coordinates in mm

MAX_LABEL_COUNT = 16  # a mask with more distinct values is soft: smoothed, compressed, or a probability map
MAX_MIDTONE_FRACTION = 0.25  # of a soft mask's pixels
SOFT_NOISE_FRACTION = 1 / 8  # of a soft mask's maximum: a smaller difference is noise
MAX_BORDER_PIXELS = 3
MAX_BORDER_FRACTION = 0.02  # of the shorter side, if that exceeds MAX_BORDER_PIXELS
MAX_STRAY_AREA = 4  # pixels in one connected component
MAX_TOTAL_STRAY_FRACTION = 0.05  # of the largest component's area. Above it, the small components are the finding
MIN_FOCUS_FRACTION = 0.01  # of the largest component's area. A smaller component may be accidental
MAX_BOX_GROWTH = 1.5  # the factor by which such components may lengthen the bounding box

MASK_HINT = "mark the lesion in white on black"
INVERTED_ERROR = f"its foreground includes all four corners, so it seems inverted: {MASK_HINT}"


class PatientCoordinates(tuple[float, ...]):
    """A volume's point or box in the patient's coordinates (LPS, in mm), rather than in voxel indices."""


@dataclass(frozen=True, eq=False)
class ImageRegion:
    """An image and its region, as one source for the decoder, the embedder and the cache."""

    image: ImageSource
    region: Region | None  # None for an empty cell
    row_number: int | None = None  # as a spreadsheet shows it, if the source is a table's row

    @property
    def text(self) -> str | None:
        """The region as a table cell, or None for an in-memory mask."""
        if isinstance(self.region, tuple):
            return format_coordinates(self.region)
        return str(self.region) if isinstance(self.region, str | Path) else None


Source: TypeAlias = ImageSource | ImageRegion


def build_missing_region_error(is_volume: bool = False) -> InputError:
    coordinates = 'a centre "x y z" in voxels' if is_volume else 'a box "left top right bottom"'
    return InputError(
        f"this model was fitted on regions, so each image needs one: set {format_option('region')} to a mask's path "
        f"or {coordinates}, or pass a table with a region column"
    )


def build_mask_error(mask: object, cause: object) -> UnreadableImageError:
    subject = f"the mask {Path(mask).name}" if isinstance(mask, str | Path) else "the mask"
    return UnreadableImageError(f"{subject}: {cause}")


def parse_box(text: str) -> BoxCoordinates | None:
    """Parse `text` as two or more numbers, or return None. A single number could be a mask's file stem."""
    tokens = [token for token in BOX_SEPARATORS.split(text) if token]
    signs = SIGNS_TO_LPS.get(tokens[-1].upper()) if len(tokens) in (4, 7) else None
    try:
        coordinates = tuple(map(float, tokens[:-1] if signs else tokens))
    except ValueError:
        return None
    if signs:
        return PatientCoordinates(map(operator.mul, coordinates, signs * 2))
    return coordinates if len(coordinates) > 1 else None


def format_coordinates(coordinates: BoxCoordinates) -> str:
    """Format `coordinates` for `parse_box`."""
    return format_box(coordinates) + (" LPS" if isinstance(coordinates, PatientCoordinates) else "")


def parse_region_cell(cell: str, resolver: PathResolver) -> BoxCoordinates | Path | None:
    if not cell:
        return None
    return parse_box(cell) or resolver.resolve_path(cell)


def to_region(value: object) -> Region:
    """Convert the `region` argument of a single image to a box or a mask."""
    if isinstance(value, str):
        return parse_box(value) or Path(value)
    if isinstance(value, Path | bytes | Image.Image | PatientCoordinates):
        return value
    if is_itk_image(value):
        return normalize_source(value)
    values = to_numpy(value)
    if values.ndim > 1:
        return normalize_source(value) if is_tensor(value) else values
    if values.ndim == 1 and values.dtype.kind in "fiu":
        return tuple(map(float, values))
    raise InputError(f"region must be a mask (a path, a PIL image or an array) or a box of four numbers, not {value!r}")


def get_whole_image(source: Source) -> ImageSource:
    return source.image if isinstance(source, ImageRegion) else source


def format_region(source: object) -> str | None:
    return source.text if isinstance(source, ImageRegion) else None


def prefix_row_number(source: object, error: str | None) -> str | None:
    """Prefix `error` with the row number of a region, since several rows can share one image name."""
    return f"row {source.row_number}: {error}" if isinstance(source, ImageRegion) and source.row_number else error


def to_portable_source(source: Source) -> Source:
    """Return `source` with absolute paths and without torch objects, so that another process can decode it."""

    def convert_image(image: ImageSource) -> ImageSource:
        if isinstance(image, LazyImage):
            try:
                return to_lazy_image(convert_image(normalize_source(image)))
            except UnreadableImageError as error:
                return LazyImage(partial(_raise_error, error))
        image = normalize_source(image)
        return Path(image).absolute() if isinstance(image, str | Path) else image

    return _map_images(convert_image, source)


def _raise_error(error: Exception) -> NoReturn:
    raise error


def load_source(source: Source) -> Source:
    """Read the files and lazy images of `source`, so that its digest and its pixels come from the same content.

    A volume's path is kept, since the volume may be several files, or too large to hold twice.
    """
    return _map_images(_load_image, source)


def _load_image(image: ImageSource) -> ImageSource:
    if not isinstance(image, (bytes, str, Path)):  # a warm prediction passes here twice for each file
        image = normalize_source(image)
    return read_bytes(image) if isinstance(image, (str, Path)) and not is_volume_path(image) else image


def _map_images(function: Callable[[ImageSource], ImageSource], source: Source) -> Source:
    """Apply `function` to the image of `source`, and to its mask if it has one."""
    if not isinstance(source, ImageRegion):
        return function(source)
    image = function(source.image)
    if source.region is None or isinstance(source.region, tuple):
        return replace(source, image=image)
    try:
        return replace(source, image=image, region=function(source.region))
    except UnreadableImageError as error:
        raise build_mask_error(source.region, error) from None


def compute_content_digest(source: Source) -> bytes | None:
    """Compute the SHA-256 of an image's content, combined with its box or mask. Return None for an empty region."""
    source = load_source(source)
    if not isinstance(source, ImageRegion):
        return compute_image_digest(source)
    if source.region is None:
        return None
    if isinstance(source.region, tuple):
        region_key = f"box {source.text}".encode()
    elif isinstance(source.region, bytes):
        region_key = b"mask " + source.region
    else:
        try:
            region_key = b"mask digest " + compute_image_digest(source.region)
        except UnreadableImageError as error:
            raise build_mask_error(source.region, error) from None
    return hashlib.sha256(compute_image_digest(source.image) + region_key).digest()


@dataclass(frozen=True)
class DecodedRegion:
    """A validated box, or a mask and its bounding box."""

    box: Box
    mask: Image.Image | None = None  # of the whole image, in mode "1"

    def compute_crop(self, size: Size, scale: float) -> "RegionCrop":
        """Compute the crop in an upright image of `size`, which the region must fit. See `Box.expand_to_square`."""
        width, height = size
        if self.mask is not None and self.mask.size != size:
            is_transposed = self.mask.size == (height, width)
            hint = "rotate it to the image's displayed orientation" if is_transposed else "save it at the image's size"
            raise UnreadableImageError(
                f"the mask is {self.mask.width} x {self.mask.height} pixels, and the image {width} x {height}: {hint}"
            )
        if self.box.clip_to_image(size) != self.box:
            raise UnreadableImageError(
                f'the box "{format_box(self.box)}" extends outside the image, which is {width} x {height} pixels: '
                "expected left, top, right and bottom, measured from its top left corner"
            )
        return RegionCrop(Box(0, 0, width, height), self.box.expand_to_square(scale), self)


@dataclass(frozen=True)
class RegionCrop:
    """The position of a region's square crop in its image."""

    frame: Box  # the whole image
    window: Box  # the square that the backbone receives
    region: DecodedRegion

    def crop_image(
        self, image: Image.Image, orientation: int, image_size: int, resample: Image.Resampling
    ) -> Image.Image:
        """Return `window` as an RGB square. Black padding keeps the region centered and unstretched."""
        visible_box = self.window.clip_to_image(self.frame.size)
        target_box = visible_box.project_to_frame(self.window, (image_size, image_size))
        crop = image.crop(visible_box.undo_orientation(get_upright_size(image, orientation), orientation))
        square = Image.new("RGB", (image_size, image_size))
        square.paste(resize_image(crop, orientation, target_box.size, resample), target_box)
        return square

    def project_maps(self, maps: FloatArray) -> FloatArray:
        """Resample (maps, rows, columns) grids over `window` to grids over the whole image, with 0 outside `window`.

        Each cell's value is distributed by area. The part that lies outside the image is dropped.
        """
        width, height = self.frame.size
        window = self.window
        _, row_count, column_count = maps.shape
        cell_size = max(window.size[0] / column_count, max(width, height) / MAX_GRID_SIZE)
        row_edges = np.linspace(window.top, window.bottom, row_count + 1)
        column_edges = np.linspace(window.left, window.right, column_count + 1)
        row_weights = _compute_overlap_fractions(row_edges, height, cell_size)
        column_weights = _compute_overlap_fractions(column_edges, width, cell_size)
        return row_weights @ maps @ column_weights.T


def _compute_overlap_fractions(source_edges: FloatArray, length: int, cell_size: float) -> FloatArray:
    """Compute the (target, source) fraction of each source cell in each target cell. Those span 0 to `length`."""
    target_edges = np.linspace(0, length, max(round(length / cell_size), 1) + 1)[:, None]
    overlaps = np.minimum(target_edges[1:], source_edges[1:]) - np.maximum(target_edges[:-1], source_edges[:-1])
    return np.maximum(overlaps, 0) / np.diff(source_edges)


def binarize_mask(raster: Raster, version: PreprocessingVersion) -> Image.Image:
    """Return the upright foreground in mode "1": all but the background, or for a soft mask, over half the maximum."""
    channels = _get_channels(raster.content)
    values = channels.max(axis=2)
    if not np.isfinite(values).all():
        raise UnreadableImageError("its pixels contain NaN or infinite values")
    is_soft = isinstance(raster.content, JpegImageFile) or len(np.unique(values)) > MAX_LABEL_COUNT
    noise_level = SOFT_NOISE_FRACTION * float(values.max()) if is_soft else 0
    if (_get_corners(values) > noise_level).all():
        values = _subtract_background(channels, noise_level)
    foreground = _threshold_soft_mask(values) if is_soft else values > 0
    if not foreground.any():
        raise UnreadableImageError(f"its foreground is empty: {MASK_HINT}")
    if version >= PreprocessingVersion.NORMALIZED or _get_corners(foreground).all():
        foreground = _remove_stray_pixels(_remove_border(foreground))
    if _get_corners(foreground).all() and values.min() < values.max():
        raise UnreadableImageError(INVERTED_ERROR)
    return apply_orientation(Image.fromarray(foreground), raster.orientation)


def _get_channels(content: Image.Image | Samples) -> Array:
    """Return (height, width, channels). A drawing on a transparent layer has one channel, its opacity."""
    if isinstance(content, Samples):
        return np.atleast_3d(content.stored_values)[..., :3]
    if content.has_transparency_data:
        opacity = np.asarray(content.convert("RGBA").getchannel("A"))
        if opacity.min() < opacity.max() or not opacity.any():
            return np.atleast_3d(opacity)
    return np.atleast_3d(np.asarray(content.convert("L" if content.mode in ("1", "L") else "RGB")))


def _get_corners(values: Array, inset: int = 0) -> Array:
    """Return the four pixels that lie `inset` rows and columns inside the corners."""
    return values[[inset, inset, -1 - inset, -1 - inset], [inset, -1 - inset, inset, -1 - inset]]


def _get_max_border_width(values: Array) -> int:
    shorter_side = min(values.shape[:2])
    return min(max(MAX_BORDER_PIXELS, round(MAX_BORDER_FRACTION * shorter_side)), shorter_side // 4)


def _subtract_background(channels: Array, noise_level: float) -> Array:
    """Return each pixel's distance from the background color, which three corners share inside any border.

    Without such a color, or if every pixel has it, return the maximum over the channels.
    """
    corners = _get_corners(channels, _get_max_border_width(channels)).astype(np.float32)
    background_color = np.median(corners, axis=0)
    matching_corner_count = (np.abs(corners - background_color).max(axis=1) <= noise_level).sum()
    distances = np.zeros(channels.shape[:2], dtype=np.float32)
    for channel, level in enumerate(background_color):
        np.maximum(distances, np.abs(channels[..., channel].astype(np.float32) - level), out=distances)
    if matching_corner_count < 3 or distances.max() <= noise_level:
        return channels.max(axis=2)
    foreground_color = channels[np.unravel_index(distances.argmax(), distances.shape)]
    if foreground_color.max() < background_color.max() / 2:  # black means background, so either could be the region
        raise UnreadableImageError(INVERTED_ERROR)
    return distances


def _threshold_soft_mask(values: Array) -> BoolArray:
    maximum = float(values.max())
    is_midtone = (values > maximum / 8) & (values < maximum * 7 / 8)
    if is_midtone.mean() > MAX_MIDTONE_FRACTION:
        raise UnreadableImageError(
            f"{is_midtone.mean():.0%} of its pixels are midtones, so it seems to be an image, not a mask: {MASK_HINT}"
        )
    return values > max(maximum / 2, 0)


def _remove_border(foreground: BoolArray) -> BoolArray:
    """Clear each thin line that spans a whole edge, unless that would clear all of `foreground`."""
    max_width = _get_max_border_width(foreground)
    interior = foreground.copy()
    for quarter_turns in range(4):
        foreground_fractions = np.rot90(foreground, quarter_turns)[: max_width + 1].mean(axis=1)
        width = int(np.argmax(foreground_fractions < 1))
        if foreground_fractions[width] < 0.5:
            np.rot90(interior, quarter_turns)[:width] = False
    return interior if interior.any() else foreground


def _remove_stray_pixels(foreground: BoolArray) -> BoolArray:
    """Clear the components of at most MAX_STRAY_AREA pixels. Reject a larger one that may be accidental or a focus."""
    from scipy import ndimage

    (box,) = ndimage.find_objects(foreground.view(np.uint8))
    components, _ = ndimage.label(foreground[box], structure=np.ones((3, 3)))
    areas = np.bincount(components[foreground[box]])  # index 0, the background, has area 0
    is_retained = areas > MAX_STRAY_AREA
    if areas[~is_retained].sum() > MAX_TOTAL_STRAY_FRACTION * areas.max():
        return foreground
    retained_pixels = is_retained[components]
    is_focus = is_retained & (areas >= MIN_FOCUS_FRACTION * areas.max())
    if _get_box_length(retained_pixels) > MAX_BOX_GROWTH * _get_box_length(is_focus[components]):
        raise UnreadableImageError(
            f"it has a component of {areas[is_retained & ~is_focus].max()} pixels far from a lesion of "
            f"{areas.max():,}: erase it if it is accidental; if it is a focus, give it a separate row, or use a box "
            "that contains both"
        )
    cleaned = np.zeros_like(foreground)
    cleaned[box] = retained_pixels
    return cleaned


def _get_box_length(foreground: BoolArray) -> int:
    """Return the longer side of the bounding box of `foreground`."""
    return max(int(np.ptp(np.flatnonzero(foreground.any(axis=axis)))) + 1 for axis in (0, 1))
