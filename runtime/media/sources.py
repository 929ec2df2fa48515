"""The forms in which users hand over a picture or a clip: a file, its bytes, or an array on any device."""

import os
import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edge.runtime.errors import InputError

FILE = (str, os.PathLike, bytes)
"""What cannot change after it is handed over, and so can be read later."""
ENCODED = (*FILE, bytearray, memoryview)


@dataclass(frozen=True)
class FrameFiles:
    """A clip that comes as an encoded picture for each frame. Only those that a model takes are decoded."""

    files: Sequence[bytes]
    fps: float


def is_address(source: Any) -> bool:
    return isinstance(source, str) and bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", source))


def is_live(source: Any) -> bool:
    """Whether it is a stream's address or a camera's device."""
    return is_address(source) or (isinstance(source, (str, os.PathLike)) and Path(source).is_char_device())


def public_name(source: str | os.PathLike[str]) -> str:
    """A name to print. An address keeps its scheme, host and port: cameras put passwords in the rest."""
    if not is_address(source):
        return os.fspath(source)
    scheme, _, rest = str(source).partition("://")
    return f"{scheme}://{re.split(r'[/?#]', rest.rpartition('@')[2])[0]}"


def file_length(source: Any) -> int:
    """Of a path or of encoded bytes. A pipe or a device is refused, since reading one may never end."""
    status = os.stat(source) if isinstance(source, (str, os.PathLike)) else None  # noqa: PTH116 - quicker
    length = status.st_size if status else len(source)
    if status and not stat.S_ISREG(status.st_mode):
        raise InputError("not a regular file")
    if length == 0:
        raise InputError("the file is empty")
    return length


def read_bytes(source: Any, count: int | None = None, start: int = 0) -> bytes:
    """Of a regular file or of encoded bytes: `count` of them from `start`, or else all."""
    if not isinstance(source, (str, os.PathLike)):
        return bytes(source[start : None if count is None else start + count])
    with Path(source).open("rb") as file:
        file.seek(start)
        return file.read(count)


def host_array(source: Any, expected: str) -> np.ndarray:
    if hasattr(source, "__cuda_array_interface__"):
        from edge.runtime.gpu import download_foreign

        return download_foreign(source)
    if hasattr(source, "__array_interface__"):
        return np.asarray(source)
    if not hasattr(source, "__dlpack__"):
        raise InputError(f"expected {expected}, not {type(source).__name__}")
    on_host = source.__dlpack_device__()[0] == 1
    return np.from_dlpack(source) if on_host else np.from_dlpack(source, device="cpu")
