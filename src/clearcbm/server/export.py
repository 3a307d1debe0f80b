"""The export of reviews as a table that `fit` accepts. It contains the readers' values, and never a prediction."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from clearcbm.data.column_mapping import REVIEW_TIME_COLUMN
from clearcbm.data.splits import TRAIN
from clearcbm.data.text import escape_surrogates
from clearcbm.server.case_identity import CaseSource, list_locations
from clearcbm.server.event_store import Event, Review, is_decision_field
from clearcbm.server.export_table import VALUE_SEPARATOR, get_original_column_name
from clearcbm.server.field_schema import to_cell
from clearcbm.server.label_lists import update_label_lists
from clearcbm.server.service import ReviewService, get_case_name, get_upload_id
from clearcbm.server.table_rows import Row
from clearcbm.utils.errors import InputError, format_count, format_list, format_option
from clearcbm.utils.files import CSV_ENCODING, write_bytes

READERS_COLUMN = "_review readers"
DECISION_COLUMN = "_review decision"
CONFLICTS_COLUMN = "_review conflicts"
BLIND_READS_COLUMN = "_review blind reads"


class ExportWarning(StrEnum):
    """The warnings about individual cases, in decreasing order of severity."""

    OMITTED = "Not in the export, as the image has changed or does not suit these inputs. The store keeps the review"
    MISSING_FILE = (
        "In the export under a path that no longer exists. Correct it, or add the image's new folder to the inputs"
    )
    INVALID_VALUE = (
        "Saved with a class, concept or value that the codebook or the model no longer has. Such a value is in "
        f"'{DECISION_COLUMN}' or in a column that starts with '_reading', and not in its own cell"
    )
    UNDONE = "Undone after an export that is now the table. Its cell still has the value: clear it, unless it was yours"
    CONFLICT = f"Readers disagree, so that cell is as the table had it. Both views are in '{CONFLICTS_COLUMN}'"
    HELD_OUT_REPLACED = "Val or test cells were replaced. Figures on those rows no longer compare with earlier ones"
    HELD_OUT_FILLED = "Val or test blanks were filled by a reader who saw the model, which can flatter its figures"
    NO_SPLITS = (
        "With no split column, a fit may draw cells for val or test that were set by a reader who saw the model, which "
        "can flatter its figures. Add one, and mark these rows train"
    )
    UNCONFIRMED = (
        "The table's own value is kept, as nobody confirmed replacing it. The reader's is in a column beside it"
    )
    REPLACED = "The table's value was replaced. The old one is in a column that starts with '_original'"
    MOVED = "Found in a renamed folder, and exported with the new path"


class Export:
    """A snapshot of a service's tables with its reviews applied."""

    def __init__(self, service: ReviewService) -> None:
        self._service = service
        self._table = table = service.reload_table()
        self._reviews = service.get_reviews()
        self._case_names: dict[ExportWarning, dict[str, str]] = defaultdict(dict)  # by warning and content id
        # Existing blind-read columns are always rewritten, because the list of readers may have changed.
        self._blind_fields = [
            field for field in table.field_schema.fields if table.has_column(self._get_blind_column_name(field))
        ]
        self._reviewed_count = 0

        table.add_columns([DECISION_COLUMN, READERS_COLUMN] if service.has_model else [READERS_COLUMN])
        for content_id, review in self._reviews.items():
            for row in table.rows_by_content.get(content_id, ()):
                self._revert_undone_values(content_id, review, row)
        removed_ids = set(map(get_upload_id, service.event_store.get_uploads(is_removed=True)))
        for content_id, review in self._reviews.items():
            if not review.active_events:
                continue
            is_removed = content_id in removed_ids and not service.case_ids_by_content.get(content_id)
            rows = table.rows_by_content.get(content_id) or ([] if is_removed else self._create_rows(content_id))
            self._reviewed_count += bool(rows)
            for row in rows:
                self._write_review(content_id, review, row)
        update_label_lists(table)

    @property
    def summary(self) -> str:
        row_count = sum(len(row.lines) for row in self._table.rows)
        return f"{format_count(row_count, 'row')}, with the reviews of {format_count(self._reviewed_count, 'case')}."

    @property
    def warnings(self) -> list[str]:
        """The warning messages, most severe first."""
        messages = [
            f"{warning}. {format_count(len(names), 'case')}: {format_list(names.values(), 5)}."
            for warning in ExportWarning
            if (names := self._case_names.get(warning))
        ]
        if self._table.mismatch_count:
            cells = format_count(self._table.mismatch_count, "cell")
            messages.append(f"Two tables differ in {cells}. The later one's are in columns that start with '_other'.")
        return messages

    def to_bytes(self) -> bytes:
        """Return the CSV file's content, and record its hash so that `write_file` can recognize it later."""
        content = escape_surrogates(self._table.to_csv()).encode(CSV_ENCODING)
        with suppress(OSError):  # a full store must not prevent an export to another disk
            self._service.event_store.add_export(hashlib.sha256(content).hexdigest())
        return content

    def write_file(self, path: Path) -> None:
        """Write the CSV file to `path`. An existing file must be empty, or an unedited export of this store."""
        content = self.to_bytes()
        existing_content = path.read_bytes() if path.is_file() else b""
        is_known_export = self._service.event_store.has_export(hashlib.sha256(existing_content).hexdigest())
        if existing_content not in (b"", content) and not is_known_export:
            raise InputError(
                f"{path} is not an unedited export of this store, and may contain manual edits, so it was not "
                "replaced. "
                f"Pass another path as {format_option('export')}. To include the edits in the new export, also pass "
                "that file as the input table"
            )
        write_bytes(path, content)

    def _add_warning(self, warning: ExportWarning, content_id: str) -> None:
        case_ids = self._service.case_ids_by_content.get(content_id)
        entry = self._service.entries[case_ids[0]] if case_ids else None
        name = (entry.case_name or entry.name) if entry else self._reviews[content_id].events[-1].image_path
        self._case_names[warning][content_id] = name

    def _create_rows(self, content_id: str) -> list[Row]:
        """Return rows for a reviewed case that is in no table, or is no longer at the paths in its table."""
        table, content_ids = self._table, self._service.content_ids
        sources = self._get_known_sources(content_id)
        valid_sources = [source for source in sources if content_ids.get_content_id(source) == content_id]
        source = next(iter(valid_sources or filter(_has_missing_image, sources)), None)
        old_locations = list_locations(source) if source else []
        rows = [] if valid_sources or not source else table.rows_by_content.pop(frozenset(old_locations), [])
        is_current = rows or self._service.case_ids_by_content.get(content_id)
        # If a table has regrouped its images since the review, that review is of another case.
        if source is None or (not is_current and table.contains_any_image(source)):
            self._add_warning(ExportWarning.OMITTED, content_id)
            return []
        if not valid_sources:
            moved_source = content_ids.find_moved_source(source, content_id)
            self._add_warning(ExportWarning.MOVED if moved_source else ExportWarning.MISSING_FILE, content_id)
            source = moved_source or source
        for row in rows:
            table.source_columns.replace_paths(row.lines, dict(zip(old_locations, list_locations(source), strict=True)))
        return rows or [table.add_case(content_id, source, get_case_name(source))]

    def _get_known_sources(self, content_id: str) -> list[CaseSource]:
        """Return the sources of the cases with `content_id`, followed by the one that its latest event recorded."""
        service = self._service
        sources = [service.entries[case_id].source for case_id in service.case_ids_by_content.get(content_id, ())]
        image_path = self._reviews[content_id].active_events[-1].image_path
        if not service.is_positional and os.path.isabs(image_path):
            sources.append(service.source_store.load_source(content_id, Path(image_path), image_path))
        return [source for source in sources if source is not None]

    def _revert_undone_values(self, content_id: str, review: Review, row: Row) -> None:
        """If `row` comes from an earlier export, revert the values whose events have been undone since."""
        table = self._table
        undone_values = review.get_values_undone_since(table.get_cell(row, REVIEW_TIME_COLUMN))
        for field, value in undone_values.items():
            column = table.get_column_name(field)
            original_column = get_original_column_name(column)
            table.set_cell(row, self._get_intervention_column_name(field), "")
            *earlier_values, previous_value = table.get_cell(row, original_column).split(VALUE_SEPARATOR)
            if table.get_field_value(row, field) != to_cell(field, value):
                continue
            if previous_value:
                table.set_cell(row, column, previous_value)
                table.set_cell(row, original_column, VALUE_SEPARATOR.join(earlier_values))
            elif to_cell(field, value):
                self._add_warning(ExportWarning.UNDONE, content_id)
        if undone_values and not review.active_events:
            for column in (DECISION_COLUMN, READERS_COLUMN, CONFLICTS_COLUMN):
                table.set_cell(row, column, "")
            self._write_blind_reads(review, row)

    def _write_review(self, content_id: str, review: Review, row: Row) -> None:
        table = self._table
        export_timestamp = table.get_cell(row, REVIEW_TIME_COLUMN)
        for field, value in review.agreed_values.items():
            if not table.field_schema.is_valid_value(field, value):
                self._add_warning(ExportWarning.INVALID_VALUE, content_id)
            elif not review.was_exported(field, export_timestamp):  # after an export, a difference is a manual edit
                self._write_field(content_id, review, row, field)
            if not is_decision_field(field):
                is_in_cell = table.get_field_value(row, field) == value
                table.set_cell(row, self._get_intervention_column_name(field), "" if is_in_cell else value)
        self._write_blind_reads(review, row)
        if review.conflicts:
            self._add_warning(ExportWarning.CONFLICT, content_id)
        label_decisions = (f"{label}={value}" for label, value in review.label_decisions.items())
        table.set_cell(row, DECISION_COLUMN, review.decision or VALUE_SEPARATOR.join(label_decisions))
        table.set_cell(row, CONFLICTS_COLUMN, self._format_events(review.conflicts))
        table.set_cell(row, READERS_COLUMN, VALUE_SEPARATOR.join(review.readers))
        table.set_cell(row, REVIEW_TIME_COLUMN, review.last_modified)

    def _write_field(self, content_id: str, review: Review, row: Row, field: str) -> None:
        """Write the agreed value of `field` if its cell is empty, or has a value that a reader confirmed replacing."""
        table = self._table
        column = table.get_column_name(field)
        old_value, new_value = table.get_field_value(row, field), review.agreed_values[field]
        if old_value == to_cell(field, new_value):
            return
        if old_value and old_value not in review.get_replaceable_values(field, table.get_cell(row, REVIEW_TIME_COLUMN)):
            if to_cell(field, new_value):
                self._add_warning(ExportWarning.UNCONFIRMED, content_id)
            return
        is_held_out = table.get_split(row) != TRAIN
        was_model_visible = self._service.has_model and review.blind_review.agreed_values.get(field) != new_value
        if was_model_visible and not table.has_splits:
            self._add_warning(ExportWarning.NO_SPLITS, content_id)
        if old_value:
            original_column = get_original_column_name(column)
            original_values = filter(None, [table.get_cell(row, original_column), old_value])
            table.set_cell(row, original_column, VALUE_SEPARATOR.join(original_values))
            self._add_warning(ExportWarning.HELD_OUT_REPLACED if is_held_out else ExportWarning.REPLACED, content_id)
        elif is_held_out and was_model_visible:
            self._add_warning(ExportWarning.HELD_OUT_FILLED, content_id)
        table.set_cell(row, column, to_cell(field, new_value))

    def _write_blind_reads(self, review: Review, row: Row) -> None:
        """Write each field's blind values in the order of READERS_COLUMN. A reader with none gets an empty item."""
        blind_review = review.blind_review
        events_by_reader = [blind_review.filter_by_reader(reader).effective_events for reader in review.readers]
        for field in dict.fromkeys([*blind_review.effective_events, *self._blind_fields]):
            values = [" / ".join(event.values[field] for event in events.get(field, ())) for events in events_by_reader]
            while values and not values[-1]:
                values.pop()
            self._table.set_cell(row, self._get_blind_column_name(field), VALUE_SEPARATOR.join(values))
        descriptions = filter(None, map(self._format_events, events_by_reader))
        self._table.set_cell(row, BLIND_READS_COLUMN, VALUE_SEPARATOR.join(descriptions))

    def _get_blind_column_name(self, field: str) -> str:
        return f"_blind {self._table.get_column_name(field)}"

    def _get_intervention_column_name(self, field: str) -> str:
        return f"_reading {self._table.get_column_name(field)}"

    def _format_events(self, events_by_field: Mapping[str, list[Event]]) -> str:
        return VALUE_SEPARATOR.join(
            f"{event.context.reader}: {self._table.get_column_name(field)}={event.values[field]}"
            for field, events in events_by_field.items()
            for event in events
        )


def _has_missing_image(source: CaseSource) -> bool:
    return not all(os.path.exists(location.image) for location in list_locations(source))
