"""Decides by measurement whether a stage is faster with the C++ kernels than as one plain graph."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from edge.cpp_ext.build import KernelError
from edge.cpp_ext.library import load_library
from edge.runtime.backends.contract import Options
from edge.runtime.errors import EdgeError
from edge.runtime.gpu import DeviceArray, Gpu
from edge.runtime.probe import relative_error

log = logging.getLogger(__name__)

Replay = Callable[[], None]
_ROUNDS, _REPLAYS = 3, 10


@dataclass(frozen=True)
class Race:
    stage: str
    batch: int
    plain_us: float
    kernels_us: float


def why_no_kernels(options: Options) -> str | None:
    if not options.kernels:
        return "they are switched off"
    try:
        load_library()
    except KernelError as error:
        log.info("%s", error)
        return str(error)
    return None


def race(
    gpu: Gpu, plain: Replay, fused: Replay, outputs: Mapping[str, DeviceArray], tolerance: float
) -> tuple[float, float]:
    """Each form's time in microseconds. Raises unless both give the same outputs."""

    def results(form: Replay) -> dict[str, np.ndarray]:
        for buffer in outputs.values():
            gpu.clear(buffer)
        form()
        return {name: gpu.download(buffer) for name, buffer in outputs.items()}

    if (error := relative_error(results(fused), results(plain))) > tolerance:
        raise EdgeError(f"their result differs from the plain graph's by {error:.1%}")
    return time_both(gpu, plain, fused)


def time_both(gpu: Gpu, first: Replay, second: Replay) -> tuple[float, float]:
    """In microseconds, taking turns."""

    def microseconds(form: Replay) -> float:
        start = time.perf_counter()
        for _ in range(_REPLAYS):
            form()
        gpu.synchronize()
        return (time.perf_counter() - start) / _REPLAYS * 1e6

    rounds = [(microseconds(first), microseconds(second)) for _ in range(_ROUNDS)]
    return min(times[0] for times in rounds), min(times[1] for times in rounds)
