"""`edge profile`, `edge doctor`, and what differs on a Jetson."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import edge
from edge import doctor
from edge.runtime import tracing
from edge.runtime.backends import engines
from edge.runtime.bundle import Bundle
from tests.conftest import COLOURS, HAS_GPU, Outcome


def profile(cli, bundle, photos, tmp_path, *options):
    return cli("profile", bundle, *photos[:3], "--seconds", 0.05, "--trace", tmp_path / "t.json", *options)


def test_a_profile_accounts_for_each_stage_and_writes_a_trace(cli, bundle, photos, tmp_path):
    (result,) = profile(cli, bundle, photos, tmp_path, "--backend=cpu", "--no-nsys", "--json").lines
    assert {part["name"]: part["calls"] for part in result["parts"]} == dict.fromkeys(
        ("encode", "read", "answer", "host code"), 1
    )
    assert result["limit"] in ("decoding", "encode", "read", "answer", "host code")
    events = [e for e in json.loads((tmp_path / "t.json").read_text())["traceEvents"] if e["ph"] == "X"]
    threads = {name: {e["tid"] for e in events if e["name"] == name} for name in ("decode", "encode")}
    assert threads["decode"] and threads["encode"] and not threads["decode"] & threads["encode"]
    assert tracing.span("off") is tracing.span("again")


def test_a_profile_leaves_out_bad_inputs_and_overwrites_only_a_trace(cli, bundle, photos, tmp_path):
    result = profile(cli, bundle, ["absent.jpg", *photos], tmp_path, "--backend=cpu", "--no-nsys")
    assert result.status == 1 and "limits the throughput" in result.out
    assert "none of the inputs" in profile(cli, bundle, ["absent.jpg"], tmp_path, "--no-nsys").err
    (tmp_path / "t.json").write_text("mine")
    assert profile(cli, bundle, photos, tmp_path).status == 2 and (tmp_path / "t.json").read_text() == "mine"


@pytest.mark.parametrize("works", [True, False])
def test_a_profile_is_printed_whether_nsys_works_or_not(cli, bundle, photos, tmp_path, monkeypatch, works):
    """A script stands in for nsys, which no package index has."""
    run = f'while [ "$1" != {sys.executable} ]; do shift; done; "$@"; touch {tmp_path}/t.nsys-rep'
    (tmp_path / "nsys").write_text(f"#!/bin/sh\n{run if works else 'exit 1'}\n")
    (tmp_path / "nsys").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    result = profile(cli, bundle, photos, tmp_path, "--backend=cpu")
    assert result.out.count("limits the throughput") == 1 and ("t.nsys-rep" in result.out) == works


def test_a_gpu_profile_has_transfers_and_each_decode_step(cli, caption_bundle, videos, tmp_path, driver):
    options = ["--backend=tensorrt", "--feed=host", "--batch-size=2", "--no-kernels", "--no-nsys", "--json"]
    (result,) = profile(cli, caption_bundle, videos, tmp_path, *options).lines
    calls = {part["name"]: part["calls"] for part in result["parts"]}
    assert (calls["transfer"], calls["encode"], calls["step"]) == (3, 1, 8)


def findings(result):
    return {finding["subject"]: finding for finding in reversed(result.lines[0]["findings"])}


@pytest.mark.skipif(HAS_GPU, reason="this machine has a GPU")
def test_the_doctor_names_gaps_and_finds_a_damaged_bundle(cli, bundle_copy):
    found = findings(cli("doctor", "--json"))
    assert "driver" in found["GPU"]["remedy"] and found["will use"]["state"] == "the cpu backend"
    assert "cpu backend             passes the probe" in cli("doctor", bundle_copy).out
    graph = bundle_copy / "cpu/read.onnx"
    graph.write_bytes(graph.read_bytes()[::-1])
    result = cli("doctor", bundle_copy, "--json")
    assert result.status == 1 and "copy the bundle" in findings(result)["cpu backend"]["remedy"]


def test_a_library_that_aborts_is_a_finding_of_the_doctor(tmp_path):
    """As ONNX Runtime has done on Orins. The doctor itself must never import it."""
    (tmp_path / "onnxruntime.py").write_text("import os; os.write(2, b'no such core'); os.abort()")
    shutil.unpack_archive(Path(__file__).parent / "stored/format-1.tar.xz", tmp_path)
    path = os.pathsep.join([str(Path(edge.__file__).parents[1]), *sys.path])
    for arguments, subject in (([], "ONNX Runtime"), (["bundle"], "cpu backend")):
        ended = subprocess.run(
            [sys.executable, "-m", "edge", "doctor", "--json", *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
        )
        found = findings(Outcome(ended.returncode, ended.stdout, ended.stderr))
        assert ended.returncode == 1 and found[subject]["state"] == "crashed (Aborted): no such core"
        assert found["will use"]["state"] == "no backend"


def test_a_check_that_hangs_is_stopped():
    finding = doctor._isolated("cpu backend", signal.pause, 0.1)
    assert (finding.state, finding.status) == ("did not finish in 0.1 s", "failed")
    assert all(child.join(60) or child.exitcode == -9 for child in multiprocessing.active_children())


def test_a_jetson_reads_pixels_in_place_and_builds_within_its_memory(
    cli, bundle, photos, driver, monkeypatch
):
    driver.integrated, driver.capability = True, (8, 7)
    with edge.load(bundle, backend="tensorrt", feed="host", kernels=False) as vqa:
        assert [answer.text for answer in vqa.answer(photos[:20], "What colour is it?")] == [*COLOURS] * 5
        assert engines.EngineCache(Bundle(bundle), vqa.backend.gpu).usual_limits() == engines.Limits(16, 1024)
        driver.calls.clear()
        vqa.run_encoder(vqa.feed.media.read(photos[0])[None])
        assert driver.calls[-3:-1] == ["cuGraphLaunch", "cuEventRecord"]
        assert not any("Memcpy" in name for name in driver.calls)
    assert not driver.live
    monkeypatch.setattr(doctor, "_isolated", lambda subject, check, timeout: check())  # The driver is here.
    found = findings(cli("doctor", bundle, "--json"))
    assert "shared memory" in found["GPU"]["state"] and "passes" in found["tensorrt backend"]["state"]
