"""Visual question answering. The task's stages are:

encode(image) -> regions                                  once for each image
read(state, tokens) -> next_state                         repeated over the question, a fixed width at a time
answer(state, regions, owner) -> index, score, logits     question i is about regions[owner[i]]
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat, zip_longest
from typing import Any

import numpy as np

from edge.runtime.backends.contract import Tensor
from edge.runtime.errors import EdgeError, InputError
from edge.runtime.feeds.host import Batch
from edge.runtime.pipeline import NOT_FINITE, Kind, Pipeline, Result, batches
from edge.runtime.text import pad, token_ids


@dataclass(frozen=True)
class Answer(Result):
    pass


class AskedPipeline(Pipeline[Kind]):
    """For a model that looks at each input once, and can then be asked about it."""

    def answer(self, image: Any, question: Any) -> Any:
        """Answers questions about images.

        | `image` | `question` | Result |
        |---|---|---|
        | one | one | an `Answer` |
        | one | several | a list, from one pass over the image |
        | several | one | an answer for each image |
        | several | several | an answer for each pair, in step |

        Several images give a list if they came as a list or tuple, and otherwise a lazy iterator. A bad
        one among them gets an `Answer` with `error` set, whereas a call about one image raises InputError.
        """
        single = isinstance(question, str) or not isinstance(question, Iterable)
        if self.feed.media.is_one(image):
            return self._one(image, [question])[0] if single else self._one(image, question)
        return self._several(image, zip(image, repeat(question)) if single else _in_step(image, question))

    def interview(
        self,
        requests: Iterable[tuple[Any, Sequence[str]]],
        follow_up: Callable[[list[Kind]], Sequence[str]],
    ) -> Iterator[list[tuple[str, Kind]]]:
        """As `stream`, but each input is then also asked what `follow_up` makes of its first results."""
        self._require_open()
        for batch, first in batches(
            self.feed, ((s, list(asked)) for s, asked in requests), self.backend.batch_size
        ):
            with self._exclusive():
                seen = self._look(batch)
                before = self._ask(batch, seen, first)
                second = [list(follow_up(results)) for results in before]
                after = self._ask(batch, seen, second)
            for asked, more, results, further in zip(first, second, before, after, strict=True):
                yield list(zip(asked + more, results + further, strict=True))

    @abstractmethod
    def _look(self, batch: Batch) -> Any:
        """What `_ask` needs of the pictures."""

    @abstractmethod
    def _ask(self, batch: Batch, seen: Any, questions: list[list[str]]) -> list[list[Kind]]: ...

    def _results(self, batch: Batch, questions: list[list[str]]) -> list[list[Kind]]:
        with self._exclusive():
            return self._ask(batch, self._look(batch), questions)


class VqaPipeline(AskedPipeline[Answer]):
    def choose(
        self, regions: Tensor, tokens: Sequence[Tensor], owner: Tensor
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each question's answer index and score, from `encode`'s regions and `split`'s tokens."""
        spec = self.backend.stages["read"].inputs["state"]
        state = np.zeros((len(owner), *spec.shape), spec.dtype)
        for piece in tokens:
            state = self.backend.run("read", {"state": state, "tokens": piece})["next_state"]
        outputs = self.backend.run("answer", {"state": state, "regions": regions, "owner": owner})
        return self.backend.fetch(outputs["index"]), self.backend.fetch(outputs["score"])

    def split(self, questions: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Token ids as the pieces that `read` takes."""
        (width,) = self.backend.stages["read"].inputs["tokens"].shape
        tokens = pad(questions, width)
        return [np.ascontiguousarray(piece) for piece in np.hsplit(tokens, tokens.shape[1] // width)]

    def _look(self, batch: Batch) -> Tensor | None:
        """A GPU works on the images while the host reads the questions."""
        if len(batch.errors) == len(batch.pixels):
            return None
        return self.backend.run("encode", {"image": batch.pixels})["regions"]

    def _ask(self, batch: Batch, regions: Tensor | None, questions: list[list[str]]) -> list[list[Answer]]:
        answers: dict[tuple[int, int], Answer] = {}
        todo = []
        for row, texts in enumerate(questions):
            for column, text in enumerate(texts):
                try:
                    if row in batch.errors:
                        raise InputError(batch.errors[row])
                    todo.append(((row, column), token_ids(self.tokenizer, text)))
                except InputError as error:
                    answers[row, column] = Answer.failed(str(error))
        for start in range(0, len(todo), self.backend.batch_size):
            places, ids = zip(*todo[start : start + self.backend.batch_size], strict=True)
            owner = np.array([row for row, _ in places], np.int32)
            indices, scores = self.choose(regions, self.split(ids), owner)
            for place, index, score in zip(places, indices.tolist(), scores.tolist(), strict=True):
                answers[place] = (
                    Answer(self.labels[index], score) if math.isfinite(score) else Answer.failed(NOT_FINITE)
                )
        if regions is not None and not todo:
            self.backend.fetch(regions)  # The batch's memory must outlive the work on it.
        return [[answers[row, column] for column in range(len(texts))] for row, texts in enumerate(questions)]


def _in_step(images: Iterable[Any], questions: Iterable[str]) -> Iterator[tuple[Any, str]]:
    for image, question in zip_longest(images, questions, fillvalue=...):
        if image is ... or question is ...:
            raise EdgeError("the images and questions differ in number; use stream() to ask several of each")
        yield image, question
