"""The reader of JPEG, PNG, TIFF, BMP, WebP and HEIC files, and of PIL images."""

import os
import struct
import threading
from typing import IO, BinaryIO

import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.MpoImagePlugin import MpoImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH, ImageFileDirectory_v2, TiffImageFile

from clearcbm.data.fingerprints import Encoding
from clearcbm.data.images.bit_depth import OUTLIER_FRACTION
from clearcbm.data.images.source import (
    UPRIGHT,
    ImageHeader,
    IntensityRange,
    MultipleImagesError,
    Raster,
    Samples,
    UnreadableImageError,
    check_size,
    get_unsigned_range,
    iter_row_strips,
)
from clearcbm.data.images.versions import PreprocessingVersion
from clearcbm.utils.arrays import Array
from clearcbm.utils.errors import import_optional

FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP")
DEFAULT_QUANTIZATION_STEP = 8  # JPEG quality 75, assumed for lossy formats that do not expose theirs
WHITE_IS_ZERO = 0  # a TIFF's photometric interpretation
NEW_SUBFILE_TYPE = 254  # a TIFF tag
REDUCED_OR_TRANSPARENCY_MASK = 0b101  # its bits that mark a page as auxiliary
MAX_PYRAMID_SCALE = 0.75
MAX_THUMBNAIL_SIZE = 256
BIG_TIFF_VERSION = 43
LOAD_LOCK_COUNT = 61  # a prime, since object ids are multiples of a power of two

# Several rows can share one lazily opened PIL image, and `Image.load` is not thread-safe.
_load_locks = [threading.Lock() for _ in range(LOAD_LOCK_COUNT)]


def open_pillow_file(file: BinaryIO, draft_size: int, version: PreprocessingVersion) -> ImageHeader:
    """Parse the header of `file`. A JPEG is decoded at 1/2, 1/4 or 1/8 scale if no side falls below `draft_size`."""
    formats: tuple[str, ...] = FORMATS
    if file.read(8)[4:] == b"ftyp":
        import_optional("pillow_heif", "heic").register_heif_opener()
        formats = ("HEIF",)
    image = Image.open(file, formats=formats)
    check_size(*image.size)
    _reject_multiple_frames(image)
    full_pixel_count = image.width * image.height
    encoding = Encoding(full_pixel_count, _get_quantization_step(image))
    if isinstance(image, JpegImageFile) and (draft := image.draft(None, (draft_size, draft_size))):
        _, (_, _, content_width, content_height) = draft
        encoding = encoding._replace(content_fractions=(content_width / image.width, content_height / image.height))
    # libjpeg buffers a progressive JPEG at full size, whatever the output scale.
    pixel_count = full_pixel_count if image.info.get("progressive") else image.width * image.height
    is_full_range_png = isinstance(image, PngImageFile) and _is_high_bit_depth(image) and _has_significant_bits(file)
    declared_range = get_unsigned_range(16) if is_full_range_png else _get_tiff_range(image)
    is_16_bit_color = image.mode.startswith("RGB") and ";16" in str(image.tile) and image.format != "BMP"

    def load_raster() -> Raster:
        raster = _load_raster(image, declared_range, version)
        if is_16_bit_color:
            _check_high_bytes(image, 0 if version == PreprocessingVersion.PER_IMAGE_RANGE else OUTLIER_FRACTION)
        if isinstance(raster.content, Samples):
            image.close()  # the samples are a copy
        return raster

    is_windowable = _is_high_bit_depth(image)
    return ImageHeader(pixel_count, is_windowable and declared_range is None, load_raster, encoding, is_windowable)


def open_pillow_image(image: Image.Image, version: PreprocessingVersion) -> ImageHeader:
    """Return the header of the caller's `image`, whose pixels are never modified."""
    check_size(*image.size)
    lock = _load_locks[id(image) % LOAD_LOCK_COUNT]
    with lock:
        if image.tell() == 0:  # otherwise the caller has selected a frame
            _reject_multiple_frames(image)
        declared_range = _get_tiff_range(image)

    def load_raster() -> Raster:
        with lock:
            return _load_raster(image, declared_range, version)

    is_windowable = _is_high_bit_depth(image)
    needs_range = is_windowable and declared_range is None
    return ImageHeader(image.width * image.height, needs_range, load_raster, is_windowable=is_windowable)


def get_undecoded_path(image: Image.Image) -> str | None:
    """Return the path of an opened but undecoded `image`, if reading its file gives a different result.

    A JPEG file can be decoded at a reduced size, and a 16-bit PNG file can declare its bit depth.
    """
    if not isinstance(image, JpegImageFile | PngImageFile) or not image.tile or image.tell() or not image.filename:
        return None
    return os.fsdecode(image.filename) if isinstance(image, JpegImageFile) or _is_high_bit_depth(image) else None


def _load_raster(image: Image.Image, declared_range: IntensityRange | None, version: PreprocessingVersion) -> Raster:
    image.load()  # first, because loading a TIFF applies its orientation and removes the tag
    orientation = image.getexif().get(ExifTags.Base.Orientation, UPRIGHT)
    if not _is_high_bit_depth(image):
        return Raster(image, orientation)
    if version == PreprocessingVersion.PER_IMAGE_RANGE:
        return Raster(Samples(_to_array(image)), orientation)
    # Pillow applies WhiteIsZero only up to 8 bits.
    is_inverted = (
        isinstance(image, TiffImageFile) and image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO
    )
    return Raster(Samples(_to_array(image), declared_range, is_inverted), orientation)


def _get_quantization_step(image: Image.Image) -> int:
    if isinstance(image, JpegImageFile):
        return image.quantization.get(0, [DEFAULT_QUANTIZATION_STEP])[0]
    return DEFAULT_QUANTIZATION_STEP if image.format in ("WEBP", "HEIF") else 0


def _is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _to_array(image: Image.Image) -> Array:
    """Copy `image` in strips, since `np.asarray(image)` holds two full copies at once."""
    dtype = np.asarray(image.crop((0, 0, 1, 1))).dtype
    values = np.empty((image.height, image.width), dtype)
    for rows in iter_row_strips(*image.size):
        values[rows] = image.crop((0, rows.start, image.width, rows.stop))
    return values


def _get_tiff_range(image: Image.Image) -> IntensityRange | None:
    """Return a TIFF's declared range. BitsPerSample=16 declares none: cameras store 10, 12 and 14 bits that way."""
    if not isinstance(image, TiffImageFile) or not image.mode.startswith("I;16"):
        return None
    bits_per_sample = image.tag_v2[ExifTags.Base.BitsPerSample][0]
    if bits_per_sample < 16:
        return get_unsigned_range(bits_per_sample)
    # Some writers store the image's own maximum in this tag, so only a whole bit depth under 16 is accepted.
    max_sample_value = np.ravel(image.tag_v2.get(ExifTags.Base.MaxSampleValue, 0))[0]
    return next((bounds for bounds in map(get_unsigned_range, (10, 12, 14)) if max_sample_value == bounds[1]), None)


def _has_significant_bits(png_file: BinaryIO) -> bool:
    """Return whether there is an sBIT chunk, which Pillow skips. It means that samples are scaled to the full depth."""
    png_file.seek(8)
    while True:
        length, chunk_type = struct.unpack(">I4s", png_file.read(8))
        if chunk_type in (b"sBIT", b"IDAT"):
            return bool(chunk_type == b"sBIT")
        png_file.seek(length + 4, os.SEEK_CUR)


def _check_high_bytes(image: Image.Image, outlier_fraction: float) -> None:
    """Reject 16-bit color that uses only 12 bits, apart from outliers, since Pillow keeps only the high byte."""
    histograms = np.reshape(image.histogram(), (-1, 256))[:3]
    if histograms[:, 16:].sum() <= outlier_fraction * histograms.sum():
        raise UnreadableImageError(
            "12-bit colour in a 16-bit file would be decoded as black: save it with 8 or a full 16 bits per channel"
        )


def _reject_multiple_frames(image: Image.Image) -> None:
    """Raise `UnreadableImageError` unless the other frames of `image` are previews or a phone's auxiliary images."""
    if not getattr(image, "is_animated", False) or isinstance(image, MpoImageFile):
        return
    if isinstance(image, TiffImageFile) and image.fp is not None:
        frame_count = _count_tiff_images(image.fp)
    else:
        frame_count = getattr(image, "n_frames", 1)
    if frame_count > 1:
        raise MultipleImagesError.from_cause(f"the {image.format} file contains {frame_count} pages or frames")


def _count_tiff_images(file: IO[bytes]) -> int:
    """Count the pages that are not auxiliary to the first. Only tags are read: Pillow cannot seek to every page."""
    file.seek(0)
    header = file.read(16)
    tags = ImageFileDirectory_v2(header if header[2] == BIG_TIFF_VERSION else header[:8])
    pages: dict[int, tuple[int, int, int]] = {}  # by offset, since a corrupt file can link its pages in a cycle
    while (offset := tags.next) and offset not in pages:
        file.seek(offset)
        tags.load(file)
        pages[offset] = (tags.get(IMAGEWIDTH, 0), tags.get(IMAGELENGTH, 0), tags.get(NEW_SUBFILE_TYPE, 0))
    (full_width, full_height, _), *other_pages = pages.values()
    return 1 + sum(
        not (subfile_type & REDUCED_OR_TRANSPARENCY_MASK or _is_preview(width, height, full_width, full_height))
        for width, height, subfile_type in other_pages
    )


def _is_preview(width: int, height: int, full_width: int, full_height: int) -> bool:
    """Return whether a page has the size of a pyramid level or a thumbnail. Many writers do not flag those."""
    scale = max(width, height) / max(full_width, full_height)
    has_same_aspect_ratio = abs(width - scale * full_width) + abs(height - scale * full_height) <= 2
    is_thumbnail = max(width, height) <= MAX_THUMBNAIL_SIZE and scale <= 1 / 4
    return is_thumbnail or (has_same_aspect_ratio and scale <= MAX_PYRAMID_SCALE)
