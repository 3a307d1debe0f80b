"""The argument parser: every command and its flags. `--help` imports this module, so it must not import NumPy."""

from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Collection
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

from clearcbm import __version__
from clearcbm.data.column_values import COLUMN_VALUE_KEYS
from clearcbm.models.options import OPTION_GROUPS, FitOptions

DATASET_NAMES = ("cub", "derm7pt", "rival10", "fitzpatrick17k", "wbcatt")
STUDY_NAMES = ("heads", "noise", "interventions", "labels", "baselines")
NON_STUDY_OPTION_NAMES = ("head", "residual", "folds", "positive", "sensitivity")
# {keyword of `read_table`: (metavar, help text)}
TABLE_FLAGS = {
    "codebook": ("F.toml", "a file that says what the columns mean; a flag overrides its key"),
    "image": (
        "COLUMN",
        "the column of image paths, or a template such as 'images/{id}.jpg'; A,B for fixed views (default: image)",
    ),
    "label": ("COLUMN", "the column of classes, or A,B,C: one for each class or yes/no label (default: label)"),
    "split": ("COLUMN", "the column of train, val or test (default: split, if there is one)"),
    "group": ("COLUMN", "the column of patients or lesions (default: group, if there is one)"),
    "case": ("COLUMN", "rows with the same value here are the images of one case, which gets one answer"),
    "region": ("COLUMN", 'the column of masks, boxes "left top right bottom" or, in volumes, centres "x y z"'),
    "concepts": ("A,B", "use exactly these columns as concepts"),
    "given": ("A,B", "covariates, such as the patient's age, that the rules may use"),
    "ignore": ("A,B", "leave these columns out"),
    "root": ("DIR", "where image paths start (default: the table's directory)"),
    "features": ("F.npy", "embeddings, one row per table row, in place of images"),
    "unknown": ("A,B", "cell values that mean the same as a blank, such as NA; age=999 is for one column"),
    "blank_absent": ("A,B", "columns in which a blank means absent"),
    "blank_unknown": ("A,B", "columns of ticks in which a blank means unknown"),
    "accept": ("A,B", "columns, or values such as age=99, that are correct as they are and need no question"),
    "unannotated": ("COLUMN=VALUE", "marks the rows whose concept cells are missing, as reading_complete=0 does"),
    "fill_down": ("COLUMN", "the group or case column, if a blank in it means the id above"),
}
DISAMBIGUATION_FLAGS = (*COLUMN_VALUE_KEYS, "blank_unknown", "fill_down")
FIT_OPTION_NAMES = [option.name for option in fields(FitOptions)]
CALIBRATION_OPTION_NAMES = ("confidence", "coverage", "positive", "sensitivity")
TASK_OPTION_NAMES = ("task", "order")  # options of a fit that are also keywords of `read_table`
STACK_OPTION_NAMES = ("window", "crop_mm")
CHECK_OPTION_NAMES = ("confidence", "seed", *STACK_OPTION_NAMES)
RUNTIME_OPTION_NAMES = ("device", "precision")
SET_HELP = "for one image: intervene on a concept, or supply a covariate"


def select_arguments(arguments: Namespace, names: Collection[str]) -> dict[str, Any]:
    """Return the parsed `arguments` that are among `names` and have a value."""
    return {name: value for name, value in vars(arguments).items() if name in names and value is not None}


def get_store_directory(arguments: Namespace) -> Path:
    """Return --store, or its default next to the model of `review` or the table of `annotate`."""
    if not hasattr(arguments, "model"):
        return arguments.store or arguments.table.with_name(f"{arguments.table.stem}-annotations")
    model_directory = arguments.model.resolve()
    return arguments.store or model_directory.with_name(f"{model_directory.name}-review")


class _Subcommands:
    def __init__(self, parser: ArgumentParser) -> None:
        self._subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(self, name: str, module_name: str, help_text: str) -> ArgumentParser:
        """Add the command `name`, whose handler is the function `run_<name>` in `clearcbm.cli.<module_name>`."""
        description = f"{help_text[0].upper()}{help_text[1:]}."
        parser = self._subparsers.add_parser(name, help=help_text, description=description, allow_abbrev=False)
        parser.set_defaults(handler=f"{module_name}.run_{name}")
        return parser

    def add_model_command(self, name: str, module_name: str, help_text: str) -> ArgumentParser:
        """Add a command that loads a model and may run its backbone."""
        parser = self.add_command(name, module_name, help_text)
        parser.add_argument("model", type=Path, metavar="MODEL")
        parser.add_argument("--backbone", metavar="DIR", help="the backbone's directory, if it has moved")
        _add_option_flags(parser, RUNTIME_OPTION_NAMES)
        return parser


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="clearcbm",
        description="Interpretable image classifiers that state their rules and know when they are unsure.",
        epilog="Start with `clearcbm demo`. Exit status: 0 done; 2 refused; 3 done, but some images were unreadable.",
    )
    parser.add_argument("--version", action="version", version=f"clearcbm {__version__}")
    commands = _Subcommands(parser)
    _add_table_commands(commands)
    _add_training_commands(commands)
    _add_model_commands(commands)
    _add_review_command(commands)
    _add_annotate_command(commands)
    _add_study_command(commands)
    return parser


def _add_table_commands(commands: _Subcommands) -> None:
    demo = commands.add_command("demo", "training_commands", "run the whole pipeline on synthetic images")
    demo.add_argument("--out", type=Path, default=Path("clearcbm-demo"), metavar="DIR", help="default: clearcbm-demo")
    _add_option_flags(demo, ["backbone", "image_size", *RUNTIME_OPTION_NAMES])

    importer = commands.add_command("import", "table_commands", "write the table for a public data set")
    importer.add_argument("name", choices=DATASET_NAMES)
    importer.add_argument("directory", type=Path, metavar="DIR")
    importer.add_argument("--out", type=Path, required=True, metavar="TABLE")
    importer.add_argument("--majority", action="store_true", help="class-level concepts; for cub, the usual 112")
    importer.add_argument("--all-concepts", action="store_true", help="keep those that the usual protocol drops")

    check = commands.add_command("check", "table_commands", "show what a table holds and what is wrong with it")
    _add_table_arguments(check)
    check.add_argument("--write-codebook", type=Path, metavar="F.toml", help="draft a codebook for the table, to edit")
    _add_option_flags(check, [*TASK_OPTION_NAMES, *CHECK_OPTION_NAMES])


def _add_training_commands(commands: _Subcommands) -> None:
    fit = commands.add_command(
        "fit", "training_commands", "train, calibrate and evaluate a model, and write its report"
    )
    _add_table_arguments(fit)
    fit.add_argument("--out", type=Path, required=True, metavar="MODEL")
    fit.add_argument(
        "--predictions", type=Path, metavar="F", help="with --folds: the held-out records, as .csv, .jsonl or .parquet"
    )
    _add_evaluation_flags(fit)
    _add_option_flags(fit, FIT_OPTION_NAMES)
    _add_scheduler_flag(fit)

    calibrate = commands.add_model_command(
        "calibrate",
        "training_commands",
        "recalibrate for a new site, or for other calibration targets",
    )
    calibrate.add_argument("table", type=Path, nargs="?", metavar="TABLE", help="without one, the model's own rows")
    calibrate.add_argument("--out", type=Path, required=True, metavar="MODEL2")
    _add_table_flags(calibrate, TABLE_FLAGS)
    _add_option_flags(calibrate, [*CALIBRATION_OPTION_NAMES, "skip_unreadable"], show_defaults=False)


def _add_model_commands(commands: _Subcommands) -> None:
    evaluate = commands.add_model_command("evaluate", "model_commands", "score a model on held-out rows")
    _add_table_arguments(evaluate)
    _add_option_flags(evaluate, ["skip_unreadable"])
    _add_evaluation_flags(evaluate)
    evaluate.add_argument(
        "--out", type=Path, metavar="F.html", help="also write a report, with its tables and plots beside it"
    )

    predict = commands.add_model_command("predict", "model_commands", "classify images, directories or tables")
    predict.add_argument("inputs", nargs="*", metavar="INPUT")
    predict.add_argument("--out", type=Path, metavar="F", help=".jsonl, .csv or .parquet (default: standard output)")
    _add_table_flags(predict, ["codebook", "image", "case", "root", "features", "fill_down", *COLUMN_VALUE_KEYS])
    predict.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=SET_HELP)
    _add_region_flag(predict)
    predict.add_argument("--keep", metavar="A,B", help="columns of the table to copy to the output")
    predict.add_argument("--skip-unreadable", action="store_true", help="predict a case without its unreadable images")
    _add_scheduler_flag(predict)
    for parser in (evaluate, predict):
        parser.add_argument(
            "--readings", action="store_true", help="take filled concept cells as a clinician's interventions"
        )

    rules = commands.add_command("rules", "model_commands", "print each class's rule")
    rules.add_argument("model", type=Path, metavar="MODEL")
    rules.add_argument("--all", action="store_true", help="every line, not only the heaviest")
    rules.add_argument(
        "--checklist", type=Path, metavar="F.toml", help="write a checklist head's file, to edit and fit"
    )

    explain = commands.add_model_command("explain", "model_commands", "explain one case")
    explain.add_argument("sources", nargs="*", metavar="IMAGE", help="or several images of one case, or a table")
    explain.add_argument("--id", metavar="ID", help="which case of the table, by its value in the case column")
    _add_table_flags(explain, ["root"])
    explain.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=SET_HELP)
    _add_region_flag(explain, accepts_tables=False)
    explain.add_argument("--why-not", metavar="CLASS", help="show the fewest edits that reach this class")
    explain.add_argument("--out", type=Path, metavar="F", help="draw it, as .png, .svg or .html")
    explain.add_argument("--heat", action="append", default=[], metavar="SCORE", help="draw this score's heat map")
    explain.add_argument("--features", metavar="F.npy", help="embeddings in place of the image")
    explain.add_argument("--row", type=int, metavar="N", help="which row of the features, from 0")

    suggest = commands.add_model_command(
        "suggest", "model_commands", "pick rows to annotate, and annotations and labels to recheck"
    )
    _add_table_arguments(suggest)
    _add_option_flags(suggest, ["skip_unreadable"])
    suggest.add_argument("--count", type=_parse_positive_integer, default=20, metavar="N", help="of each (default: 20)")

    discover = commands.add_model_command(
        "discover", "model_commands", "show training images that the concepts fail to tell apart, and how they differ"
    )
    _add_table_arguments(discover)
    discover.add_argument("--out", type=Path, required=True, metavar="F.html", help="the page; it holds patient images")
    _add_option_flags(discover, ["skip_unreadable"])

    export = commands.add_model_command("export", "model_commands", "write the model as one ONNX file")
    export.add_argument("--out", type=Path, required=True, metavar="F.onnx")

    for parser in (evaluate, rules, explain, suggest):
        parser.add_argument("--json", action="store_true", help="print JSON")


def _add_review_command(commands: _Subcommands) -> None:
    review = commands.add_model_command("review", "server_commands", "serve the review page and the HTTP API")
    review.add_argument("inputs", nargs="*", metavar="INPUT")
    _add_server_flags(review, "MODEL-review")
    review.add_argument("--blind", action="store_true", help="start with the model hidden until a case is decided")
    review.add_argument("--merge", type=Path, metavar="TABLE", help="a table, such as the training one, to export into")
    review.add_argument("--merge-root", metavar="DIR", help="where that table's paths start (default: its directory)")
    _add_table_flags(review, ["codebook", "image", "case", "root", "features"])
    _add_region_flag(review)


def _add_annotate_command(commands: _Subcommands) -> None:
    annotate = commands.add_command(
        "annotate", "server_commands", "annotate a table's images with a codebook's concepts"
    )
    annotate.add_argument("table", type=Path, metavar="TABLE")
    annotate.add_argument("--codebook", required=True, metavar="F.toml", help="the concepts, and what the columns mean")
    annotate.add_argument("--concepts", metavar="A,B", help="ask only for these; the export still has every concept")
    _add_server_flags(annotate, "TABLE-annotations")
    _add_table_flags(annotate, ["image", "label", "split", "group", "case", "region", "root", *DISAMBIGUATION_FLAGS])
    encoder_names = ["backbone", "image_size", "skip_unreadable", *STACK_OPTION_NAMES, *RUNTIME_OPTION_NAMES]
    _add_option_flags(annotate, [*TASK_OPTION_NAMES, "seed", *encoder_names])


def _add_server_flags(parser: ArgumentParser, default_store: str) -> None:
    parser.add_argument("--port", type=int, default=8470, metavar="N", help="default: 8470; 0 picks a free one")
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs a token")
    parser.add_argument("--token", help="that every request must carry; CLEARCBM_TOKEN keeps it out of process lists")
    parser.add_argument(
        "--store", type=Path, metavar="DIR", help=f"the directory of saved work (default: {default_store})"
    )
    parser.add_argument("--export", type=Path, metavar="F.csv", help="write the work as a table for fit, and exit")


def _add_study_command(commands: _Subcommands) -> None:
    study = commands.add_command("study", "training_commands", "run one of the papers' experiments")
    study.add_argument("name", choices=STUDY_NAMES)
    _add_table_arguments(study)
    study.add_argument("--out", type=Path, required=True, metavar="DIR")
    study.add_argument("--repeats", type=_parse_positive_integer, metavar="N", help="default: 100 for noise, else 5")
    _add_option_flags(study, [name for name in FIT_OPTION_NAMES if name not in NON_STUDY_OPTION_NAMES])


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


class _JoinValues(Action):
    """Join the values of a repeated flag, so that several suggested flags can be appended to a command."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, values: Any, option_string: Any = None) -> None:
        previous = getattr(namespace, self.dest)
        setattr(namespace, self.dest, f"{previous},{values}" if previous else values)


def _add_table_flags(parser: ArgumentParser, names: Collection[str]) -> None:
    group = parser.add_argument_group("table")
    for name in names:
        group.add_argument(
            f"--{name.replace('_', '-')}",
            action=_JoinValues if name in COLUMN_VALUE_KEYS else "store",
            metavar=TABLE_FLAGS[name][0],
            help=TABLE_FLAGS[name][1],
        )


def _add_table_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("table", type=Path, metavar="TABLE")
    _add_table_flags(parser, TABLE_FLAGS)


def _add_region_flag(parser: ArgumentParser, accepts_tables: bool = True) -> None:
    help_text = 'the image\'s mask, its box "left top right bottom" in pixels, or a volume\'s centre "x y z" in voxels'
    parser.add_argument(
        "--region", help=f"{help_text}; with a table, its column of them" if accepts_tables else help_text
    )


def _add_evaluation_flags(parser: ArgumentParser) -> None:
    help_text = (
        "compare with another model, a column of classes, or a column of scores; COLUMN:CLASS gives a score's direction"
    )
    parser.add_argument(
        "--by", metavar="A,B", help="report the metrics for the subgroups of each of these columns, such as site"
    )
    parser.add_argument("--against", metavar="COLUMN|MODEL", help=help_text)


def _add_scheduler_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help="a Dask scheduler whose workers read the images")


def _add_option_flags(parser: ArgumentParser, names: Collection[str], show_defaults: bool = True) -> None:
    """Add a flag for each of the `FitOptions` fields in `names`, under the heading of its group."""
    groups = {group.title: group for group in parser._action_groups}
    for option in sorted(fields(FitOptions), key=lambda option: OPTION_GROUPS.index(option.metadata["group"])):
        if option.name not in names:
            continue
        title = option.metadata["group"]
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        help_text = option.metadata["help"]
        if show_defaults and option.default is not None and option.metadata["kind"] is not bool:
            help_text += f" (default: {option.default})"
        flag = f"--{option.name.replace('_', '-')}"
        groups[title].add_argument(flag, default=SUPPRESS, help=help_text, **_get_argument_settings(option))


def _get_argument_settings(option: Field[object]) -> dict[str, Any]:
    kind = option.metadata["kind"]
    if kind is bool:
        return {"action": BooleanOptionalAction if option.default else "store_true"}
    if "choices" in option.metadata:
        return {"choices": option.metadata["choices"]}
    return {"type": kind, "metavar": {int: "N", float: "X", str: "NAME"}[kind]}
