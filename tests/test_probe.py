"""A backend that computes wrongly is caught before it answers."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import edge
from edge.export.probe import Examples, probe_stage
from edge.models.base import Stage
from edge.runtime.backends.device_memory import Copier
from edge.runtime.backends.probe import Probe, read_probes, relative_error
from edge.runtime.bundle import Bundle
from tests.conftest import COLOURS

COLOUR = "What colour is it?"


def on_gpu(bundle, **options):
    return edge.load(bundle, backend="tensorrt", feed="host", batch_size=8, **options)


def test_a_corrupt_weight_is_caught_on_a_cpu(bundle_copy):
    from tests.simulated_tensorrt import with_a_corrupt_weight

    graph, manifest = bundle_copy / "cpu/answer.onnx", json.loads((bundle_copy / "manifest.json").read_text())
    graph.write_bytes(data := with_a_corrupt_weight(graph))
    manifest["files"]["cpu/answer.onnx"] = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    (bundle_copy / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(edge.EdgeError, match="answer fails the bundle's probe: its output is off by"):
        edge.load(bundle_copy, backend="cpu")


@pytest.mark.parametrize("stored", [False, True], ids=["new", "format 1"])
def test_auto_moves_on_from_a_wrong_second_profile(bundle, tmp_path, stored, photos, driver, caplog):
    if stored:
        shutil.unpack_archive(Path(__file__).parent / "stored/format-1.tar.xz", tmp_path, filter="data")
        bundle = tmp_path / "bundle"
    driver.tensorrt.wrong = lambda file, profile, rows: (file, profile) == ("encode.onnx", 1)
    with pytest.raises(edge.EdgeError, match=r"tensorrt backend cannot run: stage encode .* batch of 2"):
        on_gpu(bundle)
    with edge.load(bundle, batch_size=4) as vqa:
        assert vqa.backend.name == "cpu"
        assert [answer.text for answer in vqa.answer(photos[:4], COLOUR)] == [*COLOURS]
    assert "not using the tensorrt backend: stage encode fails the bundle's probe" in caplog.text
    assert not driver.live


def test_auto_moves_on_from_an_engine_that_gives_nan(bundle, driver, monkeypatch, caplog):
    from tests import simulated_tensorrt

    monkeypatch.setattr(simulated_tensorrt, "_execute", lambda *_: None)  # The outputs stay poisoned.
    with edge.load(bundle, batch_size=2) as vqa:
        assert vqa.backend.name == "cpu" and "its output is not finite" in caplog.text


def test_a_size_that_is_first_met_later_is_checked_too(bundle, photos, driver):
    driver.tensorrt.wrong = lambda file, profile, rows: (file, rows) == ("encode.onnx", 8)
    with on_gpu(bundle, kernels=False) as vqa:
        with pytest.raises(edge.EdgeError, match=r"encode fails the bundle's probe: .* batch of 8"):
            vqa.answer(photos[:7], COLOUR)
        assert [answer.text for answer in vqa.answer(photos[:4], COLOUR)] == [*COLOURS]
    assert not driver.live


def test_a_wrong_piece_loses_even_if_it_is_faster(bundle, photos, driver, monkeypatch, caplog):
    monkeypatch.setattr("edge.runtime.backends.graphs.time_graphs", lambda gpu, forms: [2.0, 1.0])
    driver.tensorrt.wrong = lambda file, profile, rows: (file, rows) == ("answer.1.onnx", 4)
    with on_gpu(bundle) as vqa:
        assert [answer.text for answer in vqa.answer(photos[:4], COLOUR)] == [*COLOURS]
    assert "not using the C++ kernels: stage answer fails" in caplog.text


@pytest.mark.parametrize("lost", ["state", "cache"])
def test_steps_that_are_carried_wrongly_are_caught(caption_bundle, driver, monkeypatch, lost):
    copy = Copier.copy

    def lossy(copier, targets, to, sources, of):
        if len(to) != {"state": 0, "cache": 3}[lost]:
            copy(copier, targets, to, sources, of)

    monkeypatch.setattr(Copier, "copy", lossy)
    with pytest.raises(edge.EdgeError, match=r"step fails .* step 2 is off by"):
        on_gpu(caption_bundle, kernels=False)


def test_rows_that_change_places_are_caught(bundle):
    for name, probe in read_probes(Bundle(bundle), "gpu").items():
        stage = Bundle(bundle).variant("gpu").stages[name]
        assert probe.rows == 2 and probe.fault(probe.outputs, stage.tolerance) is None
        assert probe.fault({key: value[::-1] for key, value in probe.outputs.items()}, stage.tolerance)


@given(rows=st.integers(1, 200), data=st.data())
def test_one_wrong_row_is_not_lost_in_a_batch(rows, data):
    expected = np.random.default_rng(0).normal(size=(rows, 400))
    found = expected.copy()
    found[data.draw(st.integers(0, rows - 1))] += 0.5
    assert relative_error({"x": found}, {"x": expected}) == pytest.approx(0.5, rel=0.1)


def test_integers_must_be_equal_unless_the_scores_nearly_tie():
    class Choose(torch.nn.Module):
        def forward(self, scores):
            return scores.softmax(1).topk(1).indices.int()

    scores = torch.randn(2, 50, generator=torch.Generator().manual_seed(0))
    scores[:, 7], scores[:, 8] = 6.0, torch.tensor([4.0, 5.9])
    stage = Stage(Choose(), lambda rows: {"scores": scores[:rows]}, ("token",))
    probe = probe_stage(stage, Examples(stage, stage, {}), stage, torch.float16, None)
    assert probe.decided.tolist() == [True, False]
    assert probe.fault({"token": np.array([[7], [8]])}, probe.tolerance) is None
    assert probe.fault({"token": np.array([[8], [7]])}, probe.tolerance) == "its output token is wrong"
    assert probe_stage(stage, Examples(stage, stage, {}), stage, torch.float32, None).decided.all()


def test_an_index_must_be_the_best_of_its_own_logits():
    outputs = {"index": np.array([0]), "logits": np.array([[3.0, 2.95, 0.0]])}
    probe = Probe({}, outputs, decided=np.array([False]))
    assert probe.fault({"index": np.array([1]), "logits": np.array([[2.95, 3.0, 0.0]])}, 0.08) is None
    for index in (1, 2, -1, 3):
        assert "does not match" in probe.fault(outputs | {"index": np.array([index])}, 0.08)
    assert replace(probe, decided=np.array([True])).fault(outputs, 0.08) is None
