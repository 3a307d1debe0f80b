"""The region of a volume: a center point, a box or a 3-D mask, located in the patient's coordinates."""

import itertools
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from clearcbm.data.images.geometry import BOX_ERROR_PREFIX
from clearcbm.data.images.regions import (
    MAX_LABEL_COUNT,
    BoxCoordinates,
    PatientCoordinates,
    Region,
    build_mask_error,
    format_coordinates,
)
from clearcbm.data.images.source import ImageSource, UnreadableImageError
from clearcbm.data.volumes.intensity import sample_values
from clearcbm.data.volumes.reading import is_stack, read_stack
from clearcbm.data.volumes.stack import format_size, get_center, get_longest_side, get_voxel_axes
from clearcbm.utils.arrays import Array, FloatArray

MIN_COMPONENT_FRACTION = 0.05  # of the largest component's voxels. A smaller component of a mask is ignored
GRID_TOLERANCE = 1.0  # voxels by which a mask's grid may exceed its volume's


class VolumeRegion(NamedTuple):
    center: FloatArray  # LPS, in mm
    mask: sitk.Image | None = None  # uint8, cropped to the region. A box is one voxel, and a point has none

    @property
    def size_mm(self) -> float:
        return 0 if self.mask is None else get_longest_side(self.mask)


def locate_region(region: Region | None, volume: sitk.Image) -> VolumeRegion:
    """Validate `region` against `volume`, and return its position."""
    if region is None:
        raise UnreadableImageError("the region cell is empty: expected a mask path, a box or a centre point")
    if isinstance(region, tuple):
        return _locate_coordinates(region, volume)
    try:
        return _locate_mask(region, volume)
    except UnreadableImageError as error:
        raise build_mask_error(region, error) from None


def _contains_points(image: sitk.Image, points: FloatArray, tolerance: float = 1e-3) -> bool:
    """Return whether all (count, 3) `points` are at most `tolerance` voxels outside `image`."""
    indices = np.linalg.solve(get_voxel_axes(image), (points - get_center(image)).T).T
    return bool((np.abs(indices) <= np.divide(image.GetSize(), 2) + tolerance).all())


def _locate_coordinates(coordinates: BoxCoordinates, volume: sitk.Image) -> VolumeRegion:
    subject = f'{BOX_ERROR_PREFIX} or point "{format_coordinates(coordinates)}"'
    if len(coordinates) not in (3, 6) or not np.isfinite(coordinates).all():
        raise UnreadableImageError(
            f'{subject} is not 3 or 6 numbers: a volume takes a centre "x y z" or a box "x0 y0 z0 x1 y1 z1"'
        )
    is_in_mm = isinstance(coordinates, PatientCoordinates)
    origin, axes = (np.zeros(3), np.eye(3)) if is_in_mm else (np.array(volume.GetOrigin()), get_voxel_axes(volume))
    corners = np.reshape(coordinates, (-1, 3)).astype(np.float64)
    is_box = len(corners) == 2
    if is_in_mm:
        corners = np.sort(corners, axis=0)
    elif is_box:
        corners -= 0.5  # from indices, of which the upper ones are exclusive, to the voxels' faces
    if is_box and (corners[1] <= corners[0]).any():
        raise UnreadableImageError(f"{subject} is empty: expected two opposite corners, not a corner and a size")
    center = origin + axes @ corners.mean(axis=0)
    if is_in_mm and not _contains_points(volume, center[None]):
        volume_center = " ".join(f"{coordinate:.0f}" for coordinate in get_center(volume))
        raise UnreadableImageError(f"{subject} is outside the volume, whose centre is {volume_center} LPS")
    if not is_in_mm and not _contains_points(volume, origin + corners @ axes.T):
        raise UnreadableImageError(
            f"{subject} is outside the volume, which is {format_size(volume.GetSize())} voxels: expected voxel "
            "indices from 0, or the patient's coordinates in mm followed by LPS or RAS"
        )
    if not is_box:
        return VolumeRegion(center)
    box = sitk.Image((1, 1, 1), sitk.sitkUInt8) + 1
    box.SetOrigin(center.tolist())
    box.SetSpacing((np.linalg.norm(axes, axis=0) * (corners[1] - corners[0])).tolist())
    box.SetDirection((axes / np.linalg.norm(axes, axis=0)).ravel().tolist())
    return VolumeRegion(center, box)


def _locate_mask(source: ImageSource, volume: sitk.Image) -> VolumeRegion:
    """Return the center of the foreground's bounding box. The mask's grid may differ from that of `volume`."""
    stack = read_stack(source) if is_stack(source) else None
    if stack is None or not stack.is_volume:
        raise UnreadableImageError(
            "it is not a volume with a voxel spacing: use a NIfTI, NRRD or MHA file, or a SimpleITK image"
        )
    grids = (stack.image, volume)
    is_nested = [_contains_points(outer, _list_corners(inner), GRID_TOLERANCE) for outer, inner in (grids, grids[::-1])]
    # A mask of the volume's shape was drawn on its voxels. With any other extent, it has lost its geometry.
    has_same_shape = sorted(stack.image.GetSize()) == sorted(volume.GetSize())
    if not (all(is_nested) if has_same_shape else any(is_nested)):
        raise UnreadableImageError(
            "its position in the patient differs from the volume's: save it with the volume's origin, spacing and "
            "orientation"
        )
    mask = _remove_stray_components(_crop_foreground(stack.image))
    if not _contains_points(volume, get_center(mask)[None]):
        raise UnreadableImageError("its foreground is outside the volume")
    return VolumeRegion(get_center(mask), mask)


def _list_corners(image: sitk.Image) -> FloatArray:
    """Return the (8, 3) centers of the corner voxels."""
    indices = np.array(list(itertools.product(*((0, length - 1) for length in image.GetSize()))))
    return image.GetOrigin() + indices @ get_voxel_axes(image).T


def _crop_foreground(image: sitk.Image) -> sitk.Image:
    """Return the non-zero voxels, or for a soft mask those over half the maximum, cropped to their bounding box."""
    values = sitk.GetArrayViewFromImage(image)
    slice_maxima = values.max(axis=(1, 2))
    maximum = float(slice_maxima.max())
    if not maximum > 0:
        raise UnreadableImageError("its foreground is empty: mark the lesion with a positive value on 0")
    sample = sample_values(values[:: max(len(values) // 16, 1)])
    is_soft = len(np.unique(sample)) > MAX_LABEL_COUNT
    if is_soft and (sample.min() < -1 or maximum > 255):
        raise UnreadableImageError(f"its values range up to {maximum:.5g}, so it seems to be a scan, not a mask")
    threshold = maximum / 2 if is_soft else 0
    corner_values = values[np.ix_(*[[0, -1]] * 3)]
    if (corner_values > threshold).all() and values.min() <= threshold:
        raise UnreadableImageError("its foreground includes all eight corners, so it seems inverted")
    slices = _find_span(slice_maxima > threshold)
    projection = values[slices].max(axis=0) > threshold
    cropped = image[_find_span(projection.any(axis=0)), _find_span(projection.any(axis=1)), slices]
    mask = sitk.GetImageFromArray((sitk.GetArrayViewFromImage(cropped) > threshold).astype(np.uint8))
    mask.CopyInformation(cropped)
    return mask


def _find_span(is_selected: Array) -> slice:
    indices = np.flatnonzero(is_selected)
    return slice(int(indices[0]), int(indices[-1]) + 1)


def _remove_stray_components(mask: sitk.Image) -> sitk.Image:
    """Raise if the center of the remaining components lies between them, where the planes could miss them all."""
    labels = sitk.RelabelComponent(sitk.ConnectedComponent(mask, True))  # in descending size
    sizes = np.bincount(sitk.GetArrayViewFromImage(labels)[sitk.GetArrayViewFromImage(mask) > 0])[1:]
    if len(sizes) == 1:
        return mask
    component_count = int((sizes >= MIN_COMPONENT_FRACTION * sizes[0]).sum())
    mask = _crop_foreground(sitk.BinaryThreshold(labels, 1, component_count))
    if not _contains_points(_crop_foreground(labels == 1), get_center(mask)[None]):
        raise UnreadableImageError(
            f"it marks {component_count} separate lesions: give each its own row, with its own mask or centre point"
        )
    return mask
