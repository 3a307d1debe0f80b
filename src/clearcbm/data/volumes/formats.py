"""The conversion of each format to a `Stack`. This module needs the `volumes` extra."""

import gzip
import math
import os
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk
from PIL import Image, ImageSequence

from clearcbm.data.images.source import UnreadableImageError
from clearcbm.data.volumes.files import (
    COMPRESSED_NIFTI,
    DICOM,
    MAX_TEXT_HEADER_BYTES,
    METAIMAGE,
    NIFTI,
    NRRD,
    TIFF,
    VolumeFormat,
    find_data_file,
    read_file_start,
)
from clearcbm.data.volumes.stack import Stack, check_frame_count, check_shape, read_itk_file
from clearcbm.utils.errors import import_optional

# ITK assumes 1 mm where these keys are absent.
SPACING_KEYS = {
    NRRD: re.compile(rb"^(spacings|space directions):", re.MULTILINE | re.IGNORECASE),
    METAIMAGE: re.compile(rb"^\s*Element(Spacing|Size)\b", re.MULTILINE),
}
MM_BY_IMAGEJ_UNIT = {"mm": 1.0, "cm": 10.0, "micron": 1e-3, "um": 1e-3, "\\u00B5m": 1e-3}
# ITK misreads these modes of Pillow's: for one, it applies the first page's palette to every page.
CONVERTED_TIFF_MODES = {"1": "L", "LA": "L", "P": "RGB", "PA": "RGB", "CMYK": "RGB"}
IMAGE_DESCRIPTION, X_RESOLUTION, Y_RESOLUTION = 270, 282, 283  # TIFF tags


def read_directory(directory: Path) -> Stack:
    import_optional("pydicom", "volumes")
    from clearcbm.data.volumes.dicom import read_dicom_series

    return read_dicom_series(directory)


def read_file(content: Path | bytes, volume_format: VolumeFormat) -> Stack:
    """Read a file under a name that matches `volume_format`, in an otherwise empty directory.

    ITK reads only paths, trusts their suffixes, and takes the voxels of a.nii.gz from a sibling a.nii if there is one.
    """
    if isinstance(content, Path) and find_data_file(content):
        return _read_path(content, volume_format)
    with TemporaryDirectory(prefix="clearcbm-") as directory:
        path = Path(directory, f"volume{volume_format.suffix}")
        if isinstance(content, bytes):
            path.write_bytes(content)
            find_data_file(path)  # rejects a detached header
        elif os.name == "posix":
            path.symlink_to(content.absolute())
        else:
            shutil.copyfile(content, path)
        return _read_path(path, volume_format)


def _read_path(path: Path, volume_format: VolumeFormat) -> Stack:
    if volume_format == DICOM:
        from clearcbm.data.volumes.dicom import read_dicom_file

        return read_dicom_file(path)
    if volume_format == TIFF:
        return _read_tiff(path)
    if volume_format == NIFTI and read_file_start(path).startswith(b"ni1\0", 344):
        raise UnreadableImageError(
            "the file is the header of a .hdr and .img pair: save the volume as one .nii.gz file"
        )
    image = read_itk_file(path, volume_format)
    if volume_format in (NIFTI, COMPRESSED_NIFTI):
        _check_nifti_length(path, image, volume_format)
        return convert_itk_image(image)
    has_spacing = SPACING_KEYS[volume_format].search(read_file_start(path, MAX_TEXT_HEADER_BYTES)) is not None
    return convert_itk_image(image, has_spacing)


def convert_itk_image(image: sitk.Image, has_spacing: bool = True) -> Stack:
    """Return a volume, or a clip if `image` has one slice, color or no known spacing. `image` is not modified."""
    channel_count = image.GetNumberOfComponentsPerPixel()
    check_shape(image.GetSize(), channel_count)
    if "complex" in image.GetPixelIDTypeAsString():
        raise UnreadableImageError("the voxels are complex numbers: save their magnitude")
    if channel_count > 1 and (channel_count not in (3, 4) or image.GetPixelID() != sitk.sitkVectorUInt8):
        raise UnreadableImageError(f"each voxel has {channel_count} components: save each as its own 3-D volume")
    modality = image.GetMetaData("0008|0060").strip() if image.HasMetaDataKey("0008|0060") else None
    if image.GetDimension() == 2:
        image = sitk.JoinSeries(image)
    elif image.GetDimension() > 3:
        image = image[(slice(None),) * 3 + (0,) * (image.GetDimension() - 3)]
    if min(image.GetSize()) == 1:
        return Stack(_orient_single_slice(image), False, modality)
    is_volume = has_spacing and channel_count == 1
    if not is_volume:
        check_frame_count(image.GetDepth())
    return Stack(image, is_volume, modality)


def _orient_single_slice(image: sitk.Image) -> sitk.Image:
    """Return the only slice of `image` as one frame, in the radiological orientation of its plane."""
    normal_axis = int(np.argmin(sitk.DICOMOrient(image, "LPS").GetSize()))
    return sitk.DICOMOrient(image, ("PIL", "LIP", "LPS")[normal_axis])


def _check_nifti_length(path: Path, image: sitk.Image, volume_format: VolumeFormat) -> None:
    """Raise if the file ends before its last voxel, since ITK pads it with zeros."""
    voxel_bytes = math.prod(image.GetSize()) * int(image.GetMetaData("bitpix")) // 8
    expected_length = int(float(image.GetMetaData("vox_offset"))) + voxel_bytes
    with path.open("rb") as file:
        length = file.seek(0, os.SEEK_END)
        if volume_format == COMPRESSED_NIFTI:
            file.seek(-4, os.SEEK_END)
            length = int.from_bytes(file.read(4), "little")  # of the last gzip member, decompressed
    if volume_format == COMPRESSED_NIFTI and length != expected_length:
        with gzip.open(path) as decompressed_file:  # it has several members, or raises because it is truncated
            length = decompressed_file.seek(expected_length)
    if length < expected_length:
        raise UnreadableImageError(f"the file is truncated, at {length:,} of {expected_length:,} bytes: copy it again")


def _read_tiff(path: Path) -> Stack:
    """Read a volume if the file has ImageJ's slice spacing, and otherwise a clip. TIFF itself has no such tag."""
    with Image.open(path, formats=["TIFF"]) as pages:
        spacing = _read_imagej_spacing(pages.tag_v2)  # type: ignore[attr-defined]
        if spacing is None:
            check_frame_count(getattr(pages, "n_frames", 1))
        if len({(page.size, page.mode) for page in ImageSequence.Iterator(pages)}) > 1:
            raise UnreadableImageError("the TIFF file's pages differ in size or type: save each as a separate file")
        if pages.mode in CONVERTED_TIFF_MODES:
            check_shape((*pages.size, getattr(pages, "n_frames", 1)), 3)
            frames = [
                np.asarray(page.convert(CONVERTED_TIFF_MODES[page.mode])) for page in ImageSequence.Iterator(pages)
            ]
            image = sitk.GetImageFromArray(np.stack(frames))
        else:
            image = read_itk_file(path, TIFF)
    image.SetSpacing(spacing or (1, 1, 1))
    return convert_itk_image(image, has_spacing=spacing is not None)


def _read_imagej_spacing(tags: dict[int, object]) -> tuple[float, float, float] | None:
    """Return the voxel spacing in mm, or None if the TIFF `tags` do not give it."""
    properties = dict(re.findall(r"^(\w+)=(.*)$", str(tags.get(IMAGE_DESCRIPTION, "")), re.MULTILINE))
    axis_names = [name for name in ("channels", "slices", "frames") if int(properties.get(name, 1)) > 1]
    if len(axis_names) > 1:
        raise UnreadableImageError(
            f"the TIFF file interleaves {' and '.join(axis_names)}: save each channel or time point as its own stack"
        )
    scale = MM_BY_IMAGEJ_UNIT.get(properties.get("unit", ""))
    if scale is None or "spacing" not in properties or axis_names in (["frames"], ["channels"]):
        return None
    x_spacing, y_spacing = (scale / float(tags.get(tag, 1)) for tag in (X_RESOLUTION, Y_RESOLUTION))  # type: ignore[arg-type]
    return x_spacing, y_spacing, scale * float(properties["spacing"])
