"""Questions about images, from ROWS files or VQA v2's JSON."""

import json
from pathlib import Path

from edge.datasets.examples import Example, data_file, parsing, row_examples
from edge.datasets.regions import is_table, with_region_files
from edge.runtime.errors import EdgeError
from edge.runtime.media import Media, RegionFeatures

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


def read_questions(
    path: Path,
    split: str,
    required: tuple[str, ...] = ("image", "question", "answer"),
    media: Media | None = None,
) -> list[Example]:
    """`path` is a data file, or a folder in which the file for `split` is looked for."""
    file = data_file(path, split, lambda file: file.name.endswith("_questions.json"), is_table)
    if not file.name.endswith(("_questions.json", "_annotations.json")):
        examples = row_examples(file, "image", "answer", required)
    elif not (examples := _vqa_json(file, required)):
        raise EdgeError(f"{file} has no questions")
    return with_region_files(examples, file.parent) if isinstance(media, RegionFeatures) else examples


def _vqa_json(file: Path, required: tuple[str, ...]) -> list[Example]:
    """The layout of visualqa.org's downloads: both JSON files beside the folder of photos."""
    stem = file.name.rpartition("_")[0]
    notes_file = file.with_name(f"{stem.replace('OpenEnded_', '')}_annotations.json")
    questions_file = file
    if file == notes_file:
        questions_file = file.with_name(f"{stem.replace('mscoco', 'OpenEnded_mscoco')}_questions.json")
    with parsing(file, "in VQA's format"):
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
