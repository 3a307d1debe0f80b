"""Conversion of a table argument and its optional features to a `Dataset`, and validation of a table without a fit."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias, cast

import numpy as np

from clearcbm.calibration.conformal import get_min_group_count
from clearcbm.calibration.model import CalibratedModel
from clearcbm.data.dataset import Dataset
from clearcbm.data.features import FeatureSource, open_features
from clearcbm.data.fingerprints import FingerprintIndex, compute_feature_fingerprints
from clearcbm.data.split_plan import SplitPlan, check_calibration, plan_splits
from clearcbm.data.tables.grid import TableSource
from clearcbm.data.tables.model_tables import align_views, read_table_for_model
from clearcbm.data.tables.reading import NameList, TableOptions, parse_name_list, read_table
from clearcbm.data.validation import ValidationReport, check_cells, check_images, check_regions
from clearcbm.encoders.backbone import DEFAULT_IMAGE_SIZE, IMAGENET_MEAN, IMAGENET_STD
from clearcbm.encoders.preprocessing import CURRENT_PREPROCESSING_VERSION, Preprocessing
from clearcbm.models.options import FitOptions
from clearcbm.reporting.instances import describe_stack_reading
from clearcbm.utils.arrays import Array, IntArray
from clearcbm.utils.errors import InputError, format_option
from clearcbm.utils.progress import log

Table: TypeAlias = Dataset | TableSource


@dataclass(frozen=True)
class TableFeatures:
    """The features of a model's training table. They are reused for any table with the same images and labels."""

    dataset_digest: bytes
    features: Array

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> "TableFeatures | None":
        return None if dataset.features is None else cls(_compute_dataset_digest(dataset), dataset.features)


def _compute_dataset_digest(dataset: Dataset) -> bytes:
    names = repr((str(dataset.images.root), dataset.images.flatten().names, dataset.classes))
    return hashlib.sha256(names.encode() + dataset.labels.tobytes()).digest()


def find_features(dataset: object, training_features: TableFeatures | None) -> Array | None:
    """Return the features of `dataset`, or `training_features` if it has none and matches the training table."""
    if not isinstance(dataset, Dataset):
        return None
    if dataset.features is not None or training_features is None:
        return dataset.features
    is_training_table = training_features.dataset_digest == _compute_dataset_digest(dataset)
    return training_features.features if is_training_table else None


def load_training_dataset(
    table: Table, features: FeatureSource | None, task: str | None = None, order: NameList | None = None
) -> Dataset:
    """Read `table` with the default column names unless it is a `Dataset`, and attach `features` to it."""
    if not isinstance(table, Dataset):
        return read_table(table, features=features, task=task, order=order)
    return table.attach_features(features)


def resolve_task(dataset: Dataset, options: FitOptions) -> tuple[Dataset, FitOptions]:
    """Return `dataset` and `options` with one task and order: that of `options`, or else the table's own.

    The table's codebook can also add the residual.
    """
    mapping = dataset.column_mapping
    task = options.explicit_task or mapping.task
    order = parse_name_list(options.order) or mapping.order or None
    residual = options.residual or dataset.codebook_options.get("residual", False)
    options = replace(options, task=task or options.task, order=order, residual=residual)
    if options.task_spec.has_several_labels != mapping.task_spec.has_several_labels:
        raise InputError(
            f"{dataset.name} was read for another task, which interprets the labels differently: pass "
            f"{format_option('task', options.task)} to read_table too"
        )
    return dataset.replace_task(task, order), options


def load_model_dataset(
    model: CalibratedModel,
    table: Table,
    features: FeatureSource | None,
    training_features: TableFeatures | None,
    table_options: Mapping[str, object],
) -> Dataset:
    """Read `table` with the column mapping of `model`, and validate its features or regions against the model."""
    if isinstance(table, Dataset):
        reject_codebook_for_dataset(table, table_options.get("codebook"))
        dataset = align_views(load_training_dataset(table, features), model.column_mapping)
    else:
        keywords = cast(TableOptions, {**table_options, "features": features})
        dataset = read_table_for_model(model.column_mapping, model.schema, table, **keywords)
    resolved_features = find_features(dataset, training_features)
    if resolved_features is None:
        check_regions(dataset, model.column_mapping.region, model.volume_settings)
        return dataset
    source = resolved_features if features is None else features  # a path, if there is one, appears in the error
    open_features(source, embedding_dim=model.embedding_dim, validate_values=False)
    return replace(dataset, features=resolved_features)


def reject_codebook_for_dataset(table: object, codebook: object) -> None:
    """Raise `InputError` if a `codebook` accompanies a table that is already parsed."""
    if isinstance(table, Dataset) and codebook is not None:
        raise InputError(
            f"{format_option('codebook')} cannot apply to a Dataset, which is already parsed: pass the codebook to "
            "read_table, or pass the table file itself"
        )


def validate_dataset(dataset: Dataset, options: FitOptions) -> tuple[SplitPlan, ValidationReport]:
    """Run every check that precedes a fit on the pooled `dataset`, without loading a backbone."""
    cell_report = check_cells(dataset)
    fingerprints, image_report = _scan_inputs(dataset, options)
    plan, split_report = plan_splits(dataset, fingerprints, options.seed)
    calibration_report = check_calibration(dataset, plan, get_min_group_count(options.confidence))
    return plan, cell_report + image_report + split_report + calibration_report


def _scan_inputs(dataset: Dataset, options: FitOptions) -> tuple[IntArray, ValidationReport]:
    """Return each row's fingerprint, from its features or images, and a report that lists every unreadable image."""
    selection = dataset.images.select_sources(np.arange(len(dataset)))
    if dataset.features is None:
        digests, report = _scan_images(dataset, options)
    else:
        fingerprints = compute_feature_fingerprints(dataset.select_features(selection.indices))
        digests, report = FingerprintIndex().link_copies(fingerprints), ValidationReport()
    return FingerprintIndex().link_cases(digests, selection.row_positions, len(dataset))[0], report


def _scan_images(dataset: Dataset, options: FitOptions) -> tuple[IntArray, ValidationReport]:
    from clearcbm.data.images.decoding import scan_images
    from clearcbm.training.embedding import fit_preprocessing

    images = dataset.images.flatten()
    missing_images = images.find_path_errors(np.arange(len(images)))
    defaults = Preprocessing(CURRENT_PREPROCESSING_VERSION, DEFAULT_IMAGE_SIZE, IMAGENET_MEAN, IMAGENET_STD, "bicubic")
    preprocessing = fit_preprocessing(defaults, dataset, options)
    if description := describe_stack_reading(preprocessing):
        log.info(description)
    digests, errors = scan_images(
        images.sources, missing_images, preprocessing.create_instance_decoder().compute_fingerprint
    )
    return digests, check_images(dataset, errors, skip_unreadable=False, max_listed=len(images))
