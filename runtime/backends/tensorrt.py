"""The `tensorrt` backend: one engine a stage, replayed from CUDA graphs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from edge.runtime.backends.contract import Options
from edge.runtime.backends.graphs import Buffers, GraphBackend
from edge.runtime.bundle import Bundle
from edge.runtime.engines import EngineCache, is_rtx, logger, tensorrt
from edge.runtime.errors import EdgeError


class TensorRTBackend(GraphBackend):
    name = "tensorrt"

    def __init__(self, bundle: Bundle, options: Options) -> None:
        self._engines: dict[str, Any] = {}
        self._contexts: list[tuple[Any, Any]] = []
        super().__init__(bundle, options)

    def _load(self, bundle: Bundle, options: Options) -> int:
        cache = EngineCache(bundle, self.gpu)
        limits = cache.limits()
        batch_size = options.batch_size or limits.max_batch
        self._limits = replace(limits, max_batch=max(batch_size, limits.max_batch))
        self._runtime = tensorrt().Runtime(logger())
        for stage in self.stages:
            plan = cache.plan(stage, self._limits)
            engine = self._runtime.deserialize_cuda_engine(plan)
            if engine is None:
                engine = self._runtime.deserialize_cuda_engine(cache.plan(stage, self._limits, rejected=plan))
            if engine is None:
                raise EdgeError(f"TensorRT cannot load its {stage} engine on the {self.gpu.name}")
            self._engines[stage] = engine
        # The stages run one after another on one stream, so they share their scratch memory.
        scratch_bytes = max(engine.device_memory_size_v2 for engine in self._engines.values())
        self._scratch = self.gpu.zeros((scratch_bytes,), "uint8")
        return batch_size

    def _record(self, stage: str, inputs: Buffers, outputs: Buffers) -> Callable[[], None]:
        # A captured graph is tied to its context's shapes, so each graph has a context of its own.
        context, stream = self._new_context(self._engines[stage]), int(self.gpu.stream)
        rows = len(next(iter(inputs.values())))
        profile = next(index for index, most in enumerate(self._limits.profiles) if rows <= most)
        accepted = [context.set_optimization_profile_async(profile, stream)]
        accepted += [context.set_input_shape(name, buffer.shape) for name, buffer in inputs.items()]
        accepted += [context.set_tensor_address(name, b.pointer) for name, b in (inputs | outputs).items()]
        if not all(accepted):
            raise EdgeError(f"the {stage} engine does not take a batch of {rows}")
        context.set_device_memory(self._scratch.pointer, self._scratch.nbytes)

        def enqueue() -> None:
            if not context.execute_async_v3(stream):
                raise EdgeError(f"TensorRT cannot run the {stage} engine")

        enqueue()  # The first run after a change of shape does work that cannot be captured.
        self.gpu.synchronize()
        return self.gpu.capture(enqueue)

    def _new_context(self, engine: Any) -> Any:
        trt = tensorrt()
        config = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if is_rtx():
            strategy, config = config, engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(strategy)
            # Left to itself, it would still be on its slow general kernels when the graph is captured.
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager
        context = engine.create_execution_context(config)
        if context is None:
            raise EdgeError(f"TensorRT cannot create an execution context on the {self.gpu.name}")
        self._contexts.append((config, context))
        return context

    def _unload(self) -> None:
        self._contexts.clear()
        self._engines.clear()
