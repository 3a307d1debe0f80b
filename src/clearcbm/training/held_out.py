"""Selection of the labeled rows of a dataset that may calibrate or evaluate a fitted model.

The split column of the model's own training table is binding. Another site's split was drawn for other models, and its
train rows are as new to this model as its test rows.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clearcbm.calibration.model import CalibratedModel
from clearcbm.data.dataset import Dataset
from clearcbm.data.encoding import (
    encode_binary_labels,
    encode_labels,
    read_annotations,
    read_covariates,
    sample_reader_annotations,
)
from clearcbm.data.fingerprints import Fingerprints
from clearcbm.data.rows import Rows
from clearcbm.data.schema import MISSING
from clearcbm.data.split_plan import ExclusionCounts
from clearcbm.data.splits import SPLIT_NAMES, TEST, TRAIN, VAL, link_rows
from clearcbm.data.text import to_key
from clearcbm.data.validation import ValidationReport, check_repeated_rows
from clearcbm.training.embedding import RowEmbedder, embed_rows
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray
from clearcbm.utils.errors import InputError, format_count, format_option
from clearcbm.utils.progress import log

FINGERPRINT_SAMPLE_SIZE = 32  # train rows that are embedded to detect the model's own training table


class SplitScope(NamedTuple):
    mask: BoolArray  # (rows,) the cases to use
    excluded_count: int = 0  # labeled cases outside `mask`; 0 if the table is known to be the training table


class HeldOutSelection(NamedTuple):
    rows: Rows
    identities: IntArray  # see `FingerprintIndex.compute_identities`
    excluded_counts: ExclusionCounts
    fingerprints: Fingerprints  # of every embedded row, for `FingerprintIndex.add_references`
    skipped_image_count: int  # see `Embeddings`

    def drop_rows(self, mask: BoolArray) -> "HeldOutSelection":
        if not mask.any():
            return self
        return self._replace(rows=self.rows[~mask], identities=self.identities[~mask])


def select_evaluation_rows(model: CalibratedModel, dataset: Dataset, embedder: RowEmbedder) -> HeldOutSelection:
    """Return the labeled rows in scope (see `select_split_scope`), except those that trained or calibrated `model`."""
    candidates = _select_labeled_rows(model, dataset, TEST, embedder)
    is_seen = np.any(np.isin(candidates.identities, _get_seen_digests(model)), axis=1)
    if is_seen.all():
        message = f"{dataset.name}: every row, or its group, trained or calibrated this model. Evaluate it on new rows"
        if model.options.folds is not None:
            message += f". A fit with {format_option('folds')} has its cross-validated metrics in its own report"
        raise InputError(message)
    seen_count = int(is_seen.sum())
    if seen_count:
        seen_rows = format_count(seen_count, "case" if model.pooler else "row")
        log.warning(f"{dataset.name}: excluded {seen_rows} whose image or group trained or calibrated the model")
    selection = candidates.drop_rows(is_seen)
    if _is_training_table(model, candidates, len(selection.rows)):  # its training rows are not reported as exclusions
        return selection._replace(excluded_counts=selection.excluded_counts._replace(unlabelled=0))
    return selection._replace(excluded_counts=selection.excluded_counts._replace(seen=seen_count))


def select_calibration_rows(model: CalibratedModel, dataset: Dataset, embedder: RowEmbedder) -> HeldOutSelection:
    """Return the labeled rows in scope (see `select_split_scope`). Raise InputError if any of them trained `model`."""
    selection = _select_labeled_rows(model, dataset, VAL, embedder)
    image_digests, group_digests = selection.identities.T
    training_digests = model.fingerprint_index.training_digests
    is_training_image = np.isin(image_digests, training_digests)
    is_training_group = np.isin(group_digests, training_digests) & (group_digests != image_digests)
    if not is_training_image.any() and not is_training_group.any():
        return selection
    table_indices = selection.rows.table_indices
    if dataset.splits is not None and not is_training_group.any():
        # As in `fit`, a val row that only duplicates one of the table's own training images is excluded.
        training_fingerprints = embedder(dataset, np.flatnonzero(dataset.splits == TRAIN)).linked_fingerprints
        is_duplicate = np.isin(image_digests, training_fingerprints.digests)
        if np.array_equal(is_duplicate, is_training_image) and not is_duplicate.all():
            location = dataset.format_rows(table_indices[is_duplicate])
            log.warning(f"{dataset.name}: excluded {location}, which duplicate training images")
            return selection.drop_rows(is_duplicate)
    location = dataset.format_rows(table_indices[is_training_image | is_training_group])
    folds_note = "" if model.options.folds is None else f" (with {format_option('folds')}, that includes the val rows)"
    raise InputError(
        f"{dataset.name}, {location}: the image or its group was used in training{folds_note}, which would invalidate "
        "the coverage guarantee. Remove those rows; if another site only reuses the ids, add a prefix to them. To "
        f"change only {format_option('confidence')}, {format_option('coverage')} or {format_option('sensitivity')}, "
        "pass no table"
    )


def select_split_scope(model: CalibratedModel, dataset: Dataset, split: int, embedder: RowEmbedder) -> SplitScope:
    """Select the cases of the reader-pooled `dataset` that its split column allows.

    `split` is TEST for evaluation, or VAL for calibration, which always reserves the test rows.
    """
    is_case = ~dataset.is_repeat
    if dataset.splits is None:
        return SplitScope(is_case)
    is_labeled = is_case & (dataset.labels != MISSING)
    in_split = is_case & (dataset.splits == split)
    other_split_count = int((is_labeled & ~in_split).sum())
    if not other_split_count:
        return SplitScope(in_split)
    training_indices = np.flatnonzero(is_labeled & (dataset.splits == TRAIN))
    fingerprints = _sample_fingerprints(model, dataset, training_indices, embedder)
    has_training_rows = np.isin(fingerprints, model.fingerprint_index.training_digests).any()
    if has_training_rows and np.isin(fingerprints, _get_seen_digests(model)).all():  # the model's own training table
        return SplitScope(in_split)
    is_unverifiable = training_indices.size > 0 and fingerprints.size == 0
    split_name, split_column = SPLIT_NAMES[split], dataset.column_mapping.split
    if (
        dataset.column_mapping.split_is_explicit
        or has_training_rows
        or is_unverifiable
        or _has_same_class_counts(model, dataset, dataset.splits, is_labeled)
    ):
        log.warning(
            f"{dataset.name}: excluded {format_count(other_split_count, f'labelled {model.row_noun}')} not marked "
            f"{split_name}. If none of them trained the model, {format_option('ignore', [split_column])} uses every "
            "row"
        )
        return SplitScope(in_split, other_split_count)
    mask = is_case if split == TEST else is_case & (dataset.splits != TEST)
    action = "every split is scored" if split == TEST else "its train and val rows calibrate, and test is reserved"
    log.warning(
        f"{dataset.name} does not match this model's training data, so {action}. To use only the {split_name} rows, "
        f"pass {format_option('split', split_column)}"
    )
    return SplitScope(mask)


def _get_seen_digests(model: CalibratedModel) -> IntArray:
    return np.append(model.fingerprint_index.training_digests, model.fingerprint_index.calibration_digests)


def _sample_fingerprints(
    model: CalibratedModel, dataset: Dataset, training_indices: IntArray, embedder: RowEmbedder
) -> IntArray:
    """Return the fingerprints of the readable images in an evenly spaced sample of `training_indices`."""
    indices = training_indices[:: max(len(training_indices) // FINGERPRINT_SAMPLE_SIZE, 1)]
    if dataset.features is None:
        indices = np.setdiff1d(indices, list(dataset.images.find_path_errors(indices)))
    if not indices.size:
        return np.zeros(0, dtype=np.int64)
    if dataset.features is None:
        embeddings, _ = embed_rows(embedder.embedder_factory(), dataset, indices)
    else:
        embeddings = embedder(dataset, indices)
    return replace(embeddings, fingerprint_index=model.fingerprint_index).fingerprints[embeddings.is_readable]


def _has_same_class_counts(
    model: CalibratedModel, dataset: Dataset, row_splits: IntArray, is_labeled: BoolArray
) -> bool:
    """Detect the training table by its class counts, since re-encoding its images or features changes fingerprints."""
    targets = model.targets.values()

    def count_classes(*splits: int) -> list[int]:
        mask = is_labeled & np.isin(row_splits, splits)
        counts_by_key = {
            to_key(name): int(count)
            for column in dataset.targets
            for name, count in zip(column.values, replace(column, codes=column.codes[mask]).value_counts, strict=True)
        }
        return [counts_by_key.get(to_key(name), 0) for target in targets for name in target.classes]

    class_sizes = [size for target in targets for size in target.class_sizes.tolist()]
    if class_sizes in (count_classes(TRAIN), count_classes(TRAIN, VAL)):
        return True
    class_metrics = model.evaluation.get("classes", {}) if model.evaluation else {}
    test_counts = [class_metrics[name]["rows"] if name in class_metrics else 0 for name in model.classes]
    return bool(class_metrics) and test_counts == count_classes(TEST)


def _is_training_table(model: CalibratedModel, candidates: HeldOutSelection, unseen_count: int) -> bool:
    """Return whether `candidates` has all the calibration rows of `model`, and as many unseen rows as its test set."""
    has_test_rows = model.evaluation is not None and model.evaluation["rows"] == unseen_count < len(candidates.rows)
    digests = model.fingerprint_index.calibration_digests
    candidate_digests = np.append(candidates.identities, candidates.fingerprints.digests)
    return has_test_rows and digests.size > 0 and bool(np.isin(digests, candidate_digests).all())


def _select_labeled_rows(
    model: CalibratedModel, dataset: Dataset, split: int, embedder: RowEmbedder
) -> HeldOutSelection:
    dataset = dataset.pool_readers()
    ValidationReport(errors=list(check_repeated_rows(dataset, model.schema))).raise_errors(dataset)
    in_scope, other_split_count = select_split_scope(model, dataset, split, embedder)
    is_selected = in_scope & (dataset.labels != MISSING)
    if not is_selected.any():
        message = f"{dataset.name} has no labelled row"
        if dataset.splits is not None:
            ignore_option = format_option("ignore", [dataset.column_mapping.split])
            message += f" marked {SPLIT_NAMES[split]}; {ignore_option} uses every row"
        raise InputError(message)
    if model.column_mapping.group and dataset.groups is None:
        log.warning(
            f"{dataset.name} has no column {model.column_mapping.group!r}, so each row counts as a separate patient. "
            f"Name the group column with {format_option('group')}"
        )
    indices = np.flatnonzero(is_selected)
    binary_labels = encode_binary_labels(dataset, model.label_names, indices)
    classes = dataset.classes if model.label_names else model.classes  # strata belong to their table
    labels = encode_labels(dataset, classes, indices)
    annotations, reader_annotations = _read_annotations(model, dataset, split)
    covariates = read_covariates(dataset, model.covariate_indicators.covariates)[indices]
    embeddings = embedder(dataset, indices)
    identities = model.fingerprint_index.compute_identities(embeddings.fingerprints, dataset.groups, indices)
    rows = Rows(
        schema=model.schema,
        classes=classes,
        label_names=model.label_names,
        binary_labels=binary_labels,
        inputs=np.asarray(embeddings.vectors, dtype=np.float32),
        labels=labels,
        annotations=annotations[indices],
        reader_annotations=None if reader_annotations is None else reader_annotations[indices],
        covariate_columns=model.covariate_indicators.covariates,
        covariates=covariates,
        groups=link_rows(*identities.T),
        table_indices=indices,
        is_out_of_sample=np.ones(len(indices), dtype=bool),
    )
    excluded_counts = ExclusionCounts(
        unreadable=embeddings.unreadable_count,
        unlabelled=int((in_scope & ~is_selected).sum()),
        other_split=other_split_count,
    )
    rows = embeddings.attach_bags(rows, slice(None))
    selection = HeldOutSelection(
        rows, identities, excluded_counts, embeddings.linked_fingerprints, embeddings.skipped_image_count
    )
    return selection.drop_rows(~embeddings.is_readable)


def _read_annotations(model: CalibratedModel, dataset: Dataset, split: int) -> tuple[FloatArray, FloatArray | None]:
    """Return each case's mean annotations over its readers, and one sampled reader's if any case has several."""
    try:
        annotations = read_annotations(dataset, model.schema)
        return annotations, None if dataset.pooling is None else sample_reader_annotations(dataset, model.schema)
    except InputError as error:
        if split == TEST:
            raise
        # Unknown concept values at a new site must not prevent its calibration.
        log.warning(
            f"{error}. The table's annotations are ignored, so prediction sets after concept interventions will have "
            "no coverage guarantee"
        )
        return np.full((len(dataset), model.schema.score_count), np.nan, dtype=np.float32), None
