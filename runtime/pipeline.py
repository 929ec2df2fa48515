"""What every task's pipeline shares: a backend, a feed that runs one batch ahead, and a lock."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from tokenizers import Tokenizer

from edge.runtime.backends.contract import Backend, Tensor
from edge.runtime.errors import EdgeError, InputError
from edge.runtime.feeds.host import Batch, HostFeed
from edge.runtime.media.sources import public_name

Item = TypeVar("Item")
Self = TypeVar("Self", bound="Pipeline[Any]")
Kind = TypeVar("Kind", bound="Result")

NOT_FINITE = "the model's output is not finite"


class Focus(NamedTuple):
    """Where a model looked."""

    weights: np.ndarray
    """For each region of a photo or frame of a clip. They add up to 1."""
    boxes: np.ndarray | None = None
    """For regions: left, top, right and bottom, as shares of the photo's size."""


@dataclass(frozen=True)
class Result:
    text: str
    score: float
    """The model's probability for it."""
    error: str | None = None
    """In a stream, why this input has no result. The text is then empty."""
    truncated: bool = field(default=False, kw_only=True)
    """Whether the model was still writing when it reached its limit of tokens."""
    focus: Focus | None = field(default=None, kw_only=True, repr=False, compare=False)

    @classmethod
    def failed(cls: type[Kind], cause: str) -> Kind:
        return cls("", 0.0, cause)


def batches(
    feed: HostFeed, inputs: Iterable[tuple[Any, Item]], size: int
) -> Generator[tuple[Batch, list[Item]]]:
    """Decodes `(source, item)` pairs in batches, in order. The next batch decodes while the caller works.

    If `inputs` raises, what it gave before is still delivered.
    """
    pairs, pending, failure = iter(inputs), None, None
    while True:
        images, items = [], []
        try:
            for image, item in islice(pairs, 0 if failure else size):
                images.append(feed.hold(image))
                items.append(item)
        except Exception as error:
            failure = error
        started = (feed.submit(images), items) if images else None
        if pending:
            yield pending[0](), pending[1]
        if not (pending := started):
            break
    if failure:
        raise failure


class Pipeline(ABC, Generic[Kind]):
    """Threads may share a pipeline. Close it, or use it in a `with` block."""

    def __init__(self, backend: Backend, feed: HostFeed, tokenizer: Tokenizer, labels: Sequence[str]) -> None:
        self.backend, self.feed, self.tokenizer, self.labels = backend, feed, tokenizer, labels
        self._lock = threading.Lock()
        self._finalizer = weakref.finalize(self, _release, backend, feed)
        self._finalizer.atexit = False

    def stream(self, requests: Iterable[tuple[Any, str | Iterable[str]]]) -> Iterator[list[Kind]]:
        """For each `(input, questions)`, in order, the list of its results. It reads two batches ahead."""
        self._require_open()
        listed = ((source, [asked] if isinstance(asked, str) else list(asked)) for source, asked in requests)
        for batch, questions in batches(self.feed, listed, self.backend.batch_size):
            yield from self.run_batch(batch, questions)
            self._require_open()

    def run_encoder(self, pixels: Tensor) -> dict[str, Tensor]:
        ((name, spec),) = self.backend.stages["encode"].inputs.items()
        pixels = pixels.astype(spec.dtype, copy=False) if isinstance(pixels, np.ndarray) else pixels
        return self.backend.run("encode", {name: pixels})

    def close(self) -> None:
        with self._lock:
            self._finalizer()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def run_batch(self, batch: Batch, questions: list[list[str]]) -> list[list[Kind]]:
        """For each row, a result for each of its questions."""

    def _one(self, source: Any, questions: Iterable[str]) -> list[Kind]:
        (results,) = self.stream([(source, questions)])
        for result in results:
            if result.error:
                named = isinstance(source, (str, os.PathLike))
                raise InputError(f"{public_name(source)}: {result.error}" if named else result.error)
        return results

    def _each(self, sources: Any) -> Any:
        """Asks nothing, of one source or of several."""
        if self.feed.media.is_one(sources):
            return self._one(sources, [""])[0]
        return self._several(sources, ((source, "") for source in sources))

    def _several(self, sources: Any, requests: Iterable[tuple[Any, str]]) -> list[Kind] | Iterator[Kind]:
        results = (found[0] for found in self.stream((source, [text]) for source, text in requests))
        return list(results) if isinstance(sources, (list, tuple)) else results

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise EdgeError("the pipeline is closed")

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock:
            self._require_open()
            yield


class UnaskedPipeline(Pipeline[Kind]):
    """For a task with one result for each input. In `stream`, the question is the empty text."""

    result: type[Kind]

    @abstractmethod
    def infer(self, pixels: Tensor) -> list[Kind]:
        """The results for one batch, as the feed gives it."""

    def run_batch(self, batch: Batch, questions: list[list[str]]) -> list[list[Kind]]:
        results = {row: self.result.failed(cause) for row, cause in batch.errors.items()}
        if len(results) < len(questions):
            with self._exclusive():
                results = dict(enumerate(self.infer(batch.pixels))) | results
        refusal = self.result.failed("this model takes no question")
        return [[refusal if text else results[row] for text in texts] for row, texts in enumerate(questions)]


def _release(backend: Backend, feed: HostFeed) -> None:
    feed.close()
    backend.close()
