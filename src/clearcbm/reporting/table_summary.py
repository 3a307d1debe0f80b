"""The text summary of a parsed table: column roles, and the distributions of classes, concepts and covariates."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clearcbm.data.column_mapping import decode_templates
from clearcbm.data.dataset import Dataset
from clearcbm.data.numeric_values import find_common_unit, parse_numbers
from clearcbm.data.recoding import classify_mention
from clearcbm.data.schema import MISSING, NO, YES
from clearcbm.data.split_plan import SplitPlan
from clearcbm.data.splits import SPLIT_NAMES
from clearcbm.data.tables.templates import list_template_columns
from clearcbm.data.text import to_key
from clearcbm.utils.arrays import FloatArray, IntArray
from clearcbm.utils.errors import format_count, format_list

MAX_LISTED_COLUMNS = 40


def format_table_summary(dataset: Dataset, plan: SplitPlan) -> list[str]:
    """Return the lines of the summary of the pooled `dataset`, with the class counts of each split of `plan`."""
    is_case = ~dataset.is_repeat
    unlabeled_count = ((dataset.labels == MISSING) & is_case).sum()
    case_phrase = f" for {format_count(int(is_case.sum()), 'case')}" if dataset.pooling else ""
    size_phrase = f"{format_count(len(dataset), 'row')}{case_phrase}"
    if dataset.column_mapping.case:
        size_phrase = format_count(len(dataset), "case")
    group_phrase = f" in {format_count(len(dataset.groups.values), 'group')}" if dataset.groups else ""
    names = [
        "Concepts",
        *([label.name for label in dataset.binary_labels] or dataset.classes),
        *dataset.schema.names,
        *dataset.column_mapping.covariates,
    ]
    name_width = max(map(len, names))
    return [
        f"{size_phrase}{group_phrase}, {unlabeled_count:,} of them unlabelled.",
        "",
        *format_column_roles(dataset),
        "",
        *(_format_label_counts if dataset.binary_labels else _format_class_counts)(dataset, plan, name_width),
        "",
        *_format_concepts(dataset, name_width),
        *_format_covariates(dataset, name_width),
    ]


def format_column_roles(dataset: Dataset) -> list[str]:
    """Return one line for each role, listing the columns that have it."""
    mapping = dataset.column_mapping
    used_columns = [
        *list_template_columns(mapping.region or ""),
        *list_template_columns(mapping.image),
        *mapping.covariates,
        *dataset.schema.names,
        *(spec.column for spec in mapping.concepts),
    ]
    used_keys = set(map(to_key, used_columns))
    noun = "case" if dataset.images.has_bags else "image"
    columns_by_role = {
        "Image": [mapping.image] if dataset.features is None and not mapping.views else [],
        "Views": _format_view_counts(dataset),
        "Case": [_describe_case_sizes(dataset)] if mapping.case else [],
        "Label": mapping.label_columns,
        "Split": [] if dataset.splits is None else [mapping.split],
        "Group": [dataset.groups.name if dataset.groups else f"none, so each {noun} counts as a new patient"],
        "Region": decode_templates(mapping.region) if mapping.region else [],
        "Given": mapping.covariates,
        "Concepts": [concept.name + (" (graded)" if concept.range else "") for concept in dataset.schema.concepts],
        "Not used": [column.name for column in dataset.columns if to_key(column.name) not in used_keys],
    }
    return [
        f"{role + ':':10}{format_list(names, MAX_LISTED_COLUMNS)}" for role, names in columns_by_role.items() if names
    ]


def _describe_case_sizes(dataset: Dataset) -> str:
    counts = np.bincount(dataset.images.select_sources(np.arange(len(dataset))).row_positions)
    return (
        f"{dataset.column_mapping.case} ({format_count(int(counts.sum()), 'image')}: {counts.min()} to {counts.max()} "
        f"for each case, median {np.median(counts):g})"
    )


def _format_view_counts(dataset: Dataset) -> list[str]:
    """Format each fixed view's name, with the number of cases that lack it."""
    views = dataset.column_mapping.views
    selection = dataset.images.select_sources(np.arange(len(dataset)))
    missing_counts = [
        len(dataset) - len(set(selection.row_positions[selection.slots == slot])) for slot in range(len(views))
    ]
    pairs = zip(views, missing_counts, strict=True)
    return [f"{name} (missing in {format_count(count, 'case')})" if count else name for name, count in pairs]


def _format_class_counts(dataset: Dataset, plan: SplitPlan, name_width: int) -> list[str]:
    lines = [f"{'Classes':{name_width + 2}}" + "".join(f"{split_name:>8}" for split_name in SPLIT_NAMES)]
    for class_index, class_name in enumerate(dataset.classes):
        splits = plan.splits[dataset.labels == class_index]
        row_counts = [(splits == split).sum() for split in range(len(SPLIT_NAMES))]
        lines.append(f"  {class_name:{name_width}}" + "".join(f"{row_count:8,}" for row_count in row_counts))
    return lines


def _format_label_counts(dataset: Dataset, plan: SplitPlan, name_width: int) -> list[str]:
    """Count each label's yes, no and unknown cases, and its yes cases in each split."""
    titles = ["yes", "no", "unknown", *(f"yes in {split_name}" for split_name in SPLIT_NAMES)]
    lines = [f"{'Labels':{name_width + 2}}" + "".join(f"{title:>{max(len(title) + 2, 8)}}" for title in titles)]
    for label in dataset.binary_labels:
        counts = [(label.codes[~dataset.is_repeat] == code).sum() for code in (YES, NO, MISSING)]
        counts += [(plan.splits[label.codes == YES] == split).sum() for split in range(len(SPLIT_NAMES))]
        cells = (f"{count:{max(len(title) + 2, 8)},}" for title, count in zip(titles, counts, strict=True))
        lines.append(f"  {label.name:{name_width}}{''.join(cells)}")
    return lines


def _format_concepts(dataset: Dataset, name_width: int) -> list[str]:
    lines = [f"{'Concepts':{name_width + 2}}   blank  values"]
    is_case = ~dataset.is_repeat
    for index, concept in enumerate(dataset.schema.concepts):
        codes = dataset.codes[is_case, index]
        is_missing = codes == MISSING
        if concept.range:
            low, high = concept.range
            scores = dataset.annotations[is_case, dataset.schema.score_offsets[index]][~is_missing]
            distribution = f"graded from {low:g} to {high:g}"
            if scores.size:
                distribution += f": {_format_numeric_range(low + (high - low) * scores)}"
        else:
            value_counts = np.bincount(codes[~is_missing], minlength=len(concept.values))
            distribution = _format_value_counts(concept.values, value_counts)
        lines.append(f"  {concept.name:{name_width}}{is_missing.sum():8,}  {distribution}")
        lines += [f"{'':{name_width + 12}}{line}" for line in _format_mentions(dataset, concept.name)]
    return lines


def _format_mentions(dataset: Dataset, concept_name: str) -> list[str]:
    """List the cells that the concept's `contains` parsed as yes, and those that it parsed as a negation."""
    spec = dataset.column_mapping.find_concept_spec(concept_name)
    if spec is None or not spec.contains or dataset.raw_table.is_review_export:
        return []
    column = dataset.raw_table.find_column(spec.column)
    is_list_item = spec.name == f"{spec.column}: {spec.contains[0]}"
    if column is None or is_list_item:
        return []
    column = column.normalize_values([*spec.unknown, *dataset.column_mapping.unknown])
    cells_by_heading: dict[str, list[str]] = {"yes": [], "negated, so no": []}
    for row_count, value in sorted(zip(column.value_counts.tolist(), column.values, strict=True), reverse=True):
        if mention := classify_mention(value, spec.contains):
            cells_by_heading["negated, so no" if mention == "negated" else "yes"].append(f"{value!r} ({row_count:,})")
    return [f"{heading}: {format_list(cells)}" for heading, cells in cells_by_heading.items() if cells]


def _format_covariates(dataset: Dataset, name_width: int) -> list[str]:
    names = dataset.column_mapping.covariates
    lines = ["", f"{'Given':{name_width + 2}}   blank  values"] if names else []
    for name in names:
        column = dataset.column(name)
        column = replace(column, codes=column.codes[~dataset.is_repeat])
        numbers = parse_numbers(column.values)
        if len(numbers) > 2 and None not in numbers:
            distribution = _format_numeric_range(np.array(numbers)[column.codes[column.is_filled]])
            if unit := find_common_unit(column.values):
                distribution += f" (in {unit})"
        else:
            distribution = _format_value_counts(column.values, column.value_counts)
        lines.append(f"  {name:{name_width}}{(~column.is_filled).sum():8,}  {distribution}")
    return lines


def _format_value_counts(values: Sequence[str], counts: IntArray) -> str:
    return format_list(f"{value} ({count:,})" for value, count in zip(values, counts, strict=True))


def _format_numeric_range(numbers: FloatArray) -> str:
    return f"lowest {numbers.min():.4g}, median {np.median(numbers):.4g}, highest {numbers.max():.4g}"
