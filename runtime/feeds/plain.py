"""Tells the files that a GPU's decoders read as the host does, and makes some to test them with."""

import io
import os
import struct
from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from edge.runtime.errors import InputError
from edge.runtime.media.sources import file_length

_MAX_BYTES = 32 << 20
_HUFFMAN_FRAMES, _APP1, _ADOBE, _SCAN = (0xC0, 0xC1, 0xC2), 0xE1, 0xEE, 0xDA
BT601, BT709, _FULL_RANGE = (2, 5, 6), 1, 2
"""FFmpeg's numbers. The first are for the colour matrix that every decoder applies, and for none stated."""
_SIDES = range(144, 4097, 2)
"""What NVDEC takes in each codec."""


def plain_jpeg(source: Any, max_pixels: int) -> bytes | None:
    """Its bytes, if it is a whole YCbCr or grey JPEG. Pillow is slower to say so than a GPU decodes."""
    try:
        data, place, fits = _contents(source), 2, False
        # A GPU would fill in a cut file without a word.
        while data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9"):
            mark, kind, length = struct.unpack_from(">BBH", data, place)
            start, place = place + 4, place + 2 + length
            if mark != 0xFF or kind == _SCAN:
                return data if fits and mark == 0xFF else None
            if kind in _HUFFMAN_FRAMES:
                bits, height, width, channels, first = struct.unpack_from(">BHHBB", data, start)
                fits = (
                    bits == 8
                    and channels in (1, 3)
                    and first != ord("R")
                    and 0 < width * height <= max_pixels
                )
            elif (
                kind == _APP1
                and data.startswith(b"http", start)
                and data.find(b"Orientation", start, place) > 0
            ):
                break  # Only the host reads an orientation from XMP.
            elif kind == _ADOBE and data[start + 11 : start + 12] == b"\0":
                break
    except (OSError, ValueError, struct.error):
        pass
    return None


def plain_clip(
    source: Any, count: int, codecs: Collection[str], matrices: Collection[int], max_pixels: int
) -> tuple[bytes, np.ndarray] | None:
    """Its bytes and the numbers of its `count` frames, if it is upright 8-bit 4:2:0 with whole timestamps."""
    from edge.runtime.media.video.files import VideoFile
    from edge.runtime.media.video.frames import orientation, reading

    try:
        with VideoFile(data := _contents(source)) as video, reading():
            codec, timeline = video.stream.codec_context, video.timeline
            plain = (
                codec.name in codecs
                and codec.width in _SIDES
                and codec.height in _SIDES
                and codec.width * codec.height * count <= max_pixels
                and not timeline.blind
                and len(timeline.times) == timeline.packets
                and (first := next(video.frames([0]))).format.name == "yuv420p"
                and first.colorspace in matrices
                and first.color_range != _FULL_RANGE
                and orientation(first) == (False, 1, 1)
            )
            return (data, video.spread(count)) if plain else None
    except (OSError, ValueError):
        return None


def encoded(image: Image.Image, file_format: str) -> bytes:
    image.save(buffer := io.BytesIO(), file_format)
    return buffer.getvalue()


def ramps(turn: int = 0) -> Image.Image:
    """Each channel rises in another direction, so a swap or a turn shows."""
    ramp = Image.linear_gradient("L").point(lambda level: 64 + level // 2)
    return Image.merge("RGB", [ramp.rotate(90 * (turn + channel)) for channel in range(3)])


@cache
def small_clip(container: str, codec: str, matrix: int = BT601[1]) -> bytes:
    import av

    with av.open(buffer := io.BytesIO(), "w", container) as file:
        stream: Any = file.add_stream(codec, 4, width=256, height=256)
        stream.codec_context.colorspace, stream.codec_context.max_b_frames = matrix, 0
        for turn in range(4):
            frame = av.VideoFrame.from_ndarray(np.asarray(ramps(turn)))
            file.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace=matrix)))
        file.mux(stream.encode())
    return buffer.getvalue()


def _contents(source: Any) -> bytes:
    if file_length(source) > _MAX_BYTES:
        raise InputError("it is left to the host")
    if isinstance(source, bytes):
        return source
    with open(os.fspath(source), "rb", buffering=0) as file:  # noqa: PTH123 - a Path takes longer to make
        return file.readall()
