"""Importers of public data sets, and the synthetic demo data."""

from pathlib import Path

from clearcbm.data.datasets import releases
from clearcbm.data.datasets.importing import Release, to_class_level_concepts, write_table
from clearcbm.utils.errors import InputError


def import_dataset(
    name: str, directory: Path, output_path: Path, class_level: bool, all_concepts: bool
) -> tuple[int, int]:
    """Write the table of the data set `name` in `directory`. Return its row count and its concept count.

    `class_level` replaces the concepts by each class's majority vote. `all_concepts` keeps those that the data set's
    usual protocol drops.
    """
    release = Release(directory)
    readers = {
        # CUB's usual 112 attributes belong to its class-level protocol.
        "cub": lambda: releases.read_cub(release, all_concepts=all_concepts or not class_level),
        "derm7pt": lambda: releases.read_derm7pt(release),
        "fitzpatrick17k": lambda: releases.read_fitzpatrick17k(release, all_concepts=all_concepts),
        "rival10": lambda: releases.read_rival10(release),
        "wbcatt": lambda: releases.read_wbcatt(release),
    }
    read_table = readers[name]
    try:
        table = read_table()
    except InputError:
        raise
    except (KeyError, ValueError, IndexError, EOFError) as error:
        raise InputError(
            f"the files in {release.directory} are truncated or inconsistent ({error!r}): download them again"
        ) from None
    if class_level:
        table = to_class_level_concepts(table)
    return write_table(table, release, output_path), len(table.concepts)
