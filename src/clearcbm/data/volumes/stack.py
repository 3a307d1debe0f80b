"""A decoded volume or clip, the size limits, and the call to ITK's file reader."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from clearcbm.data.images.source import UnreadableImageError
from clearcbm.data.volumes.files import VolumeFormat
from clearcbm.utils.arrays import Array, FloatArray

MAX_VOXELS = 400_000_000
MAX_INSTANCES = 1000  # the frames of a clip, or the slices of a volume

_ITK_ERROR_PREFIX = re.compile(r".*?(?:ITK ERROR|sitk::ERROR): (?:\w+ ?\((?:0x)?[0-9a-fA-F]+\): )?", re.DOTALL)


@dataclass(frozen=True)
class Stack:
    """A volume, whose voxels have positions in the patient (LPS, in mm), or a clip, whose frames have none."""

    image: sitk.Image  # 3-D
    is_volume: bool
    modality: str | None = None  # DICOM's code, such as "CT"

    @property
    def values(self) -> Array:
        """A view of (slices, rows, columns) or (frames, rows, columns, channels). It is valid while `image` lives."""
        return sitk.GetArrayViewFromImage(self.image)


def get_voxel_axes(image: sitk.Image) -> FloatArray:
    """Return the (3, 3) matrix whose columns are the steps between neighboring voxels, in mm."""
    return np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()


def get_center(image: sitk.Image) -> FloatArray:
    return image.GetOrigin() + get_voxel_axes(image) @ (np.subtract(image.GetSize(), 1) / 2)


def get_longest_side(image: sitk.Image) -> float:
    return float(np.multiply(image.GetSize(), image.GetSpacing()).max())


def compute_extents(image: sitk.Image) -> FloatArray:
    """Compute the sides of the box along the patient's axes that contains `image`, in mm."""
    return np.abs(get_voxel_axes(image)) @ image.GetSize()


def format_size(size: Sequence[int]) -> str:
    return " x ".join(map(str, size))


def check_voxel_count(size: Sequence[int]) -> None:
    if math.prod(size) > MAX_VOXELS:
        raise UnreadableImageError(
            f"the size {format_size(size)} exceeds the limit of {MAX_VOXELS:,} voxels: crop or downsample the volume"
        )


def check_frame_count(frame_count: int) -> None:
    if frame_count > MAX_INSTANCES:
        raise UnreadableImageError(
            f"the clip's {frame_count:,} frames exceed the limit of {MAX_INSTANCES:,}: shorten or subsample it"
        )


def check_shape(size: Sequence[int], channel_count: int) -> None:
    """Raise `UnreadableImageError` if an image of `size` is too large, or is not 2-D or 3-D."""
    if len(size) < 2 or math.prod(size[3:]) > 1:
        raise UnreadableImageError(
            f"the image is {len(size)}-D ({format_size(size)}), as for several time points, echoes or sequences: "
            "save each as its own 3-D volume"
        )
    check_voxel_count(size if channel_count == 1 else (*size, channel_count))


def read_itk_file(path: Path, volume_format: VolumeFormat) -> sitk.Image:
    """Read `path`, after checking its header against the limits."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO(volume_format.image_io)
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        check_shape(reader.GetSize(), reader.GetNumberOfComponents())
        return reader.Execute()
    except RuntimeError as error:
        cause = " ".join(_ITK_ERROR_PREFIX.sub("", str(error), count=1).replace(str(path), "the file").split())
        raise UnreadableImageError(f"cannot be decoded, so it may be truncated or corrupt: {cause:.200}") from None
