"""Generating a commented codebook that reproduces how a table was read, for the user to edit."""

import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

from clearcbm.data.codebook import Codebook, ConceptSpec, format_toml_key, format_toml_string
from clearcbm.data.column_mapping import ColumnMapping, decode_templates
from clearcbm.data.dataset import Dataset
from clearcbm.data.images.paths import IMAGE_SUFFIXES, VOLUME_SUFFIXES, PathResolver
from clearcbm.data.recoding import Recoding
from clearcbm.data.schema import Concept
from clearcbm.data.tables.ambiguities import to_keyword_arguments
from clearcbm.data.tables.column_inference import OUTCOME_TOPIC, detect_multi_value_findings, infer_topic
from clearcbm.data.tables.columns import RawTable
from clearcbm.data.tables.grid import TableSource
from clearcbm.data.tables.one_hot import MIN_ONE_HOT_ROWS, find_one_hot_runs
from clearcbm.data.tables.reading import (
    TableOptions,
    read_dataset,
    read_raw_table,
    resolve_codebook,
    resolve_image_root,
)
from clearcbm.data.text import to_key

COMMENT_WIDTH = 118
IMAGE_SAMPLE_SIZE = 3  # values per column that are tested for being image paths
MAX_LISTED_CLASSES = 30


def draft_codebook(source: TableSource, options: TableOptions) -> str:
    """Return a codebook in TOML. Each ambiguity is listed in a comment, and resolved with its suggested options."""
    user_codebook = resolve_codebook(options)
    root = resolve_image_root(source, options.get("root")) if options.get("features") is None else None
    inferred_roles = _infer_roles(read_raw_table(source, user_codebook), user_codebook, root)
    options = options | inferred_roles
    unresolved = read_dataset(source, options, require_image_and_label=False)
    options = options | cast(TableOptions, to_keyword_arguments(unresolved.diagnostics.suggested_keywords))
    dataset = read_dataset(source, options, require_image_and_label=False)
    sections = [
        _format_comment("What the table's columns mean. Every key is optional, and a flag overrides its key."),
        _format_ambiguities(
            [*(f"`{role}` is a guess" for role in inferred_roles), *unresolved.diagnostics.ambiguities]
        ),
        _format_roles(dataset, resolve_codebook(options)),
        _format_skipped_columns(dataset),
        _format_labels(user_codebook) if dataset.binary_labels else _format_classes(dataset),
        _format_comment("Only the concepts below are used. Give each an `about`, which is shown to its annotators."),
        *(_format_concept(concept, dataset.column_mapping) for concept in dataset.schema.concepts),
        *(
            _format_candidate_findings(dataset, name)
            for name in unresolved.diagnostics.suggested_keywords.get("ignore", ())
        ),
    ]
    return _join_sections(sections)


def format_codebook(dataset: Dataset) -> str:
    """Return a codebook in TOML that declares the roles, classes and concepts of `dataset`."""
    concepts = (_format_concept(concept, dataset.column_mapping) for concept in dataset.schema.concepts)
    return _join_sections([_format_roles(dataset, Codebook()), _format_classes(dataset), *concepts])


def _join_sections(sections: Iterable[Iterable[str]]) -> str:
    return "\n\n".join(filter(None, map("\n".join, sections))) + "\n"


def _infer_roles(table: RawTable, codebook: Codebook, root: Path | None) -> TableOptions:
    """Infer the image and label columns, where they are not known. `root` is None if features replace the images."""
    roles = TableOptions()
    if root and codebook.image is None and not table.find_column(ColumnMapping.image):
        path_resolver = PathResolver(root)
        for column in table.columns:
            if all(_is_image_path(path_resolver, value) for value in column.values[:IMAGE_SAMPLE_SIZE]):
                roles.setdefault("image", column.name)
    if codebook.label is None and not table.find_column(ColumnMapping.label) and len(table) >= MIN_ONE_HOT_ROWS:
        one_hot_names = max(find_one_hot_runs(table), key=len, default=[])
        if len(one_hot_names) > 2:
            roles["label"] = one_hot_names
    return roles


def _is_image_path(path_resolver: PathResolver, cell: str) -> bool:
    paths = [Path(cell), *path_resolver.find_matches(cell)]
    return any(path.name.lower().endswith((*IMAGE_SUFFIXES, *VOLUME_SUFFIXES)) for path in paths)


def _format_comment(text: str, indent: str = "") -> list[str]:
    """Wrap `text` in comment lines. Control characters are escaped, since TOML forbids them in comments."""
    text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    lines = textwrap.wrap(text, COMMENT_WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return [f"# {line}" for line in lines]


def _format_toml_list(items: Iterable[str]) -> str:
    return f"[{', '.join(map(format_toml_string, items))}]"


def _format_ambiguities(messages: list[str]) -> Iterator[str]:
    if messages:
        yield "# To check. Where a key can resolve one of these, its most likely value is filled in below:"
    for message in messages:
        yield from _format_comment(f"- {message}.", indent="  ")


def _format_templates(text: str) -> str:
    templates = decode_templates(text)
    return _format_toml_list(templates) if len(templates) > 1 else format_toml_string(text)


def _format_roles(dataset: Dataset, codebook: Codebook) -> Iterator[str]:
    mapping = dataset.column_mapping
    if any(dataset.images.names):
        yield f"image = {_format_templates(mapping.image)}"
    else:
        yield '# image = "images/{id}.jpg"  # a column of paths, or a template of columns'
    if mapping.labels:
        yield from [f"label = {_format_toml_list(codebook.label)}"] if codebook.label else []
    elif mapping.one_hot:
        yield f"label = {_format_toml_list(mapping.one_hot)}"
    elif dataset.classes:
        yield f"label = {format_toml_string(dataset.label.name)}"
    else:
        yield '# label = "diagnosis"  # a column, or a list of indicator columns, one per class'
        if outcome_names := [column.name for column in dataset.columns if infer_topic(column) == OUTCOME_TOPIC]:
            yield from _format_comment(f"The label may be one of {_format_toml_list(outcome_names)}.")
    if mapping.task:
        yield f"task = {format_toml_string(mapping.task)}"
    if mapping.order:
        yield f"order = {_format_toml_list(mapping.order)}"
    if dataset.splits is not None:
        yield f"split = {format_toml_string(mapping.split)}"
    if mapping.case:
        yield f"case = {format_toml_string(mapping.case)}"
    if mapping.group:
        yield f"group = {format_toml_string(mapping.group)}"
    else:
        yield '# group = "patient_id"  # if a patient has several images'
    if mapping.region:
        yield f"region = {_format_templates(mapping.region)}"
    yield f"given = {_format_toml_list(mapping.covariates)}  # covariates that the rules may use, such as age"
    yield f"unknown = {_format_toml_list(mapping.unknown)}  # markers of a missing value"
    optional_lists = {
        "ignore": dataset.raw_table.rejoin_names(codebook.ignore or ()),
        "blank_absent": mapping.blank_absent,
        "blank_unknown": mapping.blank_unknown,
        "accept": mapping.accept,
        "unannotated": mapping.unannotated,
        "fill_down": codebook.fill_down,
    }
    yield from (f"{key} = {_format_toml_list(items)}" for key, items in optional_lists.items() if items)


def _format_skipped_columns(dataset: Dataset) -> Iterator[str]:
    """List the skipped columns without their values, which may be patient ids."""
    for name, reason in dataset.diagnostics.skipped_columns.items():
        yield from _format_comment(f"Not a concept: {format_toml_string(name)} {reason}.")


def _format_classes(dataset: Dataset) -> Iterator[str]:
    if dataset.column_mapping.classes:
        yield "[classes]"
        yield from _format_targets(dataset.column_mapping.classes)
        return
    yield "# To rename or merge classes. * is a wildcard, the first match wins, and any other label keeps its name."
    yield "# [classes]"
    for name in dataset.classes[:MAX_LISTED_CLASSES]:
        yield from _format_comment(f"{format_toml_key(name)} = {_format_toml_list([name])}")


def _format_labels(codebook: Codebook) -> Iterator[str]:
    if not codebook.labels:
        yield "# To name a label, or to say which values mean yes. List its name in `label`, or delete `label`."
        yield from ("# [labels.surgery]", '# column = "management"', '# values = { yes = ["surgical"], no = ["*"] }')
    for spec in codebook.labels or ():
        mapping = ColumnMapping(concepts=(spec,))
        yield from _format_concept(Concept(spec.name, description=spec.about), mapping, section="labels")


def _format_concept(concept: Concept, column_mapping: ColumnMapping, section: str = "concepts") -> Iterator[str]:
    spec = column_mapping.find_concept_spec(concept.name) or ConceptSpec(concept.name, concept.name)
    yield f"[{section}.{format_toml_key(concept.name)}]"
    if to_key(spec.column) != to_key(spec.name):
        yield f"column = {format_toml_string(spec.column)}"
    if len(spec.contains) == 1:
        yield f"contains = {format_toml_string(spec.contains[0])}"
    elif spec.contains:
        yield f"contains = {_format_toml_list(spec.contains)}"
    elif concept.range:
        yield f"range = [{concept.range[0]:.15g}, {concept.range[1]:.15g}]"
    elif spec.values.has_patterns:
        yield f"values = {{ {', '.join(_format_targets(spec.values))} }}"
    elif spec.values:
        yield f"values = {_format_toml_list(spec.values.names)}"
    elif concept.is_boolean and column_mapping.get_empty_cell_meaning(concept.name) is None:
        yield 'values = ["no", "yes"]'
    elif len(concept.categories) > 1:
        yield f"values = {_format_toml_list(concept.categories)}"
    if spec.unit:
        yield f"unit = {format_toml_string(spec.unit)}"
    if spec.unknown:
        yield f"unknown = {_format_toml_list(spec.unknown)}"
    if concept.description:
        yield f"about = {format_toml_string(concept.description)}"


def _format_targets(recoding: Recoding) -> list[str]:
    return [f"{format_toml_key(name)} = {_format_toml_list(patterns)}" for name, patterns in recoding.targets]


def _format_candidate_findings(dataset: Dataset, column_name: str) -> Iterator[str]:
    """Yield a commented-out concept for each finding of an ignored multi-value column."""
    column = next((column for column in dataset.columns if to_key(column.name) == to_key(column_name)), None)
    multi_value = column and not infer_topic(column) and detect_multi_value_findings(column.values)
    if not multi_value:
        return
    quoted_name = format_toml_string(column_name)
    yield from _format_comment(f"To use the findings in {quoted_name}, remove it from `ignore`, and uncomment them:")
    # A cell's first finding may have a prefix, as in "not circumscribed - angular&indistinct".
    for finding in sorted({finding.rpartition(" - ")[2] for finding in multi_value.findings}):
        yield from _format_comment(f"[concepts.{format_toml_key(finding)}]")
        yield from _format_comment(f"column = {quoted_name}")
        yield from _format_comment(f"contains = {format_toml_string(finding)}")
