"""Finds the images or videos in folders."""

import os
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from edge.runtime.errors import EdgeError
from edge.runtime.media import Clips, FrameFeatures, Media

_SORTED_RUN = 100_000


def files_in(folder: str | Path, suffixes: str) -> Iterator[str]:
    """Such files at any depth, hidden ones aside. Names are sorted in runs, so that memory stays flat."""
    endings = tuple(suffixes.split())
    try:
        with os.scandir(folder) as entries:
            while run := sorted(
                (e.name, e.is_dir(follow_symlinks=False)) for e in islice(entries, _SORTED_RUN)
            ):
                for name, is_folder in run:
                    path = os.path.join(folder, name)  # noqa: PTH118 - keeps the folder as it was typed
                    if name.startswith("."):
                        continue
                    if is_folder:
                        yield from files_in(path, suffixes)
                    elif name.lower().endswith(endings):
                        yield path
    except OSError as error:
        raise EdgeError(f"cannot list {folder}: {error.strerror}") from error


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
