"""What a user should know of an input that was read all the same, such as that it ends early."""

import logging
import os
from typing import Any

import numpy as np

log = logging.getLogger(__name__)


class Noted(np.ndarray):
    note: str | None = None


def noted(pixels: np.ndarray, note: str | None) -> np.ndarray:
    if note is None:
        return pixels
    marked = pixels.view(Noted)
    marked.note = note
    return marked


def note_of(pixels: np.ndarray) -> str | None:
    return pixels.note if isinstance(pixels, Noted) else None


def log_note(source: Any, note: str | None) -> None:
    if note:
        log.warning("%s: %s", name_of(source), note)


def name_of(source: Any) -> str:
    """To print. A file's name cannot break the line or steer a terminal."""
    name = os.fsdecode(source) if isinstance(source, (str, os.PathLike)) else "an input"
    return name if name.isprintable() else ascii(name)
