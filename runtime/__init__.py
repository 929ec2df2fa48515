"""Runs bundles. Nothing here imports torch, onnx or a model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from edge.runtime.errors import EdgeError, InputError

if TYPE_CHECKING:
    from edge.runtime.loader import load
    from edge.runtime.media import read_video
    from edge.runtime.media.images import read_image
    from edge.runtime.tasks.question import Question

__all__ = ["EdgeError", "InputError", "Question", "load", "read_image", "read_video"]

_LAZY = {"Question": "tasks.question", "load": "loader", "read_image": "media.images", "read_video": "media"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
