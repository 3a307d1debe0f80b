"""`InputError`, and helpers that format its messages."""

import csv
import io
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

# Process-wide rather than a context variable, so that decoding threads and request handlers see it too.
_uses_flag_syntax = False


class InputError(ValueError):
    """Invalid input. The message states the cause and the fix."""


def format_list(items: Iterable[object], max_items: int = 8) -> str:
    """Join the first `max_items` of `items` with commas, followed by the number omitted."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - max_items:,} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + suffix


def format_count(number: int, noun: str) -> str:
    """Format `number` with the singular or plural of `noun`: '1 row', '2 rows', '3 classes'."""
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


@contextmanager
def use_flag_syntax() -> Iterator[None]:
    """Make `format_option` return command-line flags, for the duration of a command."""
    global _uses_flag_syntax
    previous = _uses_flag_syntax
    _uses_flag_syntax = True
    try:
        yield
    finally:
        _uses_flag_syntax = previous


def format_option(keyword: str, value: object = None, flag: str | None = None) -> str:
    """Format an option in the syntax of the caller's interface. `flag` is its flag, if not derived from `keyword`.

    Call it when the message is built, not at import time.

    | value        | Python                 | Command line      |
    | None         | positive=              | --positive        |
    | "mel"        | positive='mel'         | --positive mel    |
    | ["a", "b c"] | ignore=['a', 'b c']    | --ignore 'a,b c'  |
    | True, False  | denoise=False          | --no-denoise      |
    """
    if isinstance(value, tuple):
        value = list(value)
    if not _uses_flag_syntax:
        return f"{keyword}=" if value is None else f"{keyword}={value!r}"
    name = flag or keyword.replace("_", "-")
    if value is None or value is True:
        return f"--{name}"
    if value is False:
        return f"--no-{name}"
    text = join_items(value) if isinstance(value, list) else str(value)
    separator = "=" if text.startswith("-") else " "
    return f"--{name}{separator}{shlex.quote(text)}"


def join_items(items: Iterable[str]) -> str:
    """Join `items` with commas. As in CSV, double quotes protect an item that contains a comma."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(items)
    return line.getvalue()


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise InputError with the command that installs the package's `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f'cannot import {module}, which requires the "{extra}" extra: run pip install ".[{extra}]" in the checkout'
        ) from error
