"""Timing of functions and commands, and formatting of table rows."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.special import stdtrit

from clearcbm.utils.arrays import FloatArray

Row: TypeAlias = tuple[str, ...]

CLEARCBM = [sys.executable, "-m", "clearcbm"]
COMPARISON_HEADER: Row = ("Work", "clearcbm", "Peer", "Peer's time", "Ratio")
# A child process inherits its parent's peak memory, so a small intermediate process launches the command.
LAUNCHER_SCRIPT = """import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


class Cost(NamedTuple):
    seconds: float  # wall time
    megabytes: float = 0  # peak resident memory; 0 if it was not measured

    def __str__(self) -> str:
        duration = f"{self.seconds:.1f} s" if self.seconds >= 1 else f"{1000 * self.seconds:.3g} ms"
        return f"{duration}, {self.megabytes:,.0f} MB" if self.megabytes else duration


def time_function(function: Callable[[], object], repeats: int = 3) -> Cost:
    """Return the median wall time of `repeats` calls of `function`."""
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return Cost(float(np.median(durations)))


def time_command(*command: object, repeats: int = 1, cache: Path | None = None) -> Cost:
    """Return the median wall time and peak memory of `command` in a new process. `cache` sets CLEARCBM_CACHE."""
    environment = os.environ | ({"CLEARCBM_CACHE": str(cache)} if cache else {})
    measurements = []
    for _ in range(repeats):
        result = subprocess.run(
            [sys.executable, "-c", LAUNCHER_SCRIPT, *map(str, command)], capture_output=True, text=True, env=environment
        )
        if result.returncode:
            raise RuntimeError(result.stderr[-2000:])
        measurements.append(list(map(float, result.stdout.split())))
    seconds, max_rss = np.median(measurements, axis=0)
    return Cost(seconds, max_rss / (1e6 if sys.platform == "darwin" else 1e3))


@contextmanager
def start_review_server(*arguments: object) -> Iterator[tuple[str, int]]:
    """Run `clearcbm review` with `arguments` on a free loopback port, and yield its URL and process id."""
    command = [*CLEARCBM, "review", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            assert server.stdout is not None
            yield server.stdout.readline().strip(), server.pid
        finally:
            server.kill()


def format_comparison(title: str, cost: Cost, peer_name: str = "", peer_cost: Cost | None = None) -> Row:
    """Return a row for `COMPARISON_HEADER`. The ratio is the peer's time over `cost`, to three significant digits."""
    speedup = f"{float(f'{peer_cost.seconds / cost.seconds:.3g}'):,g}x" if peer_cost else ""
    return title, str(cost), peer_name, str(peer_cost or ""), speedup


def format_latencies(durations: Sequence[float]) -> str:
    """Format the median and the 95th percentile of `durations`, which are in seconds."""
    median, percentile_95 = np.quantile(durations, [0.5, 0.95])
    return f"median {Cost(median)}, 95th percentile {Cost(percentile_95)}"


def format_means(values: FloatArray, decimals: int = 2) -> list[str]:
    """Format the mean of each column of `values`, with the half-width of its 95% t interval over the rows.

    The rows are splits of one table, so the interval does not reflect the sampling of that table.
    """
    margins = stdtrit(len(values) - 1, 0.975) * values.std(axis=0, ddof=1) / len(values) ** 0.5
    means = values.mean(axis=0)
    return [f"{mean:.{decimals}f} ± {margin:.{decimals}f}" for mean, margin in zip(means, margins, strict=True)]
