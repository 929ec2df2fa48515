"""The `tensorrt` backend: engines, and any kernels between them, replayed from CUDA graphs."""

from dataclasses import replace
from functools import partial
from typing import Any

from edge.cpp_ext.library import Library, View, load_library
from edge.runtime.backends.contract import Options
from edge.runtime.backends.graphs import Buffers, GraphBackend
from edge.runtime.backends.racing import Replay
from edge.runtime.bundle import Bundle, GraphSpec, KernelSpec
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
        for spec in self.stages.values() if self.why_no_kernels else bundle.variant(self.variant).graphs:
            plan = cache.plan(spec, self._limits)
            engine = self._runtime.deserialize_cuda_engine(plan)
            if engine is None:
                engine = self._runtime.deserialize_cuda_engine(cache.plan(spec, self._limits, rejected=plan))
            if engine is None:
                raise EdgeError(f"TensorRT cannot load its engine of {spec.file} on the {self.gpu.name}")
            self._engines[spec.file] = engine
        # The engines run one after another on one stream, so they share their scratch memory.
        scratch_bytes = max(engine.device_memory_size_v2 for engine in self._engines.values())
        self._scratch = self.gpu.zeros((scratch_bytes,), "uint8")
        return batch_size

    def _record(self, stage: str, inputs: Buffers, outputs: Buffers, kernels: bool) -> Replay:
        buffers, rows, launches = inputs | outputs, len(next(iter(inputs.values()))), []
        for step in self.stages[stage].cut if kernels else [self.stages[stage]]:
            for name in step.outputs.keys() - buffers.keys():
                buffers[name] = self.gpu.zeros((rows, *step.outputs[name].shape), step.outputs[name].dtype)
            launches.append(
                self._kernel(step, buffers)
                if isinstance(step, KernelSpec)
                else self._engine(step, buffers, rows)
            )

        def enqueue() -> None:
            for launch in launches:
                launch()

        enqueue()  # The first run after a change of shape does work that cannot be captured.
        self.gpu.synchronize()
        return self.gpu.capture(enqueue)

    def _kernel(self, spec: KernelSpec, buffers: Buffers) -> Replay:
        if spec.operator not in Library.OPERATORS:
            raise EdgeError(f"this edge has no {spec.operator} kernel")
        arrays = (buffers[name] for name in (*spec.inputs, *spec.outputs))
        *inputs, out = (View.dense(array.pointer, array.shape, array.dtype.name) for array in arrays)
        kernel = getattr(load_library(), spec.operator)
        return partial(kernel, *inputs, out=out, stream=int(self.gpu.stream), **spec.attributes)

    def _engine(self, spec: GraphSpec, buffers: Buffers, rows: int) -> Replay:
        # A captured graph is tied to its context's shapes, so each graph has a context of its own.
        context, stream = self._new_context(self._engines[spec.file]), int(self.gpu.stream)
        profile = next(index for index, most in enumerate(self._limits.profiles) if rows <= most)
        accepted = [context.set_optimization_profile_async(profile, stream)]
        accepted += [context.set_input_shape(name, buffers[name].shape) for name in spec.inputs]
        accepted += [
            context.set_tensor_address(name, buffers[name].pointer) for name in spec.inputs | spec.outputs
        ]
        if not all(accepted):
            raise EdgeError(f"the engine of {spec.file} does not take a batch of {rows}")
        context.set_device_memory(self._scratch.pointer, self._scratch.nbytes)

        def launch() -> None:
            if not context.execute_async_v3(stream):
                raise EdgeError(f"TensorRT cannot run the engine of {spec.file}")

        return launch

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
