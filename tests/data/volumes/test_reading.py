"""The same anatomy gives the same instances in every format and orientation, and a faulty file names its fault."""

import gzip
import itertools
import struct
from functools import cache

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.images import GREY, RGB, encode_dicom, encode_image
from support.volumes import (
    SPACING,
    encode_ct,
    encode_enhanced_ct,
    get_plane_tags,
    make_volume,
    replace_values,
    write_series,
    write_volume,
)

from clearcbm.data.images.decoding import Decoder, scan_images
from clearcbm.data.images.paths import PathResolver
from clearcbm.data.images.regions import compute_content_digest
from clearcbm.data.images.source import UnreadableImageError
from clearcbm.data.volumes.instances import InstanceDecoder
from clearcbm.data.volumes.reading import iter_volume_paths, read_stack
from clearcbm.data.volumes.settings import IntensitySettings, VolumeSettings

pytestmark = pytest.mark.full

VOLUME = make_volume(lesion_offset=(3, -2, 1))
VALUES = sitk.GetArrayFromImage(VOLUME)
CT_DECODER = Decoder(32, intensity=IntensitySettings((-1000, 400), is_ct=True))
PLANES = InstanceDecoder(CT_DECODER, volumes=VolumeSettings(24, True, (0, 160)))
SLICES = InstanceDecoder(CT_DECODER, volumes=VolumeSettings(40, False, (8, 100), "axial", 4))
CLIPS = InstanceDecoder(Decoder(32), reads_clips=True)
ORIENTATIONS = [
    "".join(code) for axes in itertools.permutations(["LR", "PA", "SI"]) for code in itertools.product(*axes)
]


@cache
def decode_expected_pixels(decoder):
    return decoder.decode_instances(VOLUME).pixels.astype(int)


def compute_max_error(source, decoder=PLANES):
    return np.abs(decoder.decode_instances(source).pixels - decode_expected_pixels(decoder)).max()


def assert_rejected(source, message, decoder=PLANES):
    with pytest.raises(UnreadableImageError, match=message):
        decoder.decode_instances(source)


def encode_pages(frames, **settings):
    first, *others = map(Image.fromarray, frames)
    return encode_image(first, "TIFF", save_all=True, append_images=others, **settings)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".nhdr"])
@pytest.mark.parametrize("orientation", ["LPS", "ASR"])
def test_every_file_format_gives_the_same_planes(tmp_path, suffix, orientation):
    path = write_volume(sitk.DICOMOrient(VOLUME, orientation), tmp_path / f"scan{suffix}")
    assert compute_max_error(path) <= 1
    if suffix not in (".mhd", ".nhdr"):
        assert compute_max_error(path.read_bytes()) <= 1
        assert compute_max_error(path.rename(tmp_path / "SCAN é.NII")) <= 1


@pytest.mark.parametrize(("decoder", "step"), [(PLANES, 1), (SLICES, 7)])
def test_every_axis_order_and_orientation_gives_the_same_instances(decoder, step):
    assert max(compute_max_error(sitk.DICOMOrient(VOLUME, code), decoder) for code in ORIENTATIONS[::step]) <= 1


@settings(max_examples=8, deadline=None)
@given(st.tuples(*[st.floats(-3, 3)] * 3), st.tuples(*[st.floats(0.6, 1.4)] * 3))
def test_an_oblique_grid_of_any_spacing_gives_the_same_planes(angles, spacing):
    direction = np.reshape(sitk.Euler3DTransform((0, 0, 0), *angles).GetMatrix(), (3, 3))
    size = np.ceil(np.divide(38, spacing)).astype(int)
    center = VOLUME.TransformContinuousIndexToPhysicalPoint([(count - 1) / 2 for count in VOLUME.GetSize()])
    origin = center - direction @ ((size - 1) / 2 * spacing)
    oblique = sitk.Resample(
        VOLUME, size.tolist(), sitk.Transform(), sitk.sitkBSpline, origin, spacing, direction.ravel(), -750
    )
    assert compute_max_error(oblique) <= 8


def test_only_copies_of_a_volume_are_linked(tmp_path):
    copy = write_volume(sitk.DICOMOrient(VOLUME, "SRA"), tmp_path / "copy.nii")
    other = make_volume(lesion_offset=(3, -2, 1), radius=6.1, seed=1)
    digests, _ = scan_images([VOLUME, copy, other], {}, PLANES.compute_fingerprint)
    assert digests[0] == digests[1] != digests[2]


def test_planes_are_in_radiological_orientation():
    volume = make_volume(lesion_offset=(5, -5, 5), radius=8)  # towards the patient's left, front and head
    instances = PLANES.decode_instances(volume)
    is_lesion = instances.pixels[:3, ..., 0] > 110
    signs = [tuple(np.sign(np.argwhere(plane).mean(axis=0) - 15.5)) for plane in is_lesion]
    assert dict(zip(instances.names[:3], signs, strict=True)) == {
        "axial plane": (-1, 1),
        "coronal plane": (-1, 1),
        "sagittal plane": (-1, -1),
    }


@settings(max_examples=15, deadline=None)
@given(st.tuples(*(st.integers(0, count - 1) for count in VALUES.shape)))
def test_every_voxel_affects_the_slices(index):
    values = VALUES.copy()
    values[index] = 3000 if values[index] < -300 else -3000
    decoder = InstanceDecoder(Decoder(12, intensity=CT_DECODER.intensity), volumes=SLICES.volumes)
    assert compute_max_error(replace_values(VOLUME, values), decoder) > 0


@pytest.mark.parametrize("orientation", ["LPS", "PIL", "LPI"])
def test_dicom_is_ordered_by_position(tmp_path, orientation):
    volume = sitk.DICOMOrient(VOLUME, orientation)
    directory = write_series(volume, tmp_path / "series")
    (directory / "notes.txt").write_text("exported")
    assert compute_max_error(directory) <= 1
    assert compute_max_error(tmp_path) <= 1
    assert (
        compute_max_error(encode_enhanced_ct(volume, np.random.default_rng(0).permutation(volume.GetDepth()).tolist()))
        <= 1
    )


def test_multi_frame_dicom_without_frame_positions_uses_its_slice_spacing():
    assert compute_max_error(encode_ct(VALUES, SpacingBetweenSlices=SPACING[2], **get_plane_tags(VOLUME, 0))) <= 1


def test_each_slice_has_its_own_rescale_slope(tmp_path):
    write_series(VOLUME, tmp_path)
    tags = {"SeriesInstanceUID": "1.2.3", "RescaleSlope": 0.25, "RescaleIntercept": -1023.75}
    (tmp_path / "1.2.3.9").write_bytes(encode_ct((VALUES[9] + 1024) * 4 - 1024, **tags | get_plane_tags(VOLUME, 9)))
    assert np.array_equal(read_stack(tmp_path).values[8:11], VALUES[8:11] + np.reshape([0, 0.25, 0], (3, 1, 1)))


def test_a_tilted_gantry_is_corrected(tmp_path):
    sheared = sitk.Image(40, 40, 20, sitk.sitkInt16)
    sheared.SetSpacing((1, 1.25, 2))
    sheared.SetDirection((1, 0, 0, 0, np.cos(0.3), 0, 0, np.sin(0.3), 1))
    centers = [
        image.TransformContinuousIndexToPhysicalPoint([(n - 1) / 2 for n in image.GetSize()])
        for image in (VOLUME, sheared)
    ]
    sheared.SetOrigin(np.subtract(*centers))
    sheared = sitk.Resample(VOLUME, sheared, sitk.Transform(), sitk.sitkBSpline, -750)
    assert compute_max_error(write_series(sheared, tmp_path)) <= 8


def test_faulty_series_are_rejected(tmp_path):
    volume = VOLUME[:, :, :5]
    write_series(volume, tmp_path, SeriesDescription="lung")
    content = (tmp_path / "1.2.3.2").read_bytes()
    (tmp_path / "copy").write_bytes(content)
    assert_rejected(tmp_path, "position of 1 slice is repeated")
    (tmp_path / "1.2.3.2").unlink()
    (tmp_path / "copy").write_bytes(content[:-100])
    assert_rejected(tmp_path, "truncated")
    (tmp_path / "copy").unlink()
    assert_rejected(tmp_path, "slices are missing or unevenly spaced, with gaps from 2 to 4 mm")
    write_series(volume, tmp_path, "1.2.4", SeriesDescription="bone")
    assert_rejected(tmp_path, r"2 DICOM series \(bone, lung\)")
    assert_rejected(write_series(volume, tmp_path / "stills", ImagePositionPatient=None), "do not all have a position")
    assert_rejected(encode_enhanced_ct(VOLUME, [0, 1, 2, 4, 5]), "slices are missing")


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd", ".mha"])
def test_a_truncated_file_is_rejected(tmp_path, suffix):
    content = write_volume(VOLUME, tmp_path / f"scan{suffix}").read_bytes()
    assert_rejected(content[: len(content) * 3 // 4], "truncated|ended before")


def test_a_sibling_nii_file_is_not_read(tmp_path):
    write_volume(VOLUME * 0, tmp_path / "scan.nii")
    assert compute_max_error(write_volume(VOLUME, tmp_path / "scan.nii.gz")) <= 1


def test_a_volume_over_the_limit_is_rejected_from_its_header(tmp_path):
    header = bytearray(write_volume(VOLUME, tmp_path / "scan.nii").read_bytes()[:352])
    struct.pack_into("<3h", header, 42, 2000, 2000, 2000)
    assert_rejected(gzip.compress(header), "2000 x 2000 x 2000 exceeds the limit of 400,000,000 voxels")
    assert_rejected(encode_dicom(np.zeros((1001, 2, 2), np.uint8), "MONOCHROME2", 8), "1,001 frames exceed", CLIPS)


def test_only_a_singleton_fourth_axis_is_accepted(tmp_path):
    assert compute_max_error(write_volume(sitk.JoinSeries([VOLUME]), tmp_path / "one.nii")) <= 1
    assert_rejected(write_volume(sitk.JoinSeries([VOLUME] * 2), tmp_path / "two.nii"), r"4-D \(40 x 32 x 20 x 2\)")
    assert_rejected(write_volume(sitk.Compose([VOLUME] * 2), tmp_path / "two.nrrd"), "2 components")


def test_a_stack_is_a_volume_only_with_a_slice_spacing():
    pages = VALUES.astype(np.float32)
    description = "ImageJ=1.54\nimages=20\nslices=20\nunit=mm\nspacing=2.0\n"
    assert compute_max_error(encode_pages(pages, description=description, x_resolution=1, y_resolution=0.8)) <= 1
    assert_rejected(encode_pages(pages), "no spacing between its slices")
    assert_rejected(encode_pages(pages, description=description + "channels=2\n"), "interleaves channels and slices")
    nrrd_header = b"NRRD0004\ntype: short\ndimension: 3\nsizes: 40 32 20\nendian: little\nencoding: raw\n\n"
    assert_rejected(nrrd_header + VALUES.tobytes(), "no spacing between its slices")


@pytest.mark.parametrize("suffix", [".mhd", ".nhdr"])
def test_only_a_detached_header_on_disk_reads_another_file(tmp_path, suffix):
    path = write_volume(VOLUME, tmp_path / f"scan{suffix}")
    digest = compute_content_digest(path)
    (data_path,) = set(tmp_path.iterdir()) - {path}
    header = path.read_bytes().replace(data_path.name.encode(), bytes(data_path))
    for name in ("upload", "upload.mha", "upload.nrrd"):
        (tmp_path / name).write_bytes(header)
        assert_rejected(tmp_path / name, "refers to a separate data file")
    assert_rejected(header, "refers to a separate data file")
    data_path.write_bytes(bytes(data_path.stat().st_size))
    assert compute_content_digest(path) != digest
    data_path.unlink()
    assert_rejected(path, "data file 'scan.raw' is missing")


def test_a_second_data_file_line_is_rejected(tmp_path):
    header = write_volume(VOLUME, tmp_path / "scan.mhd").read_bytes()
    assert_rejected(header.replace(b"NDims", b"Comment =\nElementDataFile = LOCAL\nNDims"), "exactly one")


@pytest.mark.parametrize(("frame", "photometric_interpretation"), [(GREY, "MONOCHROME2"), (RGB, "RGB")])
def test_the_frames_of_a_clip_are_decoded_as_pictures(frame, photometric_interpretation):
    frames = np.stack([frame, frame[::-1], frame // 2])
    expected = np.stack([CLIPS.decoder.decode_pixels(frame) for frame in frames])
    sop_class = pydicom.uid.UltrasoundMultiFrameImageStorage
    for content in (encode_pages(frames), encode_dicom(frames, photometric_interpretation, 8, SOPClassUID=sop_class)):
        instances = CLIPS.decode_instances(content)
        assert np.array_equal(instances.pixels, expected)
        assert instances.names[-1] == "frame 3 of 3"


@pytest.mark.parametrize("mode", ["P", "LA", "CMYK", "1"])
def test_the_pages_of_a_tiff_are_decoded_as_pictures(tmp_path, mode):
    pictures = [Image.fromarray(values) for values in (RGB, 255 - RGB // 2)]
    pages = [picture.quantize() if mode == "P" else picture.convert(mode) for picture in pictures]
    pages[0].save(tmp_path / "clip.tif", save_all=True, append_images=pages[1:])
    expected = [CLIPS.decoder.decode_pixels(page.convert("RGB")) for page in pages]
    assert np.array_equal(CLIPS.decode_instances(tmp_path / "clip.tif").pixels, expected)


def test_a_nifti_pair_is_rejected_by_name(tmp_path):
    assert_rejected(write_volume(VOLUME, tmp_path / "scan.hdr"), "a .hdr and .img pair")


def test_a_model_rejects_the_other_kind_of_source():
    assert_rejected(encode_image(RGB, "PNG"), "the model was fitted on volumes")
    assert_rejected(VOLUME, "this is a volume, but the model reads 2-D images", CLIPS)
    assert_rejected(VOLUME, "reads only single 2-D images", InstanceDecoder(Decoder(32)))


def test_a_series_is_one_path_of_a_table_or_directory(tmp_path):
    series = write_series(VOLUME[:, :, :3], tmp_path / "1")
    (series / "1.2.3.0").rename(series / "1.dcm")
    scan = write_volume(VOLUME, tmp_path / "2.nii.gz")
    header = write_volume(VOLUME, tmp_path / "3.mhd")
    assert list(map(PathResolver(tmp_path).resolve_path, "123")) == [series, scan, header]
    assert list(iter_volume_paths(tmp_path)) == [series, scan, header]
