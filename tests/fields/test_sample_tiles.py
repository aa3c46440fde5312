"""Packing and unpacking sample tiles, against the original pixels and against docs/sample-tiles.md."""

import gc
import hashlib
import struct
import tracemalloc
import weakref

import numpy as np
import pytest
from spec_sample_tiles import read_sample_tiles
from support import picture

from stoker import CorruptDatasetError
from stoker.fields.tiles import sample_packer
from stoker.fields.tiles.sample_decoder import unpack_samples
from stoker.fields.tiles.sample_packer import pack_samples


def assert_exact(pixels, by_the_specification=True):
    value = pack_samples(pixels)
    found = unpack_samples(value, pixels.shape, pixels.dtype)
    assert found.dtype == pixels.dtype and found.shape == pixels.shape and found.flags.writeable
    assert found.tobytes() == pixels.tobytes()
    if by_the_specification:
        stored = pixels.astype(pixels.dtype.newbyteorder("<")).tobytes()
        assert read_sample_tiles(value) == ((*pixels.shape, pixels.itemsize), stored)
    return value


def every_width(channels):
    """Random walks along the rows, whose groups have all widths. Made without a generator, so that it never changes."""
    steps = np.frombuffer(hashlib.shake_128(b"steps").digest(50 * 150 * channels), np.int8).reshape(50, 150, channels)
    y, x, _ = np.indices(steps.shape)
    widths = (x + y // 8 * (x // 9 + 1)) % 9
    return np.where(widths, steps >> 8 - widths, 0).cumsum(axis=1).astype(np.uint8)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_sizes_around_the_edges_of_tiles_are_exact(channels):
    for height in (1, 7, 8, 9, 16, 17, 33):
        for width in (1, 2, 31, 32, 33, 65):
            assert_exact(picture(height, width, height + width, channels), by_the_specification=height in (9, 17))


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_groups_of_every_width_are_exact(channels):
    assert_exact(every_width(channels))


def test_the_largest_differences_are_exact():
    rng = np.random.default_rng(0)
    assert_exact(rng.choice(np.array([0, 127, 128, 255], np.uint8), (20, 70, 3)))
    noise = rng.integers(0, 256, (64, 128, 4), np.uint8)
    assert len(assert_exact(noise)) < 1.08 * noise.size


@pytest.mark.parametrize("dtype", ["u2", ">u2", "i2", "f2", "u4", "f4", ">f4", "f8"])
@pytest.mark.parametrize("channels", [1, 13])
def test_deep_samples_keep_their_bits(dtype, channels):
    dtype, rng = np.dtype(dtype), np.random.default_rng(1)
    assert_exact((picture(18, 35, 2, channels) * 37.3).astype(dtype))
    any_bits = rng.integers(0, 256, (5, 33, channels * dtype.itemsize), np.uint8).view(dtype)  # NaNs among them.
    assert_exact(any_bits)


def test_hundreds_of_bands_are_exact_and_similar_bands_pack_well():
    bands = picture(32, 64, channels=1).astype(np.uint16) * 16 + np.arange(300, dtype=np.uint16)
    assert len(assert_exact(bands, by_the_specification=False)) < 0.2 * bands.nbytes


def test_multispectral_tiles_are_exact_and_half_their_size(real_data):
    tifffile = pytest.importorskip("tifffile")
    images = [tifffile.imread(path) for path in sorted((real_data / "eurosat").rglob("*.tif"))]
    assert len(images) == 3
    for pixels in images:
        assert len(assert_exact(pixels)) < 0.52 * pixels.nbytes


def test_the_example_in_the_specification():
    value = pack_samples(np.array([[10, 12, 12], [11, 11, 11]], np.uint8)[..., None])
    assert value.tobytes() == struct.pack("<4I2Q", 2, 3, 1, 1, 32, 40) + bytes.fromhex("020b010301020000") + bytes(32)


def test_the_stored_bytes_are_the_same_on_every_cpu():
    digests = [hashlib.sha256(pack_samples(every_width(6).view(dtype))).hexdigest()[:16] for dtype in ("u1", "<u2")]
    assert digests == ["aa11cf862bf5e681", "1d087f0d425dddf3"]


def test_strides_and_the_size_of_pieces_do_not_change_the_bytes(monkeypatch):
    pixels = picture(70, 150)
    expected = pack_samples(pixels).tobytes()
    planar, backwards = np.ascontiguousarray(pixels.transpose(2, 0, 1)), pixels[::-1, ::-1].copy()
    assert pack_samples(planar.transpose(1, 2, 0)).tobytes() == expected
    assert pack_samples(backwards[::-1, ::-1]).tobytes() == expected
    for tiles in (0, 2, 5, 11):
        monkeypatch.setattr(sample_packer, "_PIECE_BYTES", tiles * 16 * 32 * 3)
        assert pack_samples(pixels).tobytes() == expected
    assert pixels.flags.writeable


def test_flat_tiles_and_repeated_channels_take_two_bytes_a_plane():
    assert len(assert_exact(np.full((32, 64, 3), (9, 200, 77), np.uint8))) == 16 + 5 * 8 + 4 * 3 * 2 + 32
    gray = picture(32, 64, channels=1)
    opaque_gray = np.dstack([gray, gray, gray, np.full_like(gray, 255)])
    assert len(assert_exact(opaque_gray)) == len(pack_samples(gray)) + 4 * 3 * 2


@pytest.mark.parametrize("shape", [(4096, 4096, 3), (8, 1 << 20, 3)])
def test_packing_needs_little_memory_beside_the_result(shape):
    pixels = np.broadcast_to(np.uint8(7), shape)
    pack_samples(pixels[:1, :1])
    tracemalloc.start()
    try:
        pack_samples(pixels)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20


def forged(tile, shape=(2, 3, 1), item_size=1, offsets=None, padding=32):
    offsets = offsets or (32, 32 + len(tile))
    return np.frombuffer(struct.pack("<4I2Q", *shape, item_size, *offsets) + tile + bytes(padding), np.uint8)


BROKEN_RULES = {
    "another height": forged(b"\0\1", shape=(3, 3, 1)),
    "another item size": forged(b"\0\1\0\1", item_size=2),
    "no header": forged(b"\0\1")[:15],
    "short padding": forged(b"\1\1\0", padding=31),
    "offsets that decrease": forged(b"\0\1", offsets=(34, 32)),
    "a tile in the header": forged(b"\0\1", offsets=(2, 4)),
    "an offset past the end": forged(b"\0\1", offsets=(32, 2**40)),
    "an offset with its top bit set": forged(b"\0\1", offsets=(2**64 - 2, 2**64 - 1)),
    "an empty tile": forged(b"\0\1", offsets=(34, 34)),
    "33 columns": forged(b"\x21\1" + bytes(33)),
    "an upper width of 9": forged(b"\1\1\x09" + bytes(9)),
    "a lower width of 9": forged(b"\1\1\x90" + bytes(9)),
    "a relative first channel": forged(b"\x80\1"),
    "groups past the tile's end": forged(b"\1\1\x88" + bytes(15)),
    "bytes after the last plane": forged(b"\0\1\0"),
}


@pytest.mark.parametrize("rule", BROKEN_RULES)
def test_each_broken_rule_is_refused(rule):
    assert (unpack_samples(forged(b"\1\1\x88" + bytes(16)), (2, 3, 1), np.uint8) == 1).all()
    with pytest.raises(CorruptDatasetError, match="sample tiles"):
        unpack_samples(BROKEN_RULES[rule], (2, 3, 1), np.uint8)


def test_a_small_value_cannot_claim_a_huge_image():
    shape = (16000, 16000, 2**32 - 1)
    with pytest.raises(CorruptDatasetError, match="sample tiles"):
        unpack_samples(forged(b"\0\1", shape), shape, np.uint8)


def test_a_refusal_keeps_no_array_alive():
    value = BROKEN_RULES["33 columns"].copy()
    reference = weakref.ref(value)
    with pytest.raises(CorruptDatasetError):
        unpack_samples(value, (2, 3, 1), np.uint8)
    del value
    gc.collect()
    assert reference() is None
