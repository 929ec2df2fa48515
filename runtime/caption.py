"""Captioning. The task's stages are:

encode(image or video) -> features
prefill(features) -> what the decoder attends to, and any `topics`
step(...) -> next_tokens, next_scores, done, ...     one token of beam search, repeated by the backend
"""

import math
import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from edge.runtime.backends.contract import Backend, Tensor
from edge.runtime.errors import EdgeError, InputError
from edge.runtime.feeds.host import Batch
from edge.runtime.media import Clips
from edge.runtime.media.sources import ENCODED, public_name
from edge.runtime.pipeline import NOT_FINITE, Focus, Kind, Pipeline, Result, UnaskedPipeline

MIN_SECONDS = 0.1
END = "<end>"
_TOPICS, _LEAST_SHARE = 3, 0.1
_STEPS_BETWEEN_LOOKS = 4
"""On a GPU, where a look at the flags empties the queue of work."""


@dataclass(frozen=True)
class Caption(Result):
    """Its score is the geometric mean of its tokens' probabilities."""

    start: float | None = None
    end: float | None = None
    """From `watch`, the stretch that it describes, in seconds."""
    dropped: int = 0
    """From a live source, the frames that were dropped since the caption before."""
    topics: tuple[tuple[str, float], ...] = ()
    """From a model with topics: the picture's main ones, each as its top words and its share."""


def search(
    backend: Backend, context: Mapping[str, Tensor], steps: int | None = None, wanted: Sequence[bool] = ()
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Each row's best tokens, their log probability, and any sum of their attention on each frame.

    It repeats `step` until the `wanted` rows, by default all, are done. A benchmark fixes the `steps`.
    """
    stride = 1 if backend.device is None else _STEPS_BETWEEN_LOOKS
    length = steps or backend.stages["step"].inputs["tokens"].shape[1]
    for count, outputs in zip(range(1, length + 1), backend.repeat("step", context), strict=False):
        if not steps and count % stride == 0 and backend.fetch(outputs["done"]).all(where=wanted or True):
            break
    names = ("tokens", "scores", *(("attention", "ancestry") if "next_attention" in outputs else ()))
    found = backend.fetch_all({name: outputs[f"next_{name}"] for name in names})
    attention = found.get("attention")
    if attention is not None:  # The state is still in the order that the beams had before the last step.
        attention = attention[np.arange(len(attention)), found["ancestry"][:, 0, count - 1]]
    return found["tokens"][:, 0], found["scores"][:, 0], attention


def read_tokens(
    kind: type[Kind], tokenizer: Tokenizer, tokens: list[int], score: float, end: int | None
) -> Kind:
    if not math.isfinite(score):
        return kind.failed(NOT_FINITE)
    words = list(takewhile(lambda token: token != end, tokens))
    likelihood = math.exp(score / min(len(words) + 1, len(tokens)))
    return kind(tokenizer.decode(words).strip(), likelihood, truncated=end not in tokens)


class Captioner(Pipeline[Caption]):
    def caption(self, video: Any) -> Any:
        """A `Caption` for one video or image, a list for a list or tuple, and otherwise a lazy iterator.

        A bad input among several gets a `Caption` with `error` set. A call about one raises InputError.
        """
        return self._each(video)

    def watch(self, source: Any, every: float) -> Generator[Caption]:
        """A caption for each `every` seconds of a file, a camera device or a stream's address.

        A live source goes on until the generator is closed.
        """
        self._require_open()
        if not isinstance(clips := self.feed.media, Clips):
            raise EdgeError(f"timed captions need a model of videos, and this one takes {clips.noun}s")
        if not MIN_SECONDS <= every < math.inf:
            raise EdgeError(f"the time between captions must be {MIN_SECONDS} seconds or more, not {every}")
        if not isinstance(source, ENCODED):
            raise InputError(f"expected a path, bytes or an address, not {type(source).__name__}")
        return self._watch(source, every, clips)

    def _watch(self, source: Any, every: float, clips: Clips) -> Generator[Caption]:
        from edge.runtime.media.video.ahead import window_batches

        try:
            with closing(window_batches(source, every, clips, self.backend.batch_size)) as batches:
                for windows in batches:
                    seconds = {row: window.end - window.start for row, window in enumerate(windows)}
                    batch = Batch(np.stack([window.pixels for window in windows]), {}, seconds)
                    for (caption,), window in zip(
                        self.run_batch(batch, [[""]] * len(windows)), windows, strict=True
                    ):
                        yield replace(caption, start=window.start, end=window.end, dropped=window.dropped)
        except InputError as error:
            named = isinstance(source, (str, os.PathLike))
            raise InputError(f"{public_name(source)}: {error}" if named else str(error)) from None


class CaptionPipeline(UnaskedPipeline[Caption], Captioner):
    result = Caption

    def infer(self, pixels: Tensor) -> list[Caption]:
        context = self.backend.run("prefill", self.run_encoder(pixels))
        tokens, scores, attention = search(self.backend, context)
        rows, end = zip(tokens.tolist(), scores.tolist(), strict=True), self.tokenizer.token_to_id(END)
        captions = [read_tokens(Caption, self.tokenizer, ids, score, end) for ids, score in rows]
        if attention is not None:
            weights = attention / attention.sum(1, keepdims=True)
            captions = [replace(c, focus=Focus(row)) for c, row in zip(captions, weights, strict=True)]
        if "topics" in context:
            mixes = self.backend.fetch(context["topics"])[:, 0].tolist()
            captions = [replace(c, topics=self._named(mix)) for c, mix in zip(captions, mixes, strict=True)]
        return captions

    def _named(self, mix: list[float]) -> tuple[tuple[str, float], ...]:
        first, *others = sorted(zip(self.labels, mix, strict=True), key=lambda topic: -topic[1])[:_TOPICS]
        return first, *(topic for topic in others if topic[1] >= _LEAST_SHARE)
