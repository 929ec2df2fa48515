"""`edge train --teacher`."""

import json
import shutil
from collections import Counter

import pytest

import edge
from edge import EdgeError
from edge.datasets.examples import Example
from edge.models.checkpoint import load_checkpoint
from edge.runtime.media import Clips, Images
from edge.training import cache
from edge.training.question_sampler import QuestionSampler
from edge.training.teacher import Teacher, read_question_list
from tests.conftest import CAPTIONS, COLOURS, TINY

ASKED = ["What colour is it?", "Is it red?"]


@pytest.fixture
def questions(tmp_path):
    (path := tmp_path / "questions.txt").write_text("\r\n\r\n".join(ASKED), encoding="utf-8-sig")
    return path


def labels(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_student_learns_from_photos_that_have_no_labels(cli, bundle, backbone, data, questions, tmp_path):
    command = ["train", "--model", "vqa_relation", "--data", data / "train", "--set", f"backbone={backbone}"]
    command += [*TINY, "--epochs", 25, "--batch-size", 32, "--learning-rate", 0.01, "--max-drop", 10]
    assert cli(*command, "--teacher", bundle, "--questions", questions, "--out", tmp_path / "out").status == 0
    record = load_checkpoint(tmp_path / "out").training
    assert record["model_labelled_by"] == "vqa_relation" and record["held_out"]["accuracy"] > 90


def test_labelling_goes_on_from_where_it_stopped(bundle, photos, questions, tmp_path, monkeypatch, caplog):
    folder = shutil.copytree(photos[0].parent, tmp_path / "photos")
    (folder / "165.jpg").write_bytes(b"cut")
    real, written = cache.write_file, []

    def stop_at_the_tenth(*arguments):
        written.append(arguments)
        if len(written) == 10:
            raise KeyboardInterrupt
        real(*arguments)

    monkeypatch.setattr(cache, "write_file", stop_at_the_tenth)
    with pytest.raises(KeyboardInterrupt):
        Teacher(bundle, questions).label("vqa", Images(96), [folder])
    rows = labels(Teacher(bundle, questions).label("vqa", Images(96), [folder]))
    assert len(written) == 41 and "165.jpg" in caplog.text
    assert Counter(row["image"] for row in rows) == {
        str(p): 2 for p in folder.iterdir() if p.name != "165.jpg"
    }
    assert [row["answer"] for row in rows[:8:2]] == [*COLOURS]
    shutil.copy(photos[1], folder / "160.jpg")
    assert labels(Teacher(bundle, questions).label("vqa", Images(96), [folder]))[0]["answer"] == "green"


def test_a_photos_own_questions_are_kept(bundle, data, questions):
    with pytest.raises(EdgeError, match="--questions would not be asked"):
        Teacher(bundle, questions).label("vqa", Images(96), [data / "test.csv"])
    rows = labels(Teacher(bundle).label("vqa", Images(96), [data / "test.csv"]))
    assert [row["question"] for row in rows] == ASKED * 40


def test_a_captioner_labels_clips(caption_bundle, clips):
    from edge.datasets.captions import read_captions

    file = Teacher(caption_bundle).label("caption", Clips(96, 2), [clips / "test"])
    assert [e.answers for e in read_captions(file, "train", Clips(96, 2))[:4]] == [
        (text,) for text in CAPTIONS.values()
    ]


def test_a_teacher_that_cannot_help_is_refused(bundle, caption_bundle, data, questions, tmp_path):
    (tmp_path / "empty").mkdir()
    for teacher, task, folder, cause in [
        (Teacher(caption_bundle, questions), "vqa", data / "test", "cannot answer questions about images"),
        (Teacher(bundle), "vqa", data / "test", "needs something to ask"),
        (Teacher(bundle), "classify", data / "test", "answer questions or write captions"),
        (Teacher(bundle, questions), "vqa", tmp_path / "empty", "there are no images"),
    ]:
        with pytest.raises(edge.EdgeError, match=cause):
            teacher.label(task, Images(96), [folder])


def test_a_list_of_questions_may_be_a_table(tmp_path, questions):
    (tmp_path / "list.csv").write_text("Question;Answer\nWhat colour is it?;red\nIs it red?;\n")
    for path in (questions, tmp_path / "list.csv"):
        assert [example.question for example in read_question_list(path)] == ASKED


def test_a_long_list_gives_each_photo_the_questions_that_suit_it():
    things = [f"thing{a}{b}" for a in "abcde" for b in "abcdefghij"]
    listed = [Example(None, f"Is the {thing} number {n}?") for thing in things for n in range(40)]
    curiosity = QuestionSampler(listed, 26)
    chosen = curiosity.follow_up(["thingab", "two thingcds", "nothing known"], "photo.jpg")
    assert len({*chosen, *curiosity.first}) == 26
    assert [*map(curiosity.suited, ["no", "no bird", "0", "10", "note"])] == [True, False, False, True, True]
    assert QuestionSampler(listed[:9], 26).suited("0")
    assert 11 < sum("thingab" in text or "thingcd" in text for text in chosen) < 20
    assert chosen == curiosity.follow_up(["thingab", "two thingcds", "nothing known"], "photo.jpg")
