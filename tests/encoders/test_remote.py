import importlib
import os
import shutil
import signal

import pytest

import clearcbm as cc
from clearcbm.encoders import remote
from clearcbm.encoders.remote import RemoteEmbedder

pytestmark = pytest.mark.full


def test_run_survives_a_killed_worker_and_a_rerun_uses_the_cache(
    cli, image_model, backbone, scheduler, tmp_path, monkeypatch
):
    address, client = scheduler
    directory = shutil.copytree(image_model.table.parent / "images", tmp_path / "images")
    (directory / "synthetic-100.jpg").write_bytes(b"broken")
    local_output = cli("predict", image_model.directory, directory, status=3).out
    pids_to_kill = list(client.run(os.getpid).values())[:1]
    embedded = []
    cache_results = RemoteEmbedder._cache_results

    def record_results_and_kill_worker(self, runtime_name, results):
        if pids_to_kill:
            os.kill(pids_to_kill.pop(), signal.SIGKILL)
        embedded.extend(results)
        return cache_results(self, runtime_name, results)

    monkeypatch.setenv("CLEARCBM_CACHE", str(tmp_path / "cache"))  # empty, and not the workers'
    monkeypatch.setattr(remote, "SHARD_SIZE", 8)
    monkeypatch.setattr(RemoteEmbedder, "_cache_results", record_results_and_kill_worker)
    command = ("predict", image_model.directory, directory, "--scheduler", address)
    assert cli(*command, status=3).out == local_output
    assert len(embedded) == 240 and not pids_to_kill

    embedded.clear()
    assert cli(*command, status=3).out == local_output
    assert len(embedded) == 1  # the broken file

    shutil.copy(image_model.images[1], directory / "synthetic-000.jpg")
    assert cli(*command, status=3).out == cli("predict", image_model.directory, directory, status=3).out != local_output
    cli("fit", image_model.table, "--out", tmp_path / "m", "--backbone", backbone, "--scheduler", address)
    assert cc.load(tmp_path / "m").identity == image_model.model.identity


def test_worker_with_another_version_is_rejected(cli, image_model, scheduler):
    address, client = scheduler
    worker = min(client.nthreads())
    client.run(lambda: setattr(importlib.import_module("clearcbm"), "__version__", "0.0.1"), workers=[worker])
    stderr = cli("predict", image_model.directory, image_model.images[0], "--scheduler", address, status=2).err
    assert f"{worker} has clearcbm 0.0.1: install clearcbm {cc.__version__}" in stderr


def test_images_that_crash_workers_raise_an_input_error(cli, image_model, scheduler, monkeypatch):
    address, client = scheduler
    client.run_on_scheduler(lambda dask_scheduler: setattr(dask_scheduler, "allowed_failures", 0))
    monkeypatch.setattr(remote, "_hash_shard", lambda *_: os._exit(1))
    stderr = cli("predict", image_model.directory, image_model.images[0], "--scheduler", address, status=2).err
    assert "workers terminated on the same images" in stderr
