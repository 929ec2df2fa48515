"""Reading clips, as they come from cameras, phones and editors."""

import socket
from contextlib import closing

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edge import InputError
from edge.runtime import read_video
from edge.runtime.feeds import open_feed
from edge.runtime.feeds.plain import BT601
from edge.runtime.media import Clips, FrameFeatures, Images, PhotosOrClips
from edge.runtime.media.images import model_pixels
from edge.runtime.media.video import files, frames
from edge.runtime.media.video.files import VideoFile
from tests.test_images import SCENE, decode, distance, encoded
from tests.videos import numbered, numbers_in, packet_places, played, write_video

FRAMES = [numbered(number) for number in range(64)]
MIDDLES = list(range(4, 64, 8))
INTRA_REFRESH = {"x264-params": "intra-refresh=1"}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("clip") / "clip.mp4", FRAMES, muxing={"movflags": "faststart"})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("b-frames.mp4", {}),
        ("open-gop.mp4", {"options": {"x264-params": "open-gop=1:b-adapt=0"}}),
        ("fragmented.mp4", {"muxing": {"movflags": "frag_keyframe+empty_moov"}}),
        ("no-stamps.avi", {"options": {"x264-params": "b-adapt=0"}}),
        ("no-length.mkv", {"muxing": {"live": "1"}}),
        ("late-start.ts", {"stamps": range(5000, 5064)}),
        ("a: b?.flv", {}),
        ("raw.h264", {}),
        ("10-bit.mp4", {"pixels": "yuv420p10le"}),
        ("hevc.mov", {"codec": "libx265"}),
        ("vp9.webm", {"codec": "libvpx-vp9"}),
        ("av1.mp4", {"codec": "libsvtav1"}),
        ("mpeg4.avi", {"codec": "mpeg4"}),
        ("mpeg2.mpg", {"codec": "mpeg2video"}),
        ("mjpeg.avi", {"codec": "mjpeg", "pixels": "yuvj420p"}),
        ("raw.mjpeg", {"codec": "mjpeg", "pixels": "yuvj420p"}),
        ("studio.mxf", {"codec": "mpeg2video"}),
        ("raw.y4m", {"codec": "rawvideo"}),
        *((f"intra-refresh.{kind}", {"options": INTRA_REFRESH}) for kind in ("mp4", "ts", "avi", "h264")),
    ],
)
def test_frames_are_evenly_spaced(tmp_path, name, options, caplog):
    path = write_video(tmp_path / name, FRAMES, **options)
    assert numbers_in(read_video(path)) == MIDDLES
    assert numbers_in(read_video(path.read_bytes(), frames=64)) == list(range(64))
    assert numbers_in(read_video(path, 1)) == [32] and not caplog.text


@given(st.integers(1, 100))
def test_any_count_of_frames_from_a_file_or_an_array(clip, count):
    expected = [int(64 * (place + 0.5) / count + 1e-6) for place in range(count)]
    assert numbers_in(read_video(clip, count)) == numbers_in(read_video(np.stack(FRAMES), count)) == expected


def test_a_varying_rate_is_spaced_in_time_and_not_by_count(tmp_path):
    stamps = [*range(32), *range(32, 128, 16), 127]
    path = write_video(tmp_path / "slow.mp4", [numbered(stamp) for stamp in stamps], stamps=stamps)
    assert numbers_in(read_video(path, 4)) == pytest.approx([16, 48, 80, 112], abs=1)


def test_what_an_edit_list_hides_is_left_out(tmp_path):
    path = write_video(tmp_path / "trimmed.mp4", FRAMES, stamps=range(-16, 48))
    assert numbers_in(read_video(path, 4)) == [22, 34, 46, 58]


def test_only_the_frames_that_are_needed_are_decoded(clip, monkeypatch):
    monkeypatch.setattr(files, "_KEPT_BYTES", 0)
    with VideoFile(clip) as video:
        runs = list(video.timeline.runs([13, 50]))
        assert [run.first for run in runs] == [12, 48] and all(run.last - run.first < 6 for run in runs)
        assert numbers_in(video.clip(8, None)) == MIDDLES


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_phone_video_is_upright(tmp_path, degrees, mirrored):
    stored = np.rot90(SCENE[:, ::-1] if mirrored else SCENE, -degrees // 90)
    path = write_video(tmp_path / "a.mov", [stored.copy()], turn=(degrees, mirrored), options={"crf": "5"})
    assert distance(read_video(path, 1)[0], SCENE) < 3
    assert distance(Clips(64, 1).read(path)[0], model_pixels(SCENE, 64)) < 3


@pytest.mark.parametrize("matrix", ["ITU601", "ITU709"])
@pytest.mark.parametrize("levels", ["MPEG", "JPEG"])
@pytest.mark.parametrize("pixels", ["yuv420p", "yuv420p10le"])
def test_colours_are_right_at_odd_sizes(tmp_path, matrix, levels, pixels):
    flat = np.full((45, 67, 3), (20, 200, 90), np.uint8)
    colour = {"dst_colorspace": matrix, "dst_color_range": levels}
    path = write_video(tmp_path / "a.mkv", [flat], "ffv1", pixels=pixels, colour=colour)
    assert read_video(path).shape == (8, 45, 67, 3) and np.abs(read_video(path) - flat.astype(int)).max() <= 3


def test_the_feed_resizes_as_it_does_for_photos(tmp_path):
    path = write_video(tmp_path / "a.mp4", [SCENE])
    assert distance(Clips(64, 1).read(path)[0], model_pixels(read_video(path, 1)[0], 64)) < 1


def test_sound_alone_is_refused_and_longer_sound_is_no_cut(tmp_path):
    for name, pictures in (("song.mkv", []), ("talk.mkv", FRAMES[:8])):
        with av.open(str(tmp_path / name), "w") as container:
            video = container.add_stream("libx264", 25, width=160, height=96) if pictures else None
            sound = container.add_stream("pcm_s16le", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 24_000), np.int16), "s16", "mono")
            silence.sample_rate = 8000
            container.mux(sound.encode(silence))
            for frame in [*map(av.VideoFrame.from_ndarray, pictures), None] if video else []:
                container.mux(video.encode(frame))
    assert numbers_in(read_video(tmp_path / "talk.mkv")) == list(range(8))
    with pytest.raises(InputError, match="sound but no video"):
        read_video(tmp_path / "song.mkv")


def test_what_is_no_video_is_refused_by_cause(tmp_path, clip, monkeypatch):
    for source, cause in [
        (b"", "empty"),
        (b"some text\n" * 500, "not a video"),
        (tmp_path / "absent.mp4", "No such file"),
        (tmp_path, "not a regular file"),
        (SCENE, r"\(T, H, W, 3\)"),
        (None, "expected a path"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_video(source)
    monkeypatch.setattr(frames, "MAX_PIXELS", 1000)
    with pytest.raises(InputError, match="160 x 96, over the limit"):
        read_video(clip)


def test_a_playlist_cannot_open_other_files_or_addresses(tmp_path, clip):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        (tmp_path / "a.mp4").write_bytes(clip.read_bytes())
        (tmp_path / "b.m3u8").write_text(
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{address}\n#EXT-X-ENDLIST\n"
        )
        (tmp_path / "c.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
        for name in ("b.m3u8", "c.mp4"):
            with pytest.raises(InputError, match="not a video"):
                read_video(tmp_path / name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@given(st.floats(0, 1), st.binary(min_size=1, max_size=8))
def test_damage_to_the_pictures_leaves_the_frames_before_it_and_after_the_next_keyframe(clip, place, junk):
    data = clip.read_bytes()
    places = packet_places(data)
    position = int(places[24] + place * (places[36] - places[24] - len(junk)))
    found = numbers_in(Clips(80, 8).read(data[:position] + junk + data[position + len(junk) :]))
    assert found[:3] + found[4:] == MIDDLES[:3] + MIDDLES[4:]


@given(st.floats(0, 1), st.binary(min_size=1, max_size=8))
def test_a_damaged_header_is_refused_only_if_ffmpeg_cannot_play_the_file(clip, place, junk):
    data = clip.read_bytes()
    position = int(place * (packet_places(data)[0] - len(junk)))
    data = data[:position] + junk + data[position + len(junk) :]
    try:
        assert Clips(64, 4).read(data).shape == (4, 64, 64, 3)
    except InputError as error:
        assert len(str(error).splitlines()) == 1
        with pytest.raises((av.FFmpegError, IndexError, ValueError, AttributeError)):
            played(data)


def test_windows_cover_a_file(clip):
    with VideoFile(clip) as video:
        windows = list(video.windows(0.8, 2, 80))
    assert [(w.start, w.end) for w in windows] == [(0, 0.8), (0.8, 1.6), (1.6, pytest.approx(2.56))]
    assert [numbers_in(window.pixels) for window in windows] == [[5, 15], [25, 35], [46, 58]]


def test_features_are_spread_and_checked(tmp_path, clip):
    media, values = FrameFeatures(width=3, count=2), np.arange(12.0).reshape(4, 3)
    np.save(tmp_path / "a.npy", values)
    for source in (tmp_path / "a.npy", (tmp_path / "a.npy").read_bytes(), values):
        assert np.array_equal(media.read(source), values[[1, 3]])
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    for source, cause in [
        (values.T, "4 features in a row, and the model takes 3"),
        (values * np.nan, "not finite"),
        (values[0], r"\(rows, width\)"),
        (clip, "not a whole .npy"),
        (tmp_path / "pickled.npy", "not a whole .npy"),
        ((tmp_path / "a.npy").read_bytes()[:-9], "not a whole .npy"),
    ]:
        with pytest.raises(InputError, match=cause):
            media.read(source)


@pytest.mark.parametrize("device", [None, pytest.param(0, marks=pytest.mark.gpu)])
def test_dali_matches_the_host_and_leaves_it_the_rest(tmp_path, clip, device, caplog):
    pytest.importorskip("nvidia.dali")
    tinted = [numbered(number, (160, 144)) // 2 + np.uint8([90, 20, 40]) for number in range(40)]
    variants = [{}, {"stamps": [*range(20), *range(20, 100, 4)]}, {"colour": {"dst_colorspace": "ITU709"}}]
    sources = [write_video(tmp_path / f"{i}.webm", tinted, "libvpx-vp9", **v) for i, v in enumerate(variants)]
    sources += [write_video(tmp_path / "turned.mp4", tinted, "libvpx-vp9", turn=(90, False)), clip]
    sources += [write_video(tmp_path / "short.webm", tinted[:2], "libvpx-vp9")]
    media = Clips(64, 4)
    with closing(open_feed("dali", media, 8, device)) as feed:
        assert device is not None or feed.kinds == [("vp9", BT601)]  # On a CPU, DALI has no other decoder.
        assert [bool(feed._sample(source, 10**9)) for source in sources] == [
            True,
            True,
            False,
            False,
            False,
            True,
        ]
        pixels, errors = decode(feed, [*sources, b"junk"])
    assert errors.keys() == {6} and not caplog.text
    for found, source in zip(pixels, sources, strict=False):
        assert distance(found, media.read(source)) < feed.tolerance


def test_a_title_that_is_not_utf_8_does_no_harm(tmp_path):
    data = write_video(tmp_path / "a.avi", [numbered(n) for n in range(4)], "mpeg4").read_bytes()
    assert b"Lavf" in data
    assert numbers_in(read_video(data.replace(b"Lavf", b"Caf\xe9"), 4)) == [0, 1, 2, 3]


def test_an_interlaced_frame_shows_one_moment(tmp_path):
    woven = numbered(5)
    woven[1::2] = numbered(10)[1::2]
    path = write_video(tmp_path / "a.mp4", [woven], options={"x264-params": "bff=1", "crf": "5"})
    assert distance(read_video(path, 1)[0], numbered(10)) < 4


@pytest.mark.parametrize("file_format", ["PNG", "WEBP", "AVIF", "GIF"])
def test_an_animation_is_a_clip_that_keeps_its_times(file_format):
    first, *others = map(Image.fromarray, FRAMES[:4])
    data = encoded(first, file_format, save_all=True, append_images=others, duration=[100, 500, 100, 100])
    assert numbers_in(read_video(data)) == [0, 1, 1, 1, 1, 1, 2, 3]
    clip = PhotosOrClips(80, 8).read(data)
    assert clip.seconds == pytest.approx(0.8) and numbers_in(clip) == [0, 1, 1, 1, 1, 1, 2, 3]
    with closing(open_feed("host", Images(80), 1, None)) as feed:
        assert feed.submit([data])().notes == {0: "only the first of its pictures is read"}


def test_a_cut_animation_plays_what_it_has(caplog):
    first, *others = map(Image.fromarray, FRAMES[:8])
    data = encoded(first, "PNG", save_all=True, append_images=others)
    assert numbers_in(read_video(data[: data.rindex(b"fdAT") + 20], 7)) == list(range(7))
    assert "it ends early, after 7 of 8 frames" in caplog.text


def test_a_run_of_jpegs_is_a_clip_and_a_photo_with_a_depth_map_is_not(tmp_path):
    media, jpegs = PhotosOrClips(80, 4), [encoded(frame, "JPEG") for frame in FRAMES[:4]]
    (tmp_path / "camera.jpg").write_bytes(b"\0\0\0".join(jpegs))
    assert numbers_in(media.read(tmp_path / "camera.jpg")) == [0, 1, 2, 3]
    pair = encoded(FRAMES[3], "MPO", save_all=True, append_images=[Image.fromarray(FRAMES[1])])
    for photo in (jpegs[3], pair, jpegs[3] + encoded(SCENE, "JPEG")):
        assert numbers_in(media.read(photo)) == [3]
    with pytest.raises(InputError, match="still picture"):
        read_video(encoded(SCENE, "WEBP"))
