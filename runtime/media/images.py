"""Turns whatever a user calls an image into upright sRGB."""

import io
import math
import os
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from edge.runtime.errors import InputError, one_line
from edge.runtime.media import jpeg
from edge.runtime.media.colour import Cicp, to_srgb
from edge.runtime.media.depth import deep_colour, deep_grey, to_8_bits
from edge.runtime.media.notes import noted
from edge.runtime.media.sources import ENCODED, file_length, host_array, read_bytes

MAX_PIXELS = 160_000_000
MAX_BYTES = 1 << 30
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
"""These decoders and HEIC's may see a user's file. Pillow has others, one of which starts Ghostscript."""
ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
FRAME_BYTES = 8 << 20
"""How far into a JPEG a second frame is looked for."""

_DRAFT_MARGIN = 1.5
"""A JPEG is decoded at reduced size only while it stays this many times the size that the model takes."""

Box = tuple[float, float, float, float]
Resize = Callable[[Image.Image, Box | None], Image.Image]
"""It resizes the part of an image that lies in the box, or else all of it."""


def read_image(source: Any) -> np.ndarray:
    """Upright RGB, uint8 `(H, W, 3)`, from a path, encoded bytes, a PIL image, or an array on any device."""
    with open_image(source) as image:
        return np.array(_decoded(image, source))


def model_pixels(source: Any, size: int, filter: str = "bilinear") -> np.ndarray:
    """The whole picture, stretched to uint8 `(size, size, 3)`: what training and every feed give a model."""

    def stretch(image: Image.Image, box: Box | None) -> Image.Image:
        return image.resize((size, size), Image.Resampling[filter.upper()], box)

    with open_image(source) as image:
        own = image is not source
        several = own and (is_animation(image) or (image.format == "TIFF" and image.is_animated))
        side = math.ceil(_DRAFT_MARGIN * size) if own else None
        pixels = np.asarray(_decoded(image, source, stretch, side))
        return noted(pixels, "only the first of its pictures is read" if several else None)


def small_image(source: Any, side: int) -> Image.Image:
    """Upright RGB that fits in a square, for a person to see."""
    with open_image(source) as image:
        return _decoded(image, source, lambda full, _: ImageOps.contain(full, (side, side)), side)


def is_animation(image: Image.Image) -> bool:
    return image.format in ANIMATED_FORMATS and getattr(image, "is_animated", False)


def is_photo(source: Any) -> bool:
    """Whether a file starts as a still image does. An animation is a clip, and so is a run of JPEGs."""
    try:
        with _open_file(source) as image:
            if image.format == "JPEG":
                return not jpeg.is_motion_jpeg(read_bytes(source, FRAME_BYTES))
            return not is_animation(image)
    except Exception as error:  # What is wrong with the file is for its reader to say.
        return isinstance(error, Image.DecompressionBombError)


@contextmanager
def open_image(source: Any) -> Iterator[Any]:
    """Reads the header and applies the limits. Any failure to decode, here or inside, is an InputError."""
    try:
        if isinstance(source, ENCODED):
            with _open_file(source) as image:
                _check_size(*image.size)
                yield image
        else:
            picture = source if isinstance(source, Image.Image) else _from_array(source)
            _check_size(*picture.size)
            yield picture
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"not an image in a supported format ({', '.join(FORMATS)}, HEIC)") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"the image is over the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's decoders raise a dozen types for damaged data.
        cause = getattr(error, "strerror", None) or one_line(error)
        raise InputError(f"cannot read the image: {cause}") from error


def _open_file(source: Any) -> ImageFile.ImageFile:
    if (length := file_length(source)) > MAX_BYTES:
        raise InputError(f"the file has {length:,} bytes, over the limit of {MAX_BYTES:,}")
    try:
        return Image.open(_as_file(source), formats=FORMATS)
    except UnidentifiedImageError:
        if read_bytes(source, 4, 4) != b"ftyp":
            raise
    _register_heif()  # Its library is loaded only for a file that may need it.
    return Image.open(_as_file(source), formats=["HEIF"])


def _as_file(source: Any) -> Any:
    return Path(source) if isinstance(source, (str, os.PathLike)) else io.BytesIO(source)


@cache
def _register_heif() -> None:
    from pi_heif import register_heif_opener

    register_heif_opener()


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
    array = array if array.dtype == np.uint8 else to_8_bits(array)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _decoded(
    image: Image.Image, source: Any, resize: Resize | None = None, least_side: int | None = None
) -> Image.Image:
    """Colours are converted last, when there are fewest pixels."""
    profile = image.info.get("icc_profile")
    space = None if profile else _colour_space(image, source)
    image, box = _loaded(image, source, least_side)
    if resize and box:  # The box is of the picture as it is stored, so it is turned afterwards.
        image = _upright(resize(image, box))
    else:
        image = _opaque(_upright(image))
        image = resize(image, None) if resize else image
    image = to_srgb(image, profile)
    return Image.fromarray(space.to_sdr(np.asarray(image))) if space and not space.is_ordinary else image


def _loaded(image: Image.Image, source: Any, least_side: int | None) -> tuple[Image.Image, Box | None]:
    """At 8 bits, and with its box if it is a JPEG that was reduced."""
    if isinstance(source, ENCODED) and (deep := deep_colour(image, lambda: _open_file(source))):
        return deep, None
    box = _reduce(image, least_side)
    try:
        image.load()
    except OSError:
        is_jpeg = image.format == "JPEG" and isinstance(source, ENCODED)
        if not (whole := is_jpeg and jpeg.with_end_marker(read_bytes(source))):
            raise
        image = _open_file(whole)
        box = _reduce(image, least_side)
    return deep_grey(image) or image, box


def _reduce(image: Image.Image, least_side: int | None) -> Box | None:
    """Has a JPEG decoded at 1/2, 1/4 or 1/8 of its size, while both its sides stay `least_side` or more.

    The sides are then rounded up. The box is the part that the picture really covers.
    """
    full_size = image.size
    drafted = image.draft(None, (least_side, least_side)) if least_side else None
    return drafted[1] if drafted and image.size != full_size else None


def _upright(image: Image.Image) -> Image.Image:
    turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
    return ImageOps.exif_transpose(image) if turned else image


def _opaque(image: Image.Image) -> Image.Image:
    """On white, in one of the modes that a colour profile can describe."""
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _colour_space(image: Image.Image, source: Any) -> Cicp | None:
    """What a HEIC or AVIF file states in place of a profile. Pillow does not pass on AVIF's."""
    if stated := image.info.get("nclx_profile"):
        return Cicp(stated["color_primaries"], stated["transfer_characteristics"])
    if image.format == "AVIF" and isinstance(source, ENCODED):
        box = re.search(rb"colrnclx(....)", read_bytes(source, 4096), re.DOTALL)
        return Cicp(*struct.unpack(">HH", box[1])) if box else None
    return None
