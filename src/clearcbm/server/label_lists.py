"""Keeping a multilabel table's own label column, such as one of `A|B` cells, in agreement with the export's labels.

Such a cell cannot say that one label is unknown, so `fit` reads each label from the export's yes/no column for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from clearcbm.data.codebook import ConceptSpec
from clearcbm.data.column_mapping import REVIEW_TIME_COLUMN
from clearcbm.data.recoding import WILDCARD
from clearcbm.data.schema import NO, YES
from clearcbm.data.tables.columns import Column
from clearcbm.data.tables.labels import CODE_BY_WORD, ITEM_DELIMITERS, NO_LABEL_WORDS, split_cells
from clearcbm.data.text import to_key
from clearcbm.server.event_store import get_label_field
from clearcbm.server.export_table import ExportTable


@dataclass(frozen=True)
class _ListColumn:
    """The conventions of one column whose cells name the labels that are yes."""

    items_by_cell: dict[str, list[str]]
    delimiter: str
    absence_item: str  # what a cell with no label holds, such as "No Finding"; empty if the column has no such item

    @classmethod
    def from_cells(cls, cells: Sequence[str], specs: Sequence[ConceptSpec]) -> Self:
        distinct_cells = tuple(dict.fromkeys(cells))
        item_lists = split_cells(Column("", distinct_cells, np.arange(len(distinct_cells))), specs[0].values)
        list_text = "".join(cell for cell, items in zip(distinct_cells, item_lists, strict=True) if len(items) > 1)
        delimiter = next((character for character in ITEM_DELIMITERS if character in list_text), ITEM_DELIMITERS[0])
        all_items = dict.fromkeys(item for items in item_lists for item in items)
        other_items = [item for item in all_items if not any(_is_yes_item(spec, item) for spec in specs)]
        if list_text or len(other_items) > 1:
            other_items = [item for item in other_items if to_key(item) in NO_LABEL_WORDS]
        return cls(dict(zip(distinct_cells, item_lists, strict=True)), delimiter, next(iter(other_items), ""))

    def update_cell(self, cell: str, codes: dict[ConceptSpec, int | None]) -> str:
        """Return `cell` with an item for each label whose code is YES, and with none for any other label."""
        old_items = [item for item in self.items_by_cell[cell] if item != self.absence_item]
        items = list(old_items)
        for spec, code in codes.items():
            if code != YES:
                items = [item for item in items if not _is_yes_item(spec, item)]
            elif not any(_is_yes_item(spec, item) for item in items):
                items.append(_get_yes_item(spec))
        if not items:
            return self.absence_item if set(codes.values()) == {NO} else ""
        return cell if items == old_items else self.delimiter.join(items)


def update_label_lists(table: ExportTable) -> None:
    """Rewrite the reviewed rows' cells in each column that labels are derived from. Free text is left as it is."""
    specs = [spec for spec in table.field_schema.column_mapping.labels if spec.is_derived and spec.values.has_patterns]
    for column_name in dict.fromkeys(spec.column for spec in specs):
        column_specs = [spec for spec in specs if spec.column == column_name]
        column = _ListColumn.from_cells([table.get_cell(row, column_name) for row in table.rows], column_specs)
        for row in table.rows:
            if table.get_cell(row, REVIEW_TIME_COLUMN):
                values = {spec: table.get_field_value(row, get_label_field(spec.name)) for spec in column_specs}
                codes = {spec: CODE_BY_WORD.get(value) for spec, value in values.items()}
                table.set_cell(row, column_name, column.update_cell(table.get_cell(row, column_name), codes))


def _is_yes_item(spec: ConceptSpec, item: str) -> bool:
    return CODE_BY_WORD.get(to_key(spec.values.match_target(item) or "")) == YES


def _get_yes_item(spec: ConceptSpec) -> str:
    """Return the first literal pattern that means yes for `spec`, or else the label's name."""
    patterns = (pattern for target in spec.values.targets for pattern in target.patterns if WILDCARD not in pattern)
    return next((pattern for pattern in patterns if _is_yes_item(spec, pattern)), spec.name)
