"""The DALI feeds decode and resize on the GPU. Files that DALI would misread join the batch from the host."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types

from edge.runtime.backends.contract import Tensor
from edge.runtime.errors import EdgeError, one_line
from edge.runtime.feeds.host import Batch, HostFeed
from edge.runtime.gpu import DeviceArray, download_foreign
from edge.runtime.machine import usable_cores
from edge.runtime.media import Clips, Images, Media
from edge.runtime.sources import FILE
from edge.runtime.tracing import span

log = logging.getLogger(__name__)

Sample = dict[str, np.ndarray]
"""One row, by the name of the pipeline's input."""

_FILTERS = {"bilinear": "INTERP_LINEAR", "bicubic": "INTERP_CUBIC", "lanczos": "INTERP_LANCZOS3"}
_BATCH_PIXELS = 1 << 29
"""DALI holds a batch at full size, so files beyond this total are reduced on the host."""


class DaliFeed(HostFeed, ABC):
    """With `device=None` the same pipeline runs on the CPU."""

    name = "dali"
    tolerance = 1.0
    """The mean difference from the host that it may show on a test file, in levels."""

    def __init__(self, media: Media, batch_size: int, device: int | None) -> None:
        super().__init__(media)
        self._batch_size, self._device = batch_size, device
        self._decoder = "cpu" if device is None else "mixed"
        self._pipeline: Any = None
        self._worker = ThreadPoolExecutor(1, "edge-dali")
        self._worker.submit(self._self_test).result()

    @abstractmethod
    def _graph(self) -> Any:
        """Defines the pipeline, and returns its output."""

    @abstractmethod
    def _sample(self, source: Any, max_pixels: int) -> Sample | None:
        """None unless it is a file that DALI reads as the host does."""

    @abstractmethod
    def _stand_in(self, pixels: np.ndarray) -> Sample:
        """A sample that comes out as these pixels."""

    @abstractmethod
    def _test_file(self) -> bytes: ...

    def submit(self, sources: Sequence[Any]) -> Callable[[], Batch]:
        if not any(isinstance(source, FILE) for source in sources):
            return super().submit(sources)
        return self._worker.submit(self._decode, sources).result

    def close(self) -> None:
        self._worker.shutdown()
        self._pipeline = None
        super().close()

    def _decode(self, sources: Sequence[Any]) -> Batch:
        def sample(source: Any) -> Any:
            return self._sample(source, _BATCH_PIXELS // len(sources)) if isinstance(source, FILE) else None

        errors: dict[int, str] = {}
        samples = list(self._pool.map(sample, sources))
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
        except RuntimeError as error:
            # One bad file ends a pipeline for good, and the error does not say which it was.
            log.warning("DALI rejected a batch, which the host decodes instead: %s", one_line(error))
            self._pipeline = None
            return super().submit(sources)()

    def _run(self, samples: Sequence[Any]) -> Tensor:
        if self._pipeline is None:
            self._pipeline = self._build()
        for name in samples[0]:
            self._pipeline.feed_input(name, [sample[name] for sample in samples])
        (images,) = self._pipeline.run()  # Given no stream, it returns finished results.
        tensor = images.as_tensor()
        if self._device is None:
            return np.array(tensor)
        return DeviceArray(tensor.data_ptr(), tuple(tensor.shape()), np.dtype(np.uint8), (images, tensor))

    def _build(self) -> Any:
        threads = min(usable_cores(), 16)
        pipeline = Pipeline(
            self._batch_size, threads, self._device, prefetch_queue_depth=1, exec_dynamic=True
        )
        with pipeline:
            pipeline.set_outputs(self._graph())
        pipeline.build()
        return pipeline

    def _resized(self, pictures: Any) -> Any:
        """These settings reproduce Pillow's filters."""
        assert isinstance(self.media, (Images, Clips))
        kind, size = getattr(types.DALIInterpType, _FILTERS[self.media.filter]), self.media.shape[-3:-1]
        return fn.resize(pictures, size=size, interp_type=kind, antialias=True, subpixel_scale=False)

    def _self_test(self) -> None:
        file = self._test_file()
        found = self._run([self._sample(file, _BATCH_PIXELS)])
        found = found if self._device is None else download_foreign(found)
        if np.abs(found[0].astype(int) - self.media.read(file)).mean() > self.tolerance:
            raise EdgeError("it decodes a test file differently from the host")
