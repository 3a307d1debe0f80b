"""Suggestions for the training rows: which to annotate next, and which annotations and labels may be wrong.

Val and test rows are never used or flagged. Editing them to agree with a model would bias its metrics upwards.
"""

import warnings
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypedDict

import numpy as np

from clearcbm.calibration.model import CalibratedModel
from clearcbm.data.dataset import Dataset
from clearcbm.data.encoding import read_covariates
from clearcbm.data.rows import Rows
from clearcbm.data.schema import MISSING
from clearcbm.data.split_plan import compute_groups, plan_splits
from clearcbm.data.splits import TEST, TRAIN
from clearcbm.training.concepts.probes import fit_probes
from clearcbm.training.concepts.ridge import DesignMatrix
from clearcbm.training.embedding import RowEmbedder, build_rows
from clearcbm.training.label_issues import AnnotationIssues, find_annotation_issues, find_label_issues
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray, normalize_rows, subsample_indices
from clearcbm.utils.errors import InputError
from clearcbm.utils.progress import log

CLUSTERING_AXIS_COUNT = 256  # principal axes of the embeddings
MAX_CANDIDATES = 20_000


class RowReference(TypedDict):
    index: int  # zero-based, among the table's rows
    row: int  # the row number that a spreadsheet shows
    image: str


class AnnotationIssueRecord(RowReference):
    concept: str
    annotated: str
    likely: str
    doubt: float
    recall: float  # the model's recall of the annotated value


class LabelIssueRecord(RowReference):
    label: str
    likely: str
    doubt: float
    recall: float  # the model's recall of the labeled class


class TrainingRows(NamedTuple):
    rows: Rows
    held_out_count: int  # rows that calibrate or evaluate the model
    unreadable_count: int


class _LabelSuggestions(NamedTuple):
    records: list[LabelIssueRecord]
    flagged_count: int
    error_scores: FloatArray
    unchecked_classes: list[str]


@dataclass(frozen=True, repr=False)
class SuggestionResult:
    """Suggestions that refer to the rows of the user's table. docs/reference.md describes the public fields."""

    annotate: list[RowReference]  # most informative first
    recheck: list[AnnotationIssueRecord]  # by descending error score
    doubt: FloatArray  # (rows, concepts) annotation error scores; NaN outside the training rows
    not_checked: list[str]  # concepts with a value whose recall is too low to check its annotations
    recheck_labels: list[LabelIssueRecord]  # by descending error score
    labels_questioned: int  # the length of `recheck_labels` before truncation
    label_doubt: FloatArray  # (rows,) label error scores; NaN where the label is not checked
    classes_not_checked: list[str]  # classes that are predicted too poorly to check their labels
    is_finetuned: bool  # the backbone may have memorized the labels, so none is checked
    held_out_count: int  # val and test rows
    unreadable_count: int
    about: dict[str, str]  # concept name -> description

    @classmethod
    def from_dataset(cls, model: CalibratedModel, dataset: Dataset, embedder: RowEmbedder, count: int) -> Self:
        """Compute up to `count` suggestions of each kind.

        The probes are refitted on `dataset`, so that every cell is compared with a prediction that held it out.
        """
        rows, held_out_count, unreadable_count = select_training_rows(model, dataset, embedder)
        if model.reference_target.decision_rule.cross_validated:
            log.warning(
                "These rows also calibrate this model, through cross-validation. Change a cell only if it is wrong: "
                "edits that follow the model would inflate the next fit's cross-validated metrics and shrink its "
                "prediction sets."
            )
        design = DesignMatrix(rows, model.options.seed)
        scores = fit_probes(design, use_class_prior=True).held_out_scores
        image_only_scores = fit_probes(design, use_class_prior=False).held_out_scores
        issues = find_annotation_issues(rows, scores, image_only_scores)
        error_scores = np.full((len(dataset), len(rows.schema)), np.nan)
        error_scores[rows.table_indices] = issues.error_scores
        has_unchecked_value = ((rows.codes != MISSING) & ~issues.is_checked).any(axis=0)
        is_finetuned = model.backbone is not None and model.backbone.is_finetuned
        labels = _skip_label_check(dataset, rows) if is_finetuned else _rank_label_issues(dataset, design, count)
        informative_indices = rows.table_indices[select_informative_rows(design, scores, count)]
        return cls(
            annotate=[_build_row_reference(dataset, index) for index in informative_indices],
            recheck=_rank_annotation_issues(dataset, rows, issues, count),
            doubt=error_scores,
            not_checked=[rows.schema.names[index] for index in np.flatnonzero(has_unchecked_value)],
            recheck_labels=labels.records,
            labels_questioned=labels.flagged_count,
            label_doubt=labels.error_scores,
            classes_not_checked=labels.unchecked_classes,
            is_finetuned=is_finetuned,
            held_out_count=held_out_count,
            unreadable_count=unreadable_count,
            about=model.schema.descriptions,
        )


def select_training_rows(model: CalibratedModel, dataset: Dataset, embedder: RowEmbedder) -> TrainingRows:
    """Embed `dataset`, and return its readable cases outside the val and test splits of `model`."""
    dataset = replace(dataset.pool_readers(), schema=model.schema)
    embeddings = embedder(dataset, np.arange(len(dataset)))
    groups = compute_groups(dataset, embeddings.fingerprints)
    is_usable = embeddings.is_readable & ~dataset.is_repeat
    is_held_out = _find_held_out_rows(model, dataset, embeddings.fingerprints, groups) & is_usable
    indices = np.flatnonzero(is_usable & ~is_held_out)
    covariate_columns = model.covariate_indicators.covariates
    rows = replace(
        build_rows(dataset, indices, embeddings.select_vectors(indices), groups[indices]),
        covariate_columns=covariate_columns,
        covariates=read_covariates(dataset, covariate_columns)[indices],
    )
    if not rows.is_annotated.any() or not rows.is_labeled.any():
        raise InputError(
            f"{dataset.name} needs training rows with labels and annotations: pass the model's training table"
        )
    unreadable_count = int((~embeddings.is_readable & ~dataset.has_no_lesion).sum())
    return TrainingRows(rows, int(is_held_out.sum()), unreadable_count)


def _find_held_out_rows(
    model: CalibratedModel, dataset: Dataset, fingerprints: IntArray, groups: IntArray
) -> BoolArray:
    identities = model.fingerprint_index.compute_identities(fingerprints, dataset.groups, np.arange(len(dataset)))
    is_training = np.isin(identities, model.fingerprint_index.training_digests).any(axis=1)
    is_calibration = np.isin(identities, model.fingerprint_index.calibration_digests).any(axis=1)
    if model.options.folds is not None:  # the val rows are training rows too
        is_test = np.zeros(len(dataset), dtype=bool) if dataset.splits is None else dataset.splits == TEST
        return is_test | is_calibration
    if dataset.splits is not None:
        return (dataset.splits != TRAIN) | is_calibration
    if is_training.any():  # the fit drew the split, and `evaluate` uses every other labeled row
        is_evaluated = (dataset.labels != MISSING) & ~is_training
        return is_calibration | np.isin(groups, groups[is_evaluated])
    plan, _ = plan_splits(dataset, fingerprints, model.options.seed)  # a new table, split as `fit` would split it
    return is_calibration | (plan.splits != TRAIN)


def select_informative_rows(design: DesignMatrix, scores: FloatArray, count: int) -> IntArray:
    """Return the row nearest to each of `count` uncertainty-weighted k-means centroids, by descending cluster weight.

    Pure uncertainty sampling selects outliers, which are less informative than typical rows of uncertain regions.
    """
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    is_missing = ~design.rows.annotation_mask
    candidates = subsample_indices(np.flatnonzero(is_missing.any(axis=1)), max(MAX_CANDIDATES, count), design.seed)
    # Dividing by a score's marginal variance weights rare and common values equally, as macro-F1 does.
    frequencies = scores.mean(axis=0)
    uncertainties = (scores * (1 - scores) * is_missing / (frequencies * (1 - frequencies) + 0.01)).mean(axis=1)
    weights = uncertainties[candidates] ** 2 + 1e-9
    if len(candidates) <= count:
        return candidates[np.argsort(-weights)]
    points = normalize_rows(design.standardized[candidates] @ design.labeled_ridge.axes[:, :CLUSTERING_AXIS_COUNT])
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        kmeans = KMeans(count, n_init=1, max_iter=10, random_state=design.seed).fit(points, sample_weight=weights)
    distances = np.linalg.norm(points - kmeans.cluster_centers_[kmeans.labels_], axis=1)
    cluster_weights = np.bincount(kmeans.labels_, weights)
    clusters = [cluster for cluster in np.argsort(-cluster_weights) if cluster_weights[cluster]]
    return candidates[[np.where(kmeans.labels_ == cluster, distances, np.inf).argmin() for cluster in clusters]]


def _build_row_reference(dataset: Dataset, index: int) -> RowReference:
    return RowReference(index=int(index), row=int(dataset.row_numbers[index]), image=dataset.images.names[index])


def _rank_annotation_issues(
    dataset: Dataset, rows: Rows, issues: AnnotationIssues, count: int
) -> list[AnnotationIssueRecord]:
    order = np.argsort(-issues.error_scores[issues.is_flagged], kind="stable")[:count]
    return [
        AnnotationIssueRecord(
            **_build_row_reference(dataset, rows.table_indices[row]),
            concept=rows.schema.names[concept],
            annotated=rows.schema.concepts[concept].format_code(issues.annotated[row, concept]),
            likely=rows.schema.concepts[concept].format_estimate(issues.predicted[row, concept]),
            doubt=float(issues.error_scores[row, concept]),
            recall=float(issues.recall[row, concept]),
        )
        for row, concept in np.argwhere(issues.is_flagged)[order]
    ]


def _rank_label_issues(dataset: Dataset, design: DesignMatrix, count: int) -> _LabelSuggestions:
    """Rank the label issues of every target together. A row's error score is the highest of its targets'."""
    suggestions = [
        _rank_target_issues(dataset, design if rows is design.rows else DesignMatrix(rows, design.seed), count)
        for rows in design.rows.split_targets()
        if rows.is_labeled.any()
    ]
    records = sorted(
        (record for target in suggestions for record in target.records), key=lambda record: -record["doubt"]
    )
    return _LabelSuggestions(
        records[:count],
        sum(target.flagged_count for target in suggestions),
        np.fmax.reduce([target.error_scores for target in suggestions]),
        [name for target in suggestions for name in target.unchecked_classes],
    )


def _rank_target_issues(dataset: Dataset, design: DesignMatrix, count: int) -> _LabelSuggestions:
    issues = find_label_issues(design)
    classes = design.rows.classes
    table_indices = design.rows.table_indices[design.rows.is_labeled]
    labels = design.rows.labels[design.rows.is_labeled]
    error_scores = np.full(len(dataset), np.nan)
    error_scores[table_indices] = issues.error_scores
    flagged_indices = np.flatnonzero(issues.is_flagged)
    ranked_indices = flagged_indices[np.argsort(-issues.error_scores[flagged_indices], kind="stable")]
    records = [
        LabelIssueRecord(
            **_build_row_reference(dataset, table_indices[index]),
            label=classes[labels[index]],
            likely=classes[issues.predicted[index]],
            doubt=float(issues.error_scores[index]),
            recall=float(issues.recall[index]),
        )
        for index in ranked_indices[:count]
    ]
    unchecked_classes = _get_class_names(classes, labels[~issues.is_checked])
    return _LabelSuggestions(records, len(ranked_indices), error_scores, unchecked_classes)


def _skip_label_check(dataset: Dataset, rows: Rows) -> _LabelSuggestions:
    unchecked_classes = [
        name
        for target in rows.split_targets()
        for name in _get_class_names(target.classes, target.labels[target.is_labeled])
    ]
    return _LabelSuggestions([], 0, np.full(len(dataset), np.nan), unchecked_classes)


def _get_class_names(classes: tuple[str, ...], labels: IntArray) -> list[str]:
    return [classes[label] for label in np.unique(labels)]
