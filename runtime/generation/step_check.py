"""Checks that a backend carries state and caches from step to step as the host would."""

import numpy as np

from edge.runtime.backends.contract import Backend
from edge.runtime.backends.probe import Arrays, probe_failure, read_probes, relative_error
from edge.runtime.bundle import Bundle
from edge.runtime.generation.kv_cache import Context
from edge.runtime.generation.step_batch import StepBatch

_REPEATED_STEPS, _SAME_GRAPH_TOLERANCE = 3, 0.01


def check_steps(backend: Backend, bundle: Bundle) -> None:
    """A backend on the host copies with NumPy, which needs no check."""
    if "step" in backend.stages and backend.device is not None:
        rows = min(2, backend.batch_size)
        if fault := _repeat_fault(backend, read_probes(bundle, backend.variant)["step"].batch(rows).inputs):
            raise probe_failure("step", rows, fault)


def _repeat_fault(backend: Backend, inputs: Arrays) -> str | None:
    """Compares a few steps as the generator takes them with the same steps, carried by the host."""
    stage, batch = backend.stages["step"], StepBatch(backend)
    context = {name: value for name, value in inputs.items() if name not in {*stage.state, *stage.caches}}
    rows, steps = range(len(inputs["position"])), min(_REPEATED_STEPS, batch.max_steps)
    kept = {name: backend.upload(value) for name, value in context.items()}
    length = stage.lengths(context).get("tokens", 0)
    batch.join({row: [Context(kept, row, length)] for row in rows}, steps, [0] * len(rows))
    on_host = backend.fetch_all(batch.inputs)
    if not all(np.array_equal(on_host[name][tuple(map(slice, x.shape))], x) for name, x in context.items()):
        return "its context is copied wrongly"
    for step, found in enumerate([backend.fetch_all(batch.step()) for _ in range(steps)]):
        expected = backend.fetch_all(backend.run("step", on_host))
        error = relative_error(found, expected)
        if error > _SAME_GRAPH_TOLERANCE:
            return f"step {step + 1} is off by {error:.1%}"
        if error == 0 and not all(np.array_equal(found[key], value) for key, value in expected.items()):
            return f"step {step + 1} makes another choice from the same scores"
        # From the device's outputs, so that a near tie does no harm.
        on_host |= {name: found[output] for name, output in stage.state.items()}
        for name, output in stage.caches.items():
            on_host[name][:, :, step * batch.beams : (step + 1) * batch.beams] = found[output]
    return None
