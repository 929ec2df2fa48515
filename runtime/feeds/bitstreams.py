"""Tells from a clip's packets whether it is undamaged, keeps one size, and can start at each keyframe."""

from collections.abc import Sequence
from typing import Any

from edge.runtime.media.video.bitstream import nal_units

_SPS_TYPES = {"h264": 7, "hevc": 33}
_RANDOM_ACCESS_TYPES = {"h264": {5}, "hevc": {19, 20, 21}}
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
    header = codec.extradata or b""
    sps, random_access = _SPS_TYPES[codec.name], _RANDOM_ACCESS_TYPES[codec.name]
    for packet in keyframes:
        units = list(nal_units(packet, codec))
        parameters = (unit.rstrip(b"\0") for kind, unit in units if kind == sps)
        if packet.has_sidedata("new_extradata") or any(unit not in header for unit in parameters):
            return False
        if random_access.isdisjoint(kind for kind, _ in units):
            return False  # As with intra refresh.
    return bool(keyframes)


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
