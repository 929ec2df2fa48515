"""Brings wide-gamut and HDR pixels to what an ordinary screen shows, which is what models learn from."""

import io
from functools import cache, lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

PQ, HLG, _SRGB = 16, 18, 13
_BT709_PRIMARIES = (0.64, 0.33), (0.30, 0.60), (0.15, 0.06)
_WIDE_PRIMARIES = {
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
_D65 = 0.3127, 0.3290
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_REFERENCE_WHITE, _HLG_PEAK = 203, 1000
"""In nits, from ITU-R BT.2408: a sheet of paper in HDR, and the display that HLG is graded on."""
_KNEE = 0.6
"""Light up to this share of white is kept as it is. All that is brighter is fitted into the rest."""
_SAME_LEVELS = 3
"""The many profiles of sRGB differ by this much."""


class Cicp(NamedTuple):
    """A colour space in the code points of ITU-T H.273, which videos, HEIC and AVIF use."""

    primaries: int
    transfer: int

    @property
    def is_ordinary(self) -> bool:
        return self.transfer not in (PQ, HLG) and self.primaries not in _WIDE_PRIMARIES

    def to_sdr(self, rgb: np.ndarray) -> np.ndarray:
        """uint8 with BT.709's primaries, from uint8 or uint16 `(H, W, 3)` in this space."""
        light = _light_of_levels(self.transfer, np.iinfo(rgb.dtype).max)[rgb]
        if self.transfer == HLG:  # It records the scene's light, and a display adds contrast.
            light *= (light @ _BT2020_LUMA)[..., None] ** 0.2 * (_HLG_PEAK / _REFERENCE_WHITE)
        if self.primaries in _WIDE_PRIMARIES:
            light = np.maximum(light @ _to_bt709(self.primaries).T, 0)
        if self.transfer in (PQ, HLG):
            light = _tone_mapped(light)
        return np.rint(255 * np.minimum(light, 1) ** (1 / _gamma(self.transfer))).astype(np.uint8)


def _gamma(transfer: int) -> float:
    return 2.2 if transfer == _SRGB else 2.4


@cache
def _light_of_levels(transfer: int, white: int) -> np.ndarray:
    """A table of linear light. The formulas for PQ and HLG are those of ITU-R BT.2100."""
    signal = np.linspace(0, 1, white + 1)
    if transfer == PQ:
        power = signal ** (32 / 2523)
        ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)
        light = 10_000 / _REFERENCE_WHITE * ratio ** (8192 / 1305)
    elif transfer == HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper)
    else:
        light = signal ** _gamma(transfer)
    return light.astype(np.float32)


@cache
def _to_bt709(primaries: int) -> np.ndarray:
    return np.linalg.solve(_to_xyz(_BT709_PRIMARIES), _to_xyz(_WIDE_PRIMARIES[primaries])).astype(np.float32)


def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> np.ndarray:
    *corners, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*primaries, _D65))
    columns = np.stack(corners, 1)
    return columns * np.linalg.solve(columns, white)


def _tone_mapped(light: np.ndarray) -> np.ndarray:
    """A pixel's channels are dimmed together, so that a highlight keeps its hue."""
    red, green, blue = np.moveaxis(light, -1, 0)
    brightest = np.maximum(np.maximum(red, green), np.maximum(blue, _KNEE))
    excess, room = brightest - _KNEE, 1 - _KNEE
    fitted = _KNEE + room * excess / (excess + room)
    return light * (fitted / brightest)[..., None]


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """RGB, from an RGB, L or CMYK image and its ICC profile."""
    if profile and (transform := icc_transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(32)
def icc_transform(profile: bytes, mode: str) -> Any:
    """To sRGB. None if that would change nothing, or if the profile is one that a viewer could not use."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = np.array([list(product(range(15, 256, 40), repeat=3))], np.uint8)
    chart = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(chart), int) - np.asarray(chart.convert("RGB"))
    return transform if np.abs(change).max() > _SAME_LEVELS else None
