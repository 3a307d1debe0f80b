"""A small synthetic image, and encoders for its file formats."""

import io
import struct
import zlib

import numpy as np
import pydicom
from PIL import Image

from clearcbm.data.images.decoding import Decoder

RGB = np.asarray(Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)).resize((60, 40)))
PIL_IMAGE = Image.fromarray(RGB)
GREY = RGB[..., 0].copy()
GREY_12 = np.rint(GREY * (4095 / 255)).astype(np.uint16)
GREY_16 = GREY.astype(np.uint16) * 257
DECODER = Decoder(64)


def encode_image(image, image_format, **keywords):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, image_format, **keywords)
    return buffer.getvalue()


def decode_preview(source, decoder=DECODER):
    """Return the decoded pixels of `source`, at its original size."""
    return np.asarray(decoder.decode_preview(source, 64)).astype(int)


def compute_mean_error(source, expected, decoder=DECODER):
    expected = Image.fromarray(expected) if isinstance(expected, np.ndarray) else expected
    return np.abs(decode_preview(source, decoder) - np.asarray(expected.convert("RGB"))).mean()


def encode_dicom(values, photometric_interpretation, bits, compressed=None, implicit_vr=False, **tags):
    """Return a DICOM file. `compressed` is a transfer syntax UID and the encoded frame."""
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(values, photometric_interpretation, bits)
    file.update(tags)
    if implicit_vr:
        file.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    if compressed:
        file.file_meta.TransferSyntaxUID, frame = compressed
        file.PixelData = pydicom.encaps.encapsulate([bytes(frame)])
        file["PixelData"].VR = "OB"
    buffer = io.BytesIO()
    file.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def encode_png16(values, *extra_chunks):
    def encode_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    height, width = values.shape[:2]
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, 2 if values.ndim == 3 else 0, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(encode_chunk, (header, *extra_chunks, b"IDAT" + zlib.compress(rows), b"IEND"))
    )
