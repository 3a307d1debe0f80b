"""Normalization, comparison and parsing of the text in table cells and column names."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from clearcbm.utils.errors import InputError, format_list

# Each set holds comparison keys, as returned by `to_key`.
TRUE_WORDS = frozenset({"1", "yes", "y", "true", "present"})
FALSE_WORDS = frozenset({"0", "no", "n", "false", "absent"})
BOOLEAN_WORDS = TRUE_WORDS | FALSE_WORDS
CHECK_MARKS = frozenset({"x", "✓", "✔", "√", "×", "*", "+"})
MISSING_MARKERS = frozenset({"na", "n/a", "n.a.", "nan", "<na>", "null", "none", "?", "-", "–", "—", ".", "-999"})
# The additional markers can also be valid categories, such as "unknown" for a patient's sex.
POSSIBLE_MISSING_MARKERS = (
    MISSING_MARKERS
    | {"unk", "unknown", "missing", "n.d.", "n/k"}
    | {f"not {word}" for word in ("applicable", "assessed", "available", "done", "known", "measured", "recorded")}
)
UNCALCULATED_FORMULA = "#UNCALCULATED!"  # the cell text of a workbook formula that has no stored value
SPREADSHEET_ERRORS = frozenset(
    {"#n/a", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!", "#spill!", "#calc!"}
    | {"#field!", "#blocked!", "#connect!", "#busy!", "#unknown!", "#python!", "#getting_data", "#error!"}
    | {UNCALCULATED_FORMULA.lower()}
)
MISSING_OR_ERROR_MARKERS = POSSIBLE_MISSING_MARKERS | SPREADSHEET_ERRORS

_INTEGER_WITH_DECIMALS = re.compile(r"(-?\d+)[.,]0{1,2}|(-?\d+)\.0+")
_SCIENTIFIC_NOTATION = re.compile(r"-?\d(\.\d+)?[eE]\+0?\d")
_NUMBER = re.compile(r"[-+]?(\d{1,30}[.,]?\d*|[.,]\d+)(e[-+]?\d{1,2})?")
_THOUSANDS_SEPARATED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_TYPESET_MINUS = re.compile(r"^\s*[−–](?=[\d.,]+\s*$)")
_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))
_ENUMERATION_SUFFIX = re.compile(r"[ _-]([a-z]|[ivx]+)$")  # "type a", "stage iii"


def escape_surrogates(text: str) -> str:
    """Replace lone surrogates with backslash escapes, so that `text` can be encoded as UTF-8."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def normalize_text(text: str) -> str:
    """Collapse whitespace, remove invisible characters, convert a typeset minus to "-", and rewrite "1.0" as "1"."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", escape_surrogates(text)).translate(_INVISIBLE_CHARACTERS)
        text = _TYPESET_MINUS.sub("-", text)
    text = " ".join(text.split())
    if _SCIENTIFIC_NOTATION.fullmatch(text) and float(text).is_integer():  # the format of numpy.savetxt
        return str(int(float(text)))
    match = _INTEGER_WITH_DECIMALS.fullmatch(text)
    return (match[1] or match[2]) if match else text


def to_key(text: object) -> str:
    """Return the normalized, case-folded key by which names and values are compared."""
    return normalize_text(unicodedata.normalize("NFKC", str(text))).casefold()


def parse_number(text: object) -> float | None:
    """Parse a number without a unit, or return None.

    A comma is a decimal separator. A value in which it could be a thousands separator, such as "1,250", gives None.
    """
    key = to_key(text).replace("−", "-")
    if not _NUMBER.fullmatch(key) or _THOUSANDS_SEPARATED.fullmatch(key):
        return None
    return float(key.replace(",", "."))


def to_natural_sort_key(text: str) -> list[str | float]:
    """Return a sort key that orders -2 before 1.5, "4a" before 5, and "stage 2" before "stage 10"."""
    number = parse_number(text)
    if number is not None:
        return ["", number, ""]
    tokens = re.split(r"(\d{1,18})", to_key(text))
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def is_missing_value(value: object) -> bool:
    """Return whether `value` is None, NaN, NaT, `pandas.NA` or empty text."""
    return value is None or str(value).strip() in ("", "<NA>") or (not isinstance(value, str) and value != value)


def find_near_duplicates(values: Sequence[str]) -> list[tuple[str, str]]:
    """Return the pairs of `values` that differ only in punctuation or by a single-letter edit.

    A difference in digits or in the first letter is assumed to be intentional, as in "grade 1" or "atypical".
    """
    first_value_by_variant: dict[tuple[str, str], str] = {}
    pairs = []
    for value in values:
        digits = re.sub(r"[^\d+<>]", "", value)
        for variant in _list_deletion_variants(to_key(value)):
            first_value = first_value_by_variant.setdefault((digits, variant), value)
            if first_value != value:
                pairs.append((first_value, value))
    return list(dict.fromkeys(pairs))


def _list_deletion_variants(text: str) -> list[str]:
    """Return the letters of `text`, and each deletion of one letter other than the first.

    Two strings at an edit distance of 1 have a variant in common.
    """
    letters = "".join(filter(str.isalpha, text))
    if not letters:
        return []
    if len(letters) <= 2 or _ENUMERATION_SUFFIX.search(text):
        return [letters]
    return [letters, *(letters[:index] + letters[index + 1 :] for index in range(1, len(letters)))]


def split_names(text: str, known_names: Iterable[str]) -> list[str]:
    """Split `text` at commas, unless the whole of it is one of `known_names`."""
    if to_key(text) in map(to_key, known_names):
        return [text]
    return [name for name in text.split(",") if name.strip()]


def find_name_index(name: object, names: Sequence[str], noun: str) -> int:
    """Return the index of `name` in `names`, ignoring case. `noun` describes the names in the error message."""
    if name in names:
        return names.index(name)
    key = to_key(name)
    for index, candidate in enumerate(names):
        if to_key(candidate) == key:
            return index
    raise InputError(f"unknown {noun} {name!r}: choose from {format_list(names, 20)}")
