"""The readers of a DICOM series and of a multi-frame DICOM file.

ITK decodes the pixels. It assumes that slices are ordered and evenly spaced, so their positions are read with pydicom.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from pydicom import Dataset, dcmread

from clearcbm.data.images.source import UnreadableImageError
from clearcbm.data.volumes.files import DICOM, list_dicom_files
from clearcbm.data.volumes.stack import Stack, check_frame_count, check_voxel_count, read_itk_file
from clearcbm.utils.arrays import Array, FloatArray, IntArray
from clearcbm.utils.errors import format_count, format_list, format_option
from clearcbm.utils.parallel import get_cpu_count, map_in_threads

MAX_READ_THREADS = 4
MAX_POSITION_ERROR = 0.2  # of the slice spacing. Positions are rounded, and a missing slice displaces one by 1/3
SAME_POSITION_MM = 1e-3
GEOMETRY_TOLERANCE = 1e-3  # of direction cosines, and of pixel spacings in mm
TOMOGRAPHIC_MODALITIES = ("CT", "MR", "PT")
AXIAL_ORIENTATION = (1, 0, 0, 0, 1, 0)


class _SliceGeometry(NamedTuple):
    position: Sequence[float]  # of the first pixel, in LPS
    orientation: Sequence[float]  # the direction of a row, then that of a column
    pixel_spacing: Sequence[float]  # between rows, then between columns


class _Grid(NamedTuple):
    slice_order: IntArray
    origin: FloatArray
    axes: FloatArray  # as from `get_voxel_axes`. They are sheared if the gantry was tilted

    def apply_geometry(self, image: sitk.Image) -> None:
        spacing = np.linalg.norm(self.axes, axis=0)
        image.SetOrigin(self.origin.tolist())
        image.SetSpacing(spacing.tolist())
        image.SetDirection((self.axes / spacing).ravel().tolist())


def read_dicom_series(directory: Path) -> Stack:
    """Read the only series below `directory`, ordered by position. Reports and indexes are skipped."""
    headers = {}
    for path in list_dicom_files(directory):
        header = _read_header(path)
        if "Rows" in header:
            headers[path] = header
    _check_single_series(list(headers.values()))
    paths = list(headers)
    if len(paths) == 1:
        return read_dicom_file(paths[0])
    first = headers[paths[0]]
    if {(_get_frame_count(tags), tags.SamplesPerPixel) for tags in headers.values()} != {(1, 1)}:
        raise _build_loose_images_error("are not all single grayscale slices")
    if len({(tags.Columns, tags.Rows) for tags in headers.values()}) > 1:
        raise _build_loose_images_error("differ in size")
    size = (first.Columns, first.Rows, len(paths))
    check_voxel_count(size)
    geometries = [geometry for tags in headers.values() if (geometry := _get_frame_geometry(tags, 0))]
    if len(geometries) < len(paths):
        raise _build_loose_images_error("do not all have a position, an orientation and a pixel spacing")
    grid = _build_grid(geometries)
    image = sitk.GetImageFromArray(_read_slices([paths[index] for index in grid.slice_order], size))
    grid.apply_geometry(image)
    return Stack(image, True, first.get("Modality"))


def _read_slices(paths: Sequence[Path], size: tuple[int, int, int]) -> Array:
    """Return int16 if that holds the rescaled values, and otherwise float32. Each file has its own rescale slope."""
    values = np.empty(size[::-1], np.int16)
    images = map_in_threads(partial(read_itk_file, volume_format=DICOM), paths, min(get_cpu_count(), MAX_READ_THREADS))
    for index, image in enumerate(images):
        slice_values = sitk.GetArrayViewFromImage(image)[0]
        with np.errstate(invalid="ignore"):
            values[index] = slice_values
        if values.dtype == np.int16 and not np.array_equal(values[index], slice_values):
            values = values.astype(np.float32)
            values[index] = slice_values
    return values


def read_dicom_file(path: Path) -> Stack:
    """Read a volume if the frames of `path` have different positions, and otherwise a clip."""
    header = _read_header(path)
    frame_count = _get_frame_count(header)
    check_voxel_count((header.Columns, header.Rows, frame_count))
    _check_single_rescale(header)
    geometries = _list_frame_geometries(header)
    if not geometries or np.ptp([geometry.position for geometry in geometries], axis=0).max() < SAME_POSITION_MM:
        check_frame_count(frame_count)
        return Stack(read_itk_file(path, DICOM), False, header.get("Modality"))
    grid = _build_grid(geometries)
    image = read_itk_file(path, DICOM)
    if (np.diff(grid.slice_order) < 0).any():
        values = sitk.GetArrayViewFromImage(image)[grid.slice_order]
        del image  # so that there are never three copies
        image = sitk.GetImageFromArray(values)
    grid.apply_geometry(image)
    return Stack(image, True, header.get("Modality"))


def _read_header(path: Path) -> Dataset:
    """Read the tags of `path`. Raise if its pixel data are too short, since ITK would pad them with zeros."""
    with path.open("rb") as file:
        header = dcmread(file, stop_before_pixels=True)
        remaining_bytes = path.stat().st_size - file.tell()
    syntax = header.file_meta.TransferSyntaxUID
    if "Rows" in header and not (syntax.is_compressed or syntax.is_deflated):
        sample_count = 2 if header.PhotometricInterpretation == "YBR_FULL_422" else header.SamplesPerPixel
        bit_count = header.Rows * header.Columns * _get_frame_count(header) * sample_count * header.BitsAllocated
        check_voxel_count((header.Columns, header.Rows, _get_frame_count(header)))
        if remaining_bytes * 8 < bit_count:
            raise UnreadableImageError("the pixel data of a DICOM file are truncated: copy it again")
    return header


def _get_frame_count(header: Dataset) -> int:
    return int(header.get("NumberOfFrames") or 1)


def _check_single_series(headers: Sequence[Dataset]) -> None:
    descriptions = {tags.get("SeriesInstanceUID"): tags.get("SeriesDescription") for tags in headers}
    if not descriptions:
        raise UnreadableImageError("the directory's DICOM files have no images: they may be reports or indexes")
    if len(descriptions) > 1:
        names = format_list(sorted(set(filter(None, descriptions.values()))), 4)
        raise UnreadableImageError(
            f"the directory contains {len(descriptions)} DICOM series{f' ({names})' if names else ''}: "
            "put each series in its own directory"
        )


def _build_loose_images_error(cause: str) -> UnreadableImageError:
    return UnreadableImageError(
        f"the directory's DICOM files {cause}, so they are not one volume: remove any localizer, or give each file "
        f"its own row with {format_option('case')}"
    )


def _find_frame_value(header: Dataset, frame_index: int, group_keyword: str, keyword: str) -> Sequence[float] | None:
    """Return a frame's attribute from its own functional groups, from the shared ones, or from the top level."""
    own_groups = (header.get("PerFrameFunctionalGroupsSequence") or [])[frame_index : frame_index + 1]
    shared_groups = (header.get("SharedFunctionalGroupsSequence") or [])[:1]
    items = [item for groups in (*own_groups, *shared_groups) for item in (groups.get(group_keyword) or [])[:1]]
    values = (item.get(keyword) for item in (*items, header))
    return next((tuple(map(float, np.ravel(value))) for value in values if value not in (None, "")), None)


def _get_frame_geometry(header: Dataset, frame_index: int) -> _SliceGeometry | None:
    position = _find_frame_value(header, frame_index, "PlanePositionSequence", "ImagePositionPatient")
    orientation = _find_frame_value(header, frame_index, "PlaneOrientationSequence", "ImageOrientationPatient")
    spacing = _find_frame_value(header, frame_index, "PixelMeasuresSequence", "PixelSpacing")
    return _SliceGeometry(position, orientation, spacing) if position and orientation and spacing else None


def _list_frame_geometries(header: Dataset) -> list[_SliceGeometry]:
    """Return the geometry of each frame of one file, or nothing if its frames are not slices."""
    frame_count = _get_frame_count(header)
    if header.SamplesPerPixel > 1 or "FrameTime" in header or "FrameTimeVector" in header:
        return []
    if any("PlanePositionSequence" in groups for groups in header.get("PerFrameFunctionalGroupsSequence") or []):
        geometries = [geometry for index in range(frame_count) if (geometry := _get_frame_geometry(header, index))]
        return geometries if len(geometries) == frame_count else []
    # Without a position for each frame, the frames follow the first one along its normal.
    pixel_spacing = _find_frame_value(header, 0, "PixelMeasuresSequence", "PixelSpacing")
    slice_spacing = _find_frame_value(header, 0, "PixelMeasuresSequence", "SpacingBetweenSlices")
    if slice_spacing is None and header.get("Modality") in TOMOGRAPHIC_MODALITIES:
        slice_spacing = _find_frame_value(header, 0, "PixelMeasuresSequence", "SliceThickness")
    if pixel_spacing is None or slice_spacing is None:
        return []
    first = _get_frame_geometry(header, 0) or _SliceGeometry((0, 0, 0), AXIAL_ORIENTATION, pixel_spacing)
    step = np.cross(first.orientation[:3], first.orientation[3:]) * slice_spacing[0]
    return [first._replace(position=first.position + index * step) for index in range(frame_count)]


def _check_single_rescale(header: Dataset) -> None:
    """ITK applies the first frame's rescale slope and intercept to every frame."""
    frame_count = len(header.get("PerFrameFunctionalGroupsSequence") or [])
    for keyword in ("RescaleSlope", "RescaleIntercept"):
        group_keyword = "PixelValueTransformationSequence"
        if len({_find_frame_value(header, index, group_keyword, keyword) for index in range(frame_count)}) > 1:
            raise UnreadableImageError(f"the frames differ in {keyword}: convert the file to NIfTI")


def _build_grid(geometries: Sequence[_SliceGeometry]) -> _Grid:
    """Order the slices along their normal. Raise unless they are parallel, distinct and evenly spaced."""
    positions, orientations, pixel_spacings = (np.array(values) for values in zip(*geometries, strict=True))
    if np.ptp(np.hstack([orientations, pixel_spacings]), axis=0).max() > GEOMETRY_TOLERANCE:
        raise UnreadableImageError("the slices differ in orientation or pixel spacing: remove any localizer")
    row_direction, column_direction = orientations[0].reshape(2, 3)
    offsets = positions @ np.cross(row_direction, column_direction)
    order = np.argsort(offsets)
    gaps = np.diff(offsets[order])
    if repeat_count := int((gaps < SAME_POSITION_MM).sum()):
        raise UnreadableImageError(
            f"the position of {format_count(repeat_count, 'slice')} is repeated, as for several phases or echoes, or "
            "copies of a file: keep one slice at each position"
        )
    first, last = positions[order[[0, -1]]]
    step = (last - first) / len(gaps)
    errors = np.linalg.norm(positions[order] - np.linspace(first, last, len(order)), axis=1)
    if errors.max() > MAX_POSITION_ERROR * np.linalg.norm(step):
        raise UnreadableImageError(
            f"slices are missing or unevenly spaced, with gaps from {gaps.min():.3g} to {gaps.max():.3g} mm: restore "
            "the missing slices, or resample the series and save it as NIfTI"
        )
    row_spacing, column_spacing = pixel_spacings[0]
    return _Grid(order, first, np.column_stack([row_direction * column_spacing, column_direction * row_spacing, step]))
