"""Builds TensorRT engines from a bundle's graphs, and keeps them as a cache."""

import hashlib
import json
import logging
import os
from collections import defaultdict
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filelock import FileLock

from edge.runtime.backends.contract import Options
from edge.runtime.backends.graphs import default_batch_size
from edge.runtime.bundle import ENGINES, Bundle, GraphSpec
from edge.runtime.errors import EdgeError, UnavailableError
from edge.runtime.folders import cache_folder, write_file
from edge.runtime.gpu import Gpu

log = logging.getLogger(__name__)

_LIMITS, _BOARD_WORKSPACE_MIB = "limits.json", 1024
_RTX_CAPABILITIES = ((8, 6), (8, 9), (12, 0))
"""The GPUs that run what TensorRT-RTX builds by default, which needs no GPU to build."""


@dataclass(frozen=True)
class Limits:
    max_batch: int
    workspace_mib: int | None = None
    """The most scratch memory that one layer may use. None leaves it to TensorRT."""

    def __post_init__(self) -> None:
        Options(batch_size=self.max_batch)
        if self.workspace_mib is not None and self.workspace_mib < 1:
            raise EdgeError(f"the workspace must be at least 1 MiB, not {self.workspace_mib}")

    @property
    def profiles(self) -> list[int]:
        """The batch sizes that an engine is tuned for. Each profile serves sizes up to its own."""
        return sorted({1, self.max_batch})


@cache
def tensorrt() -> Any:
    for name in ("tensorrt", "tensorrt_rtx"):
        if find_spec(name):
            return import_module(name)
    raise UnavailableError("TensorRT is not installed; install edge's `gpu` extra")


@cache
def logger() -> Any:
    """TensorRT keeps the first logger that it is given for the life of the process."""
    return tensorrt().Logger(tensorrt().Logger.ERROR)


def is_rtx() -> bool:
    return tensorrt().__name__ == "tensorrt_rtx"


def build_engine(graph: bytes, spec: GraphSpec, limits: Limits, portable: bool, fp8: bool = False) -> bytes:
    """Precision comes from the graph alone, in a strongly typed network."""
    trt = tensorrt()
    builder = trt.Builder(logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger())
    if not parser.parse(graph):
        raise EdgeError(f"TensorRT cannot parse {spec.file}: {parser.get_error(0)}")
    config = builder.create_builder_config()
    if limits.workspace_mib:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, limits.workspace_mib << 20)
    if is_rtx():
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # Stream capture needs it.
        if not portable:
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
        elif fp8:
            config.num_compute_capabilities = 2
            config.set_compute_capability(trt.ComputeCapability.SM89, 0)
            config.set_compute_capability(trt.ComputeCapability.SM120, 1)
    for rows in limits.profiles:
        profile = builder.create_optimization_profile()
        for name, tensor in spec.inputs.items():
            profile.set_shape(
                name,
                (1, *tensor.shape_at(defaultdict(lambda: 1))),
                (rows, *tensor.shape),
                (rows, *tensor.shape),
            )
        config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise EdgeError(f"TensorRT cannot build {spec.file}; try `edge build` with a smaller --max-batch")
    return bytes(plan)


class EngineCache:
    """A bundle's engines for one GPU. They live in the bundle or, if it is read-only, in the user's cache."""

    def __init__(self, bundle: Bundle, gpu: Gpu | None) -> None:
        self._bundle, self._gpu = bundle, gpu
        self._graphs, self._precision = bundle.variant("gpu").graphs, bundle.variant("gpu").precision
        if gpu:
            gpu.require_format(self._precision)
        self._portable = is_rtx() and (gpu is None or gpu.capability in _RTX_CAPABILITIES)
        if gpu is None and not self._portable:
            raise UnavailableError("TensorRT needs an NVIDIA GPU to build engines")
        graphs = _digest("".join(bundle.digest(spec.file) for spec in self._graphs).encode())
        self._folders = (bundle.path / ENGINES, cache_folder(ENGINES) / graphs[:16])

    def limits(self) -> Limits:
        """What `edge build` last chose for this bundle, or the defaults."""
        saved = [folder / _LIMITS for folder in self._folders if (folder / _LIMITS).is_file()]
        with suppress(OSError, ValueError, TypeError):
            return Limits(**json.loads(max(saved, key=lambda path: path.stat().st_mtime).read_bytes()))
        return self.usual_limits()

    def usual_limits(self) -> Limits:
        """TensorRT would take all of a GPU's memory as its workspace, which on a Jetson is the board's."""
        shared = self._gpu is not None and self._gpu.integrated
        return Limits(default_batch_size(self._gpu, self._bundle), _BOARD_WORKSPACE_MIB if shared else None)

    def build_all(self, limits: Limits) -> Path:
        """Builds every graph, and makes `limits` the default for later loads. Returns the engines' folder."""
        folder = self._writable_folder()
        if folder is None:
            raise EdgeError("there is no place to keep engines; set EDGE_CACHE to a writable folder")
        for spec in self._graphs:
            self.plan(spec, limits)
        write_file(folder / _LIMITS, json.dumps(asdict(limits)).encode())
        return folder

    def plan(self, spec: GraphSpec, limits: Limits, rejected: bytes | None = None) -> bytes:
        """A graph's serialized engine, built unless a whole one other than `rejected` is cached."""
        name = self._file_name(spec, limits)
        if plan := self._find(name, rejected):
            return plan
        folder = self._writable_folder()
        if folder is None:
            log.warning("engines cannot be kept; set EDGE_CACHE to a writable folder")
            return self._build(spec, limits)
        with FileLock(folder / ".lock"):
            if plan := self._find(name, rejected):  # Another process built it while this one waited.
                return plan
            plan = self._build(spec, limits)
            write_file(folder / name, plan)
            write_file(folder / f"{name}.sha256", _digest(plan).encode())
        return plan

    def _build(self, spec: GraphSpec, limits: Limits) -> bytes:
        log.info("building the engine of %s for batches up to %d", spec.file, limits.max_batch)
        return build_engine(
            self._bundle.read(spec.file), spec, limits, self._portable, self._precision == "fp8"
        )

    def _file_name(self, spec: GraphSpec, limits: Limits) -> str:
        target = "rtx" if self._portable or not self._gpu else (self._gpu.name, self._gpu.capability)
        library = tensorrt().__name__, tensorrt().__version__
        key = json.dumps([self._bundle.digest(spec.file), asdict(limits), library, target])
        return f"{Path(spec.file).stem}-{_digest(key.encode())[:16]}.engine"

    def _find(self, name: str, rejected: bytes | None) -> bytes | None:
        for folder in self._folders:
            with suppress(OSError):
                plan = (folder / name).read_bytes()
                if plan != rejected and _digest(plan).encode() == (folder / f"{name}.sha256").read_bytes():
                    return plan
        return None

    def _writable_folder(self) -> Path | None:
        for folder in self._folders:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                if os.access(folder, os.W_OK):
                    return folder
        return None


def build_engines(bundle: Bundle, device: int, max_batch: int | None, workspace_mib: int | None) -> Path:
    """Builds a bundle's engines ahead of its first load. Returns their folder."""
    with ExitStack() as stack:
        gpu = None
        with suppress(UnavailableError):
            gpu = stack.enter_context(closing(Gpu(device)))
            stack.enter_context(gpu.current())
        engines, given = EngineCache(bundle, gpu), {"max_batch": max_batch, "workspace_mib": workspace_mib}
        chosen = {key: value for key, value in given.items() if value is not None}
        return engines.build_all(replace(engines.usual_limits(), **chosen))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
