"""What every backend must do, through the pipeline that users call."""

import ctypes
import gc
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import edge
from edge.cpp_ext import library
from edge.runtime import read_image
from edge.runtime.backends import graphs
from edge.runtime.folders import write_file
from tests.conftest import BACKENDS, COLOURS, HAS_GPU, open_on, skip_unless_tensorrt_runs

COLOUR, RED = "What colour is it?", "Is it red?"
LONG = "tell me is it " * 10 + COLOUR


@pytest.fixture(params=BACKENDS, ids="-".join)
def vqa(request):
    with open_on(request, request.getfixturevalue(request.param[1])) as pipeline:
        yield pipeline


def assert_same(found, expected):
    assert [answer.text for answer in found] == [answer.text for answer in expected]
    assert [answer.score for answer in found] == pytest.approx(
        [answer.score for answer in expected], abs=0.02
    )


def test_answers_are_right(vqa, photos):
    assert [answer.text for answer in vqa.answer(photos[:12], COLOUR)] == [*COLOURS] * 3


@pytest.mark.parametrize("count", [6, 3, 1, 0, 7])
def test_each_row_equals_its_solo_run(vqa, photos, count):
    questions = [RED, LONG, COLOUR] * 3
    found = vqa.answer(photos[:count], questions[:count])
    assert_same(
        found, [vqa.answer(photo, text) for photo, text in zip(photos[:count], questions, strict=False)]
    )


def test_many_questions_share_one_pass_over_the_image(vqa, photos, monkeypatch):
    vqa.answer(photos[:6], COLOUR)  # Leaves other images and owners in the backend's buffers.
    stages, run = [], vqa.backend.run
    monkeypatch.setattr(vqa.backend, "run", lambda stage, inputs: stages.append(stage) or run(stage, inputs))
    assert [answer.text for answer in vqa.answer(photos[0], [COLOUR, RED] * 5)] == ["red", "yes"] * 5
    assert stages.count("encode") == 1


def test_a_bad_input_fails_alone(vqa, photos):
    images = [photos[0], b"junk", photos[1], photos[2], None, *[b""] * 7, photos[3]]
    answers = vqa.answer(images, [COLOUR, COLOUR, "?", *[COLOUR] * 10])
    assert [answer.text for answer in answers] == ["red", "", "", "blue", *[""] * 8, "yellow"]
    assert [bool(answer.error) for answer in answers] == [not answer.text for answer in answers]


def test_threads_get_what_serial_calls_get(vqa, photos):
    def ask(index):
        return vqa.answer(photos[index : index + 1 + index % 3], COLOUR)

    with ThreadPoolExecutor(8) as pool:
        for index, found in enumerate(list(pool.map(ask, range(16)))):
            assert_same(found, ask(index))


@pytest.mark.skipif(HAS_GPU, reason="this machine has a GPU")
@pytest.mark.parametrize("name", ["tensorrt", "cuda"])
def test_a_named_backend_fails_with_the_cause(bundle, name):
    with pytest.raises(edge.EdgeError, match=f"the {name} backend cannot run: no .*NVIDIA"):
        edge.load(bundle, backend=name)


def test_graphs_are_captured_once_and_all_is_freed(bundle, photos, driver):
    with edge.load(bundle, backend="tensorrt", batch_size=8, feed="host") as vqa:
        for count in [*range(1, 9)] * 2:
            vqa.answer(photos[:count], COLOUR)
        forms, sizes = ["encode", "read", "answer", "answer, cut"], [1, 2, 4, 8]
        assert driver.calls.count("cuGraphInstantiate") == len(forms) * len(sizes)
        assert len(driver.tensorrt.contexts) <= len(forms) * len(sizes)
        assert not driver.contexts
    assert not driver.live


@pytest.mark.parametrize("times", [(2.0, 1.0), (1.0, 2.0)])
def test_the_faster_form_of_a_stage_is_kept(bundle, photos, driver, emulated_library, monkeypatch, times):
    pool, launches = emulated_library.relation_pooling, []
    monkeypatch.setattr(graphs, "time_graphs", lambda gpu, forms: times)
    monkeypatch.setattr(emulated_library, "relation_pooling", lambda *a, **k: launches.append(pool(*a, **k)))
    with edge.load(bundle, backend="tensorrt", batch_size=4, feed="host") as vqa:
        for _ in range(2):
            launches.clear()
            assert [answer.text for answer in vqa.answer(photos[:4], COLOUR)] == [*COLOURS]
        assert len(launches) == (times[1] < times[0])
        assert [race.batch for race in vqa.backend.races if race.stage == "answer"] == [1, 2, 4]


def test_a_kernel_that_is_wrong_is_never_used(bundle, photos, driver, emulated_library, monkeypatch, caplog):
    def spoil(*inputs, out, stream):
        ctypes.memset(out.pointer, 0x50, 2 * math.prod(out.shape))

    monkeypatch.setattr(emulated_library, "relation_pooling", spoil)
    with edge.load(bundle, backend="tensorrt", feed="host") as vqa:
        assert vqa.answer(photos[1], COLOUR).text == "green" and not vqa.backend.races
    assert "not using the C++ kernels: stage answer fails the bundle's probe" in caplog.text


def test_bench_reports_the_kernels_or_their_absence(cli, bundle, driver, monkeypatch):
    command = [
        "bench",
        bundle,
        "--backend",
        "tensorrt",
        "--feed",
        "host",
        "--batch-size",
        2,
        "--seconds",
        0.01,
        "--json",
    ]
    (result,) = cli(*command, "--peer", "none").lines
    assert [race["stage"] for race in result["kernels"]] == ["answer"] and not result["skipped"]
    monkeypatch.setattr("edge.runtime.backends.graph_choice.load_library", library.load_library.__wrapped__)
    monkeypatch.setattr(library, "library_name", lambda: "absent.so")
    (result,) = cli(*command, "--peer", "tensorrt-fp16").lines
    assert result["skipped"] == {
        "C++ kernels": "the CUDA kernels are not built; run `python -m edge.cpp_ext build`"
    }
    assert {row["system"] for row in result["rows"]} == {"edge", "tensorrt-fp16"}


@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_a_cut_kernel_library_is_never_loaded(emulated_library, tmp_path, monkeypatch, kept):
    whole = Path(emulated_library._c._name)
    monkeypatch.setenv("EDGE_CACHE", str(tmp_path))
    monkeypatch.setattr(library, "library_name", lambda: "absent.so")
    write_file(library.cached_library(), whole.read_bytes()[: int(kept * whole.stat().st_size)])
    monkeypatch.setattr(library, "find_nvcc", lambda: None)
    with pytest.raises(library.KernelError, match="is damaged; run `python -m edge"):
        library.load_library.__wrapped__()
    monkeypatch.setattr(library, "find_nvcc", lambda: "nvcc")
    monkeypatch.setattr(library, "compile_library", lambda target: shutil.copy(whole, target))
    assert library.load_library.__wrapped__() and library.is_whole(library.cached_library())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tensorrt", "cuda"])
def test_the_kernels_agree_with_the_plain_graph_on_a_gpu(float_bundle, gpu_library, name):
    if name == "tensorrt":
        skip_unless_tensorrt_runs("float_bundle")
    with edge.load(float_bundle, backend=name, feed="host") as vqa:
        assert vqa.backend.races, vqa.backend.why_no_kernels


def test_a_strided_gpu_array_is_waited_for_and_read(driver):
    pixels = (
        np.random.default_rng(0).integers(0, 256, (3, 20, 30), np.uint8).transpose(1, 2, 0)[::-2, 5:, ::-1]
    )

    class OnDevice:
        __cuda_array_interface__ = pixels.__array_interface__

    assert np.array_equal(read_image(OnDevice()), pixels)
    assert driver.calls.index("cuCtxSynchronize") < driver.calls.index("cuMemcpyDtoH")


@pytest.mark.gpu
def test_a_gpu_array_that_another_stream_writes_is_waited_for(photos):
    import torch

    expected = read_image(photos[0])
    source, target = torch.tensor(expected).cuda(), torch.zeros(expected.shape, dtype=torch.uint8).cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        target.copy_(source)
    assert np.array_equal(read_image(target), expected)


def test_memory_levels_off(bundle, photos):
    images = [read_image(photo) for photo in photos[:8]]

    def work():
        for _ in range(10):
            with edge.load(bundle, backend="cpu") as vqa:
                for count in [*range(1, 9)] * 3:
                    vqa.answer(images[:count], COLOUR)
        gc.collect()
        return psutil.Process().memory_info().rss

    before = work()
    assert work() - before < 30e6
