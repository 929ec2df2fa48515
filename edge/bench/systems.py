"""What is timed. A system turns a workload into steps, each of which answers one batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from edge.runtime.backends.graphs import GraphBackend
from edge.runtime.text import token_ids
from edge.runtime.vqa import VqaPipeline

Steps = dict[str, Callable[[], object]]
"""By scope: `model` has its tensors on the device already, and `end-to-end` goes from files to text."""


@dataclass(frozen=True)
class Workload:
    requests: list[tuple[str, str]]
    """Image files, each with a question."""
    pixels: np.ndarray
    """The first batch, decoded."""

    @property
    def batch(self) -> int:
        return len(self.pixels)

    @property
    def questions(self) -> list[str]:
        return [question for _, question in islice(cycle(self.requests), self.batch)]

    def end_to_end(
        self, answer: Callable[[Iterator[tuple[str, str]]], Iterator[object]]
    ) -> Callable[[], object]:
        """A batch of 1 is a call of its own, which shows latency. Larger ones come from an endless stream."""
        requests = cycle(self.requests)
        if self.batch == 1:
            return lambda: list(answer(islice(requests, 1)))
        results = answer(requests)
        return lambda: list(islice(results, self.batch))


def question_ids(pipeline: VqaPipeline, questions: list[str]) -> list[list[int]]:
    return [token_ids(pipeline.tokenizer, question) for question in questions]


def pipeline_steps(pipeline: VqaPipeline, work: Workload) -> Steps:
    backend = pipeline.backend
    pieces = pipeline.split(question_ids(pipeline, work.questions))
    image, owner, *tokens = map(backend.upload, (work.pixels, np.arange(work.batch, dtype=np.int32), *pieces))
    return {
        "model": lambda: pipeline.choose(backend.run("encode", {"image": image})["regions"], tokens, owner),
        "end-to-end": work.end_to_end(pipeline.stream),
    }


def bare_engine_steps(pipeline: VqaPipeline, work: Workload) -> Steps:
    """As `pipeline_steps`, but the model scope only launches the engines' graphs, with no copy in or out."""
    steps, backend = pipeline_steps(pipeline, work), pipeline.backend
    assert isinstance(backend, GraphBackend)
    steps["model"]()  # Leaves real inputs in the buffers.
    reads = len(pipeline.split(question_ids(pipeline, work.questions)))

    def launch() -> None:
        with backend.gpu.current():
            for stage in ("encode", *["read"] * reads, "answer"):
                backend.replay(stage, work.batch)
            backend.gpu.synchronize()

    return steps | {"model": launch}
