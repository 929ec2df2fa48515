from collections.abc import Sequence
from itertools import takewhile, zip_longest
from pathlib import Path
from statistics import pstdev
from typing import Any

from edge.datasets.captions import read_captions
from edge.datasets.examples import Example
from edge.metrics.captions import caption_scores, cider_of_each, tokenize
from edge.runtime.media import Media
from edge.tasks.base import Predictions, Task


class CaptionTask(Task):
    metric, outputs = "CIDEr", "words"
    changes_per_point = 3

    def read(self, path: Path, split: str, media: Media) -> list[Example]:
        return read_captions(path, split, media)

    def _read_listed(self, file: Path, media: Media) -> list[Example]:
        return read_captions(file, "train", media, labelled=False)

    def summarize(self, predictions: Predictions, examples: Sequence[Example]) -> dict[str, Any]:
        scores = caption_scores([text or "" for text in predictions], [e.answers for e in examples])
        return {**scores, "captions": len(examples)}

    def describe(self, summary: dict[str, Any]) -> str:
        return (
            "CIDEr {cider:.3f} on {captions} captions\n  ROUGE-L {rouge_l:.3f}\n"
            "  BLEU-1 to 4 {bleu1:.3f} {bleu2:.3f} {bleu3:.3f} {bleu4:.3f}"
        ).format(**summary)

    def points(self, predictions: Predictions, examples: Sequence[Example]) -> list[float]:
        scores = cider_of_each([text or "" for text in predictions], [e.answers for e in examples])
        return [100 * score for score in scores]

    def unchanged(self, found: str | None, expected: str) -> list[bool]:
        """Word by word, up to the first that differs: after it, the models are continuing different texts."""
        pairs = zip_longest((*tokenize(found or ""), ""), (*tokenize(expected), ""))
        same = list(takewhile(bool, (ours == theirs for ours, theirs in pairs)))
        return same if found == expected else [*same, False]

    def chance(self, losses: Sequence[float]) -> float:
        """A standard error. One reworded caption moves its CIDEr by tens of points, up as often as down."""
        return pstdev(losses) / len(losses) ** 0.5
