"""The workflows of `ConceptBottleneck.fit` and `calibrate`, and the file of held-out predictions."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clearcbm.api.evaluation import ComparatorSource, evaluate_held_out, resolve_comparator
from clearcbm.api.state import ModelState
from clearcbm.api.tables import TableFeatures
from clearcbm.calibration.model import CalibratedModel
from clearcbm.calibration.multilabel import split_options
from clearcbm.calibration.prediction import Prediction
from clearcbm.calibration.referral import resolve_positive_classes
from clearcbm.data.dataset import Dataset
from clearcbm.data.fingerprints import FingerprintIndex
from clearcbm.data.images.bags import BagCollection
from clearcbm.data.schema import MISSING
from clearcbm.data.splits import TEST, TRAIN
from clearcbm.data.tables.columns import Column
from clearcbm.data.tables.model_tables import update_mapping_after_calibration
from clearcbm.metrics.comparison import Comparator, ComparatorOutputs, compute_comparison, get_comparator_outputs
from clearcbm.metrics.evaluation import check_subgroups_shareable, list_default_subgroups, resolve_subgroup_columns
from clearcbm.metrics.scored import HeldOutPredictions
from clearcbm.models.options import FitOptions
from clearcbm.models.tasks import get_task
from clearcbm.reporting.warnings import get_model_warnings
from clearcbm.serialization.model_directory import load_backbone_fingerprints
from clearcbm.serialization.records import write_records
from clearcbm.training.calibration import recalibrate_model, update_calibration_targets
from clearcbm.training.fitting import fit_model
from clearcbm.training.held_out import select_calibration_rows
from clearcbm.training.preparation import EmbeddedDataset, prepare_dataset
from clearcbm.utils.errors import InputError, format_option
from clearcbm.utils.files import check_output_is_not_input, require_suffix
from clearcbm.utils.progress import log

UNREADABLE_ERROR = "the image could not be read"
DUPLICATE_ERROR = "not scored: the image is also among the training rows"


class FitResult(NamedTuple):
    state: ModelState
    embedded_dataset: EmbeddedDataset
    cross_validated: HeldOutPredictions | None
    test: HeldOutPredictions | None


def fit_dataset(
    dataset: Dataset,
    options: FitOptions,
    scheduler: str | None,
    against: ComparatorSource,
    subgroup_names: str | Iterable[str] | None,
) -> FitResult:
    """Validate the arguments, then embed `dataset`, and train, calibrate and evaluate a model."""
    label_names = [label.name for label in dataset.binary_labels]
    for target, target_options in zip(dataset.targets, split_options(options, label_names), strict=False):
        if target_options.positive is not None:  # an unknown name fails before embedding
            resolve_positive_classes(target_options.positive, target.values, get_task(options.task))
    comparator = resolve_comparator(against, dataset, dataset.classes, options)
    subgroup_columns = resolve_subgroup_columns(subgroup_names, dataset)
    check_subgroups_shareable(subgroup_columns, dataset)
    backbone_fingerprints = load_backbone_fingerprints(options.backbone)
    is_finetuned = backbone_fingerprints is not None  # such a backbone keeps the image size that it was trained at
    embedded_dataset = prepare_dataset(dataset, options, scheduler, search_resolution=not is_finetuned)
    model, cross_validated, test = _fit_and_evaluate(
        embedded_dataset, options, backbone_fingerprints, comparator, subgroup_columns
    )
    _log_model_warnings(model)
    state = ModelState(model, options, TableFeatures.from_dataset(dataset), dataset.name)
    return FitResult(state, embedded_dataset, cross_validated, test)


def _fit_and_evaluate(
    embedded_dataset: EmbeddedDataset,
    options: FitOptions,
    backbone_fingerprints: FingerprintIndex | None,
    comparator: Comparator | None,
    subgroup_columns: Sequence[Column],
) -> tuple[CalibratedModel, HeldOutPredictions | None, HeldOutPredictions | None]:
    """Return the model, its cross-validated predictions and its test predictions.

    The model's stored metrics come from the test rows if there are any, and otherwise from the folds.
    """
    has_test_rows = embedded_dataset.plan.get_indices(TEST).size > 0
    if (subgroup_columns or comparator) and not has_test_rows and options.folds is None:
        raise InputError(
            f"{format_option('against' if comparator else 'by')} needs held-out rows, and no row is marked test: "
            f"assign rows to the test split, or add {format_option('folds', 5)}"
        )
    comparator_outputs = _predict_with_comparator(comparator, embedded_dataset, has_test_rows) if comparator else None
    model, validation = fit_model(embedded_dataset, options, backbone_fingerprints)
    cross_validated = None if validation is None else HeldOutPredictions.from_cross_validation(validation)
    test = HeldOutPredictions.from_model(model, embedded_dataset.select_rows(TEST)) if has_test_rows else None
    held_out = test or cross_validated
    if held_out is None:
        return model, None, None
    metrics = evaluate_held_out(held_out, model, subgroup_columns or list_default_subgroups(embedded_dataset.dataset))
    metrics["left_out"] = embedded_dataset.excluded_counts._asdict()
    if held_out is cross_validated:
        metrics["folds"] = len(held_out.folds)
    if comparator_outputs is not None:
        metrics["against"] = compute_comparison(
            held_out.rows, held_out.predictions, comparator_outputs, held_out.alternatives
        )
    return replace(model, evaluation=metrics, concept_metrics=metrics["concepts"]), cross_validated, test


def _predict_with_comparator(
    comparator: Comparator, embedded_dataset: EmbeddedDataset, has_test_rows: bool
) -> ComparatorOutputs:
    """Return the outputs of `comparator` on the rows that the fit will evaluate."""
    if has_test_rows:
        return get_comparator_outputs(comparator, embedded_dataset.select_rows(TEST))
    training_rows = embedded_dataset.select_rows(TRAIN)
    return get_comparator_outputs(comparator, training_rows[training_rows.is_labeled])


def validate_calibration_arguments(has_table: bool, **arguments: object) -> None:
    """Raise `InputError` if `has_table` is false and `arguments` require a table, or are all None."""
    if has_table:
        return
    reasons = {
        "features": "which has the labels of their rows",
        "codebook": "whose columns it describes",
        "positive": "whose labelled rows set the referral threshold",
    }
    for keyword, reason in reasons.items():
        if arguments[keyword] is not None:
            raise InputError(f"{format_option(keyword)} needs a table, {reason}: pass the table too")
    if all(value is None for value in arguments.values()):
        keywords = ", ".join(map(format_option, ("confidence", "coverage", "sensitivity")))
        raise InputError(f"calibrate received no argument to apply: pass a table, or one of {keywords}")


def recalibrate_state(state: ModelState, options: FitOptions, dataset: Dataset | None) -> tuple[ModelState, int]:
    """Return a new state that is calibrated for `options`, and the number of unreadable images that were skipped.

    The held-out rows of `dataset` replace the model's calibration rows. If it is None, those are kept.
    """
    model = update_calibration_targets(state.model, options)
    unreadable_count = 0
    if dataset is not None:
        selection = select_calibration_rows(state.model, dataset, state.create_row_embedder())
        model = recalibrate_model(model, selection.rows, selection.identities)
        model = replace(
            model,
            fingerprint_index=model.fingerprint_index.add_references(selection.fingerprints),
            column_mapping=update_mapping_after_calibration(state.model.column_mapping, dataset),
        )
        unreadable_count = selection.excluded_counts.unreadable + selection.skipped_image_count
    _log_model_warnings(model)
    return ModelState(model, options, state.table_features, embedder=state.embedder), unreadable_count


def _log_model_warnings(model: CalibratedModel) -> None:
    for warning in get_model_warnings(model):
        log.warning(warning)


def validate_predictions_path(path: Path, options: FitOptions, dataset: Dataset) -> None:
    """Raise `InputError` before training if the held-out predictions cannot be written to `path`."""
    if options.folds is None:
        raise InputError(
            f"{format_option('predictions')} writes cross-validated records, so it needs {format_option('folds')}: "
            f"add {format_option('folds', 5)}"
        )
    require_suffix(path, [".csv", ".jsonl", ".parquet"])
    check_output_is_not_input(path, [dataset.name, options.reference])
    if path.exists() and not path.is_file():
        raise InputError(f"{format_option('predictions', str(path))} is not a regular file: pass a file name")
    ancestor = next(directory for directory in path.absolute().parents if directory.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise InputError(f"cannot write {path}: {ancestor} is not a writable directory")


def write_held_out_predictions(path: Path, result: FitResult) -> None:
    """Write each labeled row's prediction by a model that was not trained on it, with its true class."""
    write_records(path, result.state.model, _iterate_held_out_predictions(result))


def _iterate_held_out_predictions(result: FitResult) -> Iterator[Prediction]:
    """Yield a prediction for each labeled row, in table order.

    All readers' rows of one case get that case's prediction, and `case_row` names the row that represents the case.
    """
    dataset = result.embedded_dataset.dataset
    is_readable = result.embedded_dataset.embeddings.is_readable
    predictions_by_row = _index_predictions_by_row(result)
    images = dataset.images
    bags = images.build_bags(images.members.names) if isinstance(images, BagCollection) else None
    case_indices = np.arange(len(dataset)) if dataset.pooling is None else dataset.pooling.case_indices
    for index in np.flatnonzero(dataset.labels != MISSING).tolist():
        case_index = int(case_indices[index])
        error = DUPLICATE_ERROR if is_readable[index] else UNREADABLE_ERROR
        prediction, fold_name = predictions_by_row.get(
            case_index, (Prediction(None, result.state.model, error=error), "")
        )
        row_number = dataset.row_numbers[index]
        cells = {**_format_true_labels(dataset, index), "fold": fold_name, "row": str(row_number)}
        if dataset.pooling is not None:
            cells["case_row"] = str(dataset.row_numbers[case_index])
        if bags:
            prediction = replace(prediction, case=bags[index].case_id, images=bags[index].names)
        yield replace(prediction, image=dataset.images.names[index] or f"row {row_number}", kept=cells)


def _format_true_labels(dataset: Dataset, index: int) -> dict[str, str]:
    if not dataset.binary_labels:
        return {"true_label": dataset.classes[dataset.labels[index]]}
    return {f"true:{label.name}": ("no", "yes", "")[label.codes[index]] for label in dataset.binary_labels}


def _index_predictions_by_row(result: FitResult) -> dict[int, tuple[Prediction, str]]:
    """Map the table index of each evaluated row to its prediction and the name of its fold."""
    predictions_by_row = {}
    for held_out in filter(None, (result.cross_validated, result.test)):
        for fold_number, fold in enumerate(held_out.folds, start=1):
            fold_name = "test" if held_out is result.test else str(fold_number)
            for index in fold.indices.tolist():
                prediction = Prediction(None, result.state.model, held_out.predictions, index)
                predictions_by_row[int(held_out.rows.table_indices[index])] = (prediction, fold_name)
    return predictions_by_row
