"""Small synthetic inputs that the tests share."""

import csv
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

REPOSITORY = Path(__file__).parents[2]
CLASSES = ["keratosis", "melanoma", "nevus"]
EXAMPLE_BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = [sys.executable, "-m", "clearcbm"]


def mark_as_full(value):
    return pytest.param(value, marks=pytest.mark.full)


def make_synthetic_table(row_count=600, seed=0, noise=0.6):
    """Return a table and its features. Concepts depend on the class, and the features on the concepts."""
    rng = np.random.default_rng(seed)
    label = rng.choice(3, row_count, p=[0.2, 0.3, 0.5])
    probabilities = np.array([[0.1, 0.9, 0.2, 0.5], [0.9, 0.2, 0.8, 0.5], [0.1, 0.1, 0.1, 0.5]])
    flags = rng.random((row_count, 4)) < probabilities[label]
    streaks = np.where(rng.random(row_count) < 0.8, label, rng.integers(3, size=row_count))
    concept_values = np.column_stack([flags, np.eye(3)[streaks]])
    mixing = np.random.default_rng(99).normal(size=(7, 24))
    features = (concept_values @ mixing + noise * rng.normal(size=(row_count, 24)) + 2).astype(np.float32)
    frame = pd.DataFrame(
        {"image": [f"case-{seed}-{index}.jpg" for index in range(row_count)], "label": np.array(CLASSES)[label]}
    )
    for name, column in zip(["veil", "scale", "dots", "hair"], flags.T, strict=True):
        frame[name] = np.where(column, "yes", "no")
    frame["streaks"] = np.array(["absent", "irregular", "regular"])[streaks]
    return frame, features


CONCEPTS = ["veil", "scale", "dots", "hair", "streaks"]


def make_class_scores(row_count=400, class_count=4, score_count=12, seed=0, noise_std=0.25):
    """Return scores with noise around one binary prototype per class, and their labels."""
    rng = np.random.default_rng(seed)
    prototypes = np.random.default_rng(1234).random((class_count, score_count)) < 0.4
    labels = rng.integers(class_count, size=row_count)
    return np.clip(
        np.abs(prototypes[labels] - np.abs(rng.normal(0, noise_std, (row_count, score_count)))), 0, 1
    ), labels


def save_backbone(directory, architecture="vit_tiny_patch16_224", seed=0, image_size=48, **arguments):
    """Save a small network with random weights in timm's directory format, and return `directory`."""
    import timm
    import torch
    from safetensors.torch import save_file

    is_transformer = architecture.startswith("vit")
    if is_transformer:
        arguments = {"img_size": image_size, "patch_size": 8, "embed_dim": 48, "depth": 4, "num_heads": 2} | arguments
    torch.manual_seed(seed)
    directory.mkdir(parents=True, exist_ok=True)
    save_file(timm.create_model(architecture, num_classes=0, **arguments).state_dict(), directory / "model.safetensors")
    pretrained_cfg = {
        "input_size": [3, image_size, image_size],
        "fixed_input_size": is_transformer,
        "mean": [0.5] * 3,
        "std": [0.25] * 3,
    }
    config = {"architecture": architecture, "num_classes": 0, "model_args": arguments, "pretrained_cfg": pretrained_cfg}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def read_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def run_python(code, *arguments):
    """Run code in a fresh interpreter and return its standard output."""
    process = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_examples(page, directory):
    """Run each `sh` and `python` block of a Markdown page in `directory`."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in EXAMPLE_BLOCK.findall(page.read_text()):
        command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
        assert process.returncode == 0 and process.stdout, f"{code}\n{process.stderr}"


@contextmanager
def launch_review_server(*arguments, command_name="review"):
    """Run `clearcbm review` or `annotate` on a free loopback port, and yield its process and URL."""
    command = [*COMMAND, command_name, *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def make_clinic_table(row_count=900, seed=0, sign_accuracy=0.9):
    """Return a synthetic table of two classes, and its features.

    `texture` is weakly associated with the class, but its predicted score leaks the class. `sign` equals the class with
    probability `sign_accuracy`, and does not affect the features. `_age` and `_site` are associated with the class.
    """
    rng = np.random.default_rng(seed)
    label = rng.random(row_count) < 0.4
    texture = rng.random(row_count) < 0.35 + 0.3 * label
    features = rng.normal(size=(row_count, 12)).astype(np.float32)
    features[:, 0] += 1.6 * label
    features[:, 1] += texture
    frame = pd.DataFrame({"image": [f"case-{seed}-{index}.jpg" for index in range(row_count)]})
    frame["label"] = np.where(label, "malignant", "benign")
    frame["texture"] = np.where(texture, "yes", "no")
    frame["sign"] = np.where(label == (rng.random(row_count) < sign_accuracy), "yes", "no")
    frame["shape"] = rng.choice(["oval", "round", "lobed"], row_count)
    frame["_age"] = np.where(rng.random(row_count) < 0.05, np.nan, np.round(rng.normal(50 + 15 * label, 10)))
    frame["_site"] = np.where(rng.random(row_count) < 0.2 + 0.3 * label, "face", rng.choice(["arm", "back"], row_count))
    return frame, features
