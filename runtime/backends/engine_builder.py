"""Builds a TensorRT engine from an ONNX graph, and passes on what TensorRT has to say."""

import logging
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edge.runtime.backends.contract import Options
from edge.runtime.bundle import GraphSpec
from edge.runtime.errors import EdgeError, UnavailableError

log = logging.getLogger(__name__)

_errors: deque[str] = deque(maxlen=16)
"""What TensorRT logged as errors since the last build or failure. Its calls only return None or False."""


class WorkspaceError(EdgeError):
    """A graph cannot be built within the workspace that it was given."""


@dataclass(frozen=True)
class Limits:
    max_batch: int
    workspace_mib: int | None = None
    """The most scratch memory for one layer, which may be a whole transformer. None leaves it to TensorRT."""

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
    trt = tensorrt()

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                _errors.append(message)
                log.debug("TensorRT: %s", message)
            elif severity == trt.ILogger.WARNING:
                _warn_once(message)

    return Logger()


@lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    log.warning("TensorRT: %s", message.strip())


def failure(action: str, remedy: str = "") -> EdgeError:
    """For a call that failed, with the cause that TensorRT logged."""
    cause = "; ".join(dict.fromkeys(" ".join(message.split()) for message in _errors)) or "it gave no cause"
    _errors.clear()
    return EdgeError(f"TensorRT cannot {action}: {cause}{f'; {remedy}' if remedy else ''}")


def is_rtx() -> bool:
    return tensorrt().__name__ == "tensorrt_rtx"


def build_engine(graph: Path, spec: GraphSpec, limits: Limits, portable: bool, fp8: bool = False) -> bytes:
    """Precision comes from the graph alone, in a strongly typed network."""
    trt = tensorrt()
    _errors.clear()
    builder = trt.Builder(logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger())
    if not parser.parse_from_file(str(graph)):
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
    serialized = builder.build_serialized_network(network, config)
    if serialized is None:
        raise _build_failure(spec, limits)
    return bytes(serialized)


def _build_failure(spec: GraphSpec, limits: Limits) -> EdgeError:
    logged = " ".join(_errors).lower()
    if limits.workspace_mib and "workspace" in logged:
        _errors.clear()
        smaller = ", or lower --max-batch" if limits.max_batch > 1 else ""
        return WorkspaceError(
            f"{spec.file} needs a workspace of more than {limits.workspace_mib} MiB for a batch of "
            f"{limits.max_batch}; run `edge build` with a larger --workspace{smaller}"
        )
    if any(words in logged for words in ("out of memory", "outofmemory", "insufficient memory", "workspace")):
        return failure(f"build {spec.file}", "free memory, or run `edge build` with a smaller --max-batch")
    return failure(f"build {spec.file}")
