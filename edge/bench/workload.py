"""The images and questions that a benchmark runs on."""

from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from edge.bench.systems import Workload
from edge.datasets.examples import STOCK_QUESTIONS, by_image, read_unlabelled
from edge.runtime.errors import EdgeError, InputError
from edge.runtime.images import model_pixels

_MAX_IMAGES = 256


def load_workload(data: Path | None, scratch: Path, image_size: int) -> Workload:
    """The readable images of `data`, or made-up 640 x 480 JPEGs, each with one question."""
    groups = by_image(read_unlabelled(data or _made_up_photos(scratch)))
    requests, pixels = [], []
    for (image, examples), stock in islice(zip(groups.items(), cycle(STOCK_QUESTIONS)), _MAX_IMAGES):
        try:
            pixels.append(model_pixels(image, image_size))
        except InputError:
            continue
        requests.append((str(image), examples[0].question or stock))
    if not requests:
        raise EdgeError(f"{data} has no image that can be read")
    return Workload(requests, np.stack(pixels))


def _made_up_photos(folder: Path) -> Path:
    random = np.random.default_rng(0)
    for index in range(16):
        coarse = Image.fromarray(random.integers(0, 256, (120, 160, 3), np.uint8))
        coarse.resize((640, 480), Image.Resampling.BICUBIC).save(folder / f"{index}.jpg", quality=85)
    return folder
