"""Atomicity and durability of saves, under kills, I/O errors and simulated file systems."""

import errno
import itertools
import json
import os
import shutil
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from support.file_systems import run_until_killed, simulate_power_failures, simulate_smb, simulate_windows
from support.helpers import REPOSITORY, read_rows

import clearcbm as cc
from clearcbm.serialization.model_directory import load_model, save_model
from clearcbm.utils.files import JOURNAL, LOCK_FILE, NEW_FILES, OLD_FILES, replace_atomically, write_text

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
V1 = REPOSITORY / "tests/compatibility/released/v1"


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != LOCK_FILE)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_visible_files(directory):
    return {name: content for name, content in read_files(directory).items() if not name.startswith(".")}


class SavedModel:
    """A model with small documents, one of which has a unique name. `files` is the expected content after a save."""

    def __init__(self, name, directory):
        self.model = cc.load(V1 / name).calibrated_model
        report = f'<meta name="clearcbm-files" content="classes.csv {name}.svg">'
        self.documents = {
            "report.html": report,
            "README.md": name,
            "report-classes.csv": name,
            f"report-{name}.svg": "",
        }
        self.directory = directory / name
        self.identity = self.save(self.directory).identity
        (self.directory / "notes.txt").write_text("the user's file")
        self.files = read_files(self.directory)

    def save(self, directory):
        return save_model(self.model, directory, self.documents)


@pytest.fixture(scope="module")
def old_model(tmp_path_factory):
    return SavedModel("fine-tuned", tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="module")
def new_model(tmp_path_factory):
    return SavedModel("weighted", tmp_path_factory.mktemp("new"))


def assert_consistent(directory, *models):
    """Assert that `directory` loads as the one of `models` that its report describes, and return that model."""
    report = (directory / "report.html").read_text()
    [expected] = [model for model in models if model.documents["report.html"] == report]
    assert load_model(directory).identity == expected.identity
    assert read_visible_files(directory) == expected.files
    return expected


@pytest.mark.parametrize("is_reversed", [False, True])
def test_kill_at_any_step_leaves_a_consistent_model(old_model, new_model, tmp_path, is_reversed):
    if is_reversed:
        old_model, new_model = new_model, old_model
    outcomes = []
    for step in itertools.count():
        directory = shutil.copytree(old_model.directory, tmp_path / str(step))
        if not run_until_killed(partial(new_model.save, directory), step):
            break
        outcomes.append(assert_consistent(directory, old_model, new_model))
        new_model.save(directory)
        assert read_files(directory) == new_model.files
    assert [model for model, _ in itertools.groupby(outcomes)] == [old_model, new_model]


def kill_before_commit(old_model, new_model, directory, monkeypatch):
    replace = os.replace

    def replace_or_exit(source, target):
        if Path(target) == directory / "report.html":
            os._exit(0)
        replace(source, target)

    shutil.copytree(old_model.directory, directory)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_or_exit)
        run_until_killed(partial(new_model.save, directory), step=float("inf"))
    assert (directory / "model.json").read_bytes() == new_model.files["model.json"]
    return directory


def test_kill_at_any_step_of_a_rollback_preserves_the_old_model(old_model, new_model, tmp_path, monkeypatch):
    interrupted = kill_before_commit(old_model, new_model, tmp_path / "interrupted", monkeypatch)
    for step in itertools.count():
        directory = shutil.copytree(interrupted, tmp_path / str(step))
        was_killed = run_until_killed(partial(load_model, directory), step)
        assert_consistent(directory, old_model)
        if not was_killed:
            break
    assert step > 5


def test_interrupted_save_loads_on_a_read_only_file_system(old_model, new_model, tmp_path, monkeypatch, caplog):
    directory = kill_before_commit(old_model, new_model, tmp_path / "m", monkeypatch)

    def raise_read_only_error(source, target):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(os, "replace", raise_read_only_error)
    assert load_model(directory).identity == new_model.identity
    assert "cannot be rolled back" in caplog.text


def test_rollback_ignores_paths_outside_the_directory(old_model, tmp_path):
    directory = shutil.copytree(old_model.directory, tmp_path / "m")
    (tmp_path / "thesis.tex").write_text("user content")
    for staged in (directory / NEW_FILES / "report.html", directory / OLD_FILES / "link/thesis.tex"):
        write_text(staged, "staged")
    (directory / "link").symlink_to(tmp_path)
    names = ["../thesis.tex", "link/thesis.tex", str(tmp_path / "thesis.tex")]
    write_text(directory / JOURNAL, json.dumps({"commit": "report.html", "restore": names, "delete": names}))
    load_model(directory)
    assert (tmp_path / "thesis.tex").read_text() == "user content"
    assert not (directory / JOURNAL).exists()


def test_first_save_is_atomic_under_a_kill_at_any_step(new_model, tmp_path):
    expected = {f"m/{name}": content for name, content in new_model.files.items() if name != "notes.txt"}
    for step in itertools.count():
        parent = tmp_path / str(step)
        if not run_until_killed(partial(new_model.save, parent / "m"), step):
            break
        assert read_visible_files(parent) in ({}, expected)
        if not (parent / "m").exists():
            new_model.save(parent / "m")
            assert read_files(parent) == expected
    assert step > 5


@pytest.mark.parametrize("operation", ["replace", "fsync"])
def test_error_at_any_step_restores_the_old_files(old_model, new_model, tmp_path, monkeypatch, operation):
    original = getattr(os, operation)
    failure_count = 0

    def fail_once(*arguments):
        if next(call_indices) == step:
            raise OSError(errno.ENOSPC, "No space left on device")
        original(*arguments)

    monkeypatch.setattr(os, operation, fail_once)
    for step in itertools.count():
        call_indices = itertools.count()
        directory = shutil.copytree(old_model.directory, tmp_path / str(step))
        try:
            new_model.save(directory)
        except OSError:
            failure_count += 1
            assert read_files(directory) == old_model.files
        else:
            assert read_files(directory) == new_model.files
        if next(call_indices) <= step:
            break
    assert failure_count > len(new_model.documents)


def test_every_file_is_synced_before_it_is_published(old_model, new_model, tmp_path, monkeypatch):
    directory = shutil.copytree(old_model.directory, tmp_path / "m")
    fsync, replace = os.fsync, os.replace
    synced_inodes = set()
    was_synced = {}

    def record_fsync(descriptor):
        synced_inodes.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def record_replace(source, target):
        was_synced[Path(target)] = os.stat(source).st_ino in synced_inodes
        replace(source, target)

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(os, "replace", record_replace)
    new_model.save(directory)
    assert all(was_synced[directory / name] for name in new_model.files.keys() - {"notes.txt"})


def test_overwriting_a_model_preserves_file_modes(old_model, new_model, tmp_path):
    directory = shutil.copytree(old_model.directory, tmp_path / "m")
    (directory / "report.html").chmod(0o640)
    new_model.save(directory)
    assert (directory / "report.html").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("simulate", [simulate_windows, simulate_smb])
def test_models_and_tables_are_written_and_replaced_on_windows_and_smb(
    cli, old_model, new_model, tmp_path, monkeypatch, simulate
):
    simulate(monkeypatch)
    old_model.save(tmp_path / "m")
    (tmp_path / "m/notes.txt").write_bytes(new_model.files["notes.txt"])
    new_model.save(tmp_path / "m")
    assert read_files(tmp_path / "m") == new_model.files
    for _ in range(2):
        cli("predict", tmp_path / "m", "--features", V1 / "features.npy", "--out", tmp_path / "out.csv")
    assert len(read_rows(tmp_path / "out.csv")) == 5
    assert sorted(os.listdir(tmp_path)) == ["m", "out.csv"]


@pytest.mark.parametrize("name", ["report-classes.csv", "report-fine-tuned.svg", "model.json", "report.html"])
def test_open_file_on_windows_aborts_the_save_without_changes(old_model, new_model, tmp_path, monkeypatch, name):
    directory = shutil.copytree(old_model.directory, tmp_path / "m")
    simulate_windows(monkeypatch)
    with (directory / name).open(), pytest.raises(PermissionError, match=name):
        new_model.save(directory)
    assert read_files(directory) == old_model.files


@pytest.mark.parametrize("simulate", [simulate_windows, simulate_smb])
def test_staged_file_is_removed_only_after_its_process_exits(tmp_path, monkeypatch, simulate):
    simulate(monkeypatch)
    assert run_until_killed(partial(write_text, tmp_path / "out.csv", "killed"), step=4)
    assert list(tmp_path.glob(".*.csv"))
    with replace_atomically(tmp_path / "out.csv") as staged:
        staged.write_text("slow")
        write_text(tmp_path / "out.csv", "quick")
        assert list(tmp_path.glob(".*.csv")) == [staged]
    assert read_files(tmp_path) == {"out.csv": b"slow"}


def test_new_outputs_get_the_default_permissions(new_model, tmp_path):
    (tmp_path / "expected.csv").touch()
    (tmp_path / "expected").mkdir()
    write_text(tmp_path / "actual.csv", "text")
    new_model.save(tmp_path / "actual")
    for suffix in (".csv", ""):
        assert (tmp_path / f"actual{suffix}").stat().st_mode == (tmp_path / f"expected{suffix}").stat().st_mode


def test_file_is_written_on_a_file_system_without_locks(tmp_path, monkeypatch):
    def raise_no_locks_error(descriptor, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", raise_no_locks_error)
    write_text(tmp_path / "out.csv", "text")
    assert read_files(tmp_path) == {"out.csv": b"text"}


RECORD_DECISIONS = """import pathlib, sys
from clearcbm.server import event_store
event_store.DURABILITY_PRAGMAS += {pragma!r}
store = event_store.EventStore(pathlib.Path(sys.argv[1]) / "reviews.sqlite")
for label in "abc":
    store.add_event("case", "image.jpg", "model", {{}}, label)
    print("saved", flush=True)"""


@pytest.mark.skipif(not shutil.which("strace") and not os.environ.get("CI"), reason="strace is not on PATH")
@pytest.mark.parametrize(
    ("pragma", "expected"),
    [("", ["a", "ab", "abc"]), ("PRAGMA synchronous = FULL;", ["", "a", "ab"])],
    ids=["default pragmas", "with SQLite's default, which loses the last event"],
)
def test_every_acknowledged_review_event_survives_a_power_failure(tmp_path, pragma, expected):
    (tmp_path / "store").mkdir()
    decisions = []
    for index, files in enumerate(simulate_power_failures(RECORD_DECISIONS.format(pragma=pragma), tmp_path / "store")):
        (directory := tmp_path / str(index)).mkdir()
        for name, content in files.items():
            (directory / name).write_bytes(content)
        with closing(sqlite3.connect(directory / "reviews.sqlite")) as connection:
            decisions.append("".join(label for (label,) in connection.execute("SELECT decision FROM events")))
    assert decisions == expected
