"""Accuracy of a float bundle and of an INT8 bundle, which may be pruned, on every backend that runs here.

python benchmarks/accuracy.py FLOAT_BUNDLE INT8_BUNDLE DATA [--one-word] [--shuffled]

Without a GPU, the gpu variant's arithmetic is measured by its simulation in PyTorch.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import edge
from edge.datasets.examples import Example
from edge.models.checkpoint import bundled_checkpoint
from edge.models.lowering import lower_stages
from edge.models.reference import reference_pipeline
from edge.runtime.backend_selection import BACKENDS
from edge.runtime.bundle import Bundle
from edge.runtime.machine import keep_freed_memory
from edge.runtime.tasks.pipeline import Pipeline
from edge.tasks import TASKS
from edge.tasks.base import Predictions, Task
from edge.tasks.evaluation import predict, with_sources_shuffled


def int8_pipelines(path: Path) -> Iterator[tuple[str, Pipeline[Any]]]:
    for backend in BACKENDS:
        try:
            yield f"INT8, {backend}", edge.load(path, backend=backend)
        except edge.EdgeError as error:
            print(error)
    saved = bundled_checkpoint(Bundle(path))
    stages = lower_stages(saved.model, "gpu", saved.quant_config, simulate=True)
    yield "INT8, gpu simulated", reference_pipeline(saved.model, stages)


def show(task: Task, name: str, found: Predictions, expected: Predictions, examples: list[Example]) -> None:
    same = 100 * fmean(a == b for a, b in zip(found, expected, strict=True))
    summary = " ".join(task.describe(task.summarize(found, examples)).split())
    print(f"{name:20} same output {same:6.2f}  {summary}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("float_bundle", "int8_bundle", "data"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--one-word", action="store_true", help="leave out answers that are comma lists")
    parser.add_argument("--shuffled", action="store_true", help="also score the wrong pictures")
    options = parser.parse_args()
    keep_freed_memory()
    task = TASKS[Bundle(options.float_bundle).manifest.task]
    with edge.load(options.float_bundle, backend="cpu") as pipeline:
        examples = task.read(options.data, "test", pipeline.feed.media)
        examples = [e for e in examples if not (options.one_word and "," in e.answers[0])]
        examples = task.in_terms_of(pipeline.tokenizer, pipeline.labels, examples)
        expected = predict(pipeline, examples)
        show(task, "FP32", expected, expected, examples)
        if options.shuffled:
            show(
                task, "FP32, shuffled", predict(pipeline, with_sources_shuffled(examples)), expected, examples
            )
    for name, pipeline in int8_pipelines(options.int8_bundle):
        with pipeline:
            show(task, name, predict(pipeline, examples), expected, examples)


if __name__ == "__main__":
    main()
