"""The statistics of small studies: cross-validated fits, their thresholds, confidence intervals and paired tests."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import clearcbm as cc
from benchmarks.common import CLEARCBM, Row, format_means, time_command, time_function
from benchmarks.datasets import (
    COHORT_PREVALENCE,
    DATA_DIRECTORY,
    SIGNALS,
    Signal,
    attach_embeddings,
    draw_cohort,
    draw_splits,
    read_dataset,
)
from clearcbm.calibration.model import CalibratedModel
from clearcbm.data.rows import Rows
from clearcbm.metrics.comparison import compare_accuracies, compare_aurocs
from clearcbm.models.options import FitOptions
from clearcbm.training.embedding import build_rows
from clearcbm.training.fitting import cross_validate
from clearcbm.utils.arrays import FloatArray, IntArray, take_per_row

Sampler: TypeAlias = Callable[[int], tuple[Rows, Rows]]  # from a seed to training rows and test rows
# {(scope, member, metric): (value, interval)}
Estimates: TypeAlias = dict[tuple[str, str, str], tuple[float, list[float]]]

FOLD_COUNT = 5
STUDY_SIZE = 200  # patients
POPULATION_SIZE = 4000
POPULATION_SEED = 10**6

SPLIT_COUNTS = {"breast": 100, "skincon": 30}  # breast has a third as many test rows
SHUFFLE_COUNT = 5
METRIC_TITLES = {"top1": "Top-1", "coverage": "Coverage", "set_size": "Set size"}

AUROC_SEED_COUNT = 20
AUROC_INPUTS: dict[str, dict[str, Any]] = {  # {title: keywords of `read_table`}
    "Whole images": {},
    "The region": {"region": "_mask"},
    "The region, age and palpable": {"region": "_mask", "given": "_age,_palpable"},
}

TRANSFER_FIT_COUNT = 30
TRANSFER_TARGET = 0.95

INTERVAL_FIT_COUNTS = {None: 6, FOLD_COUNT: 30}  # {fold count: fits per signal}
TEST_SETS_PER_FIT = 12
TEST_SET_SIZE = 150
COMPARATORS = ("_age:malignant", "_clinician")  # these give a difference in AUROC, and in top-1 accuracy
STUDY_DESIGNS = {  # {title: (fold count, maximum images per patient)}
    "Test rows": (None, 1),
    "Test rows, groups": (None, 4),
    "Folds": (FOLD_COUNT, 1),
    "Folds, groups": (FOLD_COUNT, 4),
}

PAIRED_TEST_DRAW_COUNT = 1000


def benchmark_cross_validation(scratch_directory: Path) -> Iterator[Row]:
    """Compare a cross-validated fit with a fit on one split, in metrics on the same test rows and in time."""
    yield "Table", "Fit", *METRIC_TITLES.values()
    for name, split_count in SPLIT_COUNTS.items():
        dataset = attach_embeddings(read_dataset(name))
        split_metrics = evaluate_on_splits(dataset, split_count, None)
        fold_metrics = evaluate_on_splits(dataset, split_count, FOLD_COUNT)
        yield name, "Split", *format_means(split_metrics)
        yield name, f"`--folds {FOLD_COUNT}`", *format_means(fold_metrics)
        yield name, "Difference", *format_means(fold_metrics - split_metrics)
        title = f"Shuffled labels: balanced accuracy, with chance at {100 / len(dataset.classes):.1f}"
        yield name, title, *format_means(evaluate_shuffled_labels(dataset)), "", ""
        command_ratio = measure_command_slowdown(name, scratch_directory)
        ratios = f"{command_ratio:.1f} as a command, {measure_training_slowdown(dataset):.1f} in memory"
        yield name, f"Time, in fits on the split: {ratios}", "", "", ""


def evaluate_on_splits(dataset: cc.Dataset, split_count: int, fold_count: int | None) -> FloatArray:
    """Return the test values of `METRIC_TITLES`, with one row per split and the proportions in percent."""
    values = []
    for seed in range(split_count):
        model = cc.ConceptBottleneck(folds=fold_count, coverage="marginal", seed=seed).fit(draw_splits(dataset, seed))
        values.append([model.evaluation[name] for name in METRIC_TITLES])
    return np.array(values) * [100, 100, 1]


def evaluate_shuffled_labels(dataset: cc.Dataset) -> FloatArray:
    """Return the cross-validated balanced accuracy in percent after permuting the labels, with one row per seed."""
    accuracies = []
    for seed in range(SHUFFLE_COUNT):
        label = replace(dataset.label, codes=np.random.default_rng(seed).permutation(dataset.labels))
        model = cc.ConceptBottleneck(folds=FOLD_COUNT, seed=seed).fit(replace(dataset, label=label, splits=None))
        accuracies.append([100 * model.evaluation["balanced_accuracy"]])
    return np.array(accuracies)


def measure_command_slowdown(name: str, scratch_directory: Path) -> float:
    """Return the time of `fit --folds` over that of `fit`, in a new process with the embeddings cached."""
    directory = DATA_DIRECTORY / name
    flags = ["--features", directory / "features.npy", "--ignore", "skin_type"] if name == "skincon" else []
    command = [*CLEARCBM, "fit", directory / "cases.csv", *flags, "--out", scratch_directory / name]
    return time_command(*command, "--folds", FOLD_COUNT).seconds / time_command(*command).seconds


def measure_training_slowdown(dataset: cc.Dataset) -> float:
    """Return the time of a fit with folds over that of one without, with the embeddings in memory and no saving."""
    fold_cost = time_function(lambda: cc.ConceptBottleneck(folds=FOLD_COUNT).fit(dataset))
    return fold_cost.seconds / time_function(lambda: cc.ConceptBottleneck().fit(dataset)).seconds


def benchmark_cross_validated_auroc(scratch_directory: Path) -> Iterator[Row]:
    """Measure the cross-validated AUROC for malignancy on all of breast, for each of `AUROC_INPUTS`."""
    yield "Inputs", "AUROC", "Sensitivity", "Specificity", "Read: AUROC", "Read: sensitivity", "Read: specificity"
    for title, keywords in AUROC_INPUTS.items():
        dataset = cc.read_table(DATA_DIRECTORY / "breast/cases.csv", ignore="split", **keywords)
        dataset = replace(attach_embeddings(dataset), images=replace(dataset.images, region_cells=None))
        values = []
        for seed in range(AUROC_SEED_COUNT):
            evaluation = cc.ConceptBottleneck(positive="malignant", folds=FOLD_COUNT, seed=seed).fit(dataset).evaluation
            strata = (evaluation, evaluation["with_readings"])
            values.append([metrics[name] for metrics in strata for name in ("auroc", "sensitivity", "specificity")])
        yield title, *format_means(100 * np.array(values))


def benchmark_threshold_transfer(scratch_directory: Path) -> Iterator[Row]:
    """Measure the mean and minimum sensitivity and coverage, on new rows, of the models that cross-validation saves."""
    studies: dict[str, tuple[Callable[[], Sampler], str]] = {  # {title: (sampler factory, head)}
        "No signal": (partial(create_synthetic_sampler, "none"), "weighted"),
        "Weak": (partial(create_synthetic_sampler, "weak"), "weighted"),
        "Strong": (partial(create_synthetic_sampler, "strong"), "weighted"),
        "Weak, checklist": (partial(create_synthetic_sampler, "weak"), "checklist"),
        "skincon": (partial(create_real_sampler, "skincon", 200), "weighted"),
        "skincon, shuffled labels": (partial(create_real_sampler, "skincon", 200, shuffle_labels=True), "weighted"),
        "breast": (partial(create_real_sampler, "breast", 150), "weighted"),
    }
    yield (
        *("Data", "Cases", "Sensitivity: mean, worst (split's worst)", "Coverage: mean, worst (split's worst)"),
        *("Abstentions: mean, most", "Specificity", "Set size"),
    )
    for title, (create_sampler, head) in studies.items():
        sample_rows = create_sampler()
        runs = []
        sample_sizes = []  # (fits, sensitivity or coverage, calibration or test)
        for seed in range(TRANSFER_FIT_COUNT):
            training_rows, test_rows = sample_rows(seed)
            options = FitOptions(head=head, positive="malignant", folds=FOLD_COUNT, seed=seed)
            model = cross_validate(training_rows, options, FOLD_COUNT).model
            runs.append(measure_strata(model, test_rows))
            referral = model.decision_rule.referral
            positive_counts = [referral.positive_count, np.isin(test_rows.labels, referral.positive).sum()]
            sample_sizes.append([positive_counts, [len(training_rows), len(test_rows)]])
        split_minima = [simulate_split_minimum(*sizes) for sizes in np.moveaxis(np.array(sample_sizes), 0, -1)]
        for stratum in runs[0]:
            values = np.array([metrics[stratum] for metrics in runs])
            means, minima = values.mean(axis=0), values.min(axis=0)
            guarantees = (f"{means[index]:.1f}, {minima[index]:.1f} ({split_minima[index]:.1f})" for index in (0, 1))
            abstentions = f"{means[2]:.1f}, {values[:, 2].max():.1f}"
            yield title, stratum, *guarantees, abstentions, f"{means[3]:.1f}", f"{means[4]:.2f}"


def convert_to_rows(dataset: cc.Dataset) -> Rows:
    indices = np.arange(len(dataset))
    return build_rows(dataset, indices, np.asarray(dataset.features, dtype=np.float32), indices)


def create_synthetic_sampler(signal_name: str) -> Sampler:
    signal = SIGNALS[signal_name]
    population = convert_to_rows(draw_cohort(signal, POPULATION_SIZE, POPULATION_SEED))
    return lambda seed: (convert_to_rows(draw_cohort(signal, STUDY_SIZE, seed)), population)


def create_real_sampler(name: str, training_size: int, shuffle_labels: bool = False) -> Sampler:
    all_rows = convert_to_rows(attach_embeddings(read_dataset(name)))

    def split_rows(seed: int) -> tuple[Rows, Rows]:
        rng = np.random.default_rng(seed)
        is_training = rng.permutation(len(all_rows)) < training_size
        rows = replace(all_rows, labels=rng.permutation(all_rows.labels)) if shuffle_labels else all_rows
        return rows[is_training], rows[~is_training]

    return split_rows


def measure_strata(model: CalibratedModel, rows: Rows) -> dict[str, list[float]]:
    """Return the sensitivity, coverage, abstention rate, specificity and mean set size in each calibration stratum."""
    strata: dict[str, tuple[FloatArray | None, FloatArray | None]] = {
        "Image alone": (rows.covariates, None),
        "All interventions": (rows.covariates, rows.annotations),
    }
    if model.covariate_indicators.items:
        strata["Missing covariate"] = (None, None)
    is_positive = rows.labels == rows.classes.index("malignant")
    metrics = {}
    for name, (covariates, interventions) in strata.items():
        predictions = model.predict(rows.inputs, covariates, interventions)
        is_referred, set_sizes = predictions.refer, predictions.sets.sum(axis=1)
        coverage = take_per_row(predictions.sets, rows.labels).mean()
        sensitivity, specificity = is_referred[is_positive].mean(), 1 - is_referred[~is_positive].mean()
        rates = [sensitivity, coverage, (set_sizes == 0).mean(), specificity]
        metrics[name] = [*(100 * rate for rate in rates), set_sizes[set_sizes > 0].mean()]
    return metrics


def simulate_split_minimum(calibration_sizes: IntArray, test_sizes: IntArray) -> float:
    """Return the median of the minimum rate, in percent, over split-conformal models with these sample sizes."""
    rng = np.random.default_rng(0)
    ranks = np.ceil(TRANSFER_TARGET * (calibration_sizes + 1) - 1e-9)
    true_rates = rng.beta(ranks, calibration_sizes + 1 - ranks, size=(2000, len(ranks)))
    return 100 * float(np.median((rng.binomial(test_sizes, true_rates) / test_sizes).min(axis=1)))


def benchmark_interval_coverage(scratch_directory: Path) -> Iterator[Row]:
    """Measure how often each 95% interval of the report contains the saved model's population value."""
    is_covered: dict[tuple[str, str], dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for design, (fold_count, max_images) in STUDY_DESIGNS.items():
        for signal in SIGNALS.values():
            pairs = simulate_studies(signal, fold_count, max_images)
            for estimates, true_values in pairs:
                for key in estimates.keys() & true_values.keys():
                    low, high = estimates[key][1]
                    is_covered[key[0], key[2]][design].append(low - 1e-9 <= true_values[key][0] <= high + 1e-9)
            for name in ("sensitivity", "specificity") if fold_count else ():
                key = ("all", "", name)
                mean = float(np.mean([true_values[key][0] for _, true_values in pairs]))
                intervals = (estimates[key][1] for estimates, _ in pairs)
                is_covered["mean over fits", name][design] += [low <= mean <= high for low, high in intervals]
    yield "Scope", "Metric", *STUDY_DESIGNS
    for (scope, metric), by_design in sorted(is_covered.items()):
        cells = (f"{100 * np.mean(by_design[design]):.0f}" if by_design[design] else "" for design in STUDY_DESIGNS)
        yield scope, metric, *cells


def simulate_studies(signal: Signal, fold_count: int | None, max_images: int) -> list[tuple[Estimates, Estimates]]:
    """Return pairs of a study's estimates and the saved model's values in the population."""
    population = draw_cohort(signal, POPULATION_SIZE, POPULATION_SEED, max_images)
    pairs = []
    for seed in range(INTERVAL_FIT_COUNTS[fold_count]):
        keywords: dict[str, Any] = {"by": "_site", "against": COMPARATORS[seed % 2]}
        model = cc.ConceptBottleneck(positive="malignant", folds=fold_count, seed=seed)
        if fold_count:
            studies = [model.fit(draw_cohort(signal, STUDY_SIZE, seed, max_images), **keywords).evaluation]
        else:
            model.fit(draw_cohort(signal, 3 * STUDY_SIZE, seed, max_images))
            test_seeds = range(1000 * (seed + 1), 1000 * (seed + 1) + TEST_SETS_PER_FIT)
            test_sets = (draw_cohort(signal, TEST_SET_SIZE, test_seed, max_images) for test_seed in test_seeds)
            studies = [model.evaluate(test_set, **keywords) for test_set in test_sets]
        true_values = collect_estimates(model.evaluate(population, **keywords))
        pairs += [(collect_estimates(study), true_values) for study in studies]
    return pairs


def collect_estimates(metrics: Mapping[str, Any]) -> Estimates:
    """Return every metric of an evaluation that has an interval."""
    subsets = {("all", ""): metrics, ("after interventions", ""): metrics.get("with_readings", {})}
    subsets |= {("class", name): subset for name, subset in metrics["classes"].items()}
    subsets |= {("subgroup", name): subset for name, subset in metrics["by"].items()}
    bins = metrics["curves"]["risk_calibration"]
    subsets |= {("risk bin", f"{index} of {len(bins)}"): subset for index, subset in enumerate(bins)}
    estimates = {
        (*key, name): (subset[name], interval)
        for key, subset in subsets.items()
        for name, interval in subset.get("intervals", {}).items()
    }
    comparison = metrics["against"]
    estimates["comparison", "", comparison["metric"]] = (comparison["difference"], comparison["interval"])
    return estimates


def benchmark_paired_tests(scratch_directory: Path) -> Iterator[Row]:
    """Measure the type I error rates of the paired tests, for two equally accurate classifiers on synthetic cases."""
    yield "Patients", "Most images of each", "Accuracy: p", "Accuracy: interval", "AUROC: p", "AUROC: interval"
    rng = np.random.default_rng(0)
    for patient_count, max_images in product((30, 400), (1, 8)):
        rejections = [simulate_rejections(patient_count, max_images, rng) for _ in range(PAIRED_TEST_DRAW_COUNT)]
        yield str(patient_count), str(max_images), *(f"{100 * rate:.1f}" for rate in np.mean(rejections, axis=0))


def simulate_rejections(patient_count: int, max_images: int, rng: np.random.Generator) -> list[bool]:
    """Return, for the accuracy test and then the AUROC test, whether p < 0.05 and whether the interval excludes 0."""
    groups = np.repeat(np.arange(patient_count), rng.integers(1, max_images + 1, patient_count))
    is_positive = groups < COHORT_PREVALENCE * patient_count
    scores = is_positive + rng.normal(size=(2, patient_count))[:, groups] + 0.5 * rng.normal(size=(2, len(groups)))
    is_correct = ((scores > 0.5) == is_positive).astype(float)
    results = (
        compare_accuracies(is_correct[0], is_correct[1], groups),
        compare_aurocs(scores[0], scores[1], is_positive, groups),
    )
    rejections = []
    for result in results:
        low, high = result.interval
        rejections += [result.p_value < 0.05, not low <= 0 <= high]
    return rejections
