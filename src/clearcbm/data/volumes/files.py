"""The files of a volume: their format, a detached header's data file, and a DICOM series' directory.

The readers of 2-D images import this module, so it must not import SimpleITK.
"""

import hashlib
import mmap
import os
import re
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from clearcbm.data.images.paths import DETACHED_SUFFIXES, HIDDEN_PREFIXES, VOLUME_SUFFIXES, is_dicom_file
from clearcbm.data.images.source import UnreadableImageError, check_file, wrap_file_errors

SIGNATURE_BYTES = 1024
MAX_TEXT_HEADER_BYTES = 1 << 20
MAX_DIRECTORY_FILES = 5000
GZIP_SIGNATURE = b"\x1f\x8b"


class VolumeFormat(NamedTuple):
    description: str
    suffix: str  # by which ITK recognizes the format
    image_io: str  # ITK's reader


NIFTI = VolumeFormat("a NIfTI volume", ".nii", "NiftiImageIO")
COMPRESSED_NIFTI = NIFTI._replace(suffix=".nii.gz")
NRRD = VolumeFormat("an NRRD volume", ".nrrd", "NrrdImageIO")
METAIMAGE = VolumeFormat("a MetaImage volume", ".mha", "MetaImageIO")
DICOM = VolumeFormat("a multi-frame DICOM file", ".dcm", "GDCMImageIO")
TIFF = VolumeFormat("a multi-page TIFF file", ".tif", "TIFFImageIO")

_NIFTI_SIGNATURES = ((344, b"n+1\0"), (344, b"ni1\0"), (4, b"n+2\0"))
_METAIMAGE_SIGNATURE = re.compile(rb"\A[ -~\s]*?^(ObjectType|NDims)\s*=", re.MULTILINE)
_METAIMAGE_DATA_KEY = b"ElementDataFile"
_METAIMAGE_DATA_LINE = re.compile(rb"ElementDataFile[ \t]*=[ \t]*([^\r\n]*?)[ \t]*(?:\r?\n|\Z)")
_NRRD_DATA_LINE = re.compile(rb"[\r\n]data ?file: [ \t]*([^\r\n]*)", re.IGNORECASE)
_NRRD_HEADER_END = re.compile(rb"\n\r?\n")


def identify_volume_format(header_bytes: bytes) -> VolumeFormat | None:
    """Return the format of the NIfTI, NRRD or MetaImage file that starts with `header_bytes`, or None."""
    if header_bytes.startswith(GZIP_SIGNATURE):
        with suppress(zlib.error):
            header_bytes = zlib.decompressobj(wbits=31).decompress(header_bytes, SIGNATURE_BYTES)
        return COMPRESSED_NIFTI if _is_nifti(header_bytes) else None
    if _is_nifti(header_bytes):
        return NIFTI
    if header_bytes.startswith(b"NRRD"):
        return NRRD
    return METAIMAGE if _METAIMAGE_SIGNATURE.match(header_bytes) else None


def _is_nifti(header_bytes: bytes) -> bool:
    return any(header_bytes.startswith(signature, offset) for offset, signature in _NIFTI_SIGNATURES)


def is_itk_image(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("SimpleITK"), "Image", ()))


def is_volume_path(path: str | Path) -> bool:
    """Return whether `path` is a directory or has a volume's suffix. Such a path is not read into memory at once."""
    return str(path).lower().endswith(VOLUME_SUFFIXES) or os.path.isdir(path)


def read_file_start(path: Path, byte_count: int = SIGNATURE_BYTES) -> bytes:
    with wrap_file_errors():
        check_file(path)
        with path.open("rb") as file:
            return file.read(byte_count)


def find_data_file(path: Path) -> Path | None:
    """Return the data file that the NRRD or MetaImage header in `path` names, or None if `path` is self-contained.

    Only a file with one of DETACHED_SUFFIXES may name another, so that an uploaded file cannot read the server's files.
    """
    header_bytes = read_file_start(path, MAX_TEXT_HEADER_BYTES)
    volume_format = identify_volume_format(header_bytes[:SIGNATURE_BYTES])
    if volume_format not in (NRRD, METAIMAGE):
        return None
    name = _find_nrrd_data_name(header_bytes) if volume_format == NRRD else _find_metaimage_data_name(path)
    if name is None:
        return None
    if not path.name.lower().endswith(DETACHED_SUFFIXES):
        raise UnreadableImageError(
            "the header refers to a separate data file, which is read only from a .mhd or .nhdr file on disk: "
            "save the volume as one .nii.gz, .nrrd or .mha file"
        )
    data_path = path.parent / os.fsdecode(name)
    if not data_path.is_file():
        raise UnreadableImageError(
            f"the header's data file {os.fsdecode(name)!r:.100} is missing, or is a list of files: restore it, or save "
            "the volume as one file"
        )
    return data_path


def _find_nrrd_data_name(header_bytes: bytes) -> bytes | None:
    header_end = _NRRD_HEADER_END.search(header_bytes)
    if header_end is None and len(header_bytes) == MAX_TEXT_HEADER_BYTES:
        raise UnreadableImageError(f"the NRRD header exceeds the limit of {MAX_TEXT_HEADER_BYTES >> 20} MiB")
    data_line = _NRRD_DATA_LINE.search(header_bytes, 0, header_end.start() if header_end else len(header_bytes))
    return data_line[1].strip() if data_line else None


def _find_metaimage_data_name(path: Path) -> bytes | None:
    """The key must be unique in the whole file, since ITK may take an earlier occurrence as another key's value."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        offset = content.find(_METAIMAGE_DATA_KEY)
        is_unique = offset >= 0 and content.find(_METAIMAGE_DATA_KEY, offset + 1) < 0
        data_line = _METAIMAGE_DATA_LINE.match(content[offset : offset + 4096]) if is_unique else None
    if data_line is None:
        raise UnreadableImageError("the MetaImage header must have exactly one ElementDataFile line")
    return None if data_line[1] in (b"LOCAL", b"Local", b"local") else data_line[1]


def list_dicom_files(directory: Path) -> list[Path]:
    """Return the DICOM files below `directory`, skipping hidden entries and files of other formats."""
    paths: list[Path] = []
    for parent, subdirectories, file_names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(HIDDEN_PREFIXES)]
        paths += [Path(parent, name) for name in file_names if not name.startswith(HIDDEN_PREFIXES)]
        if len(paths) > MAX_DIRECTORY_FILES:
            raise UnreadableImageError(
                f"the directory exceeds the limit of {MAX_DIRECTORY_FILES:,} files: give the directory of one series"
            )
    dicom_paths = []
    for path in sorted(paths):
        if is_dicom_file(path):
            dicom_paths.append(path)
        elif path.suffix.lower() == ".dcm":
            raise UnreadableImageError(f"{path.name} in the directory is not a DICOM file, or is corrupt")
    if not dicom_paths:
        raise UnreadableImageError("the path is a directory with no DICOM files: give a file, or a series' directory")
    return dicom_paths


def compute_volume_digest(path: Path) -> bytes:
    """Compute the SHA-256 of a self-contained file, or combine the digests of a volume's files in any order."""
    with wrap_file_errors():
        paths = list_dicom_files(path) if path.is_dir() else [path, *filter(None, [find_data_file(path)])]
        digests = sorted(map(_compute_file_digest, paths))
    return digests[0] if paths == [path] else hashlib.sha256(b"files " + b"".join(digests)).digest()


def compute_itk_digest(image: Any) -> bytes:
    """Compute the SHA-256 of the voxels and the geometry of a SimpleITK `image`."""
    values = sys.modules["SimpleITK"].GetArrayViewFromImage(image)
    properties = (values.dtype.str, values.shape, image.GetOrigin(), image.GetSpacing(), image.GetDirection())
    digest = hashlib.sha256(f"voxels {properties}".encode())
    digest.update(values)
    return digest.digest()


def _compute_file_digest(path: Path) -> bytes:
    check_file(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
