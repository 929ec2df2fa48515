"""The commands that use a bundle. All but `bench`'s peers work in the base install."""

import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from edge import runtime
from edge.cli.options import AsJson, Backend, BatchSize, BundlePath, Device, Feed, Kernels
from edge.runtime.errors import EdgeError

log = logging.getLogger(__name__)


def run(
    bundle: BundlePath,
    inputs: Annotated[list[str] | None, Argument(metavar="[FILE|DIR]...", help="Images or folders.")] = None,
    question: Annotated[
        list[str] | None, Option("--question", "-q", help="Asked of every image. Repeatable.")
    ] = None,
    manifest: Annotated[Path | None, Option(help="A ROWS file with image and question columns.")] = None,
    backend: Backend = "auto",
    feed: Feed = "auto",
    kernels: Kernels = True,
    batch_size: BatchSize = None,
    device: Device = 0,
    as_json: AsJson = False,
) -> None:
    """Answer questions about images."""
    from edge.cli.requests import answer_requests, gather_requests

    inputs, question = inputs or [], question or []
    requests = gather_requests(inputs, question, manifest)
    alone = len(inputs) == len(question) == 1 and not manifest and not Path(inputs[0]).is_dir()
    with runtime.load(
        bundle, backend=backend, device=device, batch_size=batch_size, feed=feed, kernels=kernels
    ) as pipeline:
        if not answer_requests(pipeline, requests, as_json, alone):
            raise Exit(1)


def evaluate(
    data: Annotated[Path, Option(help="A ROWS file, VQA v2's JSON, or a folder of either.")],
    bundle: Annotated[Path | None, Argument(metavar="[BUNDLE]", help="The bundle to score.")] = None,
    results: Annotated[Path | None, Option(help="Score a results file in VQA's format instead.")] = None,
    shuffle_images: Annotated[
        bool,
        Option("--shuffle-images", help="Ask about the wrong images, to see what the questions give away."),
    ] = False,
    backend: Backend = "auto",
    feed: Feed = "auto",
    kernels: Kernels = True,
    batch_size: BatchSize = None,
    device: Device = 0,
    as_json: AsJson = False,
) -> None:
    """Give VQA accuracy, overall and by answer type."""
    from edge import evaluation
    from edge.datasets.examples import read_examples

    if results and not bundle:
        summary = evaluation.evaluate_results(results, read_examples(data, "test", ("question_id", "answer")))
    elif bundle and not results:
        examples = read_examples(data, "test")
        examples = evaluation.with_images_shuffled(examples) if shuffle_images else examples
        with runtime.load(
            bundle, backend=backend, device=device, batch_size=batch_size, feed=feed, kernels=kernels
        ) as pipeline:
            summary = evaluation.evaluate(pipeline, examples) | {"backend": pipeline.backend.name}
    else:
        raise EdgeError("give either a bundle or --results")
    if as_json:
        print(json.dumps(summary))
    else:
        print(f"accuracy {summary['accuracy']:.2f} on {summary['questions']} questions")
        for kind, value in summary["by_type"].items():
            print(f"  {kind:8} {value:6.2f}")
    if summary["failed"]:
        log.warning("%d questions got no answer, and count as wrong", summary["failed"])
        raise Exit(1)


def build(
    bundle: BundlePath,
    max_batch: Annotated[
        int | None, Option("--max-batch", "--batch-size", help="By default 128, or 16 on a Jetson.")
    ] = None,
    workspace: Annotated[
        int | None, Option(metavar="MIB", help="The most scratch memory for a layer.")
    ] = None,
    device: Device = 0,
) -> None:
    """Build TensorRT engines ahead of the first load. Later loads keep to these limits."""
    from edge.runtime.bundle import Bundle
    from edge.runtime.engines import build_engines

    print(build_engines(Bundle(bundle), device, max_batch, workspace))


def bench(
    bundle: BundlePath,
    data: Annotated[
        Path | None, Option(help="A folder of images or a data file. By default, made-up JPEGs.")
    ] = None,
    backend: Backend = "auto",
    feed: Feed = "auto",
    kernels: Kernels = True,
    batch_size: Annotated[
        list[int] | None, Option(help="Repeatable. By default 1 and the backend's own.")
    ] = None,
    peer: Annotated[list[str] | None, Option(help="Only this peer, or `none`. Repeatable.")] = None,
    seconds: Annotated[float, Option(min=0.01, help="How long each row is timed.")] = 3.0,
    device: Device = 0,
    as_json: AsJson = False,
) -> None:
    """Time a bundle beside each peer that is installed."""
    from edge.bench.run import print_table, run_bench

    options = {"backend": backend, "feed": feed, "device": device, "kernels": kernels}
    result = run_bench(bundle, data, options, batch_size, peer, seconds)
    print(json.dumps(result)) if as_json else print_table(result)
