"""The probe: synthetic inputs for each stage, with the outputs that they gave at export."""

import io
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from edge.runtime.backends.contract import Backend
from edge.runtime.bundle import Bundle
from edge.runtime.errors import EdgeError

Arrays = Mapping[str, np.ndarray]

FEW = 16
"""A row of up to so many scores may have next to no spread, so it is judged by their size."""
_CHOSEN_FROM = {"index": "logits"}
"""The integer outputs that are the place of the largest value in another output."""


@dataclass(frozen=True)
class Probe:
    """Some rows of one stage's inputs, with the right outputs."""

    inputs: Arrays
    outputs: Arrays
    decided: np.ndarray
    """For each row, whether no choice in the stage was a near tie, so that its integers must be equal."""

    @staticmethod
    def observed(inputs: Arrays, outputs: Arrays) -> "Probe | None":
        """From a run that is trusted. None if it overflowed, which the pipeline reports of those rows."""
        if not all(np.isfinite(value).all() for value in outputs.values()):
            return None
        return Probe(inputs, outputs, np.zeros(len(next(iter(outputs.values()))), bool))

    @property
    def rows(self) -> int:
        return len(self.decided)

    def batch(self, rows: int, shared: str = "", group: int = 1) -> "Probe":
        """Its rows in turn, each `group` times. The `shared` input has one row for each group."""
        turns = np.arange(rows // group) % self.rows
        order = turns.repeat(group)
        inputs = {name: value[turns if name == shared else order] for name, value in self.inputs.items()}
        outputs = {name: value[order] for name, value in self.outputs.items()}
        return Probe(inputs, outputs, self.decided[order])

    def fault(self, found: Arrays, tolerance: float, unordered: Collection[str] = ()) -> str | None:
        """What is wrong with these outputs, if anything."""
        error = relative_error(found, self.outputs, unordered)
        if error > tolerance:
            return "its output is not finite" if np.isinf(error) else f"its output is off by {error:.1%}"
        for name, expected in self.outputs.items():
            if expected.dtype.kind == "f":
                continue
            if not np.array_equal(found[name][self.decided], expected[self.decided]):
                return f"its output {name} is wrong"
            if (scores := _CHOSEN_FROM.get(name, "")) in found and not _is_best(found[name], found[scores]):
                return f"its output {name} does not match its {scores}"
        return None


def pack_probes(probes: Mapping[str, Probe]) -> bytes:
    arrays: dict[str, Any] = {}
    for stage, probe in probes.items():
        arrays |= {f"{stage}.in.{name}": value for name, value in probe.inputs.items()}
        arrays |= {f"{stage}.out.{name}": value for name, value in probe.outputs.items()}
        arrays[f"{stage}.decided"] = probe.decided
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def read_probes(bundle: Bundle, variant: str) -> dict[str, Probe]:
    """By stage. Formats 1 and 2 have one row, and do not say whether it was decided."""
    arrays = np.load(io.BytesIO(bundle.read(bundle.variant(variant).probe)), allow_pickle=False)
    return {
        name: Probe(
            {key: arrays[f"{name}.in.{key}"] for key in stage.inputs},
            {key: arrays[f"{name}.out.{key}"] for key in stage.outputs},
            arrays.get(f"{name}.decided", np.array([False])),
        )
        for name, stage in bundle.variant(variant).stages.items()
    }


def relative_error(found: Arrays, expected: Arrays, unordered: Collection[str] = ()) -> float:
    """The error of the worst row of any float output, as a share of that output's spread.

    It is infinite if a value is not finite.
    """
    worst = 0.0
    for name, value in expected.items():
        if value.dtype.kind != "f":
            continue
        if found[name].shape != value.shape or not (np.isfinite(found[name]) & np.isfinite(value)).all():
            return float("inf")
        value = value.astype(np.float64)
        spread = value.std() if value[0].size > FEW else max(float(np.abs(value).mean()), 1.0)
        distance = _set_distance if name in unordered else _mean_square_distance
        error = max(map(distance, found[name], value))
        worst = max(worst, float(np.sqrt(error) / max(spread, 1e-6)))
    return worst


def check_probe(backend: Backend, bundle: Bundle) -> None:
    """Raises unless every stage gives what it gave at export, for one row and for a batch."""
    for name, probe in read_probes(bundle, backend.variant).items():
        stage = backend.stages[name]
        # A GPU has other kernels for a batch, which even two copies of one row put to the test.
        most = max(probe.rows, 2) if backend.static_shapes else probe.rows
        for rows in sorted({1, min(most, backend.batch_size)}):
            batch = probe.batch(rows)
            found = backend.fetch_all(backend.run(name, batch.inputs))
            if fault := batch.fault(found, stage.tolerance, stage.unordered):
                raise probe_failure(name, rows, fault)


def probe_failure(stage: str, rows: int, fault: str) -> EdgeError:
    return EdgeError(f"stage {stage} fails the bundle's probe: {fault} in a batch of {rows}")


def _is_best(index: np.ndarray, scores: np.ndarray) -> bool:
    chosen = index[:, None] == np.arange(scores.shape[1])
    best = scores >= scores.max(1, keepdims=True) - 0.01
    return bool((chosen & best).any(1).all())


def _mean_square_distance(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.mean((found - expected) ** 2))


def _set_distance(found: np.ndarray, expected: np.ndarray) -> float:
    """From the median expected vector to the nearest that was found, since a near tie may swap a few."""
    return float(np.median(((expected[:, None] - found) ** 2).mean(2).min(1)))
