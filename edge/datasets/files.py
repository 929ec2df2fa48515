"""Lists the images in folders."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from edge.runtime.errors import EdgeError

_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .webp .avif .tif .tiff .gif .bmp .ppm .pgm .jp2 .heic .heif"
IMAGE_SUFFIXES = tuple(_SUFFIXES.split())
"""HEIC cannot be decoded. It is listed so that a phone's photos are reported, not passed over."""

_SORTED_RUN = 100_000


def images_in(folder: str | Path) -> Iterator[str]:
    """Every image at any depth, hidden ones aside. Names are sorted in runs, so that memory stays flat."""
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
                        yield from images_in(path)
                    elif name.lower().endswith(IMAGE_SUFFIXES):
                        yield path
    except OSError as error:
        raise EdgeError(f"cannot list {folder}: {error.strerror}") from error
