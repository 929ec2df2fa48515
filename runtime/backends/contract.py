"""What a backend is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any, ClassVar

import numpy as np

from edge.runtime.bundle import StageSpec, TensorSpec
from edge.runtime.errors import EdgeError

MAX_BATCH = 1024

Tensor = Any
"""A numpy array, or an array on the backend's device."""


@dataclass(frozen=True)
class Options:
    device: int = 0
    batch_size: int | None = None
    """The most rows in one call. None leaves it to the backend."""
    kernels: bool = True
    """Whether a GPU backend may use the C++ kernels where they are faster."""

    def __post_init__(self) -> None:
        if self.batch_size is not None and not 1 <= self.batch_size <= MAX_BATCH:
            raise EdgeError(f"the batch size must be from 1 to {MAX_BATCH}, not {self.batch_size}")


class Backend(ABC):
    """Runs a bundle's stages. It is built as `cls(bundle, options)`, and used by one thread at a time."""

    name: ClassVar[str]
    variant: ClassVar[str]
    """Which of the bundle's variants it runs: `gpu` or `cpu`."""

    stages: Mapping[str, StageSpec]
    batch_size: int
    device: int | None = None
    """The GPU that holds its tensors, if any."""

    @abstractmethod
    def run(self, stage: str, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Starts a stage on 1 to `batch_size` rows.

        The outputs have as many rows as the stage's first input, and are valid until that stage runs again.
        """

    def repeat(self, stage: str, inputs: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Runs a stage again each time that its outputs are asked for. Inputs not given start as zeros.

        Between runs, the output `next_X` replaces the input `X`, and `new_X` fills the next slots of the
        cache `X`, `(rows, heads, slots, width)`, in place. The caller stops before a cache is full.
        """
        rows, specs = len(next(iter(inputs.values()))), self.stages[stage].inputs
        state = {n: inputs[n] if n in inputs else self._zeros(rows, spec) for n, spec in specs.items()}
        for step in count():
            yield (outputs := self.run(stage, state))
            for name, value in outputs.items():
                kind, _, target = name.partition("_")
                if kind == "next":
                    state[target] = value
                elif kind == "new":
                    state[target][:, :, step * value.shape[2] : (step + 1) * value.shape[2]] = value

    def _zeros(self, rows: int, spec: TensorSpec) -> Tensor:
        return np.zeros((rows, *spec.shape), spec.dtype)

    def upload(self, array: np.ndarray) -> Tensor:
        """A copy on the device, which lives until the backend is closed."""
        return array

    def fetch(self, tensor: Tensor) -> np.ndarray:
        """Waits for an output and returns it on the host."""
        return tensor

    def fetch_all(self, tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        return {name: self.fetch(tensor) for name, tensor in tensors.items()}

    @abstractmethod
    def close(self) -> None:
        """Frees the backend's memory."""
