"""The crop of a region, for any image, box, mask and orientation."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from clearcbm.data.images.decoding import Decoder, read_region
from clearcbm.data.images.geometry import Box
from clearcbm.data.images.regions import DecodedRegion, ImageRegion, to_region
from clearcbm.data.images.source import UnreadableImageError
from clearcbm.data.images.versions import PreprocessingVersion

DECODER = Decoder(48, region_scale=1.5)
BOX = Box(13, 10, 37, 29)


@st.composite
def sample_box_and_image_size(draw, max_size=90):
    size = (draw(st.integers(2, max_size)), draw(st.integers(2, max_size)))
    left = draw(st.integers(0, size[0] - 2))
    top = draw(st.integers(0, size[1] - 2))
    return Box(left, top, draw(st.integers(left + 2, size[0])), draw(st.integers(top + 2, size[1]))), size


def create_noise_image(size):
    return np.random.default_rng(0).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)


def create_mask(box, size=(60, 40)):
    mask = np.zeros(size[::-1], dtype=bool)
    mask[box.top : box.bottom, box.left : box.right] = True
    return mask


def encode_image(image, file_format="png", **settings):
    file = io.BytesIO()
    image.save(file, file_format, **settings)
    return file.getvalue()


@given(sample_box_and_image_size())
def test_the_crop_centers_the_region_and_keeps_its_aspect_ratio(box_and_size):
    box, size = box_and_size
    decoder = Decoder(240, "nearest", region_scale=1.5)
    pixels = decoder.decode_pixels(ImageRegion(create_mask(box, size), tuple(box)))
    cropped_box = Box(*Image.fromarray(pixels).getbbox())
    scale = 240 / np.ceil(1.5 * max(box.size))
    assert cropped_box.size == pytest.approx(np.multiply(box.size, scale), abs=3)
    assert (cropped_box.left + cropped_box.right, cropped_box.top + cropped_box.bottom) == pytest.approx(
        (240, 240), abs=scale + 3
    )


@given(sample_box_and_image_size(), st.integers(1, 8))
def test_a_box_and_a_mask_refer_to_the_upright_image(box_and_size, orientation):
    box, size = box_and_size
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    file = encode_image(Image.fromarray(create_noise_image(size[::-1] if orientation > 4 else size)), exif=tags)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    expected = DECODER.decode_pixels(ImageRegion(upright, tuple(box)))
    assert np.array_equal(DECODER.decode_pixels(ImageRegion(file, tuple(box))), expected)
    assert np.array_equal(DECODER.decode_pixels(ImageRegion(file, create_mask(box, size))), expected)


@given(sample_box_and_image_size(max_size=3000))
def test_a_projected_heat_map_conserves_its_sum_inside_the_image(box_and_size):
    box, size = box_and_size
    crop = DecodedRegion(box).compute_crop(size, 1.5)
    visible_box = crop.window.clip_to_image(size)
    projected_map = crop.project_maps(np.ones((1, 6, 6)))[0]
    assert projected_map.sum() == pytest.approx(36 * np.prod(visible_box.size) / np.prod(crop.window.size))
    assert np.array_equal(
        projected_map > 1e-9,
        create_mask(visible_box.project_to_frame(crop.frame, projected_map.shape[::-1]), projected_map.shape[::-1]),
    )


def test_a_region_of_a_large_jpeg_is_cropped_at_full_resolution():
    stripes = np.zeros((2000, 3000), dtype=np.uint8)
    stripes[:, ::2] = 255  # at any reduced size, this is uniform gray
    pixels = DECODER.decode_pixels(
        ImageRegion(encode_image(Image.fromarray(stripes), "jpeg", quality=95), (1008, 1008, 1040, 1040))
    )
    assert pixels[:, ::2].min() > 200 and pixels[:, 1::2].max() < 55


def to_transparent_layer(mask):
    return Image.fromarray(np.dstack([np.zeros((*mask.shape, 3)), 255 * mask]).astype(np.uint8))


def colorize_mask(mask, background, foreground):
    return Image.fromarray(np.where(mask[..., None], foreground, background).astype(np.uint8))


MASKS = {
    "one bit": lambda mask: encode_image(Image.fromarray(mask)),
    "zeros and ones": lambda mask: encode_image(Image.fromarray(mask.astype(np.uint8))),
    "labels": lambda mask: mask * np.where(np.arange(60) < 20, 1, 200),
    "16 bits": lambda mask: encode_image(Image.fromarray(mask.astype(np.uint16))),
    "blue": lambda mask: Image.fromarray((mask[..., None] * [0, 0, 1]).astype(np.uint8)),
    "palette": lambda mask: encode_image(Image.fromarray(mask).convert("P")),
    "black on a transparent layer": lambda mask: encode_image(to_transparent_layer(mask)),
    "JPEG": lambda mask: encode_image(Image.fromarray(mask).convert("L"), "jpeg", quality=60),
    "background label 1": lambda mask: 1 + mask,
    "coloured background": lambda mask: encode_image(colorize_mask(mask, (68, 1, 84), (253, 231, 37))),
    "coloured JPEG": lambda mask: encode_image(colorize_mask(mask, (68, 1, 84), (253, 231, 37)), "jpeg", quality=90),
    "red on white": lambda mask: colorize_mask(mask, (255, 255, 255), (255, 0, 0)),
    "red on blue": lambda mask: colorize_mask(mask, (0, 0, 255), (255, 0, 0)).quantize(2),
    "border": lambda mask: np.pad(mask[2:-2, 2:-2], 2, constant_values=True),
    "JPEG with a border": lambda mask: encode_image(
        Image.fromarray(np.pad(mask[1:-1, 1:-1], 1, constant_values=True)).convert("L"), "jpeg"
    ),
    "line on one edge": lambda mask: mask | (np.arange(60) == 59),
    "border and background": lambda mask: np.pad(np.where(mask, 200, 40)[1:-1, 1:-1], 1, constant_values=255),
    "stray pixels": lambda mask: mask | create_mask(Box(0, 0, 1, 1)) | create_mask(Box(55, 36, 57, 38)),
    "probabilities": lambda mask: 0.9 * mask + np.random.default_rng(0).random(mask.shape) / 10,
}


@pytest.mark.parametrize("mask_name", MASKS)
def test_every_mask_encoding_gives_the_same_box(mask_name):
    assert read_region(ImageRegion(b"", MASKS[mask_name](create_mask(BOX)))).box == BOX


def test_a_second_lesion_and_scattered_foci_stay_in_the_region():
    assert read_region(ImageRegion(b"", create_mask(BOX) | create_mask(Box(55, 35, 58, 38)))).box == Box(13, 10, 58, 38)
    foci = np.zeros((40, 60), dtype=bool)
    foci[5:36:10, 5:56:10] = True
    assert read_region(ImageRegion(b"", foci)).box == Box(5, 5, 56, 36)


@given(sample_box_and_image_size())
def test_a_rectangular_mask_of_any_size_keeps_its_box(box_and_size):
    box, size = box_and_size
    assert read_region(ImageRegion(b"", create_mask(box, size))).box == box


def test_preprocessing_version_2_keeps_stray_pixels():
    source = ImageRegion(b"", create_mask(BOX) | create_mask(Box(0, 0, 1, 1)))
    assert read_region(source, PreprocessingVersion.FIXED_RANGE).box == Box(0, 0, 37, 29)


@pytest.mark.parametrize(
    "raw_box", ["13 10 37 29", "[13, 10, 37, 29]", "13.4;10.9;36.2;29", [13, 10, 37, 29], np.array(BOX)]
)
def test_every_box_syntax_gives_the_same_box(raw_box):
    assert read_region(ImageRegion(b"", to_region(raw_box))).box == BOX


@pytest.mark.parametrize(
    ("region", "reason"),
    [
        (~create_mask(BOX), "seems inverted"),
        (~create_mask(Box(2, 2, 58, 38)), "seems inverted"),
        (colorize_mask(create_mask(BOX), (0, 0, 255), (0, 0, 0)), "seems inverted"),
        (
            create_mask(Box(0, 2, 30, 30)) | create_mask(Box(55, 30, 58, 32)),
            "a component of 6 pixels far from a lesion of 840",
        ),
        (create_noise_image((60, 40)), "seems to be an image"),
        (create_mask(BOX).T, "rotate it"),
        (np.full((40, 60), np.nan), "NaN"),
        (encode_image(to_transparent_layer(np.zeros((40, 60)))), "empty"),
        (b"no image", "the mask: not a JPEG"),
        ("1 2 3", "not four numbers"),
        ("1 2 nan 9", "not four numbers"),
        ("30 20 10 10", "not a width and a height"),
        ("0.1 0.2 0.5 0.6", "use pixel coordinates"),
        ("-1 0 20 20", "outside the image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_or_ambiguous_region_is_rejected(region, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        DECODER.decode_pixels(ImageRegion(create_noise_image((60, 40)), to_region(region)))
