"""Dispatch of a source to the reader of its stack format. SimpleITK is imported only to read one."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from clearcbm.data.images.opening import FULL_SIZE, normalize_source, open_file, wrap_decoding_errors
from clearcbm.data.images.paths import has_dicom_signature, is_dicom_file, list_visible_entries
from clearcbm.data.images.source import ImageSource, MultipleImagesError, UnreadableImageError
from clearcbm.data.images.versions import LATEST_VERSION
from clearcbm.data.volumes.files import (
    DICOM,
    SIGNATURE_BYTES,
    TIFF,
    VolumeFormat,
    identify_volume_format,
    is_itk_image,
    is_volume_path,
    read_file_start,
)
from clearcbm.utils.errors import import_optional

if TYPE_CHECKING:
    from clearcbm.data.volumes.stack import Stack

TIFF_SUFFIXES = (".tif", ".tiff")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def is_stack(source: ImageSource) -> bool:
    """Return whether `source` is a volume or a clip, from its header. Raise `UnreadableImageError` if it is missing."""
    source = normalize_source(source)
    if not isinstance(source, str | Path | bytes):
        return is_itk_image(source)
    if isinstance(source, bytes):
        return _identify_format(source) is not None
    return Path(source).is_dir() or _identify_format(Path(source)) is not None


def read_stack(source: ImageSource) -> "Stack":
    """Read a file or its content, a DICOM series' directory, or a SimpleITK image. It must satisfy `is_stack`."""
    import_optional("SimpleITK", "volumes")
    from clearcbm.data.volumes import formats

    source = normalize_source(source)
    with wrap_decoding_errors():
        if not isinstance(source, str | Path | bytes):
            return formats.convert_itk_image(cast(Any, source))
        content = source if isinstance(source, bytes) else Path(source)
        if isinstance(content, Path) and content.is_dir():
            return formats.read_directory(content)
        volume_format = _identify_format(content)
        assert volume_format is not None
        return formats.read_file(content, volume_format)


def iter_volume_paths(directory: Path) -> Iterator[Path]:
    """Yield the volumes below `directory`, sorted by name. A directory of single-frame DICOM files is one volume."""
    has_slices = False
    for path in map(Path, list_visible_entries(directory)):
        if path.is_dir():
            yield from iter_volume_paths(path)
        elif is_volume_path(path):
            yield path
        elif (
            path.name != "DICOMDIR" and not has_slices and (is_dicom_file(path) or path.suffix.lower() in TIFF_SUFFIXES)
        ):
            if _is_stack_or_unreadable(path):
                yield path
            elif is_dicom_file(path):
                has_slices = True
                yield directory


def _is_stack_or_unreadable(path: Path) -> bool:
    try:
        return is_stack(path)
    except UnreadableImageError:
        return True  # its prediction reports the cause


def _identify_format(content: Path | bytes) -> VolumeFormat | None:
    header_bytes = content[:SIGNATURE_BYTES] if isinstance(content, bytes) else read_file_start(content)
    is_dicom = has_dicom_signature(header_bytes)
    if not is_dicom and not header_bytes.startswith(TIFF_SIGNATURES):
        return identify_volume_format(header_bytes)
    try:
        with wrap_decoding_errors(), io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
            open_file(file, FULL_SIZE, LATEST_VERSION)
    except MultipleImagesError:
        return DICOM if is_dicom else TIFF
    return None
