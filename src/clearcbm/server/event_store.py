"""Review events, the state of a case that they determine, and their SQLite store.

No event is ever deleted, so the store is also an audit trail.
"""

import json
import sqlite3
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from clearcbm.utils.errors import InputError, format_option

LABEL_FIELD = ""  # the field that holds a decision; other fields are named after a concept or a covariate's column
ANONYMOUS_READER = "unnamed"

DATABASE_FILENAME = "reviews.sqlite"
# A commit is the deletion of the rollback journal, which only EXTRA syncs. On macOS only fullfsync reaches the disk.
DURABILITY_PRAGMAS = "PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON;"
# MIGRATIONS[n] upgrades schema version n to n + 1. A new store has version 0.
MIGRATIONS = (
    """
    CREATE TABLE IF NOT EXISTS events (
        id INTEGER PRIMARY KEY, case_id TEXT NOT NULL, image TEXT NOT NULL, time TEXT NOT NULL, model TEXT NOT NULL,
        edits TEXT NOT NULL, decision TEXT, undone TEXT);
    CREATE TABLE IF NOT EXISTS uploads (file TEXT PRIMARY KEY, name TEXT NOT NULL)
    """,
    f"""
    ALTER TABLE events ADD replaces TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE events ADD reader TEXT NOT NULL DEFAULT '{ANONYMOUS_READER}';
    ALTER TABLE events ADD session TEXT;
    ALTER TABLE events ADD request TEXT;
    ALTER TABLE events ADD seen INTEGER;
    ALTER TABLE events ADD blind INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE events ADD settles INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE events ADD revision INTEGER NOT NULL DEFAULT 0;
    UPDATE events SET revision = id;
    CREATE INDEX events_by_revision ON events (revision);
    CREATE UNIQUE INDEX events_by_request ON events (request);
    ALTER TABLE uploads ADD removed TEXT;
    CREATE TABLE IF NOT EXISTS regions (case_id TEXT PRIMARY KEY, region TEXT NOT NULL);
    CREATE TABLE splits (case_id TEXT PRIMARY KEY, split TEXT NOT NULL);
    CREATE TABLE exports (sha256 TEXT PRIMARY KEY)
    """,
    "CREATE TABLE IF NOT EXISTS bags (case_id TEXT PRIMARY KEY, name TEXT, images TEXT NOT NULL)",
)
SCHEMA_VERSION = len(MIGRATIONS)
NEXT_REVISION_SQL = "(SELECT coalesce(max(revision), 0) + 1 FROM events)"


def get_label_field(label_name: str) -> str:
    """Return the field of a yes/no label's decision. No concept or covariate has a name that starts with a space."""
    return f" {label_name}"


def is_decision_field(field: str) -> bool:
    """Return whether `field` is LABEL_FIELD, or that of a yes/no label."""
    return field == LABEL_FIELD or field.startswith(" ")


@dataclass(frozen=True)
class RequestContext:
    """The reader who sends a request, and the state of their client. An API client may omit every field."""

    reader: str = ANONYMOUS_READER
    session_id: str | None = None  # one browser tab
    request_id: str | None = None  # an idempotency key, which a retry repeats
    last_seen_event_id: int | None = None  # the case's latest event that the reader was shown; None means all
    is_blind: bool = False  # predictions, the table's annotations and other readers' events are hidden
    resolves_conflict: bool = False  # the event overrides those of other readers


@dataclass(frozen=True)
class Event:
    """Interventions or a decision. An event with neither marks the image's annotation as finished."""

    id: int
    case_id: str
    image_path: str  # at the time of the event
    timestamp: str
    interventions: dict[str, str]  # and the decisions on yes/no labels, by field
    decision: str | None
    undo_timestamp: str | None
    replaced_values: tuple[str, ...]  # the table's values that the reader confirmed to be wrong
    context: RequestContext

    @property
    def values(self) -> dict[str, str]:
        """The interventions and the decision, by field."""
        return self.interventions if self.decision is None else {**self.interventions, LABEL_FIELD: self.decision}

    @property
    def has_decision(self) -> bool:
        return any(map(is_decision_field, self.values))

    def supersedes_event(self, earlier: "Event") -> bool:
        """Return whether this event overrides `earlier`.

        That requires `earlier` to have been displayed, or saved in the same session. Overriding another reader also
        requires `resolves_conflict`.
        """
        context = self.context
        was_seen = context.last_seen_event_id is None or earlier.id <= context.last_seen_event_id
        if earlier.context.reader != context.reader:
            return was_seen and context.resolves_conflict
        return was_seen or context.session_id == earlier.context.session_id


@dataclass(frozen=True)
class Review:
    """The events of one case in id order, including undone ones."""

    events: tuple[Event, ...] = ()

    @cached_property
    def active_events(self) -> list[Event]:
        """The events that have not been undone."""
        return [event for event in self.events if not event.undo_timestamp]

    @cached_property
    def effective_events(self) -> dict[str, list[Event]]:
        """The active events that no later event supersedes, by field."""
        by_field: dict[str, list[Event]] = {}
        for event in self.active_events:
            for field in event.values:
                remaining = [earlier for earlier in by_field.get(field, ()) if not event.supersedes_event(earlier)]
                by_field[field] = [*remaining, event]
        return by_field

    @cached_property
    def agreed_values(self) -> dict[str, str]:
        """The value of each field whose effective events all agree."""
        distinct_values = {
            field: {event.values[field] for event in events} for field, events in self.effective_events.items()
        }
        return {field: values.pop() for field, values in distinct_values.items() if len(values) == 1}

    @property
    def conflicts(self) -> dict[str, list[Event]]:
        return {field: events for field, events in self.effective_events.items() if field not in self.agreed_values}

    @property
    def decision(self) -> str | None:
        return self.agreed_values.get(LABEL_FIELD)

    @property
    def interventions(self) -> dict[str, str]:
        return {field: value for field, value in self.agreed_values.items() if not is_decision_field(field)}

    @property
    def label_decisions(self) -> dict[str, str]:
        """{label: yes, no or unknown}, for a multilabel model."""
        return {field[1:]: value for field, value in self.agreed_values.items() if field and is_decision_field(field)}

    @property
    def is_finished(self) -> bool:
        return any(not event.values for event in self.active_events)

    @property
    def readers(self) -> list[str]:
        return list(dict.fromkeys(event.context.reader for event in self.active_events))

    @cached_property
    def blind_review(self) -> "Review":
        """The review that consists of the events saved in blind mode."""
        return Review(tuple(event for event in self.events if event.context.is_blind))

    @property
    def last_modified(self) -> str:
        """The timestamp of the latest event or undo. An export writes it to the case's row."""
        return max(_get_timestamps(self.events))

    def filter_by_reader(self, reader: str) -> "Review":
        return Review(tuple(event for event in self.events if event.context.reader == reader))

    def is_blind_for(self, context: RequestContext) -> bool:
        """Return whether the reader is still blinded. Their first decision unblinds them, even if it is undone."""
        reader_events = self.filter_by_reader(context.reader).events
        return context.is_blind and all(event.context.is_blind and not event.has_decision for event in reader_events)

    def get_replaceable_values(self, field: str, export_timestamp: str) -> set[str]:
        """Return the table values of `field` that the agreed value may replace, in a row with `export_timestamp`.

        A confirmation expires when the agreed value changes. It also expires once exported, because a later difference
        is a manual edit of the export.
        """
        exported_until = export_timestamp if self._has_timestamp(export_timestamp) else ""
        replaceable_values: set[str] = set()
        for event in self.active_events:
            if field in event.values and event.values[field] != self.agreed_values.get(field):
                replaceable_values = set()
            elif field in event.values and event.timestamp > exported_until:
                replaceable_values.update(event.replaced_values)
        return replaceable_values

    def was_exported(self, field: str, export_timestamp: str) -> bool:
        """Return whether a row with `export_timestamp` was exported after the last change to `field`."""
        field_timestamps = _get_timestamps(event for event in self.events if field in event.values)
        return self._has_timestamp(export_timestamp) and max(field_timestamps) <= export_timestamp

    def get_values_undone_since(self, export_timestamp: str) -> dict[str, str]:
        """Return, by field, the values exported at `export_timestamp` that were since undone and not replaced."""
        if not self._has_timestamp(export_timestamp):
            return {}
        return {
            field: value
            for event in self.events
            if event.undo_timestamp and event.timestamp <= export_timestamp < event.undo_timestamp
            for field, value in event.values.items()
            if field not in self.agreed_values
        }

    def _has_timestamp(self, timestamp: str) -> bool:
        return timestamp in _get_timestamps(self.events)


class StoredImage(NamedTuple):
    """One image of a case. A path is absolute, or relative to the upload directory."""

    image: str
    region: str
    view: int
    name: str


class StoredBag(NamedTuple):
    name: str | None  # the case's id in its table
    images: list[StoredImage]


class EventStore:
    """The SQLite database of a review. Every write is durable before its method returns."""

    def __init__(self, path: Path, migrate_in_memory: bool = False) -> None:
        """Open the database at `path`. With `migrate_in_memory`, an old schema is upgraded without a write to disk."""
        self.path = path
        self._lock = threading.Lock()
        try:
            self._connection = _open_connection(path)
            version = _get_schema_version(self._connection)
            if version > SCHEMA_VERSION:
                raise InputError(
                    f"{path} has schema version {version}, from a newer clearcbm, and this version supports up to "
                    f"{SCHEMA_VERSION}: upgrade clearcbm"
                )
            if version < SCHEMA_VERSION:
                self._migrate_schema(migrate_in_memory)
        except sqlite3.Error as error:
            raise InputError(
                f"{path} cannot be opened ({error}): free disk space, restore it from a backup, or pass another "
                f"directory as {format_option('store')}"
            ) from None

    def add_event(
        self,
        case_id: str,
        image_path: str,
        model_identity: str,
        interventions: Mapping[str, str],
        decision: str | None = None,
        context: RequestContext = RequestContext(),
        replaced_values: Sequence[str] = (),
    ) -> int:
        """Insert an event and return its id. If `context.request_id` already has an event, return that event's id."""
        row = {
            "case_id": case_id,
            "image": image_path,
            "time": _get_current_timestamp(),
            "model": model_identity,
            "decision": decision,
            "edits": json.dumps(interventions),
            "replaces": json.dumps(replaced_values),
            "reader": context.reader,
            "session": context.session_id,
            "request": context.request_id,
            "seen": context.last_seen_event_id,
            "blind": context.is_blind,
            "settles": context.resolves_conflict,
        }
        statement = f"""
            INSERT INTO events ({", ".join(row)}, revision) VALUES ({"?, " * len(row)}{NEXT_REVISION_SQL})
            ON CONFLICT (request) DO NOTHING"""
        with self._lock:
            cursor = self._execute_statement(statement, *row.values())
            if cursor.rowcount and cursor.lastrowid:
                return cursor.lastrowid
        return self._run_query("SELECT id FROM events WHERE request = ?", context.request_id)[0][0]

    def undo_event(self, event_id: int) -> None:
        statement = f"UPDATE events SET undone = ?, revision = {NEXT_REVISION_SQL} WHERE id = ? AND undone IS NULL"
        self._run_query(statement, _get_current_timestamp(), event_id)

    def rename_reader(self, old_name: str, new_name: str) -> None:
        statement = f"UPDATE events SET reader = ?, revision = {NEXT_REVISION_SQL} WHERE reader = ?"
        self._run_query(statement, new_name, old_name)

    def get_events_since(self, revision: int) -> list[tuple[int, Event]]:
        """Return (revision, event) for each event that any process added or changed after `revision`."""
        rows = self._run_query("SELECT * FROM events WHERE revision > ? ORDER BY revision", revision)
        return [(row["revision"], _decode_event(row)) for row in rows]

    def add_upload(self, filename: str, original_name: str) -> None:
        statement = "INSERT INTO uploads (file, name) VALUES (?, ?) ON CONFLICT (file) DO UPDATE SET removed = NULL"
        self._run_query(statement, filename, original_name)

    def remove_upload(self, filename: str) -> None:
        self._run_query("UPDATE uploads SET removed = ? WHERE file = ?", _get_current_timestamp(), filename)

    def get_uploads(self, is_removed: bool = False) -> dict[str, str]:
        """Return each upload's original name, by its filename in the store."""
        statement = "SELECT file, name FROM uploads WHERE (removed NOTNULL) = ? ORDER BY rowid"
        return dict(self._run_query(statement, is_removed))

    def set_region(self, content_id: str, region: str) -> None:
        """Store `region`: a box, or a mask's path that is absolute or relative to the upload directory."""
        if not self._run_query("SELECT 1 FROM regions WHERE case_id = ? AND region = ?", content_id, region):
            self._run_query("INSERT OR REPLACE INTO regions VALUES (?, ?)", content_id, region)

    def get_region(self, content_id: str) -> str:
        """Return the region of `content_id`, or "" if it has none."""
        rows = self._run_query("SELECT region FROM regions WHERE case_id = ?", content_id)
        return rows[0][0] if rows else ""

    def set_bag(self, content_id: str, bag: StoredBag) -> None:
        row = (content_id, bag.name, json.dumps([image._asdict() for image in bag.images]))
        if not self._run_query("SELECT 1 FROM bags WHERE case_id = ? AND name IS ? AND images = ?", *row):
            self._run_query("INSERT OR REPLACE INTO bags VALUES (?, ?, ?)", *row)

    def get_bag(self, content_id: str) -> StoredBag | None:
        for name, images in self._run_query("SELECT name, images FROM bags WHERE case_id = ?", content_id):
            return StoredBag(name, [StoredImage(**image) for image in json.loads(images)])
        return None

    def add_splits(self, splits: Mapping[str, str]) -> None:
        self._run_query("INSERT OR IGNORE INTO splits SELECT key, value FROM json_each(?)", json.dumps(splits))

    def get_splits(self) -> dict[str, str]:
        return dict(self._run_query("SELECT case_id, split FROM splits"))

    def add_export(self, sha256: str) -> None:
        self._run_query("INSERT OR IGNORE INTO exports VALUES (?)", sha256)

    def has_export(self, sha256: str) -> bool:
        return bool(self._run_query("SELECT 1 FROM exports WHERE sha256 = ?", sha256))

    def _migrate_schema(self, in_memory: bool) -> None:
        """Apply the pending migrations in one transaction, so that a failure leaves the old version intact."""
        if in_memory:
            with closing(self._connection) as file_connection:
                self._connection = _open_connection(":memory:")
                file_connection.backup(self._connection)
        with self._connection as connection:
            connection.execute("BEGIN IMMEDIATE")
            for migration in MIGRATIONS[_get_schema_version(connection) :]:
                for statement in migration.split(";"):
                    connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")

    def _run_query(self, statement: str, *parameters: object) -> list[Any]:
        with self._lock:
            return self._execute_statement(statement, *parameters).fetchall()

    def _execute_statement(self, statement: str, *parameters: object) -> sqlite3.Cursor:
        try:
            return self._connection.execute(statement, parameters)
        except sqlite3.Error as error:
            raise OSError(f"the write was not committed, because a query on {self.path} failed: {error}") from None


def _open_connection(path: Path | str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=10, isolation_level=None, check_same_thread=False)
    connection.row_factory = sqlite3.Row
    connection.executescript(DURABILITY_PRAGMAS)
    return connection


def _get_schema_version(connection: sqlite3.Connection) -> int:
    return connection.execute("PRAGMA user_version").fetchone()[0]


def _decode_event(row: sqlite3.Row) -> Event:
    return Event(
        id=row["id"],
        case_id=row["case_id"],
        image_path=row["image"],
        timestamp=row["time"],
        interventions=json.loads(row["edits"]),
        decision=row["decision"],
        undo_timestamp=row["undone"],
        replaced_values=tuple(json.loads(row["replaces"])),
        context=RequestContext(
            reader=row["reader"],
            session_id=row["session"],
            request_id=row["request"],
            last_seen_event_id=row["seen"],
            is_blind=bool(row["blind"]),
            resolves_conflict=bool(row["settles"]),
        ),
    )


def _get_timestamps(events: Iterable[Event]) -> list[str]:
    return [timestamp for event in events for timestamp in (event.timestamp, event.undo_timestamp) if timestamp]


def _get_current_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
