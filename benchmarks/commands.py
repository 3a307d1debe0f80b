"""The speed of each command in a new process, on cached embeddings or synthetic features."""

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

import clearcbm as cc
from benchmarks.common import (
    CLEARCBM,
    COMPARISON_HEADER,
    Cost,
    Row,
    format_comparison,
    start_review_server,
    time_command,
    time_function,
)
from benchmarks.datasets import DATA_DIRECTORY, WBCATT_TABLE, fit_wbcatt, read_wbcatt_frame, write_synthetic_table
from benchmarks.server import ApiClient
from clearcbm.api.case_report import CaseReport
from clearcbm.data.images.decoding import Decoder
from clearcbm.metrics.clinical import compute_curves, compute_referral_metrics, estimate_auroc
from clearcbm.reporting.case.report import render_case_page
from clearcbm.utils.arrays import BoolArray, FloatArray

CLINICAL_ROW_COUNTS = (500, 50_000)
CLINICAL_FIT_OPTIONS: dict[str, dict[str, Any]] = {
    "`fit --positive --given`": {},
    "with `--head checklist`": {"head": "checklist"},
    "with `--folds 5`": {"folds": 5},
}


class InterfaceCosts(NamedTuple):
    python: Cost
    command: Cost
    http: Cost | None = None


def benchmark_commands(scratch_directory: Path) -> Iterator[Row]:
    """Time each command on wbcatt, with its embeddings cached."""
    dataset, model = fit_wbcatt()
    model.save(model_directory := scratch_directory / "model")
    yield COMPARISON_HEADER
    import_cost = time_command(sys.executable, "-c", "import numpy", repeats=9)
    for title, command in (("`--help`", ["--help"]), ("`rules`", ["rules", str(model_directory)])):
        yield format_comparison(title, time_command(*CLEARCBM, *command, repeats=9), "`import numpy`", import_cost)
    # The comment makes the file unique to this run, so that the cache has no embedding for it.
    image = scratch_directory / "new.jpg"
    Decoder(224).decode_preview(dataset.paths[0], 224).save(image, comment=str(scratch_directory))
    peer_cost = time_command(sys.executable, "-m", "benchmarks.peers", "one", image)
    cost = time_command(*CLEARCBM, "predict", model_directory, image)
    yield format_comparison("`predict`, 1 new image", cost, "minimal timm script", peer_cost)
    cub_inputs = (DATA_DIRECTORY / "cub100/cases.csv", "--features", DATA_DIRECTORY / "cub100/features.npy")
    sant_flags = ("--concept-training", "sant")
    for title, arguments in {
        "`explain`, 1 image": ("explain", model_directory, image),
        "`explain`, with heat maps": ("explain", model_directory, image, "--out", scratch_directory / "case.png"),
        "`check`, 10,298 images": ("check", WBCATT_TABLE),
        "`fit`, 10,298 images": ("fit", WBCATT_TABLE, "--out", model_directory),
        "`fit --concept-training sant`": ("fit", WBCATT_TABLE, "--out", scratch_directory / "sant", *sant_flags),
        "`fit`, cub100's features": ("fit", *cub_inputs, "--out", scratch_directory / "cub"),
        "`predict`, 10,298 images": ("predict", model_directory, WBCATT_TABLE),
        "`evaluate`, 3,093 images": ("evaluate", model_directory, WBCATT_TABLE),
        "`calibrate`, 1,030 images": ("calibrate", model_directory, WBCATT_TABLE, "--out", scratch_directory / "site"),
        "`suggest`, 10,298 images": ("suggest", model_directory, WBCATT_TABLE),
    }.items():
        yield format_comparison(title, time_command(*CLEARCBM, *arguments))


def benchmark_studies(scratch_directory: Path) -> Iterator[Row]:
    """Time the four studies on a tenth of wbcatt, with its embeddings cached."""
    frame = read_wbcatt_frame()[::10]
    frame.to_csv(table := scratch_directory / "cases.csv", index=False)
    time_command(*CLEARCBM, "fit", table, "--out", scratch_directory / "model")  # fills the cache
    yield f"{len(frame):,} images", "Time, peak memory of one process"
    for name in ("heads", "noise", "interventions", "labels"):
        cost = time_command(*CLEARCBM, "study", name, table, "--out", scratch_directory / "studies")
        yield f"`study {name}`", str(cost)


def benchmark_scaling(scratch_directory: Path) -> Iterator[Row]:
    """Time the main commands on synthetic features, as the numbers of rows, classes and concepts grow."""
    yield "Rows, classes, concepts", "`fit`", "`evaluate`", "`predict`", "`fit` with sant"
    for shape in ((10_000, 5, 20), (100_000, 5, 20), (10_000, 1000, 1000)):
        table, features = write_synthetic_table(scratch_directory, *shape)
        inputs = (table, "--features", features)
        class_count = shape[1]
        model_directory = scratch_directory / f"model-{class_count}"
        costs = [
            time_command(*CLEARCBM, "fit", *inputs, "--out", model_directory),
            time_command(*CLEARCBM, "evaluate", model_directory, *inputs),
            time_command(*CLEARCBM, "predict", model_directory, *inputs),
        ]
        sant_command = [*CLEARCBM, "fit", *inputs, "--out", scratch_directory / "sant", "--concept-training", "sant"]
        sant_cell = str(time_command(*sant_command)) if class_count == 5 else ""
        yield "; ".join(f"{count:,}" for count in shape), *map(str, costs), sant_cell
    table, features = write_synthetic_table(scratch_directory, 1_000_000, 5, 20)
    cost = time_command(*CLEARCBM, "predict", scratch_directory / "model-5", table, "--features", features)
    yield "1,000,000; 5; 20", "", "", str(cost), ""


def benchmark_clinical_features(scratch_directory: Path) -> Iterator[Row]:
    """Time each clinical feature in Python, as a command and over HTTP, on a small and a large synthetic table."""
    yield "Work", "Rows", "Python", "Command", "HTTP"
    for row_count in CLINICAL_ROW_COUNTS:
        (directory := scratch_directory / str(row_count)).mkdir()
        paths = *write_clinical_table(directory, row_count), directory / "model"
        for title, costs in (time_fits(*paths) | time_model_operations(*paths)).items():
            yield title, f"{row_count:,}", *(str(Cost(cost.seconds)) if cost else "" for cost in costs)
        metrics_cost, peer_cost = time_clinical_metrics(row_count)
        speedup = f"{peer_cost.seconds / metrics_cost.seconds:.1f}x scikit-learn and SciPy"
        yield "The clinical figures and curves", f"{row_count:,}", f"{metrics_cost}, {speedup}", "", ""


def write_clinical_table(directory: Path, row_count: int) -> tuple[Path, Path]:
    """Write a table with 3 classes, 12 concepts, an age and a site, and return its path and that of its features."""
    table, features = write_synthetic_table(directory, row_count, 3, 12, annotated_fraction=0.5)
    rng = np.random.default_rng(1)
    frame = pd.read_csv(table, dtype=str)
    ages = rng.normal(55 + 8 * (frame.label == "1"), 12).round()
    frame.assign(_age=ages, _site=rng.choice(list("ABCD"), row_count)).to_csv(table, index=False)
    return table, features


def time_fits(table: Path, features: Path, model_directory: Path) -> dict[str, InterfaceCosts]:
    """Time each of `CLINICAL_FIT_OPTIONS`. The first is fitted last, so that its model remains in `model_directory`."""

    def fit_model(options: dict[str, Any]) -> None:
        cc.ConceptBottleneck(positive="1", **options).fit(cc.read_table(table, given="_age", features=features))

    command = ["fit", table, "--features", features, "--positive", 1, "--given", "_age", "--out", model_directory]
    costs = {}
    for title, options in reversed(CLINICAL_FIT_OPTIONS.items()):
        flags = [argument for name, value in options.items() for argument in (f"--{name}", value)]
        python_cost = time_function(partial(fit_model, options), 1)
        costs[title] = InterfaceCosts(python_cost, time_command(*CLEARCBM, *command, *flags))
    return {title: costs[title] for title in CLINICAL_FIT_OPTIONS}


def time_model_operations(table: Path, features: Path, model_directory: Path) -> dict[str, InterfaceCosts]:
    model = cc.load(model_directory)
    output_directory = model_directory.parent
    report_path = output_directory / "report.html"
    case = model.predict(features=np.load(features, mmap_mode="r")[:1])[0]
    interventions = {"concept0": "yes"}
    table_arguments = [model_directory, table, "--features", features]
    evaluate_command = ["evaluate", *table_arguments, "--by", "_site,_age", "--against", "_age:1"]
    explain_command = ["explain", model_directory, "--features", features, "--row", 0]
    calibrate_command = ["calibrate", model_directory, "--sensitivity", 0.9, "--out", output_directory / "90"]

    def time_interfaces(function: Callable[[], object], *command: object, http: Cost | None = None) -> InterfaceCosts:
        return InterfaceCosts(time_function(function), time_command(*CLEARCBM, *command), http)

    evaluate_model = partial(model.evaluate, table, features, by="_site,_age", against="_age:1")
    with start_review_server(model_directory) as (url, _):
        client = ApiClient(url)
        correct_cost, counterfactual_cost = (
            time_function(partial(client.request, route, json.dumps({"case": case.to_dict(), **fields}).encode()), 50)
            for route, fields in (("correct", {"edits": interventions}), ("counterfactual", {"label": "2"}))
        )
    return {
        "`evaluate --by --against`": time_interfaces(evaluate_model, *evaluate_command),
        "with its report": time_interfaces(
            lambda: model.report(report_path, evaluate_model()), *evaluate_command, "--out", report_path
        ),
        "`predict --readings`": time_interfaces(
            lambda: model.predict(table, features, readings=True), "predict", *table_arguments, "--readings"
        ),
        "`calibrate --sensitivity`": time_interfaces(lambda: model.calibrate(sensitivity=0.9), *calibrate_command),
        "One correction": time_interfaces(
            lambda: case.correct(interventions).refer, *explain_command, "--set", "concept0=yes", http=correct_cost
        ),
        "One counterfactual": time_interfaces(
            lambda: case.counterfactual("2"), *explain_command, "--why-not", 2, http=counterfactual_cost
        ),
        "One case page": time_interfaces(
            lambda: render_case_page(CaseReport(case)), *explain_command, "--out", output_directory / "case.html"
        ),
    }


def time_clinical_metrics(row_count: int) -> tuple[Cost, Cost]:
    """Return the cost of the clinical metrics and curves in clearcbm, and in scikit-learn with SciPy."""
    rng = np.random.default_rng(0)
    risks = rng.random(row_count)
    is_positive = rng.random(row_count) < risks
    is_referred = risks > 0.2
    groups = np.arange(row_count)

    def compute_metrics() -> None:
        estimate_auroc(risks, is_positive, groups)
        compute_referral_metrics(risks, is_referred, is_positive, groups)
        compute_curves(risks, is_positive, groups)

    cost = time_function(compute_metrics, 9)
    return cost, time_function(partial(compute_peer_metrics, risks, is_referred, is_positive), 9)


def compute_peer_metrics(risks: FloatArray, is_referred: BoolArray, is_positive: BoolArray) -> None:
    """Compute the clinical metrics and curves with scikit-learn and SciPy, except the interval of the AUROC."""
    metrics.roc_auc_score(is_positive, risks)
    metrics.roc_curve(is_positive, risks)
    metrics.brier_score_loss(is_positive, risks)
    calibration_curve(is_positive, risks, n_bins=10, strategy="quantile")
    tn, fp, fn, tp = metrics.confusion_matrix(is_positive, is_referred).ravel()
    for correct_count, error_count in ((tp, fn), (tn, fp), (tp, fp), (tn, fn)):
        stats.binomtest(int(correct_count), int(correct_count + error_count)).proportion_ci(method="wilson")
    for threshold in np.arange(1, 100) / 100:
        is_above = risks >= threshold
        (is_above & is_positive).mean() - threshold / (1 - threshold) * (is_above & ~is_positive).mean()
