"""Brings pictures of 16 or 32 bits to 8. Few files say which part of their range the camera used."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import ExifTags, Image

_WHITES = [2**bits - 1 for bits in (8, 10, 12, 14, 16, 24, 32)]
_LEAST_SHARE = 1 / 3
"""Values that cover less of their range than this are measurements, such as temperatures."""
_OUTLIERS = 0.001
_SAMPLES = 1 << 20
_WHITE_IS_ZERO, _UNSIGNED = 0, 1
"""Values of TIFF's tags."""
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")


def to_8_bits(values: np.ndarray) -> np.ndarray:
    """Scales by the least usual depth that holds the values, or stretches those that cover little of it."""
    if values.shape[2:] == (4,):
        return np.dstack([to_8_bits(values[..., :3]), (values[..., 3] >> 8).astype(np.uint8)])
    if values.dtype.kind == "u" and values.itemsize == 2 and not (values % 257).any():
        return (values >> 8).astype(np.uint8)  # It was made from 8 bits, so even a dark picture is exact.
    black, white = _black_and_white(values)
    exact: np.ndarray = values.astype(np.float64 if values.itemsize > 2 else np.float32)
    scaled = (exact - black) / (white - black)
    return np.rint(255 * np.nan_to_num(scaled.clip(0, 1))).astype(np.uint8)


def deep_grey(image: Image.Image) -> Image.Image | None:
    """At 8 bits, if it is grey and has more."""
    if not image.mode.startswith(("I", "F")):
        return None
    values, tags = np.asarray(image), getattr(image, "tag_v2", None)
    if tags and image.mode == "I" and tags.get(ExifTags.Base.SampleFormat, (_UNSIGNED,))[0] == _UNSIGNED:
        values = values.view(np.uint32)
    levels = to_8_bits(values)
    if tags and tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        levels = 255 - levels  # Pillow does this only for 8 bits or fewer.
    if "transparency" in image.info:
        levels[values == image.info["transparency"]] = 255
    return _like(image, levels)


def deep_colour(image: Any, reopen: Callable[[], Any]) -> Image.Image | None:
    """At 8 bits, if it is a file not yet decoded that has 16 for each colour.

    Pillow keeps only the high byte of each. Told that the bytes are the other way round, it keeps the low.
    """
    if image.format not in ("PNG", "TIFF", "PPM") or not image.tile:
        return None
    tiles = image.tile
    if tiles[0].codec_name == "ppm" and tiles[0].args == ("RGB", 65535):
        tiles = [tiles[0]._replace(codec_name="raw", args="RGB;16B")]
    if not (found := _DEEP_COLOUR.fullmatch(_raw_mode(tiles[0]))):
        return None
    swapped = found[1] + ("L" if found[2] == "B" else "B")
    with reopen() as twin:
        image.tile, twin.tile = tiles, [_with_raw_mode(tile, swapped) for tile in tiles]
        values = np.asarray(image).astype(np.uint16) << 8 | np.asarray(twin)
    return _like(image, to_8_bits(values))


def _raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else tile.args[0]


def _with_raw_mode(tile: Any, raw_mode: str) -> Any:
    return tile._replace(args=raw_mode if isinstance(tile.args, str) else (raw_mode, *tile.args[1:]))


def _like(image: Image.Image, levels: np.ndarray) -> Image.Image:
    """These pixels, with the image's orientation."""
    result = Image.fromarray(levels)
    result.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return result


def _black_and_white(values: np.ndarray) -> tuple[float, float]:
    low, high = _extremes(values)
    whites = [1, *_WHITES] if values.dtype.kind == "f" else _WHITES
    white = next((white for white in whites if high <= white), high)
    stretched = low < high and (low < 0 or high - low < _LEAST_SHARE * white)
    return (low, high) if stretched else (0, white)


def _extremes(values: np.ndarray) -> tuple[float, float]:
    """The least and the greatest, but for dead pixels: a few that lie far from all the others."""
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values.ravel()
    if not finite.size:
        return 0, 0
    sample = finite[:: finite.size // _SAMPLES | 1].astype(np.float64)
    low, high = np.quantile(sample, [_OUTLIERS, 1 - _OUTLIERS])
    if spread := high - low:
        finite = finite[(low - spread <= finite) & (finite <= high + spread)]
    return float(finite.min()), float(finite.max())
