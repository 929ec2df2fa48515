"""Timed captions of long files and live sources."""

import json
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing
from itertools import islice
from types import SimpleNamespace

import av
import numpy as np
import pytest

import edge
from edge.cli.output import print_timed
from edge.runtime.media import Clips
from edge.runtime.media.video import live
from edge.runtime.media.video.ahead import window_batches
from edge.runtime.tasks.caption import Caption
from tests.conftest import CAPTIONS, COLOURS, picture
from tests.videos import Camera, numbered, numbers_in, write_video

SCENES = {colour: np.asarray(picture(colour)) for colour in COLOURS}


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """Two seconds of each colour."""
    scenes = [scene for scene in SCENES.values() for _ in range(50)]
    return write_video(tmp_path_factory.mktemp("film") / "film.mp4", scenes)


def test_a_file_gives_text_json_lines_and_subtitles(cli, caption_bundle, film):
    command = ["run", caption_bundle, film, "--every", 2, "--batch-size", 3]
    assert cli(*command).out.splitlines()[1] == f"00:00:02.000\t00:00:04.000\t{CAPTIONS['green']}"
    found = [(line["start"], line["end"], line["output"]) for line in cli(*command, "--json").lines]
    assert found == [(2 * place, 2 * place + 2, text) for place, text in enumerate(CAPTIONS.values())]
    assert cli(*command, "--vtt").out.startswith("WEBVTT\n\n00:00:00.000 --> 00:00:02.000\na red box\n\n00:")


def test_a_caption_cannot_break_out_of_its_cue(capsys):
    print_timed("", [Caption("<b>a & b\n\n0:01 --> 0:02", 1, None, 3599.9996, 7265.5)], "vtt")
    cue = "01:00:00.000 --> 02:01:05.500\n&lt;b&gt;a &amp; b\\n\\n0:01 --&gt; 0:02\n\n"
    assert capsys.readouterr().out == f"WEBVTT\n\n{cue}"


def test_what_cannot_be_watched_is_refused(cli, caption_bundle, bundle, film):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"rtsp://admin:secret@127.0.0.1:{unused.getsockname()[1]}/secret"
        for arguments, status, cause in [
            ((caption_bundle, address, "--every", 1), 2, "Connection refused"),
            ((caption_bundle, address), 1, "needs --every"),
            ((caption_bundle, "concat://a", "--every", 1), 2, "must start with one of rtsp"),
            ((caption_bundle, "/dev/null", "--every", 1), 2, "/dev/null: cannot read the video"),
            ((caption_bundle, "absent.mp4", "--every", 1, "--vtt"), 2, "absent.mp4: cannot read"),
            ((caption_bundle, film, "--every", 0), 2, "0.1 seconds or more"),
            ((caption_bundle, film, film, "--every", 1), 2, "takes one file"),
            ((caption_bundle, film, "--vtt"), 2, "goes with --every"),
            ((bundle, film, "--every", 1), 2, "a model of videos"),
        ]:
            result = cli("run", *arguments)
            assert (result.status, result.out) == (status, "") and cause in result.err
            assert "secret" not in result.err


def test_closing_early_stops_the_decoder(caption_bundle, film):
    with (
        edge.load(caption_bundle, batch_size=2) as captioner,
        closing(captioner.watch(film, 0.1)) as captions,
    ):
        assert next(captions).text == CAPTIONS["red"]
    for thread in threading.enumerate():
        if thread.name == "edge-video":
            thread.join(10)
            assert not thread.is_alive()


def test_a_stream_that_breaks_is_reconnected(caption_bundle, caplog):
    def scene(connection, number):
        return SCENES["blue"] if connection > 1 else SCENES["red"] if number < 45 else None

    with Camera(scene, speed=4) as camera, edge.load(caption_bundle) as captioner:
        found = []
        with closing(captioner.watch(f"rtsp://admin:secret@{camera.host}/a", 1)) as captions:
            while not found or found[-1].text != CAPTIONS["blue"]:
                found.append(next(captions))
    assert found[0].text == CAPTIONS["red"] and camera.connections == 2
    times = [moment for caption in found for moment in (caption.start, caption.end)]
    assert times == sorted(times)
    assert f"rtsp://{camera.host}: it ended; reconnecting" in caplog.text and "secret" not in caplog.text


def test_a_slow_reader_gets_the_newest_window_and_a_count_of_the_rest():
    sent = threading.Event()

    def scene(_, number):
        if number == 200:
            sent.set()
        return numbered(number)

    with (
        Camera(scene, speed=8) as camera,
        closing(window_batches(f"rtsp://{camera.host}/", 0.4, Clips(80, 2), 8)) as batches,
    ):
        (first,) = next(batches)
        assert sent.wait(30)
        (second,) = next(batches)
    (a, b), (c, d) = numbers_in(first.pixels), numbers_in(second.pixels)
    assert b - a == d - c == 5 and c > 100
    assert second.dropped == c - a - 10 == round(25 * (second.start - first.end))


def test_decoding_that_falls_behind_skips_to_a_keyframe(tmp_path, monkeypatch):
    clock = iter(np.arange(0, 1000, 0.54))  # Each frame of 0.04 s takes half a second longer to decode.
    monkeypatch.setattr(live, "time", SimpleNamespace(monotonic=lambda: next(clock) + 1))
    path = write_video(tmp_path / "a.ts", [numbered(n) for n in range(30)], options={"bf": "0"})
    with av.open(str(path)) as container:
        found = list(islice(live._frames(container, threading.Event()), 10))
    numbers = numbers_in(np.stack([frame.to_ndarray(format="rgb24") for _, frame, _ in found]))
    gap = numbers.index(12)
    assert 6 <= gap <= 8 and found[gap][2] == 12 - gap and numbers[:gap] == list(range(gap))


def test_the_command_streams_lines_and_stops_cleanly(caption_bundle):
    with Camera(lambda *_: SCENES["green"], speed=4) as camera:
        address = f"rtsp://admin:secret@{camera.host}/a?password=secret"
        command = [sys.executable, "-m", "edge", "run", caption_bundle, address, "--every", "1", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            line = json.loads(process.stdout.readline())
            process.send_signal(signal.SIGTERM)
            rest = process.communicate(timeout=30)
    assert (line["input"], line["output"]) == (f"rtsp://{camera.host}", CAPTIONS["green"])
    assert process.returncode == 0 and "secret" not in "".join(rest)
