"""Encoding of a `Dataset`'s cells for a model's concepts, covariates and classes, which are matched by name."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from clearcbm.data.column_values import CODEBOOK_HINT, is_accepted
from clearcbm.data.covariates import Covariate
from clearcbm.data.numeric_values import describe_missing_codes
from clearcbm.data.readers import sample_single_reader
from clearcbm.data.schema import MISSING, Concept, ConceptSchema
from clearcbm.data.tables.columns import Column
from clearcbm.data.tables.concept_ambiguities import find_unannotated_rows
from clearcbm.data.text import CHECK_MARKS, to_key
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray
from clearcbm.utils.errors import InputError, format_list, format_option
from clearcbm.utils.progress import log

if TYPE_CHECKING:
    from clearcbm.data.dataset import Dataset


def read_annotations(dataset: Dataset, schema: ConceptSchema) -> FloatArray:
    """Return (rows, score_count) annotations, averaged over each case's readers. A concept with no column is NaN."""
    annotations = _read_row_annotations(dataset, schema)
    return annotations if dataset.pooling is None else dataset.pooling.average_annotations(annotations)


def sample_reader_annotations(dataset: Dataset, schema: ConceptSchema) -> FloatArray:
    """Return annotations as `read_annotations` does, but from one of each case's readers instead of their mean."""
    annotations = _read_row_annotations(dataset, schema)
    return annotations if dataset.pooling is None else sample_single_reader(annotations, dataset.pooling.case_indices)


def read_interventions(dataset: Dataset, schema: ConceptSchema) -> FloatArray:
    """Return `sample_reader_annotations`, with every empty cell missing. Raise if no concept has a column."""
    if not has_concept_columns(dataset, schema):
        raise InputError(
            f"{dataset.name} has no readings to use as interventions: it needs some of the columns "
            f"{format_list(schema.names)}"
        )
    return sample_reader_annotations(_treat_empty_as_missing(dataset), schema)


def has_concept_columns(dataset: Dataset, schema: ConceptSchema) -> bool:
    """Return whether `dataset` has a column for any concept of `schema`."""
    return any(_iter_concept_columns(dataset, schema.concepts))


def format_annotations(dataset: Dataset, concept: Concept) -> list[str]:
    """Return each row's annotation in the values and units of `concept`, with "" for a missing one."""
    (column,) = _iter_concept_columns(dataset, [concept])
    if column is None:
        return [""] * len(dataset)
    texts = list(map(concept.format_code, _parse_concept_codes(dataset, concept, column)))
    texts.append("no" if _is_empty_absent(dataset, concept) else "")  # at index MISSING
    cells = zip(column.codes.tolist(), _find_unannotated_rows(dataset, concept).tolist(), strict=True)
    return ["" if is_unannotated else texts[code] for code, is_unannotated in cells]


def mask_annotations(dataset: Dataset, selection: IntArray | BoolArray) -> Dataset:
    """Return a copy of `dataset` without the annotations of the rows in `selection`, or of their cases' other rows."""
    if dataset.pooling is not None:
        selection = np.isin(dataset.pooling.case_indices, dataset.pooling.case_indices[selection])
    concept_by_name = dict(zip(dataset.schema.names, dataset.schema.concepts, strict=True))
    columns = []
    for column in dataset.columns:
        if concept := concept_by_name.get(column.name):
            values, codes = column.values, column.codes.copy()
            if _is_empty_absent(dataset, concept):  # made explicit, since an empty cell will mean missing
                values, codes = (*values, "no"), np.where(column.is_filled, codes, len(values))
            codes[selection] = MISSING
            column = Column(column.name, values, codes)
        columns.append(column)
    return replace(_treat_empty_as_missing(dataset), columns=tuple(columns))


def read_covariates(dataset: Dataset, covariates: Sequence[Covariate]) -> FloatArray:
    """Return (rows, covariates) values, with NaN for a missing one. Raise if a covariate has no column."""
    column_by_key = _index_columns(dataset)
    values = np.full((len(dataset), len(covariates)), np.nan)
    for index, covariate in enumerate(covariates):
        keys = map(to_key, (covariate.column, covariate.name, f"_{covariate.name}"))
        column = next(filter(None, map(column_by_key.get, keys)), None)
        if column is None:
            raise InputError(
                f"{dataset.name} has no column {covariate.column!r}, which is a covariate of the model: add it, with "
                "empty cells where the value is unknown"
            )
        dataset.raw_table.reject_conflicts([column.name])
        covariate = covariate.resolve_unit(column.values)
        distinct_values = _parse_values(dataset, column, covariate.parse_value)
        _reject_unseen_codes(dataset, covariate, column)
        if outliers := list(filter(covariate.is_out_of_range, distinct_values)):
            log.warning(f"{dataset.name}: {covariate.format_range_warning(outliers)}")
        row_values = np.array([*distinct_values, np.nan])[column.codes]
        if dataset.pooling is not None:
            row_values = dataset.pooling.fill_missing_values(row_values, np.isnan(row_values))
        values[:, index] = row_values
    return values


def encode_labels(dataset: Dataset, classes: Sequence[str], indices: IntArray) -> IntArray:
    """Return the labels of the labeled rows `indices` as indices into a model's `classes`."""
    index_by_key = {to_key(name): index for index, name in enumerate(classes)}
    labels = dataset.label.map_codes([index_by_key.get(to_key(name), MISSING) for name in dataset.classes])[indices]
    unmatched_indices = indices[labels == MISSING]
    if unmatched_indices.size:
        names = format_list(repr(dataset.classes[code]) for code in np.unique(dataset.labels[unmatched_indices]))
        raise InputError(
            f"{dataset.name}, {dataset.format_rows(unmatched_indices)}: the model has no class {names}. Its classes "
            f"are {format_list(classes)}. Correct the spelling, clear those labels with {format_option('unknown')}, "
            "or map them with [classes] in a codebook"
        )
    return labels


def encode_binary_labels(dataset: Dataset, label_names: Sequence[str], indices: IntArray) -> IntArray | None:
    """Return the (indices, label_names) labels of a multilabel task, or None without `label_names`.

    A label that `dataset` does not have is missing.
    """
    if bool(label_names) != bool(dataset.binary_labels):
        raise InputError(f"{dataset.name} was read for another task than the model's: read it with the model's read()")
    if not label_names:
        return None
    index_by_key = {to_key(name): index for index, name in enumerate(label_names)}
    labels = np.full((len(indices), len(label_names)), MISSING, dtype=np.int8)
    for label in dataset.binary_labels:
        if to_key(label.name) not in index_by_key:
            raise InputError(
                f"{dataset.name}: the model has no label {label.name!r}. Its labels are "
                f"{format_list(label_names, 20)}. Map the table's columns to them with [labels.NAME] in a codebook"
            )
        labels[:, index_by_key[to_key(label.name)]] = label.codes[indices]
    return labels


def _read_row_annotations(dataset: Dataset, schema: ConceptSchema) -> FloatArray:
    """Return each row's own annotations, before pooling."""
    annotations = np.full((len(dataset), schema.score_count), np.nan, dtype=np.float32)
    columns = _iter_concept_columns(dataset, schema.concepts)
    for concept, score_slice, column in zip(schema.concepts, schema.score_slices, columns, strict=True):
        if column is None:
            continue
        value_scores = list(map(concept.encode_scores, _parse_concept_codes(dataset, concept, column)))
        empty_scores = np.full(len(concept.score_names), 0 if _is_empty_absent(dataset, concept) else np.nan)
        annotations[:, score_slice] = np.array([*value_scores, empty_scores])[column.codes]
        annotations[_find_unannotated_rows(dataset, concept), score_slice] = np.nan
    return annotations


def _index_columns(dataset: Dataset) -> dict[str, Column]:
    return {to_key(column.name): column for column in dataset.columns}


def _iter_concept_columns(dataset: Dataset, concepts: Sequence[Concept]) -> Iterator[Column | None]:
    """Yield the column of each of `concepts`, or None if `dataset` has none."""
    column_by_key = _index_columns(dataset)
    mapping = dataset.column_mapping
    for concept in concepts:
        is_excluded = mapping.declared_concepts_only and mapping.find_concept_spec(concept.name) is None
        yield None if is_excluded else column_by_key.get(to_key(concept.name))


def _find_unannotated_rows(dataset: Dataset, concept: Concept) -> BoolArray:
    spec = dataset.column_mapping.find_concept_spec(concept.name)
    column_name = spec.column if spec else concept.name
    return find_unannotated_rows(dataset.raw_table, dataset.column_mapping.unannotated, column_name)


def _is_empty_absent(dataset: Dataset, concept: Concept) -> bool:
    """Return whether an empty cell means that `concept` is absent, instead of missing."""
    return concept.is_boolean and dataset.column_mapping.get_empty_cell_meaning(concept.name) == "absent"


def _treat_empty_as_missing(dataset: Dataset) -> Dataset:
    return replace(dataset, column_mapping=replace(dataset.column_mapping, blank_absent=()))


def _parse_concept_codes(dataset: Dataset, concept: Concept, column: Column) -> list[float]:
    """Return the code of each of `column.values`. A site's codebook may grade on another scale than the model."""
    spec = dataset.column_mapping.find_concept_spec(concept.name)
    dataset.raw_table.reject_conflicts([spec.column if spec else column.name])
    if spec and spec.name in dataset.diagnostics.concept_errors:
        raise InputError(f"{dataset.name}: {dataset.diagnostics.concept_errors[spec.name]}")
    if spec and spec.range and concept.range:
        concept = replace(concept, range=spec.range)

    def parse_code(raw_value: str) -> float:
        return concept.parse_value("yes" if concept.is_boolean and to_key(raw_value) in CHECK_MARKS else raw_value)

    return _parse_values(dataset, column, parse_code)


def _parse_values(dataset: Dataset, column: Column, parse_value: Callable[[str], float]) -> list[float]:
    """Apply `parse_value` to each of `column.values`, adding the row numbers to its `InputError`."""
    parsed_values = []
    for code, raw_value in enumerate(column.values):
        try:
            parsed_values.append(parse_value(raw_value))
        except InputError as error:
            rows = dataset.format_rows(np.flatnonzero(column.codes == code))
            raise InputError(f"{dataset.name}, {rows}: {error}") from None
    return parsed_values


def _reject_unseen_codes(dataset: Dataset, covariate: Covariate, column: Column) -> None:
    candidates = covariate.find_unseen_codes(column.values, column.value_counts.tolist())
    codes = [code for code in candidates if not is_accepted(column.name, dataset.column_mapping.accept, code)]
    if codes and covariate.value_range:
        reason = "while the model was fitted on {:g} to {:g}".format(*covariate.value_range)
        raise InputError(f"{dataset.name}: {describe_missing_codes(column.name, codes, reason)}. {CODEBOOK_HINT}")
