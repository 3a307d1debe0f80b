"""These use the pretrained default backbone, which is downloaded once."""

import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw
from sklearn.datasets import load_sample_images
from support.helpers import REPOSITORY, run_examples

import clearcbm as cc
from clearcbm.data.datasets.synthetic import draw_lesion
from clearcbm.encoders.backbone import resolve_backbone
from clearcbm.models.options import DEFAULT_BACKBONE

pytestmark = pytest.mark.full


# Audit hooks see every socket call that Python code makes, in this process and its threads.
AUDITED_DEMO_SCRIPT = """import sys
def block_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print("NETWORK", event, arguments[1:], flush=True)
        raise OSError("no network")
sys.addaudithook(block_network)
from clearcbm.cli.main import main
out = sys.argv[1]
status = main(["demo", "--out", out]) or main(["predict", out + "/model", out + "/images/synthetic-000.jpg"])
print("telemetry module:", sys.modules["openvino_telemetry"])
sys.exit(status)"""


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("demo")


@pytest.fixture(scope="module")
def demo(demo_directory):
    """The demo with its defaults, with an empty cache so that the audit hook also covers the backbone's conversion."""
    resolve_backbone(DEFAULT_BACKBONE)
    environment = os.environ | {"CLEARCBM_CACHE": str(demo_directory / "cache")}
    process = subprocess.run(
        [sys.executable, "-c", AUDITED_DEMO_SCRIPT, demo_directory / "out"],
        capture_output=True,
        text=True,
        env=environment,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout, cc.load(demo_directory / "out/model")


def test_the_demo_runs_without_opening_a_connection(demo):
    stdout, model = demo
    assert "NETWORK" not in stdout and "telemetry module: None" in stdout
    assert "synthetic" in stdout
    assert model.evaluation["top1"] > 0.8 and model.evaluation["concept_macro_f1"] > 0.95


def test_model_abstains_on_out_of_domain_photographs(demo):
    assert [case.abstain for case in demo[1].predict(load_sample_images().images)] == [True, True]


@pytest.mark.parametrize("position", [(84, 90), (140, 96), (110, 142)])
def test_heat_map_peaks_at_the_position_of_a_synthetic_concept(demo, position):
    image = draw_lesion("dark brown", set(), np.random.default_rng(4))
    ImageDraw.Draw(image).circle(position, 20, (128, 150, 188))
    heat_map = demo[1].predict(image.resize((112, 112), Image.Resampling.BILINEAR))[0].heat_maps()["blue_veil"]
    row, column = np.unravel_index(heat_map.argmax(), heat_map.shape)
    assert (
        np.hypot(14 * column + 7 - position[0], 14 * row + 7 - position[1]) < 20 + 7 * 2**0.5
    )  # the cell touches the disc


@pytest.mark.parametrize("page", ["README.md", "docs/deployment.md"])
def test_examples_run_on_the_demo(demo, demo_directory, page, tmp_path, monkeypatch):
    monkeypatch.setenv("CLEARCBM_CACHE", str(demo_directory / "cache"))  # which has the images' embeddings
    for name in ("cases.csv", "images"):
        (tmp_path / name).symlink_to(demo_directory / "out" / name)
    run_examples(REPOSITORY / page, tmp_path)
