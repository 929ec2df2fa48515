"""The host feed: Pillow on a pool of threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from edge.runtime.backends.contract import Tensor
from edge.runtime.errors import InputError
from edge.runtime.images import FILE, model_pixels
from edge.runtime.machine import usable_cores


@dataclass(frozen=True)
class Batch:
    pixels: Tensor
    """uint8 `(N, size, size, 3)`, a row for each source. A source that failed is black."""
    errors: dict[int, str]


class HostFeed:
    name = "host"

    def __init__(self, image_size: int) -> None:
        self.image_size = image_size
        self._pool = ThreadPoolExecutor(min(usable_cores(), 32), "edge-decode")

    def hold(self, source: Any) -> Any:
        """Makes a source safe to read later, since a camera loop may write its next frame over this one."""
        if isinstance(source, (*FILE, InputError)):
            return source
        try:
            return model_pixels(source, self.image_size)
        except InputError as error:
            return error

    def submit(self, sources: Sequence[Any]) -> Callable[[], Batch]:
        """Starts on sources that went through `hold`. Returns a function that waits for the batch."""
        batch = Batch(np.zeros((len(sources), self.image_size, self.image_size, 3), np.uint8), {})

        def decode(row: int) -> None:
            try:
                batch.pixels[row] = self._pixels(sources[row])
            except InputError as error:
                batch.errors[row] = str(error)

        jobs = self._pool.map(decode, range(len(sources)))

        def wait() -> Batch:
            list(jobs)
            return batch

        return wait

    def close(self) -> None:
        self._pool.shutdown()

    def _pixels(self, held: Any) -> np.ndarray:
        if isinstance(held, InputError):
            raise held
        return held if isinstance(held, np.ndarray) else model_pixels(held, self.image_size)
