"""DALI decodes plain clips, with NVDEC on a GPU. The host's timeline says which frames."""

import io
from functools import cache
from pathlib import Path
from typing import Any

import av
import numpy as np
from nvidia.dali import fn, types
from PIL import Image

from edge.runtime.errors import InputError
from edge.runtime.feeds.dali import DaliFeed, Sample
from edge.runtime.video.files import VideoFile
from edge.runtime.video.frames import orientation, reading

_CODECS = {"cpu": {"vp8", "vp9"}, "mixed": {"h264", "hevc", "vp9"}}
_BT601 = (2, 5, 6)
"""FFmpeg's numbers for the only colour matrix that DALI applies, and for none stated."""
_FULL_RANGE = 2
_SIDES = range(144, 4097, 2)
"""What NVDEC takes in each of those codecs."""
_MAX_BYTES = 32 << 20


class DaliClipFeed(DaliFeed):
    tolerance = 2.0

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
        try:
            with VideoFile(source) as video, reading():
                if not self._is_plain(video, max_pixels // self.media.shape[0]):
                    return None
                frames = video.spread(self.media.shape[0]).astype(np.int32)
                data = source if isinstance(source, bytes) else Path(source).read_bytes()
        except InputError:
            return None
        return {
            "file": np.frombuffer(data, np.uint8),
            "frames": frames,
            "keep": _level(1),
            "hosted": _level(0),
        }

    def _is_plain(self, video: VideoFile, max_pixels: int) -> bool:
        codec, timeline = video.stream.codec_context, video.timeline
        return (
            codec.name in _CODECS[self._decoder]
            and video.bytes <= _MAX_BYTES
            and codec.width in _SIDES
            and codec.height in _SIDES
            and codec.width * codec.height <= max_pixels
            and not timeline.blind
            and len(timeline.times) == timeline.packets
            and (first := next(video.frames([0]))).format.name == "yuv420p"
            and first.colorspace in _BT601
            and first.color_range != _FULL_RANGE
            and orientation(first) == (False, 1, 1)
        )

    def _stand_in(self, pixels: np.ndarray) -> Sample:
        """Every row must decode something, so it decodes one small frame and throws it away."""
        file, frames = np.frombuffer(_small_clip(), np.uint8), np.zeros(1, np.int32)
        return {"file": file, "frames": frames, "keep": _level(0), "hosted": pixels}

    def _test_file(self) -> bytes:
        return _small_clip()


def _level(value: int) -> np.ndarray:
    return np.full((1, 1, 1, 1), value, np.uint8)


@cache
def _small_clip() -> bytes:
    buffer, ramp = io.BytesIO(), Image.linear_gradient("L").point(lambda level: 64 + level // 2)
    with av.open(buffer, "w", "webm") as container:
        stream: Any = container.add_stream("libvpx-vp9", 4, {"deadline": "realtime"}, width=256, height=256)
        for turn in range(4):
            image = Image.merge("RGB", [ramp.rotate(90 * (turn + channel)) for channel in range(3)])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(image))))
        container.mux(stream.encode())
    return buffer.getvalue()
