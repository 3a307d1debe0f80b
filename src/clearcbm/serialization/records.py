"""Writers of prediction records as JSON Lines, CSV or Parquet, in constant memory."""

import csv
import io
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import tee
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson

from clearcbm.calibration.model import CalibratedModel
from clearcbm.calibration.prediction import Prediction
from clearcbm.data.schema import YES
from clearcbm.utils.arrays import FloatArray, iter_batches
from clearcbm.utils.files import CSV_ENCODING, escape_formula, replace_atomically, require_suffix, write_csv_rows

BOOLEAN_COLUMNS = ("abstain", "refer", "edited", "guaranteed")
TEXT_COLUMNS = ("image", "label", "nearest", "label_set", "abstain", "error")
CLASS_COLUMNS = ("label", "nearest", "label_set")  # a multilabel model has columns for each label instead
IMAGE_LIST_COLUMNS = ("images", "unfamiliar_images", "skipped_images")
MAX_ROW_GROUP_CELLS = 4_000_000  # for Parquet
MAX_ROW_GROUP_ROWS = 16_384
LINE_END = "\r\n"


def write_json_lines(file: BinaryIO, cases: Iterable[Prediction]) -> None:
    for case in cases:
        file.write(orjson.dumps(case.to_dict(), option=orjson.OPT_APPEND_NEWLINE))


@dataclass(frozen=True)
class RecordColumns:
    """The columns of a table of records, in order: text, those kept from the user's table, and numbers."""

    text: list[str]
    kept: list[str]
    numbers: list[str]

    @classmethod
    def from_model(
        cls, model: CalibratedModel, first_case: Prediction | None, has_interventions: bool
    ) -> "RecordColumns":
        """Choose the columns for `model`. `first_case` gives the kept ones, and `has_interventions` adds three."""
        names_by_prefix = {
            "probability": model.classes,
            "distance": () if model.label_names else model.classes,
            "residual": model.classes if model.options.residual else (),
            "concept": model.schema.score_names,
        }
        text = [name for name in TEXT_COLUMNS if not model.label_names or name not in CLASS_COLUMNS]
        numbers = ["outlier_p", *(f"{prefix}:{name}" for prefix, names in names_by_prefix.items() for name in names)]
        if model.task.is_ordered:
            numbers.insert(0, "expected_grade")
        if model.positive_classes:
            text.insert(1, "refer")
        if model.label_names:
            text += [f"refer:{name}" for name in model.positive_classes]
            text += [f"label_set:{name}" for name in model.label_names]
        elif model.positive_classes:
            numbers[:0] = ["risk", "points"] if model.head.point_scale else ["risk"]
        if first_case and first_case.images:
            text = ["case", *text, *IMAGE_LIST_COLUMNS, *(["views"] if model.views else [])]
        if has_interventions or model.covariate_indicators.covariates:
            text += ["edited", "edits", "guaranteed"]
        return cls(
            text=text,
            kept=list(first_case.get_kept_fields()) if first_case else [],
            numbers=numbers,
        )

    def get_text_cells(self, case: Prediction) -> dict[str, Any]:
        """Return the cells of the `text` and `kept` columns."""
        label_cells = {f"{key}:{name}": value for name, target in case.targets.items() for key, value in target.items()}
        cells: dict[str, Any] = {name: label_cells[name] if ":" in name else getattr(case, name) for name in self.text}
        cells |= {
            name: " | ".join(filter(None, cells[name])) or None
            for name in (*IMAGE_LIST_COLUMNS, "views")
            if name in cells
        }
        if "edits" in cells:
            cells["edits"] = " | ".join(f"{name}={value}" for name, value in case.edits.items()) or None
        return cells | case.get_kept_fields()

    def get_numeric_cells(self, case: Prediction) -> FloatArray:
        batch = case.batch
        if batch is None:
            return np.full(len(self.numbers), np.nan)
        row = case.row
        scalars = [
            values[row]
            for values in (batch.risk, batch.points, batch.expected_grades, batch.outlier_p)
            if values is not None
        ]
        if batch.targets:
            vectors = [values[row, :, YES] for values in (batch.probabilities, batch.residuals) if values is not None]
        else:
            vectors = [
                values[row] for values in (batch.probabilities, batch.distances, batch.residuals) if values is not None
            ]
        return np.concatenate([scalars, *vectors, case.scores])


def write_records(
    path: Path, model: CalibratedModel, cases: Iterable[Prediction], has_interventions: bool = False
) -> None:
    writers = {".jsonl": _write_jsonl, ".csv": _write_csv, ".parquet": _write_parquet}
    require_suffix(path, list(writers))
    with replace_atomically(path) as temporary_path:
        lookahead, cases = tee(cases)
        columns = RecordColumns.from_model(model, next(lookahead, None), has_interventions)
        del lookahead  # otherwise `tee` buffers every case
        writers[path.suffix.lower()](temporary_path, cases, columns)


def _write_jsonl(path: Path, cases: Iterable[Prediction], columns: RecordColumns) -> None:
    with path.open("wb") as file:
        write_json_lines(file, cases)


def _write_csv(path: Path, cases: Iterable[Prediction], columns: RecordColumns) -> None:
    """Write each row's text with the csv module, and its numbers with orjson, which formats them ten times faster."""
    with path.open("w", encoding=CSV_ENCODING, newline="") as file:
        write_csv_rows(file, [[*columns.text, *columns.kept, *columns.numbers]])
        for case in cases:
            cells = [
                " | ".join(cell) if isinstance(cell, list) else cell for cell in columns.get_text_cells(case).values()
            ]
            text = io.StringIO()
            csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerow(map(escape_formula, cells))
            array = orjson.dumps(columns.get_numeric_cells(case), option=orjson.OPT_SERIALIZE_NUMPY).decode()
            numbers = array.strip("[]").replace("null", "")
            file.write(f"{text.getvalue().removesuffix(LINE_END)},{numbers}{LINE_END}")


def _write_parquet(path: Path, cases: Iterable[Prediction], columns: RecordColumns) -> None:
    import pyarrow as arrow
    import pyarrow.parquet

    names = columns.text + columns.kept
    arrow_types = {"label_set": arrow.list_(arrow.string()), **dict.fromkeys(BOOLEAN_COLUMNS, arrow.bool_())}
    fields = [(name, arrow_types.get(name.partition(":")[0], arrow.string())) for name in columns.text]
    fields += [(name, arrow.string()) for name in columns.kept]
    schema = arrow.schema(fields + [(name, arrow.float64()) for name in columns.numbers])
    with arrow.parquet.ParquetWriter(
        path, schema, use_dictionary=["label", "nearest"], write_statistics=False
    ) as writer:
        for batch in iter_batches(cases, min(MAX_ROW_GROUP_CELLS // len(columns.numbers), MAX_ROW_GROUP_ROWS)):
            rows = [columns.get_text_cells(case) for case in batch]
            text = [[row[name] for row in rows] for name in names]
            numbers = np.stack([columns.get_numeric_cells(case) for case in batch], axis=1)
            arrays = text + [arrow.array(column, from_pandas=True) for column in numbers]
            writer.write_table(arrow.table(arrays, schema=schema))
