"""The commands that use a saved model. A handler returns the number of unreadable images, or None."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, cast

from clearcbm.api.bottleneck import ConceptBottleneck, load
from clearcbm.api.case import Case
from clearcbm.cli.parser import RUNTIME_OPTION_NAMES, TABLE_FLAGS, select_arguments
from clearcbm.data.column_values import COLUMN_VALUE_KEYS
from clearcbm.data.features import open_features
from clearcbm.data.text import escape_surrogates, to_key
from clearcbm.reporting.model.rules import DEFAULT_MAX_LINES
from clearcbm.utils.errors import InputError, format_count, format_list
from clearcbm.utils.files import require_suffix
from clearcbm.utils.progress import log, track_progress

if TYPE_CHECKING:
    from clearcbm.data.dataset import Dataset

MAX_LOGGED_ERRORS = 10
PREDICT_KEYWORDS = ("features", "root", "image", "case", "region", "scheduler", "readings", "codebook", "keep")
SUGGESTION_FIELDS = ("annotate", "recheck", "not_checked", "recheck_labels", "labels_questioned", "classes_not_checked")


def load_model(arguments: Namespace) -> ConceptBottleneck:
    return load(arguments.model, **select_arguments(arguments, [*RUNTIME_OPTION_NAMES, "backbone", "skip_unreadable"]))


def read_model_table(model: ConceptBottleneck, arguments: Namespace) -> "Dataset":
    return model.read(arguments.table, **select_arguments(arguments, TABLE_FLAGS))


def run_rules(arguments: Namespace) -> None:
    rules = load_model(arguments).rules(None if arguments.all else DEFAULT_MAX_LINES, arguments.checklist)
    _print_result(arguments, rules, {label: rule.to_dict() for label, rule in rules.items()})
    if arguments.checklist:
        log.info(f"Wrote {arguments.checklist}. Edit it, then pass it to `fit` with --checklist.")


def run_evaluate(arguments: Namespace) -> int:
    if arguments.out:
        require_suffix(arguments.out, [".html"])
    model = load_model(arguments)
    dataset = read_model_table(model, arguments)
    evaluation = model.evaluate(dataset, by=arguments.by, readings=arguments.readings, against=arguments.against)
    if arguments.out:
        model.report(arguments.out, evaluation)
    _print_result(arguments, evaluation, evaluation)
    return model.unreadable_count


def run_predict(arguments: Namespace) -> int:
    from clearcbm.serialization.records import write_json_lines, write_records

    model = load_model(arguments)
    keywords = select_arguments(arguments, PREDICT_KEYWORDS)
    if table_options := select_arguments(arguments, [*COLUMN_VALUE_KEYS, "fill_down"]):
        from clearcbm.data.tables.reading import TableOptions, resolve_codebook

        keywords["codebook"] = resolve_codebook(cast(TableOptions, table_options | {"codebook": arguments.codebook}))
    cases = model.stream(arguments.inputs or None, given=_parse_assignments(model, arguments), **keywords)
    monitor = _PredictionMonitor(model)
    cases = monitor.observe_cases(cases)
    if arguments.out:
        has_interventions = arguments.readings or bool(arguments.set)
        tracked_cases = track_progress(cases, "Predicting")
        write_records(arguments.out, model.calibrated_model, tracked_cases, has_interventions=has_interventions)
    else:
        write_json_lines(sys.stdout.buffer, cases if sys.stdout.isatty() else track_progress(cases, "Predicting"))
    monitor.log_totals()
    return monitor.unreadable_count + monitor.skipped_count


def run_explain(arguments: Namespace) -> None:
    from clearcbm.api.case_report import CaseReport

    model = load_model(arguments)
    case = _predict_single_case(model, arguments).correct(_parse_assignments(model, arguments))
    report = CaseReport(case, arguments.why_not, arguments.heat)
    if arguments.out:
        report.write(arguments.out)
    _print_result(arguments, report, report.to_dict())


def run_suggest(arguments: Namespace) -> int:
    model = load_model(arguments)
    suggestions = model.suggest(read_model_table(model, arguments), count=arguments.count)
    record = {name: getattr(suggestions, name) for name in SUGGESTION_FIELDS}
    if suggestions.about:
        record["about"] = suggestions.about
    _print_result(arguments, suggestions, record)
    return suggestions.unreadable_count


def run_discover(arguments: Namespace) -> int:
    model = load_model(arguments)
    print(model.discover(read_model_table(model, arguments), arguments.out))
    print(f"\nThe page is {arguments.out}.")
    return model.unreadable_count


def run_export(arguments: Namespace) -> None:
    load_model(arguments).export(arguments.out)
    print(f"Wrote {arguments.out}.")


class _PredictionMonitor:
    """Counts the streamed cases that are unreadable or have no covariate values, and logs warnings about them."""

    def __init__(self, model: ConceptBottleneck) -> None:
        self.covariate_names = [covariate.name for covariate in model.calibrated_model.covariate_indicators.covariates]
        self.row_noun = model.calibrated_model.row_noun
        self.unreadable_count = 0
        self.skipped_count = 0
        self.no_covariates_count = 0

    def observe_cases(self, cases: Iterable[Case]) -> Iterator[Case]:
        """Yield `cases` unchanged, and log the errors of the first MAX_LOGGED_ERRORS unreadable ones."""
        for case in cases:
            self.skipped_count += len(case.skipped_indices)
            if case.error:
                self.unreadable_count += 1
                if self.unreadable_count <= MAX_LOGGED_ERRORS:
                    name = case.image if case.case is None else f"case {case.case}"
                    log.warning(f"{name}: {case.error}" if name else case.error)
            elif self.covariate_names and all(value is None for value in case.given.values()):
                self.no_covariates_count += 1
            yield case

    def log_totals(self) -> None:
        if self.unreadable_count:
            image_count = format_count(self.unreadable_count, self.row_noun)
            log.warning(f"{image_count} could not be read. Each has a record with the reason in `error`.")
        if self.no_covariates_count:
            log.warning(
                f"Nothing was given for {format_count(self.no_covariates_count, self.row_noun)}, so the training mean "
                f"was used for {format_list(self.covariate_names)}. Supply the values in a table, or with --set for "
                f"one {self.row_noun}."
            )


def _print_result(arguments: Namespace, printable: object, json_value: object) -> None:
    print(json.dumps(json_value, indent=1) if arguments.json else printable)


def _parse_assignments(model: ConceptBottleneck, arguments: Namespace) -> dict[str, str]:
    """Parse the --set flags into {concept or covariate: value}."""
    names = list(model.calibrated_model.schema.names)
    for covariate in model.calibrated_model.covariate_indicators.covariates:
        names += [covariate.name, covariate.column]
    return dict(_split_assignment(text, names) for text in arguments.set)


def _split_assignment(text: str, names: list[str]) -> tuple[str, str]:
    """Split `NAME=VALUE` after the longest of `names`, since either side may itself contain an equals sign."""
    candidates = [(text[:index], text[index + 1 :]) for index, character in enumerate(text) if character == "="]
    if not candidates:
        raise InputError(f"--set {text!r} has no value: write it as concept=value, such as {names[0]}=...")
    keys = set(map(to_key, names))
    return next(((name, value) for name, value in reversed(candidates) if to_key(name) in keys), candidates[0])


def _predict_single_case(model: ConceptBottleneck, arguments: Namespace) -> Case:
    """Predict the IMAGE argument, the case of several images or of a table, or one row of --features."""
    from clearcbm.data.inputs import is_table

    sources = arguments.sources
    mapping = model.calibrated_model.column_mapping
    takes_bags = mapping.has_bags and (sources or arguments.features) and arguments.row is None
    if takes_bags or len(sources) > 1 or any(map(is_table, sources)) or arguments.id is not None:
        images = [source or None for source in sources] or None  # an empty argument is a missing view
        return model.predict_case(images, arguments.features, None, arguments.region, arguments.id, arguments.root)
    name = next(iter(sources), None)
    if arguments.features is None:
        if name is None or (os.path.isdir(name) and not model.calibrated_model.volume_settings):
            raise InputError("IMAGE is missing or is a directory: pass one image file, or --features and --row")
        source = name
        if arguments.region is not None:
            from clearcbm.data.images.regions import ImageRegion, to_region

            source = ImageRegion(name, to_region(arguments.region))
        return next(model.from_images([(escape_surrogates(name), source)]))
    features = open_features(arguments.features, validate_values=False)
    row = 0 if arguments.row is None and len(features) == 1 else arguments.row
    if row is None or not 0 <= row < len(features):
        raise InputError(f"{arguments.features} has {len(features):,} rows: choose one with --row, counting from 0")
    return model.predict([name or f"row {row}"], features[row : row + 1], region=arguments.region)[0]
