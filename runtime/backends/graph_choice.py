"""Chooses among the graphs that can run a stage: the fastest of those that give the right outputs."""

import logging
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from edge.cpp_ext.build import KernelError
from edge.cpp_ext.library import load_library
from edge.runtime.backends.contract import Options
from edge.runtime.backends.probe import Arrays, Probe, probe_failure
from edge.runtime.gpu import DeviceArray, Gpu, Graph

log = logging.getLogger(__name__)

_ROUNDS, _LAUNCHES = 3, 10
_POISON = 0xFF
"""As bytes of a float it is NaN, and of an integer -1."""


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


class Candidates:
    """The graphs that were captured for one stage and size. Closing it frees all that were not taken."""

    def __init__(
        self,
        gpu: Gpu,
        stage: str,
        outputs: Mapping[str, DeviceArray],
        probe: Probe | None,
        tolerance: float,
        unordered: Collection[str],
    ) -> None:
        """The graphs must read the probe's inputs. With no probe, the first graph counts as right."""
        self._gpu, self._stage, self._outputs = gpu, stage, outputs
        self._probe, self._tolerance, self._unordered = probe, tolerance, unordered
        self._graphs: list[Graph] = []

    def check(self, graphs: Iterable[Graph]) -> list[Graph]:
        """Those that give the right outputs. Raises if none does."""
        rows, right, faults = len(next(iter(self._outputs.values()))), [], []
        for graph in graphs:
            self._graphs.append(graph)
            found = outputs_of(self._gpu, graph, self._outputs)
            if self._probe is None:
                if len(self._graphs) == 1:
                    self._probe = Probe.observed({}, found)
                    right.append(graph)
            elif fault := self._probe.fault(found, self._tolerance, self._unordered):
                faults.append(probe_failure(self._stage, rows, fault))
            else:
                right.append(graph)
        if faults and not right:
            raise faults[0]
        for failure in faults:
            log.warning("one form of %s; another is used", failure)
        return right

    def take(self, graph: Graph) -> Graph:
        self._graphs.remove(graph)
        return graph

    def close(self) -> None:
        self._gpu.drain()
        while self._graphs:
            self._graphs.pop().close()


def outputs_of(gpu: Gpu, graph: Graph, buffers: Mapping[str, DeviceArray]) -> Arrays:
    """Runs a graph once. What it leaves unwritten cannot pass for an earlier graph's result."""
    for buffer in buffers.values():
        gpu.fill(buffer, _POISON)
    graph.launch()
    return {name: gpu.download(buffer) for name, buffer in buffers.items()}


def time_graphs(gpu: Gpu, graphs: Sequence[Graph]) -> list[float]:
    """In microseconds, taking turns."""

    def microseconds(graph: Graph) -> float:
        start = time.perf_counter()
        for _ in range(_LAUNCHES):
            graph.launch()
        gpu.synchronize()
        return (time.perf_counter() - start) / _LAUNCHES * 1e6

    rounds = [[microseconds(graph) for graph in graphs] for _ in range(_ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]
