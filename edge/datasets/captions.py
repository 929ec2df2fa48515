"""Captioned images or videos, from ROWS files and public sets. An example is one input, with its captions."""

import logging
from collections.abc import Iterator
from pathlib import Path

from edge.datasets.caption_sets import Captions, CaptionSet, find_set, grouped
from edge.datasets.examples import Example, by_source, data_file, row_examples
from edge.datasets.files import locate
from edge.datasets.rows import NoHeaderError, first_columns, read_lines, read_rows
from edge.runtime.errors import EdgeError
from edge.runtime.media import Media

log = logging.getLogger(__name__)

_TRIED = {"train": ("train",), "val": ("val", "test"), "test": ("test", "val")}


def read_captions(path: Path, split: str, media: Media, labelled: bool = True) -> list[Example]:
    """An input that is named by id is looked for under the data's folder."""
    if found := find_set(path):
        for name in _TRIED[split]:
            if found.splits[name]:
                log.info("reading the %s split of %s", name, path)
                return _located(found.splits[name], found, media)
        raise EdgeError(f"{path} has no captioned {media.column}s in the split {' or '.join(_TRIED[split])}")
    file = data_file(path, split)
    if (captions := _msvd(file)) is not None:
        return _located(captions, CaptionSet(file.parent), media)
    required = (media.column, "caption") if labelled else (media.column,)
    groups = by_source(row_examples(file, media.column, "caption", required, media))
    return [
        Example(source, answers=tuple(text for row in rows for text in row.answers), id=source.stem)
        for source, rows in groups.items()
    ]


def read_official_validation(path: Path, media: Media) -> list[Example]:
    """The inputs that a public set keeps for tuning, if it has any."""
    found = find_set(path)
    return _located(found.splits["val"], found, media) if found else []


def read_references(path: Path) -> Captions:
    """Of every split. The inputs themselves need not be there."""
    if found := find_set(path):
        return {key: texts for split in found.splits.values() for key, texts in split.items()}
    file = data_file(path, "test")
    if (captions := _msvd(file)) is not None:
        return captions
    return grouped(
        ((row.path("image") or row.path("video") or Path()).stem, text)
        for row in read_rows(file)
        for text in row.texts("caption")
    )


def _msvd(file: Path) -> Captions | None:
    """MSVD's text or CSV. None for a ROWS file."""
    try:
        if "videoid" not in first_columns(file):
            return None
        captions = grouped(_msvd_table(file))
    except NoHeaderError:
        if file.suffix.lower() != ".txt":
            raise EdgeError(f"{file} has no header that names its columns, such as video,caption") from None
        lines = (line.split(maxsplit=1) for line in read_lines(file) if not line.startswith("#"))
        captions = grouped((cells[0], cells[1]) for cells in lines if len(cells) == 2)
    if not captions:
        raise EdgeError(f"{file} has no English descriptions")
    return captions


def _msvd_table(file: Path) -> Iterator[tuple[str, str]]:
    for row in read_rows(file):
        if row.text("language").lower() in ("english", "") and (text := row.text("description")):
            try:
                span = [f"{float(row.text(name)):g}" for name in ("start", "end")]
            except ValueError:
                raise row.fault("Start and End must be numbers") from None
            yield "_".join([row.text("videoid"), *span]), text


def _located(captions: Captions, owner: CaptionSet, media: Media) -> list[Example]:
    files = locate({key: owner.names.get(key) for key in captions}, owner.folder, media)
    return [Example(files[key], answers=tuple(texts), id=key) for key, texts in captions.items()]
