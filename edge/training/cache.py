"""Files that spare a later run its work. Each has a checksum, and one that fails it counts as absent."""

import json
import logging
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor

from edge.runtime.folders import write_file

log = logging.getLogger(__name__)

_BLOCK, _CHECKSUM = 1 << 20, "crc32"


class Journal:
    """A file that grows, beside a record of how much of it is finished. The caller holds a lock on both.

    It opens at the last `commit` of an earlier run with the same `origin`, or else empty.
    """

    def __init__(self, path: Path, origin: object = None) -> None:
        self._path = path
        self._record = path.with_name("progress.json")
        self._origin = origin
        self.state: dict[str, Any] = {}
        """The caller's own notes, which are committed with the data."""
        self.length = self.checksum = 0
        if not self._resume():
            self._record.unlink(missing_ok=True)
            path.unlink(missing_ok=True)  # Not emptied in place, since another process may have it mapped.
        self.file: BinaryIO = path.open("a+b")
        self.file.truncate(self.length)

    def append(self, data: bytes) -> None:
        self.file.write(data)
        self.length += len(data)
        self.checksum = zlib.crc32(data, self.checksum)

    def commit(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        record = {
            "origin": self._origin,
            "length": self.length,
            _CHECKSUM: self.checksum,
            "state": self.state,
        }
        write_file(self._record, json.dumps(record).encode())

    def close(self) -> None:
        self.file.close()

    def _resume(self) -> bool:
        if not self._record.exists():
            return False
        try:
            record = json.loads(self._record.read_bytes())
            if record["origin"] != self._origin:
                return False
            if _checksum_of_start(self._path, record["length"]) == record[_CHECKSUM]:
                self.state, self.length, self.checksum = record["state"], record["length"], record[_CHECKSUM]
                return True
        except (FileNotFoundError, EOFError, ValueError, KeyError, TypeError):
            pass
        _report_damage(self._path)
        return False


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    plain = {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}
    write_file(path, safetensors.torch.save(plain | {_CHECKSUM: torch.tensor(checksum_of(plain))}))


def load_tensors(path: Path) -> dict[str, Tensor] | None:
    """What `save_tensors` wrote, or None if that is gone or damaged."""
    try:
        tensors = safetensors.torch.load(path.read_bytes())
        if int(tensors.pop(_CHECKSUM)) == checksum_of(tensors):
            return tensors
    except FileNotFoundError:
        return None
    except (KeyError, safetensors.SafetensorError):
        pass
    _report_damage(path)
    return None


def checksum_of(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


def _checksum_of_start(path: Path, length: int) -> int:
    checksum = 0
    with path.open("rb") as file:
        while length > 0:
            if not (block := file.read(min(length, _BLOCK))):
                raise EOFError(path)
            checksum = zlib.crc32(block, checksum)
            length -= len(block)
    return checksum


def _report_damage(path: Path) -> None:
    log.warning("%s is missing or is not as it was written, so its work is done again", path)
