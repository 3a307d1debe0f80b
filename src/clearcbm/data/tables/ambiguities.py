"""Ambiguities that only the user can resolve, and their detection in label, group and covariate columns."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from clearcbm.data.column_mapping import ColumnMapping
from clearcbm.data.column_values import format_value_option, is_accepted, qualify_values
from clearcbm.data.numeric_values import describe_missing_codes, find_missing_codes, has_sentinel_form, parse_numbers
from clearcbm.data.tables.column_inference import (
    ACQUISITION_TOPIC,
    LIST_DELIMITERS,
    PATIENT_TOPIC,
    detect_multi_value_findings,
    has_several_items,
)
from clearcbm.data.tables.columns import Column, RawTable
from clearcbm.data.task_registry import MULTILABEL_TASK, format_multilabel_option
from clearcbm.data.text import (
    BOOLEAN_WORDS,
    MISSING_OR_ERROR_MARKERS,
    SPREADSHEET_ERRORS,
    UNCALCULATED_FORMULA,
    parse_number,
    to_key,
)
from clearcbm.utils.errors import format_list, format_option

SuggestedOptions: TypeAlias = Mapping[str, tuple[str, ...]]  # keyed by keyword of `read_table`

MIN_SPARSE_CATEGORIES = 15
MIN_ROWS_PER_CATEGORY = 10
MIN_ROUNDED_IDS = 5  # the probability that this many real ids all end in 0 is 1e-5
MIN_DOMINANT_ROWS = 10
MIN_DOMINANT_FRACTION = 1 / 3  # of the rows, for a value that has the form of a real id
DOMINANCE_RATIO = 5  # of a placeholder's row count to that of the largest real group
MAX_SITES = 10  # at most this many groups are assumed to be sites or cohorts, whose sizes differ widely
LEAKAGE_RISK = "one patient's images could be in both the training and the test split"
_ACCOUNTING_NEGATIVE = re.compile(r"^(?:\((\d+)\)|(\d+)-)$")  # a spreadsheet may save -9 as (9) or 9-
_ID_IN_SCIENTIFIC_NOTATION = re.compile(r"\d(?:[.,](\d+))?e\+(\d+)")
_LONG_INTEGER = re.compile(r"\d{12,}")


@dataclass(frozen=True)
class Ambiguity:
    """A column that has several interpretations, and the options that select the most conservative one."""

    message: str
    suggested_options: SuggestedOptions = field(default_factory=dict)  # empty if the user must edit a file


def to_keyword_arguments(options: SuggestedOptions) -> dict[str, str | list[str]]:
    """Convert `options` to the types that `read_table` accepts."""
    return {
        name: values[0] if name in ("task", "group", "region") else list(values) for name, values in options.items()
    }


def merge_suggested_options(
    ambiguities: Iterable[Ambiguity], current_options: SuggestedOptions
) -> dict[str, tuple[str, ...]]:
    """Return each option that `ambiguities` suggest, with its `current_options` values and then the suggested ones."""
    suggestions: dict[str, list[str]] = defaultdict(list)
    for ambiguity in ambiguities:
        for name, values in ambiguity.suggested_options.items():
            suggestions[name] += values
    return {
        name: tuple(dict.fromkeys([*current_options.get(name, ()), *values])) for name, values in suggestions.items()
    }


def build_group_ambiguity(candidates: Sequence[Column]) -> Ambiguity:
    names = [column.name for column in candidates]
    return Ambiguity(
        f"column {names[0]!r} may identify the patient or lesion, as several images share a value. If it does, pass "
        f"{format_option('group', names[0])}, or the metrics will be overestimated. If not, pass "
        f"{format_option('ignore', names)}",
        {"group": (names[0],)},
    )


def build_topic_ambiguity(names: Sequence[str], topic: str) -> Ambiguity:
    noun, pronoun = ("column", "it") if len(names) == 1 else ("columns", "them")
    can_be_covariate = topic in (PATIENT_TOPIC, ACQUISITION_TOPIC)
    covariate_hint = f", use what is known at prediction time as a covariate with {format_option('given')}"
    return Ambiguity(
        f"{noun} {format_list(map(repr, names), len(names))} may be about {topic}, and not a finding in the image. "
        f"Exclude {pronoun} with {format_option('ignore')}{covariate_hint if can_be_covariate else ''}, or list every "
        f"concept in {format_option('concepts')}",
        {"ignore": tuple(names)},
    )


def check_spreadsheet_errors(table: RawTable, column: Column) -> Ambiguity | None:
    errors = [value for value in column.values if value.startswith("#") and to_key(value) in SPREADSHEET_ERRORS]
    if not errors:
        return None
    rows = table.format_rows_with_values(column, errors)
    if errors == [UNCALCULATED_FORMULA]:
        return Ambiguity(
            f"column {column.name!r} has a formula with no stored value in {rows}: open the workbook in Excel or "
            "LibreOffice, recalculate it (in LibreOffice, Ctrl+Shift+F9), and save it again"
        )
    return Ambiguity(
        f"column {column.name!r} holds the spreadsheet error {format_list(errors)} in {rows}: fix those cells, or "
        "clear them"
    )


def check_duplicate_numbers(column: Column, codebook_key: str) -> Ambiguity | None:
    """Detect two spellings of one number, such as 1 and 01. `codebook_key` is the key that can map them."""
    first_value_by_number: dict[float, str] = {}
    for value in column.values:
        number = parse_number(value)
        if number is not None and first_value_by_number.setdefault(number, value) != value:
            return Ambiguity(
                f"column {column.name!r} holds both {first_value_by_number[number]!r} and {value!r}. If they are the "
                f"same value, use one spelling. Otherwise, map each with {codebook_key} in a codebook"
            )
    return None


def check_multiple_classes(label: Column) -> Ambiguity | None:
    multi_value = detect_multi_value_findings(label.values)
    if multi_value is None:
        return None
    cell = multi_value.example_cell
    if not has_several_items(cell) and not any(delimiter in cell for delimiter in LIST_DELIMITERS):
        return None
    return Ambiguity(
        f"column {label.name!r} holds several classes in a cell, such as {cell!r}. To predict each of them, pass "
        f"{format_multilabel_option()}. For one class, set their priority with [classes] in a codebook, where a "
        'pattern such as "*name*" matches within a cell',
        {"task": (MULTILABEL_TASK,)},
    )


def check_missing_codes(column: Column, accept: Sequence[str]) -> Ambiguity | None:
    """Detect numeric missing-value codes, such as 999, that `accept` does not list."""
    numbers = parse_numbers([_ACCOUNTING_NEGATIVE.sub(r"-\1\2", value) for value in column.values])
    candidates = find_missing_codes(column.values, numbers, column.value_counts.tolist())
    candidates = candidates or _find_codes_among_words(column.values, numbers)
    codes = [code for code in candidates if not is_accepted(column.name, accept, code)]
    if not codes:
        return None
    other_numbers = [
        number
        for value, number in zip(column.values, numbers, strict=True)
        if number is not None and value not in candidates
    ]
    reason = "while its other values are words"
    if other_numbers:
        reason = f"while its other numbers range from {min(other_numbers):g} to {max(other_numbers):g}"
    message = describe_missing_codes(column.name, codes, reason)
    return Ambiguity(message, {"unknown": qualify_values(column.name, codes)})


def _find_codes_among_words(values: Sequence[str], numbers: Sequence[float | None]) -> list[str]:
    """Return the codes in a column of value labels. SPSS and Stata export a code that has no label as a number."""
    number_by_value = {value: number for value, number in zip(values, numbers, strict=True) if number is not None}
    # Boolean columns are checked by `check_non_binary_values`.
    words = {to_key(value) for value in values if value not in number_by_value} - BOOLEAN_WORDS
    return list(number_by_value) if len(words) > 1 and all(map(has_sentinel_form, number_by_value.values())) else []


def check_sparse_categories(column: Column, accept: Sequence[str]) -> Ambiguity | None:
    """Detect many categories with few rows each, which are usually unparsed numbers, dates or free text."""
    category_count = len(column.values)
    row_count = int(column.is_filled.sum())
    is_sparse = category_count >= MIN_SPARSE_CATEGORIES and row_count < MIN_ROWS_PER_CATEGORY * category_count
    if not is_sparse or is_accepted(column.name, accept):
        return None
    return Ambiguity(
        f"column {column.name!r} would be {category_count} categories in {row_count:,} rows: "
        f"{format_list(map(repr, column.values), 4)}. If they are quantities, write them as numbers in one unit. If "
        f"they are categories, merge the rare ones, or pass {format_option('accept', [column.name])}"
    )


def check_groups(table: RawTable, groups: Column, column_mapping: ColumnMapping) -> list[Ambiguity]:
    """Detect group ids that may not identify the patients: missing, rounded, inconsistent or placeholder ids."""
    if not groups.values:
        return []
    ambiguities = [_check_missing_groups(table, groups, column_mapping)]
    if not is_accepted(groups.name, column_mapping.accept):
        ambiguities.append(
            _check_rounding(groups) or _check_spellings(groups) or _check_dominant_value(groups, column_mapping.accept)
        )
    return list(filter(None, ambiguities))


def check_case_ids(table: RawTable, column_name: str, accept: Sequence[str]) -> Ambiguity | None:
    """Detect rounded and placeholder ids, which would merge cases, and inconsistent ones, which would divide a case."""
    if is_accepted(column_name, accept):
        return None
    ids = table.require_column(column_name, "").normalize_values()
    is_placeholder = ids.match_keys(MISSING_OR_ERROR_MARKERS)
    if is_placeholder.any():
        return Ambiguity(
            f"the case column {ids.name!r} holds {ids.cells()[is_placeholder.argmax()]!r} (first in "
            f"{table.format_rows(is_placeholder)}), and all such rows would be one case. Fill in their ids. If it is "
            f"an id, pass {format_option('accept', [ids.name])}"
        )
    return _check_rounding(ids, "case") or _check_spellings(ids, "case")


def _check_missing_groups(table: RawTable, groups: Column, column_mapping: ColumnMapping) -> Ambiguity | None:
    name = groups.name
    is_missing = ~groups.is_filled
    if not is_missing.any() or column_mapping.get_empty_cell_meaning(name) == "unknown":
        return None
    is_interleaved = bool(is_missing[: np.flatnonzero(groups.is_filled)[-1]].any())
    is_first_row_only = is_interleaved and bool(groups.is_filled[0]) and groups.value_counts.max() == 1
    # Two cases are intentional: values that `unknown` declares missing, and new images appended by a review export.
    is_declared = table.require_column(name, "").normalize_values().is_filled.all()
    if not is_first_row_only and (is_declared or (table.is_review_export and not is_interleaved)):
        return None
    return Ambiguity(
        f"the group column {name!r} is empty in {table.format_rows(is_missing)}, so {LEAKAGE_RISK}. If an empty cell "
        f"means the id above it, pass {format_option('fill_down', [name])}; if each such row is a different patient, "
        f"pass {format_option('blank_unknown', [name])}; otherwise fill in the ids",
        {"fill_down" if is_first_row_only else "blank_unknown": (name,)},
    )


def _check_rounding(groups: Column, role: str = "group") -> Ambiguity | None:
    rounded_ids = [value for value in groups.values if _has_lost_digits(value)]
    long_ids = [value for value in groups.values if _LONG_INTEGER.fullmatch(value)]
    if len(long_ids) >= MIN_ROUNDED_IDS and all(value.endswith("0") for value in long_ids):
        rounded_ids += long_ids
    if not rounded_ids:
        return None
    return Ambiguity(
        f"the {role} column {groups.name!r} holds ids such as {rounded_ids[0]!r}, which a spreadsheet seems to have "
        "rounded, so different patients may share one. Export the ids again, as text. If they are correct, pass "
        f"{format_option('accept', [groups.name])}"
    )


def _has_lost_digits(value: str) -> bool:
    match = _ID_IN_SCIENTIFIC_NOTATION.fullmatch(to_key(value))
    return match is not None and len(match[1] or "") < int(match[2][:9])


def _check_spellings(groups: Column, role: str = "group") -> Ambiguity | None:
    """Detect ids that differ only in punctuation, in leading zeros, or in the column's only prefix: P017, p-17, 17."""
    token_lists = [re.findall(r"\d+|[^\W\d_]+", to_key(value)) for value in groups.values]
    has_one_prefix = len({token for tokens in token_lists for token in tokens if not token.isdigit()}) == 1
    spellings_by_id: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for value, tokens in zip(groups.values, token_lists, strict=True):
        has_prefix = has_one_prefix and len(tokens) > 1 and not tokens[0].isdigit()
        spellings_by_id[tuple(token.lstrip("0") for token in tokens[has_prefix:])].append(value)
    spellings = next((values for tokens, values in spellings_by_id.items() if tokens and len(values) > 1), None)
    if spellings is None:
        return None
    return Ambiguity(
        f"the {role} column {groups.name!r} holds both {spellings[0]!r} and {spellings[1]!r}. If that is one patient, "
        f"use one spelling for each id, or {LEAKAGE_RISK}. If they are different patients, pass "
        f"{format_option('accept', [groups.name])}"
    )


def _check_dominant_value(groups: Column, accept: Sequence[str]) -> Ambiguity | None:
    """Detect a placeholder id, such as 0 or "anonymous"."""
    row_counts = dict(zip(groups.values, groups.value_counts.tolist(), strict=True))
    if len(row_counts) <= MAX_SITES:
        return None
    ranked_ids = sorted(row_counts, key=row_counts.__getitem__, reverse=True)
    largest_real_group = next((value for value in ranked_ids[1:] if not _has_placeholder_form(value)), ranked_ids[1])
    min_row_count = max(MIN_DOMINANT_ROWS, DOMINANCE_RATIO * row_counts[largest_real_group])
    total_row_count = len(groups.codes)
    placeholders = [
        value
        for value in ranked_ids
        if row_counts[value] >= min_row_count
        and (_has_placeholder_form(value) or row_counts[value] >= MIN_DOMINANT_FRACTION * total_row_count)
        and not is_accepted(groups.name, accept, value)
    ]
    if not placeholders:
        return None
    return Ambiguity(
        f"the group column {groups.name!r} holds {format_list(map(repr, placeholders))} in "
        f"{sum(map(row_counts.__getitem__, placeholders)):,} of {total_row_count:,} rows. If that denotes a missing "
        f"id, pass {format_value_option('unknown', groups.name, placeholders)}; if rows with that value are one "
        f"patient, pass {format_value_option('accept', groups.name, placeholders)}",
        {"unknown": qualify_values(groups.name, placeholders)},
    )


def _has_placeholder_form(value: str) -> bool:
    number = parse_number(value)
    if number is None:
        return not any(map(str.isdigit, value))
    return number <= 0 or (number > 9 and has_sentinel_form(number))
