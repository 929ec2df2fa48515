"""Fill in the blank. The task's stages are:

encode(video) -> regions                        a vector for each frame
answer(tokens, regions, owner) -> index, score, logits, attention, and for some models video_share
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from edge.runtime.backends.contract import Tensor
from edge.runtime.errors import InputError
from edge.runtime.tasks.results import Filling
from edge.runtime.tasks.vqa import VqaPipeline
from edge.runtime.text import pad, sentence_ids


class BlankPipeline(VqaPipeline):
    result = Filling

    def fill(self, video: Any, sentence: Any, choices: Sequence[str] | None = None) -> Any:
        """The missing word of a sentence such as "She sits on the _____."; otherwise as `answer`."""
        return self.answer(video, sentence, choices)

    def split(self, questions: Sequence[Sequence[int]]) -> list[np.ndarray]:
        return [pad(questions, self._most_words)]

    @property
    def _most_words(self) -> int:
        return self.backend.stages["answer"].inputs["tokens"].shape[0]

    def _tokenize(self, question: str) -> tuple[list[int], tuple[str, ...]]:
        if (count := len(sentence_ids(self.tokenizer, question))) > self._most_words:
            raise InputError(
                f"the sentence has {count} words, over this bundle's limit of {self._most_words}; "
                "export it with a larger max_words"
            )
        return super()._tokenize(question)

    def _read(self, tokens: Sequence[Tensor]) -> dict[str, Tensor]:
        return {"tokens": tokens[0]}
