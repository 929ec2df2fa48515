"""Progress on standard error: a bar in a terminal, and a line now and then in a log."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich import progress
from rich.console import Console

log = logging.getLogger(__name__)

Item = TypeVar("Item")
_SECONDS_BETWEEN_LINES = 30


def track(items: Iterable[Item], doing: str, total: int) -> Iterator[Item]:
    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        yield from progress.track(items, doing, total, console=Console(stderr=True), transient=True)
        return
    last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            log.info("%s: %d of %d", doing, done, total)
            last = time.monotonic()
