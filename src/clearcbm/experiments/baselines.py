"""The methods that a CBM paper compares with, and this package's heads, on the same embeddings and splits."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np

from clearcbm.calibration.conformal import compute_conformal_threshold
from clearcbm.data.rows import Rows
from clearcbm.data.splits import TEST, TRAIN, VAL
from clearcbm.experiments.baseline_networks import (
    BottleneckNetwork,
    EmbeddingNetwork,
    InterventionAwareNetwork,
    import_pytorch_concepts,
)
from clearcbm.experiments.baseline_training import NetworkFactory, fit_joint_network, fit_post_hoc_network
from clearcbm.experiments.repeats import Experiment, Measurement, Study, plot_curves, plot_points
from clearcbm.metrics.classification import compute_group_mean, compute_set_metrics, compute_top1
from clearcbm.metrics.concepts import compute_aggregate_concept_metrics
from clearcbm.metrics.evaluation import INTERVENTION_FRACTIONS, MIN_INTERVENTION_SAMPLES
from clearcbm.models.head_registry import DEFAULT_HEAD
from clearcbm.models.heads import compute_probabilities
from clearcbm.models.interventions import compute_intervened_distances
from clearcbm.models.options import FitOptions
from clearcbm.reporting.plotting import Plot
from clearcbm.training.concepts.ridge import DesignMatrix
from clearcbm.training.heads.interventions import sample_subset_mask
from clearcbm.training.pipeline import train_model
from clearcbm.training.preparation import EmbeddedDataset
from clearcbm.training.stacking import fit_probe_scaling
from clearcbm.utils.arrays import FloatArray, encode_one_hot, softmax, take_per_row
from clearcbm.utils.errors import InputError, format_list
from clearcbm.utils.progress import log

DEFAULT_METHOD = "default"
CURVE_COLUMNS = {fraction: f"top1_intervened_{100 * fraction:.0f}" for fraction in INTERVENTION_FRACTIONS[1:]}
AXIS_LABELS = {
    "top1": "Top-1 accuracy (%)",
    "balanced_accuracy": "Balanced accuracy (%)",
    "concept_macro_f1": "Concept macro-F1 (%)",
    "set_size": "Mean set size",
    "leakage": "Leakage (percentage points)",
    "cpu_seconds": "CPU time to tune and fit (s)",
}


class Classifier(Protocol):
    """A fitted method. In both functions, `rows.inputs` are embeddings."""

    def predict_scores(self, rows: Rows) -> FloatArray | None:
        """Predict the (rows, scores) concept scores, or return None if the method has no concepts."""
        ...

    def predict_probabilities(self, rows: Rows, interventions: FloatArray | None = None) -> FloatArray:
        """Predict the (rows, classes) probabilities, after any (rows, scores) `interventions`."""
        ...


FitMethod: TypeAlias = Callable[[Rows, FitOptions], Classifier]  # takes the training rows


class ProbeClassifier:
    """The linear probe on the embeddings, which every fit reports as `probe_top1`."""

    def __init__(self, rows: Rows, options: FitOptions) -> None:
        self.design = DesignMatrix(rows, options.seed)
        held_out_logits = self.design.probe.held_out_outputs[rows.is_labeled]
        self.scaling = fit_probe_scaling(held_out_logits, rows[rows.is_labeled], options.seed)

    def predict_scores(self, rows: Rows) -> None:
        return None

    def predict_probabilities(self, rows: Rows, interventions: FloatArray | None = None) -> FloatArray:
        standardized = (rows.inputs - self.design.mean) / self.design.scale
        return softmax(self.scaling(self.design.probe.probe.linear(standardized).astype(np.float64)))


class BottleneckClassifier:
    """One of this package's models, with the `changes` to the study's `options`."""

    def __init__(self, rows: Rows, options: FitOptions, **changes: Any) -> None:
        self.model = train_model(rows, replace(options, **changes), score_training_rows=False)

    def predict_scores(self, rows: Rows) -> FloatArray:
        return self.model.predict_concepts(rows.model_inputs).scores

    def predict_probabilities(self, rows: Rows, interventions: FloatArray | None = None) -> FloatArray:
        head = self.model.head
        concepts = self.model.predict_concepts(rows.model_inputs)
        inputs = self.model.covariate_indicators.build_head_inputs(concepts.scores, rows.covariates)
        if interventions is None:
            interventions = np.full(concepts.scores.shape, np.nan)
        distances = compute_intervened_distances(head, inputs, interventions)
        return compute_probabilities(head, replace(rows, residuals=concepts.residuals).add_residuals(distances))


def _bind_joint_network(create_network: NetworkFactory) -> FitMethod:
    return lambda rows, options: fit_joint_network(create_network, rows, options.seed)


def _bind_post_hoc_network(is_hybrid: bool) -> FitMethod:
    return lambda rows, options: fit_post_hoc_network(rows, options.seed, is_hybrid)


LIBRARY_METHODS = {  # these need pytorch-concepts
    "CBM": _bind_joint_network(BottleneckNetwork),
    "CEM": _bind_joint_network(EmbeddingNetwork),
    "IntCEM": _bind_joint_network(InterventionAwareNetwork),
}
METHODS: dict[str, FitMethod] = {
    "linear probe": ProbeClassifier,
    **LIBRARY_METHODS,
    "post-hoc CBM": _bind_post_hoc_network(is_hybrid=False),
    "post-hoc CBM with residual": _bind_post_hoc_network(is_hybrid=True),
    "CLPC": partial(BottleneckClassifier, head="clpc"),
    DEFAULT_METHOD: partial(BottleneckClassifier, head=DEFAULT_HEAD),
    "residual": partial(BottleneckClassifier, head=DEFAULT_HEAD, residual=True),
}


class SplitEvaluator:
    """Fits methods on one split, and measures them with the same conformal rule, interventions and reference model."""

    def __init__(self, embedded_dataset: EmbeddedDataset, options: FitOptions) -> None:
        self.options = options
        self.training_rows, self.val_rows, self.test_rows = map(embedded_dataset.select_rows, (TRAIN, VAL, TEST))
        # A logistic regression on the annotations: the classes that concept values imply, with no other information.
        reference_options = replace(options, head="logistic", strategy="independent")
        self.reference_model = train_model(self.training_rows, reference_options, score_training_rows=False)

    def measure_method(self, fit_method: FitMethod) -> Measurement:
        start_time = time.process_time()
        classifier = fit_method(self.training_rows, self.options)
        cpu_seconds = time.process_time() - start_time
        rows = self.test_rows
        measurement = self._compute_class_metrics(classifier)
        if (scores := classifier.predict_scores(rows)) is None:
            measurement |= dict.fromkeys(["concept_macro_f1", "leakage", *CURVE_COLUMNS.values()])
        else:
            concept_metrics = compute_aggregate_concept_metrics(rows.schema, scores, rows.annotations, rows.groups)
            measurement["concept_macro_f1"] = concept_metrics["concept_macro_f1"]
            measurement["leakage"] = measurement["top1"] - self._compute_reference_top1(scores)
            for fraction, column in CURVE_COLUMNS.items():
                measurement[column] = self._compute_intervened_top1(classifier, fraction)
        return measurement | {"cpu_seconds": cpu_seconds}

    def _compute_class_metrics(self, classifier: Classifier) -> Measurement:
        """Measure the predicted classes, and marginal split-conformal sets of 1 - probability that contain them."""
        val_rows, rows = self.val_rows, self.test_rows
        nonconformity = 1 - take_per_row(classifier.predict_probabilities(val_rows), val_rows.labels)
        threshold = compute_conformal_threshold(nonconformity, val_rows.groups, self.options.confidence)
        probabilities = classifier.predict_probabilities(rows)
        predicted_classes = probabilities.argmax(axis=1)
        sets = (1 - probabilities <= threshold) | (encode_one_hot(predicted_classes, len(rows.classes)) > 0)
        metrics: Measurement = dict(compute_set_metrics(predicted_classes, sets, rows.labels, rows.groups))
        return {name: metrics[name] for name in ("top1", "balanced_accuracy", "coverage", "set_size")}

    def _compute_reference_top1(self, scores: FloatArray) -> float:
        rows, model = self.test_rows, self.reference_model
        inputs = model.covariate_indicators.build_head_inputs(rows.schema.discretize_scores(scores), rows.covariates)
        return compute_top1(model.head.compute_distances(inputs), rows.labels, rows.groups)

    def _compute_intervened_top1(self, classifier: Classifier, fraction: float) -> float | None:
        """Compute top-1 with a random `fraction` of each row's concepts set to their annotations, where it has them."""
        if not self.test_rows.is_annotated.any():
            return None
        row_count = len(self.test_rows)
        rows = self.test_rows[np.tile(np.arange(row_count), max(1, MIN_INTERVENTION_SAMPLES // row_count))]
        mask = sample_subset_mask((len(rows), len(rows.schema)), fraction, np.random.default_rng(self.options.seed))
        interventions = np.where(mask[:, rows.schema.concept_indices], rows.interventions, np.nan)
        predicted_classes = classifier.predict_probabilities(rows, interventions).argmax(axis=1)
        return compute_group_mean(predicted_classes == rows.labels, rows.groups)


def select_available_methods() -> dict[str, FitMethod]:
    """Return `METHODS`, less `LIBRARY_METHODS` with a warning if pytorch-concepts is not installed."""
    try:
        import_pytorch_concepts()
    except InputError as error:
        log.warning(f"Left out {format_list(LIBRARY_METHODS)}: {error}.")
        return {name: fit_method for name, fit_method in METHODS.items() if name not in LIBRARY_METHODS}
    return METHODS


def run_experiment(experiment: Experiment) -> Iterator[Measurement]:
    """Measure every method on each split, with its paired difference in top-1 from the default."""
    methods = select_available_methods()
    for repeat, embedded_dataset, options in experiment.iterate_splits():
        evaluator = SplitEvaluator(embedded_dataset, options)
        measurements = {name: evaluator.measure_method(fit_method) for name, fit_method in methods.items()}
        for name, measurement in measurements.items():
            difference = measurement["top1"] - measurements[DEFAULT_METHOD]["top1"]
            yield {"method": name, "repeat": repeat, **measurement, "top1_minus_default": difference}


def plot_results(experiment: Experiment, rows: list[Measurement]) -> dict[str, Plot]:
    plot = Plot(10.5, 6.5)
    for axes, (metric, axis_label) in zip(plot.subplots(2, 3, sharey=True).flat, AXIS_LABELS.items(), strict=True):
        plot_points(axes, rows, "method", metric, 1 if metric in ("set_size", "cpu_seconds") else 100)
        axes.set_xlabel(axis_label)
    curve_rows = [
        {"method": row["method"], "fraction": fraction, "top1": row[column], "top1_ci": None}
        for row in rows
        if row[CURVE_COLUMNS[1]] is not None
        for fraction, column in {0: "top1", **CURVE_COLUMNS}.items()
    ]
    if not curve_rows:
        return {"baselines": plot}
    curve_plot = Plot(8, 4)
    axes = curve_plot.add_subplot()
    plot_curves(axes, curve_rows, "method", "fraction", "top1", x_scale=100)
    axes.set(xlabel="Concepts intervened on (%)", ylabel=AXIS_LABELS["top1"])
    axes.legend(frameon=False, fontsize=9, loc="center left", bbox_to_anchor=(1, 0.5))
    return {"baselines": plot, "baselines-interventions": curve_plot}


STUDY = Study(
    ("method",),
    run_experiment,
    plot_results,
    resamples_split=True,
    unprinted_columns=("coverage", *list(CURVE_COLUMNS.values())[:-1], "top1_minus_default"),
)
