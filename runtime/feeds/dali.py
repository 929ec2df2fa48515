"""The DALI feed: JPEGs are decoded and resized on the GPU. Other files join the batch from the host."""

import io
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types
from PIL import Image

from edge.runtime.backends.contract import Tensor
from edge.runtime.errors import EdgeError, InputError, one_line
from edge.runtime.feeds.host import Batch, HostFeed
from edge.runtime.gpu import DeviceArray, download_foreign
from edge.runtime.images import FILE, model_pixels, open_image
from edge.runtime.machine import usable_cores

log = logging.getLogger(__name__)

_BATCH_PIXELS = 1 << 29
"""DALI holds a batch at full size, so files beyond this total are reduced on the host."""


class DaliFeed(HostFeed):
    """With `device=None` the same pipeline runs on the CPU."""

    name = "dali"

    def __init__(self, image_size: int, batch_size: int, device: int | None) -> None:
        super().__init__(image_size)
        self._batch_size, self._device = batch_size, device
        self._pipeline: Any = None
        self._worker = ThreadPoolExecutor(1, "edge-dali")
        self._worker.submit(self._self_test).result()

    def submit(self, sources: Sequence[Any]) -> Callable[[], Batch]:
        if not any(isinstance(source, FILE) for source in sources):
            return super().submit(sources)
        return self._worker.submit(self._decode, sources).result

    def close(self) -> None:
        self._worker.shutdown()
        self._pipeline = None
        super().close()

    def _decode(self, sources: Sequence[Any]) -> Batch:
        errors: dict[int, str] = {}
        files = [_plain_jpeg(source, _BATCH_PIXELS // len(sources)) for source in sources]
        others = [row for row, file in enumerate(files) if file is None]
        if others:
            decoded = super().submit([sources[row] for row in others])()
            errors = {others[position]: cause for position, cause in decoded.errors.items()}
            for row, pixels in zip(others, decoded.pixels, strict=True):
                files[row] = _encoded(pixels, "BMP")
        try:
            return Batch(self._run(files), errors)
        except RuntimeError as error:
            # One bad file ends a pipeline for good, and the error does not say which it was.
            log.warning("DALI rejected a batch, which the host decodes instead: %s", one_line(error))
            self._pipeline = None
            return super().submit(sources)()

    def _run(self, files: Sequence[Any]) -> Tensor:
        if self._pipeline is None:
            self._pipeline = self._build()
        self._pipeline.feed_input("files", [np.frombuffer(file, np.uint8) for file in files])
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
            files = fn.external_source(name="files", dtype=types.DALIDataType.UINT8, ndim=1)
            images = fn.decoders.image(
                files,
                device="cpu" if self._device is None else "mixed",
                output_type=types.DALIImageType.RGB,
                jpeg_fancy_upsampling=True,
            )
            size = [self.image_size] * 2
            # These settings reproduce Pillow's bilinear filter.
            resized = fn.resize(
                images,
                size=size,
                interp_type=types.DALIInterpType.INTERP_LINEAR,
                antialias=True,
                subpixel_scale=False,
            )
            pipeline.set_outputs(resized)
        pipeline.build()
        return pipeline

    def _self_test(self) -> None:
        jpeg = _encoded(np.asarray(Image.radial_gradient("L").convert("RGB")), "JPEG")
        found = self._run([jpeg])
        found = found if self._device is None else download_foreign(found)
        if np.abs(found[0].astype(int) - model_pixels(jpeg, self.image_size)).mean() > 1:
            raise EdgeError("it decodes a test image differently from the host")


def _plain_jpeg(source: Any, max_pixels: int) -> bytes | None:
    """The file's bytes, if it is a JPEG that DALI reads as the host does."""
    if not isinstance(source, FILE):
        return None
    try:
        with open_image(source) as image:
            if image.format not in ("JPEG", "MPO") or image.mode not in ("RGB", "L"):
                return None
            if image.width * image.height > max_pixels or b"Orientation" in image.info.get("xmp", b""):
                return None
            data = source if isinstance(source, bytes) else Path(source).read_bytes()
    except InputError:
        return None
    return data if data.endswith(b"\xff\xd9") else None  # DALI would fill in a cut file without a word.


def _encoded(pixels: np.ndarray, file_format: str) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, file_format)
    return buffer.getvalue()
