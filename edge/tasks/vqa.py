from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from edge.datasets.examples import Example
from edge.datasets.questions import STOCK_QUESTIONS, read_questions
from edge.metrics.vqa import accuracy, score
from edge.runtime.media import Media
from edge.tasks.base import Predictions, Task


class VqaTask(Task):
    outputs = "answers"
    stock_questions: ClassVar[tuple[str, ...]] = STOCK_QUESTIONS

    def read(self, path: Path, split: str, media: Media) -> list[Example]:
        return read_questions(path, split, media=media)

    def _read_listed(self, file: Path, media: Media) -> list[Example]:
        return read_questions(file, "train", ("image",), media)

    def summarize(self, predictions: Predictions, examples: Sequence[Example]) -> dict[str, Any]:
        return accuracy(predictions, examples)

    def describe(self, summary: dict[str, Any]) -> str:
        types = (f"  {kind:8} {value:6.2f}" for kind, value in summary["by_type"].items())
        return "\n".join([f"accuracy {summary['accuracy']:.2f} on {summary['questions']} questions", *types])

    def points(self, predictions: Predictions, examples: Sequence[Example]) -> list[float]:
        pairs = zip(predictions, examples, strict=True)
        return [0.0 if text is None else 100 * score(text, example.answers) for text, example in pairs]
