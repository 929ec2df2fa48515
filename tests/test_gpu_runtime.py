"""The GPU backends' host code against the simulated driver: waits, captures, memory and TensorRT's caches."""

import gc
from contextlib import ExitStack, closing

import numpy as np
import pytest

import edge
from edge.runtime import read_image
from edge.runtime.backends import engines, graphs
from edge.runtime.backends.engine_builder import Limits
from edge.runtime.bundle import Bundle
from edge.runtime.gpu import Gpu
from tests.conftest import COLOURS

COLOUR = "What colour is it?"


def on_gpu(bundle, batch_size=4, kernels=False):
    return edge.load(bundle, backend="tensorrt", feed="host", batch_size=batch_size, kernels=kernels)


def colours(vqa, images):
    return [answer.text for answer in vqa.answer(images, COLOUR)]


@pytest.fixture
def gpu(driver):
    with closing(Gpu(0)) as opened, opened.current():
        yield opened


def test_the_simulated_stream_runs_only_when_it_is_waited_for(gpu, driver):
    memory = gpu.zeros((4,), np.uint8)
    assert driver.view(memory.pointer, 4, np.uint8).all()
    gpu.synchronize()
    assert not driver.view(memory.pointer, 4, np.uint8).any()


@pytest.mark.parametrize("call", ["cuMemAlloc", "cuStreamSynchronize"])
def test_a_void_capture_gives_its_first_cause_and_leaves_the_stream_usable(gpu, call):
    forbidden = gpu.synchronize if "Sync" in call else lambda: gpu.zeros((4,), np.uint8)
    with pytest.raises(edge.EdgeError, match=f"{call} failed with CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"):
        gpu.capture(forbidden, ExitStack())
    assert not gpu.download(gpu.zeros((4,), np.uint8)).any()


def test_a_pipeline_that_is_collected_does_not_void_a_capture(gpu, bundle, driver):
    memory, dropped = gpu.zeros((4,), np.uint8), [on_gpu(bundle, 1)]
    dropped[0].itself = dropped[0]

    def enqueue():
        dropped.clear()
        litter = [[] for _ in range(500_000)]  # Enough to start the collector on every generation.
        gpu.fill(memory, len(litter) % 251)

    with closing(gpu.capture(enqueue, ExitStack())) as graph:
        graph.launch()
        assert (gpu.download(memory) == 500_000 % 251).all()
    gc.collect()
    assert not driver.tensorrt.contexts


@pytest.mark.parametrize("full", [False, True], ids=["TensorRT-RTX", "TensorRT"])
def test_both_tensorrts_answer_and_free_all(bundle, photos, driver, full):
    driver.tensorrt.full = full
    with on_gpu(bundle, kernels=True) as vqa:
        assert colours(vqa, photos[:7]) == ([*COLOURS] * 2)[:7] and vqa.backend.races
    assert not driver.live and not driver.tensorrt.contexts


def test_an_index_left_in_the_padding_is_not_used(bundle, driver):
    with on_gpu(bundle, 8) as vqa:
        backend, specs = vqa.backend, vqa.backend.stages["answer"].inputs
        for owner in ([7] * 8, [0, 1, 2]):
            inputs = {name: np.ones((len(owner), *spec.shape), spec.dtype) for name, spec in specs.items()}
            inputs["owner"] = backend.upload(np.array(owner, np.int32))
            assert np.isfinite(backend.fetch(backend.run("answer", inputs)["score"])).all()


def test_a_jetsons_pixels_are_not_overwritten_before_they_are_read(bundle, photos, driver):
    driver.integrated = True
    with on_gpu(bundle) as vqa:
        red, green = (vqa.feed.media.read(photo)[None] for photo in photos[:2])
        expected = vqa.backend.fetch(vqa.run_encoder(red)["regions"])
        kept = vqa.backend.upload(np.zeros_like(expected))
        regions = vqa.run_encoder(red)["regions"]
        with vqa.backend.gpu.current():
            vqa.backend.gpu.copy(kept, regions)
        vqa.run_encoder(green)
        assert np.array_equal(vqa.backend.fetch(kept), expected)


def test_a_pycuda_context_is_kept_and_its_arrays_are_waited_for(bundle, photos, driver):
    with driver.foreign_context() as context, on_gpu(bundle) as vqa:
        frames = [driver.foreign_array(read_image(photo)) for photo in photos[:4]]
        assert colours(vqa, frames) == [*COLOURS] and driver.contexts == [context]
    assert not driver.live


def test_memory_levels_off_when_graphs_are_evicted(bundle, photos, driver, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS_PER_STAGE", 2)
    monkeypatch.setattr(graphs, "time_graphs", lambda gpu, forms: [2.0, 1.0])
    images, levels = [read_image(photo) for photo in photos[:4]], []
    with on_gpu(bundle, kernels=True) as vqa:
        for _ in range(3):
            for count in (1, 2, 4):
                assert colours(vqa, images[:count]) == [*COLOURS][:count]
            levels.append((driver.allocated, len(driver.live), len(driver.tensorrt.contexts)))
        engines_in_use = ["encode", "read", "answer.0", "answer.1"]
        assert levels[0] == levels[2] and levels[0][2] == 2 * len(engines_in_use)
    assert not driver.live


def test_a_gpu_that_runs_out_of_memory_is_passed_over(bundle, driver, caplog):
    driver.memory = 1 << 20
    with edge.load(bundle) as vqa:
        assert vqa.backend.name == "cpu" and "OUT_OF_MEMORY" in caplog.text and not driver.live


def test_each_board_has_its_own_engines_and_limits(bundle, driver):
    driver.tensorrt.full, driver.integrated, driver.capability = True, True, (8, 7)
    counts = []
    for driver.multiprocessors, gib in ((16, 61.4), (8, 15.3), (8, 7.4), (8, 7.6), (16, 61.4)):
        driver.memory = int(gib * 2**30)
        with closing(Gpu(0)) as gpu, gpu.current():
            cache = engines.EngineCache(Bundle(bundle), gpu)
            counts.append((cache.limits().max_batch, len(driver.tensorrt.built)))
            cache.build_all(Limits(4))
    assert counts == [(16, 0), (16, 5), (16, 10), (4, 15), (4, 15)] and len(driver.tensorrt.built) == 15


def test_an_engine_that_tensorrt_refuses_is_built_again_once(bundle, photos, driver, monkeypatch):
    monkeypatch.setattr(engines, "_identity", lambda gpu: "any")  # As if the key missed what differs.
    driver.tensorrt.full = True
    for driver.multiprocessors, builds in ((132, 3), (8, 6), (8, 6)):
        with on_gpu(bundle) as vqa:
            assert colours(vqa, photos[:2]) == ["red", "green"] and len(driver.tensorrt.built) == builds


def test_any_part_of_the_cache_is_made_again(bundle, photos, driver):
    trt, folder = driver.tensorrt, engines.build_engines(Bundle(bundle), 0, 2, None)
    on_gpu(bundle, 2).close()
    for pattern, damage, built, compiled in [
        ("read-*.engine", "delete", 1, 0),
        ("read-*.sha256", "cut", 1, 0),
        ("runtime-*.cache", "cut", 0, 6),
        ("runtime-*.sha256", "delete", 0, 6),
        ("limits-*.json", "cut", 3, 0),
    ]:
        (path,) = folder.glob(pattern)
        path.unlink() if damage == "delete" else path.write_bytes(path.read_bytes()[:20])
        trt.built.clear(), trt.compiled.clear()
        with on_gpu(bundle, 2) as vqa:
            assert colours(vqa, photos[:2]) == ["red", "green"]
        assert (len(trt.built), len(trt.compiled)) == (built, compiled)


def test_a_boards_default_workspace_grows_for_a_stage_that_needs_it(bundle, driver, cli):
    driver.integrated, driver.memory, driver.tensorrt.needs_workspace_mib = True, 8 << 30, 1500
    assert cli("build", bundle).status == 0
    refused = cli("build", bundle, "--workspace", 256)
    assert refused.status == 2 and "needs a workspace of more than 256 MiB" in refused.err


@pytest.mark.parametrize(("cause", "smaller"), [("Unsupported SM: 0x601", False), ("out of memory", True)])
def test_a_failed_build_gives_tensorrts_cause(bundle, driver, cli, cause, smaller):
    driver.tensorrt.build_error = cause
    error = cli("build", bundle).err.splitlines()[-1]
    assert f"cannot build gpu/encode.onnx: {cause}" in error and ("smaller --max-batch" in error) == smaller
