"""`Dataset`: a table whose columns have been assigned their roles."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from clearcbm.data.column_mapping import ColumnMapping
from clearcbm.data.covariates import Covariate, infer_covariate
from clearcbm.data.encoding import read_annotations
from clearcbm.data.features import FeatureSource, open_features
from clearcbm.data.grades import order_grades
from clearcbm.data.images.collection import ImageCollection
from clearcbm.data.labels import compute_label_strata
from clearcbm.data.readers import ReaderPooling, find_reader_pooling
from clearcbm.data.schema import MISSING, ConceptSchema
from clearcbm.data.tables.columns import Column, RawTable
from clearcbm.data.text import find_name_index, to_key
from clearcbm.utils.arrays import Array, BoolArray, FloatArray, IntArray
from clearcbm.utils.errors import InputError, format_list


@dataclass(frozen=True)
class TableDiagnostics:
    """The problems that were found while a table's columns were interpreted."""

    ambiguities: tuple[str, ...] = ()  # each stops a fit
    suggested_keywords: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of `read_table`, to resolve them
    skipped_columns: Mapping[str, str] = field(default_factory=dict)  # {column: why it is not a concept}
    concept_errors: Mapping[str, str] = field(default_factory=dict)  # {concept: error}, raised only if it is used


@dataclass(frozen=True, repr=False, kw_only=True)
class Dataset:
    """A table with one row for each image or case. Create one with `read_table`; it is accepted wherever a table is.

    Attributes
    ----------
    name : str
        The table's name in messages.
    row_numbers : array of shape (rows,)
        Each row's number as a spreadsheet shows it, or for a torch Dataset, its index.
    images : ImageCollection
        The images and their regions: `names` and `region_cells` are the cells, and `root` is the directory that
        relative paths start from. With `case`, `names` has each case's first image, and `flatten()` has them all.
    paths : list of Path or None
        Each row's image file, or None for an in-memory image.
    features : array of shape (rows, embedding_dim) or None
        Embeddings that replace the images.
    label : Column
        The label column, whose values are `classes` and whose codes are `labels`.
    binary_labels : tuple of Column
        For a multilabel task, each label, with the codes 0 for no, 1 for yes and -1 for unknown. `label` then has each
        row's stratum: the rarest minority class that it has.
    targets : tuple of Column
        What a model predicts: `binary_labels`, or else `label` alone.
    classes : tuple of str
        The class names, sorted. Grades are in their order.
    labels : array of shape (rows,)
        Indices into `classes`, with -1 for an unlabeled row.
    groups : Column or None
        The patients or lesions.
    splits : array of shape (rows,) or None
        0 for train, 1 for val and 2 for test, if the table has a split column.
    schema : ConceptSchema
        The concepts and their values.
    codes : array of shape (rows, concepts)
        Indices into each concept's values, with -1 for a missing annotation.
    annotations : array of shape (rows, scores)
        The same annotations, encoded as scores in [0, 1], with NaN for a missing one.
    covariates : tuple of Covariate
        The columns of the keyword `given`, each with its kind.
    columns : tuple of Column
        Every named column but the image, region, label, group and split. `column` returns one by name.
    column_mapping : ColumnMapping
        The columns' roles, and how their cells are interpreted.
    raw_table : RawTable
        The columns before they were interpreted.
    diagnostics : TableDiagnostics
        `skipped_columns` says why a column is not a concept. After `read_table(..., strict=False)`, `ambiguities` has
        the problems that stop a fit, and `suggested_keywords` the keywords that most likely resolve them.
    pooling : ReaderPooling or None
        After `pool_readers`, the cases, if any image has several rows.
    is_repeat : array of shape (rows,)
        True for a row that is pooled into an earlier row's case.
    has_no_lesion : array of shape (rows,)
        In a table with regions, True for a row with neither a label nor a region, such as a normal scan.

    Examples
    --------
    >>> import pandas as pd
    >>> from clearcbm import read_table
    >>> dataset = read_table(pd.DataFrame({
    ...     "image": ["1.jpg", "2.jpg", "3.jpg", "4.jpg"],
    ...     "label": ["melanoma", "nevus", "nevus", None],
    ...     "veil": ["yes", None, "yes", "no"],
    ... }))
    >>> len(dataset)
    4
    >>> dataset.labels.tolist()
    [0, 1, 1, -1]
    >>> dataset.codes.tolist()
    [[1], [-1], [1], [0]]
    >>> dataset.column("veil").cells()
    ['yes', '', 'yes', 'no']
    """

    raw_table: RawTable
    column_mapping: ColumnMapping
    images: ImageCollection
    label: Column
    binary_labels: tuple[Column, ...] = ()
    columns: tuple[Column, ...]
    schema: ConceptSchema = field(default_factory=lambda: ConceptSchema(()))
    groups: Column | None = None
    splits: IntArray | None = None
    features: Array | None = None
    pooling: ReaderPooling | None = None
    codebook_options: dict[str, Any] = field(default_factory=dict)  # see `Codebook.fit_options`
    diagnostics: TableDiagnostics = field(default_factory=TableDiagnostics)

    def __len__(self) -> int:
        return len(self.raw_table)

    def __repr__(self) -> str:
        return f"Dataset({self.name!r}: {len(self):,} rows, {len(self.classes)} classes, {len(self.schema)} concepts)"

    @property
    def name(self) -> str:
        return self.raw_table.name

    @property
    def row_numbers(self) -> IntArray:
        return self.raw_table.row_numbers

    @cached_property
    def paths(self) -> list[Path | None]:
        return [image if isinstance(image, Path) else None for image in self.images.whole_images]

    @property
    def targets(self) -> tuple[Column, ...]:
        return self.binary_labels or (self.label,)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.label.values

    @property
    def labels(self) -> IntArray:
        return self.label.codes

    @cached_property
    def codes(self) -> IntArray:
        return self.schema.decode_annotations(self.annotations)

    @cached_property
    def annotations(self) -> FloatArray:
        return read_annotations(self, self.schema)

    @cached_property
    def covariates(self) -> tuple[Covariate, ...]:
        columns = map(self.column, self.column_mapping.covariates)
        return tuple(infer_covariate(column.name, column.values) for column in columns)

    @property
    def is_repeat(self) -> BoolArray:
        return np.zeros(len(self), dtype=bool) if self.pooling is None else self.pooling.is_repeat

    @cached_property
    def has_no_lesion(self) -> BoolArray:
        if self.images.region_cells is None:
            return np.zeros(len(self), dtype=bool)
        return (self.labels == MISSING) & np.array([not cell for cell in self.images.region_cells], dtype=bool)

    def column(self, name: str) -> Column:
        """Return any column but the image, the region and the split.

        Parameters
        ----------
        name : str
            Its name, in any letter case.

        Returns
        -------
        Column
            Its distinct `values`, each row's index into them as `codes`, and each row's text from `cells()`.
        """
        columns = [*self.columns, *self.targets]
        if self.groups:
            columns.append(self.groups)
        names = [column.name for column in columns]
        return columns[find_name_index(name, names, f"{self.name} column")]

    def format_rows(self, indices: Sequence[int] | IntArray) -> str:
        """Format rows for a message, as 'row 7' or 'rows 7, 9'.

        Parameters
        ----------
        indices : sequence of int
            The rows' indices, from 0. The text has their `row_numbers`.
        """
        noun = "row" if len(indices) == 1 else "rows"
        return f"{noun} {format_list(self.row_numbers[indices].tolist())}"

    def replace_columns(self, columns: Iterable[Column]) -> "Dataset":
        """Return a copy with more columns.

        Parameters
        ----------
        columns : iterable of Column
            Each replaces any column of the same name.
        """
        column_by_key = {to_key(column.name): column for column in (*self.columns, *columns)}
        return replace(self, columns=tuple(column_by_key.values()))

    def replace_task(self, task: str | None, order: Sequence[str] | None = None) -> "Dataset":
        """Return a copy for another task, with its `classes` in the task's order.

        Parameters
        ----------
        task, order
            As in `read_table`.
        """
        column_mapping = replace(self.column_mapping, task=task, order=tuple(order or ()))
        label = order_grades(self.label, column_mapping.order) if column_mapping.task_spec.is_ordered else self.label
        return replace(self, column_mapping=column_mapping, label=label)

    def replace_targets(self, targets: Sequence[Column]) -> "Dataset":
        """Return a copy with other labels.

        Parameters
        ----------
        targets : sequence of Column
            One for each of the current `targets`.
        """
        if not self.binary_labels:
            return replace(self, label=targets[0])
        return replace(self, binary_labels=tuple(targets), label=compute_label_strata(targets))

    def attach_features(self, features: FeatureSource | None) -> "Dataset":
        """Return a copy whose images are replaced by embeddings.

        Parameters
        ----------
        features : array of shape (rows, embedding_dim), str, Path or None
            One row for each row of the table. With `case`, one for each image is accepted too. None changes nothing.
        """
        if features is None:
            return self
        layouts = self.images.get_feature_layouts()
        row_count = len(open_features(features, validate_values=False))
        used_rows = layouts.get(row_count)
        if used_rows is not None and (used_rows == MISSING).any():
            row_numbers = self.images.flatten().row_numbers[used_rows == MISSING]
            raise InputError(
                f"{self.name}, row {format_list(row_numbers.tolist())}: the case has no image, so it has no features. "
                "Name its images, or delete it"
            )
        expected_count = row_count if row_count in layouts else max(layouts)
        return replace(self, features=open_features(features, expected_count, used_rows=used_rows))

    def select_features(self, image_indices: IntArray) -> Array:
        """Return the rows of `features` that belong to some images.

        Parameters
        ----------
        image_indices : array of int
            Indices into `images.flatten()`.
        """
        assert self.features is not None
        rows = self.images.get_feature_layouts()[len(self.features)][image_indices]
        is_whole_array = np.array_equal(rows, np.arange(len(self.features)))  # which then needs no copy
        return np.asarray(self.features if is_whole_array else self.features[rows])

    def pool_readers(self) -> "Dataset":
        """Return a copy in which the rows of each image are one case, which its first row represents.

        Every row of a case has the mean of its readers' annotations, and their most frequent label or median grade.
        """
        if self.pooling is not None:
            return self
        pooling = find_reader_pooling(self.images, self.features, self.splits, self.labels)
        if pooling is None:
            return self
        groups = self.groups
        if groups:
            groups = replace(groups, codes=pooling.fill_missing_values(groups.codes, ~groups.is_filled))
        if self.column_mapping.task_spec.is_ordered:
            label = order_grades(self.label, self.column_mapping.order)
            targets = [replace(label, codes=pooling.compute_median_grades(label.codes))]
        else:
            targets = [replace(target, codes=pooling.vote_labels(target.codes)) for target in self.targets]
        return replace(self, pooling=pooling, groups=groups).replace_targets(targets)
