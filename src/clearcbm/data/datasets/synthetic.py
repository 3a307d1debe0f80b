"""Synthetic lesion-like images for the demo. They have no clinical meaning.

The demo's metrics depend on the order in which random numbers are drawn here.
"""

import csv
import io
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from clearcbm.utils.errors import InputError, format_option
from clearcbm.utils.files import CSV_ENCODING, replace_atomically

Color: TypeAlias = tuple[int, ...]  # red, green and blue


class _ClassProfile(NamedTuple):
    prevalence: float
    color_probabilities: tuple[float, ...]  # in the order of COLORS
    finding_probabilities: tuple[float, ...]  # in the order of FINDINGS


IMAGE_SIZE = 224
COLORS = {"tan": (176, 124, 82), "dark brown": (84, 50, 36), "pink": (206, 108, 118)}
FINDINGS = ("ragged_border", "blue_veil", "dark_dots", "streaks")
CLASSES = {
    "mole-like": _ClassProfile(0.45, (0.80, 0.18, 0.02), (0.06, 0.02, 0.25, 0.05)),
    "melanoma-like": _ClassProfile(0.30, (0.08, 0.88, 0.04), (0.90, 0.75, 0.45, 0.70)),
    "carcinoma-like": _ClassProfile(0.25, (0.08, 0.02, 0.90), (0.35, 0.10, 0.80, 0.04)),
}
ANNOTATED_FRACTION = 0.5  # of the rows; the others have only a class

SKIN_COLOR = (226, 186, 162)
STREAK_COLOR = (70, 42, 32)
VEIL_COLOR = (128, 150, 188)
DOT_COLOR = (22, 14, 14)
# The outline is a circle plus harmonics, each (periods per revolution, amplitude as a fraction of the radius).
SMOOTH_HARMONICS = ((2, 0.07), (3, 0.03))
RAGGED_HARMONICS = (*SMOOTH_HARMONICS, (7, 0.11), (11, 0.08), (17, 0.05))
ANGLE_RANGE = (0, 7)  # radians: slightly over one revolution


@dataclass(frozen=True)
class _Case:
    image: str
    label: str
    group: str
    color: str
    findings: set[str]
    is_annotated: bool


def write_demo(directory: Path, image_count: int = 480) -> Path:
    """Write the images and their table, and return the table's path. An edited table is never overwritten."""
    cases = list(_sample_cases(image_count))
    table_path = directory / "cases.csv"
    content = _format_table(cases).encode(CSV_ENCODING)
    is_occupied = directory.is_file() or any(directory.glob("[!.]*"))
    is_earlier_demo = table_path.is_file() and table_path.read_bytes() in (content, content.removeprefix(BOM_UTF8))
    if is_occupied and not is_earlier_demo:
        raise InputError(f"{directory} contains other files: choose a new directory with {format_option('out')}")
    with replace_atomically(table_path) as temporary_path:
        temporary_path.write_bytes(content)
    for seed, case in enumerate(cases):
        if not (directory / case.image).exists():
            image = draw_lesion(case.color, case.findings, np.random.default_rng(seed))
            with replace_atomically(directory / case.image) as temporary_path:
                image.save(temporary_path, quality=92)
    return table_path


def _sample_cases(case_count: int) -> Iterator[_Case]:
    rng = np.random.default_rng(0)
    prevalences = [profile.prevalence for profile in CLASSES.values()]
    for index in range(case_count):
        label = str(rng.choice(list(CLASSES), p=prevalences))
        profile = CLASSES[label]
        color = str(rng.choice(list(COLORS), p=profile.color_probabilities))
        is_present = rng.random(len(FINDINGS)) < profile.finding_probabilities
        yield _Case(
            image=f"images/synthetic-{index:03}.jpg",
            label=label,
            group=f"synthetic-{index * 4 // 5:03}",  # every fourth group has two images
            color=color,
            findings=set(compress(FINDINGS, is_present)),
            is_annotated=rng.random() < ANNOTATED_FRACTION,
        )


def _format_table(cases: Sequence[_Case]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["image", "label", "group", "colour", *FINDINGS])
    for case in cases:
        concepts = [case.color, *("yes" if finding in case.findings else "no" for finding in FINDINGS)]
        if not case.is_annotated:
            concepts = [""] * len(concepts)
        writer.writerow([case.image, case.label, case.group, *concepts])
    return text.getvalue()


def draw_lesion(color: str, findings: set[str], rng: np.random.Generator) -> Image.Image:
    """Draw a lesion with a `color` from COLORS and a subset `findings` of FINDINGS."""
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), _jitter_color(SKIN_COLOR, rng, std=14))
    lesion = _Lesion(rng)
    outline = lesion.sample_outline(RAGGED_HARMONICS if "ragged_border" in findings else SMOOTH_HARMONICS)
    canvas = ImageDraw.Draw(image)
    if "streaks" in findings:
        lesion.draw_streaks(canvas)
    canvas.polygon(outline, _jitter_color(COLORS[color], rng))
    if "blue_veil" in findings:
        lesion.draw_veil(canvas)
    image = image.filter(ImageFilter.GaussianBlur(1.4))
    if "dark_dots" in findings:  # after the blur, so that they stay sharp
        lesion.draw_dots(ImageDraw.Draw(image))
    noisy = np.asarray(image) + rng.normal(0, 4, (IMAGE_SIZE, IMAGE_SIZE, 1))
    return Image.fromarray(np.clip(noisy, 0, 255).astype(np.uint8))


class _Lesion:
    """A lesion with a random center and radius, which draws its findings."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.center = IMAGE_SIZE / 2 + rng.normal(0, 9, 2)
        self.radius = rng.uniform(48, 68)

    def compute_point(self, angle: float, relative_radius: float) -> tuple[float, float]:
        distance = self.radius * relative_radius
        return self.center[0] + distance * np.cos(angle), self.center[1] + distance * np.sin(angle)

    def sample_outline(self, harmonics: Sequence[tuple[int, float]]) -> list[tuple[float, float]]:
        angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
        offsets = np.zeros_like(angles)
        for period_count, amplitude in harmonics:
            offsets += amplitude * np.sin(period_count * angles + self.rng.uniform(*ANGLE_RANGE))
        return [self.compute_point(angle, radius) for angle, radius in zip(angles, 1 + offsets, strict=True)]

    def draw_streaks(self, canvas: ImageDraw.ImageDraw) -> None:
        sector_start = self.rng.uniform(*ANGLE_RANGE)
        for angle in sector_start + self.rng.uniform(0, 2.4, 11):
            inner = self.compute_point(angle, 0.7)
            outer = self.compute_point(angle, self.rng.uniform(1.3, 1.55))
            canvas.line([inner, outer], _jitter_color(STREAK_COLOR, self.rng), width=3)

    def draw_veil(self, canvas: ImageDraw.ImageDraw) -> None:
        center = self.compute_point(self.rng.uniform(*ANGLE_RANGE), 0.3)
        radius = self.radius * self.rng.uniform(0.3, 0.45)
        canvas.circle(center, radius, _jitter_color(VEIL_COLOR, self.rng))

    def draw_dots(self, canvas: ImageDraw.ImageDraw) -> None:
        for _ in range(self.rng.integers(7, 14)):
            center = self.compute_point(self.rng.uniform(*ANGLE_RANGE), self.rng.uniform(0.1, 0.75))
            canvas.circle(center, self.rng.uniform(2, 4), DOT_COLOR)


def _jitter_color(color: Color, rng: np.random.Generator, std: float = 8) -> Color:
    """Add one Gaussian offset with standard deviation `std` to every channel of `color`."""
    shifted = np.array(color) + rng.normal(0, std)
    return tuple(np.clip(shifted, 0, 255).astype(int).tolist())
