"""The `cuda` backend: the model's own modules with INT8 kernels, compiled, and replayed from CUDA graphs."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from edge.backends.blocks import fuse_blocks
from edge.backends.dense_layers import use_dense_kernels
from edge.backends.kernel_layers import use_kernels
from edge.calibration.config import QuantConfig
from edge.cpp_ext.modules import kernel_modules
from edge.models.base import as_tuple
from edge.models.checkpoint import Checkpoint, bundled_checkpoint
from edge.models.lowering import lower_stages, target_of
from edge.runtime.backends.contract import Options
from edge.runtime.backends.graphs import Buffers, GraphBackend, default_batch_size
from edge.runtime.backends.racing import Replay, time_both
from edge.runtime.bundle import Bundle, TensorSpec
from edge.runtime.errors import EdgeError, UnavailableError
from edge.runtime.folders import cache_folder

log = logging.getLogger(__name__)


def _inductor(module: nn.Module) -> Any:
    """PyTorch would keep what it compiles in a temporary folder, and so compile again after each reboot."""
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        with suppress(OSError):
            (folder := cache_folder("compiled")).mkdir(parents=True, exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    return torch.compile(module, dynamic=False)


class CompiledStage:
    """A stage that writes into given tensors. It is compiled for 1 row, a full batch, and the rest."""

    def __init__(
        self,
        module: nn.Module,
        batch_size: int,
        inputs: Iterable[TensorSpec] = (),
        compile: Callable[[nn.Module], Any] = _inductor,
    ) -> None:
        self._batch_size, self._switches = batch_size, list(kernel_modules(module).values())
        self._open_axes = [spec.open and 1 + spec.open[0] for spec in inputs]
        self._compiled = compile(module)

    @torch.no_grad()
    def __call__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], kernels: bool) -> None:
        for part in self._switches:
            part.use_kernel = kernels
        for tensor in inputs:
            if len(tensor) not in (1, self._batch_size):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        for tensor, axis in zip(inputs, self._open_axes, strict=False):
            if axis:
                torch._dynamo.maybe_mark_dynamic(tensor, axis)
        for target, result in zip(outputs, as_tuple(self._compiled(*inputs)), strict=True):
            target.copy_(result)


class CudaBackend(GraphBackend):
    name = "cuda"
    compile = staticmethod(_inductor)

    def __init__(self, bundle: Bundle, options: Options) -> None:
        self._compiled: dict[str, list[CompiledStage]] = defaultdict(list)
        """For each stage, its forms."""
        super().__init__(bundle, options)

    def _load(self, bundle: Bundle, options: Options) -> int:
        if not torch.cuda.is_available():
            raise UnavailableError("this PyTorch cannot use the GPU; install a build for your CUDA version")
        checkpoint = bundled_checkpoint(bundle)
        batch_size = options.batch_size or default_batch_size(self.gpu, bundle)
        self._device = torch.device("cuda", options.device)
        self._stream = torch.cuda.ExternalStream(int(self.gpu.stream), self._device)
        # Every graph copies its results out before it ends, so all can share their working memory.
        self._pool = torch.cuda.graph_pool_handle()
        # cuBLAS keeps a workspace for each stream. On a stream that only captures, it comes from that
        # pool, where other code that clears such workspaces cannot free it under a graph.
        self._capture_stream = torch.cuda.Stream(self._device)
        with torch.cuda.stream(self._stream):
            target, model = target_of(bundle.manifest, self.variant), checkpoint.model
            for plan in self._plans(checkpoint):
                for name, stage in lower_stages(model, target, plan).items():
                    if stage.quantizable or not self._compiled[name]:
                        module = use_dense_kernels(fuse_blocks(use_kernels(stage.module))).to(self._device)
                        inputs = self.stages[name].inputs.values()
                        self._compiled[name].append(CompiledStage(module, batch_size, inputs, self.compile))
        return batch_size

    def _plans(self, checkpoint: Checkpoint) -> list[QuantConfig | None]:
        """One for each form. Whether a quantized transformer beats FP16 depends on the GPU and the sizes."""
        if checkpoint.quant_config and self.gpu.capability < (8, 0):
            raise EdgeError(f"the INT8 kernels need compute capability 8.0, which the {self.gpu.name} lacks")
        config = checkpoint.quant_config
        return [config, None] if config and checkpoint.model.prompt else [config]

    def _record(self, stage: str, inputs: Buffers, outputs: Buffers, kernels: bool) -> Replay:
        log.info("preparing %s for a batch of %d", stage, len(next(iter(inputs.values()))))
        first, *others = (self._capture(form, inputs, outputs, kernels) for form in self._compiled[stage])
        for half in others:
            quantized_us, half_us = time_both(self.gpu, first, half)
            log.info("it takes %.0f us quantized, and %.0f us in FP16", quantized_us, half_us)
            if half_us < quantized_us:
                return half
        return first

    def _capture(self, form: CompiledStage, inputs: Buffers, outputs: Buffers, kernels: bool) -> Replay:
        graph = torch.cuda.CUDAGraph()
        # Every pipeline in the process counts against this limit, past which PyTorch stops compiling.
        limit = torch._dynamo.config.patch(recompile_limit=64)
        with limit, torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            sources, targets = (
                [torch.as_tensor(buffer, device=self._device) for buffer in side.values()]
                for side in (inputs, outputs)
            )
            for _ in range(2):  # Compiling, tuning and cuBLAS's first allocations cannot be captured.
                form(sources, targets, kernels)
            with torch.cuda.graph(graph, self._pool, self._capture_stream, capture_error_mode="thread_local"):
                form(sources, targets, kernels)

        def replay() -> None:
            with torch.cuda.stream(self._stream):
                graph.replay()

        return replay

    def _unload(self) -> None:
        self._compiled.clear()
        torch.cuda.empty_cache()
