"""Matching cell text against a codebook: value recodings, and mentions of a finding with English negation cues."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal, NamedTuple

from clearcbm.data.text import POSSIBLE_MISSING_MARKERS, to_key

Mention = Literal["asserted", "negated", "ambiguous"]

WILDCARD = "*"
MAX_NOUN_WORDS = 2  # between a finding and a negation that follows it: "spiculated [margin] not seen"

_SENTENCE_END = re.compile(r"""[|;&]|\.(?!\d)|['"],? ?['"]|\b(?:but|however|although|except)\b""")
_CLAUSE_END = re.compile(r"[,()]| [-–] |\bwith\b")
_NEGATION = re.compile(
    r"\b(?:not?|\w+n't|without|w/o|neither|nor|never|absent|(?:absence|lack|free|instead) of|neg(?:ative)? for"
    r"|lack(?:s|ing)|rather than)\b"
)
_HEDGE = re.compile(
    r"\?|\b(?:possibl[ey]|probabl[ey]|perhaps|maybe|may|questionabl[ey]|equivocal|uncertain|doubtful|unlikely"
    r"|suspected|suspicious for|suggestive of|vs|versus|r/o|rule out|cannot|can't|previously|resolved)\b"
)
# The words that may separate a negation from its finding: "no evidence of any X", "no veil or X".
_NEGATED_PREFIX = re.compile(
    r"(?:.*\bn?or\b)?(?:[\s:_-]|\b(?:an?|the|any|of|for|evidence|signs?|definite|obvious|clear|visible|significant)\b)*"
)
_NEGATED_SUFFIX = re.compile(
    r"""(?P<words>(?: \w[\w-]*){0,8}?)[\s:=,("'–-]{1,5}(?:(?:is|are|was|were) )?"""
    r"(?:no|not|none|nil|absent|negative|neg|-ve|(?<=\()-|false|unchecked|excluded|ruled out"
    r"|(?:(?<=[:=] )|(?<=[:=]))(?:0(?:\.0+)?|n)"
    r"|(?:not|no longer) (?:seen|present|identified|visible|visuali[sz]ed|detected|observed|found|evident|noted))"
    r"""\s*(?:$|[,)}\]"'])"""
)


class RecodingTarget(NamedTuple):
    """A class or a concept value, and the patterns of the raw values that map to it."""

    name: str
    patterns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Recoding:
    """An ordered mapping from raw values to targets, in which the first match has priority.

    A target also matches its own name, unless that name is listed as a pattern.
    """

    targets: tuple[RecodingTarget, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.targets)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(target.name for target in self.targets)

    @property
    def has_patterns(self) -> bool:
        return bool(self._pattern_keys)

    def has_literal(self, raw_value: str) -> bool:
        """Return whether `raw_value` equals a pattern or a target's name, without wildcard expansion."""
        key = to_key(raw_value)
        return key in self._pattern_keys or key in self._names_by_key

    def find_target_by_name(self, raw_value: str) -> str | None:
        return self._names_by_key.get(to_key(raw_value))

    def match_target(self, raw_value: str) -> str | None:
        """Return the name of the first target that matches `raw_value`, or None."""
        key = to_key(raw_value)
        matching_name = None if key in self._pattern_keys else self.find_target_by_name(raw_value)
        for target in self.targets:
            if target.name == matching_name or any(matches_pattern(key, pattern) for pattern in target.patterns):
                return target.name
        return None

    def is_negated_match(self, raw_value: str) -> bool:
        """Return whether `raw_value` negates the wildcard pattern that it matches, as "no veil" does "*veil*"."""
        if self.has_literal(raw_value):
            return False
        patterns = (pattern for target in self.targets for pattern in target.patterns)
        pattern = next((pattern for pattern in patterns if matches_pattern(to_key(raw_value), pattern)), WILDCARD)
        return bool(pattern.strip("* ")) and classify_mention(raw_value, [pattern]) == "negated"

    def expand_catch_all(self, raw_values: Sequence[str]) -> "Recoding":
        """Return a copy in which the pattern `*` is replaced by those of `raw_values` that it matches."""
        targets = []
        for name, patterns in self.targets:
            if WILDCARD in patterns:
                matches = [raw for raw in raw_values if self.match_target(raw) == name and not self.has_literal(raw)]
                patterns = (*(pattern for pattern in patterns if pattern != WILDCARD), *matches)
            targets.append(RecodingTarget(name, patterns))
        return Recoding(tuple(targets))

    @cached_property
    def _pattern_keys(self) -> frozenset[str]:
        return frozenset(to_key(pattern) for target in self.targets for pattern in target.patterns)

    @cached_property
    def _names_by_key(self) -> dict[str, str]:
        return {to_key(name): name for name in self.names}


def matches_pattern(value_key: str, pattern: str) -> bool:
    """Match `value_key` against a glob in which only `*` is special: `?` and `[` are literals."""
    return fnmatchcase(value_key, re.sub(r"[?\[]", r"[\g<0>]", to_key(pattern)))


def classify_mention(cell: str, findings: Sequence[str]) -> Mention | None:
    """Classify how `cell` mentions any of `findings`, or return None if it mentions none.

    Only whole words match, so "regular" does not match "irregular". In a finding, `*` matches any word characters.
    """
    text = to_key(cell)
    mentions = set()
    for finding in findings:
        pattern = r"\w*".join(map(re.escape, re.split(r"\*+", to_key(finding))))
        for match in re.finditer(rf"(?<!\w){pattern}(?!\w)", text):
            before = _SENTENCE_END.split(text[: match.start()])[-1]
            after = _SENTENCE_END.split(text[match.end() :])[0]
            mentions.add(_classify_context(before, after))
    precedence: tuple[Mention, ...] = ("asserted", "ambiguous", "negated")
    return next((mention for mention in precedence if mention in mentions), None)


def _classify_context(before: str, after: str) -> Mention:
    """Classify a mention from the text `before` and `after` it in the same sentence."""
    clause_before = _CLAUSE_END.split(before)[-1]
    clause_after = _CLAUSE_END.split(after)[0]
    if _HEDGE.search(f"{clause_before} {clause_after}") or _HEDGE.match(after.lstrip(" (,-")):
        return "ambiguous"
    if re.search(r"\bnon[ -]$", before):
        return "negated"
    *text_before_negation, prefix = _NEGATION.split(clause_before)
    if text_before_negation:
        return "negated" if _NEGATED_PREFIX.fullmatch(prefix) else "ambiguous"
    if suffix := _NEGATED_SUFFIX.match(after):
        words = suffix["words"].split()
        return "negated" if len(words) <= MAX_NOUN_WORDS and not {"and", "with"} & set(words) else "ambiguous"
    _, colon, field_value = clause_after.partition(":")
    if re.search(r"\b(?:not|absent)\b", clause_after) or (colon and field_value.strip() in POSSIBLE_MISSING_MARKERS):
        return "ambiguous"
    return _classify_enumeration(before, after)


def _classify_enumeration(before: str, after: str) -> Mention:
    """Classify a mention whose own clause has no negation.

    An earlier negation's scope includes all of "no veil, dots or streaks", but ends at the comma of "no veil, dots".
    """
    *text_before_negation, items = _NEGATION.split(before)
    if not text_before_negation or re.search(r"[()]| [-–] ", items):
        return "asserted"
    if re.search(r"\bn?or\b", items + after):
        return "negated"
    return "ambiguous" if re.search(r"\b(?:of|and|with)\b", items) else "asserted"
