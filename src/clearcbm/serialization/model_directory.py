"""Saving and loading a model directory. docs/model-format.md describes its files.

A save replaces the model and its documents in one transaction, and leaves the user's own files unchanged. Data files
are named by their content and written before the manifest, so the manifest always refers to a complete model.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from clearcbm import __version__
from clearcbm.calibration.model import CalibratedModel
from clearcbm.data.fingerprints import FingerprintIndex
from clearcbm.encoders.backbone import CONFIG_FILENAME, WEIGHTS_FILENAME, BackboneSpec
from clearcbm.serialization.codecs import Node
from clearcbm.serialization.codecs.model import decode_model, encode_model
from clearcbm.serialization.migrations import FORMAT_VERSION, migrate_model
from clearcbm.utils.arrays import Array
from clearcbm.utils.errors import InputError
from clearcbm.utils.files import (
    compute_sha256,
    fsync_directory,
    lock_directory,
    recover_directory,
    replace_files,
    reserve_staging_path,
    write_new_files,
)

MANIFEST_FILE = "model.json"
REPORT_FILE = "report.html"
MODEL_CARD_FILE = "README.md"
DIGEST_PATTERN = "[0-9a-f]" * 16
ARRAYS_PATTERN = f"arrays-{DIGEST_PATTERN}.safetensors"
BACKBONE_PATTERN = f"backbone-{DIGEST_PATTERN}"
# `report.html` lists the suffixes of its attachments, such as `report-classes.csv` and `report-roc.svg`, in its head.
ATTACHMENT_LIST_PATTERN = re.compile(rb'<meta name="clearcbm-files" content="([^"/\\]*)">')
MAX_HEAD_BYTES = 65_536


class StoredModel(NamedTuple):
    calibrated_model: CalibratedModel
    identity: str


@dataclass(frozen=True)
class Manifest:
    """`model.json`: the model's JSON data, and the SHA-256 of each data file and of itself."""

    version: int
    files: Mapping[str, str]  # {name: SHA-256}. The first holds the arrays
    model: Node
    text: str
    identity: str  # a prefix of the checksum, so any change to the model changes it


def get_attachment_name(report_path: str | Path, suffix: str) -> str:
    return f"{Path(report_path).stem}-{suffix}"


def list_attachments(report_path: Path) -> list[Path]:
    """Return the attachments that the report lists. A file that it does not list is the user's, whatever its name."""
    if not report_path.is_file():
        return []
    with report_path.open("rb") as file:
        match = ATTACHMENT_LIST_PATTERN.search(file.read(MAX_HEAD_BYTES))
    suffixes = match[1].decode(errors="replace").split() if match else []
    return [report_path.with_name(get_attachment_name(report_path, suffix)) for suffix in suffixes]


def build_manifest(model: Node, files: Mapping[str, bytes]) -> Manifest:
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    content = {
        "format_version": FORMAT_VERSION,
        "written_by": f"clearcbm {__version__}",
        "files": digests,
        "model": model,
    }
    checksum = _compute_checksum(content)
    text = json.dumps(content | {"checksum": checksum}, indent=1)
    return Manifest(FORMAT_VERSION, digests, model, text, checksum[:16])


def read_manifest(directory: Path) -> Manifest:
    if not (directory / MANIFEST_FILE).is_file():
        raise InputError(f"{directory} {_describe_missing_manifest(directory)}: pass the directory of a saved model")
    try:
        text = (directory / MANIFEST_FILE).read_text(encoding="utf-8")
        content = json.loads(text)
        version = content["format_version"]
        is_newer = version > FORMAT_VERSION
        is_intact = not is_newer and content.pop("checksum") == _compute_checksum(content)
    except (ValueError, KeyError, TypeError):
        is_newer = is_intact = False
    if is_newer:
        raise InputError(f"the model in {directory} has the newer format version {version}: upgrade clearcbm")
    if not is_intact:
        raise InputError(
            f"the model in {directory} is corrupt: {MANIFEST_FILE} is truncated or modified. Restore it, or fit again"
        )
    return Manifest(version, content["files"], content["model"], text, _compute_checksum(content)[:16])


def _describe_missing_manifest(directory: Path) -> str:
    if directory.is_dir():
        return f"has no {MANIFEST_FILE}"
    return "is not a directory" if directory.exists() else "does not exist"


def _compute_checksum(content: Node) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def list_model_files(directory: Path) -> list[Path]:
    """Return the paths in `directory` that belong to the model rather than to the user."""
    fixed_paths = [directory / name for name in (MANIFEST_FILE, REPORT_FILE, MODEL_CARD_FILE)]
    return [
        *fixed_paths,
        *list_attachments(directory / REPORT_FILE),
        *directory.glob(ARRAYS_PATTERN),
        *directory.glob(f"{BACKBONE_PATTERN}/*"),
    ]


def is_model_directory(directory: Path) -> bool:
    return (directory / MANIFEST_FILE).is_file() and any(directory.glob(ARRAYS_PATTERN))


def check_destination(directory: str | Path) -> None:
    """Raise `InputError` if `directory` is not writable, or is neither empty nor a model directory."""
    directory = Path(directory)
    if directory.is_dir():
        has_other_files = any(not path.name.startswith((".", "arrays-", "backbone-")) for path in directory.iterdir())
        if has_other_files and not is_model_directory(directory):
            raise InputError(
                f"{directory} is not empty and contains no clearcbm model: save to a new or empty directory"
            )
    parent = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"cannot save the model in {directory}: {parent} is not a writable directory")


def load_model(directory: str | Path) -> StoredModel:
    """Read, verify and migrate the model in `directory`, after recovering any interrupted save."""
    directory = Path(directory)
    recover_directory(directory)
    manifest = read_manifest(directory)
    try:
        arrays = _read_files(directory, manifest)
    except InputError:
        if read_manifest(directory).identity == manifest.identity:
            raise
        return load_model(directory)  # a save replaced the model while it was being read
    node = migrate_model(_attach_arrays(manifest.model, arrays), manifest.version)
    return StoredModel(_resolve_backbone_path(decode_model(node), directory.resolve()), manifest.identity)


def load_backbone_fingerprints(backbone: str) -> FingerprintIndex | None:
    """Load the fingerprints of the rows that fine-tuned `backbone`, if it is inside a model directory."""
    directory = Path(backbone.removeprefix("local-dir:")).expanduser().resolve()
    if not directory.match(BACKBONE_PATTERN) or not (directory.parent / MANIFEST_FILE).is_file():
        return None
    model = load_model(directory.parent).calibrated_model
    return model.fingerprint_index if model.backbone and model.backbone.is_finetuned else None


def save_model(model: CalibratedModel, directory: str | Path, documents: Mapping[str, str]) -> StoredModel:
    """Write `model` and its `documents`, as {file name: text}. Return what `load_model` would."""
    check_destination(directory)
    target = Path(directory).resolve()
    portable = _strip_local_paths(model)
    arrays: dict[str, Array] = {}
    node = _detach_arrays(encode_model(portable), arrays)
    content = safetensors.numpy.save(arrays)
    files = {f"arrays-{hashlib.sha256(content).hexdigest()[:16]}.safetensors": content}
    if model.backbone and portable.backbone and model.backbone.is_bundled:
        source = model.backbone.resolve_directory()
        files |= {
            f"{portable.backbone.source}/{name}": (source / name).read_bytes()
            for name in (CONFIG_FILENAME, WEIGHTS_FILENAME)
        }
    manifest = build_manifest(node, files)
    files |= {name: text.encode() for name, text in documents.items() if name != REPORT_FILE}
    files[MANIFEST_FILE] = manifest.text.encode()
    # The last file commits the transaction, so the report always describes the model that `load_model` returns.
    if REPORT_FILE in documents:
        files[REPORT_FILE] = documents[REPORT_FILE].encode()
    if target.is_dir() or not _create_directory(target, files):
        _overwrite_directory(target, files)
    return StoredModel(_resolve_backbone_path(portable, target), manifest.identity)


def _read_files(directory: Path, manifest: Manifest) -> dict[str, Array]:
    """Verify the checksum of every file in `manifest`, and return the arrays."""
    arrays_file, *other_names = manifest.files
    try:
        content = (directory / arrays_file).read_bytes()
        digests = {
            arrays_file: hashlib.sha256(content).hexdigest(),
            **{name: compute_sha256(directory / name) for name in other_names},
        }
    except FileNotFoundError as error:
        missing_path = Path(error.filename).relative_to(directory)
        raise InputError(
            f"the model in {directory} is incomplete: {missing_path} is missing. Copy the whole directory again"
        ) from None
    for name, digest in manifest.files.items():
        if digests[name] != digest:
            raise InputError(
                f"the model in {directory} is corrupt: {name} fails its checksum. Restore it, or fit again"
            )
    return safetensors.numpy.load(content)


def _create_directory(target: Path, files: Mapping[str, bytes]) -> bool:
    """Create the directory `target` atomically. Return False if another process created it first."""
    with reserve_staging_path(target) as staging_path:
        write_new_files(staging_path, files)
        try:
            staging_path.replace(target)
        except OSError:
            if not target.is_dir():
                raise
            return False
    fsync_directory(target.parent)
    return True


def _overwrite_directory(directory: Path, files: Mapping[str, bytes]) -> None:
    with lock_directory(directory):
        check_destination(directory)
        previous_names = [
            path.name for path in (*directory.glob(ARRAYS_PATTERN), *list_attachments(directory / REPORT_FILE))
        ]
        with suppress(InputError):
            previous_names += read_manifest(directory).files
        replace_files(directory, files, obsolete_names=set(previous_names) - files.keys())
        for backbone in directory.glob(BACKBONE_PATTERN):
            with suppress(OSError):
                backbone.rmdir()  # if it is now empty


def _strip_local_paths(model: CalibratedModel) -> CalibratedModel:
    """Remove local paths from `model`, except a frozen backbone's directory, which loading needs."""
    if model.backbone and model.backbone.is_bundled:
        model = _relocate_backbone(model, model.backbone, f"backbone-{model.backbone.sha256[:16]}")
    if model.options.reference:
        model = replace(model, options=replace(model.options, reference=Path(model.options.reference).name))
    if model.options.checklist:
        model = replace(model, options=replace(model.options, checklist=Path(model.options.checklist).name))
    return model


def _resolve_backbone_path(model: CalibratedModel, directory: Path) -> CalibratedModel:
    """Make a bundled backbone's path, which is stored relative to `directory`, absolute."""
    if model.backbone and model.backbone.is_bundled:
        return _relocate_backbone(model, model.backbone, str(directory / model.backbone.source))
    return model


def _relocate_backbone(model: CalibratedModel, backbone: BackboneSpec, source: str) -> CalibratedModel:
    """Set the backbone's `source`. An exported module has no other name, so the `backbone` option follows it."""
    options = replace(model.options, backbone=source) if backbone.is_module else model.options
    return replace(model, backbone=replace(backbone, source=source), options=options)


def _detach_arrays(node: Node, arrays: dict[str, Array], path: str = "") -> Node:
    """Return `node` as JSON types: move each array into `arrays`, and replace it with `{"array": NAME}`."""
    json_node = dict(node)
    for name, value in node.items():
        if isinstance(value, np.ndarray):
            arrays[path + name] = np.ascontiguousarray(value)  # safetensors silently corrupts other layouts
            json_node[name] = {"array": path + name}
        elif isinstance(value, dict) and name != "json":
            json_node[name] = _detach_arrays(value, arrays, f"{path}{name}.")
    return json_node


def _attach_arrays(json_node: Node, arrays: Mapping[str, Array]) -> Node:
    """Invert `_detach_arrays`."""
    node = dict(json_node)
    for name, value in json_node.items():
        if isinstance(value, dict) and name != "json":
            node[name] = arrays[value["array"]] if "array" in value else _attach_arrays(value, arrays)
    return node
