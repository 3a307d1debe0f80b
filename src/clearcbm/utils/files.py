"""Atomic, durable replacement of one file or several, output path checks and CSV output.

`replace_files` is a transaction. The new files and copies of the old ones are staged in a hidden subdirectory, with a
rollback journal. The new files are then renamed to their targets, and the rename of the last one commits. An
uncommitted transaction is rolled back: immediately after an error, and after a kill by the next process that calls
`lock_directory` or `recover_directory`.
"""

import csv
import glob
import hashlib
import json
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from clearcbm.utils.errors import InputError
from clearcbm.utils.progress import log

CSV_ENCODING = "utf-8-sig"  # without the byte-order mark, Excel misreads non-ASCII text
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
TOKEN_BYTES = 4  # of the random part of a staging path
LOCK_SUFFIX = "-lock"
LOCK_ERRORS = (OSError, NotImplementedError)  # another process holds the lock, or the file system has no locks

LOCK_FILE = ".saving"
STAGING_DIRECTORY = Path(".transaction")
NEW_FILES = STAGING_DIRECTORY / "new"
OLD_FILES = STAGING_DIRECTORY / "old"
JOURNAL = STAGING_DIRECTORY / "journal.json"


def get_cache_directory() -> Path:
    """Return the cache directory for embeddings, converted backbones and checkpoints, creating it with mode 0700."""
    from platformdirs import user_cache_dir

    directory = Path(os.environ.get("CLEARCBM_CACHE") or user_cache_dir("clearcbm")).expanduser()
    try:
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    except OSError as error:
        raise InputError(
            f"cannot create the cache directory {directory} ({error.strerror}): set CLEARCBM_CACHE to a writable "
            "directory"
        ) from None
    return directory


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fsync_file(path: Path) -> None:
    """Flush the content of the file at `path` to stable storage."""
    with path.open("rb+") as file:
        if sys.platform == "darwin":  # on macOS, fsync does not flush the drive's write cache
            import fcntl

            with suppress(OSError):
                fcntl.fcntl(file, fcntl.F_FULLFSYNC)
        os.fsync(file.fileno())


def fsync_directory(directory: Path) -> None:
    """Flush the entries of `directory`. This is a no-op on Windows and some network file systems, which order them."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def reserve_staging_path(target: Path) -> Iterator[Path]:
    """Yield an unused hidden path with the directory and suffix of `target`. Anything left at it is removed on exit.

    The path is locked while in use, so the next writer of `target` can remove what a killed process left. The lock is
    a separate file: SMB refuses writes to a locked file through other descriptors, and Windows cannot rename an open
    file.

    `tempfile` is unsuitable. It creates the path before it can be locked, so a concurrent writer could remove it, and
    with owner-only permissions, which the output would keep.
    """
    from filelock import FileLock

    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_paths(target)
    prefix = f".{target.stem}.{os.urandom(TOKEN_BYTES).hex()}.part"
    staging_path = target.with_name(prefix + target.suffix)
    lock_path = target.with_name(prefix + LOCK_SUFFIX)
    lock = FileLock(lock_path)
    try:
        with suppress(*LOCK_ERRORS):
            lock.acquire()
        yield staging_path
    finally:
        _remove_path(staging_path)
        lock.release()
        _remove_path(lock_path)


def _remove_abandoned_paths(target: Path) -> None:
    """Remove the staging paths of `target` whose lock no process holds."""
    from filelock import FileLock

    pattern = f".{glob.escape(target.stem)}.{'[0-9a-f][0-9a-f]' * TOKEN_BYTES}.part*"
    prefix_length = len(f".{target.stem}..part") + 2 * TOKEN_BYTES
    for path in list(target.parent.glob(pattern)):
        lock_path = path.with_name(path.name[:prefix_length] + LOCK_SUFFIX)
        with suppress(*LOCK_ERRORS):
            with FileLock(lock_path, timeout=0):
                _remove_path(path)
            _remove_path(lock_path)


def _remove_path(path: Path) -> None:
    """Remove a file or a directory tree. Errors are ignored, so that they do not mask the result of the write."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def replace_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a staging path that is fsynced and renamed to `path` if the block succeeds."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"output path {path} is not a regular file: pass a file name")
    with reserve_staging_path(target) as staging_path:
        staging_path.touch()  # an unwritable directory fails here, before the caller computes the content
        yield staging_path
        fsync_file(staging_path)
        if target.exists():
            staging_path.chmod(target.stat().st_mode)
        os.replace(staging_path, target)
    fsync_directory(target.parent)


def write_bytes(path: str | Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with replace_atomically(path) as staging_path:
        staging_path.write_bytes(content)


def write_text(path: str | Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8 and without newline translation."""
    write_bytes(path, text.encode())


def require_suffix(path: Path, suffixes: Sequence[str]) -> None:
    """Raise InputError unless `path` has one of the lowercase `suffixes`."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"output file {path} must end in {' or '.join(suffixes)}")


def check_output_is_not_input(output_path: str | Path, input_paths: Iterable[str | Path | None]) -> None:
    """Raise InputError if `output_path` is the same file as one of `input_paths`, including through a link."""
    if not os.path.exists(output_path):
        return
    for path in input_paths:
        if path and os.path.exists(path) and os.path.samefile(path, output_path):
            raise InputError(f"{output_path} is also an input and would be overwritten: choose another output path")


def escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula. `read_table` removes it."""
    if isinstance(cell, str) and cell.lstrip(" '").startswith(FORMULA_PREFIXES):
        return f"'{cell}"
    return cell


def write_csv_rows(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    csv.writer(file).writerows([escape_formula(cell) for cell in row] for row in rows)


def write_csv(path: str | Path, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` to `path` atomically, with formulas escaped."""
    with replace_atomically(path) as staging_path, staging_path.open("w", encoding=CSV_ENCODING, newline="") as file:
        write_csv_rows(file, rows)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Wait for other writers of `directory`, and roll back any transaction that a killed process left."""
    from filelock import FileLock

    with FileLock(directory / LOCK_FILE):
        _close_transaction(directory)
        yield


def recover_directory(directory: Path) -> None:
    """Make `directory` consistent for a reader. Nothing is locked or written unless a transaction is open."""
    if not (directory / JOURNAL).exists():
        return
    try:
        with lock_directory(directory):
            pass
    except OSError as error:
        log.warning(
            f"A save to {directory} is unfinished and cannot be rolled back ({error}), so its files may come from two "
            "saves. Open it once with write access."
        )


def write_new_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write and fsync `files`, which maps relative paths to contents, in a directory that nothing reads yet."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        fsync_file(path)
    for parent in {parent for name in files for parent in Path(name).parents}:
        fsync_directory(directory / parent)


def replace_files(directory: Path, files: Mapping[str, bytes], obsolete_names: Iterable[str]) -> None:
    """Publish `files` in their order and delete `obsolete_names`. The caller holds `lock_directory`.

    No replaced file is ever absent. Obsolete files are deleted just before the commit, but never before the other files
    are published.
    """
    *other_names, commit_name = files
    replaced_names = [name for name in files if (directory / name).exists()]
    obsolete_names = [name for name in obsolete_names if _is_inside(directory, name) and (directory / name).is_file()]
    journal = {
        "commit": commit_name,
        "restore": [*obsolete_names, *replaced_names],
        "delete": [name for name in other_names if name not in replaced_names],
    }
    try:
        write_new_files(directory / NEW_FILES, files)
        write_new_files(directory / OLD_FILES, {name: (directory / name).read_bytes() for name in replaced_names})
        for name in replaced_names:
            mode = (directory / name).stat().st_mode | stat.S_IWUSR  # Windows cannot delete a read-only staged file
            (directory / NEW_FILES / name).chmod(mode)
            (directory / OLD_FILES / name).chmod(mode)
        write_text(directory / JOURNAL, json.dumps(journal))
        fsync_directory(directory)
        for name in other_names:
            _move_file(directory / NEW_FILES / name, directory / name)
        for name in obsolete_names:
            _move_file(directory / name, directory / OLD_FILES / name)
        _move_file(directory / NEW_FILES / commit_name, directory / commit_name)
    finally:
        _close_transaction(directory)


def _close_transaction(directory: Path) -> None:
    """Roll back unless the transaction has committed, and remove its files. This can be interrupted and repeated."""
    if (directory / JOURNAL).exists():
        journal = json.loads((directory / JOURNAL).read_bytes())
        if (directory / NEW_FILES / journal["commit"]).exists():
            _roll_back(directory, journal["restore"], journal["delete"])
        (directory / JOURNAL).unlink()
        fsync_directory(directory / STAGING_DIRECTORY)
    shutil.rmtree(directory / STAGING_DIRECTORY, ignore_errors=True)


def _roll_back(directory: Path, restored_names: Iterable[str], deleted_names: Iterable[str]) -> None:
    for name in restored_names:
        is_changed = (directory / OLD_FILES / name).exists() and not (directory / NEW_FILES / name).exists()
        if is_changed and _is_inside(directory, name) and _is_inside(directory, OLD_FILES / name):
            _move_file(directory / OLD_FILES / name, directory / name)
    for name in deleted_names:
        if _is_inside(directory, name):
            (directory / name).unlink(missing_ok=True)
    fsync_directory(directory)


def _move_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    os.replace(source, target)
    fsync_directory(target.parent)
    fsync_directory(source.parent)


def _is_inside(directory: Path, name: str | Path) -> bool:
    """Return whether `name` resolves inside `directory`. The journal that supplies `name` is untrusted input."""
    return (directory / name).parent.resolve().is_relative_to(directory.resolve())
