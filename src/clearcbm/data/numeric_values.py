"""Numeric cell values: quantities with a unit, such as `058Y` or `1.2 cm`, and missing-value codes, such as 999."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from clearcbm.data.column_values import format_value_option
from clearcbm.data.text import parse_number, to_key
from clearcbm.utils.errors import format_list

YEARS = "years"
MIN_VALUES_WITH_OTHER_UNIT = 3  # distinct values, before a suffix that has no conversion counts as a unit
MAX_GRADES = 10  # a column with at most this many distinct values, such as 3, 4a and 4b, may be categorical
# Conversion factors per dimension. "m" is months among durations, as in DICOM, and meters among lengths.
_DIMENSIONS = (
    {YEARS: 365.25, "months": 365.25 / 12, "m": 365.25 / 12, "weeks": 7.0, "days": 1.0},
    {"mm": 1.0, "cm": 10.0, "m": 1000.0},
    {"g": 1.0, "kg": 1000.0},
)
_UNIT_PATTERNS = {
    YEARS: r"y/?o|(y|yrs?|years?)( old)?",
    "months": r"mos?|month",
    "weeks": r"w|wks?|week",
    "days": r"d|day",
}
_QUANTITY = re.compile(r"([-+]?[\d.,]*\d) ?((?:[^\W\d_]|[%°])(?:[^\W\d_]|[ /.]|[23]$)*)")

MIN_RELATIVE_GAP = 0.75  # between a repeated code and the other values, as a fraction of their range
MIN_RELATIVE_GAP_OF_SINGLETON = 3.0
MIN_SPIKE_ROWS = 5
SPIKE_RATIO = 3  # of a code's row count to the mean row count of the nearest values
MIN_CONTINUOUS_VALUES = 10
MAX_ZERO_FRACTION = 0.2  # of the rows. A more frequent 0 is assumed to be a true zero, as for a dose
_CODE_DIGITS = re.compile(r"[789]|9[6-9]|99+\d|([5-8])\1+")  # 9, 97, 99, 888, 9999


class Quantity(NamedTuple):
    magnitude: float
    unit: str  # empty for a unitless number


def parse_quantity(text: object) -> Quantity | None:
    if (magnitude := parse_number(text)) is not None:
        return Quantity(magnitude, "")
    match = _QUANTITY.fullmatch(to_key(text))
    if match is None or (magnitude := parse_number(match[1])) is None:
        return None
    return Quantity(magnitude, normalize_unit(match[2]))


def normalize_unit(text: str) -> str:
    unit = to_key(text).rstrip(".")
    return next((name for name, pattern in _UNIT_PATTERNS.items() if re.fullmatch(pattern, unit)), unit)


def convert_quantity(text: object, unit: str) -> float | None:
    """Return the magnitude of `text` in `unit`, or None if it is not convertible. A unitless number is unchanged."""
    quantity = parse_quantity(text)
    if quantity is None:
        return None
    if quantity.unit in ("", unit):
        return quantity.magnitude
    for factors in _DIMENSIONS:
        if unit in factors and quantity.unit in factors:
            return round(quantity.magnitude * factors[quantity.unit] / factors[unit], 6)
    return None


def are_grades(values: Sequence[str]) -> bool:
    """Return whether `values` are grades such as 3, 4a and 2D, whose letters are not units."""
    return all(re.fullmatch(r"\d[a-e]?", to_key(value)) for value in values)


def find_common_unit(values: Sequence[str]) -> str | None:
    """Return the unit to which all distinct `values` convert: "" if they are unitless, None if there is none."""
    quantities = [quantity for quantity in map(parse_quantity, values) if quantity]
    if len(quantities) < len(values):
        return None
    unit_counts = Counter(quantity.unit for quantity in quantities if quantity.unit)
    if not unit_counts:
        return ""
    if are_grades(values):
        return None
    unit = YEARS if YEARS in unit_counts else max(sorted(unit_counts), key=unit_counts.__getitem__)
    # A unitless age is in years, but a unitless 12 in a column with "1.2 cm" is ambiguous.
    if unit != YEARS and any(quantity.magnitude and not quantity.unit for quantity in quantities):
        return None
    if len(values) < MIN_VALUES_WITH_OTHER_UNIT and not _is_known_unit(unit):
        return None
    return unit if all(convert_quantity(value, unit) is not None for value in values) else None


def parse_numbers(values: Sequence[str]) -> list[float | None]:
    """Parse a column's distinct `values` in their common unit, if they have one. Non-numeric text gives None."""
    unit = find_common_unit(values) or ""
    return [convert_quantity(value, unit) for value in values]


def strip_units(values: Sequence[str], unit: str) -> list[str]:
    """Convert each of `values` to `unit` and format it without the unit. Non-convertible text is unchanged."""
    magnitudes = (convert_quantity(value, unit) for value in values)
    return [text if number is None else f"{number:.12g}" for text, number in zip(values, magnitudes, strict=True)]


def find_unit_in_name(column_name: str) -> str | None:
    """Return the unit suffix of a name such as `size_mm` or `age (months)`."""
    words = re.findall(r"[^\W_]+", to_key(column_name))
    unit = normalize_unit(words[-1]) if len(words) > 1 else ""
    return unit if _is_known_unit(unit) else None


def _is_known_unit(unit: str) -> bool:
    return any(unit in factors for factors in _DIMENSIONS)


def has_code_form(value: float) -> bool:
    digits = f"{abs(value):.10g}"
    return bool(_CODE_DIGITS.fullmatch(digits) or re.fullmatch(r"99+\.9+", digits))


def has_sentinel_form(value: float) -> bool:
    """Return whether `value` resembles a code without the context of its column: 9, 999 or -1, but not 88 or 97."""
    return value in (-1, 9, 99) or (has_code_form(value) and not 0 < value < 100)


def find_missing_codes(values: Sequence[str], numbers: Sequence[float | None], row_counts: Sequence[int]) -> list[str]:
    """Return the distinct `values` of a column that are probably missing-value codes.

    A code is an outlier that either has a code's form or occurs in many rows. The form alone would flag an age of 88,
    and the outlier test alone would flag the maximum of any skewed measurement. `numbers` has the parsed `values`,
    with None for a non-numeric one.
    """
    counts: Counter[float] = Counter()
    for number, row_count in zip(numbers, row_counts, strict=True):
        if number is not None and row_count:
            counts[number] += row_count
    codes = _find_negative_codes(counts)
    codes |= _find_high_codes({number: counts[number] for number in counts.keys() - codes})
    negated_counts = {-number: counts[number] for number in counts.keys() - codes}
    codes |= {-number for number in _find_high_codes(negated_counts)}
    codes |= _find_non_positive_codes({number: counts[number] for number in counts.keys() - codes})
    return [text for text, number in zip(values, numbers, strict=True) if number in codes]


def describe_missing_codes(column_name: str, codes: Sequence[str], reason: str) -> str:
    return (
        f"column {column_name!r} holds {format_list(codes)}, {reason}. If that is a code for a missing value, pass "
        f"{format_value_option('unknown', column_name, codes)}; if it is a real value, pass "
        f"{format_value_option('accept', column_name, codes)}"
    )


def _find_negative_codes(counts: Mapping[float, int]) -> set[float]:
    """Return the negative values if each is -1 or has a code's form, which suggests a non-negative variable."""
    negatives = {value for value in counts if value < 0}
    is_symmetric_pair = len(counts) == 2 and sum(counts) == 0  # -1 and 1
    if len(negatives) == len(counts) or is_symmetric_pair:
        return set()
    return negatives if all(value == -1 or has_code_form(value) for value in negatives) else set()


def _find_high_codes(counts: Mapping[float, int]) -> set[float]:
    """Return the largest set of highest values that have a code's form and are isolated from the others."""
    values = sorted(counts)
    start = len(values)
    while start > 2 and values[start - 1] > 0 and has_code_form(values[start - 1]):
        start -= 1
    for index in range(start, len(values)):
        if _is_isolated(values[index:], values[:index], counts):
            return set(values[index:])
    # Any number, such as 255 or 32767, is a code if it is frequent and far above a continuous measurement.
    if len(values) > MIN_CONTINUOUS_VALUES:
        *others, maximum = values
        if maximum > 0 and maximum - others[-1] >= others[-1] - others[0] and _is_spike([maximum], others, counts):
            return {maximum}
    return set()


def _is_isolated(candidates: Sequence[float], others: Sequence[float], counts: Mapping[float, int]) -> bool:
    gap = candidates[0] - others[-1]
    median_step = float(np.median(np.diff(others)))
    if candidates[-1] < 9 or gap < 2 * median_step:  # a 7 or an 8 without a 9 is more likely a rare grade or count
        return False
    is_repeated = sum(counts[value] for value in candidates) > 1
    min_relative_gap = MIN_RELATIVE_GAP if is_repeated else MIN_RELATIVE_GAP_OF_SINGLETON
    return gap >= (others[-1] - others[0]) * min_relative_gap or _is_spike(candidates, others, counts)


def _is_spike(candidates: Sequence[float], others: Sequence[float], counts: Mapping[float, int]) -> bool:
    """Return whether `candidates` are too frequent to be the tail of a measurement or a level of an ordinal scale."""
    ratio = SPIKE_RATIO if len(others) >= MIN_CONTINUOUS_VALUES else 0
    min_row_count = max(MIN_SPIKE_ROWS, ratio * float(np.mean([counts[value] for value in others[-5:]])))
    return all(counts[value] >= min_row_count for value in candidates)


def _find_non_positive_codes(counts: Mapping[float, int]) -> set[float]:
    """Return the values from -9 to 0 that are far below a continuous measurement, such as a BMI of 0."""
    positives = sorted(value for value in counts if value > 0)
    candidates = counts.keys() - set(positives)
    is_zero_frequent = counts.get(0, 0) > MAX_ZERO_FRACTION * sum(counts.values())
    if len(positives) < MIN_CONTINUOUS_VALUES or is_zero_frequent or not candidates <= set(range(-9, 1)):
        return set()
    gap = positives[0]
    is_isolated = gap >= (positives[-1] - gap) / 4 and gap >= 10 * np.median(np.diff(positives))
    return candidates if is_isolated else set()
