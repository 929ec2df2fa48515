"""What Pillow does not say of a JPEG: its segments, whether it is whole, and whether more frames follow."""

import io
import re
import struct
from collections.abc import Iterator

from PIL import Image

START, END = b"\xff\xd8", b"\xff\xd9"
HUFFMAN_FRAMES, APP1, APP2, ADOBE, SCAN = (0xC0, 0xC1, 0xC2), 0xE1, 0xE2, 0xEE, 0xDA

_FILLERS = b"\x55" * 16, b"\xa3" * 16
"""More than the decoder reads ahead."""
_NEXT_FRAME = re.compile(rb"\xff\xd9[^\xd8]{0,256}(?=\xff\xd8\xff)")
"""Some cameras pad their frames."""


def segments(data: bytes, place: int = 0) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each segment's contents, up to the first scan's header if it is sound."""
    place += len(START)
    while place + 4 <= len(data):
        mark, marker, length = struct.unpack_from(">BBH", data, place)
        if mark != 0xFF:
            return
        start, place = place + 4, place + 2 + length
        yield marker, start, place
        if marker == SCAN:
            return


def with_end_marker(data: bytes) -> bytes | None:
    """The file made whole, if it lacks only its end marker. None if some of the picture is missing.

    A decoder makes up what is missing from whatever follows, so two different fillers show a cut.
    """
    header = {marker: start for marker, start, _ in segments(data)}
    frame = next((header[marker] for marker in HUFFMAN_FRAMES if marker in header), None)
    if frame is None or SCAN not in header:
        return None
    data = data.removesuffix(END[:1])
    scans = [found.end() + 2 for found in re.compile(rb"\xff\xda").finditer(data, header[SCAN] - 4)]
    try:
        if sum(_finished_coefficients(data, scan) for scan in scans) != 64 * data[frame + 5]:
            return None
        # Only a picture in several scans needs the marker. Without it, the decoder cannot skip rows.
        ending = END if len(scans) > 1 else b""
        first, second = (Image.open(io.BytesIO(data + filler + ending)).tobytes() for filler in _FILLERS)
    except (OSError, IndexError, ValueError):
        return None
    return data + END if first == second else None


def _finished_coefficients(data: bytes, scan: int) -> int:
    """How many a scan gives the last bit of."""
    channels = data[scan]
    first, last, bits = data[scan + 1 + 2 * channels :][:3]
    return 0 if bits & 0xF else channels * (last - first + 1)


def is_motion_jpeg(head: bytes) -> bool:
    """Whether a file's first JPEG is followed by another like it that is no depth or gain map."""
    if not head.startswith(START):
        return False
    header = list(segments(head))
    if not header or any(marker == APP2 and head.startswith(b"MPF\0", start) for marker, start, _ in header):
        return False
    following = _NEXT_FRAME.match(head, max(head.find(END, header[-1][2]), 0))
    return following is not None and _frame_header(head, following.end()) == _frame_header(head, 0)


def _frame_header(data: bytes, place: int) -> list[bytes]:
    return [data[start:end] for marker, start, end in segments(data, place) if marker in HUFFMAN_FRAMES]
