"""Drives `edge run` and `edge serve` from outside, as their users do."""

import asyncio
import csv
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlencode

EDGE = (sys.executable, "-m", "edge")
Requests = Sequence[tuple[str, str]]
"""Files, each with a question or the empty text."""


@contextmanager
def manifest(requests: Requests, column: str, count: int) -> Iterator[Path]:
    with TemporaryDirectory() as scratch:
        with (path := Path(scratch, "rows.csv")).open("w", newline="") as file:
            rows = ((Path(name).absolute(), question) for name, question in islice(cycle(requests), count))
            csv.writer(file).writerows([(column, "question"), *rows])
        yield path


def time_command(bundle: Path, rows: Path, *options: str) -> tuple[float, float]:
    """Seconds until `edge run` prints its first result, and results a second once its bundle is loaded."""
    command = [*EDGE, "run", str(bundle), f"--manifest={rows}", "--json", "--prefix-cache=0", *options]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
        assert run.stdout
        loaded = next(time.perf_counter() for line in run.stdout if line.endswith(b" feed\n"))
        times = [time.perf_counter() for line in run.stdout if line.startswith(b"{")]
    if run.returncode:
        raise RuntimeError(f"{' '.join(command)} failed")
    return times[0] - start, len(times) / (times[-1] - loaded)


@contextmanager
def server(bundle: Path, *options: str) -> Iterator[tuple[int, int]]:
    """Its port on loopback, and its process id. The clients repeat their inputs, so it caches no prefix."""
    command = [*EDGE, "serve", str(bundle), "--port=0", "--prefix-cache=0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as run:
        assert run.stderr
        try:
            yield (
                next(int(found[1]) for line in run.stderr if (found := re.search(rb":(\d+)$", line))),
                run.pid,
            )
        finally:
            run.terminate()


def http_request(data: bytes, question: str) -> bytes:
    head = f"POST /v1/predict?{urlencode({'question': question})} HTTP/1.1\r\nHost: localhost\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


def send_all(
    port: int, requests: Iterable[bytes], clients: int, check: Callable[[int, int, Any], None]
) -> list[tuple[float, float]]:
    """When each request was sent and answered. `check` gets its number, its status and its JSON.

    The client is a few lines, since it shares the server's cores and a library's would slow it.
    """
    numbered, times = enumerate(requests), []

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for number, request in numbered:
            start = time.perf_counter()
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
            times.append((start, time.perf_counter()))
            check(number, int(head[9:12]), json.loads(body))
        writer.close()

    async def everyone() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(everyone())
    return times


def time_server(port: int, requests: Requests, count: int, clients: int) -> list[tuple[float, float]]:
    def check(_: int, status: int, found: Any) -> None:
        assert status == 200, found

    prepared = [http_request(Path(name).read_bytes(), question) for name, question in requests]
    return send_all(port, islice(cycle(prepared), count), clients, check)


def rate(times: Sequence[tuple[float, float]]) -> float:
    return len(times) / (times[-1][1] - min(times)[0])
