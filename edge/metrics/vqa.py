"""VQA accuracy (Antol et al. 2015), with the answer normalization of the benchmark's evaluation."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean, mode
from typing import Any

from edge.datasets.examples import Example

_NUMBERS = "zero one two three four five six seven eight nine ten"
_DIGITS = {"none": "0"} | {word: str(value) for value, word in enumerate(_NUMBERS.split())}
_ARTICLES = {"a", "an", "the"}
_DROPPED = re.compile(r"(?<=\d),(?=\d)|\.(?!\d)")
_SPACED = re.compile(r"""[;/\[\]"{}()=+\\_\-><@`,?!]""")
# The benchmark counts "dont" as "don't", but keeps "its" apart from "it's" and "dogs" from "dog's".
_CONTRACTION = re.compile(
    r"(?<=n)'(?=t\b)|'(?=(?:ve|ll|re|d|clock|am|all)\b)"
    r"|(?:(?<=\bhe)|(?<=\bhow)|(?<=\bwh[oy])|(?<=\b[tw]hat)|(?<=\bwhen)|(?<=\b[tw]here))'(?=s\b)"
)


@lru_cache(maxsize=1 << 16)
def normalize(answer: str) -> str:
    words = _SPACED.sub(" ", _DROPPED.sub("", _CONTRACTION.sub("", answer.lower()))).split()
    return (
        " ".join(_DIGITS.get(word, word) for word in words if word not in _ARTICLES) or answer.strip().lower()
    )


def score(prediction: str, answers: Sequence[str]) -> float:
    """`min(matches / 3, 1)`, averaged over leaving each answer out. With under 4, any match is right."""
    matches = [normalize(answer) for answer in answers].count(normalize(prediction))
    if len(answers) < 4:
        return float(matches > 0)
    without_a_match, without_another = min((matches - 1) / 3, 1), min(matches / 3, 1)
    return (matches * without_a_match + (len(answers) - matches) * without_another) / len(answers)


def answer_type(example: Example) -> str:
    """The data set's own type or, failing that, the kind of its commonest answer."""
    if example.answer_type:
        return example.answer_type
    answer = mode(map(normalize, example.answers))
    return "yes/no" if answer in ("yes", "no") else "number" if answer.isdecimal() else "other"


def accuracy(predictions: Sequence[str | None], examples: Sequence[Example]) -> dict[str, Any]:
    """In percent, overall and by answer type. A missing prediction is wrong."""
    scores = defaultdict(list)
    for prediction, example in zip(predictions, examples, strict=True):
        scores[answer_type(example)].append(
            0.0 if prediction is None else 100 * score(prediction, example.answers)
        )
    return {
        "accuracy": fmean(value for values in scores.values() for value in values),
        "by_type": {kind: fmean(values) for kind, values in sorted(scores.items())},
        "questions": len(examples),
    }
