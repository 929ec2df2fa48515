"""The commands that use a bundle. All but `bench`'s peers work in the base install."""

import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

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


def run(
    bundle: BundlePath,
    inputs: Inputs = None,
    question: Questions = None,
    manifest: Manifest = None,
    every: Annotated[
        float | None, Option(metavar="SECONDS", help="Timed captions of one file, camera or RTSP address.")
    ] = None,
    vtt: Annotated[bool, Option("--vtt", help="With --every, print WebVTT subtitles.")] = False,
    output: Annotated[
        Path | None, Option(metavar="DIR", help="Save JSON Lines here. A restart skips what is done.")
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="[ADDRESS]", help="Run on Ray: `auto`, HOST:PORT, or a new local cluster.")
    ] = None,
    backend: Backend = "auto",
    feed: Feed = "auto",
    kernels: Kernels = True,
    batch_size: BatchSize = None,
    device: Device = 0,
    as_json: AsJson = False,
) -> None:
    """Run a model on images or videos."""
    from edge.cli.requests import gather_requests, run_requests
    from edge.runtime.bundle import Bundle

    inputs, opened = inputs or [], Bundle(bundle)
    options = load_options(backend, feed, kernels, batch_size, device)
    if vtt and (as_json or every is None):
        raise EdgeError("--vtt goes with --every, and not with --json")
    if ray and (not output or device):
        raise EdgeError("--ray needs --output, the folder for its results, and chooses the devices itself")
    if every is not None:
        from edge.cli.watching import watch

        if len(inputs) != 1 or manifest or question or output:
            raise EdgeError("--every takes one file, camera or address, and no question or --output")
        whole = watch(opened, inputs[0], every, "json" if as_json else "vtt" if vtt else "text", options)
    elif output:
        from edge.cluster.saving import save_results

        whole = save_results(
            opened, gather_requests(opened, inputs, question or [], manifest), output, ray, options
        )
    else:
        requests = gather_requests(opened, inputs, question or [], manifest)
        alone = len(inputs) == len(question or [""]) == 1 and not manifest and not Path(inputs[0]).is_dir()
        with runtime.load(bundle, **options) as pipeline:
            whole = run_requests(pipeline, requests, as_json, alone)
    if not whole:
        raise Exit(1)


def evaluate(
    data: Annotated[Path, Option(help="A data file or its folder.")],
    bundle: Annotated[Path | None, Argument(metavar="[BUNDLE]", help="The bundle to score.")] = None,
    results: Annotated[
        Path | None, Option(help="Score a results file in VQA's or COCO's format instead.")
    ] = None,
    shuffle_images: Annotated[
        bool,
        Option("--shuffle-images", help="Use the wrong pictures, to see what the model owes to them."),
    ] = False,
    episodes: Annotated[
        int | None, Option(help="Score a classifier's features on so many few-shot tasks.")
    ] = None,
    ways: Annotated[int, Option(help="Classes in an episode.")] = 5,
    shots: Annotated[int, Option(help="Images of each class that an episode learns from.")] = 5,
    backend: Backend = "auto",
    feed: Feed = "auto",
    kernels: Kernels = True,
    batch_size: BatchSize = None,
    device: Device = 0,
    as_json: AsJson = False,
) -> None:
    """Give accuracy, or the caption metrics."""
    from edge import evaluation
    from edge.fewshot import Episodes
    from edge.runtime.bundle import Bundle
    from edge.runtime.media import media_of
    from edge.tasks import task_named

    if results and not bundle:
        task, predictions, examples = evaluation.read_results(results, data)
        summary = evaluation.summarize(task, predictions, examples)
    elif bundle and not results:
        manifest = Bundle(bundle).manifest
        task = task_named(manifest.task)
        if episodes is not None and manifest.task != "classify":
            raise EdgeError("--episodes is for classifiers")
        examples = task.read(data, "test", media_of(manifest.preprocessing))
        examples = evaluation.with_sources_shuffled(examples) if shuffle_images else examples
        with runtime.load(bundle, **load_options(backend, feed, kernels, batch_size, device)) as pipeline:
            if episodes is None:
                examples = task.in_terms_of(pipeline.tokenizer, pipeline.labels, examples)
                summary = evaluation.summarize(task, evaluation.predict(pipeline, examples), examples)
            else:
                summary = evaluation.score_episodes(pipeline, examples, Episodes(episodes, ways, shots))
            summary["backend"] = pipeline.backend.name
    else:
        raise EdgeError("give either a bundle or --results")
    print(json.dumps(summary) if as_json else task.describe(summary))
    if summary["failed"]:
        log.warning("%d examples got no result", summary["failed"])
        raise Exit(1)


def build(
    bundle: BundlePath,
    max_batch: Annotated[
        int | None, Option("--max-batch", "--batch-size", help="By default, the backend's own batch size.")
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
        Path | None, Option(help="A folder of inputs or a data file. By default, made-up files.")
    ] = None,
    backend: Backend = "auto",
    feed: Feed = "auto",
    kernels: Kernels = True,
    batch_size: Annotated[
        list[int] | None, Option(help="Repeatable. By default 1 and the backend's own.")
    ] = None,
    peer: Annotated[list[str] | None, Option(help="Only this peer, or `none`. Repeatable.")] = None,
    baseline: Annotated[
        Path | None, Option(help="A bundle for the peers to run, such as the unpruned one.")
    ] = None,
    seconds: Annotated[float, Option(min=0.01, help="How long each row is timed.")] = 3.0,
    device: Device = 0,
    as_json: AsJson = False,
) -> None:
    """Time a bundle beside each peer that is installed."""
    from edge.bench.run import print_table, run_bench

    options = load_options(backend, feed, kernels, None, device)
    result = run_bench(bundle, data, options, batch_size, peer, seconds, baseline)
    print(json.dumps(result)) if as_json else print_table(result)
