"""The speed of each kind of study through Python, the command line and HTTP, on synthetic features."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import clearcbm as cc
from benchmarks.common import CLEARCBM, Cost, Row, start_review_server, time_command, time_function
from benchmarks.datasets import write_synthetic_table
from benchmarks.server import ApiClient

IMAGE_COUNTS = (600, 30_000)
CLASS_COUNT = 5
CONCEPT_COUNT = 12


class StudyKind(NamedTuple):
    table_options: dict[str, Any]  # keywords of `read_table`
    residual: bool = False


STUDY_KINDS = {
    "One class": StudyKind({"task": "multiclass"}),
    "`--residual`": StudyKind({"task": "multiclass"}, residual=True),
    "`--task ordinal`": StudyKind({"task": "ordinal"}),
    "`--task multilabel`, 3 labels": StudyKind({"task": "multilabel", "label": "_a,_b,_c", "ignore": "label,_case"}),
    "`--case`, 3 images each": StudyKind({"task": "multiclass", "case": "_case"}),
}


def write_study_table(directory: Path, image_count: int) -> tuple[Path, Path]:
    """Write a table that serves every kind of study. Half of its concepts are left out, so a residual has an effect."""
    table, features = write_synthetic_table(directory, image_count, CLASS_COUNT, CONCEPT_COUNT, annotated_fraction=0.3)
    frame = pd.read_csv(table, dtype=str).iloc[:, : 2 + CONCEPT_COUNT // 2]
    rounds, labels = np.divmod(np.arange(image_count), CLASS_COUNT)
    frame.iloc[rounds % 3 > 0, 2:] = None  # only the first image of a case has its annotations
    frame = frame.assign(_case=rounds // 3 * CLASS_COUNT + labels, _a=labels < 2, _b=labels % 2, _c=labels == 4)
    frame.to_csv(table, index=False)
    return table, features


def time_study(table: Path, features: Path, kind: StudyKind) -> list[Cost]:
    """Time `fit` and `predict`, each in Python and as a command, and then one intervention over HTTP."""
    model_directory = table.with_name("model")
    table_options = kind.table_options if "case" in kind.table_options else {"ignore": "_case"} | kind.table_options
    flags = [argument for name, value in table_options.items() for argument in (f"--{name}", value)]
    flags += ["--residual"] * kind.residual

    def fit_model() -> None:
        cc.ConceptBottleneck(residual=kind.residual).fit(cc.read_table(table, features=features, **table_options))

    costs = [
        time_function(fit_model, 1),
        time_command(*CLEARCBM, "fit", table, "--features", features, *flags, "--out", model_directory),
    ]
    model = cc.load(model_directory)
    predict_arguments = [model_directory, table, "--features", features, "--out", table.with_name("out.jsonl")]
    costs.append(time_function(partial(model.predict, table, features), 1))
    costs.append(time_command(*CLEARCBM, "predict", *predict_arguments))
    body = json.dumps({"case": next(model.stream(table, features)).to_dict(), "edits": {"concept0": "yes"}}).encode()
    with start_review_server(model_directory) as (url, _):
        costs.append(time_function(partial(ApiClient(url).request, "correct", body), 50))
    return costs


def benchmark_study_kinds(scratch_directory: Path) -> Iterator[Row]:
    yield (
        "Study",
        "`fit`, Python",
        "`fit`, command",
        "`predict`, Python",
        "`predict`, command",
        "One intervention, HTTP",
    )
    tables = [write_study_table(scratch_directory, image_count) for image_count in IMAGE_COUNTS]
    for title, kind in STUDY_KINDS.items():
        columns = zip(*(time_study(table, features, kind) for table, features in tables), strict=True)
        yield title, *("; ".join(str(Cost(cost.seconds)) for cost in column) for column in columns)
