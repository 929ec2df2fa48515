from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from edge.datasets.blanks import read_blanks
from edge.datasets.examples import Example
from edge.runtime.media import Media
from edge.tasks.base import Predictions
from edge.tasks.vqa import VqaTask


class BlankTask(VqaTask):
    outputs = "words"
    stock_questions = (
        "A _____ is talking.",
        "Someone is _____ in the video.",
        "A man is playing with a _____.",
        "People are _____ together.",
        "A woman is in the _____.",
        "It shows a _____ of something.",
    )

    def read(self, path: Path, split: str, media: Media) -> list[Example]:
        return read_blanks(path, split, media)

    def _read_listed(self, file: Path, media: Media) -> list[Example]:
        return read_blanks(file, "train", media, labelled=False)

    def summarize(self, predictions: Predictions, examples: Sequence[Example]) -> dict[str, Any]:
        return {"accuracy": fmean(self.points(predictions, examples)), "blanks": len(examples)}

    def describe(self, summary: dict[str, Any]) -> str:
        return "accuracy {accuracy:.2f} on {blanks} blanks".format(**summary)
