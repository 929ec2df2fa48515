"""`edge train`."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from edge.datasets.examples import Example
from edge.models.checkpoint import load_checkpoint
from edge.training import loop
from edge.training.features import Features
from edge.training.photo_retrieval import borrow_photos


def test_it_learns_and_calibrates(checkpoint):
    saved = load_checkpoint(checkpoint)
    assert saved.training["held_out"]["accuracy"] > 95
    assert all(precision.check.holds(1.0) for precision in saved.quant_config.targets.values())


@pytest.fixture
def small(data, tmp_path, train_command):
    """A command that trains briefly on 12 photos, which are too few to calibrate on."""
    lines = (data / "train.csv").read_text().splitlines()[:25]
    shutil.copytree(data / "train", tmp_path / "train")
    (tmp_path / "train.csv").write_text("\n".join(lines))
    return [*(tmp_path / "train.csv" if part == data else part for part in train_command), "--epochs", 4]


def test_a_stopped_run_resumes_to_the_same_weights_without_encoding_again(cli, small, tmp_path, monkeypatch):
    assert cli(*small, "--out", tmp_path / "unbroken").status == 0
    save = loop._save

    def save_then_stop(path, epochs, *state):
        save(path, epochs, *state)
        if epochs == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "_save", save_then_stop)
    assert cli(*small, "--out", tmp_path / "resumed").status != 0
    result = cli(*small, "--out", tmp_path / "resumed")
    assert "resuming after epoch 2" in result.err and "encoding 0 images" in result.err
    unbroken, resumed = (
        (tmp_path / name / "weights.safetensors").read_bytes() for name in ("unbroken", "resumed")
    )
    assert unbroken == resumed and not list(tmp_path.glob("*.resume"))


def test_a_damaged_image_is_named_and_a_changed_one_is_encoded_again(cli, small, tmp_path):
    assert cli(*small, "--out", tmp_path / "out").status == 0
    (tmp_path / "train/3.jpg").write_bytes(b"junk")
    result = cli(*small, "--out", tmp_path / "out")
    assert result.status == 0 and "3.jpg: not an image" in result.err and "encoding 12 images" in result.err
    assert "export will need --calib" in result.err and load_checkpoint(tmp_path / "out").quant_config is None


def test_questions_without_photos_teach_words_and_answers(cli, small, tmp_path):
    (tmp_path / "more.csv").write_text("question,answer\n" + "Which season?,winter\n" * 30)
    assert cli(*small, "--data", tmp_path / "more.csv", "--out", tmp_path / "out").status == 0
    vocabulary = load_checkpoint(tmp_path / "out").model.vocabulary
    assert "winter" in vocabulary.labels and vocabulary.tokenizer.token_to_id("season")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("image,question,answer\ntrain/0.jpg,What?,red\ntrain/4.jpg,What?,red", "two different answers"),
        ("image,question,answer\ngone.jpg,What?,red\nlost.jpg,What?,blue", "none of the images can be read"),
        ("question,answer\nWhat?,red\nWhich?,blue", "image column"),
    ],
)
def test_data_that_cannot_teach_is_refused(cli, small, tmp_path, rows, cause):
    (tmp_path / "train.csv").write_text(rows)
    result = cli(*small, "--out", tmp_path / "out")
    assert result.status == 2 and cause in result.err


def test_it_will_not_write_over_other_files(cli, small, tmp_path):
    result = cli(*small, "--out", tmp_path / "train")
    assert result.status == 2 and "not a checkpoint" in result.err


def test_a_question_borrows_photos_that_look_like_its_answer():
    kinds = ["zebra", "pizza", "train"]
    random = np.random.default_rng(0)
    values = (np.eye(3, 16)[np.arange(150) % 3, None] + random.normal(0, 0.3, (150, 4, 16))).astype(
        np.float16
    )
    features = Features(values, {Path(str(row)): row for row in range(150)}, "")
    # Only the first few photos say what they show.
    pictured = [
        Example(Path(str(r)), f"Is the {kinds[r % 3] if r < 15 else 'sky'} big?", ("no",)) for r in range(150)
    ]
    orphans = [Example(None, "What is the food?", (answer,)) for answer in ("pizza", "zebras", "yes", "soup")]
    pizza, zebra, yes, soup = borrow_photos(orphans, pictured, features)
    assert (pizza % 3 == 1).all() and (zebra % 3 == 0).all()
    assert len((yes % 3).unique()) == len((soup % 3).unique()) == 3
