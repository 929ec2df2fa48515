"""Sentences about clips with one word missing: LSMDC's files, ROWS files, or blanks made from captions."""

import random
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from edge.datasets.caption_sets import set_files
from edge.datasets.captions import read_captions
from edge.datasets.examples import Example, data_file, row_examples
from edge.datasets.files import locate
from edge.datasets.rows import NoHeaderError, Row, first_columns, read_lines
from edge.runtime.errors import EdgeError
from edge.runtime.media import Media
from edge.runtime.text import WORD

_LSMDC = re.compile(r'[^\t,;]+([\t,;]"?\d+[.:][\d.:]+"?){4}[\t,;]')
_ARTICLES = {"a", "an", "the"}
_TO_TRAIN_ON = 3
"""Blanks made of each caption. A test gets one."""


def read_blanks(path: Path, split: str, media: Media, labelled: bool = True) -> list[Example]:
    if not set_files(path):
        file = data_file(path, split)
        if any(map(_LSMDC.match, islice(read_lines(file), 5))):
            return _lsmdc(file, media)
        if not _holds_captions(file):
            return row_examples(file, "video", "answer", ("video", *("question", "answer") * labelled))
    count = _TO_TRAIN_ON if split == "train" else 1
    examples = [blank for clip in read_captions(path, split, media) for blank in _blanked(clip, count)]
    if not examples:
        raise EdgeError(f"{path} has no caption of two words or more to make a blank of")
    return examples


def _holds_captions(file: Path) -> bool:
    try:
        columns = first_columns(file)
    except NoHeaderError:
        return True
    return "question" not in columns and bool(columns & {"caption", "videoid"})


def _blanked(clip: Example, count: int) -> Iterator[Example]:
    """The words depend on the clip's id and the caption alone, so every run and model gets the same."""
    for caption in clip.answers:
        words = list(re.finditer(WORD, caption))
        if "_" not in caption and len(words) > 1:
            words = [word for word in words if word[0].lower() not in _ARTICLES]
            for word in random.Random(f"{clip.id} {caption}").sample(words, min(count, len(words))):
                sentence = f"{caption[: word.start()]}_____{caption[word.end() :]}"
                yield replace(clip, question=sentence, answers=(word[0].lower(),))


def _lsmdc(file: Path, media: Media) -> list[Example]:
    """Tab-separated, with no header: the clip, four times, the sentence, it with the blank, the answer."""
    rows = []
    for number, line in enumerate(read_lines(file), 1):
        if line.strip():
            rows.append([cell.strip() for cell in line.rstrip().split("\t")])
            if len(rows[-1]) != 8:
                raise Row(file, number, {}).fault(f"{len(rows[-1])} cells, where LSMDC has 8, between tabs")
    files = locate(dict.fromkeys(row[0] for row in rows), file.parent, media)
    return [Example(files[row[0]], row[6], (row[7],), id=row[0]) for row in rows]
