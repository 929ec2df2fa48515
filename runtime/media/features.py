"""Opens precomputed features, in NumPy's formats."""

import io
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from edge.runtime.errors import InputError, one_line
from edge.runtime.media.sources import ENCODED, file_length, host_array

_MAX_UNPACKED = 1 << 28


def open_features(source: Any) -> np.ndarray:
    """`(rows, width)`, from a `.npy` file or an array."""
    if isinstance(source, ENCODED):
        with _reading(source, ".npy"):
            if isinstance(source, (str, os.PathLike)):
                source = np.lib.format.open_memmap(source, "r")
            else:
                source = np.lib.format.read_array(io.BytesIO(source))
    values = host_array(source, "a .npy file or an array of features")
    if values.ndim != 2 or not values.size or values.dtype.kind not in "fiu":
        raise InputError(f"features must be numbers shaped (rows, width), not {values.dtype} {values.shape}")
    return values


def open_regions(source: Any) -> tuple[np.ndarray, np.ndarray]:
    """Features, and boxes as shares of the photo's size. With no `.npz` file, each is the whole photo."""
    if isinstance(source, ENCODED):
        with _reading(source, ".npz"):
            file = source if isinstance(source, (str, os.PathLike)) else io.BytesIO(source)
            if zipfile.is_zipfile(file):
                return _boxed(file)
    features = open_features(source)
    return features, np.tile([0.0, 0.0, 1.0, 1.0], (len(features), 1))


def _boxed(file: Any) -> tuple[np.ndarray, np.ndarray]:
    with np.lib.npyio.NpzFile(file, own_fid=False) as arrays:
        assert arrays.zip
        if sum(entry.file_size for entry in arrays.zip.infolist()) > _MAX_UNPACKED:
            raise InputError(f"it unpacks to over the limit of {_MAX_UNPACKED:,} bytes")
        features = open_features(arrays["x" if "x" in arrays else "features"])
        boxes = arrays["bbox" if "bbox" in arrays else "boxes"].reshape(len(features), 4)
        return features, boxes / ([max(float(arrays[side].item()), 1) for side in ("image_w", "image_h")] * 2)


@contextmanager
def _reading(source: Any, kind: str) -> Iterator[None]:
    try:
        file_length(source)
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read the features: {error.strerror}") from error
    except (ValueError, TypeError, KeyError, MemoryError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"not a whole {kind} file of features ({one_line(error)})") from error
