"""Opens a video file and lists its packets, going on past damage as a player does."""

import io
import os
from collections.abc import Iterator
from typing import Any

import av

from edge.runtime.errors import InputError
from edge.runtime.media import jpeg
from edge.runtime.media.images import FRAME_BYTES
from edge.runtime.media.sources import file_length, read_bytes
from edge.runtime.media.video.frames import open_container, video_stream

FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,dv,nut,rm,wtv,dhav,gif,ivf,yuv4mpegpipe,"
    "h264,hevc,vvc,obu,av1,m4v,mpegvideo,mjpeg,mpjpeg"
)
"""The demuxers that may see a user's file. FFmpeg has others, which open the addresses that a file names."""

_OPTIONS = {"format_whitelist": FORMATS, "protocol_whitelist": "file"}
_MP4_OPTIONS = _OPTIONS | {"skip_frame": "all"}
"""FFmpeg decodes a file's first frames as it opens it, to learn what an MP4's header already says."""
_SIZED_FORMATS = ("mov", "matroska", "avi", "flv")
_SLACK_SECONDS = 0.25
_SEARCHED_BYTES = 1 << 16
"""How far a demuxer looks for the next packet before it fails."""
_HELD_PACKETS = 4
"""What a demuxer may still hold when it reaches the end of what can be read."""
_TS_SYNC, _TS_BLOCKS = b"G", (188, 204)


def open_file(source: Any) -> Any:
    options = _MP4_OPTIONS if read_bytes(source, 4, 4) == b"ftyp" else _OPTIONS

    def opened(demuxer: str | None = None) -> Any:
        named = isinstance(source, (str, os.PathLike))
        file = f"file:{os.fspath(source)}" if named else io.BytesIO(source)
        return open_container(file, options, format=demuxer)

    try:
        return opened()
    except (av.InvalidDataError, av.ArgumentError, av.EOFError):
        if jpeg.is_motion_jpeg(read_bytes(source, FRAME_BYTES)):  # FFmpeg takes it for a photo.
            return opened("mjpeg")
        raise InputError("not a video in a supported format, or one that is cut short") from None


class Demuxer:
    """One pass over a file's video packets."""

    def __init__(self, source: Any) -> None:
        self._source, self.bytes = source, file_length(source)
        self.container = open_file(source)
        try:
            self.stream = video_stream(self.container)
        except BaseException:
            self.close()
            raise
        self.format: str = self.container.format.name.partition(",")[0]
        self.count = 0
        """How many packets it has given."""
        self.last: Any = None
        self._failed_at: int | None = None
        self._ends: dict[int, int] = {}

    def close(self) -> None:
        self.container.close()

    def packets(self, survey: bool = False) -> Iterator[Any]:
        """A `survey` also notes where every stream ends, which `ends_early` needs."""
        ends, video = self._ends, self.stream.index
        for _ in range(self.bytes // _SEARCHED_BYTES + 16):
            try:
                for packet in self.container.demux(*() if survey else (self.stream,)):
                    if not packet.size:
                        continue
                    index = packet.stream_index
                    if survey and packet.pts is not None:
                        ends[index] = max(ends.get(index, packet.pts), packet.pts + (packet.duration or 0))
                    if index == video:
                        self.count, self.last = self.count + 1, packet
                        yield packet
                return
            except av.FFmpegError:
                self._failed_at = self.count

    def sound_start(self) -> float | None:
        """In seconds on the file's own clock."""
        sounds = (sound for sound in self.container.streams.audio if sound.start_time is not None)
        return min((float(sound.start_time * sound.time_base) for sound in sounds), default=None)

    def skipped_data(self) -> bool:
        return self._failed_at is not None

    def ends_within_a_packet(self) -> bool:
        if self.format == "mpegts":  # Its video packets state no length, but come in blocks of one size.
            return all(read_bytes(self._source, 1, max(self.bytes - n, 0)) != _TS_SYNC for n in _TS_BLOCKS)
        return self.last.is_corrupt

    def ends_early(self, frame_seconds: float) -> bool:
        """After a survey. Only some containers have a way to show it."""
        if self._failed_at is not None and self.count - self._failed_at <= _HELD_PACKETS:
            return True
        if self.format not in _SIZED_FORMATS or (self.format == "mov" and self.count == self.stream.frames):
            return False
        streams = self.container.streams
        end = max((float(end * streams[index].time_base) for index, end in self._ends.items()), default=0.0)
        stated = (self.container.duration or 0) / 1e6
        if self.format == "avi":  # If it is cut, FFmpeg shortens the duration but not the count.
            stated = float(self.stream.frames * self.stream.time_base)
        return stated - end > max(_SLACK_SECONDS, 2 * frame_seconds)
