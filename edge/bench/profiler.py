"""`edge profile`: where a pipeline's time goes, and which part limits its throughput."""

import json
import logging
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nvtx

from edge.runtime.backends.graphs import GraphBackend
from edge.runtime.errors import EdgeError
from edge.runtime.feeds.prefetch import prefetch
from edge.runtime.folders import write_file
from edge.runtime.tasks.pipeline import Pipeline
from edge.runtime.tracing import Span, recording

log = logging.getLogger(__name__)

Requests = Sequence[tuple[Any, Sequence[Any]]]
CAPTURE = "edge-profile"
_WARM_UP = 2


def profile(pipeline: Pipeline[Any], requests: Requests, seconds: float, trace: Path) -> dict[str, Any]:
    """Times the whole pipeline, which is what the trace and nsys show, and then its feed and model alone."""
    backend, size = pipeline.backend, pipeline.backend.batch_size
    pairs = zip(requests, pipeline.stream(requests), strict=True)
    errors = [(request, next(filter(None, (r.error for r in results)), None)) for request, results in pairs]
    if not (usable := [(source, list(asked)) for (source, asked), error in errors if not error]):
        raise EdgeError(f"none of the inputs gets a result: {errors[0][1]}")

    whole = _warmed(_in_groups(pipeline.stream(cycle(usable)), size))
    with recording() as spans, nvtx.annotate(CAPTURE):
        rates = {"together": size * _calls_a_second(whole, seconds)}
    write_file(trace, json.dumps(_trace_events(list(spans))).encode())

    with closing(prefetch(pipeline.feed, cycle(usable), size)) as decoded:
        rates["decoding"] = size * _calls_a_second(_warmed(decoded.__next__), seconds / 2)
    batch, questions = next(prefetch(pipeline.feed, islice(cycle(usable), size), size))
    model = _warmed(lambda: pipeline.run_batch(batch, questions))
    rates["model"] = size * _calls_a_second(model, seconds / 2)
    with recording(backend.gpu.synchronize if isinstance(backend, GraphBackend) else None) as spans:
        start, runs = time.perf_counter(), max(int(rates["model"] / size * seconds / 2), 1)
        for _ in range(runs):
            model()
        parts = _parts(spans, time.perf_counter() - start, runs, size)
    return {
        "backend": backend.name,
        "feed": pipeline.feed.name,
        "batch": size,
        "inputs_per_s": rates,
        "parts": parts,
        "limit": "decoding"
        if rates["decoding"] < rates["model"]
        else max(parts, key=lambda p: p["ms"])["name"],
        "failed": len(requests) - len(usable),
        "trace": str(trace),
    }


def describe(result: dict[str, Any]) -> str:
    rates, total = result["inputs_per_s"], sum(part["ms"] for part in result["parts"])
    lines = [
        "{backend} backend, {feed} feed, batches of {batch}\n".format(**result),
        f"{'part':12}{'calls a batch':>14}{'ms an input':>13}{'of the model':>14}",
        f"{'decoding':26}{1000 / rates['decoding']:13.3f}",
        *(f"{p['name']:12}{p['calls']:14.1f}{p['ms']:13.3f}{p['ms'] / total:14.0%}" for p in result["parts"]),
        "\n{together:.1f} inputs/s; decoding alone {decoding:.1f}; model alone {model:.1f}".format(**rates),
        f"{result['limit']} limits the throughput",
        f"open {result['trace']} at ui.perfetto.dev",
    ]
    if "nsys" in result:
        lines.append(f"open {result['nsys']} in Nsight Systems")
    return "\n".join(lines)


def under_nsys(arguments: Sequence[str], trace: Path) -> dict[str, Any] | None:
    """What `edge` gives for these arguments when nsys runs it. None if there is no nsys, or it fails."""
    if not (nsys := shutil.which("nsys")):
        return None
    report, start = trace.with_suffix(".nsys-rep"), time.time()
    command = [nsys, "profile", "--trace=cuda,nvtx", "--cuda-graph-trace=node", "--force-overwrite=true"]
    command += [
        "--capture-range=nvtx",
        f"--nvtx-capture={CAPTURE}",
        "--capture-range-end=stop",
        "--kill=none",
    ]
    command += ["--env-var=NSYS_NVTX_PROFILER_REGISTER_ONLY=0", f"--output={str(report).replace('%', '%%')}"]
    with TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        command += [sys.executable, "-m", "edge", "profile", f"--result-file={result}", *arguments]
        subprocess.run(command, stdout=sys.stderr, check=False)
        found = json.loads(result.read_bytes()) if result.exists() else None
    if found and report.exists() and report.stat().st_mtime >= start:
        return found | {"nsys": str(report)}
    log.warning("nsys wrote no report")
    return found


def _in_groups(stream: Iterator[Any], size: int) -> Callable[[], object]:
    return lambda: list(islice(stream, size))


def _warmed(step: Callable[[], object]) -> Callable[[], object]:
    for _ in range(_WARM_UP):
        step()
    return step


def _calls_a_second(step: Callable[[], object], seconds: float) -> float:
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or calls < 2:
        step()
        calls += 1
    return calls / elapsed


def _parts(spans: Sequence[Span], seconds: float, runs: int, size: int) -> list[dict[str, Any]]:
    times = defaultdict(list)
    for span in spans:
        times[span.name].append(span.end - span.start)
    times["host code"] = [(seconds - sum(map(sum, times.values()))) / runs] * runs
    return [
        {"name": name, "calls": len(each) / runs, "ms": 1000 * sum(each) / runs / size}
        for name, each in times.items()
    ]


def _trace_events(spans: Sequence[Span]) -> dict[str, Any]:
    """In Chrome's trace event format."""
    threads = {name: number for number, name in enumerate(dict.fromkeys(span.thread for span in spans), 1)}
    origin = min(span.start for span in spans)
    events = [
        {"ph": "M", "name": "thread_name", "tid": n, "args": {"name": name}} for name, n in threads.items()
    ]
    for name, thread, start, end in spans:
        times = {"ts": 1e6 * (start - origin), "dur": 1e6 * (end - start)}
        events.append({"ph": "X", "name": name, "tid": threads[thread], **times})
    return {"traceEvents": [event | {"pid": 1} for event in events]}
