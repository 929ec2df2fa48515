"""The unit of a long run: one input, with the questions about it that have no result yet."""

from collections.abc import Iterable, Iterator
from itertools import islice, tee
from typing import Any, NamedTuple

from edge.cluster.identity import Record
from edge.runtime.tasks.pipeline import Pipeline
from edge.runtime.tasks.requests import Request, records_of


class Work(NamedTuple):
    request: Request
    tags: list[Record]
    """For each question, the fields that its record is saved with."""


def tagged_records(pipeline: Pipeline[Any], todo: Iterable[Work]) -> Iterator[list[Record]]:
    """For each input in turn, the lines to save."""
    ahead, behind = tee(todo)
    records = records_of(pipeline, (work.request for work in ahead))
    for first in records:  # The pipeline leads, so that only its feed reads `todo`.
        tags = next(behind).tags
        own = [first, *islice(records, len(tags) - 1)]
        yield [record | tag for record, tag in zip(own, tags, strict=True)]
