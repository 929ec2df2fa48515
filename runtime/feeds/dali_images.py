"""DALI decodes whole RGB and grey JPEGs."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from nvidia.dali import fn, types
from PIL import Image

from edge.runtime.errors import InputError
from edge.runtime.feeds.dali import DaliFeed, Sample
from edge.runtime.images import open_image


class DaliImageFeed(DaliFeed):
    def _graph(self) -> Any:
        files = fn.external_source(name="file", dtype=types.DALIDataType.UINT8, ndim=1)
        rgb = types.DALIImageType.RGB
        return self._resized(
            fn.decoders.image(files, device=self._decoder, output_type=rgb, jpeg_fancy_upsampling=True)
        )

    def _sample(self, source: Any, max_pixels: int) -> Sample | None:
        try:
            with open_image(source) as image:
                if image.format not in ("JPEG", "MPO") or image.mode not in ("RGB", "L"):
                    return None
                if image.width * image.height > max_pixels or b"Orientation" in image.info.get("xmp", b""):
                    return None
                data = source if isinstance(source, bytes) else Path(source).read_bytes()
        except InputError:
            return None
        # DALI would fill in a cut file without a word.
        return {"file": np.frombuffer(data, np.uint8)} if data.endswith(b"\xff\xd9") else None

    def _stand_in(self, pixels: np.ndarray) -> Sample:
        return {"file": np.frombuffer(_encoded(Image.fromarray(pixels), "BMP"), np.uint8)}

    def _test_file(self) -> bytes:
        return _encoded(Image.radial_gradient("L").convert("RGB"), "JPEG")


def _encoded(image: Image.Image, file_format: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, file_format)
    return buffer.getvalue()
