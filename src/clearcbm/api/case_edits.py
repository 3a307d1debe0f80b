"""Parsing of the argument of `Case.correct`, a dict or a pandas row, into interventions and covariate values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from clearcbm.calibration.model import CalibratedModel
from clearcbm.data.column_values import get_missing_keys
from clearcbm.data.covariates import find_covariate
from clearcbm.data.text import CHECK_MARKS, is_missing_value, to_key
from clearcbm.utils.arrays import FloatArray
from clearcbm.utils.errors import InputError, format_list

if TYPE_CHECKING:
    pass

MAX_LISTED_INPUTS = 20


def parse_edits(model: CalibratedModel, edits: object, covariates: FloatArray) -> tuple[dict[int, float], FloatArray]:
    """Return {concept index: value}, and a copy of `covariates` updated from `edits`. Missing values are skipped."""
    if isinstance(edits, Mapping):
        return _parse_mapping(model, edits, covariates)
    if getattr(edits, "ndim", None) != 1 or not hasattr(edits, "to_frame"):
        raise InputError(f"edits must be a dict, or one pandas row such as frame.iloc[7], not a {type(edits).__name__}")
    return _parse_table_row(model, edits, covariates)


def _parse_mapping(
    model: CalibratedModel, edits: Mapping[str, object], covariates: FloatArray
) -> tuple[dict[int, float], FloatArray]:
    covariate_columns = model.covariate_indicators.covariates
    concept_values = {}
    covariates = covariates.copy()
    for name, value in edits.items():
        concept_index = model.schema.find_index(name)
        covariate_index = find_covariate(covariate_columns, name) if concept_index is None else None
        if concept_index is None and covariate_index is None:
            raise InputError(f"unknown concept {name!r}: choose from {_format_input_names(model)}")
        if is_missing_value(value) or to_key(value) in get_missing_keys(str(name), model.column_mapping.unknown):
            continue
        if concept_index is not None:
            concept = model.schema.concepts[concept_index]
            is_checked = concept.is_boolean and to_key(value) in CHECK_MARKS
            concept_values[concept_index] = concept.parse_value("yes" if is_checked else value)
        elif covariate_index is not None:
            covariates[covariate_index] = covariate_columns[covariate_index].parse_value(value)
    return concept_values, covariates


def _parse_table_row(model: CalibratedModel, row: Any, covariates: FloatArray) -> tuple[dict[int, float], FloatArray]:
    """Parse a pandas `row` with the model's column mapping and codebook. Columns that it does not use are ignored."""
    from clearcbm.data.encoding import has_concept_columns, read_interventions
    from clearcbm.data.tables.model_tables import read_table_chunks

    schema = model.schema
    covariate_columns = model.covariate_indicators.covariates
    covariate_cells = {name: cell for name, cell in row.items() if find_covariate(covariate_columns, name) is not None}
    _, covariates = _parse_mapping(model, covariate_cells, covariates)
    if all(map(is_missing_value, row)):
        return {}, covariates
    column_mapping = replace(model.column_mapping, case=None)
    dataset = next(read_table_chunks(row.to_frame().T, column_mapping, None, schema.names, needs_images=False))
    if has_concept_columns(dataset, schema):
        return schema.decode_interventions(read_interventions(dataset, schema)[0]), covariates
    if not covariate_cells:
        raise InputError(f"the row has no column that the model can use: expected any of {_format_input_names(model)}")
    return {}, covariates


def _format_input_names(model: CalibratedModel) -> str:
    covariate_names = [covariate.name for covariate in model.covariate_indicators.covariates]
    return format_list([*model.schema.names, *covariate_names], MAX_LISTED_INPUTS)
