"""The `review` and `annotate` commands. With --export they run no model, and work even if the store's disk is full."""

import os
from argparse import Namespace
from pathlib import Path

from clearcbm.cli.model_commands import load_model
from clearcbm.cli.parser import FIT_OPTION_NAMES, get_store_directory, select_arguments
from clearcbm.cli.table_commands import select_table_options
from clearcbm.models.options import FitOptions
from clearcbm.server.active_learning import ActiveLearningScheduler
from clearcbm.server.annotation import AnnotationInputs, AnnotationService
from clearcbm.server.app import bind_socket, create_app, run_server
from clearcbm.server.event_store import DATABASE_FILENAME
from clearcbm.server.export import Export
from clearcbm.server.field_schema import FieldSchema
from clearcbm.server.inputs import ReviewInputs
from clearcbm.server.queue import ReviewQueue
from clearcbm.server.service import ReviewService
from clearcbm.utils.errors import InputError
from clearcbm.utils.files import require_suffix
from clearcbm.utils.progress import log


def run_review(arguments: Namespace) -> None:
    model = load_model(arguments)
    store_directory = get_store_directory(arguments)
    input_options = select_arguments(
        arguments, ["features", "root", "image", "case", "region", "merge", "merge_root", "codebook"]
    )
    if arguments.export:
        _validate_export(arguments.export, store_directory)
        inputs = ReviewInputs(arguments.inputs, **input_options)
        service = ReviewService(
            FieldSchema.from_model(model.calibrated_model), inputs, store_directory, export_only=True
        )
        _write_export(service, arguments.export)
        return
    token = _get_token(arguments)
    with bind_socket(arguments.host, arguments.port, token) as socket:
        queue = ReviewQueue(model, arguments.inputs, store_directory, **input_options)
        run_server(create_app(queue, token, arguments.blind), queue, socket, token)


def run_annotate(arguments: Namespace) -> None:
    options = FitOptions(**select_arguments(arguments, FIT_OPTION_NAMES))
    inputs = AnnotationInputs(arguments.table, select_table_options(arguments))
    store_directory = get_store_directory(arguments)
    if arguments.export:
        _validate_export(arguments.export, store_directory)
        _write_export(AnnotationService(inputs, store_directory, options.seed, export_only=True), arguments.export)
        return
    token = _get_token(arguments)
    with bind_socket(arguments.host, arguments.port, token) as socket:
        service = AnnotationService(inputs, store_directory, options.seed)
        for warning in service.get_invalid_value_warnings():
            log.warning(warning)
        scheduler = ActiveLearningScheduler(service, options)
        scheduler.start_refit_thread()
        run_server(create_app(service, token, scheduler=scheduler), service, socket, token)


def _get_token(arguments: Namespace) -> str | None:
    return arguments.token or os.environ.get("CLEARCBM_TOKEN") or None


def _validate_export(output_path: Path, store_directory: Path) -> None:
    require_suffix(output_path, [".csv"])
    if not (store_directory / DATABASE_FILENAME).is_file():
        raise InputError(
            f"{store_directory} has no {DATABASE_FILENAME}, so it has no events to export: "
            "pass the review's directory as --store"
        )


def _write_export(service: ReviewService, output_path: Path) -> None:
    export = Export(service)
    export.write_file(output_path)
    log.info(f"Wrote {output_path}: {export.summary}")
    for warning in export.warnings:
        log.warning(warning)
