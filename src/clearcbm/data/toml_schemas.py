"""The pydantic schemas of the codebook and the checklist file. Import this module lazily: pydantic is slow to import.

Each error message has the form "SOURCE: DOTTED.KEY PROBLEM", so a validator's message is a predicate of its key.
"""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictStr,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from clearcbm.data.codebook import Codebook, ConceptSpec, format_toml_key
from clearcbm.data.column_mapping import encode_templates
from clearcbm.data.column_values import COLUMN_VALUE_KEYS
from clearcbm.data.numeric_values import normalize_unit
from clearcbm.data.recoding import Recoding, RecodingTarget
from clearcbm.data.text import BOOLEAN_WORDS, escape_surrogates, normalize_text, parse_number, to_key
from clearcbm.data.volumes.settings import MAX_CROP_MM, MIN_CROP_MM, WINDOW_NAMES, normalize_window
from clearcbm.utils.errors import InputError, format_list

MAX_REPORTED_ERRORS = 10
MAX_RANGE_BOUND = 1e15
MAX_SUPPLIED_POINTS = 1000
EXAMPLE_ITEM = '"streaks=irregular" = 2'
_RANGE_PROBLEM = "must be two numbers, the lower first, such as [1, 5]"
_PROBLEMS_BY_ERROR_TYPE = {
    "string_type": "must be text in quotes",
    "too_short": "is empty: set a value, or delete it",
}


def _replace_error_message(message: str) -> WrapValidator:
    """Return a validator that replaces any error of the annotated type with `message`."""

    def validate_value(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(message) from None

    return WrapValidator(validate_value)


def _require_table(value: object, example: str) -> Mapping[Any, object]:
    if not isinstance(value, Mapping):
        raise ValueError(f"must be a table, such as {example}")
    return value


def _require_unique_names(names: Iterable[object]) -> None:
    seen_keys = set()
    for name in names:
        key = to_key(name)
        if not key:
            raise ValueError("has an empty name: set or delete it")
        if key in seen_keys:
            raise ValueError(f"has {name!r} twice, since names are case-insensitive: delete the duplicate")
        seen_keys.add(key)


def _convert_scalar(value: object) -> object:
    """Convert a number or a boolean to the text that a cell would hold."""
    return str(value) if isinstance(value, int | float) else value


def _strip_text(text: str) -> str:
    if not to_key(text):
        raise ValueError("contains an empty string: set a value, or delete it")
    return text.strip()


def _reject_escape_sequences(text: str) -> str:
    if re.search(r"[\b\t\f\r]", text):
        raise ValueError("contains a backslash, which TOML reads as an escape: write paths with forward slashes")
    return text


def _convert_to_list(value: object) -> list[object]:
    """Treat a scalar as a list of one item."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | int | float) for item in items):
        raise ValueError(f'must be a list, such as ["a", "b"], not {value!r:.60}. A name with a dot needs quotes')
    return items


def _encode_column_names(value: object) -> object:
    is_list = isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value)
    return encode_templates([item.strip() for item in cast(list[str], value)]) if is_list else value


def _check_range_order(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError(_RANGE_PROBLEM)
    return bounds


Text = Annotated[StrictStr, BeforeValidator(_convert_scalar), AfterValidator(_strip_text)]
TextList = Annotated[list[Text], BeforeValidator(_convert_to_list)]
NonEmptyTextList = Annotated[list[Text], Field(min_length=1), BeforeValidator(_convert_to_list)]
ColumnName = Annotated[
    StrictStr,
    _replace_error_message("must be one column name, in quotes"),
    AfterValidator(_reject_escape_sequences),
    AfterValidator(_strip_text),
]
ColumnNames = Annotated[ColumnName, BeforeValidator(_encode_column_names)]  # one, or one for each view
RangeBound = Annotated[float, Field(strict=True, gt=-MAX_RANGE_BOUND, lt=MAX_RANGE_BOUND)]
Range = Annotated[
    tuple[RangeBound, RangeBound], _replace_error_message(_RANGE_PROBLEM), AfterValidator(_check_range_order)
]
WindowValue = Annotated[
    Any,
    AfterValidator(normalize_window),
    _replace_error_message(f"must be [LOW, HIGH], or one of {', '.join(WINDOW_NAMES)}"),
]
CropLength = Annotated[float, Field(strict=True, ge=MIN_CROP_MM, le=MAX_CROP_MM)]
_NAME_LIST = TypeAdapter(NonEmptyTextList)


def _normalize_named_table(value: object, default: object, example: str) -> dict[str, object]:
    """Return a table with unique string keys. A list of names is shorthand for a table of `default` values."""
    if isinstance(value, list | tuple):
        items = [(name, default) for name in _NAME_LIST.validate_python(value)]
    else:
        items = [(str(name), item) for name, item in _require_table(value, example).items()]
    _require_unique_names(name for name, _ in items)
    return dict(items)


def _normalize_recoding(value: object) -> dict[str, object]:
    return _normalize_named_table(value, [], '{ yes = ["P"], no = ["A"] }, or a list of values')


RecodingTable = Annotated[dict[str, TextList], BeforeValidator(_normalize_recoding)]
NonEmptyRecodingTable = Annotated[dict[str, TextList], Field(min_length=1), BeforeValidator(_normalize_recoding)]


class _ConceptTable(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)
    exclusive_keys: ClassVar = ("values", "contains", "range")

    column: ColumnName | None = None
    values: NonEmptyRecodingTable | None = None
    contains: NonEmptyTextList | None = None
    range: Range | None = None
    unit: Text | None = None
    unknown: TextList = []
    about: StrictStr = ""

    @model_validator(mode="before")
    @classmethod
    def _require_mapping(cls, value: object) -> object:
        return dict(_require_table(value, "[concepts.NAME], with its keys on the lines below"))

    @model_validator(mode="after")
    def _check_key_combination(self) -> Self:
        present_keys = [key for key in self.exclusive_keys if getattr(self, key)]
        if len(present_keys) > 1:
            raise ValueError(
                f"has both {present_keys[0]} and {present_keys[1]}, which are mutually exclusive: delete one"
            )
        if self.unit and not self.range:
            raise ValueError("has `unit`, which is the unit of `range`: add `range`, or delete `unit`")
        return self

    def to_spec(self, name: str) -> ConceptSpec:
        return ConceptSpec(
            name=normalize_text(name),
            column=self.column or name,
            values=_build_recoding(self.values or {}),
            contains=tuple(self.contains or ()),
            range=self.range,
            unknown=tuple(self.unknown),
            about=" ".join(escape_surrogates(self.about).split()),
            unit=normalize_unit(self.unit or ""),
        )


class _LabelTable(_ConceptTable):
    @model_validator(mode="after")
    def _require_yes_or_no(self) -> Self:
        if self.range or not set(map(to_key, self.values or ())) <= BOOLEAN_WORDS:
            raise ValueError('must be yes or no, as in values = { yes = ["surgical"], no = ["conservative"] }')
        return self


class _CodebookFile(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    image: ColumnNames | None = None
    label: NonEmptyTextList | None = None
    task: Text | None = None
    order: NonEmptyTextList | None = None
    split: ColumnName | None = None
    group: ColumnName | None = None
    case: ColumnName | None = None
    region: ColumnNames | None = None
    window: WindowValue | None = None
    crop_mm: CropLength | None = None
    residual: StrictBool | None = None
    given: TextList | None = None
    ignore: TextList | None = None
    unknown: TextList | None = None
    blank_absent: TextList | None = None
    blank_unknown: TextList | None = None
    accept: TextList | None = None
    unannotated: TextList | None = None
    fill_down: TextList | None = None
    classes: RecodingTable | None = None
    labels: dict[str, _LabelTable] | None = None
    concepts: dict[str, _ConceptTable] | None = None

    @field_validator("classes", mode="before")
    @classmethod
    def _reject_misplaced_keys(cls, value: object) -> object:
        """Detect a top-level key below the [classes] heading. Some keys are also plausible class names."""
        for name in value if isinstance(value, Mapping) else ():
            if name in cls.model_fields and name not in (*COLUMN_VALUE_KEYS, "residual"):
                raise ValueError(f"has the top-level key {name}: move it above [classes], or capitalize it if a class")
        return value

    @field_validator("labels", "concepts", mode="before")
    @classmethod
    def _normalize_named_tables(cls, value: object, info: ValidationInfo) -> object:
        example = f"[{info.field_name}.streaks]"
        if isinstance(value, list | tuple) and not all(isinstance(item, str) for item in value):
            raise ValueError(f"must be a list of names, or a table such as {example}")
        return None if value is None else _normalize_named_table(value, {}, example)

    def to_codebook(self) -> Codebook:
        keys: dict[str, Any] = {name: tuple(value) if isinstance(value, list) else value for name, value in self}
        keys["classes"] = None if self.classes is None else _build_recoding(self.classes)
        for key in ("labels", "concepts"):
            keys[key] = tuple(table.to_spec(name) for name, table in (keys[key] or {}).items()) or None
        return Codebook(**keys)


def _build_recoding(table: Mapping[str, list[str]]) -> Recoding:
    return Recoding(tuple(RecodingTarget(normalize_text(name), tuple(patterns)) for name, patterns in table.items()))


def _parse_points(value: object) -> int:
    if isinstance(value, Mapping):  # TOML reads an unquoted name that contains a dot as a nested table
        raise ValueError(f"must be one name in quotes, as in {EXAMPLE_ITEM}")
    number = parse_number(value) if isinstance(value, int | float | str) else None
    if number is None or not number.is_integer():
        hint = "" if number is None else ". Multiply all the points and the threshold by a factor that makes them whole"
        raise ValueError(f"must be an integer such as 2 or -1, not {value!r:.40}{hint}")
    if abs(number) > MAX_SUPPLIED_POINTS:
        raise ValueError(f"must lie between -{MAX_SUPPLIED_POINTS} and {MAX_SUPPLIED_POINTS}, not {value}")
    return int(number)


Points = Annotated[int, BeforeValidator(_parse_points)]


class ChecklistFile(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    threshold: Points | None = None
    points: dict[str, Points]

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, content: Mapping[str, object]) -> object:
        """Match the top-level keys case-insensitively."""
        _require_unique_names(content)
        table = {to_key(name) if to_key(name) in cls.model_fields else name: value for name, value in content.items()}
        if not isinstance(table.get("points"), Mapping):
            raise ValueError(f"needs one [points] line, with items under it such as {EXAMPLE_ITEM}")
        return table


_Model = TypeVar("_Model", bound=BaseModel)


def validate_codebook(content: Mapping[str, object], source_name: str) -> Codebook:
    return _validate_content(_CodebookFile, content, source_name).to_codebook()


def validate_checklist(content: Mapping[str, object], source_name: str) -> ChecklistFile:
    return _validate_content(ChecklistFile, content, source_name)


def _validate_content(schema: type[_Model], content: Mapping[str, object], source_name: str) -> _Model:
    """Validate `content`, or raise an InputError that has one line per invalid key."""
    try:
        return schema.model_validate(dict(content))
    except ValidationError as error:
        lines = [f"{source_name}: {_format_error(schema, details)}" for details in error.errors()]
        raise InputError("\n".join(list(dict.fromkeys(lines))[:MAX_REPORTED_ERRORS])) from None


def _format_error(schema: type[BaseModel], details: ErrorDetails) -> str:
    is_unknown_key = details["type"] in ("extra_forbidden", "invalid_key")
    path = [str(part) for part in details["loc"] if isinstance(part, str) or is_unknown_key]  # without list indices
    if is_unknown_key:
        problem = _describe_unknown_key(schema, path)
    elif details["type"] == "value_error":
        problem = str(details["ctx"]["error"])
    else:
        problem = _PROBLEMS_BY_ERROR_TYPE.get(details["type"], f"is invalid: {details['msg']}")
    return f"{'.'.join(map(format_toml_key, path)) or 'the top level'} {problem}"


def _describe_unknown_key(schema: type[BaseModel], path: list[str]) -> str:
    if schema is ChecklistFile:
        return "is out of place: a checklist has `threshold`, and then its items under [points]"
    if path[-1] in schema.model_fields:
        return "is a top-level key: move it above the first [heading]"
    valid_keys = list((_ConceptTable if len(path) > 1 else schema).model_fields)
    similar_keys = difflib.get_close_matches(path[-1].lower(), valid_keys, n=1)
    if similar_keys:
        return f"is not a key of a codebook. Did you mean {similar_keys[0]}?"
    return f"is not a key of a codebook. The valid keys are {format_list(valid_keys, len(valid_keys))}"
