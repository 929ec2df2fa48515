"""Reading images, on the host and through DALI."""

import io
import os
import re
import struct
import zlib
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from edge import InputError
from edge.runtime import read_image
from edge.runtime.feeds import open_feed
from edge.runtime.media import Images
from edge.runtime.media.images import model_pixels

_CLOUDS = Image.fromarray(np.random.default_rng(0).integers(30, 226, (6, 8, 3), np.uint8))
SCENE = np.array(_CLOUDS.resize((160, 120), Image.Resampling.BICUBIC))
TO_STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def encoded(image, file_format, **options):
    image = Image.fromarray(np.ascontiguousarray(image)) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), file_format, **options)
    return buffer.getvalue()


def oriented(orientation, file_format):
    exif = Image.Exif()
    exif[0x112] = orientation
    options = {} if file_format in ("PNG", "TIFF") else {"quality": 95}
    return encoded(TO_STORED[orientation](SCENE), file_format, exif=exif, **options)


def distance(a, b):
    return np.abs(a.astype(int) - b).mean()


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", TO_STORED)
def test_every_orientation_comes_out_upright(orientation, file_format, tmp_path):
    (tmp_path / "image").write_bytes(data := oriented(orientation, file_format))
    for source in (data, tmp_path / "image", Image.open(io.BytesIO(data))):
        assert distance(read_image(source), SCENE) < 4


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("P", "GIF"),
        ("P", "PNG"),
        ("RGBA", "PNG"),
        ("L", "JPEG"),
        ("LA", "PNG"),
    ],
)
def test_every_mode_gives_rgb(mode, file_format):
    image = Image.fromarray(SCENE).convert(mode)
    found = read_image(encoded(image, file_format, **({"quality": 95} if file_format == "JPEG" else {})))
    assert found.dtype == np.uint8 and distance(found, np.asarray(image.convert("RGB"))) < 2


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "PPM"])
def test_16_bits_are_scaled(file_format):
    grey = SCENE[..., 0]
    assert np.array_equal(read_image(encoded(grey.astype(np.uint16) * 257, file_format))[..., 1], grey)


def test_a_jpeg_that_lacks_only_its_end_marker_is_read_and_a_cut_one_is_not():
    noisy = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
    for options in ({}, {"quality": 95}, {"progressive": True}, {"restart_marker_blocks": 1}):
        data = encoded(noisy, "JPEG", **options)
        for missing in (1, 2):
            assert np.array_equal(read_image(data[:-missing]), read_image(data))
            assert np.array_equal(model_pixels(data[:-missing], 8), model_pixels(data, 8))
        markers = [found.start() for found in re.finditer(rb"\xff[\xd0-\xd7\xda\xc4]", data)]
        for length in (*range(700, len(data) - 12, 97), *markers):
            with pytest.raises(InputError):
                read_image(data[:length])


def test_transparent_pixels_are_white():
    assert read_image(encoded(np.zeros((1, 1, 4), np.uint8), "PNG")).tolist() == [[[255, 255, 255]]]


def test_the_content_decides_the_format(tmp_path):
    (tmp_path / "photo.JPG").write_bytes(encoded(SCENE, "PNG"))
    assert np.array_equal(read_image(tmp_path / "photo.JPG"), SCENE)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    png = bytearray(encoded(SCENE, "PNG"))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(InputError, match="over the limit"):
        read_image(bytes(png))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not an image"),
        (encoded(SCENE, "JPEG")[:1500], "truncated"),
        (SCENE / 255, "uint8"),
        (SCENE.transpose(2, 0, 1), r"\(H, W"),
        (SCENE[:0], "no pixels"),
        (7, "not int"),
    ],
    ids=range(7),
)
def test_bad_input_names_its_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        read_image(source)


def test_a_pipe_is_refused_instead_of_waited_on(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(InputError, match="regular file"):
        read_image(tmp_path / "pipe.jpg")


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(["JPEG", "PNG", "WEBP", "GIF", "BMP"]),
    st.integers(0, 400),
    st.binary(min_size=1, max_size=2),
)
def test_any_damage_gives_an_image_or_an_input_error(file_format, position, junk):
    data = encoded(SCENE, file_format)
    try:
        assert model_pixels(data[:position] + junk + data[position + len(junk) :], 64).shape == (64, 64, 3)
    except InputError as error:
        assert len(str(error).splitlines()) == 1


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("scale", [2, 4, 8])
def test_a_large_jpeg_decoded_at_reduced_size_matches_a_full_decode(orientation, scale):
    """At the least margin, with detail, and with sides that the scale does not divide."""
    detail = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    photo = Image.fromarray(detail).resize((128 * scale + 1, 96 * scale + 1))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    data = encoded(photo, "JPEG", exif=exif, subsampling=0)
    assert 0 < distance(model_pixels(data, 64), model_pixels(read_image(data), 64)) < 1


@pytest.fixture(params=[None, pytest.param(0, marks=pytest.mark.gpu)])
def dali(request):
    pytest.importorskip("nvidia.dali")
    with closing(open_feed("dali", Images(64), 16, request.param)) as feed:
        yield feed


def decode(feed, sources):
    batch = feed.submit([feed.hold(source) for source in sources])()
    if isinstance(batch.pixels, np.ndarray):
        return batch.pixels, batch.errors
    from edge.runtime.gpu import download_foreign

    return download_foreign(batch.pixels), batch.errors


def test_dali_matches_the_host(dali, caplog):
    picture = Image.fromarray(SCENE)
    sources = [oriented(orientation, "JPEG") for orientation in TO_STORED]
    sources += [encoded(picture.convert(mode), "JPEG", progressive=True) for mode in ("RGB", "L", "CMYK")]
    sources += [
        oriented(6, "PNG"),
        encoded(picture.resize((1, 1)), "JPEG"),
        encoded(SCENE[:30, :20], "JPEG"),
        SCENE,
    ]
    pixels, errors = decode(dali, sources)
    assert not errors and not caplog.text
    for found, source in zip(pixels, sources, strict=True):
        assert distance(found, model_pixels(source, 64)) < 1


def test_dali_survives_bad_files(dali):
    good = encoded(SCENE, "JPEG")
    tables = good.index(b"\xff\xc4")
    broken = good[: tables + 5] + b"\xff" * 16 + good[tables + 21 :]  # Its header and its end are whole.
    for sources in ([good, good[:1500], b"junk", good], [good, broken, b"", good]):
        pixels, errors = decode(dali, sources)
        assert errors.keys() == {1, 2} and distance(pixels[3], model_pixels(good, 64)) < 1
    assert not decode(dali, [good])[1]


def test_only_the_file_that_dali_refuses_goes_to_the_host(dali, tmp_path, caplog):
    good = encoded(Image.fromarray(SCENE).resize((640, 480)), "JPEG")
    tables = good.index(b"\xff\xc4")
    (tmp_path / "broken.jpg").write_bytes(good[: tables + 5] + b"\xff" * 16 + good[tables + 21 :])
    by_dali = decode(dali, [good])[0][0]
    assert not np.array_equal(by_dali, model_pixels(good, 64))
    pixels, errors = decode(dali, [good, tmp_path / "broken.jpg", good])
    assert errors.keys() == {1} and (pixels[[0, 2]] == by_dali).all()
    assert len(caplog.records) == 1 and "broken.jpg" in caplog.text
