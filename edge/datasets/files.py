"""Finds the images or videos in folders."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from edge.runtime.errors import EdgeError, InputError
from edge.runtime.media import Clips, FrameFeatures, Media
from edge.runtime.media.notes import name_of

log = logging.getLogger(__name__)

_SORTED_RUN = 100_000


class Found(NamedTuple):
    path: str
    error: InputError | None = None
    """If it is a subfolder that cannot be listed."""


def inputs_in(folder: str | Path, media: Media) -> Iterator[Found]:
    """The files at any depth that are `media`'s by suffix or by contents. At the end it counts the others."""
    endings = tuple(media.suffixes.split())
    left_out, example = 0, ""
    for found in _walk(folder):
        if found.error or found.path.lower().endswith(endings) or media.recognizes(found.path):
            yield found
        else:
            left_out, example = left_out + 1, example or found.path
    if left_out:
        line = "left out %d of the files in %s as no %s, such as %s"
        log.warning(line, left_out, name_of(folder), media.noun, name_of(example))


def files_in(folder: str | Path, suffixes: str) -> Iterator[str]:
    """The files at any depth that have these suffixes."""
    endings = tuple(suffixes.split())
    return (path for path in readable(_walk(folder)) if path.lower().endswith(endings))


def readable(entries: Iterable[Found]) -> Iterator[str]:
    """A subfolder that cannot be listed is named and left out."""
    for path, error in entries:
        if error:
            log.warning("skipping %s: %s", name_of(path), error)
        else:
            yield path


def _walk(folder: str | Path, is_top: bool = True) -> Iterator[Found]:
    """Hidden files aside, and following no link. Names are sorted in runs, so that memory stays flat."""
    try:
        with os.scandir(folder) as entries:
            while run := sorted(
                (e.name, e.is_dir(follow_symlinks=False)) for e in islice(entries, _SORTED_RUN)
            ):
                for name, is_folder in run:
                    path = os.path.join(folder, name)  # noqa: PTH118 - keeps the folder as it was typed
                    if not name.startswith("."):
                        yield from _walk(path, is_top=False) if is_folder else [Found(path)]
    except OSError as error:
        if is_top:
            raise EdgeError(f"cannot list {folder}: {error.strerror}") from error
        yield Found(os.fspath(folder), InputError(f"cannot list the folder: {error.strerror}"))


def locate(names: Mapping[str, str | None], folder: Path, media: Media) -> dict[str, Path]:
    """By id, the file under `folder` with the given name or, if that is None, with the id as its stem.

    Clips and `.npy` features stand in for each other. If there are both, `media` says which is meant.
    """
    direct = {key: folder / name.replace("\\", "/") for key, name in names.items() if name}
    if len(direct) == len(names) and (not direct or any(path.is_file() for path in direct.values())):
        return direct
    stems = {key: direct[key].stem if key in direct else key for key in names}
    wanted, others = set(stems.values()), (Clips.suffixes, FrameFeatures.suffixes)
    for suffixes in (media.suffixes, *others * (media.column == "video")):
        found: dict[str, Path] = {}
        for file in (file for file in map(Path, files_in(folder, suffixes)) if file.stem in wanted):
            if found.setdefault(file.stem, file) != file:
                raise EdgeError(f"{file.stem} could be {found[file.stem]} or {file}; move one of them away")
        if found:
            # One that is missing keeps its place, to be reported like any input that cannot be read.
            like = next(iter(found.values()))
            return {key: found.get(stem, like.parent / f"{stem}{like.suffix}") for key, stem in stems.items()}
    first = next(iter(stems.values()))
    raise EdgeError(f"none of the {media.column}s, such as {first}, is in {folder} or below it")
