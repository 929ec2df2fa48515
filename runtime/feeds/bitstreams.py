"""Tells from a clip's packets whether it is undamaged, keeps one size, and can start at each keyframe."""

from collections.abc import Iterator, Sequence
from typing import Any

_START_CODE = b"\0\0\1"
_ZEROED = bytes(32)
"""No H.264 or HEVC packet can hold this, so it is a lost sector."""


def is_steady(packets: Sequence[Any], codec: Any) -> bool:
    if any(_ZEROED in bytes(packet) for packet in packets):
        return False
    if codec.name == "vp9":
        return all(_keeps_vp9_size(bytes(memoryview(packet)[:9]), codec) for packet in packets)
    return _has_steady_keyframes([packet for packet in packets if packet.is_keyframe], codec)


def _has_steady_keyframes(keyframes: Sequence[Any], codec: Any) -> bool:
    """In H.264 and HEVC a new size needs a new sequence parameter set (SPS), and a keyframe."""
    is_h264, header = codec.name == "h264", codec.extradata or b""
    sps, random_access = (7, {5}) if is_h264 else (33, {19, 20, 21})
    framed = header.startswith(b"\1")
    for packet in keyframes:
        units = list(_framed_units(bytes(packet)) if framed else bytes(packet).split(_START_CODE)[1:])
        kinds = [(unit[0] & 0x1F if is_h264 else unit[0] >> 1 & 0x3F) if unit else None for unit in units]
        parameters = (unit.rstrip(b"\0") for unit, kind in zip(units, kinds, strict=True) if kind == sps)
        if packet.has_sidedata("new_extradata") or any(unit not in header for unit in parameters):
            return False
        if random_access.isdisjoint(kinds):
            return False  # As with intra refresh.
    return bool(keyframes)


def _framed_units(data: bytes) -> Iterator[bytes]:
    """The NAL units of a packet in which each follows its length."""
    place = 0
    while place < len(data):
        start = place + 4
        place = start + int.from_bytes(data[place:start], "big")
        yield data[start:place]


def _keeps_vp9_size(header: bytes, codec: Any) -> bool:
    """A keyframe states its size. Any other frame may do so too, in place of taking a reference frame's."""
    bits = f"{int.from_bytes(header.ljust(9, bytes(1)), 'big'):072b}"
    repeats, leans, shown, resilient = (bit == "1" for bit in bits[4:8])
    if repeats:
        return True
    if not leans:
        return (int(bits[36:52], 2) + 1, int(bits[52:68], 2) + 1) == (codec.width, codec.height)
    intra_only = not shown and bits[8] == "1"
    # The flags that say whose size it takes follow 8 bits of slots to refresh, and 12 of references.
    flags = 8 + (not shown) + 2 * (not resilient) + 8 + 12
    return not intra_only and "1" in bits[flags : flags + 3]
