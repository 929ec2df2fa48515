"""Classification. The task's stages are:

encode(image) -> features
classify(features) -> index, score, logits
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from edge.runtime.errors import NOT_FINITE, InputError
from edge.runtime.feeds.host import Batch
from edge.runtime.feeds.prefetch import prefetch
from edge.runtime.tasks.labels import LabelPicker, is_plain
from edge.runtime.tasks.pipeline import Pending, Pipeline
from edge.runtime.tasks.question import Question
from edge.runtime.tasks.results import Label


class ClassifyPipeline(Pipeline[Label]):
    result, question_use = Label, "refused"

    def classify(self, image: Any, choices: Sequence[str] | None = None) -> Any:
        """A `Label` for one image, a list for a list or tuple, and otherwise a lazy iterator.

        A bad image among several gets a `Label` with `error` set. A call about one raises InputError.
        """
        return self._each(image, choices)

    def features(self, images: Iterable[Any]) -> Iterator[np.ndarray | InputError]:
        """For each image, what the head sees of it, or why it cannot be read."""
        self._require_open()
        for batch, _ in prefetch(self.feed, ((image, None) for image in images), self.backend.batch_size):
            with self._exclusive():
                rows = self.backend.fetch(self.run_encoder(batch.pixels)["features"])
            for row, values in enumerate(rows.astype(np.float32)):
                yield InputError(batch.errors[row]) if row in batch.errors else values

    def require_supported(self, question: Question) -> None:
        if question.text:
            raise InputError("this model takes no question")
        self._picker.require_supported(question)

    @cached_property
    def _picker(self) -> LabelPicker:
        return LabelPicker(self.labels)

    def _start(self, batch: Batch, questions: Sequence[Sequence[Question]]) -> list[list[Pending[Label]]]:
        found: dict[str, np.ndarray] = {}
        if len(batch.errors) < len(questions):
            outputs = self.backend.run("classify", self.run_encoder(batch.pixels))
            plain = all(is_plain(question) for asked in questions for question in asked)
            found = self.backend.fetch_all({n: y for n, y in outputs.items() if n != "logits" or not plain})

        def label(row: int, question: Question) -> Label:
            index, score = int(found["index"][row]), float(found["score"][row])
            if not math.isfinite(score):
                raise InputError(NOT_FINITE)
            if is_plain(question):
                return Label(self.labels[index], score, index=index)
            picked, index = self._picker.pick(Label, found["logits"][row], question)
            return replace(picked, index=index)

        return self._for_each_question(batch, questions, label)
