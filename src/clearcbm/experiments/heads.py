"""Table 2 of the CLPC paper for every head, extended with coverage and balanced accuracy."""

from collections.abc import Iterator
from dataclasses import replace

from clearcbm.calibration.model import CalibratedModel
from clearcbm.experiments.repeats import Experiment, Measurement, Study, plot_points
from clearcbm.metrics.classification import compute_set_metrics
from clearcbm.metrics.concepts import compute_aggregate_concept_metrics
from clearcbm.models.head_registry import HEADS, list_unrestricted_heads
from clearcbm.reporting.plotting import Plot

AXIS_LABELS = {
    "top1": "Top-1 (%)",
    "balanced_accuracy": "Balanced accuracy (%)",
    "coverage": "Coverage (%)",
    "set_accuracy": "Set accuracy (%)",
    "set_size": "Set size",
    "reject_ratio": "Reject ratio (%)",
}


def run_experiment(experiment: Experiment) -> Iterator[Measurement]:
    """Evaluate every head on the same concept scores, for each split."""
    for repeat, trial in experiment.iterate_trials():
        rows = trial.test_rows
        concept_metrics = compute_aggregate_concept_metrics(
            rows.schema, trial.test_scores, rows.annotations, rows.groups
        )
        for head_name in list_unrestricted_heads():
            title = HEADS[head_name].title
            models = {title: trial.train_model(head_name)}
            for variant, build_variant in MODEL_VARIANTS.get(head_name, {}).items():
                models[f"{title}, {variant}"] = build_variant(models[title])
            for model_label, model in models.items():
                batch = model.predict(rows.model_inputs, rows.covariates)
                set_metrics = compute_set_metrics(batch.predicted_classes, batch.sets, rows.labels, rows.groups)
                yield {"head": model_label, "repeat": repeat, **concept_metrics, **set_metrics}


def _use_paper_decision_rule(model: CalibratedModel) -> CalibratedModel:
    """Return `model` with the paper's baseline sets: no OOD test, and an empty set counts as a rejection."""
    rule = model.decision_rule
    coverage = "marginal" if rule.is_balanced else rule.coverage
    rule = replace(rule, false_alarm_rate=0, includes_predicted_class=False, coverage=coverage)
    return replace(model, decision_rule=rule)


# The additional rows of the table: {head: {label: a function of the head's calibrated model}}
MODEL_VARIANTS = {"logistic": {"paper's sets": _use_paper_decision_rule}}


def plot_results(experiment: Experiment, rows: list[Measurement]) -> dict[str, Plot]:
    plot = Plot(9.5, 5)
    for axes, (metric, axis_label) in zip(plot.subplots(2, 3, sharey=True).flat, AXIS_LABELS.items(), strict=True):
        plot_points(axes, rows, "head", metric, 1 if metric == "set_size" else 100)
        axes.set_xlabel(axis_label)
    return {"heads": plot}


STUDY = Study(("head",), run_experiment, plot_results, resamples_split=True)
