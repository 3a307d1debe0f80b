"""Figures of one case: its text, its heat maps, and its contributions as in Fig. 2 of the CLPC paper."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import FigureBase

from clearcbm.reporting.case.images import CaptionedImage
from clearcbm.reporting.contributions import LEGEND_LABELS, Contribution, ContributionTable, format_signed
from clearcbm.reporting.formatting import wrap_text
from clearcbm.reporting.plotting import (
    BLUE,
    GRAY,
    GREEN,
    PINK,
    RED,
    YELLOW,
    Plot,
    escape_mathtext,
    escape_missing_glyphs,
    find_font_families,
    style_axes,
)
from clearcbm.reporting.reliability import append_flag

# In inches.
FIGURE_WIDTH = 9.0
TEXT_LINE_HEIGHT = 0.19
HEADLINE_HEIGHT = 0.3
LABEL_LINE_HEIGHT = 0.16
IMAGE_HEIGHT = 2.1
# In characters.
HEADLINE_WIDTH = 70
TEXT_WIDTH = 112
TITLE_WIDTH = 80
BAR_LABEL_WIDTH = 52
CAPTION_WIDTH = 28
# {bar kind: (color, hatch)}. The hatch duplicates the color, for color-blind readers and for grayscale print.
BAR_STYLES = {
    "met": (GREEN, ""),
    "missing": (YELLOW, "///"),
    "unwanted": (RED, "xxx"),
    "start": (GRAY, ""),
    "reading": (BLUE, ""),
    "residual": (PINK, "..."),
    "points": (PINK, ""),
}


class CaseFigureContent(NamedTuple):
    """The panels of a case's figure, from top to bottom."""

    headlines: Sequence[str]
    sentences: Sequence[str]
    image_rows: Sequence[Sequence[CaptionedImage]]
    tables: Sequence[ContributionTable]
    notes: Sequence[str]

    def map_text(self, transform: Callable[[str], str]) -> "CaseFigureContent":
        """Return a copy with `transform` applied to every text."""
        return CaseFigureContent(
            headlines=list(map(transform, self.headlines)),
            sentences=list(map(transform, self.sentences)),
            image_rows=[[image._replace(caption=transform(image.caption)) for image in row] for row in self.image_rows],
            tables=[table.map_text(transform) for table in self.tables],
            notes=list(map(transform, self.notes)),
        )


def plot_contributions(table: ContributionTable) -> Plot:
    """Plot `table` as one horizontal bar per contribution."""
    table = table.map_text(escape_missing_glyphs)
    with rc_context({"font.family": find_font_families(str(table))}):
        figure = Plot(FIGURE_WIDTH, _compute_table_height(table))
        _draw_contributions(figure, table)
    return figure


def plot_case(content: CaseFigureContent, is_raster: bool) -> Plot:
    """Plot `content`. If `is_raster`, use installed fonts for every character; an SVG viewer supplies its own."""
    if not is_raster:
        return _draw_case(content)
    captions = [image.caption for row in content.image_rows for image in row]
    text = "".join([*content.headlines, *content.sentences, *captions, *map(str, content.tables), *content.notes])
    with rc_context({"font.family": find_font_families(text)}):
        return _draw_case(content.map_text(escape_missing_glyphs))


def _draw_case(content: CaseFigureContent) -> Plot:
    headline_lines = _wrap_paragraphs(content.headlines, HEADLINE_WIDTH)
    body_lines = _wrap_paragraphs(content.sentences, TEXT_WIDTH)
    note_lines = _wrap_paragraphs(content.notes, TEXT_WIDTH)
    content_heights = [
        HEADLINE_HEIGHT * len(headline_lines),
        TEXT_LINE_HEIGHT * len(body_lines),
        *map(_compute_image_row_height, content.image_rows),
        *map(_compute_table_height, content.tables),
        TEXT_LINE_HEIGHT * len(note_lines),
    ]
    panel_heights = [height + 0.1 for height in content_heights]
    figure = Plot(FIGURE_WIDTH, sum(panel_heights))
    panels = iter(figure.subfigures(len(panel_heights), 1, height_ratios=panel_heights, squeeze=False)[:, 0])
    _draw_text(next(panels), headline_lines, 13, "bold")
    _draw_text(next(panels), body_lines, 9.5)
    for row in content.image_rows:
        _draw_images(next(panels), row)
    for table in content.tables:
        _draw_contributions(next(panels), table)
    _draw_text(next(panels), note_lines, 9.5)
    return figure


def _draw_text(figure: FigureBase, lines: list[str], font_size: float, font_weight: str = "normal") -> None:
    figure.text(0.015, 0.5, "\n".join(lines), va="center", fontsize=font_size, fontweight=font_weight, linespacing=1.35)


def _draw_images(figure: FigureBase, row: Sequence[CaptionedImage]) -> None:
    for axes, image in zip(figure.subplots(1, len(row), squeeze=False)[0], row, strict=True):
        axes.imshow(image.image)
        axes.set_title("\n".join(_wrap_caption(image)), fontsize=9)
        axes.set_axis_off()


def _draw_contributions(figure: FigureBase, table: ContributionTable) -> None:
    axes = style_axes(figure.add_subplot(), "x")
    rows = table.contributions
    heights = np.array(_compute_bar_heights(table))
    centers = heights.cumsum() - heights / 2
    amounts = np.array([row.amount for row in rows])
    satisfied_weights = np.array([row.satisfied_weight for row in rows])
    for kind in table.kinds:
        color, hatch = BAR_STYLES[kind]
        mask = satisfied_weights > 0 if kind == "met" else np.array([row.kind == kind for row in rows])
        widths, left = (satisfied_weights[mask], amounts[mask]) if kind == "met" else (amounts[mask], 0)
        label = LEGEND_LABELS[kind]
        axes.barh(centers[mask], widths, 0.2, left, color=color, hatch=hatch, label=label, ec="#333", lw=0.4)
    for row, center in zip(rows, centers, strict=True):
        bar_end = (max(row.amount + row.satisfied_weight, 0), center)
        axes.annotate(format_signed(row.amount), bar_end, (4, 0), textcoords="offset points", va="center", fontsize=8)
    axes.set_yticks(centers, ["\n".join(_wrap_bar_label(row, table.condition_heading)) for row in rows], fontsize=9)
    axes.set_ylim(max(heights.sum(), 0.1), 0)
    low, high = table.extent
    axes.set_xlim(1.05 * low, high + 0.12 * (high - low))
    axes.set_xlabel(f"the figures add up to the {table.total_name}", fontsize=9)
    figure.suptitle("\n".join(_wrap_paragraphs([table.title], TITLE_WIDTH)), x=0.015, ha="left", fontsize=12)
    if len(table.kinds) > 1:
        figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)


def _compute_image_row_height(row: Sequence[CaptionedImage]) -> float:
    return IMAGE_HEIGHT + LABEL_LINE_HEIGHT * max(len(_wrap_caption(image)) for image in row)


def _compute_bar_heights(table: ContributionTable) -> list[float]:
    line_counts = (len(_wrap_bar_label(row, table.condition_heading)) for row in table.contributions)
    return [0.1 + LABEL_LINE_HEIGHT * line_count for line_count in line_counts]


def _compute_table_height(table: ContributionTable) -> float:
    title_height = HEADLINE_HEIGHT * len(_wrap_paragraphs([table.title], TITLE_WIDTH))
    return 1.15 + title_height + sum(_compute_bar_heights(table))


def _wrap_caption(image: CaptionedImage) -> list[str]:
    return _wrap_paragraphs([append_flag(image.caption, image.flag)], CAPTION_WIDTH)


def _wrap_bar_label(contribution: Contribution, condition_heading: str) -> list[str]:
    paragraphs = [append_flag(contribution.observation, contribution.flag)]
    if contribution.condition:
        paragraphs.append(f"({condition_heading} {contribution.condition})")
    return _wrap_paragraphs(paragraphs, BAR_LABEL_WIDTH)


def _wrap_paragraphs(paragraphs: Sequence[str], max_width: int) -> list[str]:
    """Wrap `paragraphs` at `max_width` characters. Nothing is elided, so that long names remain distinct."""
    return [escape_mathtext(line) for paragraph in paragraphs for line in wrap_text(paragraph, max_width)]
