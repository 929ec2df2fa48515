"""The probe: synthetic inputs for each stage, with the outputs that they gave at export."""

import io
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from edge.runtime.backends.contract import Backend
from edge.runtime.bundle import Bundle
from edge.runtime.errors import EdgeError

Arrays = Mapping[str, np.ndarray]
_FEW = 16


def pack_probe(stages: Mapping[str, tuple[Arrays, Arrays]]) -> bytes:
    """Serializes each stage's inputs and outputs."""
    arrays: dict[str, Any] = {}
    for stage, (inputs, outputs) in stages.items():
        arrays |= {f"{stage}.in.{name}": value for name, value in inputs.items()}
        arrays |= {f"{stage}.out.{name}": value for name, value in outputs.items()}
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def relative_error(found: Arrays, expected: Arrays, unordered: Collection[str] = ()) -> float:
    """The worst error of a float output, as a share of its spread. Infinite if a value is not finite.

    Integer outputs are choices, which rounding may flip, so they are judged by the floats behind them.
    """
    worst = 0.0
    for name, value in expected.items():
        if value.dtype.kind != "f":
            continue
        if found[name].shape != value.shape or not np.isfinite([found[name], value]).all():
            return float("inf")
        value = value.astype(np.float64)
        # A row of a few scores may have next to no spread, so it is judged by their size.
        spread = value.std() if value[0].size > _FEW else max(float(np.abs(value).mean()), 1.0)
        error = (
            _set_distance(found[name], value) if name in unordered else np.mean((found[name] - value) ** 2)
        )
        worst = max(worst, float(np.sqrt(error) / max(spread, 1e-6)))
    return worst


def _set_distance(found: np.ndarray, expected: np.ndarray) -> float:
    """From the median expected vector to the nearest that was found, since a near tie may swap a few."""
    return float(np.median(((expected[:, :, None] - found[:, None]) ** 2).mean(3).min(2)))


def check_probe(backend: Backend, bundle: Bundle) -> None:
    """Raises unless every stage gives what it gave at export."""
    variant = bundle.variant(backend.variant)
    probe = np.load(io.BytesIO(bundle.read(variant.probe)), allow_pickle=False)
    for name, stage in variant.stages.items():
        outputs = backend.run(name, {key: probe[f"{name}.in.{key}"] for key in stage.inputs})
        found = {key: backend.fetch(value) for key, value in outputs.items()}
        expected = {key: probe[f"{name}.out.{key}"] for key in stage.outputs}
        error = relative_error(found, expected, stage.unordered)
        if error > stage.tolerance:
            fault = "is not finite" if np.isinf(error) else f"is off by {error:.1%}"
            raise EdgeError(f"stage {name} fails the bundle's probe: its output {fault}")
