"""Captioning. The stages of a captioner that `edge train` makes are:

encode(image or video) -> features
prefill(features) -> what the decoder attends to, and any `topics`
step(...)                                         one token of beam search, which the generator repeats
"""

import math
import os
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from edge.runtime.backends.contract import Backend
from edge.runtime.errors import EdgeError, InputError
from edge.runtime.feeds.host import Batch, HostFeed
from edge.runtime.generation.generator import TokenGenerator
from edge.runtime.generation.kv_cache import Context
from edge.runtime.media import Clips
from edge.runtime.media.sources import ENCODED, public_name
from edge.runtime.tasks.pipeline import Pending, Pipeline
from edge.runtime.tasks.question import Question
from edge.runtime.tasks.results import Caption
from edge.runtime.tasks.writer import TextWriter
from edge.runtime.text import required_token

MIN_SECONDS = 0.1
END = "<end>"
_TOPICS, _LEAST_SHARE = 3, 0.1


class Captioner(Pipeline[Any]):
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


class CaptionPipeline(Captioner):
    result, question_use = Caption, "refused"

    def __init__(self, backend: Backend, feed: HostFeed, tokenizer: Tokenizer, labels: Sequence[str]) -> None:
        super().__init__(backend, feed, tokenizer, labels)
        self.generator = TokenGenerator(backend)
        end_tokens = [required_token(tokenizer, END)]
        self._writer = TextWriter(self.generator, tokenizer, end_tokens, self.generator.max_steps)

    def require_supported(self, question: Question) -> None:
        if question.text or question.choices:
            raise InputError("this model takes no question")
        self._writer.require_supported(question)

    def _start(self, batch: Batch, questions: Sequence[Sequence[Question]]) -> list[list[Pending[Caption]]]:
        context: Any = {}
        if len(batch.errors) < len(questions):
            context = self.backend.keep(self.backend.run("prefill", self.run_encoder(batch.pixels)))
        mixes = self.backend.fetch(context["topics"])[:, 0].tolist() if "topics" in context else None

        def caption(row: int, question: Question) -> Pending[Caption]:
            finish = partial(replace, topics=self._named(mixes[row]) if mixes else ())
            return self._writer.start(Context(context, row), question, Caption, finish)

        return self._for_each_question(batch, questions, caption)

    def _named(self, mix: list[float]) -> tuple[tuple[str, float], ...]:
        first, *others = sorted(zip(self.labels, mix, strict=True), key=lambda topic: -topic[1])[:_TOPICS]
        return first, *(topic for topic in others if topic[1] >= _LEAST_SHARE)
