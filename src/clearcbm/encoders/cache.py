"""The embedding cache: one SQLite file for each backbone and runtime, keyed by the digest of an image's content."""

import sqlite3
import threading
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clearcbm.data.fingerprints import PACKED_DTYPE
from clearcbm.encoders.backbone import BackboneSpec
from clearcbm.utils.arrays import FloatArray
from clearcbm.utils.files import get_cache_directory
from clearcbm.utils.progress import log

CACHE_VERSION = 3  # changes with the record's layout, and when the decoder starts to reject a kind of file
CHECKSUM_BYTES = 4
# A stack's record has its own key, so that a model of pictures never finds it, and starts with its instance count.
STACK_KEY_SUFFIX = b"stack"
COUNT_BYTES = 4
FINGERPRINT_BYTES = PACKED_DTYPE.itemsize
# The statements here are fixed, so a plain SQLITE_ERROR means that the schema is corrupt.
CORRUPTION_ERROR_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_TOOBIG)


class CacheEntry(NamedTuple):
    digest: bytes  # of the image's file, with its region if it has one
    fingerprint: bytes
    embedding: FloatArray  # (embedding_dim,) for a picture, and (instances, embedding_dim) for a stack


def open_embedding_cache(backbone: BackboneSpec, runtime_name: str) -> "EmbeddingCache":
    name = f"{backbone.identity}-{runtime_name.replace(' ', '-')}-v{CACHE_VERSION}.sqlite"
    return EmbeddingCache(get_cache_directory() / "embeddings" / name, backbone.preprocessing.reads_stacks)


class EmbeddingCache:
    """Safe to share between threads and processes.

    A corrupt entry is a miss, and a corrupt file is replaced by an empty one. Any other failure, such as a full disk,
    logs a warning and disables the cache for this run.
    """

    def __init__(self, path: Path, reads_stacks: bool = False) -> None:
        self.path = path
        self._key_suffixes = (b"", STACK_KEY_SUFFIX) if reads_stacks else (b"",)
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._is_disabled = False

    def get_entries(self, digests: Sequence[bytes]) -> dict[bytes, CacheEntry]:
        """Return the intact entries of `digests`, by digest. One query binds them all, so pass a few hundred."""
        keys = [digest + suffix for digest in digests for suffix in self._key_suffixes]
        placeholders = ", ".join("?" * len(keys))
        columns = "CAST(digest AS BLOB), CAST(record AS BLOB)"
        rows = self._execute_statement(f"SELECT {columns} FROM records WHERE digest IN ({placeholders})", keys)
        entries = (_unpack_entry(key or b"", record or b"") for key, record in rows)
        return {entry.digest: entry for entry in entries if entry}

    def put_entries(self, entries: Sequence[CacheEntry]) -> None:
        if entries:
            placeholders = ", ".join(["(?, ?)"] * len(entries))
            values = [value for entry in entries for value in _pack_entry(entry)]
            self._execute_statement(f"INSERT OR REPLACE INTO records VALUES {placeholders}", values)

    def _execute_statement(self, statement: str, values: list[bytes]) -> list[tuple[bytes | None, ...]]:
        with self._lock:
            if self._is_disabled:
                return []
            try:
                try:
                    return self._get_connection().execute(statement, values).fetchall()
                except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
                    self._recover_from_error(error)
                    return self._get_connection().execute(statement, values).fetchall()
            except (sqlite3.Error, OSError) as error:
                self._is_disabled = True
                log.warning(f"Continuing without the cache: {error}. Free some space, or delete {self.path}")
                return []

    def _recover_from_error(self, error: Exception) -> None:
        # Python fails to decode SQLite's message when that quotes a damaged schema, and then there is no code.
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)
        was_replaced = code == sqlite3.SQLITE_READONLY_DBMOVED
        is_corrupt = (code & 0xFF) in CORRUPTION_ERROR_CODES
        if not (is_corrupt or was_replaced):
            raise error
        if self._connection is not None:
            self._connection.close()
            self._connection = None
        if is_corrupt:
            log.warning(f"The cache in {self.path} was damaged, so its images are embedded again.")
            self.path.unlink(missing_ok=True)

    def _get_connection(self) -> sqlite3.Connection:
        if self._connection is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # The default rollback journal also works on network file systems; a write-ahead log does not.
            self._connection = sqlite3.connect(self.path, timeout=120, isolation_level=None, check_same_thread=False)
            self._connection.execute("CREATE TABLE IF NOT EXISTS records (digest BLOB PRIMARY KEY, record BLOB)")
        return self._connection


def _pack_entry(entry: CacheEntry) -> tuple[bytes, bytes]:
    """Return the key and the record of `entry`."""
    key = entry.digest
    body = entry.fingerprint + entry.embedding.astype("<f4").tobytes()
    if entry.embedding.ndim == 2:
        key += STACK_KEY_SUFFIX
        body = len(entry.embedding).to_bytes(COUNT_BYTES) + body
    return key, _compute_checksum(key, body) + body


def _unpack_entry(key: bytes, record: bytes) -> CacheEntry | None:
    body = record[CHECKSUM_BYTES:]
    if record[:CHECKSUM_BYTES] != _compute_checksum(key, body):
        return None
    shape: tuple[int, ...] = (-1,)
    if key.endswith(STACK_KEY_SUFFIX):
        shape, body = (int.from_bytes(body[:COUNT_BYTES]), -1), body[COUNT_BYTES:]
    embedding = np.frombuffer(body, dtype="<f4", offset=FINGERPRINT_BYTES).reshape(shape)
    return CacheEntry(key.removesuffix(STACK_KEY_SUFFIX), body[:FINGERPRINT_BYTES], embedding)


def _compute_checksum(key: bytes, body: bytes) -> bytes:
    """Compute a CRC of `key` and `body`, so that a corrupt index cannot return the embedding of another image."""
    return zlib.crc32(body, zlib.crc32(key)).to_bytes(CHECKSUM_BYTES)
