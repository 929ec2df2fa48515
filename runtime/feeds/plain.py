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
from edge.runtime.feeds.bitstreams import is_steady
from edge.runtime.media import jpeg
from edge.runtime.media.colour import icc_transform
from edge.runtime.media.sources import file_length

BT601, BT709 = 5, 1
"""FFmpeg's numbers for colour matrices."""
ENCODERS = {"h264": ("mp4", "libx264"), "hevc": ("mp4", "libx265"), "vp9": ("webm", "libvpx-vp9")}
"""The codecs that a GPU may be given, with the container and the encoder of a test clip."""

ClipKind = tuple[str, int]
"""A codec and a colour matrix."""

_MAX_BYTES = 32 << 20
_ICC = b"ICC_PROFILE\0"
_LIKE_BT601, _FULL_RANGE = (2, 5, 6), 2
"""FFmpeg's numbers. The first include the one for no matrix stated."""
_INDEXED_FORMATS = ("mov", "matroska", "avi")
"""GPU decoders seek by a container's index, which a raw stream or a broadcast lacks."""
_SIDES = range(144, 4097, 2)
"""What NVDEC takes in each codec."""


def plain_jpeg(source: Any, max_pixels: int) -> bytes | None:
    """Its bytes, if it is a whole sRGB or grey JPEG. Pillow is slower to say so than a GPU decodes."""
    try:
        data, mode, profile = _contents(source), None, b""
        if not (data.startswith(jpeg.START) and data.endswith(jpeg.END)):
            return None  # A GPU would fill in a cut file without a word.
        for marker, start, end in jpeg.segments(data):
            if marker == jpeg.SCAN:
                return data if mode and not (profile and icc_transform(profile, mode)) else None
            if marker in jpeg.HUFFMAN_FRAMES:
                bits, height, width, channels, first = struct.unpack_from(">BHHBB", data, start)
                fits = bits == 8 and first != ord("R") and 0 < width * height <= max_pixels
                mode = {1: "L", 3: "RGB"}.get(channels) if fits else None
            elif marker == jpeg.APP2 and data.startswith(_ICC, start):
                profile += data[start + len(_ICC) + 2 : end]
            elif marker == jpeg.APP1 and data.startswith(b"http", start):
                if data.find(b"Orientation", start, end) > 0:
                    break  # Only the host reads an orientation from XMP.
            elif marker == jpeg.ADOBE and data[start + 11 : start + 12] == b"\0":
                break
    except (OSError, ValueError, struct.error):
        pass
    return None


def plain_clip(
    source: Any, count: int, kinds: Collection[ClipKind], max_pixels: int
) -> tuple[bytes, np.ndarray] | None:
    """Its bytes and the numbers of its `count` frames, if it is of these kinds and has nothing unusual."""
    from edge.runtime.media.video.files import VideoFile
    from edge.runtime.media.video.frames import reading

    try:
        with VideoFile(data := _contents(source)) as video, reading():
            codec = video.demuxer.stream.codec_context
            name, size = codec.name, (codec.width, codec.height)
            plain = (
                any(name == known for known, _ in kinds)
                and all(side in _SIDES for side in size)
                and codec.width * codec.height * count <= max_pixels
                and _is_plain_file(video)
                and _is_plain_frame(first := next(video.frames([0])))
                and (first.width, first.height) == size
                and (name, BT601 if first.colorspace in _LIKE_BT601 else first.colorspace) in kinds
                and not video.note
            )
            return (data, video.sample(count)) if plain else None
    except (OSError, ValueError):
        return None


def _is_plain_file(video: Any) -> bool:
    """Whether each packet is one whole frame of one size, which its stamp finds."""
    codec, timeline = video.demuxer.stream.codec_context, video.timeline
    return (
        video.demuxer.format in _INDEXED_FORMATS
        and not (video.note or timeline.blind or timeline.restamped)
        and len(video.schedule.times) == timeline.packets
        and is_steady(video.kept, codec)
    )


def _is_plain_frame(frame: Any) -> bool:
    from edge.runtime.media.video.frames import colour_space, orientation

    return (
        frame.format.name == "yuv420p"
        and frame.color_range != _FULL_RANGE
        and colour_space(frame).is_ordinary
        and not frame.interlaced_frame
        and orientation(frame) == (False, 1, 1)
    )


def encoded(image: Image.Image, file_format: str) -> bytes:
    image.save(buffer := io.BytesIO(), file_format)
    return buffer.getvalue()


def ramps(turn: int = 0) -> Image.Image:
    """Each channel rises in another direction, so a swap or a turn shows."""
    ramp = Image.linear_gradient("L").point(lambda level: 64 + level // 2)
    return Image.merge("RGB", [ramp.rotate(90 * (turn + channel)) for channel in range(3)])


@cache
def small_clip(codec: str, matrix: int = BT601) -> bytes:
    import av

    container, encoder = ENCODERS[codec]
    options = {"x265-params": "log-level=none:pools=none:bframes=0"} if codec == "hevc" else {}
    with av.open(buffer := io.BytesIO(), "w", container) as file:
        stream: Any = file.add_stream(encoder, 4, options, width=256, height=256)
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
