"""Heuristics that infer what a column holds from its name and values: its topic, its type and its eligibility.

A false positive of the topic heuristics costs the user one option. A false negative gives a model that predicts the
patient's sex from the image, or that explains a diagnosis by the biopsy result.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clearcbm.data.numeric_values import MAX_GRADES, find_common_unit
from clearcbm.data.recoding import WILDCARD, classify_mention
from clearcbm.data.tables.columns import Column
from clearcbm.data.text import (
    BOOLEAN_WORDS,
    CHECK_MARKS,
    FALSE_WORDS,
    MISSING_OR_ERROR_MARKERS,
    POSSIBLE_MISSING_MARKERS,
    parse_number,
    to_key,
)

PATIENT_TOPIC = "the patient"
ACQUISITION_TOPIC = "where or how the image was taken"
READER_TOPIC = "the reader"
OUTCOME_TOPIC = "the outcome"
# These match anywhere in a column name.
_TOPIC_WORD_PATTERNS = {
    OUTCOME_TOPIC: (
        r"biops\w*|management|treat(ment|ed)|therapy|surgery|excis\w+|verif\w+|confirm\w*|diagnos\w+|diag|dx"
        r"|histo|histol\w+|histopath\w+|patholog(y|ical)|outcome|malignan\w+|benign|cancer|(bi|ti|pi|li|lung) ?rads"
        r"|interpretation|classification|label|ground truth|follow ?up|survival|death|died|recurrence|relapse|risk"
        r"|predict\w+|referr\w+|recall(ed)?|prognosis|metasta\w+|subtype|icd\d*|tnm|point score|total score"
    ),
    READER_TOPIC: (
        r"reader|rater|annotator|observer|\w+ologist|doctor|clinician|physician|reviewer|grader|labell?er"
        r"|operator|sonographer|difficulty|confidence|certainty"
    ),
    PATIENT_TOPIC: (
        r"sexe?|sexo|gender|age|race|ethnic\w*|skin (type|tone|colou?r)|phototype|fitz\w*|fst|smok(e|er|es|ing)"
        r"|drinks?|alcohol|history|bmi|menopaus\w+|pregnan\w+|symptoms?|diabetes|hypertension|medication|occupation"
        r"|insurance|palpable|father|mother|exposure|pesticides?|immunosuppress\w+"
    ),
    ACQUISITION_TOPIC: (
        r"site|locali[sz]ation|anatom\w*|body part|laterality|left or right|hospital|clinic|institution|country"
        r"|data ?set|cohort|scanner|device|camera|manufacturer|vendor|modality|batch|magnification|manipulation"
        r"|acquisition|view position|image type|attribution|licen[cs]e"
    ),
}
# These match only a whole name: "white centre" is a finding, but "centre" is a hospital.
_TOPIC_NAME_PATTERNS = {
    OUTCOME_TOPIC: r"class|target|assessment|stage|result|grade group|disease|condition|decision|action|plan|prob\w*",
    READER_TOPIC: r"expert|user|author|quality|qc",
    PATIENT_TOPIC: r"signs|elevation|weight|height|parity",
    ACQUISITION_TOPIC: (
        r"location|region|side|view|position|projection|cent(er|re)|source|origin|lab|machine|stain|year|visit|eye"
    ),
}
_TOPIC_VALUE_PATTERNS = {
    PATIENT_TOPIC: r"m|f|male|female|man|woman|men|women",
    ACQUISITION_TOPIC: (
        r"left|right|l|r|cc|mlo|ap|pa|frontal|lateral|face|back|trunk|torso|scalp|neck|head\W?neck|chest|abdomen"
        r"|arm|leg|hand|foot|(upper|lower)\W(limb|extremit)\w*"
    ),
    OUTCOME_TOPIC: r"benign.*|malignant.*|.*(biopsy|histo|excision|follow\W?up|consensus).*",
}
_STOP_WORDS = frozenset(
    {"id", "name", "code", "type", "no", "number", "of", "the", "image", "lesion", "patient", "body", "final"}
)

MIN_IDENTIFIER_COUNT = 10
GROUP_NOUNS = "patient|participant|person|donor|subject|lesion|case|slide|accession"
_GROUP_ID_NAME = re.compile(
    rf"(.* )?({GROUP_NOUNS}|pat|pt|subj|study|exam|nodule|specimen|animal) ?"
    r"(id|uid|no|nr|num|number|name|code|key|hash)"
    rf"|(id )?({GROUP_NOUNS}|pat|pt)s?|(.* )?(mrn|pid)"
)
# P017, 007, a hash or a DICOM UID.
_IDENTIFIER = re.compile(r"[a-z]+[ _-]?\d[\d_-]*|0\d+|[\da-f-]{16,}|\d+(\.\d+){4,}")

EMPTY_REASON = "is empty"
CONFLICT_REASON = "differs between the rows of a case"
SILENT_REASON = "is an index, or starts with an underscore"  # not reported to the user
MEASUREMENT_REASON = "looks like an id or a measurement"
FRACTION_SCALE = (0.0, 1.0)
RATING_SCALE = (1.0, 5.0)
STANDARD_SCALES = (FRACTION_SCALE, RATING_SCALE, (0.0, 10.0), (0.0, 100.0))
# As written by pandas, Arrow, R and REDCap.
_INDEX_NAME = re.compile(r"|unnamed: \d+|__index_level_\d+__|\.\.\.\d+|(redcap_)?repeat[ _]inst(ance|rument)")
_METADATA_NAME = re.compile(
    r"(.*[ _.-])?(p?id|uid|mrn|notes?|comments?|remarks?|date|url|filename|mm|cm)\)?"
    r"|.*\((mm|cm|years?)\)"
    rf"|({GROUP_NOUNS}|study)[ _.-]?(id|no|num|number|name)?"
    r"|index|age|name|path|fold"
)
_MEASUREMENT_NAME = re.compile(
    r"\b(size|spacing|pixel|resolution|thickness|breslow|diameter|depth|width|height|length|area|volume|weight|dose"
    r"|time|x|y|z|[xy] ?(min|max)|left|top|right|bottom|bbox|random)\b"
)
_NUMBER_WITH_UNIT = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?\s?(%|mm|cm)?")
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}.*")

LIST_DELIMITERS = ("|", ";", "&")
AMBIGUOUS_DELIMITERS = (",", "+", " and ", "/", "-", "\\", " ")  # these also occur within a name, as in "blue-white"
NO_FINDING_WORDS = FALSE_WORDS | {"none", "nil", "normal", "no finding", "no findings"}
MAX_FINDINGS = 40
MAX_COMBINATIONS = 5000
MAX_FINDING_WORDS = 5  # the mean word count of the finding names
# The list syntax of JSON, Python, NumPy, SQL and R.
_SERIALIZED_LIST = re.compile(r"""\[.*\]|\{.*\}|c?\(\s*(['"].*)?\)|set\(\)""")
# A string literal and, if it is an object key, its colon and any opening bracket that follows.
_QUOTED_STRING = re.compile(r"""(['"])(.*?)\1(\s*:(?:\s*[{\[])?)?""")


def normalize_identifier(name: str) -> str:
    """Convert `PatientID` or `patient_id` to "patient id"."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", name)
    return " ".join(re.findall(r"[^\W_]+", to_key(spaced_name)))


def infer_topic(column: Column) -> str | None:
    """Return the topic of a column that seems to describe something other than the image, or None."""
    topic = _infer_topic_from_name(column.name)
    if topic:
        return topic
    keys = [key.replace("_", " ") for key in map(to_key, column.values) if key not in POSSIBLE_MISSING_MARKERS]
    for topic, pattern in _TOPIC_VALUE_PATTERNS.items():
        match_count = sum(bool(re.fullmatch(pattern, key)) for key in keys)
        if match_count >= 2 and match_count > len(keys) / 2:
            return topic
    return None


def _infer_topic_from_name(name: str) -> str | None:
    words = normalize_identifier(name)
    content_words = " ".join(word for word in words.split() if word not in _STOP_WORDS and not word.isdigit())
    for topic, pattern in _TOPIC_WORD_PATTERNS.items():
        if re.search(rf"\b({pattern})\b", words) or re.fullmatch(_TOPIC_NAME_PATTERNS[topic], content_words):
            return topic
    return None


def find_group_candidates(columns: Sequence[Column], images: Sequence[str]) -> list[Column]:
    """Return the id columns in which several images share a value, the most probable patient column first."""
    candidates = [column for column in columns if _is_id_column(column) and _has_id_shared_by_images(column, images)]
    return sorted(candidates, key=lambda column: (not has_group_id_name(column), len(column.values)))


def has_group_id_name(column: Column) -> bool:
    return bool(_GROUP_ID_NAME.fullmatch(normalize_identifier(column.name)))


def has_identifier_values(column: Column) -> bool:
    keys = [key for key in map(to_key, column.values) if key not in POSSIBLE_MISSING_MARKERS]
    return len(keys) >= MIN_IDENTIFIER_COUNT and all(map(_IDENTIFIER.fullmatch, keys))


def _is_id_column(column: Column) -> bool:
    if len(column.values) < 3 or column.value_keys - POSSIBLE_MISSING_MARKERS <= BOOLEAN_WORDS:
        return False
    if has_group_id_name(column):
        return True
    if len(column.values) < MIN_IDENTIFIER_COUNT or _infer_topic_from_name(column.name):
        return False
    return normalize_identifier(column.name).split()[-1:] in (["id"], ["uid"]) or has_identifier_values(column)


def _has_id_shared_by_images(column: Column, images: Sequence[str]) -> bool:
    """Return whether distinct `images` share an id. An id repeated by the readers of one image does not count."""
    first_image_by_code: dict[int, str] = {}
    repeated_codes = [
        code
        for code in np.flatnonzero(column.value_counts > 1)
        if to_key(column.values[code]) not in POSSIBLE_MISSING_MARKERS
    ]
    for row in np.flatnonzero(np.isin(column.codes, repeated_codes)).tolist():
        image = images[row] or f"row {row}"
        if first_image_by_code.setdefault(int(column.codes[row]), image) != image:
            return True
    return False


def find_exclusion_reason(column: Column, label: Column) -> str | None:
    """Return why an undeclared `column` is not a concept, or None if it can be one."""
    if column.name.startswith("_") or _INDEX_NAME.fullmatch(to_key(column.name)):
        return SILENT_REASON
    if not column.values:
        return EMPTY_REASON
    if _duplicates_label(column, label):
        return "repeats the label"
    keys = [to_key(value) for value in column.values]
    if set(keys) - MISSING_OR_ERROR_MARKERS <= BOOLEAN_WORDS | CHECK_MARKS:
        return None
    if _METADATA_NAME.fullmatch(to_key(column.name)) or all(map(_DATE.fullmatch, keys)):
        return "looks like an id, a date, a note or a measurement"
    if has_group_id_name(column) or has_identifier_values(column):
        return "looks like an id"
    if is_numeric(column):
        return None if _spans_standard_scale(column) else MEASUREMENT_REASON
    if _is_free_text(keys, int(column.is_filled.sum())) and not detect_multi_value_findings(column.values):
        return "looks like an id or free text"
    if len(keys) == 1:
        return "has only one value"
    return None


def is_numeric(column: Column) -> bool:
    """Return whether `column` holds quantities. A column of at most MAX_GRADES distinct integers is categorical."""
    keys = [key for key in map(to_key, column.values) if key not in MISSING_OR_ERROR_MARKERS]
    if len(keys) > MAX_GRADES and find_common_unit(keys):
        return True
    numbers = [key for key in keys if _NUMBER_WITH_UNIT.fullmatch(key)]
    is_mostly_numeric = len(numbers) > 0.8 * len(keys)  # a few values may be text, such as "too small"
    may_be_grades = len(numbers) <= MAX_GRADES and all(number.lstrip("+-").isdigit() for number in numbers)
    return is_mostly_numeric and not may_be_grades


def infer_scale(column: Column) -> tuple[float, float]:
    """Return the first of STANDARD_SCALES that contains the column's numbers, or else their integer bounds."""
    numbers = _parse_numeric_values(column)
    minimum = min(numbers, default=0)
    maximum = max(numbers, default=0)
    for low, high in STANDARD_SCALES:
        if low <= minimum and maximum <= high:
            return low, high
    return float(math.floor(minimum)), float(math.floor(maximum) + 1 if minimum == maximum else math.ceil(maximum))


def _parse_numeric_values(column: Column) -> list[float]:
    numbers = (parse_number(value) for value in column.values if to_key(value) not in POSSIBLE_MISSING_MARKERS)
    return [number for number in numbers if number is not None]


def _spans_standard_scale(column: Column) -> bool:
    """Return whether the numbers span the fraction or the rating scale, which a physical measurement rarely does."""
    numbers = _parse_numeric_values(column)
    if not numbers or _MEASUREMENT_NAME.search(normalize_identifier(column.name)):
        return False
    scale = infer_scale(column)
    relative_range = (max(numbers) - min(numbers)) / (scale[1] - scale[0])
    return (scale == FRACTION_SCALE and relative_range >= 0.1) or (scale == RATING_SCALE and relative_range >= 0.75)


def _is_free_text(keys: Sequence[str], filled_row_count: int) -> bool:
    cardinality = len(keys)
    has_long_values = sum(len(key.split()) for key in keys) > 4 * cardinality  # a category name has few words
    has_high_cardinality = cardinality > 30
    # Categories repeat, except in a very short table, hence the minimum cardinalities.
    is_mostly_unique = cardinality > 5 and cardinality > filled_row_count / 2
    is_unique = cardinality > 3 and cardinality == filled_row_count
    return has_long_values or has_high_cardinality or is_mostly_unique or is_unique


def _duplicates_label(column: Column, label: Column) -> bool:
    mask = column.is_filled & label.is_filled
    if not mask.any() or len(column.values) != len(label.values):
        return False
    codes = column.codes[mask].astype(np.int64)
    labels = label.codes[mask]
    pair_count = len(np.unique(codes * len(label.values) + labels))
    is_bijection = pair_count > 1 and pair_count == len(np.unique(codes)) == len(np.unique(labels))
    # A sparsely annotated concept can match the classes by chance, so it must also have the same values.
    has_same_values = list(map(to_key, column.values)) == list(map(to_key, label.values))
    is_dense = bool(mask.sum() >= 0.9 * label.is_filled.sum())
    return is_bijection and (has_same_values or is_dense)


class MultiValueFindings(NamedTuple):
    """The findings of a column whose cells list several, such as `ulcer|crust` or `["ulcer", "crust"]`."""

    findings: tuple[str, ...]
    example_cell: str  # one that lists several findings
    is_unambiguous: bool  # the delimiter cannot be part of a name, and no finding is a substring of another


def detect_multi_value_findings(values: Sequence[str]) -> MultiValueFindings | None:
    """Return the findings that a column's distinct `values` combine, or None if each value is a single category."""
    if len(values) > MAX_COMBINATIONS:
        return None
    excluded_keys = MISSING_OR_ERROR_MARKERS | NO_FINDING_WORDS
    cells = [value for value in values if to_key(value) not in excluded_keys]
    if listed_findings := _find_listed_findings(cells):
        return listed_findings
    for delimiter in (*LIST_DELIMITERS, *AMBIGUOUS_DELIMITERS):
        if not any(delimiter in cell for cell in cells):
            continue
        items_by_cell = {cell: [item.strip() for item in cell.split(delimiter) if item.strip()] for cell in cells}
        findings = _list_distinct_items(items_by_cell)
        if _are_finding_names(findings, delimiter) and _are_combined(list(items_by_cell.values()), delimiter):
            example_cell = next(cell for cell in cells if len(items_by_cell[cell]) > 1)
            is_unambiguous = delimiter in LIST_DELIMITERS and _are_separable(findings, items_by_cell)
            return MultiValueFindings(findings, example_cell, is_unambiguous)
    return None


def parse_list(cell: str) -> list[str] | None:
    """Return the items of a serialized list, or None for any other text.

    The items of an object are its string values, as in {"choices": ["veil"]}, or else its keys, as in {"veil": true}.
    """
    if not _SERIALIZED_LIST.fullmatch(cell):
        return None
    strings = _QUOTED_STRING.findall(cell)
    items = [text for _, text, colon in strings if not colon]
    if not items and not re.search(r"\[\s*\]", cell):
        items = [text for _, text, colon in strings if colon.endswith(":")] if strings else _split_unquoted_list(cell)
    return [item.strip() for item in items if item.strip()]


def has_several_items(cell: str) -> bool:
    return len(parse_list(cell) or ()) > 1


def _split_unquoted_list(cell: str) -> list[str]:
    return re.sub(r"^\w*.|.$", "", cell).split(",")


def _list_distinct_items(items_by_cell: dict[str, list[str]]) -> tuple[str, ...]:
    """Return one spelling of each item, sorted by key."""
    item_by_key = {to_key(item): item for items in items_by_cell.values() for item in items}
    return tuple(item_by_key[key] for key in sorted(item_by_key))


def _find_listed_findings(cells: Sequence[str]) -> MultiValueFindings | None:
    lists = {cell: items for cell in cells if (items := parse_list(cell)) is not None}
    keys = [to_key(item) for items in lists.values() for item in items]
    # A pair of numbers, such as "[0, 5]", is an interval, which is one category.
    has_findings = any(parse_number(key) is None for key in keys) or any(len(items) != 2 for items in lists.values())
    if len(lists) < min(2, len(cells)) or not keys or not has_findings:
        return None
    items_by_cell = {cell: lists.get(cell, [cell]) for cell in cells}  # some tools omit the brackets of a single item
    findings = _list_distinct_items(items_by_cell)
    if len(findings) > MAX_FINDINGS:
        return None
    example_cell = max(lists, key=lambda cell: len(lists[cell]))
    has_booleans = any(key in BOOLEAN_WORDS and not key.isdigit() for key in map(to_key, findings))  # {"a": "false"}
    return MultiValueFindings(findings, example_cell, not has_booleans and _are_separable(findings, items_by_cell))


def _are_finding_names(findings: Sequence[str], delimiter: str) -> bool:
    """Return whether `findings` are plausible names. Numbers are finding codes in "1;3", but not in "1,3" or "1-3"."""
    are_short = sum(len(to_key(finding).split()) for finding in findings) <= MAX_FINDING_WORDS * len(findings)
    has_numbers = any(parse_number(finding) is not None for finding in findings)
    return are_short and len(findings) <= MAX_FINDINGS and (delimiter in LIST_DELIMITERS or not has_numbers)


def _are_combined(item_lists: Sequence[Sequence[str]], delimiter: str) -> bool:
    """Return whether the items recur in different combinations, which shows that `delimiter` separates findings."""
    key_sets = [set(map(to_key, items)) for items in item_lists]
    combinations = [keys for keys in key_sets if len(keys) > 1]
    if delimiter == "|":
        return bool(combinations)
    if delimiter in LIST_DELIMITERS:  # "H&E" is one name, so some finding must recur in another cell
        cells = [delimiter.join(items) for items in item_lists]
        return any(
            sum(classify_mention(cell, [finding]) == "asserted" for cell in cells) > 1
            for finding in set().union(*combinations)
        )
    singleton_keys = {key for keys in key_sets if len(keys) == 1 for key in keys}
    has_permutations = len({frozenset(keys) for keys in combinations}) < len(combinations)
    min_combinations = 3 if delimiter == " " else 1  # "dark brown" is one name, even if "dark" and "brown" also occur
    return has_permutations or sum(keys <= singleton_keys for keys in combinations) >= min_combinations


def _are_separable(findings: Sequence[str], items_by_cell: dict[str, list[str]]) -> bool:
    """Return whether a codebook's `contains` would match each finding in exactly the cells that list it."""
    return not any(WILDCARD in finding for finding in findings) and all(
        classify_mention(cell, [finding])
        in (("asserted",) if to_key(finding) in map(to_key, items) else ("negated", None))
        for cell, items in items_by_cell.items()
        for finding in findings
    )
