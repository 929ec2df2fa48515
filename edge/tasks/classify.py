from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from tokenizers import Tokenizer

from edge.datasets.classes import read_classes
from edge.datasets.examples import Example
from edge.runtime.errors import EdgeError
from edge.runtime.media import Media
from edge.tasks.base import Predictions, Task


class ClassifyTask(Task):
    outputs = "labels"

    def read(self, path: Path, split: str, media: Media) -> list[Example]:
        return read_classes(path, split)

    def _read_listed(self, file: Path, media: Media) -> list[Example]:
        return [replace(e, answers=()) for e in read_classes(file, "train", required=("image",))]

    def in_terms_of(
        self, tokenizer: Tokenizer, labels: Sequence[str], examples: Sequence[Example]
    ) -> list[Example]:
        """Data may give a class by its label, by its key such as n01440764, or by its index."""
        names = {} if any(map(str.isdecimal, labels)) else {str(i): label for i, label in enumerate(labels)}
        names |= {key: labels[index] for key, index in tokenizer.get_vocab().items()}
        names |= {label: label for label in labels}
        if unknown := sorted({answer for e in examples for answer in e.answers} - names.keys()):
            raise EdgeError(
                f"the model does not know {len(unknown)} of these classes, such as {unknown[0]!r}; fit it to "
                "them with `edge prune`, or score its features with `edge eval --episodes`"
            )
        return [replace(e, answers=tuple(names[answer] for answer in e.answers)) for e in examples]

    def summarize(self, predictions: Predictions, examples: Sequence[Example]) -> dict[str, Any]:
        return {"accuracy": fmean(self.points(predictions, examples)), "images": len(examples)}

    def describe(self, summary: dict[str, Any]) -> str:
        if "episodes" not in summary:
            return "accuracy {accuracy:.2f} on {images} images".format(**summary)
        line = (
            "accuracy {accuracy:.2f} ± {interval:.2f} (95%) on {episodes} episodes, {ways}-way {shots}-shot"
        )
        return line.format(**summary)

    def points(self, predictions: Predictions, examples: Sequence[Example]) -> list[float]:
        return [100.0 * (text in e.answers) for text, e in zip(predictions, examples, strict=True)]
