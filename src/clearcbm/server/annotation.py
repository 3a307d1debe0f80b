"""The service of the `annotate` command. It has no model, and assigns the table's splits before any annotation."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from clearcbm.data.codebook import ConceptSpec
from clearcbm.data.column_mapping import ColumnMapping
from clearcbm.data.fingerprints import FingerprintIndex
from clearcbm.data.labels import build_label_column, compute_label_strata
from clearcbm.data.schema import MISSING, Concept, ConceptSchema
from clearcbm.data.splits import SPLIT_NAMES, TEST, TRAIN, VAL, assign_splits, link_rows
from clearcbm.data.tables.labels import CODE_BY_WORD
from clearcbm.data.tables.reading import TableOptions, parse_name_list, read_dataset, read_raw_table, resolve_codebook
from clearcbm.data.tables.roles import GROUP_COLUMN
from clearcbm.data.text import to_key
from clearcbm.data.validation import check_cells
from clearcbm.server.case_identity import ContentIdCache
from clearcbm.server.event_store import LABEL_FIELD, RequestContext
from clearcbm.server.export_table import ExportTable, TableSource
from clearcbm.server.field_schema import FieldSchema
from clearcbm.server.service import CaseInput, ReviewService, build_case_input
from clearcbm.utils.arrays import IntArray
from clearcbm.utils.errors import InputError, format_list, format_option
from clearcbm.utils.progress import log

RESERVED_COLUMNS = (ColumnMapping.image, ColumnMapping.label, ColumnMapping.split, GROUP_COLUMN)
# The (train, val, test) fractions of the table's training rows, by (has val rows, has test rows), as in `fit`.
SPLIT_FRACTIONS = {
    (False, False): (0.6, 0.2, 0.2),
    (False, True): (0.75, 0.25, 0),
    (True, False): (0.75, 0, 0.25),
}


class AnnotationInputs:
    """The `CaseProvider` for a table with class labels and a codebook with the concepts to annotate."""

    def __init__(self, table_path: Path, options: TableOptions) -> None:
        """Read the table. `options["concepts"]` selects the concepts to ask for, and the export keeps the others."""
        codebook = resolve_codebook(options)
        if not codebook.concepts:
            raise InputError(
                'the codebook has no concept to annotate: add one, such as [concepts.streaks] with values = ["absent", '
                '"regular", "irregular"]'
            )
        if to_key(ColumnMapping.split) in map(to_key, codebook.ignore or ()):
            raise InputError(
                "the export needs the column 'split' to hold out the scoring sample: remove it from `ignore`"
            )
        raw_table = read_raw_table(table_path, codebook)
        existing_names = [
            spec.name
            for spec in codebook.concepts
            if raw_table.find_column(spec.column) or raw_table.find_column(spec.name)
        ]
        dataset = read_dataset(table_path, options | TableOptions(concepts=existing_names))
        inferred_concepts = {concept.name: concept for concept in dataset.schema.concepts}
        schema = ConceptSchema(
            tuple(
                spec.concept or inferred_concepts.get(spec.name) or _create_binary_concept(spec)
                for spec in codebook.concepts
            )
        )
        _validate_concept_names(schema)
        diagnostics = replace(dataset.diagnostics, skipped_columns={})
        report = check_cells(replace(dataset, schema=schema, diagnostics=diagnostics).pool_readers())
        report.raise_errors(dataset)

        specs = {spec.name: spec for spec in (*codebook.concepts, *dataset.column_mapping.concepts)}
        column_mapping = replace(dataset.column_mapping, concepts=tuple(specs.values()))
        self.table_path = table_path
        self.dataset = dataset
        self._fill_down = codebook.fill_down
        self.export_schema = FieldSchema(column_mapping, schema, dataset.classes, dataset.covariates)
        requested_names = parse_name_list(options.get("concepts")) or schema.names
        requested_concepts = (schema.concepts[index] for index in sorted(set(map(schema.get_index, requested_names))))
        self.field_schema = replace(self.export_schema, concept_schema=ConceptSchema(tuple(requested_concepts)))

    def iter_cases(self, field_schema: FieldSchema, content_ids: ContentIdCache) -> Iterator[CaseInput]:
        for name, source in zip(self.dataset.images.names, self.dataset.images.sources, strict=True):
            yield build_case_input(name, source, content_ids)

    def read_tables(self, field_schema: FieldSchema, content_ids: ContentIdCache) -> ExportTable:
        source = TableSource(self.table_path, self.dataset.images.root, fill_down=self._fill_down)
        return ExportTable(self.export_schema, [source], content_ids)

    def validate_table(self, table: ExportTable, case_count: int) -> None:
        if table.sources_without_images:
            raise InputError(
                f"{self.table_path}: none of its images was found relative to {self.dataset.images.root}: pass their "
                f"root directory as {format_option('root')}"
            )


class AnnotationService(ReviewService):
    has_model = False

    def __init__(self, inputs: AnnotationInputs, store_directory: Path, seed: int, export_only: bool = False) -> None:
        self.inputs = inputs
        self.seed = seed
        super().__init__(inputs.field_schema, inputs, store_directory, export_only)

    def finish_case(self, case_id: str, context: RequestContext = RequestContext()) -> int:
        """Mark the case as finished and return the event's id. Concepts with no value stay missing."""
        return self._save_event(case_id, {}, context)

    def get_invalid_value_warnings(self) -> list[str]:
        """Return a warning that lists the saved annotations that the current codebook rejects, if there are any."""
        invalid_counts = Counter(
            f"{field}={value}"
            for review in self.get_reviews().values()
            for field, value in review.interventions.items()
            if not self.inputs.export_schema.is_valid_value(field, value)
        )
        if not invalid_counts:
            return []
        items = format_list(f"{annotation} ({count:,})" for annotation, count in invalid_counts.most_common())
        return [f"The codebook no longer has these saved values, so they are ignored until it does again: {items}."]

    def _complete_table(self, table: ExportTable) -> ExportTable:
        new_splits = fill_split_column(table, self.event_store.get_splits(), self.seed)
        if new_splits and not self.export_only:
            self.event_store.add_splits(new_splits)
        return table

    def _register_uploads(self) -> None:
        """Skip the uploads, because they have no class label."""


def fill_split_column(table: ExportTable, stored_splits: Mapping[str, str], seed: int) -> dict[str, str]:
    """Split the training rows of `table` at random, and return the new assignments by content id.

    `stored_splits` take precedence, so that adding rows never moves an actively selected row to the test split.
    """
    content_ids = get_row_content_ids(table)
    splits = np.array([table.get_split(row) for row in table.rows])
    fractions = SPLIT_FRACTIONS.get((VAL in splits, TEST in splits))
    if fractions is None:
        return {}
    groups = compute_row_groups(table)
    labels = _encode_strata(table)
    group_splits = np.full(len(groups), TRAIN)
    is_eligible = (splits == TRAIN) & (labels >= 0)
    if is_eligible.any():
        group_splits[groups[is_eligible]] = assign_splits(groups[is_eligible], labels[is_eligible], fractions, seed)
    group_splits[groups[splits != TRAIN]] = TRAIN  # `fit` handles duplicates of a held-out image
    stored_assignments = [
        (index, SPLIT_NAMES.index(stored_splits[content_id]))
        for index, content_id in enumerate(content_ids)
        if content_id in stored_splits
    ]
    # TRAIN is assigned last, so it takes precedence in groups that have been merged since.
    for index, split in sorted(stored_assignments, key=lambda assignment: -assignment[1]):
        group_splits[groups[index]] = split
    new_splits = {}
    for index in np.flatnonzero(splits == TRAIN).tolist():
        split_name = SPLIT_NAMES[group_splits[groups[index]]]
        table.set_cell(table.rows[index], table.column_mapping.split, split_name)
        if content_ids[index] and content_ids[index] not in stored_splits:
            new_splits[content_ids[index]] = split_name
    return new_splits


def get_row_content_ids(table: ExportTable) -> list[str]:
    """Return the content id of each row of `table`, or "" for a row whose file is missing."""
    content_ids = {id(row): key for key, rows in table.rows_by_content.items() for row in rows if isinstance(key, str)}
    return [content_ids.get(id(row), "") for row in table.rows]


def compute_row_groups(table: ExportTable) -> IntArray:
    """Return a group index for each row. Rows that share a content id, an image path or a group cell are linked."""
    paths = [table.source_columns.list_image_paths(row.lines) or [""] for row in table.rows]
    row_indices = np.repeat(np.arange(len(paths)), list(map(len, paths)))
    path_codes, _ = FingerprintIndex().link_cases(_encode_cells(chain.from_iterable(paths)), row_indices, len(paths))
    group_keys = (to_key(table.get_cell(row, GROUP_COLUMN)) for row in table.rows)
    return link_rows(_encode_cells(get_row_content_ids(table)), path_codes, _encode_cells(group_keys))


def _encode_strata(table: ExportTable) -> IntArray:
    """Return the code of each row's class or, as in `fit`, of the stratum of its yes/no labels; -1 if it has none."""
    labels = [
        build_label_column(
            name, np.array([CODE_BY_WORD.get(table.get_field_value(row, field), MISSING) for row in table.rows])
        )
        for name, field in table.field_schema.label_fields.items()
    ]
    if labels:
        return compute_label_strata(labels).codes
    return _encode_cells(table.get_field_value(row, LABEL_FIELD) for row in table.rows)


def _encode_cells(cells: Iterable[str]) -> IntArray:
    """Return an integer code for each of `cells`, with -1 for an empty cell."""
    codes = {"": -1}
    return np.array([codes.setdefault(cell, len(codes)) for cell in cells])


def _create_binary_concept(spec: ConceptSpec) -> Concept:
    log.warning(f"The codebook gives {spec.name!r} no `values` or `range`, so it is a binary concept (yes or no).")
    return Concept(spec.name, description=spec.about)


def _validate_concept_names(schema: ConceptSchema) -> None:
    reserved_names = [name for name in schema.names if to_key(name) in RESERVED_COLUMNS]
    if reserved_names:
        raise InputError(
            f"the column name {format_list(map(repr, reserved_names))} is reserved for the export: rename that concept"
        )
