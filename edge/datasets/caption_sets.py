"""Public caption sets that come in splits: MSR-VTT, Flickr8k, COCO's captions JSON and Karpathy's."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edge.datasets.examples import parsing
from edge.datasets.rows import Row, read_lines
from edge.runtime.errors import EdgeError

Captions = dict[str, list[str]]
"""By the id of an image or a video."""

_FLICKR = "*8k.token.txt"
_LAYOUTS = ("*videodatainfo*.json", "dataset_*.json", "captions_*.json", "annotations/captions_*.json")
_SPLIT_NAMES = {"validate": "val", "restval": "train"}


@dataclass
class CaptionSet:
    folder: Path
    """Its inputs are here or below."""
    splits: dict[str, Captions] = field(default_factory=lambda: defaultdict(dict))
    """`train`, `val` and `test`."""
    names: dict[str, str] = field(default_factory=dict)
    """By id, the files that are not named by it."""

    def add(self, split: str, key: object, texts: list[str]) -> None:
        if texts:
            self.splits[_SPLIT_NAMES.get(split, split)][str(key)] = texts


def set_files(path: Path) -> list[Path]:
    """The files of the set that `path` is a file of, or the folder of. None of them is opened."""
    if not path.is_dir():
        return [path] if path.match(_FLICKR) or path.suffix.lower() == ".json" else []
    for pattern in (_FLICKR, f"*/{_FLICKR}", *_LAYOUTS):
        if files := sorted(file for file in path.glob(pattern) if not file.name.startswith(".")):
            return files
    return []


def find_set(path: Path) -> CaptionSet | None:
    if not (files := set_files(path)):
        return None
    if path.is_dir():
        folder = path
    else:
        nested = path.parent.name.lower() in ("annotations", "flickr8k_text")
        folder = path.resolve().parents[1] if nested else path.parent
    return _flickr(files[0], folder) if files[0].match(_FLICKR) else _json_set(files, folder)


def grouped(pairs: Iterable[tuple[object, str]]) -> Captions:
    captions = defaultdict(list)
    for key, text in pairs:
        if text.strip():
            captions[str(key)].append(text.strip())
    return dict(captions)


def _flickr(file: Path, folder: Path) -> CaptionSet:
    """Without the lists of its splits, the whole file serves for any."""
    captions = grouped(_flickr_lines(file))
    found = CaptionSet(folder)
    for split, word in (("train", "train"), ("val", "dev"), ("test", "test")):
        for listing in file.parent.glob(f"Flickr_8k.{word}Images.txt"):
            for key in (Path(line.strip()).stem for line in read_lines(listing)):
                found.add(split, key, captions.get(key, []))
    found.splits = found.splits or defaultdict(dict, train=captions, test=captions)
    return found


def _flickr_lines(file: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(read_lines(file), 1):
        if found := re.match(r'\s*"?([^#\t]+)#\d+"?[\s,;]+([^\t]*)', line):
            yield Path(found[1]).stem, found[2]
        elif line.strip(" \t\r\n,;"):
            raise Row(file, number, {}).fault("each line must be as `photo.jpg#0`, a tab, and a caption")


def _json_set(files: list[Path], folder: Path) -> CaptionSet:
    found = CaptionSet(folder)
    for file in files:
        with parsing(file, "in the format of MSR-VTT, of COCO's captions or of Karpathy's splits"):
            document = json.loads(file.read_bytes())
            if "annotations" in document:
                own = ["train" if "train" in file.name else "test"]
                _add_coco(found, document, own if len(files) > 1 else ["train", "test"])
            elif "videos" in document:
                captions = grouped((entry["video_id"], entry["caption"]) for entry in document["sentences"])
                for video in document["videos"]:
                    found.add(video["split"], video["video_id"], captions.get(str(video["video_id"]), []))
            elif len(files) > 1:
                raise EdgeError(f"{folder} holds {', '.join(f.name for f in files)}; name the file to use")
            else:
                _add_karpathy(found, document)
    return found


def _add_coco(found: CaptionSet, document: Any, splits: list[str]) -> None:
    captions = grouped((note["image_id"], note["caption"]) for note in document["annotations"])
    found.names |= {str(i["id"]): i["file_name"] for i in document.get("images", []) if "file_name" in i}
    for split in splits:
        found.splits[split] |= captions


def _add_karpathy(found: CaptionSet, document: Any) -> None:
    for image in document["images"]:
        key = str(image.get("cocoid", Path(image["filename"]).stem))
        found.names[key] = str(Path(image.get("filepath", ""), image["filename"]))
        found.add(image["split"], key, [sentence["raw"].strip() for sentence in image["sentences"]])
