"""Large clips give the frames that take the least decoding, within a tolerance of the even times."""

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.runtime import read_video
from edge.runtime.feeds.plain import BT601, plain_clip
from edge.runtime.media import Clips
from edge.runtime.media.images import model_pixels
from edge.runtime.media.video import files
from edge.runtime.media.video.bitstream import can_skip_nonreference
from edge.runtime.media.video.decoder import Decoder
from edge.runtime.media.video.files import VideoFile
from tests.test_images import SCENE, distance
from tests.videos import numbered, numbers_in, packet_places, played, write_video

FRAMES = [numbered(number) for number in range(96)]
X265 = "log-level=none:pools=none:keyint=24:min-keyint=24:scenecut=0:"
LARGE_PIXELS = files._LARGE_PIXELS


@pytest.fixture(scope="module", autouse=True)
def every_clip_is_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_LARGE_PIXELS", 0)
        yield


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Its rate varies, and it pauses."""
    stamps = [*range(40), *range(40, 100, 3), *range(150, 190)]
    return write_video(tmp_path_factory.mktemp("clip") / "a.mp4", FRAMES + FRAMES[:4], stamps=stamps)


def test_keyframes_are_taken_from_720p_up_on_every_feed_but_not_by_read_video(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LARGE_PIXELS", LARGE_PIXELS)
    options = {"preset": "ultrafast", "g": "7"}
    found = {}
    for height in (718, 720):
        frames = [numbered(number, (1280, height)) for number in range(48)]
        path = write_video(tmp_path / f"{height}.mp4", frames, options=options)
        found[height] = numbers_in(Clips(80, 8).read(path))
        assert plain_clip(path, 8, [("h264", BT601)], 10**9)[1].tolist() == found[height]
    assert found[718] == numbers_in(read_video(path)) == [3, 9, 15, 21, 27, 33, 39, 45]
    assert found[720] == [1, 7, 14, 21, 28, 35, 37, 43]


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("closed.mp4", "libx264", {"g": "24"}),
        ("closed.ts", "libx264", {"g": "24"}),
        ("open.mp4", "libx264", {"g": "24", "x264-params": "open-gop=1:b-adapt=0"}),
        ("no-stamps.avi", "libx264", {"g": "24", "x264-params": "b-adapt=0"}),
        ("closed.mov", "libx265", {"x265-params": X265 + "open-gop=0"}),
        ("open.mkv", "libx265", {"x265-params": X265 + "open-gop=1"}),
        ("layers.mp4", "libx265", {"x265-params": X265 + "temporal-layers=3:b-adapt=0:bframes=3"}),
        ("vp9.webm", "libvpx-vp9", {"g": "24"}),
        ("av1.mp4", "libsvtav1", {"g": "24"}),
        ("mpeg2.mpg", "mpeg2video", {"g": "24"}),
    ],
)
def test_the_frames_are_those_of_a_full_decode(tmp_path, name, codec, options, monkeypatch):
    monkeypatch.delattr(Decoder, "play")  # A sound file needs no second try.
    moving = [np.vstack([np.roll(SCENE[:32], n, 1), frame]) for n, frame in enumerate(FRAMES)]
    data = write_video(tmp_path / name, moving, codec, options=options).read_bytes()
    every_frame = played(data)
    for threads in (1, 4):
        with VideoFile(data, threads) as video:
            numbers = video.sample(8)
            found = [frame.to_ndarray(format="rgb24") for frame in video.frames(numbers.tolist())]
        assert np.abs(numbers - np.arange(6, 96, 12)).max() <= 4
        assert np.array_equal(found, every_frame[numbers])


def test_intra_refresh_gives_whole_pictures(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES, options={"x264-params": "intra-refresh=1", "g": "14"})
    with VideoFile(path) as video:
        numbers = video.sample(8)
    for found, number in zip(Clips(80, 8).read(path, 4), numbers, strict=True):
        assert distance(found, model_pixels(FRAMES[number], 80)) < 2


def test_an_mp4_whose_stamps_hide_its_reordering_is_known_without_decoding(tmp_path):
    raw = write_video(tmp_path / "a.h264", FRAMES, options={"x264-params": "b-adapt=0"})
    with av.open(raw) as source, av.open(tmp_path / "a.mp4", "w") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for place, packet in enumerate(packet for packet in source.demux() if packet.size):
            packet.stream, packet.pts, packet.dts = stream, place * packet.duration, place * packet.duration
            copy.mux(packet)
    assert numbers_in(read_video(tmp_path / "a.mp4", 96)) == list(range(96))


@pytest.mark.parametrize(("layers", "skips"), [("", True), ("temporal-layers=3:b-adapt=0:bframes=3", False)])
def test_hevc_skips_frames_only_if_it_has_one_temporal_layer(tmp_path, layers, skips):
    path = write_video(tmp_path / "a.mp4", FRAMES[:9], "libx265", options={"x265-params": X265 + layers})
    with av.open(path) as container:
        assert can_skip_nonreference(container.streams.video[0].codec_context) == skips


@given(st.integers(1, 120))
def test_each_frame_is_on_screen_within_the_tolerance_and_they_keep_their_order(uneven, count):
    with VideoFile(uneven) as video:
        numbers, schedule = video.sample(count), video.schedule
    middles = schedule.duration * (np.arange(count) + 0.5) / count
    tolerance = schedule.duration / max(count, 8) / 3 + 1e-5
    appears, goes = schedule.times[numbers], np.append(schedule.times[1:], schedule.end)[numbers]
    assert (appears <= middles + tolerance).all() and (goes >= middles - tolerance).all()
    assert (np.diff(numbers) >= 0).all()


def test_only_the_last_frame_before_a_keyframe_moves(tmp_path):
    path = write_video(tmp_path / "a.mp4", FRAMES, options={"g": "48"})
    assert numbers_in(Clips(80, 8).read(path)) == [6, 18, 30, 38, 54, 66, 78, 86]


def test_a_window_keeps_its_frames_inside_it(tmp_path):
    with VideoFile(write_video(tmp_path / "a.mp4", FRAMES, options={"g": "13"})) as video:
        windows = [numbers_in(window.pixels) for window in video.windows(1.92, 8, 80)]
    assert windows == [[3, 7, 15, 19, 27, 31, 39, 43], [52, 55, 65, 69, 73, 81, 85, 91]]


def test_damage_in_one_group_leaves_the_others(tmp_path):
    data = write_video(tmp_path / "a.mp4", FRAMES, options={"g": "24"}).read_bytes()
    sound, place = numbers_in(Clips(80, 8).read(data)), packet_places(data)[25]
    for threads in (1, 4):
        clip = Clips(80, 8).read(data[:place] + bytes(16) + data[place + 16 :], threads)
        found = numbers_in(clip)
        assert found[:2] + found[4:] == sound[:2] + sound[4:] and "damaged" in clip.note
