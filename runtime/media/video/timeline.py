"""When each frame of a file is shown, and which packets it needs. It comes from the packets alone.

Headers are not trusted for this: frame counts are missing or wrong, and rates vary.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from edge.runtime.errors import InputError
from edge.runtime.media.video.containers import Demuxer
from edge.runtime.media.video.recording import Schedule

_MAX_REORDERING = 64
"""No codec moves a frame further than this, so stamps that do mean nothing."""
_BROADCAST_FORMATS = ("mpegts", "mpeg", "flv", "dhav")
"""Their stamps are a sender's clock. In the others, a long gap is a picture that stays on screen."""
_LONGEST_GAP = 10.0
"""Seconds. FFmpeg, too, takes a longer gap in a broadcast for a jump of the clock."""

_ENTRY = np.dtype([("stamp", "f8"), ("length", "f8"), ("key", "?"), ("hidden", "?")])


class Run(NamedTuple):
    """Packets `first` to `last`, decoded from a keyframe, give the frames with these numbers."""

    first: int
    last: int
    numbers: list[int]


def list_packets(packets: Iterable[Any]) -> np.ndarray:
    """What a timeline needs of each."""
    entries = (
        (np.nan if p.pts is None else p.pts, p.duration or 0, p.is_keyframe, p.is_discard) for p in packets
    )
    return np.fromiter(entries, _ENTRY)


class Timeline:
    """Frames are numbered in the order that they are shown, and packets in the order that they are stored."""

    def __init__(self, entries: np.ndarray, demuxer: Demuxer) -> None:
        stream = demuxer.stream
        tick, period = float(stream.time_base), 1 / float(stream.guessed_rate or 25)
        stated = entries["stamp"] * tick
        stamps = _spliced(stated, entries, period, demuxer.format in _BROADCAST_FORMATS)
        if np.isnan(stamps[1:]).all() or _shuffled(stamps[~np.isnan(stamps)]):
            stamps = np.nan_to_num(stamps[:1]) + period * np.arange(len(entries))
        self.restamped = stamps is not stated
        """Whether the file's own stamps would not do."""
        self.packets = len(entries)
        self.keys = np.flatnonzero(entries["key"]) if entries["key"].any() else np.zeros(1, int)
        # An edit list hides frames, and a recording that starts between keyframes cannot show its first.
        shown = np.flatnonzero(~entries["hidden"] & ~np.isnan(stamps))
        shown = shown[shown >= self.keys[0]]
        if len(shown) and shown[0] == self.keys[0]:
            shown = shown[stamps[shown] >= stamps[shown[0]]]
        if not len(shown):
            raise InputError("the video has no frames")
        self._packet_of = shown[stamps[shown].argsort(kind="stable")]
        self._stamps = stamps
        times, sound_start = stamps[self._packet_of], demuxer.sound_start()
        times -= times[0] if sound_start is None else min(times[0], sound_start)
        # In an MP4 that reorders frames, a packet's length may be that of a pause before it.
        self.last_length = float(entries["length"][[self._packet_of[-1], shown[-1]]].min() * tick or period)
        self.schedule = Schedule(times, float(times[-1] + self.last_length))
        in_order = bool((np.diff(self._packet_of) > 0).all())
        self.blind = in_order and bool(stream.codec_context.has_b_frames)
        """As in AVI, the decoder may reorder frames while the stamps do not say how."""
        self.numbers = np.full(self.packets, -1)
        """Each packet's frame number, or -1 if it shows none."""
        self.numbers[self._packet_of] = np.arange(len(self._packet_of))

    def key_before(self, number: int, further: int = 0) -> int:
        """The packet that decoding must start at to give this frame, or the one `further` keyframes back."""
        packet = self._packet_of[number]
        place = self.keys.searchsorted(packet, "right") - 1
        if self._stamps[self.keys[place]] > self._stamps[packet]:
            place -= 1  # Shown before its keyframe, it also leans on the group before.
        return int(self.keys[max(place - further, 0)])

    def cheapest(self, times: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
        """Frames within `tolerance` seconds of these rising times, moved only where that spares decoding.

        Decoding runs from a keyframe to the last frame that is wanted before the next. That frame becomes a
        keyframe if one is near enough, and otherwise the earliest allowed.
        """
        schedule = self.schedule
        exact, latest = schedule.showing(times), schedule.showing(times + tolerance)
        earliest = np.minimum(schedule.times.searchsorted(times - tolerance - 1e-6), exact)

        keys = np.sort([-1, *self.numbers[self.keys], len(schedule.times)])
        group = keys.searchsorted(exact, "right")
        before, after = keys[group - 1], keys[group]
        nearer_after = (before < earliest) | (after - exact < exact - before)
        moved = np.where((after <= latest) & nearer_after, after, np.maximum(before, earliest))

        passed_on_the_way = np.append(moved[1:] < after[:-1], False)
        return np.where(passed_on_the_way, exact, moved)

    def runs(self, numbers: Sequence[int]) -> Iterator[Run]:
        """The least decoding that gives these frames, whose numbers must rise."""
        run = None
        for number in numbers:
            first, last = self.key_before(number), self._last_needed(int(self._packet_of[number]))
            if run and first <= run.last:
                run.numbers.append(number)
                run = run._replace(last=max(run.last, last))
                continue
            if run:
                yield run
            run = Run(first, last, [number])
        if run:
            yield run

    def _last_needed(self, packet: int) -> int:
        if not self.blind:
            return packet + int(np.isnan(self._stamps[packet + 1 : packet + 2]).any())  # Its second field.
        following = self.keys.searchsorted(packet, "right")
        return int(self.keys[following] if following < len(self.keys) else self.packets) - 1


def _spliced(stamps: np.ndarray, entries: np.ndarray, period: float, broadcast: bool) -> np.ndarray:
    """Wherever the clock jumps or starts again, what follows is moved to the end of what came before."""
    known = np.flatnonzero(~entries["hidden"] & ~np.isnan(stamps))
    steps = np.diff(times := stamps[known])
    jumps = entries["key"][known[1:]] & (steps < 0)  # A keyframe is shown after all that is stored before it.
    if broadcast:
        jumps |= (steps > max(_LONGEST_GAP, 2 * period)) | (steps < -_MAX_REORDERING / 4 * period)
    if not jumps.any():
        return stamps
    firsts = np.append(0, np.flatnonzero(jumps) + 1)
    starts, ends = np.minimum.reduceat(times, firsts), np.maximum.reduceat(times, firsts) + period
    shifts = np.append(0, np.cumsum(ends[:-1] - starts[1:]))
    return stamps + shifts[known[firsts[1:]].searchsorted(np.arange(len(stamps)), "right")]


def _shuffled(stamps: np.ndarray) -> bool:
    moved = np.abs(stamps.argsort(kind="stable") - np.arange(len(stamps)))
    return bool((moved > _MAX_REORDERING).any())
