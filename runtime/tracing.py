"""Named spans of time, as NVTX ranges and as a list. While they are off, a span is an empty `with`."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

_NOTHING = nullcontext()


class Span(NamedTuple):
    name: str
    thread: str
    start: float
    end: float


class _Tracer(NamedTuple):
    spans: list[Span] | None = None
    settle: Callable[[], None] | None = None

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        import nvtx

        start = time.perf_counter()
        with nvtx.annotate(name, domain="edge"):
            yield
            if self.settle:
                self.settle()
        if self.spans is not None:
            self.spans.append(Span(name, threading.current_thread().name, start, time.perf_counter()))


_tracer = _Tracer() if os.environ.get("EDGE_NVTX") == "1" else None


def span(name: str) -> AbstractContextManager[None]:
    return _NOTHING if _tracer is None else _tracer.span(name)


@contextmanager
def recording(settle: Callable[[], None] | None = None) -> Iterator[list[Span]]:
    """Gathers every thread's spans. `settle` ends each, and may wait for the GPU so that its time counts."""
    global _tracer
    spans: list[Span] = []
    before, _tracer = _tracer, _Tracer(spans, settle)
    try:
        yield spans
    finally:
        _tracer = before
