"""Visual question answering. The task's stages are:

encode(image) -> regions                                  once for each image
read(state, tokens) -> next_state                         repeated over the question, a fixed width at a time
answer(state, regions, owner) -> index, score, logits     question i is about regions[owner[i]]

`answer` may also give the `attention` on each region, and their `boxes`.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache
from itertools import repeat, zip_longest
from typing import Any, ClassVar

import numpy as np

from edge.runtime.backends.contract import Tensor
from edge.runtime.errors import EdgeError, InputError
from edge.runtime.feeds.host import Batch
from edge.runtime.pipeline import NOT_FINITE, Focus, Kind, Pipeline, Result, batches
from edge.runtime.text import pad, token_ids

Place = tuple[int, int]
"""A row of a batch, and one of its questions."""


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

    def run_batch(self, batch: Batch, questions: list[list[str]]) -> list[list[Kind]]:
        with self._exclusive():
            return self._ask(batch, self._look(batch), questions)


class VqaPipeline(AskedPipeline[Answer]):
    result: ClassVar[type[Answer]] = Answer

    def question_ids(self, question: str) -> list[int]:
        return token_ids(self.tokenizer, question)

    def split(self, questions: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Token ids as the pieces that `read` takes."""
        (width,) = self.backend.stages["read"].inputs["tokens"].shape
        tokens = pad(questions, width)
        return [np.ascontiguousarray(piece) for piece in np.hsplit(tokens, tokens.shape[1] // width)]

    def choose(self, regions: Tensor, tokens: Sequence[Tensor], owner: Tensor) -> dict[str, np.ndarray]:
        """What `answer` gives apart from its logits, from `encode`'s regions and `split`'s tokens."""
        outputs = self.backend.run("answer", {**self._read(tokens), "regions": regions, "owner": owner})
        return self.backend.fetch_all({name: value for name, value in outputs.items() if name != "logits"})

    def _read(self, tokens: Sequence[Tensor]) -> dict[str, Tensor]:
        """What `answer` takes of the questions."""
        spec = self.backend.stages["read"].inputs["state"]
        state = np.zeros((len(tokens[0]), *spec.shape), spec.dtype)
        for piece in tokens:
            state = self.backend.run("read", {"state": state, "tokens": piece})["next_state"]
        return {"state": state}

    def _look(self, batch: Batch) -> Tensor | None:
        """A GPU works on the images while the host reads the questions."""
        if len(batch.errors) == len(batch.pixels):
            return None
        return self.run_encoder(batch.pixels)["regions"]

    def _ask(self, batch: Batch, regions: Tensor | None, questions: list[list[str]]) -> list[list[Answer]]:
        usable, faults = tokenized(batch, questions, lambda _, text: self.question_ids(text))
        answers = {place: self.result.failed(cause) for place, cause in faults.items()}
        todo = [*usable.items()]
        for start in range(0, len(todo), self.backend.batch_size):
            places, ids = zip(*todo[start : start + self.backend.batch_size], strict=True)
            owner = np.array([row for row, _ in places], np.int32)
            answers |= zip(places, self._answers(self.choose(regions, self.split(ids), owner)), strict=True)
        if regions is not None and not todo:
            self.backend.fetch(regions)  # The batch's memory must outlive the work on it.
        return [[answers[row, column] for column in range(len(texts))] for row, texts in enumerate(questions)]

    def _answers(self, outputs: dict[str, np.ndarray]) -> Iterator[Answer]:
        """Any output that is named as a field of the result fills it."""
        indices, scores = (outputs.pop(name).tolist() for name in ("index", "score"))
        attention = outputs.pop("attention", None)
        boxes: Any = outputs.pop("boxes", [None] * len(scores))
        if attention is not None and boxes[0] is None and self.feed.media.column == "image":
            boxes = [grid_boxes(math.isqrt(attention.shape[1]))] * len(scores)
        more = {f.name: outputs[f.name].tolist() for f in fields(self.result) if f.name in outputs}
        for row, (index, score) in enumerate(zip(indices, scores, strict=True)):
            if not math.isfinite(score):
                yield self.result.failed(NOT_FINITE)
                continue
            focus = None if attention is None else Focus(attention[row], boxes[row])
            yield self.result(self.labels[index], score, focus=focus, **{k: v[row] for k, v in more.items()})


@cache
def grid_boxes(side: int) -> np.ndarray:
    """The cells of a square feature map, row by row."""
    corners = np.indices((side, side), np.float32)[::-1].reshape(2, -1).T
    (boxes := np.hstack([corners, corners + 1]) / side).flags.writeable = False
    return boxes


def tokenized(
    batch: Batch, questions: list[list[str]], ids_of: Callable[[int, str], list[int]]
) -> tuple[dict[Place, list[int]], dict[Place, str]]:
    """The tokens of each question that can be answered, and why each of the others cannot."""
    usable, faults = {}, {}
    for row, texts in enumerate(questions):
        for column, text in enumerate(texts):
            try:
                if row in batch.errors:
                    raise InputError(batch.errors[row])
                usable[row, column] = ids_of(row, text)
            except InputError as error:
                faults[row, column] = str(error)
    return usable, faults


def _in_step(images: Iterable[Any], questions: Iterable[str]) -> Iterator[tuple[Any, str]]:
    for image, question in zip_longest(images, questions, fillvalue=...):
        if image is ... or question is ...:
            raise EdgeError("the images and questions differ in number; use stream() to ask several of each")
        yield image, question
