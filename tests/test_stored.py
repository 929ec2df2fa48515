"""Bundles and checkpoints that released versions wrote. Each archive holds a small model of colours."""

import shutil
from pathlib import Path

import pytest

import edge
from edge.models.checkpoint import bundled_checkpoint, load_checkpoint
from edge.runtime.bundle import Bundle
from tests.conftest import COLOURS, export


@pytest.fixture(params=sorted((Path(__file__).parent / "stored").iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path, filter="data")
    return tmp_path


def answers(bundle, photos, backend):
    with edge.load(bundle, backend=backend, feed="host") as vqa:
        return [answer.text for answer in vqa.answer(photos[:4], "What colour is it?")]


def test_a_stored_bundle_runs(stored, photos, driver):
    assert (
        answers(stored / "bundle", photos, "cpu")
        == answers(stored / "bundle", photos, "tensorrt")
        == [*COLOURS]
    )
    assert bundled_checkpoint(Bundle(stored / "bundle")).quant_config


def test_a_stored_checkpoint_exports_with_its_calibration(stored, photos):
    assert load_checkpoint(stored / "checkpoint").training["held_out"]["accuracy"] > 95
    assert answers(
        export(stored / "checkpoint", stored / "new", "--int8", "--target", "cpu"), photos, "cpu"
    ) == [*COLOURS]
