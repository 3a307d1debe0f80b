"""Each concept training method against the fraction of annotated rows, with SANT-CBM's ablation and diagnostics."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from joblib import Parallel, delayed

from clearcbm.data.correlations import compute_correlations, select_high_variance_columns
from clearcbm.data.splits import TRAIN
from clearcbm.experiments.repeats import (
    Experiment,
    Measurement,
    Study,
    Trial,
    plot_curves,
    plot_points,
    withhold_annotations,
)
from clearcbm.metrics.classification import compute_top1
from clearcbm.metrics.concepts import compute_aggregate_concept_metrics
from clearcbm.models.head_registry import DEFAULT_HEAD
from clearcbm.models.options import FitOptions
from clearcbm.reporting.evaluation.charts import plot_correlation_matrices
from clearcbm.reporting.plotting import BLUE, RED, Plot, style_axes
from clearcbm.training.concepts.gradient import train_linear_layer
from clearcbm.training.concepts.ridge import DesignMatrix
from clearcbm.utils.arrays import FloatArray
from clearcbm.utils.parallel import get_cpu_count
from clearcbm.utils.progress import track_progress

ANNOTATED_FRACTIONS = (0.05, 0.1, 0.2, 1.0)
ABLATION_FRACTION = 0.1
METHODS = ("auto", "supervised", "knn", "sant")
ABLATION_OPTIONS: dict[str, dict[str, Any]] = {
    "sant, mixture only": {"structure_weight": 0},
    "sant, structure only": {"denoise": False},
}
AXIS_LABELS = {
    "top1": "Top-1 (%)",
    "top1_hard_concepts": "Top-1 from hard concepts (%)",
    "concept_accuracy": "Concept accuracy (%)",
    "concept_macro_f1": "Concept macro-F1 (%)",
}
# Each worker process imports torch and holds a few copies of the embeddings.
MAX_PROCESSES = 4
MAX_COPIED_BYTES = 200_000_000


def run_experiment(experiment: Experiment) -> Iterator[Measurement]:
    """Evaluate every method on the table's split. Each repeat draws the annotated rows, which the methods share."""
    draws = [(repeat, fraction) for repeat in range(experiment.repeat_count) for fraction in ANNOTATED_FRACTIONS]
    parallel = Parallel(_choose_process_count(experiment), return_as="generator")
    results = parallel(
        delayed(_run_draw)(experiment, repeat, fraction, _list_methods(fraction)) for repeat, fraction in draws
    )
    for measurements in track_progress(results, "Draws", len(draws), "draw"):
        yield from measurements


def _choose_process_count(experiment: Experiment) -> int:
    """Return the number of draws to run in parallel. A gradient step is too small to benefit from several cores."""
    is_large = experiment.embedded_dataset.embeddings.vectors.nbytes > MAX_COPIED_BYTES
    return 1 if is_large else min(get_cpu_count(), experiment.repeat_count, MAX_PROCESSES)


def _list_methods(fraction: float) -> list[str]:
    return [*METHODS, *(ABLATION_OPTIONS if fraction == ABLATION_FRACTION else ())]


def _run_draw(experiment: Experiment, repeat: int, fraction: float, methods: list[str]) -> list[Measurement]:
    seed = experiment.options.seed + repeat
    embedded_dataset = withhold_annotations(experiment.embedded_dataset, fraction, seed)
    measurements = []
    for method in methods:
        trial = Trial(embedded_dataset, build_method_options(experiment.options, method, seed))
        measurements.append({"method": method, "annotated": fraction, "repeat": repeat} | compute_trial_metrics(trial))
    return measurements


def build_method_options(options: FitOptions, method: str, seed: int) -> FitOptions:
    """Return `options` for `method`, which is in METHODS or ABLATION_OPTIONS."""
    concept_training = method.partition(",")[0]
    reference = options.reference if concept_training == "sant" else None
    overrides = ABLATION_OPTIONS.get(method, {})
    return replace(options, concept_training=concept_training, reference=reference, seed=seed, **overrides)


def compute_trial_metrics(trial: Trial) -> Measurement:
    """Compute the concept metrics, and the default head's top-1 accuracy on soft and on discretized scores."""
    rows = trial.test_rows
    head = trial.train_head(DEFAULT_HEAD)
    discretized_inputs = trial.append_covariates(rows.schema.discretize_scores(trial.test_scores))
    return {
        "top1": compute_top1(head.compute_distances(trial.head_inputs), rows.labels, rows.groups),
        "top1_hard_concepts": compute_top1(head.compute_distances(discretized_inputs), rows.labels, rows.groups),
        **compute_aggregate_concept_metrics(rows.schema, trial.test_scores, rows.annotations, rows.groups),
    }


def plot_results(experiment: Experiment, rows: list[Measurement]) -> dict[str, Plot]:
    return {
        "labels": _plot_annotation_curves(rows),
        "labels-ablation": _plot_ablation(rows),
        **_plot_sant_diagnostics(experiment),
    }


def _plot_annotation_curves(rows: list[Measurement]) -> Plot:
    plot = Plot(11, 3.6)
    method_rows = [row for row in rows if row["method"] in METHODS]
    percentages = [100 * fraction for fraction in ANNOTATED_FRACTIONS]
    for axes, metric in zip(plot.subplots(1, 3), ("top1", "top1_hard_concepts", "concept_macro_f1"), strict=True):
        plot_curves(axes, method_rows, "method", "annotated", metric, x_scale=100)
        axes.set(xscale="log", xlabel="Annotations kept (%)", ylabel=AXIS_LABELS[metric])
        axes.set_xticks(percentages, [f"{percentage:g}" for percentage in percentages])
        axes.minorticks_off()
    return plot


def _plot_ablation(rows: list[Measurement]) -> Plot:
    rows_by_method = {row["method"]: row for row in rows if row["annotated"] == ABLATION_FRACTION}
    method_labels = {
        "knn": "neither (knn)",
        **{method: method.partition(", ")[2] for method in ABLATION_OPTIONS},
        "sant": "both (sant)",
    }
    labeled_rows = [rows_by_method[method] | {"method": label} for method, label in method_labels.items()]
    plot = Plot(10, 2.6)
    metrics = ("top1", "concept_accuracy", "concept_macro_f1")
    for axes, metric in zip(plot.subplots(1, 3, sharey=True), metrics, strict=True):
        plot_points(axes, labeled_rows, "method", metric, 100)
        axes.set_xlabel(AXIS_LABELS[metric])
    return plot


def _plot_sant_diagnostics(experiment: Experiment) -> dict[str, Plot]:
    """Plot the first draw's concept correlations, and the final weights of its correct and incorrect pseudo-labels."""
    seed = experiment.options.seed
    embedded_dataset = withhold_annotations(experiment.embedded_dataset, ABLATION_FRACTION, seed)
    rows = embedded_dataset.select_rows(TRAIN)
    sant_options = build_method_options(experiment.options, "sant", seed)
    sant = train_linear_layer(DesignMatrix(rows, seed), sant_options).objective.sant
    assert sant is not None
    score_indices = select_high_variance_columns(rows.targets)
    matrices = {"Reference": sant.reference.numpy()[np.ix_(score_indices, score_indices)]}
    for method in ("knn", "sant"):
        trial = Trial(embedded_dataset, build_method_options(experiment.options, method, seed))
        matrices[method] = compute_correlations(trial.test_scores[:, score_indices])
    unmasked_rows = experiment.embedded_dataset.select_rows(TRAIN)
    is_withheld = unmasked_rows.annotation_mask & ~rows.annotation_mask
    is_correct = (sant.pseudo_labels.numpy() >= 0.5) == (unmasked_rows.targets >= 0.5)
    weights = sant.clean_weights.numpy()
    score_names = [rows.schema.score_names[index] for index in score_indices]
    return {
        "labels-correlations": plot_correlation_matrices(score_names, matrices),
        "labels-mixture": _plot_mixture_weights(weights[is_withheld & is_correct], weights[is_withheld & ~is_correct]),
    }


def _plot_mixture_weights(correct_weights: FloatArray, incorrect_weights: FloatArray) -> Plot:
    plot = Plot(5.5, 3.6)
    axes = style_axes(plot.add_subplot())
    series = ((correct_weights, "right", BLUE, "-"), (incorrect_weights, "wrong", RED, "--"))
    for weights, series_name, color, line_style in series:
        if weights.size:
            counts, bin_edges = np.histogram(weights, 20, (0, 1))
            label = f"{series_name} pseudo-labels (mean weight {weights.mean():.2f})"
            axes.stairs(100 * counts / weights.size, bin_edges, color=color, linestyle=line_style, label=label)
            axes.legend(frameon=False, fontsize=9, loc="upper center")
    axes.set(xlabel="Weight from the mixture", ylabel="Share of cells (%)")
    return plot


STUDY = Study(("method", "annotated"), run_experiment, plot_results, resamples_split=False)
