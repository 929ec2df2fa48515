"""`edge run --output`, in one process and on a real local Ray cluster."""

import errno
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from itertools import islice

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.cluster import job, results, work
from edge.cluster.ledger import Ledger
from edge.runtime.tasks.requests import records_of
from tests.conftest import COLOURS

ASK = ["-q", "What colour is it?"]


def saved(folder):
    return [
        json.loads(line) for part in sorted(folder.glob("part-*")) for line in part.read_text().splitlines()
    ]


def test_a_restart_does_only_what_is_missing(cli, bundle, photos, tmp_path):
    out = tmp_path / "out"
    assert cli("run", bundle, *photos[:3], *ASK, "--output", out).status == 0
    printed = cli("run", bundle, *photos[:3], *ASK, "--json").lines
    assert all(line.items() <= record.items() for line, record in zip(printed, saved(out), strict=True))
    result = cli("run", bundle, photos[4], *photos[:4], photos[0], "absent.jpg", *ASK, "--output", out)
    assert result.status == 1 and "4 new results and 3 from before; 1 of them" in result.err
    assert Counter(record["input"] for record in saved(out)) == Counter(
        map(str, [*photos[:5], photos[0], "absent.jpg"])
    )


def test_another_folder_or_another_bundles_results_are_left_alone(cli, bundle, bundle_copy, photos, tmp_path):
    assert "holds no results" in cli("run", bundle, photos[0], *ASK, "--output", tmp_path).err
    cli("run", bundle, photos[0], *ASK, "--output", tmp_path / "out")
    (bundle_copy / "manifest.json").write_text((bundle / "manifest.json").read_text() + " ")
    assert "another bundle" in cli("run", bundle_copy, photos[1], *ASK, "--output", tmp_path / "out").err
    assert "needs --output" in cli("run", bundle, "--ray", photos[0], *ASK).err
    assert len(saved(tmp_path / "out")) == 1


def outputs(folder):
    return sorted((record["input"], record.get("output")) for record in saved(folder))


def replaced(folder):
    return [json.loads(line)["output"] for line in (folder / "replaced.log").read_text().splitlines()]


def listed(folder, photo):
    """A manifest whose one photo has the name that every camera gives its first."""
    folder.mkdir()
    shutil.copy(photo, folder / "IMG_0001.jpg")
    (folder / "list.csv").write_text("image\nIMG_0001.jpg\n")
    return ["--manifest", folder / "list.csv"]


def test_two_files_of_one_name_each_get_a_result(cli, bundle, photos, tmp_path):
    out, manifests = tmp_path / "out", [listed(tmp_path / "a", photos[0]), listed(tmp_path / "b", photos[1])]
    for manifest in manifests * 2:
        assert cli("run", bundle, *manifest, *ASK, "--output", out).status == 0
    assert [(record["path"], record["output"]) for record in saved(out)] == [
        (str(tmp_path / "a/IMG_0001.jpg"), "red"),
        (str(tmp_path / "b/IMG_0001.jpg"), "green"),
    ]


def test_a_changed_file_gets_a_new_result_and_one_that_has_gone_keeps_its_own(
    cli, bundle, photos, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    out, size = tmp_path / "out", max(photo.stat().st_size for photo in photos)

    def write(name, photo):
        (tmp_path / name).write_bytes(photo.read_bytes().ljust(size, b"\0"))
        os.utime(name, (0, 0))

    write("changed.jpg", photos[0])
    write("gone.jpg", photos[1])
    command = ["run", bundle, "changed.jpg", "gone.jpg", "late.jpg", *ASK, "--output", out]
    assert cli(*command).status == 1
    write("changed.jpg", photos[2])
    write("late.jpg", photos[3])
    os.unlink("gone.jpg")  # noqa: PTH108
    result = cli(*command)
    assert result.status == 0 and "2 new results and 1 from before; 0 of them" in result.err
    assert outputs(out) == [("changed.jpg", "blue"), ("gone.jpg", "green"), ("late.jpg", "yellow")]
    assert '"red"' in (out / "replaced.log").read_text()


def test_a_bundle_that_was_exported_again_gives_new_results(cli, bundle_copy, photos, tmp_path):
    command = ["run", bundle_copy, *photos[:2], *ASK, "--output", tmp_path / "out"]
    cli(*command)
    before = {record["bundle"] for record in saved(tmp_path / "out")}
    (bundle_copy / "manifest.json").write_text((bundle_copy / "manifest.json").read_text() + " ")
    assert "2 new results and 0 from before" in cli(*command).err
    assert [record["bundle"] in before for record in saved(tmp_path / "out")] == [False, False]
    assert replaced(tmp_path / "out") == ["red", "green"]
    assert "0 new results and 2 from before" in cli(*command).err


def test_a_folder_of_release_0_2_is_neither_trusted_nor_lost(cli, bundle, photos, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / ".edge-run").write_text(hashlib.sha256((bundle / "manifest.json").read_bytes()).hexdigest())
    old = [{"input": name, "question": ASK[1], "output": "red"} for name in ("IMG_0001.jpg", "other.jpg")]
    (out / "part-000000.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in old))
    assert cli("run", bundle, *listed(tmp_path / "b", photos[1]), *ASK, "--output", out).status == 0
    assert outputs(out) == [("IMG_0001.jpg", "green"), ("other.jpg", "red")] and replaced(out) == ["red"]


def test_a_deleted_line_is_made_again(cli, bundle, photos, tmp_path):
    command = ["run", bundle, *photos[:3], *ASK, "--output", tmp_path / "out"]
    cli(*command)
    part = min((tmp_path / "out").glob("part-*"))
    part.write_text(part.read_text().partition("\n")[2])
    assert "1 new results and 2 from before" in cli(*command).err
    assert [output for _, output in outputs(tmp_path / "out")] == ["red", "green", "blue"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_saves_all_that_finished(cli, bundle, photos, tmp_path, monkeypatch, number, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))

    def five_and_a_signal(pipeline, requests):
        yield from islice(records_of(pipeline, requests), 5)
        signal.raise_signal(number)

    command = ["run", bundle, *photos[:8], *ASK, "--output", tmp_path / "out"]
    with monkeypatch.context() as patch:
        patch.setattr(work, "records_of", five_and_a_signal)
        assert cli(*command).status == 128 + number
    assert [record["output"] for record in saved(tmp_path / "out")] == [*COLOURS, "red"]
    assert "3 new results and 5 from before" in cli(*command).err


def test_results_are_saved_while_a_slow_model_works(cli, bundle, photos, tmp_path, monkeypatch):
    def stalling(pipeline, requests):
        for record in records_of(pipeline, requests):
            yield record
            wait_until(lambda: saved(tmp_path / "out"))

    monkeypatch.setattr(work, "records_of", stalling)
    monkeypatch.setattr(job, "_FIRST_PAUSES", [0.01] * 10_000)
    assert cli("run", bundle, *photos[:2], *ASK, "--output", tmp_path / "out").status == 0
    assert len(list((tmp_path / "out").glob("part-*"))) == 2


def test_the_rows_before_a_bad_one_are_saved(cli, bundle, photos, tmp_path):
    rows = [json.dumps({"image": str(photo)}) for photo in photos[:1] * 1001 + photos[1:2]]
    (tmp_path / "rows.jsonl").write_text("\n".join([*rows, "{broken"]))
    result = cli("run", bundle, "--manifest", tmp_path / "rows.jsonl", *ASK, "--output", tmp_path / "out")
    assert result.status == 1 and "line 1003" in result.err
    assert Counter(record["output"] for record in saved(tmp_path / "out")) == {"red": 1001, "green": 1}


def test_a_full_disk_fails_the_run(cli, bundle, photos, tmp_path, monkeypatch):
    def no_room(path, data):
        if path.suffix == ".jsonl":
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(results, "write_file", no_room)
    result = cli("run", bundle, photos[0], *ASK, "--output", tmp_path / "out")
    assert result.status == 2 and "No space" in result.err


@given(st.integers(1, 6), st.lists(st.tuples(st.integers(0, 5), st.integers(1, 6))))
def test_the_ledger_keeps_each_input_once_however_reports_repeat(count, reports):
    ledger = Ledger()
    for first, size in [*reports, (0, count)]:
        ledger.finish(7, first, [[index] for index in range(count)][first : first + size])
    assert ledger.take() == list(range(count)) and ledger.take() == []


def test_the_ledger_counts_deaths_only_since_the_last_progress():
    ledger = Ledger()
    assert [ledger.loading(0), ledger.loading(0), ledger.begin(0), ledger.loading(0)] == [0, 1, (0, 0), 0]
    assert [ledger.begin(0), ledger.begin(0)] == [(0, 1), (0, 2)]
    ledger.finish(0, 0, [[]])
    assert ledger.begin(0) == (1, 1)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


DEADLY = """
import os, sys

def die_on_opening(event, arguments):
    if event == "open" and str(arguments[0]).endswith("/77.jpg"):
        os.mkdir(os.path.join(os.path.dirname(__file__), f"death-{os.getpid()}"))
        os.kill(os.getpid(), 9)

sys.addaudithook(die_on_opening)
"""


def test_an_input_that_kills_its_worker_fails_alone(bundle, photos, tmp_path):
    pytest.importorskip("ray")
    for name in ("photos", "site", "home"):
        (tmp_path / name).mkdir()
    for number in range(200):
        (tmp_path / f"photos/{number}.jpg").symlink_to(photos[number % 40] if number else "absent")
    (tmp_path / "site/sitecustomize.py").write_text(DEADLY)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")]),
        "HOME": str(tmp_path / "home"),
        "RAY_worker_niceness": "0",  # Otherwise the other tests starve its workers.
    }
    del environment["ORT_DISABLE_TELEMETRY"]
    command = [sys.executable, "-m", "edge", "run", bundle, "--ray", "photos", *ASK, "--output", "out"]
    with subprocess.Popen(
        [*command, "--backend=cpu", "--feed=host"],
        cwd=tmp_path,
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
    ) as run:
        wait_until(lambda: any(tmp_path.glob("site/death-*")) or run.poll() is not None)
        listening = set()
        for process in psutil.Process(run.pid).children(recursive=True):
            with suppress(psutil.Error):
                listening |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
        messages = run.stderr.read()
    assert run.returncode == 1, messages
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    records = sorted(saved(tmp_path / "out"), key=lambda record: int(record["input"][7:-4]))
    expected = [None if number in (0, 77) else list(COLOURS)[number % 4] for number in range(200)]
    assert [record.get("output") for record in records] == expected
    assert "worker died 3 times" in records[77]["error"]
    assert {path.name for path in (tmp_path / "home").iterdir()} <= {".ray"}  # The local cluster's own.
