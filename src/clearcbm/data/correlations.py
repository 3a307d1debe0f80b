"""Correlations between concepts: computed from annotations or scores, or read from a reference table."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from clearcbm.data.schema import ConceptSchema
from clearcbm.data.tables.grid import open_grid, unescape_formula
from clearcbm.data.text import find_name_index
from clearcbm.utils.arrays import FloatArray, IntArray
from clearcbm.utils.errors import InputError, format_list

MIN_PAIR_COUNT = 3
MAX_PLOTTED_COLUMNS = 32
REFERENCE_COLUMNS = ("concept_a", "concept_b", "correlation")


def select_high_variance_columns(values: FloatArray) -> IntArray:
    """Return the sorted indices of the MAX_PLOTTED_COLUMNS columns of `values` with the highest variance."""
    return np.sort(np.argsort(-values.var(axis=0), kind="stable")[:MAX_PLOTTED_COLUMNS])


def compute_correlations(values: FloatArray) -> FloatArray:
    """Compute Pearson correlations between the columns of `values` over pairwise complete rows, or NaN if undefined."""
    is_observed = np.isfinite(values).astype(np.float64)
    values = np.nan_to_num(values) * is_observed
    pair_counts = is_observed.T @ is_observed
    with np.errstate(all="ignore"):
        means = values.T @ is_observed / pair_counts
        variances = (values**2).T @ is_observed / pair_counts - means**2
        correlations = (values.T @ values / pair_counts - means * means.T) / np.sqrt(variances * variances.T)
    has_variance = np.minimum(variances, variances.T) > 1e-9
    return np.where((pair_counts >= MIN_PAIR_COUNT) & has_variance, correlations, np.nan)


def read_reference_correlations(path: str | Path, schema: ConceptSchema) -> FloatArray:
    """Read a table of REFERENCE_COLUMNS as a (score_count, score_count) matrix, with NaN for omitted pairs."""
    grid = open_grid(path, REFERENCE_COLUMNS)
    column_indices = [index for index in map(grid.find_column_index, REFERENCE_COLUMNS) if index is not None]
    if len(column_indices) < len(REFERENCE_COLUMNS):
        raise InputError(f"{path} needs the columns concept_a, concept_b and correlation")
    correlations = np.full((schema.score_count, schema.score_count), np.nan)
    for row_number, row in grid.rows:
        *score_names, raw_value = (unescape_formula(row[index]).strip() for index in column_indices)
        if not raw_value:
            continue
        try:
            first, second = (find_name_index(name, schema.score_names, "concept") for name in score_names)
            value = _parse_correlation(raw_value)
            previous_value = correlations[first, second]
            if first != second and not np.isnan(previous_value) and previous_value != value:
                raise InputError(
                    f"the correlation {value:g} of {format_list(score_names)} conflicts with {previous_value:g} in an "
                    "earlier row: delete one"
                )
        except InputError as error:
            raise InputError(f"{path}, row {row_number}: {error}") from None
        correlations[first, second] = correlations[second, first] = value
    if np.isnan(correlations).all():
        raise InputError(f"{path} has no value in the column correlation: add a row for each known pair")
    return correlations


def _parse_correlation(raw_value: str) -> float:
    with suppress(ValueError):
        value = float(raw_value.replace(",", ".").replace("−", "-"))  # in [-1, 1], a comma is a decimal separator
        if -1 <= value <= 1:
            return value
    raise InputError(f"a correlation must be a number between -1 and 1, not {raw_value!r}")
