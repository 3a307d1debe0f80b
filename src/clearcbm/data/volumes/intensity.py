"""The recognition of CT, and the choice of the window that scales a stack or a CT slice to 8 bits."""

import math
from collections.abc import Sequence

import numpy as np

from clearcbm.data.images.source import UnreadableImageError
from clearcbm.data.volumes.settings import WINDOW_PRESETS, IntensitySettings, Window
from clearcbm.utils.arrays import Array
from clearcbm.utils.errors import format_option

MAX_SAMPLED_VALUES = 1 << 22
MAX_THINNED_VALUES = 1 << 16
SAMPLING_STRIDES = (1, 3, 7, 13, 29, 61, 101)  # primes, so that the sample is not confined to a few columns
OUTLIER_FRACTION = 0.005  # of a stack's values, at each end, that do not affect its percentile window
OTHER_MODALITIES = ("MR", "PT", "NM", "US", "XA")
# In Hounsfield units.
MAX_FAT_VALUE = -50
MAX_AIR_VALUE = -950
SOFT_TISSUE_MEDIANS = (10, 200)
MAX_SOFT_TISSUE_VALUE = 500
DEFAULT_CT_WINDOWS = ("soft-tissue", "wide", "full")  # in ascending width
MAX_CLIPPED_FRACTION = 0.1  # of the values above air


def sample_values(values: Array) -> Array:
    """Return all of `values` as a vector, or a regular sample of at most about MAX_SAMPLED_VALUES."""
    strides = (stride for stride in SAMPLING_STRIDES if values.size <= stride * MAX_SAMPLED_VALUES)
    sample = values.reshape(-1)[:: next(strides, SAMPLING_STRIDES[-1])].astype(np.float32)
    check_finite(sample)
    return sample


def thin_values(sample: Array) -> Array:
    """Return a copy of at most MAX_THINNED_VALUES of `sample`, which suffice for central quantiles."""
    return sample[:: math.ceil(sample.size / MAX_THINNED_VALUES) | 1].copy()


def check_finite(values: Array) -> None:
    if not np.isfinite(values).all():
        raise UnreadableImageError("the voxels contain NaN or infinite values: replace them with the background value")


def detect_ct(sample: Array, modality: str | None) -> bool | None:
    """Return whether `sample` is in Hounsfield units, or None for values that both soft tissue and MRI can have."""
    if modality in OTHER_MODALITIES:
        return False
    low, median, high = np.quantile(thin_values(sample), [0.01, 0.5, 0.99])
    if low <= MAX_FAT_VALUE:
        return True
    if not (SOFT_TISSUE_MEDIANS[0] <= median <= SOFT_TISSUE_MEDIANS[1] and high <= MAX_SOFT_TISSUE_VALUE):
        return False
    return True if modality == "CT" else None


def resolve_window(sample: Array, modality: str | None, settings: IntensitySettings) -> Window:
    """Return the model's window, or the percentiles of `sample`. Raise if `sample` is not of the model's modality."""
    if settings.is_ct is not None and detect_ct(sample, modality) is (not settings.is_ct):
        description = f"the modality is {modality}" if modality in OTHER_MODALITIES else _describe_values(sample)
        if settings.is_ct:
            raise UnreadableImageError(
                f"{description}, but the model reads CT in Hounsfield units: restore those units, or fit with "
                f"{format_option('window', 'percentile')}"
            )
        raise UnreadableImageError(
            f"{description}, as in CT, but the model was fitted on another modality: fit on CT, or with "
            f"{format_option('window', 'percentile')}"
        )
    return settings.window or compute_percentile_window(sample)


def _describe_values(sample: Array) -> str:
    return f"the values range from {sample.min():.5g} to {sample.max():.5g}"


def compute_percentile_window(sample: Array) -> Window:
    """Compute a window that is invariant to the gain, and insensitive to outliers and to the amount of background."""
    low = float(np.quantile(sample, OUTLIER_FRACTION, method="lower"))
    foreground = sample[sample > low]
    return low, float(np.quantile(foreground, 1 - OUTLIER_FRACTION, method="lower")) if foreground.size else low + 1


def choose_ct_window(samples: Sequence[Array]) -> Window:
    """Choose the narrowest default window that clips little of the tissue in `samples`."""
    values = np.concatenate(samples)
    tissue = values[values > MAX_AIR_VALUE]
    for name in DEFAULT_CT_WINDOWS:
        low, high = WINDOW_PRESETS[name]
        if np.count_nonzero((tissue < low) | (tissue > high)) <= MAX_CLIPPED_FRACTION * tissue.size:
            break
    return low, high


def scale_to_window(values: Array, window: Window) -> Array:
    """Scale `window` linearly to 0..255 as float32, clipping the values outside it."""
    check_finite(values)
    low, high = window
    return np.clip((values.astype(np.float32) - low) * (255 / (high - low)), 0, 255)
