"""Decodes a long video on a thread of its own, while the model works on what came before."""

import threading
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

from edge.runtime.machine import usable_cores
from edge.runtime.media.notes import log_note
from edge.runtime.media.sources import is_live
from edge.runtime.media.video.live import live_windows
from edge.runtime.media.video.opening import open_video
from edge.runtime.media.video.recording import ClipFormat, Window


def window_batches(source: Any, seconds: float, clips: ClipFormat, size: int) -> Generator[list[Window]]:
    """The windows that are ready, up to `size` at a time.

    A file waits for its reader. A live source cannot, so only its newest window is kept.
    """
    live = is_live(source)
    ready: deque[Window] = deque()
    changed, stop = threading.Condition(), threading.Event()
    outcome: list[Exception | None] = []

    def put(window: Window) -> None:
        with changed:
            if live and ready:
                old = ready.pop()
                window = replace(window, dropped=window.dropped + old.dropped + old.frames)
            changed.wait_for(lambda: len(ready) < size or stop.is_set())
            ready.append(window)
            changed.notify_all()

    def produce() -> None:
        failure = None
        try:
            for window in (
                live_windows(source, seconds, clips, stop) if live else _file_windows(source, seconds, clips)
            ):
                put(window)
                if stop.is_set():
                    break
        except Exception as error:  # It is raised again in the reader's thread.
            failure = error
        with changed:
            outcome.append(failure)
            changed.notify_all()

    thread = threading.Thread(target=produce, name="edge-video", daemon=True)
    thread.start()
    try:
        while True:
            with changed:
                changed.wait_for(lambda: ready or outcome)
                batch = [ready.popleft() for _ in range(len(ready))]
                changed.notify_all()
            if not batch:
                break
            yield batch
        if outcome[0]:
            raise outcome[0]
    finally:
        with changed:
            stop.set()
            changed.notify_all()
        thread.join(1)  # A source that has gone silent holds it until its timeout.


def _file_windows(source: Any, seconds: float, clips: ClipFormat) -> Iterator[Window]:
    with open_video(source, min(usable_cores(), 16), clips.filter) as video:
        yield from video.windows(seconds, clips.frames, clips.size)
        log_note(source, video.note)
