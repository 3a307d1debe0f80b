"""The calibrated model and its forward pass, from embeddings to prediction sets and referrals.

Without interventions, the forward pass takes any array namespace (see `utils.array_api`). ONNX export traces it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from clearcbm.calibration.decision import DecisionRule
from clearcbm.calibration.referral import ReferralInputs, compute_risk
from clearcbm.calibration.shift import SiteCorrection
from clearcbm.calibration.thresholds import BatchStrata
from clearcbm.data.column_mapping import ColumnMapping
from clearcbm.data.fingerprints import FingerprintIndex
from clearcbm.data.volumes.settings import VolumeSettings
from clearcbm.encoders.backbone import BackboneSpec
from clearcbm.models.heads import compute_probabilities
from clearcbm.models.interventions import apply_interventions, compute_intervened_distances
from clearcbm.models.model import ConceptPredictions, UncalibratedModel
from clearcbm.utils.array_api import Tensor, cast_array, get_namespace
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray
from clearcbm.utils.errors import InputError


@dataclass(frozen=True)
class PredictionBatch:
    """The outputs of a calibrated model for a batch of cases."""

    inputs: FloatArray  # of the head: the predicted concept scores, then the covariate indicators
    covariates: FloatArray  # (rows, covariates), with NaN for a missing value
    interventions: FloatArray  # (rows, scores), with NaN where there is no intervention
    ood_scores: FloatArray
    distances: FloatArray  # (rows, classes), as are `probabilities` and `sets`
    probabilities: FloatArray
    sets: BoolArray
    outlier_p: FloatArray
    is_guaranteed: BoolArray  # whether the case's stratum is calibrated and its covariates are in range
    expected_grades: FloatArray | None = None  # the mean class index; None unless the classes are ordered
    residuals: FloatArray | None = None  # (rows, classes): the part of `distances` that is the residual's, if any
    view_mask: BoolArray | None = None  # (rows, views): which fixed views each case has, if the model has any
    risk: FloatArray | None = None  # this and the fields below are None without positive classes
    refer: BoolArray | None = None
    referral_thresholds: FloatArray | None = None  # on the risk before any site correction, or on `points`
    points: FloatArray | None = None  # only if the head has a point scale
    targets: tuple["PredictionBatch", ...] = ()  # of a multilabel model: the batch of each label

    @property
    def scores(self) -> FloatArray:
        """(rows, scores): the predicted concept scores, before any intervention."""
        return self.inputs[:, : self.interventions.shape[1]]

    @property
    def concept_predictions(self) -> ConceptPredictions:
        """The outputs of the first stage, to predict again with other interventions or covariates."""
        return ConceptPredictions(self.scores, self.ood_scores, residuals=self.residuals, view_mask=self.view_mask)

    @property
    def predicted_classes(self) -> IntArray:
        return self.distances.argmin(axis=1)

    @property
    def abstain(self) -> BoolArray:
        """(rows,): whether the set is empty."""
        sets: Tensor = self.sets
        return ~sets.any(axis=1)


@dataclass(frozen=True, kw_only=True)
class CalibratedModel(UncalibratedModel):
    """A model with its decision rule, and with the settings for reading new tables and images."""

    decision_rule: DecisionRule
    site_correction: SiteCorrection | None = None  # set if `head` was corrected for the calibration rows' site
    column_mapping: ColumnMapping = field(default_factory=ColumnMapping)
    backbone: BackboneSpec | None = None  # None if the user supplies the embeddings
    fingerprint_index: FingerprintIndex = field(default_factory=FingerprintIndex)
    evaluation: Mapping[str, Any] | None = None  # the metrics on the fit's test rows, as JSON types
    concept_metrics: Mapping[str, Any] | None = None  # the part of `evaluation` that recalibration leaves valid

    @property
    def volume_settings(self) -> VolumeSettings | None:
        """How the model resamples a volume. None if it reads pictures, clips or features."""
        return self.backbone.preprocessing.volumes if self.backbone else None

    @property
    def label_names(self) -> tuple[str, ...]:
        """The yes/no labels of a multilabel model. Empty if a case has one class."""
        return ()

    @property
    def targets(self) -> "dict[str, CalibratedModel]":
        """{name: a model with one second stage}: one for each label, or else this model under its label column."""
        return {self.column_mapping.label: self}

    @property
    def reference_target(self) -> "CalibratedModel":
        """The target with the most calibration rows, which the tests for outliers and for shift compare with."""
        return max(self.targets.values(), key=lambda target: len(target.decision_rule.rows))

    def replace_targets(self, targets: Sequence["CalibratedModel"]) -> "CalibratedModel":
        """Return this model with the second stages and decision rules of `targets`."""
        return targets[0]

    def require_single_target(self, feature: str, remedy: str = "fit a model for that label alone") -> None:
        """Raise `InputError` if the model has yes/no labels, since `feature` is defined for one class only."""
        if self.label_names:
            raise InputError(f"{feature} needs one class for each case, and this model has yes/no labels: {remedy}")

    @property
    def positive_classes(self) -> tuple[str, ...]:
        """The names of the classes that must not be missed."""
        referral = self.decision_rule.referral
        return tuple(self.classes[label] for label in referral.positive) if referral else ()

    def predict(
        self,
        embeddings: Tensor,
        covariates: Tensor | None = None,
        interventions: FloatArray | None = None,
        tolerance: float = 0.0,
    ) -> PredictionBatch:
        """Run both stages on `embeddings`, which are bags if there is a pooler. See `predict_from_concepts`."""
        return self.predict_from_concepts(self.predict_concepts(embeddings), covariates, interventions, tolerance)

    def predict_from_concepts(
        self,
        concepts: ConceptPredictions,
        covariates: Tensor | None = None,
        interventions: FloatArray | None = None,
        tolerance: float = 0.0,
    ) -> PredictionBatch:
        """Run the head and the decision rule on the `concepts` of `predict_concepts`.

        `covariates` default to all missing. `tolerance` is the relative error in a distance, probability or risk that
        still reaches a threshold, for inputs of lower precision than those of calibration.
        """
        scores, ood_scores = concepts.scores, concepts.ood_scores
        xp = get_namespace(scores)
        indicators = self.covariate_indicators
        if covariates is None:
            covariates = indicators.build_missing_values(scores.shape[0], xp)
        inputs = indicators.build_head_inputs(scores, covariates)
        if interventions is None:
            distances = self.head.compute_distances(inputs)
            strata = BatchStrata.from_cases(indicators.has_missing(covariates))
        else:
            distances = compute_intervened_distances(self.head, inputs, interventions)
            strata = BatchStrata.from_cases(
                indicators.has_missing(covariates), self._count_interventions(interventions)
            )
        if self.residual:
            distances = distances + concepts.residuals

        probabilities = compute_probabilities(self.head, distances)
        correction = self.site_correction
        trained_probabilities = correction.compute_trained_probabilities(distances) if correction else probabilities
        # In float32, the nonconformity 1 - p would lose small probabilities.
        trained_probabilities = cast_array(trained_probabilities, "float64")

        rule = self.decision_rule
        thresholds, is_calibrated = rule.get_batch_thresholds(strata, tolerance)
        sets = rule.compute_sets(distances, trained_probabilities, ood_scores, thresholds)
        view_rules = rule.match_view_rules(concepts.view_mask)
        for view_rule, mask in view_rules:
            thresholds, is_view_calibrated = view_rule.get_batch_thresholds(strata, tolerance)
            sets = sets | (
                mask[:, None] & view_rule.compute_sets(distances, trained_probabilities, ood_scores, thresholds)
            )
            is_calibrated = is_calibrated & (is_view_calibrated | ~mask)
        batch = PredictionBatch(
            inputs=inputs,
            covariates=covariates,
            interventions=(
                xp.broadcast_to(xp.asarray(np.nan), scores.shape) if interventions is None else interventions
            ),
            ood_scores=ood_scores,
            distances=distances,
            probabilities=probabilities,
            sets=self.task.complete_sets(sets),
            outlier_p=rule.outlier_test.compute_p_values(ood_scores),
            is_guaranteed=is_calibrated & ~indicators.is_out_of_range(covariates),
            residuals=concepts.residuals,
            view_mask=concepts.view_mask,
            expected_grades=self.task.compute_expected_grades(probabilities),
        )
        referral = rule.referral
        if referral is None:
            return batch

        points = self._compute_points(inputs, interventions)
        risk = compute_risk(probabilities, referral.positive)
        trained_risk = compute_risk(trained_probabilities, referral.positive)
        referral_inputs = ReferralInputs(risk, trained_risk, points, batch.predicted_classes, batch.abstain)
        refer, referral_thresholds = referral.compute_referrals(referral_inputs, strata, tolerance)
        is_irreversible = None if interventions is None else referral.find_irreversible_cases(strata)
        for view_rule, mask in view_rules:
            assert view_rule.referral is not None
            view_refer, view_thresholds = view_rule.referral.compute_referrals(referral_inputs, strata, tolerance)
            refer = refer | (mask & view_refer)
            referral_thresholds = xp.where(mask, xp.minimum(referral_thresholds, view_thresholds), referral_thresholds)
            if is_irreversible is not None:
                is_irreversible |= mask & view_rule.referral.find_irreversible_cases(strata)
        if is_irreversible is not None and is_irreversible.any():
            base_refer = self.predict_from_concepts(concepts, covariates, tolerance=tolerance).refer
            assert base_refer is not None
            refer |= is_irreversible & base_refer
        return replace(batch, risk=risk, refer=refer, referral_thresholds=referral_thresholds, points=points)

    def _count_interventions(self, interventions: FloatArray) -> IntArray:
        """Count each row's interventions on influential concepts."""
        first_scores = self.schema.score_offsets[self.influential_concepts]
        return (~np.isnan(interventions[:, first_scores])).sum(axis=1)

    def _compute_points(self, inputs: Tensor, interventions: FloatArray | None) -> Tensor | None:
        """Compute the totals on the head's point scale, or return None if it has none."""
        if (scale := self.head.point_scale) is None:
            return None
        intervened = inputs if interventions is None else apply_interventions(inputs, interventions)
        return scale.checklist.compute_totals(intervened)
