"""Selection of a table's concepts: those that the option `concepts` or the codebook lists, or else inferred ones."""

from collections.abc import Sequence

from clearcbm.data.codebook import ConceptSpec, format_toml_key
from clearcbm.data.column_mapping import REVIEW_TIME_COLUMN, ColumnMapping
from clearcbm.data.tables.columns import Column, RawTable
from clearcbm.data.tables.concepts import ResolvedConcepts, infer_concepts, resolve_declared_concepts
from clearcbm.data.tables.one_hot import CHECKED_VALUES, MIN_ONE_HOT_ROWS, find_one_hot_runs
from clearcbm.data.tables.roles import ColumnRoles, format_correction_hint
from clearcbm.data.text import to_key
from clearcbm.utils.errors import InputError, format_option


def resolve_concepts(
    roles: ColumnRoles,
    columns: Sequence[Column],
    label: Column,
    column_mapping: ColumnMapping,
    requested_names: Sequence[str] | None,
    has_given_option: bool,
) -> ResolvedConcepts:
    """`requested_names` are those of the option `concepts`. The option `given` overrides the codebook's concepts."""
    specs = _select_concept_specs(roles, column_mapping, requested_names, has_given_option)
    _validate_blank_absent(roles.table, column_mapping, specs or [])
    if specs is not None:
        return resolve_declared_concepts(roles.table, specs, column_mapping)
    excluded_keys = {*roles.path_column_keys, to_key(REVIEW_TIME_COLUMN)}
    candidates = [column for column in columns if to_key(column.name) not in excluded_keys]
    return infer_concepts(
        roles.table, candidates, label, column_mapping, _find_class_indicator_keys(roles.table, label)
    )


def _select_concept_specs(
    roles: ColumnRoles, column_mapping: ColumnMapping, requested_names: Sequence[str] | None, has_given_option: bool
) -> list[ConceptSpec] | None:
    """Return the specs that the option `concepts` selects, or else the codebook's. None if neither lists any."""
    table = roles.table
    specs = roles.user_codebook.concepts
    if requested_names is not None:
        spec_by_key = {to_key(spec.name): spec for spec in specs or ()}
        names = [name for item in table.rejoin_names(requested_names) for name in _expand_exported_name(table, item)]
        specs = tuple(
            dict.fromkeys(spec_by_key.get(to_key(name)) or _build_default_spec(table, name) for name in names)
        )
    if specs is None:
        return None
    covariate_keys = set(map(to_key, column_mapping.covariates))
    covariates_override_codebook = requested_names is None and has_given_option
    excluded_keys = roles.ignored_keys | (covariate_keys if covariates_override_codebook else set())
    selected_specs = [spec for spec in specs if not excluded_keys & {to_key(spec.name), to_key(spec.column)}]
    reserved_keys = roles.reserved_keys | covariate_keys
    for spec in selected_specs:
        codebook_key = f"concepts.{format_toml_key(spec.name)} in the codebook"
        origin = codebook_key if requested_names is None else format_option("concepts")
        if not (table.is_review_export and table.find_column(spec.name)):
            table.require_column(spec.column, f"Correct {origin}")
        for name in (spec.name, spec.column):
            if to_key(name) in reserved_keys:
                raise InputError(
                    f"column {name!r} has another role (image, label, split, group or region), so it cannot also be a "
                    f"concept: change {origin}"
                )
    return selected_specs


def _expand_exported_name(table: RawTable, name: str) -> list[str]:
    """Return the columns for the concept `name`. A review export has one per finding of a multi-value column."""
    if not table.is_review_export or table.find_column(name):
        return [name]
    return [column for column in table.header if to_key(column).startswith(f"{to_key(name)}: ")] or [name]


def _build_default_spec(table: RawTable, name: str) -> ConceptSpec:
    column = table.require_column(name, f"Correct {format_option('concepts')}")
    return ConceptSpec(column.name, column.name)


def _find_class_indicator_keys(table: RawTable, label: Column) -> set[str]:
    """Return the keys of the columns that indicate the class of their name, or that are one-hot with `label`."""
    keys = set()
    for code, name in enumerate(label.values):
        column = table.find_column(name)
        if column and (label.codes[column.match_keys(CHECKED_VALUES) & label.is_filled] == code).all():
            keys.add(to_key(name))
    if len(label.values) <= 2 and len(table) >= MIN_ONE_HOT_ROWS:
        for names in find_one_hot_runs(table):
            if label.name in names and len(names) > 2:
                keys.update(map(to_key, names))
    return keys


def _validate_blank_absent(table: RawTable, column_mapping: ColumnMapping, specs: Sequence[ConceptSpec]) -> None:
    """Reject a misspelled name in `blank_absent`, which would leave the intended column's empty cells unknown."""
    if table.is_review_export:
        return
    concept_keys = {to_key(spec.name) for spec in specs}
    for name in column_mapping.blank_absent:
        if to_key(name) not in concept_keys:
            table.require_column(name, format_correction_hint("blank_absent"))
