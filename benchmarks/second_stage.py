"""The speed of a standalone head on synthetic scores, and of counterfactuals and questions on cub100."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from mapie.classification import SplitConformalClassifier
from sklearn.linear_model import LogisticRegression

import clearcbm as cc
from benchmarks.common import COMPARISON_HEADER, Row, format_comparison, format_latencies, time_function
from benchmarks.datasets import read_dataset
from clearcbm.data.splits import TEST
from clearcbm.utils.arrays import FloatArray, IntArray


def benchmark_second_stage(scratch_directory: Path) -> Iterator[Row]:
    yield COMPARISON_HEADER
    scores, labels = generate_scores(3000, 100, 112, seed=1)
    exact_cost = time_function(lambda: cc.PrototypeClassifier("clpc").fit(scores, labels), 9)
    adam_cost = time_function(lambda: train_clpc_with_adam(scores, labels, 100), 1)
    yield format_comparison("exact CLPC `fit`, 3,000 x 112, 100 classes", exact_cost, "Adam recipe", adam_cost)
    for row_count, score_count, class_count in ((100_000, 112, 200), (100_000, 20, 5), (10_000, 1000, 1000)):
        yield from compare_with_peers(row_count, score_count, class_count)
    yield from time_case_queries()


def generate_scores(row_count: int, class_count: int, score_count: int, seed: int) -> tuple[FloatArray, IntArray]:
    """Return noisy copies of one binary prototype per class, and their labels. `seed` affects only the noise."""
    labels = np.arange(row_count) % class_count
    prototypes = np.random.default_rng(0).random((class_count, score_count), dtype=np.float32) < 0.2
    noise = np.random.default_rng(seed).random((row_count, score_count), dtype=np.float32) ** 3
    return np.abs(prototypes[labels] - noise), labels


def train_clpc_with_adam(scores: FloatArray, labels: IntArray, class_count: int) -> None:
    """Train as the CLPC paper describes: 50 epochs of Adam on its Eq. 9, in torch."""
    inputs, targets = torch.from_numpy(scores), torch.from_numpy(labels)
    logits = torch.zeros(class_count, scores.shape[1], requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=0.01)
    for _ in range(50):
        for rows in torch.randperm(len(labels)).split(64):
            prototypes = logits.sigmoid()
            distances = (inputs[rows, None] - prototypes).abs().sum(dim=2)
            target_distances = distances.gather(1, targets[rows, None])[:, 0]
            loss = (target_distances - (distances.sum(dim=1) - target_distances) / (class_count - 1)).mean()
            optimizer.zero_grad()
            (loss + 0.001 * prototypes.sum() + 0.01 * (prototypes * (1 - prototypes)).mean()).backward()
            optimizer.step()


def compare_with_peers(row_count: int, score_count: int, class_count: int) -> Iterator[Row]:
    """Time `fit`, then `predict` and `predict_set` on `row_count` rows, each against its nearest equivalent."""
    training_count = max(3000, 5 * class_count)
    training_data = generate_scores(training_count, class_count, score_count, seed=1)
    calibration_data = generate_scores(2000, class_count, score_count, seed=2)
    test_scores, _ = generate_scores(row_count, class_count, score_count, seed=3)
    dimensions = f"{score_count:,}, {class_count:,} classes"
    head = cc.PrototypeClassifier()
    logistic = LogisticRegression()
    cost = time_function(lambda: head.fit(*training_data), 1)
    peer_cost = time_function(lambda: logistic.fit(*training_data), 1)
    yield format_comparison(
        f"weighted `fit`, {training_count:,} x {dimensions}", cost, "logistic regression", peer_cost
    )

    mapie = SplitConformalClassifier(logistic, confidence_level=0.95, prefit=True).conformalize(*calibration_data)
    head.conformalize(*calibration_data)
    prototypes = torch.from_numpy(head.prototypes_).float()
    peer_cost = time_function(lambda: torch.cdist(torch.from_numpy(test_scores), prototypes, p=1).argmin(dim=1))
    cost = time_function(lambda: head.predict(test_scores), 5)
    yield format_comparison(f"`predict`, {row_count:,} x {dimensions}", cost, "`torch.cdist`", peer_cost)
    cost = time_function(lambda: head.predict_set(test_scores), 5)
    peer_cost = time_function(lambda: mapie.predict_set(test_scores))
    yield format_comparison(f"`predict_set`, {row_count:,} x {dimensions}", cost, "MAPIE, logistic", peer_cost)


def time_case_queries() -> Iterator[Row]:
    """Time counterfactuals and `next_question` on every tenth test row of cub100."""
    dataset = read_dataset("cub100")
    rng = np.random.default_rng(0)
    model = cc.ConceptBottleneck().fit(dataset)
    cases = model.predict(features=dataset.features[dataset.splits == TEST][::10])
    queries: dict[str, Callable[[cc.Case], object]] = {
        "counterfactual to the runner-up": lambda case: case.counterfactual(
            sorted(case.distances, key=case.distances.__getitem__)[1]
        ),
        "counterfactual to a random class": lambda case: case.counterfactual(str(rng.choice(model.classes))),
        "`next_question`": lambda case: case.next_question(),
    }
    for title, query in queries.items():
        durations = [time_function(partial(query, case), 1).seconds for case in cases]
        yield f"{title}, cub100", format_latencies(durations), "", "", ""
