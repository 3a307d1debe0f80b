"""Concurrent saves and mistaken commands never overwrite a user's model, store or inputs."""

import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from support.helpers import COMMAND, make_synthetic_table, read_rows

import clearcbm as cc
from clearcbm.serialization.model_directory import save_model
from clearcbm.server.event_store import EventStore


@pytest.fixture(scope="module")
def other_model_directory(tmp_path_factory):
    model = cc.ConceptBottleneck(seed=1).fit(*make_synthetic_table(150))
    model.save(directory := tmp_path_factory.mktemp("other") / "m")
    return directory


def test_concurrent_saves_are_serialized_and_loads_are_consistent(feature_model, other_model_directory, tmp_path):
    models = [feature_model.model.calibrated_model, cc.load(other_model_directory).calibrated_model]

    def save_repeatedly(model, directory, save_count):
        for _ in range(save_count):
            save_model(model, directory, {"report.html": str(model.options.seed)})

    with ThreadPoolExecutor(2) as pool:
        for attempt in range(12):
            directory = tmp_path / str(attempt)
            futures = [pool.submit(save_repeatedly, model, directory, 1 if attempt % 2 else 6) for model in models]
            while not all(future.done() for future in futures):
                assert not directory.exists() or cc.load(directory).options.seed in (0, 1)
            assert [future.exception() for future in futures] == [None, None]
            assert (directory / "report.html").read_text() == str(cc.load(directory).options.seed)


@pytest.fixture
def review_arguments(feature_model, tmp_path):
    """Return the arguments of a `review` command, up to `--store`, and create a store with one decision."""
    (tmp_path / "store").mkdir()
    EventStore(tmp_path / "store/reviews.sqlite").add_event("some case", "a.jpg", "some model", {}, "nevus")
    return (
        "review",
        feature_model.directory,
        feature_model.table,
        "--features",
        feature_model.features_path,
        "--store",
    )


def test_export_never_overwrites_the_event_store(cli, review_arguments, tmp_path):
    database = tmp_path / "store/reviews.sqlite"
    (tmp_path / "link.csv").symlink_to(database)
    for target in (database, tmp_path / "link.csv"):
        assert "also an input" in cli(*review_arguments, tmp_path / "store", "--export", target, status=2).err
    assert sqlite3.connect(database).execute("SELECT decision FROM events").fetchall() == [("nevus",)]


def test_export_requires_an_existing_store_and_a_csv_suffix(cli, review_arguments, tmp_path):
    assert "no events" in cli(*review_arguments, tmp_path / "stoer", "--export", tmp_path / "e.csv", status=2).err
    assert (
        "must end in .csv" in cli(*review_arguments, tmp_path / "store", "--export", tmp_path / "e.xlsx", status=2).err
    )
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    cli(*review_arguments, tmp_path / "store", "--export", tmp_path / "e.csv")
    assert len(read_rows(tmp_path / "e.csv")) == 600 and b"\r\r" not in (tmp_path / "e.csv").read_bytes()


def test_no_command_overwrites_its_model_or_reference(cli, feature_model, tmp_path):
    directory = shutil.copytree(feature_model.directory, tmp_path / "m")
    inputs = (feature_model.table, "--features", feature_model.features_path)
    pd.DataFrame({"concept_a": ["veil"], "concept_b": "dots", "correlation": 0.5}).to_csv(tmp_path / "heads.csv")
    (tmp_path / "heads-settings.json").touch()
    reference_flags = ("--concept-training", "sant", "--reference", tmp_path / "heads.csv")
    for arguments in (
        ("evaluate", directory, *inputs, "--out", directory / "report.html"),
        (
            "explain",
            directory,
            "--features",
            feature_model.features_path,
            "--row",
            0,
            "--out",
            directory / "report.html",
        ),
        ("calibrate", directory, "--confidence", 0.9, "--out", directory),
        ("study", "heads", *inputs, *reference_flags, "--out", tmp_path),
    ):
        assert "also an input" in cli(*arguments, status=2).err


def test_event_store_requests_a_full_fsync_on_macos(tmp_path):
    assert EventStore(tmp_path / "reviews.sqlite")._run_query("PRAGMA fullfsync")[0][0] == 1


@pytest.mark.parametrize(
    ("redirection", "has_output_file", "status"), [(">&-", False, 2), (">&-", True, 0), ("2>&-", False, 0)]
)
def test_closed_streams_give_no_traceback(feature_model, tmp_path, redirection, has_output_file, status):
    arguments = [
        "predict",
        feature_model.directory,
        "--features",
        feature_model.features_path,
        *(["--out", tmp_path / "p.csv"] if has_output_file else []),
    ]
    process = subprocess.run(
        ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, *arguments], capture_output=True, text=True
    )
    assert process.returncode == status and "Traceback" not in process.stderr
    assert not has_output_file or len(read_rows(tmp_path / "p.csv")) == 600


def test_unwritable_cache_error_names_the_environment_variable(cli, image_model, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CLEARCBM_CACHE", str(tmp_path / "file/cache"))
    assert "set CLEARCBM_CACHE" in cli("predict", image_model.directory, image_model.images[0], status=2).err
