"""Reading a checklist file: a threshold, and integer points per item. docs/checklists.md describes the format."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from clearcbm.data.codebook import read_toml
from clearcbm.data.covariates import Covariate
from clearcbm.data.schema import Concept, ConceptSchema
from clearcbm.data.text import FALSE_WORDS, TRUE_WORDS, parse_number, to_key
from clearcbm.utils.errors import InputError, format_list, format_option

_GREATER_THAN = re.compile(r"(?P<name>.+?)(?: over | above |>)(?P<cutoff>[^ =]+)")
_AT_MOST = re.compile(r"(?P<name>.+?)(?:(?:<=|≤)(?P<cutoff>\S+)| (?P<prose_cutoff>\S+) or under)")
_UNSUPPORTED_COMPARISON = re.compile(r">=|≥|<|\b(or over|and over|or more|under|below|at least)\b")


class ItemCondition(NamedTuple):
    """What an item tests: a concept score, or whether a covariate equals a category or exceeds a cutoff."""

    score_index: int | None
    covariate_index: int | None = None
    value: float = 0  # the category code or the cutoff
    is_affirmed: bool = True


class ChecklistSpec(NamedTuple):
    points: dict[ItemCondition, int]
    threshold: int | None


class ItemResolver:
    """Resolves item names to conditions: by exact match, or else ignoring case, underscores and spacing."""

    def __init__(self, schema: ConceptSchema, covariates: Sequence[Covariate]) -> None:
        self.schema = schema
        self.covariates = covariates
        self._condition_by_name: dict[str, ItemCondition] = {}
        self._conditions_by_key: dict[str, set[ItemCondition]] = {}
        for name, condition in self._iter_item_names():
            self._condition_by_name.setdefault(name, condition)
            self._conditions_by_key.setdefault(_to_item_key(name), set()).add(condition)

    def resolve_item(self, name: str) -> ItemCondition:
        if name in self._condition_by_name:
            return self._condition_by_name[name]
        matches = self._conditions_by_key.get(_to_item_key(name), set())
        if len(matches) > 1:
            raise InputError(f"{name!r} matches several items: use its exact spelling in the table")
        condition = next(iter(matches), None) or self._parse_comparison(name)
        if condition is None:
            raise InputError(f"unknown item {name!r}: {self._suggest_item_names(name)}")
        return condition

    def _iter_item_names(self) -> Iterator[tuple[str, ItemCondition]]:
        """Yield every accepted item name. The score names come first, so that they have priority."""
        yield from ((name, ItemCondition(index)) for index, name in enumerate(self.schema.score_names))
        for concept, offset in zip(self.schema.concepts, self.schema.score_offsets.tolist(), strict=True):
            yield from _iter_concept_items(concept, offset)
        for index, covariate in enumerate(self.covariates):
            for name in dict.fromkeys((covariate.name, covariate.column)):
                if covariate.kind == "yes/no":
                    yield from _iter_boolean_items(name, ItemCondition(None, index, 1))
                elif covariate.kind == "category":
                    for code, category in enumerate(covariate.categories):
                        yield from _iter_category_items(name, category, ItemCondition(None, index, code))

    def _parse_comparison(self, name: str) -> ItemCondition | None:
        """Parse a comparison of a numeric covariate with a cutoff, such as "age over 60"."""
        text = re.sub(r" ?(<=|≤|>) ?", r"\1", to_key(name).replace("_", " ").strip())
        for pattern, is_affirmed in ((_GREATER_THAN, True), (_AT_MOST, False)):
            match = pattern.fullmatch(text)
            cutoff = match and parse_number(match["cutoff"] or match["prose_cutoff"])
            if match is None or cutoff is None:
                continue
            for index, covariate in enumerate(self.covariates):
                if covariate.kind == "number" and _to_item_key(covariate.name) == _to_item_key(match["name"]):
                    return ItemCondition(None, index, cutoff, is_affirmed)
        return None

    def _suggest_item_names(self, name: str) -> str:
        key = _to_item_key(name)
        for covariate in self.covariates:
            if key.startswith(_to_item_key(covariate.name)) and covariate.kind == "number":
                examples = f'"{covariate.name} over 60" or "{covariate.name} 60 or under"'
                hint = " For 60 or more in whole numbers, write over 59." if _UNSUPPORTED_COMPARISON.search(key) else ""
                return f"{covariate.name} is a number, so write it as in {examples}.{hint}"
        items_by_variable = {
            covariate.name: [f"{covariate.name}={category}" for category in covariate.categories]
            for covariate in self.covariates
        }
        items_by_variable |= {concept.name: list(concept.score_names) for concept in self.schema.concepts}
        for variable, items in items_by_variable.items():
            if key.partition("=")[0] == _to_item_key(variable):
                return f"for {variable}, write {format_list(map(repr, items), 12)}"
        all_items = [item for items in items_by_variable.values() for item in items]
        similar = difflib.get_close_matches(name, all_items, 1, 0.75)
        suggestion = f"did you mean {similar[0]!r}?" if similar else f"choose from {format_list(all_items, 20)}."
        return f"{suggestion} A covariate such as age must also be listed in {format_option('given')}"


def read_checklist(path: str | Path, schema: ConceptSchema, covariates: Sequence[Covariate]) -> ChecklistSpec:
    """Read and validate a checklist file, and resolve its item names against `schema` and `covariates`."""
    from clearcbm.data.toml_schemas import EXAMPLE_ITEM, validate_checklist  # pydantic is slow to import

    content = read_toml(
        Path(path),
        "checklist",
        missing_hint="`clearcbm rules MODEL --checklist F.toml` exports a learned one",
        syntax_hint=f"Put each item in straight quotes, as in {EXAMPLE_ITEM}, and do not repeat an item",
    )
    checklist_file = validate_checklist(content, str(path))
    try:
        checklist = _resolve_items(checklist_file.points, checklist_file.threshold, ItemResolver(schema, covariates))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not checklist.points:
        raise InputError(f"{path}: no item has nonzero points: add an item under [points], such as {EXAMPLE_ITEM}")
    return checklist


def _resolve_items(points_by_name: Mapping[str, int], threshold: int | None, resolver: ItemResolver) -> ChecklistSpec:
    points_by_condition: dict[ItemCondition, int] = {}
    for name, points in points_by_name.items():
        # TOML assigns a `threshold` at the end of the file to the [points] table.
        if to_key(name) == "threshold" and resolver.schema.find_index(name) is None:
            if threshold is not None:
                raise InputError(f"`threshold` is defined twice, as {threshold} and {points}: delete one")
            threshold = points
            continue
        condition = resolver.resolve_item(name)
        if condition in points_by_condition:
            raise InputError(f"{name!r} duplicates an earlier item in [points]: delete one")
        points_by_condition[condition] = points
    return ChecklistSpec({condition: points for condition, points in points_by_condition.items() if points}, threshold)


def _iter_concept_items(concept: Concept, score_offset: int) -> Iterator[tuple[str, ItemCondition]]:
    for code, category in enumerate(concept.categories):
        yield from _iter_category_items(concept.name, category, ItemCondition(score_offset + code))
    if concept.is_boolean:
        yield from _iter_boolean_items(concept.name, ItemCondition(score_offset))
    elif concept.range:
        yield f"{concept.name}=high", ItemCondition(score_offset)
        yield f"{concept.name}=low", ItemCondition(score_offset, is_affirmed=False)


def _iter_category_items(name: str, category: str, condition: ItemCondition) -> Iterator[tuple[str, ItemCondition]]:
    yield f"{name}={category}", condition
    yield f"{name} is {category}", condition
    yield f"{name}=not {category}", condition._replace(is_affirmed=False)
    yield f"{name} is not {category}", condition._replace(is_affirmed=False)


def _iter_boolean_items(name: str, condition: ItemCondition) -> Iterator[tuple[str, ItemCondition]]:
    affirmed_names = (name, *(f"{name}={word}" for word in TRUE_WORDS))
    negated_names = (f"not {name}", f"no {name}", *(f"{name}={word}" for word in FALSE_WORDS))
    yield from ((item_name, condition) for item_name in affirmed_names)
    yield from ((item_name, condition._replace(is_affirmed=False)) for item_name in negated_names)


def _to_item_key(name: str) -> str:
    """Normalize an item name, so that the form in printed rules, "pigment network: atypical", also matches."""
    text = " ".join(to_key(name).replace("::", " ").replace("_", " ").split())
    return re.sub(r" ?[=:] ?", "=", text)
