"""Questions about images, from ROWS files or VQA v2's JSON."""

import json
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from edge.datasets.files import images_in
from edge.datasets.rows import SUFFIXES, read_rows
from edge.runtime.errors import EdgeError, one_line

log = logging.getLogger(__name__)

STOCK_QUESTIONS = (
    "What is this?",
    "What color is it?",
    "How many people are there?",
    "Is there a person in the picture?",
    "What is on the table?",
    "Where is this?",
    "Is it daytime?",
    "What is in the background?",
    "What animal is this?",
    "What is on the left?",
    "Is this indoors?",
    "What is it made of?",
)
"""Asked of images that come with no question."""

_SPLITS = {"train": ("train",), "test": ("val", "test")}


@dataclass(frozen=True, slots=True)
class Example:
    image: Path | None
    question: str
    answers: tuple[str, ...] = ()
    answer_type: str = ""
    id: str = ""


def read_examples(
    path: Path, split: str, required: tuple[str, ...] = ("image", "question", "answer")
) -> list[Example]:
    """`path` is a data file, or a folder in which the file for `split`, train or test, is looked for."""
    file = _data_file(path, split) if path.is_dir() else path
    examples = _vqa_json(file, required) if _is_vqa_json(file) else _rows(file, required)
    if not examples:
        raise EdgeError(f"{file} has no rows")
    return examples


def read_unlabelled(path: Path) -> list[Example]:
    """A folder of images, or a data file that may also give questions and answers."""
    if path.is_dir():
        return [Example(Path(image), "") for image in images_in(path)]
    return read_examples(path, "train", required=("image",))


def by_image(examples: Iterable[Example]) -> dict[Path, list[Example]]:
    groups: dict[Path, list[Example]] = {}
    for example in examples:
        if example.image:
            groups.setdefault(example.image, []).append(example)
    return groups


def _is_vqa_json(file: Path) -> bool:
    return file.name.endswith(("_questions.json", "_annotations.json"))


def _data_file(folder: Path, split: str) -> Path:
    files = sorted(
        file
        for file in folder.iterdir()
        if not file.name.startswith(".")
        and (file.suffix.lower() in SUFFIXES or file.name.endswith("_questions.json"))
    )
    named = ([f for f in files if re.search(rf"(?<![a-z]){word}", f.name.lower())] for word in _SPLITS[split])
    candidates = next(filter(None, named), files)
    if len(candidates) != 1:
        found = ", ".join(file.name for file in candidates) or "no ROWS file and no VQA questions file"
        raise EdgeError(f"{folder} holds {found}; name the file to use")
    log.info("reading %s", candidates[0])
    return candidates[0]


def _rows(file: Path, required: tuple[str, ...]) -> list[Example]:
    examples = []
    for row in read_rows(file):
        # An empty image cell is a mistake even where images are optional: a whole file goes without them.
        for column in {*required, *({"image"} & row.cells.keys())}:
            if not row.texts(column):
                raise row.fault(f"there is no {column}")
        kind, number = row.text("answer_type"), row.text("question_id")
        examples.append(Example(row.path("image"), row.text("question"), row.texts("answer"), kind, number))
    return examples


def _vqa_json(file: Path, required: tuple[str, ...]) -> list[Example]:
    """The layout of visualqa.org's downloads: both JSON files beside the folder of photos."""
    stem = file.name.rpartition("_")[0]
    notes_file = file.with_name(f"{stem.replace('OpenEnded_', '')}_annotations.json")
    questions_file = file
    if file == notes_file:
        questions_file = file.with_name(f"{stem.replace('mscoco', 'OpenEnded_mscoco')}_questions.json")
    try:
        document = json.loads(questions_file.read_bytes())
        notes = {}
        if "answer" in required or notes_file.exists():
            notes = {note["question_id"]: note for note in json.loads(notes_file.read_bytes())["annotations"]}
        subset = document["data_subtype"].replace("-dev", "")
        examples = []
        for entry in document["questions"]:
            image = file.parent / subset / f"COCO_{subset}_{entry['image_id']:012d}.jpg"
            note = notes[entry["question_id"]] if notes else {"answers": []}
            answers = tuple(answer["answer"] for answer in note["answers"])
            examples.append(
                Example(
                    image, entry["question"], answers, note.get("answer_type", ""), str(entry["question_id"])
                )
            )
        return examples
    except OSError as error:
        raise EdgeError(f"cannot read {error.filename}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise EdgeError(f"{file} is not in VQA's format: {type(error).__name__} {one_line(error)}") from error
