"""Embedding on Dask workers, through the same code as a local run.

Each shard of paths is submitted twice: one task hashes its files, and another embeds the misses of the client's cache.
So there is a single cache, on the client, and the client never reads an image.
"""

import pkgutil
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, TypeAlias, TypeVar

from clearcbm import __version__
from clearcbm.data.images.regions import Source, to_portable_source
from clearcbm.encoders.backbone import BackboneSpec
from clearcbm.encoders.cache import EmbeddingCache, open_embedding_cache
from clearcbm.encoders.embedder import Embedder
from clearcbm.encoders.loading import EmbeddingResult, compute_digests, look_up_digests
from clearcbm.utils.arrays import iter_batches
from clearcbm.utils.errors import InputError, import_optional
from clearcbm.utils.progress import log

T = TypeVar("T")
# Dask is an extra, so its types cannot be imported here.
Client: TypeAlias = Any
Future: TypeAlias = Any

SHARD_SIZE = 128  # images
CONNECT_TIMEOUT = 15
MIN_PREFETCHED_SHARDS = 8  # shards in flight at each step

_embedder_lock = threading.Lock()  # so that the threads of a worker load the backbone only once


@dataclass(frozen=True)
class _WorkerConfig:
    """The arguments of a worker's `Embedder`, and the clearcbm version of the client."""

    version: str
    backbone: BackboneSpec
    device: str
    precision: str


class RemoteEmbedder:
    """Like `Embedder`, for files that the workers of the scheduler at `address` see at the same paths."""

    def __init__(self, address: str, backbone: BackboneSpec, device: str = "auto", precision: str = "auto") -> None:
        self.address = address
        self.backbone = backbone
        self._worker_config = _WorkerConfig(__version__, backbone, device, precision)
        self._get_cache: Callable[[str], EmbeddingCache] = cache(partial(open_embedding_cache, backbone))  # by runtime

    def __call__(self, sources: Iterable[Source]) -> Iterator[EmbeddingResult]:
        """Yield one result for each of `sources`, in order. Dask reruns the shards of a worker that is lost."""
        distributed = import_optional("distributed", "dask")
        with self._connect_client() as client:
            _check_versions(client)
            try:
                yield from self._embed_sources(client, map(to_portable_source, sources))
            except distributed.KilledWorker:
                raise InputError(
                    "several Dask workers terminated on the same images, probably out of memory: check their logs, "
                    "allocate more memory, and run the command again. Finished images are in the cache"
                ) from None
            except Exception:
                _check_versions(client)  # a worker that joined late may be unable even to load the task
                raise

    def _connect_client(self) -> Client:
        distributed = import_optional("distributed", "dask")
        try:
            client = distributed.Client(self.address, timeout=CONNECT_TIMEOUT, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"no Dask scheduler responds at {self.address} ({error}): start one with `dask scheduler`"
            ) from None
        if not client.nthreads():
            log.warning(f"Waiting for a worker to join {self.address}.")
        return client

    def _embed_sources(self, client: Client, sources: Iterable[Source]) -> Iterator[EmbeddingResult]:
        def submit_task(task: Callable[..., object], shard: list[Source]) -> Future:
            return client.submit(task, shard, self._worker_config, pure=False, retries=2)

        def submit_misses(
            shard: list[Source], digest_future: Future
        ) -> tuple[list[EmbeddingResult | None], Future | None]:
            cached_results = self._look_up_cached(*digest_future.result())
            misses = [source for source, result in zip(shard, cached_results, strict=True) if result is None]
            return cached_results, submit_task(_embed_shard, misses) if misses else None

        hashing_shards = ((shard, submit_task(_hash_shard, shard)) for shard in iter_batches(sources, SHARD_SIZE))
        embedding_shards = (
            submit_misses(shard, digest_future) for shard, digest_future in _prefetch_shards(client, hashing_shards)
        )
        for cached_results, embedding_future in _prefetch_shards(client, embedding_shards):
            new_results = iter(self._cache_results(*embedding_future.result()) if embedding_future else [])
            for result in cached_results:
                yield result or next(new_results)

    def _look_up_cached(self, runtime_name: str, digests: list[bytes | None]) -> list[EmbeddingResult | None]:
        return look_up_digests(self._get_cache(runtime_name), digests)

    def _cache_results(self, runtime_name: str, results: list[EmbeddingResult]) -> list[EmbeddingResult]:
        entries = [result.to_cache_entry() for result in results]
        self._get_cache(runtime_name).put_entries([entry for entry in entries if entry])
        return results


def _prefetch_shards(client: Client, shards: Iterable[T]) -> Iterator[T]:
    """Yield `shards`, prefetching at least 4 for each worker thread that is currently connected."""
    pending: deque[T] = deque()
    for shard in shards:
        pending.append(shard)
        while len(pending) > MIN_PREFETCHED_SHARDS and len(pending) > 4 * sum(client.nthreads().values()):
            yield pending.popleft()
    while pending:
        yield pending.popleft()


def _check_versions(client: Client) -> None:
    """Raise `InputError` if a worker has another clearcbm version. The query itself uses only the standard library."""
    versions = client.run(pkgutil.resolve_name, "clearcbm:__version__", on_error="return")
    for worker, version in versions.items():
        if isinstance(version, ImportError):
            raise _build_version_error(worker, "no clearcbm", __version__)
        if isinstance(version, str) and version != __version__:
            raise _build_version_error(worker, f"clearcbm {version}", __version__)


def _build_version_error(worker: str, installed: str, expected_version: str) -> InputError:
    return InputError(
        f"the Dask worker at {worker} has {installed}: install clearcbm {expected_version} on every worker"
    )


# The functions below run on the workers. Each task also returns the name of its runtime, which selects the cache.


def _hash_shard(sources: list[Source], config: _WorkerConfig) -> tuple[str, list[bytes | None]]:
    return _get_worker_embedder(config).runtime.name, compute_digests(sources)


def _embed_shard(sources: list[Source], config: _WorkerConfig) -> tuple[str, list[EmbeddingResult]]:
    embedder = _get_worker_embedder(config)
    return embedder.runtime.name, list(embedder(sources))


def _get_worker_embedder(config: _WorkerConfig) -> Embedder:
    worker = import_optional("distributed", "dask").get_worker()
    if config.version != __version__:
        raise _build_version_error(worker.address, f"clearcbm {__version__}", config.version)
    with _embedder_lock:
        return _load_embedder(config, worker.state.nthreads)


@lru_cache(maxsize=1)
def _load_embedder(config: _WorkerConfig, thread_count: int) -> Embedder:
    embedder = Embedder(config.backbone, config.device, config.precision, thread_count)
    embedder.cache = None
    return embedder
