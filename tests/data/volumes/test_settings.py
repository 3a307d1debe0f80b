"""Regions, windows, and the settings that a fit chooses for volumes and CT."""

import numpy as np
import pytest
import SimpleITK as sitk
from support.images import RGB, encode_dicom
from support.volumes import encode_ct, make_volume, replace_values

from clearcbm.data.images.decoding import Decoder
from clearcbm.data.images.opening import to_lazy_image
from clearcbm.data.images.regions import ImageRegion, compute_content_digest, parse_box, to_region
from clearcbm.data.images.source import UnreadableImageError
from clearcbm.data.volumes.display import load_display_volume
from clearcbm.data.volumes.fitting import fit_stack_settings
from clearcbm.data.volumes.instances import InstanceDecoder
from clearcbm.data.volumes.settings import WINDOW_PRESETS, normalize_window
from clearcbm.utils.errors import InputError

pytestmark = pytest.mark.full

CROP = make_volume()
SCAN = make_volume((80, 64, 40), lesion_offset=(-19.5, 10.625, 11))  # centered on the voxel (20, 40, 25)
MASK = SCAN > -400
MRI = replace_values(CROP, (sitk.GetArrayFromImage(CROP) + 1000).astype(np.float32))


def fit_decoder(*sources, window=None, crop_mm=None):
    intensity, reads_clips, volumes = fit_stack_settings(sources, window, crop_mm)
    region_scale = 1.5 if isinstance(sources[0], ImageRegion) else None
    return InstanceDecoder(Decoder(32, region_scale=region_scale, intensity=intensity), reads_clips, volumes)


def decode_pixels(decoder, source):
    return decoder.decode_instances(source).pixels.astype(int)


def add_voxels(mask, *index):
    values = sitk.GetArrayFromImage(mask)
    values[index] = 1
    return replace_values(mask, values)


@pytest.mark.parametrize(
    "region",
    [
        "20 40 25",
        (15, 36, 23, 26, 45, 28),
        "-10 62 -150 LPS",
        "(10, -62, -150) ras",
        "15 -57 -155 5 -67 -145 RAS",
        MASK,
        sitk.DICOMOrient(MASK[10:30, 30:50, 20:31], "RIA"),
        add_voxels(MASK, 1, 2, 3),
    ],
    ids=lambda region: region if isinstance(region, str) else type(region).__name__,
)
def test_every_form_of_region_gives_the_same_planes(region):
    decoder = fit_decoder(CROP)
    expected = decode_pixels(decoder, ImageRegion(SCAN, (20, 40, 25)))
    assert expected[:, 16, 16, 0].min() > 170
    assert np.abs(decode_pixels(decoder, ImageRegion(SCAN, to_region(region))) - expected).max() <= 1


@pytest.mark.parametrize(
    ("region", "message"),
    [
        ("-10 62 -150", "outside the volume, which is 80 x 64 x 40 voxels.*LPS or RAS"),
        ("-10 62 -150 RAS", "outside the volume, whose centre is"),
        ("15 36 26 45", "not 3 or 6 numbers"),
        ("15 36 23 11 9 5", "is empty"),
        (MASK * 0, "foreground is empty"),
        (1 - MASK, "inverted"),
        (SCAN, "a scan, not a mask"),
        (sitk.GetImageFromArray(sitk.GetArrayFromImage(MASK)), "its position in the patient differs"),
        (add_voxels(MASK, slice(2, 6), slice(2, 10), slice(60, 70)), "2 separate lesions"),
        (sitk.GetArrayFromImage(MASK), "not a volume with a voxel spacing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_region_is_rejected(region, message):
    with pytest.raises(UnreadableImageError, match=message):
        fit_decoder(CROP).decode_instances(ImageRegion(SCAN, to_region(region)))


def test_a_mask_without_geometry_is_rejected_even_inside_the_volume():
    scan = sitk.Image(SCAN)
    scan.SetOrigin((0, 0, 0))
    with pytest.raises(UnreadableImageError, match="its position in the patient differs"):
        fit_decoder(CROP).decode_instances(ImageRegion(scan, sitk.GetImageFromArray(sitk.GetArrayFromImage(MASK))))


def test_voxel_and_patient_coordinates_have_different_cache_keys():
    sources = [ImageRegion(SCAN, parse_box(text)) for text in ("1 2 3", "1 2 3 LPS", "1 2 3 RAS")]
    assert len(set(map(compute_content_digest, sources))) == 3
    assert [parse_box(source.text) for source in sources] == [(1, 2, 3), (1, 2, 3), (-1, -2, 3)]


def test_only_a_small_volume_or_an_explicit_size_is_cropped():
    assert fit_decoder(CROP).decode_instances(CROP).names[:3] == ("axial plane", "coronal plane", "sagittal plane")
    assert fit_decoder(SCAN).decode_instances(SCAN).names[-1] == "axial slice 40 of 40"
    assert fit_decoder(SCAN, crop_mm=30).locate_volume(SCAN).sections[0].field_mm == 30
    assert fit_decoder(make_volume((20, 80, 80), (4, 1, 1))).volumes.slice_plane == "sagittal"
    with pytest.raises(UnreadableImageError, match="80 mm long, and the model would see only the 40 mm at its centre"):
        fit_decoder(CROP).decode_instances(SCAN)
    with pytest.raises(UnreadableImageError, match="10 mm long, but the model reads volumes of 16 to 200 mm"):
        fit_decoder(SCAN).decode_instances(CROP[:10, :8, :5])


def test_the_default_field_contains_a_large_region():
    source = ImageRegion(SCAN, (0, 0, 0, 70, 20, 20))
    assert fit_decoder(ImageRegion(SCAN, MASK)).locate_volume(source).sections[0].field_mm == 70
    assert fit_decoder(source).volumes.field_mm == 100


def test_regions_of_one_scan_share_its_fingerprint():
    decoder = fit_decoder(CROP)
    sources = [ImageRegion(SCAN, (20, 40, 25)), ImageRegion(SCAN, (50, 20, 9)), ImageRegion(SCAN + 50, (50, 20, 9))]
    first, second, other = map(decoder.compute_fingerprint, sources)
    assert first == second != other


def test_the_default_window_follows_the_values():
    liver = replace_values(CROP, (sitk.GetArrayFromImage(CROP) + 750) // 5 - 70)
    assert fit_decoder(CROP).decoder.intensity.window == WINDOW_PRESETS["wide"]
    assert fit_decoder(liver).decoder.intensity.window == WINDOW_PRESETS["soft-tissue"]
    assert fit_decoder(MRI).decoder.intensity.window is None


def test_mri_is_invariant_to_gain_and_to_an_outlier():
    decoder = fit_decoder(MRI)
    values = sitk.GetArrayFromImage(MRI) * 7.3
    assert np.abs(decode_pixels(decoder, replace_values(MRI, values)) - decode_pixels(decoder, MRI)).max() <= 1
    values[0, 0, 0] = 1e6
    assert np.abs(decode_pixels(decoder, replace_values(MRI, values)) - decode_pixels(decoder, MRI)).max() <= 5


def test_mri_is_scaled_by_the_cube_that_the_model_sees():
    crop = replace_values(SCAN, sitk.GetArrayFromImage(SCAN) + 1000)[:41, 24:57, 15:36]
    scan = sitk.ConstantPad(crop, (20, 20, 20), (20, 20, 20), 5000)
    decoder = fit_decoder(crop)
    sources = [ImageRegion(scan, (40, 36, 30)), ImageRegion(scan, (25, 25, 25))]
    assert np.abs(decode_pixels(decoder, sources[0]) - decode_pixels(decoder, crop)).max() <= 1
    assert len(set(map(decoder.compute_fingerprint, sources))) == 1


def test_a_model_rejects_the_other_modality():
    with pytest.raises(UnreadableImageError, match="the model reads CT in Hounsfield units"):
        fit_decoder(CROP).decode_instances(MRI)
    with pytest.raises(UnreadableImageError, match="as in CT, but the model was fitted on another modality"):
        fit_decoder(MRI).decode_instances(CROP)
    assert decode_pixels(fit_decoder(MRI, window="percentile"), CROP).std() > 10


def test_ct_slices_share_one_window():
    values = sitk.GetArrayFromImage(CROP)[10, :, :32]
    lung, mediastinum = (encode_ct(values, WindowCenter=c, WindowWidth=w) for c, w in ((-600, 1500), (40, 400)))
    unwindowed = encode_ct(values)
    for decoder, (low, high) in (
        (fit_decoder(lung, mediastinum, lung), (-1350, 150)),
        (fit_decoder(unwindowed), (-1000, 400)),
        (fit_decoder(lung, window=(-900, -500)), (-900, -500)),
    ):
        expected = np.clip((values - low) / (high - low), 0, 1)[..., None] * 255
        for source in (lung, mediastinum, unwindowed, values):
            assert np.abs(decode_pixels(decoder, source) - expected).max() <= 0.51
    other_modality = encode_dicom((values + 1000).astype(np.uint16), "MONOCHROME2", 12, Modality="MR")
    assert fit_decoder(other_modality).decoder.intensity.window is None


@pytest.mark.parametrize("option", [{"window": "lung"}, {"crop_mm": 40}])
def test_an_option_without_effect_is_rejected(option):
    with pytest.raises(InputError, match="remove it"):
        fit_decoder(to_lazy_image(RGB), **option)


def test_window_syntax():
    assert [normalize_window(value) for value in ("Soft tissue", "-1000, 400", [0, 80])] == [
        "soft-tissue",
        (-1000, 400),
        (0, 80),
    ]
    for value in ("lungs", "400,-1000", "1,2,3", "nan,1", 40):
        with pytest.raises(InputError, match="choose from lung"):
            normalize_window(value)


def test_the_display_volume_is_in_patient_order():
    display = load_display_volume(ImageRegion(sitk.DICOMOrient(SCAN, "AIR"), MASK), fit_decoder(CROP))
    for axis, index in enumerate((25, 40, 20)):
        values, mask = display.resample_slice(axis, index)
        assert np.abs(values - sitk.GetArrayFromImage(SCAN).take(index, axis)).max() < 2
        assert np.array_equal(mask, sitk.GetArrayFromImage(MASK).take(index, axis))
    assert display.center == pytest.approx([20, 40, 25])
