"""Validation of a table's cells, and of the images that they name."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from clearcbm.data.column_values import is_accepted
from clearcbm.data.covariates import infer_covariate
from clearcbm.data.dataset import Dataset
from clearcbm.data.grades import report_empty_grades, report_undeclared_grades
from clearcbm.data.images.collection import ImageCollection
from clearcbm.data.images.geometry import BOX_ERROR_PREFIX
from clearcbm.data.images.regions import UNEXPECTED_REGION_ERROR
from clearcbm.data.readers import ReaderPooling
from clearcbm.data.schema import MISSING, Concept, ConceptSchema
from clearcbm.data.splits import SPLIT_NAMES
from clearcbm.data.tables.column_inference import (
    CONFLICT_REASON,
    EMPTY_REASON,
    MEASUREMENT_REASON,
    PATIENT_TOPIC,
    READER_TOPIC,
    infer_topic,
)
from clearcbm.data.tables.columns import Column
from clearcbm.data.tables.regions import BOX_FORMATS, build_box_format_ambiguity
from clearcbm.data.tables.templates import list_template_columns
from clearcbm.data.text import POSSIBLE_MISSING_MARKERS, find_near_duplicates, to_key
from clearcbm.data.volumes.settings import VolumeSettings
from clearcbm.utils.arrays import IntArray
from clearcbm.utils.errors import InputError, format_count, format_list, format_option
from clearcbm.utils.progress import log

MAX_CLASSES = 5000
MIN_ROWS_PER_CLASS_FOR_PROXY = 10  # with fewer, the label could determine a concept by chance
MAX_EXAMPLE_COUNT = 5  # images to list if most are unreadable, since they then have a common cause
# The thresholds at which errors in boxes indicate another convention.
MIN_SYSTEMATIC_ERRORS = 5
SYSTEMATIC_ERROR_FRACTION = 0.05
# The thresholds at which an image's rows are taken as findings, not as readers.
MIN_DISPUTED_CASES = 5  # or, if no case's rows agree, MIN_REPEATED_CASES
MIN_REPEATED_CASES = 3
MIN_LABEL_KAPPA = 0.2
MIN_CONCEPT_KAPPA = 0.05
MIN_CASE_LIKE_GROUPS = 3  # with fewer, their rows could share a label by chance
MAX_READER_COUNTS = 4  # distinct numbers of rows in a case. More is typical of a count of lesions


@dataclass
class ValidationReport:
    """The problems of a table. `clearcbm check` prints them, and a fit calls `raise_errors`."""

    errors: list[str] = field(default_factory=list)  # each stops a fit
    warnings: list[str] = field(default_factory=list)

    def __add__(self, other: "ValidationReport") -> "ValidationReport":
        return ValidationReport(self.errors + other.errors, self.warnings + other.warnings)

    def raise_errors(self, dataset: Dataset) -> None:
        """Log the warnings, then raise one `InputError` with all the errors, if there are any."""
        for warning in self.warnings:
            log.warning(f"{dataset.name}: {warning}")
        if self.errors:
            raise InputError("\n".join(f"{dataset.name}: {error}" for error in self.errors))


def check_cells(dataset: Dataset) -> ValidationReport:
    """Run every check that opens no image."""
    return ValidationReport(
        errors=[
            *dataset.diagnostics.ambiguities,
            *_check_covariates(dataset),
            *_check_regions_with_features(dataset),
            *_check_class_count(dataset),
            *_check_concept_count(dataset),
            *_check_group_leakage(dataset),
            *check_repeated_rows(dataset),
        ],
        warnings=[
            *dataset.raw_table.warnings,
            *_report_skipped_columns(dataset),
            *_report_pooled_rows(dataset),
            *_report_unmatched_classes(dataset),
            *([] if dataset.column_mapping.task else report_undeclared_grades(dataset.label)),
            *(report_empty_grades(dataset.label) if dataset.column_mapping.task_spec.is_ordered else []),
            *_report_suspicious_values(dataset),
            *_report_suspicious_groups(dataset),
            *_report_case_like_groups(dataset),
            *_report_label_proxies(dataset),
        ],
    )


def check_regions(dataset: Dataset, region_column: str | None, volumes: VolumeSettings | None = None) -> None:
    """Raise unless `dataset` has regions if and only if the model was fitted on them, from `region_column`.

    A model whose `volumes` are crops round a lesion also accepts regions in whole scans.
    """
    if region_column is None and dataset.images.has_regions and not (volumes and volumes.accepts_regions):
        raise InputError(UNEXPECTED_REGION_ERROR)
    if region_column is not None and not dataset.images.has_regions:
        raise InputError(
            f"this model was fitted on regions, and {dataset.name} has none in a column {region_column!r}: read it "
            f"with {format_option('region')} set to its column of masks or boxes"
        )


def check_case_column(dataset: Dataset, case_column: str | None) -> None:
    """Raise if a model was fitted on the cases of `case_column`, and `dataset` was read without any."""
    if case_column and not dataset.column_mapping.case:
        raise InputError(
            f"this model decides on all the images of a case together, and {dataset.name} was read as single images: "
            f"read it with {format_option('case', case_column)}"
        )


def check_images(
    dataset: Dataset, image_errors: Mapping[int, str], skip_unreadable: bool, max_listed: int = 10
) -> ValidationReport:
    """Report the first `max_listed` of `image_errors`: as an error, or with `skip_unreadable` as a warning.

    The keys are indices into `dataset.images.flatten()`.
    """
    images = dataset.images.flatten()
    if ambiguity := _check_box_format(dataset):
        return ValidationReport(errors=[ambiguity])
    has_no_lesion = dataset.has_no_lesion[dataset.images.select_sources(np.arange(len(dataset))).row_positions]
    image_errors = {index: error for index, error in image_errors.items() if not has_no_lesion[index]}
    if not image_errors:
        return ValidationReport()
    summary = f"{format_count(len(image_errors), 'image')} cannot be read"
    details = _format_image_errors(images, image_errors, max_listed)
    if cause := _check_box_errors(dataset, image_errors):
        return ValidationReport(errors=[f"{summary}. {cause}:{details}"])
    if skip_unreadable:
        excluded = "their cases go without them" if dataset.images.has_bags else "those rows are excluded"
        return ValidationReport(warnings=[f"{summary}, so {excluded}:{details}"])
    hint = f"Fix them, or pass {format_option('skip_unreadable', True)}"
    if any(images.names[index] not in images.in_memory_images for index in image_errors):
        hint = f"Paths start from {dataset.images.root} (see {format_option('root')}). {hint}"
    return ValidationReport(errors=[f"{summary}. {hint}:{details}"])


def check_repeated_rows(dataset: Dataset, schema: ConceptSchema | None = None) -> Iterator[str]:
    """Yield an error if the rows that `dataset` has pooled may not be readers. `schema` defaults to the table's.

    Readers agree more often than chance. Rows that list different findings or lesions do not, and pooling them would
    let two benign lesions outvote a malignant one.
    """
    pooling = dataset.pooling
    image_column = list_template_columns(dataset.column_mapping.image)[0]
    if pooling is None or is_accepted(image_column, dataset.column_mapping.accept):
        return
    if any(_is_reader_column(column, pooling) for column in dataset.columns):
        return
    concept_keys = {to_key(concept.name) for concept in (schema or dataset.schema).concepts if concept.range is None}
    concept_codes = [column.codes for column in dataset.columns if to_key(column.name) in concept_keys]
    if _has_independent_labels(pooling, concept_codes):
        subject = "classes"
    elif _is_often_disputed(pooling, concept_codes) and _compute_kappa(pooling, concept_codes) < MIN_CONCEPT_KAPPA:
        subject = "concepts"
    else:
        return
    yield (
        f"there are several rows for each of {format_count(pooling.repeated_case_count, 'image')}, and their {subject} "
        f"differ as if each row were one finding ({dataset.format_rows(np.flatnonzero(pooling.is_repeat))}). They "
        f"would be pooled as readers' votes. If they are findings, give each its box or mask with "
        f"{format_option('region')}, or merge them into one row with the image's class and all its findings. If they "
        f"are readers, pass {format_option('accept', [image_column])}"
    )


def _check_class_count(dataset: Dataset) -> Iterator[str]:
    class_count = len(dataset.classes)
    if dataset.column_mapping.order and class_count <= MAX_CLASSES:
        class_count = int(np.count_nonzero(dataset.label.value_counts))
    if not dataset.binary_labels and not 2 <= class_count <= MAX_CLASSES:
        yield (
            f"column {dataset.label.name!r} has {format_count(class_count, 'class')}, and a model needs 2 to "
            f"{MAX_CLASSES:,}. Check that {format_option('label')} names the column of classes"
        )


def _check_covariates(dataset: Dataset) -> Iterator[str]:
    for column in map(dataset.column, dataset.column_mapping.covariates):
        try:
            infer_covariate(column.name, column.values)
        except InputError as error:
            yield str(error)


def _check_regions_with_features(dataset: Dataset) -> Iterator[str]:
    if dataset.images.has_regions and dataset.features is not None:
        yield (
            f"a region is cropped from an image, so it cannot be used with features: remove {format_option('region')} "
            f"or {format_option('features')}"
        )


def _check_concept_count(dataset: Dataset) -> Iterator[str]:
    if not dataset.schema.concepts and not dataset.diagnostics.ambiguities:
        yield f"no column is a concept: add one, or list some in {format_option('concepts')}"


def _check_group_leakage(dataset: Dataset) -> Iterator[str]:
    groups = dataset.groups
    if groups is None or dataset.splits is None:
        return
    is_in_split = np.zeros((len(groups.values), len(SPLIT_NAMES)), dtype=bool)
    is_in_split[groups.codes[groups.is_filled], dataset.splits[groups.is_filled]] = True
    leaking_codes = np.flatnonzero(is_in_split.sum(axis=1) > 1)
    if leaking_codes.size:
        names = format_list(repr(groups.values[code]) for code in leaking_codes)
        rows = dataset.format_rows(np.flatnonzero(np.isin(groups.codes, leaking_codes)))
        yield (
            f"{format_count(len(leaking_codes), 'group')} in more than one split: {names} ({rows}). Keep each group "
            f"in one split, or pass {format_option('ignore', dataset.column_mapping.split)} to sample new splits"
        )


def _report_skipped_columns(dataset: Dataset) -> Iterator[str]:
    for name, reason in dataset.diagnostics.skipped_columns.items():
        warning = f"column {name!r} {reason}, so it is not a concept."
        if reason in (EMPTY_REASON, CONFLICT_REASON):
            yield warning
        elif infer_topic(dataset.column(name)) == PATIENT_TOPIC:
            yield f"{warning} With {format_option('given', [name])}, the rules may use it."
        elif reason == MEASUREMENT_REASON:
            yield (
                f"{warning} If it is a rating, list it in {format_option('concepts')}, or give its `range` in a "
                "codebook."
            )
        else:
            yield f"{warning} List it in {format_option('concepts')} if it is one."


def _report_pooled_rows(dataset: Dataset) -> Iterator[str]:
    pooling = dataset.pooling
    if pooling is None:
        return
    case_count = format_count(pooling.repeated_case_count, "such image")
    yield f"several rows for one image are one case, with their annotations pooled: {case_count}"
    disputed_indices = np.flatnonzero(pooling.is_disputed & ~pooling.is_repeat)
    if disputed_indices.size:
        pooled_label = "median grade" if dataset.column_mapping.task_spec.is_ordered else "most frequent label"
        tie_count = int((dataset.labels[disputed_indices] == MISSING).sum())
        yield (
            f"the rows of one image have different labels, for {format_count(len(disputed_indices), 'image')} "
            f"({dataset.format_rows(disputed_indices)}). Each takes its {pooled_label}"
            + (f", and {tie_count:,} with a tie will be unlabelled" if tie_count else "")
        )


def _report_unmatched_classes(dataset: Dataset) -> Iterator[str]:
    class_keys = set(map(to_key, dataset.classes))
    absent_classes = [repr(name) for name in dataset.column_mapping.classes.names if to_key(name) not in class_keys]
    if absent_classes:
        yield f"no row has the codebook's class {format_list(absent_classes)}, so the model will not have it"


def _report_suspicious_values(dataset: Dataset) -> Iterator[str]:
    """Warn of classes and categories that may be misspellings or missing-value markers."""
    concepts = [concept for concept in dataset.schema.concepts if not _has_declared_values(dataset, concept)]
    columns = [*_list_label_values(dataset).items(), *((concept.name, concept.categories) for concept in concepts)]
    marker_keys = POSSIBLE_MISSING_MARKERS - {"none"}  # "none" is a common category of a finding
    for name, values in columns:
        if pairs := find_near_duplicates(values):
            spellings = format_list((f"{first!r} and {second!r}" for first, second in pairs), 4)
            yield f"column {name!r} has similar spellings, which are treated as distinct values: {spellings}"
        if markers := [value for value in values if to_key(value) in marker_keys]:
            yield f"{markers[0]!r} is a value of column {name!r}. {_format_missing_hint(markers[0])}"


def _list_label_values(dataset: Dataset) -> dict[str, Sequence[str]]:
    """Return {column name: its classes, or the labels that its cells list}."""
    specs = dataset.column_mapping.labels
    labels_by_column = {spec.column: [other.name for other in specs if other.column == spec.column] for spec in specs}
    return {**labels_by_column} or {dataset.label.name: dataset.classes}


def _has_declared_values(dataset: Dataset, concept: Concept) -> bool:
    spec = dataset.column_mapping.find_concept_spec(concept.name)
    return spec is not None and bool(spec.values)


def _report_suspicious_groups(dataset: Dataset) -> Iterator[str]:
    if dataset.groups is None:
        return
    if markers := [value for value in dataset.groups.values if to_key(value) in POSSIBLE_MISSING_MARKERS]:
        yield f"all rows with the group {markers[0]!r} count as one. {_format_missing_hint(markers[0])}"


def _report_case_like_groups(dataset: Dataset) -> Iterator[str]:
    """Suggest the option `case` if the rows of a group never differ in their label."""
    groups = dataset.groups
    if groups is None or dataset.column_mapping.has_bags:
        return
    group_codes = np.where(dataset.is_repeat | (dataset.labels == MISSING), MISSING, groups.codes)
    in_group = group_codes != MISSING
    has_disputes = any(
        _find_disputed_cases(group_codes[in_group], label.codes[in_group]).size for label in dataset.targets
    )
    is_counted = ~dataset.is_repeat & np.isin(groups.codes, group_codes[in_group])  # a label may be filled only once
    if not has_disputes and (np.bincount(groups.codes[is_counted]) > 1).sum() >= MIN_CASE_LIKE_GROUPS:
        yield (
            f"the rows of a group always share one label, but the model decides for each image. For one answer per "
            f"group, pass {format_option('case', groups.name)}"
        )


def _format_missing_hint(marker: str) -> str:
    return f"If it marks a missing value, pass {format_option('unknown', [marker])}"


def _report_label_proxies(dataset: Dataset) -> Iterator[str]:
    """Warn of concepts that may restate the diagnosis, as a column such as `malignant` does."""
    concepts = zip(dataset.schema.names, dataset.codes.T, strict=True)
    proxy_names = [
        repr(name)
        for name, codes in concepts
        if any(_is_determined_by_label(target, codes) for target in dataset.targets)
    ]
    has_class_level_concepts = len(proxy_names) >= len(dataset.schema) / 2  # then this is intended
    if proxy_names and not has_class_level_concepts:
        yield (
            f"the label alone determines {format_list(proxy_names)}. If that is a diagnosis, list it in "
            f"{format_option('ignore')}"
        )


def _is_determined_by_label(label: Column, codes: IntArray) -> bool:
    """Return whether a concept's `codes` vary, but never within a class."""
    is_complete = (codes != MISSING) & label.is_filled
    if is_complete.sum() <= MIN_ROWS_PER_CLASS_FOR_PROXY * len(label.values):
        return False
    codes = codes[is_complete]
    labels = label.codes[is_complete]
    code_by_class = np.zeros(len(label.values), dtype=codes.dtype)
    code_by_class[labels] = codes
    return bool(codes.min() != codes.max() and (code_by_class[labels] == codes).all())


def _format_image_errors(images: ImageCollection, image_errors: Mapping[int, str], max_listed: int) -> str:
    """Format the first `max_listed` of `image_errors`, each on a new indented line."""
    has_common_cause = len(image_errors) > max(len(images) / 2, 2 * MAX_EXAMPLE_COUNT)
    if has_common_cause:
        max_listed = MAX_EXAMPLE_COUNT
    lines = [
        ": ".join(filter(None, [f"row {images.row_numbers[index]}", images.names[index], image_errors[index]]))
        for index in sorted(image_errors)[:max_listed]
    ]
    if len(image_errors) > max_listed:
        is_listable = not has_common_cause and not images.in_memory_images
        hint = ": `clearcbm check` lists all" if is_listable else ""
        lines.append(f"and {len(image_errors) - max_listed:,} more{hint}")
    return "".join(f"\n  {line}" for line in lines)


def _check_box_format(dataset: Dataset) -> str | None:
    """Return an ambiguity if the images suggest that the boxes are (left, top, width, height)."""
    template = dataset.column_mapping.region
    if template is None or template.startswith(tuple(BOX_FORMATS)):
        return None
    is_already_reported = "region" in dataset.diagnostics.suggested_keywords  # from the cells alone
    if is_already_reported or not dataset.images.flatten().has_top_left_boxes:
        return None
    evidence = "as corners, they would all be centred in the top left quarter"
    return build_box_format_ambiguity(dataset.raw_table, template, evidence).message


def _check_box_errors(dataset: Dataset, image_errors: Mapping[int, str]) -> str | None:
    """Return an error if so many of `image_errors` concern boxes that the other boxes are probably wrong too."""
    error_count = sum(error.startswith(BOX_ERROR_PREFIX) for error in image_errors.values())
    if error_count < max(MIN_SYSTEMATIC_ERRORS, SYSTEMATIC_ERROR_FRACTION * len(dataset.images.flatten())):
        return None
    return (
        f"{error_count:,} boxes do not fit their images, so the whole column may be in another convention, or for "
        f"images of another size. The other boxes would then be wrong too, so {format_option('skip_unreadable')} does "
        "not apply: correct the column, or delete those rows"
    )


def _is_reader_column(column: Column, pooling: ReaderPooling) -> bool:
    """Return whether `column` names readers, none of whom has two rows for one case."""
    if len(column.values) < 2 or not column.is_filled.all() or infer_topic(column) != READER_TOPIC:
        return False
    return bool(np.unique([pooling.case_indices, column.codes], axis=1).shape[1] == len(column.codes))


def _has_independent_labels(pooling: ReaderPooling, concept_codes: Sequence[IntArray]) -> bool:
    """Return whether the labels within a case agree no more than by chance.

    The labels' kappa is imprecise in a small table, so the kappa that includes `concept_codes` must be low too.
    """
    labels = pooling.row_labels
    if not _is_often_disputed(pooling, [labels]):
        return False
    row_counts = np.bincount(pooling.case_indices, minlength=len(labels))[~pooling.is_repeat]
    standard_error = 1 / math.sqrt(pooling.repeated_case_count)
    return len(np.unique(row_counts)) > MAX_READER_COUNTS or (
        _compute_kappa(pooling, [labels]) < MIN_LABEL_KAPPA + standard_error
        and _compute_kappa(pooling, [labels, *concept_codes]) < MIN_LABEL_KAPPA
    )


def _is_often_disputed(pooling: ReaderPooling, columns: Sequence[IntArray]) -> bool:
    disputed_cases = set().union(*(_find_disputed_cases(pooling.case_indices, codes).tolist() for codes in columns))
    return len(disputed_cases) >= np.clip(pooling.repeated_case_count, MIN_REPEATED_CASES, MIN_DISPUTED_CASES)


def _find_disputed_cases(case_indices: IntArray, codes: IntArray) -> IntArray:
    is_filled = codes != MISSING
    pair_cases, _ = np.unique([case_indices[is_filled], codes[is_filled]], axis=1)
    return np.flatnonzero(np.bincount(pair_cases) > 1)


def _compute_kappa(pooling: ReaderPooling, columns: Sequence[IntArray]) -> float:
    """Compute Fleiss' kappa over the pairs of rows within a case, pooled over the `columns` of codes.

    A column that varies within no case describes the image, and is skipped. At least one column must vary.
    """
    case_indices = pooling.case_indices
    observed_disagreement = expected_disagreement = 0.0
    for codes in columns:
        if not _find_disputed_cases(case_indices, codes).size:
            continue
        is_filled = codes != MISSING
        row_counts = np.bincount(case_indices[is_filled], minlength=len(codes))
        is_paired = is_filled & (row_counts[case_indices] > 1)
        _, value_counts = np.unique([case_indices[is_paired], codes[is_paired]], axis=1, return_counts=True)
        pair_count = (row_counts * (row_counts - 1)).sum()
        observed_disagreement += pair_count - (value_counts * (value_counts - 1)).sum()
        expected_disagreement += pair_count * (1 - np.square(np.bincount(codes[is_paired]) / is_paired.sum()).sum())
    return 1 - observed_disagreement / expected_disagreement
