"""The kinds of input that a model can look at, each with the way to read one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from edge.runtime.errors import InputError
from edge.runtime.media.features import open_features, open_regions
from edge.runtime.media.images import is_photo, model_pixels, open_image, read_image
from edge.runtime.media.notes import Noted, log_note, note_of, noted
from edge.runtime.media.sources import ENCODED, FrameFiles, host_array
from edge.runtime.media.video.recording import evenly_spaced

if TYPE_CHECKING:
    from edge.runtime.bundle import Preprocessing

MAX_FRAMES = 1024
_ARRAY_RATE = 24
"""The frames a second that an array is taken to have."""
_MAX_FEATURE = 60_000
"""FP16 must hold it."""


def read_video(source: Any, frames: int = 8) -> np.ndarray:
    """Upright RGB, uint8 `(frames, H, W, 3)`, evenly spaced in time. A short clip repeats its frames.

    `source` is a path, encoded bytes, or an array `(T, H, W, 3)` on any device.
    """
    if not 1 <= frames <= MAX_FRAMES:
        raise InputError(f"frames must be from 1 to {MAX_FRAMES}, not {frames}")
    clip = _clip(source, frames, None, threads=0)
    log_note(source, clip.note)
    return np.asarray(clip)


class Media(ABC):
    noun: ClassVar[str]
    column: ClassVar[str]
    """The name of its column in a ROWS file, and of the `encode` stage's input."""
    other_column: ClassVar[str] = ""
    suffixes: ClassVar[str]
    """In a folder, such files are taken unseen, so that a damaged one is reported."""
    dtype: ClassVar[type] = np.uint8

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Of what `read` gives."""

    @abstractmethod
    def read(self, source: Any, threads: int = 1) -> np.ndarray:
        """One input as the model takes it. Any fault in it is an InputError."""

    def recognizes(self, path: str) -> bool:
        """Whether a file with some other suffix holds this kind of input."""
        return False

    def is_one(self, source: Any) -> bool:
        """False for a list, an iterator, or an array with a batch axis."""
        if hasattr(source, "shape") and not isinstance(source, ENCODED):
            return len(source.shape) != len(self.shape) + 1
        return isinstance(source, ENCODED) or not hasattr(source, "__iter__")


@dataclass(frozen=True)
class Images(Media):
    size: int
    filter: str = "bilinear"

    noun = column = "image"
    suffixes = ".jpg .jpeg .jpe .jfif .png .webp .avif .tif .tiff .gif .bmp .ppm .pgm .jp2 .heic .heif .hif"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size, self.size, 3

    def read(self, source: Any, threads: int = 1) -> np.ndarray:
        return model_pixels(source, self.size, self.filter)

    def recognizes(self, path: str) -> bool:
        return _holds_image(path)


@dataclass(frozen=True)
class Clips(Media):
    size: int
    frames: int
    filter: str = "bilinear"

    noun = column = "video"
    suffixes = (
        ".mp4 .m4v .mov .3gp .mkv .webm .avi .ts .mts .m2ts .mpg .mpeg .vob .flv .wmv .asf .ogv .mxf .dv .dav"
        " .gif .apng .mjpeg .mjpg .ivf .y4m .h264 .264 .h265 .265 .hevc"
    )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.frames, self.size, self.size, 3

    def read(self, source: Any, threads: int = 1) -> np.ndarray:
        clip = _clip(source, self.frames, self.size, threads, self.filter)
        return noted(np.asarray(clip), clip.note)

    def recognizes(self, path: str) -> bool:
        from edge.runtime.media.video.opening import holds_video

        return holds_video(path)


class Timed(Noted):
    """A clip's frames as a model takes them, with its length."""

    seconds: float | None = None

    @classmethod
    def of(cls, frames: np.ndarray, seconds: float, note: str | None = None) -> "Timed":
        timed = frames.view(cls)
        timed.seconds, timed.note = seconds, note
        return timed


@dataclass(frozen=True)
class PhotosOrClips(Clips):
    """Told apart by their contents. A photo is read as one frame, and a clip as `Timed` frames."""

    noun, other_column = "image or video", "image"
    suffixes = f"{Images.suffixes} {Clips.suffixes}"

    def read(self, source: Any, threads: int = 1) -> np.ndarray:
        if isinstance(source, Timed) and source.seconds is not None:
            return source
        if _is_still(source):
            photo = model_pixels(source, self.size, self.filter)
            return noted(photo[None], note_of(photo))
        try:
            return _clip(source, self.frames, self.size, threads, self.filter)
        except InputError as error:
            raise InputError(str(error).replace("not a video", "not an image or a video")) from error

    def recognizes(self, path: str) -> bool:
        return _holds_image(path) or super().recognizes(path)


@dataclass(frozen=True)
class Features(Media):
    """What another program's network made of the pixels."""

    width: int
    count: int

    noun, dtype = "feature file", np.float32

    @abstractmethod
    def stored_width(self, source: Any) -> int: ...

    def _checked(self, values: np.ndarray) -> np.ndarray:
        if values.shape[1] != self.width:
            raise InputError(f"it has {values.shape[1]} features in a row, and the model takes {self.width}")
        if not (np.abs(values := np.asarray(values, np.float64)) <= _MAX_FEATURE).all():
            raise InputError(f"it has features that are not finite, or are beyond {_MAX_FEATURE:,}")
        return values.astype(self.dtype)


@dataclass(frozen=True)
class FrameFeatures(Features):
    column, suffixes = "video", ".npy"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, self.width

    def stored_width(self, source: Any) -> int:
        return open_features(source).shape[1]

    def read(self, source: Any, threads: int = 1) -> np.ndarray:
        return self._checked(_spread(open_features(source), self.count))


@dataclass(frozen=True)
class RegionFeatures(Features):
    """A row is a region's features and then its box. The first regions are taken, and too few repeat."""

    column, suffixes = "image", ".npz .npy"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, self.width + 4

    def stored_width(self, source: Any) -> int:
        return open_regions(source)[0].shape[1]

    def read(self, source: Any, threads: int = 1) -> np.ndarray:
        if isinstance(source, np.ndarray) and source.shape[1:] == self.shape[1:]:
            features, boxes = source[:, :-4], source[:, -4:]
        else:
            features, boxes = open_regions(source)
        rows = np.arange(self.count) % len(open_features(features))
        return np.hstack(
            [self._checked(features[rows]), np.nan_to_num(boxes[rows]).clip(0, 1)], dtype=self.dtype
        )


def media_of(preprocessing: "Preprocessing") -> Media:
    if preprocessing.regions:
        return RegionFeatures(preprocessing.features, preprocessing.regions)
    if preprocessing.features:
        return FrameFeatures(preprocessing.features, preprocessing.frames)
    if not preprocessing.frames:
        return Images(preprocessing.image_size, preprocessing.filter)
    kind = PhotosOrClips if preprocessing.photos else Clips
    return kind(preprocessing.image_size, preprocessing.frames, preprocessing.filter)


def _holds_image(path: str) -> bool:
    try:
        with open_image(path) as image:
            return image.format != "TIFF"  # So is a camera's raw file, of which Pillow reads the preview.
    except InputError:
        return False


def _is_still(source: Any) -> bool:
    if isinstance(source, ENCODED):
        return is_photo(source)
    return not isinstance(source, FrameFiles) and len(getattr(source, "shape", ())) < 4


def _clip(source: Any, count: int, size: int | None, threads: int, filter: str = "bilinear") -> Timed:
    if isinstance(source, ENCODED):
        from edge.runtime.media.video.opening import open_video

        with open_video(source, threads, filter) as video:
            return Timed.of(video.clip(count, size), video.schedule.duration, video.note)
    if isinstance(source, FrameFiles):
        frames, rate = np.array(source.files, object), source.fps
    else:
        frames, rate = host_array(source, "a path, bytes or an array of frames"), _ARRAY_RATE
        if frames.ndim != 4 or not len(frames):
            raise InputError(f"a video array must be (T, H, W, 3), not {frames.shape}")
    chosen = [model_pixels(f, size, filter) if size else read_image(f) for f in _spread(frames, count)]
    return Timed.of(np.stack(chosen), len(frames) / rate)


def _spread(frames: np.ndarray, count: int) -> np.ndarray:
    return frames[evenly_spaced(0, len(frames), count).astype(int)]
