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
"""More than this at once fall out of the caches, and take longer each."""
_BATCH_PIXELS_A_CORE = 8 * 512**2

if not onnxruntime_telemetry_wanted():
    onnxruntime.disable_telemetry_events()  # For a program that imported onnxruntime before edge.


def open_session(
    graph: bytes | Path,
    weights: Path | None = None,
    as_written: bool = False,
    planned: bool = True,
    frugal: bool = False,
) -> onnxruntime.InferenceSession:
    """A graph made for a GPU must run `as_written`: fused into a CPU's INT8 kernels, it could saturate.

    If `planned`, each shape gets a block of memory of its own, which does not pay where shapes vary.
    A `frugal` session is slower, and holds no copy of its weights.
    """
    options = onnxruntime.SessionOptions()
    if weights:
        # The session copies from this. Left to map the file itself, it would crash if that were overwritten.
        data = np.memmap(weights, mode="r")
        options.add_external_initializers_from_files_in_memory([weights.name], [data], [len(data)])
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if frugal:
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.disable_prepacking", "1")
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
        inputs, cores = bundle.manifest.preprocessing, usable_cores()
        pixels = 1 if inputs.features else inputs.images * inputs.image_size**2
        usual = min(max(2 * cores, 8), 32, max(_BATCH_PIXELS_A_CORE * cores // pixels, 2))
        self.batch_size = options.batch_size or usual
        self._encoded_at_once = max(_PIXELS_A_CORE * cores // pixels, 1)
        planned = not any(stage.max_lengths for stage in self.stages.values())
        self._sessions = {
            name: open_session(bundle.checked_path(stage.file), bundle.weights_path(stage), planned=planned)
            for name, stage in self.stages.items()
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
