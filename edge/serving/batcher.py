"""Gathers concurrent requests into batches for one pipeline."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from edge.runtime.feeds.host import Batch
from edge.runtime.tasks.pipeline import Pipeline
from edge.runtime.tasks.results import Result

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    data: bytes
    questions: list[str]
    results: Future[list[Result]] = field(default_factory=Future)


class Batcher:
    """It never waits for a batch to fill: a batch is what came while the one before was worked on."""

    def __init__(self, pipeline: Pipeline[Any], on_batch: Callable[[int], None]) -> None:
        self.pipeline, self._on_batch = pipeline, on_batch
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._open = True
        self._thread = threading.Thread(target=self._work, name="edge-batcher", daemon=True)
        self._thread.start()

    def submit(self, data: bytes, questions: list[str]) -> Future[list[Result]]:
        """It takes only a file's contents, so that no request can name a path or an address."""
        self._jobs.put(job := _Job(bytes(data), questions))
        return job.results

    def close(self) -> None:
        """Finishes what was submitted."""
        self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        pending = None
        while self._open or pending:
            jobs = self._take(wait=not pending)
            started = (jobs, self.pipeline.feed.submit([job.data for job in jobs])) if jobs else None
            if pending:
                self._finish(*pending)
            pending = started

    def _take(self, wait: bool) -> list[_Job]:
        jobs: list[_Job] = []
        while self._open and len(jobs) < self.pipeline.backend.batch_size:
            try:
                job = self._jobs.get(wait and not jobs)
            except queue.Empty:
                break
            self._open = job is not None
            if job and job.results.set_running_or_notify_cancel():
                jobs.append(job)
        return jobs

    def _finish(self, jobs: list[_Job], decoded: Callable[[], Batch]) -> None:
        self._on_batch(len(jobs))
        try:
            found = self.pipeline.run_batch(decoded(), [job.questions for job in jobs])
        except Exception as error:  # Whatever it was, each request is answered, and the next batch runs.
            if len(jobs) > 1:
                for job in jobs:
                    self._finish([job], self.pipeline.feed.submit([job.data]))
            else:
                log.exception("a request failed")
                jobs[0].results.set_exception(error)
        else:
            for job, results in zip(jobs, found, strict=True):
                job.results.set_result(results)
