"""Streams images through the decoder, the cache and the backbone."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice
from typing import Protocol

import numpy as np

from clearcbm.data.images.regions import Source
from clearcbm.encoders.backbone import BackboneSpec
from clearcbm.encoders.cache import CacheEntry, EmbeddingCache, open_embedding_cache
from clearcbm.encoders.devices import choose_device
from clearcbm.encoders.loading import DecoderPool, EmbeddingResult, LoadedBatch, is_file, load_batch
from clearcbm.utils.arrays import Array, FloatArray, iter_batches, iter_slices
from clearcbm.utils.errors import InputError
from clearcbm.utils.parallel import get_cpu_count, map_in_threads
from clearcbm.utils.progress import log

CPU_CACHE_WRITE_INTERVAL = 64  # images; the most work that an interruption loses on a CPU
GPU_CACHE_WRITE_INTERVAL = 1024  # each write waits for an fsync
TORCH_BATCH_SIZES = {"cpu": 1, "mps": 16, "cuda": 64}
MIN_POOL_IMAGES = 1024  # fewer would not amortize the start-up of worker processes
MAX_POOL_WORKERS = 32
POOL_SPARE_THREADS = 6  # they wait for the GPU, while the others keep every worker busy


class Runtime(Protocol):
    name: str
    batch_size: int

    def __call__(self, pixels: Array, return_feature_maps: bool = False) -> list[FloatArray]:
        """Return the embeddings of a batch of `pixels`, followed by its feature maps if `return_feature_maps`."""


class Embedder:
    """Embeds images on this machine, on `thread_count` cores, or on all of them if it is 0."""

    def __init__(
        self, backbone: BackboneSpec, device: str = "auto", precision: str = "auto", thread_count: int = 0
    ) -> None:
        if backbone.is_local:
            backbone.resolve_directory()  # rejects changed weights, even if every embedding is cached
        self.backbone = backbone
        self.thread_count = thread_count or get_cpu_count()
        self.runtime = _create_runtime(backbone, choose_device(device), precision, self.thread_count)
        self.cache: EmbeddingCache | None = open_embedding_cache(backbone, self.runtime.name)

    def __call__(self, sources: Iterable[Source]) -> Iterator[EmbeddingResult]:
        """Yield one result for each of `sources`, in order. Only files and a table's in-memory images are cached."""
        write_interval = CPU_CACHE_WRITE_INTERVAL if self.runtime.batch_size == 1 else GPU_CACHE_WRITE_INTERVAL
        pending_entries: list[CacheEntry] = []
        try:
            with ExitStack() as stack:
                for batch in self._start_batches(iter(sources), stack):
                    pending_entries += filter(None, (result.to_cache_entry() for result in batch))
                    if len(pending_entries) >= write_interval:
                        self._write_cache_entries(pending_entries)
                        pending_entries = []
                    yield from batch
        finally:
            self._write_cache_entries(pending_entries)

    def decode_pixels(self, source: Source) -> Array:
        """Return the backbone's uint8 input: (size, size, 3), with a leading axis of instances for a stack."""
        instances = self.backbone.preprocessing.decode_instances(source)
        return instances.pixels if instances.is_stack else instances.pixels[0]

    def compute_feature_maps(self, source: Source, instance_index: int = 0) -> list[FloatArray]:
        """Return each pooled feature map of one instance of `source`, as (rows, columns, channels)."""
        pixels = self.backbone.preprocessing.decode_instances(source).pixels[[instance_index]]
        _, *feature_maps = self.runtime(pixels, return_feature_maps=True)
        return [feature_map[0] for feature_map in feature_maps]

    def _start_batches(self, sources: Iterator[Source], stack: ExitStack) -> Iterator[list[EmbeddingResult]]:
        """Start the threads, and the worker processes of a long stream for a GPU. `stack` stops them."""
        volumes = self.backbone.preprocessing.volumes
        has_slices = volumes is not None and not volumes.has_planes  # one such volume fills a batch
        batch_size = 1 if has_slices else self.runtime.batch_size
        first_sources = list(islice(sources, MIN_POOL_IMAGES if batch_size > 1 else 0))
        worker_count = min(self.thread_count, MAX_POOL_WORKERS)
        thread_count = worker_count + POOL_SPARE_THREADS
        is_long_stream = sum(map(is_file, first_sources)) == MIN_POOL_IMAGES
        preprocessing = self.backbone.preprocessing
        pool = DecoderPool(preprocessing, worker_count, thread_count, batch_size) if is_long_stream else None
        embed_batch: Callable[[list[Source]], list[EmbeddingResult]]
        if pool and pool.can_start():
            embed_batch = partial(self._embed_with_pool, stack.enter_context(pool))
        else:
            embed_batch = self._embed_in_thread
            thread_count = self.thread_count + 1  # a spare thread decodes while every core runs the network
        batches = map_in_threads(embed_batch, iter_batches(chain(first_sources, sources), batch_size), thread_count)
        return stack.enter_context(closing(batches))

    def _embed_in_thread(self, sources: list[Source]) -> list[EmbeddingResult]:
        return self._run_network(load_batch(self.backbone.preprocessing, sources, self.cache))

    def _embed_with_pool(self, pool: DecoderPool, sources: list[Source]) -> list[EmbeddingResult]:
        if not all(map(is_file, sources)):
            return self._embed_in_thread(sources)
        with pool.load_batch(sources, self.cache) as batch:
            return self._run_network(batch)

    def _run_network(self, batch: LoadedBatch) -> list[EmbeddingResult]:
        pictures = [result for result in batch.results if result.is_pending and result.stack_pixels is None]
        if pictures:
            for result, embedding in zip(pictures, self._embed_pixels(batch.pixels[: len(pictures)]), strict=True):
                result.embedding = embedding
        stacks = [(result, result.stack_pixels) for result in batch.results if result.stack_pixels is not None]
        if stacks:
            embeddings = self._embed_pixels(np.concatenate([pixels for _, pixels in stacks]))
            for result, pixels in stacks:
                result.embedding, embeddings = np.split(embeddings, [len(pixels)])
                result.stack_pixels = None
        return batch.results

    def _embed_pixels(self, pixels: Array) -> FloatArray:
        batch_slices = iter_slices(len(pixels), self.runtime.batch_size)
        embeddings = np.concatenate([self.runtime(pixels[rows])[0] for rows in batch_slices])
        if not np.isfinite(embeddings).all():
            raise InputError(f"the backbone {self.backbone.source} returns NaN or infinity: check its weights")
        return embeddings

    def _write_cache_entries(self, entries: list[CacheEntry]) -> None:
        if self.cache:
            self.cache.put_entries(entries)


def _create_runtime(backbone: BackboneSpec, device: str, precision: str, thread_count: int) -> Runtime:
    if device == "cpu":
        from clearcbm.encoders.openvino_runtime import ConversionError, OpenVinoRuntime

        try:
            return OpenVinoRuntime(backbone, precision, thread_count)
        except ConversionError:
            log.warning(f"OpenVINO cannot convert {backbone.architecture}, so it runs in torch, which is slower.")
    from clearcbm.encoders.torch_runtime import TorchRuntime

    device_type = device.partition(":")[0]
    return TorchRuntime(backbone, precision, device, TORCH_BATCH_SIZES[device_type])
