"""Inputs that contain several images are rejected with the cause. Previews of one image are not."""

import gzip
import io

import pytest
from PIL import Image, TiffImagePlugin
from support.images import DECODER, GREY, PIL_IMAGE, RGB, compute_mean_error, encode_dicom, encode_image

from clearcbm.data.column_mapping import ColumnMapping
from clearcbm.data.images.paths import PathResolver
from clearcbm.data.images.source import UnreadableImageError
from clearcbm.data.inputs import InputSpec, expand_inputs

SECOND_FRAME = PIL_IMAGE.rotate(180)
NIFTI = (348).to_bytes(4, "little") + bytes(340) + b"n+1\0" + bytes(2000)


def encode_frames(file_format, *other_frames, **settings):
    return encode_image(PIL_IMAGE, file_format, save_all=True, append_images=list(other_frames), **settings)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (encode_frames("TIFF", SECOND_FRAME, PIL_IMAGE), "TIFF file contains 3 pages"),
        (encode_frames("TIFF", PIL_IMAGE.resize((30, 20)), SECOND_FRAME), "TIFF file contains 2 pages"),
        (encode_frames("TIFF", PIL_IMAGE.resize((40, 40))), "TIFF file contains 2 pages"),
        (encode_frames("PNG", SECOND_FRAME), "PNG file contains 2"),
        (encode_frames("WEBP", SECOND_FRAME), "WEBP file contains 2"),
        (encode_dicom(GREY.reshape(2, 20, 60), "MONOCHROME2", 8), "DICOM file contains 2 frames"),
        (encode_dicom(GREY, "MONOCHROME2", 8, Rows=20), "DICOM file contains 2 frames"),
        (NIFTI, "NIfTI volume"),
        (gzip.compress(NIFTI), "NIfTI volume"),
        (b"NRRD0004\n", "NRRD volume"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore:The number of bytes of pixel data")
def test_a_file_of_several_images_is_rejected(content, cause):
    with pytest.raises(UnreadableImageError, match=f"{cause}.*only single 2-D images"):
        DECODER.decode_pixels(content)


def test_a_video_is_rejected():
    with pytest.raises(UnreadableImageError, match="a video: save it as a multi-frame DICOM"):
        DECODER.decode_pixels(b"\0\0\0\x18ftypisom")


@pytest.mark.parametrize("file_format", ["TIFF", "GIF"])
def test_an_opened_stack_is_rejected_until_a_frame_is_selected(file_format):
    stack = Image.open(io.BytesIO(encode_frames(file_format, SECOND_FRAME)))
    with pytest.raises(UnreadableImageError, match="contains 2 pages"):
        DECODER.decode_pixels(stack)
    assert compute_mean_error(stack.copy(), PIL_IMAGE) < 10
    stack.seek(1)
    assert compute_mean_error(stack, SECOND_FRAME) < 10


def test_previews_and_auxiliary_images_are_ignored():
    pyramid = encode_frames("TIFF", PIL_IMAGE.resize((30, 20)), PIL_IMAGE.resize((15, 10)), PIL_IMAGE.resize((8, 8)))
    assert compute_mean_error(pyramid, PIL_IMAGE) == compute_mean_error(Image.open(io.BytesIO(pyramid)), PIL_IMAGE) == 0
    assert compute_mean_error(encode_frames("MPO", SECOND_FRAME, quality=98, subsampling=0), PIL_IMAGE) < 2
    with TiffImagePlugin.AppendingTiffWriter(buffer := io.BytesIO()) as writer:
        PIL_IMAGE.save(writer, "TIFF")
        writer.newFrame()
        PIL_IMAGE.resize((50, 10)).save(writer, "TIFF", tiffinfo={254: 1})
        writer.newFrame()
        assert compute_mean_error(buffer.getvalue(), PIL_IMAGE) == 0


@pytest.mark.parametrize("cell", ["p00", "P00", "p00/"])
def test_a_directory_is_not_read_as_its_sibling_file(tmp_path, cell):
    (tmp_path / "p00").mkdir()
    (tmp_path / "p00" / "IM0001").write_bytes(encode_dicom(GREY, "MONOCHROME2", 8))
    PIL_IMAGE.save(tmp_path / "p00.tif")
    with pytest.raises(UnreadableImageError, match="a directory, such as a DICOM series"):
        DECODER.decode_pixels(PathResolver(tmp_path).resolve_path(cell))


def test_an_image_in_a_directory_of_its_name_is_found(tmp_path):
    (tmp_path / "17").mkdir()
    PIL_IMAGE.save(tmp_path / "17" / "17.png")
    assert PathResolver(tmp_path).resolve_path("17") == tmp_path / "17" / "17.png"


def test_a_channels_first_array_is_not_a_batch():
    def count_cases(inputs):
        return len(list(expand_inputs(inputs, InputSpec(ColumnMapping()))))

    channels_first = RGB.transpose(2, 0, 1)
    with pytest.raises(ValueError, match=r"shape \(3, 40, 60\) could be a channels-first image"):
        count_cases(channels_first)
    assert [count_cases(inputs) for inputs in (RGB, GREY[None], list(channels_first), RGB[None])] == [1, 1, 3, 1]
