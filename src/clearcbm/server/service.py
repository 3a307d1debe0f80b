"""The cases, the user's tables and the reviews, independent of any model and of HTTP.

A *content id* is the hash of a case's images and regions. Duplicates of a case have distinct *case ids*, but share one
content id and therefore one review.
"""

import hashlib
import re
import secrets
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

from clearcbm.data.images.bags import ImageBag
from clearcbm.data.images.regions import Source, load_source
from clearcbm.data.text import escape_surrogates
from clearcbm.encoders.backbone import BackboneSpec
from clearcbm.server.case_identity import (
    CONTENT_ID_LENGTH,
    CaseSource,
    ContentIdCache,
    compute_content_id,
    get_source_paths,
    list_images,
)
from clearcbm.server.event_store import (
    ANONYMOUS_READER,
    DATABASE_FILENAME,
    LABEL_FIELD,
    EventStore,
    RequestContext,
    Review,
)
from clearcbm.server.export_table import ExportTable
from clearcbm.server.field_schema import FieldSchema
from clearcbm.server.stored_sources import SourceStore
from clearcbm.utils.errors import InputError, format_list
from clearcbm.utils.progress import track_progress

GENERATED_READER_NAME = re.compile("Reader [0-9a-f]{4}")


class CaseInput(NamedTuple):
    name: str
    source: CaseSource | None  # None for a row of features
    content_id: str | None  # None if a file cannot be read
    case_name: str | None = None  # its cell in the column of case ids


def build_case_input(name: str, source: CaseSource, content_ids: ContentIdCache) -> CaseInput:
    return CaseInput(escape_surrogates(name), source, content_ids.get_content_id(source), get_case_name(source))


def get_case_name(source: object) -> str | None:
    return escape_surrogates(source.case_id) if isinstance(source, ImageBag) and source.case_id else None


class CaseProvider(Protocol):
    """The source of a service's cases and tables."""

    def iter_cases(self, field_schema: FieldSchema, content_ids: ContentIdCache) -> Iterable[CaseInput]: ...

    def read_tables(self, field_schema: FieldSchema, content_ids: ContentIdCache) -> ExportTable: ...

    def validate_table(self, table: ExportTable, case_count: int) -> None:
        """Raise InputError if `table` would produce an invalid export. It is called before any case is reviewed."""


@dataclass(frozen=True, slots=True)
class CaseEntry:
    """A registered case."""

    id: str
    content_id: str
    name: str
    source: CaseSource | None  # None for a row of features
    is_readable: bool = True
    is_upload: bool = False
    case_name: str | None = None

    @property
    def file_description(self) -> str:
        """The subject of a message about one of its files."""
        if isinstance(self.source, ImageBag):
            return f"An image file of the case {self.case_name or self.name}"
        return f"The image file {self.name}"


class UnknownCaseError(KeyError):
    """No case has the requested id."""


class StaleCaseError(Exception):
    """A case's file was modified, moved or deleted after the case was registered."""

    def __init__(self, message: str, successor_id: str | None = None) -> None:
        super().__init__(message)
        self.successor_id = successor_id  # the case of the modified file


class _CaseRegistry(dict[str, CaseEntry]):
    def __missing__(self, case_id: str) -> CaseEntry:
        raise UnknownCaseError(case_id)


def get_upload_id(filename: str) -> str:
    """Return the content id of the upload that is stored as `filename`."""
    return filename.partition(".")[0]


class ReviewService:
    """The base of `ReviewQueue`, which adds predictions, and of `AnnotationService`, which adds splits."""

    has_model = True  # whether readers are shown predictions
    backbone: BackboneSpec | None = None  # its preprocessing decodes images for display
    model_identity = "none"

    def __init__(
        self, field_schema: FieldSchema, provider: CaseProvider, store_directory: Path, export_only: bool = False
    ) -> None:
        """Register the cases of `provider`. `export_only` avoids writes to the store, whose disk may be full."""
        self.field_schema = field_schema
        self.provider = provider
        self.export_only = export_only
        self.upload_directory = store_directory.absolute() / "uploads"
        self.content_ids = ContentIdCache()
        self.lock = threading.RLock()
        self.entries = _CaseRegistry()
        self.case_list_version = secrets.token_hex(8)  # changes whenever a case is added or removed
        self.case_ids_by_content: dict[str, list[str]] = {}
        self._duplicate_counts = Counter[str]()
        self._stale_errors: dict[str, StaleCaseError] = {}
        self._reviews: dict[str, Review] = {}
        self._revision = 0

        table = provider.read_tables(field_schema, self.content_ids)
        self.is_positional = table.is_positional
        for case_input in track_progress(provider.iter_cases(field_schema, self.content_ids), "Listing"):
            self._register_case(case_input)
        provider.validate_table(table, len(self.entries))
        store_directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.event_store = EventStore(store_directory / DATABASE_FILENAME, migrate_in_memory=export_only)
        self.source_store = SourceStore(
            self.event_store, self.upload_directory, table.column_mapping, field_schema.has_optional_regions
        )
        self.export_table = self._complete_table(table)
        if not self.is_positional:
            self._register_uploads()

    @property
    def revision(self) -> int:
        """The store's revision, which increases whenever an event is added or changed."""
        with self.lock:
            self._sync_events()
            return self._revision

    def reload_table(self) -> ExportTable:
        """Read the tables again, so that an export includes edits made to them since startup."""
        if self.is_positional:  # the rows must stay aligned with the features
            return self.export_table.copy()
        return self._complete_table(self.provider.read_tables(self.field_schema, self.content_ids))

    def get_reviews(self) -> dict[str, Review]:
        """Return all reviews, by content id."""
        with self.lock:
            self._sync_events()
            return dict(self._reviews)

    def get_review(self, case_id: str) -> Review:
        with self.lock:
            self._sync_events()
            return self._reviews.get(self.entries[case_id].content_id, Review())

    def get_changed_case_ids(self, revision: int) -> list[str]:
        """Return the ids of the cases whose review changed after `revision`."""
        with self.lock:
            self._sync_events()
            changes = self.event_store.get_events_since(revision)
            content_ids = dict.fromkeys(self._to_content_id(event.case_id) for _, event in changes)
            return [case_id for content_id in content_ids for case_id in self.case_ids_by_content.get(content_id, ())]

    def save_interventions(
        self, case_id: str, interventions: Mapping[str, object], context: RequestContext = RequestContext()
    ) -> int | None:
        """Save `interventions` and return the event's id, or None if all their values are missing."""
        values = self.field_schema.normalize_interventions(interventions)
        return self._save_event(case_id, values, context) if values else None

    def save_decision(
        self,
        case_id: str,
        label: str | None,
        context: RequestContext = RequestContext(),
        labels: Mapping[str, object] | None = None,
    ) -> int:
        """Save the class `label`, or the yes/no `labels`, as the reader's decision and return the event's id."""
        return self._save_event(case_id, self.field_schema.normalize_decision(label, labels), context)

    def confirm_replacement(
        self,
        case_id: str,
        field_name: str,
        old_values: Sequence[str],
        new_value: str,
        context: RequestContext = RequestContext(),
    ) -> int:
        """Allow the export to replace the table's `old_values` with the readers' `new_value`; return the event's id.

        Both must match the current state, so that a stale client cannot confirm values that it has not displayed.
        """
        field = self.field_schema.resolve_field(field_name)
        with self.lock:
            if self.get_review(case_id).agreed_values.get(field) != new_value:
                raise InputError(
                    f"cannot replace {field_name!r}: the readers' value is not {new_value!r}. Reload the case"
                )
            table_values = self.export_table.get_case_values(self.entries[case_id].content_id, field)
            differing_values = [value for value in table_values if value != new_value]
            if not differing_values or set(old_values) != set(differing_values):
                raise InputError(
                    f"cannot replace {field_name!r}: the table's values do not match "
                    f"{format_list(map(repr, old_values))}"
                )
            return self._save_event(case_id, {field: new_value}, context, differing_values)

    def undo_event(self, case_id: str, event_id: int | None = None, context: RequestContext = RequestContext()) -> None:
        """Undo `event_id`, by default the reader's latest event. A named reader's event is undone only by them."""
        review = self.get_review(case_id)
        if event_id is None:
            events = review.filter_by_reader(context.reader).active_events[-1:] or review.active_events[-1:]
        else:
            events = [event for event in review.events if event.id == event_id]
            if not events:
                raise InputError(f"case {case_id} has no event {event_id}")
        for event in events:
            if event.context.reader not in (context.reader, ANONYMOUS_READER):
                raise InputError(f"event {event.id} can be undone only by its reader, {event.context.reader}")
            self.event_store.undo_event(event.id)

    def rename_reader(self, old_name: str, new_name: str) -> None:
        """Reassign the events of `old_name`, which must be a generated name, to `new_name`."""
        if not GENERATED_READER_NAME.fullmatch(old_name) or not new_name.split():
            raise InputError(
                f"cannot rename reader {old_name!r} to {new_name!r}: the old name must be a generated one, and the new "
                "name must not be empty"
            )
        self.event_store.rename_reader(old_name, " ".join(new_name.split()))

    def verify_case(self, case_id: str) -> None:
        """Raise StaleCaseError if the case's file is missing or modified. A modified file becomes a new case."""
        with self.lock:
            if case_id in self._stale_errors:
                raise self._stale_errors[case_id].with_traceback(None)
            entry = self.entries[case_id]
            content_id = entry.content_id if entry.source is None else self.content_ids.get_content_id(entry.source)
            if content_id == entry.content_id or (content_id is None and not entry.is_readable):
                return
            if content_id is None:
                raise StaleCaseError(
                    f"{entry.file_description} was moved or deleted: restore it to its path. Its review events are "
                    "retained."
                )
            new_input = CaseInput(entry.name, entry.source, content_id, entry.case_name)
            successor = self._register_case(new_input, entry.is_upload)
            self._unregister_case(case_id)
            self.export_table = self.reload_table()
            self._handle_file_change(entry, successor)
            message = f"{entry.file_description} was modified, so it is a new case. Earlier reviews do not apply."
            self._stale_errors[case_id] = StaleCaseError(message, successor.id)
            raise self._stale_errors[case_id]

    def load_image_source(self, case_id: str, index: int) -> Source:
        """Load the case's image `index` as `load_source` does, and verify that the case's content is unchanged."""
        entry = self.entries[case_id]
        if entry.source is None:
            raise InputError(f"case {case_id} is a row of features and has no image")
        source = list_images(entry.source)[index]
        loaded_source = load_source(source)
        is_unloaded = get_source_paths(loaded_source) == get_source_paths(source)  # a volume stays a path
        is_loaded_intact = is_unloaded or compute_content_id(loaded_source) == self.content_ids.get_content_id(source)
        if not is_loaded_intact or self.content_ids.get_content_id(entry.source) != entry.content_id:
            raise StaleCaseError(f"{entry.file_description} was modified: reload the case.")
        return loaded_source

    def _complete_table(self, table: ExportTable) -> ExportTable:
        """Match the rows of a positional `table` to the cases, appending rows if it has too few."""
        if table.is_positional:
            for index, entry in enumerate(self.entries.values()):
                if index == len(table.rows):
                    table.add_named_row(entry.name)
                table.rows_by_content[entry.content_id] = [table.rows[index]]
        return table

    def _handle_file_change(self, old_entry: CaseEntry, new_entry: CaseEntry) -> None:
        """Update a subclass's state after `new_entry` has replaced `old_entry`."""

    def _register_case(self, case_input: CaseInput, is_upload: bool = False) -> CaseEntry:
        name, source, content_id, case_name = case_input
        digest = content_id or hashlib.sha256((case_name or name).encode()).hexdigest()[:CONTENT_ID_LENGTH]
        self._duplicate_counts[digest] += 1
        case_id = digest if self._duplicate_counts[digest] == 1 else f"{digest}-{self._duplicate_counts[digest]}"
        is_readable = content_id is not None
        entry = CaseEntry(case_id, self._to_content_id(case_id), name, source, is_readable, is_upload, case_name)
        self.entries[case_id] = entry
        self.case_ids_by_content.setdefault(entry.content_id, []).append(case_id)
        return entry

    def _unregister_case(self, case_id: str) -> None:
        self.case_ids_by_content[self.entries.pop(case_id).content_id].remove(case_id)
        self.case_list_version = secrets.token_hex(8)

    def _register_uploads(self) -> None:
        for filename, original_name in self.event_store.get_uploads().items():
            content_id = get_upload_id(filename)
            source = self.source_store.load_source(content_id, self.upload_directory / filename, original_name)
            if source is not None and content_id not in self.case_ids_by_content:
                self._register_case(CaseInput(original_name, source, content_id), is_upload=True)

    def _to_content_id(self, case_id: str) -> str:
        """Strip the duplicate suffix of `case_id`. Equal feature rows keep it, since they may be different images."""
        return case_id if self.is_positional else case_id.partition("-")[0]

    def _sync_events(self) -> None:
        """Apply to the cached reviews the events that any process has added or changed since the last call."""
        for revision, event in self.event_store.get_events_since(self._revision):
            self._revision = revision
            content_id = self._to_content_id(event.case_id)
            events_by_id = {cached.id: cached for cached in self._reviews.get(content_id, Review()).events}
            events_by_id[event.id] = event
            self._reviews[content_id] = Review(tuple(events_by_id[event_id] for event_id in sorted(events_by_id)))

    def _save_event(
        self, case_id: str, values: Mapping[str, str], context: RequestContext, replaced_values: Sequence[str] = ()
    ) -> int:
        with self.lock:
            self.verify_case(case_id)
            entry = self.entries[case_id]
            image_path = entry.name
            if entry.source is not None:
                self.source_store.save_source(entry.content_id, entry.source)
                image_path = escape_surrogates(str(get_source_paths(entry.source)[0].absolute()))
            interventions = {field: value for field, value in values.items() if field != LABEL_FIELD}
            decision = values.get(LABEL_FIELD)
            context = replace(context, is_blind=self.get_review(case_id).is_blind_for(context))
            return self.event_store.add_event(
                case_id, image_path, self.model_identity, interventions, decision, context, replaced_values
            )
