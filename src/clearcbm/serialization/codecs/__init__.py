"""Conversion between a model and its stored form, JSON with named arrays. docs/model-format.md describes it.

The string keys in this package, and those of `Head.to_state`, are the current file format.
The classes' field names are not, and can change freely.
"""

from typing import Any, TypeAlias

Node: TypeAlias = dict[str, Any]  # a JSON object whose leaves may be arrays
