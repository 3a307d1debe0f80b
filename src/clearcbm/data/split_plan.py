"""Assignment of a table's rows to training, calibration and testing."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clearcbm.data.dataset import Dataset
from clearcbm.data.images.decoding import compute_region_digests
from clearcbm.data.readers import link_equal_paths
from clearcbm.data.schema import MISSING
from clearcbm.data.splits import EXCLUDED, TEST, TRAIN, VAL, assign_splits, link_rows
from clearcbm.data.validation import ValidationReport
from clearcbm.utils.arrays import BoolArray, IntArray
from clearcbm.utils.errors import format_count, format_list, format_option

TRAIN_VAL_TEST_FRACTIONS = (0.6, 0.2, 0.2)  # for a table with no splits
TRAIN_VAL_FRACTIONS = (0.75, 0.25)  # for the training rows of a table with no val rows


class ExclusionCounts(NamedTuple):
    """The number of images that no metric includes, by cause. The field names are the keys of `left_out` in JSON."""

    unreadable: int = 0
    unlabelled: int = 0  # among the held-out rows
    seen: int = 0  # the image, or its group, also trained or calibrated the model
    other_split: int = 0  # not marked test, in a table that is not known to have trained the model


@dataclass(frozen=True)
class SplitPlan:
    splits: IntArray  # TRAIN, VAL, TEST or EXCLUDED for each row
    groups: IntArray  # see `compute_groups`

    def get_indices(self, split: int) -> IntArray:
        return np.flatnonzero(self.splits == split)


def plan_splits(
    dataset: Dataset, digests: IntArray, seed: int, cross_validate: bool = False
) -> tuple[SplitPlan, ValidationReport]:
    """Assign each row to a split. `digests` are equal among copies of an image, and negative for an unreadable one.

    With `cross_validate`, all but the test rows are training rows.
    """
    report = ValidationReport()
    noun = "case" if dataset.images.has_bags else "image"
    is_usable = (digests >= 0) & ~dataset.is_repeat
    is_labeled = dataset.labels != MISSING
    groups = compute_groups(dataset, digests)
    splits: IntArray = (
        np.full(len(dataset), TRAIN, np.int8) if dataset.splits is None else dataset.splits.astype(np.int8)
    )

    if cross_validate:
        splits[splits == VAL] = TRAIN
    is_training_candidate = (splits == TRAIN) & is_usable
    in_pool = is_training_candidate & is_labeled
    if in_pool.any() and not cross_validate and not (splits == VAL).any():
        splits = np.where(splits == TRAIN, _sample_splits(dataset, groups, in_pool, seed), splits)
        if dataset.splits is not None:
            report.warnings.append(
                "no row is marked val, so a quarter of the training rows calibrate the model instead"
            )

    if dataset.has_no_lesion.any():
        rows = dataset.format_rows(np.flatnonzero(dataset.has_no_lesion))
        report.warnings.append(f"excluded, because they have neither a label nor a region: {rows}")
    splits[~is_usable] = EXCLUDED
    splits[(splits != TRAIN) & ~is_labeled] = EXCLUDED  # calibration and testing need a label
    duplicates = np.flatnonzero(_find_cross_split_duplicates(splits, digests))
    if duplicates.size:
        splits[duplicates] = EXCLUDED
        report.warnings.append(
            f"{format_count(len(duplicates), noun)} in val or test, with a duplicate image in an earlier split "
            "(possibly mirrored, rotated or recompressed), will not calibrate or score the model: "
            f"{dataset.format_rows(duplicates)}"
        )

    conflicts = _find_label_conflicts(dataset, digests, is_usable & is_labeled)
    # Two lesions in one image can have different labels.
    if conflicts.size and dataset.images.has_regions and not dataset.images.has_bags:
        region_digests = np.full(len(dataset), -1)
        sources = [dataset.images.sources[index] for index in conflicts]
        region_digests[conflicts] = compute_region_digests(digests[conflicts], sources)
        conflicts = _find_label_conflicts(dataset, region_digests, is_labeled & (region_digests >= 0))
    if conflicts.size:
        subject = "cases that share an image" if dataset.images.has_bags else "identical images"
        report.warnings.append(f"{subject} have different labels: {dataset.format_rows(conflicts)}")
    if is_usable.any() or dataset.has_no_lesion.all():  # otherwise the unreadable images explain every other error
        report += _check_training_rows(dataset, is_training_candidate, splits == TRAIN)
    return SplitPlan(splits, groups), report


def compute_groups(dataset: Dataset, digests: IntArray) -> IntArray:
    """Return each row's group: the rows that are linked by an equal digest, image path or value of the group column."""
    keys = [digests] if dataset.images.has_bags else [digests, link_equal_paths(dataset.images.names)]
    if dataset.groups:
        keys.append(dataset.groups.codes)
    return link_rows(*keys)


def check_calibration(dataset: Dataset, plan: SplitPlan, min_group_count: int) -> ValidationReport:
    """Warn of the classes that have fewer than `min_group_count` groups among the val rows."""
    val_indices = plan.get_indices(VAL)
    small_classes = []
    for target in dataset.targets:
        labels, _ = np.unique([target.codes[val_indices], plan.groups[val_indices]], axis=1)
        counts = zip(target.values, np.bincount(labels[labels != MISSING], minlength=len(target.values)), strict=True)
        small_classes += [f"{name} ({group_count})" for name, group_count in counts if group_count < min_group_count]
    if not small_classes:
        return ValidationReport()
    warning = (
        f"classes with fewer than the {min_group_count} calibration rows or groups that "
        f"{format_option('coverage', 'per-class')} needs: {format_list(small_classes)}"
    )
    return ValidationReport(warnings=[warning])


def _sample_splits(dataset: Dataset, groups: IntArray, in_pool: BoolArray, seed: int) -> IntArray:
    """Split the rows `in_pool`, stratified by class and annotation. Any other row follows its group, or else trains."""
    is_annotated = (dataset.codes != MISSING).any(axis=1)
    strata = 2 * dataset.labels + (is_annotated & _is_in_large_class(dataset.labels, groups, in_pool))
    fractions = TRAIN_VAL_TEST_FRACTIONS if dataset.splits is None else TRAIN_VAL_FRACTIONS
    split_by_group = np.full(len(dataset), TRAIN, dtype=np.int8)
    split_by_group[groups[in_pool]] = assign_splits(groups[in_pool], strata[in_pool], fractions, seed)
    return split_by_group[groups]


def _is_in_large_class(labels: IntArray, groups: IntArray, in_pool: BoolArray) -> BoolArray:
    """Mark the rows whose class has over two groups. A smaller class is one stratum, so it keeps a training row."""
    group_labels, _ = np.unique([labels[in_pool], groups[in_pool]], axis=1)
    return np.isin(labels, np.flatnonzero(np.bincount(group_labels) > 2))


def _find_cross_split_duplicates(splits: IntArray, digests: IntArray) -> BoolArray:
    """Mark the val and test rows whose digest also occurs in an earlier split."""
    in_train = np.isin(digests, digests[splits == TRAIN])
    in_val = np.isin(digests, digests[splits == VAL])
    return ((splits == VAL) & in_train) | ((splits == TEST) & (in_train | in_val))


def _find_label_conflicts(dataset: Dataset, digests: IntArray, mask: BoolArray) -> IntArray:
    """Return the indices of the rows whose digest has several labels among the rows in `mask`."""
    unique_digests, row_counts = np.unique(digests[mask], return_counts=True)
    mask = mask & np.isin(digests, unique_digests[row_counts > 1])
    has_conflict = np.zeros(len(digests), dtype=bool)
    for target in dataset.targets:
        pair_digests, _ = np.unique([digests[mask & target.is_filled], target.codes[mask & target.is_filled]], axis=1)
        unique_digests, label_counts = np.unique(pair_digests, return_counts=True)
        has_conflict |= np.isin(digests, unique_digests[label_counts > 1])
    return np.flatnonzero(has_conflict)


def _list_absent_classes(dataset: Dataset, mask: BoolArray) -> list[str]:
    """Return the quoted classes, of any target, that no row in `mask` has. A grade with no row at all is allowed."""
    is_ordered = dataset.column_mapping.task_spec.is_ordered
    return [
        repr(target.values[label])
        for target in dataset.targets
        for label in np.setdiff1d(np.arange(len(target.values)), target.codes[mask])
        if target.value_counts[label] or not is_ordered
    ]


def _check_training_rows(dataset: Dataset, is_candidate: BoolArray, is_training: BoolArray) -> ValidationReport:
    """Report the classes and concepts with no training row. `is_candidate` marks those rows before sampling."""
    report = ValidationReport()
    absent_classes = _list_absent_classes(dataset, is_candidate)
    if absent_classes:
        remedy = f", or remove that label from {format_option('label')}" if dataset.binary_labels else ""
        report.errors.append(
            f"no training row has the class {format_list(absent_classes)}: move some rows to train{remedy}"
        )
    held_out_classes = [name for name in _list_absent_classes(dataset, is_training) if name not in absent_classes]
    if held_out_classes:
        report.warnings.append(
            f"classes that are too rare for the split to leave a training row, and are not learned: "
            f"{format_list(held_out_classes)}"
        )
    is_annotated = (dataset.codes[is_training] != MISSING).any(axis=0)
    unannotated_concepts = [repr(dataset.schema.names[index]) for index in np.flatnonzero(~is_annotated)]
    if unannotated_concepts and is_annotated.any():
        report.warnings.append(f"excluded, because every training row is blank: {format_list(unannotated_concepts)}")
    elif unannotated_concepts:
        report.errors.append("no training row has a concept annotation: annotate some rows of each class")
    return report
