"""Captioned videos: ROWS files, MSR-VTT's JSON, and MSVD's text and CSV. An example is one video."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from edge.datasets.examples import Example, by_source, data_file, parsing, row_examples
from edge.datasets.files import files_in
from edge.datasets.rows import NoHeaderError, read_lines, read_rows
from edge.runtime.errors import EdgeError
from edge.runtime.media import Clips, FrameFeatures, Media

log = logging.getLogger(__name__)

Captions = dict[str, list[str]]
"""By the id of a video."""

_MSRVTT_PARTS = {"train": ("train",), "val": ("validate", "test"), "test": ("test", "validate")}


def read_captions(
    path: Path, split: str, media: Media | None = None, required: tuple[str, ...] = ("video", "caption")
) -> list[Example]:
    """A video that is named by id is looked for under the data file's folder.

    If there is both a clip and a `.npy` file of that name, `media` says which is meant.
    """
    features = isinstance(media, FrameFeatures)
    if files := _msrvtt_files(path):
        return _located(_msrvtt(files, split), files[0].parent, features)
    file = data_file(path, split, lambda _: False)
    if (captions := _msvd(file)) is not None:
        return _located(captions, file.parent, features)
    groups = by_source(row_examples(file, "video", "caption", required, media))
    return [
        Example(source, answers=tuple(text for row in rows for text in row.answers), id=source.stem)
        for source, rows in groups.items()
    ]


def read_official_validation(path: Path, features: bool = False) -> list[Example]:
    """The videos that a public set keeps for tuning, if it has any."""
    files = _msrvtt_files(path)
    return _located(_msrvtt_parts(files)["validate"], files[0].parent, features) if files else []


def read_references(path: Path) -> Captions:
    """COCO's captions JSON, or any of the other layouts."""
    if path.suffix.lower() == ".json":
        with parsing(path, "COCO captions JSON"):
            document = json.loads(path.read_bytes())
            if "sentences" not in document:
                return _grouped((note["image_id"], note["caption"]) for note in document["annotations"])
    if files := _msrvtt_files(path):
        return {key: texts for part in _msrvtt_parts(files).values() for key, texts in part.items()}
    return _grouped((example.id, text) for example in read_captions(path, "test") for text in example.answers)


def _msrvtt_files(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(file for file in path.glob("*videodatainfo*.json") if not file.name.startswith("."))
    return [path] if path.suffix.lower() == ".json" else []


def _msrvtt(files: list[Path], split: str) -> Captions:
    parts = _msrvtt_parts(files)
    for name in _MSRVTT_PARTS[split]:
        if parts[name]:
            log.info("reading the %s split of %s", name, files[0] if len(files) == 1 else files[0].parent)
            return parts[name]
    raise EdgeError(f"{files[0]} has no captioned videos in the split {' or '.join(_MSRVTT_PARTS[split])}")


def _msrvtt_parts(files: list[Path]) -> dict[str, Captions]:
    parts: dict[str, Captions] = defaultdict(dict)
    for file in files:
        with parsing(file, "in MSR-VTT's format"):
            document = json.loads(file.read_bytes())
            captions = _grouped((entry["video_id"], entry["caption"]) for entry in document["sentences"])
            for video in document["videos"]:
                if (key := str(video["video_id"])) in captions:
                    parts[video["split"]][key] = captions[key]
    return parts


def _msvd(file: Path) -> Captions | None:
    """None for a ROWS file."""
    try:
        if not any("videoid" in row.cells for row in islice(read_rows(file), 1)):
            return None
        captions = _grouped(_msvd_table(file))
    except NoHeaderError:
        if file.suffix.lower() != ".txt":
            raise EdgeError(f"{file} has no header that names its columns, such as video,caption") from None
        lines = (line.split(maxsplit=1) for line in read_lines(file) if not line.startswith("#"))
        captions = _grouped((cells[0], cells[1]) for cells in lines if len(cells) == 2)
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


def _grouped(pairs: Iterable[tuple[object, str]]) -> Captions:
    captions = defaultdict(list)
    for key, text in pairs:
        if text.strip():
            captions[str(key)].append(text.strip())
    return dict(captions)


def _located(captions: Captions, folder: Path, features: bool) -> list[Example]:
    if not captions:
        return []
    kinds = [FrameFeatures.suffixes, Clips.suffixes] if features else [Clips.suffixes, FrameFeatures.suffixes]
    for suffixes in kinds:
        found: dict[str, Path] = {}
        for file in (file for file in map(Path, files_in(folder, suffixes)) if file.stem in captions):
            if found.setdefault(file.stem, file) != file:
                raise EdgeError(f"{file.stem} could be {found[file.stem]} or {file}; move one of them away")
        if found:
            # One that is missing keeps its place, to be reported like any video that cannot be read.
            missing = next(iter(found.values()))
            return [
                Example(
                    found.get(key, missing.parent / f"{key}{missing.suffix}"), answers=tuple(texts), id=key
                )
                for key, texts in captions.items()
            ]
    raise EdgeError(f"none of the videos, such as {next(iter(captions))}, is in {folder} or below it")
