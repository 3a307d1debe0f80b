"""The `fit`, `demo`, `calibrate` and `study` commands. A handler returns the number of unreadable images."""

import os
import shlex
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from clearcbm.api.bottleneck import ConceptBottleneck
from clearcbm.api.tables import resolve_task
from clearcbm.calibration.model import CalibratedModel
from clearcbm.cli.model_commands import load_model, read_model_table
from clearcbm.cli.parser import CALIBRATION_OPTION_NAMES, FIT_OPTION_NAMES, select_arguments
from clearcbm.cli.table_commands import read_training_table
from clearcbm.data.dataset import Dataset
from clearcbm.data.images.bags import ImageBag
from clearcbm.data.images.regions import ImageRegion, Source, get_whole_image
from clearcbm.models.options import FitOptions
from clearcbm.reporting.fixed_views import describe_view_weights
from clearcbm.reporting.formatting import format_level
from clearcbm.reporting.instances import describe_stack_reading
from clearcbm.reporting.referral import describe_referral_rule
from clearcbm.reporting.table_summary import format_column_roles
from clearcbm.reporting.warnings import CROSS_VALIDATION_WARNING, describe_site_correction
from clearcbm.serialization.model_directory import REPORT_FILE, check_destination
from clearcbm.utils.errors import format_count
from clearcbm.utils.progress import log

MAX_LISTED_CLASSES = 15
SMALL_TABLE_ROWS = 1000  # with fewer training and calibration rows, `fit` recommends --folds


def run_fit(arguments: Namespace) -> int:
    model = ConceptBottleneck(**select_arguments(arguments, [*FIT_OPTION_NAMES, "scheduler"]))
    check_destination(arguments.out)
    dataset = read_training_table(arguments)
    if model.options.finetune and int(os.environ.get("RANK", 0)):  # under torchrun, only rank 0 calibrates and saves
        from clearcbm.training.preparation import split_and_finetune

        split_and_finetune(dataset, model.options, arguments.scheduler)
        return 0
    model.fit(dataset, **select_arguments(arguments, ["predictions", "against", "by"])).save(arguments.out)
    calibrated_model = model.calibrated_model
    print(*format_column_roles(replace(dataset, schema=calibrated_model.schema)), sep="\n", end="\n\n")
    print(*_format_fit_summary(calibrated_model), *describe_referral_rule(calibrated_model), sep="\n", end="\n\n")
    if model.evaluation:
        print(model.evaluation.format_summary(MAX_LISTED_CLASSES))
    else:
        print("No row is marked test, so nothing was scored.")
    if getattr(arguments, "predictions", None):
        print(f"\nThe held-out records are in {arguments.predictions}.")
    print(f"\nThe report is {arguments.out / REPORT_FILE}. Next, try:")
    print(*(f"  {command}" for command in _format_next_commands(dataset, arguments)), sep="\n")
    return model.unreadable_count


def run_demo(arguments: Namespace) -> None:
    from clearcbm.data.datasets.synthetic import write_demo

    log.info(f"Drawing synthetic lesion-like images in {arguments.out}. They have no clinical meaning.")
    table_path = write_demo(arguments.out)
    run_fit(Namespace(**vars(arguments) | {"table": table_path, "out": arguments.out / "model"}))
    print(f"\nThe data is synthetic. {table_path} is a template for your own table.")


def run_calibrate(arguments: Namespace) -> int:
    check_destination(arguments.out)
    model = load_model(arguments)
    targets = select_arguments(arguments, CALIBRATION_OPTION_NAMES)
    if arguments.table:
        model = model.calibrate(read_model_table(model, arguments), **targets)
    else:
        model = model.calibrate(features=arguments.features, codebook=arguments.codebook, **targets)
    model.save(arguments.out)
    print(*_format_calibration_summary(model.calibrated_model, has_new_rows=bool(arguments.table)), sep="\n")
    print(f"Next, score it on other rows from the same site:\n  {_format_command('evaluate', arguments.out, 'TABLE')}")
    return model.unreadable_count


def run_study(arguments: Namespace) -> int:
    from clearcbm.experiments.runner import write_study

    options = FitOptions(**select_arguments(arguments, FIT_OPTION_NAMES))
    dataset, options = resolve_task(read_training_table(arguments), options)
    summary, unreadable_count = write_study(arguments.name, dataset, options, arguments.out, arguments.repeats)
    print(summary)
    return unreadable_count


def _format_fit_summary(model: CalibratedModel) -> list[str]:
    decision_rule = model.reference_target.decision_rule
    training_counts = {int(target.class_sizes.sum()) for target in model.targets.values()}
    training_count = max(training_counts)
    calibration_count = len(decision_rule.rows)
    noun = "label" if model.label_names else "class"
    prefix = (
        f"Fitted {format_count(len(model.classes), noun)} and {format_count(len(model.schema), 'concept')} on "
        f"{'up to ' if len(training_counts) > 1 else ''}"
        f"{format_count(training_count, f'labelled {model.row_noun}')}, and calibrated on"
    )
    if decision_rule.cross_validated:
        lines = [f"{prefix} the same {model.row_noun}s in {model.options.folds} folds.", CROSS_VALIDATION_WARNING]
    else:
        lines = [f"{prefix} {calibration_count:,}."]
        is_finetuned = model.backbone is not None and model.backbone.is_finetuned
        if training_count + calibration_count < SMALL_TABLE_ROWS and not is_finetuned:
            lines.append(
                "This table is small: with --folds 5, every row but test would both train and calibrate. "
                "Coverage is then measured, not proved."
            )
    lines += filter(None, [describe_view_weights(model)])
    if model.backbone is not None and (description := describe_stack_reading(model.backbone.preprocessing)):
        lines.append(description)
    if model.backbone is not None and not model.options.image_size:
        lines.append(f"The model reads images at {model.backbone.image_size} pixels; --image-size sets another size.")
    return lines


def _format_calibration_summary(model: CalibratedModel, has_new_rows: bool) -> list[str]:
    rule = model.reference_target.decision_rule
    row_count = format_count(len(rule.rows), model.row_noun)
    rows = row_count if has_new_rows else f"the same {row_count} as before"
    lines = [
        f"Calibrated on {rows} for {format_level(model.options.confidence)} {model.options.coverage} coverage.",
        *describe_referral_rule(model),
    ]
    if rule.cross_validated:
        lines.append(CROSS_VALIDATION_WARNING)
    elif rule.is_balanced and rule.training_scores is None:
        lines.append(f"The floor under each class rests on those {model.row_noun}s alone.")
    if has_new_rows:
        lines.append(describe_site_correction(model))
    return lines


def _format_next_commands(dataset: Dataset, arguments: Namespace) -> list[str]:
    """Return example commands that use the model that `fit` has just saved."""
    commands = [_format_command("rules", arguments.out)]
    if dataset.features is None:
        root_tokens = ["--root", arguments.root] if getattr(arguments, "root", None) else []
        commands.append(
            _format_command("explain", arguments.out, *_build_case_tokens(dataset, arguments.table, root_tokens))
        )
        commands.append(_format_command("review", arguments.out, arguments.table, *root_tokens))
    return commands


def _build_case_tokens(dataset: Dataset, table_path: Path, root_tokens: list[str]) -> list[str | Path]:
    """Return the arguments with which `explain` takes the last case of `dataset`."""
    source = dataset.images.sources[-1]
    if not isinstance(source, ImageBag):
        return [str(dataset.paths[-1]), *_build_region_tokens(source)]
    if source.case_id is not None:
        return [table_path, f"--id={source.case_id}", *root_tokens]
    path_by_slot = dict(zip(source.slots or (), map(get_whole_image, source.sources), strict=True))
    return [str(path_by_slot.get(slot, "")) for slot in range(len(dataset.column_mapping.views))]


def _build_region_tokens(source: Source) -> list[str | Path]:
    if not isinstance(source, ImageRegion) or source.text is None:
        return []
    return ["--region", source.region if isinstance(source.region, Path) else source.text]


def _format_command(*tokens: str | Path) -> str:
    """Quote `tokens` as a `clearcbm` command, with paths under the working directory made relative to it."""
    working_directory = Path.cwd()

    def shorten_path(token: str | Path) -> str:
        is_inside = isinstance(token, Path) and token.is_relative_to(working_directory)
        return str(Path(token).relative_to(working_directory) if is_inside else token)

    return shlex.join(["clearcbm", *map(shorten_path, tokens)])
