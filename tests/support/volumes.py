"""Synthetic CT volumes with one lesion, and writers for their file formats."""

import numpy as np
import pydicom
import SimpleITK as sitk
from support.images import encode_dicom

SPACING = (1.0, 1.25, 2.0)
ORIGIN = (-30.0, 12.0, -200.0)


def make_volume(size=(40, 32, 20), spacing=SPACING, lesion_offset=(0, 0, 0), radius=6, lesion_value=40, seed=0):
    """Return lung with a smooth ball, `lesion_offset` mm from the center, and a gradient that breaks its symmetry."""
    axes = [(np.arange(count) - (count - 1) / 2) * step for count, step in zip(size, spacing, strict=True)]
    z, y, x = np.meshgrid(*axes[::-1], indexing="ij")
    distances = np.linalg.norm(np.stack([x, y, z], axis=-1) - lesion_offset, axis=-1)
    background = -750 + 60 * (np.tanh(x / 9) + np.tanh(y / 14) / 2 + np.tanh(z / 6) / 3)
    lesion = (1 + np.tanh((radius - distances) / 2)) / 2
    values = background + (lesion_value - background) * lesion + np.random.default_rng(seed).normal(0, 4, x.shape)
    volume = sitk.GetImageFromArray(values.astype(np.int16))
    volume.SetSpacing(spacing)
    volume.SetOrigin(ORIGIN)
    return volume


def replace_values(volume, values):
    image = sitk.GetImageFromArray(values)
    image.CopyInformation(volume)
    return image


def write_volume(volume, path):
    sitk.WriteImage(volume, str(path))
    return path


def get_plane_tags(volume, slice_index):
    direction = np.reshape(volume.GetDirection(), (3, 3))
    return {
        "ImagePositionPatient": np.round(volume.TransformIndexToPhysicalPoint((0, 0, slice_index)), 4).tolist(),
        "ImageOrientationPatient": np.round(direction[:, :2].T.ravel(), 6).tolist(),
        "PixelSpacing": list(volume.GetSpacing()[1::-1]),
    }


def encode_ct(values, sop_class=pydicom.uid.CTImageStorage, **tags):
    """Return a DICOM file that stores Hounsfield `values` with an intercept, as scanners do."""
    defaults = {"SOPClassUID": sop_class, "Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024}
    return encode_dicom((values + 1024).astype(np.uint16), "MONOCHROME2", 16, **defaults | tags)


def write_series(volume, directory, series_uid="1.2.3", **tags):
    """Write a file for each slice. The order of their names differs from that of their positions."""
    directory.mkdir(exist_ok=True)
    for index, values in enumerate(sitk.GetArrayFromImage(volume)):
        content = encode_ct(values, SeriesInstanceUID=series_uid, **get_plane_tags(volume, index) | tags)
        (directory / f"{series_uid}.{index}").write_bytes(content)
    return directory


def build_group(**values):
    item = pydicom.Dataset()
    item.update(values)
    return item


def encode_enhanced_ct(volume, slice_indices):
    """Return a multi-frame file whose frames are the slices `slice_indices` of `volume`."""
    tags = get_plane_tags(volume, 0)
    shared_groups = build_group(
        PlaneOrientationSequence=[build_group(ImageOrientationPatient=tags["ImageOrientationPatient"])],
        PixelMeasuresSequence=[build_group(PixelSpacing=tags["PixelSpacing"])],
        PixelValueTransformationSequence=[build_group(RescaleSlope=1, RescaleIntercept=-1024)],
    )
    positions = [get_plane_tags(volume, index)["ImagePositionPatient"] for index in slice_indices]
    frame_groups = [build_group(PlanePositionSequence=[build_group(ImagePositionPatient=item)]) for item in positions]
    return encode_dicom(
        (sitk.GetArrayFromImage(volume)[slice_indices] + 1024).astype(np.uint16),
        "MONOCHROME2",
        16,
        SOPClassUID=pydicom.uid.EnhancedCTImageStorage,
        Modality="CT",
        SharedFunctionalGroupsSequence=[shared_groups],
        PerFrameFunctionalGroupsSequence=frame_groups,
    )
