"""The CPU count, an ordered thread pool map and a weighted semaphore."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

CGROUP = Path("/sys/fs/cgroup")
# The files that hold the CPU quota and its period, in cgroup v2 and in v1.
QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def get_cpu_count() -> int:
    """Return the number of CPUs that the affinity mask and the cgroup quota allow this process.

    `joblib.cpu_count` is equivalent, but importing joblib would add 0.09 s to the start-up of `predict`.
    """
    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(affinity_count, _read_cpu_quota() or affinity_count)


def _read_cpu_quota() -> int | None:
    for filenames in QUOTA_FILES:
        try:
            quota, period = " ".join((CGROUP / filename).read_text() for filename in filenames).split()
        except (OSError, ValueError):
            continue
        if quota.isdigit():  # an unlimited quota is "max" or -1
            return math.ceil(int(quota) / int(period))
    return None


def map_in_threads(function: Callable[[T], R], items: Iterable[T], thread_count: int) -> Generator[R, None, None]:
    """Yield `function(item)` in the order of `items`, prefetching at most `2 * thread_count` results."""
    executor = ThreadPoolExecutor(thread_count)
    futures: deque[Future[R]] = deque()
    try:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > 2 * thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


class WeightedSemaphore:
    """A semaphore whose holders each reserve an amount of its `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._available = capacity
        self._released = threading.Condition()
        self._waiter_lock = threading.Lock()  # admits one waiter at a time, so small requests cannot starve a large one

    @contextmanager
    def reserve_capacity(self, amount: int) -> Iterator[None]:
        """Block until `amount` is available, and hold it. An `amount` above `capacity` reserves the whole capacity."""
        amount = min(amount, self.capacity)
        with self._waiter_lock, self._released:
            self._released.wait_for(lambda: self._available >= amount)
            self._available -= amount
        try:
            yield
        finally:
            with self._released:
                self._available += amount
                self._released.notify()
