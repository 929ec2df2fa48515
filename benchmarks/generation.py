"""Choices, the prefix cache and JSON schemas, on real inputs.

python -m benchmarks.generation choices BUNDLE DATA [COUNT]    yes-or-no questions, with and without choices
python -m benchmarks.generation prefix BUNDLE CLIPS [COUNT]    a first and a second question about each clip
python -m benchmarks.generation schema BUNDLE PHOTOS [COUNT]   how many sampled replies fit a schema
"""

import json
import sys
import time
from collections import Counter
from itertools import islice
from pathlib import Path
from statistics import fmean, median
from typing import Any

import jsonschema

import edge
from edge.datasets.examples import by_source
from edge.datasets.files import files_in
from edge.runtime.generation.sampling import SamplingParams
from edge.tasks import TASKS

_YES_OR_NO = ["yes", "no"]
_FIRST, _SECONDS = "What is happening?", ("Is this indoors?", "Where is this?", "What color stands out?")
_FIELDS = {
    "title": {"type": "string"},
    "objects": {"type": "array", "items": {"type": "string"}},
    "indoors": {"type": "boolean"},
    "threat": {"type": "integer", "minimum": 0, "maximum": 2},
}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": [*_FIELDS], "additionalProperties": False}
_SAMPLES_A_PHOTO = 25


def choices(model: Any, data: str, count: int = 200) -> dict[str, float]:
    examples = TASKS["vqa"].read(Path(data), "test", model.feed.media)
    groups = by_source(islice((e for e in examples if e.answers[0] in _YES_OR_NO), count))
    requests = (
        (source, [edge.Question(e.question, given) for e in group for given in ((), _YES_OR_NO)])
        for source, group in groups.items()
    )
    answers = [answer for results in model.stream(requests) for answer in results]
    truths = [example.answers[0] for group in groups.values() for example in group]
    plain = [answer.text == truth for answer, truth in zip(answers[::2], truths, strict=True)]
    chosen = [
        (answer.score, answer.text == truth) for answer, truth in zip(answers[1::2], truths, strict=True)
    ]
    right_by_certainty = [right for _, right in sorted(chosen, key=lambda pair: -pair[0])]
    return {
        "questions": len(truths),
        "without choices": 100 * fmean(plain),
        "with choices": 100 * fmean(right_by_certainty),
        "the surer half": 100 * fmean(right_by_certainty[: len(truths) // 2]),
    }


def prefix(model: Any, folder: str, count: int = 4) -> dict[str, float]:
    def seconds(clip: str, question: str) -> float:
        start = time.perf_counter()
        tokens.append(model.answer(clip, question).usage.completion_tokens)
        return time.perf_counter() - start

    first, second, tokens = [], [], list[int]()
    for clip in islice(files_in(folder, model.feed.media.suffixes), count):
        first.append(seconds(clip, _FIRST))
        second += [seconds(clip, question) for question in _SECONDS]
    return {
        "first, s": median(first),
        "second, s": median(second),
        "slowest second, s": max(second),
        "mean tokens": fmean(tokens),
    }


def schema(model: Any, folder: str, count: int = 200) -> Counter[str]:
    prompt = (
        "Describe the image as JSON, with a title, its objects, whether it is indoors, and a threat level."
    )
    samplings = (
        SamplingParams(100, temperature=0.7, seed=seed, json_schema=_SCHEMA) for seed in range(count)
    )
    questions = (edge.Question(prompt, sampling=sampling) for sampling in samplings)
    photos = islice(files_in(folder, model.feed.media.suffixes), -(-count // _SAMPLES_A_PHOTO))
    replies = model.stream((photo, list(islice(questions, _SAMPLES_A_PHOTO))) for photo in photos)
    return Counter(_verdict(reply.text) for results in replies for reply in results)


def _verdict(text: str) -> str:
    try:
        jsonschema.validate(json.loads(text), _SCHEMA)
    except (ValueError, jsonschema.ValidationError):
        return "invalid"
    return "valid"


def main(study: str, bundle: str, data: str, *count: str) -> None:
    run = {"choices": choices, "prefix": prefix, "schema": schema}[study]
    with edge.load(bundle) as model:
        print(json.dumps(run(model, data, *map(int, count))))


if __name__ == "__main__":
    main(*sys.argv[1:])
