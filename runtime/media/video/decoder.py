"""Two ways to get a file's frames: `pick` decodes the least that it can, and `play` copes with damage."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import av
from av.video.frame import PictureType

from edge.runtime.errors import InputError
from edge.runtime.media.video.bitstream import can_skip_nonreference, is_idr
from edge.runtime.media.video.timeline import Run, Timeline


class LostFrameError(Exception):
    """Decoding has to start further back."""


class Decoder:
    """One pass over a stream's packets. Frames are asked for by numbers that rise."""

    def __init__(self, stream: Any, packets: Iterable[Any], timeline: Timeline, threads: int) -> None:
        self._codec, self._timeline = stream.codec_context, timeline
        self._codec.thread_type, self._codec.thread_count = "AUTO", threads
        self._packets, self._place = islice(packets, timeline.packets), 0
        self._threaded = threads != 1
        self._refusals = 0
        self.damaged: list[int] = []
        """The numbers of the frames that the codec refused, or had to patch."""

    def pick(self, numbers: Sequence[int]) -> Iterator[Any]:
        """Exactly these frames, each decoded from its keyframe."""
        runs = list(self._timeline.runs(numbers))
        skipping = can_skip_nonreference(self._codec) and not self._timeline.blind
        # Frames whose stamps do not give their order are counted, anew from each keyframe.
        for chain in ([run] for run in runs) if self._timeline.blind else [runs]:
            decoded = self._decode(chain, skipping)
            for wanted in (number for run in chain for number in run.numbers):
                number, frame = next((found for found in decoded if found[0] >= wanted), (None, None))
                if number != wanted or self.damaged:
                    raise LostFrameError
                yield frame

    def play(self, numbers: Sequence[int], further: int) -> Iterator[Any]:
        """What a player shows for each, if it starts `further` keyframes before the frame's own.

        It holds the picture over a lost frame. With intra refresh, a picture is whole only some time after
        the packet that is marked as a keyframe.
        """
        decoded, start, shown, upcoming = None, 0, None, None
        for wanted in numbers:
            if (key := self._timeline.key_before(wanted, further)) > self._place or decoded is None:
                to_the_end = Run(key, self._timeline.packets - 1, [])
                decoded, start, shown = self._decode([to_the_end]), key, None
                upcoming = next(decoded, None)
            while upcoming and upcoming[0] <= wanted:
                shown, upcoming = upcoming, next(decoded, None)
            if (not shown and start > self._timeline.keys[0]) or (self.damaged and self._threaded):
                raise LostFrameError
            if not (nearest := shown or upcoming):
                raise InputError("the video is damaged: none of its frames can be decoded")
            yield nearest[1]

    def _decode(self, runs: Sequence[Run], skipping: bool = False) -> Iterator[tuple[int, Any]]:
        """The frames of these runs, with their numbers. If `skipping`, unwanted ones may be left out."""
        keys = {self._timeline.numbers[run.first] for run in runs if run.first > self._timeline.keys[0]}
        count, refusals = None, self._refusals
        for frame in self._frames(runs, skipping):
            if frame.pts is None or frame.pts < 0:
                continue
            if frame.pts in keys and not self._stands_alone(frame):
                raise LostFrameError
            if frame.is_corrupt:
                self.damaged.append(frame.pts)
            if self._timeline.blind:
                count = frame.pts if count is None else count + 1 + self._refusals - refusals
                refusals = self._refusals
            yield frame.pts if count is None else count, frame

    def _frames(self, runs: Sequence[Run], skipping: bool) -> Iterator[Any]:
        """The codec is not drained before an IDR frame, so that its threads work on several runs at once."""
        self._reset()
        number = None
        for run in runs:
            wanted = set(run.numbers)
            for place, packet in self._packets_of(run):
                if place == run.first and number is not None and not is_idr(packet, self._codec):
                    yield from self._send(None, number)
                    self._reset()
                packet.pts = number = int(self._timeline.numbers[place])
                unwanted = skipping and number >= 0 and number not in wanted
                self._codec.skip_frame = "NONREF" if unwanted else "DEFAULT"
                yield from self._send(packet, number)
        yield from self._send(None, number or 0)

    def _packets_of(self, run: Run) -> Iterator[tuple[int, Any]]:
        for packet in islice(self._packets, run.last + 1 - self._place):
            self._place += 1
            if self._place > run.first:
                yield self._place - 1, packet

    def _reset(self) -> None:
        if self._codec.is_open:
            self._codec.flush_buffers()

    def _send(self, packet: Any, number: int) -> list[Any]:
        try:
            return self._codec.decode(packet)
        except av.FFmpegError:
            self._refusals += 1
            self.damaged.append(number)
            return []

    def _stands_alone(self, frame: Any) -> bool:
        """Only H.264's decoder holds its pictures back until they are whole."""
        return frame.key_frame or frame.pict_type == PictureType.I or self._codec.name == "h264"
