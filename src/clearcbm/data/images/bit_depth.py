"""Scaling of high-bit-depth samples to 8 bits.

An image's brightness must not depend on its own maximum. So its intensity range is the one that its file declares, or
else one that is fitted once for the model.
"""

import math
from collections.abc import Iterable

import numpy as np

from clearcbm.data.images.source import IntensityRange, Samples, UnreadableImageError
from clearcbm.utils.arrays import Array

OUTLIER_FRACTION = 0.001  # of an image's pixels, at each end, that do not affect a fitted range
MAX_CLIPPED_FRACTION = 0.1  # of an image's pixels that may lie outside a fitted range
MAX_14_BIT = 2**14 - 1  # the highest bit depth that detectors store unscaled in 16 bits
MAX_16_BIT = 2**16 - 1
MAX_SAMPLED_PIXELS = 1 << 20
FLOAT_TOLERANCE = 0.05  # the overshoot of resampled floats, as a fraction of their range


def to_uint8(samples: Samples, intensity_range: IntensityRange) -> Array:
    """Scale `intensity_range` linearly to 0..255, clipping the values outside it."""
    black, white = intensity_range
    factor = 255 / (white - black or 1)
    result = np.empty(samples.stored_values.shape, dtype=np.uint8)
    for rows, values in samples.iter_strips():
        _check_finite(values)
        result[rows] = np.rint(np.clip((values.astype(np.float32) - black) * factor, 0, 255))
    if samples.is_inverted:
        np.subtract(255, result, out=result)
    return result


def resolve_range(samples: Samples, fitted_range: IntensityRange | None) -> IntensityRange:
    """Return the range of `samples` that declare none. `fitted_range` is None if the fit had no image of this type."""
    if fitted_range is None:
        return _infer_default_range(samples)
    black, white = fitted_range
    lower, upper = _add_tolerance(fitted_range, samples.is_float)
    clipped_count = sum(np.count_nonzero((values < lower) | (values > upper)) for _, values in samples.iter_strips())
    if clipped_count > MAX_CLIPPED_FRACTION * samples.stored_values.size:
        minimum, maximum = _compute_min_max(samples)
        raise UnreadableImageError(
            f"pixel values range from {minimum:g} to {maximum:g}, but the model reads {black:g} to {white:g}: "
            "rescale the image to that range or to 8 bits, or refit with such images"
        )
    return fitted_range


def _infer_default_range(samples: Samples) -> IntensityRange:
    """Recognize 8-bit values in a wider type, full 16-bit values, and floats in [0, 1]. Other values are ambiguous."""
    default_range = (0, _get_default_white_level(samples.is_float))
    lower, upper = _add_tolerance(default_range, samples.is_float)
    minimum, maximum = _compute_min_max(samples)
    is_uint16 = samples.stored_values.dtype.str[1:] == "u2" and minimum >= 0 and maximum <= MAX_16_BIT
    if is_uint16 and compute_robust_range(samples)[1] > MAX_14_BIT:
        return 0, MAX_16_BIT
    if minimum < lower or maximum > upper:
        raise UnreadableImageError(
            f"pixel values range from {minimum:g} to {maximum:g} with no declared bit depth, and the model was fitted "
            "on no such image: rescale to 8 bits, to a full 16 bits or to floats in [0, 1], or refit with such images"
        )
    return default_range


def infer_per_image_range(samples: Samples) -> IntensityRange:
    """Return the smallest conventional range that contains `samples`, for `PreprocessingVersion.PER_IMAGE_RANGE`."""
    minimum, maximum = _compute_min_max(samples)
    white_levels = (1, 255, 4095, 65535) if samples.is_float else (255, 4095, 65535)
    if minimum < 0 or maximum > white_levels[-1]:
        return minimum, maximum
    return 0, next(white for white in white_levels if maximum <= white)


def compute_robust_range(samples: Samples) -> IntensityRange:
    """Compute the OUTLIER_FRACTION and 1 - OUTLIER_FRACTION quantiles of `samples`, on a regular grid of pixels."""
    height, width = samples.stored_values.shape[:2]
    step = math.ceil(math.sqrt(height * width / MAX_SAMPLED_PIXELS))
    values = samples.transform(samples.stored_values[::step, ::step])
    _check_finite(values)
    lower = np.quantile(values, OUTLIER_FRACTION, method="higher")
    upper = np.quantile(values, 1 - OUTLIER_FRACTION, method="lower")
    return float(lower), float(upper)


def compute_covering_range(image_ranges: Iterable[IntensityRange], is_float: bool) -> IntensityRange | None:
    """Compute a range that contains all `image_ranges`, or None if there are none.

    Its bounds are rounded to whole bit depths, so that adding images rarely changes it.
    """
    bounds = [bound for image_range in image_ranges for bound in image_range]
    if not bounds:
        return None
    minimum = min(bounds)
    maximum = max(bounds)
    tolerance = FLOAT_TOLERANCE if is_float else 0
    default_white = _get_default_white_level(is_float)
    black = -_ceil_power_of_two(-minimum) if minimum < -tolerance * max(maximum, 0) else 0.0
    if maximum > default_white * (1 + tolerance):
        return black, _ceil_power_of_two(maximum + 1) - 1
    is_low_contrast = 0 < maximum < default_white / 16  # the default range would leave under 16 gray levels
    return black, _ceil_power_of_two(maximum) if is_low_contrast else default_white


def _get_default_white_level(is_float: bool) -> float:
    return 1.0 if is_float else 255.0


def _ceil_power_of_two(value: float) -> float:
    return 2.0 ** math.ceil(math.log2(value))


def _add_tolerance(intensity_range: IntensityRange, is_float: bool) -> IntensityRange:
    black, white = intensity_range
    tolerance = FLOAT_TOLERANCE * (white - black) if is_float else 0
    return black - tolerance, white + tolerance


def _check_finite(values: Array) -> None:
    if not np.isfinite(values).all():
        raise UnreadableImageError("the image contains NaN or infinite values")


def _compute_min_max(samples: Samples) -> IntensityRange:
    strip_bounds = np.array([(values.min(), values.max()) for _, values in samples.iter_strips()], dtype=np.float64)
    _check_finite(strip_bounds)
    return float(strip_bounds.min()), float(strip_bounds.max())
