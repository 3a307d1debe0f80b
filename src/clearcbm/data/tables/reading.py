"""`read_table`: reading a user's table into a `Dataset`, according to its options and its codebook."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

import numpy as np

from clearcbm.data.codebook import Codebook, CodebookSource, read_codebook
from clearcbm.data.column_mapping import ColumnMapping, encode_templates
from clearcbm.data.column_values import COLUMN_VALUE_KEYS, is_accepted, is_qualified_by, qualify_values, split_items
from clearcbm.data.covariates import MAX_CATEGORIES
from clearcbm.data.dataset import Dataset, TableDiagnostics
from clearcbm.data.features import FeatureSource
from clearcbm.data.images.paths import PathResolver
from clearcbm.data.labels import compute_label_strata
from clearcbm.data.numeric_values import parse_quantity
from clearcbm.data.schema import ConceptSchema
from clearcbm.data.tables.ambiguities import (
    Ambiguity,
    build_group_ambiguity,
    check_case_ids,
    check_duplicate_numbers,
    check_groups,
    check_missing_codes,
    check_multiple_classes,
    check_sparse_categories,
    check_spreadsheet_errors,
    merge_suggested_options,
    to_keyword_arguments,
)
from clearcbm.data.tables.column_inference import CONFLICT_REASON, find_group_candidates
from clearcbm.data.tables.columns import Column, RawTable, read_columns
from clearcbm.data.tables.concept_ambiguities import check_status_columns
from clearcbm.data.tables.concept_selection import resolve_concepts
from clearcbm.data.tables.grid import TableSource, open_grid
from clearcbm.data.tables.roles import ColumnRoles, format_correction_hint, list_expected_names
from clearcbm.data.tables.torch_dataset import is_torch_dataset
from clearcbm.data.task_registry import TASKS, resolve_task_name
from clearcbm.data.text import TRUE_WORDS, to_key
from clearcbm.utils.errors import InputError, format_option

NameList: TypeAlias = str | Sequence[str]  # a string is a comma-separated list

_TEMPLATE_OPTIONS = ("image", "region")
_COLUMN_OPTIONS = ("task", "split", "group", "case")
_LIST_OPTIONS = ("order", "label", "given", "ignore", "blank_absent", "blank_unknown", "fill_down", *COLUMN_VALUE_KEYS)
# A suggested value of these options is appended to the current one.
_CUMULATIVE_OPTIONS = ("ignore", "unknown", "blank_absent", "blank_unknown", "unannotated")


class TableOptions(TypedDict, total=False):
    """The keywords of `read_table`, except `strict`."""

    codebook: CodebookSource | None
    image: NameList | None
    label: NameList | None
    task: str | None
    order: NameList | None
    split: str | None
    group: str | None
    case: str | None
    region: NameList | None
    concepts: NameList | None
    given: NameList | None
    ignore: NameList | None
    root: str | Path | None
    features: FeatureSource | None
    unknown: NameList | None
    blank_absent: NameList | None
    blank_unknown: NameList | None
    accept: NameList | None
    unannotated: NameList | None
    fill_down: NameList | None


def read_table(
    source: TableSource,
    *,
    codebook: CodebookSource | None = None,
    image: NameList | None = None,
    label: NameList | None = None,
    task: str | None = None,
    order: NameList | None = None,
    split: str | None = None,
    group: str | None = None,
    case: str | None = None,
    region: NameList | None = None,
    concepts: NameList | None = None,
    given: NameList | None = None,
    ignore: NameList | None = None,
    root: str | Path | None = None,
    features: FeatureSource | None = None,
    unknown: NameList | None = None,
    blank_absent: NameList | None = None,
    blank_unknown: NameList | None = None,
    accept: NameList | None = None,
    unannotated: NameList | None = None,
    fill_down: NameList | None = None,
    strict: bool = True,
) -> Dataset:
    """Read a table with one row for each image.

    Column names are case-insensitive. Several names can be passed as a list, or as one comma-separated
    string. No image file is opened, but each item of a torch Dataset is read once.

    Parameters
    ----------
    source : str, Path, pandas.DataFrame or torch.utils.data.Dataset
        A CSV, TSV, xlsx, ods or Parquet file; a DataFrame, whose image and region columns may hold PIL images, arrays
        or tensors; or a torch Dataset of (image, concepts, label), with NaN for a missing concept.
    codebook : str, Path or dict, optional
        A TOML file that declares the meaning of the columns, or a dict of its keys. A keyword overrides its key.
    image : str or list of str, optional
        The column of image paths, or a template such as "images/{id}.jpg". Defaults to the column "image", which
        is optional if `features` is passed. Several are the fixed views of a case, and an empty cell is a missing view.
    label : str or list of str, optional
        The column of classes, or one indicator column per class. Defaults to the column "label". An empty cell
        denotes an unlabeled image. For a multilabel task: a yes/no column for each label, "COLUMN=VALUE" for a label
        that is yes where the column has that value, or one column of cells such as "A|B".
    task : "multiclass", "ordinal" or "multilabel", optional
        What the labels are: one class for a case, an ordered grade, or several yes/no labels. A model that is fitted
        on the table has this task, unless it specifies another.
    order : str or list of str, optional
        An ordinal label's grades, from the lowest to the highest. Defaults to the numeric order.
    split : str, optional
        The column that holds train, val or test. Defaults to the column "split", if it exists.
    group : str, optional
        The column of patient or lesion ids. A group never spans two splits. Defaults to the column "group", if it
        exists.
    case : str, optional
        The column of case ids. Rows with the same id are the images of one case, which is one row of the result. Its
        other cells may be repeated, filled once, or on a row with no image, but must not conflict.
    region : str or list of str, optional
        The column or template that marks each row's lesion, by a mask's path or by a box "left top right bottom" in
        pixels. The model's input is then cropped to the lesion and a margin. A template that starts with "xywh:"
        or "cxcywh:" gives boxes by their top left corner or their centre, and their width and height.
        Each fixed view needs its own.
    concepts : str or list of str, optional
        The concept columns. Defaults to all other columns, except those that look like ids, dates, notes or
        measurements, or whose name starts with an underscore. A column that may describe the patient, the site, the
        reader or the outcome is reported as ambiguous.
    given : str or list of str
        The covariate columns, such as age or sex. They are inputs of the head, and are never predicted.
    ignore : str or list of str
        Columns that are not to be used as concepts, as the split or as the group.
    root : str or Path, optional
        The base directory of image paths. Defaults to the table's directory, or for a DataFrame the current one.
    features : array of shape (rows, embedding_dim), str or Path, optional
        Embeddings, or a .npy file of them, that replace the images.
    unknown : str or list of str
        Missing-value markers, such as "NA". "age=999" applies to that column only.
    blank_absent, blank_unknown : str or list of str
        The columns in which an empty cell means absent, and those in which it means unknown.
    accept : str or list of str
        Columns, or values such as "age=99", that are valid and must not be reported as ambiguous.
    unannotated : str or list of str
        Values such as "reading_complete=0" that mark the rows whose concept cells are missing, whatever they hold.
    fill_down : str, optional
        The group or case column, if an empty cell in it means the id above.
    strict : bool
        If false, ambiguous columns are listed in `Dataset.diagnostics`, and raise no error.

    Returns
    -------
    Dataset

    Raises
    ------
    InputError
        If the table cannot be read, or a column is ambiguous. The message lists every ambiguity, and the keywords
        that resolve them.

    Examples
    --------
    >>> import pandas as pd
    >>> from clearcbm import read_table
    >>> frame = pd.DataFrame({
    ...     "image": ["1.jpg", "2.jpg", "3.jpg"],
    ...     "diagnosis": ["melanoma", "nevus", "nevus"],
    ...     "veil": ["yes", "yes", "no"],
    ...     "site": ["arm", "back", "arm"],
    ... })
    >>> data = read_table(frame, label="diagnosis", ignore="site")
    >>> data.classes
    ('melanoma', 'nevus')
    >>> data.schema.names
    ('veil',)
    """
    options = TableOptions(
        codebook=codebook,
        image=image,
        label=label,
        task=task,
        order=order,
        split=split,
        group=group,
        case=case,
        region=region,
        concepts=concepts,
        given=given,
        ignore=ignore,
        root=root,
        features=features,
        unknown=unknown,
        blank_absent=blank_absent,
        blank_unknown=blank_unknown,
        accept=accept,
        unannotated=unannotated,
        fill_down=fill_down,
    )
    dataset = read_dataset(source, options)
    if dataset.diagnostics.ambiguities and strict:
        lines = [f"{dataset.name}: {message}" for message in dataset.diagnostics.ambiguities]
        if suggestions := to_keyword_arguments(dataset.diagnostics.suggested_keywords):
            arguments = ", ".join(f"{name}={value!r}" for name, value in suggestions.items())
            lines.append(f"With the most likely interpretations: read_table(..., {arguments})")
        raise InputError("\n".join(lines))
    return dataset


def read_dataset(source: TableSource, options: TableOptions, require_image_and_label: bool = True) -> Dataset:
    """Read a table and infer its concepts. Ambiguities are stored in the result, and raise no error."""
    codebook = resolve_codebook(options)
    table = read_raw_table(source, codebook)
    _validate_column_values(table, codebook)
    roles = ColumnRoles(table, codebook, Codebook())
    table = roles.table
    dataset, ambiguities = build_dataset(source, roles, options, require_image_and_label, require_image_and_label)
    dataset = dataset.replace_task(codebook.task, codebook.order)
    _reject_undeclared_cases(dataset)
    covariate_names = tuple(column.name for column in roles.get_covariate_columns())
    column_mapping = replace(dataset.column_mapping, covariates=covariate_names)
    unassigned_columns = [
        column
        for column in dataset.columns
        if column.name not in covariate_names and to_key(column.name) not in roles.ignored_keys
    ]
    if table.is_review_export:
        column_mapping = _adapt_to_review_export(column_mapping, unassigned_columns)

    if is_torch_dataset(source) and options.get("concepts") is None and codebook.concepts is None:
        # Each item states what its concepts are, and that NaN means missing, so neither is inferred.
        item_concepts = [column.name for column in unassigned_columns if not column.name.startswith("_")]
        options = {**options, "concepts": item_concepts}
        column_mapping = replace(column_mapping, blank_unknown=(*column_mapping.blank_unknown, *item_concepts))

    resolved = resolve_concepts(
        roles,
        unassigned_columns,
        dataset.label,
        column_mapping,
        requested_names=parse_name_list(options.get("concepts")),
        has_given_option=options.get("given") is not None,
    )
    dataset = dataset.replace_columns(resolved.columns)
    concept_names = [*(concept.name for concept in resolved.concepts), *(spec.column for spec in resolved.specs)]
    table.reject_conflicts([*concept_names, *covariate_names])
    if not dataset.binary_labels:
        ambiguities += _check_labels(table, dataset.label, column_mapping)
    ambiguities += _check_covariates(list(map(dataset.column, covariate_names)), column_mapping.accept)
    if dataset.groups is not None and dataset.groups.values:
        ambiguities += check_groups(table, dataset.groups, dataset.column_mapping)
    elif candidates := _find_undeclared_groups(dataset, unassigned_columns, concept_names):
        resolved.exclusion_reasons.pop(candidates[0].name, None)
        ambiguities.append(build_group_ambiguity(candidates))
    ambiguities += resolved.ambiguities
    if not table.is_review_export:
        ambiguities += check_status_columns(table, unassigned_columns, concept_names, column_mapping.unannotated)
    current_options = {name: getattr(codebook, name) or () for name in _CUMULATIVE_OPTIONS}
    diagnostics = TableDiagnostics(
        skipped_columns={
            name: CONFLICT_REASON if to_key(name) in table.conflicts else reason
            for name, reason in resolved.exclusion_reasons.items()
        },
        ambiguities=tuple(ambiguity.message for ambiguity in ambiguities),
        suggested_keywords=merge_suggested_options(ambiguities, current_options),
    )
    return replace(
        dataset,
        column_mapping=replace(column_mapping, concepts=tuple(resolved.specs)),
        schema=ConceptSchema(tuple(resolved.concepts)),
        diagnostics=diagnostics,
        codebook_options=codebook.fit_options,
    )


def resolve_codebook(options: TableOptions) -> Codebook:
    """Return the codebook of `options`, in which each option overrides the key of the same name.

    The option `concepts` only selects among the codebook's concepts, so it is applied later.
    """
    for name in options.keys() - TableOptions.__annotations__.keys() - {"strict"}:
        raise InputError(f"{name!r} is not a keyword of read_table")
    values: dict[str, Any] = dict(options)
    keys = {name: values.get(name) or None for name in _COLUMN_OPTIONS}
    keys |= {name: encode_templates(values.get(name) or "") or None for name in _TEMPLATE_OPTIONS}
    keys |= {name: parse_name_list(values.get(name)) for name in _LIST_OPTIONS}
    keys["label"] = keys["label"] or None
    overrides = Codebook(**keys)
    codebook = read_codebook(options.get("codebook"))
    if options.get("features") is not None:  # features replace the images, and therefore their regions
        codebook = replace(codebook, region=None)
    # An option that assigns a role to a column cancels the role that the codebook assigns to it.
    reassigned = [
        *(overrides.given or ()),
        *(overrides.ignore or ()),
        *filter(None, [overrides.group, overrides.case, overrides.split]),
    ]
    reassigned += parse_name_list(options.get("concepts")) or ()
    given, ignore = _exclude_names(codebook.given, reassigned), _exclude_names(codebook.ignore, reassigned)
    return _resolve_task(overrides.merge_over(replace(codebook, given=given, ignore=ignore)), overrides)


def _resolve_task(codebook: Codebook, overrides: Codebook) -> Codebook:
    """Validate the task of the merged `codebook`. An unordered task among the `overrides` cancels the file's order."""
    if overrides.task and not TASKS[resolve_task_name(overrides.task, overrides.order)].is_ordered:
        return replace(codebook, order=None)
    if codebook.task or codebook.order:
        return replace(codebook, task=resolve_task_name(codebook.task, codebook.order))
    return codebook


def parse_name_list(names: NameList | None) -> tuple[str, ...] | None:
    if isinstance(names, str):
        return split_items(names)
    return None if names is None else tuple(map(str, names))


def _exclude_names(names: tuple[str, ...] | None, excluded_names: Sequence[str]) -> tuple[str, ...] | None:
    excluded_keys = set(map(to_key, excluded_names))
    return names and tuple(name for name in names if to_key(name) not in excluded_keys)


def read_raw_table(source: TableSource, codebook: Codebook) -> RawTable:
    concept_columns = [spec.column for spec in codebook.concepts or ()]
    grid = open_grid(source, [*list_expected_names(codebook), *concept_columns])
    return RawTable(grid.name, grid.header, *read_columns(grid), grid.warnings, grid.in_memory_images)


def build_dataset(
    source: TableSource, roles: ColumnRoles, options: TableOptions, needs_image: bool, needs_label: bool
) -> tuple[Dataset, list[Ambiguity]]:
    """Return a `Dataset` with an empty schema, and the ambiguities of the columns in `roles`."""
    table = roles.table
    features = options.get("features")
    resolver = PathResolver(resolve_image_root(source, options.get("root")))
    images, box_ambiguity = roles.read_images(resolver, needs_image and features is None)
    optional_columns = filter(None, [roles.split_column, roles.group_column])
    table.reject_conflicts([*roles.label_names, *(column.name for column in optional_columns)])
    targets, label_ambiguities = roles.read_labels(needs_label)
    binary_labels = targets if roles.label_specs else ()
    labels = compute_label_strata(binary_labels) if binary_labels else targets[0]
    groups = roles.read_groups()
    reserved_keys = roles.reserved_keys
    other_columns = [column for column in table.columns if column.name and to_key(column.name) not in reserved_keys]
    dataset = Dataset(
        column_mapping=roles.build_column_mapping(),
        images=images,
        label=labels,
        binary_labels=binary_labels,
        groups=groups,
        splits=roles.read_splits(labels),
        columns=tuple(column.normalize_values(roles.unknown) for column in other_columns),
        raw_table=table,
    ).attach_features(features)
    path_keys = roles.path_column_keys
    path_columns = [column for column in table.columns if to_key(column.name) in path_keys]
    errors = [check_spreadsheet_errors(table, column) for column in [*path_columns, groups] if column]
    if roles.cases and not (needs_label and groups and groups.name == roles.cases.column_name):  # see `check_groups`
        errors.append(check_case_ids(table, roles.cases.column_name, dataset.column_mapping.accept))
    return dataset, list(filter(None, [*label_ambiguities, *errors, box_ambiguity]))


def resolve_image_root(source: TableSource, root: str | Path | None) -> Path:
    """Return the base directory of a table's relative image paths."""
    if root is None:
        return Path(source).parent.absolute() if isinstance(source, str | Path) else Path.cwd()
    if not Path(root).is_dir():
        raise InputError(f"{format_option('root', str(root))} is not a directory")
    return Path(root).absolute()


def _validate_column_values(table: RawTable, codebook: Codebook) -> None:
    """Reject a `COLUMN=VALUE` item with a misspelled column name, which would silently have no effect."""
    if table.is_review_export:
        return
    for keyword in COLUMN_VALUE_KEYS:
        for item in getattr(codebook, keyword) or ():
            if any(is_qualified_by(item, column_name) for column_name in table.header):
                continue
            hint = format_correction_hint(keyword)
            if keyword == "unannotated":
                is_valid, hint = False, f"Write each item of {format_option(keyword)} as COLUMN=VALUE"
            elif keyword == "accept":
                is_valid = any(is_accepted(column_name, [item]) for column_name in table.header)
            else:
                is_valid = "=" not in item or any(to_key(item) in column.value_keys for column in table.columns)
            if not is_valid:
                raise table.build_missing_column_error(item.partition("=")[0], hint)


def _check_labels(table: RawTable, label: Column, column_mapping: ColumnMapping) -> Iterator[Ambiguity]:
    raw_label = table.find_column(label.name)
    if raw_label and not column_mapping.one_hot:  # checked before recoding, since a wildcard would hide a code
        listed_values = [value for value in raw_label.values if column_mapping.classes.has_literal(value)]
        accept = (*column_mapping.accept, *qualify_values(raw_label.name, listed_values))
        yield from filter(None, [check_missing_codes(raw_label.normalize_values(column_mapping.unknown), accept)])
    if not column_mapping.classes:
        yield from filter(None, [check_duplicate_numbers(label, "[classes]"), check_multiple_classes(label)])


def _check_covariates(columns: Sequence[Column], accept: Sequence[str]) -> Iterator[Ambiguity]:
    for column in columns:
        numeric_count = sum(parse_quantity(value) is not None for value in column.values)
        is_categorical = numeric_count <= len(column.values) / 2 and len(column.values) <= MAX_CATEGORIES
        if ambiguity := check_missing_codes(column, accept):
            yield ambiguity
        elif is_categorical:
            yield from filter(None, [check_sparse_categories(column, accept)])


def _find_undeclared_groups(dataset: Dataset, columns: Sequence[Column], concept_names: Sequence[str]) -> list[Column]:
    concept_keys = set(map(to_key, concept_names))
    candidates = [column for column in columns if to_key(column.name) not in concept_keys]
    if dataset.raw_table.is_review_export:  # its underscored columns were checked when the model was fitted
        candidates = [column for column in candidates if not column.name.startswith("_")]
    return find_group_candidates(candidates, dataset.images.names)


def _reject_undeclared_cases(dataset: Dataset) -> None:
    """Raise if `dataset` has no case column, and its labels and images are on separate rows that share an id."""
    has_image = np.array(list(map(bool, dataset.images.names)), dtype=bool)
    is_labeled = dataset.label.is_filled
    if dataset.column_mapping.case or dataset.features is not None or (has_image & is_labeled).any():
        return
    for ids in filter(None, [dataset.groups, *find_group_candidates(dataset.columns, dataset.images.names)]):
        if np.isin(ids.codes[is_labeled & ids.is_filled], ids.codes[has_image]).any():
            raise InputError(
                f"{dataset.name}: the labels are on rows with no image ({dataset.raw_table.format_rows(is_labeled)}), "
                f"and the images on other rows with the same {ids.name!r}. To merge those rows into one case, pass "
                f"{format_option('case', ids.name)}"
            )


def _adapt_to_review_export(column_mapping: ColumnMapping, columns: Sequence[Column]) -> ColumnMapping:
    """Return `column_mapping` for a review export, in which every empty cell means unknown."""
    true_only_names = [column.name for column in columns if column.values and column.value_keys <= TRUE_WORDS]
    group_names = [name for name in column_mapping.blank_unknown if to_key(name) == to_key(column_mapping.group)]
    return replace(column_mapping, blank_absent=(), blank_unknown=(*true_only_names, *group_names))
