"""The options `image` and `region`: templates such as `images/{id}.jpg`, and lists of one for each fixed view."""

import csv
import re
from collections.abc import Sequence

from clearcbm.data.column_mapping import decode_templates
from clearcbm.data.column_values import split_items
from clearcbm.data.tables.columns import Column, RawTable
from clearcbm.data.text import (
    normalize_text,
    parse_number,
    to_key,
)
from clearcbm.utils.errors import InputError, format_count, format_list, format_option

MAX_VIEWS = 6  # each subset of the views is calibrated
# A template that ends in a file extension or a slash. Without one, a comma after it is part of the file name.
_COMPLETE_TEMPLATE = re.compile(r".*\{.+\}.*(\.\w+|/)")
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def parse_templates(text: str, table: RawTable) -> tuple[str, ...]:
    """Split `text` into column names and templates, at each comma that is not part of one."""
    if table.find_column(text):
        return (text,)
    if len(templates := decode_templates(text)) > 1:
        return templates
    fragments = [fragment.strip() for fragment in next(csv.reader([text], skipinitialspace=True))]
    templates = table.rejoin_names(fragments, keep_repeats=True)
    is_list = "{" not in text or all(
        table.find_column(item) or _COMPLETE_TEMPLATE.fullmatch(item) for item in templates
    )
    return templates if is_list and len(templates) > 1 else (text,)


def match_views(templates: tuple[str, ...], model_views: Sequence[str]) -> tuple[str, ...]:
    """Return the one of `templates` that supplies each of `model_views`, or "" for a view that is omitted.

    They match by name if each is one of `model_views`, and otherwise by position. Without `model_views`, they define
    the views of a new model.
    """
    keys = [to_key(template) for template in templates if template]
    if len(set(keys)) < len(keys) or not keys:
        raise InputError(f"{format_option('image', templates)} must name a different column for each view")
    if not model_views:
        if len(keys) > MAX_VIEWS:
            raise InputError(
                f"{format_option('image')} names {len(keys)} views, over the limit of {MAX_VIEWS}. For more images, "
                f"give each its own row, and pass {format_option('case')}"
            )
        return tuple(filter(None, templates))
    view_keys = list(map(to_key, model_views))
    if set(keys) <= set(view_keys):
        return tuple(view if to_key(view) in keys else "" for view in model_views)
    is_misplaced = any(
        key != view_key and key in view_keys for key, view_key in zip(map(to_key, templates), view_keys, strict=False)
    )
    if is_misplaced or len(templates) != len(model_views):
        problem = "has one at another position" if is_misplaced else f"names {format_count(len(keys), 'column')}"
        raise InputError(
            f"the model has the views {format_list(model_views)}, but {format_option('image', templates)} {problem}. "
            "Name one for each view, in that order, and leave a missing view's name empty"
        )
    return templates


def list_template_columns(template: str) -> list[str]:
    """Return the placeholders of a template such as `images/{isic_id}.jpg`, or else `template` as a column name.

    For the result of `encode_templates`, return those of each view.
    """
    return [name for item in decode_templates(template) if item for name in _PLACEHOLDER.findall(item) or [item]]


def list_possible_columns(text: str) -> list[str]:
    """List the columns that the option `image` or `region` may refer to, before the table's header is known."""
    items = decode_templates(text) if "{" in text else (text, *split_items(text))
    return list(dict.fromkeys(name for item in items for name in list_template_columns(item)))


def can_render_template(table: RawTable, template: str) -> bool:
    return table.find_column(template) is not None or all(map(table.find_column, list_template_columns(template)))


def render_template(table: RawTable, template: str, keyword: str) -> list[str]:
    """Render the `template` of the option `keyword` for each row. A row with any missing placeholder gives ""."""
    if table.find_column(template) or not _PLACEHOLDER.search(template):
        hint = f"Select one with {format_option(keyword)}, or pass a template of columns, such as 'images/{{id}}.jpg'"
        return table.require_column(template, hint).cells()
    segments = _PLACEHOLDER.split(template)  # literals at even indices, column names at odd ones
    hint = f"Correct the template {template!r}"
    columns = [_format_template_cells(table.require_column(name, hint)) for name in segments[1::2]]
    texts = []
    for cells in zip(*columns, strict=True):
        segments[1::2] = cells
        texts.append("".join(segments) if all(cells) else "")
    return texts


def _format_template_cells(column: Column) -> list[str]:
    """Return the cells with normalized numbers, since pandas writes the id 12 as 12.0 if its column has a NaN."""
    values = tuple(value if parse_number(value) is None else normalize_text(value) for value in column.values)
    return Column(column.name, values, column.codes).cells()
