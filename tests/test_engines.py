"""Real TensorRT-RTX builds, which need no GPU, and the cache that keeps them."""

import subprocess
import sys

import pytest

from edge.runtime import engines
from edge.runtime.bundle import Bundle
from edge.runtime.engines import EngineCache, Limits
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
    plan = cache.plan(answer(bundle_copy), SMALL)
    assert cache.plan(answer(bundle_copy), SMALL) == plan and len(builds) == 1
    (path,) = bundle_copy.glob("engines/*.engine")
    path.write_bytes(plan[:-100])
    assert cache.plan(answer(bundle_copy), SMALL) == path.read_bytes() != plan[:-100] and len(builds) == 2
    monkeypatch.setattr(engines.tensorrt(), "__version__", "99.0")
    cache.plan(answer(bundle_copy), SMALL)
    cache.plan(answer(bundle_copy), Limits(2))
    assert len(builds) == 4


def test_a_bundle_that_cannot_be_written_uses_the_users_cache(bundle_copy, builds, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_CACHE", str(tmp_path / "cache"))
    (bundle_copy / "engines").touch()  # Unlike permissions, this stops root too.
    for _ in range(2):
        EngineCache(Bundle(bundle_copy), None).plan(answer(bundle_copy), SMALL)
    assert len(builds) == len(list(tmp_path.glob("cache/engines/*/*.engine"))) == 1


def test_two_processes_build_each_engine_once(bundle_copy):
    command = [sys.executable, "-m", "edge", "build", bundle_copy, "--max-batch", "1"]
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    logs = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0] and logs.count("building the") == 5
