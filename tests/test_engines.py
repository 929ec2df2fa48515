"""Real TensorRT-RTX builds, which need no GPU, and the cache that keeps them."""

import errno
import subprocess
import sys

import numpy as np
import pytest

import edge
from edge.runtime.backends import engines
from edge.runtime.backends.engine_builder import Limits, build_engine, logger, tensorrt
from edge.runtime.backends.engines import EngineCache
from edge.runtime.bundle import Bundle, GraphSpec, TensorSpec
from tests.conftest import HAS_GPU

pytest.importorskip("tensorrt_rtx")
pytestmark = pytest.mark.skipif(HAS_GPU, reason="with a GPU, the backend's tests build and run engines")

SMALL = Limits(1)


def answer(folder):
    return Bundle(folder).variant("gpu").stages["answer"]


@pytest.fixture
def builds(monkeypatch):
    built, build = [], engines.build_engine
    monkeypatch.setattr(engines, "build_engine", lambda *a: built.append(a[1].file) or build(*a))
    return built


@pytest.mark.parametrize("kind", ["bundle", "float_bundle"])
def test_every_stage_builds_and_the_limits_are_kept(request, cli, kind):
    folder = request.getfixturevalue(kind)
    assert cli("build", folder, "--max-batch", 4, "--workspace", 256).status == 0
    assert {path.name.split("-")[0] for path in folder.glob("engines/*.engine")} == {
        "encode",
        "read",
        "answer",
        "answer.0",
        "answer.1",
    }
    assert EngineCache(Bundle(folder), None).limits() == Limits(4, 256)


def test_an_engine_is_built_again_only_when_it_is_cut_or_stale(bundle_copy, builds, monkeypatch):
    cache = EngineCache(Bundle(bundle_copy), None)
    engine = cache.engine(answer(bundle_copy), SMALL)
    assert cache.engine(answer(bundle_copy), SMALL) == engine and len(builds) == 1
    (path,) = bundle_copy.glob("engines/*.engine")
    path.write_bytes(engine[:-100])
    assert cache.engine(answer(bundle_copy), SMALL) == path.read_bytes() != engine[:-100] and len(builds) == 2
    monkeypatch.setattr(tensorrt(), "__version__", "99.0")
    cache.engine(answer(bundle_copy), SMALL)
    cache.engine(answer(bundle_copy), Limits(2))
    assert len(builds) == 4


def test_a_bundle_that_cannot_be_written_uses_the_users_cache(bundle_copy, builds, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_CACHE", str(tmp_path / "cache"))
    (bundle_copy / "engines").touch()  # Unlike permissions, this stops root too.
    for _ in range(2):
        EngineCache(Bundle(bundle_copy), None).engine(answer(bundle_copy), SMALL)
    assert len(builds) == len(list(tmp_path.glob("cache/engines/*/*.engine"))) == 1


def test_two_processes_build_each_engine_once(bundle_copy):
    command = [sys.executable, "-m", "edge", "build", bundle_copy, "--max-batch", "1"]
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    logs = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0] and logs.count("building the") == 5


def chained_products(folder):
    """Its scores take 2 MiB a row, and its weights are in a file of their own."""
    import onnx

    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        attend (float[rows, 724, 8] x) => (float[rows, 724, 8] y) {
            scores = MatMul(x, keys)
            squared = MatMul(scores, scores)
            y = MatMul(squared, x)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((8, 724), np.float32), "keys"))
    onnx.save(model, folder / "attend.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "attend.onnx", GraphSpec("attend.onnx", {"x": TensorSpec("float32", (724, 8))}, {})


def test_a_workspace_that_is_too_small_is_named_as_the_cause(tmp_path):
    graph, spec = chained_products(tmp_path)
    with pytest.raises(edge.EdgeError, match=r"more than 1 MiB for a batch of 1; .* a larger --workspace$"):
        build_engine(graph, spec, Limits(1, 1), portable=True)
    assert build_engine(graph, spec, Limits(1, 64), portable=True)


def test_tensorrts_warnings_are_shown_once(caplog):
    for _ in range(2):
        logger().log(tensorrt().ILogger.WARNING, "this engine is from another model of device")
    assert caplog.messages == ["TensorRT: this engine is from another model of device"]


def test_a_full_disk_does_not_lose_the_engine(bundle_copy, monkeypatch, caplog):
    def refuse(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(engines, "write_file", refuse)
    monkeypatch.setattr(engines, "build_engine", lambda *_: b"an engine")
    assert EngineCache(Bundle(bundle_copy), None).engine(answer(bundle_copy), SMALL) == b"an engine"
    assert "No space left" in caplog.text
