"""The types that can be decoded as an image, their size limits, and the records that every format reader returns."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeAlias

import numpy as np
from PIL import Image

from clearcbm.data.fingerprints import Encoding
from clearcbm.utils.arrays import Array, iter_slices
from clearcbm.utils.errors import InputError

MAX_PIXELS = 150_000_000
MAX_IMAGE_BYTES = 1 << 30
STRIP_PIXELS = 1 << 20
UPRIGHT = 1  # an EXIF orientation

IntensityRange: TypeAlias = tuple[float, float]  # the values that are displayed as black and as white


class UnreadableImageError(InputError):
    """An image that cannot be decoded. The message does not repeat its name."""


class MultipleImagesError(UnreadableImageError):
    """A volume, a clip or a video, where a single 2-D image was expected."""

    @classmethod
    def from_cause(cls, cause: str) -> Self:
        return cls(
            f"{cause}, but the model reads only single 2-D images: fit a model on volumes or DICOM or TIFF clips, or "
            "save the image to classify as a separate file"
        )


class TemporaryPath(type(Path())):  # type: ignore[misc]  # Path itself can be subclassed only from Python 3.12
    """The path of an upload's temporary copy. Like the upload's bytes, it never enters the embedding cache."""


@dataclass(frozen=True, eq=False)
class LazyImage:
    """A table's image that is not a file: a DataFrame cell, or an item of a torch Dataset.

    Like a file, it is loaded only when it is decoded, and its embedding is cached by content.
    """

    load_image: Callable[[], "ImageSource"]
    may_need_range: bool = True  # False if `ImageHeader.needs_range` is known to be False without loading the image
    may_be_stack: bool = False  # True for a SimpleITK image


# A path, a file's content, a PIL image, an array of (height, width) or (height, width, channels), or a `LazyImage`.
# A torch tensor is accepted wherever an array is, and may also be (channels, height, width). A SimpleITK
# image, or the directory of a DICOM series, is a source for `clearcbm.data.volumes`.
ImageSource: TypeAlias = str | Path | bytes | Image.Image | Array | LazyImage


@dataclass(frozen=True)
class Samples:
    """Pixel values that have not been scaled to 8 bits."""

    stored_values: Array  # (height, width) or (height, width, channels)
    declared_range: IntensityRange | None = None  # None if the file declares none
    is_inverted: bool = False  # the lowest value is white
    transform: Callable[[Array], Array] = np.asarray  # maps stored values to the units of an intensity range
    to_modality: Callable[[Array], Array] = np.asarray  # maps them to physical units, such as Hounsfield's

    @property
    def is_float(self) -> bool:
        return self.stored_values.dtype.kind == "f"

    def iter_strips(self) -> Iterator[tuple[slice, Array]]:
        """Yield each strip's row slice and its transformed values."""
        height, width = self.stored_values.shape[:2]
        for rows in iter_row_strips(width, height):
            yield rows, self.transform(self.stored_values[rows])


@dataclass(frozen=True)
class Raster:
    """Decoded pixels in their stored orientation."""

    content: Image.Image | Samples  # a PIL image has 8 bits per channel
    orientation: int = UPRIGHT


@dataclass(frozen=True)
class ImageHeader:
    """The properties of an image that are known before its pixels are decoded."""

    pixel_count: int  # in memory while the image is decoded
    needs_range: bool  # it has more than 8 bits and declares no intensity range, so `Decoder.fit_ranges` measures it
    load_raster: Callable[[], Raster]
    encoding: Encoding | None = None  # None means `pixel_count` lossless pixels
    is_windowable: bool = False  # it is grayscale with more than 8 bits, so the model's window applies to it
    modality: str | None = None  # DICOM's code, such as "CT"
    declared_window: IntensityRange | None = None  # in physical units


def iter_row_strips(width: int, height: int) -> Iterator[slice]:
    """Yield row slices of about STRIP_PIXELS pixels, to avoid full-size temporary copies of a large image."""
    return iter_slices(height, max(STRIP_PIXELS // width, 1))


def get_unsigned_range(bit_depth: int) -> IntensityRange:
    return 0, 2**bit_depth - 1


@contextmanager
def wrap_file_errors() -> Iterator[None]:
    """Convert an `OSError` to an `UnreadableImageError`."""
    try:
        yield
    except FileNotFoundError:
        raise UnreadableImageError("no such file") from None
    except OSError as error:
        raise UnreadableImageError(error.strerror or str(error)) from None


def read_bytes(path: str | Path) -> bytes:
    with wrap_file_errors():
        check_file(path)
        return Path(path).read_bytes()


def check_file(path: str | Path) -> None:
    """Raise unless `path` is a regular file within MAX_IMAGE_BYTES. Opening a named pipe would block indefinitely."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise MultipleImagesError.from_cause("the path is a directory, such as a DICOM series")
    if not stat.S_ISREG(status.st_mode):
        raise UnreadableImageError("the path is not a regular file")
    if status.st_size > MAX_IMAGE_BYTES:
        raise UnreadableImageError(f"the file size exceeds the limit of {MAX_IMAGE_BYTES >> 30} GiB")


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableImageError(f"the image size {width} x {height} exceeds the limit of {MAX_PIXELS:,} pixels")
