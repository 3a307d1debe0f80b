"""The codebook, which declares the meaning of a table's columns, and the reading and formatting of TOML."""

import json
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

from clearcbm.data.column_values import COLUMN_VALUE_KEYS
from clearcbm.data.recoding import Recoding
from clearcbm.data.schema import Concept
from clearcbm.data.text import BOOLEAN_WORDS, escape_surrogates, to_key
from clearcbm.utils.errors import InputError

MAX_TOML_BYTES = 10 << 20
FIT_OPTION_KEYS = ("window", "crop_mm", "residual")


@dataclass(frozen=True)
class ConceptSpec:
    """One `[concepts.NAME]` table.

    At most one of `values`, `contains` and `range` is set. If none is, the concept's type is inferred from its cells.
    """

    name: str
    column: str
    values: Recoding = field(default_factory=Recoding)
    contains: tuple[str, ...] = ()
    range: tuple[float, float] | None = None
    unknown: tuple[str, ...] = ()  # missing-value markers of this concept only
    about: str = ""
    unit: str = ""  # of `range`. Cells that have a unit are converted to it

    @property
    def is_derived(self) -> bool:
        """Whether its column has another name."""
        return to_key(self.name) != to_key(self.column)

    @property
    def concept(self) -> Concept | None:
        """The declared concept, or None if its type must be inferred."""
        is_boolean = bool(self.values) and set(map(to_key, self.values.names)) <= BOOLEAN_WORDS
        if self.contains or self.range or is_boolean:
            return Concept(self.name, range=self.range, description=self.about)
        if self.values:
            return Concept(self.name, self.values.names, description=self.about)
        return None


@dataclass(frozen=True)
class Codebook:
    """The keys of a codebook, or the options of the same names. None denotes an omitted key."""

    image: str | None = None  # a column name or a template
    label: tuple[str, ...] | None = None  # one column, or one indicator column per class
    task: str | None = None
    order: tuple[str, ...] | None = None  # of an ordinal label's grades, from the lowest
    split: str | None = None
    group: str | None = None
    case: str | None = None
    region: str | None = None  # a column name or a template
    window: str | tuple[float, float] | None = None
    crop_mm: float | None = None
    residual: bool | None = None
    given: tuple[str, ...] | None = None  # the covariate columns
    ignore: tuple[str, ...] | None = None
    unknown: tuple[str, ...] | None = None
    blank_absent: tuple[str, ...] | None = None
    blank_unknown: tuple[str, ...] | None = None
    accept: tuple[str, ...] | None = None
    unannotated: tuple[str, ...] | None = None
    fill_down: tuple[str, ...] | None = None
    classes: Recoding | None = None
    labels: tuple[ConceptSpec, ...] | None = None  # the `[labels.NAME]` tables of a multilabel task
    concepts: tuple[ConceptSpec, ...] | None = None

    @property
    def fit_options(self) -> dict[str, Any]:
        """The keys that are options of a fit rather than of the table, if they have a value."""
        return {name: value for name in FIT_OPTION_KEYS if (value := getattr(self, name)) is not None}

    def merge_over(self, defaults: "Codebook") -> "Codebook":
        """Return this codebook, with its omitted keys taken from `defaults`.

        Column-specific items are appended to those of `defaults`, so that a new item does not discard earlier ones.
        """
        overrides = {name: value for name, value in vars(self).items() if value is not None}
        for name in COLUMN_VALUE_KEYS:
            items = overrides.get(name)
            if items and (name != "unknown" or all("=" in item for item in items)):
                overrides[name] = tuple(dict.fromkeys([*(getattr(defaults, name) or ()), *items]))
        return replace(defaults, **overrides)


CodebookSource: TypeAlias = str | Path | Mapping[str, object] | Codebook  # a TOML file, its dict, or the parsed form


def read_codebook(source: CodebookSource | None) -> Codebook:
    """Read and validate a codebook. None gives an empty codebook."""
    if source is None:
        return Codebook()
    if isinstance(source, Codebook):
        return source
    if not isinstance(source, str | Path | Mapping):
        raise InputError(f"codebook must be the path of a TOML file or a dict, not a {type(source).__name__}")
    from clearcbm.data.toml_schemas import validate_codebook  # pydantic is slow to import

    if isinstance(source, Mapping):
        return validate_codebook(source, "the codebook")
    content = read_toml(
        Path(source),
        "codebook",
        missing_hint="`clearcbm check TABLE --write-codebook F.toml` drafts one",
        syntax_hint="Use straight quotes for strings, [brackets] for lists and forward slashes in paths, "
        "and do not repeat a key",
    )
    return validate_codebook(content, str(source))


def read_toml(path: Path, file_kind: str, missing_hint: str, syntax_hint: str) -> dict[str, object]:
    """Parse a TOML file. The error messages call it a `file_kind`, and end with the applicable hint."""
    if not path.is_file():
        raise InputError(f"the {file_kind} {path} is missing: {missing_hint}")
    if path.stat().st_size > MAX_TOML_BYTES:
        raise InputError(f"{path} is too large to be a {file_kind} (over {MAX_TOML_BYTES >> 20} MiB): check the path")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise InputError(f"{path} is not in the UTF-8 encoding: save it again as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. {syntax_hint}") from None


def format_toml_string(text: str) -> str:
    """Format `text` as a TOML basic string. JSON's escapes are valid TOML, but JSON does not escape DEL."""
    return json.dumps(escape_surrogates(text), ensure_ascii=False).replace("\x7f", r"\u007f")


def format_toml_key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else format_toml_string(name)
