"""`edge run --output`, in one process and on a real local Ray cluster."""

import json
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from tests.conftest import COLOURS

ASK = ["-q", "What colour is it?"]


def saved(folder):
    return [
        json.loads(line) for part in sorted(folder.glob("part-*")) for line in part.read_text().splitlines()
    ]


def test_a_restart_does_only_what_is_missing(cli, bundle, photos, tmp_path):
    out = tmp_path / "out"
    assert cli("run", bundle, *photos[:3], *ASK, "--output", out).status == 0
    assert saved(out) == cli("run", bundle, *photos[:3], *ASK, "--json").lines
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


def test_with_a_worker_killed_midway_every_input_has_one_result(bundle, photos, tmp_path, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # Otherwise the other tests starve its workers.
    (tmp_path / "photos").mkdir()
    for number in range(4000):
        (tmp_path / f"photos/{number}.jpg").symlink_to(photos[number % 40] if number else "absent")
    command = [sys.executable, "-m", "edge", "run", bundle, "--ray", "photos", *ASK, "--output", "out"]
    with subprocess.Popen(
        [*command, "--backend=cpu"], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as run:
        while not any(tmp_path.glob("out/part-*")) and run.poll() is None:
            time.sleep(0.01)
        processes, listening = psutil.Process(run.pid).children(recursive=True), set()
        for process in processes:
            with suppress(psutil.Error):
                if "_Worker" in " ".join(process.cmdline()):
                    process.kill()
                    so_far = len(saved(tmp_path / "out"))
        for process in processes:
            with suppress(psutil.Error):
                listening |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
        messages = run.stderr.read()
    assert so_far < 4000 and run.returncode == 1, messages
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    found = sorted((int(record["input"][7:-4]), record.get("output")) for record in saved(tmp_path / "out"))
    assert found == [(number, list(COLOURS)[number % 4] if number else None) for number in range(4000)]
