"""Writes videos whose frames say which frame they are, and serves them on loopback."""

import re
import socket
import struct
import threading
import time
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np

BITS = 10
QUICK = {
    "libx264": {"preset": "veryfast", "g": "12", "sc_threshold": "0"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:keyint=12:min-keyint=12:pools=none"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "g": "12"},
    "libsvtav1": {"preset": "12", "g": "12"},
    "mpeg4": {"g": "12", "bf": "2"},
    "mpeg2video": {"g": "12", "bf": "2"},
}


def numbered(number, size=(160, 96)):
    """Black and white stripes, one for each bit."""
    bits = (number >> (np.arange(size[0]) * BITS // size[0])) & 1
    return np.broadcast_to(255 * bits.astype(np.uint8)[:, None], (size[1], size[0], 3)).copy()


def numbers_in(frames):
    columns = ((np.arange(BITS) + 0.5) * frames.shape[2] / BITS).astype(int)
    return ((frames[:, frames.shape[1] // 2, columns, 1] > 127) @ (1 << np.arange(BITS))).tolist()


def write_video(path, frames, codec="libx264", stamps=None, pixels="yuv420p", options=None, **extra):
    """`stamps` count 25ths of a second. `extra` may hold `muxing` options, a `turn`, and `colour` tags."""
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w", options=extra.get("muxing")) as container:
        height, width, _ = frames[0].shape
        options = QUICK.get(codec, {}) | (options or {})
        stream = container.add_stream(codec, 25, options, width=width, height=height, pix_fmt=pixels)
        if turn := extra.get("turn"):
            stream.set_display_rotation(*turn)
        for stamp, rgb in zip(stamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(rgb).reformat(
                format=pixels, threads=1, **extra.get("colour", {})
            )
            if "colour" in extra and not stream.codec_context.is_open:
                stream.codec_context.colorspace = frame.colorspace
                stream.codec_context.color_range = frame.color_range
            frame.pts, frame.time_base = stamp, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


class Camera:
    """An RTSP server for one client at a time, which sends `scene(connection, frame)` until that is None."""

    def __init__(self, scene, speed=1.0):
        self._scene, self._period = scene, 1 / 25 / speed
        self._server = socket.create_server(("127.0.0.1", 0))
        self.host = f"127.0.0.1:{self._server.getsockname()[1]}"
        self.connections = 0
        threading.Thread(target=self._serve, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _serve(self):
        with suppress(OSError):
            while True:
                client, _ = self._server.accept()
                with client, suppress(OSError, av.FFmpegError):
                    if self._greet(client):
                        self.connections += 1
                        self._play(client)

    def _greet(self, client):
        description = "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=-\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\n"
        description += "a=rtpmap:96 H264/90000\r\na=fmtp:96 packetization-mode=1\r\na=control:video\r\n"
        while request := client.recv(4096).decode():
            body = description if request.startswith("DESCRIBE") else ""
            client.sendall(
                f"RTSP/1.0 200 OK\r\nCSeq: {re.search('CSeq: ([0-9]+)', request)[1]}\r\nSession: 1\r\n"
                "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\nContent-Type: application/sdp\r\n"
                f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            if request.startswith("PLAY"):
                return True
        return False

    def _play(self, client):
        class Interleaved:
            def write(self, packet):
                client.sendall(struct.pack(">cBH", b"$", 0, len(packet)) + bytes(packet))
                return len(packet)

        muxing = {"packetsize": "1400", "rtpflags": "skip_rtcp"}
        with av.open(Interleaved(), "w", "rtp", options=muxing) as container:
            height, width, _ = self._scene(self.connections, 0).shape
            options = {"preset": "ultrafast", "tune": "zerolatency", "g": "5"}
            stream = container.add_stream("libx264", 25, options, width=width, height=height)
            began, number = time.monotonic(), 0
            while (rgb := self._scene(self.connections, number)) is not None:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb)))
                number += 1
                time.sleep(max(began + number * self._period - time.monotonic(), 0))
