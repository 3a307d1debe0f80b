"""Evaluation of a fitted model on a table, and resolution of the comparator that `against` names."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from clearcbm.api.state import ModelState
from clearcbm.api.tables import find_features
from clearcbm.calibration.model import CalibratedModel
from clearcbm.calibration.referral import resolve_positive_classes
from clearcbm.data.dataset import Dataset
from clearcbm.data.encoding import read_interventions
from clearcbm.data.features import open_features
from clearcbm.data.tables.columns import Column
from clearcbm.data.tables.model_tables import align_views
from clearcbm.data.text import to_key
from clearcbm.metrics.comparison import (
    Comparator,
    build_column_comparator,
    build_model_comparator,
    compute_comparison,
    get_comparator_outputs,
)
from clearcbm.metrics.evaluation import evaluate_predictions, list_default_subgroups, resolve_subgroup_columns
from clearcbm.metrics.multilabel import evaluate_labels
from clearcbm.metrics.schema import EvaluationMetrics
from clearcbm.metrics.scored import HeldOutPredictions
from clearcbm.models.options import FitOptions
from clearcbm.models.tasks import get_task
from clearcbm.serialization.model_directory import MANIFEST_FILE
from clearcbm.training.held_out import select_evaluation_rows
from clearcbm.utils.errors import InputError, format_list, format_option
from clearcbm.utils.progress import log

ComparatorSource: TypeAlias = str | PathLike[str] | ModelState | None

MAX_LISTED_COLUMNS = 30


def evaluate_model(
    state: ModelState,
    dataset: Dataset,
    subgroup_names: str | Iterable[str] | None,
    use_interventions: bool,
    against: ComparatorSource,
) -> EvaluationMetrics:
    """Compute the metrics of the model on the rows of `dataset` that neither trained nor calibrated it."""
    model = state.model
    comparator = resolve_comparator(against, dataset, model.classes, state.options)
    subgroup_columns = resolve_subgroup_columns(subgroup_names, dataset) or list_default_subgroups(dataset)
    interventions = read_interventions(dataset.pool_readers(), model.schema) if use_interventions else None
    selection = select_evaluation_rows(model, dataset, state.create_row_embedder())
    rows = selection.rows
    if interventions is not None:
        interventions = interventions[rows.table_indices]
    held_out = HeldOutPredictions.from_model(model, rows, interventions)
    metrics: EvaluationMetrics = evaluate_held_out(held_out, model, subgroup_columns)
    metrics["left_out"] = selection.excluded_counts._asdict()
    if selection.skipped_image_count:
        metrics["skipped_images"] = selection.skipped_image_count
    if comparator is not None:
        metrics["against"] = compute_comparison(rows, held_out.predictions, get_comparator_outputs(comparator, rows))
    return metrics


def evaluate_held_out(held_out: HeldOutPredictions, model: CalibratedModel, by: Sequence[Column]) -> Any:
    """Return the `MultilabelMetrics` of a model with yes/no labels, and otherwise the `EvaluationMetrics`."""
    return (evaluate_labels if model.label_names else evaluate_predictions)(held_out, model, by)


def resolve_comparator(
    against: ComparatorSource, dataset: Dataset, classes: tuple[str, ...], options: FitOptions
) -> Comparator | None:
    """Build the comparator for a model, a model directory, a column name or `COLUMN:CLASS`.

    `COLUMN:CLASS` denotes a score that increases with CLASS. A model directory is loaded on the device of `options`.
    """
    if against is None:
        return None
    if dataset.binary_labels:
        raise InputError(
            f"{format_option('against')} compares predictions of one class, and this model has yes/no labels: fit a "
            "model for that label alone, and compare it"
        )
    dataset = dataset.pool_readers()
    if isinstance(against, ModelState):
        return _build_model_comparator(against, dataset, classes)
    if not isinstance(against, str | PathLike):
        raise InputError(
            f"{format_option('against')} must be a column name, a model directory or a model, not {against!r:.80}"
        )
    name = str(against)
    column_names = [column.name for column in (*dataset.columns, dataset.label)]
    column_keys = set(map(to_key, column_names))
    is_column = isinstance(against, str) and to_key(name) in column_keys
    dataset.raw_table.reject_conflicts([name, name.rpartition(":")[0]])
    if (Path(name) / MANIFEST_FILE).is_file():
        if is_column:
            raise InputError(
                f"{format_option('against', name)} is both a column and a model directory: "
                f"for the model, pass {format_option('against', f'./{name}')}"
            )
        state = ModelState.from_directory(name, None, device=options.device, skip_unreadable=options.skip_unreadable)
        return _build_model_comparator(state, dataset, classes)
    positive_indices = (
        () if options.positive is None else resolve_positive_classes(options.positive, classes, get_task(options.task))
    )
    column_name, high_score_class = (name, None) if is_column else name.rpartition(":")[::2]
    if to_key(column_name) not in column_keys:
        raise InputError(
            f"{format_option('against', name)} is neither a model directory nor a column of {dataset.name}: "
            f"choose from {format_list(column_names, MAX_LISTED_COLUMNS)}"
        )
    if to_key(column_name) in map(to_key, dataset.schema.names):
        log.warning(
            f"{format_option('against', column_name)}: that column is also a concept of the model. "
            f"If it is not a concept, add {format_option('ignore', column_name)}."
        )
    return build_column_comparator(dataset, column_name, high_score_class, classes, positive_indices)


def _build_model_comparator(state: ModelState, dataset: Dataset, classes: tuple[str, ...]) -> Comparator:
    state.model.require_single_target(f"a model in {format_option('against')}")
    inputs = _select_model_inputs(state, dataset)
    return build_model_comparator(state.model, inputs, state.create_row_embedder(), classes)


def _select_model_inputs(state: ModelState, dataset: Dataset) -> Dataset:
    """Return `dataset` with the inputs that the model of `state` was fitted on: features, whole images or regions."""
    model = state.model
    image_dataset = replace(dataset, features=None)
    if model.backbone is None:
        training_features = find_features(image_dataset, state.table_features)
        features = dataset.features if training_features is None else training_features
        if features is None:
            raise InputError(
                f"the model in {format_option('against')} was fitted on features, so it cannot read the images of "
                f"{dataset.name}"
            )
        open_features(features, embedding_dim=model.embedding_dim, validate_values=False)
        return align_views(replace(dataset, features=features), model.column_mapping)
    if model.views or dataset.column_mapping.views:
        return align_views(image_dataset, model.column_mapping)
    region_column = model.column_mapping.region
    if region_column is None:
        return replace(image_dataset, images=dataset.images.remove_regions())
    if not dataset.column_mapping.case and to_key(region_column) in (to_key(column.name) for column in dataset.columns):
        region_cells = tuple(dataset.column(region_column).cells())
        return replace(image_dataset, images=replace(dataset.images, region_cells=region_cells))
    if not dataset.images.has_regions:
        raise InputError(
            f"the model in {format_option('against')} was fitted on regions, and {dataset.name} has no column "
            f"{region_column!r}. Swap the two models, and name the region column with {format_option('region')}"
        )
    return image_dataset
