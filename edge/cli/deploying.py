"""The commands for putting a bundle to work: `serve`, `profile` and `doctor`."""

import json
import logging
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from edge import runtime
from edge.cli.options import (
    AsJson,
    Backend,
    BatchSize,
    BundlePath,
    Device,
    Feed,
    Inputs,
    Kernels,
    Manifest,
    Questions,
    load_options,
)
from edge.runtime.errors import EdgeError

log = logging.getLogger(__name__)

_PROFILED_INPUTS = 256


def serve(
    bundles: Annotated[list[Path], Argument(metavar="BUNDLE...", help="Each is named after its folder.")],
    host: Annotated[str, Option(help="Any address but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="EDGE_API_KEY", help="Prefer the variable, which `ps` does not show.")
    ] = None,
    max_queue: Annotated[int, Option(min=1, help="Requests under way, beyond which it answers 429.")] = 256,
    max_body: Annotated[float, Option(metavar="MIB", min=0.001, max=1024, help="The largest request.")] = 64,
    backend: Backend = "auto",
    feed: Feed = "auto",
    kernels: Kernels = True,
    batch_size: BatchSize = None,
    device: Device = 0,
) -> None:
    """Serve bundles over HTTP, with a page to try them on and OpenAI's chat route."""
    from edge.serving import server
    from edge.serving.gate import Limits

    options = load_options(backend, feed, kernels, batch_size, device)
    server.serve(bundles, host, port, Limits(api_key, int(max_body * 2**20), max_queue), options)


def profile(
    context: Context,
    bundle: BundlePath,
    inputs: Inputs = None,
    question: Questions = None,
    manifest: Manifest = None,
    trace: Annotated[Path, Option(help="The trace to write, for Perfetto.")] = Path("edge-trace.json"),
    seconds: Annotated[float, Option(min=0.01, help="How long the trace lasts, after warming up.")] = 2.0,
    nsys: Annotated[bool, Option(help="Run under nsys, if it is installed.")] = True,
    backend: Backend = "auto",
    feed: Feed = "auto",
    kernels: Kernels = True,
    batch_size: BatchSize = None,
    device: Device = 0,
    as_json: AsJson = False,
    result_file: Annotated[Path | None, Option(hidden=True)] = None,
) -> None:
    """Show where the time goes, and which part limits throughput."""
    from edge import profiling
    from edge.cli.requests import gather_requests
    from edge.runtime.bundle import Bundle
    from edge.tasks import task_named

    opened = Bundle(bundle)
    stock = task_named(opened.manifest.task).stock_questions[:1]
    requests = gather_requests(opened, inputs or [], question or [*filter(None, stock)], manifest)
    if trace.exists() and not trace.read_bytes().startswith(b'{"traceEvents"'):
        raise EdgeError(f"{trace} exists and is not a trace; choose another --trace")
    result = profiling.under_nsys(context.obj[1:], trace) if nsys and not result_file else None
    if result is None:
        options = load_options(backend, feed, kernels, batch_size, device)
        with runtime.load(bundle, **options) as pipeline:
            asked = [(request.source, request.questions) for request in islice(requests, _PROFILED_INPUTS)]
            result = profiling.profile(pipeline, asked, seconds, trace)
    if result_file:
        result_file.write_text(json.dumps(result))
        return
    print(json.dumps(result) if as_json else profiling.describe(result))
    if result["failed"]:
        log.warning("%d inputs get no result, and were left out", result["failed"])
        raise Exit(1)


def doctor(
    bundle: Annotated[
        Path | None, Argument(metavar="[BUNDLE]", help="Run its probe on each backend.")
    ] = None,
    device: Device = 0,
    as_json: AsJson = False,
) -> None:
    """Show what is installed and what will be used, with a remedy for each gap."""
    from edge.doctor import examine
    from edge.runtime.bundle import Bundle

    findings = []
    for finding in examine(Bundle(bundle) if bundle else None, device):
        findings.append(finding)
        if not as_json:
            remedy = f"\n{'':24}remedy: {finding.remedy}" if finding.remedy else ""
            print(f"{finding.subject:24}{finding.state}{remedy}", flush=True)
    if as_json:
        print(json.dumps({"findings": list(map(asdict, findings))}))
    if any(finding.status == "failed" for finding in findings):
        raise Exit(1)
