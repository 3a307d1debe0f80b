"""Resolution of a table's image paths, and discovery of the image files in a directory."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp", ".dcm", ".dicom", ".heic", ".heif"}
)
DETACHED_SUFFIXES = (".mhd", ".nhdr")  # of a header that may name a data file
VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha", *DETACHED_SUFFIXES)
HIDDEN_PREFIXES = (".", "__MACOSX")
DICOM_PREAMBLE_BYTES = 128
DICOM_SIGNATURE = b"DICM"


class PathResolver:
    """Resolves paths that use Windows separators, differ in letter case, or lack their extension or directory."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._list_entries = lru_cache(maxsize=1024)(_index_directory)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return PathResolver, (self.root,)  # the directory cache cannot be pickled

    def resolve_path(self, cell: str) -> Path:
        """Return the only file that matches `cell`, or else `root / cell`."""
        return self.select_match(cell, self.find_matches(cell))

    def select_match(self, cell: str, matches: Sequence[Path]) -> Path:
        """Return the only one of `matches`, or else `root / cell`, for which the decoder reports an error."""
        return matches[0] if len(matches) == 1 else self.root / _to_path(cell)

    def find_matches(self, cell: str) -> list[Path]:
        """Return the file at exactly the path `cell`, or else every file that it could mean.

        The name of a directory matches that directory, as for a DICOM series, and never a sibling `NAME.tif`.
        """
        path = _to_path(cell)
        exact_path = self.root / path
        if os.path.isfile(exact_path):
            return [exact_path]
        if path.is_absolute():
            candidates = [Path(path.anchor)]
            parts = path.parts[1:]
        else:
            candidates = [self.root]
            parts = path.parts
        for part in parts:
            candidates = [match for directory in candidates for match in self._find_children(directory, part)]
        files = list(filter(os.path.isfile, candidates))
        directories = [candidate for candidate in candidates if parts and os.path.isdir(candidate)]
        if directories:  # as in 17/17.png, an image may be in a directory of the same name
            images = list(filter(os.path.isfile, self._find_children(directories[0], path.name)))
            return directories if not images or _is_series_member(images[0]) else images
        if files or len(path.parts) != 1:
            return files
        return list(filter(os.path.isfile, self._files_by_name.get(_normalize_name(path.name), ())))

    @cached_property
    def _files_by_name(self) -> dict[str, list[Path]]:
        """Every file below `root`, outside hidden directories, indexed by `_get_lookup_names`."""
        files = defaultdict(list)
        visited = {os.path.realpath(self.root)}  # symbolic links can reach a directory twice, or form a cycle
        for directory, subdirectories, file_names in os.walk(self.root, followlinks=True):
            visible_names = [name for name in sorted(subdirectories) if not name.startswith(HIDDEN_PREFIXES)]
            name_by_real_path = {os.path.realpath(os.path.join(directory, name)): name for name in visible_names}
            subdirectories[:] = [name for path, name in name_by_real_path.items() if path not in visited]
            visited.update(name_by_real_path)
            for file_name in file_names:
                for lookup_name in _get_lookup_names(file_name):
                    files[lookup_name].append(Path(directory, file_name))
        return files

    def _find_children(self, directory: Path, name: str) -> list[Path]:
        if name == "..":
            return [directory / name]
        return [directory / entry for entry in self._list_entries(directory).get(_normalize_name(name), ())]


def _to_path(cell: str) -> Path:
    return Path(cell.replace("\\", "/"))


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _index_directory(directory: Path) -> dict[str, list[str]]:
    """Index the entries of `directory` by `_get_lookup_names`."""
    if not os.path.isdir(directory) or not os.access(directory, os.R_OK):
        return {}
    entries = defaultdict(list)
    for name in sorted(os.listdir(directory)):
        for lookup_name in _get_lookup_names(name):
            entries[lookup_name].append(name)
    return entries


def _get_lookup_names(name: str) -> list[str]:
    """Return the normalized `name` and, if it has an image's or a volume's suffix, also its stem."""
    name = _normalize_name(name)
    stem, suffix = os.path.splitext(name.removesuffix(".gz") if name.endswith(".nii.gz") else name)
    return [name, stem] if suffix in IMAGE_SUFFIXES or suffix in VOLUME_SUFFIXES else [name]


def iter_image_paths(directory: Path) -> Iterator[Path]:
    """Yield the image files below `directory`, recursively and sorted by name, skipping hidden entries."""
    for entry in list_visible_entries(directory):
        path = Path(entry.path)
        if entry.is_dir():
            yield from iter_image_paths(path)
        elif path.suffix.lower() in IMAGE_SUFFIXES or _is_extensionless_dicom(path):
            yield path


def list_visible_entries(directory: Path) -> list[os.DirEntry[str]]:
    """List `directory` by name, without hidden entries and without symbolic links to its ancestors."""
    entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    return [
        entry
        for entry in entries
        if not entry.name.startswith(HIDDEN_PREFIXES)
        and not (entry.is_symlink() and directory.resolve().is_relative_to(os.path.realpath(entry)))
    ]


def _is_extensionless_dicom(path: Path) -> bool:
    """Return whether `path` is a DICOM file named as scanners do, such as IM0001 or 1.2.840.5."""
    has_extension = bool(path.suffix[1:].strip("0123456789"))
    if has_extension or path.name == "DICOMDIR":  # a DICOMDIR is an index, with no image
        return False
    return is_dicom_file(path)


def has_dicom_signature(header_bytes: bytes) -> bool:
    return header_bytes.startswith(DICOM_SIGNATURE, DICOM_PREAMBLE_BYTES)


def is_dicom_file(path: Path) -> bool:
    if not path.is_file():  # opening a named pipe would block indefinitely
        return False
    with path.open("rb") as file:
        return has_dicom_signature(file.read(DICOM_PREAMBLE_BYTES + len(DICOM_SIGNATURE)))


def _is_series_member(path: Path) -> bool:
    """Return whether `path` is one of several DICOM files in its directory."""
    try:
        return is_dicom_file(path) and any(is_dicom_file(entry) for entry in path.parent.iterdir() if entry != path)
    except OSError:
        return False
