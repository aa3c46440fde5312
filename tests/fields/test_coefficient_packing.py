"""Packing coefficients into tiles and back, against the reader that is written from the specification."""

import hashlib

import numpy as np
import pytest
from PIL import Image
from spec_tiles import read_coefficients
from support.coefficients import coefficients_in, generated

from stoker import CorruptDatasetError
from stoker.fields.tiles.coefficient_packing import pack_coefficients, unpack_coefficients
from stoker.fields.tiles.coefficients import ZIGZAG, Coefficients

SUBSAMPLINGS = [None, (1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (3, 2), (1, 4)]


def gray(blocks, quantiser=1):
    blocks = np.asarray(blocks, np.int16)
    return Coefficients(
        8 * len(blocks), 8 * len(blocks[0]), ((1, 1),), np.full((1, 64), quantiser, np.uint16), (blocks,)
    )


def assert_same(found, wanted):
    assert found[:3] == wanted[:3]
    for own, other in zip((found.quantisers, *found.blocks), (wanted.quantisers, *wanted.blocks), strict=True):
        np.testing.assert_array_equal(own, other)


def as_squares(zigzag, transposed):
    squares = zigzag[..., np.argsort(ZIGZAG)].reshape(*zigzag.shape[:-1], 8, 8)
    return (squares.swapaxes(-1, -2) if transposed else squares).reshape(zigzag.shape)


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("subsampling", SUBSAMPLINGS)
def test_tiles_are_as_specified_and_unpack_exactly(subsampling, orientation):
    transposed = orientation >= 5
    for seed, size in enumerate([(1, 5), (32, 64), (33, 65), (70, 9), (20, 131)]):
        source = generated(*size, subsampling, seed, coarseness=(1, 8, 200)[seed % 3], noise=seed >= 3)
        value = pack_coefficients(source, orientation)
        assert_same(unpack_coefficients(value, orientation), source)
        stored_size, ratios, quantisers, blocks = read_coefficients(value.tobytes())
        order = -1 if transposed else 1
        assert (stored_size[::order], ratios[::order]) == (size, subsampling or (1, 1))
        assert quantisers == as_squares(source.quantisers, transposed).tolist()
        for found, wanted in zip(blocks, source.blocks, strict=True):
            squares = as_squares(wanted, transposed)
            assert found == {place[::order]: squares[place].tolist() for place in np.ndindex(wanted.shape[:2])}


def test_the_specifications_example():
    blocks = np.zeros((1, 2, 64))
    blocks[0, :, 0], blocks[0, 1, 2] = (5, -3), 1
    assert pack_coefficients(gray(blocks), 1)[16 + 128 + 8 :].tobytes().hex(" ") == "03 04 00 02 05 0d 00 00 10 00"


def test_every_cpu_writes_these_bytes():
    """The coefficients come from integer arithmetic alone. The digest is of bytes that the specification accepts."""
    numbers = np.arange(3 * 5 * 9 * 64).reshape(3, 5, 9, 64)
    blocks = (numbers**3 % 2039 - 1019) // (1 + numbers % 64 * 7) * (numbers % 64 < numbers // 256 % 70)
    source = Coefficients(37, 70, ((1, 1),) * 3, np.ones((3, 64), np.uint16), tuple(blocks.astype(np.int16)))
    value = pack_coefficients(source, 1).tobytes()
    assert read_coefficients(value)[3][2][4, 8] == as_squares(blocks[2, 4, 8], False).tolist()
    assert hashlib.sha256(value).hexdigest()[:16] == "cae701cb38b95d7a"


def test_blocks_that_pad_a_jpeg_to_whole_mcus_are_left_out():
    source = generated(20, 40, (2, 2))
    padded = source._replace(blocks=tuple(np.pad(own, [(0, 1), (0, 1), (0, 0)], "edge") for own in source.blocks))
    for orientation in (1, 8):
        assert pack_coefficients(padded, orientation).tobytes() == pack_coefficients(source, orientation).tobytes()


def test_too_few_blocks_are_refused_before_compiled_code_reads_them():
    with pytest.raises(ValueError, match="do not cover"):
        pack_coefficients(generated(20, 40)._replace(height=25), 1)


@pytest.mark.parametrize(
    ("sampling", "width", "fits"),
    [
        (((1, 2), (1, 2), (1, 2)), 40, True),
        (((2, 2), (1, 2), (1, 2)), 40, True),
        (((2, 2), (2, 1), (1, 1)), 40, False),
        (((1, 1), (2, 2), (2, 2)), 40, False),
        (((3, 1), (2, 1), (2, 1)), 40, False),
        (((2, 2), (1, 1), (1, 1)), 4, False),
        (((2, 2), (1, 1), (1, 1)), 5, True),
        (((1, 2), (1, 1), (1, 1)), 4, True),
    ],
)
def test_samplings_that_tiles_cannot_decode_as_libjpeg_does_are_declined(sampling, width, fits):
    assert (pack_coefficients(generated(20, width)._replace(sampling=sampling), 1) is not None) == fits


@pytest.mark.parametrize(
    ("coefficients", "quantiser", "fits"),
    [
        ([1904], 1, True),
        ([-1905], 1, False),
        ([1904, 1], 1, False),
        ([238] * 64, 1, True),
        ([119] * 63 + [120], 2, False),
        ([5000], 0, False),
        ([-32768] * 64, 65535, False),
        ([1], 65535, False),
        ([], 65535, True),
    ],
)
def test_a_block_that_could_overflow_is_declined(coefficients, quantiser, fits):
    blocks = np.zeros((5, 5, 64))
    blocks[3, 4, : len(coefficients)] = coefficients
    assert (pack_coefficients(gray(blocks, quantiser), 1) is not None) == fits


def test_unpacking_refuses_a_value_that_is_cut_or_whose_parts_disagree():
    value = pack_coefficients(generated(20, 40, (2, 2)), 1)
    offsets_start = 16 + 3 * 128
    first_tile = int(value[offsets_start:][:4].view(np.uint32)[0])
    for length in range(len(value)):
        with pytest.raises(CorruptDatasetError):
            unpack_coefficients(value[:length], 1)
    for place, change in [(0, 64), (8, 1), (9, 4), (offsets_start + 4, 1), (first_tile, 128), (first_tile + 1, 1)]:
        changed = value.copy()
        changed[place] ^= change
        with pytest.raises(CorruptDatasetError):
            unpack_coefficients(changed, 1)


@pytest.mark.integration
def test_real_photos_take_at_most_a_quarter_more_than_their_jpegs(photo_paths, tmp_path):
    resized = [tmp_path / f"{number}.jpg" for number in range(len(photo_paths))]
    for photo, path in zip(photo_paths, resized, strict=True):  # As the benchmark's `train` stores them.
        image = Image.open(photo).convert("RGB")
        image.thumbnail((512, 512), Image.Resampling.BICUBIC)
        image.save(path, quality=90, subsampling="4:2:0")
    for paths in (photo_paths, resized):
        ratio = sum(len(pack_coefficients(coefficients_in(p), 1)) for p in paths) / sum(p.stat().st_size for p in paths)
        print(f"{ratio:.3f} times the JPEGs")
        assert ratio <= 1.24  # The file's own headers and index add less than a hundredth.
