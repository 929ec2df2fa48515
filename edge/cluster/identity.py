"""What tells one saved result from another, and a current one from one that is out of date."""

import hashlib
import os
from pathlib import Path
from typing import Any

from edge.runtime.errors import InputError
from edge.runtime.tasks.question import Question
from edge.runtime.tasks.requests import Request

Record = dict[str, Any]
NO_FILE = ""
"""The stamp of an input that names no file, or one that is not there."""


def located(request: Request) -> Request:
    """With an absolute path, which means the same file in any folder and on any node."""
    if isinstance(request.source, InputError):
        return request
    path = Path(request.source)
    try:
        return request._replace(source=Path(os.path.realpath(path.parent), path.name))
    except ValueError:  # A null byte. Reading the input will say so.
        return request


def result_id(request: Request, question: Question) -> str:
    """All that is asked. Results with one id replace each other."""
    return _digest(request.name, str(request.source), question.text, *question.choices)


def old_id(record: Record) -> str:
    """All that a line of release 0.2.0 says of what was asked."""
    return _digest(record["input"], record.get("question", ""))


def file_stamp(request: Request) -> str:
    """It changes whenever the file does. The change time catches a file swapped for one of the same age."""
    if isinstance(request.source, InputError):
        return NO_FILE
    try:
        status = Path(request.source).stat()
    except (OSError, ValueError):
        return NO_FILE
    return _digest(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _digest(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=12).hexdigest()
