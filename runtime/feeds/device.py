"""What the feeds that decode on a GPU share. Files that they would misread join the batch from the host."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from edge.runtime.backends.contract import Tensor
from edge.runtime.errors import EdgeError, one_line
from edge.runtime.feeds.host import Batch, HostFeed
from edge.runtime.gpu import download_foreign
from edge.runtime.media import Media
from edge.runtime.media.sources import FILE
from edge.runtime.tracing import span

log = logging.getLogger(__name__)

_BATCH_PIXELS = 1 << 29
"""A batch is held at full size, so files beyond this total are reduced on the host."""


class DeviceFeed(HostFeed, ABC):
    tolerance = 1.0
    """The mean difference from the host that it may show on a test file, in levels."""

    def __init__(self, media: Media, batch_size: int, device: int | None) -> None:
        super().__init__(media)
        self._batch_size, self._device = batch_size, device
        self._worker = ThreadPoolExecutor(1, f"edge-{self.name}")
        try:
            if not self._worker.submit(self._matches_host, self._test_file()).result():
                raise EdgeError("it decodes a test file differently from the host")
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _sample(self, source: Any, max_pixels: int) -> Any:
        """What `_run` takes of a file. None unless it is one that this feed reads as the host does."""

    @abstractmethod
    def _stand_in(self, pixels: np.ndarray) -> Any:
        """A sample that comes out as these pixels."""

    @abstractmethod
    def _run(self, samples: Sequence[Any]) -> Tensor:
        """The finished batch. It may raise if any file is bad."""

    @abstractmethod
    def _test_file(self) -> bytes: ...

    def submit(self, sources: Sequence[Any]) -> Callable[[], Batch]:
        if not any(map(self._may_take, sources)):
            return super().submit(sources)
        return self._worker.submit(self._decode, sources).result

    def close(self) -> None:
        self._worker.shutdown()
        super().close()

    def _may_take(self, source: Any) -> bool:
        return isinstance(source, FILE)

    def _decode(self, sources: Sequence[Any]) -> Batch:
        def sampled(start: int) -> list[Any]:
            most = _BATCH_PIXELS // len(sources)
            return [
                self._sample(s, most) if self._may_take(s) else None for s in sources[start : start + each]
            ]

        errors: dict[int, str] = {}
        each = -(-len(sources) // self._threads)  # A job for each file would cost more than reading it.
        samples = [
            sample for part in self._pool.map(sampled, range(0, len(sources), each)) for sample in part
        ]
        if others := [row for row, found in enumerate(samples) if found is None]:
            decoded = super().submit([sources[row] for row in others])()
            if len(others) == len(sources):
                return decoded
            errors = {others[position]: cause for position, cause in decoded.errors.items()}
            for row, pixels in zip(others, decoded.pixels, strict=True):
                samples[row] = self._stand_in(pixels)
        try:
            with span("decode"):
                return Batch(self._run(samples), errors)
        except Exception as error:  # The libraries raise many types, and do not say which file it was.
            log.warning(
                "the %s feed rejected a batch, so the host decodes it: %s", self.name, one_line(error)
            )
            return super().submit(sources)()

    def _matches_host(self, file: bytes) -> bool:
        found = self._run([self._sample(file, _BATCH_PIXELS)])
        found = found if self._device is None else download_foreign(found)
        return np.abs(found[0].astype(int) - self.media.read(file)).mean() <= self.tolerance
