"""The settings for volumes and CT that a model stores. `--help` imports this module, so it must not import NumPy."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from clearcbm.utils.errors import InputError, format_option

Window: TypeAlias = tuple[float, float]  # the values that are displayed as black and as white

# In Hounsfield units. "wide" spans air to the densest soft tissue, and "full" adds cortical bone.
WINDOW_PRESETS: dict[str, Window] = {
    "lung": (-1350, 150),
    "soft-tissue": (-160, 240),
    "mediastinum": (-125, 225),
    "abdomen": (-160, 240),
    "liver": (-45, 105),
    "brain": (0, 80),
    "bone": (-500, 1300),
    "wide": (-1000, 400),
    "full": (-1000, 2000),
}
PERCENTILE_WINDOW = "percentile"  # each volume is scaled by its own percentiles, as MRI is by default
WINDOW_NAMES = (*WINDOW_PRESETS, PERCENTILE_WINDOW)
MIN_CROP_MM = 0.001
MAX_CROP_MM = 2000

# The directions of an image's rows and columns in LPS, as a radiologist views each plane.
PLANE_AXES = {
    "axial": ((1, 0, 0), (0, 1, 0)),
    "coronal": ((1, 0, 0), (0, 0, -1)),
    "sagittal": ((0, 1, 0), (0, 0, -1)),
}


class Plane(NamedTuple):
    name: str
    orientation: str  # a key of PLANE_AXES
    field_fraction: float


# Close-ups resolve the margin and the texture of a small lesion.
PLANES = (
    *(Plane(f"{orientation} plane", orientation, 1) for orientation in PLANE_AXES),
    *(Plane(f"{orientation} close-up", orientation, 0.5) for orientation in PLANE_AXES),
)


@dataclass(frozen=True)
class IntensitySettings:
    """How the values of stacks, and of grayscale images of more than 8 bits, are scaled to 8 bits."""

    window: Window | None = None  # None scales a stack by its percentiles, and an image as `bit_depth` does
    is_ct: bool | None = None  # an input that is evidently of the other kind is rejected. None accepts both


@dataclass(frozen=True)
class VolumeSettings:
    """How a volume is resampled to instances."""

    field_mm: float  # the side of the square that an instance covers
    is_field_fixed: bool  # otherwise the field grows to contain a larger region, or a larger volume's slices
    extent_range_mm: tuple[float, float]  # the accepted lengths of the longest side of a volume that has no region
    slice_plane: str | None = None  # None selects planes through a center, rather than parallel slices
    slice_mm: float | None = None  # the thickness of those slices
    # A typical volume's voxels across the field. It only selects the default image size, so it is not in the cache key.
    field_voxel_count: int = field(default=0, repr=False)

    @property
    def has_planes(self) -> bool:
        return self.slice_plane is None

    @property
    def accepts_regions(self) -> bool:
        """Whether a region may give the planes' center, even if the training volumes had none."""
        return self.has_planes


def format_instance_name(volumes: VolumeSettings | None, index: int, count: int) -> str:
    """Name one of the `count` instances of a volume, or of a clip if `volumes` is None."""
    if volumes is not None and volumes.has_planes:
        return PLANES[index].name
    return f"{f'{volumes.slice_plane} slice' if volumes else 'frame'} {index + 1} of {count}"


def normalize_window(value: object) -> str | Window:
    """Return the name of a preset, or (low, high) from a pair of numbers or the text "LOW,HIGH"."""
    if isinstance(value, str):
        name = "-".join(value.lower().replace("_", " ").split())
        if name in WINDOW_NAMES:
            return name
    bounds = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else ()
    try:
        low, high = map(float, bounds)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(
            f"{format_option('window', value)} is invalid: give the lowest and the highest value (not a level and a "
            f"width), as in {format_option('window', '-1000,400')}, or choose from {', '.join(WINDOW_NAMES)}"
        )
    return low, high
