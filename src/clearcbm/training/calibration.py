"""Calibration: fitting a model's decision rule, referral rule and site correction on rows that did not train it.

Site adaptation makes the probabilities softmax(exp(a) z + b), for the trained logits z and a bias b per class.
The factor exp(a) corrects overconfidence, and the biases a change in class prevalence.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace

import numpy as np

from clearcbm.calibration.conformal import compute_group_weights
from clearcbm.calibration.decision import DecisionRule
from clearcbm.calibration.model import CalibratedModel
from clearcbm.calibration.multilabel import join_targets, split_options
from clearcbm.calibration.referral import DEFAULT_SENSITIVITY, PointsReferral, Referral, resolve_positive_classes
from clearcbm.calibration.shift import SiteCorrection, adjust_head
from clearcbm.data.rows import Rows
from clearcbm.data.splits import assign_folds
from clearcbm.explain.contributions import build_variables, compute_linear_range
from clearcbm.models.head_registry import HEADS
from clearcbm.models.heads import WEIGHT_BITS, Head
from clearcbm.models.model import CalibrationRows, ConceptPredictions, UncalibratedModel, predict_target_concepts
from clearcbm.models.options import CalibrationOptions, FitOptions
from clearcbm.training.calibration_scores import compute_row_scores, compute_worst_case_scores
from clearcbm.training.fixed_views import list_view_sets, restrict_to_view_set
from clearcbm.utils.arrays import (
    FloatArray,
    IntArray,
    encode_one_hot,
    factorize_values,
    quantize_values,
    softmax,
    take_per_row,
)
from clearcbm.utils.errors import InputError, format_list, format_option
from clearcbm.utils.optimize import minimize_bounded

MIN_SITE_GROUP_COUNT = 30
SITE_FOLD_COUNT = 5
FACTOR_PRIOR_STD = 0.5  # the standard deviation of the normal prior on a
BIAS_PRIOR_STDS = (0.0, 0.3, 1.0)  # candidates for the prior on b
MIN_GAIN_Z = 1.5  # standard errors by which the cross-validated log loss must fall
MIN_TOTAL_GAIN = 3.0  # in total log loss: a likelihood ratio of about 20


def calibrate_targets(models: Sequence[UncalibratedModel], rows: Rows) -> list[CalibratedModel]:
    """Calibrate each of `models`, which share their first stage, on those of `rows` where its target is known."""
    check_targets_known(rows, "calibration row", "add such rows")

    def calibrate_all(models: Sequence[UncalibratedModel], rows: Rows) -> list[CalibratedModel]:
        concepts = predict_target_concepts(models, rows.model_inputs)
        return list(map(calibrate_model, models, rows.split_targets(), concepts))

    targets = calibrate_all(models, rows)  # they have no training scores, which were computed from every view
    view_sets = list_view_sets(rows)
    return attach_view_rules(
        targets, {key: calibrate_all(targets, restrict_to_view_set(rows, key)) for key in view_sets}
    )


def attach_view_rules(
    models: Sequence[CalibratedModel], view_models: Mapping[int, Sequence[CalibratedModel]]
) -> list[CalibratedModel]:
    """Give each of `models` the decision rule of its counterpart for each view set in `view_models`."""
    view_rules = [
        {key: others[index].decision_rule for key, others in view_models.items()} for index in range(len(models))
    ]
    return [
        replace(model, decision_rule=replace(model.decision_rule, view_rules=rules))
        for model, rules in zip(models, view_rules, strict=True)
    ]


def check_targets_known(rows: Rows, row_description: str, remedy: str) -> None:
    """Raise `InputError` if a yes/no label is unknown in all `rows`."""
    names = [
        name
        for name, target in zip(rows.label_names, rows.split_targets(), strict=False)
        if not target.is_labeled.any()
    ]
    if names:
        raise InputError(
            f"no {row_description} is yes or no for {format_list(map(repr, names))}: {remedy}, or fit without it in "
            f"{format_option('label')}"
        )


def calibrate_model(
    model: UncalibratedModel, rows: Rows, concepts: ConceptPredictions | None = None
) -> CalibratedModel:
    """Calibrate the sets, abstention and referral of `model` on the labeled `rows`, whose inputs are embeddings.

    `concepts` are the model's predictions for `rows`, if they are already computed.
    """
    head = model.head
    concepts = concepts or model.predict_concepts(rows.model_inputs)
    head_rows = model.build_head_rows(rows, concepts)[rows.is_labeled]
    ood_scores = concepts.ood_scores[rows.is_labeled]
    rule = fit_decision_rule(head, head_rows, model.options, ood_scores, model.ood_detector.training_threshold)
    rule = replace(rule, training_scores=model.training_scores, untrained_classes=find_untrained_classes(model))
    if (rules := head.linear_rules) and rule.measure == "probability":
        rule = replace(rule, worst_cases=compute_worst_case_scores(rules, model.covariate_indicators, head_rows))
    if model.options.positive is not None:
        positive = resolve_positive_classes(model.options.positive, model.classes, model.task)
        rule = replace(rule, referral=fit_referral(model, head_rows, rule.rows, positive))
    model = replace(model, training_scores=None)
    if isinstance(model, CalibratedModel):
        return replace(model, decision_rule=rule, evaluation=None)
    return CalibratedModel(**{field.name: getattr(model, field.name) for field in fields(model)}, decision_rule=rule)


def recalibrate_model(model: CalibratedModel, rows: Rows, identities: IntArray) -> CalibratedModel:
    """Calibrate `model` on `rows` with a site correction, and store their `identities` as its calibration digests.

    Rows other than the original ones may be from a site that the training rows do not represent, so the
    class-conditional thresholds then use no training scores.
    """
    digests = np.unique(identities)
    targets = [remove_site_correction(target) for target in model.targets.values()]
    if np.array_equal(digests, model.fingerprint_index.calibration_digests):
        targets = [replace(target, training_scores=target.decision_rule.training_scores) for target in targets]
    corrected_targets = [
        apply_site_correction(target, target_rows[target_rows.is_labeled])
        for target, target_rows in zip(calibrate_targets(targets, rows), rows.split_targets(), strict=True)
    ]
    return replace(
        join_targets(corrected_targets, model.options),
        fingerprint_index=replace(model.fingerprint_index, calibration_digests=digests),
    )


def update_calibration_targets(model: CalibratedModel, options: FitOptions) -> CalibratedModel:
    """Return `model` with its stored scores at the confidence, coverage and sensitivity of `options`."""
    targets = map(_update_decision_rule, model.targets.values(), split_options(options, model.label_names))
    return join_targets(list(targets), options)


def _update_decision_rule(model: CalibratedModel, options: FitOptions) -> CalibratedModel:
    def update_rule(rule: DecisionRule) -> DecisionRule:
        referral = rule.referral and update_referral_targets(rule.referral, options)
        return replace(
            rule, confidence=options.confidence, coverage=options.coverage, uses_joint_scores=True, referral=referral
        )

    return replace(model, options=options, decision_rule=model.decision_rule.map_rules(update_rule), evaluation=None)


def find_untrained_classes(model: UncalibratedModel) -> tuple[int, ...]:
    return tuple(np.flatnonzero(model.class_sizes == 0).tolist())


def fit_decision_rule(
    head: Head, rows: Rows, options: CalibrationOptions, ood_scores: FloatArray, training_ood_threshold: float
) -> DecisionRule:
    """Fit the decision rule for `head` on `rows`, whose inputs are the head's."""
    spec = HEADS[options.head]
    measure = spec.nonconformity_measure
    distances = rows.add_residuals(head.compute_distances(rows.inputs))
    scores = compute_row_scores(head, distances, rows.labels, measure)
    return DecisionRule(
        rows=CalibrationRows(scores, ood_scores, rows.labels, factorize_values(rows.groups)),
        class_count=len(rows.classes),
        measure=measure,
        includes_predicted_class=not spec.abstains_by_empty_set,
        confidence=options.confidence,
        coverage=options.coverage,
        false_alarm_rate=0 if spec.abstains_by_empty_set else options.false_alarms,
        training_ood_threshold=training_ood_threshold,
    )


def fit_referral(
    model: UncalibratedModel, rows: Rows, calibration_rows: CalibrationRows, positive: tuple[int, ...]
) -> Referral:
    """Fit the referral rule on `rows`, whose inputs are the head's. `calibration_rows` are those of the sets."""
    head = model.head
    distances = rows.add_residuals(head.compute_distances(rows.inputs))
    worst_cases = None
    if rules := head.linear_rules:
        worst_cases = compute_worst_case_scores(rules, model.covariate_indicators, rows, distances, positive)
    referral = Referral(
        positive=positive,
        sensitivity=model.options.sensitivity or DEFAULT_SENSITIVITY,
        has_class_thresholds=_has_class_thresholds(model.options),
        rows=replace(
            calibration_rows, scores=compute_row_scores(head, distances, rows.labels, "probability", positive)
        ),
        worst_cases=worst_cases,
    )
    if (scale := head.point_scale) is None:
        return referral
    if positive != scale.positive:
        names = format_list(model.classes[label] for label in scale.positive)
        requested = format_option("positive", [model.classes[label] for label in positive])
        raise InputError(
            f"the checklist's points were fitted for the positive classes {names}: fit a new model for {requested}"
        )
    checklist = scale.checklist
    variables = build_variables(model.schema, model.covariate_indicators)
    min_total, _ = compute_linear_range(variables, checklist.coefficients, checklist.base_points)
    return PointsReferral(
        **vars(referral),
        factor=scale.log_odds_per_point,
        intercept=float(scale.compute_log_odds(np.zeros(1))[0]),
        totals=checklist.compute_totals(rows.inputs),
        min_total=round(min_total),
        supplied_threshold=checklist.threshold if model.options.sensitivity is None else None,
    )


def update_referral_targets(referral: Referral, options: CalibrationOptions) -> Referral:
    """Return `referral` with the targets of `options`. A sensitivity overrides a checklist's supplied threshold."""
    referral = replace(referral, has_class_thresholds=_has_class_thresholds(options))
    if options.sensitivity is None:
        return referral
    return referral.replace_sensitivity(options.sensitivity)


def _has_class_thresholds(options: CalibrationOptions) -> bool:
    return options.coverage != "marginal"


def remove_site_correction(model: CalibratedModel) -> CalibratedModel:
    if model.site_correction is None:
        return model
    return replace(model, head=model.site_correction.restore_trained_head(model.head), site_correction=None)


def apply_site_correction(model: CalibratedModel, rows: Rows) -> CalibratedModel:
    """Correct the uncorrected `model` for the site of `rows`, if that significantly lowers their held-out log loss."""
    if len(np.unique(rows.groups)) < MIN_SITE_GROUP_COUNT:
        return model
    head = model.head
    logits = model.predict(rows.model_inputs, rows.covariates).distances * -head.inverse_temperature
    # If the sets use raw distances, a bias would invalidate their threshold.
    prior_stds = (0.0,) if model.decision_rule.measure == "distance" else BIAS_PRIOR_STDS
    gains = {prior_std: _compute_held_out_gains(logits, rows, prior_std) for prior_std in prior_stds}
    best_std = max(prior_stds, key=lambda prior_std: gains[prior_std].mean())
    if not _is_significant(gains[best_std]):
        return model

    factor, biases = _fit_site_correction(logits, rows.labels, compute_group_weights(rows.groups), best_std)
    inverse_temperature = head.inverse_temperature * factor
    offsets = quantize_values(-biases / inverse_temperature, WEIGHT_BITS)
    if (rules := head.linear_rules) and offsets.any():
        offsets -= (rules.offsets + offsets).min()  # keeps the minimum offset at 0
    correction = SiteCorrection(offsets, head.inverse_temperature)
    return replace(model, head=adjust_head(head, offsets, inverse_temperature), site_correction=correction)


def _is_significant(gains: FloatArray) -> bool:
    """Test whether the total of `gains` is significant, and at least `MIN_TOTAL_GAIN`.

    A few correctly classified rows all gain slightly from more confidence, which a single error would outweigh.
    """
    standard_error = gains.std() * np.sqrt(len(gains))
    return bool(gains.sum() > max(MIN_GAIN_Z * standard_error, MIN_TOTAL_GAIN))


def _compute_held_out_gains(logits: FloatArray, rows: Rows, bias_prior_std: float) -> FloatArray:
    """Compute (groups,): the decrease in each group's log loss under a correction fitted on the other folds."""
    weights = compute_group_weights(rows.groups)
    # Stratified folds would reward biases that overfit this sample's class prevalence.
    fold_indices = assign_folds(rows.groups, np.zeros_like(rows.labels), SITE_FOLD_COUNT, seed=0)
    corrected = logits.copy()
    for fold in np.unique(fold_indices):
        is_training = fold_indices != fold
        factor, biases = _fit_site_correction(
            logits[is_training], rows.labels[is_training], weights[is_training], bias_prior_std
        )
        corrected[~is_training] = factor * logits[~is_training] + biases
    gains = _compute_log_losses(softmax(logits), rows.labels) - _compute_log_losses(softmax(corrected), rows.labels)
    return np.bincount(factorize_values(rows.groups), weights * gains).astype(np.float64)


def _fit_site_correction(
    logits: FloatArray, labels: IntArray, weights: FloatArray, bias_prior_std: float
) -> tuple[float, FloatArray]:
    """Fit the maximum a posteriori factor and biases, optimized in units of their priors' standard deviations."""
    centered = logits - logits.max(axis=1, keepdims=True)
    targets = encode_one_hot(labels, logits.shape[1])

    def unpack_parameters(parameters: FloatArray) -> tuple[float, FloatArray]:
        return float(np.exp(FACTOR_PRIOR_STD * parameters[0])), bias_prior_std * parameters[1:]

    def compute_objective(parameters: FloatArray) -> tuple[float, FloatArray]:
        factor, biases = unpack_parameters(parameters)
        probabilities = softmax(factor * centered + biases)
        residuals = weights[:, None] * (probabilities - targets)
        gradient = np.append(
            FACTOR_PRIOR_STD * factor * (residuals * centered).sum(), bias_prior_std * residuals.sum(axis=0)
        )
        loss = weights @ _compute_log_losses(probabilities, labels) + parameters @ parameters / 2
        return float(loss), gradient + parameters

    return unpack_parameters(
        minimize_bounded(compute_objective, np.zeros(1 + logits.shape[1]), lower_bounds=np.empty(0))
    )


def _compute_log_losses(probabilities: FloatArray, labels: IntArray) -> FloatArray:
    return -np.log(take_per_row(probabilities, labels))
