import os
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings
from support.helpers import make_synthetic_table, save_backbone

import clearcbm as cc
from clearcbm.cli.main import main
from clearcbm.data.datasets.synthetic import write_demo

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

FULL_MODULE_MARKER = re.compile(r"^pytestmark = .*pytest\.mark\.full", re.MULTILINE)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the tests that need no torch and no real data")


def pytest_ignore_collect(collection_path, config):
    """With --quick, skip modules marked `full` without importing them, since their imports may not be installed."""
    if config.getoption("quick") and collection_path.match("test_*.py"):
        return bool(FULL_MODULE_MARKER.search(collection_path.read_text(encoding="utf-8"))) or None
    return None


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.stem != "test_real_data")  # the longest file starts first
    if config.getoption("quick"):
        full_fixtures = {"backbone", "real_data"}
        items[:] = [
            item for item in items if not (full_fixtures & set(item.fixturenames) or item.get_closest_marker("full"))
        ]


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    """An empty cache for the run. Its xdist workers share it, so that each backbone is converted once."""
    directory = tmp_path_factory.getbasetemp()
    os.environ["CLEARCBM_CACHE"] = str(
        (directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory) / "cache"
    )


@pytest.fixture
def cli(capsys):
    """Run a command in this process and check its exit status."""

    def run_command(*arguments, status=0):
        capsys.readouterr()
        actual_status = main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert actual_status == status, output.err
        return output

    return run_command


@pytest.fixture
def tf32_backends():
    """torch's convolution and matmul settings, with TF32 enabled as a caller might have it."""
    import torch

    backends = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    previous = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "tf32"
    yield backends
    for backend, precision in zip(backends, previous, strict=True):
        backend.fp32_precision = precision


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="session")
def image_model(tmp_path_factory, backbone):
    """Synthetic images, their table, and a model fitted on them with a tiny backbone."""
    directory = tmp_path_factory.mktemp("image_model")
    table = write_demo(directory / "data", image_count=240)
    model = cc.ConceptBottleneck(backbone=backbone).fit(table)
    model.save(directory / "model")
    images = sorted(directory.rglob("*.jpg"))
    return SimpleNamespace(table=table, model=model, directory=directory / "model", images=images)


@pytest.fixture(scope="session")
def feature_model(tmp_path_factory):
    """A synthetic table with features, and a model fitted on them."""
    directory = tmp_path_factory.mktemp("feature_model")
    frame, features = make_synthetic_table()
    frame.to_csv(table := directory / "cases.csv", index=False)
    np.save(features_path := directory / "features.npy", features)
    model = cc.ConceptBottleneck().fit(cc.read_table(table, features=features_path))
    model.save(directory / "model")
    return SimpleNamespace(
        frame=frame,
        features=features,
        table=table,
        features_path=features_path,
        model=model,
        directory=directory / "model",
    )


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("CLEARCBM_DATA"):
        abort_test = pytest.fail if os.environ.get("CI") else pytest.skip
        abort_test("set CLEARCBM_DATA to a directory with wbcatt/, cub100/, skincon/, breast/ and milk/")
    return Path(os.environ["CLEARCBM_DATA"])


@pytest.fixture
def scheduler(tmp_path):
    """A real scheduler with two worker processes, on loopback."""
    from distributed import Client, LocalCluster

    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**settings, local_directory=tmp_path / "dask") as cluster, Client(cluster) as client:
        yield cluster.scheduler_address, client


@pytest.fixture(scope="module")
def browser():
    """One browser per module. Playwright runs an event loop in the main thread, so it must not outlive its tests."""
    from support.browser import launch_browser

    with launch_browser() as instance:
        yield instance


@pytest.fixture
def open_tab(browser):
    from support.browser import create_tab_factory

    with create_tab_factory(browser) as factory:
        yield factory


@pytest.fixture
def page(open_tab):
    return open_tab()
