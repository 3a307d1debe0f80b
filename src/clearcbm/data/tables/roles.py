"""Resolving and reading the non-concept columns: image, region, label, split, group and covariates."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NoReturn

import numpy as np

from clearcbm.data.codebook import Codebook
from clearcbm.data.column_mapping import ColumnMapping, decode_templates, encode_templates
from clearcbm.data.column_values import get_missing_keys
from clearcbm.data.images.collection import ImageCollection
from clearcbm.data.images.paths import PathResolver
from clearcbm.data.recoding import Recoding
from clearcbm.data.schema import MISSING
from clearcbm.data.splits import SPLIT_BY_NAME, TRAIN
from clearcbm.data.tables.ambiguities import Ambiguity
from clearcbm.data.tables.cases import CASE_COLUMN, CaseRows, group_images
from clearcbm.data.tables.columns import Column, RawTable
from clearcbm.data.tables.concepts import DerivedColumn, derive_label_column
from clearcbm.data.tables.labels import LabelColumns, LabelSpecs, infer_label_specs, read_label_columns
from clearcbm.data.tables.one_hot import MIN_ONE_HOT_ROWS, decode_one_hot_label, find_one_hot_runs
from clearcbm.data.tables.regions import render_regions
from clearcbm.data.tables.templates import (
    can_render_template,
    list_possible_columns,
    list_template_columns,
    match_views,
    parse_templates,
    render_template,
)
from clearcbm.data.task_registry import DEFAULT_TASK, TASKS, format_multilabel_option
from clearcbm.data.text import (
    MISSING_MARKERS,
    to_key,
)
from clearcbm.utils.arrays import IntArray
from clearcbm.utils.errors import InputError, format_list, format_option

GROUP_COLUMN = "group"
REGION_COLUMN = "_region"  # its name in a review export


class ColumnRoles:
    """The columns of `table` that have a role, according to `user_codebook` and then to `model_codebook`.

    A column that `user_codebook` names must exist. If one that only `model_codebook` names is absent, the default name
    is used instead. The same fallback applies to every column of a review export, which has the default names.

    With a case column, the attribute `table` has one row for each case, and `cases.table` has the original rows.
    `image_templates` has one entry for each fixed view, which is empty if the table lacks it, and otherwise one entry.
    """

    def __init__(
        self, table: RawTable, user_codebook: Codebook, model_codebook: Codebook, model_views: tuple[str, ...] = ()
    ) -> None:
        codebook = user_codebook.merge_over(model_codebook)
        self.table = table
        self.user_codebook = user_codebook
        self.codebook = codebook
        self.unknown = codebook.unknown or ()
        self.cases = self._resolve_cases()
        if self.cases:
            self.table = self.cases.merge_rows(self.unknown)
        self.ignored_keys = self._resolve_ignored_keys()
        self.image_templates = self._resolve_image_templates(model_views)
        self.views = model_views or (self.image_templates if len(self.image_templates) > 1 else ())
        self.region_templates = self._resolve_region_templates()
        self.label_specs, self._label_ambiguity = self._resolve_label_specs()
        self.label_names = tuple(spec.column for spec in self.label_specs) or self._resolve_label_names()
        self.split_column = self._resolve_optional_column("split", ColumnMapping.split)
        self.group_column = self._resolve_optional_column("group", GROUP_COLUMN)

    @property
    def reserved_keys(self) -> set[str]:
        """The keys of the columns that have a role, and so cannot also be concepts or covariates."""
        optional_names = [column.name for column in (self.split_column, self.group_column) if column]
        exported_labels = [spec.name for spec in self.label_specs if self.table.is_review_export]
        optional_names += [self.cases.column_name] if self.cases else []
        return set(map(to_key, [*self._templates, *self.label_names, *exported_labels, *optional_names]))

    @property
    def path_column_keys(self) -> set[str]:
        """The keys of the columns that the image and region templates refer to."""
        return {to_key(name) for template in self._templates for name in list_template_columns(template)}

    @property
    def _templates(self) -> list[str]:
        return list(filter(None, [*self.image_templates, *self.region_templates]))

    def build_column_mapping(self) -> ColumnMapping:
        """Return the column mapping, without its concepts and covariates."""
        codebook = self.codebook
        label_names = self.table.rejoin_names(codebook.label or [ColumnMapping.label])
        return ColumnMapping(
            image=encode_templates(self.image_templates) if self.views else codebook.image or ColumnMapping.image,
            views=self.views,
            label=label_names[0] if len(label_names) == 1 else ColumnMapping.label,
            one_hot=label_names if len(label_names) > 1 and not self.label_specs else (),
            labels=self.label_specs,
            task=codebook.task,
            order=codebook.order or (),
            split=codebook.split or ColumnMapping.split,
            group=(codebook.group or GROUP_COLUMN) if self.group_column else None,
            case=codebook.case,
            region=codebook.region and (encode_templates(self.region_templates) if self.views else codebook.region),
            unknown=self.unknown,
            blank_absent=self.table.rejoin_names(codebook.blank_absent or ()),
            blank_unknown=self.table.rejoin_names(codebook.blank_unknown or ()),
            classes=codebook.classes or Recoding(),
            accept=codebook.accept or (),
            unannotated=codebook.unannotated or (),
            split_is_explicit=self.user_codebook.split is not None,
        )

    @property
    def has_image_names(self) -> bool:
        return any(template and can_render_template(self.table, template) for template in self.image_templates)

    def read_images(
        self, resolver: PathResolver, is_required: bool, needs_regions: bool = True
    ) -> tuple[ImageCollection, Ambiguity | None]:
        """Return each row's images, with empty names if the table has none, and any ambiguity about their boxes."""
        table = self.cases.table if self.cases else self.table
        view_count = len(self.image_templates)
        names = _interleave_cells(self._read_image_names(table, is_required))
        regions, box_ambiguity = self._read_regions(table) if needs_regions else (None, None)
        images = ImageCollection(
            names, np.repeat(table.row_numbers, view_count), resolver, regions, table.in_memory_images
        )
        if self.cases:
            return self.cases.group_images(images, view_count), box_ambiguity
        return group_images(images, np.arange(len(table)), view_count, None) if self.views else images, box_ambiguity

    def _read_image_names(self, table: RawTable, is_required: bool) -> Iterator[Sequence[str]]:
        """Yield the cells of each of `image_templates`."""
        if self.views or self.cases:  # the cell is optional, so a marker such as R's NA is not a file name
            table = self._clear_missing_paths(table, (*self.unknown, *MISSING_MARKERS))
        is_explicit = self.user_codebook.image is not None and not table.is_review_export
        is_required = is_required and (is_explicit or not self.has_image_names)
        for template in self.image_templates:
            is_read = template and (is_required or can_render_template(table, template))
            yield render_template(table, template, "image") if is_read else [""] * len(table)

    def _read_regions(self, table: RawTable) -> tuple[tuple[str, ...] | None, Ambiguity | None]:
        is_explicit = self.user_codebook.region is not None
        is_read = [bool(item) and (is_explicit or can_render_template(table, item)) for item in self.region_templates]
        if not any(is_read):
            return None, None
        table = self._clear_missing_paths(table, self.unknown)
        results = [
            render_regions(table, template) if is_template_read else (("",) * len(table), None)
            for template, is_template_read in zip(self.region_templates, is_read, strict=True)
        ]
        ambiguities = (ambiguity for _, ambiguity in results if ambiguity)
        return _interleave_cells(cells for cells, _ in results), next(ambiguities, None)

    def _clear_missing_paths(self, table: RawTable, unknown: tuple[str, ...]) -> RawTable:
        path_keys = self.path_column_keys
        columns = [
            column.clear_values(get_missing_keys(column.name, unknown)) if to_key(column.name) in path_keys else column
            for column in table.columns
        ]
        return replace(table, columns=columns)

    def read_groups(self) -> Column | None:
        groups = self.group_column and self.group_column.normalize_values(self.unknown)
        for name in self.table.rejoin_names(self.user_codebook.fill_down or ()):
            if self.cases and to_key(name) in map(to_key, [self.cases.column_name, self.codebook.case]):
                continue
            if groups is None or (to_key(name) != to_key(groups.name) and not self.table.is_review_export):
                raise InputError(
                    f"{format_option('fill_down', [name])} must name the column that {format_option('group')} or "
                    f"{format_option('case')} selects"
                )
            groups = groups.fill_down()
        return groups

    def read_labels(self, is_required: bool) -> LabelColumns:
        """Read the yes/no labels of a multilabel task, or else the one column of classes."""
        if not self.label_specs:
            column, ambiguity = self._read_classes(is_required)
            return LabelColumns((column,), [ambiguity] if ambiguity else [])
        labels = read_label_columns(self.table, self.label_specs, self.build_column_mapping())
        if is_required and not any(column.is_filled.any() for column in labels.columns):
            self.table.require_column(self.label_names[0], f"Select the labels with {format_option('label')}")
        return LabelColumns(labels.columns, list(filter(None, [self._label_ambiguity, *labels.ambiguities])))

    def _read_classes(self, is_required: bool) -> DerivedColumn:
        table = self.table
        if not is_required and not all(map(table.find_column, self.label_names)):
            return DerivedColumn(Column(ColumnMapping.label, (), np.full(len(table), MISSING)), None)
        columns = [table.find_column(name) or self._raise_missing_label(name) for name in self.label_names]
        raw_labels = columns[0] if len(columns) == 1 else decode_one_hot_label(table, columns, self.unknown)
        return derive_label_column(table, raw_labels, self.codebook.classes or Recoding(), self.unknown)

    def read_splits(self, labels: Column) -> IntArray | None:
        column = self.split_column.normalize_values() if self.split_column else None
        if column is None or not column.values:
            return None
        splits = column.map_codes([SPLIT_BY_NAME.get(to_key(value), MISSING) for value in column.values])
        splits[~column.is_filled & ~labels.is_filled] = TRAIN  # an unlabeled row can only be used for training
        is_invalid = splits == MISSING
        if is_invalid.any():
            cell = column.cells()[is_invalid.argmax()]
            problem = f"holds {cell!r}" if cell else "is empty"
            raise InputError(
                f"{self.table.name}, {self.table.format_rows(is_invalid)}: column {column.name!r} {problem}. "
                "Use train, val or test"
            )
        return splits

    def get_covariate_columns(self) -> list[Column]:
        """Return the columns that `given` lists. The leading underscore of a column name may be omitted."""
        columns = []
        for name in self.table.rejoin_names(self.user_codebook.given or ()):
            column = self.table.find_column(name) or self.table.find_column(f"_{name}")
            if column is None:
                raise self.table.build_missing_column_error(name, format_correction_hint("given"))
            if to_key(column.name) in self.reserved_keys:
                raise InputError(
                    f"column {column.name!r} has another role (image, label, split, group or region): "
                    f"remove it from {format_option('given')}"
                )
            columns.append(column)
        return list({column.name: column for column in columns}.values())

    def _resolve_cases(self) -> CaseRows | None:
        name = self.codebook.case
        if name is None:
            return None
        if self.table.find_column(name) is None and self._can_use_default("case", CASE_COLUMN):
            name = CASE_COLUMN
        column = self.table.require_column(name, f"Select the column of case ids with {format_option('case')}")
        fill_down = to_key(name) in map(to_key, self.table.rejoin_names(self.user_codebook.fill_down or ()))
        return CaseRows.from_column(self.table, column, self.unknown, fill_down)

    def _resolve_ignored_keys(self) -> set[str]:
        names = self.table.rejoin_names(self.user_codebook.ignore or ())
        if not self.table.is_review_export:
            for name in names:
                self.table.require_column(name, format_correction_hint("ignore"))
        return set(map(to_key, names))

    def _can_use_default(self, role: str, default_name: str) -> bool:
        is_overridable = getattr(self.user_codebook, role) is None or self.table.is_review_export
        return is_overridable and self.table.find_column(default_name) is not None

    def _resolve_template(self, role: str, default_name: str) -> str | None:
        template: str | None = getattr(self.codebook, role)
        if template and not can_render_template(self.table, template) and self._can_use_default(role, default_name):
            return default_name
        return template

    def _resolve_image_templates(self, model_views: tuple[str, ...]) -> tuple[str, ...]:
        text = self.codebook.image or ColumnMapping.image
        templates = parse_templates(text, self.table) if self.user_codebook.image else decode_templates(text)
        if self.table.is_review_export and model_views and all(map(self.table.find_column, model_views)):
            return model_views
        if model_views or len(templates) > 1:
            return match_views(templates, model_views)
        return (self._resolve_template("image", ColumnMapping.image) or ColumnMapping.image,)

    def _resolve_region_templates(self) -> tuple[str, ...]:
        text = self.codebook.region
        if not self.views or not text:
            return tuple(filter(None, [self._resolve_template("region", REGION_COLUMN)]))
        exported_names = tuple(map(get_region_column_name, self.views))
        if self.table.is_review_export and all(map(self.table.find_column, exported_names)):
            return exported_names
        templates = parse_templates(text, self.table)
        if len(templates) != len(self.views):
            raise InputError(
                f"{format_option('region', text)} must name one column for each view ({format_list(self.views)}), in "
                "that order. If the views are registered and share a region, repeat its name"
            )
        return templates

    def _resolve_label_specs(self) -> LabelSpecs:
        """Return the specs of a multilabel task: those that `label` lists, or else the codebook's or the model's."""
        codebook = self.codebook
        if not TASKS[codebook.task or DEFAULT_TASK].has_several_labels:
            if codebook.labels:
                raise InputError(f"[labels] in a codebook declares yes/no labels: add {format_multilabel_option()}")
            return LabelSpecs(())
        if codebook.classes:
            raise InputError(
                f"[classes] in a codebook gives each case one class, which {format_multilabel_option()} does not: "
                "map each label with `values` under [labels.NAME]"
            )
        if self.user_codebook.label is None and codebook.labels:
            for spec in self.user_codebook.labels or ():
                if not self.table.find_column(spec.name):
                    self.table.require_column(spec.column, f"Correct the codebook's label {spec.name!r}")
            return LabelSpecs(codebook.labels)
        if codebook.label is None and not self.table.find_column(ColumnMapping.label):
            return LabelSpecs(())
        names = self.table.rejoin_names(codebook.label or [ColumnMapping.label])
        return infer_label_specs(self.table, names, self.user_codebook.labels or (), self.unknown)

    def _resolve_label_names(self) -> tuple[str, ...]:
        names = self.table.rejoin_names(self.codebook.label or [ColumnMapping.label])
        # In another table, a column named "label" may be a different variable from the model's label column.
        may_differ = len(names) == 1 and not self.table.is_review_export
        if any(map(self.table.find_column, names)) or may_differ:
            return names
        return (ColumnMapping.label,) if self._can_use_default("label", ColumnMapping.label) else names

    def _resolve_optional_column(self, role: str, default_name: str) -> Column | None:
        column = self.table.find_column(getattr(self.codebook, role) or default_name)
        if column is None and self._can_use_default(role, default_name):
            column = self.table.find_column(default_name)
        if column is None and (user_name := getattr(self.user_codebook, role)) is not None:
            raise self.table.build_missing_column_error(user_name, f"Select one with {format_option(role)}")
        return None if column is None or to_key(column.name) in self.ignored_keys else column

    def _raise_missing_label(self, name: str) -> NoReturn:
        hint = f"Select one with {format_option('label')}"
        one_hot_names = max(find_one_hot_runs(self.table), key=len, default=None)
        if one_hot_names and len(self.table) >= MIN_ONE_HOT_ROWS:
            hint += f". If each class has its own column, list them: {format_option('label', one_hot_names)}"
        raise self.table.build_missing_column_error(name, hint)


def _interleave_cells(columns: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Return the cells of `columns` row by row."""
    return tuple(chain.from_iterable(zip(*columns, strict=True)))


def format_correction_hint(keyword: str) -> str:
    return f"Correct {format_option(keyword)}, or `{keyword}` in the codebook"


def list_expected_names(codebook: Codebook) -> list[str]:
    """Return the column names that are used to detect the header row, the delimiter and the sheet."""
    templates = filter(None, [codebook.image or ColumnMapping.image, codebook.region])
    path_names = [name for template in templates for name in list_possible_columns(template)]
    label_names = codebook.label or [spec.column for spec in codebook.labels or ()] or (ColumnMapping.label,)
    optional_names = [codebook.split or ColumnMapping.split, codebook.group or GROUP_COLUMN]
    optional_names += filter(None, [codebook.case])
    return [*path_names, *label_names, ", ".join(label_names), *optional_names]


def get_region_column_name(view: str) -> str:
    """Return the name of the review export's column that holds the regions of `view`."""
    return f"{REGION_COLUMN} of {view}"
