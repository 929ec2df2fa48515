"""What runs on each Ray worker. Ray gives a dead worker's part to a new one, however often that happens."""

import pickle
from collections.abc import Sequence
from itertools import islice
from typing import Any

import ray

from edge.cluster.work import Work, tagged_records
from edge.runtime.errors import EdgeError, InputError
from edge.runtime.loader import load
from edge.runtime.tasks.pipeline import Pipeline

MAX_DEATHS = 3


class Worker:
    """Ray shows each worker its own GPU as device 0."""

    def __init__(self, bundle: str, options: dict[str, Any], ledger: Any) -> None:
        self._bundle, self._options, self._ledger = bundle, options, ledger
        self._pipeline: Pipeline[Any] | None = None

    def __call__(self, rows: dict[str, Any]) -> dict[str, list[str]]:
        """Results go to the ledger. What comes back is only why the job cannot go on, if it cannot."""
        try:
            for pickled in rows["item"]:
                self._run_part(*pickle.loads(pickled))
        except EdgeError as error:
            return {"failure": [str(error)]}
        return {"failure": [""]}

    def _run_part(self, part: int, todo: Sequence[Work]) -> None:
        pipeline = self._loaded(part)
        done, deaths = ray.get(self._ledger.begin.remote(part))
        if deaths:
            self._one_at_a_time(pipeline, part, todo, done, deaths)
        else:
            self._in_batches(pipeline, part, todo)

    def _loaded(self, part: int) -> Pipeline[Any]:
        if self._pipeline is None:
            if ray.get(self._ledger.loading.remote(part)) >= MAX_DEATHS:
                raise EdgeError(
                    f"{MAX_DEATHS} Ray workers died while loading {self._bundle}; check the nodes' memory, "
                    "and run `edge doctor` on one"
                )
            self._pipeline = load(self._bundle, **self._options)
        return self._pipeline

    def _in_batches(self, pipeline: Pipeline[Any], part: int, todo: Sequence[Work]) -> None:
        """It waits for no report but the last, since the ledger takes them in order."""
        size, results = pipeline.backend.batch_size, tagged_records(pipeline, todo)
        for first in range(0, len(todo), size):
            reported = self._ledger.finish.remote(part, first, list(islice(results, size)))
        ray.get(reported)

    def _one_at_a_time(
        self, pipeline: Pipeline[Any], part: int, todo: Sequence[Work], done: int, deaths: int
    ) -> None:
        """With nothing read ahead, a death can be laid to one input."""
        for index, work in enumerate(todo[done:], done):
            if index == done and deaths >= MAX_DEATHS:
                cause = InputError(
                    f"its Ray worker died {deaths} times; it may need more memory than a node has"
                )
                work = work._replace(request=work.request._replace(source=cause))
            ray.get(self._ledger.finish.remote(part, index, list(tagged_records(pipeline, [work]))))
