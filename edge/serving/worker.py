"""A model's thread. It has inputs decoded ahead, starts them in batches, and steps the replies under way."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from edge.runtime.errors import InputError
from edge.runtime.feeds.host import Batch
from edge.runtime.tasks.chat import ChatPipeline
from edge.runtime.tasks.messages import Turn
from edge.runtime.tasks.pipeline import Pending, Pipeline, futures_among
from edge.runtime.tasks.question import Question
from edge.runtime.tasks.results import Result

log = logging.getLogger(__name__)

FAILED = "the model failed; the server's log has the cause"
_BATCHES_AHEAD = 2


@dataclass(eq=False)
class Job:
    """Questions about one input, or else a conversation."""

    sources: Sequence[Any]
    """Contents, and never a text, so that no request can name a path or an address."""
    questions: Sequence[Question]
    turns: Sequence[Turn] = ()
    """Of a conversation. Its one question then holds only options."""
    results: Future[list[Result]] = field(default_factory=Future)
    """One for each question, with any error in it. Cancelling this drops the job, wherever it is."""
    retried: bool = False

    @property
    def shares_a_batch(self) -> bool:
        return not (self.turns or self.retried)


class _Decoding(NamedTuple):
    jobs: list[Job]
    batch: Future[Batch]
    rows: int
    """What it takes of the room for decoding ahead."""


class _Started(NamedTuple):
    batch: Batch
    pending: Sequence[Pending[Any]]

    @property
    def futures(self) -> list[Future[Any]]:
        return futures_among([self.pending])


class Worker:
    """It never waits for a batch to fill: a batch is what came while the one before was worked on."""

    def __init__(self, pipeline: Pipeline[Any], on_batch: Callable[[int], None]) -> None:
        self.pipeline, self._on_batch = pipeline, on_batch
        self._batch_size = pipeline.backend.batch_size
        self._changed = threading.Condition()
        self._queued: OrderedDict[Job, None] = OrderedDict()
        self._decoding: list[_Decoding] = []
        self._started: dict[Job, _Started] = {}
        self._writing = self._closing = False
        self._feed_waiters = ThreadPoolExecutor(_BATCHES_AHEAD * self._batch_size, "edge-feed")
        self._thread = threading.Thread(target=self._work, name="edge-worker", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._changed:
            self._queued[job] = None
            self._changed.notify()
        job.results.add_done_callback(self._forget_if_cancelled)

    def close(self) -> None:
        """Finishes what was submitted, and closes the pipeline."""
        self._closing = True
        self._wake()
        self._thread.join()
        self._feed_waiters.shutdown()
        self.pipeline.close()

    def _forget_if_cancelled(self, results: Future[list[Result]]) -> None:
        """So that its upload is freed now, and not when its turn comes."""
        if results.cancelled():
            with self._changed:
                self._queued = OrderedDict.fromkeys(job for job in self._queued if job.results is not results)

    def _wake(self, _: object = None) -> None:
        with self._changed:
            self._changed.notify()

    def _work(self) -> None:
        while self._wait_for_work():
            try:
                self._take_turn()
            except BaseException:  # A library that is written in Rust raises no Exception when it panics.
                log.exception("a step failed")
                self._writing = False
                for job in list(self._started):
                    self._end(job, _failed(job, FAILED))

    def _wait_for_work(self) -> bool:
        """False once it is closing and has nothing left to do."""
        with self._changed:
            while not (self._writing or self._decoded() or (self._queued and self._has_room_to_decode())):
                if self._closing and not self._decoding:
                    return False
                self._changed.wait()
        return True

    def _take_turn(self) -> None:
        self._decode_ahead()
        for decoding in self._decoded():
            if self._has_room_to_start():
                self._start(decoding)
                self._decode_ahead()
        self._writing = self.pipeline.advance()
        self._collect()

    def _decoded(self) -> list[_Decoding]:
        return [decoding for decoding in self._decoding if decoding.batch.done()]

    def _has_room_to_decode(self) -> bool:
        return sum(decoding.rows for decoding in self._decoding) < _BATCHES_AHEAD * self._batch_size

    def _has_room_to_start(self) -> bool:
        """What waits for a row of the generator holds its pixels, so only about a batch may."""
        generator = self.pipeline.generator
        return not (self._writing and generator and generator.backlog >= self._batch_size)

    def _decode_ahead(self) -> None:
        while self._has_room_to_decode() and (jobs := self._take_batch()):
            sources = [source for job in jobs for source in job.sources]
            # A batch that is not full still counts as one, so that the next has time to fill.
            rows = min(len(sources) or 1, self._batch_size) if jobs[0].turns else self._batch_size
            batch = self._feed_waiters.submit(self._decode, sources)
            self._decoding.append(_Decoding(jobs, batch, rows))
            batch.add_done_callback(self._wake)

    def _take_batch(self) -> list[Job]:
        jobs: list[Job] = []
        with self._changed:
            while self._queued and len(jobs) < self._batch_size:
                if jobs and not (jobs[0].shares_a_batch and next(iter(self._queued)).shares_a_batch):
                    break
                jobs.append(self._queued.popitem(last=False)[0])
        return jobs

    def _decode(self, sources: Sequence[Any]) -> Batch:
        return self.pipeline.feed.submit(sources)() if sources else Batch(np.empty(0), {})

    def _start(self, decoding: _Decoding) -> None:
        self._decoding.remove(decoding)
        jobs = decoding.jobs
        if all(job.results.cancelled() for job in jobs):
            return
        try:
            self._on_batch(len(jobs))
            self._started |= zip(jobs, self._begin(jobs, decoding.batch.result()), strict=True)
        except BaseException as error:
            if len(jobs) > 1:
                self._retry_each(jobs)
            elif isinstance(error, InputError):
                self._end(jobs[0], _failed(jobs[0], str(error)))
            else:
                log.exception("a request failed")
                self._end(jobs[0], _failed(jobs[0], FAILED))
        self._collect()

    def _begin(self, jobs: Sequence[Job], batch: Batch) -> list[_Started]:
        # A GPU may still be reading a feed's memory. The host's is the generator's to keep or to free.
        pixels = None if isinstance(batch.pixels, np.ndarray) else batch.pixels
        if jobs[0].turns:
            assert isinstance(self.pipeline, ChatPipeline)
            reply = self.pipeline.start_chat(jobs[0].turns, batch, jobs[0].questions[0])
            return [_Started(Batch(pixels, {}), [reply])]
        pending = self.pipeline.start(
            batch, [() if job.results.cancelled() else job.questions for job in jobs]
        )
        notes = [{0: batch.notes[row]} if row in batch.notes else {} for row in range(len(jobs))]
        return [_Started(Batch(pixels, {}, notes=notes[row]), own) for row, own in enumerate(pending)]

    def _retry_each(self, jobs: Sequence[Job]) -> None:
        """So that only the one that made a batch fail does."""
        with self._changed:
            for job in reversed(jobs):
                job.retried, self._queued[job] = True, None
                self._queued.move_to_end(job, last=False)

    def _collect(self) -> None:
        for job, started in list(self._started.items()):
            if job.results.cancelled():
                self._end(job, [])
            elif all(future.done() for future in started.futures):
                try:
                    (results,) = self.pipeline.finish(started.batch, [started.pending])
                except BaseException:
                    log.exception("a request failed")
                    results = _failed(job, FAILED)
                self._end(job, results)

    def _end(self, job: Job, results: list[Result]) -> None:
        if started := self._started.pop(job, None):
            for future in started.futures:
                future.cancel()
        with suppress(InvalidStateError):  # Its client has left.
            job.results.set_result(results)


def _failed(job: Job, cause: str) -> list[Result]:
    return [Result.failed(cause)] * len(job.questions)
