"""What every task's pipeline shares: a backend, a feed that runs one batch ahead, and a lock."""

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

from edge.runtime.backends.contract import Backend
from edge.runtime.errors import EdgeError
from edge.runtime.feeds.host import Batch, HostFeed

Item = TypeVar("Item")
Self = TypeVar("Self", bound="Pipeline")


def batches(
    feed: HostFeed, inputs: Iterable[tuple[Any, Item]], size: int
) -> Iterator[tuple[Batch, list[Item]]]:
    """Decodes `(image, item)` pairs in batches, in order. The next batch decodes while the caller works.

    If `inputs` raises, what it gave before is still delivered.
    """
    pairs, pending, failure = iter(inputs), None, None
    while True:
        images, items = [], []
        try:
            for image, item in islice(pairs, 0 if failure else size):
                images.append(feed.hold(image))
                items.append(item)
        except Exception as error:
            failure = error
        started = (feed.submit(images), items) if images else None
        if pending:
            yield pending[0](), pending[1]
        if not (pending := started):
            break
    if failure:
        raise failure


class Pipeline:
    """Threads may share a pipeline. Close it, or use it in a `with` block."""

    def __init__(self, backend: Backend, feed: HostFeed) -> None:
        self.backend, self.feed = backend, feed
        self._lock = threading.Lock()
        self._finalizer = weakref.finalize(self, _release, backend, feed)
        self._finalizer.atexit = False

    def close(self) -> None:
        with self._lock:
            self._finalizer()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise EdgeError("the pipeline is closed")

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock:
            self._require_open()
            yield


def _release(backend: Backend, feed: HostFeed) -> None:
    feed.close()
    backend.close()
