"""Makes a variant's probe: inputs for each stage, the outputs that PyTorch gives, and the error allowed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from edge.models.base import Stage
from edge.models.lowering import run_stage
from edge.runtime.probe import FEW, Probe, pack_probes, relative_error

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.08}
_MAX_TOLERANCE = 0.7
"""Unrelated outputs differ by more than 1."""
_NEAR_TIE = 4
"""Two scores are a near tie if they are within so many times the tolerance."""
_MASKED = -1e4
_LARGE_STAGE_WEIGHTS = 50_000_000
"""On a CPU, a second row of such a stage would add seconds to each load, and run the same kernels."""


@dataclass(frozen=True)
class StageProbe(Probe):
    tolerance: float


def probe_stage(stage: Stage, reference: Stage, dtype: torch.dtype, unquantized: Stage | None) -> StageProbe:
    """Runs `reference` on the examples of `stage`. If it is quantized, `unquantized` is its float form."""
    weights = sum(tensor.numel() for tensor in reference.module.state_dict().values())
    rows = 1 if dtype == torch.float32 and weights > _LARGE_STAGE_WEIGHTS else 2
    inputs = _shortest_example(stage, rows)
    with ChoiceMargins(rows) as choices:
        outputs = run_stage(reference, inputs)
    tolerance = _TOLERANCE[dtype]
    if unquantized:
        # The slightest difference flips a rounding, and the flips spread, so two correct INT8 runs
        # may differ from each other by as much as each differs from float.
        noise = relative_error(outputs, run_stage(unquantized, inputs), stage.unordered)
        tolerance = min(tolerance + 2 * noise, _MAX_TOLERANCE)
    if dtype == torch.float16:
        outputs = {name: _halved(value) for name, value in outputs.items()}
    return StageProbe(inputs, outputs, choices.margins > _NEAR_TIE * tolerance, tolerance)


def probe_file(probes: Mapping[str, StageProbe]) -> bytes:
    return pack_probes(probes)


class ChoiceMargins(TorchFunctionMode):
    """Watches each `topk` and `argmax`. `margins` has each row's narrowest gap, over the scores' spread."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.margins = np.full(rows, np.inf)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if (name := getattr(function, "__name__", "")) in ("topk", "argmax"):
            parameters = ("input", "k", "dim") if name == "topk" else ("input", "dim")
            given = dict(zip(parameters, args, strict=False)) | (kwargs or {})
            self._note(given["input"].movedim(given.get("dim", -1), -1).float(), given.get("k", 1))
        return result

    def _note(self, scores: Tensor, count: int) -> None:
        if scores.shape[-1] == 1:
            return
        if (scores >= 0).all() and ((scores.sum(-1) - 1).abs() < 1e-3).all():
            scores = scores.log()  # The error of a probability is that of its logit.
        usable = scores[scores > _MASKED]
        spread = usable.std() if scores.shape[-1] > FEW else usable.abs().mean().clamp(min=1)
        best = scores.topk(min(count + 1, scores.shape[-1])).values
        gaps = (-best.diff() / spread).nan_to_num(0)
        groups = 1 if len(gaps) % len(self.margins) or gaps.ndim == 1 else len(self.margins)
        self.margins = np.minimum(self.margins, gaps.reshape(groups, -1).amin(1).cpu().numpy())


def _shortest_example(stage: Stage, rows: int) -> dict[str, np.ndarray]:
    """An example of several rows has longer open axes, so it is cut to the lengths that one row has."""
    one, inputs = stage.example(1), {}
    for name, value in stage.example(rows).items():
        if name in stage.open:
            axis = 1 + stage.open[name][0]
            value = value.narrow(axis, 0, one[name].shape[axis])
        inputs[name] = value.contiguous().numpy()
    return inputs


def _halved(value: np.ndarray) -> np.ndarray:
    fits = value.dtype == np.float32 and np.abs(value).max() < np.finfo(np.float16).max
    return value.astype(np.float16) if fits else value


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
