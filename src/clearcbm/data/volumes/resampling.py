"""Resampling of a volume along the patient's axes, so that the result is independent of how the file stores it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from clearcbm.data.images.source import UnreadableImageError
from clearcbm.data.volumes.intensity import scale_to_window
from clearcbm.data.volumes.regions import VolumeRegion
from clearcbm.data.volumes.settings import PLANE_AXES, PLANES, VolumeSettings, Window, format_instance_name
from clearcbm.data.volumes.stack import MAX_INSTANCES, compute_extents, get_center, get_longest_side, get_voxel_axes
from clearcbm.utils.arrays import Array, FloatArray
from clearcbm.utils.errors import format_option

MAX_STEP_VOXELS = 1.45  # between samples. Under 2, linear interpolation gives every voxel a weight
MAX_SAMPLES_PER_PIXEL = 8  # along each axis of a plane
MAX_SAMPLES_PER_SLICE = 64
SLAB_FRACTION = 1 / 3  # the thickness of a plane's slab, divided by its field
MIN_SLAB_SAMPLES = 7
CUBE_SAMPLES = 32  # along each side
# Headers round the geometry differently. These keep a sample on a volume's face, or a count, from depending on that.
GRID_SHRINKAGE = 1e-4
COUNT_TOLERANCE = 0.01


class Section(NamedTuple):
    """The square of a volume that one instance shows."""

    name: str
    plane: str  # a key of PLANE_AXES
    center: FloatArray  # LPS, in mm
    field_mm: float
    thickness_mm: float = 0


def get_normal_axis(plane: str) -> int:
    """Return the index of the patient's axis that is perpendicular to `plane`."""
    return int(np.abs(np.cross(*PLANE_AXES[plane])).argmax())


def compute_resolutions(volume: sitk.Image) -> FloatArray:
    """Compute the distance along each of the patient's axes that advances by one voxel, in mm."""
    return 1 / np.abs(np.linalg.inv(get_voxel_axes(volume))).max(axis=0)


def count_steps(length: float, step: float) -> int:
    return max(math.ceil(length / step - COUNT_TOLERANCE), 1)


def list_sections(volume: sitk.Image, region: VolumeRegion | None, settings: VolumeSettings) -> list[Section]:
    """Return the planes through the center of `region` or of `volume`, or the slices that cover all of `volume`."""
    if region is None:
        _check_extent(volume, settings)
    if settings.slice_plane is None or settings.slice_mm is None:
        region = region or VolumeRegion(get_center(volume))
        field_mm = settings.field_mm if settings.is_field_fixed else max(settings.field_mm, region.size_mm)
        return [
            Section(plane.name, plane.orientation, region.center, field_mm * plane.field_fraction) for plane in PLANES
        ]
    plane, slice_mm = settings.slice_plane, settings.slice_mm
    axis = get_normal_axis(plane)
    extents = compute_extents(volume)
    field_mm = max(settings.field_mm, np.delete(extents, axis).max())
    count = count_steps(extents[axis], slice_mm)
    if count > MAX_INSTANCES:
        raise UnreadableImageError(f"{count:,} slices of {slice_mm:g} mm exceed the limit of {MAX_INSTANCES:,}")
    centers = get_center(volume) + np.outer((np.arange(count) - (count - 1) / 2) * slice_mm, np.eye(3)[axis])
    return [
        Section(format_instance_name(settings, index, count), plane, center, field_mm, slice_mm)
        for index, center in enumerate(centers)
    ]


def _check_extent(volume: sitk.Image, settings: VolumeSettings) -> None:
    length = get_longest_side(volume)
    min_length, max_length = settings.extent_range_mm
    if min_length <= length <= max_length:
        return
    subject = f"the volume is {length:.3g} mm long"
    if settings.has_planes and length > max_length:
        raise UnreadableImageError(
            f"{subject}, and the model would see only the {settings.field_mm:g} mm at its centre: mark the lesion "
            f"with {format_option('region')}"
        )
    raise UnreadableImageError(
        f"{subject}, but the model reads volumes of {min_length:.3g} to {max_length:.3g} mm: check its voxel spacing, "
        "and crop it as the training volumes were"
    )


def resample_grid(
    image: sitk.Image,
    center: FloatArray,
    directions: Sequence[Sequence[float]] | FloatArray,
    lengths: Sequence[float] | FloatArray,
    counts: Sequence[int],
    fill_value: float,
    interpolator: int = sitk.sitkLinear,
) -> Array:
    """Sample a box of `lengths` mm along `directions`, at the centers of `counts` cells, in reverse axis order."""
    axes = np.transpose(directions).astype(np.float64)
    spacing = np.divide(lengths, counts) * (1 - GRID_SHRINKAGE)
    origin = center - (axes * spacing) @ (np.subtract(counts, 1) / 2)
    resampler = sitk.ResampleImageFilter()
    resampler.SetNumberOfWorkUnits(1)  # the embedder's threads already occupy every core
    resampler.SetSize(list(counts))
    resampler.SetOutputOrigin(origin.tolist())
    resampler.SetOutputSpacing(spacing.tolist())
    resampler.SetOutputDirection(axes.ravel().tolist())
    resampler.SetInterpolator(interpolator)
    resampler.SetDefaultPixelValue(fill_value)
    resampler.SetOutputPixelType(sitk.sitkFloat32)
    return sitk.GetArrayFromImage(resampler.Execute(image))


def sample_cube(volume: sitk.Image, center: FloatArray, side_mm: float) -> Array:
    """Return a vector of regular samples of the part of `volume` that is in the cube around `center`."""
    lengths = np.minimum(side_mm, compute_extents(volume))
    samples = resample_grid(volume, center, np.eye(3), lengths, (CUBE_SAMPLES,) * 3, math.nan)
    return samples[np.isfinite(samples)]


def render_section(volume: sitk.Image, section: Section, window: Window, image_size: int) -> Array:
    """Return (image_size, image_size) uint8. A pixel averages the voxels that it covers, and is black outside."""
    depth = _count_depth_samples(volume, section)
    return np.rint(_sample_slab(volume, section, window, image_size, depth).mean(axis=0)).astype(np.uint8)


def render_plane_channels(volume: sitk.Image, section: Section, window: Window, image_size: int) -> Array:
    """Return (image_size, image_size, 3) uint8: the plane, and the mean and the maximum across a slab around it.

    The projections cost no backbone pass, and distinguish a spherical lesion from a vessel's cross-section.
    """
    slab = section._replace(thickness_mm=SLAB_FRACTION * section.field_mm)
    depth = max(_count_depth_samples(volume, slab), MIN_SLAB_SAMPLES) // 2 * 2 + 1
    levels = _sample_slab(volume, slab, window, image_size, depth)
    return np.rint(np.stack([levels[depth // 2], levels.mean(axis=0), levels.max(axis=0)], axis=-1)).astype(np.uint8)


def _count_depth_samples(volume: sitk.Image, section: Section) -> int:
    step = compute_resolutions(volume)[get_normal_axis(section.plane)] * MAX_STEP_VOXELS
    return min(count_steps(section.thickness_mm, step), MAX_SAMPLES_PER_SLICE)


def _sample_slab(volume: sitk.Image, section: Section, window: Window, image_size: int, depth: int) -> Array:
    """Return (depth, image_size, image_size) gray levels. A pixel is supersampled if it spans several voxels."""
    step = np.delete(compute_resolutions(volume), get_normal_axis(section.plane)).min() * MAX_STEP_VOXELS
    factor = min(count_steps(section.field_mm / image_size, step), MAX_SAMPLES_PER_PIXEL)
    levels = scale_to_window(_resample_section(volume, section, image_size * factor, depth, window[0]), window)
    return levels.reshape(depth, image_size, factor, image_size, factor).mean(axis=(2, 4))


def render_region(region: VolumeRegion, section: Section, image_size: int) -> Array | None:
    """Return the (image_size, image_size) pixels of `section` that are in the mask or box, or None for a point."""
    if region.mask is None:
        return None
    return _resample_section(region.mask, section, image_size, 1, 0, sitk.sitkNearestNeighbor)[0] > 0


def _resample_section(
    image: sitk.Image, section: Section, size: int, depth: int, fill_value: float, interpolator: int = sitk.sitkLinear
) -> Array:
    directions = (*PLANE_AXES[section.plane], np.eye(3)[get_normal_axis(section.plane)])
    lengths = (section.field_mm, section.field_mm, section.thickness_mm or 1)
    return resample_grid(image, section.center, directions, lengths, (size, size, depth), fill_value, interpolator)


def render_overview(volume: sitk.Image, window: Window, size: int) -> Array:
    """Return (size, size, size) uint8 samples that span all of `volume`."""
    values = resample_grid(volume, get_center(volume), np.eye(3), compute_extents(volume), (size,) * 3, window[0])
    return np.rint(scale_to_window(values, window)).astype(np.uint8)
