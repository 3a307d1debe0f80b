"""Dispatch of an image source to its format's reader, and the reader of arrays and tensors."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from clearcbm.data.images.bit_depth import FLOAT_TOLERANCE
from clearcbm.data.images.paths import has_dicom_signature
from clearcbm.data.images.pillow import get_undecoded_path, open_pillow_file, open_pillow_image
from clearcbm.data.images.source import (
    MAX_PIXELS,
    ImageHeader,
    ImageSource,
    LazyImage,
    MultipleImagesError,
    Raster,
    Samples,
    UnreadableImageError,
    check_size,
    get_unsigned_range,
    read_bytes,
)
from clearcbm.data.images.versions import LATEST_VERSION, PreprocessingVersion
from clearcbm.data.volumes.files import (
    SIGNATURE_BYTES,
    compute_itk_digest,
    compute_volume_digest,
    identify_volume_format,
    is_itk_image,
    is_volume_path,
)
from clearcbm.utils.array_api import is_tensor, to_numpy
from clearcbm.utils.arrays import Array
from clearcbm.utils.errors import import_optional

FULL_SIZE = MAX_PIXELS  # a `draft_size` at which no JPEG is reduced
CHANNEL_COUNTS = (1, 3, 4)
MIN_UNNORMALIZED_VALUE = -0.01  # of a float image with a channel axis
VIDEO_SIGNATURES = ((4, b"ftypiso"), (4, b"ftypmp4"), (4, b"ftypqt"), (8, b"AVI "))  # (offset, signature)


def open_source(source: ImageSource, draft_size: int, version: PreprocessingVersion) -> ImageHeader:
    """Return the header of `source`. A JPEG is decoded at a reduced scale if no side falls below `draft_size`."""
    source = normalize_source(source)
    if isinstance(source, str | Path):
        source = read_bytes(source)
    if isinstance(source, bytes):
        return open_file(io.BytesIO(source), draft_size, version)
    if isinstance(source, Image.Image):
        return open_pillow_image(source, version)
    if is_itk_image(source):
        raise MultipleImagesError.from_cause("the SimpleITK image is a volume")
    return _open_array(np.asarray(source))


def open_file(file: BinaryIO, draft_size: int, version: PreprocessingVersion) -> ImageHeader:
    """Return the header of `file`, whose format is identified by its content."""
    header_bytes = file.read(SIGNATURE_BYTES)
    file.seek(0)
    if not has_dicom_signature(header_bytes):
        _reject_volume_format(header_bytes)
        return open_pillow_file(file, draft_size, version)
    import_optional("pydicom", "dicom")
    from clearcbm.data.images.dicom import open_dicom_file

    return open_dicom_file(file, version)


def normalize_source(source: Any) -> ImageSource:
    """Load a `LazyImage`, convert a tensor or a 2-D SimpleITK image to an array, and an undecoded JPEG to its path."""
    if isinstance(source, LazyImage):
        with wrap_decoding_errors():
            return source.load_image()
    if isinstance(source, Image.Image):
        return get_undecoded_path(source) or source
    if is_itk_image(source) and source.GetDimension() == 2:
        return import_optional("SimpleITK", "volumes").GetArrayFromImage(source)
    image: ImageSource = to_channels_last(to_numpy(source)) if is_tensor(source) else source
    return image


def is_in_memory_image(value: Any) -> bool:
    """Return whether `value` is a PIL or SimpleITK image, or an array or a tensor with at least two dimensions."""
    if isinstance(value, str):  # the most common cell of a table
        return False
    is_array = isinstance(value, np.ndarray) or is_tensor(value)
    return isinstance(value, Image.Image) or is_itk_image(value) or (is_array and value.ndim >= 2)


def to_lazy_image(image: object) -> LazyImage:
    """Wrap a PIL or SimpleITK image, an array or a tensor without copying it."""
    return LazyImage(partial(normalize_source, image), may_be_stack=is_itk_image(image))


def to_channels_last(values: Array) -> Array:
    """Return `values` with the channel axis last, if its shape is (1, 3 or 4, height, width)."""
    is_channels_first = values.ndim == 3 and values.shape[0] in CHANNEL_COUNTS
    return np.moveaxis(values, 0, -1) if is_channels_first else values


def compute_image_digest(source: ImageSource) -> bytes:
    """Compute the SHA-256 of a file's content, or of in-memory pixels with their dtype, mode and orientation."""
    source = normalize_source(source)
    if is_itk_image(source):
        return compute_itk_digest(source)
    if isinstance(source, str | Path) and is_volume_path(source):
        return compute_volume_digest(Path(source))
    if isinstance(source, str | Path | bytes):
        return hashlib.sha256(source if isinstance(source, bytes) else read_bytes(source)).digest()
    with wrap_decoding_errors():
        raster = open_source(source, FULL_SIZE, LATEST_VERSION).load_raster()
        content = raster.content
        properties: tuple[object, ...]
        if isinstance(content, Samples):
            values = content.stored_values
            properties = (values.dtype.str, values.shape, content.declared_range, content.is_inverted)
            pixel_bytes = values.tobytes()
        else:
            palette = content.getpalette("RGBA")
            properties = (content.format, content.mode, content.size, palette, content.info.get("transparency"))
            pixel_bytes = content.tobytes()
    digest = hashlib.sha256(f"pixels {raster.orientation} {properties}".encode())
    digest.update(pixel_bytes)
    return digest.digest()


@contextmanager
def wrap_decoding_errors() -> Iterator[None]:
    """Convert any exception to an `UnreadableImageError`."""
    try:
        yield
    except UnreadableImageError:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"the image size exceeds the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise UnreadableImageError("not a JPEG, PNG, TIFF, BMP, WebP, DICOM or HEIC image, or corrupt") from None
    except Exception as error:  # decoders raise many types on corrupt files, and one file must not end a run
        raise UnreadableImageError(f"cannot be decoded: {error}") from None


def _reject_volume_format(header_bytes: bytes) -> None:
    """Raise `UnreadableImageError` if `header_bytes`, the start of a file, identify a volume or a video."""
    if volume_format := identify_volume_format(header_bytes):
        raise MultipleImagesError.from_cause(f"the file is {volume_format.description}")
    if any(header_bytes.startswith(signature, offset) for offset, signature in VIDEO_SIGNATURES):
        raise UnreadableImageError("the file is a video: save it as a multi-frame DICOM file or a multi-page TIFF file")


def _open_array(values: Array) -> ImageHeader:
    is_numeric = values.dtype.kind in "fiub"
    has_image_shape = values.ndim == 2 or (values.ndim == 3 and values.shape[2] in CHANNEL_COUNTS)
    if not (is_numeric and has_image_shape and values.size):
        raise UnreadableImageError(
            "expected a numeric array of shape (height, width) or (height, width, 1, 3 or 4), or a tensor of shape "
            f"(1, 3 or 4, height, width), not {values.dtype} {values.shape}"
        )
    has_float_channels = values.dtype.kind == "f" and values.ndim == 3
    if has_float_channels and values.min() < MIN_UNNORMALIZED_VALUE:
        raise UnreadableImageError(
            f"the pixel values are negative (minimum {values.min():.3g}), as after normalization: pass values in "
            "[0, 1] without a Normalize transform, since the model applies its backbone's normalization"
        )
    height, width = values.shape[:2]
    check_size(width, height)
    if values.shape[2:] == (1,):
        values = values[..., 0]
    if values.dtype == np.uint8:
        return ImageHeader(width * height, False, lambda: Raster(Image.fromarray(values)))
    declared_range = get_unsigned_range(1) if values.dtype == np.bool_ else None
    # Color in [0, 1] is 8-bit data divided by 255. A range fitted to it would brighten a dark data set.
    is_unit_range_color = has_float_channels and values.ndim == 3 and values.max() <= 1 + FLOAT_TOLERANCE
    needs_range = declared_range is None and not is_unit_range_color
    raster = Raster(Samples(values, declared_range))
    return ImageHeader(width * height, needs_range, lambda: raster, is_windowable=needs_range and values.ndim == 2)
