"""The DICOM display pipeline and transfer syntaxes."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset, uid
from support.images import GREY, GREY_12, RGB, compute_mean_error, decode_preview, encode_dicom

from clearcbm.data.images.decoding import Decoder
from clearcbm.data.images.source import UnreadableImageError
from clearcbm.data.images.versions import PreprocessingVersion

HOUNSFIELD = GREY.astype(float) - 128
CT = (HOUNSFIELD + 1024).astype(np.int16)
RESCALE = {"RescaleSlope": 1, "RescaleIntercept": -1024}


def to_gray_levels(fractions):
    return np.rint(255 * np.clip(fractions, 0, 1)).astype(np.uint8)


def test_bits_stored_sets_the_range():
    assert compute_mean_error(encode_dicom(RGB, "RGB", 8), RGB) == 0
    assert compute_mean_error(encode_dicom(GREY_12, "MONOCHROME2", 12), GREY) == 0
    assert compute_mean_error(encode_dicom(GREY_12.astype(np.int16) - 2048, "MONOCHROME2", 12), GREY) == 0
    assert compute_mean_error(encode_dicom(255 - GREY, "MONOCHROME1", 8), GREY) == 0


@pytest.mark.parametrize(
    ("function", "width", "fractions"),
    [
        ("", 256, GREY / 255),
        ("LINEAR", [256, 10], GREY / 255),
        ("SIGMOID", 100, 1 / (1 + np.exp(-4 * HOUNSFIELD / 100))),
        ("LINEAR_EXACT", 0.5, HOUNSFIELD / 0.5 + 0.5),
    ],
)
def test_each_window_function_is_applied(function, width, fractions):
    content = encode_dicom(CT, "MONOCHROME2", 16, WindowCenter=0, WindowWidth=width, VOILUTFunction=function, **RESCALE)
    assert compute_mean_error(content, to_gray_levels(fractions)) == 0


@pytest.mark.parametrize("bit_depth", [8, 12, 16])
def test_a_lookup_table_overrides_the_window(bit_depth):
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [4096, 0, bit_depth])
    table.add_new("LUTData", "US", np.rint(np.linspace(0, 1, 4096) ** 2 * (2**bit_depth - 1)).astype(int).tolist())
    content = encode_dicom(GREY_12, "MONOCHROME2", 12, VOILUTSequence=[table], WindowCenter=9, WindowWidth=9)
    assert compute_mean_error(content, to_gray_levels((GREY / 255) ** 2)) < 0.1


@pytest.mark.parametrize("factor", [1, 257])
def test_the_range_of_a_palette_does_not_depend_on_the_image(factor):
    tags = {}
    for channel in ("Red", "Green", "Blue"):
        tags[f"{channel}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        tags[f"{channel}PaletteColorLookupTableData"] = (np.arange(256) * factor).astype("<u2").tobytes()
    dark_values = GREY // 32
    assert compute_mean_error(encode_dicom(dark_values, "PALETTE COLOR", 8, **tags), dark_values) == 0


def test_preprocessing_version_1_reads_every_window_as_linear():
    content = encode_dicom(CT, "MONOCHROME2", 16, WindowCenter=0, WindowWidth=256, VOILUTFunction="SIGMOID", **RESCALE)
    assert compute_mean_error(content, GREY, Decoder(64, version=PreprocessingVersion.PER_IMAGE_RANGE)) == 0


@pytest.mark.parametrize(
    ("syntax", "settings", "tolerance"),
    [
        (uid.JPEGLosslessSV1, {"lossless": True, "predictor": 1}, 0),
        (uid.JPEGLossless, {"lossless": True, "predictor": 6}, 0),
        (uid.JPEGExtended12Bit, {"level": 95}, 0.5),
    ],
)
def test_12_bit_jpeg_is_decoded_and_validated(syntax, settings, tolerance):
    frame = imagecodecs.jpeg8_encode(GREY_12, bitspersample=12, **settings)
    assert compute_mean_error(encode_dicom(GREY_12, "MONOCHROME2", 12, (syntax, frame)), GREY) <= tolerance
    with pytest.raises(UnreadableImageError, match="truncated"):
        decode_preview(encode_dicom(GREY_12, "MONOCHROME2", 12, (syntax, frame[:-100])))
    with pytest.raises(UnreadableImageError):
        decode_preview(encode_dicom(GREY_12[:8], "MONOCHROME2", 12, (syntax, frame)))


def test_lossless_color_jpeg_decodes_exactly():
    frame = imagecodecs.jpeg8_encode(RGB, lossless=True, colorspace="RGB", outcolorspace="RGB")
    assert compute_mean_error(encode_dicom(RGB, "RGB", 8, (uid.JPEGLosslessSV1, frame)), RGB) == 0


@pytest.mark.parametrize(
    ("values", "photometric", "bit_depth", "expected"), [(GREY_12, "MONOCHROME2", 12, GREY), (RGB, "RGB", 8, RGB)]
)
def test_jpeg_ls_decodes_exactly(values, photometric, bit_depth, expected):
    frame = imagecodecs.jpegls_encode(values)
    assert (
        compute_mean_error(
            encode_dicom(values, photometric, bit_depth, (uid.JPEGLSLossless, frame)), Image.fromarray(expected)
        )
        == 0
    )


@pytest.mark.parametrize(("photometric", "transform"), [("RGB", False), ("YBR_RCT", True)])
@pytest.mark.parametrize("bit_depth", [12, 16])
def test_high_bit_depth_color_jpeg_2000_decodes_exactly(photometric, transform, bit_depth):
    values = np.rint(RGB * ((2**bit_depth - 1) / 255)).astype(np.uint16)
    frame = imagecodecs.jpeg2k_encode(
        values, codecformat="j2k", reversible=True, mct=transform, bitspersample=bit_depth
    )
    compressed = (uid.JPEG2000Lossless, frame)
    assert (
        compute_mean_error(
            encode_dicom(values, "RGB", bit_depth, compressed, PhotometricInterpretation=photometric), RGB
        )
        == 0
    )
    with pytest.raises(UnreadableImageError):
        decode_preview(encode_dicom(values[:8], "RGB", bit_depth, compressed))


def create_item(**tags):
    item = Dataset()
    item.update(tags)
    return item


def create_lut_sequence(entries, first_input, bit_depth, dtype="<u2"):
    item = Dataset()
    item.add_new("LUTDescriptor", "SS" if first_input < 0 else "US", [len(entries), first_input, bit_depth])
    item.add_new("LUTData", "OW", np.rint(entries).astype(dtype).tobytes())
    return [item]


def create_functional_groups(center, intercept):
    window = create_item(WindowCenter=center, WindowWidth=256)
    rescale = create_item(RescaleSlope=1, RescaleIntercept=intercept)
    return [create_item(FrameVOILUTSequence=[window], PixelValueTransformationSequence=[rescale])]


RAMP = np.arange(256)
UINT16_GRAY = GREY.astype(np.uint16)
# Stored values, BitsStored and attributes that must display as GREY.
DISPLAY_CASES = {
    "negative first input": (UINT16_GRAY, 12, RESCALE | {"VOILUTSequence": create_lut_sequence(RAMP * 257, -1024, 16)}),
    "signed pixels": (CT - 1024, 16, {"VOILUTSequence": create_lut_sequence(RAMP * 257, -128, 16)}),
    "unsigned first input": (
        GREY.astype(np.int16),
        16,
        {"RescaleSlope": 1, "RescaleIntercept": 32768, "VOILUTSequence": create_lut_sequence(RAMP * 257, 32768, 16)},
    ),
    "packed 8-bit table": (255 - GREY, 8, {"VOILUTSequence": create_lut_sequence(255 - RAMP, 0, 8, "u1")}),
    "padded 8-bit table": (255 - GREY, 8, {"VOILUTSequence": create_lut_sequence(255 - RAMP, 0, 8)}),
    "modality table": (255 - GREY, 8, {"ModalityLUTSequence": create_lut_sequence((255 - RAMP) * 257, 0, 16)}),
    "12-bit modality table": (UINT16_GRAY, 16, {"ModalityLUTSequence": create_lut_sequence(RAMP * 4095 / 255, 0, 16)}),
    "modality table and window": (
        255 - GREY,
        8,
        {"ModalityLUTSequence": create_lut_sequence(1255 - RAMP, 0, 16), "WindowCenter": 1128, "WindowWidth": 256},
    ),
    "negative slope": (4095 - GREY_12, 12, {"RescaleSlope": -2, "RescaleIntercept": 100}),
    "empty slope": (CT, 16, RESCALE | {"RescaleSlope": None, "WindowCenter": 0, "WindowWidth": 256}),
    "inverse": (255 - GREY, 8, {"PresentationLUTShape": "INVERSE"}),
    "inverse MONOCHROME1": (
        255 - GREY,
        8,
        {"PresentationLUTShape": "INVERSE", "PhotometricInterpretation": "MONOCHROME1"},
    ),
    "shared groups": (CT, 16, {"SharedFunctionalGroupsSequence": create_functional_groups(0, -1024)}),
    "per-frame groups": (
        CT,
        16,
        {
            "VOILUTSequence": create_lut_sequence(RAMP, 0, 16),
            "SharedFunctionalGroupsSequence": create_functional_groups(500, 0),
            "PerFrameFunctionalGroupsSequence": create_functional_groups(24, -1000),
        },
    ),
}


@pytest.mark.parametrize("implicit_vr", [False, True])
@pytest.mark.parametrize("name", DISPLAY_CASES)
def test_the_grayscale_pipeline_gives_the_displayed_image(name, implicit_vr, tmp_path):
    stored_values, bit_depth, tags = DISPLAY_CASES[name]
    (path := tmp_path / "image.dcm").write_bytes(
        encode_dicom(stored_values, "MONOCHROME2", bit_depth, None, implicit_vr, **tags)
    )
    assert compute_mean_error(path, GREY) == 0
    assert Decoder(64).fit_ranges([path]).integer_range is None


@pytest.mark.parametrize("name", ["inverse", "modality table", "negative slope"])
def test_preprocessing_version_2_does_not_normalize_display_tags(name):
    stored_values, bit_depth, tags = DISPLAY_CASES[name]
    decoder = Decoder(64, version=PreprocessingVersion.FIXED_RANGE)
    assert compute_mean_error(encode_dicom(stored_values, "MONOCHROME2", bit_depth, **tags), 255 - GREY, decoder) == 0
