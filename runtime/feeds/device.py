"""What the feeds that decode on a GPU share. Files that they would misread join the batch from the host."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from edge.runtime.backends.contract import Tensor
from edge.runtime.errors import EdgeError, one_line
from edge.runtime.feeds.host import Batch, HostFeed
from edge.runtime.feeds.plain import encoded, ramps, small_clip
from edge.runtime.gpu import download_foreign
from edge.runtime.media import Media
from edge.runtime.media.notes import name_of
from edge.runtime.media.sources import FILE
from edge.runtime.tracing import span

log = logging.getLogger(__name__)

_BATCH_PIXELS = 1 << 29
"""A batch is held at full size, so files beyond this total are reduced on the host."""


class DeviceFeed(HostFeed, ABC):
    tolerance = 1.0
    """The mean difference from the host that it may show on a test file, in levels."""
    kinds: Sequence[Any] = ("jpeg",)
    """The kinds of file that it takes. Once it has started, only those whose test file it decoded rightly."""

    def __init__(self, media: Media, batch_size: int, device: int | None) -> None:
        super().__init__(media)
        self._batch_size, self._device = batch_size, device
        self._worker = ThreadPoolExecutor(1, f"edge-{self.name}")
        try:
            self._worker.submit(self._keep_kinds_that_pass).result()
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

        each = -(-len(sources) // self._threads)  # A job for each file would cost more than reading it.
        samples = [
            sample for part in self._pool.map(sampled, range(0, len(sources), each)) for sample in part
        ]
        taken = [row for row, sample in enumerate(samples) if sample is not None]
        if not taken:
            return super().submit(sources)()
        errors: dict[int, str] = {}
        notes: dict[int, str] = {}

        def run_with_hosted(rows: list[int]) -> Batch:
            if rows:
                hosted = HostFeed.submit(self, [sources[row] for row in rows])()
                errors.update({rows[place]: cause for place, cause in hosted.errors.items()})
                notes.update({rows[place]: note for place, note in hosted.notes.items()})
                for row, pixels in zip(rows, hosted.pixels, strict=True):
                    samples[row] = self._stand_in(pixels)
            with span("decode"):
                return Batch(self._run(samples), errors, notes=notes)

        # The libraries raise many types, and do not say which file it was.
        with suppress(Exception):
            return run_with_hosted([row for row, sample in enumerate(samples) if sample is None])
        try:
            return run_with_hosted([row for row in taken if self._refuses(samples[row], sources[row])])
        except Exception as error:
            log.warning("the %s feed failed, so the host decodes the batch: %s", self.name, one_line(error))
            return super().submit(sources)()

    def _refuses(self, sample: Any, source: Any) -> bool:
        try:
            self._run([sample])
        except Exception as error:
            line = "the %s feed refused %s, so the host decodes it: %s"
            log.warning(line, self.name, name_of(source), one_line(error))
            return True
        return False

    def _keep_kinds_that_pass(self) -> None:
        faults = {kind: self._test(kind) for kind in self.kinds}
        self.kinds = [kind for kind, fault in faults.items() if not fault]
        if not self.kinds:
            raise EdgeError(next(iter(faults.values())))
        for kind in faults.keys() - self.kinds:
            log.debug("the %s feed leaves %s to the host: %s", self.name, kind, faults[kind])

    def _test(self, kind: Any) -> str | None:
        """What goes wrong with a test file of this kind."""
        try:
            file = encoded(ramps(), "JPEG") if kind == "jpeg" else small_clip(*kind)
            found = self._run([self._sample(file, _BATCH_PIXELS)])
            found = found if self._device is None else download_foreign(found)
            difference = np.abs(found[0].astype(int) - self.media.read(file)).mean()
        except Exception as error:
            return one_line(error)
        return "it decodes a test file differently from the host" if difference > self.tolerance else None
