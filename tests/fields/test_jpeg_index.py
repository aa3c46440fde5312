"""The indexer, against a reader that takes a scan bit by bit."""

import struct

import numpy as np
import pytest
from spec_reader import check_jpeg_index
from support import encode, picture, write_images

from stoker import StokerError
from stoker.fields.jpeg.indexer import build_index
from stoker.fields.jpeg.skips import LONGEST_STRETCH

END_OF_BLOCK, SIXTEEN_ZEROS = 0x00, 0xF0
# Each table lists its symbols in the order of their codes: 000, 001, and so on. No symbol has the code 111.
DC_SYMBOLS, AC_SYMBOLS = [0, 1, 15], [END_OF_BLOCK, 0x01, SIXTEEN_ZEROS, 0xE1, 0x0F]
FLAT = "000" + "000"
ONE, ZEROS, FOURTEEN_ZEROS_AND_ONE, HUGE = "001" + "1", "010", "011" + "1", "100" + "1" * 15


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def handmade(blocks, components=1):
    """A JPEG of one row of MCUs, from the bits of its blocks. All components have the same tables."""
    bits = "".join(blocks)
    bits += "1" * (-len(bits) % 8)
    frame = struct.pack(">BHHB", 8, 8, 8 * len(blocks) // components, components)
    parts = [
        segment(0xDB, bytes([0] + [1] * 64)),
        segment(0xC0, frame + b"".join(bytes([number, 0x11, 0]) for number in range(components))),
        segment(0xC4, bytes([0x00, 0, 0, len(DC_SYMBOLS), *[0] * 13, *DC_SYMBOLS])),
        segment(0xC4, bytes([0x10, 0, 0, len(AC_SYMBOLS), *[0] * 13, *AC_SYMBOLS])),
        segment(0xDA, bytes([components, *(byte for number in range(components) for byte in (number, 0)), 0, 63, 0])),
        int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0"),
    ]
    return b"\xff\xd8" + b"".join(parts) + b"\xff\xd9"


def assert_indexed(jpeg):
    check_jpeg_index(jpeg, build_index(jpeg).tobytes())


@pytest.mark.parametrize("restarts", [0, 3, 100])
@pytest.mark.parametrize("quality", [30, 100])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
def test_entries_are_those_of_a_plain_reader(subsampling, quality, restarts):
    options = {"subsampling": subsampling, "quality": quality, "restart_marker_blocks": restarts}
    assert_indexed(encode(picture(200, 330), optimize=quality < 100, **options))


def test_a_scan_of_several_stretches():
    jpeg = encode(np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8), quality=100, subsampling=0)
    assert 8 * len(jpeg) > 2 * LONGEST_STRETCH
    assert_indexed(jpeg)


def test_a_scan_of_the_shortest_blocks():
    jpeg = encode(np.full((4200, 4200, 1), 128, np.uint8), optimize=True)
    assert LONGEST_STRETCH < 8 * len(jpeg) < 2.1 * (4200 // 8) ** 2
    assert_indexed(jpeg)


def test_scouts_that_never_find_the_component_change_nothing():
    rng = np.random.default_rng(0)
    assert_indexed(handmade([f"001{sign}{ONE * count}000" for sign, count in rng.integers(0, (2, 9), (3000, 2))], 3))


@pytest.mark.parametrize("place", [0, 700, 1400, 1999])
@pytest.mark.parametrize(
    ("block", "is_sound"),
    [
        ("000" + ONE * 63, True),
        ("000" + ONE * 62 + "000", True),
        ("000" + ZEROS * 3 + FOURTEEN_ZEROS_AND_ONE, True),
        ("000" + HUGE * 63, True),
        ("010" + "1" + "0" * 14 + "000", True),
        ("000" + ONE + ZEROS * 3 + FOURTEEN_ZEROS_AND_ONE, False),
        ("000" + ZEROS * 4, False),
        ("000" + ONE + "111" + "0" * 13, False),
        ("111" + "0" * 13, False),
    ],
)
def test_one_block_decides_wherever_it_lies(block, is_sound, place):
    blocks = [FLAT] * 2000
    blocks[place] = block
    if is_sound:
        assert_indexed(handmade(blocks))
    else:
        assert build_index(handmade(blocks)) is None


@pytest.mark.parametrize("component", range(3))
def test_a_predictor_must_fit_sixteen_bits(component):
    blocks = [FLAT] * 3000
    blocks[900 + component] = "010" + "1" * 15 + "000"
    assert_indexed(handmade(blocks, 3))
    blocks[1800 + component] = "001" + "1" + "000"
    assert build_index(handmade(blocks, 3)) is None


@pytest.mark.parametrize("fault", [segment(0xE0, b"JFIF\0"), segment(0xEE, b"Adobe"), segment(0xE2, b"ICC_PROFILE\0")])
def test_a_jpeg_that_pillow_cannot_open_is_refused_though_its_scan_is_sound(tmp_path, fault):
    sound = encode(picture(100, 100))
    jpeg = sound[:2] + fault + sound[2:]
    assert build_index(jpeg) is not None
    with pytest.raises(StokerError, match="damaged"):
        write_images(tmp_path / "a.stoker", [jpeg])
