"""The reader of DICOM files, which needs the `dicom` extra.

A grayscale image is displayed by the pipeline of PS3.3 C.11: the modality transform, then a VOI lookup table or a
window. This module is also a pydicom decoding plugin, for the JPEG and JPEG 2000 variants that Pillow cannot read. Of
pydicom's own plugins, only one under the GPL reads 12-bit JPEG, while imagecodecs is under the BSD license.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_windowing
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

from clearcbm.data.images.source import (
    ImageHeader,
    IntensityRange,
    MultipleImagesError,
    Raster,
    Samples,
    UnreadableImageError,
    check_size,
    get_unsigned_range,
)
from clearcbm.data.images.versions import PreprocessingVersion
from clearcbm.utils.arrays import Array
from clearcbm.utils.errors import import_optional

PLUGIN_SYNTAXES = (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEGLSNearLossless)
END_OF_IMAGE = b"\xff\xd9"
PALETTE = "PALETTE COLOR"
# Each functional group that affects the display, with the top-level attributes that it replaces.
FUNCTIONAL_GROUPS = {
    "PixelValueTransformationSequence": ("RescaleSlope", "RescaleIntercept", "ModalityLUTSequence"),
    "FrameVOILUTSequence": ("WindowCenter", "WindowWidth", "VOILUTFunction", "VOILUTSequence"),
}


def open_dicom_file(file: BinaryIO, version: PreprocessingVersion) -> ImageHeader:
    tags = dcmread(file, stop_before_pixels=True)
    if "Rows" not in tags:
        raise UnreadableImageError("the DICOM file has no image: it may be a report or a DICOMDIR index")
    check_size(tags.Columns, tags.Rows)
    _check_frame_count(int(tags.get("NumberOfFrames") or 1))
    is_grayscale = tags.PhotometricInterpretation.startswith("MONOCHROME")
    if is_grayscale and version >= PreprocessingVersion.NORMALIZED:
        normalize_display_tags(tags)

    def load_raster() -> Raster:
        file.seek(0)
        dataset = dcmread(file)
        stored_values = decode_pixel_array(dataset)
        # NumberOfFrames may be absent from a file with several frames.
        _check_frame_count(stored_values.size // (tags.Rows * tags.Columns * tags.SamplesPerPixel))
        if not is_grayscale:
            return Raster(_read_color_samples(stored_values, dataset, version))
        if version == PreprocessingVersion.PER_IMAGE_RANGE:
            return Raster(_read_grayscale_samples_v1(stored_values, tags))
        samples = _read_grayscale_samples(stored_values, tags)
        return Raster(replace(samples, to_modality=partial(apply_modality_transform, tags)))

    declares_range = read_lookup_table(tags, "VOILUTSequence") or has_window(tags) or get_declared_range(tags)
    return ImageHeader(
        pixel_count=tags.Columns * tags.Rows,
        needs_range=is_grayscale and not declares_range,
        load_raster=load_raster,
        is_windowable=is_grayscale and (tags.get("BitsAllocated") or 16) > 8,
        modality=tags.get("Modality"),
        declared_window=get_window(tags) if has_window(tags) else None,
    )


def _check_frame_count(frame_count: int) -> None:
    if frame_count > 1:
        raise MultipleImagesError.from_cause(f"the DICOM file contains {frame_count} frames")


def _read_color_samples(stored_values: Array, dataset: Dataset, version: PreprocessingVersion) -> Samples:
    if dataset.PhotometricInterpretation != PALETTE:
        return Samples(stored_values, get_unsigned_range(dataset.BitsStored))
    colors = apply_color_lut(stored_values, dataset)
    if version == PreprocessingVersion.PER_IMAGE_RANGE and colors.dtype != np.uint8:
        return Samples(colors)
    # Some 16-bit palettes use only the lower 8 bits.
    palette = apply_color_lut(np.arange(2**dataset.BitsStored).astype(stored_values.dtype), dataset)
    return Samples(colors, get_unsigned_range(8 if palette.max() <= 255 else 16))


def _read_grayscale_samples(stored_values: Array, dataset: Dataset) -> Samples:
    """Return samples that display by the VOI lookup table, or else by the first window, or else by the bit depth."""
    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
    to_modality = partial(apply_modality_transform, dataset)
    if table := read_lookup_table(dataset, "VOILUTSequence"):
        output_range = get_unsigned_range(table.bit_depth)
        return Samples(stored_values, output_range, is_inverted, lambda values: table.map_values(to_modality(values)))
    if has_window(dataset):
        return Samples(stored_values, get_unsigned_range(8), is_inverted, partial(apply_window, dataset))
    if declared_range := get_declared_range(dataset):
        return Samples(stored_values, declared_range, is_inverted)
    return Samples(stored_values, None, is_inverted, to_modality)


def _read_grayscale_samples_v1(stored_values: Array, dataset: Dataset) -> Samples:
    """Return samples for `PER_IMAGE_RANGE`: every window is linear, and lookup tables and signed depths are ignored."""
    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
    if has_window(dataset):
        low, high = get_window(dataset)
        return Samples(stored_values, (low, high - 1), is_inverted, partial(apply_modality_lut, ds=dataset))
    return Samples(stored_values, None if dataset.PixelRepresentation else get_declared_range(dataset), is_inverted)


@dataclass(frozen=True)
class LookupTable:
    """A Modality or VOI LUT. pydicom's functions reject packed 8-bit entries, and overflow their index type."""

    entries: Array
    first_input: int
    bit_depth: int

    def map_values(self, values: Array) -> Array:
        indices = np.rint(values.astype(np.float64)) - self.first_input
        return self.entries[np.clip(indices, 0, len(self.entries) - 1).astype(np.intp)]


def read_lookup_table(dataset: Dataset, keyword: str) -> LookupTable | None:
    """Return the first table of the sequence `keyword`, or None if it is absent or empty."""
    if not dataset.get(keyword):
        return None
    item = dataset[keyword].value[0]
    if not item.get("LUTDescriptor") or not item.get("LUTData"):
        return None
    entry_count, first_input, bit_depth = item.LUTDescriptor
    entry_count = entry_count % 2**16 or 2**16
    if isinstance(item.LUTData, bytes):
        entries = np.frombuffer(item.LUTData, "<u2" if dataset.original_encoding[1] else ">u2")
    else:
        entries = np.ravel(item.LUTData).astype(np.uint16)
    if bit_depth == 8 and len(entries) < entry_count:  # two entries in each word
        entries = entries.astype("<u2").view(np.uint8)
    if len(entries) < entry_count:
        raise ValueError(f"its {keyword} declares {entry_count} entries, but has {len(entries)}")
    return LookupTable(entries[:entry_count], first_input, bit_depth)


def has_window(dataset: Dataset) -> bool:
    return bool(dataset.get("WindowWidth")) and dataset.get("WindowCenter") is not None


def get_window(dataset: Dataset) -> IntensityRange:
    """Return the bounds of the first window. `dataset` must satisfy `has_window`."""
    center = float(np.ravel(dataset.WindowCenter)[0])
    width = float(np.ravel(dataset.WindowWidth)[0])
    return center - width / 2, center + width / 2


def get_declared_range(dataset: Dataset) -> IntensityRange | None:
    """Return the range of `BitsStored`, or None for floats and for 16 bits, of which CT and MR use far fewer."""
    return _get_stored_range(dataset) if (dataset.get("BitsStored") or 16) < 16 else None


def apply_modality_transform(dataset: Dataset, stored_values: Array) -> Array:
    table = read_lookup_table(dataset, "ModalityLUTSequence")
    return table.map_values(stored_values) if table else apply_modality_lut(stored_values, dataset)


def apply_window(dataset: Dataset, stored_values: Array) -> Array:
    """Return values from 0 to 255. pydicom's output spans the depth of its data set, so it is given one of 8 bits."""
    display = Dataset()
    display.PhotometricInterpretation = "MONOCHROME2"
    display.BitsStored = 8
    display.PixelRepresentation = 0
    display.add(dataset["WindowCenter"])
    display.add(dataset["WindowWidth"])
    display.VOILUTFunction = dataset.get("VOILUTFunction") or "LINEAR"
    with np.errstate(over="ignore"):  # far below a sigmoid's center
        return apply_windowing(apply_modality_transform(dataset, stored_values), display)


def normalize_display_tags(dataset: Dataset) -> None:
    """Rewrite a single-frame grayscale `dataset` in place, so that its top-level attributes define its display."""
    _copy_functional_groups(dataset)
    for keyword, default in (("RescaleSlope", 1), ("RescaleIntercept", 0)):
        setattr(dataset, keyword, dataset.get(keyword) or default)
    # MONOCHROME1 with INVERSE describes one inversion, not two.
    if dataset.get("PresentationLUTShape") == "INVERSE":
        dataset.PhotometricInterpretation = "MONOCHROME1"
    minimum, maximum = _get_modality_range(dataset)
    if read_lookup_table(dataset, "VOILUTSequence"):
        # The first input is signed if the modality output can be negative (C.11.2.1.1). With implicit VR, pydicom
        # infers that from PixelRepresentation alone.
        descriptor = dataset.VOILUTSequence[0].LUTDescriptor
        if minimum < 0 and descriptor[1] >= 2**15:
            descriptor[1] -= 2**16
        elif minimum >= 0 and dataset.original_encoding[0] and descriptor[1] + 2**16 <= maximum:
            descriptor[1] += 2**16
    elif not has_window(dataset) and _needs_default_window(dataset):
        dataset.WindowCenter = (minimum + maximum) / 2
        dataset.WindowWidth = maximum - minimum
        dataset.VOILUTFunction = "LINEAR_EXACT"


def _copy_functional_groups(dataset: Dataset) -> None:
    """Copy an enhanced object's display attributes to the top level. Per-frame values override shared ones."""
    shared_groups = dataset.get("SharedFunctionalGroupsSequence") or []
    per_frame_groups = dataset.get("PerFrameFunctionalGroupsSequence") or []
    for groups in (*shared_groups[:1], *per_frame_groups[:1]):
        for group_keyword, keywords in FUNCTIONAL_GROUPS.items():
            for item in (groups.get(group_keyword) or [])[:1]:
                for keyword in keywords:
                    dataset.pop(keyword, None)
                    if keyword in item:
                        dataset.add(item[keyword])


def _needs_default_window(dataset: Dataset) -> bool:
    """Return whether the modality output has a known range, and displays differently from the stored values."""
    if read_lookup_table(dataset, "ModalityLUTSequence"):
        return True
    return dataset.RescaleSlope < 0 and get_declared_range(dataset) is not None


def _get_stored_range(dataset: Dataset) -> IntensityRange:
    bit_depth = dataset.get("BitsStored") or 16
    if dataset.get("PixelRepresentation", 1):  # absent for floats
        return -(2 ** (bit_depth - 1)), 2 ** (bit_depth - 1) - 1
    return get_unsigned_range(bit_depth)


def _get_modality_range(dataset: Dataset) -> IntensityRange:
    """Return the minimum and maximum possible output of the modality transform."""
    table = read_lookup_table(dataset, "ModalityLUTSequence")
    if table is None:
        minimum, maximum = sorted(apply_modality_lut(np.array(_get_stored_range(dataset)), dataset).tolist())
        return minimum, maximum
    # The standard allows only 8 or 16 bits here, so a table of 12-bit values declares 16.
    return get_unsigned_range(max(int(table.entries.max()).bit_length(), 8))


def decode_pixel_array(dataset: Dataset) -> Array:
    """Decode the pixel data with pydicom, using this module's plugin for the syntaxes that Pillow cannot read."""
    syntax = dataset.file_meta.TransferSyntaxUID
    is_12_bit_jpeg = syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8
    is_high_bit_depth_color = dataset.SamplesPerPixel > 1 and dataset.get("BitsStored", 0) > 8
    is_unsupported_jpeg_2000 = syntax in uid.JPEG2000TransferSyntaxes and is_high_bit_depth_color
    if syntax not in PLUGIN_SYNTAXES and not is_12_bit_jpeg and not is_unsupported_jpeg_2000:
        return dataset.pixel_array
    import_optional("imagecodecs", "dicom")
    decoder = Decoder(syntax)  # not pydicom's shared one, which the rest of the process may use
    decoder.add_plugin("imagecodecs", (__name__, "decode_frame"))
    return decoder.as_array(dataset, index=0)[0]


def is_available(syntax: str) -> bool:
    """Return True. pydicom requires this function of every plugin."""
    return True


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    """Decompress `frame` with imagecodecs. This is the plugin's entry point."""
    imagecodecs = import_optional("imagecodecs", "dicom")
    if END_OF_IMAGE not in frame[-16:]:  # libjpeg would fill the rest with gray
        raise ValueError("the JPEG stream is truncated")
    # A frame that is larger than the DICOM header declares does not fit, so it cannot bypass the size limit.
    output_buffer = bytearray(runner.rows * runner.columns * runner.samples_per_pixel * 2)
    if runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(frame, out=output_buffer)
    elif runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        values = imagecodecs.jpeg2k_decode(frame, planar=False, out=output_buffer)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):  # OpenJPEG has reversed that transform
            runner.set_option("photometric_interpretation", "RGB")
    else:
        # Equal color spaces leave the values as stored, and pydicom converts them as the header declares.
        color_space = "RGB" if runner.samples_per_pixel == 3 else "GRAYSCALE"
        values = imagecodecs.jpeg8_decode(frame, colorspace=color_space, outcolorspace=color_space, out=output_buffer)
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return bytes(values.tobytes())
