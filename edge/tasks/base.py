"""What evaluation, calibration, pruning and the bench need to know of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from tokenizers import Tokenizer

from edge.datasets.examples import Example
from edge.datasets.files import inputs_in, readable
from edge.runtime.media import Media

Predictions = Sequence[str | None]
"""A text for each example, or None where it failed."""


class Task(ABC):
    metric: ClassVar[str] = "accuracy"
    """The name of `points`."""
    outputs: ClassVar[str]
    """What `unchanged` counts."""
    changes_per_point: ClassVar[float] = 5
    """The percentage of those that INT8 may change, for each point of its budget."""
    stock_questions: ClassVar[tuple[str, ...]] = ("",)
    """Asked of inputs that come with no question."""

    @abstractmethod
    def read(self, path: Path, split: str, media: Media) -> list[Example]:
        """Labelled examples. `split` is train, val (to tune on) or test."""

    def read_unlabelled(self, path: Path, media: Media) -> list[Example]:
        """A folder of inputs, or a data file whose labels are optional."""
        if path.is_dir():
            return [Example(Path(file)) for file in readable(inputs_in(path, media))]
        return self._read_listed(path, media)

    @abstractmethod
    def _read_listed(self, file: Path, media: Media) -> list[Example]: ...

    def in_terms_of(
        self, tokenizer: Tokenizer, labels: Sequence[str], examples: Sequence[Example]
    ) -> list[Example]:
        """The examples with their answers spelt as a model with this vocabulary gives them."""
        return list(examples)

    @abstractmethod
    def summarize(self, predictions: Predictions, examples: Sequence[Example]) -> dict[str, Any]:
        """What `edge eval --json` prints."""

    @abstractmethod
    def describe(self, summary: dict[str, Any]) -> str:
        """What `edge eval` prints."""

    @abstractmethod
    def points(self, predictions: Predictions, examples: Sequence[Example]) -> list[float]:
        """Each example's score, on the scale that budgets use."""

    def unchanged(self, found: str | None, expected: str) -> list[bool]:
        """For each choice that two models made from the same state, whether they agree."""
        return [found == expected]

    def chance(self, losses: Sequence[float]) -> float:
        """How much of the mean loss of points may be luck, and is not held against a model."""
        return 0.0
