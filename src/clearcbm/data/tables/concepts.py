"""Deriving the label and concept columns from a codebook, and inferring the concepts that it does not declare."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from clearcbm.data.codebook import ConceptSpec, format_toml_key
from clearcbm.data.column_mapping import ColumnMapping, get_scale_column_name
from clearcbm.data.column_values import format_value_option, is_accepted, qualify_values
from clearcbm.data.numeric_values import find_common_unit, strip_units
from clearcbm.data.recoding import Recoding, RecodingTarget, classify_mention
from clearcbm.data.schema import Concept
from clearcbm.data.tables.ambiguities import (
    Ambiguity,
    build_topic_ambiguity,
    check_missing_codes,
    check_sparse_categories,
    check_spreadsheet_errors,
)
from clearcbm.data.tables.column_inference import (
    EMPTY_REASON,
    NO_FINDING_WORDS,
    OUTCOME_TOPIC,
    SILENT_REASON,
    MultiValueFindings,
    detect_multi_value_findings,
    find_exclusion_reason,
    infer_scale,
    infer_topic,
    is_numeric,
    parse_list,
)
from clearcbm.data.tables.columns import Column, RawTable
from clearcbm.data.tables.concept_ambiguities import (
    MINUS_ONE_SPELLINGS,
    build_empty_cell_ambiguity,
    build_missing_marker_ambiguity,
    build_multi_value_ambiguity,
    check_binary_spelling,
    check_categories,
    check_empty_cells,
    check_non_binary_values,
    find_annotated_rows,
    is_status_column,
)
from clearcbm.data.text import (
    BOOLEAN_WORDS,
    CHECK_MARKS,
    FALSE_WORDS,
    POSSIBLE_MISSING_MARKERS,
    TRUE_WORDS,
    parse_number,
    to_key,
)
from clearcbm.utils.errors import InputError, format_list, format_option

SIGNED_BINARY_RECODING = Recoding((RecodingTarget("yes", ("1", "+1")), RecodingTarget("no", ("-1",))))
_CONCEPT_MISSING_MARKERS = POSSIBLE_MISSING_MARKERS - {"none"}  # "none" is a common value of a finding


class DerivedColumn(NamedTuple):
    column: Column  # missing in the cells that could not be mapped
    ambiguity: Ambiguity | None


@dataclass
class ResolvedConcepts:
    concepts: list[Concept] = field(default_factory=list)
    specs: list[ConceptSpec] = field(default_factory=list)  # of the concepts that are not a column read unchanged
    columns: list[Column] = field(default_factory=list)  # derived by `specs`
    exclusion_reasons: dict[str, str] = field(default_factory=dict)  # by name of each column that is not a concept
    ambiguities: list[Ambiguity] = field(default_factory=list)


def derive_label_column(
    table: RawTable, raw_column: Column, classes: Recoding, unknown: Collection[str]
) -> DerivedColumn:
    """Recode `raw_column` with `classes`. A label that matches no class is unchanged."""
    source = raw_column.normalize_values([marker for marker in unknown if not classes.has_literal(marker)])
    ambiguity = check_spreadsheet_errors(table, source)
    if not classes:
        return DerivedColumn(source, ambiguity)
    matched_markers = [value for value in _find_missing_markers(source, classes) if classes.match_target(value)]
    if matched_markers and not ambiguity:
        ambiguity = build_missing_marker_ambiguity(source, matched_markers, "list it explicitly under [classes]")
    ambiguity = ambiguity or _check_negated_matches(source, classes, "[classes]")
    match_class = _build_translator(classes, table.is_review_export)
    labels = [match_class(value) or value for value in source.values]
    return DerivedColumn(source.replace_values(source.name, labels), ambiguity)


def derive_concept_column(table: RawTable, spec: ConceptSpec, column_mapping: ColumnMapping) -> DerivedColumn | None:
    """Apply `spec` to `table`. Return None if there is no column named `spec.column` or `spec.name`."""
    canonical_column = table.find_column(spec.name)
    raw_column = table.find_column(spec.column) or canonical_column
    if canonical_column and table.is_review_export:
        raw_column = canonical_column
    if raw_column is None:
        return None
    # A review export, or a table that was already recoded, has the concept's canonical values.
    is_canonical = raw_column is canonical_column and (
        table.is_review_export or to_key(spec.name) != to_key(spec.column)
    )
    table_markers = (marker for marker in column_mapping.unknown if not spec.values.has_literal(marker))
    source = raw_column.normalize_values([*spec.unknown, *table_markers])
    if spec.unit:
        source = source.replace_values(source.name, strip_units(source.values, spec.unit))
    if table.is_review_export and spec.range:
        source = _rescale_grades(source, table.find_column(get_scale_column_name(spec.name)), spec.range)
    values = list(map(_build_value_parser(spec, is_canonical), source.values))
    unmapped_values = [raw_value for raw_value, value in zip(source.values, values, strict=True) if value is None]
    ambiguity = (
        check_spreadsheet_errors(table, source)
        or _check_unmapped_values(table, spec, source, unmapped_values)
        or _check_ambiguous_mentions(spec, source, column_mapping.accept)
        or _check_negated_matches(source, spec.values, f"concepts.{format_toml_key(spec.name)}.values")
    )
    return DerivedColumn(source.replace_values(spec.name, [value or "" for value in values]), ambiguity)


def _rescale_grades(grades: Column, scale_column: Column | None, target_range: tuple[float, float]) -> Column:
    """Convert `grades` to `target_range`. A review export uses its model's range, which `scale_column` records."""
    scales = scale_column.normalize_values().values if scale_column else ()
    if not scales:
        return grades
    bounds = [bound for bound in map(parse_number, scales[0].split(" to ")) if bound is not None]
    if len(scales) > 1 or len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise InputError(
            f"column {get_scale_column_name(grades.name)!r} must contain one range, such as '1 to 5', in every row, "
            f"not {format_list(map(repr, scales))}"
        )
    source = Concept(grades.name, range=(bounds[0], bounds[1]))
    target = Concept(grades.name, range=target_range)
    if source == target:
        return grades
    rescaled_grades = [target.format_code(source.parse_value(grade)) for grade in grades.values]
    return grades.replace_values(grades.name, rescaled_grades)


def _build_translator(recoding: Recoding, is_canonical: bool) -> Callable[[str], str | None]:
    """Return a function from raw value to target name. If `is_canonical`, names have priority over patterns."""
    if is_canonical:
        return lambda raw_value: recoding.find_target_by_name(raw_value) or recoding.match_target(raw_value)
    return recoding.match_target


def _build_value_parser(spec: ConceptSpec, is_canonical: bool) -> Callable[[str], str | None]:
    """Return a function that maps a raw value to the concept's value, or to None if `spec` does not cover it."""
    match_value = _build_translator(spec.values, is_canonical)
    concept = spec.concept
    is_plain_list = bool(spec.values) and not spec.values.has_patterns
    accepts_boolean_words = (is_canonical or is_plain_list) and concept is not None and concept.is_boolean

    def parse_value(raw_value: str) -> str | None:
        if accepts_boolean_words and to_key(raw_value) in BOOLEAN_WORDS and not spec.values.has_literal(raw_value):
            return raw_value
        if spec.values:
            return match_value(raw_value)
        if spec.contains:
            return "yes" if classify_mention(raw_value, spec.contains) in ("asserted", "ambiguous") else "no"
        if spec.range:
            grade = parse_number(raw_value)
            return raw_value if grade is not None and spec.range[0] <= grade <= spec.range[1] else None
        return raw_value

    return parse_value


def _check_unmapped_values(
    table: RawTable, spec: ConceptSpec, source: Column, unmapped_values: list[str]
) -> Ambiguity | None:
    codebook_key = f"concepts.{format_toml_key(spec.name)}"
    markers = _find_missing_markers(source, spec.values)
    invalid_values = [value for value in unmapped_values if value not in markers]
    if invalid_values:
        if spec.range:
            problem = f"but {codebook_key}.range allows only numbers from {spec.range[0]:g} to {spec.range[1]:g}"
        else:
            problem = f"which {codebook_key}.values does not list"
        return Ambiguity(
            f"column {source.name!r} holds {format_list(map(repr, invalid_values))} in "
            f"{table.format_rows_with_values(source, invalid_values)}, {problem}. Correct the cells or the codebook, "
            "or list that under `unknown`"
        )
    if markers and spec.concept:  # a wildcard or `contains` would silently read them as findings
        hint = f"list it explicitly in {codebook_key}.values" if spec.values else "replace it with its meaning"
        return build_missing_marker_ambiguity(source, markers, hint)
    return None


def _check_ambiguous_mentions(spec: ConceptSpec, source: Column, accept: Sequence[str]) -> Ambiguity | None:
    ambiguous_values = [value for value in source.values if classify_mention(value, spec.contains) == "ambiguous"]
    cells = [value for value in ambiguous_values if not is_accepted(source.name, accept, value)]
    if not cells:
        return None
    return Ambiguity(
        f"column {source.name!r} holds {format_list(map(repr, cells), 4)}, which may or may not mean that "
        f"{format_list(map(repr, spec.contains))} is present. If it is, pass "
        f"{format_value_option('accept', source.name, cells)}; to treat the cells as missing, pass "
        f"{format_value_option('unknown', source.name, cells)}; if it is absent, reword the cells, or map them with "
        "`values` instead of `contains`",
        {"unknown": qualify_values(source.name, cells)},
    )


def _check_negated_matches(source: Column, recoding: Recoding, codebook_key: str) -> Ambiguity | None:
    cells = list(filter(recoding.is_negated_match, source.values)) if recoding else []
    if not cells:
        return None
    return Ambiguity(
        f"column {source.name!r} holds {format_list(map(repr, cells), 4)}, which a wildcard maps to "
        f"{recoding.match_target(cells[0])!r} although the text negates it. List such cells in full in "
        f"{codebook_key}, before the wildcard"
    )


def _find_missing_markers(source: Column, recoding: Recoding) -> list[str]:
    """Return the values of `source` that may denote a missing value, and that `recoding` does not list."""
    markers = (value for value in source.values if to_key(value) in _CONCEPT_MISSING_MARKERS)
    return [marker for marker in markers if not recoding.has_literal(marker)]


def infer_concepts(
    table: RawTable,
    columns: Sequence[Column],
    label: Column,
    column_mapping: ColumnMapping,
    outcome_keys: Collection[str],
) -> ResolvedConcepts:
    """Select the concepts among undeclared `columns`. `outcome_keys` identifies columns known to encode the class."""
    resolved = ResolvedConcepts()
    names_by_topic: dict[str, list[str]] = defaultdict(list)
    concept_columns = []
    for column in columns:
        reason = "is a form's status" if is_status_column(table, column) else find_exclusion_reason(column, label)
        if reason:
            if reason != SILENT_REASON:
                resolved.exclusion_reasons[column.name] = reason
            continue
        topic = OUTCOME_TOPIC if to_key(column.name) in outcome_keys else infer_topic(column)
        if topic:
            names_by_topic[topic].append(column.name)
        else:
            concept_columns.append(column)
    resolved.ambiguities += [build_topic_ambiguity(names, topic) for topic, names in names_by_topic.items()]
    builder = _ConceptBuilder(table, column_mapping, resolved, concept_columns, is_declared=False)
    for column in concept_columns:
        builder.add_inferred_concept(column, ConceptSpec(column.name, column.name))
    return resolved


def resolve_declared_concepts(
    table: RawTable, specs: Sequence[ConceptSpec], column_mapping: ColumnMapping
) -> ResolvedConcepts:
    """Resolve exactly the concepts in `specs`. The type of a spec that declares none is inferred from its cells."""
    resolved = ResolvedConcepts()
    derived_columns = [derive_concept_column(table, spec, column_mapping) for spec in specs]
    columns = [derived.column for derived in derived_columns if derived]
    builder = _ConceptBuilder(table, column_mapping, resolved, columns, is_declared=True)
    for spec, derived in zip(specs, derived_columns, strict=True):
        assert derived is not None
        if spec.concept is None and not derived.column.values:
            resolved.exclusion_reasons[spec.name] = EMPTY_REASON
        elif spec.concept is None and not derived.ambiguity:
            builder.add_inferred_concept(derived.column, spec)
        else:
            builder.add_typed_concept(spec)
    return resolved


class _ConceptBuilder:
    """Appends concepts and their ambiguities to `resolved`.

    `is_declared` means that the user listed `columns` as concepts, so their unusual values are valid categories.
    """

    def __init__(
        self,
        table: RawTable,
        column_mapping: ColumnMapping,
        resolved: ResolvedConcepts,
        columns: Sequence[Column],
        is_declared: bool,
    ) -> None:
        self._table = table
        self._column_mapping = column_mapping
        self._resolved = resolved
        self._is_declared = is_declared
        self._is_annotated = find_annotated_rows(columns) if columns else np.zeros(len(table), dtype=bool)
        self._has_ternary_column = any({"-1", "0"} <= column.value_keys <= {"-1", "0", "1"} for column in columns)
        self._column_keys = {to_key(column.name) for column in (*table.columns, *columns)}

    def add_typed_concept(self, spec: ConceptSpec) -> None:
        """Add the concept whose type `spec` declares."""
        derived = derive_concept_column(self._table, spec, self._column_mapping)
        assert derived is not None
        self._resolved.specs.append(spec)
        self._resolved.columns.append(derived.column)
        self._add_ambiguity(derived.ambiguity)
        column_mapping = replace(self._column_mapping, concepts=(spec,))
        if len(spec.values.names) == 1 and column_mapping.get_empty_cell_meaning(spec.name) != "absent":
            message = f"concepts.{format_toml_key(spec.name)}.values has one value: a concept needs two or more"
            self._add_ambiguity(Ambiguity(message))
        source = self._table.find_column(spec.column)
        if source and not self._table.is_review_export and source.value_keys & CHECK_MARKS:
            source = source.normalize_values(column_mapping.unknown)
            self._add_ambiguity(check_empty_cells(source, self._is_annotated, column_mapping))
        if spec.concept:
            self._resolved.concepts.append(spec.concept)

    def add_inferred_concept(self, column: Column, spec: ConceptSpec) -> None:
        """Add the concept of `spec`, or one concept per finding, with a type inferred from the values of `column`."""
        if ambiguity := check_spreadsheet_errors(self._table, column) or self._check_missing_codes(column):
            self._add_ambiguity(ambiguity)
        elif multi_value := detect_multi_value_findings(column.values):
            self._add_finding_concepts(column, spec, multi_value)
        elif is_numeric(column) and (unit := find_common_unit(column.values)):
            magnitudes = column.replace_values(column.name, strip_units(column.values, unit))
            self.add_typed_concept(replace(spec, range=infer_scale(magnitudes), unit=unit))
        elif is_numeric(column):
            self._add_graded_concept(column, spec)
        elif self._is_signed_binary(column):
            self.add_typed_concept(replace(spec, values=SIGNED_BINARY_RECODING))
        else:
            self._add_discrete_concept(column, spec)

    def _add_finding_concepts(self, column: Column, spec: ConceptSpec, multi_value: MultiValueFindings) -> None:
        names = [f"{spec.name}: {finding}" for finding in multi_value.findings]
        if not multi_value.is_unambiguous or self._column_keys.intersection(map(to_key, names)):
            self._add_ambiguity(build_multi_value_ambiguity(column, multi_value))
            return
        has_explicit_absence = bool(column.value_keys & NO_FINDING_WORDS) or [] in map(parse_list, column.values)
        has_empty_cell_meaning = self._column_mapping.get_empty_cell_meaning(spec.column) is not None
        if not has_explicit_absence and not has_empty_cell_meaning and self._is_missing_in_annotated_rows(column):
            self._add_ambiguity(build_empty_cell_ambiguity(spec.column, "lists of findings"))
        for name, finding in zip(names, multi_value.findings, strict=True):
            self.add_typed_concept(replace(spec, name=name, contains=(finding,)))

    def _add_graded_concept(self, column: Column, spec: ConceptSpec) -> None:
        invalid_values = [
            value for value in column.values if parse_number(value) is None or to_key(value) in POSSIBLE_MISSING_MARKERS
        ]
        if not invalid_values:
            self._add_concept(column, spec, Concept(spec.name, range=infer_scale(column)))
        elif all(to_key(value) in POSSIBLE_MISSING_MARKERS for value in invalid_values):
            self._add_ambiguity(build_missing_marker_ambiguity(column, invalid_values, "replace it with a number"))
        else:
            message = (
                f"column {column.name!r} holds numbers, but also {format_list(map(repr, invalid_values), 4)} "
                f"({self._table.format_rows_with_values(column, invalid_values)}): write plain numbers such as 0.25 "
                f"or 1250, or list those values in {format_option('unknown')} if they mean missing"
            )
            self._add_ambiguity(Ambiguity(message))

    def _add_discrete_concept(self, column: Column, spec: ConceptSpec) -> None:
        column_mapping = replace(self._column_mapping, concepts=(spec,))
        ambiguity = check_categories(column) or check_empty_cells(column, self._is_annotated, column_mapping)
        if not ambiguity and not self._is_declared:
            ambiguity = self._check_binary_values(column, column_mapping)
            ambiguity = ambiguity or check_sparse_categories(column, column_mapping.accept)
        self._add_ambiguity(ambiguity)
        has_empty_cell_meaning = column_mapping.get_empty_cell_meaning(column.name) is not None
        boolean_keys = BOOLEAN_WORDS | CHECK_MARKS if has_empty_cell_meaning else BOOLEAN_WORDS
        self._add_concept(column, spec, Concept(spec.name, () if column.value_keys <= boolean_keys else column.values))

    def _add_concept(self, column: Column, spec: ConceptSpec, concept: Concept) -> None:
        self._resolved.concepts.append(replace(concept, description=spec.about))
        if spec != ConceptSpec(spec.name, spec.name):
            self._resolved.specs.append(spec)
            self._resolved.columns.append(column)

    def _add_ambiguity(self, ambiguity: Ambiguity | None) -> None:
        if ambiguity and ambiguity not in self._resolved.ambiguities:  # the findings of one column give duplicates
            self._resolved.ambiguities.append(ambiguity)

    def _check_missing_codes(self, column: Column) -> Ambiguity | None:
        """Detect missing-value codes, except -1 in a Boolean column, where it may also mean no or uncertain."""
        if column.value_keys <= BOOLEAN_WORDS | MINUS_ONE_SPELLINGS | {"+1"}:
            return None
        return check_missing_codes(column, self._column_mapping.accept)

    def _check_binary_values(self, column: Column, column_mapping: ColumnMapping) -> Ambiguity | None:
        if column.value_keys <= BOOLEAN_WORDS:
            return None
        return check_binary_spelling(column) or check_non_binary_values(
            column, self._is_annotated, column_mapping, self._category_keys
        )

    def _is_signed_binary(self, column: Column) -> bool:
        """Return whether -1 means no. It may mean uncertain if a 0 or an empty cell could be the negative value."""
        keys = column.value_keys
        if keys - {"1"} == {"-1", "+1"}:  # the explicit sign shows that they are opposites
            return True
        return keys == {"-1", "1"} and not self._is_missing_in_annotated_rows(column) and not self._has_ternary_column

    def _is_missing_in_annotated_rows(self, column: Column) -> bool:
        return bool((self._is_annotated & ~column.is_filled).any())

    @cached_property
    def _category_keys(self) -> set[str]:
        """The keys of the valid values of every non-Boolean column, such as the class names."""
        key_sets = (column.value_keys for column in self._table.columns)
        categorical_key_sets = [keys for keys in key_sets if not (keys & TRUE_WORDS and keys & FALSE_WORDS)]
        return set().union(*categorical_key_sets) - _CONCEPT_MISSING_MARKERS - {"-1"}
