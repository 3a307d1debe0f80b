"""Reading tables for a fitted model, with its stored column mapping unless a codebook or an option overrides it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np

from clearcbm.data.codebook import Codebook
from clearcbm.data.column_mapping import (
    REVIEW_TIME_COLUMN,
    ColumnMapping,
    decode_templates,
    encode_templates,
    get_scale_column_name,
)
from clearcbm.data.column_values import CODEBOOK_HINT, get_missing_keys, is_qualified_by
from clearcbm.data.dataset import Dataset
from clearcbm.data.encoding import format_annotations
from clearcbm.data.images.bags import BagCollection
from clearcbm.data.images.collection import ImageCollection
from clearcbm.data.images.paths import PathResolver
from clearcbm.data.images.regions import UNEXPECTED_REGION_ERROR
from clearcbm.data.schema import MISSING, ConceptSchema
from clearcbm.data.splits import SPLIT_NAMES
from clearcbm.data.tables.ambiguities import Ambiguity, check_case_ids, check_groups
from clearcbm.data.tables.cases import CASE_COLUMN
from clearcbm.data.tables.columns import Column, RawTable, read_columns
from clearcbm.data.tables.concepts import derive_concept_column
from clearcbm.data.tables.grid import Grid, TableSource, open_grid, unescape_formula
from clearcbm.data.tables.labels import freeze_label_spec
from clearcbm.data.tables.reading import (
    TableOptions,
    build_dataset,
    read_raw_table,
    resolve_codebook,
    resolve_image_root,
)
from clearcbm.data.tables.roles import GROUP_COLUMN, REGION_COLUMN, ColumnRoles, get_region_column_name
from clearcbm.data.tables.templates import (
    can_render_template,
    list_possible_columns,
    list_template_columns,
    match_views,
)
from clearcbm.data.text import to_key
from clearcbm.data.validation import check_regions
from clearcbm.utils.arrays import iter_batches
from clearcbm.utils.errors import InputError, format_list, format_option
from clearcbm.utils.files import escape_formula
from clearcbm.utils.progress import log

CHUNK_ROWS = 4096


def freeze_column_mapping(dataset: Dataset) -> ColumnMapping:
    """Return the column mapping that a model stores, with each catch-all `*` expanded to its matches in `dataset`.

    Otherwise another site's term for melanoma would silently match a class such as "other".
    """
    column_mapping = dataset.column_mapping

    def get_raw_values(column_name: str) -> tuple[str, ...]:
        column = dataset.raw_table.find_column(column_name)
        return column.normalize_values(column_mapping.unknown).values if column else ()

    specs = tuple(
        replace(spec, values=spec.values.expand_catch_all(get_raw_values(spec.column)))
        for spec in column_mapping.concepts
    )
    classes = column_mapping.classes.expand_catch_all(column_mapping.one_hot or get_raw_values(column_mapping.label))
    labels = tuple(freeze_label_spec(dataset.raw_table, spec, column_mapping.unknown) for spec in column_mapping.labels)
    return replace(column_mapping, classes=classes, labels=labels, concepts=specs)


def update_mapping_after_calibration(column_mapping: ColumnMapping, dataset: Dataset) -> ColumnMapping:
    """Return the mapping of a model calibrated on `dataset`. It adopts the site's recodings and scales, if any."""
    site = dataset.column_mapping
    if all(getattr(site, name) == getattr(column_mapping, name) for name in ("classes", "labels", "concepts")):
        unknown = tuple(dict.fromkeys([*column_mapping.unknown, *(item for item in site.unknown if "=" in item)]))
        return replace(column_mapping, unknown=unknown, accept=site.accept, unannotated=site.unannotated)
    region = site.region or column_mapping.region
    site_mapping = replace(freeze_column_mapping(dataset), task=column_mapping.task, order=column_mapping.order)
    if column_mapping.views:  # the site's table may lack some
        site_mapping, region = replace(site_mapping, image=column_mapping.image), column_mapping.region
    return replace(site_mapping, covariates=column_mapping.covariates, region=region)


def to_codebook(column_mapping: ColumnMapping) -> Codebook:
    """Convert `column_mapping` to a codebook, without its concepts and covariates."""
    return Codebook(
        image=column_mapping.image,
        label=column_mapping.label_columns,
        task=column_mapping.task,
        order=column_mapping.order,
        split=column_mapping.split,
        group=column_mapping.group,
        case=column_mapping.case,
        region=column_mapping.region,
        unknown=column_mapping.unknown,
        blank_absent=column_mapping.blank_absent,
        blank_unknown=column_mapping.blank_unknown,
        accept=column_mapping.accept,
        unannotated=column_mapping.unannotated,
        classes=column_mapping.classes,
        labels=column_mapping.labels,
    )


def apply_site_concepts(column_mapping: ColumnMapping, schema: ConceptSchema, codebook: Codebook) -> ColumnMapping:
    """Replace the concept specs of `column_mapping` if `codebook` has any, and reset its empty-cell meanings."""
    if codebook.concepts is None:
        return column_mapping
    concept_keys = set(map(to_key, schema.names))
    specs = tuple(spec for spec in codebook.concepts if to_key(spec.name) in concept_keys)
    return replace(column_mapping, concepts=specs, declared_concepts_only=True, blank_absent=(), blank_unknown=())


def apply_site_codebook(column_mapping: ColumnMapping, schema: ConceptSchema, codebook: Codebook) -> ColumnMapping:
    """Override a model's `column_mapping` with a site's `codebook`, for `read_table_chunks`."""
    if codebook.region and not column_mapping.region:
        raise InputError(UNEXPECTED_REGION_ERROR)
    column_mapping = apply_site_concepts(column_mapping, schema, codebook)
    merged = codebook.merge_over(to_codebook(column_mapping))
    return replace(
        column_mapping,
        image=merged.image or column_mapping.image,
        case=merged.case,
        region=merged.region,
        unknown=merged.unknown or (),
        blank_absent=merged.blank_absent or (),
        blank_unknown=merged.blank_unknown or (),
        accept=merged.accept or (),
        unannotated=merged.unannotated or (),
        fill_down=codebook.fill_down or (),
        image_is_explicit=codebook.image is not None,
    )


def read_table_for_model(
    column_mapping: ColumnMapping,
    schema: ConceptSchema,
    source: TableSource,
    needs_image: bool = True,
    needs_label: bool = True,
    **options: Unpack[TableOptions],
) -> Dataset:
    """Read a whole table. The model defines the concepts and covariates, so neither is inferred or checked here."""
    user_codebook = resolve_codebook(options)
    site_mapping = apply_site_concepts(column_mapping, schema, user_codebook)
    model_codebook = to_codebook(site_mapping)
    table = read_raw_table(source, user_codebook.merge_over(model_codebook))
    roles = ColumnRoles(table, user_codebook, model_codebook, column_mapping.views)
    table = roles.table
    dataset, ambiguities = build_dataset(source, roles, options, needs_image, needs_label)
    if dataset.groups and needs_label:  # groups matter only for calibration and evaluation, which need labels
        ambiguities += check_groups(table, dataset.groups, dataset.column_mapping)
    _raise_ambiguities(table, ambiguities)
    _log_warnings(table.name, [*table.warnings, *_describe_absent_views(roles)])
    for spec in site_mapping.concepts:
        # A spec that is not the model's was written for this table, so its column must exist.
        if spec not in column_mapping.concepts and not table.find_column(spec.name):
            table.require_column(spec.column, f"Correct the codebook's concept {spec.name!r}, or delete it")
    _warn_unmatched_concepts(table, user_codebook, schema)
    table_mapping = replace(
        dataset.column_mapping,
        concepts=site_mapping.concepts,
        declared_concepts_only=site_mapping.declared_concepts_only,
    )
    return _add_concept_columns(replace(dataset, column_mapping=table_mapping), schema.names)


def align_views(dataset: Dataset, column_mapping: ColumnMapping) -> Dataset:
    """Return `dataset`, which may have been read for another model, with the views of a model's `column_mapping`.

    If it has as many views under other names, they match by position.
    """
    views, model_views = dataset.column_mapping.views, column_mapping.views
    if views == model_views or (len(views) == len(model_views) and match_views(views, model_views) == views):
        return dataset
    if dataset.features is not None or dataset.column_mapping.case:
        if not model_views:
            return dataset
        raise InputError(
            f"{dataset.name} was read with other views than the model's: pass {format_option('image', model_views)} "
            "to read_table"
        )
    roles = ColumnRoles(dataset.raw_table, Codebook(), replace(to_codebook(column_mapping), case=None), model_views)
    images, _ = roles.read_images(dataset.images.resolver, is_required=True)
    table_mapping = replace(dataset.column_mapping, image=column_mapping.image, views=model_views)
    return replace(dataset, images=images, column_mapping=table_mapping)


def read_table_chunks(
    source: TableSource,
    column_mapping: ColumnMapping,
    root: str | Path | None,
    columns: Collection[str],
    needs_images: bool,
    keep: Sequence[str] = (),
) -> Iterator[Dataset]:
    """Stream a table for prediction, CHUNK_ROWS rows at a time, with its images and any of `columns` that it has.

    Labels are not read. Without an image column, each row is named by its number. The columns in `keep` are available
    only in `Dataset.raw_table`. A table of cases is one chunk, since a case's rows need not be adjacent.
    So is a table of views with features, whose rows are matched to all its images.
    """
    source_names = [spec.column for spec in map(column_mapping.find_concept_spec, columns) if spec]
    grid = open_grid(source, [*list_possible_columns(column_mapping.image), *columns, *source_names])
    _log_warnings(grid.name, grid.warnings)
    requested_keys = set(map(to_key, [*columns, *(f"_{name}" for name in columns)]))
    kept_names = RawTable(grid.name, grid.header, (), np.arange(0)).rejoin_names(keep)
    auxiliary_names = [*source_names, *kept_names, *map(get_scale_column_name, columns)]
    selected_keys = requested_keys | set(
        map(to_key, [*auxiliary_names, *_list_role_names(column_mapping, grid.header)])
    )
    indices = [index for index, name in enumerate(grid.header) if to_key(name) in selected_keys]
    header = [grid.header[index] for index in indices]
    user_codebook = Codebook(
        image=column_mapping.image if column_mapping.image_is_explicit else None, fill_down=column_mapping.fill_down
    )
    path_resolver = PathResolver(resolve_image_root(source, root))
    is_one_chunk = column_mapping.case or (column_mapping.views and not needs_images)
    for chunk_index, batch in enumerate([grid.rows] if is_one_chunk else iter_batches(grid.rows, CHUNK_ROWS)):
        rows = ((row_number, [row[index] for index in indices]) for row_number, row in batch)
        table = RawTable(
            grid.name, grid.header, *read_columns(Grid(grid.name, header, rows)), (), grid.in_memory_images
        )
        roles = ColumnRoles(table, user_codebook, to_codebook(column_mapping), column_mapping.views)
        table = roles.table
        if chunk_index == 0:
            _log_warnings(table.name, _describe_absent_views(roles))
        images, box_ambiguity = roles.read_images(path_resolver, needs_images, needs_regions=needs_images)
        id_ambiguity = check_case_ids(table, roles.cases.column_name, column_mapping.accept) if roles.cases else None
        _raise_ambiguities(table, list(filter(None, [id_ambiguity, box_ambiguity])))
        requested_columns = (column for column in table.columns if to_key(column.name) in requested_keys)
        if not roles.has_image_names:
            images = images.name_by_row_numbers()
        dataset = Dataset(
            column_mapping=column_mapping,
            images=images,
            label=Column(column_mapping.label, (), np.full(len(table), MISSING)),
            columns=tuple(column.normalize_values(column_mapping.unknown) for column in requested_columns),
            raw_table=table,
        )
        yield _add_concept_columns(dataset, columns)


def _list_role_names(column_mapping: ColumnMapping, header: Sequence[str]) -> list[str]:
    """Return the names of the columns that may hold the images, the cases, the regions or the form status."""
    names = [column_mapping.image, *list_template_columns(column_mapping.image), ColumnMapping.image]
    names += [*column_mapping.views, *map(get_region_column_name, column_mapping.views)]  # as in a review export
    if column_mapping.case:
        names += [column_mapping.case, CASE_COLUMN]
    if column_mapping.region:
        names += [column_mapping.region, *list_template_columns(column_mapping.region), REGION_COLUMN]
    option_text = to_key(f"{column_mapping.image} {column_mapping.region or ''}")  # it may list several views
    names += [name for name in header if name and to_key(name) in option_text]
    return names + [name for name in header if any(is_qualified_by(item, name) for item in column_mapping.unannotated)]


def _add_concept_columns(dataset: Dataset, concept_names: Collection[str]) -> Dataset:
    """Derive the columns of `concept_names`. An ambiguity is deferred until its concept is used."""
    table = dataset.raw_table
    column_mapping = dataset.column_mapping
    if table.is_review_export:
        column_mapping = replace(column_mapping, blank_absent=())
    columns = []
    errors = {}
    for spec in filter(None, map(column_mapping.find_concept_spec, concept_names)):
        derived = derive_concept_column(table, spec, column_mapping)
        if derived:
            columns.append(derived.column)
        if derived and derived.ambiguity:
            errors[spec.name] = derived.ambiguity.message
    diagnostics = replace(dataset.diagnostics, concept_errors=errors)
    return replace(dataset.replace_columns(columns), column_mapping=column_mapping, diagnostics=diagnostics)


def _raise_ambiguities(table: RawTable, ambiguities: Sequence[Ambiguity]) -> None:
    lines = [f"{table.name}: {ambiguity.message}" for ambiguity in ambiguities]
    if lines:
        raise InputError("\n".join([*lines, CODEBOOK_HINT]))


def _describe_absent_views(roles: ColumnRoles) -> list[str]:
    """Describe the model's views that have no column in the table, unless the user omitted them."""
    names = [name for name in roles.image_templates if name and not can_render_template(roles.table, name)]
    if not names or not roles.has_image_names:
        return []
    return [
        f"there is no column for {format_list(map(repr, names))}, so every case lacks that view. If it has another "
        f"name, list each view's column with {format_option('image')}"
    ]


def _log_warnings(table_name: str, warnings: Sequence[str]) -> None:
    for warning in warnings:
        log.warning(f"{table_name}: {warning}")


def _warn_unmatched_concepts(table: RawTable, codebook: Codebook, schema: ConceptSchema) -> None:
    if codebook.concepts is None:
        return
    declared_names = [spec.name for spec in codebook.concepts]
    if extra_names := _find_absent_names(declared_names, schema.names):
        log.warning(f"The model has no concept {format_list(map(repr, extra_names))}, so the codebook's is not used.")
    if undeclared_names := list(filter(table.find_column, _find_absent_names(schema.names, declared_names))):
        names = format_list(map(repr, undeclared_names))
        log.warning(f"{table.name}: {names} is not in the codebook, so it is treated as missing.")


def _find_absent_names(names: Sequence[str], reference_names: Sequence[str]) -> list[str]:
    reference_keys = set(map(to_key, reference_names))
    return [name for name in names if to_key(name) not in reference_keys]


def build_canonical_grid(
    column_mapping: ColumnMapping, schema: ConceptSchema, path: Path, needs_image: bool, **options: Unpack[TableOptions]
) -> Grid:
    """Translate a table to the default column names and the model's values, so that it needs no codebook.

    The original columns follow, each with an underscore prefix. One that lists yes/no labels keeps its name.
    """
    dataset = read_table_for_model(column_mapping, schema, path, needs_image, needs_label=False, **options)
    if needs_image:
        check_regions(dataset, column_mapping.region)
    mapping = build_canonical_mapping(replace(column_mapping, case=dataset.column_mapping.case))
    line_numbers, raw_cells = _read_raw_cells(path, dataset)
    columns = _format_label_columns(dataset)
    if dataset.splits is not None:
        columns[ColumnMapping.split] = [SPLIT_NAMES[split] for split in dataset.splits]
    if dataset.groups is not None:
        columns[GROUP_COLUMN] = dataset.groups.cells()
    columns |= {concept.name: format_annotations(dataset, concept) for concept in schema.concepts}
    if isinstance(dataset.images, BagCollection) and dataset.images.ids:
        columns[CASE_COLUMN] = list(dataset.images.ids)
        case_indices = _find_case_indices(dataset, raw_cells)
        columns = {name: [cells[index] for index in case_indices] for name, cells in columns.items()}
    image_columns, region_columns = _build_image_columns(dataset.images, line_numbers, mapping)
    columns = image_columns | columns | region_columns
    label_keys = {to_key(spec.column) for spec in dataset.column_mapping.labels}
    canonical_keys = set(map(to_key, columns))
    for name, cells in raw_cells.items():
        if to_key(name) in label_keys - canonical_keys:
            columns[name] = cells
        elif cells != columns.get(name) and to_key(name) not in label_keys:
            columns.setdefault(name if to_key(name) == REVIEW_TIME_COLUMN else _add_underscore_prefix(name), cells)
    rows = ([str(escape_formula(cell)) for cell in row] for row in zip(*columns.values(), strict=True))
    return Grid(dataset.name, list(columns), zip(line_numbers, rows, strict=True))


def _find_case_indices(dataset: Dataset, raw_cells: dict[str, list[str]]) -> list[int]:
    """Return the row of `dataset` for each line of its table. An empty case id, if accepted, means the one above."""
    cells_by_key = {to_key(name): cells for name, cells in raw_cells.items()}
    case_cells = cells_by_key.get(to_key(dataset.column_mapping.case)) or cells_by_key[CASE_COLUMN]
    index_by_key: dict[str, int] = {}
    indices: list[int] = []
    for key in map(to_key, case_cells):
        indices.append(index_by_key.setdefault(key, len(index_by_key)) if key else indices[-1])
    return indices


def _build_image_columns(
    images: ImageCollection, line_numbers: Sequence[int], mapping: ColumnMapping
) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Return the image columns and the region columns of the canonical `mapping`, with a cell for each line."""
    members = images.flatten()
    slots = images.select_sources(np.arange(len(images))).slots.tolist()
    positions = list(zip(members.row_numbers.tolist(), slots, strict=True))

    def build_columns(names: Sequence[str], member_cells: Sequence[str]) -> dict[str, list[str]]:
        cells = dict(zip(positions, member_cells, strict=True))
        return {name: [cells.get((number, slot), "") for number in line_numbers] for slot, name in enumerate(names)}

    image_columns = build_columns(decode_templates(mapping.image), members.names)
    if members.region_cells is None:
        return image_columns, {}
    return image_columns, build_columns(decode_templates(mapping.region or REGION_COLUMN), members.region_cells)


def _format_label_columns(dataset: Dataset) -> dict[str, list[str]]:
    """Return the column of classes, or a column of yes and no for each label of a multilabel task."""
    columns = {label.name: replace(label, values=("no", "yes")).cells() for label in dataset.binary_labels}
    return columns or {ColumnMapping.label: dataset.label.cells()}


def build_canonical_mapping(column_mapping: ColumnMapping) -> ColumnMapping:
    """Return the column mapping of the output of `build_canonical_grid`."""
    views = column_mapping.views
    return ColumnMapping(
        image=encode_templates(views or ColumnMapping.image),
        views=views,
        case=column_mapping.case and CASE_COLUMN,
        region=column_mapping.region and encode_templates(list(map(get_region_column_name, views)) or REGION_COLUMN),
        covariates=tuple(map(_add_underscore_prefix, column_mapping.covariates)),
    )


def build_canonical_header(column_mapping: ColumnMapping, schema: ConceptSchema) -> list[str]:
    """Return the default names of the columns that `column_mapping` requires."""
    split = [ColumnMapping.split] if column_mapping.split != ColumnMapping.split else []
    group = [GROUP_COLUMN] if column_mapping.group else []
    mapping = build_canonical_mapping(column_mapping)
    regions = decode_templates(mapping.region) if mapping.region else ()
    labels = [spec.name for spec in column_mapping.labels] or [ColumnMapping.label]
    return [*decode_templates(mapping.image), *labels, *split, *group, *schema.names, *regions]


def _add_underscore_prefix(name: str) -> str:
    return name if name.startswith("_") else f"_{name}"


def _read_raw_cells(path: Path, dataset: Dataset) -> tuple[list[int], dict[str, list[str]]]:
    """Return each line's number and each column's cells, without the missing-value markers of the codebook."""
    grid = open_grid(path, [column.name for column in dataset.columns])
    rows = dict(grid.rows)
    missing_keys = [get_missing_keys(name, dataset.column_mapping.unknown) for name in grid.header]
    return list(rows), {
        name: [
            "" if to_key(row[index]) in missing_keys[index] else unescape_formula(row[index]) for row in rows.values()
        ]
        for index, name in enumerate(grid.header)
        if name
    }
