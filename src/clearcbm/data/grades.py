"""The order of an ordinal label's grades: the user's, or the numeric one. Also the detection of undeclared grades."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from clearcbm.data.tables.columns import Column
from clearcbm.data.task_registry import ORDERED_TASK
from clearcbm.data.text import normalize_text, parse_number, to_key
from clearcbm.utils.errors import InputError, format_list, format_option

MAX_LISTED_GRADES = 20
PLAUSIBLE_GRADE_COUNTS = range(3, 12)  # two classes gain nothing from an order, and many numbers are usually class ids
ROMAN_NUMERALS = ("0", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix", "x")
# Ascending. They only order a suggestion, which the user confirms.
GRADE_WORDS = (
    *("no", "none", "normal", "absent", "healthy", "minimal", "doubtful", "slight", "early", "low", "mild"),
    *("medium", "intermediate", "moderate", "marked", "high", "late", "advanced", "severe", "proliferative"),
)
_NUMBERED_GRADE = re.compile(r"(\D*?)[ _-]?(\d{1,9}|(?<![a-z])[ivx]+)([a-c+]?)")  # "4a", "T2", "grade 10", "stage IIb"
_GRADE_PREFIX = re.compile(r"|[gtfr]|kl|cin|.*(grade|stage|score|level|rads|gleason|isup|category|severity)")


class _GradeNumber(NamedTuple):
    prefix: str
    number: float
    suffix: str


def order_grades(label: Column, order: Sequence[str]) -> Column:
    """Return `label` with its values in `order`, or in numeric order if that is empty. `order` may have more grades."""
    if not label.values:
        return label
    order = order or find_numeric_order(label.values)
    if not order:
        raise InputError(_describe_unknown_order(label))
    keys = list(map(to_key, order))
    _validate_order(label, order, keys)
    spelling_by_key = {to_key(value): value for value in label.values}
    values = tuple(spelling_by_key.get(key) or normalize_text(name) for key, name in zip(keys, order, strict=True))
    return Column(label.name, values, label.map_codes([keys.index(to_key(value)) for value in label.values]))


def find_numeric_order(values: Sequence[str]) -> list[str]:
    """Sort `values` that are all numbers, or all one prefix and a number. Return an empty list for any others."""
    numbers = {value: number for value in values if (number := _parse_grade_number(value))}
    if len(numbers) < len(values) or len({number.prefix for number in numbers.values()}) > 1:
        return []
    return sorted(values, key=numbers.__getitem__)


def report_undeclared_grades(label: Column) -> Iterator[str]:
    """Yield a one-line hint if the values of `label`, which has no declared task, look like grades."""
    if len(label.values) not in PLAUSIBLE_GRADE_COUNTS:
        return
    option = format_option("task", ORDERED_TASK)
    first_number = _parse_grade_number(label.values[0])
    if first_number and _GRADE_PREFIX.fullmatch(first_number.prefix):
        order = find_numeric_order(label.values)
    else:
        order = _guess_word_order(label.values)
        option += f" with {format_option('order', order)}"
    if order:
        grades = format_list(order, MAX_LISTED_GRADES)
        yield f"the labels look like ordered grades ({grades}). If they are, pass {option}"


def report_empty_grades(label: Column) -> Iterator[str]:
    """Warn of the grades of the ordered `label` that have no row, and of integers that its order skips."""
    if empty_grades := [
        repr(grade) for grade, count in zip(label.values, label.value_counts, strict=True) if not count
    ]:
        yield f"no row has {format_list(empty_grades)}. Such a grade keeps its position, but is never predicted"
    if not all(grade.isdecimal() and len(grade) < 3 for grade in label.values):
        return
    numbers = list(map(int, label.values))
    steps = [upper - lower for lower, upper in pairwise(numbers)]
    if steps and min(steps) == 1 < max(steps):
        order = list(map(str, range(numbers[0], numbers[-1] + 1)))
        yield (
            f"the grades {format_list(label.values, MAX_LISTED_GRADES)} skip a number, and each step counts as 1 in "
            f"kappa and the mean absolute error. If the scale has that grade, pass {format_option('order', order)}"
        )


def _parse_grade_number(value: str) -> _GradeNumber | None:
    if (number := parse_number(value)) is not None:
        return _GradeNumber("", number, "")
    if not (match := _NUMBERED_GRADE.fullmatch(to_key(value))):
        return None
    prefix, numeral, suffix = match.groups()
    if numeral.isdecimal():
        return _GradeNumber(prefix, int(numeral), suffix)
    return _GradeNumber(prefix, ROMAN_NUMERALS.index(numeral), suffix) if numeral in ROMAN_NUMERALS else None


def _guess_word_order(values: Sequence[str]) -> list[str]:
    """Sort `values` by their distinct `GRADE_WORDS`, as in "No_DR" and "mild NPDR", or return an empty list."""
    value_by_rank = {}
    for value in values:
        ranks = [GRADE_WORDS.index(word) for word in re.findall("[a-z]+", to_key(value)) if word in GRADE_WORDS]
        if not ranks or ranks[0] in value_by_rank:
            return []
        value_by_rank[ranks[0]] = value
    return [value_by_rank[rank] for rank in sorted(value_by_rank)]


def _describe_unknown_order(label: Column) -> str:
    problem = f"the grades in column {label.name!r} have no numeric order"
    if order := _guess_word_order(label.values):
        return f"{problem}. If this is their order from the lowest to the highest, add {format_option('order', order)}"
    return (
        f"{problem}: list {format_list(label.values, MAX_LISTED_GRADES)} from the lowest to the highest in "
        f"{format_option('order')}. {_describe_non_grades()}"
    )


def _describe_non_grades() -> str:
    return f"Clear any value that is not a grade, such as 'ungradable', with {format_option('unknown')}"


def _validate_order(label: Column, order: Sequence[str], keys: Sequence[str]) -> None:
    repeated_key, repeat_count = Counter(keys).most_common(1)[0]
    if repeat_count > 1:
        raise InputError(f"{format_option('order')} repeats {order[keys.index(repeated_key)]!r}: list each grade once")
    unlisted_values = [value for value in label.values if to_key(value) not in keys]
    if not unlisted_values:
        return
    unused_names = [name for name, key in zip(order, keys, strict=True) if key not in label.value_keys]
    problem = f"{format_option('order')} lacks {format_list(map(repr, unlisted_values))} of column {label.name!r}"
    for value in unlisted_values:
        for name in difflib.get_close_matches(value, unused_names, n=1):
            raise InputError(f"{problem}, and no row has {name!r}. Did you mean {value!r}?")
    raise InputError(f"{problem}: list every grade, from the lowest to the highest. {_describe_non_grades()}")
