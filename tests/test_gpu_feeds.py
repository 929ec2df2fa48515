"""The resize kernel and the feeds built on it. With no GPU, Pillow and PyAV stand in for the decoders."""

import io
import sys
import threading
from contextlib import closing
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import edge
from edge.cpp_ext.library import View
from edge.runtime import read_image
from edge.runtime.feeds import open_feed
from edge.runtime.feeds.plain import BT601, BT709, ENCODERS, plain_clip, plain_jpeg, small_clip
from edge.runtime.media import Clips, Images
from edge.runtime.media.images import model_pixels
from tests.conftest import COLOURS, HAS_GPU
from tests.test_colour import ADOBE_RGB, SRGB
from tests.test_images import SCENE, TO_STORED, decode, distance, encoded, oriented
from tests.videos import numbered, numbers_in, write_video

pytestmark = [pytest.mark.gpu] if HAS_GPU else []


class OnDevice:
    """The simulated GPU's memory is the host's."""

    def __init__(self, array):
        self.array, self.shape, self.__cuda_array_interface__ = array, array.shape, array.__array_interface__

    def cuda(self):
        return [self]


def on_device(array):
    if not HAS_GPU:
        return OnDevice(array)
    import torch

    return torch.tensor(array.copy()).cuda()


@pytest.fixture
def decoders(request, monkeypatch):
    """Returns the list of what the stand-ins decoded."""
    seen, lock = [], threading.Lock()
    if HAS_GPU:
        return request.getfixturevalue("gpu_library") and None
    request.getfixturevalue("driver")
    nvimgcodec = pytest.importorskip("nvidia.nvimgcodec")

    class Decoder:
        def __init__(self, device_id, max_num_cpu_threads, options):
            pass

        def decode(self, srcs, *, cuda_stream):
            seen.extend(srcs)
            assert all(nvimgcodec.CodeStream(file).codec_name == "jpeg" for file in srcs)
            return [None if b"\xff" * 16 in file else OnDevice(read_image(file)) for file in srcs]

    class SimpleDecoder:
        """Like some decoders, it takes every clip for BT.601."""

        def __init__(self, enc_file_path, gpu_id, cuda_context, cuda_stream, output_color_type):
            self.reconfigure_decoder(enc_file_path)

        def reconfigure_decoder(self, new_source):
            seen.append(new_source)
            with av.open(io.BytesIO(new_source)) as file:
                colours = {"src_colorspace": "ITU601", "dst_colorspace": "ITU601"}
                self.frames = [frame.to_ndarray(format="rgb24", **colours) for frame in file.decode(video=0)]

        def get_batch_frames_by_index(self, indices):
            return [OnDevice(self.frames[index]) for index in dict.fromkeys(indices)]

    emulated = request.getfixturevalue("emulated_library")
    resize = emulated.resize

    def one_at_a_time(*arguments):
        with lock:  # The emulator has one set of threads.
            resize(*arguments)

    monkeypatch.setattr(emulated, "resize", one_at_a_time)
    monkeypatch.setattr(nvimgcodec, "Decoder", Decoder)
    module = SimpleNamespace(SimpleDecoder=SimpleDecoder, OutputColorType=SimpleNamespace(RGB=1))
    monkeypatch.setitem(sys.modules, "PyNvVideoCodec", module)
    return seen


@given(
    st.integers(1, 90),
    st.integers(1, 90),
    st.integers(1, 24),
    st.sampled_from(["bilinear", "bicubic", "lanczos"]),
)
def test_the_kernel_resizes_as_pillow_does(emulated_library, height, width, size, filter):
    picture = np.random.default_rng(height).integers(64, 192, (height, width + 2, 3), np.uint8)[
        ::-1, 2:, ::-1
    ]
    out = np.zeros((size, size, 3), np.uint8)
    view = View(picture.ctypes.data, picture.shape, picture.strides, "uint8")
    emulated_library.resize([view], [out.ctypes.data], size, filter, 0)
    assert np.abs(out.astype(int) - model_pixels(picture, size, filter)).max() <= 1


def test_one_call_takes_more_pictures_than_one_launch(emulated_library):
    pictures, out = np.arange(70, dtype=np.uint8).repeat(3), np.zeros((70, 2, 2, 3), np.uint8)
    views = [View.dense(pictures.ctypes.data + 3 * row, (1, 1, 3), "uint8") for row in range(70)]
    emulated_library.resize(views, [row.ctypes.data for row in out], 2, "bilinear", 0)
    assert (np.arange(70) == out.T).all()


@given(st.integers(0, 700), st.binary(min_size=1, max_size=3))
def test_a_damaged_header_never_raises(position, junk):
    data = encoded(SCENE, "JPEG")
    data = data[:position] + junk + data[position + len(junk) :]
    assert plain_jpeg(data, 1 << 20) in (None, data)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_the_nvjpeg_peer_sees_the_same_pixels(photos):
    import torch

    from edge.bench.torch_peers import TorchvisionFeed

    feed = TorchvisionFeed(Images(64), torch.device("cuda" if HAS_GPU else "cpu"))
    assert distance(feed.submit([str(photos[0])])().pixels[0].cpu().numpy(), model_pixels(photos[0], 64)) < 1


def test_only_plain_jpegs_go_to_a_gpu(tmp_path):
    picture, xmp = Image.fromarray(SCENE), b'<x tiff:Orientation="6"/>'
    assert plain_jpeg(encoded(picture.convert("L"), "JPEG", progressive=True), 160 * 120)
    assert plain_jpeg(encoded(picture, "JPEG", icc_profile=SRGB), 160 * 120)
    others = [encoded(picture.convert("CMYK"), "JPEG"), encoded(picture, "JPEG", keep_rgb=True), tmp_path]
    others += [
        encoded(picture, "JPEG", xmp=xmp),
        encoded(picture, "JPEG", icc_profile=ADOBE_RGB),
        encoded(picture, "JPEG")[:-9],
        encoded(picture, "PNG"),
        "absent",
    ]
    assert not any(plain_jpeg(source, 160 * 120) for source in others)
    assert not plain_jpeg(encoded(picture, "JPEG"), 160 * 120 - 1)


def test_files_and_gpu_arrays_match_the_host_around_bad_files(decoders, caplog):
    pytest.importorskip("nvidia.nvimgcodec")
    good = encoded(SCENE, "JPEG")
    broken = good[: (tables := good.index(b"\xff\xc4")) + 5] + b"\xff" * 16 + good[tables + 21 :]
    sources = [*(oriented(turn, "JPEG") for turn in TO_STORED), oriented(6, "PNG"), SCENE, on_device(SCENE)]
    with closing(open_feed("nvidia", Images(32), 16, 0)) as feed:
        for bad, warns in ((b"junk", False), (broken, True)):
            pixels, errors = decode(feed, [*sources, bad])
            assert errors.keys() == {11} and bool(caplog.text) == warns
            assert all(distance(found, model_pixels(SCENE, 32)) < 2 for found in pixels[:11])
    assert decoders is None or decoders.count(sources[0]) == 4  # Last, beside the refused one.


def test_a_gpu_array_stays_on_the_gpu_and_its_memory_is_used_again(decoders, driver, bundle, photos):
    frame = np.zeros_like(read_image(photos[0]))

    def camera():
        for photo in photos[:4]:
            frame[:] = read_image(photo)
            yield OnDevice(frame)

    with edge.load(bundle, backend="tensorrt", feed="nvidia", batch_size=2, kernels=False) as vqa:
        # How much is in use at once depends on the threads' timing. This is enough for two passes, not three.
        rows = [vqa.feed.hold(OnDevice(frame)) for _ in range(8)]
        batches = [vqa.feed.submit(rows[:2])() for _ in range(4)]
        del rows, batches
        for _ in range(3):
            driver.calls.clear()
            assert [answer.text for answer in vqa.answer(camera(), "What colour is it?")] == [*COLOURS]
        assert not {"cuMemAlloc", "cuMemcpyDtoH"} & {*driver.calls}
    assert not driver.live


def test_clips_match_the_host_and_a_wrong_colour_matrix_is_found_out(decoders, tmp_path, caplog):
    if HAS_GPU:
        pytest.importorskip("PyNvVideoCodec")
    long, short = (
        write_video(tmp_path / f"{count}.mp4", [numbered(n, (160, 144)) for n in range(count)])
        for count in (32, 2)
    )
    media, high_definition = Clips(40, 4), small_clip("h264", BT709)
    with closing(open_feed("nvidia", media, 4, 0)) as feed:
        pixels, errors = decode(feed, [long, short, b"junk", high_definition])
    assert [numbers_in(clip) for clip in pixels[:2]] == [[4, 12, 20, 28], [0, 0, 1, 1]]
    assert errors.keys() == {2} and not caplog.text and distance(pixels[3], media.read(high_definition)) < 2
    assert decoders is None or decoders.count(high_definition) == 1


def is_plain(source):
    return plain_clip(source, 4, [(codec, BT601) for codec in ENCODERS], 10**9) is not None


def stripes(size=(160, 144)):
    return [numbered(number, size) for number in range(16)]


@pytest.mark.parametrize(
    ("name", "options", "plain"),
    [
        ("h264.mp4", {}, True),
        ("h264.avi", {"options": {"bf": "0"}}, True),
        ("hevc.mkv", {"codec": "libx265"}, True),
        ("vp9.webm", {"codec": "libvpx-vp9"}, True),
        ("raw.h264", {"options": {"bf": "0"}}, False),
        ("broadcast.ts", {}, False),
        ("interlaced.mp4", {"options": {"x264-params": "tff=1"}}, False),
        ("intra-refresh.mp4", {"options": {"x264-params": "intra-refresh=1"}}, False),
        ("hlg.mp4", {"space": (1, 18)}, False),
        ("p3.mp4", {"space": (12, 1)}, False),
    ],
)
def test_only_plain_clips_go_to_a_gpu(tmp_path, name, options, plain):
    assert is_plain(write_video(tmp_path / name, stripes(), **options)) == plain


def test_a_cut_or_damaged_clip_is_not_plain(tmp_path):
    data = write_video(tmp_path / "a.mp4", stripes(), muxing={"movflags": "faststart"}).read_bytes()
    assert is_plain(data) and not is_plain(data[:-40]) and not is_plain(data[:-300] + bytes(99) + data[-201:])


@pytest.mark.parametrize(("suffix", "codec"), [("ts", "libx264"), ("ts", "libx265"), ("webm", "libvpx-vp9")])
def test_a_clip_that_changes_size_is_not_plain(tmp_path, suffix, codec):
    def joined(*sizes):
        parts = [
            write_video(tmp_path / f"{n}.{suffix}", stripes(size), codec, range(16 * n, 16 * n + 16))
            for n, size in enumerate(sizes)
        ]
        with av.open(str(path := tmp_path / "joined.mkv"), "w") as output:
            for part in parts:
                with av.open(str(part)) as file:
                    if not output.streams:
                        stream = output.add_stream_from_template(file.streams.video[0])
                    for packet in (packet for packet in file.demux() if packet.size):
                        packet.pts += part != parts[0] and int(1 / packet.time_base)
                        packet.dts += part != parts[0] and int(1 / packet.time_base)
                        packet.stream = stream
                        output.mux(packet)
        return path

    assert is_plain(joined((160, 144), (160, 144)))
    assert not is_plain(changing := joined((160, 144), (192, 160)))
    assert numbers_in(Clips(40, 8).read(changing))[-1] > 8
