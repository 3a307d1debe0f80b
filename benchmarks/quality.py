"""Metrics that no study reports: coverage over many splits, OOD detection, `suggest`, and inference precision."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

import clearcbm as cc
from benchmarks.common import Row
from benchmarks.datasets import (
    DATA_DIRECTORY,
    FEATURE_DATASETS,
    attach_embeddings,
    fit_wbcatt,
    merge_splits,
    read_dataset,
)
from clearcbm.data.encoding import mask_annotations
from clearcbm.data.schema import MISSING
from clearcbm.data.splits import TEST, TRAIN, VAL
from clearcbm.data.tables.columns import Column
from clearcbm.experiments.repeats import Trial, withhold_annotations
from clearcbm.metrics.concepts import compute_aggregate_concept_metrics
from clearcbm.models.options import FitOptions
from clearcbm.training.calibration import fit_decision_rule
from clearcbm.training.preparation import EmbeddedDataset, prepare_dataset
from clearcbm.utils.arrays import BoolArray, take_per_row

OPTIONS = FitOptions()
RESPLIT_COUNT = 200
OOD_DATASETS = {"cub100": "skincon", "skincon": "cub100"}  # {data set: another with embeddings of the same backbone}
FLIP_RATE = 0.05
LABEL_SEED_COUNTS = {"wbcatt": 5, "breast": 20, "skincon": 20, "milk, graded": 20}
TOP_COUNT = 20


class LabelNoiseResult(NamedTuple):
    auroc: float  # among the checked rows
    checked_fraction: float  # of the training rows
    flip_count: int
    checked_flip_count: int
    is_flipped: BoolArray  # for each listed label, in descending order of its error score


def benchmark_quality(scratch_directory: Path) -> Iterator[Row]:
    yield "Measure", "Result"
    dataset, model = fit_wbcatt()
    embedded = prepare_dataset(dataset, OPTIONS, search_resolution=True)  # at the model's own image size
    yield from measure_resplit_coverage(embedded, "wbcatt")
    for name in FEATURE_DATASETS:
        yield from measure_resplit_coverage(prepare_dataset(read_dataset(name), OPTIONS), name)
    yield measure_unseen_class_detection(embedded, model)
    yield measure_active_learning(embedded, model)
    yield measure_annotation_error_detection(embedded, model)
    model.save(scratch_directory / "model")
    fp32_metrics = cc.load(scratch_directory / "model", precision="fp32").evaluate(dataset)
    titles = {"top1": "top-1", "concept_macro_f1": "macro-F1", "coverage": "coverage"}
    for precision, metrics in (("its own precision", model.evaluation), ("fp32", fp32_metrics)):
        yield (
            f"wbcatt: fitted with {model.embedder().runtime.name}, used in {precision}",
            ", ".join(f"{title} {metrics[name]:.2%}" for name, title in titles.items()),
        )


def measure_resplit_coverage(embedded: EmbeddedDataset, name: str) -> Iterator[Row]:
    """Measure coverage and abstentions over random repartitions of the val and test rows, at their original sizes."""
    model = Trial(embedded, OPTIONS).train_model("weighted")
    val_count = (embedded.plan.splits == VAL).sum()
    rows = merge_splits(embedded, TEST, VAL).select_rows(VAL)
    concepts = model.predict_concepts(rows.inputs)
    head_rows = rows.to_head_rows(concepts.scores)
    ood_threshold = model.ood_detector.training_threshold
    rng = np.random.default_rng(0)
    rates = []
    for _ in range(RESPLIT_COUNT):
        val, test = np.split(rng.permutation(len(rows)), [val_count])
        rule = fit_decision_rule(model.head, head_rows[val], OPTIONS, concepts.ood_scores[val], ood_threshold)
        recalibrated = replace(model, decision_rule=replace(rule, training_scores=model.decision_rule.training_scores))
        sets = recalibrated.predict_from_concepts(concepts.select_rows(test)).sets
        rates.append([take_per_row(sets, rows.labels[test]).mean(), 1 - sets.any(axis=1).mean()])
    coverage, false_alarm_rate = np.mean(rates, axis=0)
    standard_error = np.std(rates, axis=0)[0] / RESPLIT_COUNT**0.5
    yield (
        f"{name}: mean coverage and false alarms, {RESPLIT_COUNT} splits",
        f"{coverage:.2%} ± {standard_error:.2%}; {false_alarm_rate:.2%}",
    )
    if ood_name := OOD_DATASETS.get(name):
        sets = model.predict(np.load(DATA_DIRECTORY / ood_name / "features.npy")).sets
        yield f"{name}: abstentions on {ood_name}", f"{1 - sets.any(axis=1).mean():.1%}"


def measure_unseen_class_detection(embedded: EmbeddedDataset, model: cc.ConceptBottleneck) -> Row:
    test_cases = model.predict(features=embedded.select_rows(TEST).inputs)
    unseen_cases = model.predict(DATA_DIRECTORY / "wbcatt/unseen")
    is_unseen = [0] * len(test_cases) + [1] * len(unseen_cases)
    auroc = roc_auc_score(is_unseen, [-case.outlier_p for case in test_cases + unseen_cases])
    abstention_rate = np.mean([case.abstain for case in unseen_cases])
    return "wbcatt: unseen cell types, AUROC and abstentions", f"{auroc:.3f}; {abstention_rate:.1%}"


def measure_active_learning(embedded: EmbeddedDataset, model: cc.ConceptBottleneck) -> Row:
    seeds = range(3)
    active_f1 = np.mean([compute_macro_f1(annotate_actively(embedded, model, seed)) for seed in seeds])
    random_f1 = [
        np.mean([compute_macro_f1(withhold_annotations(embedded, fraction, seed)) for seed in seeds])
        for fraction in (0.07, 0.1)
    ]
    return (
        "wbcatt: macro-F1 with 7% by `suggest`; 7% and 10% at random (3 draws)",
        f"{active_f1:.2%}; {random_f1[0]:.2%} and {random_f1[1]:.2%}",
    )


def annotate_actively(embedded: EmbeddedDataset, model: cc.ConceptBottleneck, seed: int) -> EmbeddedDataset:
    """Start from a random 2% of the training annotations, and extend them to 7% in three rounds of `suggest`."""
    is_training = embedded.plan.splits == TRAIN
    is_unannotated = withhold_annotations(embedded, 0.02, seed).dataset.codes[:, 0] == MISSING
    for remaining_rounds in (3, 2, 1):
        count = (int(0.07 * is_training.sum()) - (is_training & ~is_unannotated).sum()) // remaining_rounds
        dataset = mask_annotations(embedded.dataset, is_unannotated)
        suggestions = model.suggest(dataset, embedded.embeddings.vectors, int(count))
        is_unannotated[[candidate["index"] for candidate in suggestions.annotate]] = False
    return replace(embedded, dataset=mask_annotations(embedded.dataset, is_unannotated))


def compute_macro_f1(embedded: EmbeddedDataset) -> float:
    trial = Trial(embedded, OPTIONS)
    rows = trial.test_rows
    return compute_aggregate_concept_metrics(rows.schema, trial.test_scores, rows.annotations)["concept_macro_f1"]


def measure_annotation_error_detection(embedded: EmbeddedDataset, model: cc.ConceptBottleneck) -> Row:
    dataset = embedded.dataset
    schema = dataset.schema
    rng = np.random.default_rng(0)
    is_flipped = rng.random(dataset.codes.shape) < FLIP_RATE
    value_counts = np.array([len(concept.values) for concept in schema.concepts])
    incorrect_codes = (dataset.codes + rng.integers(1, value_counts, dataset.codes.shape)) % value_counts
    codes = np.where(is_flipped, incorrect_codes, dataset.codes)
    columns = (Column(concept.name, concept.values, codes[:, index]) for index, concept in enumerate(schema.concepts))
    suggestions = model.suggest(replace(dataset, columns=tuple(columns)), embedded.embeddings.vectors, count=200)
    is_checked = np.isfinite(suggestions.doubt)
    auroc = roc_auc_score(is_flipped[is_checked], suggestions.doubt[is_checked])
    precision = np.mean(
        [is_flipped[issue["index"], schema.get_index(issue["concept"])] for issue in suggestions.recheck]
    )
    return (
        "wbcatt: `suggest` with 5% of annotations flipped: AUROC, and its first 200 rechecks that are flips",
        f"{auroc:.3f}; {precision:.1%}",
    )


def benchmark_label_errors(scratch_directory: Path) -> Iterator[Row]:
    """Measure how well `suggest` finds randomly flipped training labels, as totals or means over seeds."""
    yield (
        "Data (seeds)",
        "Rows checked, and flips checked",
        "AUROC (lowest)",
        "Listed",
        f"Listed rows that are flips: all, first {TOP_COUNT}",
        "Flips listed",
        "Listed with no flips",
    )
    for name, seed_count in LABEL_SEED_COUNTS.items():
        dataset = attach_embeddings(read_dataset(name))
        model = cc.ConceptBottleneck().fit(dataset)  # `suggest` refits on its table, so one model serves every seed
        results = [detect_flipped_labels(model, dataset, seed) for seed in range(seed_count)]
        aurocs = [result.auroc for result in results]
        flip_count = sum(result.flip_count for result in results)
        checked_fraction = np.mean([result.checked_fraction for result in results])
        checked_flip_fraction = sum(result.checked_flip_count for result in results) / flip_count
        is_flipped = np.concatenate([result.is_flipped for result in results])
        top_precision = np.concatenate([result.is_flipped[:TOP_COUNT] for result in results]).mean()
        yield (
            f"{name} ({seed_count})",
            f"{checked_fraction:.0%}, {checked_flip_fraction:.0%}",
            f"{np.mean(aurocs):.4f} ({min(aurocs):.4f})",
            f"{len(is_flipped) / seed_count:.1f}",
            f"{is_flipped.mean():.1%}, {top_precision:.1%}",
            f"{is_flipped.sum() / flip_count:.1%}",
            str(model.suggest(dataset).labels_questioned),
        )


def detect_flipped_labels(model: cc.ConceptBottleneck, dataset: cc.Dataset, seed: int) -> LabelNoiseResult:
    """Give `FLIP_RATE` of the training rows another class, chosen uniformly, and score `suggest` against them."""
    rng = np.random.default_rng(seed)
    training_indices = np.flatnonzero(dataset.splits == TRAIN)
    is_flipped = np.zeros(len(dataset), dtype=bool)
    is_flipped[rng.choice(training_indices, round(FLIP_RATE * len(training_indices)), replace=False)] = True
    class_count = len(dataset.classes)
    incorrect_labels = (dataset.labels + rng.integers(1, class_count, len(dataset))) % class_count
    label = replace(dataset.label, codes=np.where(is_flipped, incorrect_labels, dataset.labels))
    suggestions = model.suggest(replace(dataset, label=label), count=len(dataset))
    is_checked = np.isfinite(suggestions.label_doubt)
    return LabelNoiseResult(
        auroc=roc_auc_score(is_flipped[is_checked], suggestions.label_doubt[is_checked]),
        checked_fraction=is_checked[training_indices].mean(),
        flip_count=is_flipped.sum(),
        checked_flip_count=is_flipped[is_checked].sum(),
        is_flipped=is_flipped[[issue["index"] for issue in suggestions.recheck_labels]],
    )
