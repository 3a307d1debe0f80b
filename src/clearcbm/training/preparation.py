"""Validation, embedding and splitting of a dataset. The result can be reused by any number of fits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import compress

import numpy as np

from clearcbm.data.checklist import read_checklist
from clearcbm.data.correlations import read_reference_correlations
from clearcbm.data.dataset import Dataset
from clearcbm.data.fingerprints import FingerprintIndex, compute_digest
from clearcbm.data.images.decoding import compute_file_digests, compute_region_digests, scan_images
from clearcbm.data.rows import Rows
from clearcbm.data.schema import MISSING, ConceptSchema
from clearcbm.data.split_plan import ExclusionCounts, SplitPlan, plan_splits
from clearcbm.data.splits import EXCLUDED, TRAIN, VAL
from clearcbm.data.validation import check_cells, check_images
from clearcbm.encoders.backbone import BackboneSpec
from clearcbm.models.options import EncoderOptions, FitOptions
from clearcbm.training.embedding import (
    Embeddings,
    EmbedFunction,
    RowEmbedder,
    build_rows,
    create_embedder,
    embed_rows,
    resolve_dataset_backbone,
)
from clearcbm.training.resolution_search import sample_search_rows, search_resolution, should_search_resolution
from clearcbm.utils.arrays import BoolArray, IntArray
from clearcbm.utils.errors import InputError, format_option


@dataclass(frozen=True)
class EmbeddedDataset:
    """A validated dataset with its split plan and the embeddings of its rows."""

    dataset: Dataset
    plan: SplitPlan
    embeddings: Embeddings
    backbone: BackboneSpec | None  # None if the dataset supplies features
    finetuned_mask: BoolArray  # the dataset's rows that the backbone was fine-tuned on

    def select_rows(self, split: int) -> Rows:
        indices = self.plan.get_indices(split)
        rows = build_rows(self.dataset, indices, self.embeddings.select_vectors(indices), self.plan.groups[indices])
        return replace(self.embeddings.attach_bags(rows, indices), is_out_of_sample=~self.finetuned_mask[indices])

    def build_fingerprint_index(self, base_index: FingerprintIndex | None = None) -> FingerprintIndex:
        """Index the train and val rows. `base_index` has the rows that fine-tuned a backbone from another model."""
        training_indices = self.plan.get_indices(TRAIN)
        if base_index is None:
            training_fingerprints = np.sort(self.embeddings.fingerprints[training_indices])
            base_index = FingerprintIndex(salt=f"{compute_digest(training_fingerprints):x}")
        index = replace(
            base_index,
            training_digests=np.union1d(base_index.training_digests, self.get_identities(base_index, training_indices)),
            calibration_digests=np.unique(self.get_identities(base_index, self.plan.get_indices(VAL))),
        )
        return index.add_references(self.embeddings.linked_fingerprints)

    @property
    def excluded_counts(self) -> ExclusionCounts:
        is_excluded = (self.plan.splits == EXCLUDED) & ~self.dataset.is_repeat
        is_readable = is_excluded & self.embeddings.is_readable
        is_duplicate = is_readable & (self.dataset.labels != MISSING)
        is_unreadable = is_excluded & ~is_readable & ~self.dataset.has_no_lesion
        is_unlabeled = is_excluded & ~is_unreadable & ~is_duplicate
        return ExclusionCounts(int(is_unreadable.sum()), int(is_unlabeled.sum()), int(is_duplicate.sum()))

    def get_identities(self, fingerprint_index: FingerprintIndex, indices: IntArray) -> IntArray:
        """Return the (image digest, group digest) of the rows at `indices`, salted as in `fingerprint_index`."""
        return fingerprint_index.compute_identities(self.embeddings.fingerprints[indices], self.dataset.groups, indices)


@dataclass(frozen=True)
class FinetuneResult:
    dataset: Dataset
    plan: SplitPlan
    backbone: BackboneSpec
    finetuned_mask: BoolArray


def prepare_dataset(
    dataset: Dataset, options: FitOptions, scheduler: str | None = None, search_resolution: bool = False
) -> EmbeddedDataset:
    """Validate, embed and split `dataset`, fine-tuning the backbone first if `options.finetune` is set.

    With `search_resolution`, the training rows may select a smaller image size. The caller must then never use them for
    calibration or evaluation.
    """
    dataset = dataset.pool_readers()
    if options.finetune:
        result = split_and_finetune(dataset, options, scheduler)
        embeddings = _embed_dataset(dataset, lambda: create_embedder(result.backbone, options, scheduler), options)
        return EmbeddedDataset(result.dataset, result.plan, embeddings, result.backbone, result.finetuned_mask)
    _validate_inputs(dataset, options)
    has_default_size = dataset.features is None and options.image_size is None
    if search_resolution and has_default_size and options.folds is None and should_search_resolution(dataset):
        return _prepare_with_resolution_search(dataset, options, scheduler)
    # Lazy, so that nothing is downloaded until the image paths have been validated.
    get_backbone = cache(lambda: resolve_dataset_backbone(dataset, options))
    embeddings = _embed_dataset(dataset, lambda: create_embedder(get_backbone(), options, scheduler), options)
    dataset, plan = _plan_splits(dataset, embeddings.fingerprints, options)
    backbone = get_backbone() if dataset.features is None else None
    return EmbeddedDataset(dataset, plan, embeddings, backbone, np.zeros(len(dataset), bool))


def _prepare_with_resolution_search(dataset: Dataset, options: FitOptions, scheduler: str | None) -> EmbeddedDataset:
    """Search for the image size on the predicted train split, and again if the actual split gives other search rows.

    The actual split depends on which images are duplicates or unreadable, which is known only after embedding them all.
    """
    get_full_size_backbone = cache(lambda: resolve_dataset_backbone(dataset, options))
    get_embedder = lru_cache(maxsize=1)(lambda backbone: create_embedder(backbone, options, scheduler))

    def select_backbone(search_indices: IntArray) -> BackboneSpec:
        return search_resolution(dataset, search_indices, get_full_size_backbone(), get_embedder, options.seed)

    @cache
    def search_predicted_split() -> tuple[IntArray, BackboneSpec]:
        indices = sample_search_rows(dataset, _predict_training_indices(dataset, options, scheduler), options.seed)
        return indices, select_backbone(indices)

    embeddings = _embed_dataset(dataset, lambda: get_embedder(search_predicted_split()[1]), options)
    trainable_dataset, plan = _plan_splits(dataset, embeddings.fingerprints, options)
    predicted_indices, initial_backbone = search_predicted_split()
    actual_indices = sample_search_rows(dataset, plan.get_indices(TRAIN), options.seed)
    is_split_as_predicted = np.array_equal(actual_indices, predicted_indices)
    backbone = initial_backbone if is_split_as_predicted else select_backbone(actual_indices)
    if backbone != initial_backbone:
        embeddings, _ = embed_rows(get_embedder(backbone), dataset, np.arange(len(dataset)))
    return EmbeddedDataset(trainable_dataset, plan, embeddings, backbone, np.zeros(len(dataset), bool))


def _predict_training_indices(dataset: Dataset, options: FitOptions, scheduler: str | None) -> IntArray:
    """Return the train split, assuming that only identical files are duplicates. With a `scheduler`, read no files."""
    is_split_random = dataset.splits is None or VAL not in dataset.splits
    digests: IntArray = np.arange(len(dataset))
    if is_split_random and not scheduler:
        case_indices = dataset.images.select_sources(digests).row_positions
        file_digests = compute_file_digests(dataset.images.flatten().sources)
        digests, _ = FingerprintIndex().link_cases(file_digests, case_indices, len(dataset))
    plan, _ = plan_splits(dataset, digests, options.seed)
    return plan.get_indices(TRAIN)


def _embed_dataset(
    dataset: Dataset, embedder_factory: Callable[[], EmbedFunction], options: EncoderOptions
) -> Embeddings:
    return RowEmbedder(embedder_factory, options.skip_unreadable)(dataset, np.arange(len(dataset)))


def split_and_finetune(dataset: Dataset, options: FitOptions, scheduler: str | None = None) -> FinetuneResult:
    """Split `dataset` and fine-tune the backbone, with a concept layer initialized from the frozen embeddings."""
    dataset = dataset.pool_readers()
    _validate_inputs(dataset, options)
    frozen_backbone = resolve_dataset_backbone(dataset, options)
    if frozen_backbone.preprocessing.reads_stacks:
        raise InputError(
            f"{format_option('finetune', True)} trains on one picture for each row, and the table has volumes or "
            "clips: remove it"
        )
    from clearcbm.training.finetune.trainer import finetune_backbone  # after validation, since it imports torch

    missing_images = dataset.images.find_path_errors(np.arange(len(dataset)))
    decoder = frozen_backbone.preprocessing.create_instance_decoder()
    fingerprints, decode_errors = scan_images(dataset.images.sources, missing_images, decoder.compute_fingerprint)
    if not options.skip_unreadable:
        check_images(dataset, decode_errors, skip_unreadable=False).raise_errors(dataset)
    dataset, plan = _plan_splits(dataset, fingerprints, options)

    training_indices = plan.get_indices(TRAIN)
    embedder = RowEmbedder(lambda: create_embedder(frozen_backbone, options, scheduler), skip_unreadable=False)
    embeddings = embedder(dataset, training_indices)
    rows = build_rows(dataset, training_indices, embeddings.vectors, plan.groups[training_indices])
    digests = compute_region_digests(
        embeddings.fingerprints, [dataset.images.sources[index] for index in training_indices]
    )
    backbone, is_held_out = finetune_backbone(rows, dataset.images.sources, digests, frozen_backbone, options)
    finetuned_mask = np.zeros(len(dataset), dtype=bool)
    finetuned_mask[training_indices[~is_held_out]] = True
    return FinetuneResult(dataset, plan, backbone, finetuned_mask)


def _validate_inputs(dataset: Dataset, options: FitOptions) -> None:
    """Run every check that needs no embeddings, so that invalid input fails early."""
    check_cells(dataset).raise_errors(dataset)
    if options.finetune and dataset.features is not None:
        raise InputError(f"{format_option('finetune', True)} needs images: remove {format_option('features')}")
    if options.finetune and dataset.images.has_bags:
        raise InputError(
            f"{format_option('finetune', True)} needs a label for each image, and these cases have several images: "
            "remove it, or fine-tune on single images and pass that model's backbone"
        )
    if options.reference:
        read_reference_correlations(options.reference, dataset.schema)
    if options.checklist is not None:
        read_checklist(options.checklist, dataset.schema, dataset.covariates)


def _plan_splits(dataset: Dataset, fingerprints: IntArray, options: FitOptions) -> tuple[Dataset, SplitPlan]:
    """Return `dataset` without the concepts that no training row annotates, and its split plan."""
    plan, report = plan_splits(dataset, fingerprints, options.seed, cross_validate=options.folds is not None)
    report.raise_errors(dataset)
    is_trainable = (dataset.codes[plan.get_indices(TRAIN)] != MISSING).any(axis=0)
    return replace(dataset, schema=ConceptSchema(tuple(compress(dataset.schema.concepts, is_trainable)))), plan
