"""The `cpu` backend: ONNX Runtime."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime

from edge.runtime.backends.contract import Backend, Options, Tensor
from edge.runtime.bundle import Bundle
from edge.runtime.machine import usable_cores
from edge.runtime.telemetry import onnxruntime_telemetry_wanted
from edge.runtime.tracing import span

_PIXELS_A_CORE = 4 * 224**2

if not onnxruntime_telemetry_wanted():
    onnxruntime.disable_telemetry_events()  # For a program that imported onnxruntime before edge.


def open_session(
    graph: bytes | Path, as_written: bool = False, planned: bool = True
) -> onnxruntime.InferenceSession:
    """A graph made for a GPU must run `as_written`: fused into a CPU's INT8 kernels, it could saturate.

    If `planned`, each shape gets a block of memory of its own, which a transformer gains nothing from.
    """
    options = onnxruntime.SessionOptions()
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.enable_mem_pattern = 3, planned
    options.intra_op_num_threads = usable_cores()
    # Idle workers would otherwise spin, taking cores from the decoders and the other stages.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    slower = {"SkipLayerNormFusion"}  # Its kernel takes three times as long as the two that it replaces.
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"], disabled_optimizers=slower)


class CpuBackend(Backend):
    name, variant = "cpu", "cpu"

    def __init__(self, bundle: Bundle, options: Options) -> None:
        self.stages = bundle.variant(self.variant).stages
        usual = 2 if bundle.manifest.prompt else min(max(2 * usable_cores(), 8), 32)
        self.batch_size = options.batch_size or usual
        # More pixels than this at once fall out of the caches, and take longer each.
        inputs = bundle.manifest.preprocessing
        pixels = 1 if inputs.features else inputs.images * inputs.image_size**2
        self._encoded_at_once = max(_PIXELS_A_CORE * usable_cores() // pixels, 1)
        self._sessions = {
            name: open_session(bundle.checked_path(s.file), planned=not bundle.manifest.prompt)
            for name, s in self.stages.items()
        }

    def run(self, stage: str, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        names, session = list(self.stages[stage].outputs), self._sessions[stage]
        with span(stage):
            if stage != "encode" or len(pixels := next(iter(inputs.values()))) <= self._encoded_at_once:
                return dict(zip(names, session.run(names, dict(inputs)), strict=True))
            parts = np.array_split(pixels, math.ceil(len(pixels) / self._encoded_at_once))
            found = [session.run(names, dict.fromkeys(inputs, part)) for part in parts]
            return dict(zip(names, map(np.concatenate, zip(*found, strict=True)), strict=True))

    def close(self) -> None:
        self._sessions.clear()
