"""Inputs that nothing was tuned on, made from a folder of ordinary photos."""

import csv
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from edge.datasets.files import files_in
from edge.datasets.questions import STOCK_QUESTIONS
from edge.runtime.media import Images
from edge.runtime.media.images import read_image


def _enlarged(file: str, width: int, height: int, grain: float) -> np.ndarray:
    """A sensor's noise is what makes a large photo slow to decode."""
    pixels = np.asarray(Image.fromarray(read_image(file)).resize((width, height), Image.Resampling.BICUBIC))
    noise = grain * np.random.default_rng(0).standard_normal((height, width, 1), np.float32)
    return (pixels + noise).clip(0, 255).astype(np.uint8)


def large_photos(photos: Path, out: Path) -> None:
    """12 megapixels, of about 3 MB."""
    for number, file in enumerate(islice(files_in(photos, Images.suffixes), 8)):
        Image.fromarray(_enlarged(file, 4032, 3024, 4)).save(out / f"{number}.jpg", quality=92)


def large_clips(photos: Path, out: Path) -> None:
    """Six seconds of 1080p H.264 at 8 Mbit/s, with a keyframe every two."""
    for number, file in enumerate(islice(files_in(photos, Images.suffixes), 4)):
        scene = _enlarged(file, 1920 + 540, 1080, 4)
        with av.open(out / f"{number}.mp4", "w") as container:
            options = {"preset": "veryfast", "g": "60", "b": "8M"}
            stream: Any = container.add_stream("libx264", 30, options, width=1920, height=1080)
            for left in range(0, 540, 3):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(scene[:, left : left + 1920]))
                container.mux(stream.encode(frame))
            container.mux(stream.encode())


def long_questions(photos: Path, out: Path) -> None:
    """Of about 50 words."""
    with (out / "rows.csv").open("w", newline="") as file:
        rows = (
            (Path(name).absolute(), " ".join(STOCK_QUESTIONS)) for name in files_in(photos, Images.suffixes)
        )
        csv.writer(file).writerows([("image", "question"), *rows])
