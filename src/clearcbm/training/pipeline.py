"""Training of an uncalibrated model: the concept predictor, the covariate indicators, the OOD detector and the head."""

import math
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from clearcbm.calibration.multilabel import split_options
from clearcbm.data.covariates import Covariate
from clearcbm.data.rows import Rows
from clearcbm.models.concepts import SCORE_BITS, Layer
from clearcbm.models.covariates import CovariateIndicator, CovariateIndicators
from clearcbm.models.head_registry import HEADS
from clearcbm.models.heads import Head
from clearcbm.models.model import ScoreSet, UncalibratedModel
from clearcbm.models.options import ConceptOptions, FitOptions
from clearcbm.models.residual import Residual
from clearcbm.training.calibration_scores import compute_held_out_distances, compute_training_scores, sample_scored_rows
from clearcbm.training.concepts.trainers import FirstStage, fit_first_stage
from clearcbm.training.fixed_views import fit_view_ood_detector, fit_views
from clearcbm.training.heads.frequencies import compute_concept_frequencies
from clearcbm.training.heads.trainer import HeadTrainer, calibrate_temperature, create_head_trainer
from clearcbm.training.ood import fit_ood_detector
from clearcbm.training.residual import build_zero_residual, fit_residual
from clearcbm.training.stacking import fit_probe_scaling
from clearcbm.utils.arrays import FloatArray, quantize_values, subsample_indices

CUT_POINT_COUNT = 5  # for a numeric covariate, at equally spaced quantiles of the training rows
CUT_POINT_TOLERANCE = 0.05  # how far a cut point's quantile may move, to reach a round number
MAX_DIRECTION_ROWS = 4000  # for the linear approximation of a residual
MIN_INDICATOR_ROWS = 5  # both where an indicator is true and where it is false


def train_model(rows: Rows, options: FitOptions, score_training_rows: bool = True) -> UncalibratedModel:
    """Train the concept stage and the head on `rows`. See `ConceptStage.train_head` for `score_training_rows`."""
    return ConceptStage(rows, options).train_head(options, score_training_rows)


class ConceptStage:
    """Every trained stage before the head, with the out-of-fold concept scores that any head can be trained on."""

    def __init__(self, rows: Rows, options: ConceptOptions) -> None:
        self._views = fit_views(rows, options) if rows.views else None
        first_stage = self._views.fuse_views() if self._views else fit_first_stage(rows, options)
        self.rows = rows
        self.predictor = first_stage.predictor
        required_indicators = create_head_trainer(options).get_required_indicators(rows)
        self.covariate_indicators = select_covariate_indicators(rows, required_indicators)
        self._set_held_out_outputs(first_stage)
        fit_detector = fit_view_ood_detector if self._views else fit_ood_detector
        self.ood_detector = fit_detector(rows, self._shared_logits, options.seed)
        self.label_probe: Layer | None = None
        self._row_indices = np.flatnonzero(rows.is_labeled)  # of `head_rows`

    def _set_held_out_outputs(self, first_stage: FirstStage) -> None:
        rows = self.rows
        scores, self._shared_logits = first_stage.held_out_outputs
        self.head_rows = rows.to_head_rows(self.covariate_indicators.build_head_inputs(scores, rows.covariates))
        self.probe_logits = self._shared_logits[rows.is_labeled]  # for `head_rows`
        self._label_probes = first_stage.label_probes

    def select_view_set(self, view_set: int) -> "ConceptStage":
        """Return this stage with held-out outputs from `view_set` alone. They are valid for the rows that have it."""
        assert self._views is not None
        stage = copy(self)
        stage._set_held_out_outputs(self._views.fuse_views(view_set))
        return stage

    def split_targets(self) -> list["ConceptStage"]:
        """Return this stage for each target, with the head rows where that target is known, and with its probe."""
        if not self._label_probes:
            return [self]
        stages = []
        for rows, probe in zip(self.head_rows.split_targets(), self._label_probes, strict=True):
            stages.append(stage := copy(self))
            stage.head_rows = rows[rows.is_labeled]
            stage.label_probe = probe.layer
            stage.probe_logits = probe.held_out_outputs[rows.is_labeled]
            stage._row_indices = self._row_indices[rows.is_labeled]
        return stages

    def train_heads(self, options: FitOptions, score_training_rows: bool = True) -> list[UncalibratedModel]:
        """Train a model for each target, as `train_head` does."""
        stages = zip(self.split_targets(), split_options(options, self.rows.label_names), strict=True)
        return [stage.train_head(target_options, score_training_rows) for stage, target_options in stages]

    def train_head(self, options: FitOptions, score_training_rows: bool = True) -> UncalibratedModel:
        """Train `options.head` and assemble the model.

        `score_training_rows` also computes out-of-fold nonconformity scores, for the class-conditional thresholds.
        Cross-validation disables it, since it computes its own.
        """
        rows = self.head_rows
        trainer = create_head_trainer(options, self.covariate_indicators)
        residual: Residual | None
        if options.residual and (fitted := fit_residual(trainer, rows, self.probe_logits)):
            head, residual = fitted.head, self._add_directions(fitted.residual, options.seed)
            distances = fitted.held_out_distances
        else:
            head, distances = trainer.fit(rows, for_interventions=True), None
            residual = build_zero_residual(rows, self.predictor.embedding_dim) if options.residual else None
            if trainer.needs_temperature(has_in_sample_scores=options.finetune):
                head = calibrate_temperature(head, rows[rows.select_out_of_sample(rows.is_labeled)])
        return UncalibratedModel(
            options=options,
            schema=rows.schema,
            classes=rows.classes,
            class_sizes=np.bincount(rows.labels, minlength=len(rows.classes)),
            pooler=self.rows.pooler,
            predictor=self.predictor,
            covariate_indicators=self.covariate_indicators,
            head=head,
            concept_frequencies=compute_concept_frequencies(self._append_indicator_annotations()),
            ood_detector=self.ood_detector,
            residual=residual,
            label_probe=self.label_probe,
            probe_scaling=fit_probe_scaling(self.probe_logits, rows, options.seed),
            training_scores=self._compute_training_scores(head, trainer, distances) if score_training_rows else None,
        )

    def attach_residuals(self, model: UncalibratedModel) -> Rows:
        """Return `head_rows` with the held-out terms of the residual of `model`, if it has one."""
        rows, residual = self.head_rows, model.residual
        return replace(rows, residuals=residual.compute_distances(rows.scores, self.probe_logits)) if residual else rows

    def compute_residuals(self, models: Sequence[UncalibratedModel]) -> FloatArray | None:
        """Return the held-out residuals of all `head_rows`, in the layout of the model that joins `models`."""
        if not self._label_probes:
            return self.attach_residuals(models[0]).residuals
        residuals = [
            model.residual.compute_distances(self.head_rows.scores, probe.held_out_outputs)
            for model, probe in zip(models, self._label_probes, strict=True)
            if model.residual
        ]
        return np.stack(residuals, axis=1) if residuals else None

    def _add_directions(self, residual: Residual, seed: int) -> Residual:
        embeddings = self.rows.inputs[subsample_indices(np.arange(len(self.rows)), MAX_DIRECTION_ROWS, seed)]
        scores, probe_logits = self.predictor.predict_concepts(embeddings, self.rows.schema)
        distances = residual.compute_distances(
            scores, self.label_probe(embeddings) if self.label_probe else probe_logits
        )
        return replace(residual, directions=self.predictor.fit_directions(embeddings, distances))

    def _compute_training_scores(self, head: Head, trainer: HeadTrainer, distances: FloatArray | None) -> ScoreSet:
        """Score a sample of `head_rows`, from the held-out `distances` of all, or else by refitting `head`."""
        rows, options = self.head_rows, trainer.options
        indices = sample_scored_rows(rows, options.seed)
        row_indices = self._row_indices[indices]
        ood_scores = self.ood_detector.compute_scores(
            self.rows.model_inputs[row_indices], self._shared_logits[row_indices]
        )
        if distances is None:
            distances = compute_held_out_distances(head, trainer, rows, indices, options.seed)
        else:
            distances = distances[indices]
        measure = HEADS[options.head].nonconformity_measure
        return compute_training_scores(head, self.covariate_indicators, rows[indices], distances, ood_scores, measure)

    def _append_indicator_annotations(self) -> Rows:
        """Return `head_rows` with the indicators as annotations, so that their frequencies skip missing covariates."""
        rows = self.head_rows
        is_missing = np.isnan(rows.covariates[:, self.covariate_indicators.covariate_indices])
        indicators = np.where(is_missing, np.nan, rows.inputs[:, rows.schema.score_count :]).astype(np.float32)
        return replace(rows, annotations=np.hstack([rows.annotations, indicators]))


def select_covariate_indicators(rows: Rows, required: Collection[tuple[int, float]] = ()) -> CovariateIndicators:
    """Select binary indicators for each covariate from its values alone, without using the labels.

    The (covariate index, value) pairs in `required` are always included.
    """
    indicators = []
    for index, covariate in enumerate(rows.covariate_columns):
        values = rows.covariates[:, index]
        values = values[~np.isnan(values)]
        required_values = {float(value) for required_index, value in required if required_index == index}
        for value in sorted(required_values.union(_list_candidate_values(covariate, values))):
            true_count = (values > value if covariate.kind == "number" else values == value).sum()
            if value in required_values or min(true_count, len(values) - true_count) >= MIN_INDICATOR_ROWS:
                frequency = float(quantize_values(true_count / max(len(values), 1), SCORE_BITS))
                indicators.append(CovariateIndicator(index, value, frequency))
    return CovariateIndicators(rows.covariate_columns, tuple(indicators))


def _list_candidate_values(covariate: Covariate, values: FloatArray) -> list[float]:
    if covariate.kind == "yes/no":
        return [1.0]
    distinct_values = np.unique(values)
    if len(distinct_values) == 2:
        return distinct_values[:1].tolist()  # a second indicator would be redundant
    if covariate.kind == "category" or len(distinct_values) <= CUT_POINT_COUNT + 1:
        return distinct_values.tolist()
    quantiles = np.arange(1, CUT_POINT_COUNT + 1) / (CUT_POINT_COUNT + 1)
    ranges = np.quantile(values, [quantiles - CUT_POINT_TOLERANCE, quantiles + CUT_POINT_TOLERANCE], method="lower")
    return sorted({_find_shortest_decimal(lower, upper) for lower, upper in ranges.T.tolist()})


def _find_shortest_decimal(lower: float, upper: float) -> float:
    """Return the number in [lower, upper] with the fewest significant digits, such as 60 in [57, 62]."""
    if lower == upper:
        return lower
    exponent = math.ceil(math.log10(upper - lower))
    for step in (10.0**exponent, 10.0**exponent / 2):
        if math.ceil(lower / step) * step <= upper:
            break
    else:
        step = 10.0 ** (exponent - 1)
    return round(math.ceil(lower / step) * step, 2 - exponent)
