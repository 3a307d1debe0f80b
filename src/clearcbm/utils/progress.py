"""The package's logger and progress bars. Both write to standard error."""

import logging
import sys
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

# Warnings are printed even if logging is not configured. The CLI also enables the INFO level.
log = logging.getLogger("clearcbm")


def track_progress(items: Iterable[T], description: str, total: int | None = None, unit: str = "image") -> Iterable[T]:
    """Wrap `items` in a progress bar that appears after 1 s. Outside a terminal it is redrawn at most every 20 s."""
    from tqdm import tqdm

    interval = 0.2 if sys.stderr.isatty() else 20
    return tqdm(
        items, desc=description, total=total, unit=unit, delay=1, mininterval=interval, maxinterval=60, leave=False
    )
