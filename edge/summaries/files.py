"""Captions that were saved earlier: plain lines, ROWS, subtitles, or what `edge run` printed."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from edge.datasets.rows import JSON_LINES, NoHeaderError, Row, first_columns, read_lines, read_rows
from edge.runtime.errors import EdgeError

_TIME = r"(?:(\d+):)?(\d+):(\d\d?(?:[.,]\d+)?)"
_MARKUP = re.compile(r"</?[a-zA-Z][^<>]*>|<\d[\d:.]*>|\{\\[^{}]*\}")
"""Tags, the times of single words, and positions such as `{\\an8}`."""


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
    """A cue runs to the next one's times, since players do not insist on the blank lines between."""
    start, lines = None, list[str]()
    for number, line in enumerate(read_lines(path), 1):
        if "-->" not in line or not line.lstrip()[0].isdigit():
            lines.append(line.rstrip("\r\n"))
            continue
        if not re.match(rf"\s*{_TIME}\s*-->", line):
            raise Row(path, number, {}).fault("a cue's time must be like 00:01:02.500")
        if start is not None:
            yield Entry(_cue_text(_without_next_label(lines, path)), start=start)
        start, lines = _seconds(line), []
    if start is not None:
        yield Entry(_cue_text(lines), start=start)


def _without_next_label(lines: list[str], path: Path) -> list[str]:
    """Above its times, a cue may have a number or, in WebVTT, any name."""
    last = max((place for place, line in enumerate(lines) if line.strip()), default=None)
    if last is None:
        return lines
    adjoins, set_apart = last == len(lines) - 1, last > 0 and not lines[last - 1]
    is_number = lines[last].strip().isdigit() and (adjoins or set_apart)
    is_name = path.suffix.lower() == ".vtt" and adjoins and set_apart
    return lines[:last] if is_number or is_name else lines


def _cue_text(lines: list[str]) -> str:
    blocks = (block for block in re.split(r"\n\n+", "\n".join(lines)) if not re.match(r"NOTE(\s|$)", block))
    return " ".join(html.unescape(_MARKUP.sub("", " ".join(blocks))).split())


def _seconds(text: str) -> float:
    hours, minutes, seconds = re.findall(_TIME, text)[0]
    return 3600 * int(hours or 0) + 60 * int(minutes) + float(seconds.replace(",", "."))
