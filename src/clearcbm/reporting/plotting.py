"""The figure class, colors, fonts and label formatting that all plots share. No function uses pyplot's global state."""

import base64
import io
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, Self

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, fontManager, get_font
from matplotlib.text import Text

from clearcbm.utils.files import write_bytes

# The Okabe-Ito palette, whose colors remain distinct under the common kinds of color blindness.
GREEN = "#009E73"
YELLOW = "#F0E442"
RED = "#D55E00"
BLUE = "#0072B2"
ORANGE = "#E69F00"
PINK = "#CC79A7"
GRAY = "#777777"
SERIES_COLORS = (BLUE, RED, GREEN, PINK, ORANGE, GRAY)
MARKERS = "osD^vx"
NARROW_WIDTH = 3.7  # inches; a chart of this width fits a phone's screen without scaling
DEFAULT_FONT_FAMILY = "DejaVu Sans"
# Text is not converted to paths, so that it stays editable and the viewer's fonts can render any script.
SVG_SETTINGS: dict[Any, str] = {"svg.fonttype": "none", "svg.hashsalt": "clearcbm"}


class Plot(Figure):
    """A Matplotlib figure that a notebook displays inline. `width` and `height` are in inches."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), layout="constrained")

    def apply_fallback_fonts(self) -> Self:
        """Assign installed fonts to the texts with characters that the default font lacks, and return `self`."""
        for text in self.findobj(Text):
            if not text.get_text().isascii():
                text.set_fontfamily(find_font_families(text.get_text()))
        return self

    def render(self, file_format: str) -> bytes:
        """Return the figure encoded in `file_format`, such as "png" or "svg"."""
        buffer = io.BytesIO()
        with warnings.catch_warnings(), rc_context(SVG_SETTINGS):
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            metadata = {"Date": None} if file_format == "svg" else None
            self.savefig(buffer, format=file_format, dpi=150, metadata=metadata)
        return buffer.getvalue()

    def write(self, path: Path) -> None:
        """Write the figure atomically to `path`, in the format of its suffix."""
        write_bytes(path, self.render(path.suffix[1:].lower()))

    def _repr_png_(self) -> bytes:
        return self.render("png")


def style_axes(axes: Axes, grid: Literal["x", "y", "both"] = "y") -> Axes:
    """Hide the top and right spines of `axes`, add grid lines for the axis `grid`, and return `axes`."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, color="#e6e6e6")
    axes.set_axisbelow(True)
    return axes


def to_svg_data_url(svg: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


def escape_mathtext(text: str) -> str:
    """Escape the dollar signs in `text`, which Matplotlib would parse as mathematics."""
    return text.replace("$", r"\$")


def format_label(text: str, max_length: int = 44) -> str:
    """Escape user-defined `text` for Matplotlib, eliding its middle if it is longer than `max_length`."""
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}…{text[-(max_length // 2 - 1) :]}"
    return escape_mathtext(text)


def format_distinct_labels(names: Sequence[str], max_length: int) -> list[str]:
    """Apply `format_label` to `names`, and disambiguate the labels that collide.

    Such a label shows the part where the names start to differ. If it still collides, its position is appended.
    """
    labels = [format_label(name, max_length) for name in names]
    for duplicate in [label for label, count in Counter(labels).items() if count > 1]:
        indices = [index for index, label in enumerate(labels) if label == duplicate]
        columns = zip(*(names[index] for index in indices), strict=False)
        common_prefix = list(takewhile(lambda characters: len(set(characters)) == 1, columns))
        start = max(len(common_prefix) - 4, 0)
        for index in indices:
            name = names[index]
            excerpt = f"{name[: max_length // 3]}…{name[start : start + max_length // 2]}…"
            labels[index] = format_label(excerpt, max_length)
    counts = Counter(labels)
    return [f"{label} ({position})" if counts[label] > 1 else label for position, label in enumerate(labels, start=1)]


def find_font_families(text: str) -> list[str]:
    """Return the default font family, followed by installed families for the characters of `text` that it lacks."""
    families = filter(None, map(_find_font_family, sorted(set(text))))
    return list(dict.fromkeys([DEFAULT_FONT_FAMILY, *families]))


def escape_missing_glyphs(text: str) -> str:
    """Replace each character that no installed font has with its code point.

    Drawn as empty boxes, different names would look identical.
    """
    return "".join(character if _find_font_family(character) else f"<U+{ord(character):04X}>" for character in text)


@cache
def _find_font_family(character: str) -> str | None:
    if character.isspace() or ord(character) in _load_code_points(findfont(DEFAULT_FONT_FAMILY)):
        return DEFAULT_FONT_FAMILY
    # The "Last Resort" font maps every code point to a placeholder box.
    fonts = (font for font in fontManager.ttflist if "Last Resort" not in font.name)
    return next((font.name for font in fonts if ord(character) in _load_code_points(font.fname)), None)


@cache
def _load_code_points(font_path: str) -> frozenset[int]:
    try:
        return frozenset(get_font(font_path).get_charmap())
    except (OSError, RuntimeError):  # the file was removed, or FreeType cannot read it
        return frozenset()
