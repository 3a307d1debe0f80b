"""The cells of the option `region`: mask paths and boxes, and ambiguities about the boxes' format."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from clearcbm.data.images.geometry import format_box
from clearcbm.data.images.regions import BoxCoordinates, parse_box
from clearcbm.data.tables.ambiguities import Ambiguity
from clearcbm.data.tables.column_inference import normalize_identifier
from clearcbm.data.tables.columns import RawTable
from clearcbm.data.tables.templates import (
    list_template_columns,
    render_template,
)
from clearcbm.utils.errors import InputError, format_option

# A template's prefix, and the conversion of its four numbers to left, top, right and bottom.
BOX_FORMATS: dict[str, Callable[[float, float, float, float], BoxCoordinates]] = {
    "xyxy:": lambda left, top, right, bottom: (left, top, right, bottom),
    "xywh:": lambda left, top, width, height: (left, top, left + width, top + height),
    "cxcywh:": lambda x, y, width, height: (x - width / 2, y - height / 2, x + width / 2, y + height / 2),
}
_SIZE_NAME = re.compile(r"\b(w|width|h|height|\w*xywh)\b")


def render_regions(table: RawTable, template: str) -> tuple[tuple[str, ...], Ambiguity | None]:
    """Return each row's mask path or corner box, and any ambiguity about the box format.

    The format applies to the whole column, since an individual box is often valid in several formats.
    """
    prefix = next((prefix for prefix in BOX_FORMATS if template.startswith(prefix)), "")
    template = template.removeprefix(prefix).strip()
    cells = render_template(table, template, "region")
    box_by_row = {row: box for row, box in enumerate(map(parse_box, cells)) if box and len(box) == 4}
    ambiguity = _check_box_scale(template, list(box_by_row.values()))
    if not prefix:
        return tuple(cells), ambiguity or _check_box_corners(table, template, box_by_row)
    if any(len(parse_box(cell) or ()) in (3, 6) for cell in cells):
        raise InputError(f'{prefix} applies to 2-D boxes: remove it, and give a volume\'s box as "x0 y0 z0 x1 y1 z1"')
    for row, box in box_by_row.items():
        cells[row] = format_box(BOX_FORMATS[prefix](*box))
    return tuple(cells), ambiguity


def _check_box_scale(template: str, boxes: Sequence[BoxCoordinates]) -> Ambiguity | None:
    if len(boxes) < 2 or sum(max(box) <= 1 for box in boxes) <= len(boxes) / 2:
        return None
    return Ambiguity(f"the boxes in {template!r} seem to be fractions of the image size: write them in pixels")


def _check_box_corners(table: RawTable, template: str, box_by_row: Mapping[int, BoxCoordinates]) -> Ambiguity | None:
    inverted_rows = [row for row, (left, top, right, bottom) in box_by_row.items() if right < left or bottom < top]
    if inverted_rows:
        evidence = f"in {table.format_rows(np.isin(np.arange(len(table)), inverted_rows))} they cannot be corners"
    elif box_by_row and any(_SIZE_NAME.search(normalize_identifier(name)) for name in list_template_columns(template)):
        evidence = "the column names suggest it"
    else:
        return None
    return build_box_format_ambiguity(table, template, evidence)


def build_box_format_ambiguity(table: RawTable, template: str, evidence: str) -> Ambiguity:
    full_template = f"{{{template}}}" if table.find_column(template) else template
    options = {prefix: format_option("region", prefix + full_template) for prefix in BOX_FORMATS}
    return Ambiguity(
        f"the boxes in {template!r} may give a width and a height: {evidence}. For left, top, width and height, pass "
        f"{options['xywh:']}; for the centre, width and height, {options['cxcywh:']}; for left, top, right and "
        f"bottom, {options['xyxy:']}",
        {"region": (f"xywh:{full_template}",)},
    )
