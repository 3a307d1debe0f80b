"""A torch Dataset of (image, concepts, label) items, read as a table. torch itself is never imported."""

import math
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeGuard

import numpy as np

from clearcbm.data.images.opening import (
    FULL_SIZE,
    compute_image_digest,
    normalize_source,
    open_source,
    to_channels_last,
    to_lazy_image,
    wrap_decoding_errors,
)
from clearcbm.data.images.source import ImageSource, LazyImage, UnreadableImageError
from clearcbm.data.images.versions import LATEST_VERSION
from clearcbm.data.tables.cells import format_cell
from clearcbm.utils.array_api import to_numpy
from clearcbm.utils.errors import InputError, format_list, format_option
from clearcbm.utils.progress import track_progress

TORCH_DATASET_NAME = "the torch Dataset"
REREAD_ITEM_COUNT = 32  # items that are read twice, to detect random transforms before any embedding

# Images are decoded in several threads, and a dataset need not be thread-safe: a DataLoader uses processes.
_item_lock = threading.Lock()


class TorchDataset(Protocol):
    """The part of `torch.utils.data.Dataset` that is used."""

    def __getitem__(self, index: int, /) -> Any: ...


def is_torch_dataset(source: object) -> TypeGuard[TorchDataset]:
    return _is_torch_instance(source, "Dataset")


def reject_data_loader(source: object) -> None:
    if _is_torch_instance(source, "DataLoader"):
        raise InputError(
            "expected a torch Dataset, not a DataLoader: pass loader.dataset, which clearcbm batches itself"
        )


def read_torch_dataset(dataset: TorchDataset) -> tuple[list[str], list[list[str]], dict[str, LazyImage]]:
    """Read each item once. Return a table's header, its rows, and the images by their cells.

    The images are dropped, and read again when they are decoded. Only those of an IterableDataset stay in memory.
    """
    concept_names = _find_names(dataset, "concept_names")
    class_names = _find_names(dataset, "classes")
    columns: dict[str, None] = {}  # an ordered set
    records = []
    images = {}
    for index, item in enumerate(_iter_items(dataset)):
        try:
            image, concepts, label = _unpack_item(item)
            images[_format_image_name(index)] = _create_lazy_image(dataset, index, image)
            if not isinstance(concepts, Mapping):
                values = _parse_concept_vector(concepts)
                concept_names = concept_names or [f"concept_{column}" for column in range(len(values))]
                concepts = _name_concepts(values, concept_names)
            cells = {str(name): format_cell(value) for name, value in concepts.items()}
            records.append((_format_label(label, class_names), cells))
        except InputError as error:
            raise InputError(f"{TORCH_DATASET_NAME}, item {index}: {error}") from None
        columns.update(dict.fromkeys(cells))
    if not records:
        raise InputError(f"{TORCH_DATASET_NAME} has no items")
    rows = [
        [image_name, label_cell, *(cells.get(column, "") for column in columns)]
        for image_name, (label_cell, cells) in zip(images, records, strict=True)
    ]
    _reject_missing_codes(list(columns), [row[2:] for row in rows])
    return ["image", "label", *columns], rows, images


def iter_dataset_images(dataset: TorchDataset) -> Iterator[tuple[str, ImageSource]]:
    """Yield each item's name and image. An item is an image, or a tuple that starts with one."""
    for index, item in enumerate(_iter_items(dataset)):
        yield _format_image_name(index), _convert_image(item[0] if isinstance(item, tuple | list) and item else item)


def _is_torch_instance(source: object, class_name: str) -> bool:
    module = sys.modules.get("torch.utils.data")
    return isinstance(source, getattr(module, class_name, ()))


def _iter_items(dataset: Any) -> Iterable[Any]:
    if _is_torch_instance(dataset, "IterableDataset"):
        return iter(dataset)
    if not hasattr(dataset, "__len__"):
        raise InputError(f"{TORCH_DATASET_NAME} has no __len__: define it, or subclass IterableDataset")
    items = map(partial(_get_item, dataset), range(len(dataset)))
    return track_progress(items, "Reading the dataset", len(dataset))


def _get_item(dataset: TorchDataset, index: int) -> Any:
    with _item_lock:
        return dataset[index]


def _find_names(dataset: object, attribute: str) -> list[str] | None:
    """Return the names in `attribute` of `dataset`, or of the dataset that a Subset or a ConcatDataset wraps."""
    names = getattr(dataset, attribute, None)
    if names is not None:
        texts = list(map(format_cell, names))
        if len(set(texts)) < len(texts):
            raise InputError(f"{TORCH_DATASET_NAME}: its attribute {attribute} has duplicates: {format_list(texts)}")
        return texts
    wrapped_datasets = getattr(dataset, "datasets", None) or [getattr(dataset, "dataset", None)]
    candidates = [_find_names(wrapped, attribute) for wrapped in wrapped_datasets if is_torch_dataset(wrapped)]
    if any(candidate != candidates[0] for candidate in candidates):
        raise InputError(
            f"{TORCH_DATASET_NAME} concatenates datasets whose attribute {attribute} differs: use the same value in "
            "each dataset"
        )
    return candidates[0] if candidates else None


def _format_image_name(index: int) -> str:
    return f"<item {index}>"


def _unpack_item(item: object) -> tuple[Any, Any, Any]:
    if not isinstance(item, tuple | list):
        raise InputError(f"expected a tuple (image, concepts, label), not a {type(item).__name__}")
    if len(item) != 3:
        raise InputError(f"expected a tuple (image, concepts, label), not one of length {len(item)}")
    return item[0], item[1], item[2]


def _convert_image(image: object) -> ImageSource:
    """Normalize an item's image. As is usual in torch, an array may have its channels first too."""
    return to_channels_last(image) if isinstance(image, np.ndarray) else normalize_source(image)


def _create_lazy_image(dataset: TorchDataset, index: int, image: object) -> LazyImage:
    """Validate the `image` of item `index`, and return a `LazyImage` that reads it again."""
    source = _convert_image(image)
    if _is_torch_instance(dataset, "IterableDataset"):
        lazy_image = to_lazy_image(source)
    else:
        lazy_image = LazyImage(partial(_reload_image, dataset, index, compute_image_digest(source)))
    if index < REREAD_ITEM_COUNT:
        lazy_image.load_image()
    with wrap_decoding_errors():
        needs_range = open_source(source, FULL_SIZE, LATEST_VERSION).needs_range
    return LazyImage(lazy_image.load_image, may_need_range=needs_range)


def _reload_image(dataset: TorchDataset, index: int, expected_digest: bytes) -> ImageSource:
    image = _convert_image(_get_item(dataset, index)[0])
    if compute_image_digest(image) != expected_digest:
        raise UnreadableImageError(
            "two reads returned different pixels, so the dataset applies random augmentation. It would distort the "
            "calibration and test images, and hide training images from the leakage checks. Remove the random "
            f"transforms; with {format_option('finetune', True)}, {format_option('augment')} augments the training "
            "images alone"
        )
    return image


def _parse_concept_vector(concepts: object) -> list[object]:
    values = to_numpy(concepts) if not isinstance(concepts, tuple | list) else np.array(concepts, dtype=object)
    if values.ndim != 1:
        raise InputError(
            f"expected (image, concepts, label), with concepts a vector of shape (concept_count,) or a dict, not of "
            f"shape {values.shape}"
        )
    return list(values)


def _name_concepts(values: Sequence[object], names: Sequence[str]) -> dict[str, object]:
    if len(values) != len(names):
        raise InputError(
            f"the concept vector has length {len(values)}, but expected {len(names)}: {format_list(names)}"
        )
    return dict(zip(names, values, strict=True))


def _format_label(label: object, class_names: Sequence[str] | None) -> str:
    """Return the class name of `label`, or "" for None, NaN or a negative index, such as torch's `ignore_index`."""
    values = to_numpy(label)
    if values.size != 1:
        raise InputError(
            f"expected one class index or name as the label, not shape {values.shape}: take its argmax, or for several "
            "labels, pass a DataFrame with a column for each"
        )
    value = values.item()
    if not isinstance(value, int | float):
        return format_cell(value)
    if math.isnan(value) or value < 0:
        return ""
    if not float(value).is_integer():
        raise InputError(f"expected a class index or name as the label, not {value:g}")
    if class_names is None:
        return str(int(value))
    if value >= len(class_names):
        raise InputError(f"the label is {value:g}, but the dataset's attribute classes has {len(class_names)} names")
    return class_names[int(value)]


def _reject_missing_codes(names: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Reject -1 beside 0 and 1, which would be read as a third category, but usually means missing."""
    for name, cells in zip(names, zip(*rows, strict=True), strict=True):
        if {"-1", "0"} <= set(cells) <= {"-1", "0", "1", ""}:
            raise InputError(
                f"{TORCH_DATASET_NAME}, item {cells.index('-1')}: the concept {name!r} is -1, and elsewhere 0. Use NaN "
                "for a missing concept, or strings for the values of a categorical one"
            )
