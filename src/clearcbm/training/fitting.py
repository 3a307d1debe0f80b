"""A complete fit: training, then calibration on the val split or by cross-validation. The test split is not used.

With cross-validation there is no val split. Each training row also calibrates, through the model of its fold.
Each fold is a complete fit, so the concept predictor, covariate indicators, head and OOD detector are all held out. The
final model is trained on more rows than any fold's, so its scores are not exchangeable with theirs. `transfer_scores`
corrects for that, but coverage remains empirical, whereas with a val split it is guaranteed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from clearcbm.calibration.model import CalibratedModel
from clearcbm.calibration.multilabel import join_targets
from clearcbm.calibration.referral import PointsReferral
from clearcbm.data.fingerprints import FingerprintIndex
from clearcbm.data.rows import Rows
from clearcbm.data.splits import TRAIN, VAL, assign_folds
from clearcbm.data.tables.model_tables import freeze_column_mapping
from clearcbm.models.model import CalibrationRows, ScoreSet, UncalibratedModel, WorstCaseScores
from clearcbm.models.options import FitOptions
from clearcbm.training.calibration import attach_view_rules, calibrate_model, calibrate_targets, check_targets_known
from clearcbm.training.calibration_scores import (
    Strata,
    compute_strata_scores,
    find_annotated_rows,
    transfer_ood_scores,
    transfer_scores,
)
from clearcbm.training.fixed_views import list_view_sets, restrict_to_view_set
from clearcbm.training.pipeline import ConceptStage
from clearcbm.training.preparation import EmbeddedDataset
from clearcbm.utils.arrays import Array, FloatArray, IntArray, factorize_values
from clearcbm.utils.errors import InputError, format_option
from clearcbm.utils.progress import log, track_progress


class Fold(NamedTuple):
    model: CalibratedModel  # trained without the rows at `indices` and their groups
    indices: IntArray  # into the labeled rows


@dataclass(frozen=True)
class CrossValidation:
    model: CalibratedModel  # trained on all rows, and calibrated on the out-of-fold scores
    rows: Rows  # the labeled training rows
    folds: tuple[Fold, ...]  # each is calibrated on the other folds' rows only
    concept_scores: FloatArray  # the held-out scores of `rows`, from the concept trainer of `model`
    residuals: FloatArray | None  # likewise, if `model` has a residual


class _PooledScores(NamedTuple):
    """The nonconformity scores of each labeled row, from the model of its fold."""

    set_scores: ScoreSet
    risk_scores: ScoreSet | None
    concept_indices: IntArray  # the concepts that the intervention scores refer to

    def drop_rows(self, indices: IntArray) -> "_PooledScores":
        """Remove a fold's own rows, so that its model treats them as the final model treats new rows."""
        risk_scores = self.risk_scores and self.risk_scores.drop_rows(indices)
        return _PooledScores(self.set_scores.drop_rows(indices), risk_scores, self.concept_indices)


class _TrainedModel(NamedTuple):
    model: UncalibratedModel
    head_rows: Rows  # its labeled training rows, with their held-out concept scores as inputs
    view_head_rows: Mapping[int, Rows]  # {view set: the same rows, with their scores from those views alone}

    def select_view_set(self, view_set: int, view_rows: Rows) -> "_TrainedModel":
        """Return this model with the head rows of `view_set` that are labeled in `view_rows`."""
        head_rows = self.view_head_rows[view_set]
        has_views = np.isin(head_rows.table_indices, view_rows.table_indices[view_rows.is_labeled])
        return _TrainedModel(self.model, head_rows[has_views], {})


def cross_validate(rows: Rows, options: FitOptions, fold_count: int) -> CrossValidation:
    """Train `fold_count` fold models and a final model on `rows`, and calibrate them on the out-of-fold scores."""
    labeled_rows = rows[rows.is_labeled]
    row_folds = _assign_row_folds(labeled_rows, fold_count, options.seed)
    fold_indices = [np.flatnonzero(row_folds == fold) for fold in range(fold_count)]
    view_sets = list_view_sets(labeled_rows)
    trained_folds = [
        _train_without_thresholds(
            ConceptStage(_select_training_rows(rows, labeled_rows.groups[indices]), options), options, view_sets
        )
        for indices in track_progress(fold_indices, "Cross-validating", unit="fold")
    ]
    stage = ConceptStage(rows, options)
    trained_targets = _train_without_thresholds(stage, options, view_sets)
    models_by_target = [
        _calibrate_target(trained, [fold[index] for fold in trained_folds], target_rows, row_folds)
        for index, (trained, target_rows) in enumerate(zip(trained_targets, labeled_rows.split_targets(), strict=True))
    ]
    final_model, *fold_models = (join_targets(targets, options) for targets in zip(*models_by_target, strict=True))
    concept_scores = stage.head_rows.scores.astype(np.float64)
    residuals = stage.compute_residuals([trained.model for trained in trained_targets])
    folds = tuple(map(Fold, fold_models, fold_indices))
    return CrossValidation(final_model, labeled_rows, folds, concept_scores, residuals)


def _calibrate_target(
    trained: _TrainedModel, trained_folds: Sequence[_TrainedModel], rows: Rows, row_folds: IntArray
) -> list[CalibratedModel]:
    """Run `_calibrate_folds` on `rows` as they are, and on each view set."""
    view_models = {}
    for view_set in trained.view_head_rows:
        view_rows = restrict_to_view_set(rows, view_set)
        final, *folds = (item.select_view_set(view_set, view_rows) for item in (trained, *trained_folds))
        if view_rows.is_labeled.any():
            view_models[view_set] = _calibrate_folds(final, folds, view_rows, row_folds)
        else:
            view_models[view_set] = [calibrate_model(item.model, view_rows[:1]) for item in (final, *folds)]
    return attach_view_rules(_calibrate_folds(trained, trained_folds, rows, row_folds), view_models)


def _calibrate_folds(
    trained: _TrainedModel, trained_folds: Sequence[_TrainedModel], rows: Rows, row_folds: IntArray
) -> list[CalibratedModel]:
    """Calibrate one target's final model, and then those of the folds, on the `rows` where the target is known."""
    row_folds = row_folds[rows.is_labeled]
    rows = rows[rows.is_labeled]
    fold_indices = [np.flatnonzero(row_folds == fold) for fold in range(len(trained_folds))]
    # One row suffices to configure a decision rule. The pooled scores replace its score.
    final_model = calibrate_model(trained.model, rows[:1])
    folds = [
        Fold(calibrate_model(trained_fold.model, rows[indices] if indices.size else rows[:1]), indices)
        for trained_fold, indices in zip(trained_folds, fold_indices, strict=True)
    ]
    scored_folds = [fold for fold in folds if fold.indices.size]
    pooled = _PooledScores(
        _pool_set_scores(final_model, scored_folds, rows),
        _pool_risk_scores(final_model, scored_folds, rows),
        np.flatnonzero(final_model.influential_concepts),
    )
    fold_models = [
        _calibrate_on_pooled_scores(model, trained_fold.head_rows, pooled.drop_rows(indices))
        for (model, indices), trained_fold in zip(folds, trained_folds, strict=True)
    ]
    return [_calibrate_on_pooled_scores(final_model, trained.head_rows, pooled), *fold_models]


def concatenate_in_row_order(arrays: Sequence[Array], indices: Sequence[IntArray]) -> Array:
    """Merge `arrays`, where `arrays[k]` holds the values of the rows at `indices[k]`."""
    return np.concatenate(arrays)[np.argsort(np.concatenate(indices))]


def _assign_row_folds(labeled_rows: Rows, fold_count: int, seed: int) -> IntArray:
    group_count = len(np.unique(labeled_rows.groups))
    if group_count < fold_count:
        raise InputError(
            f"{format_option('folds', fold_count)} requires at least {fold_count} labelled training rows or groups, "
            f"but there are {group_count}: use fewer folds"
        )
    return assign_folds(labeled_rows.groups, labeled_rows.strata, fold_count, seed)


def _select_training_rows(rows: Rows, held_out_groups: IntArray) -> Rows:
    """Return the rows outside `held_out_groups`. A group with no labeled row is in no fold, and trains every model."""
    training_rows = rows[~np.isin(rows.groups, held_out_groups)]
    if len(np.unique(training_rows.labels[training_rows.is_labeled])) < 2:
        raise InputError(
            f"{format_option('folds')} cannot be used: the training rows of one fold have a single class. At least "
            "two classes need rows from several patients or images"
        )
    check_targets_known(training_rows, "training row of one fold", "label more patients")
    if not training_rows.is_annotated.any():
        raise InputError(
            f"{format_option('folds')} cannot be used: the training rows of one fold have no concept annotation. "
            "Annotate more rows"
        )
    return training_rows


def _train_without_thresholds(
    stage: ConceptStage, options: FitOptions, view_sets: Sequence[int]
) -> list[_TrainedModel]:
    models = stage.train_heads(options, score_training_rows=False)
    view_targets = {view_set: stage.select_view_set(view_set).split_targets() for view_set in view_sets}
    return [
        _TrainedModel(
            model,
            target.attach_residuals(model),
            {view_set: targets[index].attach_residuals(model) for view_set, targets in view_targets.items()},
        )
        for index, (model, target) in enumerate(zip(models, stage.split_targets(), strict=True))
    ]


def _calibrate_on_pooled_scores(model: CalibratedModel, head_rows: Rows, pooled: _PooledScores) -> CalibratedModel:
    """Replace the calibration scores of `model` with `pooled`, transferred to its own score distribution.

    The class-conditional thresholds also use `pooled`. Adding the training scores would count each row twice.
    """
    set_scores = transfer_scores(pooled.set_scores, model, head_rows, pooled.concept_indices, positive=())
    set_scores = set_scores._replace(rows=transfer_ood_scores(set_scores.rows, model))
    referral = model.decision_rule.referral
    if referral and pooled.risk_scores:
        risk_scores = transfer_scores(pooled.risk_scores, model, head_rows, pooled.concept_indices, referral.positive)
        referral = replace(referral, **risk_scores._asdict())
    if isinstance(referral, PointsReferral) and (scale := model.head.point_scale):
        referral = replace(referral, totals=scale.checklist.compute_totals(head_rows.inputs))
    decision_rule = replace(
        model.decision_rule, **set_scores._asdict(), training_scores=None, cross_validated=True, referral=referral
    )
    return replace(model, decision_rule=decision_rule)


def _pool_set_scores(final_model: CalibratedModel, folds: Sequence[Fold], labeled_rows: Rows) -> ScoreSet:
    fold_rows = [fold.model.decision_rule.rows for fold in folds]
    worst_cases = final_model.decision_rule.worst_cases and _pool_worst_cases(final_model, folds, labeled_rows, ())
    return ScoreSet(_pool_calibration_rows(folds, fold_rows, labeled_rows), worst_cases)


def _pool_risk_scores(final_model: CalibratedModel, folds: Sequence[Fold], labeled_rows: Rows) -> ScoreSet | None:
    referral = final_model.decision_rule.referral
    if referral is None:
        return None
    fold_rows = [fold.model.decision_rule.referral.rows for fold in folds if fold.model.decision_rule.referral]
    worst_cases = referral.worst_cases and _pool_worst_cases(final_model, folds, labeled_rows, referral.positive)
    return ScoreSet(_pool_calibration_rows(folds, fold_rows, labeled_rows), worst_cases)


def _pool_calibration_rows(
    folds: Sequence[Fold], fold_rows: Sequence[CalibrationRows], labeled_rows: Rows
) -> CalibrationRows:
    fold_indices = [fold.indices for fold in folds]
    arrays = {
        field.name: concatenate_in_row_order([getattr(rows, field.name) for rows in fold_rows], fold_indices)
        for field in fields(CalibrationRows)
    }
    return replace(CalibrationRows(**arrays), groups=factorize_values(labeled_rows.groups))


def _pool_worst_cases(
    final_model: UncalibratedModel, folds: Sequence[Fold], labeled_rows: Rows, positive: tuple[int, ...]
) -> WorstCaseScores:
    """Score each fold's head under the interventions and missing covariates that can affect `final_model`.

    The folds use different concepts and covariate indicators, so `final_model` defines the calibration strata.
    """
    concept_indices = np.flatnonzero(final_model.influential_concepts)
    has_covariates = bool(final_model.covariate_indicators.items)
    annotated_indices = find_annotated_rows(labeled_rows, concept_indices, positive)
    missing_covariate_scores = np.empty(len(labeled_rows) if has_covariates else 0)
    intervention_scores = np.empty((1 + has_covariates, len(annotated_indices), len(concept_indices)))
    for model, indices in folds:
        rules = model.head.linear_rules
        assert rules is not None
        rows = labeled_rows[indices]
        head_rows = model.build_head_rows(rows, model.predict_concepts(rows.model_inputs))
        strata = Strata(concept_indices, np.flatnonzero(np.isin(indices, annotated_indices)), has_covariates)
        distances = head_rows.add_residuals(model.head.compute_distances(head_rows.inputs))
        scores = compute_strata_scores(rules, model.covariate_indicators, head_rows, distances, strata, positive)
        intervention_scores[:, np.isin(annotated_indices, indices)] = scores.intervention_scores
        if has_covariates:
            missing_covariate_scores[indices] = scores.missing_covariate_scores
    return WorstCaseScores(missing_covariate_scores, annotated_indices, intervention_scores)


class FitResult(NamedTuple):
    model: CalibratedModel
    cross_validation: CrossValidation | None


def fit_model(
    embedded: EmbeddedDataset, options: FitOptions, backbone_fingerprints: FingerprintIndex | None = None
) -> FitResult:
    """Train and calibrate a model on `embedded`.

    If the backbone was fine-tuned by another model, `backbone_fingerprints` identifies the rows that trained it.
    """
    backbone = embedded.backbone
    if backbone_fingerprints is not None and backbone is not None:
        embedded = replace(embedded, embeddings=replace(embedded.embeddings, fingerprint_index=backbone_fingerprints))
        _check_backbone_leakage(embedded, backbone_fingerprints, is_cross_validated=options.folds is not None)
        backbone = replace(backbone, is_finetuned=True)
    log.info("Learning the concepts and the rules.")
    training_rows = embedded.select_rows(TRAIN)
    check_targets_known(training_rows, "training row", "add such rows")
    if options.folds is None:
        cross_validation = None
        targets = ConceptStage(training_rows, options).train_heads(options)
        model = join_targets(calibrate_targets(targets, embedded.select_rows(VAL)), options)
    else:
        cross_validation = cross_validate(training_rows, options, options.folds)
        model = cross_validation.model
    model = replace(
        model,
        column_mapping=freeze_column_mapping(embedded.dataset),
        backbone=backbone,
        fingerprint_index=embedded.build_fingerprint_index(backbone_fingerprints),
    )
    return FitResult(model, cross_validation)


def _check_backbone_leakage(
    embedded: EmbeddedDataset, backbone_fingerprints: FingerprintIndex, is_cross_validated: bool
) -> None:
    """Raise InputError if a row that would calibrate or evaluate the model was used to fine-tune its backbone."""
    splits = embedded.plan.splits
    held_out_indices = np.flatnonzero(splits >= TRAIN if is_cross_validated else splits > TRAIN)
    identities = embedded.get_identities(backbone_fingerprints, held_out_indices)
    leaked_indices = held_out_indices[np.isin(identities, backbone_fingerprints.training_digests).any(axis=1)]
    if leaked_indices.size:
        dataset = embedded.dataset
        folds_hint = f", without {format_option('folds')}" if is_cross_validated else ""
        raise InputError(
            f"{dataset.name}, {dataset.format_rows(leaked_indices)}: the backbone was fine-tuned on these images or "
            "their groups, so they cannot be used for calibration or evaluation. Use the split and "
            f"{format_option('seed')} of the fit that fine-tuned it{folds_hint}"
        )
