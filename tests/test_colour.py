"""Pictures of more than 8 bits, colour profiles, HEIC and HDR."""

import struct

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from edge import InputError
from edge.runtime import read_image, read_video
from edge.runtime.media import PhotosOrClips
from edge.runtime.media.images import model_pixels
from tests.test_images import SCENE, TO_STORED, distance, encoded
from tests.videos import write_video

TWIN = SCENE.copy()
TWIN[:4, :4], TWIN[-4:, -4:] = 0, 255
GREY = TWIN[..., 1]
DEEP = {
    "8 bits": lambda levels: levels,
    "10 bits": lambda levels: levels * 1023 / 255,
    "12 bits": lambda levels: levels * 16,
    "14 bits": lambda levels: levels * 64,
    "12 high bits": lambda levels: levels * 256,
    "centikelvin": lambda levels: 29_315 + 5 * levels,
}


def deep(levels, form):
    return np.rint(DEEP[form](levels.astype(float))).astype(np.uint16)


def worst(a, b):
    return np.abs(a.astype(int) - b).max()


@pytest.mark.parametrize("form", DEEP)
def test_deep_grey_looks_like_its_8_bit_twin(form):
    values = deep(GREY, form)
    files = [encoded(values, file_format) for file_format in ("PNG", "TIFF", "PPM", "JPEG2000")]
    files += [encoded(values.astype(kind), "TIFF") for kind in (np.int32, np.float32)]
    for source in (values, *files):
        assert worst(read_image(source), GREY[..., None]) <= 1


def deep_colour_file(values, codec, **options):
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width, encoder.options = *values.shape[:2], options
    encoder.pix_fmt = "rgb48le" if codec == "tiff" else "rgb48be"
    return bytes([*encoder.encode(av.VideoFrame.from_ndarray(values, "rgb48le")), *encoder.encode()][0])


@pytest.mark.parametrize("form", DEEP)
def test_deep_colour_looks_like_its_8_bit_twin(form):
    values = deep(TWIN, form)
    files = [deep_colour_file(values, codec) for codec in ("png", "ppm")]
    files += [deep_colour_file(values, "tiff", compression_algo=name) for name in ("raw", "deflate")]
    for source in (values, *files):
        assert worst(read_image(source), TWIN) <= 1


@given(st.floats(-1e4, -1), st.floats(0.01, 100))
def test_measurements_in_any_unit_are_stretched(offset, step):
    assert worst(read_image(encoded(np.float32(offset + step * GREY), "TIFF")), GREY[..., None]) <= 1


def test_dead_pixels_do_not_flatten_a_thermal_picture():
    values, celsius = deep(GREY, "centikelvin"), np.float32(20 + GREY / 16)
    values[0, :2], celsius[0, :2] = (0, 65535), (np.nan, np.inf)
    for source in (values, encoded(celsius, "TIFF")):
        assert worst(read_image(source)[1:], GREY[1:, :, None]) <= 1


def test_a_picture_that_uses_its_range_is_not_stretched():
    grey = SCENE[..., 0] // 2 + 40
    for values, expected in ((grey, grey), (grey // 8, grey // 8)):
        assert np.array_equal(read_image(values.astype(np.uint16) * 257)[..., 0], expected)
    for source in (deep(grey, "12 bits"), encoded(np.float32(grey / 255), "TIFF")):
        assert worst(read_image(source)[..., 0], grey) <= 1
    assert (read_image(np.full((2, 2), 32768, np.uint16)) == 128).all()


def retagged(tiff, tag, old, new):
    entry = struct.pack("<HHIH", tag, 3, 1, old)
    assert tiff.count(entry) == 1
    return tiff.replace(entry, struct.pack("<HHIH", tag, 3, 1, new))


def test_white_as_zero_and_32_bits_without_a_sign():
    for form in ("10 bits", "12 high bits"):
        inverted = retagged(encoded(deep(255 - GREY, form), "TIFF"), 262, 1, 0)
        assert worst(read_image(inverted), GREY[..., None]) <= 1
    unsigned = retagged(encoded((GREY.astype(np.uint32) << 24).view(np.int32), "TIFF"), 339, 2, 1)
    assert worst(read_image(unsigned), GREY[..., None]) <= 1


@pytest.mark.parametrize("file_format", ["PNG", "TIFF"])
def test_a_deep_picture_is_upright(file_format):
    exif = Image.Exif()
    exif[0x112] = 6
    data = encoded(deep(TO_STORED[6](GREY), "12 bits"), file_format, exif=exif)
    assert worst(read_image(data), GREY[..., None]) <= 1


def test_a_thermal_video_is_stretched_too(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as file:
        stream = file.add_stream("ffv1", 25, width=160, height=120, pix_fmt="gray16le")
        file.mux(stream.encode(av.VideoFrame.from_ndarray(deep(GREY, "centikelvin"), "gray16le")))
        file.mux(stream.encode())
    assert worst(read_video(tmp_path / "a.mkv", 1)[0], GREY[..., None]) <= 1


def icc_profile(space, tags):
    table, body = b"", b""
    for name, contents in tags.items():
        table += struct.pack(">4sII", name, 132 + 12 * len(tags) + len(body), len(contents))
        body += contents
    size = 132 + len(table) + len(body)
    header = struct.pack(">I4xI4s4s4s12x4s28x", size, 0x02100000, b"mntr", space, b"XYZ ", b"acsp")
    return (header + xyz(*D50)[8:]).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


def xyz(*values):
    return struct.pack(">4s4x3i", b"XYZ ", *(round(65536 * value) for value in values))


def curve(gamma):
    return struct.pack(">4s4xIH2x", b"curv", 1, round(256 * gamma))


D50 = 0.9642, 1, 0.8249
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
ADOBE_RGB = icc_profile(
    b"RGB ",
    {
        b"rXYZ": xyz(0.60974, 0.31111, 0.01947),
        b"gXYZ": xyz(0.20528, 0.62567, 0.06087),
        b"bXYZ": xyz(0.14919, 0.06322, 0.74457),
        **dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve(2.2)),
    },
)


def flat(colour):
    return np.full((16, 16, 3), colour, np.uint8)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_colour_profile_is_applied(file_format):
    data = encoded(
        flat((200, 0, 0)), file_format, icc_profile=ADOBE_RGB, quality=None if file_format == "TIFF" else 100
    )
    # Both have one red, of which sRGB's brightest is 219 in Adobe RGB.
    assert worst(read_image(data), (233, 0, 0)) <= 3 and worst(model_pixels(data, 4), (233, 0, 0)) <= 3


def test_a_grey_profile_is_applied_and_a_useless_one_changes_nothing():
    linear = icc_profile(b"GRAY", {b"kTRC": curve(1)})
    assert worst(read_image(encoded(flat(55)[..., 0], "PNG", icc_profile=linear)), 128) <= 1
    for profile in (SRGB, linear, ADOBE_RGB[:150], b"junk"):
        assert np.array_equal(read_image(encoded(SCENE, "PNG", icc_profile=profile)), SCENE)


def box(name, *parts):
    return struct.pack(">I4s", 8 + sum(map(len, parts)), name) + b"".join(parts)


def heic(picture, folder, *properties):
    """One HEVC frame as a HEIF item, since the library that reads these cannot write them."""
    options = {"crf": "4"}
    with av.open(str(write_video(folder / "frame.mp4", [picture], "libx265", options=options))) as file:
        setup, frame = file.streams.video[0].codec_context.extradata, bytes(next(file.demux()))
    version, size = bytes(4), struct.pack(">II", picture.shape[1], picture.shape[0])
    properties = box(b"hvcC", setup), box(b"ispe", version, size), *properties
    links = struct.pack(">IHB", 1, 1, len(properties)) + bytes(range(0x81, 0x81 + len(properties)))
    start = box(b"ftyp", b"heic", version, b"mif1heic")
    return (
        start
        + box(b"mdat", frame)
        + box(
            b"meta",
            version,
            box(b"hdlr", bytes(8), b"pict", bytes(13)),
            box(b"pitm", version, b"\0\1"),
            box(b"iloc", version, struct.pack(">BBHHHHII", 0x44, 0, 1, 1, 0, 1, len(start) + 8, len(frame))),
            box(b"iinf", version, b"\0\1", box(b"infe", b"\2\0\0\0", b"\0\1\0\0", b"hvc1\0")),
            box(b"iprp", box(b"ipco", *properties), box(b"ipma", version, links)),
        )
    )


def test_a_phones_heic_is_upright_and_has_its_colours(tmp_path):
    turned = heic(np.rot90(SCENE, -1).copy(), tmp_path, box(b"irot", b"\1"))
    assert distance(read_image(turned), SCENE) < 3
    assert distance(PhotosOrClips(64, 4).read(turned), model_pixels(SCENE, 64)[None]) < 3
    with pytest.raises(InputError, match="still picture"):
        read_video(turned)
    # In Display P3, sRGB's (200, 100, 50) is (187, 105, 62).
    p3 = heic(flat((187, 105, 62)), tmp_path, box(b"colr", b"nclx", struct.pack(">HHHB", 12, 13, 6, 0)))
    assert worst(read_image(p3), (200, 100, 50)) <= 4


def test_an_avif_in_display_p3_has_its_colours():
    data = encoded(flat((187, 105, 62)), "AVIF", quality=100)
    assert worst(read_image(data.replace(b"nclx\0\1", b"nclx\0\x0c")), (200, 100, 50)) <= 4


def hdr_signal(colours, transfer):
    """SDR colours placed in BT.2100 as ITU-R BT.2408 has it, with the matrix of BT.2087."""
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * (colours / 255) ** 2.4 @ to_bt2020.T
    if transfer == 16:
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene = nits / 1000 * (nits / 1000 @ [0.2627, 0.6780, 0.0593])[..., None] ** (-0.2 / 1.2)
    upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_hdr_video_has_the_colours_of_its_sdr_twin(tmp_path, transfer):
    colours = np.array(
        [[190, 60, 50], [60, 170, 70], [50, 70, 200], [128] * 3, [30] * 3, [255] * 3, [450] * 3]
    )
    signal = np.rint(65535 * hdr_signal(colours, transfer)).astype(np.uint16)
    frames = [np.tile(colour, (16, 16, 1)) for colour in signal]
    tags = {"pixels": "yuv420p10le", "colour": {"dst_colorspace": 9}, "space": (9, transfer)}
    found = read_video(write_video(tmp_path / "a.mkv", frames, "ffv1", **tags), 7)[:, 8, 8]
    assert worst(found[:5], colours[:5]) <= 4
    assert (found[5] > 225).all() and (found[6] > found[5] + 10).all()  # Highlights stay above white.
