"""The feeds for a GPU with no DALI: nvImageCodec or PyNvVideoCodec decodes, and our kernel resizes."""

import math
import threading
import weakref
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np

from edge.cpp_ext.library import View, load_library
from edge.runtime.errors import EdgeError
from edge.runtime.feeds.device import DeviceFeed
from edge.runtime.feeds.plain import (
    BT601,
    BT709,
    ENCODERS,
    plain_clip,
    plain_jpeg,
)
from edge.runtime.gpu import CAPTURE_LOCK, DeviceArray, Gpu, call, foreign_layout
from edge.runtime.media import Clips, Images
from edge.runtime.media.images import MAX_PIXELS

_NVDEC_THREADS = 8


class _Lease:
    """While it lives, a block of device memory is in use."""


class ResizingFeed(DeviceFeed):
    """It also resizes the GPU arrays that a caller hands over."""

    name = "nvidia"
    media: Images | Clips

    def __init__(self, media: Images | Clips, batch_size: int, device: int | None) -> None:
        if device is None:
            raise EdgeError("it needs a GPU backend")
        self._library, self._gpu = load_library(), Gpu(device)
        self._spare: dict[int, list[DeviceArray]] = defaultdict(list)
        super().__init__(media, batch_size, device)

    def hold(self, source: Any) -> Any:
        try:
            picture = rgb_view(source) if isinstance(self.media, Images) else None
            picture = picture if picture and self._gpu.can_read(picture.pointer) else None
        except (EdgeError, RuntimeError, TypeError):  # The host's reader says what is wrong with it.
            picture = None
        if not picture:
            return super().hold(source)
        with self._gpu.current():
            with CAPTURE_LOCK:
                call("cuCtxSynchronize")  # Its owner does not say which stream writes it.
            self._resize([picture], [(row := self._rows(1)).pointer])
        return row

    def close(self) -> None:
        super().close()
        self._gpu.close()

    def _may_take(self, source: Any) -> bool:
        return isinstance(source, DeviceArray) or super()._may_take(source)

    def _pixels(self, held: Any, threads: int) -> np.ndarray:
        if not isinstance(held, DeviceArray):
            return super()._pixels(held, threads)
        with self._gpu.current():
            return self._gpu.download(held)[0]

    def _stand_in(self, pixels: np.ndarray) -> np.ndarray:
        return pixels

    def _run(self, samples: Sequence[Any]) -> DeviceArray:
        with self._gpu.current():
            batch, files = self._rows(len(samples)), {}
            size = batch.first(1).nbytes
            for row, sample in enumerate(samples):
                if isinstance(sample, (np.ndarray, DeviceArray)):
                    self._gpu.copy(batch[row : row + 1], sample)
                else:
                    files[batch.pointer + row * size] = sample
            self._gpu.synchronize()
            if files:
                self._decode_into(files)
        return batch

    @abstractmethod
    def _decode_into(self, files: dict[int, Any]) -> None:
        """Each sample goes to the row at its address."""

    def _resize(self, pictures: Sequence[View], targets: Sequence[int]) -> None:
        self._library.resize(pictures, targets, self.media.size, self.media.filter, int(self._gpu.stream))
        self._gpu.synchronize()

    def _rows(self, count: int) -> DeviceArray:
        """Allocating would stall the GPU, so memory is used again once nothing refers to it."""
        spare = self._spare[most := 1 if count == 1 else max(count, self._batch_size)]
        try:
            memory = spare.pop()
        except IndexError:
            with CAPTURE_LOCK:
                memory = self._gpu.zeros((most, *self.media.shape), np.uint8)
        weakref.finalize(lease := _Lease(), spare.append, memory)
        return replace(memory.first(count), owner=lease)


class NvidiaImageFeed(ResizingFeed):
    @cached_property
    def _decoder(self) -> Any:
        return import_module("nvidia.nvimgcodec").Decoder(
            self._device, min(self._threads, 16), options=":fancy_upsampling=1"
        )

    def _sample(self, source: Any, max_pixels: int) -> Any:
        return source if isinstance(source, DeviceArray) else plain_jpeg(source, max_pixels)

    def _decode_into(self, files: dict[int, Any]) -> None:
        images = self._decoder.decode(list(files.values()), cuda_stream=int(self._gpu.stream))
        self._resize(_views(images, len(files)), list(files))


class NvidiaClipFeed(ResizingFeed):
    """Each thread keeps its decoder, since making one takes longer than decoding a clip."""

    tolerance = 2.0
    kinds = tuple((codec, matrix) for codec in ENCODERS for matrix in (BT601, BT709))

    def __init__(self, media: Clips, batch_size: int, device: int | None) -> None:
        self._decoders: dict[int, Any] = {}
        self._decoding = ThreadPoolExecutor(_NVDEC_THREADS, "edge-nvdec")
        super().__init__(media, batch_size, device)

    def close(self) -> None:
        self._worker.shutdown()
        self._decoding.shutdown()
        self._decoders.clear()
        super().close()

    def _sample(self, source: Any, max_pixels: int) -> tuple[bytes, np.ndarray] | None:
        return plain_clip(source, self.media.shape[0], self.kinds, max_pixels)

    def _decode_into(self, files: dict[int, Any]) -> None:
        jobs = [self._decoding.submit(self._decode_clip, row, *sample) for row, sample in files.items()]
        wait(jobs)  # None may still be writing when another's error frees the batch.
        for job in jobs:
            job.result()

    def _decode_clip(self, row: int, data: bytes, numbers: np.ndarray) -> None:
        import PyNvVideoCodec as nvc

        with self._gpu.current():
            if (decoder := self._decoders.pop(threading.get_ident(), None)) is None:
                where = self._device, int(self._gpu.context), int(self._gpu.stream)
                decoder = nvc.SimpleDecoder(data, *where, output_color_type=nvc.OutputColorType.RGB)
            else:
                decoder.reconfigure_decoder(data)
            distinct, order = np.unique(numbers, return_inverse=True)
            frames = decoder.get_batch_frames_by_index(distinct.tolist())
            views = _views([frame.cuda()[0] for frame in frames], len(distinct))
            size = math.prod(self.media.shape[1:])
            self._resize([views[index] for index in order], [row + n * size for n in range(len(order))])
            self._decoders[threading.get_ident()] = decoder


def rgb_view(source: Any) -> View | None:
    """Of a uint8 `(H, W, 3)` array on a GPU."""
    if not hasattr(source, "__cuda_array_interface__"):
        return None
    pointer, shape, strides, dtype = foreign_layout(source)
    usable = dtype == np.uint8 and shape[2:] == (3,) and 0 < shape[0] * shape[1] <= MAX_PIXELS
    return View(pointer, shape, strides, "uint8") if usable else None


def _views(pictures: Sequence[Any], wanted: int) -> list[View]:
    views = [view for picture in pictures if (view := rgb_view(picture))]
    if len(views) != wanted:
        raise EdgeError(f"{wanted - len(views)} of {wanted} pictures were not decoded")
    return views
