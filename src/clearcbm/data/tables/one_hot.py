"""A class label that is stored as one indicator column for each class: its decoding and its detection."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from clearcbm.data.column_mapping import ColumnMapping
from clearcbm.data.schema import MISSING
from clearcbm.data.tables.columns import Column, RawTable
from clearcbm.data.task_registry import format_multilabel_option
from clearcbm.data.text import (
    CHECK_MARKS,
    FALSE_WORDS,
    TRUE_WORDS,
    to_key,
)
from clearcbm.utils.errors import InputError

CHECKED_VALUES = TRUE_WORDS | CHECK_MARKS
MIN_ONE_HOT_ROWS = 10  # in fewer rows, unrelated columns can be mutually exclusive by chance
MIN_ONE_HOT_COVERAGE = 0.9  # the fraction of rows in which one of the columns is checked


def decode_one_hot_label(table: RawTable, columns: Sequence[Column], unknown: Collection[str]) -> Column:
    """Return the label column in which each row's class is the name of its checked column, or missing if none is."""
    columns = [column.normalize_values(unknown) for column in columns]
    for column in columns:
        invalid_values = [value for value in column.values if to_key(value) not in CHECKED_VALUES | FALSE_WORDS]
        if invalid_values:
            raise InputError(
                f"{table.name}, {table.format_rows_with_values(column, invalid_values)}: column {column.name!r} "
                f"contains {invalid_values[0]!r}. Each column of a one-hot label must contain 1 or a check mark for "
                "its class, and otherwise 0 or an empty cell. If each column is a separate outcome, pass "
                f"{format_multilabel_option()}"
            )
    is_checked = np.column_stack([column.match_keys(CHECKED_VALUES) for column in columns])
    has_several_classes = is_checked.sum(axis=1) > 1
    if has_several_classes.any():
        names = " and ".join(columns[index].name for index in np.flatnonzero(is_checked[has_several_classes][0]))
        raise InputError(
            f"{table.name}, {table.format_rows(has_several_classes)}: more than one class is checked, such as {names}. "
            f"If a case can have several labels, pass {format_multilabel_option()}; otherwise correct those rows"
        )
    codes = np.where(is_checked.any(axis=1), is_checked.argmax(axis=1), MISSING)
    return Column(ColumnMapping.label, tuple(column.name for column in columns), codes)


def find_one_hot_runs(table: RawTable) -> Iterator[list[str]]:
    """Yield the names in each run of adjacent, mutually exclusive indicator columns that covers almost every row."""
    columns = [column for column in table.columns if any(column.values)]
    masks = [column.match_keys(CHECKED_VALUES) if _is_indicator_column(column) else None for column in columns]
    start = 0
    while start < len(columns):
        is_covered = np.zeros(len(table), dtype=bool)
        end = start
        for mask in masks[start:]:
            if mask is None or (is_covered & mask).any():
                break
            is_covered |= mask
            end += 1
        if end - start > 1 and is_covered.mean() >= MIN_ONE_HOT_COVERAGE:
            yield [column.name for column in columns[start:end]]
            start = end
        else:
            start += 1


def _is_indicator_column(column: Column) -> bool:
    return all(to_key(value) in CHECKED_VALUES | FALSE_WORDS or not value for value in column.values)
