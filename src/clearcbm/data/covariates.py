"""Covariates: patient data, such as age, that is known for each case and never predicted from the image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from clearcbm.data.numeric_values import (
    MAX_GRADES,
    YEARS,
    are_grades,
    convert_quantity,
    find_common_unit,
    find_missing_codes,
    find_unit_in_name,
    has_sentinel_form,
    parse_numbers,
    parse_quantity,
)
from clearcbm.data.schema import YES_NO
from clearcbm.data.text import (
    FALSE_WORDS,
    MISSING_MARKERS,
    SPREADSHEET_ERRORS,
    TRUE_WORDS,
    find_name_index,
    parse_number,
    to_key,
)
from clearcbm.utils.array_api import Tensor
from clearcbm.utils.errors import InputError, format_list, format_option

MAX_CATEGORIES = 50
MIN_ROWS_FOR_DISTRIBUTION = 50  # in fewer rows, a valid value is often an outlier
SENTINEL_RATIO = 3  # of a missing-value code to the largest magnitude in `value_range`, so that an age of 99 is valid
OUT_OF_RANGE_MARGIN = 0.25  # as a fraction of the width of `value_range`


@dataclass(frozen=True)
class Covariate:
    """One covariate column. A case's *value* is its number, or an index into `categories`, or NaN if it is missing."""

    column: str
    kind: Literal["number", "yes/no", "category"]
    categories: tuple[str, ...] = ()
    value_range: tuple[float, float] | None = None  # a number's minimum and maximum in the training table
    unit: str = ""  # of the numbers, if the cells of the training table had one

    @property
    def name(self) -> str:
        """`column` without the leading underscore that excludes a column from the concepts."""
        return self.column.lstrip("_") or self.column

    def parse_value(self, raw_value: object) -> float:
        if self.kind == "category":
            return find_name_index(raw_value, self.categories, f"{self.name} value")
        if self.kind == "yes/no":
            if to_key(raw_value) not in TRUE_WORDS | FALSE_WORDS:
                raise InputError(f"{self.name} is a yes/no covariate: expected yes or no, not {raw_value!r}")
            return int(to_key(raw_value) in TRUE_WORDS)
        magnitude = convert_quantity(raw_value, self.resolve_unit([str(raw_value)]).unit)
        if magnitude is None:
            raise InputError(
                f"{self.name} is a numeric covariate, so {raw_value!r} is invalid: expected a number such as 63 or "
                "1.5, in the unit of "
                "the training table"
            )
        return magnitude

    def resolve_unit(self, values: Sequence[str]) -> "Covariate":
        """Infer a missing `unit` from the column's name, or else take years if any of `values` is in years."""
        if self.kind != "number" or self.unit:
            return self
        has_years = any(quantity and quantity.unit == YEARS for quantity in map(parse_quantity, values))
        return replace(self, unit=find_unit_in_name(self.column) or (YEARS if has_years else ""))

    def find_unseen_codes(self, values: Sequence[str], row_counts: Sequence[int]) -> list[str]:
        """Return a new table's distinct `values` that are outside `value_range` and look like missing codes."""
        if self.value_range is None:
            return []
        low, high = self.value_range
        numbers = [convert_quantity(value, self.unit) for value in values]
        has_distribution = sum(row_counts) >= MIN_ROWS_FOR_DISTRIBUTION
        isolated_values = find_missing_codes(values, numbers, row_counts) if has_distribution else []

        def is_sentinel(value: float) -> bool:
            is_extreme = value < 0 <= low or abs(value) >= SENTINEL_RATIO * max(-low, high)
            return is_extreme and has_sentinel_form(value)

        return [
            text
            for text, value in zip(values, numbers, strict=True)
            if value is not None and not low <= value <= high and (text in isolated_values or is_sentinel(value))
        ]

    def is_out_of_range(self, value: Tensor) -> Tensor:
        """Return whether `value`, elementwise, is so far outside `value_range` that it may be a data entry error."""
        if self.value_range is None:
            return False
        low, high = self.value_range
        margin = OUT_OF_RANGE_MARGIN * (high - low)
        return (value > high + margin) | (value < low - margin) | ((value < 0) & (low >= 0))

    def format_range_warning(self, values: Sequence[float]) -> str:
        low, high = self.value_range or (0, 0)
        return (
            f"{self.name} is {format_list((f'{value:g}' for value in values), 4)}, and the model has only seen {low:g} "
            f"to {high:g}. Check the value and its units: the guarantee is for cases like those."
        )

    def to_json_value(self, value: float) -> float | str | None:
        """Convert `value` to a JSON type. This inverts `parse_value`."""
        if math.isnan(value):
            return None
        if self.kind == "number":
            return int(value) if float(value).is_integer() else float(value)
        return self.categories[int(value)]


def infer_covariate(column: str, values: Sequence[str]) -> Covariate:
    """Infer the kind of `column` from its distinct `values`. Raise `InputError` if it is ambiguous."""
    subject = f"the covariate column {column!r}"
    if not values:
        raise InputError(f"{subject} is empty: add values, or remove it from {format_option('given')}")
    if any(to_key(value) in SPREADSHEET_ERRORS for value in values):
        raise InputError(f"{subject} contains a spreadsheet error: fix those cells, or clear them")
    markers = [value for value in values if to_key(value) in MISSING_MARKERS - {"none"}]
    if markers:
        raise InputError(
            f"{subject} contains {format_list(map(repr, markers))}. If that marks a missing value, pass "
            f"{format_option('unknown', markers)} or clear the cells; if it is a value, write it in full"
        )
    if all(to_key(value) in TRUE_WORDS | FALSE_WORDS for value in values):
        return Covariate(column, "yes/no", YES_NO)
    unit = find_common_unit(values)
    if unit is not None:
        numbers = [value for value in parse_numbers(values) if value is not None]
        return Covariate(column, "number", value_range=(min(numbers), max(numbers)), unit=unit)
    non_numbers = [value for value in values if parse_number(value) is None]
    non_quantities = [value for value in values if parse_quantity(value) is None]
    is_mostly_quantities = len(values) > MAX_GRADES and len(non_quantities) < len(values) / 2 and not are_grades(values)
    if len(non_numbers) < len(values) / 2 or is_mostly_quantities:
        raise InputError(
            f"{subject} contains numbers, but also {format_list(map(repr, non_quantities or non_numbers), 4)}: write "
            f"those as plain numbers such as 1250 or 1.25, or list them in {format_option('unknown')} if they mark "
            "missing values"
        )
    if len(values) > MAX_CATEGORIES:
        raise InputError(f"{subject} has {len(values):,} values, over the limit of {MAX_CATEGORIES}: merge categories")
    return Covariate(column, "category", tuple(values))


def find_covariate(covariates: Sequence[Covariate], name: object) -> int | None:
    """Return the index of the covariate whose column is `name`, with or without its underscore, or None."""
    name_key = to_key(name)
    for index, covariate in enumerate(covariates):
        if name_key in (to_key(covariate.column), to_key(covariate.name)):
            return index
    return None
