"""Admits requests as rows come free, steps all rows together, and hands back each result as it is ready."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from edge.runtime.backends.contract import Backend, Tensor
from edge.runtime.generation.kv_cache import Context
from edge.runtime.generation.prefill import Prefiller
from edge.runtime.generation.step_batch import StepBatch
from edge.runtime.processors.base import Prompt, Segment

Outcome = TypeVar("Outcome")

Steering = Generator[Sequence[int], np.ndarray, Outcome]
"""Chooses a row's tokens on the host. It yields a reply so far, and is sent the next token's logprobs.

It first yields no tokens. After that, all but the last token of a reply must begin the reply before it.
"""

_ROWS_WITH_DYNAMIC_SHAPES = 32
_MAX_CACHED_TOKENS = 32_768
"""Prompts wait while the batch would hold more tokens than this, padding included."""
_STEPS_BETWEEN_LOOKS = 4
"""On a GPU, where a look at the `done` flags empties the queue of work."""


class Hypothesis(NamedTuple):
    """The best that a search found."""

    tokens: list[int]
    logprob: float
    attention: np.ndarray | None
    """The sum over its tokens of any attention on each frame."""


class Search(NamedTuple):
    """Leaves the choice of tokens to the `step` graph, so that nothing goes to the host until the end."""

    read: Callable[[Hypothesis], Any]
    fixed_length: bool = False
    """For benchmarks: it takes all its steps, even if it has ended."""


@dataclass(eq=False)
class _Request:
    decoding: Search | Steering[Any]
    max_steps: int
    start_token: int = 0
    prompt_length: int = 0
    segments: Sequence[Segment] = ()
    contexts: Sequence[Context] = ()
    future: Future[Any] = field(default_factory=Future)


class TokenGenerator:
    """Any thread may submit a request or cancel its future. One thread at a time calls `advance`."""

    def __init__(self, backend: Backend, prefiller: Prefiller | None = None) -> None:
        self._backend, self._prefiller, self._batch = backend, prefiller, StepBatch(backend)
        self.beams, self.max_steps = self._batch.beams, self._batch.max_steps
        logprobs = backend.stages["step"].outputs.get("logprobs")
        self.can_steer, self.vocabulary_size = logprobs is not None, logprobs.shape[0] if logprobs else 0
        self._max_rows = backend.batch_size
        if not backend.static_shapes:
            self._max_rows = max(self._max_rows, _ROWS_WITH_DYNAMIC_SHAPES)
        self._waiting: deque[_Request] = deque()
        self._waiting_lock = threading.Lock()
        self._ready: list[_Request] = []
        """They have their contexts, and join the batch before its next step."""
        self._running: list[_Request] = []
        self._steps_since_look = 0

    @property
    def backlog(self) -> int:
        """How many requests wait for a row."""
        return len(self._waiting)

    def submit(
        self, source: Prompt | Context, decoding: Search | Steering[Any], max_steps: int
    ) -> Future[Any]:
        """The future gives what `decoding` returns. A prompt that does not fit raises InputError at once."""
        request = _Request(decoding, min(max_steps, self.max_steps))
        if isinstance(source, Context):
            request.contexts = [source]
        else:
            assert self._prefiller
            request.segments, request.start_token = self._prefiller.segments(source), source.last_token or 0
            request.prompt_length = len(source)
        if not isinstance(decoding, Search):
            next(decoding)
        with self._waiting_lock:
            self._waiting.append(request)
        return request.future

    def advance(self) -> bool:
        """Prefills some prompts, takes a step, or both. Returns whether any request is unfinished."""
        for request in [request for request in self._running if request.future.cancelled()]:
            self._leave(request)
        admitted = self._admit()
        self._guarded(admitted, self._prefill)
        # While no reply is under way, it is better to fill the batch first.
        if self._running or not (admitted and self._waiting):
            joining, self._ready = [r for r in self._ready if not r.future.done()], []
            self._guarded(self._running + joining, lambda _: self._step(joining))
        return bool(self._waiting or self._ready or self._running)

    def _guarded(self, requests: list[_Request], work: Callable[[list[_Request]], None]) -> None:
        """A failure ends the requests that the work was for, and no others."""
        if not requests:
            return
        try:
            work(requests)
        except BaseException as error:
            for request in requests:
                _settle(request.future.set_exception, error)
            if any(request in self._running for request in requests):
                self._batch, self._running = StepBatch(self._backend), []
            if not isinstance(error, Exception):
                raise

    def _admit(self) -> list[_Request]:
        """In order. With dynamic shapes nothing is gained by prefilling other pictures at the same time."""
        admitted: list[_Request] = []
        with self._waiting_lock:
            while self._waiting:
                request = self._waiting[0]
                if not request.future.cancelled():
                    same_pictures = not admitted or _visuals(request) == _visuals(admitted[0])
                    goes_along = same_pictures or self._backend.static_shapes
                    if not goes_along or not self._has_room([*admitted, request]):
                        break
                    admitted.append(request)
                self._waiting.popleft()
        return admitted

    def _has_room(self, newcomers: list[_Request]) -> bool:
        requests = self._running + self._ready + newcomers
        cached_tokens = len(requests) * max(request.prompt_length for request in requests)
        return len(requests) == 1 or (len(requests) <= self._max_rows and cached_tokens <= _MAX_CACHED_TOKENS)

    def _prefill(self, requests: list[_Request]) -> None:
        if prompted := [request for request in requests if request.segments]:
            assert self._prefiller
            found = self._prefiller.run([request.segments for request in prompted])
            for request, contexts in zip(prompted, found, strict=True):
                request.contexts, request.segments = contexts, ()  # The pixels are no longer needed.
        self._ready += requests

    def _step(self, joining: list[_Request]) -> None:
        if joining:
            self._running += joining
            steps = max(request.max_steps for request in joining)
            self._batch.join({r: r.contexts for r in joining}, steps, [r.start_token for r in joining])
            for request in joining:
                request.contexts = ()  # The batch has its own copy.
        outputs = self._batch.step()
        self._finish_searches(outputs)
        for request in [r for r in self._running if not isinstance(r.decoding, Search)]:
            self._steer(request, outputs["logprobs"])

    def _finish_searches(self, outputs: Mapping[str, Tensor]) -> None:
        positions = self._batch.positions
        searches = {r: r.decoding for r in self._running if isinstance(r.decoding, Search)}
        finished = [request for request in searches if positions[request] == request.max_steps]
        self._steps_since_look += 1
        stride = 1 if self._backend.device is None else _STEPS_BETWEEN_LOOKS
        if searches and (finished or self._steps_since_look >= stride):
            self._steps_since_look = 0
            done = dict(zip(self._batch.rows, self._backend.fetch(outputs["done"]).tolist(), strict=True))
            finished += [r for r, search in searches.items() if done[r] and not search.fixed_length]
        if not finished:
            return
        names = ["tokens", "scores", *(["attention", "ancestry"] if "next_attention" in outputs else [])]
        state = self._backend.fetch_all({name: outputs[f"next_{name}"] for name in names})
        for request in dict.fromkeys(finished):
            best = _best(state, self._batch.row(request), positions[request])
            _settle(request.future.set_result, searches[request].read(best))
            self._leave(request)

    def _steer(self, request: _Request, logprobs: Tensor) -> None:
        assert not isinstance(request.decoding, Search)
        row = self._batch.row(request)
        own_logprobs = self._backend.fetch(logprobs[row : row + 1])[0]
        try:
            reply = request.decoding.send(own_logprobs)
        except StopIteration as stop:
            _settle(request.future.set_result, stop.value)
        except Exception as error:
            _settle(request.future.set_exception, error)
        else:
            return self._batch.force(request, len(reply), reply[-1])
        self._leave(request)

    def _leave(self, request: _Request) -> None:
        self._running.remove(request)
        self._batch.leave(request)


def _visuals(request: _Request) -> list[object]:
    return [segment.visual for segment in request.segments if segment.visual]


def _best(state: Mapping[str, np.ndarray], row: int, steps: int) -> Hypothesis:
    attention = None
    if "attention" in state:  # It is still in the order that the beams had before the last step.
        attention = state["attention"][row, state["ancestry"][row, 0, steps - 1]]
    return Hypothesis(state["tokens"][row, 0, :steps].tolist(), float(state["scores"][row, 0]), attention)


def _settle(settle: Callable[[Any], None], value: object) -> None:
    with suppress(InvalidStateError):  # It was cancelled meanwhile, or already has its result.
        settle(value)
