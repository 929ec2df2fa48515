"""A model's stages as one target runs them. Export, the `cuda` backend and the accuracy check share this."""

import copy
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from edge.calibration.config import QuantConfig
from edge.calibration.dense import lower_dense
from edge.calibration.int8 import TARGETS
from edge.calibration.lower import lower
from edge.models.base import Model, Stage, as_tuple
from edge.runtime.bundle import Manifest, StageSpec, TensorSpec


def variant_of(target: str) -> str:
    return "gpu" if target == "fp8" else target


def target_of(manifest: Manifest, variant: str) -> str:
    return "fp8" if manifest.variants[variant].precision == "fp8" else variant


def lower_stages(
    model: Model, target: str, plan: QuantConfig | None, simulate: bool = False
) -> dict[str, Stage]:
    """With `simulate`, FP32 stands in for FP16, which most CPUs compute slowly."""
    hardware = replace(TARGETS[target], dtype=torch.float32) if simulate else TARGETS[target]

    def lowered(name: str, stage: Stage) -> Stage:
        module: nn.Module
        if plan and stage.dense:
            kept = plan.targets[target].float_layers_of(name)
            module = lower_dense(stage.module, hardware, plan.stages[name], stage.dense, kept)
        elif not stage.int8:
            # Weights that already have the right type are shared, which spares a large model its memory.
            cast = {
                id(w): nn.Parameter(w.detach().to(hardware.dtype), False) for w in stage.module.parameters()
            }
            module = copy.deepcopy(stage.module, cast).eval().to(hardware.dtype)
        elif plan:
            module = lower(
                stage.module, hardware, plan.stages[name], plan.targets[target].float_layers_of(name)
            )
        else:
            module = lower(stage.module, hardware, None)

        def example(rows: int) -> dict[str, Tensor]:
            return {
                k: x.to(hardware.dtype) if x.is_floating_point() and k not in stage.exact else x
                for k, x in stage.example(rows).items()
            }

        return replace(stage, module=module, example=example)

    return {name: lowered(name, stage) for name, stage in model.stages().items()}


@torch.no_grad()
def run_stage(stage: Stage, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Runs an FP32 or simulated stage on host arrays."""
    device = next(chain(stage.module.parameters(), stage.module.buffers()), torch.empty(0)).device
    tensors = [torch.tensor(value, device=device) for value in inputs.values()]
    outputs = as_tuple(stage.module(*(x.float() if x.is_floating_point() else x for x in tensors)))
    return {name: y.contiguous().cpu().numpy() for name, y in zip(stage.outputs, outputs, strict=True)}


def tensor_spec(stage: Stage, name: str, dtype: str, example: tuple[int, ...]) -> TensorSpec:
    spec = TensorSpec(dtype, tuple(example[1:]), stage.open.get(name))
    return replace(spec, shape=spec.shape_at(stage.lengths))


def describe(stage: Stage) -> StageSpec:
    """Its inputs, for a backend that has no graphs."""
    inputs = {
        name: tensor_spec(stage, name, str(x.dtype).removeprefix("torch."), x.shape)
        for name, x in stage.example(1).items()
    }
    return StageSpec("", inputs, {}, 0, shared=stage.shared)
