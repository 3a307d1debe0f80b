"""Readers of the public data sets as released: CUB-200-2011, Derm7pt, Fitzpatrick17k, RIVAL10 and WBCAtt."""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from clearcbm.data.codebook import read_codebook
from clearcbm.data.datasets.importing import CsvRecord, ImportedRow, ImportedTable, Release
from clearcbm.data.images.paths import iter_image_paths
from clearcbm.data.recoding import Recoding
from clearcbm.data.splits import SPLIT_NAMES
from clearcbm.data.text import to_key
from clearcbm.utils.errors import InputError, format_count
from clearcbm.utils.progress import log

CUB_NOT_VISIBLE = "1"  # a certainty id
# The attributes of Koh et al. 2020, "Concept Bottleneck Models", which most later work uses.
# fmt: off
CUB_STANDARD_ATTRIBUTE_IDS = (
    2, 5, 7, 8, 11, 15, 16, 21, 22, 24, 26, 30, 31, 36, 37, 39, 41, 45, 46, 51, 52, 54, 55, 57, 58, 60, 64, 65, 70,
    71, 73, 76, 81, 85, 91, 92, 94, 100, 102, 107, 111, 112, 117, 118, 120, 126, 127, 132, 133, 135, 146, 150, 152,
    153, 154, 158, 159, 164, 165, 169, 173, 179, 180, 182, 184, 188, 189, 194, 195, 197, 199, 203, 204, 209, 210,
    212, 213, 214, 219, 221, 222, 226, 236, 237, 239, 240, 241, 243, 244, 245, 250, 254, 255, 260, 261, 263, 269,
    275, 278, 284, 290, 293, 294, 295, 299, 300, 305, 306, 309, 310, 311, 312,
)
# fmt: on

DERM7PT_CODEBOOK = Path(__file__).with_name("derm7pt.toml")
DERM7PT_INDEX_FILES = {
    "train": "meta/train_indexes.csv",
    "val": "meta/valid_indexes.csv",
    "test": "meta/test_indexes.csv",
}

SKINCON_EXCLUSION_COLUMN = "Do not consider this image"
SKINCON_NON_CONCEPT_COLUMNS = ("", "Unnamed: 0", "ImageID", SKINCON_EXCLUSION_COLUMN)
MIN_POSITIVE_COUNT = 50
MISLABELED_QC_CODE = "3"  # the qc column has values such as "1 Diagnostic" and "3 Wrongly labelled"
UNKNOWN_SKIN_TYPE = "-1"
SKIN_TYPE_COLUMN = "_skin_type"  # the underscore excludes it from the concepts, while `evaluate --by` can still use it

RIVAL10_ATTRIBUTES = [
    *("long-snout", "wings", "wheels", "text", "horns", "floppy-ears", "ears", "colored-eyes", "tail"),
    *("mane", "beak", "hairy", "metallic", "rectangular", "wet", "long", "tall", "patterned"),
]
RIVAL10_ATTRIBUTES_SUFFIX = "_attr_labels.npy"

WBCATT_NON_CONCEPT_COLUMNS = ("img_name", "label", "path", "")


def read_cub(release: Release, all_concepts: bool = True) -> ImportedTable:
    """Read CUB-200-2011's per-image attributes: all 312, or the standard 112. It has no validation split."""
    release.find_root("images.txt")
    names = _read_id_mapping(release.get_file("attributes/attributes.txt", "../attributes.txt", "attributes.txt"))
    attribute_ids = [
        attribute_id for attribute_id in names if all_concepts or int(attribute_id) in CUB_STANDARD_ATTRIBUTE_IDS
    ]
    cells, occluded = _read_cub_annotations(release.get_file("attributes/image_attribute_labels.txt"), attribute_ids)
    paths = _read_id_mapping(release.get_file("images.txt"))
    class_names = _read_id_mapping(release.get_file("classes.txt"))
    class_ids = _read_id_mapping(release.get_file("image_class_labels.txt"))
    is_training = _read_id_mapping(release.get_file("train_test_split.txt"))
    rows = [
        ImportedRow(
            image=f"images/{path}",
            label=class_names[class_ids[image_id]].split(".", 1)[-1],  # as in "001.Black_footed_Albatross"
            split="train" if is_training[image_id] == "1" else "test",
            concepts=cells[image_id],
            occluded_concepts=frozenset(occluded[image_id]),
        )
        for image_id, path in paths.items()
    ]
    return ImportedTable([names[attribute_id] for attribute_id in attribute_ids], rows)


def _read_cub_annotations(path: Path, attribute_ids: Sequence[str]) -> tuple[dict[str, list[str]], dict[str, set[int]]]:
    """Return, by image id, a cell for each of `attribute_ids`, and the indices of those that are not visible."""
    index_by_id = {attribute_id: index for index, attribute_id in enumerate(attribute_ids)}
    cells: dict[str, list[str]] = defaultdict(lambda: [""] * len(attribute_ids))
    occluded: dict[str, set[int]] = defaultdict(set)
    with path.open(encoding="utf-8") as file:
        for fields in filter(None, map(str.split, file)):
            image_id, attribute_id, presence, certainty = fields[:4]  # some lines have an extra sixth field
            if attribute_id not in index_by_id:
                continue
            cells[image_id][index_by_id[attribute_id]] = presence
            if presence == "0" and certainty == CUB_NOT_VISIBLE:
                occluded[image_id].add(index_by_id[attribute_id])
    return cells, occluded


def _read_id_mapping(path: Path) -> dict[str, str]:
    """Read a file with an id and a value on each line."""
    lines = [line.strip() for line in path.read_text(encoding="utf-8").splitlines()]
    return dict(line.split(maxsplit=1) for line in lines if line)


def read_derm7pt(release: Release) -> ImportedTable:
    """Read Derm7pt's dermoscopic images, in five classes, with the seven criteria grouped as in its paper."""
    release.find_root("meta/meta.csv")
    split_by_index = _read_derm7pt_splits(release)
    codebook = read_codebook(DERM7PT_CODEBOOK)
    recodings = {spec.name: spec.values for spec in codebook.concepts or ()}
    rows = []
    for index, record in enumerate(release.read_records("meta/meta.csv", "diagnosis", "derm", *recodings)):
        if split_by_index and index not in split_by_index:
            continue
        row = ImportedRow(
            image=f"images/{record['derm']}",
            label=_recode_derm7pt_cell(record, "diagnosis", codebook.classes or Recoding()),
            split=split_by_index.get(index, ""),
            concepts=[_recode_derm7pt_cell(record, criterion, recoding) for criterion, recoding in recodings.items()],
        )
        rows.append(row)
    return ImportedTable(list(recodings), rows)


def _read_derm7pt_splits(release: Release) -> dict[int, str]:
    """Return {row index in meta.csv: split}. The index files count rows from 0, unlike its column case_num."""
    split_by_index = {}
    for split, file_name in DERM7PT_INDEX_FILES.items():
        if not release.has_file(file_name):
            log.warning(f"{file_name} is missing, so the table has no official {split} rows.")
            continue
        for record in release.read_records(file_name, "indexes"):
            split_by_index[int(record["indexes"])] = split
    return split_by_index


def _recode_derm7pt_cell(record: CsvRecord, column: str, recoding: Recoding) -> str:
    raw_value = record[column]
    value = recoding.match_target(raw_value) if raw_value else ""
    if value is None:
        raise InputError(f"meta.csv has {raw_value!r} in column {column}, which is not a value of the Derm7pt release")
    return value


def read_fitzpatrick17k(release: Release, all_concepts: bool = False) -> ImportedTable:
    """Read Fitzpatrick17k's three-way partition with SkinCon's concepts. Unannotated rows keep their class.

    A concept with fewer than `MIN_POSITIVE_COUNT` positives is dropped, unless `all_concepts` is set.
    """
    image_directory = release.directory  # the images may be outside the directory of the CSV files
    release.find_root("fitzpatrick17k.csv")
    records = release.read_records("annotations_fitzpatrick17k.csv", "ImageID", SKINCON_EXCLUSION_COLUMN)
    annotations = {record["ImageID"]: record for record in records}
    excluded_images = {name for name, record in annotations.items() if _is_positive(record[SKINCON_EXCLUSION_COLUMN])}
    concepts = [column for column in records[0] if column not in SKINCON_NON_CONCEPT_COLUMNS] if records else []
    if not all_concepts:
        # Positives are counted before the qc filter, so that the concepts are the standard 22.
        included_records = [record for name, record in annotations.items() if name not in excluded_images]
        concepts = _select_frequent_concepts(concepts, included_records)

    cases = release.read_records("fitzpatrick17k.csv", "md5hash", "three_partition_label", "fitzpatrick_scale")
    path_by_hash = _index_images_by_hash(image_directory)
    rows = []
    for case in _drop_mislabeled_rows(cases):
        image_name = f"{case['md5hash']}.jpg"
        if image_name in excluded_images:
            continue
        annotation = annotations.get(image_name, {})
        skin_type = case["fitzpatrick_scale"]
        row = ImportedRow(
            image=str(path_by_hash.get(case["md5hash"].lower(), image_name)),
            label=case["three_partition_label"],
            split="",
            concepts=[annotation.get(concept, "") for concept in concepts],
            extra_cells=("" if skin_type == UNKNOWN_SKIN_TYPE else skin_type,),
        )
        rows.append(row)
    return ImportedTable(concepts, rows, extra_columns=(SKIN_TYPE_COLUMN,))


def _select_frequent_concepts(concepts: list[str], annotations: Collection[CsvRecord]) -> list[str]:
    positive_counts = {concept: sum(_is_positive(record[concept]) for record in annotations) for concept in concepts}
    frequent_concepts = [concept for concept in concepts if positive_counts[concept] >= MIN_POSITIVE_COUNT]
    if not frequent_concepts:
        log.warning(f"No concept has {MIN_POSITIVE_COUNT} positives, so all of them are kept.")
    return frequent_concepts or concepts


def _drop_mislabeled_rows(cases: list[CsvRecord]) -> list[CsvRecord]:
    """Drop the `cases` that failed quality control. Most were never checked, and are kept."""
    remaining_cases = [case for case in cases if not to_key(case.get("qc", "")).startswith(MISLABELED_QC_CODE)]
    if dropped_count := len(cases) - len(remaining_cases):
        log.warning(f"Skipped {format_count(dropped_count, 'row')} that the qc column marks as wrongly labelled.")
    return remaining_cases


def _index_images_by_hash(directory: Path) -> dict[str, Path]:
    """Index the .jpg files below `directory` by stem. Of several, take the largest, as the others may be thumbnails."""
    paths_by_hash: dict[str, list[Path]] = defaultdict(list)
    for path in iter_image_paths(directory.absolute()):
        if path.suffix.lower() == ".jpg" and path.is_file():
            paths_by_hash[path.stem.lower()].append(path)
    return {md5hash: max(paths, key=lambda path: path.stat().st_size) for md5hash, paths in paths_by_hash.items()}


def _is_positive(cell: str) -> bool:
    return float(cell or 0) == 1


def read_rival10(release: Release) -> ImportedTable:
    """Read RIVAL10's "ordinary" ImageNet images, in ten classes, with 18 attributes. It has no validation split."""
    release.find_root("meta/wnid_to_class.json")
    imagenet_names = json.loads(release.get_file("meta/wnid_to_class.json").read_bytes())
    classes = json.loads(release.get_file("meta/label_mappings.json").read_bytes())  # {ImageNet name: [class, id]}
    rows = []
    for split in ("train", "test"):
        directory = release.directory / split / "ordinary"
        image_stems = {path.stem for path in directory.glob("*.JPEG") if not path.stem.endswith("_merged_mask")}
        annotated_stems = {
            path.name.removesuffix(RIVAL10_ATTRIBUTES_SUFFIX)
            for path in directory.glob(f"*{RIVAL10_ATTRIBUTES_SUFFIX}")
        }
        if not image_stems:
            log.warning(f"{directory} has no images, so the table has no {split} rows.")
        if unannotated_count := len(image_stems - annotated_stems):
            log.warning(
                f"{directory} has no attributes for {format_count(unannotated_count, 'image')}, whose cells are empty."
            )
        for stem in sorted(image_stems | annotated_stems):
            wordnet_id = stem.split("_")[0]
            row = ImportedRow(
                image=f"{split}/ordinary/{stem}.JPEG",
                label=classes[imagenet_names[wordnet_id]][0],
                split=split,
                concepts=_read_rival10_attributes(directory / f"{stem}{RIVAL10_ATTRIBUTES_SUFFIX}"),
            )
            rows.append(row)
    return ImportedTable(RIVAL10_ATTRIBUTES, rows)


def _read_rival10_attributes(path: Path) -> list[str]:
    """Return the first of the two rows of the array at `path`, or empty cells if the file is missing."""
    if not path.exists():
        return [""] * len(RIVAL10_ATTRIBUTES)
    return [str(int(is_present)) for is_present in np.load(path)[0]]


def read_wbcatt(release: Release) -> ImportedTable:
    """Read WBCAtt's three splits. The first file's columns are the concepts, and the others must have them too."""
    file_names = {split: f"pbc_attr_v1_{split}.csv" for split in SPLIT_NAMES}
    release.find_root(*file_names.values())
    concepts: list[str] = []
    rows = []
    for split, file_name in file_names.items():
        if not release.has_file(file_name):
            log.warning(f"{file_name} is missing, so the table has no {split} rows.")
            continue
        records = release.read_records(file_name, "path", "label", *concepts)
        if records and not concepts:
            concepts = [column for column in records[0] if column not in WBCATT_NON_CONCEPT_COLUMNS]
        for record in records:
            cells = [record[concept] for concept in concepts]
            rows.append(ImportedRow(image=record["path"], label=record["label"], split=split, concepts=cells))
    return ImportedTable(concepts, rows)
