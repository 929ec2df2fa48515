"""Turns whatever a user calls an image into upright RGB."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from edge.runtime.errors import InputError, one_line
from edge.runtime.media.sources import ENCODED, file_length, host_array

MAX_PIXELS = 160_000_000
MAX_BYTES = 1 << 30
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
"""The decoders that may see a user's file. Pillow has others, one of which starts Ghostscript."""

_DRAFT_MARGIN = 2
"""A JPEG is decoded at reduced size only while it stays this many times the size that the model takes."""


def read_image(source: Any) -> np.ndarray:
    """Upright RGB, uint8 `(H, W, 3)`, from a path, encoded bytes, a PIL image, or an array on any device."""
    with open_image(source) as image:
        return np.array(_upright_rgb(image))


def model_pixels(source: Any, size: int, filter: str = "bilinear") -> np.ndarray:
    """The whole picture, stretched to uint8 `(size, size, 3)`: what training and every feed give a model."""
    with open_image(source) as image:
        if image is not source:
            image.draft(None, (_DRAFT_MARGIN * size, _DRAFT_MARGIN * size))
        return np.asarray(_upright_rgb(image).resize((size, size), Image.Resampling[filter.upper()]))


def small_image(source: Any, side: int) -> Image.Image:
    """Upright RGB that fits in a square, for a person to see."""
    with open_image(source) as image:
        image.draft(None, (side, side))
        return ImageOps.contain(_upright_rgb(image), (side, side))


def is_photo(source: Any) -> bool:
    """Whether a file starts as a still image does. An animated GIF is a clip."""
    try:
        with Image.open(_within_byte_limit(source), formats=FORMATS) as image:
            return not (image.format == "GIF" and getattr(image, "is_animated", False))
    except Exception as error:  # What is wrong with the file is for its reader to say.
        return isinstance(error, Image.DecompressionBombError)


@contextmanager
def open_image(source: Any) -> Iterator[Image.Image]:
    """Reads the header and applies the limits. Any failure to decode, here or inside, is an InputError."""
    try:
        if isinstance(source, ENCODED):
            with Image.open(_within_byte_limit(source), formats=FORMATS) as image:
                _check_size(*image.size)
                yield image
        else:
            picture = source if isinstance(source, Image.Image) else _from_array(source)
            _check_size(*picture.size)
            yield picture
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"not an image in a supported format ({', '.join(FORMATS)})") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"the image is over the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's decoders raise a dozen types for damaged data.
        cause = getattr(error, "strerror", None) or one_line(error)
        raise InputError(f"cannot read the image: {cause}") from error


def _within_byte_limit(source: Any) -> Path | io.BytesIO:
    if (length := file_length(source)) > MAX_BYTES:
        raise InputError(f"the file has {length:,} bytes, over the limit of {MAX_BYTES:,}")
    return Path(source) if isinstance(source, (str, os.PathLike)) else io.BytesIO(source)


def _check_size(width: int, height: int) -> None:
    if width * height == 0:
        raise InputError("the image has no pixels")
    if width * height > MAX_PIXELS:
        raise InputError(f"the image is {width} x {height}, over the limit of {MAX_PIXELS:,} pixels")


def _from_array(source: Any) -> Image.Image:
    array = host_array(source, "a path, bytes, a PIL image or an array")
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(f"an image array must be (H, W) or (H, W, 1, 3 or 4), not {array.shape}")
    if array.dtype not in (np.uint8, np.uint16):
        raise InputError(f"an image array must be uint8 or uint16, not {array.dtype}")
    _check_size(array.shape[1], array.shape[0])
    array = array if array.dtype == np.uint8 else _to_8_bits(array, 65535)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = Image.fromarray(_to_8_bits(np.asarray(image), 1 if image.mode == "F" else 65535))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(values: np.ndarray, white: int) -> np.ndarray:
    if not 0 <= values.min() <= values.max() <= white:
        raise InputError(f"the image has values outside 0 to {white}, so its white level is unknown")
    return np.rint(values * np.float32(255 / white)).astype(np.uint8)
