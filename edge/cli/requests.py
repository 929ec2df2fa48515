"""What `edge run` reads and prints."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from itertools import chain, islice, tee
from pathlib import Path
from typing import NamedTuple

from edge.datasets.files import images_in
from edge.datasets.rows import Row, read_rows
from edge.runtime.errors import EdgeError, InputError
from edge.runtime.vqa import Answer, VqaPipeline

_ROWS_AT_ONCE = 1000


class Request(NamedTuple):
    name: str
    image: str | Path | InputError
    questions: Sequence[str]


def gather_requests(
    inputs: Sequence[str], questions: Sequence[str], manifest: Path | None
) -> Iterator[Request]:
    """A lazy stream. Mistakes that concern the whole run are raised at once."""
    if not inputs and not manifest:
        raise EdgeError("name an image, a folder or a --manifest")
    if inputs and not questions:
        raise EdgeError('ask something, such as --question "What is this?"')
    images = (image for name in inputs for image in (images_in(name) if os.path.isdir(name) else [name]))  # noqa: PTH112
    requests: Iterator[Request] = (Request(image, image, questions) for image in images)
    if manifest:
        requests = chain(requests, _manifest_requests(manifest, questions))
    first = next(requests, None)
    if first is None:
        raise EdgeError(f"there are no images in {', '.join(inputs) or manifest}")
    return chain([first], requests)


def _manifest_requests(manifest: Path, questions: Sequence[str]) -> Iterator[Request]:
    """Rows in a run that name the same image share one pass over it."""
    rest = read_rows(manifest)
    start = list(islice(rest, _ROWS_AT_ONCE))
    for column in ("image",) if questions else ("image", "question"):
        if start and not any(column in row.cells for row in start):
            raise EdgeError(f"{manifest} has no {column} column")
    run: list[Row] = []
    try:
        for row in chain(start, rest):
            if run and (row.text("image") != run[0].text("image") or len(run) == _ROWS_AT_ONCE):
                yield _request(run, questions)
                run = []
            run.append(row)
    except EdgeError:
        yield _request(run, questions)  # The rows before a broken one still get their answers.
        raise
    if run:
        yield _request(run, questions)


def _request(rows: Sequence[Row], questions: Sequence[str]) -> Request:
    image = rows[0].path("image") or InputError(f"line {rows[0].line} names no image")
    asked = [text for row in rows for text in (row.texts("question") or questions or [""])]
    return Request(rows[0].text("image"), image, asked)


def answer_requests(pipeline: VqaPipeline, requests: Iterator[Request], as_json: bool, alone: bool) -> bool:
    """Prints each result as it comes, or the answer `alone`. Returns whether every input got one."""
    ahead, behind = tee(requests)
    results = pipeline.stream((request.image, request.questions) for request in ahead)
    done = failed = 0
    try:
        for answers, request in zip(results, behind, strict=True):
            for question, answer in zip(request.questions, answers, strict=True):
                _print_result(request.name, question, answer, as_json, alone)
                done, failed = done + 1, failed + bool(answer.error)
            sys.stdout.flush()
    except EdgeError as error:
        if not done:
            raise
        print(f"error: stopped after {done} results: {error}", file=sys.stderr)
        return False
    return not failed


def _print_result(name: str, question: str, answer: Answer, as_json: bool, alone: bool) -> None:
    if as_json:
        result = (
            {"error": answer.error}
            if answer.error
            else {"output": answer.text, "score": round(answer.score, 4)}
        )
        print(json.dumps({"input": name, "question": question, **result}))
    elif answer.error:
        print(_printable(f"error: {name}: {answer.error}"), file=sys.stderr)
    else:
        print("\t".join(map(_printable, [answer.text] if alone else [name, question, answer.text])))


def _printable(text: str) -> str:
    """Escapes what would break a line or steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
