"""Round trips of saved models, corrupt model directories, and failed saves."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.helpers import make_synthetic_table

import clearcbm as cc
from clearcbm.models.head_registry import list_unrestricted_heads


def predict_records(model, features):
    return [case.to_dict() for case in model.predict(features=features)]


@pytest.fixture(scope="module")
def replacement_model():
    return cc.ConceptBottleneck(seed=1).fit(*make_synthetic_table(150))


@pytest.mark.parametrize("head", list_unrestricted_heads())
def test_reloaded_model_gives_identical_predictions(feature_model, tmp_path, head):
    model = cc.ConceptBottleneck(head=head, coverage="per-class").fit(feature_model.frame, feature_model.features)
    expected = predict_records(model, feature_model.features)
    model.save(tmp_path / "m")
    loaded = cc.load(tmp_path / "m")
    assert predict_records(loaded, feature_model.features) == expected
    assert (loaded.rules(), loaded.evaluation, loaded.identity) == (model.rules(), model.evaluation, model.identity)


def test_prediction_is_independent_of_batch_and_interface(cli, image_model):
    path = image_model.images[70]
    expected = image_model.model.predict(image_model.images)[70].to_dict()
    assert json.loads(cli("predict", image_model.directory, path).out) == expected
    for source in (Image.open(path), image_model.model.embedder().decode_pixels(path), path.read_bytes()):
        assert image_model.model.predict([source])[0].to_dict() == expected | {"image": None}


def test_model_directory_contains_no_path_or_image_id(image_model):
    paths = list(image_model.directory.iterdir())
    content = b"".join(path.read_bytes() for path in paths)
    assert b"synthetic-0" not in content
    assert str(image_model.table.parent).encode() not in content
    assert {path.suffix for path in paths} == {".json", ".safetensors", ".html", ".md", ".csv", ".svg"}


@given(
    st.sampled_from(["model.json", "arrays-*"]), st.sampled_from(["truncate", "flip", "delete"]), st.floats(0, 0.999)
)
def test_corrupt_model_is_rejected_or_unchanged(feature_model, tmp_path_factory, pattern, corruption, relative_offset):
    directory = shutil.copytree(feature_model.directory, tmp_path_factory.mktemp("corrupt") / "m")
    path = next(directory.glob(pattern))
    content = bytearray(path.read_bytes())
    offset = int(relative_offset * len(content))
    content[offset] ^= 1
    if corruption == "delete":
        path.unlink()
    else:
        path.write_bytes(content[:offset] if corruption == "truncate" else content)
    try:
        model = cc.load(directory)
    except cc.InputError as error:
        assert path.name in str(error) or "newer" in str(error)
    else:  # flipping the last digit of a float may not change its value
        assert (corruption, model.identity) == ("flip", feature_model.model.identity)


def test_newer_format_version_is_rejected(tmp_path):
    (tmp_path / "model.json").write_text('{"format_version": 99}')
    with pytest.raises(cc.InputError, match="newer format version 99"):
        cc.load(tmp_path)


@pytest.mark.parametrize("operation", ["fsync", "replace"])
@pytest.mark.parametrize("success_count", range(3))
def test_save_on_a_full_disk_leaves_a_complete_model(
    feature_model, replacement_model, tmp_path, monkeypatch, operation, success_count
):
    directory = shutil.copytree(feature_model.directory, tmp_path / "m")
    original = getattr(os, operation)
    call_count = 0

    def simulate_full_disk(*arguments):
        nonlocal call_count
        call_count += 1
        if call_count > success_count:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(*arguments)

    monkeypatch.setattr(os, operation, simulate_full_disk)
    for target in (directory, tmp_path / "new"):
        with pytest.raises(OSError, match="No space"):
            replacement_model.save(target)
    features = feature_model.features[:3]
    valid_records = [predict_records(model, features) for model in (feature_model.model, replacement_model)]
    assert predict_records(cc.load(directory), features) in valid_records
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def test_overwriting_a_model_keeps_user_files_and_deletes_obsolete_arrays(feature_model, replacement_model, tmp_path):
    directory = shutil.copytree(feature_model.directory, tmp_path / "m")
    (directory / "notes.txt").write_text("user content")
    replacement_model.save(directory)
    assert (directory / "notes.txt").read_text() == "user content"
    assert len(list(directory.glob("*.safetensors"))) == 1
    assert cc.load(directory).options.seed == 1


@pytest.mark.parametrize("filename", ["thesis.tex", "model.json"])
def test_save_does_not_overwrite_a_directory_that_is_not_a_model(feature_model, tmp_path, filename):
    (tmp_path / filename).write_text("{}")
    for target in (tmp_path, tmp_path / filename):
        with pytest.raises(cc.InputError):
            feature_model.model.save(target)
    assert list(map(Path.read_text, tmp_path.iterdir())) == ["{}"]
