"""Reading the yes/no labels of a multilabel task: from a column each, from cells such as `A|B`, or by a codebook.

A label's spec has the form of a concept's. With `values`, a cell is split into items, and is yes if any item is.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clearcbm.data.codebook import ConceptSpec
from clearcbm.data.column_mapping import ColumnMapping
from clearcbm.data.column_values import get_missing_keys, qualify_values
from clearcbm.data.labels import build_label_column
from clearcbm.data.recoding import WILDCARD, Recoding, RecodingTarget
from clearcbm.data.schema import MISSING, NO, YES
from clearcbm.data.tables.ambiguities import Ambiguity
from clearcbm.data.tables.column_inference import NO_FINDING_WORDS, detect_multi_value_findings, parse_list
from clearcbm.data.tables.columns import Column, RawTable
from clearcbm.data.tables.concept_ambiguities import MINUS_ONE_SPELLINGS
from clearcbm.data.tables.concepts import derive_concept_column
from clearcbm.data.text import CHECK_MARKS, FALSE_WORDS, MISSING_OR_ERROR_MARKERS, TRUE_WORDS, parse_number, to_key
from clearcbm.utils.errors import InputError, format_list, format_option

MAX_LABELS = 100
ITEM_DELIMITERS = "|;,"  # in order of precedence
CODE_BY_WORD = {
    **dict.fromkeys(TRUE_WORDS | CHECK_MARKS | {"+1", "positive", "pos", "checked"}, YES),
    **dict.fromkeys(FALSE_WORDS | {"negative", "neg", "unchecked"}, NO),
}
NO_LABEL_WORDS = NO_FINDING_WORDS | {"negative", "neg", "healthy"}  # an item that means no for every label
_UNCERTAIN_KEYS = (MISSING_OR_ERROR_MARKERS | MINUS_ONE_SPELLINGS | {"uncertain"}) - NO_FINDING_WORDS
_NEGATION_PREFIX = re.compile(r"^not?[ _-]")
_ANTONYM_PREFIX = re.compile(r"^(not?[ _-]|non[ _-]?|un)")


class LabelColumns(NamedTuple):
    columns: tuple[Column, ...]
    ambiguities: list[Ambiguity]


class LabelSpecs(NamedTuple):
    specs: tuple[ConceptSpec, ...]
    ambiguity: Ambiguity | None = None


def infer_label_specs(
    table: RawTable, names: Sequence[str], declared_specs: Sequence[ConceptSpec], unknown: tuple[str, ...]
) -> LabelSpecs:
    """Return the specs for the option `label`. Each of `names` is COLUMN, COLUMN=VALUE or one of `declared_specs`."""
    declared_by_key = {to_key(spec.name): spec for spec in declared_specs}
    specs: list[ConceptSpec] = []
    resolved_names = []
    unresolved_columns = []
    for name in names:
        if spec := declared_by_key.get(to_key(name)):
            specs.append(spec)
            resolved_names.append(name)
            continue
        column, value = _parse_label_name(table, name)
        items = _list_items(column.normalize_values(unknown))
        if table.is_review_export and column.value_keys <= {"", "yes", "no"}:  # its codes were translated
            value = None
        yes_values = [_find_item(column, items, value)] if value else _infer_yes_values(column, items, len(names) == 1)
        if not value and yes_values and (combination := detect_multi_value_findings(yes_values)):
            raise InputError(
                f"{table.name}: {combination.example_cell!r} in column {column.name!r} seems to be several labels. "
                f"Separate a cell's labels with | alone, or list each in {format_option('label')} as COLUMN=VALUE"
            )
        if yes_values is None:
            unresolved_columns.append(f"{column.name!r} ({format_list(items, 4)})")
            yes_values = [min(items, key=items.__getitem__)]
            name = f"{column.name}={yes_values[0]}"
        specs += [_build_item_spec(column, item) for item in yes_values] or [ConceptSpec(column.name, column.name)]
        resolved_names.append(name)
    if len(specs) > MAX_LABELS:
        raise InputError(
            f"{table.name} has {len(specs):,} labels, over the limit of {MAX_LABELS}: check {format_option('label')}, "
            "or select some of a column's labels in it, each as COLUMN=VALUE"
        )
    ambiguity = Ambiguity(
        f"a label is yes or no, and it is not clear which value means yes in {format_list(unresolved_columns)}. Write "
        f"each as COLUMN=VALUE, as in {format_option('label', resolved_names)}",
        {"label": tuple(resolved_names)},
    )
    return LabelSpecs(_disambiguate_names(specs), ambiguity if unresolved_columns else None)


def _parse_label_name(table: RawTable, name: str) -> tuple[Column, str | None]:
    """Split COLUMN or COLUMN=VALUE. Every equals sign is tried as the separator, since a name may contain one."""
    for index in [len(name), *(match.start() for match in re.finditer("=", name))]:
        if column := table.find_column(name[:index]):
            return column, name[index + 1 :].strip() or None
    hint = f"List a yes/no column for each label in {format_option('label')}, or one column of cells such as A|B"
    raise table.build_missing_column_error(name.partition("=")[0], hint)


def _find_item(column: Column, items: Counter[str], value: str) -> str:
    for item in items:
        if to_key(item) == to_key(value):
            return item
    raise InputError(
        f"{format_option('label')}: column {column.name!r} has no value {value!r}. Choose from {format_list(items, 20)}"
    )


def _infer_yes_values(column: Column, items: Counter[str], is_only_column: bool) -> list[str] | None:
    """Return the `items` that are labels, an empty list if `column` is itself yes/no, or None if that is unclear."""
    keys = set(map(to_key, items))
    has_lists = _has_lists(column)
    if not has_lists and (not keys or keys & CODE_BY_WORD.keys()):
        return []
    # Beside other items, "unstable" is a finding of its own, and not the absence of "stable".
    prefix = _ANTONYM_PREFIX if len(keys) == 2 and not has_lists else _NEGATION_PREFIX
    negated_keys = {key for key in keys if prefix.sub("", key) in keys - {key} - NO_LABEL_WORDS}
    values = sorted((item for item in items if to_key(item) not in NO_LABEL_WORDS | negated_keys), key=to_key)
    return values if has_lists or is_only_column or len(values) <= 1 else None


def _build_item_spec(column: Column, item: str) -> ConceptSpec:
    """Return the spec of the label that is yes where `column` has `item`. A word names the label."""
    is_code = to_key(item) in CODE_BY_WORD or parse_number(item) is not None
    values = Recoding((RecodingTarget("yes", (item,)), RecodingTarget("no", (WILDCARD,))))
    return ConceptSpec(column.name if is_code else item, column.name, values)


def _disambiguate_names(specs: Sequence[ConceptSpec]) -> tuple[ConceptSpec, ...]:
    """Rename the specs that share a name as COLUMN=VALUE."""
    specs = list(dict.fromkeys(specs))
    name_counts = Counter(to_key(spec.name) for spec in specs)
    return tuple(
        replace(spec, name=f"{spec.column}={spec.values.targets[0].patterns[0]}")
        if name_counts[to_key(spec.name)] > 1 and spec.values.has_patterns
        else spec
        for spec in specs
    )


def split_cells(column: Column, recoding: Recoding | None = None) -> list[list[str]]:
    """Split each of `column.values` into its items. A character that a pattern of `recoding` has is no delimiter."""
    patterns = "".join(pattern for target in (recoding or Recoding()).targets for pattern in target.patterns)
    text = "".join(value for value in column.values if parse_number(value) is None)
    delimiter = next(
        (character for character in ITEM_DELIMITERS if character in text and character not in patterns), ""
    )

    def split_cell(cell: str) -> list[str]:
        items = parse_list(cell)
        if items is None:
            items = cell.split(delimiter) if delimiter else [cell]
        return [item.strip() for item in items if item.strip()]

    return list(map(split_cell, column.values))


def _has_lists(column: Column) -> bool:
    return any(items != [cell] for cell, items in zip(column.values, split_cells(column), strict=True) if cell)


def _list_items(column: Column) -> Counter[str]:
    """Count the rows that have each item of `column`, under its first spelling. Markers of uncertainty are skipped."""
    spelling_by_key: dict[str, str] = {}
    row_counts = Counter[str]()
    for items, row_count in zip(split_cells(column), column.value_counts.tolist(), strict=True):
        for item in items:
            if to_key(item) not in _UNCERTAIN_KEYS:
                row_counts[spelling_by_key.setdefault(to_key(item), item)] += row_count
    return row_counts


def freeze_label_spec(table: RawTable, spec: ConceptSpec, unknown: tuple[str, ...]) -> ConceptSpec:
    """Expand the catch-all `*` of `spec`, so that another table's spelling of a label is rejected, not read as no."""
    column = table.find_column(spec.column)
    items = _list_items(column.normalize_values(unknown)) if column else ()
    return replace(spec, values=spec.values.expand_catch_all(list(items)))


def read_label_columns(table: RawTable, specs: Sequence[ConceptSpec], mapping: ColumnMapping) -> LabelColumns:
    """Read each of `specs`. A label for which `table` has no column is unknown in every row."""
    reader = _LabelReader(table, mapping)
    columns = tuple(map(reader.read_label, specs))
    return LabelColumns(columns, list(reader.iter_ambiguities()))


class _LabelReader:
    """Reads labels, and collects their problems, so that a problem of many columns is reported once."""

    def __init__(self, table: RawTable, mapping: ColumnMapping) -> None:
        self._table = table
        self._mapping = mapping
        self._invalid_values: dict[str, dict[str, None]] = {}  # by column name
        self._ambiguous_blank_columns: dict[str, None] = {}
        self._mention_ambiguities: list[Ambiguity] = []

    def read_label(self, spec: ConceptSpec) -> Column:
        table = self._table
        if table.find_column(spec.name) and (table.is_review_export or not table.find_column(spec.column)):
            spec = ConceptSpec(spec.name, spec.name)  # a yes/no column of the label's own name
        raw_column = table.find_column(spec.column)
        if raw_column is None:
            return build_label_column(spec.name, np.full(len(table), MISSING))
        column = self._read_mentions(spec) if spec.contains else raw_column.normalize_values()
        codes = column.map_codes(self._parse_values(spec, column))
        is_blank = ~raw_column.normalize_values().is_filled
        meaning = "unknown" if table.is_review_export else self._mapping.get_empty_cell_meaning(spec.column)
        if meaning == "absent":
            codes[is_blank] = NO
        elif meaning is None and is_blank.any() and _may_omit_negatives(column, spec):
            self._ambiguous_blank_columns[raw_column.name] = None
        return build_label_column(spec.name, codes)

    def iter_ambiguities(self) -> Iterator[Ambiguity]:
        yield from self._mention_ambiguities
        uncertain_values = {
            name: [value for value in values if to_key(value) in _UNCERTAIN_KEYS]
            for name, values in self._invalid_values.items()
        }
        if names := [name for name, values in uncertain_values.items() if values]:
            markers = dict.fromkeys(value for values in uncertain_values.values() for value in values)
            yield Ambiguity(
                f"a label is yes or no, but {_format_columns(names)} {format_list(map(repr, markers))}. If that means "
                f"uncertain or missing, list it in {format_option('unknown')}: no figure or guarantee for a label then "
                "covers those cases. Otherwise map it with `values` under [labels.NAME] in a codebook",
                {"unknown": tuple(item for name in names for item in qualify_values(name, uncertain_values[name]))},
            )
        for name, invalid_values in self._invalid_values.items():
            if values := [value for value in invalid_values if value not in uncertain_values[name]]:
                yield Ambiguity(
                    f"the label column {name!r} holds {format_list(map(repr, values))}, which is not known to mean yes "
                    f"or no. Correct the cells, list it in {format_option('unknown')}, or map it with `values` under "
                    "[labels.NAME] in a codebook"
                )
        if names := list(self._ambiguous_blank_columns):
            yield Ambiguity(
                f"{_format_columns(names)} empty cells, which could mean no or unknown. List each column in "
                f"{format_option('blank_absent')} for no, or in {format_option('blank_unknown')}",
                {"blank_absent": tuple(names)},
            )

    def _read_mentions(self, spec: ConceptSpec) -> Column:
        derived = derive_concept_column(self._table, spec, self._mapping)
        assert derived is not None
        self._mention_ambiguities += filter(None, [derived.ambiguity])
        return derived.column

    def _parse_values(self, spec: ConceptSpec, column: Column) -> list[int]:
        """Return NO, YES or MISSING for each of `column.values`."""
        missing_keys = get_missing_keys(column.name, (*spec.unknown, *self._mapping.unknown))

        def parse_item(item: str) -> int:
            key = to_key(item)
            is_listed = spec.values.has_literal(item)
            if key in missing_keys and not is_listed:
                return MISSING
            if not spec.values.has_patterns:
                code = CODE_BY_WORD.get(key)
            elif key in _UNCERTAIN_KEYS and not is_listed:
                code = None
            else:
                default_name = "no" if key in NO_LABEL_WORDS else ""
                code = CODE_BY_WORD.get(to_key(spec.values.match_target(item) or default_name))
            if code is None:
                self._invalid_values.setdefault(column.name, {})[item] = None
            return MISSING if code is None else code

        cells = split_cells(column, spec.values) if spec.values.has_patterns else [[value] for value in column.values]
        code_by_item = {item: parse_item(item) for item in dict.fromkeys(item for items in cells for item in items)}
        code_sets = ({code_by_item[item] for item in items} for items in cells)
        return [YES if YES in codes else MISSING if MISSING in codes else NO for codes in code_sets]


def _may_omit_negatives(column: Column, spec: ConceptSpec) -> bool:
    """Return whether an empty cell may be how `column` records no.

    That is so if no cell says no, and in CheXpert's convention, where -1 is uncertain and empty is not mentioned.
    """
    keys = column.value_keys
    if keys & MINUS_ONE_SPELLINGS:
        return True
    if not spec.values.has_patterns:
        return bool(keys) and NO not in map(CODE_BY_WORD.get, keys)
    has_explicit_absence = bool(keys & NO_LABEL_WORDS) or [] in split_cells(column)
    return (_has_lists(column) or len(keys) == 1) and not has_explicit_absence


def _format_columns(names: Sequence[str]) -> str:
    if len(names) == 1:
        return f"the label column {names[0]!r} holds"
    return f"the label columns {format_list(map(repr, names))} hold"
