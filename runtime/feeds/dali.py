"""The DALI feeds. With `device=None`, the same pipelines run on the CPU."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types
from PIL import Image

from edge.runtime.backends.contract import Tensor
from edge.runtime.feeds.device import DeviceFeed
from edge.runtime.feeds.plain import BT601, ENCODERS, encoded, plain_clip, plain_jpeg, small_clip
from edge.runtime.gpu import DeviceArray
from edge.runtime.machine import usable_cores
from edge.runtime.media import Clips, Images

Sample = dict[str, np.ndarray]
"""One row, by the name of the pipeline's input."""

_FILTERS = {"bilinear": "INTERP_LINEAR", "bicubic": "INTERP_CUBIC", "lanczos": "INTERP_LANCZOS3"}


class DaliFeed(DeviceFeed):
    name = "dali"
    _pipeline: Any = None

    @abstractmethod
    def _graph(self) -> Any:
        """Defines the pipeline, and returns its output."""

    @property
    def _decoder(self) -> str:
        return "cpu" if self._device is None else "mixed"

    def close(self) -> None:
        super().close()
        self._pipeline = None

    def _run(self, samples: Sequence[Sample]) -> Tensor:
        # One bad file ends a pipeline for good, so it is kept only if it runs.
        pipeline, self._pipeline = self._pipeline or self._build(), None
        for name in samples[0]:
            pipeline.feed_input(name, [sample[name] for sample in samples])
        (images,) = pipeline.run()  # Given no stream, it returns finished results.
        tensor, self._pipeline = images.as_tensor(), pipeline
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


class DaliImageFeed(DaliFeed):
    def _graph(self) -> Any:
        files = fn.external_source(name="file", dtype=types.DALIDataType.UINT8, ndim=1)
        rgb = types.DALIImageType.RGB
        return self._resized(
            fn.decoders.image(files, device=self._decoder, output_type=rgb, jpeg_fancy_upsampling=True)
        )

    def _sample(self, source: Any, max_pixels: int) -> Sample | None:
        return {"file": np.frombuffer(data, np.uint8)} if (data := plain_jpeg(source, max_pixels)) else None

    def _stand_in(self, pixels: np.ndarray) -> Sample:
        return {"file": np.frombuffer(encoded(Image.fromarray(pixels), "BMP"), np.uint8)}


class DaliClipFeed(DaliFeed):
    """The host's timeline says which frames."""

    tolerance = 2.0
    kinds = tuple((codec, BT601) for codec in ENCODERS)

    def _graph(self) -> Any:
        byte, whole = types.DALIDataType.UINT8, types.DALIDataType.INT32
        files = fn.external_source(name="file", dtype=byte, ndim=1)
        frames = fn.external_source(name="frames", dtype=whole, ndim=1)
        device = "cpu" if self._device is None else "gpu"
        keep, hosted = (
            fn.external_source(name=name, dtype=byte, ndim=4, layout="FHWC", device=device)
            for name in ("keep", "hosted")
        )
        decoded = fn.decoders.video(files, frames=frames, device=self._decoder)
        return self._resized(decoded) * keep + hosted

    def _sample(self, source: Any, max_pixels: int) -> Sample | None:
        found = plain_clip(source, self.media.shape[0], self.kinds, max_pixels)
        return _clip_row(*found, _level(1), _level(0)) if found else None

    def _stand_in(self, pixels: np.ndarray) -> Sample:
        """Every row must decode something, so it decodes one small frame and throws it away."""
        return _clip_row(small_clip(*self.kinds[0]), np.zeros(1), _level(0), pixels)


def _clip_row(file: bytes, frames: np.ndarray, keep: np.ndarray, hosted: np.ndarray) -> Sample:
    return {
        "file": np.frombuffer(file, np.uint8),
        "frames": frames.astype(np.int32),
        "keep": keep,
        "hosted": hosted,
    }


def _level(value: int) -> np.ndarray:
    return np.full((1, 1, 1, 1), value, np.uint8)
