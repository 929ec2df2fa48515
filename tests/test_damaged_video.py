"""Videos that FFmpeg plays in spite of damage, a cut, or a clock that misleads."""

from contextlib import closing
from functools import cache

import numpy as np
import pytest

from edge import InputError
from edge.runtime import read_video
from edge.runtime.feeds import open_feed
from edge.runtime.media import Clips
from edge.runtime.media.video import files
from edge.runtime.media.video.opening import open_video
from tests.videos import numbered, numbers_in, packet_places, played, write_video

OPTIONS = {
    "a.mp4": {"muxing": {"movflags": "faststart"}},
    "fragments.mp4": {"muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "intra-refresh.mp4": {"options": {"x264-params": "intra-refresh=1"}},
    "hevc.mp4": {"codec": "libx265"},
    "mpeg4.avi": {"codec": "mpeg4"},
}


def noisy(number):
    """Noise gives every frame's packet some length."""
    frame = numbered(number)
    frame[:16] = np.random.default_rng(number).integers(0, 256, (16, 160, 1))
    return frame


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder, frames = tmp_path_factory.mktemp("recordings"), [noisy(number) for number in range(64)]
    return cache(lambda name: write_video(folder / name, frames, **OPTIONS.get(name, {})).read_bytes())


def zeroed(data, start, length=4096):
    return data[:start] + bytes(length) + data[start + length :]


@pytest.mark.parametrize("name", ["a.mp4", "intra-refresh.mp4", "hevc.mp4", "a.ts", "a.mkv", "mpeg4.avi"])
def test_a_zeroed_sector_gives_frames_that_ffmpeg_shows(recording, name):
    for trial, place in enumerate(packet_places(recording(name))[7:45:8]):
        data = zeroed(recording(name), place - 100)
        with open_video(data, threads=1 + trial % 2) as video:
            found = numbers_in(video.clip(8, None))
        shown = numbers_in(played(data))
        assert set(found) <= set(shown) and found[-1] >= shown[-1] - 8


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_the_picture_is_held_over_lost_frames_and_the_file_is_named(
    recording, kept_bytes, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(files, "_KEPT_BYTES", kept_bytes)
    places = packet_places(data := recording("a.mp4"))
    (tmp_path / "hole.mp4").write_bytes(zeroed(data, places[24], places[36] - places[24]))
    with closing(open_feed("host", Clips(80, 8), 2, None)) as feed:
        batch = feed.submit([data, tmp_path / "hole.mp4"])()
    assert numbers_in(batch.pixels[1]) == [4, 12, 20, 23, 36, 44, 52, 60] and not batch.errors
    assert batch.notes.keys() == {1} and batch.notes[1].startswith("the video is damaged at 1.0 s")
    assert caplog.messages == [f"{tmp_path / 'hole.mp4'}: {batch.notes[1]}"]


def test_a_lost_first_keyframe_leaves_what_follows_the_next(recording):
    places = packet_places(data := recording("a.mp4"))
    assert numbers_in(read_video(zeroed(data, places[0], places[12] - places[0]), 4)) == [18, 31, 44, 57]


def test_a_file_with_no_frame_left_is_refused(recording):
    first = packet_places(data := recording("a.mp4"))[0]
    for filler in (b"\0", b"\xff"):
        with pytest.raises(InputError, match=r"no frames|none of its frames"):
            read_video(data[:first].ljust(len(data), filler))
    with pytest.raises(InputError, match="cut short"):  # Its index was to come last.
        read_video(recording("hevc.mp4")[:-5000])


@pytest.mark.parametrize("zeros", [0, 200_000])
@pytest.mark.parametrize("name", ["a.mp4", "fragments.mp4", "a.mkv", "a.avi", "a.ts", "a.flv"])
def test_a_cut_recording_is_read_to_where_it_ends_and_says_so(recording, name, zeros, caplog):
    data = recording(name)
    found = numbers_in(read_video(data[: packet_places(data)[41] + 300] + bytes(zeros), 4))
    assert found == pytest.approx([5, 15, 25, 36], abs=2)
    assert len(caplog.messages) == 1 and "the video ends early, at 1." in caplog.text


def test_a_broadcast_goes_on_after_a_long_hole(recording, caplog):
    place = packet_places(data := recording("a.ts"))[24]
    assert numbers_in(read_video(data[:place] + bytes(188 * 1000) + data[place:], 4)) == [8, 24, 40, 56]
    assert "a part of it was skipped" in caplog.text


@pytest.mark.parametrize("count", [12, 100])
@pytest.mark.parametrize("clocks", [(0, 0), (0, 90_000), (90_000, 0), (500, 505), (0, 0, 9000)])
def test_a_clock_that_jumps_or_starts_again_takes_no_time(tmp_path, count, clocks):
    data = b""
    for part, clock in enumerate(clocks):
        frames = [numbered(part * count + number, (80, 16)) for number in range(count)]
        data += write_video(tmp_path / "a.ts", frames, stamps=range(clock, clock + count)).read_bytes()
    total = count * len(clocks)
    with open_video(data) as video:
        assert video.schedule.duration == pytest.approx(total / 25)
        assert numbers_in(video.clip(6, None)) == [total * odd // 12 for odd in range(1, 12, 2)]


def test_a_long_pause_in_an_mp4_stays_on_screen(tmp_path):
    path = write_video(tmp_path / "screen.mp4", [numbered(n) for n in range(4)], stamps=[0, 1, 998, 999])
    assert numbers_in(read_video(path, 4)) == [1, 1, 1, 1]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_picture_that_starts_after_the_sound_has_a_players_times(tmp_path, name):
    path = write_video(tmp_path / name, [numbered(n) for n in range(50)], stamps=range(75, 125), sound=5)
    with open_video(path) as video:
        windows = list(video.windows(1, 1, 80))
    assert [time for w in windows for time in (w.start, w.end)] == pytest.approx([3, 4, 4, 5], abs=0.15)
    assert [numbers_in(window.pixels) for window in windows] == [[12], [37]]
    assert numbers_in(read_video(path, 5)) == [5, 15, 25, 35, 45]
