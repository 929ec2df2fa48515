"""Trains a model that fills blanks, as a question answerer is trained."""

from collections.abc import Sequence
from pathlib import Path

from edge.datasets.blanks import read_blanks
from edge.datasets.examples import Example
from edge.models.base import Vocabulary
from edge.models.vocabulary import blank_vocabulary
from edge.runtime.text import sentence_ids
from edge.training.loop import Schedule
from edge.training.trainer import hold_out
from edge.training.vqa import VqaTrainer


class BlankTrainer(VqaTrainer):
    question_ids = staticmethod(sentence_ids)

    def schedule(self) -> Schedule:
        return Schedule.for_set(len(self.training), epochs=4, batch_size=256, learning_rate=4e-3)

    def _read(self, paths: Sequence[Path]) -> tuple[list[Example], list[Example]]:
        examples = [example for path in paths for example in read_blanks(path, "train", self.settings.media)]
        self._adopt_features(examples)
        return hold_out(examples)

    def vocabulary(self) -> Vocabulary:
        return blank_vocabulary(self.training)
