"""Decoding of file formats, modes and orientations, and its limits."""

import io
import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from support.helpers import run_python
from support.images import DECODER, GREY, PIL_IMAGE, RGB, compute_mean_error, encode_dicom, encode_image, encode_png16

from clearcbm.data.images import geometry as resizing
from clearcbm.data.images.decoding import Decoder
from clearcbm.data.images.paths import iter_image_paths
from clearcbm.data.images.source import UnreadableImageError


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "BMP", "WEBP"])
def test_lossless_formats_decode_exactly(file_format):
    assert compute_mean_error(encode_image(PIL_IMAGE, file_format, lossless=True), PIL_IMAGE) == 0


@pytest.mark.parametrize(
    ("mode", "file_format"), [("L", "PNG"), ("P", "PNG"), ("RGBA", "PNG"), ("LA", "PNG"), ("CMYK", "TIFF")]
)
def test_each_mode_converts_to_rgb(mode, file_format):
    assert compute_mean_error(encode_image(PIL_IMAGE.convert(mode), file_format), PIL_IMAGE.convert(mode)) == 0


def test_cmyk_jpeg_and_heic_decode_within_tolerance():
    assert compute_mean_error(encode_image(PIL_IMAGE.convert("CMYK"), "JPEG", quality=98), PIL_IMAGE) < 2
    buffer = io.BytesIO()
    pillow_heif.from_pillow(PIL_IMAGE).save(buffer, quality=-1, chroma=444)
    assert compute_mean_error(buffer.getvalue(), PIL_IMAGE) < 2


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "WEBP", "JPEG"])
@pytest.mark.parametrize(
    ("orientation", "inverse_transpose"),
    [(3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270"), (2, "FLIP_LEFT_RIGHT")],
)
def test_exif_orientation_is_applied(file_format, orientation, inverse_transpose):
    exif = Image.Exif()
    exif[0x0112] = orientation
    settings = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(file_format, {})
    assert (
        compute_mean_error(
            encode_image(PIL_IMAGE.transpose(Image.Transpose[inverse_transpose]), file_format, exif=exif, **settings),
            PIL_IMAGE,
        )
        < 1
    )


def test_orientation_is_applied_despite_a_mistyped_exif_tag():
    orientation = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    rotated = PIL_IMAGE.transpose(Image.Transpose.ROTATE_90)
    assert compute_mean_error(encode_image(rotated, "JPEG", exif=exif, quality=100, subsampling=0), PIL_IMAGE) < 1


def test_transparent_pixels_are_composited_on_white():
    assert DECODER.decode_pixels(Image.new("RGBA", (8, 8), (9, 9, 9, 0))).min() == 255


def test_arrays_must_be_channels_last():
    assert (
        compute_mean_error(RGB, PIL_IMAGE)
        == compute_mean_error(RGB / 255, PIL_IMAGE)
        == compute_mean_error(GREY, Image.fromarray(GREY))
        == 0
    )
    with pytest.raises(UnreadableImageError, match="height, width"):
        DECODER.decode_pixels(RGB.transpose(2, 0, 1))


def test_reduced_size_jpeg_decoding_is_within_tolerance():
    large_image = PIL_IMAGE.resize((3000, 2000))
    reduced_pixels = Decoder(224).decode_pixels(encode_image(large_image, "JPEG", quality=95))
    expected_pixels = Decoder(224).decode_pixels(Image.open(io.BytesIO(encode_image(large_image, "JPEG", quality=95))))
    assert 0 < np.abs(reduced_pixels.astype(int) - expected_pixels).mean() < 1


@pytest.mark.parametrize(
    "content", [b"", b"not an image", encode_image(PIL_IMAGE, "JPEG")[:-200], encode_image(PIL_IMAGE, "PNG")[:300]]
)
def test_corrupt_files_raise_an_error(content):
    with pytest.raises(UnreadableImageError):
        DECODER.decode_pixels(content)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("image_size", [13_000, 60_000])
def test_the_pixel_limit_is_checked_from_the_header(image_size):
    content = bytearray(encode_image(PIL_IMAGE, "PNG"))
    content[16:24] = struct.pack(">II", image_size, image_size)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(UnreadableImageError, match="exceeds the limit"):
        DECODER.decode_pixels(bytes(content))


def test_directory_listing_skips_hidden_files_and_other_types(tmp_path):
    for name in ("b.JPG", "sub/a.png", "._b.JPG", ".thumbnails/c.png", "Thumbs.db", "notes.txt", "README"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "IM0001").write_bytes(encode_dicom(RGB, "RGB", 8))
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert [path.relative_to(tmp_path).as_posix() for path in iter_image_paths(tmp_path)] == [
        "IM0001",
        "b.JPG",
        "sub/a.png",
    ]


def test_16_bit_color_is_decoded_unless_it_uses_12_bits():
    assert compute_mean_error(encode_png16(RGB.astype(int) * 257), PIL_IMAGE) == 0
    values = RGB.astype(int) * 16
    values[0, 0] = 4096
    with pytest.raises(UnreadableImageError, match="12-bit colour"):
        DECODER.decode_pixels(encode_png16(values))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "CMYK", "RGB", "1"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_channelwise_resizing_gives_identical_pixels(mode, orientation, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (700, 1600, 4), np.uint8)
    image = Image.fromarray(noise).convert(mode)
    image.getexif()[0x0112] = orientation
    expected_pixels = DECODER.decode_pixels(image)
    monkeypatch.setattr(resizing, "CHANNELWISE_MIN_PIXELS", 1)
    assert (DECODER.decode_pixels(image) == expected_pixels).all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_concurrent_large_images_share_one_memory_budget(tmp_path):
    Image.new("RGBA", (9_000, 9_000), (0, 0, 0, 128)).save(tmp_path / "huge.png", compress_level=1)
    code = """import sys
from concurrent.futures import ThreadPoolExecutor
from clearcbm.data.images.decoding import Decoder
first, second = ThreadPoolExecutor(2).map(Decoder(224).decode_pixels, [open(sys.argv[1], "rb").read()] * 2)
print(first.min(), second.max(), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""
    minimum, maximum, peak_kilobytes = map(int, run_python(code, tmp_path / "huge.png").split())
    assert minimum == maximum == 127
    assert peak_kilobytes < 560_000  # two decoded images alone take 648,000


def test_decoding_does_not_modify_warning_filters():
    code = """import warnings, numpy, PIL.Image
before = list(warnings.filters)
from clearcbm.data.images.decoding import Decoder
Decoder(8).decode_pixels(numpy.zeros((4, 4)))
print(warnings.filters == before)"""
    assert run_python(code).strip() == "True"
