"""What FFmpeg does not say of an H.264 or HEVC stream, read from its NAL units."""

from collections.abc import Iterator
from typing import Any

_IDR_TYPES = {"h264": {5}, "hevc": {19, 20}}
_START_CODE = b"\0\0\1"


def nal_units(packet: Any, codec: Any) -> Iterator[tuple[int, bytes]]:
    """The type and the bytes of each."""
    data = bytes(packet)
    for unit in _framed_units(data) if _is_framed(codec) else data.split(_START_CODE)[1:]:
        if unit:
            yield unit[0] & 0x1F if codec.name == "h264" else unit[0] >> 1 & 0x3F, unit


def is_idr(packet: Any, codec: Any) -> bool:
    """Whether it makes a decoder forget all earlier frames, which not every keyframe does."""
    if codec.name not in _IDR_TYPES:
        return False
    return any(kind in _IDR_TYPES[codec.name] for kind, _ in nal_units(packet, codec))


def can_skip_nonreference(codec: Any) -> bool:
    """With temporal layers, a higher one may lean on a frame that is marked as one that nothing refers to."""
    if codec.name == "hevc" and _is_framed(codec) and len(codec.extradata) > 21:
        temporal_layers = codec.extradata[21] >> 3 & 7
        return temporal_layers == 1
    return codec.name == "h264"


def _is_framed(codec: Any) -> bool:
    """Whether each unit follows its length, as in MP4, and not a start code."""
    return (codec.extradata or b"").startswith(b"\1")


def _framed_units(data: bytes) -> Iterator[bytes]:
    place = 0
    while place < len(data):
        start = place + 4
        place = start + int.from_bytes(data[place:start], "big")
        yield data[start:place]
