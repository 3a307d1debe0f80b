"""The `check` and `import` commands, and the reading of a training table from the parsed arguments."""

import shlex
from argparse import Namespace
from typing import cast

from clearcbm.api.tables import validate_dataset
from clearcbm.cli.parser import CHECK_OPTION_NAMES, TABLE_FLAGS, TASK_OPTION_NAMES, select_arguments
from clearcbm.data.dataset import Dataset
from clearcbm.data.datasets import import_dataset
from clearcbm.data.tables.ambiguities import to_keyword_arguments
from clearcbm.data.tables.codebook_draft import draft_codebook
from clearcbm.data.tables.reading import TableOptions, read_table
from clearcbm.data.validation import check_cells
from clearcbm.models.options import FitOptions
from clearcbm.reporting.table_summary import format_table_summary
from clearcbm.utils.errors import InputError, format_count, format_option
from clearcbm.utils.files import require_suffix, write_text


def run_import(arguments: Namespace) -> None:
    row_count, concept_count = import_dataset(
        arguments.name, arguments.directory, arguments.out, arguments.majority, arguments.all_concepts
    )
    print(f"Wrote {format_count(row_count, 'row')} with {format_count(concept_count, 'concept')} to {arguments.out}.")


def run_check(arguments: Namespace) -> None:
    options = FitOptions(**select_arguments(arguments, CHECK_OPTION_NAMES))
    if arguments.write_codebook:
        _write_codebook(arguments)
    dataset = _read_table_leniently(arguments).pool_readers()
    plan, report = validate_dataset(dataset, options)
    print(*format_table_summary(dataset, plan), sep="\n")
    _print_list("Worth a look", report.warnings)
    _print_list("To fix before fitting", report.errors)
    if dataset.diagnostics.suggested_keywords:
        print(f"\n{_format_suggested_command(dataset, arguments)}")
    if report.errors:
        first_error = report.errors[0].replace(":\n ", ":").splitlines()[0]  # with the first item, if it heads a list
        problem_count = format_count(len(report.errors), "problem")
        raise InputError(f"{dataset.name} has {problem_count} to fix. The first: {first_error}")
    print("\nThe table is ready to fit.")


def read_training_table(arguments: Namespace) -> Dataset:
    """Read the table, or raise `InputError` with all its ambiguities and a command that resolves them."""
    dataset = _read_table_leniently(arguments)
    if dataset.diagnostics.suggested_keywords:
        items = [f"- {error}" for error in check_cells(dataset.pool_readers()).errors]
        heading = f"{dataset.name} has {format_count(len(items), 'problem')} to resolve before fitting:"
        raise InputError("\n".join([heading, *items, "", _format_suggested_command(dataset, arguments)]))
    return dataset


def select_table_options(arguments: Namespace) -> TableOptions:
    """Return the keywords of `read_table` among the parsed `arguments`."""
    return cast(TableOptions, select_arguments(arguments, [*TABLE_FLAGS, *TASK_OPTION_NAMES]))


def _read_table_leniently(arguments: Namespace) -> Dataset:
    return read_table(arguments.table, strict=False, **select_table_options(arguments))


def _format_suggested_command(dataset: Dataset, arguments: Namespace) -> str:
    """Format the current command line, with the table's suggested flags replacing any flags of the same names."""
    keywords = dataset.diagnostics.suggested_keywords
    replaced_flags = set(map(format_option, [*keywords, "write_codebook"]))
    kept_tokens = []
    tokens = iter(arguments.argv)
    for token in tokens:
        if token in replaced_flags:
            next(tokens)  # the flag's value
        elif token.partition("=")[0] not in replaced_flags:
            kept_tokens.append(token)
    suggested_flags = [format_option(keyword, value) for keyword, value in to_keyword_arguments(keywords).items()]
    command = " ".join([shlex.join(["clearcbm", *kept_tokens]), *suggested_flags])
    return (
        "This command gives the likeliest answer wherever a flag can. Change any that is wrong, or put the answers in "
        f"a codebook, which `check` drafts with --write-codebook:\n  {command}"
    )


def _write_codebook(arguments: Namespace) -> None:
    path = arguments.write_codebook
    require_suffix(path, [".toml"])
    text = draft_codebook(arguments.table, select_table_options(arguments))
    if path.is_file() and path.read_bytes() != text.encode():
        raise InputError(f"{path} exists and may contain manual edits: choose another path, or delete it")
    write_text(path, text)
    print(f"Wrote {path}. Edit it, then pass it to `check` and `fit` with --codebook.\n", flush=True)


def _print_list(title: str, items: list[str]) -> None:
    if items:
        print(f"\n{title}:", *(f"- {item}" for item in items), sep="\n")
