"""Writes a checkpoint as a bundle."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import onnx
import torch

from edge.calibration.int8 import TARGETS
from edge.export.cutting import cut
from edge.export.functions import to_onnx_with_functions
from edge.export.graphs import check_parity
from edge.export.probe import chain_examples, probe_file, probe_stage
from edge.export.report import render_report
from edge.export.rules import violations
from edge.models.base import Stage
from edge.models.checkpoint import Checkpoint, vocabulary_files
from edge.models.lowering import lower_stages, tensor_spec, variant_of
from edge.runtime.bundle import (
    TORCH,
    Bundle,
    Manifest,
    StageSpec,
    TensorSpec,
    Variant,
    write_bundle,
)
from edge.runtime.engines import build_engines
from edge.runtime.errors import EdgeError, UnavailableError
from edge.runtime.gpu import require_gpu

log = logging.getLogger(__name__)


def export_bundle(
    checkpoint: Checkpoint, out: Path, targets: Collection[str], checked_now: bool = False
) -> Bundle:
    """Quantized if the checkpoint has a plan. Nothing is written unless every graph passes its checks."""
    model = checkpoint.model
    files = vocabulary_files(model.vocabulary)
    variants, parity = {}, {}
    for target in targets:
        log.info("exporting the %s variant", target)
        variant = variant_of(target)
        variants[variant], parity[variant] = _export_variant(checkpoint, target, files)
    files |= {f"{TORCH}/{name}": data for name, data in checkpoint.files(whole=True).items()}
    settings, preprocessing = asdict(model.settings), model.settings.preprocessing
    manifest = Manifest(
        model.task, model.name, settings, preprocessing, checkpoint.random_weights, variants, model.prompt
    )
    sizes = {name: len(data) for name, data in files.items()}
    return write_bundle(out, manifest, files, render_report(checkpoint, manifest, sizes, parity, checked_now))


def build_engines_if_possible(bundle: Bundle, device: int) -> None:
    """The bundle is whole without engines, so a failure here is a warning."""
    if "gpu" not in bundle.manifest.variants:
        return
    try:
        require_gpu(device)
        build_engines(bundle, device, None, None)
    except UnavailableError:
        log.info("TensorRT engines will be built at the first load on a GPU, or by `edge build`")
    except EdgeError as error:
        log.warning("no TensorRT engines were built: %s", error)


def _export_variant(
    checkpoint: Checkpoint, target: str, files: dict[str, bytes]
) -> tuple[Variant, dict[str, float]]:
    """Adds the variant's files. Returns its description, and each graph's error against PyTorch."""
    model, plan = checkpoint.model, checkpoint.quant_config
    stages, dtype = lower_stages(model, target, plan), TARGETS[target].dtype
    references = stages if dtype == torch.float32 else lower_stages(model, target, plan, simulate=True)
    specs, probes, parity, variant = {}, {}, {}, variant_of(target)
    checked = chain_examples(stages, references) if model.prompt else stages
    for name, stage in stages.items():
        unquantized = model.stages()[name] if plan and stage.quantizable else None
        probes[name] = probe = probe_stage(checked[name], references[name], dtype, unquantized)
        inputs, expected, tolerance = probe.inputs, probe.outputs, probe.tolerance
        (graph, calls), file = to_onnx_with_functions(stage), f"{variant}/{name}.onnx"
        files[file] = graph.SerializeToString()
        parity[name] = check_parity(
            file, files[file], checked[name], references[name], tolerance, variant == "gpu"
        )
        ports = _specs(stage, graph.graph.input, inputs), _specs(stage, graph.graph.output, expected)
        specs[name] = StageSpec(file, *ports, tolerance, shared=stage.shared, unordered=stage.unordered)
        if variant == "gpu":
            if faults := violations(graph):
                raise EdgeError(f"{file} breaks {len(faults)} of TensorRT's rules; the first: {faults[0]}")
            if calls:
                steps, pieces = cut(graph, calls, stage, f"{variant}/{name}")
                specs[name] = replace(specs[name], cut=steps)
                files |= {path: piece.SerializeToString() for path, piece in pieces.items()}
    files[f"{variant}/probe.npz"] = probe_file(probes)
    precision = f"fp{dtype.itemsize * 8}" if not plan else "fp8" if TARGETS[target].fp8 else "int8"
    return Variant(precision, specs, f"{variant}/probe.npz"), parity


def _specs(
    stage: Stage, declared: Iterable[onnx.ValueInfoProto], arrays: Mapping[str, np.ndarray]
) -> dict[str, TensorSpec]:
    dtypes = {
        value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        for value in declared
    }
    return {name: tensor_spec(stage, name, dtypes[name].name, array.shape) for name, array in arrays.items()}
