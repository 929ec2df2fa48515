"""Precomputed region features, such as the bottom-up features of Anderson et al. (2018)."""

import base64
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge.datasets.archives import derived_folder
from edge.datasets.examples import Example, by_source
from edge.datasets.files import files_in
from edge.datasets.rows import Row, read_lines
from edge.runtime.errors import EdgeError
from edge.runtime.media import RegionFeatures

log = logging.getLogger(__name__)

_TABLE = re.compile(rb"\d+\t\d+\t\d+\t\d+\t[A-Za-z0-9+/]{20}")


def with_region_files(examples: Sequence[Example], folder: Path) -> list[Example]:
    """Each photo gives way to the features under `folder` that have its name, or the number that ends it."""
    photos = [
        path for path in by_source(examples) if path.suffix.lower() not in RegionFeatures.suffixes.split()
    ]
    if not photos:
        return list(examples)
    folders = [folder, *(_unpacked(Path(file)) for file in files_in(folder, ".tsv") if is_table(Path(file)))]
    known = {
        file.stem: file for each in folders for file in map(Path, files_in(each, RegionFeatures.suffixes))
    }
    found: dict[Path | None, Path] = {}
    for photo in photos:
        if file := known.get(photo.stem) or known.get(photo.stem.rpartition("_")[2].lstrip("0")):
            found[photo] = file
    if not found:
        raise EdgeError(f"there are no region features for {photos[0].name} or the others in {folder}")
    # A photo that has none keeps its place, to be reported like any input that cannot be read.
    found = {photo: photo.with_suffix(".npz") for photo in photos} | found
    return [replace(example, source=found.get(example.source, example.source)) for example in examples]


def is_table(file: Path) -> bool:
    """Whether it is in the bottom-up features' own TSV format."""
    with file.open("rb") as start:
        return bool(_TABLE.match(start.read(100)))


def _unpacked(table: Path) -> Path:
    def write(folder: Path) -> None:
        log.info("unpacking %s, once", table)
        for number, line in enumerate(read_lines(table), 1):
            try:
                image, width, height, count, *encoded = line.split()
                boxes, features = (
                    np.frombuffer(base64.b64decode(cell), np.float32).reshape(int(count), -1)
                    for cell in encoded
                )
                sizes = {"image_w": int(width), "image_h": int(height)}
                np.savez(folder / str(int(image)), features=features, boxes=boxes, **sizes)  # type: ignore[arg-type]
            except ValueError as error:
                if line.strip():
                    raise Row(table, number, {}).fault(f"not a whole row of features ({error})") from None

    return derived_folder(table, write)
