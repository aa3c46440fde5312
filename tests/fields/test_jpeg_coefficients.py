"""Reading a JPEG's coefficients, against libjpeg (through jpeglib), and writing them as a JPEG again."""

import io
import re

import numpy as np
import pytest
from PIL import Image
from support import encode, picture
from support.fuzzing import fuzz_counts
from support.jpeg import SAMPLINGS, jpeg

from stoker import LimitError
from stoker.fields.jpeg.reading import read_coefficients
from stoker.fields.jpeg.writing import write_jpeg
from stoker.fields.tiles.coefficients import ZIGZAG

jpeglib = pytest.importorskip("jpeglib")


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)))


@pytest.fixture
def check(tmp_path):
    """Checks every coefficient against libjpeg's, and that the JPEG which is written from them has the same pixels."""

    def check(data):
        (path := tmp_path / "a.jpg").write_bytes(data)
        with jpeglib.version("turbo210"):
            theirs = jpeglib.read_dct(str(path))
            planes = [theirs.Y, theirs.Cb, theirs.Cr][: theirs.num_components]
        ours = read_coefficients(data)
        for blocks, expected in zip(ours.blocks, planes, strict=True):
            rows, columns = expected.shape[:2]
            np.testing.assert_array_equal(blocks[:rows, :columns], expected.reshape(rows, columns, 64)[..., ZIGZAG])
        np.testing.assert_array_equal(pixels(write_jpeg(ours)), pixels(data))

    return check


def sampled(folder, factors, progressive=False):
    """A JPEG with these sampling factors, each (horizontal, vertical), which Pillow cannot write."""
    with jpeglib.version("turbo210"):
        image = jpeglib.from_spatial(picture(45, 83))
        image.samp_factor = np.array([(down, across) for across, down in factors])
        image.write_spatial(str(path := folder / "sampled.jpg"), qt=90, flags=["+PROGRESSIVE_MODE"] * progressive)
    return path.read_bytes()


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize(
    "options", [{"quality": 30}, {"quality": 100, "optimize": True}, {"restart_marker_blocks": 1}], ids=str
)
def test_pillows_jpegs(check, sampling, progressive, options):
    for height, width in ((1, 1), (17, 9), (40, 133)):
        check(jpeg(height, width, sampling, progressive=progressive, **options))
    noise = np.random.default_rng(0).integers(0, 2, (32, 32, 3), np.uint8) * 255
    check(encode(noise, progressive=progressive, **options))


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize(
    "factors",
    [
        [(1, 2)] * 3,
        [(2, 2), (1, 2), (1, 2)],
        [(4, 1), (1, 1), (1, 1)],
        [(1, 2), (1, 1), (1, 1)],
        [(3, 2), (1, 1), (1, 1)],
    ],
    ids=str,
)
def test_any_sampling(check, tmp_path, factors, progressive):
    data = sampled(tmp_path, factors, progressive)
    assert list(read_coefficients(data).sampling) == factors and (b"\xff\xc2" in data) == progressive
    check(data)


def test_a_scan_for_each_component(check):
    coefficients = read_coefficients(jpeg(64, 64, "4:4:4"))
    data = write_jpeg(coefficients._replace(sampling=((4, 4), (1, 1), (1, 1))))  # Too many blocks for one MCU.
    assert data.count(b"\xff\xda") == 3
    check(data)


def test_coefficients_that_the_standard_tables_have_no_code_for(check):
    coefficients = read_coefficients(jpeg(16, 16, "gray", quality=100))
    coefficients.blocks[0][0, 0, 5] = 1500
    data = write_jpeg(coefficients)
    assert read_coefficients(data).blocks[0][0, 0, 5] == 1500
    check(data)


def without_huffman_tables(data):
    return data[: data.index(b"\xff\xc4")] + data[data.index(b"\xff\xdd") :]


@pytest.mark.parametrize(
    "change",
    [
        without_huffman_tables,
        lambda data: re.sub(rb"(\xff[\xd0-\xd7\xd9\xda\xdb])", b"\xff\xff\\1", data),
        lambda data: data.replace(b"\x00\x3f\x00", b"\x00\x00\x00", 1),
        lambda data: data.replace(b"\xff\xda", b"junk\xff\xda"),
        lambda data: data + b"appended by a camera",
    ],
    ids=["no tables", "fill bytes", "odd scan parameters", "stray bytes", "a trailer"],
)
def test_what_libjpeg_tolerates(check, change):
    sound = jpeg(40, 70, "4:2:0", restart_marker_blocks=2)
    assert change(sound) != sound
    check(change(sound))


@pytest.mark.parametrize(
    "data",
    [
        jpeg(40, 70, "4:2:0")[:-200],
        jpeg(40, 70, "4:2:0", progressive=True).rpartition(b"\xff\xda")[0],
        b"\xff\xda".join(jpeg(40, 70, "4:2:0", progressive=True).split(b"\xff\xda")[:3]) + b"\xff\xd9",
        jpeg(40, 70, "4:2:0", restart_marker_blocks=2).replace(b"\xff\xd1", b"\xff\xd2"),
        encode(picture(20, 20), keep_rgb=True),
        b"\xff\xd8",
    ],
    ids=["cut", "cut between scans", "smoothed by libjpeg", "a lost restart", "RGB", "empty"],
)
def test_what_would_not_give_libjpegs_pixels_is_refused(data):
    assert read_coefficients(data) is None


def test_a_huge_size_is_refused_before_memory_is_taken():
    data = bytearray(jpeg(8, 8, "gray"))
    at = data.index(b"\xff\xc0") + 5
    data[at : at + 4] = (65000).to_bytes(2) * 2
    with pytest.raises(LimitError):
        read_coefficients(bytes(data))


def test_real_jpegs(check, real_data, photo_paths):
    refused = []
    for path in [*sorted((real_data / "odd").rglob("*.jp*g")), *photo_paths[::10]]:
        if (data := path.read_bytes()).startswith(b"\xff\xd8"):
            refused.append(path.name) if read_coefficients(data) is None else check(data)
    assert [name for name in refused if not re.search("rgb|cmyk|ycck|arithmetic", name)] == []


@pytest.mark.integration
def test_a_seeded_slice_of_the_fuzzer_finds_nothing():
    counts = fuzz_counts("--module", "coefficient_reader", "--cases", "5000")
    assert len(counts) == 2 and min(counts) > 500  # It both reads and refuses.
