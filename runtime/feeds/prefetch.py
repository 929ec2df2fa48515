"""Keeps a feed one batch ahead of the model."""

from collections.abc import Generator, Iterable
from itertools import islice
from typing import Any, TypeVar

from edge.runtime.feeds.host import Batch, HostFeed

Item = TypeVar("Item")


def prefetch(
    feed: HostFeed, inputs: Iterable[tuple[Any, Item]], size: int
) -> Generator[tuple[Batch, list[Item]]]:
    """Decodes `(source, item)` pairs in batches, in order. The next batch decodes while the caller works.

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
