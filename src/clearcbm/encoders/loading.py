"""Loads image sources as cached embeddings or decoded pixels, in the calling thread or in worker processes.

Pillow parses each file's header in Python, so decoding threads contend for the GIL with each other, and with the thread
that launches a GPU's kernels. Worker processes import this module, so it must not import torch.
"""

import math
import multiprocessing
import shutil
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple, Self

import numpy as np

from clearcbm.data.images.regions import Source, compute_content_digest, get_whole_image, load_source
from clearcbm.data.images.source import LazyImage, TemporaryPath, UnreadableImageError
from clearcbm.encoders.cache import CacheEntry, EmbeddingCache
from clearcbm.encoders.preprocessing import Preprocessing
from clearcbm.utils.arrays import Array, FloatArray
from clearcbm.utils.errors import InputError
from clearcbm.utils.progress import log

SHARED_MEMORY_MOUNT = Path("/dev/shm")
WORKER_IDLE_TIMEOUT = 300  # seconds; it ends the workers of a killed run
WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@dataclass
class EmbeddingResult:
    """The embedding of one source, or the error that prevented it."""

    embedding: FloatArray | None = None  # (embedding_dim,) for a picture, and (instances, embedding_dim) for a stack
    fingerprint: bytes = b""
    error: str | None = None
    uncached_digest: bytes | None = None  # the file's digest, if the cache did not have it
    stack_pixels: Array | None = None  # of a pending volume or clip, whose instances do not fit in a batch's buffer

    @property
    def is_pending(self) -> bool:
        """Whether the image was decoded, and has yet to go through the network."""
        return self.embedding is None and self.error is None

    def to_cache_entry(self) -> CacheEntry | None:
        if self.uncached_digest is None or self.embedding is None:
            return None
        return CacheEntry(self.uncached_digest, self.fingerprint, self.embedding)


class LoadedBatch(NamedTuple):
    results: list[EmbeddingResult]  # one for each source
    pixels: Array  # its first rows are those of the pending pictures, in order


def is_file(source: Source) -> bool:
    return isinstance(get_whole_image(source), str | Path)


def load_batch(
    preprocessing: Preprocessing, sources: Sequence[Source], embedding_cache: EmbeddingCache | None
) -> LoadedBatch:
    pixels = np.empty((len(sources), preprocessing.image_size, preprocessing.image_size, 3), dtype=np.uint8)
    return LoadedBatch(_decode_into_buffer(pixels, preprocessing, sources, embedding_cache), pixels)


def compute_digests(sources: Sequence[Source]) -> list[bytes | None]:
    """Hash each source's files. An unreadable source gives None, and decoding it gives the reason."""

    def compute_digest(source: Source) -> bytes | None:
        try:
            return compute_content_digest(source)
        except UnreadableImageError:
            return None

    return list(map(compute_digest, sources))


def look_up_digests(
    embedding_cache: EmbeddingCache | None, digests: Sequence[bytes | None]
) -> list[EmbeddingResult | None]:
    """Return the cached result for each digest, or None for a miss."""
    entries = embedding_cache.get_entries(list(filter(None, digests))) if embedding_cache else {}
    hits = [entries.get(digest) if digest else None for digest in digests]
    return [EmbeddingResult(entry.embedding, entry.fingerprint) if entry else None for entry in hits]


def _decode_into_buffer(
    buffer: Array, preprocessing: Preprocessing, sources: Sequence[Source], embedding_cache: EmbeddingCache | None
) -> list[EmbeddingResult]:
    results = []
    pending_count = 0
    for source in sources:
        result, pixels = _load_image(preprocessing, source, embedding_cache)
        results.append(result)
        if pixels is not None:
            buffer[pending_count] = pixels
            pending_count += 1
    return results


def _load_image(
    preprocessing: Preprocessing, source: Source, embedding_cache: EmbeddingCache | None
) -> tuple[EmbeddingResult, Array | None]:
    """Return the result so far, and a picture's pixels if they still have to go through the network."""
    digest = None
    image = get_whole_image(source)
    try:
        if isinstance(image, (str, Path, LazyImage)) and not isinstance(image, TemporaryPath):  # others are not cached
            source = load_source(source)
            digest = compute_content_digest(source)
            (cached,) = look_up_digests(embedding_cache, [digest])
            if cached:
                return cached, None
        instances = preprocessing.decode_instances(source)
    except UnreadableImageError as error:
        return EmbeddingResult(error=str(error)), None
    if instances.is_stack:
        return EmbeddingResult(None, instances.fingerprint, uncached_digest=digest, stack_pixels=instances.pixels), None
    return EmbeddingResult(fingerprint=instances.fingerprint, uncached_digest=digest), instances.pixels[0]


class DecoderPool:
    """Worker processes that decode batches of files into shared memory. Thread-safe.

    The workers come from loky, which does not run the caller's `__main__` again, so a script needs no guard. They never
    open the cache, whose writer would block them: a batch is hashed, looked up here, and its misses are decoded.
    """

    def __init__(self, preprocessing: Preprocessing, worker_count: int, buffer_count: int, batch_size: int) -> None:
        self.preprocessing = preprocessing
        self.worker_count = worker_count
        self._shape = (buffer_count, batch_size, preprocessing.image_size, preprocessing.image_size, 3)
        self._free_buffers: SimpleQueue[int] = SimpleQueue()
        for index in range(buffer_count):
            self._free_buffers.put(index)

    def can_start(self) -> bool:
        """Return False in a daemonic process, such as a Dask worker, or if /dev/shm would overflow (SIGBUS)."""
        if multiprocessing.current_process().daemon:
            return False
        byte_count = math.prod(self._shape)
        if SHARED_MEMORY_MOUNT.is_dir() and shutil.disk_usage(SHARED_MEMORY_MOUNT).free < 2 * byte_count:
            log.info(
                f"{SHARED_MEMORY_MOUNT} has under {2 * byte_count >> 20} MiB free, so images are decoded in threads, "
                "which is slower. In Docker, raise --shm-size."
            )
            return False
        return True

    def __enter__(self) -> Self:
        from joblib.externals.loky import ProcessPoolExecutor

        self._memory = SharedMemory(create=True, size=math.prod(self._shape))
        self._executor = ProcessPoolExecutor(
            self.worker_count,
            timeout=WORKER_IDLE_TIMEOUT,
            initializer=signal.signal,  # the parent handles Ctrl-C
            initargs=(signal.SIGINT, signal.SIG_IGN),
            env=WORKER_ENVIRONMENT,
        )
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._executor.shutdown()
        self._memory.unlink()

    @contextmanager
    def load_batch(self, sources: Sequence[Source], embedding_cache: EmbeddingCache | None) -> Iterator[LoadedBatch]:
        """Load `sources`, which must be files, in the workers. The pixels are valid only inside the block."""
        index = self._free_buffers.get()
        try:
            cached = look_up_digests(embedding_cache, self._executor.submit(compute_digests, sources).result())
            misses = [source for source, result in zip(sources, cached, strict=True) if result is None]
            task = (self._memory.name, self._shape, index, self.preprocessing, misses)
            decoded = iter(self._executor.submit(_decode_in_worker, *task).result() if misses else [])
            pixels = np.ndarray(self._shape, np.uint8, self._memory.buf)[index]
            yield LoadedBatch([result or next(decoded) for result in cached], pixels)
        except BrokenExecutor:
            raise InputError(
                "a process that decodes images was terminated, probably out of memory: free memory, and run the "
                "command again. Finished images are in the cache"
            ) from None
        finally:
            self._free_buffers.put(index)


_attach_memory = cache(SharedMemory)  # a worker serves one pool, and keeps its mapping until it exits


def _decode_in_worker(
    memory_name: str, shape: tuple[int, ...], index: int, preprocessing: Preprocessing, sources: Sequence[Source]
) -> list[EmbeddingResult]:
    buffers = np.ndarray(shape, np.uint8, _attach_memory(memory_name).buf)
    return _decode_into_buffer(buffers[index], preprocessing, sources, None)
