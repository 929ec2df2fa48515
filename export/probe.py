"""Makes a variant's probe: inputs for each stage, the outputs that PyTorch gives, and the error allowed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise

import torch

from edge.models.base import Stage
from edge.models.lowering import run_stage
from edge.runtime.probe import Arrays, pack_probe, relative_error

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.08}
_MAX_TOLERANCE = 0.7
"""Unrelated outputs differ by more than 1."""


@dataclass(frozen=True)
class StageProbe:
    inputs: Arrays
    outputs: Arrays
    tolerance: float


def probe_stage(stage: Stage, reference: Stage, dtype: torch.dtype, unquantized: Stage | None) -> StageProbe:
    """Runs `reference` on the examples of `stage`. If it is quantized, `unquantized` is its float form."""
    inputs = {key: value.numpy() for key, value in stage.example(1).items()}
    outputs, tolerance = run_stage(reference, inputs), _TOLERANCE[dtype]
    if unquantized:
        # The slightest difference flips a rounding, and the flips spread, so two correct INT8 runs
        # may differ from each other by as much as each differs from float.
        noise = relative_error(outputs, run_stage(unquantized, inputs), stage.unordered)
        tolerance = min(tolerance + 2 * noise, _MAX_TOLERANCE)
    return StageProbe(inputs, outputs, tolerance)


def probe_file(probes: Mapping[str, StageProbe]) -> bytes:
    return pack_probe({name: (probe.inputs, probe.outputs) for name, probe in probes.items()})


def chain_examples(stages: Mapping[str, Stage], references: Mapping[str, Stage]) -> dict[str, Stage]:
    """Each stage's examples take what the one before gives. On noise, a language model is chaotic."""
    chained = dict(stages)

    def example(before: str, name: str, rows: int) -> dict[str, torch.Tensor]:
        inputs = {key: value.numpy() for key, value in chained[before].example(rows).items()}
        given, made_up = run_stage(references[before], inputs), stages[name].example(rows)
        return {key: torch.tensor(given[key]).to(x) if key in given else x for key, x in made_up.items()}

    for before, name in pairwise(stages):
        chained[name] = replace(stages[name], example=cache(partial(example, before, name)))
    return chained
