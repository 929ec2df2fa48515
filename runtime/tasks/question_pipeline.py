"""The calls of a pipeline whose model looks at each input once, and can then be asked about it."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat, zip_longest
from typing import Any

from edge.runtime.errors import EdgeError
from edge.runtime.feeds.host import Batch
from edge.runtime.feeds.prefetch import prefetch
from edge.runtime.tasks.pipeline import Pending, Pipeline
from edge.runtime.tasks.question import Question, as_questions, is_one_question
from edge.runtime.tasks.results import Kind


class QuestionPipeline(Pipeline[Kind]):
    def answer(self, image: Any, question: Any, choices: Sequence[str] | None = None) -> Any:
        """Answers questions about images. With `choices`, each answer is one of those.

        | `image` | `question` | Result |
        |---|---|---|
        | one | one | an `Answer` |
        | one | several | a list, from one pass over the image |
        | several | one | an answer for each image |
        | several | several | an answer for each pair, in step |

        Several images give a list if they came as a list or tuple, and otherwise a lazy iterator. A bad
        one among them gets an `Answer` with `error` set, whereas a call about one image raises InputError.
        """
        single = is_one_question(question)
        if self.feed.media.is_one(image):
            answers = self._one(image, question, choices)
            return answers[0] if single else answers
        pairs = zip(image, repeat(question)) if single else _in_step(image, question)
        return self._several(image, pairs, choices)

    def interview(
        self, requests: Iterable[tuple[Any, Sequence[Any]]], follow_up: Callable[[list[Kind]], Sequence[Any]]
    ) -> Iterator[list[tuple[Any, Kind]]]:
        """As `stream`, but each input is then also asked what `follow_up` makes of its first results."""
        self._require_open()
        listed = ((source, _listed(asked)) for source, asked in requests)
        for batch, first in prefetch(self.feed, listed, self.backend.batch_size):
            with self._exclusive():
                encoded = self._encode(batch, keep=True)
            before = self._round(batch, encoded, first)
            second = [_listed(follow_up(results)) for results in before]
            after = self._round(batch, encoded, second)
            for asked, more, results, further in zip(first, second, before, after, strict=True):
                yield list(zip(asked + more, results + further, strict=True))

    @abstractmethod
    def _encode(self, batch: Batch, keep: bool) -> Any:
        """What `_ask` needs of the pictures. With `keep`, it outlasts other work on the backend."""

    @abstractmethod
    def _ask(
        self, batch: Batch, encoded: Any, questions: Sequence[Sequence[Question]]
    ) -> list[list[Pending[Kind]]]: ...

    def _start(self, batch: Batch, questions: Sequence[Sequence[Question]]) -> list[list[Pending[Kind]]]:
        return self._ask(batch, self._encode(batch, keep=False), questions)

    def _round(self, batch: Batch, encoded: Any, questions: Sequence[Any]) -> list[list[Kind]]:
        with self._exclusive():
            pending = self._ask(batch, encoded, [as_questions(asked) for asked in questions])
        return self.finish(batch, pending)


def _listed(asked: Any) -> list[Any]:
    return [asked] if is_one_question(asked) else list(asked)


def _in_step(images: Iterable[Any], questions: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for image, question in zip_longest(images, questions, fillvalue=...):
        if image is ... or question is ...:
            raise EdgeError("the images and questions differ in number; use stream() to ask several of each")
        yield image, question
