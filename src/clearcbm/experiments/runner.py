"""Execution of a study, and its output: CSV tables, plots and the settings."""

import json
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from clearcbm import __version__
from clearcbm.data.dataset import Dataset
from clearcbm.data.splits import SPLIT_NAMES, TEST
from clearcbm.experiments.repeats import Experiment, Measurement, Study, list_columns, summarize_measurements
from clearcbm.models.options import FitOptions
from clearcbm.training.preparation import prepare_dataset
from clearcbm.utils.errors import InputError, format_count, format_option
from clearcbm.utils.files import check_output_is_not_input, write_csv, write_text

NON_PERCENT_COLUMNS = ("set_size", "log_loss", "edits", "mistakes", "questions", "cpu_seconds")
RESAMPLED_SPLIT_NOTE = "The intervals allow for the rows that the splits share."
FIXED_SPLIT_NOTE = (
    "Every repeat has the same test rows, so the intervals cover the random draws, and not the choice of cases."
)


def write_study(
    name: str, dataset: Dataset, options: FitOptions, output_directory: Path, repeat_count: int | None
) -> tuple[str, int]:
    """Run the study `name` and write its files. Return a text summary and the number of unreadable images."""
    if dataset.binary_labels:
        raise InputError(
            f"a study compares classifiers of one class, so it cannot use {format_option('task', options.task)}: run "
            f"it for each label, with that column alone in {format_option('label')}"
        )
    settings_path = output_directory / f"{name}-settings.json"
    for suffix in (".csv", "-runs.csv", ".png", ".svg"):
        path = output_directory / f"{name}{suffix}"
        check_output_is_not_input(path, [dataset.name, options.reference])
        if path.exists() and not settings_path.exists():
            raise InputError(f"{path} exists and is not from an earlier study: choose another output directory")
    if options.finetune:
        raise InputError(
            f"a study refits many times, so it needs a frozen backbone: remove {format_option('finetune', True)}"
        )
    options = replace(options, residual=False)  # `baselines` adds it to one of its methods
    output_directory.mkdir(parents=True, exist_ok=True)
    embedded_dataset = prepare_dataset(dataset, options)
    if not embedded_dataset.plan.get_indices(TEST).size:
        raise InputError(
            f"{dataset.name} has no labelled test rows, which a study needs: assign rows to the test split"
        )

    study: Study = import_module(f"clearcbm.experiments.{name}").STUDY  # only some studies need torch
    experiment = Experiment(embedded_dataset, options, repeat_count or study.default_repeat_count)
    measurements = list(study.run_experiment(experiment))
    test_train_ratio = experiment.test_train_ratio if study.resamples_split else 0
    summary_rows = summarize_measurements(measurements, study.key_columns, test_train_ratio)

    write_text(settings_path, json.dumps(_build_settings(name, experiment), indent=1))
    _write_table(output_directory / f"{name}.csv", summary_rows)
    _write_table(output_directory / f"{name}-runs.csv", measurements)
    for stem, plot in study.plot_results(experiment, summary_rows).items():
        for suffix in (".png", ".svg"):
            plot.write(output_directory / f"{stem}{suffix}")
    summary = (
        f"{_format_table(summary_rows, study.unprinted_columns)}\n\n"
        f"Means of {format_count(experiment.repeat_count, 'repeat')}. "
        f"The tables with their intervals, and the figures, are in {output_directory}.\n"
        f"{RESAMPLED_SPLIT_NOTE if study.resamples_split else FIXED_SPLIT_NOTE}"
    )
    return summary, embedded_dataset.excluded_counts.unreadable


def _build_settings(name: str, experiment: Experiment) -> dict[str, object]:
    dataset = experiment.embedded_dataset.dataset
    plan = experiment.embedded_dataset.plan
    return {
        "study": name,
        "clearcbm": __version__,
        "table": Path(dataset.name).name,
        "rows": {split_name: len(plan.get_indices(split)) for split, split_name in enumerate(SPLIT_NAMES)},
        "repeats": experiment.repeat_count,
        "features": dataset.features is not None,
        "options": vars(experiment.options),
    }


def _write_table(path: Path, rows: Sequence[Measurement]) -> None:
    columns = list_columns(rows)
    write_csv(path, [columns, *([row.get(column) for column in columns] for row in rows)])


def _format_table(rows: Sequence[Measurement], unprinted_columns: Sequence[str]) -> str:
    """Format the means in `rows` as aligned text, without their intervals."""
    omitted_columns = ("repeats", "rows", *unprinted_columns)
    columns = [column for column in rows[0] if not column.endswith("_ci") and column not in omitted_columns]
    lines = [columns, *([_format_cell(column, row[column]) for column in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join("  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines)


def _format_cell(column: str, value: object) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:.2f}" if column in NON_PERCENT_COLUMNS else f"{value:.2%}"
