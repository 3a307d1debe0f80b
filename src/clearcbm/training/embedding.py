"""Computation of the embeddings and fingerprints of a table's rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np

from clearcbm.calibration.model import CalibratedModel
from clearcbm.data.bags import Bags, Pooler
from clearcbm.data.dataset import Dataset
from clearcbm.data.encoding import encode_binary_labels, read_covariates, sample_reader_annotations
from clearcbm.data.fingerprints import (
    FingerprintIndex,
    Fingerprints,
    compute_feature_fingerprints,
    unpack_image_fingerprints,
)
from clearcbm.data.images.collection import SourceSelection
from clearcbm.data.images.regions import Source
from clearcbm.data.rows import Rows
from clearcbm.data.validation import check_case_column, check_images
from clearcbm.encoders.backbone import BackboneSpec, resolve_backbone
from clearcbm.encoders.preprocessing import Preprocessing
from clearcbm.models.options import DEFAULT_BACKBONE, EncoderOptions
from clearcbm.models.pooling import BagPooler, MeanPooler, ViewPooler
from clearcbm.utils.arrays import Array, BoolArray, FloatArray, IntArray, concatenate_ranges
from clearcbm.utils.progress import track_progress

if TYPE_CHECKING:
    from clearcbm.encoders.loading import EmbeddingResult


VOLUME_IMAGE_SIZES = (84, 112, 154, 224)  # for the default backbone, which gains little from enlarged voxels


class EmbedFunction(Protocol):
    backbone: BackboneSpec

    def __call__(self, sources: Iterable[Source]) -> Iterator["EmbeddingResult"]: ...


@dataclass(frozen=True)
class Embeddings:
    """The embeddings of some rows of a table, and the fingerprints of those rows' images."""

    bags: Bags
    pooler: Pooler | None  # None if every row is one picture
    raw_fingerprints: Fingerprints  # one for each image
    row_positions: IntArray  # the row of each image
    fingerprint_index: FingerprintIndex = field(default_factory=FingerprintIndex)  # of the model being evaluated

    @cached_property
    def vectors(self) -> FloatArray:
        """One vector for each row, which is zero if the row is unreadable."""
        return self.bags.embeddings if self.pooler is None else self.bags.map_bags(self.pooler.pool_features)

    @property
    def fingerprints(self) -> IntArray:
        """One digest per row, equal for rows that share an image, also with `fingerprint_index`. -1 if unreadable."""
        return self._linked_digests[0]

    @property
    def linked_fingerprints(self) -> Fingerprints:
        """One fingerprint for each image, whose digest is equal among its copies."""
        return self._linked_digests[1]

    @cached_property
    def _linked_digests(self) -> tuple[IntArray, Fingerprints]:
        digests = self.fingerprint_index.link_copies(self.raw_fingerprints)
        if len(digests) == len(self.bags):  # each row has one image
            return digests, replace(self.raw_fingerprints, digests=digests)
        row_digests, case_digests = self.fingerprint_index.link_cases(digests, self.row_positions, len(self.bags))
        return row_digests, replace(self.raw_fingerprints, digests=digests, case_digests=case_digests)

    @property
    def is_readable(self) -> BoolArray:
        """For each row, whether any of its images is readable."""
        return self.bags.sizes > 0

    @property
    def unreadable_count(self) -> int:
        return int((~self.is_readable).sum())

    @property
    def skipped_image_count(self) -> int:
        """The number of unreadable images in the rows that have a readable one."""
        return int(((self.raw_fingerprints.digests < 0) & self.is_readable[self.row_positions]).sum())

    @property
    def model_inputs(self) -> FloatArray | Bags:
        """See `Rows.model_inputs`."""
        return self.select_vectors(slice(None)) if self.pooler is None else self.bags

    def select_vectors(self, rows: IntArray | BoolArray | slice) -> FloatArray:
        return np.asarray(self.vectors[rows], dtype=np.float32)

    def attach_bags(self, rows: Rows, selection: IntArray | slice) -> Rows:
        """Return `rows`, whose inputs are `select_vectors(selection)`, with the bags that those were pooled from."""
        return rows if self.pooler is None else replace(rows, bags=self.bags[selection], pooler=self.pooler)


def select_pooler(data: Dataset, instance_counts: IntArray, has_planes: bool) -> Pooler | None:
    """Select the pooler of a new model. `instance_counts` has one for each source, or 0 if it is unreadable."""
    if data.column_mapping.views:
        return ViewPooler(data.column_mapping.views)
    if data.column_mapping.case:
        return BagPooler()
    if instance_counts.max(initial=0) <= 1:
        return None
    # Every plane passes through the lesion, while only a few slices or frames may show it.
    return MeanPooler() if has_planes else BagPooler()


@dataclass(frozen=True)
class RowEmbedder:
    """Embeds rows of a table. `embedder_factory` is called only after the image paths have been validated."""

    embedder_factory: Callable[[], EmbedFunction]
    skip_unreadable: bool
    model: CalibratedModel | None = None  # whose pooler and fingerprint index apply

    def __call__(self, data: Dataset, rows: IntArray) -> Embeddings:
        """Embed `rows`. A missing file raises before decoding starts, and a corrupt one once the rest are cached."""
        model = self.model
        if model is not None:
            check_case_column(data, model.column_mapping.case)
            if data.images.has_bags:
                model.require_pooler()
        embeddings = self._embed_images(data, rows) if data.features is None else _select_features(data, rows)
        if model is None:
            return embeddings
        if (embeddings.bags.sizes > 1).any():
            model.require_pooler()
        return replace(embeddings, pooler=model.pooler, fingerprint_index=model.fingerprint_index)

    def _embed_images(self, data: Dataset, rows: IntArray) -> Embeddings:
        indices = data.images.select_sources(rows).indices
        unreadable = data.images.flatten().find_path_errors(indices)
        if not self.skip_unreadable or 0 < len(unreadable) == len(indices):
            check_images(data, unreadable, skip_unreadable=False).raise_errors(data)
        embeddings, decoding_errors = embed_rows(self.embedder_factory(), data, rows)
        unreadable = decoding_errors | unreadable
        check_images(data, unreadable, self.skip_unreadable and len(unreadable) < len(indices)).raise_errors(data)
        return embeddings


def embed_rows(embed: EmbedFunction, data: Dataset, rows: IntArray) -> tuple[Embeddings, dict[int, str]]:
    """Return the embeddings of `rows`, and {index in `data.images.flatten()`: error} for the unreadable images."""
    selection = data.images.select_sources(rows)
    sources = data.images.flatten().sources
    source_count = len(selection.indices)
    instances = np.zeros((source_count, 0), dtype=np.float32)
    instance_counts = np.zeros(source_count, dtype=np.int64)
    fingerprints: list[bytes | None] = [None] * source_count
    unreadable = {}
    end = 0
    results = embed(sources[index] for index in selection.indices)
    for position, result in enumerate(track_progress(results, "Embedding", source_count)):
        if result.embedding is None:
            unreadable[int(selection.indices[position])] = str(result.error)
            end += 1
            continue
        stack = np.atleast_2d(result.embedding)
        end += len(stack)
        if not instances.size:
            instances = np.zeros((source_count, stack.shape[1]), dtype=np.float32)
        if (min_count := end + source_count - position - 1) > len(instances):
            instances.resize((min_count, stack.shape[1]), refcheck=False)  # reallocation avoids a second copy
        instances[end - len(stack) : end] = stack
        instance_counts[position] = len(stack)
        fingerprints[position] = result.fingerprint
    volumes = embed.backbone.preprocessing.volumes
    has_planes = volumes is not None and volumes.has_planes
    embeddings = _group_instances(
        data, selection, instances, instance_counts, unpack_image_fingerprints(fingerprints), has_planes
    )
    return embeddings, unreadable


def _select_features(data: Dataset, rows: IntArray) -> Embeddings:
    selection = data.images.select_sources(rows)
    features = data.select_features(selection.indices)
    instance_counts = np.ones(len(features), dtype=np.int64)
    return _group_instances(data, selection, features, instance_counts, compute_feature_fingerprints(features))


def _group_instances(
    data: Dataset,
    selection: SourceSelection,
    instances: Array,
    instance_counts: IntArray,
    fingerprints: Fingerprints,
    has_planes: bool = False,
) -> Embeddings:
    """Group `instances` by row. Each source has `instance_counts` of them, or if it is unreadable, one of zeros."""
    stored_counts = np.maximum(instance_counts, 1)
    indices = concatenate_ranges(np.cumsum(stored_counts) - stored_counts, instance_counts)
    slots, row_positions = (np.repeat(values, instance_counts) for values in (selection.slots, selection.row_positions))
    bags = Bags.from_instances(instances, indices, slots, row_positions, selection.row_count)
    pooler = select_pooler(data, instance_counts, has_planes)
    return Embeddings(bags, pooler, fingerprints, selection.row_positions)


def resolve_dataset_backbone(dataset: Dataset, options: EncoderOptions) -> BackboneSpec:
    """Return the backbone that `options` name, with its preprocessing fitted to the images of `dataset`."""
    backbone = resolve_backbone(options.backbone, options.image_size)
    preprocessing = fit_preprocessing(backbone.preprocessing, dataset, options)
    volumes = preprocessing.volumes
    if volumes is not None and options.image_size is None and options.backbone == DEFAULT_BACKBONE:
        sizes = (size for size in VOLUME_IMAGE_SIZES if size >= volumes.field_voxel_count)
        preprocessing = replace(preprocessing, image_size=next(sizes, VOLUME_IMAGE_SIZES[-1]))
    return replace(backbone, preprocessing=preprocessing)


def fit_preprocessing(preprocessing: Preprocessing, dataset: Dataset, options: EncoderOptions) -> Preprocessing:
    """Fit `preprocessing` to the images of `dataset`. An option that is None takes the codebook's value."""
    images = dataset.images.flatten()
    window = options.window or dataset.codebook_options.get("window")
    crop_mm = options.crop_mm or dataset.codebook_options.get("crop_mm")
    preprocessing = preprocessing.fit_to_stacks(images.sources, window, crop_mm)
    if preprocessing.volumes is not None:
        return preprocessing.fit_to_images([], images.has_regions)
    reads_clips = preprocessing.reads_clips or dataset.column_mapping.case is not None
    return replace(preprocessing, reads_clips=reads_clips).fit_to_images(images.whole_images, images.has_regions)


def create_embedder(backbone: BackboneSpec, options: EncoderOptions, scheduler: str | None) -> EmbedFunction:
    if scheduler:
        from clearcbm.encoders.remote import RemoteEmbedder

        return RemoteEmbedder(scheduler, backbone, options.device, options.precision)
    from clearcbm.encoders.embedder import Embedder

    return Embedder(backbone, options.device, options.precision)


def build_rows(data: Dataset, row_indices: IntArray, embeddings: FloatArray, groups: IntArray) -> Rows:
    """Build the `Rows` at `row_indices` of `data`, with its own classes and concept schema."""
    label_names = tuple(label.name for label in data.binary_labels)
    return Rows(
        schema=data.schema,
        classes=data.classes,
        inputs=embeddings,
        labels=data.labels[row_indices].astype(np.int64),
        label_names=label_names,
        binary_labels=encode_binary_labels(data, label_names, row_indices),
        annotations=data.annotations[row_indices],
        reader_annotations=None if data.pooling is None else sample_reader_annotations(data, data.schema)[row_indices],
        covariate_columns=data.covariates,
        covariates=read_covariates(data, data.covariates)[row_indices],
        groups=groups,
        table_indices=row_indices,
        is_out_of_sample=np.ones(len(row_indices), dtype=bool),
    )
