"""Captioning. The task's stages are:

encode(video) -> features
prefill(features) -> what the decoder attends to
step(...) -> next_tokens, next_scores, done, ...     one token of beam search, repeated by the backend
"""

import math
import os
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edge.runtime.backends.contract import Backend, Tensor
from edge.runtime.errors import EdgeError, InputError
from edge.runtime.media import Clips
from edge.runtime.pipeline import NOT_FINITE, Result, UnaskedPipeline
from edge.runtime.sources import ENCODED, public_name

MIN_SECONDS = 0.1
END = "<end>"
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


def search(backend: Backend, context: Mapping[str, Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """Repeats `step` until every row is done. Returns each row's best tokens, and their log probability."""
    stride = 1 if backend.device is None else _STEPS_BETWEEN_LOOKS
    length = backend.stages["step"].inputs["tokens"].shape[1]
    for count, outputs in zip(range(1, length + 1), backend.repeat("step", context), strict=False):
        if count % stride == 0 and backend.fetch(outputs["done"]).all():
            break
    return backend.fetch(outputs["next_tokens"])[:, 0], backend.fetch(outputs["next_scores"])[:, 0]


class CaptionPipeline(UnaskedPipeline[Caption]):
    result = Caption

    def caption(self, video: Any) -> Any:
        """A `Caption` for one video, a list for a list or tuple, and otherwise a lazy iterator.

        A bad video among several gets a `Caption` with `error` set. A call about one raises InputError.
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

    def infer(self, pixels: Tensor) -> list[Caption]:
        features = self.backend.run("encode", {"video": pixels})
        tokens, scores = search(self.backend, self.backend.run("prefill", features))
        return [self._read(*row) for row in zip(tokens.tolist(), scores.tolist(), strict=True)]

    def _read(self, tokens: list[int], score: float) -> Caption:
        if not math.isfinite(score):
            return Caption.failed(NOT_FINITE)
        end = self.tokenizer.token_to_id(END)
        words = tokens[: tokens.index(end)] if end in tokens else tokens
        return Caption(self.tokenizer.decode(words), math.exp(score / min(len(words) + 1, len(tokens))))

    def _watch(self, source: Any, every: float, clips: Clips) -> Generator[Caption]:
        from edge.runtime.video.ahead import window_batches

        try:
            with closing(window_batches(source, every, clips, self.backend.batch_size)) as batches:
                for windows in batches:
                    with self._exclusive():
                        captions = self.infer(np.stack([window.pixels for window in windows]))
                    for caption, window in zip(captions, windows, strict=True):
                        yield replace(caption, start=window.start, end=window.end, dropped=window.dropped)
        except InputError as error:
            named = isinstance(source, (str, os.PathLike))
            raise InputError(f"{public_name(source)}: {error}" if named else str(error)) from None
