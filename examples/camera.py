"""Asks a question of a camera's newest frame, again and again, through GStreamer.

python examples/camera.py BUNDLE "Is there a person?" [csi | usb | test | an .mp4 file of H.264]
"""

import os
import subprocess
import sys
from collections.abc import Iterator

import numpy as np

import edge

WIDTH, HEIGHT = 640, 480
SOURCES = {
    "csi": "nvarguscamerasrc ! video/x-raw(memory:NVMM),format=NV12 ! nvvidconv",
    "usb": "v4l2src ! videoconvert ! videoscale",
    "test": "videotestsrc num-buffers=30 is-live=true",
}
HARDWARE_DECODER = "qtdemux ! h264parse ! nvv4l2decoder ! nvvidconv"


def frames(source: str) -> Iterator[np.ndarray]:
    """The queue holds one frame, so a slow model skips frames and never falls behind."""
    known = source in SOURCES
    start = (
        SOURCES[source].split()
        if known
        else ["filesrc", f"location={source}", "!", *HARDWARE_DECODER.split()]
    )
    end = (
        f"! video/x-raw,format=RGBA,width={WIDTH},height={HEIGHT} ! queue leaky=downstream max-size-buffers=1"
    )
    # Argus prints its settings, so the frames get a pipe of their own.
    read, write = os.pipe()
    command = ["gst-launch-1.0", "-q", *start, *end.split(), "!", "fdsink", f"fd={write}", "sync=true"]
    with (
        subprocess.Popen(command, stdout=sys.stderr, pass_fds=[write]) as camera,
        os.fdopen(read, "rb") as pipe,
    ):
        os.close(write)
        frame = np.empty((HEIGHT, WIDTH, 4), np.uint8)
        while pipe.readinto(frame.data) == frame.nbytes:
            yield frame[..., :3]
    sys.exit(camera.returncode)


if __name__ == "__main__":
    with edge.load(sys.argv[1], batch_size=1) as vqa:
        for picture in frames(sys.argv[3] if len(sys.argv) > 3 else "csi"):
            print(vqa.answer(picture, sys.argv[2]).text, flush=True)
