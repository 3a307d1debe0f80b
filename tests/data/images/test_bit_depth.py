"""Images of more than 8 bits."""

import shutil
import struct
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support.images import (
    DECODER,
    GREY,
    GREY_12,
    GREY_16,
    RGB,
    compute_mean_error,
    decode_preview,
    encode_dicom,
    encode_image,
    encode_png16,
)

import clearcbm as cc
from clearcbm.data.images.decoding import Decoder
from clearcbm.data.images.source import UnreadableImageError
from clearcbm.data.images.versions import PreprocessingVersion
from clearcbm.encoders.backbone import resolve_backbone

pytestmark = pytest.mark.full


DECODER_12_BIT = replace(DECODER, integer_range=(0, 4095))
DECODER_V1 = Decoder(64, version=PreprocessingVersion.PER_IMAGE_RANGE)


@pytest.fixture
def fit_decoder(tmp_path):
    def fit_ranges(*contents):
        paths = [tmp_path / str(index) for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        return DECODER.fit_ranges([*paths, tmp_path / "missing", tmp_path])

    return fit_ranges


def add_hot_pixel(values, value):
    values = values.copy()
    values[0, 0] = value
    return values


@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("values", [GREY_12, GREY_16, GREY.astype(np.uint16)])
def test_the_bit_depth_is_fitted_from_the_images(fit_decoder, file_format, values):
    content = encode_image(values, file_format)
    assert compute_mean_error(content, GREY, fit_decoder(content, b"corrupt", content[:200])) == 0


@pytest.mark.parametrize("hot_value", [4096, 65535])
def test_a_hot_pixel_changes_neither_the_brightness_nor_the_fitted_range(fit_decoder, hot_value):
    content = encode_image(add_hot_pixel(GREY_12, hot_value), "PNG")
    assert fit_decoder(content) == DECODER_12_BIT
    assert compute_mean_error(content, add_hot_pixel(GREY, 255), DECODER_12_BIT) == 0


def test_all_images_share_one_fitted_range(fit_decoder):
    dark_image = encode_image(GREY_12, "PNG")
    assert decode_preview(dark_image, fit_decoder(dark_image, encode_image(GREY_16, "PNG"))).max() == 16


@pytest.mark.parametrize(
    ("values", "ranges"),
    [
        (GREY / np.float32(255), (None, (0, 1))),
        (GREY / np.float32(250) - 0.01, (None, (0, 1))),
        (GREY / np.float32(255 * 1024), (None, (0, 1 / 1024))),
        (GREY.astype(np.float32), (None, (0, 255))),
        (GREY_12.astype(np.int32) - 1024, ((-1024, 4095), None)),
    ],
)
def test_ranges_are_fitted_for_floats_and_signed_integers(fit_decoder, values, ranges):
    content = encode_image(values, "TIFF")
    decoder = fit_decoder(content)
    assert (decoder.integer_range, decoder.float_range) == ranges
    assert np.ptp(decode_preview(content, decoder)) > 200


def test_only_images_without_a_declared_range_are_fitted(fit_decoder):
    assert (
        fit_decoder(encode_image(RGB, "JPEG"), encode_image(RGB, "PNG"), encode_dicom(GREY_12, "MONOCHROME2", 12))
        == DECODER
    )
    assert fit_decoder(encode_dicom(GREY_12, "MONOCHROME2", 16)) == DECODER_12_BIT


def test_a_declared_depth_overrides_the_fitted_range(tmp_path):
    decoder = replace(DECODER, integer_range=(0, 1023))
    assert compute_mean_error(encode_image(GREY_12, "TIFF", tiffinfo={281: 4095}), GREY, decoder) == 0
    (tmp_path / "scaled.png").write_bytes(encode_png16(GREY_16, b"sBIT\x0c"))
    assert compute_mean_error(tmp_path / "scaled.png", GREY, decoder) == 0
    with Image.open(tmp_path / "scaled.png") as image:
        assert compute_mean_error(image, GREY, decoder) == 0


def test_an_arbitrary_max_sample_value_is_not_a_bit_depth():
    dark_image = GREY_12 // 2
    assert compute_mean_error(encode_image(dark_image, "TIFF", tiffinfo={281: 2000}), GREY // 2, DECODER_12_BIT) < 1


def test_white_is_zero_tiffs_are_inverted():
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    content = encode_image(4095 - GREY_12, "TIFF").replace(black_is_zero, white_is_zero)
    assert compute_mean_error(content, GREY, DECODER_12_BIT) == 0
    assert compute_mean_error(content, 255 - GREY, DECODER_V1) == 0


def test_an_ambiguous_range_is_rejected():
    assert (
        compute_mean_error(GREY.astype(int), GREY)
        == compute_mean_error(GREY / 255, GREY)
        == compute_mean_error(GREY > 99, (GREY > 99) * np.uint8(255))
        == 0
    )
    for source in (encode_image(GREY_12, "PNG"), GREY.astype(float), GREY.astype(int) - 99):
        with pytest.raises(UnreadableImageError, match="fitted on no such image"):
            DECODER.decode_pixels(source)
    with pytest.raises(UnreadableImageError, match="the model reads 0 to 4095"):
        DECODER_12_BIT.decode_pixels(GREY_16)
    with pytest.raises(UnreadableImageError, match="NaN"):
        replace(DECODER, float_range=(0, 1)).decode_pixels(add_hot_pixel(GREY / 255, np.nan))


@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
def test_a_model_fitted_on_8_bits_reads_values_that_need_all_16(file_format):
    assert compute_mean_error(encode_image(GREY_16, file_format), GREY) == compute_mean_error(GREY_16, GREY) == 0
    assert compute_mean_error(encode_image(GREY_16 // 2, file_format), GREY // 2) < 1
    for ambiguous in (add_hot_pixel(GREY_12, 65535), GREY_12 * 4):
        with pytest.raises(UnreadableImageError, match="fitted on no such image"):
            DECODER.decode_pixels(encode_image(ambiguous, file_format))


def test_preprocessing_version_1_scales_each_image_independently():
    assert (
        compute_mean_error(GREY_12, GREY, DECODER_V1)
        == compute_mean_error(GREY_16, GREY, DECODER_V1)
        == compute_mean_error(GREY.astype(float), GREY, DECODER_V1)
        == 0
    )
    assert decode_preview(add_hot_pixel(GREY_12, 4096), DECODER_V1).max() == 16


def test_a_saved_model_keeps_its_fitted_range(cli, image_model, backbone, tmp_path):
    directory = shutil.copytree(image_model.table.parent, tmp_path / "data")
    for path in directory.rglob("*.jpg"):
        gray_values = np.asarray(Image.open(path).convert("L").resize((48, 48)))
        path.write_bytes(encode_image(np.rint(gray_values * (4095 / 255)).astype(np.uint16), "PNG"))
    cli("check", directory / image_model.table.name)
    cli("fit", directory / image_model.table.name, "--out", tmp_path / "m", "--backbone", backbone)
    model = cc.load(tmp_path / "m")
    case_12_bit, case_8_bit = model.predict([add_hot_pixel(GREY_12, 4096), add_hot_pixel(GREY, 255)])
    assert case_12_bit.error is None and case_12_bit.concepts == case_8_bit.concepts
    assert "fitted on no such image" in image_model.model.predict([GREY_12])[0].error
    assert (
        model.calibrated_model.backbone.identity
        != image_model.model.calibrated_model.backbone.identity
        == resolve_backbone(str(backbone)).identity
    )
