"""Captions that were saved earlier: plain lines, ROWS, subtitles, or what `edge run` printed."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from edge.datasets.rows import JSON_LINES, NoHeaderError, first_columns, read_lines, read_rows
from edge.runtime.errors import EdgeError

_TIME = r"(?:(\d+):)?(\d\d):(\d\d)[.,](\d{3})"


@dataclass(frozen=True)
class Entry:
    caption: str
    input: str | None = None
    start: float | None = None
    """For a timed caption, in seconds."""
    topic: str | None = None
    """If the model named one."""


def read_entries(path: Path) -> Iterator[Entry]:
    if path.suffix.lower() in (".vtt", ".srt"):
        return _subtitles(path)
    try:
        columns = first_columns(path)
    except NoHeaderError:
        columns = set()
    if path.suffix.lower() in (*JSON_LINES, ".json") or "caption" in columns:
        return _rows(path)
    if path.suffix.lower() == ".csv":
        raise EdgeError(f"{path} has no caption column")
    return _lines(path)


def _rows(path: Path) -> Iterator[Entry]:
    for row in read_rows(path):
        name = row.path("image") or row.path("video") or row.text("input")
        start = row.cells.get("start") if isinstance(row.cells.get("start"), (int, float)) else None
        try:
            topic = str(row.cells["topics"][0]["words"])
        except (LookupError, TypeError):
            topic = None
        for text in row.texts("caption") or row.texts("output"):
            yield Entry(text, str(name) or None, start, topic)


def _lines(path: Path) -> Iterator[Entry]:
    """A line is a caption alone or, between tabs, after its input's name or after two times."""
    for line in read_lines(path):
        first, *rest = line.strip().split("\t")
        if len(rest) > 1 and re.fullmatch(_TIME, first):
            yield Entry(rest[1], start=_seconds(first))
        else:
            yield Entry(rest[0], first) if rest else Entry(first)


def _subtitles(path: Path) -> Iterator[Entry]:
    for _, block in groupby(map(str.strip, read_lines(path)), bool):
        lines = list(block)
        for place, line in enumerate(lines[:2]):
            if re.match(rf"{_TIME}\s*-->", line):
                text = re.sub(r"<[^<>]*>", "", " ".join(lines[place + 1 :]))
                yield Entry(html.unescape(text), start=_seconds(line))


def _seconds(text: str) -> float:
    hours, minutes, seconds, thousandths = (int(part or 0) for part in re.findall(_TIME, text)[0])
    return 3600 * hours + 60 * minutes + seconds + thousandths / 1000
