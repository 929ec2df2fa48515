"""Scores a pipeline, or a file of its results, on labelled examples."""

import json
import logging
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edge.datasets.captions import read_references
from edge.datasets.examples import Example, by_source, parsing
from edge.datasets.questions import read_questions
from edge.metrics.fewshot import Episodes, episode_accuracy, with_interval
from edge.runtime.errors import EdgeError, InputError
from edge.runtime.progress import track
from edge.runtime.tasks.classify import ClassifyPipeline
from edge.runtime.tasks.pipeline import Pipeline
from edge.tasks import TASKS
from edge.tasks.base import Predictions, Task

log = logging.getLogger(__name__)


def predict(pipeline: Pipeline[Any], examples: Sequence[Example]) -> list[str | None]:
    """Each example's result, with each source encoded once. One that fails is named, and gets None."""
    groups = by_source(examples)
    stream = pipeline.stream((source, [e.question for e in group]) for source, group in groups.items())
    found: dict[Example, str] = {}
    for (source, group), results in zip(groups.items(), track(stream, "running", len(groups)), strict=True):
        for cause in {result.error for result in results if result.error}:
            log.warning("%s: %s", source, cause)
        found |= {e: result.text for e, result in zip(group, results, strict=True) if not result.error}
    return [found.get(example) for example in examples]


def score_episodes(
    pipeline: ClassifyPipeline, examples: Sequence[Example], episodes: Episodes
) -> dict[str, Any]:
    """Each episode fits a new head to the bundle's features, as `edge prune` does."""
    rows, names = [], []
    stream = track(pipeline.features(example.source for example in examples), "encoding", len(examples))
    for example, found in zip(examples, stream, strict=True):
        if isinstance(found, InputError):
            log.warning("skipping %s: %s", example.source, found)
        else:
            rows.append(found)
            names.append(example.answers[0])
    features, labels = np.array(rows), np.unique(names, return_inverse=True)[1]
    accuracy, interval = with_interval(
        [episode_accuracy(features[s], labels[s], features[q], labels[q]) for s, q in episodes.draw(labels)]
    )
    counts = {"episodes": episodes.count, "ways": episodes.ways, "shots": episodes.shots}
    return {"accuracy": accuracy, "interval": interval, **counts, "failed": len(examples) - len(rows)}


def summarize(task: Task, predictions: Predictions, examples: Sequence[Example]) -> dict[str, Any]:
    if predictions.count(None) == len(examples):
        raise EdgeError("none of the examples got a result")
    return task.summarize(predictions, examples) | {"failed": predictions.count(None)}


def read_results(path: Path, data: Path) -> tuple[Task, Predictions, list[Example]]:
    """A results file in VQA's or COCO's format, beside the examples of `data` that it is scored on."""
    with parsing(path, "a list of question_id and answer, or of image_id and caption"):
        rows = json.loads(path.read_bytes())
        if "caption" not in rows[0]:
            answers = {str(row["question_id"]): str(row["answer"]) for row in rows}
            examples = read_questions(data, "test", ("question_id", "answer"))
            return TASKS["vqa"], [answers.get(example.id) for example in examples], examples
        keys = [str(row["video_id"] if "video_id" in row else row["image_id"]) for row in rows]
        captions = [row["caption"].strip() for row in rows]
    references = read_references(data)
    for key, count in Counter(keys).items():
        if count > 1:
            raise EdgeError(f"{path} has {count} captions for {key}; give one")
        if key not in references:
            raise EdgeError(f"{path} has a caption for {key}, which {data} has no references for")
    if len(keys) < len(references):
        log.info("scoring the %d of %d inputs that have a result", len(keys), len(references))
    return TASKS["caption"], captions, [Example(None, answers=tuple(references[key])) for key in keys]


def with_sources_shuffled(examples: Sequence[Example]) -> list[Example]:
    """Gives each source's labels to another. What score is left owes nothing to the picture."""
    sources = list(by_source(examples))
    random.Random(0).shuffle(sources)
    other: dict[Path | None, Path] = dict(zip(sources, sources[1:] + sources[:1], strict=True))
    return [replace(example, source=other[example.source]) for example in examples]
