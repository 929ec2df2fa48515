"""Times our readers beside their peers, from a file to a model's pixels, on one thread.

python -m benchmarks.decoding --photos FOLDER --clips FOLDER

Each peer has its own reader and its own antialiased resize. One that is not installed is listed as skipped.
The error is the mean difference from a plain decode and Pillow's resize, in levels of 255. For clips, it
includes what moved between the exact time and that of the frame taken.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from edge.datasets.files import files_in
from edge.runtime import read_image, read_video
from edge.runtime.media import Clips, Images, Media

Reader = Callable[[str], np.ndarray]

SIZE, FRAMES, ROUNDS = 224, 8, 3


def libjpeg_turbo(path: str) -> np.ndarray:
    """Its smallest scaled decode that covers the model's size, with its fast settings, and then OpenCV."""
    import cv2
    import simplejpeg

    cv2.setNumThreads(1)
    pixels = simplejpeg.decode_jpeg(
        Path(path).read_bytes(), fastdct=True, fastupsample=True, min_height=SIZE, min_width=SIZE
    )
    return cv2.resize(pixels, (SIZE, SIZE), interpolation=cv2.INTER_AREA)


def torchcodec_photo(path: str) -> np.ndarray:
    import torch
    from torchcodec.decoders import decode_image

    torch.set_num_threads(1)
    resized = torch.nn.functional.interpolate(decode_image(path)[None], SIZE, mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def torchcodec_clip(path: str, numbers: Sequence[int] | None = None) -> np.ndarray:
    """It trusts the header in place of scanning the file, and resizes as it converts."""
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    video = VideoDecoder(
        path,
        dimension_order="NHWC",
        num_ffmpeg_threads=1,
        seek_mode="approximate",
        transforms=[Resize((SIZE, SIZE))],
    )
    return video.get_frames_at(numbers or _middles(len(video))).data.numpy()


def decord_clip(path: str) -> np.ndarray:
    from decord import VideoReader

    video = VideoReader(path, width=SIZE, height=SIZE, num_threads=1)
    return video.get_batch(_middles(len(video))).asnumpy()


def _middles(length: int) -> list[int]:
    return [int(length * (part + 0.5) / FRAMES) for part in range(FRAMES)]


@cache
def _our_frames(path: str) -> list[int]:
    """The first round fills the cache, so the best round does not pay for the choice."""
    from edge.runtime.media.video.opening import open_video

    with open_video(path) as video:
        return video.sample(FRAMES).tolist()


def plain_photo(path: str) -> np.ndarray:
    return _stretched(read_image(path))


def plain_clip(path: str) -> np.ndarray:
    return np.stack([_stretched(frame) for frame in read_video(path, FRAMES)])


def _stretched(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize((SIZE, SIZE), Image.Resampling.BILINEAR))


PHOTO_PEERS: dict[str, Reader] = {"libjpeg-turbo": libjpeg_turbo, "torchcodec": torchcodec_photo}
CLIP_PEERS: dict[str, Reader] = {
    "torchcodec": torchcodec_clip,
    "torchcodec, given our frames": lambda path: torchcodec_clip(path, _our_frames(path)),
    "decord": decord_clip,
}


def measure(read: Reader, files: list[str], expected: np.ndarray) -> tuple[float, float]:
    """The processor's milliseconds for a file in the best round, and the error."""
    rounds = []
    for _ in range(ROUNDS):
        start = time.process_time()
        found = [read(file) for file in files]
        rounds.append(time.process_time() - start)
    return 1000 * min(rounds) / len(files), float(np.abs(np.stack(found) - expected).mean())


def rows(folder: Path, media: Media, plain: Reader, peers: dict[str, Reader], count: int) -> Iterator[str]:
    files = list(islice(files_in(folder, media.suffixes), count))
    if not files:
        raise SystemExit(f"error: {folder} has no {media.noun}s")
    expected = np.stack([plain(file) for file in files]).astype(np.int16)
    ours, error = measure(media.read, files, expected)
    label = f"{folder.name} ({len(files)})"
    yield f"| {label} | edge | {ours:.1f} | | {error:.2f} |"
    for name, read in peers.items():
        try:
            theirs, error = measure(read, files, expected)
        except ModuleNotFoundError as missing:
            yield f"| {label} | {name} | skipped: {missing.name} is not installed | | |"
        else:
            yield f"| {label} | {name} | {theirs:.1f} | {theirs / ours:.2f} | {error:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, action="append", default=[], help="a folder of JPEGs")
    parser.add_argument("--clips", type=Path, action="append", default=[], help="a folder of videos")
    parser.add_argument("--files", type=int, default=4, help="how many to take from each folder")
    parser.add_argument("--no-peers", action="store_true", help="to compare two versions of edge")
    options = parser.parse_args()
    if not (options.photos or options.clips):
        parser.error("give --photos or --clips")
    cases = [(folder, Images(SIZE), plain_photo, PHOTO_PEERS) for folder in options.photos]
    cases += [(folder, Clips(SIZE, FRAMES), plain_clip, CLIP_PEERS) for folder in options.clips]
    print("| Files | Reader | ms a file | Times ours | Error |\n|---|---|---|---|---|")
    for folder, media, plain, peers in cases:
        for row in rows(folder, media, plain, {} if options.no_peers else peers, options.files):
            print(row, flush=True)


if __name__ == "__main__":
    main()
