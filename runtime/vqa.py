"""Visual question answering. The task's stages are:

encode(image) -> regions                                  once for each image
read(state, tokens) -> next_state                         repeated over the question, a fixed width at a time
answer(state, regions, owner) -> index, score, logits     question i is about regions[owner[i]]
"""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat, zip_longest
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from edge.runtime.backends.contract import Backend, Tensor
from edge.runtime.errors import EdgeError, InputError
from edge.runtime.feeds.host import Batch, HostFeed
from edge.runtime.images import is_one_image
from edge.runtime.pipeline import Pipeline, batches
from edge.runtime.text import pad, token_ids


@dataclass(frozen=True)
class Answer:
    text: str
    score: float
    """The model's probability for this answer."""
    error: str | None = None
    """In a stream, why this input has no answer. The text is then empty."""

    @classmethod
    def failed(cls, cause: str) -> "Answer":
        return cls("", 0.0, cause)


_NOT_FINITE = Answer.failed("the model's output is not finite")


class VqaPipeline(Pipeline):
    def __init__(self, backend: Backend, feed: HostFeed, tokenizer: Tokenizer, labels: Sequence[str]) -> None:
        super().__init__(backend, feed)
        self.tokenizer, self.labels = tokenizer, labels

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
        if is_one_image(image):
            (answers,) = self.stream([(image, [question] if single else question)])
            named = isinstance(image, (str, os.PathLike))
            for answer in answers:
                if answer.error:
                    raise InputError(f"{image}: {answer.error}" if named else answer.error)
            return answers[0] if single else answers
        pairs = zip(image, repeat(question)) if single else _in_step(image, question)
        results = (answers[0] for answers in self.stream((source, [text]) for source, text in pairs))
        return list(results) if isinstance(image, (list, tuple)) else results

    def stream(self, requests: Iterable[tuple[Any, str | Iterable[str]]]) -> Iterator[list[Answer]]:
        """For each `(image, questions)`, in order, the list of its answers. It reads two batches ahead."""
        self._require_open()
        listed = ((image, [asked] if isinstance(asked, str) else list(asked)) for image, asked in requests)
        for batch, questions in batches(self.feed, listed, self.backend.batch_size):
            yield from self._answer_batch(batch, questions)
            self._require_open()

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

    def _answer_batch(self, batch: Batch, questions: list[list[str]]) -> list[list[Answer]]:
        answers: dict[tuple[int, int], Answer] = {}
        todo = []
        with self._exclusive():
            # Started first, so that a GPU works on the images while the host reads the questions.
            regions = None
            if len(batch.errors) < len(questions):
                regions = self.backend.run("encode", {"image": batch.pixels})["regions"]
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
                        Answer(self.labels[index], score) if math.isfinite(score) else _NOT_FINITE
                    )
            if regions is not None and not todo:
                self.backend.fetch(regions)  # The batch's memory must outlive the work on it.
        return [[answers[row, column] for column in range(len(texts))] for row, texts in enumerate(questions)]


def _in_step(images: Iterable[Any], questions: Iterable[str]) -> Iterator[tuple[Any, str]]:
    for image, question in zip_longest(images, questions, fillvalue=...):
        if image is ... or question is ...:
            raise EdgeError("the images and questions differ in number; use stream() to ask several of each")
        yield image, question
