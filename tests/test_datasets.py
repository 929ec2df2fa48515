"""ROWS files, VQA's JSON, folders and the accuracy measure."""

import csv
import json
import os
import random
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edge import EdgeError
from edge.cli.requests import _named
from edge.datasets.examples import Example
from edge.datasets.files import files_in, inputs_in
from edge.datasets.questions import read_questions
from edge.metrics.vqa import accuracy, normalize, score
from edge.runtime.media import Clips, Images, PhotosOrClips
from tests.conftest import needs_torch
from tests.test_images import encoded
from tests.videos import numbered, write_video

CLEAN = 'image,question,answer\nphotos/a.jpg,"Café, or not?",yes\nb.jpg,How many?,2\n'
LINES = (
    '{"image": "photos/a.jpg", "question": "Café, or not?", "answer": ["yes"]}\n\n'
    '{"Image": "b.jpg", "Question": "How many?", "Answer": 2.0}'
)


def read(tmp_path, text, name="rows.csv"):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return read_questions(tmp_path / name, "test")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), "rows.csv"),
        (CLEAN.replace("\n", "\r"), "rows.CSV"),
        ("sep=;\nimage;question;answer\nphotos/a.jpg;Café, or not?;yes\nb.jpg;How many?;2", "rows.csv"),
        ("image\tquestion\tanswer\nphotos\\a.jpg\tCafé, or not?\tyes\nb.jpg\tHow many?\t2\n", "rows.tsv"),
        (CLEAN.replace("image,question,answer", " Image , QUESTION ,Answer,,"), "rows.csv"),
        ("My questions,,\n\n" + CLEAN.replace("\nb", "\n\n,,\nb") + ",,\n", "rows.csv"),
        ("Each photo, question, and its answer\nImage\n" + CLEAN, "rows.csv"),
        (CLEAN.replace("image,question,answer", "image, question, answer, notes"), "rows.txt"),
        ("\ufeff" + LINES, "rows.jsonl"),
    ],
)
def test_files_as_people_save_them_read_as_a_clean_one(tmp_path, text, name):
    expected = [
        Example(tmp_path / "photos/a.jpg", "Café, or not?", ("yes",)),
        Example(tmp_path / "b.jpg", "How many?", ("2",)),
    ]
    assert read(tmp_path, text, name) == read(tmp_path, CLEAN) == expected


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        (CLEAN.encode("utf-16"), "rows.csv", "not UTF-8"),
        (CLEAN.encode("cp1252"), "rows.csv", "not UTF-8"),
        (CLEAN.replace('"', ""), "rows.csv", "line 2: 4 cells under 3 columns"),
        (CLEAN.replace('?"', "?"), "rows.csv", "line 2.*quotation marks"),
        (CLEAN.replace(",2", ","), "rows.csv", "line 3: there is no answer"),
        (CLEAN.replace("answer", "question"), "rows.csv", "two question columns"),
        (CLEAN.partition("\n")[2], "rows.csv", "no header"),
        ("image,question,answer\n", "rows.csv", "no rows"),
        (b"PK\3\4\x14\0\xff", "rows.XLSX", "is a spreadsheet; save it as CSV"),
        (LINES[:-5], "rows.jsonl", "line 3"),
    ],
)
def test_an_ambiguous_file_names_its_cause(tmp_path, text, name, cause):
    with pytest.raises(EdgeError, match=cause):
        read(tmp_path, text, name)


CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1).filter(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_whatever_csv_writes_is_read_back(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.mktemp("rows") / "rows.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [("image", "question", "answer"), *(("a.jpg", *r) for r in rows)]
        )
    assert [(e.question, *e.answers) for e in read_questions(path, "test")] == [
        (q.strip(), a.strip()) for q, a in rows
    ]


def test_vqa_json_is_read_for_the_right_split(tmp_path):
    for subset in ("train2014", "val2014"):
        questions = {
            "data_subtype": subset,
            "questions": [{"image_id": 25, "question": subset, "question_id": 7}],
        }
        notes = {
            "annotations": [{"question_id": 7, "answer_type": "other", "answers": [{"answer": "tree"}] * 10}]
        }
        (tmp_path / f"v2_OpenEnded_mscoco_{subset}_questions.json").write_text(json.dumps(questions))
        (tmp_path / f"v2_mscoco_{subset}_annotations.json").write_text(json.dumps(notes))
    expected = [
        Example(tmp_path / "val2014/COCO_val2014_000000000025.jpg", "val2014", ("tree",) * 10, "other", "7")
    ]
    assert (
        read_questions(tmp_path, "test")
        == read_questions(tmp_path / "v2_mscoco_val2014_annotations.json", "test")
        == expected
    )
    assert read_questions(tmp_path, "train")[0].question == "train2014"


def test_a_folder_lists_its_images_in_order(tmp_path):
    for name in ("b.JPG", "a.png", "notes.txt", "._a.png", "c/d.webp", ".git/e.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    assert list(files_in(tmp_path, Images.suffixes)) == [
        str(tmp_path / name) for name in ("a.png", "b.JPG", "c/d.webp")
    ]


def test_inputs_are_found_by_their_contents_and_the_rest_are_counted(tmp_path, caplog):
    clip = write_video(tmp_path / "a.mp4", [numbered(0), numbered(1)]).read_bytes()
    first, second = map(Image.fromarray, (numbered(0), numbered(1)))
    files = {
        "b.lrv": clip,
        "c": clip,
        "d.webp": encoded(first, "WEBP", save_all=True, append_images=[second]),
        "e.dat": encoded(first, "JPEG") + encoded(second, "JPEG"),
        "photo": encoded(first, "JPEG"),
        "notes.txt": b"some text\n" * 99,
        "noise.bin": random.Random(0).randbytes(9000),
    }
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    os.mkfifo(tmp_path / "pipe")
    for media, names, others in (
        (Clips(8, 1), "a.mp4 b.lrv c d.webp e.dat", 4),
        (Images(8), "d.webp e.dat photo", 6),
        (PhotosOrClips(8, 1), "a.mp4 b.lrv c d.webp e.dat photo", 3),
    ):
        assert [Path(found.path).name for found in inputs_in(tmp_path, media)] == names.split()
        assert caplog.messages[-1].startswith(f"left out {others} of the files in {tmp_path}")


def test_a_subfolder_that_cannot_be_listed_fails_alone(tmp_path):
    for name in ("a.jpg", "b/lost.jpg", "c/d.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    requests = _named(str(tmp_path), [""], Images(8))
    assert next(requests).source == str(tmp_path / "a.jpg")
    shutil.rmtree(tmp_path / "b")  # Permissions would not stop a test that runs as root.
    failed, last = requests
    assert failed.name == str(tmp_path / "b") and "cannot list the folder" in str(failed.source)
    assert last.source == str(tmp_path / "c/d.jpg")


@needs_torch
@pytest.mark.parametrize("heading", ["", "Question\n"])
def test_a_plain_list_has_an_entry_on_each_line_whatever_its_commas(tmp_path, heading):
    from edge.training.teacher import read_question_list

    questions = ["Is this a photo, video, or drawing?", "Image, video, or neither?", "Label", "Is it day?"]
    (tmp_path / "a.txt").write_text(heading + "\n".join(questions))
    assert [example.question for example in read_question_list(tmp_path / "a.txt")] == questions


@pytest.mark.parametrize(("matches", "expected"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_the_official_score(matches, expected):
    assert score("cat", ["cat"] * matches + ["dog"] * (10 - matches)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("a", "b"),
    [("The Two dogs.", "2 dogs"), ("1,000", "1000"), ("t-shirt", "t shirt"), ("dont know", "don't know")],
)
def test_spellings_that_count_as_one_answer(a, b):
    assert normalize(a) == normalize(b)


@pytest.mark.parametrize(("a", "b"), [("2.5", "25"), ("dog's", "dogs"), ("10:30", "10 30"), ("a", "the")])
def test_spellings_that_stay_apart(a, b):
    assert normalize(a) != normalize(b)


def test_accuracy_is_given_by_answer_type():
    examples = [Example(None, "", (answer,)) for answer in ("Yes", "no", "three", "cat")]
    assert accuracy(["yes", "yes", "3", None], examples) == {
        "accuracy": 50,
        "by_type": {"number": 100, "other": 0, "yes/no": 50},
        "questions": 4,
    }
