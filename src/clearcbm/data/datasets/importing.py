"""The parts that all importers share: reading a downloaded release, the imported table, and writing it as CSV."""

import os
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

from clearcbm.data.images.paths import PathResolver
from clearcbm.data.tables.grid import open_grid
from clearcbm.utils.errors import InputError, format_count, format_list, format_option
from clearcbm.utils.files import check_output_is_not_input, write_csv
from clearcbm.utils.progress import log

CsvRecord: TypeAlias = dict[str, str]  # one row of a CSV file, by column


@dataclass
class Release:
    """A downloaded data set. It records the paths that were read, so that the output never overwrites one."""

    directory: Path
    read_paths: list[Path] = field(default_factory=list)

    def find_root(self, *marker_names: str) -> None:
        """Set `directory` to itself or to its first subdirectory, whichever contains any of `marker_names`."""
        if not self.directory.is_dir():
            raise InputError(f"{self.directory} is not a directory: pass the root directory of the extracted data set")
        for directory in (self.directory, *sorted(self.directory.iterdir())):
            if any(os.path.exists(directory / name) for name in marker_names):
                self.directory = directory
                return
        raise InputError(f"{self.directory} has no {marker_names[0]}: check that it is the fully extracted data set")

    def has_file(self, name: str) -> bool:
        return (self.directory / name).is_file()

    def get_file(self, *names: str) -> Path:
        """Return the path of the first of `names` that exists, and record it in `read_paths`."""
        for name in names:
            if self.has_file(name):
                self.read_paths.append(self.directory / name)
                return self.directory / name
        raise InputError(f"{self.directory / names[0]} is missing: download that part of the data set")

    def read_records(self, name: str, *required_columns: str) -> list[CsvRecord]:
        """Read the CSV file `name`, which must have `required_columns`."""
        grid = open_grid(self.get_file(name), required_columns)
        if missing_columns := [column for column in required_columns if column not in grid.header]:
            raise InputError(f"{grid.name} has no column {format_list(missing_columns)}: use the file as released")
        return [dict(zip(grid.header, map(str.strip, row), strict=True)) for _, row in grid.rows]


@dataclass(frozen=True)
class ImportedRow:
    image: str  # absolute, or relative to the release's directory
    label: str
    split: str  # empty if the release has no splits
    concepts: list[str]
    extra_cells: tuple[str, ...] = ()
    occluded_concepts: frozenset[int] = frozenset()  # indices of those marked absent because they are not visible


@dataclass(frozen=True)
class ImportedTable:
    concepts: list[str]
    rows: list[ImportedRow]
    extra_columns: tuple[str, ...] = ()  # that are not concepts


def to_class_level_concepts(table: ImportedTable) -> ImportedTable:
    """Replace each row's concepts by the majority vote of its class's training rows."""
    training_rows: dict[str, list[ImportedRow]] = {row.label: [] for row in table.rows}
    for row in table.rows:
        if row.split in ("train", ""):
            training_rows[row.label].append(row)
    indices = range(len(table.concepts))
    votes = {label: [_vote_concept(rows, index) for index in indices] for label, rows in training_rows.items()}
    return replace(table, rows=[replace(row, concepts=votes[row.label]) for row in table.rows])


def _vote_concept(rows: list[ImportedRow], index: int) -> str:
    """Return the most frequent value of concept `index`: 1 for a tie with 0, and 0 if it is never visible."""
    votes = Counter(row.concepts[index] for row in rows if row.concepts[index] and index not in row.occluded_concepts)
    if votes:
        return max(votes, key=lambda value: (votes[value], value))
    return "0" if any(index in row.occluded_concepts for row in rows) else ""


def write_table(table: ImportedTable, release: Release, output_path: Path) -> int:
    """Write the rows whose image exists, and warn of the others. Return the number of rows written."""
    if output_path.suffix.lower() != ".csv":
        raise InputError(f"{format_option('out', str(output_path))} must end in .csv")
    check_output_is_not_input(output_path, release.read_paths)
    resolved_rows = _resolve_images(table.rows, release.directory)
    has_splits = any(row.split for row, _ in resolved_rows)
    role_columns = ["image", "label", "split"] if has_splits else ["image", "label"]
    output_directory = output_path.absolute().parent.resolve()
    lines = [[*role_columns, *table.extra_columns, *table.concepts]]
    for row, path in resolved_rows:
        split_cells = [row.split] if has_splits else []
        lines.append(
            [_to_relative_path(path, output_directory), row.label, *split_cells, *row.extra_cells, *row.concepts]
        )
    write_csv(output_path, lines)
    return len(resolved_rows)


def _resolve_images(rows: list[ImportedRow], directory: Path) -> list[tuple[ImportedRow, Path]]:
    resolver = PathResolver(directory.absolute())
    resolved_rows = []
    missing_images = []
    for row in rows:
        matches = resolver.find_matches(row.image)
        if len(matches) == 1:
            resolved_rows.append((row, matches[0]))
        else:
            missing_images.append(row.image)
    if not resolved_rows:
        raise InputError(
            f"none of the images is in {directory}, such as {format_list(missing_images, 2)}: download them"
        )
    if missing_images:
        missing_count = format_count(len(missing_images), "missing image")
        log.warning(f"Skipped {missing_count} of {len(rows):,}: {format_list(missing_images, 5)}")
    return resolved_rows


def _to_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`. A file that is a symbolic link keeps its own name."""
    return Path(os.path.relpath(path.parent.resolve() / path.name, directory)).as_posix()
