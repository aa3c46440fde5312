"""Bit-packed groups and the instructions behind them, against plain Python and NumPy."""

import numba
import numpy as np
import pytest

from stoker.fields.tiles.groups import LONGEST_PAIR, MARGIN, folded, pack_pair, smallest_widths, unpack_pair
from stoker.pipeline.simd import packed
from stoker.pipeline.simd.access import load, store
from stoker.pipeline.simd.shuffles import lane
from stoker.pipeline.simd.span import span_of

WIDTHS = [*range(11), 12]


@numba.njit
def pack(numbers, out):
    vector = load(span_of(numbers), 0, 16)
    bits = np.zeros(16, np.uint16)
    store(span_of(bits), 0, folded(vector))
    for n in range(16):
        bits[n & 8] |= bits[n]
    found = smallest_widths(load(span_of(bits), 0, 16))
    widths = np.int64(lane(found, 0) | lane(found, 8) << 4)
    return widths, pack_pair(vector, widths, span_of(out), MARGIN)


@numba.njit
def unpack(data, widths, numbers):
    vector, end = unpack_pair(span_of(data), MARGIN, widths)
    store(span_of(numbers), 0, vector)
    return end


def plain_group(numbers, width):
    return sum((int(number) & (1 << width) - 1) << n * width for n, number in enumerate(numbers)).to_bytes(
        width, "little"
    )


def test_every_pair_of_widths_has_the_specified_bytes_and_comes_back():
    rng = np.random.default_rng(0)
    for widths in [(first, second) for first in WIDTHS for second in WIDTHS] * 4:
        groups = [rng.integers(-(1 << width >> 1), max(1 << width >> 1, 1), 8) for width in widths]
        for group, width in zip(groups, widths, strict=True):
            group[rng.integers(8)] = -(1 << width >> 1)
        numbers, data = (
            np.concatenate(groups).astype(np.int16),
            rng.integers(0, 256, 2 * MARGIN + LONGEST_PAIR, np.uint8),
        )
        byte, end = pack(numbers, data)
        assert (byte & 15, byte >> 4) == widths
        assert data[MARGIN:end].tobytes() == b"".join(map(plain_group, groups, widths))
        data[end:], found = 255, np.empty(16, np.int16)
        assert unpack(data, byte, found) == end and (found == numbers).all()


@pytest.mark.parametrize(("number", "width"), [(-1, 1), (1, 2), (-2, 2), (2, 3), (511, 10), (512, 12), (2047, 12)])
def test_a_width_is_the_smallest_that_is_allowed(number, width):
    assert pack(np.array([0] * 15 + [number], np.int16), np.empty(64, np.uint8))[0] == width << 4


@pytest.mark.parametrize("features", [None, {"ssse3"}, set()], ids=["native", "narrow", "portable"])
def test_each_version_of_the_instructions_gives_numpys_result(monkeypatch, features):
    if features is not None:
        monkeypatch.setattr(packed, "FEATURES", features & packed.FEATURES)
        monkeypatch.setattr(packed, "IS_ARM", False)

    @numba.njit
    def run(first, second, data, picks, words, levels):
        a, b = load(span_of(first), 0, 32), load(span_of(second), 0, 32)
        store(span_of(words), 0, packed.multiply_high(a, b))
        store(span_of(words), 32, packed.multiply_rounded(a, b))
        store(span_of(words), 64, packed.join(*packed.zip_lanes(a, b)))
        store(span_of(levels), 0, packed.narrow_to_bytes(a >> 6, b >> 6))
        store(span_of(levels), 64, packed.shuffle_bytes(load(span_of(data), 0, 64), load(span_of(picks), 0, 64)))

    rng = np.random.default_rng(0)
    for _ in range(20):
        a, b = rng.integers(-32767, 32768, (2, 32))
        data, picks = rng.integers(0, 256, 64, np.uint8), rng.choice([*range(16), 0x80], 64).astype(np.uint8)
        words, levels = np.empty(128, np.int16), np.empty(128, np.uint8)
        run(a.astype(np.int16), b.astype(np.int16), data, picks, words, levels)
        zipped = np.stack([a, b], 1).reshape(4, 2, 8).transpose(1, 0, 2)
        assert (words == np.concatenate([a * b >> 16, a * b + 2**14 >> 15, zipped.ravel()])).all()
        narrowed = np.hstack([a.reshape(4, 8), b.reshape(4, 8)]).ravel() >> 6
        shuffled = np.where(picks < 16, data[np.arange(64) // 16 * 16 + picks % 16], 0)
        assert (levels == np.concatenate([narrowed.clip(0, 255), shuffled])).all()
