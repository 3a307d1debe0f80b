"""Cases of several images: accuracy on appendix, the choice of pooler, and the guarantees in simulation."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
from scipy.special import logsumexp

import clearcbm as cc
from benchmarks.common import Row, format_means
from benchmarks.datasets import DATA_DIRECTORY, WBCATT_TABLE
from clearcbm.data.splits import assign_folds
from clearcbm.metrics.clinical import compute_auroc
from clearcbm.models.options import FitOptions
from clearcbm.training.concepts.ridge import GroupedRidge
from clearcbm.training.preparation import prepare_dataset
from clearcbm.utils.arrays import FloatArray

APPENDIX_TABLE = DATA_DIRECTORY / "appendix/cases.csv"
COVARIATES = "_age,_wbc_count,_crp"
SEED_COUNT = 5
FOLD_COUNT = 5
COUNT_STRATA = {"1 image": (1, 1), "2": (2, 2), "3 or 4": (3, 4), "5 or more": (5, 15)}
CELL_FINDINGS = {
    "label": "Basophil",
    "cytoplasm_vacuole": "yes",
    "chromatin_density": "loosely",
    "cell_shape": "irregular",
}
ATTENTION_STEPS = 100
SIMULATION_COUNT = 10

# Maps training bags, their (cases, targets) and test bags to (test cases, targets) scores.
Method: TypeAlias = Callable[[Sequence[FloatArray], FloatArray, Sequence[FloatArray]], FloatArray]


def benchmark_appendix_cases(scratch_directory: Path) -> Iterator[Row]:
    """Cross-validate the diagnosis over all patients, overall and within strata of the image count."""
    yield "Inputs", "AUROC", "Within strata", *COUNT_STRATA, "Coverage", "Sensitivity", "Specificity"
    path = scratch_directory / "held-out.csv"
    for title, covariates in {"Images": None, "Images, age, WBC count and CRP": COVARIATES}.items():
        dataset = cc.read_table(APPENDIX_TABLE, case="group", ignore="split", given=covariates)
        results = []
        for seed in range(SEED_COUNT):
            model = cc.ConceptBottleneck(positive="appendicitis", folds=FOLD_COUNT, seed=seed)
            metrics = model.fit(dataset, predictions=path).evaluation
            assert metrics is not None
            records = pd.read_csv(path)
            counts = records.images.str.count(r"\|") + 1
            strata = [records[counts.between(*bounds)] for bounds in COUNT_STRATA.values()]
            baseline = metrics["image_count_baseline"]
            results.append(
                [
                    metrics["auroc"],
                    baseline["model_auroc_within_strata"],
                    *(
                        compute_auroc(rows.risk.to_numpy(), rows.true_label.eq("appendicitis").to_numpy())
                        for rows in strata
                    ),
                    *(metrics[name] for name in ("coverage", "sensitivity", "specificity")),
                ]
            )
        yield title, *format_means(np.array(results), 3)
    yield "The image count alone", f"{baseline['auroc']:.3f}"


def benchmark_poolers(scratch_directory: Path) -> Iterator[Row]:
    """Compare poolers under linear probes, on no test row: on appendix, and on random bags of wbcatt's cells."""
    yield "Pooler", "appendix, diagnosis", "appendix, concepts", "wbcatt bags"
    methods: dict[str, Method] = {
        "Mean": partial(_probe_pooled, lambda bag: bag.mean(axis=0)),
        "Maximum": partial(_probe_pooled, lambda bag: bag.max(axis=0)),
        "Mean and maximum": partial(_probe_pooled, lambda bag: np.append(bag.mean(axis=0), bag.max(axis=0))),
        "Log-sum-exp": partial(_probe_pooled, lambda bag: logsumexp(bag, axis=0)),
        "Maximum of per-image scores": _probe_instances,
        "Attention": _fit_attention,
    }
    appendix, cells = _read_appendix_bags(), _draw_cell_bags()
    for name, method in methods.items():
        diagnosis, *concepts = _cross_validate(method, *appendix)
        yield name, *(f"{np.mean(aurocs):.3f}" for aurocs in (diagnosis, concepts, _cross_validate(method, *cells)))


def benchmark_case_guarantees(scratch_directory: Path) -> Iterator[Row]:
    """Resplit appendix by patient, and add one breast ultrasound image to each test case."""
    yield "Splits", "Coverage", "Sensitivity", "False alarms", "With a foreign image: abstains", "and names it"
    frame = pd.read_csv(APPENDIX_TABLE).drop(columns="split")
    features = _embed_table(APPENDIX_TABLE)
    foreign_features = _embed_table(DATA_DIRECTORY / "breast/cases.csv")
    results = []
    for seed in range(SIMULATION_COUNT):
        rng = np.random.default_rng(seed)
        patients = rng.permutation(frame.group.unique())
        splits = dict(
            zip(patients, rng.choice(["train", "val", "test"], len(patients), p=[0.4, 0.3, 0.3]), strict=True)
        )
        table = frame.assign(split=frame.group.map(splits))
        model = cc.ConceptBottleneck(positive="appendicitis").fit(cc.read_table(table, case="group", features=features))
        assert model.evaluation is not None
        is_test = table.split.eq("test").to_numpy()
        additions = table[is_test].drop_duplicates("group").assign(image="foreign")
        added_features = rng.choice(foreign_features, len(additions))
        cases = model.predict(pd.concat([table[is_test], additions]), np.vstack([features[is_test], added_features]))
        results.append(
            [
                *(model.evaluation[name] for name in ("coverage", "sensitivity", "reject_ratio")),
                np.mean([case.abstain for case in cases]),
                np.mean(["foreign" in case.unfamiliar_images for case in cases]),
            ]
        )
    yield str(SIMULATION_COUNT), *format_means(100 * np.array(results), 1)


def _embed_table(path: Path, image_size: int = 224) -> FloatArray:
    return prepare_dataset(cc.read_table(path), FitOptions(image_size=image_size)).embeddings.vectors


def _standardize_columns(values: FloatArray) -> FloatArray:
    return (values - values.mean(axis=0)) / values.std(axis=0)


def _read_appendix_bags() -> tuple[list[FloatArray], FloatArray]:
    frame = pd.read_csv(APPENDIX_TABLE)
    embeddings = _standardize_columns(_embed_table(APPENDIX_TABLE))
    patients = frame[frame.split != "test"].groupby("group")
    cases = patients.first()
    concepts = cases[list(cc.read_table(APPENDIX_TABLE).schema.names)] == "yes"
    targets = np.column_stack([cases.label == "appendicitis", concepts]).astype(np.float32)
    return [embeddings[rows.index] for _, rows in patients], targets


def _draw_cell_bags() -> tuple[list[FloatArray], FloatArray]:
    """Divide training cells into bags of 1 to 14. A bag has a finding if any of its cells has."""
    frame = pd.read_csv(WBCATT_TABLE)
    embeddings = _standardize_columns(_embed_table(WBCATT_TABLE, 154))
    findings = np.column_stack([frame[column] == value for column, value in CELL_FINDINGS.items()])
    rng = np.random.default_rng(0)
    bags = np.split(rng.permutation(np.flatnonzero(frame.split == "train")), rng.integers(1, 15, 500).cumsum())[:-1]
    return [embeddings[bag] for bag in bags], np.array([findings[bag].any(axis=0) for bag in bags], dtype=np.float32)


def _cross_validate(method: Method, bags: list[FloatArray], targets: FloatArray) -> list[float]:
    """Return each target's AUROC, averaged over the folds."""
    folds = assign_folds(np.arange(len(bags)), targets[:, 0], FOLD_COUNT, seed=0)
    aurocs = []
    for fold in range(FOLD_COUNT):
        train, test = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
        scores = method([bags[index] for index in train], targets[train], [bags[index] for index in test])
        aurocs.append(list(map(compute_auroc, scores.T, targets[test].T > 0)))
    return np.mean(aurocs, axis=0).tolist()


def _probe_pooled(
    pool: Callable[[FloatArray], FloatArray],
    bags: Sequence[FloatArray],
    targets: FloatArray,
    test_bags: Sequence[FloatArray],
) -> FloatArray:
    inputs = np.array(list(map(pool, bags)))
    scale = inputs.std(axis=0)
    layer, _ = GroupedRidge(inputs / scale, np.arange(len(bags))).fit(targets)
    return layer(np.array(list(map(pool, test_bags))) / scale)


def _probe_instances(bags: Sequence[FloatArray], targets: FloatArray, test_bags: Sequence[FloatArray]) -> FloatArray:
    case_indices = np.repeat(np.arange(len(bags)), list(map(len, bags)))
    layer, _ = GroupedRidge(np.concatenate(bags), case_indices).fit(targets[case_indices])
    return np.array([layer(bag).max(axis=0) for bag in test_bags])


def _fit_attention(bags: Sequence[FloatArray], targets: FloatArray, test_bags: Sequence[FloatArray]) -> FloatArray:
    """Train linear attention and a linear score for each target, with an L2 penalty like the ridge probes'."""
    import torch

    embedding_dim, target_count = bags[0].shape[1], targets.shape[1]
    weights = torch.zeros(embedding_dim, 2 * target_count, requires_grad=True)
    biases = torch.zeros(target_count, requires_grad=True)

    def compute_logits(instances: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        counts = torch.tensor(sizes)[:, None]
        positions = torch.arange(max(sizes))
        is_padding = positions >= counts
        indices = (counts.cumsum(dim=0) - counts + positions).masked_fill(is_padding, 0)
        scores, attention = (instances @ weights)[indices].split(target_count, dim=2)
        return (scores * attention.masked_fill(is_padding[:, :, None], -torch.inf).softmax(dim=1)).sum(dim=1) + biases

    instances = torch.from_numpy(np.concatenate(bags))
    optimizer = torch.optim.Adam([{"params": [weights], "lr": 1e-3}, {"params": [biases], "lr": 0.1}])
    for _ in range(ATTENTION_STEPS):
        optimizer.zero_grad()
        logits = compute_logits(instances, list(map(len, bags)))
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.from_numpy(targets))
        (loss * target_count + 0.3 * weights.square().sum()).backward()
        optimizer.step()
    return compute_logits(torch.from_numpy(np.concatenate(test_bags)), list(map(len, test_bags))).detach().numpy()
