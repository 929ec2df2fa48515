"""Accuracy of a float bundle and of the INT8 bundle of the same checkpoint, on every backend that runs here.

python benchmarks/accuracy.py FLOAT_BUNDLE INT8_BUNDLE DATA [--one-word]

Without a GPU, the gpu variant's arithmetic is measured by its simulation in PyTorch.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import edge
from edge.backends.reference import reference_pipeline
from edge.datasets.examples import Example
from edge.datasets.questions import read_questions
from edge.evaluation import predict, with_sources_shuffled
from edge.metrics.vqa import accuracy
from edge.models.checkpoint import bundled_checkpoint
from edge.models.lowering import lower_stages
from edge.runtime.backends.selection import BACKENDS
from edge.runtime.bundle import Bundle
from edge.runtime.vqa import VqaPipeline


def int8_pipelines(path: Path) -> Iterator[tuple[str, VqaPipeline]]:
    for backend in BACKENDS:
        try:
            yield f"INT8, {backend}", edge.load(path, backend=backend)
        except edge.EdgeError as error:
            print(error)
    saved = bundled_checkpoint(Bundle(path))
    stages = lower_stages(saved.model, "gpu", saved.plan, simulate=True)
    yield "INT8, gpu simulated", reference_pipeline(saved.model, stages)


def show(name: str, found: list[str | None], expected: list[str | None], examples: list[Example]) -> None:
    result = accuracy(found, examples)
    types = "  ".join(f"{kind} {value:.2f}" for kind, value in result["by_type"].items())
    same = 100 * fmean(a == b for a, b in zip(found, expected, strict=True))
    print(f"{name:24} accuracy {result['accuracy']:.2f}  same answer {same:6.2f}  {types}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("float_bundle", "int8_bundle", "data"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--one-word", action="store_true", help="leave out answers that are comma lists")
    options = parser.parse_args()
    examples = [
        e for e in read_questions(options.data, "test") if not (options.one_word and "," in e.answers[0])
    ]
    print(len(examples), "questions")
    with edge.load(options.float_bundle, backend="cpu") as pipeline:
        expected = predict(pipeline, examples)
        show("FP32", expected, expected, examples)
        show("FP32, images shuffled", predict(pipeline, with_sources_shuffled(examples)), expected, examples)
    for name, pipeline in int8_pipelines(options.int8_bundle):
        with pipeline:
            show(name, predict(pipeline, examples), expected, examples)


if __name__ == "__main__":
    main()
