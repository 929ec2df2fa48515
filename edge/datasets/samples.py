"""Decodes examples' images or clips on all cores."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from edge.datasets.examples import Example
from edge.runtime.feeds.host import HostFeed
from edge.runtime.feeds.prefetch import prefetch
from edge.runtime.machine import usable_cores
from edge.runtime.media import Media, PhotosOrClips, Timed

log = logging.getLogger(__name__)

Sample = tuple[np.ndarray, list[Example]]
"""An input as the model takes it, with the examples about it."""


def decoded(groups: Iterable[tuple[Path, list[Example]]], media: Media) -> Iterator[Sample]:
    """In order. A source that is damaged is named and left out."""
    with closing(HostFeed(media)) as feed:
        for batch, found in prefetch(feed, groups, 4 * usable_cores()):
            for row, group in enumerate(found):
                if row in batch.errors:
                    log.warning("skipping %s: %s", group[0].source, batch.errors[row])
                elif row in batch.seconds:
                    yield Timed.of(batch.pixels[row], batch.seconds[row]), group
                else:
                    yield (
                        batch.pixels[row, 0] if isinstance(media, PhotosOrClips) else batch.pixels[row],
                        group,
                    )
