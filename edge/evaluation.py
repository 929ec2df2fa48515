"""Scores a pipeline, or a file of its results, on labelled questions."""

import json
import logging
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from edge.datasets.examples import Example, by_image
from edge.metrics.vqa import accuracy
from edge.progress import track
from edge.runtime.errors import EdgeError, one_line
from edge.runtime.vqa import VqaPipeline

log = logging.getLogger(__name__)


def predict(pipeline: VqaPipeline, examples: Sequence[Example]) -> list[str | None]:
    """Each example's answer, with each image encoded once. One that fails is named, and gets None."""
    groups = by_image(examples)
    results = pipeline.stream((image, [e.question for e in group]) for image, group in groups.items())
    found: dict[Example, str] = {}
    for (image, group), answers in zip(groups.items(), track(results, "answering", len(groups)), strict=True):
        for cause in {answer.error for answer in answers if answer.error}:
            log.warning("%s: %s", image, cause)
        found |= {
            example: answer.text for example, answer in zip(group, answers, strict=True) if not answer.error
        }
    return [found.get(example) for example in examples]


def evaluate(pipeline: VqaPipeline, examples: Sequence[Example]) -> dict[str, Any]:
    return _summary(predict(pipeline, examples), examples)


def evaluate_results(path: Path, examples: Sequence[Example]) -> dict[str, Any]:
    """Accuracy of a results file in VQA's format: `[{"question_id": ..., "answer": ...}, ...]`."""
    try:
        results = {str(row["question_id"]): str(row["answer"]) for row in json.loads(path.read_bytes())}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise EdgeError(f"{path} is not a list of question_id and answer: {one_line(error)}") from error
    return _summary([results.get(example.id) for example in examples], examples)


def with_images_shuffled(examples: Sequence[Example]) -> list[Example]:
    """Gives each image's questions to another image. What accuracy is left comes from the questions alone."""
    images = list(by_image(examples))
    random.Random(0).shuffle(images)
    other: dict[Path | None, Path] = dict(zip(images, images[1:] + images[:1], strict=True))
    return [replace(example, image=other[example.image]) for example in examples]


def _summary(predictions: Sequence[str | None], examples: Sequence[Example]) -> dict[str, Any]:
    if predictions.count(None) == len(examples):
        raise EdgeError("none of the questions got an answer")
    return accuracy(predictions, examples) | {"failed": predictions.count(None)}
