"""Classification. The task's stages are:

encode(image) -> features
classify(features) -> index, score, logits
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from edge.runtime.backends.contract import Tensor
from edge.runtime.errors import InputError
from edge.runtime.pipeline import NOT_FINITE, Result, UnaskedPipeline, batches


@dataclass(frozen=True)
class Label(Result):
    index: int = -1
    """Its place in the pipeline's `labels`."""


class ClassifyPipeline(UnaskedPipeline[Label]):
    result = Label

    def classify(self, image: Any) -> Any:
        """A `Label` for one image, a list for a list or tuple, and otherwise a lazy iterator.

        A bad image among several gets a `Label` with `error` set. A call about one raises InputError.
        """
        return self._each(image)

    def features(self, images: Iterable[Any]) -> Iterator[np.ndarray | InputError]:
        """For each image, what the head sees of it, or why it cannot be read."""
        self._require_open()
        for batch, _ in batches(self.feed, ((image, None) for image in images), self.backend.batch_size):
            with self._exclusive():
                rows = self.backend.fetch(self.run_encoder(batch.pixels)["features"])
            for row, values in enumerate(rows.astype(np.float32)):
                yield InputError(batch.errors[row]) if row in batch.errors else values

    def infer(self, pixels: Tensor) -> list[Label]:
        outputs = self.backend.run("classify", self.run_encoder(pixels))
        indices, scores = (self.backend.fetch(outputs[name]).tolist() for name in ("index", "score"))
        return [
            Label(self.labels[index], score, index=index)
            if math.isfinite(score)
            else Label.failed(NOT_FINITE)
            for index, score in zip(indices, scores, strict=True)
        ]
