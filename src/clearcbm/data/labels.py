"""The yes/no labels of a multilabel task: their two classes, and the strata that summarize them in one column."""

from collections.abc import Sequence

import numpy as np

from clearcbm.data.column_mapping import ColumnMapping
from clearcbm.data.schema import MISSING, get_label_classes
from clearcbm.data.tables.columns import Column
from clearcbm.utils.arrays import IntArray

DEFAULT_STRATUM = "other"


def build_label_column(name: str, codes: IntArray) -> Column:
    """Return the label `name` as a two-class column. `codes` are NO, YES or MISSING."""
    return Column(name, get_label_classes(name), codes)


def compute_label_strata(labels: Sequence[Column]) -> Column:
    """Assign each row to the rarest minority class that it has among `labels`, or else to DEFAULT_STRATUM.

    Splits and folds are stratified by this column, so a rare label reaches each of them in proportion. The concept
    predictor's class prior and the OOD detector take it as their classes. It is missing if every label is.
    """
    codes = np.where(np.any([label.is_filled for label in labels], axis=0), 0, MISSING)
    names = [DEFAULT_STRATUM]
    for label in sorted(labels, key=lambda label: -label.value_counts.min()):
        minority_class = int(label.value_counts.argmin())
        codes[label.codes == minority_class] = len(names)
        names.append(label.values[minority_class])
    used_codes = np.unique(codes[codes != MISSING])
    values = tuple(names[code] for code in used_codes)
    return Column(ColumnMapping.label, values, np.where(codes == MISSING, MISSING, np.searchsorted(used_codes, codes)))
