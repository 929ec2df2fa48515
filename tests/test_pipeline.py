"""The Python interface."""

import itertools

import numpy as np
import pytest
from PIL import Image

import edge
from edge.runtime import read_image
from tests.conftest import COLOURS

COLOUR = "What colour is it?"


@pytest.fixture(scope="module")
def vqa(bundle):
    with edge.load(bundle, backend="cpu", batch_size=4) as pipeline:
        yield pipeline


class Tensor:
    """An array that speaks only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_every_kind_of_image_gives_the_same_answer(vqa, photos):
    path, pixels = photos[2], read_image(photos[2])
    with Image.open(path) as opened:
        sources = [path, str(path), path.read_bytes(), opened, pixels, Tensor(pixels)]
        (answer,) = {vqa.answer(source, COLOUR) for source in sources}
    assert answer.text == "blue" and 0.5 < answer.score <= 1


def test_an_array_with_a_batch_axis_is_several_images(vqa, photos):
    stack = np.stack([read_image(photo) for photo in photos[:4]])
    assert [answer.text for answer in vqa.answer(stack, COLOUR)] == [*COLOURS]


def test_an_endless_stream_is_read_two_batches_ahead(vqa, photos):
    read = []
    answers = vqa.answer((read.append(photo) or photo for photo in itertools.cycle(photos)), COLOUR)
    assert not read
    assert next(answers).text == "red" and len(read) == 8


def test_a_camera_may_reuse_its_frame(vqa, photos):
    def camera(frame):
        for photo in photos[:12]:
            frame[:] = read_image(photo)
            yield frame

    assert [answer.text for answer in vqa.answer(camera(read_image(photos[0])), COLOUR)] == [*COLOURS] * 3


def test_a_source_that_breaks_loses_no_earlier_result(vqa, photos):
    def source():
        yield from photos[:6]
        raise ConnectionError

    found = []
    with pytest.raises(ConnectionError):
        found.extend(vqa.answer(source(), COLOUR))
    assert len(found) == 6


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        ("", "no words"),
        (" ?! ", "no words"),
        ("a " * 3000, "over the limit"),
        (None, "text"),
        ("a\udc80", "Unicode"),
    ],
    ids=range(5),
)
def test_a_bad_question_is_refused(vqa, photos, question, cause):
    with pytest.raises(edge.InputError, match=cause):
        vqa.answer(photos[0], question)


def test_a_long_question_is_read_to_its_end(vqa, photos):
    preamble = "what colour is it " * 100
    assert vqa.answer(photos[0], preamble + "is it red").score != vqa.answer(photos[0], preamble).score


def test_case_and_punctuation_do_not_matter(vqa, photos):
    assert vqa.answer(photos[0], "  WHAT colour, is it") == vqa.answer(photos[0], COLOUR)


def test_a_missing_file_is_named(vqa):
    with pytest.raises(edge.InputError, match=r"absent\.jpg.*No such file"):
        vqa.answer("absent.jpg", COLOUR)


def test_unequal_lists_are_refused(vqa, photos):
    with pytest.raises(edge.EdgeError, match="differ in number"):
        vqa.answer(photos[:3], [COLOUR] * 2)


def test_a_closed_pipeline_says_so(bundle, photos):
    vqa = edge.load(bundle, backend="cpu")
    vqa.close()
    vqa.close()
    with pytest.raises(edge.EdgeError, match="closed"):
        vqa.answer(photos[0], COLOUR)


@pytest.mark.parametrize(
    "options", [{"backend": "npu"}, {"feed": "disk"}, {"batch_size": 0}, {"batch_size": 10**6}]
)
def test_bad_options_are_refused(bundle, options):
    with pytest.raises(edge.EdgeError, match=str(*options.values())):
        edge.load(bundle, **options)
