"""Chooses the reader for a file by its contents."""

import re
from typing import Any

from edge.runtime.errors import InputError
from edge.runtime.media.images import is_animation, open_image
from edge.runtime.media.sources import file_length, read_bytes
from edge.runtime.media.video.animations import Animation
from edge.runtime.media.video.containers import open_file
from edge.runtime.media.video.files import VideoFile
from edge.runtime.media.video.frames import reading, video_stream
from edge.runtime.media.video.recording import Recording

_PICTURE = re.compile(rb"\x89PNG|RIFF....WEBP|....ftyp(avi[fs]|hei[cx]|mif1)", re.DOTALL)
"""FFmpeg would give one tile of a HEIC photo, and only its newest versions play a WebP."""


def open_video(source: Any, threads: int = 1, filter: str = "bilinear") -> Recording:
    """From a path or encoded bytes."""
    return Animation(source, filter) if _is_picture(source) else VideoFile(source, threads, filter)


def holds_video(path: str) -> bool:
    """Whether `open_video` would find moving pictures in a file. Only its start is read."""
    try:
        if _is_picture(path):
            with open_image(path) as image:
                return is_animation(image)
        with reading(), open_file(path) as container:
            return video_stream(container).codec_context.width > 0
    except InputError:
        return False


def _is_picture(source: Any) -> bool:
    with reading():
        file_length(source)
        return bool(_PICTURE.match(read_bytes(source, 12)))
