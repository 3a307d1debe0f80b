"""The entry point of the `clearcbm` command. A command's module is imported only when that command runs."""

import io
import logging
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from clearcbm.cli.parser import build_parser, get_store_directory
from clearcbm.utils.errors import InputError, use_flag_syntax
from clearcbm.utils.progress import log

EXIT_SUCCESS = 0
EXIT_INPUT_ERROR = 2
EXIT_UNREADABLE_IMAGES = 3
EXIT_INTERRUPTED = 130

INPUT_FILE_ARGUMENTS = ("table", "source", "features", "reference", "merge", "codebook", "checklist")


def run_console_script() -> None:
    """Configure the process's standard streams and warnings, run `main`, and exit with its status."""
    log.propagate = False  # otherwise a library that configures the root logger would duplicate every record
    # Pillow warns at a lower pixel count than the decoder's own limit.
    warnings.filterwarnings("ignore", message=r"Image size \(\d+ pixels\) exceeds")
    for stream_name in ("stdout", "stderr"):
        if getattr(sys, stream_name) is None:  # closed by the parent process
            setattr(sys, stream_name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main())


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    arguments = build_parser().parse_args(argv, Namespace(argv=argv))
    try:
        with _log_to_stderr(), use_flag_syntax():
            unreadable_count = _dispatch_command(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the consumer, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_SUCCESS
    except (InputError, OSError) as error:
        print(f"clearcbm: {error}", file=sys.stderr)
        return EXIT_INPUT_ERROR
    except KeyboardInterrupt:
        print("clearcbm: stopped. Run the same command again to resume.", file=sys.stderr)
        return EXIT_INTERRUPTED
    return EXIT_UNREADABLE_IMAGES if unreadable_count else EXIT_SUCCESS


def _dispatch_command(arguments: Namespace) -> int | None:
    """Call the command's handler, which returns the number of unreadable images or None."""
    module_name, function_name = arguments.handler.split(".")
    if getattr(arguments, "out", None) or getattr(arguments, "export", None):
        _validate_output_paths(arguments)
    elif sys.__stdout__ is None and module_name != "server_commands":
        raise InputError("standard output is closed, so the result would be lost: redirect it to a file")
    return getattr(import_module(f"clearcbm.cli.{module_name}"), function_name)(arguments)


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    handler = logging.StreamHandler()
    previous_level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)


def _validate_output_paths(arguments: Namespace) -> None:
    """Raise `InputError` if an output would overwrite an input, or put image names in a model directory."""
    _check_not_input(getattr(arguments, "export", None) or arguments.out, arguments)
    if getattr(arguments, "predictions", None):
        _check_not_input(arguments.predictions, arguments)
        if arguments.predictions.resolve().is_relative_to(arguments.out.resolve()):
            raise InputError(
                f"--predictions {arguments.predictions} would store image names in the shareable model directory: "
                "choose a path outside --out"
            )


def _check_not_input(output_path: Path, arguments: Namespace) -> None:
    """Raise `InputError` if `output_path` is an input of the command, or a file of its model or its review store."""
    if not output_path.exists():
        return
    from clearcbm.serialization.model_directory import list_model_files
    from clearcbm.utils.files import check_output_is_not_input

    input_paths = [getattr(arguments, name, None) for name in INPUT_FILE_ARGUMENTS] + getattr(arguments, "inputs", [])
    if hasattr(arguments, "model"):
        input_paths += [arguments.model, *list_model_files(arguments.model)]
    if getattr(arguments, "against", None):
        input_paths += list_model_files(Path(arguments.against))
    if hasattr(arguments, "store"):
        input_paths += get_store_directory(arguments).rglob("*")
    for path in [output_path, *list_model_files(output_path)] if output_path.is_dir() else [output_path]:
        check_output_is_not_input(path, input_paths)
