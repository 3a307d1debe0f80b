"""A whole volume on a grid along the patient's axes, with the sections that the model receives, for a viewer."""

from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from clearcbm.data.images.regions import Source
from clearcbm.data.volumes.instances import InstanceDecoder
from clearcbm.data.volumes.resampling import Section, compute_resolutions, count_steps, resample_grid
from clearcbm.data.volumes.settings import Window
from clearcbm.data.volumes.stack import compute_extents, get_center
from clearcbm.utils.arrays import Array, FloatArray


class DisplayVolume(NamedTuple):
    """Triples are (x, y, z): x increases towards the patient's left, y towards the back, and z towards the head."""

    image: sitk.Image  # as the file stores it. Slices are resampled on demand
    size: tuple[int, ...]  # of the grid, in voxels
    spacing: FloatArray  # in mm
    window: Window  # the one that the model uses
    center: FloatArray  # of the region, or of the volume, as indices of the grid
    mask: sitk.Image | None
    sections: list[Section]  # one for each instance, in order

    def resample_slice(self, axis: int, index: int) -> tuple[Array, Array | None]:
        """Return slice `index` along `axis` of (z, y, x): float32 in the file's units, and any region as uint8."""
        size = list(self.size)
        center = get_center(self.image)
        normal_axis = 2 - axis
        center[normal_axis] += (index - (size[normal_axis] - 1) / 2) * self.spacing[normal_axis]
        size[normal_axis] = 1
        grid = (center, np.eye(3), self.spacing * size, size)
        values = resample_grid(self.image, *grid, self.window[0]).squeeze(axis)
        if self.mask is None:
            return values, None
        return values, resample_grid(self.mask, *grid, 0, sitk.sitkNearestNeighbor).squeeze(axis).astype(np.uint8)


def load_display_volume(source: Source, decoder: InstanceDecoder, max_size: int = 256) -> DisplayVolume:
    """Read the volume `source`. The grid has its resolution, with at most `max_size` voxels along each axis."""
    stack, window, _, region, sections = decoder.locate_volume(source)
    extents = compute_extents(stack.image)
    size = tuple(min(count, max_size) for count in map(count_steps, extents, compute_resolutions(stack.image)))
    spacing = extents / size
    offset = np.zeros(3) if region is None else region.center - get_center(stack.image)
    center = offset / spacing + np.subtract(size, 1) / 2
    return DisplayVolume(stack.image, size, spacing, window, center, None if region is None else region.mask, sections)
