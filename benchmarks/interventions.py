"""The effect of concept interventions, covariates and checklists, as means over new splits of the real data sets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

import clearcbm as cc
from benchmarks.common import Row
from benchmarks.datasets import DATA_DIRECTORY, read_dataset
from clearcbm.data.rows import Rows
from clearcbm.experiments.repeats import Trial, resample_split, withhold_annotations
from clearcbm.explain.counterfactuals import find_counterfactual
from clearcbm.explain.interventions import compute_concept_entropy, compute_query_utility
from clearcbm.metrics.classification import compute_summary_metrics
from clearcbm.models.options import FitOptions
from clearcbm.training.heads.interventions import sample_subset_mask
from clearcbm.training.preparation import prepare_dataset
from clearcbm.utils.arrays import BoolArray, FloatArray, take_per_row

SPLIT_COUNTS = {"wbcatt": 5, "cub100": 5, "skincon": 20, "breast": 40, "milk": 10, "milk, graded": 10}
COVARIATES = {"breast": "age,palpable", "milk": "age,sex,site,skin_tone", "milk, graded": "age,sex,site,skin_tone"}
INTERVENTION_FRACTIONS = (0.25, 0.5, 0.75)
QUESTION_COUNTS = (1, 3, 5)
QUERY_POLICIES = ("next_question", "most uncertain", "random")
MAX_COUNTERFACTUALS = 200

# {data set: (split count, positive class)}
ERROR_STUDIES = {"breast": (40, "malignant"), "skincon": (20, "malignant"), "cub100": (2, None)}
ERROR_RATES = (0, 0.1, 0.2)

MILK_MALIGNANT_CLASSES = "AKIEC,BCC,MAL_OTH,MEL,SCCKA"
# (data set, keywords of `read_table`, positive classes, the sensitivity that its val rows support, split count)
CHECKLIST_STUDIES: tuple[tuple[str, dict[str, Any], str, float, int], ...] = (
    ("breast", {"region": "_mask", "given": "age,palpable"}, "malignant", 0.9, 40),
    ("breast", {}, "malignant", 0.9, 40),
    ("milk", {"given": "age,sex,site"}, "MEL", 0.95, 20),
    ("milk", {"given": "age,sex,site"}, MILK_MALIGNANT_CLASSES, 0.95, 20),
)


def benchmark_interventions(scratch_directory: Path) -> Iterator[Row]:
    """Measure the gains from interventions, query policies, covariates and graded concepts."""
    yield "Data", "Measure", "Result"
    for name in SPLIT_COUNTS:
        for annotated_fraction in (1, 0.1):
            yield from summarize_interventions(name, annotated_fraction)
        if name in COVARIATES:
            yield summarize_covariates(name, "")
            yield summarize_covariates(name, COVARIATES[name])


def iter_trials(name: str, annotated_fraction: float = 1, covariates: str = "") -> Iterator[Trial]:
    embedded = prepare_dataset(read_dataset(name, covariates), FitOptions())
    for seed in range(SPLIT_COUNTS[name]):
        resampled = resample_split(embedded, seed)
        if annotated_fraction < 1:
            resampled = withhold_annotations(resampled, annotated_fraction, seed)
        yield Trial(resampled, FitOptions(seed=seed))


def measure_interventions(trial: Trial) -> dict[str, dict[str, float]]:
    """Return {scenario: metrics} for one split. The scenario "model" holds properties of the model itself."""
    model = trial.train_model("weighted")
    rows = trial.test_rows
    schema = rows.schema
    rng = np.random.default_rng(trial.options.seed)
    concepts = model.predict_concepts(rows.inputs)
    mask_shape = (len(rows), len(schema))

    def select_interventions(mask: BoolArray) -> FloatArray:
        return np.where(mask[:, schema.concept_indices], rows.interventions, np.nan).astype(np.float64)

    def compute_metrics(mask: BoolArray) -> dict[str, float]:
        interventions = select_interventions(mask)
        predictions = model.predict_from_concepts(concepts, rows.covariates, interventions)
        return compute_summary_metrics(predictions, rows.labels)

    def compute_utilities(policy: str, mask: BoolArray) -> FloatArray:
        if policy == "next_question":
            cases = zip(trial.head_inputs, select_interventions(mask), strict=True)
            return np.stack([compute_query_utility(model.head, schema, *case) for case in cases])
        if policy == "most uncertain":
            return compute_concept_entropy(schema, trial.test_scores)
        return rng.random(mask_shape)

    metrics = {"none": compute_metrics(np.zeros(mask_shape, bool)), "all": compute_metrics(np.ones(mask_shape, bool))}
    for fraction in INTERVENTION_FRACTIONS:
        metrics[f"{fraction:.0%}"] = compute_metrics(sample_subset_mask(mask_shape, fraction, rng))
    for policy in QUERY_POLICIES:
        is_queried = np.zeros(mask_shape, bool)
        for question_count in range(1, max(QUESTION_COUNTS) + 1):
            utilities = np.where(is_queried, -np.inf, compute_utilities(policy, is_queried))
            is_queried[np.arange(len(rows)), utilities.argmax(axis=1)] = True
            metrics[f"{policy} {question_count}"] = compute_metrics(is_queried)

    inputs = trial.head_inputs[:MAX_COUNTERFACTUALS]
    second_classes = np.argsort(model.head.compute_distances(inputs), axis=1)[:, 1]
    no_interventions = schema.encode_interventions({})
    is_reachable = [
        find_counterfactual(model.head, schema, case_inputs, no_interventions, target).interventions is not None
        for case_inputs, target in zip(inputs, second_classes, strict=True)
    ]
    ignores_interventions = not model.influential_concepts.any()
    metrics["model"] = {"reachable": float(np.mean(is_reachable)), "ignores_interventions": ignores_interventions}
    return metrics


def summarize_interventions(name: str, annotated_fraction: float) -> Iterator[Row]:
    runs = [measure_interventions(trial) for trial in iter_trials(name, annotated_fraction)]

    def format_series(scenarios: list[str], metric: str) -> str:
        template = {"log_loss": "{:.3f}", "set_size": "{:.2f}"}.get(metric, "{:.2%}")
        means = (np.mean([run[scenario][metric] for run in runs]) for scenario in scenarios)
        return ", ".join(template.format(mean).rstrip("%") for mean in means)

    title = name if annotated_fraction == 1 else f"{name}, a tenth annotated"
    fraction_scenarios = ["none", *(f"{fraction:.0%}" for fraction in INTERVENTION_FRACTIONS), "all"]
    question_scenarios = ["none", "next_question 1", "next_question 3", "all"]
    gains = [run["all"]["top1"] - run["none"]["top1"] for run in runs]
    standard_error = np.std(gains, ddof=1) / len(runs) ** 0.5
    yield title, "Top-1 with 0, 25, 50, 75 and 100% read", format_series(fraction_scenarios, "top1")
    gain = f"{100 * np.mean(gains):+.2f} ± {100 * standard_error:.2f}"
    yield "", "The gain with all read, and its standard error", gain
    yield "", "Log loss", format_series(fraction_scenarios, "log_loss")
    for policy in QUERY_POLICIES:
        scenarios = [f"{policy} {count}" for count in QUESTION_COUNTS]
        yield "", f"Top-1 after 1, 3 and 5 questions: {policy}", format_series(scenarios, "top1")
    yield "", "Coverage after 0, 1 and 3 questions, and all", format_series(question_scenarios, "coverage")
    yield "", "Set size", format_series(question_scenarios, "set_size")
    model_rates = (format_series(["model"], metric) for metric in ("reachable", "ignores_interventions"))
    yield "", "Runner-up reachable; fits that ignore readings", "; ".join(model_rates)


def summarize_covariates(name: str, covariates: str) -> Row:
    runs = []
    for trial in iter_trials(name, covariates=covariates):
        rows = trial.test_rows
        predictions = trial.train_model("weighted").predict(rows.inputs, rows.covariates)
        metrics = compute_summary_metrics(predictions, rows.labels)
        auroc = roc_auc_score(rows.labels, predictions.probabilities[:, 1]) if len(rows.classes) == 2 else np.nan
        runs.append(
            [100 * metrics["top1"], 100 * auroc, metrics["log_loss"], 100 * metrics["coverage"], metrics["set_size"]]
        )
    result = ", ".join("-" if np.isnan(mean) else f"{mean:.2f}" for mean in np.mean(runs, axis=0))
    return name, f"Given {covariates or 'nothing'}: top-1, AUROC, log loss, coverage, set size", result


def benchmark_incorrect_interventions(scratch_directory: Path) -> Iterator[Row]:
    """Measure top-1, coverage and sensitivity when every concept is set, and some of the values are incorrect."""
    yield "Data", "Top-1 with 0, 10 and 20% wrong", "Coverage", "Sensitivity"
    for name, (split_count, positive) in ERROR_STUDIES.items():
        embedded = prepare_dataset(read_dataset(name), FitOptions())
        trials = (
            Trial(resample_split(embedded, seed), FitOptions(seed=seed, positive=positive))
            for seed in range(split_count)
        )
        means = 100 * np.mean([measure_error_rates(trial) for trial in trials], axis=0)
        yield name, *(", ".join(f"{mean:.1f}" for mean in column if np.isfinite(mean)) for column in means.T)


def measure_error_rates(trial: Trial) -> list[list[float]]:
    """Return the top-1, coverage and sensitivity at each of `ERROR_RATES`."""
    model, rows = trial.train_model("weighted"), trial.test_rows
    referral = model.decision_rule.referral
    rng = np.random.default_rng(trial.options.seed)
    metrics = []
    for error_rate in ERROR_RATES:
        predictions = model.predict(rows.inputs, rows.covariates, corrupt_annotations(rows, error_rate, rng))
        sensitivity = predictions.refer[np.isin(rows.labels, referral.positive)].mean() if referral else np.nan
        coverage = take_per_row(predictions.sets, rows.labels).mean()
        metrics.append([(predictions.predicted_classes == rows.labels).mean(), coverage, sensitivity])
    return metrics


def corrupt_annotations(rows: Rows, error_rate: float, rng: np.random.Generator) -> FloatArray:
    """Replace each annotation, with probability `error_rate`, by another value of its concept, chosen uniformly."""
    schema = rows.schema
    value_counts = np.array([len(concept.values) for concept in schema.concepts])
    incorrect_codes = (rows.codes + rng.integers(1, value_counts, rows.codes.shape)) % value_counts
    is_corrupted = (rng.random(rows.codes.shape) < error_rate)[:, schema.concept_indices] & rows.annotation_mask
    return np.where(is_corrupted, schema.encode_annotations(incorrect_codes), rows.annotations)


def benchmark_checklists(scratch_directory: Path) -> Iterator[Row]:
    """Compare a learned checklist with the weighted head on the same concept scores, without and with interventions."""
    metric_titles = (f"{name}: checklist, weighted" for name in ("AUROC", "Sensitivity", "Specificity", "Brier score"))
    yield "Table", "Positive", "Target", "From", "AUROC gap", *metric_titles
    for name, keywords, positive, sensitivity, split_count in CHECKLIST_STUDIES:
        embedded = prepare_dataset(cc.read_table(DATA_DIRECTORY / name / "cases.csv", **keywords), FitOptions())
        trials = [
            Trial(resample_split(embedded, seed), FitOptions(seed=seed, positive=positive, sensitivity=sensitivity))
            for seed in range(split_count)
        ]
        for use_interventions in (False, True):
            checklist_metrics, weighted_metrics = (
                np.array([measure_referral(trial, head, use_interventions) for trial in trials])
                for head in ("checklist", "weighted")
            )
            auroc_differences = checklist_metrics[:, 0] - weighted_metrics[:, 0]
            columns = zip(checklist_metrics.mean(axis=0), weighted_metrics.mean(axis=0), (1, 1, 1, 3), strict=True)
            yield (
                name if keywords else f"{name}, whole image alone",
                "malignant classes" if positive == MILK_MALIGNANT_CLASSES else positive,
                f"{sensitivity:.0%}",
                "readings" if use_interventions else "images",
                f"{auroc_differences.mean():+.1f} (SD {auroc_differences.std(ddof=1):.1f})",
                *(f"{checklist:.{decimals}f}, {weighted:.{decimals}f}" for checklist, weighted, decimals in columns),
            )


def measure_referral(trial: Trial, head: str, use_interventions: bool) -> list[float]:
    """Return the AUROC, sensitivity and specificity of `head` in percent, and its Brier score."""
    model = trial.train_model(head)
    rows = trial.test_rows
    predictions = model.predict(rows.inputs, rows.covariates, rows.annotations if use_interventions else None)
    is_positive = np.isin(np.array(model.classes)[rows.labels], model.positive_classes)
    return [
        100 * roc_auc_score(is_positive, predictions.risk),
        100 * predictions.refer[is_positive].mean(),
        100 * (~predictions.refer[~is_positive]).mean(),
        float(np.mean((predictions.risk - is_positive) ** 2)),
    ]
