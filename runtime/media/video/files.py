"""A video file. Only the packets that the wanted frames need are decoded."""

import io
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice, repeat
from typing import Any

import av
import numpy as np

from edge.runtime.errors import InputError
from edge.runtime.media.kinds import evenly_spaced
from edge.runtime.media.sources import file_length
from edge.runtime.media.video.frames import Converter, Window, open_container, reading, video_stream
from edge.runtime.media.video.timeline import Run, Timeline

FORMATS = ("mov", "matroska", "avi", "mpegts", "mpeg", "flv", "asf", "ogg", "gif", "ivf", "h264", "hevc")
"""The demuxers that may see a user's file. FFmpeg has others, which open the addresses that a file names."""
MAX_WINDOWS = 1_000_000

_KEPT_BYTES = 32 << 20
"""A file up to this size is read once. A larger one is read again for its frames, so memory stays flat."""
_SIZED_FORMATS = ("mov", "matroska", "avi")
_SLACK_SECONDS = 0.25


class VideoFile:
    """Opens a path or encoded bytes, and reads its timeline. It serves one call for pixels."""

    def __init__(self, source: Any, threads: int = 1, filter: str = "bilinear") -> None:
        self._source, self._threads, self._filter, self._opened = source, threads, filter, ExitStack()
        try:
            with reading():
                self.bytes = file_length(source)
                self._open()
                self._kept: list[Any] | None = [] if self.bytes <= _KEPT_BYTES else None
                self.timeline = Timeline(self._scan(), self.stream)
                self._require_whole()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "VideoFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._kept = None
        self._opened.close()

    def spread(self, count: int) -> np.ndarray:
        """The numbers of `count` frames that are evenly spaced in time."""
        return self.timeline.showing(evenly_spaced(0, self.timeline.duration, count))

    def clip(self, count: int, size: int | None) -> np.ndarray:
        return np.stack(list(self._pixels(self.spread(count), size)))

    def frame_at(self, seconds: float) -> np.ndarray:
        return next(self._pixels(self.timeline.showing(np.array([seconds])), None))

    def windows(self, seconds: float, count: int, size: int) -> Iterator[Window]:
        """A window for each `seconds`. A rest under half as long joins the last."""
        duration = self.timeline.duration
        if duration / seconds > MAX_WINDOWS:
            raise InputError(f"its {duration:,.0f} s would give over {MAX_WINDOWS:,} captions; ask for fewer")
        starts = seconds * np.arange(max(math.floor(duration / seconds + 0.5), 1))
        ends = np.append(starts[1:], duration)
        times = evenly_spaced(starts[:, None], ends[:, None], count)
        pixels = self._pixels(self.timeline.showing(times.ravel()), size)
        for start, end in zip(starts, ends, strict=True):
            yield Window(float(start), float(end), np.stack(list(islice(pixels, count))))

    def frames(self, numbers: Sequence[int]) -> Iterator[Any]:
        """The decoded frames with these numbers, which must rise."""
        if self._kept is None:
            self._open()
        codec = self.stream.codec_context
        codec.thread_type, codec.thread_count = "AUTO", self._threads
        stored = self._demux() if self._kept is None else self._kept
        packets = enumerate(zip(self.timeline.numbers(), stored, strict=False))
        for run in self.timeline.runs(numbers):
            wanted, frame = run.numbers[::-1], None
            for number, frame in self._decode(run, packets):
                while wanted and wanted[-1] <= number:
                    wanted.pop()
                    yield frame
                if not wanted:
                    break
            if frame is None:
                raise InputError(f"the video is damaged at {self.timeline.times[wanted[-1]]:.1f} s")
            yield from [frame] * len(wanted)  # Like a player, it holds the picture over a lost frame.
            codec.flush_buffers()

    def _pixels(self, numbers: np.ndarray, size: int | None) -> Iterator[np.ndarray]:
        (distinct, repeats), convert = np.unique(numbers, return_counts=True), Converter(size, self._filter)
        with reading():
            for frame, count in zip(self.frames(distinct.tolist()), repeats, strict=True):
                yield from repeat(convert(frame), count)

    def _decode(self, run: Run, packets: Iterator[tuple[int, tuple[int, Any]]]) -> Iterator[tuple[int, Any]]:
        """Each frame that the run gives, with its number."""
        codec, wanted = self.stream.codec_context, set(run.numbers)
        # In other codecs, a higher layer may lean on a frame that is marked as one that nothing refers to.
        skipping = codec.name == "h264" and not self.timeline.blind

        def decoded() -> Iterator[Any]:
            for place, (number, packet) in packets:
                if place >= run.first:
                    packet.pts = int(number)
                    codec.skip_frame = "NONREF" if skipping and 0 <= number not in wanted else "DEFAULT"
                    yield from codec.decode(packet)
                if place == run.last:
                    break
            yield from codec.decode(None)

        if self.timeline.blind:
            return enumerate(decoded(), self.timeline.first_from(run.first))
        return ((frame.pts, frame) for frame in decoded() if frame.pts is not None and frame.pts >= 0)

    def _open(self) -> None:
        self._opened.close()
        named = isinstance(self._source, (str, os.PathLike))
        file = f"file:{os.fspath(self._source)}" if named else io.BytesIO(self._source)
        options = {"format_whitelist": ",".join(FORMATS), "protocol_whitelist": "file"}
        try:
            container = open_container(file, options)
        except (av.InvalidDataError, av.ArgumentError, av.EOFError):
            raise InputError("not a video in a supported format, or one that is cut short") from None
        self._container = self._opened.enter_context(container)
        if container.metadata.get("major_brand") in ("heic", "heix", "mif1"):
            raise InputError(
                "it is a HEIC photo, which is not supported"
            )  # FFmpeg would give one tile of it.
        self.stream = video_stream(container)

    def _demux(self) -> Iterator[Any]:
        return (packet for packet in self._container.demux(self.stream) if packet.size)

    def _scan(self) -> Iterator[Any]:
        """The video's packets. On the way, it notes where the last packet of any stream ends."""
        ends: dict[int, int] = {}
        self._cut = False
        for packet in self._container.demux():
            if not packet.size:
                continue
            if packet.pts is not None:
                index = packet.stream_index
                ends[index] = max(ends.get(index, packet.pts), packet.pts + (packet.duration or 0))
            if packet.stream_index == self.stream.index:
                self._cut = packet.is_corrupt
                if self._kept is not None:
                    self._kept.append(packet)
                yield packet
        streams: Any = self._container.streams
        self._end = max((float(end * streams[i].time_base) for i, end in ends.items()), default=0.0)

    def _require_whole(self) -> None:
        """Only some containers state a length that shows a cut."""
        name, stream = self._container.format.name.partition(",")[0], self.stream
        if name not in _SIZED_FORMATS:
            return
        # For a cut AVI file, FFmpeg shortens the duration but not the count.
        stated = stream.frames * stream.time_base if name == "avi" else (self._container.duration or 0) / 1e6
        short = stated - self._end > max(_SLACK_SECONDS, 2 * self.timeline.last_length)
        if self._cut or (short and not (name == "mov" and self.timeline.packets == stream.frames)):
            raise InputError(f"the video is cut short: it ends at {self._end:.1f} s of {float(stated):.1f} s")
