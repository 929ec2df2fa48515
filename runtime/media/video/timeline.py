"""When each frame of a file is shown, and which packets it needs. It comes from the packets alone.

Headers are not trusted for this: frame counts are missing or wrong, and rates vary.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from edge.runtime.errors import InputError

_MAX_REORDERING = 64
"""No codec moves a frame further than this, so a stamp that does is a jump of the clock."""

_ENTRY = np.dtype([("stamp", "f8"), ("length", "f8"), ("key", "?"), ("hidden", "?")])


class Run(NamedTuple):
    """Packets `first` to `last`, decoded from a keyframe, give the frames with these numbers."""

    first: int
    last: int
    numbers: list[int]


class Timeline:
    """Frames are numbered in the order that they are shown, and packets in the order that they are stored."""

    def __init__(self, packets: Iterable[Any], stream: Any) -> None:
        entries = np.fromiter(
            (
                (np.nan if p.pts is None else p.pts, p.duration or 0, p.is_keyframe, p.is_discard)
                for p in packets
            ),
            _ENTRY,
        )
        tick, period = float(stream.time_base), 1 / float(stream.guessed_rate or 25)
        stamps = entries["stamp"] * tick
        if np.isnan(stamps[1:]).all() or _jumps(stamps[~np.isnan(stamps)]):
            stamps = np.nan_to_num(stamps[:1]) + period * np.arange(len(entries))
        self.packets = len(entries)
        self._keys = np.flatnonzero(entries["key"]) if entries["key"].any() else np.zeros(1, int)
        # An edit list hides frames, and a recording that starts between keyframes cannot show its first.
        shown = np.flatnonzero(~entries["hidden"] & ~np.isnan(stamps))
        shown = shown[shown >= self._keys[0]]
        if len(shown) and shown[0] == self._keys[0]:
            shown = shown[stamps[shown] >= stamps[shown[0]]]
        if not len(shown):
            raise InputError("the video has no frames")
        self._packet_of = shown[stamps[shown].argsort(kind="stable")]
        self._stamps = stamps
        self.start = float(stamps[self._packet_of[0]])
        self.times = stamps[self._packet_of] - self.start
        self.last_length = float(entries["length"][self._packet_of[-1]] * tick or period)
        self.duration = float(self.times[-1] + self.last_length)
        in_order = bool((np.diff(self._packet_of) > 0).all())
        self.blind = in_order and bool(stream.codec_context.has_b_frames)
        """As in AVI, the decoder may reorder frames while the stamps do not say how."""

    def showing(self, times: np.ndarray) -> np.ndarray:
        """The number of the frame that is on screen at each time."""
        return self.times.searchsorted(times + 1e-6, "right") - 1

    def numbers(self) -> np.ndarray:
        """Each packet's frame number, or -1 if it shows none."""
        numbers = np.full(self.packets, -1)
        numbers[self._packet_of] = np.arange(len(self._packet_of))
        return numbers

    def first_from(self, packet: int) -> int:
        """In a blind timeline, the number of the first frame that decoding from this keyframe gives."""
        return int(self._packet_of.searchsorted(packet))

    def runs(self, numbers: Sequence[int]) -> Iterator[Run]:
        """The least decoding that gives these frames, whose numbers must rise."""
        run = None
        for number in numbers:
            packet = int(self._packet_of[number])
            place = self._keys.searchsorted(packet, "right") - 1
            if place and self._stamps[self._keys[place]] > self._stamps[packet]:
                place -= 1  # Shown before its keyframe, it also leans on the group before.
            first = int(self._keys[place])
            last = packet + int(np.isnan(self._stamps[packet + 1 : packet + 2]).any())  # Its second field.
            if self.blind:
                last = int(self._keys[place + 1] if place + 1 < len(self._keys) else self.packets) - 1
            if run and first <= run.last:
                run.numbers.append(number)
                run = run._replace(last=max(run.last, last))
                continue
            if run:
                yield run
            run = Run(first, last, [number])
        if run:
            yield run


def _jumps(stamps: np.ndarray) -> bool:
    moved = np.abs(stamps.argsort(kind="stable") - np.arange(len(stamps)))
    return bool((moved > _MAX_REORDERING).any())
