"""A camera or a network stream, as one window after another. A source that breaks is reconnected."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from threading import Event
from typing import Any

import av
import numpy as np

from edge.runtime.errors import InputError
from edge.runtime.media.sources import is_address, public_name
from edge.runtime.media.video.frames import Converter, open_container, reading, video_stream
from edge.runtime.media.video.recording import ClipFormat, Window, evenly_spaced

log = logging.getLogger(__name__)

SCHEMES = ("rtsp", "http", "tcp", "udp")
_CONNECT_SECONDS, _SILENT_SECONDS = 15.0, 5.0
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 5.0
_MAX_LAG = 3.0
"""Seconds by which decoding may fall behind the source before it skips to the next keyframe."""


def live_windows(source: Any, seconds: float, clips: ClipFormat, stop: Event) -> Iterator[Window]:
    """Times count from the first frame. It ends only at `stop`, or raises if no frame ever comes."""
    began, end, wait = None, 0.0, _FIRST_WAIT
    while not stop.is_set():
        sampler = None
        try:
            with reading(), _open(source) as container:
                for elapsed, frame, skipped in _frames(container, stop):
                    if sampler is None:
                        began, wait = began or time.monotonic(), _FIRST_WAIT
                        sampler = _Sampler(max(time.monotonic() - began, end) if end else 0.0, seconds, clips)
                    yield from sampler.add(elapsed, frame, skipped)
            cause = "it ended" if sampler else "it sent no frames"
        except InputError as error:
            cause = str(error)
        if sampler:
            yield (last := sampler.rest())
            end = last.end
        if stop.is_set():
            return
        if began is None:
            raise InputError(cause)
        if wait == _FIRST_WAIT:
            log.warning("%s: %s; reconnecting", public_name(source), cause)
        stop.wait(wait)
        wait = min(2 * wait, _LONGEST_WAIT)


def _open(source: Any) -> Any:
    timeout = _CONNECT_SECONDS, _SILENT_SECONDS
    if not is_address(source):
        return open_container(os.fspath(source), {}, format="v4l2", timeout=timeout)
    if source.partition(":")[0] not in SCHEMES:
        raise InputError(f"an address must start with one of {', '.join(SCHEMES)}")
    options = {
        "protocol_whitelist": ",".join((*SCHEMES, "rtp")),
        "format_whitelist": "rtsp,mpegts,mpjpeg,mjpeg,matroska,mov,flv,h264,hevc",
        "rtsp_flags": "prefer_tcp",
        "allowed_media_types": "video",
        "analyzeduration": "1000000",
    }
    container = open_container(source, options, timeout=timeout)
    if (container.size or 0) > 0:
        container.close()
        raise InputError("it is a file, not a live stream; download it first")
    return container


def _frames(container: Any, stop: Event) -> Iterator[tuple[float, Any, int]]:
    """Each frame, after the seconds since the one before, and with the number that were skipped between."""
    stream = video_stream(container)
    stream.codec_context.thread_type = "SLICE"  # Threads that take a frame each would hold frames back.
    # Motion JPEG has no clock: FFmpeg makes up 25 frames a second.
    stamped = container.format.name not in ("mpjpeg", "mjpeg")
    shown = arrived = None
    lag, skipped = 0.0, 0
    for packet in container.demux(stream):
        if stop.is_set():
            return
        if lag > _MAX_LAG and not packet.is_keyframe:
            skipped += 1
            continue
        lag = 0.0 if lag > _MAX_LAG else lag
        with suppress(av.InvalidDataError):  # Networks lose packets, and the picture mends itself.
            for frame in packet.decode():
                now, stamp = time.monotonic(), frame.time if stamped else None
                waited = now - (arrived or now)
                elapsed = waited if stamp is None or shown is None else stamp - shown
                if not 0 <= elapsed <= waited + _SILENT_SECONDS and not (skipped and elapsed > 0):
                    elapsed = waited  # The source's clock jumped.
                yield elapsed, frame, skipped
                shown, arrived, lag, skipped = stamp, now, max(lag + waited - elapsed, 0.0), 0


class _Sampler:
    """Cuts a run of frames into windows, and converts only the frames that a window takes."""

    _times: list[float]
    """When the window's frames are still to be taken, latest first."""
    _taken: list[np.ndarray]
    _seen: int
    _skipped: int

    def __init__(self, start: float, seconds: float, clips: ClipFormat) -> None:
        self._seconds, self._count, self._convert = seconds, clips.frames, Converter(clips.size, clips.filter)
        self._now, self._showing, self._period = start, None, 0.0
        self._begin(start)

    def add(self, elapsed: float, frame: Any, skipped: int) -> Iterator[Window]:
        self._now, self._period = self._now + elapsed, elapsed
        while self._times and self._times[-1] < self._now - 1e-6:
            self._times.pop()
            self._taken.append(self._convert(self._showing))
        if (end := self._start + self._seconds) <= self._now + 1e-6:
            yield Window(self._start, end, np.stack(self._taken), self._seen, self._skipped)
            self._begin(end if self._now < end + self._seconds / 2 else self._now)
        self._showing, self._seen, self._skipped = frame, self._seen + 1, self._skipped + skipped

    def rest(self) -> Window:
        """The window that the source broke off in."""
        taken = np.stack(self._taken or [self._convert(self._showing)])
        pixels = taken[evenly_spaced(0, len(taken), self._count).astype(int)]
        end = self._now + min(max(self._period, 0.001), self._seconds)
        return Window(self._start, end, pixels, self._seen, self._skipped)

    def _begin(self, start: float) -> None:
        self._start, self._seen, self._skipped = start, 0, 0
        self._times = evenly_spaced(start, start + self._seconds, self._count)[::-1].tolist()
        self._taken = []
