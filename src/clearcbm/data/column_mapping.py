"""The mapping from a table's columns and cell values to images, labels, concepts and covariates."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from clearcbm.data.codebook import ConceptSpec
from clearcbm.data.recoding import Recoding
from clearcbm.data.task_registry import DEFAULT_TASK, TASKS, TaskSpec
from clearcbm.data.text import to_key

REVIEW_TIME_COLUMN = "reviewed_with_clearcbm"  # the timestamp column, which identifies a review export


def get_scale_column_name(concept_name: str) -> str:
    """Return the name of the review export's column that holds a graded concept's range, such as "1 to 5"."""
    return f"_scale of {concept_name}"


def encode_templates(templates: str | Sequence[str]) -> str:
    """Return one string for the option `image` or `region`. Each of several `templates` is quoted, as in CSV."""
    if isinstance(templates, str):
        return templates
    if len(templates) == 1:
        return templates[0]
    line = io.StringIO()
    csv.writer(line, lineterminator="", quoting=csv.QUOTE_ALL).writerow(templates)
    return line.getvalue()


def decode_templates(text: str) -> tuple[str, ...]:
    """Invert `encode_templates`."""
    templates = tuple(next(csv.reader([text]))) if text.startswith('"') else ()
    return templates if templates and encode_templates(templates) == text else (text,)


@dataclass(frozen=True)
class ColumnMapping:
    """How a table is read. A model stores it, so that later tables need neither the options nor the codebook."""

    image: str = "image"  # a column name or a template; for several views, see `encode_templates`
    views: tuple[str, ...] = ()  # the names of the fixed views: their columns or templates in the training table
    label: str = "label"
    task: str | None = None  # None if the user specified none
    order: tuple[str, ...] = ()  # of an ordinal label's grades; empty for the numeric order
    split: str = "split"
    group: str | None = None  # None if the table has no groups
    case: str | None = None  # the column whose equal values mark the images of one case
    unknown: tuple[str, ...] = ()  # missing-value markers, each VALUE or COLUMN=VALUE
    blank_absent: tuple[str, ...] = ()  # columns in which an empty cell means absent
    blank_unknown: tuple[str, ...] = ()  # columns in which an empty cell means unknown
    covariates: tuple[str, ...] = ()  # column names
    region: str | None = None  # the column name or template of masks or boxes; None if whole images are used
    one_hot: tuple[str, ...] = ()  # one indicator column per class, which replace `label`
    classes: Recoding = field(default_factory=Recoding)
    labels: tuple[ConceptSpec, ...] = ()  # the yes/no labels of a multilabel task, which replace `label`
    concepts: tuple[ConceptSpec, ...] = ()  # a concept without a spec is read unchanged from the column of its name
    declared_concepts_only: bool = False  # a concept without a spec is missing instead, as for a second site
    accept: tuple[str, ...] = ()  # what the user has confirmed as valid, each COLUMN or COLUMN=VALUE
    unannotated: tuple[str, ...] = ()  # COLUMN=VALUE items that select the rows whose concept cells are missing
    # A model stores none of these three.
    split_is_explicit: bool = field(default=False, compare=False)  # the user specified `split`
    fill_down: tuple[str, ...] = ()  # of a table to predict
    image_is_explicit: bool = False  # the user specified `image`, so there is no fallback to the default column

    @property
    def task_spec(self) -> TaskSpec:
        return TASKS[self.task or DEFAULT_TASK]

    @property
    def has_bags(self) -> bool:
        """Whether a case can have several images: rows with one case id, or fixed views."""
        return bool(self.case or self.views)

    @property
    def label_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(spec.column for spec in self.labels)) or self.one_hot or (self.label,)

    @property
    def requires_translation(self) -> bool:
        """Whether any image, class or concept is derived from columns, and not read from one unchanged."""
        has_templates = "{" in self.image or "{" in (self.region or "")
        return bool(has_templates or self.one_hot or self.classes or self.labels or self.concepts or self.unannotated)

    def find_concept_spec(self, concept_name: str) -> ConceptSpec | None:
        return self._specs_by_key.get(to_key(concept_name))

    def get_empty_cell_meaning(self, name: str) -> Literal["absent", "unknown"] | None:
        """Return the declared meaning of an empty cell in the column or concept `name`, or None if undeclared."""
        if not self.blank_absent and not self.blank_unknown:
            return None
        spec = self.find_concept_spec(name)
        keys = {to_key(name), to_key(spec.column if spec else name)}
        if keys.intersection(map(to_key, self.blank_absent)):
            return "absent"
        if keys.intersection(map(to_key, self.blank_unknown)):
            return "unknown"
        return None

    @cached_property
    def _specs_by_key(self) -> dict[str, ConceptSpec]:
        return {to_key(spec.name): spec for spec in self.concepts}
