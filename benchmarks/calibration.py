"""Coverage and sensitivity over many splits of the real data sets, and shift detection and adaptation at a new site."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import clearcbm as cc
from benchmarks.common import Row, format_means
from benchmarks.datasets import DATA_DIRECTORY, FEATURE_DATASETS, merge_splits, read_dataset
from clearcbm.calibration.model import CalibratedModel
from clearcbm.calibration.shift import is_shifted
from clearcbm.data.rows import Rows
from clearcbm.data.splits import TEST, TRAIN, VAL
from clearcbm.experiments.repeats import Trial, resample_split
from clearcbm.models.model import CalibrationRows
from clearcbm.models.options import FitOptions
from clearcbm.training.calibration import calibrate_model, recalibrate_model, update_calibration_targets
from clearcbm.training.fitting import cross_validate, fit_model
from clearcbm.training.pipeline import train_model
from clearcbm.training.preparation import prepare_dataset
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray, take_per_row

COVERAGE_SPLIT_COUNTS = {"breast": 40, "skincon": 20, "milk": 20, "cub100": 5, "wbcatt": 3}
COVERAGE_KINDS = ("marginal", "balanced", "per-class")
MIN_LARGE_CLASS_SIZE = 20  # rows in the entire table

# (data set, covariates, the values of `positive` to compare, fold count, split count)
REFERRAL_STUDIES = (
    ("breast", "_age,_palpable", ["malignant"], None, 200),
    ("breast", "_age,_palpable", ["malignant"], 5, 100),
    ("milk, graded", "_age,_sex,_site", ["MEL", "MEL,BCC"], None, 200),
)

SHIFT_DRAW_COUNT = 2000
SHIFT_BATCH_SIZE = 30
SITE_COUNT = 40


def benchmark_class_coverage(scratch_directory: Path) -> Iterator[Row]:
    """Measure per-class coverage and set size for each of `COVERAGE_KINDS`, pooling the test rows of all splits."""
    yield "Data", "`--coverage`", "Overall", "Worst class", "Under 90", "Smaller classes", "Set size", "Abstentions"
    for name, split_count in COVERAGE_SPLIT_COUNTS.items():
        embedded = prepare_dataset(read_dataset(name), FitOptions())
        labels = []
        sets: dict[str, list[BoolArray]] = {kind: [] for kind in COVERAGE_KINDS}
        for seed in range(split_count):
            trial = Trial(resample_split(embedded, seed), FitOptions(seed=seed))
            model = trial.train_model("weighted")
            labels.append(trial.test_rows.labels)
            for kind in COVERAGE_KINDS:
                recalibrated = update_calibration_targets(model, replace(model.options, coverage=kind))
                sets[kind].append(recalibrated.predict(trial.test_rows.inputs).sets)
        class_sizes = np.bincount(embedded.dataset.labels)
        for kind in COVERAGE_KINDS:
            yield name, kind, *format_set_metrics(np.concatenate(sets[kind]), np.concatenate(labels), class_sizes)


def format_set_metrics(sets: BoolArray, labels: IntArray, class_sizes: IntArray) -> Row:
    is_covered = take_per_row(sets, labels)
    test_counts = np.bincount(labels, minlength=len(class_sizes))
    class_coverages = np.bincount(labels, is_covered, len(class_sizes)) / np.maximum(test_counts, 1)
    large_class_coverages = class_coverages[class_sizes >= MIN_LARGE_CLASS_SIZE]
    small_class_coverages = class_coverages[(class_sizes < MIN_LARGE_CLASS_SIZE) & (test_counts > 0)]
    is_nonempty = sets.any(axis=1)
    return (
        f"{100 * is_covered.mean():.1f}",
        f"{100 * large_class_coverages.min():.1f}",
        f"{(large_class_coverages < 0.9).sum()} of {len(large_class_coverages)}",
        ", ".join(f"{100 * coverage:.0f}" for coverage in small_class_coverages),
        f"{sets[is_nonempty].sum(axis=1).mean():.3f}",
        f"{100 * (1 - is_nonempty.mean()):.1f}",
    )


def benchmark_referral(scratch_directory: Path) -> Iterator[Row]:
    """Measure the referral rule over many splits, each with its own training, calibration and test rows."""
    yield "Data", "`--positive`", "Sensitivity", "Specificity", "Read: sensitivity", "Read: specificity", "Worst class"
    for name, covariates, positive_values, fold_count, split_count in REFERRAL_STUDIES:
        embedded = prepare_dataset(read_dataset(name, covariates), FitOptions())
        rates: dict[str, list[list[float]]] = {positive: [] for positive in positive_values}
        for seed in range(split_count):
            resampled = resample_split(embedded, seed)
            if not fold_count:
                training_rows = resampled.select_rows(TRAIN)
                uncalibrated = train_model(training_rows, FitOptions(seed=seed), score_training_rows=False)
            for positive in positive_values:
                options = FitOptions(positive=positive, seed=seed, folds=fold_count)
                if fold_count:
                    training_rows = merge_splits(resampled, VAL, TRAIN).select_rows(TRAIN)
                    model = cross_validate(training_rows, options, fold_count).model
                else:
                    model = calibrate_model(replace(uncalibrated, options=options), resampled.select_rows(VAL))
                rates[positive].append(compute_referral_rates(model, resampled.select_rows(TEST)))
        title = f"{name}, `--folds {fold_count}`" if fold_count else name
        for positive, split_rates in rates.items():
            percentages = 100 * np.array(split_rates)
            min_class_sensitivity = percentages[:, 4:].mean(axis=0).min()
            yield title, positive, *format_means(percentages[:, :4]), f"{min_class_sensitivity:.1f}"


def compute_referral_rates(model: CalibratedModel, rows: Rows) -> list[float]:
    """Return sensitivity and specificity without and with interventions, then each positive class's sensitivity."""
    positive_labels = model.decision_rule.referral.positive
    is_positive = np.isin(rows.labels, positive_labels)
    is_referred = model.predict(rows.inputs, rows.covariates).refer
    is_referred_with_interventions = model.predict(rows.inputs, rows.covariates, rows.annotations).refer
    rates = []
    for decisions in (is_referred, is_referred_with_interventions):
        rates += [decisions[is_positive].mean(), 1 - decisions[~is_positive].mean()]
    return [*rates, *(is_referred[rows.labels == label].mean() for label in positive_labels)]


def benchmark_site_adaptation(scratch_directory: Path) -> Iterator[Row]:
    """Measure the alarm rates of the batch shift test, and the effect of `calibrate` at simulated sites."""
    yield "Measure", "Figure"
    for name in ("milk", "breast", "skincon", "cub100"):
        dataset = read_dataset(name) if name in FEATURE_DATASETS else cc.read_table(DATA_DIRECTORY / name / "cases.csv")
        embedded = prepare_dataset(dataset, FitOptions())
        model = fit_model(embedded, FitOptions()).model
        held_out_rows = merge_splits(embedded, VAL, TEST).select_rows(TEST)
        ood_scores = model.predict_concepts(held_out_rows.inputs).ood_scores
        if name == "milk":
            yield from measure_close_up_detection(model, ood_scores)
        alarm_rate = estimate_alarm_rate(ood_scores, None, len(model.decision_rule.rows), SHIFT_BATCH_SIZE)
        yield f"{name}: {SHIFT_BATCH_SIZE} ordinary images flagged", f"{alarm_rate:.1%}"
        alarm_rate = estimate_alarm_rate(ood_scores, None, 20, len(held_out_rows) - 20)
        yield f"{name}: all other ordinary images flagged, with 20 calibration rows", f"{alarm_rate:.1%}"
        for site_kind in ("the same site", "another mix", "another camera"):
            for max_rows in (40, 400):
                result = measure_site_correction(model, held_out_rows, site_kind, max_rows)
                yield f"{name}: {site_kind}, up to {max_rows} rows", result


def estimate_alarm_rate(
    reference_scores: FloatArray, batch_scores: FloatArray | None, calibration_size: int, batch_size: int
) -> float:
    """Return the fraction of random batches that the shift test flags, with new calibration rows for each batch.

    Both arrays hold OOD scores. If `batch_scores` is None, a batch is drawn from the unused `reference_scores`.
    """
    rng = np.random.default_rng(0)
    groups = np.arange(calibration_size)
    alarm_count = 0
    for _ in range(SHIFT_DRAW_COUNT):
        calibration_scores, unused_scores = np.split(rng.permutation(reference_scores), [calibration_size])
        batch = rng.choice(unused_scores if batch_scores is None else batch_scores, batch_size, replace=False)
        calibration_rows = CalibrationRows(np.zeros(calibration_size), calibration_scores, groups, groups)
        alarm_count += is_shifted(calibration_rows, batch)
    return alarm_count / SHIFT_DRAW_COUNT


def measure_close_up_detection(model: CalibratedModel, dermoscopic_scores: FloatArray) -> Iterator[Row]:
    """Measure how well `model`, fitted on milk's dermoscopic images, detects its clinical close-ups."""
    from clearcbm.encoders.embedder import Embedder

    assert model.backbone is not None
    options = FitOptions()
    embedder = Embedder(model.backbone, options.device, options.precision)
    paths = sorted((DATA_DIRECTORY / "milk/close-ups").iterdir())
    predictions = model.predict(np.stack([result.embedding for result in embedder(paths)]))
    yield "milk: abstentions on close-ups, one by one", f"{1 - predictions.sets.any(axis=1).mean():.1%}"
    close_up_scores = predictions.ood_scores
    calibration_size = len(model.decision_rule.rows)
    half_size = len(close_up_scores) // 2
    for title, size, batch_size in (
        (f"{SHIFT_BATCH_SIZE} close-ups flagged", calibration_size, SHIFT_BATCH_SIZE),
        ("10 close-ups flagged", calibration_size, 10),
        (f"{SHIFT_BATCH_SIZE} close-ups flagged, with 50 calibration rows", 50, SHIFT_BATCH_SIZE),
    ):
        yield f"milk: {title}", f"{estimate_alarm_rate(dermoscopic_scores, close_up_scores, size, batch_size):.1%}"
    for batch_name, batch_scores in (("others", None), ("dermoscopic", dermoscopic_scores)):
        alarm_rate = estimate_alarm_rate(close_up_scores, batch_scores, half_size, SHIFT_BATCH_SIZE)
        yield f"milk, calibrated on {half_size} close-ups: {SHIFT_BATCH_SIZE} {batch_name} flagged", f"{alarm_rate:.1%}"


def simulate_site(rows: Rows, site_kind: str, rng: np.random.Generator) -> Rows:
    """Return `rows` as a new site would provide them.

    "another mix" keeps each class with a probability between 0.1 and 1. "another camera" adds one random offset to
    every embedding.
    """
    if site_kind == "another mix":
        keep_probabilities = rng.permutation(np.geomspace(0.1, 1, len(rows.classes)))
        return rows[rng.random(len(rows)) < keep_probabilities[rows.labels]]
    if site_kind == "another camera":
        offset = rng.normal(size=rows.inputs.shape[1]) * rows.inputs.std(axis=0)
        return replace(rows, inputs=(rows.inputs + offset).astype(np.float32))
    return rows


def measure_site_correction(model: CalibratedModel, rows: Rows, site_kind: str, max_calibration_rows: int) -> str:
    """Compare calibration without and with the site correction, over `SITE_COUNT` simulated sites.

    Half of each site's rows, up to `max_calibration_rows`, calibrate the model, and the rest are evaluated.
    """
    rng = np.random.default_rng(0)
    no_identities: IntArray = np.empty(0, dtype=np.int64)
    uncorrected_metrics = []
    corrected_metrics = []
    correction_count = 0
    for _ in range(SITE_COUNT):
        site_rows = simulate_site(rows, site_kind, rng)
        calibration_size = min(max_calibration_rows, len(site_rows) // 2)
        val_indices, test_indices = np.split(rng.permutation(len(site_rows)), [calibration_size])
        val_rows, test_rows = site_rows[val_indices], site_rows[test_indices]
        corrected_model = recalibrate_model(model, val_rows, no_identities)
        correction_count += corrected_model.site_correction is not None
        uncorrected_metrics.append(compute_site_metrics(calibrate_model(model, val_rows), test_rows))
        corrected_metrics.append(compute_site_metrics(corrected_model, test_rows))
    before = np.mean(uncorrected_metrics, axis=0)
    after = np.mean(corrected_metrics, axis=0)
    return (
        f"corrected {correction_count} of {SITE_COUNT}; log loss {before[0]:.3f} to {after[0]:.3f}; "
        f"coverage {before[1]:.1%} to {after[1]:.1%}; set size {before[2]:.2f} to {after[2]:.2f}"
    )


def compute_site_metrics(model: CalibratedModel, rows: Rows) -> list[float]:
    """Return the log loss, coverage and mean set size of `model` on `rows`."""
    predictions = model.predict(rows.inputs)
    log_loss = -np.log(take_per_row(predictions.probabilities, rows.labels)).mean()
    return [log_loss, take_per_row(predictions.sets, rows.labels).mean(), predictions.sets.sum(axis=1).mean()]
