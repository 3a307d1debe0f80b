"""Covariates as binary inputs of a head, such as "age over 60"."""

from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import numpy as np

from clearcbm.data.covariates import Covariate
from clearcbm.utils.array_api import Tensor, convert_like, get_namespace
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray


@dataclass(frozen=True)
class CovariateIndicator:
    """The condition that a numeric covariate exceeds `value`, or that any other covariate's code equals `value`."""

    covariate_index: int
    value: float
    frequency: float  # the fraction of training rows that satisfy it, which is imputed for a missing value


@dataclass(frozen=True)
class CovariateIndicators:
    """A model's covariates and their indicators. `values` are (rows, covariates), with NaN for a missing value."""

    covariates: tuple[Covariate, ...] = ()
    items: tuple[CovariateIndicator, ...] = ()

    @cached_property
    def covariate_indices(self) -> IntArray:
        return np.array([indicator.covariate_index for indicator in self.items], dtype=np.int64)

    @cached_property
    def frequencies(self) -> FloatArray:
        return np.array([indicator.frequency for indicator in self.items])

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(self.format_indicator(index, is_present=True) for index in range(len(self.items)))

    @cached_property
    def _is_numeric(self) -> BoolArray:
        return np.array([self.covariates[index].kind == "number" for index in self.covariate_indices], dtype=bool)

    def format_indicator(self, index: int, is_present: bool) -> str:
        """Format the condition of indicator `index`, or its negation if not `is_present`."""
        indicator = self.items[index]
        covariate = self.covariates[indicator.covariate_index]
        name = covariate.name
        value = covariate.to_json_value(indicator.value)
        if covariate.kind == "number":
            return f"{name} over {value}" if is_present else f"{name} {value} or under"
        if covariate.kind == "yes/no":
            return name if is_present else f"not {name}"
        if len(covariate.categories) == 2 and not is_present:
            return f"{name} is {covariate.to_json_value(1 - indicator.value)}"
        return f"{name} is {value}" if is_present else f"{name} is not {value}"

    def is_out_of_range(self, values: Tensor) -> Tensor:
        """Return (rows,): whether any number in the row is far outside its covariate's training range."""
        xp = get_namespace(values)
        mask = xp.zeros(values.shape[0], dtype=xp.bool)
        for index, covariate in enumerate(self.covariates):
            mask = mask | covariate.is_out_of_range(values[:, index])
        return mask

    def has_missing(self, values: Tensor) -> Tensor:
        """Return (rows,): whether the row lacks the covariate of any indicator."""
        xp = get_namespace(values)
        if not self.items:
            return xp.zeros(values.shape[0], dtype=xp.bool)
        return xp.isnan(self._select_values(values)).any(axis=1)

    def encode_values(self, values: Tensor) -> Tensor:
        """Return the (rows, indicators) inputs: 0 or 1, or the indicator's `frequency` where its value is missing."""
        xp = get_namespace(values)
        selected = self._select_values(values)
        cutoffs = xp.asarray([indicator.value for indicator in self.items], dtype=values.dtype)
        frequencies = xp.asarray([indicator.frequency for indicator in self.items], dtype=values.dtype)
        is_numeric = convert_like(self._is_numeric, values)
        is_present = (is_numeric & (selected > cutoffs)) | (~is_numeric & (selected == cutoffs))
        is_missing = xp.isnan(selected)
        return (is_present & ~is_missing) + is_missing * frequencies

    def build_head_inputs(self, scores: Tensor, values: Tensor) -> Tensor:
        """Concatenate the concept `scores` and the indicators of `values`."""
        return get_namespace(scores).concat([scores, self.encode_values(values)], axis=1) if self.items else scores

    def build_missing_values(self, row_count: int, xp: ModuleType = np) -> Tensor:
        """Return `values` in the namespace `xp` for cases whose covariates are all missing."""
        return xp.full((row_count, len(self.covariates)), np.nan)

    def _select_values(self, values: Tensor) -> Tensor:
        """Return (rows, indicators): the value of each indicator's covariate."""
        return values[:, convert_like(self.covariate_indices, values)]
