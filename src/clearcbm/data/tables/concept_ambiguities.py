"""Detection of ambiguous values in concept columns, and of rows whose annotation form is incomplete."""

from collections.abc import Iterator, Sequence, Set

import numpy as np

from clearcbm.data.column_mapping import ColumnMapping
from clearcbm.data.column_values import (
    format_value_option,
    get_missing_keys,
    is_accepted,
    is_qualified_by,
    qualify_values,
)
from clearcbm.data.tables.ambiguities import Ambiguity, check_duplicate_numbers
from clearcbm.data.tables.column_inference import MultiValueFindings, normalize_identifier
from clearcbm.data.tables.columns import Column, RawTable
from clearcbm.data.text import (
    BOOLEAN_WORDS,
    CHECK_MARKS,
    FALSE_WORDS,
    POSSIBLE_MISSING_MARKERS,
    TRUE_WORDS,
    find_near_duplicates,
    parse_number,
    to_key,
)
from clearcbm.utils.arrays import BoolArray
from clearcbm.utils.errors import format_count, format_list, format_option

MAX_CONCEPT_VALUES = 200
MAX_RARE_FRACTION = 0.2  # of a column's filled cells
GRADE_VALUES = range(2, 6)  # in a column with 0 and 1, these are more likely grades than missing-value codes
MINUS_ONE_SPELLINGS = frozenset({"-1", "(1)", "1-"})  # the last two are a spreadsheet's accounting formats
_SPELL_CHECKED_WORDS = ("absent", "false", "no", "present", "true", "yes")  # the Boolean words of several letters

_STATUS_NAME_SUFFIXES = ("complete", "completed", "annotated")
_FORM_STATES = frozenset({"2", "incomplete", "unverified", "complete"})
_INCOMPLETE_KEYS = FALSE_WORDS | {"incomplete", ""}
_UNCHECKED_KEYS = FALSE_WORDS | {"unchecked", ""}


def find_annotated_rows(columns: Sequence[Column]) -> BoolArray:
    """Return the mask of rows that have an annotation. Single-valued columns carry no evidence, and are ignored."""
    masks = [column.is_filled for column in columns if len(column.values) > 1]
    if not masks:
        return np.ones(len(columns[0].codes), dtype=bool)
    return np.logical_or.reduce(masks)


def check_categories(column: Column) -> Ambiguity | None:
    if len(column.values) <= MAX_CONCEPT_VALUES:
        return check_duplicate_numbers(column, "`values`")
    return Ambiguity(
        f"column {column.name!r} has {len(column.values):,} values, over the limit of {MAX_CONCEPT_VALUES} for a "
        "concept: merge them with `values` in a codebook"
    )


def check_empty_cells(column: Column, is_annotated: BoolArray, column_mapping: ColumnMapping) -> Ambiguity | None:
    """Detect a column that records only presence, so that an empty cell could mean either absent or unknown."""
    if column_mapping.get_empty_cell_meaning(column.name) is not None:
        return None
    keys = column.value_keys
    has_only_check_marks = bool(keys & CHECK_MARKS) and keys <= CHECK_MARKS | TRUE_WORDS
    has_only_true_and_empty = bool(keys) and keys <= TRUE_WORDS and (is_annotated & ~column.is_filled).any()
    if not (has_only_check_marks or has_only_true_and_empty):
        return None
    return build_empty_cell_ambiguity(column.name, format_list(column.values))


def build_empty_cell_ambiguity(column_name: str, content_description: str) -> Ambiguity:
    return Ambiguity(
        f"column {column_name!r} holds only {content_description} and empty cells, which could mean absent or unknown. "
        f"Pass {format_option('blank_absent', [column_name])} or {format_option('blank_unknown', [column_name])}, or "
        "fill in yes and no",
        {"blank_absent": (column_name,)},
    )


def check_binary_spelling(column: Column) -> Ambiguity | None:
    """Detect a Boolean column in which every other value is a misspelling, such as "yse"."""
    keys = column.value_keys
    other_keys = keys - BOOLEAN_WORDS
    if not other_keys or other_keys == keys or other_keys & POSSIBLE_MISSING_MARKERS:
        return None
    pairs = find_near_duplicates([*_SPELL_CHECKED_WORDS, *sorted(other_keys)])
    misspellings = [key for word, key in pairs if word in _SPELL_CHECKED_WORDS]
    if not other_keys.issubset(misspellings):
        return None
    return Ambiguity(
        f"column {column.name!r} is yes/no except for {format_list(map(repr, misspellings))}: correct the spelling"
    )


def check_non_binary_values(
    column: Column, is_annotated: BoolArray, column_mapping: ColumnMapping, category_keys: Set[str]
) -> Ambiguity | None:
    """Detect values such as NA, UNK, -1 or a rare "maybe" in an otherwise Boolean column.

    `category_keys` has the valid values of the other columns, which the suggested `unknown` must not match.
    """
    row_count_by_value = {
        value: row_count
        for value, row_count in zip(column.values, column.value_counts, strict=True)
        if to_key(value) not in BOOLEAN_WORDS and not is_accepted(column.name, column_mapping.accept, value)
    }
    keys = column.value_keys
    has_true_and_false = bool(keys & TRUE_WORDS and keys & FALSE_WORDS)
    max_rare_count = MAX_RARE_FRACTION * column.is_filled.sum()
    may_all_be_missing = all(
        to_key(value) in POSSIBLE_MISSING_MARKERS | MINUS_ONE_SPELLINGS
        or (has_true_and_false and row_count <= max_rare_count and parse_number(value) not in GRADE_VALUES)
        for value, row_count in row_count_by_value.items()
    )
    if not row_count_by_value or not may_all_be_missing:
        return None
    values = tuple(row_count_by_value)
    # An unqualified 9 would also make patient 9 missing.
    needs_qualification = any(to_key(value) in category_keys or value.isdigit() for value in values)
    unknown = qualify_values(column.name, values) if needs_qualification else values
    suggested_options = {"unknown": unknown}
    if check_empty_cells(column.normalize_values(values), is_annotated, column_mapping):
        suggested_options["blank_unknown"] = (column.name,)
    return Ambiguity(
        f"column {column.name!r} mixes yes/no values with {format_list(map(repr, values))}. If that means unknown, "
        f"pass {format_option('unknown', unknown)} or clear the cells; if it means yes or no, map it with `values` in "
        f"a codebook; if it is a category, list the column in {format_option('concepts')}",
        suggested_options,
    )


def build_missing_marker_ambiguity(column: Column, markers: Sequence[str], valid_value_hint: str) -> Ambiguity:
    """Report `markers` that may denote a missing value. `valid_value_hint` is the fix if they are valid values."""
    return Ambiguity(
        f"column {column.name!r} holds {format_list(map(repr, markers))}. If that means unknown, pass "
        f"{format_option('unknown', list(markers))} or clear the cells; if not, {valid_value_hint}",
        {"unknown": tuple(markers)},
    )


def build_multi_value_ambiguity(column: Column, multi_value: MultiValueFindings) -> Ambiguity:
    return Ambiguity(
        f"column {column.name!r} seems to hold several findings in a cell, such as {multi_value.example_cell!r}. Make "
        f"each a concept with `contains` in a codebook, or exclude the column with {format_option('ignore')}",
        {"ignore": (column.name,)},
    )


def is_status_column(table: RawTable, column: Column) -> bool:
    """Return whether `column` records the completion status of a form, as REDCap's `FORM_complete` does."""
    keys = column.value_keys - {""}
    if not _has_status_name(column.name) or not keys or not keys <= BOOLEAN_WORDS | _FORM_STATES:
        return False
    if keys & _FORM_STATES or any("___" in name for name in table.header):  # REDCap's checkbox columns
        return True
    # A Boolean column such as "halo_complete" could be a finding, unless its false rows have no checked field.
    is_incomplete = column.match_keys(_INCOMPLETE_KEYS - {""})
    fields = filter(None, map(table.find_column, _get_form_fields(table, column.name)))
    checkboxes = [field for field in fields if field.value_keys <= TRUE_WORDS | _UNCHECKED_KEYS]
    return bool(checkboxes and is_incomplete.any()) and all(
        field.match_keys(_UNCHECKED_KEYS)[is_incomplete].all() for field in checkboxes
    )


def check_status_columns(
    table: RawTable, candidates: Sequence[Column], concept_columns: Sequence[str], unannotated: Sequence[str]
) -> Iterator[Ambiguity]:
    """Detect status columns that mark rows as incomplete although their form's concept cells are filled.

    REDCap exports the checkboxes of a form that was never filled in as 0.
    """
    concept_keys = set(map(to_key, concept_columns))
    for status in candidates:
        name = status.name
        is_resolved = any(is_qualified_by(item, name) for item in unannotated)
        if is_resolved or to_key(name) in concept_keys or not is_status_column(table, status):
            continue
        fields = filter(None, map(table.find_column, _get_form_fields(table, name)))
        concept_masks = [field.normalize_values().is_filled for field in fields if to_key(field.name) in concept_keys]
        is_filled = np.any(concept_masks, axis=0)
        states = [value for value in (*status.normalize_values().values, "") if to_key(value) in _INCOMPLETE_KEYS]
        if values := [value for value in states if (status.match_keys({to_key(value)}) & is_filled).any()]:
            row_count = int(status.match_keys(set(map(to_key, values))).sum())
            yield Ambiguity(
                f"column {name!r} marks {format_count(row_count, 'row')} as incomplete, and the checkboxes of an "
                "unfilled form would be read as no. If those rows were not annotated, pass "
                f"{format_value_option('unannotated', name, values)}; if their cells are real annotations, pass "
                f"{format_option('ignore', [name])}",
                {"unannotated": qualify_values(name, values)},
            )


def find_unannotated_rows(table: RawTable, unannotated: tuple[str, ...], concept_column: str) -> BoolArray:
    """Return the mask of rows in which `unannotated` makes the cells of `concept_column` missing."""
    mask = np.zeros(len(table), dtype=bool)
    if not unannotated or table.is_review_export:  # in a review export, those cells are empty or newly annotated
        return mask
    for status in table.columns:
        is_listed = any(is_qualified_by(item, status.name) for item in unannotated)
        if is_listed and to_key(concept_column) in map(to_key, _get_form_fields(table, status.name)):
            table.reject_conflicts([status.name])
            mask |= status.match_keys(get_missing_keys(status.name, unannotated))
    return mask


def _get_form_fields(table: RawTable, status_name: str) -> list[str]:
    """Return the columns between the previous status column and `status_name`, or all if there is only one form."""
    header = list(table.header)
    end = header.index(status_name)
    status_indices = [index for index, name in enumerate(header) if _has_status_name(name)]
    if end not in status_indices or len(status_indices) == 1:
        return header[:end] + header[end + 1 :]
    return header[max((index + 1 for index in status_indices if index < end), default=0) : end]


def _has_status_name(name: str) -> bool:
    return normalize_identifier(name).rpartition(" ")[2] in _STATUS_NAME_SUFFIXES
