"""Formatting of metric values, and fixed-width text layout."""

import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from clearcbm.data.text import to_natural_sort_key

MAX_COLUMN_WIDTH = 60  # a wider cell is not truncated, and shifts the later cells of its own row only


class _PrettyPrinter(Protocol):
    def text(self, text: str) -> None: ...


class PrettyPrintMixin:
    """Makes IPython display `repr(self)`. It would otherwise display a dict subclass as a plain dict."""

    def _repr_pretty_(self, printer: _PrettyPrinter, cycle: bool) -> None:
        printer.text(repr(self))


class FormattedMetric(NamedTuple):
    title: str
    value: str
    interval: str  # empty if the metric has no confidence interval


def format_metric(name: str, value: float | None) -> str:
    """Format `value` at the precision of the metric `name`. Any metric without a rule of its own is a percentage."""
    if value is None:
        return "-"
    if "auroc" in name or name.startswith("quadratic_kappa") or name.endswith("average_precision"):
        return f"{value:.3f}"
    return f"{value:.2f}" if name in ("set_size", "mae") or name.startswith("correlation") else f"{value:.1%}"


def format_interval(metrics: Mapping[str, Any], name: str) -> str:
    """Format the confidence interval of `metrics[name]` as "LOW to HIGH", or return "" if it has none."""
    return " to ".join(format_metric(name, bound) for bound in metrics["intervals"].get(name, []))


def format_metric_with_interval(metrics: Mapping[str, Any], name: str) -> str:
    """Format `metrics[name]`, followed by its confidence interval in parentheses if it has one."""
    value = format_metric(name, metrics[name])
    interval = format_interval(metrics, name)
    return f"{value} ({interval})" if interval else value


def format_metrics(metrics: Mapping[str, Any], titles: Mapping[str, str]) -> list[FormattedMetric]:
    """Format each metric in `titles`, which maps names to titles. Absent and undefined metrics are skipped."""
    return [
        FormattedMetric(title, format_metric(name, metrics[name]), format_interval(metrics, name))
        for name, title in titles.items()
        if metrics.get(name) is not None
    ]


def sort_class_names(metrics: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Sort class `names` by the order of the grades in `metrics`, or naturally if it has none."""
    return sorted(names, key=metrics["order"].index if "order" in metrics else to_natural_sort_key)


def format_level(level: float) -> str:
    """Format a confidence or sensitivity level as a percentage without trailing zeros, such as 95% or 99.5%."""
    return f"{level * 100:g}%"


def get_display_width(text: str) -> int:
    """Return the width of `text` in terminal cells: 2 for an East Asian wide character, 0 for a combining one."""
    characters = (character for character in text if not unicodedata.combining(character))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in characters)


def pad_right(text: str, width: int) -> str:
    """Append spaces to `text` until its display width is `width`."""
    return text + " " * (width - get_display_width(text))


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lay out `rows` as indented lines. The first column is numeric and right-aligned; the others are left-aligned."""
    number_width, *text_widths = (
        max((width for width in map(get_display_width, column) if width <= MAX_COLUMN_WIDTH), default=0)
        for column in zip(*rows, strict=True)
    )
    lines = []
    for number, *texts in rows:
        cells = [pad_right(text, width) for text, width in zip(texts, text_widths, strict=True)]
        lines.append("  ".join(["", number.rjust(number_width), *cells]).rstrip())
    return lines


def format_text_table(rows: Sequence[Sequence[str]], left_aligned_columns: Sequence[int] = (0,)) -> list[str]:
    """Lay out `rows` as indented lines, with every column but `left_aligned_columns` right-aligned."""
    widths = [max(map(get_display_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            pad_right(cell, width) if index in left_aligned_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        lines.append("  ".join(["", *cells]).rstrip())
    return lines


def wrap_text(text: str, max_width: int) -> list[str]:
    """Wrap `text` into lines of at most `max_width` terminal cells, breaking at spaces where possible."""
    character_width = max(map(get_display_width, text), default=1)
    return textwrap.wrap(text, max_width // max(character_width, 1))
