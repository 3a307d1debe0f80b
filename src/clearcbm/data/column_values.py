"""The items of the options that accept `COLUMN=VALUE`. Such a qualified item applies to that column only.

The command-line parser imports this module, so it must not import NumPy.
"""

import csv
import io
from collections.abc import Iterable, Sequence
from functools import lru_cache

from clearcbm.data.text import to_key
from clearcbm.utils.errors import format_option

COLUMN_VALUE_KEYS = ("unknown", "accept", "unannotated")
# Everything that reads a table for a fitted model accepts a codebook, but not every table option.
CODEBOOK_HINT = "If the command or method has no such option, set the key of the same name in its codebook"


def qualify_values(column_name: str, values: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{column_name}={value}" for value in values)


def format_value_option(keyword: str, column_name: str, values: Iterable[str]) -> str:
    """Format the option `keyword` with one `COLUMN=VALUE` item for each of `values`."""
    return format_option(keyword, qualify_values(column_name, values))


def split_items(text: str) -> tuple[str, ...]:
    """Split `text` at commas. As in CSV, double quotes protect an item that contains a comma."""
    rows = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True)
    return tuple(item.strip() for row in rows for item in row if item.strip())


@lru_cache(maxsize=4096)
def get_missing_keys(column_name: str, unknown: tuple[str, ...]) -> frozenset[str]:
    """Return the keys of the values that `unknown` declares missing in the column `column_name`."""
    return frozenset(map(to_key, unknown)) | _get_qualified_keys(column_name, unknown)


def is_accepted(column_name: str, accept: Sequence[str], value: str | None = None) -> bool:
    """Return whether `accept` lists the whole column, or this `value` of it."""
    if _normalize_name(column_name) in map(_normalize_name, accept):
        return True
    return value is not None and to_key(value) in _get_qualified_keys(column_name, accept)


def is_qualified_by(item: str, column_name: str) -> bool:
    return bool(_get_qualified_keys(column_name, [item]))


def _get_qualified_keys(column_name: str, items: Sequence[str]) -> set[str]:
    """Return the value keys of the `items` that are qualified by `column_name`.

    Every equals sign is tried as the separator, since a column name or a value may contain one.
    """
    return {
        to_key(item[index + 1 :])
        for item in items
        for index, character in enumerate(item)
        if character == "=" and _normalize_name(item[:index]) == _normalize_name(column_name)
    }


def _normalize_name(column_name: str) -> str:
    return to_key(column_name).lstrip("_")
