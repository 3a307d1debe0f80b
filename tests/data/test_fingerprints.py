"""Mirrored, rotated, recompressed and rounded copies of a row never calibrate or score the model that it trained."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support.helpers import make_synthetic_table, read_rows
from support.images import encode_image

import clearcbm as cc
from clearcbm.data.fingerprints import (
    FingerprintIndex,
    compute_digest,
    compute_feature_fingerprints,
    unpack_image_fingerprints,
)
from clearcbm.data.images.decoding import Decoder, scan_images
from clearcbm.data.volumes.instances import InstanceDecoder


def create_image(seed, size=(120, 90)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)).resize(size)


def link_images(sources, image_size=224):
    return scan_images(sources, {}, InstanceDecoder(Decoder(image_size)).compute_fingerprint)[0]


@pytest.mark.parametrize("image_size", [48, 224])
@pytest.mark.parametrize("source_size", [(64, 64), (333, 250)])
@pytest.mark.parametrize(
    ("file_format", "settings"), [("BMP", {}), ("JPEG", {"quality": 95}), ("JPEG", {"quality": 60})]
)
def test_every_orientation_matches_only_its_original(image_size, source_size, file_format, settings):
    originals = [create_image(seed, source_size) for seed in Image.Transpose]
    copies = [
        encode_image(image.transpose(transpose), file_format, **settings) for transpose, image in enumerate(originals)
    ]
    *digests, unreadable = link_images([*originals, *copies, b"corrupt"], image_size).tolist()
    assert digests[:7] == digests[7:] and len(set(digests)) == 7
    assert unreadable == -1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_that_is_decoded_at_a_reduced_size_matches(orientation):
    original = create_image(0, (1023, 769))
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert len(set(link_images([original, encode_image(original.rotate(180), "JPEG", quality=90, exif=exif)]))) == 1


@pytest.mark.parametrize(("file_format", "image_count"), [("PNG", 8), ("JPEG", 40)])
def test_images_that_differ_only_by_noise_do_not_match(file_format, image_count):
    disc = 60 + 120 * (np.hypot(*np.mgrid[-32:32, -32:32]) < 20)
    noise = np.random.default_rng(0).normal(0, 6, (image_count, 64, 64))
    assert (
        len(set(link_images([encode_image(image, file_format) for image in (disc + noise).astype(np.uint8)])))
        == image_count
    )


def test_flat_images_match_only_exactly():
    digests = link_images([Image.new("RGB", (32, 32), (90, 90, blue)) for blue in (0, 1, 2, 2)])
    assert len(set(digests)) == 3


def test_a_mirrored_jpeg_of_a_training_image_is_neither_scored_nor_calibrated_on(backbone, tmp_path):
    frame = make_synthetic_table(90)[0].assign(split=["train", "val", "test"] * 30)
    for seed, name in enumerate(frame["image"]):
        create_image(seed).save(tmp_path / name)
    for index, transpose in enumerate(Image.Transpose):
        Image.open(tmp_path / frame["image"][3 * index]).transpose(transpose).save(tmp_path / f"copy-{index}.jpg")
    copies = frame[:21:3].assign(image=[f"copy-{index}.jpg" for index in range(7)], split="test")

    def write_table(name, *frames):
        pd.concat(frames).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    with_copies = write_table("with-copies.csv", frame, copies)
    assert cc.ConceptBottleneck(backbone=backbone).fit(with_copies).calibrated_model.evaluation["rows"] == 30
    cc.ConceptBottleneck(backbone=backbone).fit(write_table("cases.csv", frame)).save(tmp_path / "model")
    model = cc.load(tmp_path / "model")
    assert model.evaluate(with_copies)["rows"] == 30
    with pytest.raises(cc.InputError, match="used in training"):
        model.calibrate(write_table("val.csv", frame[1::3], copies.assign(split="val")))


@pytest.mark.parametrize(("fit_dtype", "later_dtype"), [("f4", "f2"), ("f8", "f2"), ("f2", "f4")])
def test_features_in_another_precision_are_recognized(tmp_path, fit_dtype, later_dtype):
    frame, features = make_synthetic_table(300)
    features = features + np.random.default_rng(0).normal(0, 1e-3, features.shape)
    frame["split"] = ["train", "val", "test"] * 100
    cc.ConceptBottleneck().fit(cc.read_table(frame, features=features.astype(fit_dtype))).save(tmp_path / "model")
    model = cc.load(tmp_path / "model")
    frame = frame.drop(columns="split")
    assert model.evaluate(frame, features=features.astype(later_dtype))["rows"] == 100
    with pytest.raises(cc.InputError, match="used in training"):
        model.calibrate(frame, features=features.astype(later_dtype))
    new_frame, new_features = make_synthetic_table(100, seed=1)
    recalibrated = model.calibrate(new_frame, features=new_features)
    with pytest.raises(cc.InputError, match="every row, or its group, trained or calibrated"):
        recalibrated.evaluate(new_frame, features=new_features.astype(np.float16))


@pytest.mark.parametrize("scale", [1e-10, 1, 1e10])
def test_rows_that_round_to_the_same_float16_values_do_not_match(scale):
    features = (scale * (1.1 + 1e-6 * np.arange(50)[:, None] * np.ones(3))).astype(np.float32)
    assert len(set(FingerprintIndex().link_copies(compute_feature_fingerprints(features)))) == 50


def test_a_model_without_signatures_recognizes_its_rows_among_their_copies():
    images = [create_image(0), create_image(0).transpose(Image.Transpose.ROTATE_90)]
    fingerprints = unpack_image_fingerprints([Decoder(48).decode_with_fingerprint(image)[1] for image in images])
    for image in images:
        digest = compute_digest(Decoder(48).decode_pixels(image))
        assert FingerprintIndex(training_digests=np.array([digest])).link_copies(fingerprints).tolist() == [
            digest,
            digest,
        ]


def test_real_ultrasound_images_match_only_their_copies(real_data):
    paths = [real_data / "breast" / row["image"] for row in read_rows(real_data / "breast" / "cases.csv")]
    copies = [encode_image(Image.open(paths[transpose]).transpose(transpose), "JPEG") for transpose in Image.Transpose]
    digests = link_images([*paths, *copies]).tolist()
    assert len(set(digests)) == len(paths)
    assert digests[:7] == digests[-7:]
