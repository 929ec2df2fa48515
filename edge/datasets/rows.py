"""ROWS files: CSV, TSV or JSON Lines with named columns."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from edge.runtime.errors import EdgeError
from edge.runtime.media import Media

JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".txt", *JSON_LINES)
COLUMNS = {"image", "video", "question", "answer", "caption", "label", "videoid"}
"""The last is MSVD's."""
_HEADER_WITHIN = 20


@dataclass(frozen=True)
class Row:
    file: Path
    line: int
    cells: dict[str, Any]

    def text(self, column: str) -> str:
        """A cell without the space around it. Empty if the row has none."""
        return self._as_text(column, self.cells.get(column))

    def texts(self, column: str) -> tuple[str, ...]:
        """A cell that may be a JSON list."""
        value = self.cells.get(column)
        return tuple(
            filter(None, (self._as_text(column, v) for v in (value if isinstance(value, list) else [value])))
        )

    def path(self, column: str) -> Path | None:
        """A cell as a path from the file's folder. Backslashes separate folders, as Windows writes them."""
        return self.file.parent / text.replace("\\", "/") if (text := self.text(column)) else None

    def fault(self, cause: str) -> EdgeError:
        return EdgeError(f"{self.file}, line {self.line}: {cause}")

    def _as_text(self, column: str, value: Any) -> str:
        if isinstance(value, (dict, list, bool)):
            raise self.fault(f"{column} must be text or a number, not {json.dumps(value)[:40]}")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return "" if value is None else str(value).strip()


class NoHeaderError(EdgeError):
    """A text file names none of the columns."""


def read_rows(path: Path, media: Media | None = None) -> Iterator[Row]:
    """The rows that are not blank, one at a time, with column names in lower case.

    If `media` has a second column, a row's input is found under the first whichever it filled.
    """
    parse = _json_rows if path.suffix.lower() in (*JSON_LINES, ".json") else _table_rows
    for row in parse(path, read_lines(path)):
        if media and media.other_column and row.text(media.other_column):
            if row.text(media.column):
                raise row.fault(f"give either {media.other_column} or {media.column}")
            row.cells[media.column] = row.cells[media.other_column]
        yield row


def first_columns(path: Path) -> set[str]:
    """Those of the first row, if there is one."""
    return {name for row in islice(read_rows(path), 1) for name in row.cells}


def read_lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from file
    except UnicodeDecodeError as error:
        raise EdgeError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise EdgeError(f"cannot read {path}: {error.strerror}") from error


def _name(column: str) -> str:
    return column.strip().lower().replace(" ", "_")


def _json_rows(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                cells = json.loads(line)
            except ValueError:
                cells = None
            if not isinstance(cells, dict):
                raise Row(path, number, {}).fault("each line must be one JSON object")
            yield Row(path, number, {_name(key): value for key, value in cells.items()})


def _table_rows(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    offset, delimiter, header = _find_header(path, lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = offset + 1
    try:
        for cells in reader:
            row = Row(path, line, dict(zip(header, cells, strict=False)))
            if any(cell.strip() for cell in cells[len(header) :]):
                raise row.fault(
                    f"{len(cells)} cells under {len(header)} columns; quote text that holds {delimiter!r}"
                )
            if any(cell.strip() for cell in cells) and list(map(_name, cells[: len(header)])) != header:
                yield row
            line = offset + reader.line_num + 1
    except csv.Error as error:
        raise Row(path, line, {}).fault(f"{error}; check its quotation marks") from error


def _find_header(path: Path, lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """Reads past any title to the first line that names a column. That line also shows the delimiter."""
    for number, line in enumerate(islice(lines, _HEADER_WITHIN), 1):
        readings = {
            d: list(map(_name, next(csv.reader([line[:10_000]], delimiter=d, skipinitialspace=True), [])))
            for d in ",;\t|"
        }
        delimiter, header = max(readings.items(), key=lambda item: (len(COLUMNS & {*item[1]}), len(item[1])))
        if repeated := [name for name in COLUMNS if header.count(name) > 1]:
            raise Row(path, number, {}).fault(f"there are two {repeated[0]} columns")
        if COLUMNS & {*header}:
            while not header[-1]:
                header.pop()
            return number, delimiter, header
    raise NoHeaderError(f"{path} has no header that names its columns, such as image,question,answer")
