"""Labelled images in each layout, the few-shot head, and episodes."""

import shutil
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge import EdgeError
from edge.datasets.classes import read_classes
from edge.datasets.examples import Example
from edge.metrics import fewshot
from edge.metrics.fewshot import Episodes, fit_head, leave_one_out, with_interval
from edge.models.classify_resnet import class_vocabulary
from edge.tasks import TASKS


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def found(path, split="train"):
    return [(example.source.name, *example.answers) for example in read_classes(path, split)]


def test_a_folder_for_each_class_even_if_one_is_trains(tmp_path):
    make(
        tmp_path,
        "car/2021/a.jpg",
        "train/b.PNG",
        "train/Thumbs.db",
        ".git/c.jpg",
        "__MACOSX/car/._a.jpg",
        "notes.txt",
    )
    assert found(tmp_path) == [("a.jpg", "car"), ("b.PNG", "train")]


@pytest.mark.parametrize("zipped", [False, True])
def test_splits_are_folders_or_zip_files(tmp_path, zipped):
    for split in ("train", "val", "test"):
        make(tmp_path, f"{split}/{split}-cat/a.jpg", f"{split}/{split}-dog/b.jpg")
        if zipped:
            shutil.make_archive(tmp_path / split, "zip", tmp_path, split)
            shutil.rmtree(tmp_path / split)
    for split in ("train", "val", "test"):
        assert found(tmp_path, split) == [("a.jpg", f"{split}-cat"), ("b.jpg", f"{split}-dog")]
    assert found(tmp_path / ("test.zip" if zipped else "test"))[0] == ("a.jpg", "test-cat")


def test_public_layouts_and_rows(tmp_path):
    make(
        tmp_path / "omniglot",
        "images_background/Greek/character01/a.png",
        "images_evaluation/Oriya/character02/b.png",
    )
    assert found(tmp_path / "omniglot") == [("a.png", "Greek/character01")]
    assert found(tmp_path / "omniglot", "test") == [("b.png", "Oriya/character02")]
    make(tmp_path / "imagenet", "val/a.jpg").joinpath("val_map.txt").write_text("a.jpg 324\n")
    assert found(tmp_path / "imagenet", "test") == [("a.jpg", "324")]
    make(tmp_path / "rows", "photos/a.jpg").joinpath("all.csv").write_text(
        "\ufeffImage;Label\r\nphotos/a.jpg;cat\r\n"
    )
    assert found(tmp_path / "rows") == [("a.jpg", "cat")]


def test_a_zip_file_that_is_damaged_huge_or_escapes_does_no_harm(tmp_path):
    (tmp_path / "cut.zip").write_bytes(b"PK\x03\x04")
    with pytest.raises(EdgeError, match="cannot unpack"):
        found(tmp_path / "cut.zip")
    with zipfile.ZipFile(tmp_path / "huge.zip", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("a/a.jpg", bytes(70 << 20))
    with pytest.raises(EdgeError, match="would unpack to"):
        found(tmp_path / "huge.zip")
    with zipfile.ZipFile(tmp_path / "out.zip", "w") as file:
        file.writestr("../../a/a.jpg", "")
    (example,) = read_classes(tmp_path / "out.zip", "train")
    assert example.source.resolve().parents[2].name == "archives"


def test_a_class_is_known_by_label_key_or_index():
    words, task = class_vocabulary(["tench", "shark"], ["n01", "n02"]), TASKS["classify"]
    examples = [Example(None, answers=(name,)) for name in ("shark", "n02", "1")]
    assert {e.answers for e in task.in_terms_of(words.tokenizer, words.labels, examples)} == {("shark",)}
    digits = class_vocabulary(["1", "7"])
    with pytest.raises(EdgeError, match="such as '0'"):
        task.in_terms_of(digits.tokenizer, digits.labels, [Example(None, answers=("0",))])


@given(st.integers(0, 99), st.integers(2, 40), st.lists(st.integers(1, 12), min_size=2, max_size=4))
def test_the_head_separates_classes_of_any_size(seed, width, counts):
    random, labels = np.random.default_rng(seed), np.repeat(np.arange(len(counts)), counts)
    centres = 100 + np.eye(len(counts), width + len(counts))
    weight, bias = fit_head(centres[labels] + random.normal(0, 0.02, (len(labels), centres.shape[1])), labels)
    assert (centres @ weight.T + bias).argmax(1).tolist() == list(range(len(counts)))


@given(st.integers(0, 99))
def test_leave_one_out_equals_fitting_without_each_row(seed):
    labels, features = np.arange(12) % 3, np.random.default_rng(seed).normal(size=(12, 5))
    *_, penalty = fewshot._problem(features, labels)
    design, expected = np.c_[features, np.ones(12)], []
    for row in range(12):
        x, y = np.delete(design, row, 0), np.eye(3)[np.delete(labels, row)]
        expected.append(
            (design[row] @ np.linalg.solve(x.T @ x + np.diag([penalty] * 5 + [0]), x.T @ y)).argmax()
        )
    assert leave_one_out(features, labels).tolist() == expected


@given(st.integers(2, 4), st.integers(1, 3))
def test_an_episode_never_asks_about_its_support(ways, shots):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(5), [30, 4, 6, 9, 1]))
    for support, queries in Episodes(5, ways, shots).draw(labels):
        assert not set(support) & set(queries) and set(labels[support]) == set(labels[queries])
        assert sorted(np.unique(labels[support], return_counts=True)[1]) == [shots] * ways
    with pytest.raises(EdgeError, match="need 5 classes"):
        next(Episodes(5, 5, shots).draw(labels))


def test_the_interval_is_that_of_the_mean():
    assert with_interval([80.0, 100.0] * 50) == pytest.approx((90, 1.96 * 10 / 99**0.5))
