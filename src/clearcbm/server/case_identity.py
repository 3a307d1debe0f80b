"""Content hashes as case identifiers, so that a review follows a moved image but not a modified one."""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

from clearcbm.data.images.bags import ImageBag
from clearcbm.data.images.paths import DETACHED_SUFFIXES, PathResolver
from clearcbm.data.images.regions import (
    ImageRegion,
    Source,
    compute_content_digest,
    get_whole_image,
    parse_region_cell,
)
from clearcbm.data.images.source import UnreadableImageError
from clearcbm.data.volumes.files import find_data_file, list_dicom_files

CONTENT_ID_LENGTH = 16

CaseSource: TypeAlias = Source | ImageBag


class ImageLocation(NamedTuple):
    """An image and its region as table cells."""

    image: str
    region: str = ""

    @classmethod
    def from_source(cls, source: Source) -> "ImageLocation":
        """Return the location of `source`, with absolute paths."""
        image = os.path.realpath(str(get_whole_image(source)))
        if not isinstance(source, ImageRegion):
            return cls(image)
        return cls(image, os.path.realpath(source.region) if isinstance(source.region, Path) else source.text or "")

    def to_source(self, resolver: PathResolver, has_regions: bool) -> Source:
        image = resolver.resolve_path(self.image)
        return ImageRegion(image, parse_region_cell(self.region, resolver)) if has_regions else image


CaseLocation: TypeAlias = frozenset[ImageLocation]


class ContentIdCache:
    """Memoizes `compute_content_id`. A file is hashed again only if its inode, size, mtime or ctime changes."""

    def __init__(self) -> None:
        self._content_ids: dict[tuple[object, ...], str | None] = {}

    def get_content_id(self, source: CaseSource) -> str | None:
        """Return the content id of `source`, or None if one of its files cannot be read."""
        if isinstance(source, ImageBag) and source.names == ("",):  # the case has no image
            return None
        return combine_content_ids(map(self._get_image_id, list_images(source)))

    def find_moved_source(self, source: CaseSource, content_id: str) -> CaseSource | None:
        """Return the new location of the missing `source`, if one directory on its paths was renamed."""
        ancestors = (parent for path in get_source_paths(source) for parent in reversed(path.parents))
        missing_directory = next((directory for directory in ancestors if not os.path.isdir(directory)), None)
        if missing_directory is None or not os.access(missing_directory.parent, os.R_OK):
            return None
        siblings = sorted(missing_directory.parent.iterdir())
        candidates = (_replace_directory(source, missing_directory, sibling) for sibling in siblings)
        return next((candidate for candidate in candidates if self.get_content_id(candidate) == content_id), None)

    def _get_image_id(self, source: Source) -> str | None:
        try:
            stats = [os.stat(file) for path in get_source_paths(source) for file in _list_files(path)]
        except (OSError, ValueError, UnreadableImageError):
            return None
        box = source.text if isinstance(source, ImageRegion) else None
        file_versions = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
        key = (os.path.abspath(str(get_whole_image(source))), box, *file_versions)
        if self._content_ids.get(key) is None:
            self._content_ids[key] = _compute_image_id(source)
        return self._content_ids[key]


def compute_content_id(source: CaseSource) -> str | None:
    """Return the truncated content hash of `source`, or None if one of its files cannot be read."""
    return combine_content_ids(map(_compute_image_id, list_images(source)))


def combine_content_ids(image_ids: Iterable[str | None]) -> str | None:
    """Hash the set of `image_ids`, so that their order and repeats have no effect. A single image keeps its own id."""
    distinct_ids = set(image_ids)
    if None in distinct_ids or not distinct_ids:
        return None
    if len(distinct_ids) == 1:
        return distinct_ids.pop()
    return hashlib.sha256(" ".join(sorted(map(str, distinct_ids))).encode()).hexdigest()[:CONTENT_ID_LENGTH]


def list_images(source: CaseSource) -> tuple[Source, ...]:
    return source.sources if isinstance(source, ImageBag) else (source,)


def list_slots(source: CaseSource) -> tuple[int, ...]:
    """Return the index of each image's fixed view, which is 0 if there are none."""
    return (isinstance(source, ImageBag) and source.slots) or (0,) * len(list_images(source))


def list_locations(source: CaseSource) -> list[ImageLocation]:
    return list(map(ImageLocation.from_source, list_images(source)))


def get_source_paths(source: CaseSource) -> list[Path]:
    """Return the path of each image, followed by that of its mask if it has one."""
    pairs = (
        (image.image, image.region) if isinstance(image, ImageRegion) else (image,) for image in list_images(source)
    )
    return [component for pair in pairs for component in pair if isinstance(component, Path)]


def _compute_image_id(source: Source) -> str | None:
    try:
        digest = compute_content_digest(source)
    except UnreadableImageError:
        return None
    return None if digest is None else digest.hex()[:CONTENT_ID_LENGTH]


def _list_files(path: Path) -> list[Path]:
    """Return the files that hold the image at `path`: itself, a series' files, or a header and its data file."""
    if path.is_dir():
        return list_dicom_files(path)
    data_file = path.name.lower().endswith(DETACHED_SUFFIXES) and find_data_file(path)
    return [path, data_file] if data_file else [path]


def _replace_directory(source: CaseSource, old_directory: Path, new_directory: Path) -> CaseSource:
    def replace_path(path: Path) -> Path:
        return new_directory / path.relative_to(old_directory) if path.is_relative_to(old_directory) else path

    if isinstance(source, ImageBag):
        return replace(source, sources=tuple(_map_paths(replace_path, image) for image in source.sources))
    return _map_paths(replace_path, source)


def _map_paths(function: Callable[[Path], Path], source: Source) -> Source:
    image_path, *mask_paths = map(function, get_source_paths(source))
    if isinstance(source, ImageRegion):
        return ImageRegion(image_path, mask_paths[0] if mask_paths else source.region)
    return image_path
