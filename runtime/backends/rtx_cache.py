"""TensorRT-RTX's runtime cache, which full TensorRT does not have."""

from typing import Any

from edge.runtime.backends.engines import EngineCache


class RuntimeCache:
    """The kernels that TensorRT-RTX compiles for each new shape. They are kept beside the engines."""

    def __init__(self, engine: Any, files: EngineCache) -> None:
        self._files, self._saved = files, files.read_runtime_cache()
        self._owner = engine.create_runtime_config()
        self.kernels = self._owner.create_runtime_cache()
        if self._saved:  # One from another driver is refused, and then replaced.
            self.kernels.deserialize(self._saved)

    def save(self) -> None:
        serialized = self.kernels.serialize()
        if serialized is not None and (data := bytes(serialized)) != self._saved:
            self._files.write_runtime_cache(data)
            self._saved = data

    def close(self) -> None:
        self.kernels = None
        self._owner = None
