"""The files that a client sends for one case, their conversion to a source, and their storage.

A file is written under a generated name, and never with the suffix of a header that may refer to another file.
"""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, NamedTuple

from clearcbm.data.column_mapping import ColumnMapping
from clearcbm.data.images.bags import ImageBag
from clearcbm.data.images.paths import DETACHED_SUFFIXES, IMAGE_SUFFIXES, VOLUME_SUFFIXES, has_dicom_signature
from clearcbm.data.images.regions import ImageRegion, Region, Source
from clearcbm.data.images.source import TemporaryPath
from clearcbm.data.volumes.files import SIGNATURE_BYTES
from clearcbm.data.volumes.reading import is_stack
from clearcbm.server.case_identity import CaseSource
from clearcbm.utils.errors import InputError, format_count, format_list
from clearcbm.utils.files import replace_atomically, write_bytes

FILE_FIELD = "file"
STORED_SUFFIXES = sorted({*IMAGE_SUFFIXES, *VOLUME_SUFFIXES} - set(DETACHED_SUFFIXES))


class UploadedFile(NamedTuple):
    name: str
    file: BinaryIO  # open until the response. It is read on demand, so that a volume's content is not held in memory

    def read_content(self, byte_count: int = -1) -> bytes:
        self.file.seek(0)
        return self.file.read(byte_count)

    def copy_content(self, path: Path) -> None:
        """Copy the content to `path`. Unless that is temporary, the copy is atomic and durable."""
        path.parent.mkdir(parents=True, exist_ok=True)
        self.file.seek(0)
        staging_context = nullcontext(path) if isinstance(path, TemporaryPath) else replace_atomically(path)
        with staging_context as staging_path, staging_path.open("wb") as output:
            shutil.copyfileobj(self.file, output)


class UploadedImage(NamedTuple):
    """One file, or the files of a DICOM series."""

    files: Sequence[UploadedFile]
    slot: int
    region: Region | None = None

    @property
    def name(self) -> str:
        name = self.files[0].name
        return f"{name} (series of {len(self.files)} files)" if len(self.files) > 1 else name

    def build_source(self, path: Path) -> Source:
        """Write a series as the directory `path`, or else one file as `path` with its suffix, and any mask beside it.

        If `path` is temporary, a picture and a mask are returned as bytes instead.
        """
        is_temporary = isinstance(path, TemporaryPath)
        suffix = next(filter(self.name.lower().endswith, STORED_SUFFIXES), "")
        image: Path | bytes
        if len(self.files) > 1:
            image = path
            for index, file in enumerate(self.files):
                file.copy_content(path / f"{index:05}.dcm")
        elif is_temporary and suffix not in VOLUME_SUFFIXES:
            image = self.files[0].read_content()
        else:
            image = path.with_name(path.name + suffix)
            self.files[0].copy_content(image)
        region = self.region
        if not is_temporary and isinstance(region, bytes):
            write_bytes(path.with_suffix(".mask"), region)
            region = path.with_suffix(".mask")
        return image if region is None else ImageRegion(image, region)


@dataclass(frozen=True)
class Upload:
    """The images of one case."""

    images: Sequence[UploadedImage]
    column_mapping: ColumnMapping

    @classmethod
    def from_form(
        cls,
        files_by_field: Mapping[str, Sequence[UploadedFile]],
        regions: Sequence[Region],
        column_mapping: ColumnMapping,
        reads_volumes: bool,
    ) -> "Upload":
        """Group the files into images, and give each its item of `regions`. Fixed views have a field each."""
        fields = column_mapping.views or (FILE_FIELD,)
        unknown_fields = [field for field in files_by_field if field not in fields and column_mapping.views]
        if unknown_fields or not any(map(files_by_field.get, fields)):
            subject = (
                "each view's file as the form field of its name" if column_mapping.views else "a file as the field"
            )
            cause = f", not as {format_list(map(repr, unknown_fields))}" if unknown_fields else ""
            raise InputError(f"send {subject}: {format_list(map(repr, fields))}{cause}")
        images = []
        for slot, field in enumerate(fields):
            files = files_by_field.get(field, ())
            groups = [files] if reads_volumes and _is_series(files) else [[file] for file in files]
            if len(groups) > 1 and not column_mapping.case:
                expected = "one volume, or the DICOM files of one series" if reads_volumes else "one image"
                raise InputError(f"`{field}` has {len(files)} files, and this model takes {expected}")
            images += [UploadedImage(group, slot) for group in groups]
        if regions and len(regions) != len(images):
            raise InputError(
                f"the form has {format_count(len(regions), '`region` field')} for "
                f"{format_count(len(images), 'image')}: send one for each image, in the same order"
            )
        if regions:
            images = [image._replace(region=region) for image, region in zip(images, regions, strict=True)]
        return cls(images, column_mapping)

    @property
    def name(self) -> str:
        return self.images[0].name

    @contextmanager
    def open_source(self) -> Iterator[CaseSource]:
        """Yield the source. Only a volume is written, to a directory that is deleted on exit."""
        with TemporaryDirectory(prefix="clearcbm-") as directory:
            yield self.write_files(TemporaryPath(directory, "upload"))

    def write_files(self, path: Path) -> CaseSource:
        """Write the files as `path` with any suffix, or into the directory `path`, and return their source."""
        if not self.column_mapping.has_bags:
            return self.images[0].build_source(path)
        return ImageBag(
            sources=tuple(image.build_source(path / str(index)) for index, image in enumerate(self.images)),
            names=tuple(image.name for image in self.images),
            slots=tuple(image.slot for image in self.images) if self.column_mapping.views else None,
        )


def _is_series(files: Sequence[UploadedFile]) -> bool:
    """Return whether `files` are single DICOM slices, and not volumes of their own."""
    is_dicom = bool(files) and all(has_dicom_signature(file.read_content(SIGNATURE_BYTES)) for file in files)
    return is_dicom and not is_stack(files[0].read_content())
