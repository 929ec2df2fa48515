"""Lists the images or videos in folders."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from edge.runtime.errors import EdgeError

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
