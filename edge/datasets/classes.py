"""Labelled images: a folder for each class, a ROWS file, or the layouts of ImageNet and Omniglot."""

import logging
import re
from pathlib import Path

from edge.datasets.archives import unpacked
from edge.datasets.examples import Example, data_file, row_examples
from edge.datasets.files import files_in
from edge.datasets.rows import SUFFIXES, read_lines
from edge.runtime.errors import EdgeError
from edge.runtime.media import Images

log = logging.getLogger(__name__)

_TRAIN = ("train", "images_background")
_VAL = ("val", "valid", "validation")
_TEST = ("test", "images_evaluation")
_SPLITS = {"train": _TRAIN, "val": _VAL + _TEST, "test": _TEST + _VAL}
_IMAGENET_MAP = "val_map.txt"


def read_classes(path: Path, split: str, required: tuple[str, ...] = ("image", "label")) -> list[Example]:
    """An example's one answer is its label. A zip file counts as the folder that it holds."""
    if path.suffix.lower() == ".zip" and path.is_file():
        inside = _entries(folder := unpacked(path))
        return read_classes(
            inside[0] if len(inside) == 1 and _holds_only_folders(inside[0]) else folder, split
        )
    if path.name == _IMAGENET_MAP or (path / _IMAGENET_MAP).is_file():
        return _imagenet(path if path.is_dir() else path.parent)
    entries = _entries(path)
    if not path.is_dir() or any(e.suffix.lower() in set(SUFFIXES) - {".txt"} for e in entries):
        return row_examples(data_file(path, split), "image", "label", required)
    parts = {e.stem.lower(): e for e in entries if e.suffix.lower() == ".zip"}
    parts |= {e.name.lower(): e for e in entries if _holds_only_folders(e)}
    for name in _SPLITS[split]:
        if name in parts:
            log.info("reading %s", parts[name])
            return read_classes(parts[name], split)
    folders = [entry for entry in entries if entry.is_dir()]
    if parts.keys() & {*_TRAIN, *_VAL, *_TEST}:
        raise EdgeError(f"{path} has no {_SPLITS[split][0]} folder; name the folder to use")
    if not folders:
        raise EdgeError(f"{path} has no folders; give a folder of images for each class, or a ROWS file")
    if loose := [entry for entry in entries if _is_image(entry)]:
        log.warning("ignoring %d images that are in no class's folder, such as %s", len(loose), loose[0])
    return [example for folder in folders for example in _folder_examples(folder)]


def _folder_examples(folder: Path) -> list[Example]:
    """One class or, if it is one of Omniglot's alphabets, a class for each character."""
    images = [Path(file) for file in files_in(folder, Images.suffixes)]
    if not images:
        raise EdgeError(f"the class {folder.name} has no images; add some to {folder}, or remove it")
    alphabet = all(re.fullmatch(r"character\d\d", image.parent.name) for image in images)
    labels = (f"{folder.name}/{image.parent.name}" if alphabet else folder.name for image in images)
    return [Example(image, answers=(_valid(label),)) for image, label in zip(images, labels, strict=True)]


def _imagenet(folder: Path) -> list[Example]:
    """MLPerf's layout: each line of the map has the name of a file in `val/`, and its class's index."""
    lines = [line.split() for line in read_lines(folder / _IMAGENET_MAP) if line.strip()]
    if not lines or any(len(cells) != 2 for cells in lines):
        raise EdgeError(f"each line of {folder / _IMAGENET_MAP} must be a file's name and a class")
    return [Example(folder / "val" / name, answers=(label,)) for name, label in lines]


def _entries(folder: Path) -> list[Path]:
    return sorted(e for e in folder.glob("*") if not e.name.startswith((".", "__MACOSX")))


def _is_image(entry: Path) -> bool:
    return entry.suffix.lower() in Images.suffixes.split() and not entry.name.startswith(".")


def _holds_only_folders(entry: Path) -> bool:
    """This tells a split named `train` from a class of trains."""
    inside = _entries(entry)
    return any(part.is_dir() for part in inside) and not any(map(_is_image, inside))


def _valid(name: str) -> str:
    return name.encode(errors="replace").decode()
