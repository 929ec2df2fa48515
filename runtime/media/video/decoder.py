"""Two ways to get a file's frames: `pick` decodes the least that it can, and `play` copes with damage."""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import av
from av.video.frame import PictureType

from edge.runtime.errors import InputError
from edge.runtime.media.video.timeline import Timeline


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
        # In other codecs, a higher layer may lean on a frame that is marked as one that nothing refers to.
        skipping = self._codec.name == "h264" and not self._timeline.blind
        for run in self._timeline.runs(numbers):
            decoded = self._decode(run.first, run.last, set(run.numbers) if skipping else None)
            for wanted in run.numbers:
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
                decoded, start, shown = self._decode(key, self._timeline.packets - 1), key, None
                upcoming = next(decoded, None)
            while upcoming and upcoming[0] <= wanted:
                shown, upcoming = upcoming, next(decoded, None)
            if (not shown and start > self._timeline.keys[0]) or (self.damaged and self._threaded):
                raise LostFrameError
            if not (nearest := shown or upcoming):
                raise InputError("the video is damaged: none of its frames can be decoded")
            yield nearest[1]

    def _decode(
        self, first: int, last: int, wanted: Container[int] | None = None
    ) -> Iterator[tuple[int, Any]]:
        """The frames of these packets, with their numbers. Those not `wanted` may be left out."""
        key = self._timeline.numbers[first] if first > self._timeline.keys[0] else None
        count, refusals = None, self._refusals
        for frame in self._frames(first, last, wanted):
            if frame.pts is None or frame.pts < 0:
                continue
            if frame.pts == key and not self._stands_alone(frame):
                raise LostFrameError
            if frame.is_corrupt:
                self.damaged.append(frame.pts)
            if self._timeline.blind:
                count = frame.pts if count is None else count + 1 + self._refusals - refusals
                refusals = self._refusals
            yield frame.pts if count is None else count, frame

    def _frames(self, first: int, last: int, wanted: Container[int] | None) -> Iterator[Any]:
        if self._codec.is_open:
            self._codec.flush_buffers()
        number = 0
        for packet in islice(self._packets, last + 1 - self._place):
            self._place += 1
            if self._place > first:
                packet.pts = number = int(self._timeline.numbers[self._place - 1])
                self._codec.skip_frame = "NONREF" if wanted and 0 <= number not in wanted else "DEFAULT"
                yield from self._send(packet, number)
        yield from self._send(None, number)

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
