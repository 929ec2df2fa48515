"""A folder of results that a stopped run can go on with. Each part is written whole or not at all."""

import hashlib
import json
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from edge.runtime.bundle import MANIFEST, Bundle
from edge.runtime.errors import EdgeError
from edge.runtime.folders import write_file
from edge.runtime.requests import Request

Records = list[dict[str, Any]]
_MARK = ".edge-run"


class ResultFolder:
    def __init__(self, folder: Path, bundle: Bundle) -> None:
        mark, digest = folder / _MARK, hashlib.sha256((bundle.path / MANIFEST).read_bytes()).hexdigest()
        if not mark.exists() and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise EdgeError(f"{folder} exists and holds no results of `edge run`; choose another --output")
        if not mark.exists():
            write_file(mark, digest.encode())
        if mark.read_text() != digest:
            raise EdgeError(f"{folder} holds the results of another bundle; choose another --output")
        self._folder, self._lock = folder, FileLock(folder / ".lock", timeout=0)
        try:
            self._lock.acquire()
        except Timeout:
            raise EdgeError(f"another run is writing in {folder}") from None
        self._done: Counter[int] = Counter()
        self.earlier = self.written = self.failed = self._next_part = 0
        for part in folder.glob("part-*[0-9].jsonl"):
            try:
                self._note(map(json.loads, part.read_bytes().splitlines()))
                self._next_part = max(self._next_part, int(part.stem.partition("-")[2]) + 1)
            except (ValueError, KeyError, TypeError) as error:
                raise EdgeError(
                    f"{part} was changed and cannot be read; delete it to make it again"
                ) from error

    def close(self) -> None:
        self._lock.release()

    def remaining(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Without the questions that have their results. One that is listed twice needs two."""
        for request in requests:
            todo = [text for text in request.questions if not self._used_up(_key(request.name, text))]
            if todo:
                yield request._replace(questions=todo)

    def write(self, records: Records) -> None:
        lines = "".join(f"{json.dumps(record)}\n" for record in records)
        write_file(self._folder / f"part-{self._next_part:06}.jsonl", lines.encode())
        self._next_part, self.written = self._next_part + 1, self.written + len(records)
        self.failed += sum("error" in record for record in records)

    def _note(self, records: Iterable[dict[str, Any]]) -> None:
        for record in records:
            self._done[_key(record["input"], record.get("question", ""))] += 1
            self.earlier, self.failed = self.earlier + 1, self.failed + ("error" in record)

    def _used_up(self, key: int) -> bool:
        if found := self._done[key] > 0:
            self._done[key] -= 1
        return found


def in_parts(items: Iterable[Any], size: int) -> Generator[list[Any]]:
    rest = iter(items)
    while part := list(islice(rest, size)):
        yield part


def _key(name: str, question: str) -> int:
    return int.from_bytes(hashlib.blake2b(ascii((name, question)).encode(), digest_size=16).digest(), "big")
