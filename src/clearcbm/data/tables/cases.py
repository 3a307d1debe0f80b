"""Merging of the rows that have the same value in the column `case` into one row for each case.

A cell that describes the case may be repeated on its rows, be filled on one of them, or be on a row with no image.
"""

from dataclasses import dataclass, replace

import numpy as np

from clearcbm.data.images.bags import MAX_CASE_IMAGES, BagCollection
from clearcbm.data.images.collection import ImageCollection
from clearcbm.data.schema import MISSING
from clearcbm.data.tables.columns import Column, RawTable
from clearcbm.data.text import POSSIBLE_MISSING_MARKERS, to_key
from clearcbm.utils.arrays import BoolArray, IntArray, factorize_values, find_first_true
from clearcbm.utils.errors import InputError, format_count, format_list, format_option

CASE_COLUMN = "case"  # its name in a review export


@dataclass(frozen=True)
class CaseRows:
    """The partition of `table`'s rows into cases, which are in the order of their first rows."""

    table: RawTable
    column_name: str
    ids: tuple[str, ...]
    case_indices: IntArray  # of each row

    @classmethod
    def from_column(cls, table: RawTable, column: Column, unknown: tuple[str, ...], fill_down: bool) -> "CaseRows":
        """Partition `table` by its raw `column`. With `fill_down`, an empty cell means the id above."""
        normalized = column.normalize_values(unknown)
        if fill_down:
            normalized = normalized.fill_down()
        if not normalized.is_filled.all():
            raise InputError(
                f"{table.name}, {table.format_rows(~normalized.is_filled)}: column {column.name!r} is empty, so the "
                f"row belongs to no case. Fill it in, or if an empty cell means the id above, pass "
                f"{format_option('fill_down', [column.name])}"
            )
        first_rows = np.unique(normalized.codes, return_index=True)[1]
        ids = tuple(column.values[code] for code in column.codes[np.sort(first_rows)])
        return cls(table, column.name, ids, factorize_values(first_rows[normalized.codes]))

    def merge_rows(self, unknown: tuple[str, ...]) -> RawTable:
        """Return a table with one row for each case, which has the number of the case's first row."""
        first_rows = self._find_first_rows(np.ones(len(self.table), dtype=bool))
        columns = []
        conflicts = {}
        for column in self.table.columns:
            normalized = column.normalize_values(unknown)
            # A missing-value marker takes precedence over an empty cell, which may mean "absent".
            rows = first_rows
            for mask in (column.map_codes(list(map(bool, column.values)), False) > 0, normalized.is_filled):
                filled_rows = self._find_first_rows(mask)
                rows = np.where(filled_rows == MISSING, rows, filled_rows)
            used_codes, codes = np.unique(column.codes[rows], return_inverse=True)
            columns.append(Column(column.name, tuple(column.values[code] for code in used_codes), codes))
            is_conflict = normalized.is_filled & (normalized.codes != normalized.codes[rows][self.case_indices])
            if is_conflict.any():
                conflicts[to_key(column.name)] = self._describe_conflict(normalized, is_conflict)
        return replace(self.table, columns=columns, row_numbers=self.table.row_numbers[first_rows], conflicts=conflicts)

    def group_images(self, images: ImageCollection, view_count: int = 1) -> BagCollection:
        """Group `images` by case: see the function of the same name."""
        bags = group_images(images, self.case_indices, view_count, self.ids)
        self._check_image_counts(np.diff(bags.offsets))
        return bags

    def _find_first_rows(self, mask: BoolArray) -> IntArray:
        return find_first_true(mask, self.case_indices, len(self.ids))

    def _describe_conflict(self, column: Column, is_conflict: BoolArray) -> str:
        case_index = self.case_indices[is_conflict.argmax()]
        is_listed = (self.case_indices == case_index) & column.is_filled
        codes = dict.fromkeys(column.codes[is_listed].tolist())
        masks = {column.values[code]: is_listed & (column.codes == code) for code in codes}
        cells = (f"{value!r} in {self.table.format_rows(mask)}" for value, mask in masks.items())
        message = f"column {column.name!r} conflicts within the case {self.ids[case_index]!r}: {format_list(cells, 3)}"
        is_other = is_conflict & (self.case_indices != case_index)
        if is_other.any():
            other_cases = format_count(len(np.unique(self.case_indices[is_other])), "other case")
            message += f"; and within {other_cases} ({self.table.format_rows(is_other)})"
        message += ". A case has one value: repeat it on the case's rows, or fill in only one of them"
        if markers := [value for value in masks if to_key(value) in POSSIBLE_MISSING_MARKERS]:
            message += f". If {markers[0]!r} means missing, pass {format_option('unknown', markers[:1])}"
        elif len(np.unique(self.case_indices[is_conflict])) > (np.bincount(self.case_indices) > 1).sum() / 2:
            message += (
                f". If the rows are separate cases of a patient, {self.column_name!r} belongs in "
                f"{format_option('group')} instead. If the column is not needed, leave it out with "
                f"{format_option('ignore')}"
            )
        return message

    def _check_image_counts(self, image_counts: IntArray) -> None:
        if image_counts.max() > MAX_CASE_IMAGES:
            raise InputError(
                f"{self.table.name}: the case {self.ids[image_counts.argmax()]!r} has {image_counts.max():,} images, "
                f"over the limit of {MAX_CASE_IMAGES:,}. Check that {self.column_name!r} identifies each case, or "
                "select fewer images"
            )


def group_images(
    images: ImageCollection, case_indices: IntArray, view_count: int, ids: tuple[str, ...] | None
) -> BagCollection:
    """Group `images`, which has `view_count` entries for each of a table's rows, by the rows' `case_indices`.

    An entry with an empty name is dropped, except that a case with no image keeps one.
    """
    case_count = int(case_indices.max(initial=-1)) + 1
    case_indices = np.repeat(case_indices, view_count)
    has_image = np.array(list(map(bool, images.names)))
    if not has_image.any():  # features replace the images, and the table names none
        has_image = ~has_image
    image_counts = np.bincount(case_indices[has_image], minlength=case_count)
    is_member = has_image.copy()
    is_member[find_first_true(~has_image, case_indices, case_count)[image_counts == 0]] = True
    entries = np.flatnonzero(is_member)[np.argsort(case_indices[is_member], kind="stable")]
    offsets = np.append(0, np.cumsum(np.maximum(image_counts, 1)))
    feature_layouts = {
        len(images): np.where(has_image[entries], entries, MISSING),
        int(has_image.sum()): np.where(has_image[entries], np.cumsum(has_image)[entries] - 1, MISSING),
    }
    slots = entries % view_count if view_count > 1 else None
    return BagCollection.from_members(images.select_images(entries), offsets, slots, ids, feature_layouts)
