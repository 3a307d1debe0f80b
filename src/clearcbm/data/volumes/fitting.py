"""The choice of a model's settings for volumes, clips and CT, from the options and a sample of the table's sources."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clearcbm.data.images.opening import FULL_SIZE, open_source, wrap_decoding_errors
from clearcbm.data.images.regions import ImageRegion, Source, get_whole_image
from clearcbm.data.images.source import LazyImage, Samples, UnreadableImageError
from clearcbm.data.images.versions import LATEST_VERSION
from clearcbm.data.volumes.intensity import choose_ct_window, detect_ct, sample_values, thin_values
from clearcbm.data.volumes.reading import is_stack, read_stack
from clearcbm.data.volumes.settings import (
    PERCENTILE_WINDOW,
    WINDOW_PRESETS,
    IntensitySettings,
    VolumeSettings,
    Window,
)
from clearcbm.utils.arrays import Array, FloatArray
from clearcbm.utils.errors import InputError, format_option, import_optional

DEFAULT_CROP_MM = 40
MAX_CROP_EXCESS = 1.25  # the factor by which a volume may exceed DEFAULT_CROP_MM, and still be a crop of a lesion
REGION_MARGIN = 1.5  # the default field, divided by the typical region's longest side
TYPICAL_QUANTILE = 0.9  # of the sampled lengths, so that most regions or volumes fit in the field
MAX_SLICES = 48  # of a typical volume. Thinner slices are averaged
MIN_ANISOTROPY = 1.5  # of the voxels, for slices to follow the plane of acquisition rather than the axial one
# The accepted longest side of a volume with no region, as multiples of the typical one.
CROP_EXTENT_FACTORS = (0.2, 1.5)
FIXED_CROP_EXTENT_FACTORS = (0, 4)
SLICE_EXTENT_FACTORS = (0.2, 2.5)
MAX_SAMPLED_SOURCES = 24
MAX_SAMPLED_VOXELS = 400_000_000  # four large scans
PHOTOGRAPH_SUFFIXES = (".jpg", ".jpeg")


class StackSettings(NamedTuple):
    intensity: IntensitySettings
    reads_clips: bool
    volumes: VolumeSettings | None


class _VolumeGeometry(NamedTuple):
    longest_side: float
    extents: FloatArray
    resolutions: FloatArray
    region_size: float | None  # None if the table has no regions


class _Measurement(NamedTuple):
    """What the settings depend on, for one sampled source."""

    values: Array | None = None  # a sample. None for a picture or a clip of 8 bits, which has no window
    is_ct: bool | None = None
    header_window: Window | None = None
    geometry: _VolumeGeometry | None = None
    voxel_count: int = 0


def fit_stack_settings(sources: Sequence[Source], window: str | Window | None, crop_mm: float | None) -> StackSettings:
    """Choose the settings for `sources`. The model reads volumes if most of the sampled sources are volumes."""
    stacks = list(filter(_is_readable_stack, sources))
    if stacks:
        import_optional("SimpleITK", "volumes")
    measurements = list(_measure_sample(sources, crop_mm))
    geometries = [measurement.geometry for measurement in measurements if measurement.geometry]
    is_volume_table = 2 * len(geometries) > len(measurements)
    if crop_mm is not None and measurements and not is_volume_table:
        raise InputError(
            f"{format_option('crop_mm', crop_mm)} needs volumes with a voxel spacing, and the table has 2-D images or "
            "clips: remove it"
        )
    volumes = None
    if is_volume_table:
        volumes = _fit_volume_settings(geometries, crop_mm)
        resolution = np.median([geometry.resolutions.min() for geometry in geometries])
        volumes = replace(volumes, field_voxel_count=round(volumes.field_mm / resolution))
    return StackSettings(_fit_intensity(measurements, window, is_volume_table), bool(stacks) and not volumes, volumes)


def _is_readable_stack(source: Source) -> bool:
    """Exclude photographs by their suffix, and a torch Dataset's items, so that such a table needs no file access."""
    image = get_whole_image(source)
    if isinstance(image, Path) and image.suffix.lower() in PHOTOGRAPH_SUFFIXES:
        return False
    if isinstance(image, LazyImage) and not image.may_be_stack:
        return False
    try:
        return is_stack(image)
    except UnreadableImageError:
        return False


def _measure_sample(sources: Sequence[Source], crop_mm: float | None) -> Iterator[_Measurement]:
    """Measure readable sources from across the table. The sample does not depend on the order of a table of files."""
    ordered = sorted(sources, key=_get_sort_key)
    # Multiples of the golden ratio spread evenly over the table, however few of them are taken.
    order = np.argsort(np.arange(len(ordered)) * (math.sqrt(5) - 1) / 2 % 1)
    source_count = voxel_count = 0
    for index in order[: 4 * MAX_SAMPLED_SOURCES]:
        with suppress(UnreadableImageError), wrap_decoding_errors():  # embedding reports them
            measurement = _measure_source(ordered[index], crop_mm)
            yield measurement
            source_count += 1
            voxel_count += measurement.voxel_count
        if source_count == MAX_SAMPLED_SOURCES or voxel_count > MAX_SAMPLED_VOXELS:
            return


def _get_sort_key(source: Source) -> str:
    image = get_whole_image(source)
    return str(image) if isinstance(image, Path) else ""


def _measure_source(source: Source, crop_mm: float | None) -> _Measurement:
    if not _is_readable_stack(source):
        return _measure_picture(source)
    from clearcbm.data.volumes import resampling
    from clearcbm.data.volumes.regions import locate_region
    from clearcbm.data.volumes.stack import compute_extents, get_center, get_longest_side

    stack = read_stack(get_whole_image(source))
    voxel_count = stack.values.size
    if not stack.is_volume and stack.values.dtype == np.uint8:
        return _Measurement(voxel_count=voxel_count)
    values = sample_values(stack.values)
    is_ct = detect_ct(values, stack.modality)
    if not stack.is_volume:
        return _Measurement(thin_values(values), is_ct, voxel_count=voxel_count)
    image = stack.image
    region = None
    if isinstance(source, ImageRegion):
        with suppress(UnreadableImageError):  # the table still has volumes, and embedding reports the region
            region = locate_region(source.region, image)
    if region is not None or crop_mm is not None:  # the window should suit the model's input cube
        center = get_center(image) if region is None else region.center
        values = resampling.sample_cube(image, center, crop_mm or DEFAULT_CROP_MM)
    region_size = (region.size_mm if region else 0) if isinstance(source, ImageRegion) else None
    resolutions = resampling.compute_resolutions(image)
    geometry = _VolumeGeometry(get_longest_side(image), compute_extents(image), resolutions, region_size)
    return _Measurement(thin_values(values), is_ct, None, geometry, voxel_count)


def _measure_picture(source: Source) -> _Measurement:
    image = get_whole_image(source)
    if isinstance(image, Path) and image.suffix.lower() in PHOTOGRAPH_SUFFIXES:
        return _Measurement()
    if isinstance(image, LazyImage) and not image.may_need_range:
        return _Measurement()
    header = open_source(image, FULL_SIZE, LATEST_VERSION)
    if header.modality != "CT":
        return _Measurement(np.empty(0) if header.is_windowable else None)
    samples = header.load_raster().content
    if not (isinstance(samples, Samples) and header.is_windowable):
        return _Measurement()
    values = sample_values(samples.to_modality(samples.stored_values))
    return _Measurement(thin_values(values), detect_ct(values, header.modality), header.declared_window)


def _fit_intensity(
    measurements: Sequence[_Measurement], window: str | Window | None, is_volume_table: bool
) -> IntensitySettings:
    samples = [measurement.values for measurement in measurements if measurement.values is not None]
    if window is not None and measurements and not samples:
        raise InputError(
            f"{format_option('window', window)} applies to CT or other greyscale data of more than 8 bits, and the "
            "table's images have 8 bits, so they are already windowed: remove it"
        )
    votes = Counter(measurement.is_ct for measurement in measurements)
    is_ct = votes[True] > votes[False]
    if window == PERCENTILE_WINDOW:
        return IntensitySettings()
    if isinstance(window, str):
        return IntensitySettings(WINDOW_PRESETS[window], is_ct=True)
    if window is not None:
        return IntensitySettings(window, is_ct or None)
    if is_volume_table and not is_ct:
        return IntensitySettings(is_ct=False)
    if not is_ct or (not is_volume_table and votes[True] < len(samples)):
        return IntensitySettings()
    header_windows = Counter(measurement.header_window for measurement in measurements if measurement.header_window)
    return IntensitySettings(
        max(header_windows, key=header_windows.__getitem__, default=None) or choose_ct_window(samples), True
    )


def _fit_volume_settings(geometries: Sequence[_VolumeGeometry], crop_mm: float | None) -> VolumeSettings:
    length = _round_length(_get_typical_value([geometry.longest_side for geometry in geometries]))
    region_sizes = [geometry.region_size for geometry in geometries if geometry.region_size is not None]
    if crop_mm is not None:
        return VolumeSettings(crop_mm, True, _scale_length(max(length, crop_mm), FIXED_CROP_EXTENT_FACTORS))
    if region_sizes:
        field_mm = max(min(DEFAULT_CROP_MM, length), _round_length(REGION_MARGIN * _get_typical_value(region_sizes)))
        return VolumeSettings(field_mm, False, _scale_length(field_mm, CROP_EXTENT_FACTORS))
    if DEFAULT_CROP_MM / 4 <= length <= MAX_CROP_EXCESS * DEFAULT_CROP_MM:
        return VolumeSettings(length, False, _scale_length(length, CROP_EXTENT_FACTORS))
    from clearcbm.data.volumes.resampling import PLANE_AXES, get_normal_axis

    resolutions = np.median([geometry.resolutions for geometry in geometries], axis=0)
    plane = max(
        PLANE_AXES, key=lambda name: resolutions[get_normal_axis(name)] * (MIN_ANISOTROPY if name == "axial" else 1)
    )
    axis = get_normal_axis(plane)
    extents = np.array([geometry.extents for geometry in geometries])
    field_mm = _round_length(_get_typical_value(np.delete(extents, axis, axis=1).max(axis=1)))
    slice_mm = float(f"{max(resolutions[axis], np.median(extents[:, axis]) / MAX_SLICES):.2g}")
    return VolumeSettings(field_mm, False, _scale_length(length, SLICE_EXTENT_FACTORS), plane, slice_mm)


def _get_typical_value(values: Sequence[float] | FloatArray) -> float:
    return float(np.quantile(values, TYPICAL_QUANTILE, method="lower"))


def _round_length(length: float) -> float:
    """Round `length` to half a unit of its first digit (40, 45, 350), so that adding rows rarely changes it."""
    if length <= 0:
        return 0
    step = 10 ** math.floor(math.log10(length)) / 2
    return float(f"{round(length / step + 0.01) * step:.3g}")


def _scale_length(length: float, factors: tuple[float, float]) -> tuple[float, float]:
    return round(length * factors[0], 6), round(length * factors[1], 6)
