"""The result of `ConceptBottleneck.discover`, as text and as a self-contained page."""

import base64
import itertools
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from clearcbm.calibration.model import CalibratedModel
from clearcbm.data.codebook import format_toml_string
from clearcbm.data.dataset import Dataset
from clearcbm.data.rows import Rows
from clearcbm.data.tables.codebook_draft import format_codebook
from clearcbm.metrics.discovery import FOLD_COUNT, MIN_CLASS_GROUPS, Direction, DiscoveryResult
from clearcbm.models.options import FitOptions
from clearcbm.reporting.case.images import CaptionedImage
from clearcbm.reporting.phrases import humanize_name
from clearcbm.reporting.rendering import render_template
from clearcbm.serialization.model_directory import is_model_directory
from clearcbm.utils.arrays import FloatArray
from clearcbm.utils.errors import InputError, format_list
from clearcbm.utils.files import require_suffix, write_text

EXTREME_COUNT = 6  # of the highest and of the lowest scores
MIN_DIFFERENCE = 0.15  # in a concept's value; smaller ones between grades are not listed
CODEBOOK_NAME = "study.toml"
EXPORT_NAME = "annotated.csv"

# From a table row's index, a direction's weights and whether to add its heat map, to the row's images.
RenderImages: TypeAlias = Callable[[int, FloatArray, bool], list[CaptionedImage]]


class _Example(NamedTuple):
    label: str
    row: int  # as numbered in a spreadsheet
    name: str  # of the displayed instance if the case has several, or of the case if it has no image
    images: list[CaptionedImage]


class Discovery:
    """The result of `ConceptBottleneck.discover`. It prints as a short summary.

    Attributes
    ----------
    pairs : list of dict
        The class pairs that lose most: `classes`, `rows`, and the keys of a gain, for the whole image.
    directions : list of dict
        The best first. `classes` has the class in which the direction is higher, then the other. `scores` has a value
        for each row of the table, and is NaN outside the training rows. `gain` is beside the concept values, and
        `gain_over_scores` beside the predicted concept scores. Each has `auroc_before`, `auroc_after`, the 95% `margin`
        of their difference, `errors_before` and `errors_after`. `examples` has pairs of row indices from 0, and
        `codebook_entry` is a draft in TOML.
    codebook : str
        The codebook of the model's concepts in TOML, to which an entry can be appended.
    """

    def __init__(
        self,
        result: DiscoveryResult,
        model: CalibratedModel,
        dataset: Dataset,
        rows: Rows,
        render_images: RenderImages | None,
    ) -> None:
        self._model = model
        self._result = result
        self._dataset = dataset
        self._rows = rows
        self._render_images = render_images
        self._concept_names = _create_concept_names(dataset, len(result.directions))
        self.codebook = format_codebook(dataset)
        self.pairs = [
            {"classes": self._get_class_names(pair.labels), "rows": pair.row_count, **pair.gain._asdict()}
            for pair in result.pair_losses
        ]
        self.directions = list(map(self._build_record, result.directions, self._concept_names))

    def write(self, file: str | Path) -> None:
        """Write the page, which holds patient images.

        Parameters
        ----------
        file : str or Path
            A path that ends in .html, outside any model's directory.
        """
        check_page_path(Path(file))
        sections = list(map(self._build_section, self._result.directions, self.directions))
        page = render_template(
            "discovery.html",
            table_name=Path(self._dataset.name).name,
            row_count=len(self._rows),
            classes=self._rows.classes,
            headline=self._format_headline(),
            fold_count=FOLD_COUNT,
            pairs=self._result.pair_losses,
            sections=sections,
            has_split_column=self._dataset.splits is not None,
            show_names=self._render_images is None,
            has_heat_maps=any(len(pair["high"].images) > 1 for item in sections for pair in item["example_pairs"]),
            codebook_name=CODEBOOK_NAME,
            codebook_url=f"data:application/toml;base64,{base64.b64encode(self.codebook.encode()).decode()}",
            concept_name=next(iter(self._concept_names), ""),
            commands=self._format_commands() if sections else [],
        )
        write_text(file, page)

    def __repr__(self) -> str:
        lines = [self._format_headline()]
        for number, direction in enumerate(self._result.directions, start=1):
            high_class, low_class = self._get_class_names(direction.labels)
            gain = direction.gain_over_values
            lines.append(
                f"  {number}. Higher in {high_class} than in {low_class}: AUROC {gain.auroc_before:.3f} from the "
                f"concept values, and {gain.auroc_after:.3f} with this direction."
            )
        return "\n".join(lines)

    def _format_headline(self) -> str:
        if not self.directions:
            return (
                "No evidence of a missing concept: between no two classes do the images add significantly to the "
                f"concept values. A small table can hide one, and a class needs {MIN_CLASS_GROUPS} independent, "
                "annotated training cases to be tested. If the model still trails the probe, annotate more cases."
            )
        return (
            "The images separate some classes better than the concept values do. Each direction below is a candidate "
            "for a missing concept, or a shortcut."
        )

    def _get_class_names(self, labels: tuple[int, int]) -> tuple[str, str]:
        return self._rows.classes[labels[0]], self._rows.classes[labels[1]]

    def _build_record(self, direction: Direction, concept_name: str) -> dict[str, Any]:
        table_indices = self._rows.table_indices
        scores = np.full(len(self._dataset), np.nan)
        scores[table_indices] = direction.scores
        high_class, low_class = self._get_class_names(direction.labels)
        # Annotators see `about`, so the classes appear only in a comment.
        comment = format_toml_string(f"More common in {high_class} than in {low_class}")[1:-1]
        entry_lines = [
            f"[concepts.{concept_name}]  # {comment}",
            'values = ["no", "yes"]',
            'about = "Describe the finding, without naming a class"',
        ]
        return {
            "classes": (high_class, low_class),
            "scores": scores,
            "gain": direction.gain_over_values._asdict(),
            "gain_over_scores": direction.gain_over_scores._asdict(),
            "examples": [tuple(table_indices[list(pair)].tolist()) for pair in direction.example_pairs],
            "codebook_entry": "\n".join(entry_lines) + "\n",
        }

    def _build_section(self, direction: Direction, record: dict[str, Any]) -> dict[str, Any]:
        example_pairs = [
            {
                "high": self._build_example(high_index, direction.weights, has_heat_map=True),
                "low": self._build_example(low_index, -direction.weights, has_heat_map=True),
                "difference": self._format_concept_difference(high_index, low_index),
            }
            for high_index, low_index in direction.example_pairs
        ]
        extremes = {
            "Highest in the two classes": self._build_extreme_examples(direction, sign=1),
            "Lowest in the two classes": self._build_extreme_examples(direction, sign=-1),
        }
        return {
            "direction": direction,
            "other_pairs": format_list(" from ".join(self._get_class_names(pair)) for pair in direction.other_pairs),
            "example_pairs": example_pairs,
            "extremes": extremes,
            "codebook_entry": record["codebook_entry"],
        }

    def _build_extreme_examples(self, direction: Direction, sign: int) -> list[_Example]:
        """Build an example for each of the `EXTREME_COUNT` groups with the highest `sign` times the score."""
        indices = np.flatnonzero(np.isin(self._rows.labels, direction.labels))
        indices = indices[np.argsort(-sign * direction.scores[indices])]
        _, first_occurrences = np.unique(self._rows.groups[indices], return_index=True)
        indices = indices[np.sort(first_occurrences)[:EXTREME_COUNT]]
        return [self._build_example(index, sign * direction.weights, has_heat_map=False) for index in indices.tolist()]

    def _build_example(self, index: int, weights: FloatArray, has_heat_map: bool) -> _Example:
        table_index = int(self._rows.table_indices[index])
        images = self._render_images(table_index, weights, has_heat_map) if self._render_images else []
        return _Example(
            label=self._rows.classes[self._rows.labels[index]],
            row=int(self._dataset.row_numbers[table_index]),
            name=images[0].caption if images else self._dataset.images.names[table_index],
            images=images,
        )

    def _format_concept_difference(self, first_index: int, second_index: int) -> str:
        schema = self._rows.schema
        values = self._result.concept_values
        is_different = schema.sum_by_concept(np.abs(values[first_index] - values[second_index])) > MIN_DIFFERENCE
        names = [humanize_name(schema.names[index]) for index in np.flatnonzero(is_different)]
        relation = f"differ only in {format_list(names)}" if names else "are alike"
        return f"Their concept values {relation}."

    def _format_commands(self) -> list[str]:
        """Format the commands that add a concept. They name the model's backbone, so they reuse its embeddings."""
        dataset, backbone = self._dataset, self._model.backbone
        table_flags = [dataset.name, "--codebook", CODEBOOK_NAME]
        if dataset.images.root.resolve() != Path(dataset.name).resolve().parent:
            table_flags += ["--root", str(dataset.images.root)]
        encoder_flags = [] if backbone is None else ["--image-size", str(backbone.image_size)]
        if self._model.options.backbone != FitOptions.backbone:
            encoder_flags += ["--backbone", self._model.options.backbone]
        commands = [
            ["annotate", *table_flags, *encoder_flags, "--concepts", self._concept_names[0]],
            ["annotate", *table_flags, "--export", EXPORT_NAME],
            ["fit", EXPORT_NAME, "--codebook", CODEBOOK_NAME, *encoder_flags, "--residual", "--out", "MODEL2"],
        ]
        return [shlex.join(["clearcbm", *command]) for command in commands]


def check_page_path(path: Path) -> None:
    """Raise `InputError` unless `path` is an .html file outside any model's directory."""
    require_suffix(path, [".html"])
    if model_directory := next(filter(is_model_directory, path.resolve().parents), None):
        raise InputError(
            f"{path} would put patient images in the shareable model directory {model_directory}: choose a path "
            "outside it"
        )


def _create_concept_names(dataset: Dataset, count: int) -> list[str]:
    """Return `count` placeholder names that are not yet columns of `dataset`."""
    names = (f"finding_{number}" for number in itertools.count(1))
    return list(itertools.islice((name for name in names if not dataset.raw_table.find_column(name)), count))
