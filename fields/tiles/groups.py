"""Packing and unpacking groups: eight signed numbers of one bit width, which take as many bytes as that width.

Groups are handled in pairs, as the 16 lanes of an int16 vector. The two widths of a pair share one byte, with the first
group's in the low four bits. A width is 0 to 10, or 12: at those widths every number lies within two neighbouring
bytes, so one byte shuffle can put it in its lane.
"""

from __future__ import annotations

import numpy as np

from ...pipeline.jit.kernels import inline
from ...pipeline.simd.access import load, store
from ...pipeline.simd.lanewise import convert, maximum, minimum, reinterpret, select
from ...pipeline.simd.packed import aligned_constant, join, multiply_high, shuffle_bytes
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.shuffles import piece
from ...pipeline.simd.span import Span, cast, span_at, span_of
from ...pipeline.simd.vector import Vector

#: The numbers in a pair of groups.
PAIR = 16
#: `unpack_pair` loads up to this many bytes before a pair's start and after its end, and `pack_pair` stores after it.
MARGIN = 16
#: The most bytes that `unpack_pair` advances by, whatever the byte of widths holds.
LONGEST_PAIR = 30

_RECIPE_SIZE, _PACKING_RECIPE_SIZE = 128, 192
_PICK_ZERO = 0x80


def _recipes() -> bytes:
    """For each byte of widths, the three vectors that unpack such a pair.

    The first picks the two bytes that hold each number. Multiplying by the second shifts the number to the top of its
    lane, and the high half of a product with the third shifts it down again, with its sign. AVX2 has no shift of
    16-bit lanes by different amounts, which is why these are multiplications.
    """
    is_second = np.arange(PAIR) >= 8
    widths = np.arange(256)[:, None] >> 4 * is_second & 15
    first_byte, first_bit = np.divmod(np.arange(PAIR) % 8 * widths, 8)
    first_byte += is_second * (16 - widths)  # The second group is at the end of its 16 bytes.
    picks = np.minimum(first_byte, 15) | np.minimum(first_byte + 1, 15) << 8
    up, down = 1 << np.maximum(16 - widths - first_bit, 0), 1 << widths
    return np.hstack([picks, up, down, 0 * down]).astype("<u2").tobytes()


_recipes_address = aligned_constant(_recipes())
_PAIR_SIZES = np.array([(widths & 15) + (widths >> 4) for widths in range(256)], np.uint8)


@inline
def unpack_pair(data: Span, at: int, widths: int) -> tuple[Vector, int]:
    """Unpack the pair of groups that starts at byte `at`. Returns its 16 numbers, and the offset at which it ends.

    `widths` is the byte that holds their two bit widths. Even an invalid one advances by at most `LONGEST_PAIR` bytes.
    """
    recipe, end = span_at(_recipes_address() + widths * _RECIPE_SIZE, _RECIPE_SIZE, np.uint8), at + pair_size(widths)
    picked = shuffle_bytes(join(load(data, at, 16), load(data, end - 16, 16)), load(recipe, 0, 32))
    factors = cast(recipe, np.int16)
    return multiply_high(reinterpret(picked, np.int16) * load(factors, 16, 16), load(factors, 32, 16)), end


@inline
def pair_size(widths: int) -> int:
    return i64(span_of(_PAIR_SIZES)[widths])


@inline
def folded(numbers: Vector) -> Vector:
    """Map int16 lanes of 0, -1, 1, -2, ... to 0, 1, 2, 3, ..., whose bit lengths are the widths that they need."""
    return reinterpret(numbers << 1 ^ numbers >> 15, np.uint16)


@inline
def smallest_widths(bits: Vector) -> Vector:
    """For each lane, the width of a group whose `folded` numbers OR to these bits. Above 12 it is no valid width."""
    # A float's exponent is its bit length plus 126, and the conversion is exact.
    lengths = (reinterpret(convert(bits, np.float32), np.int32) >> 23) - 126
    return convert(select(lengths == 11, 12, minimum(maximum(lengths, 0), 15)), np.uint8)


def _packing_recipes() -> bytes:
    """For each byte of widths, the six vectors that `pack_pair` takes, in the order in which it uses them."""
    widths = np.arange(256)[:, None] >> np.array([0, 4]) & 15
    masks = (np.repeat(1 << widths, 8, 1) - 1).astype("<u2")
    within_twos, within_fours = np.repeat(widths, 4, 1).astype("<u4"), np.repeat(2 * widths, 2, 1).astype("<u8")
    # With an odd width a group's first four numbers end in the middle of a byte, where the other four must start.
    half_byte = (np.repeat(widths % 2, 2, 1) * [0, 4, 0, 4]).astype("<u8")
    byte = np.broadcast_to(np.arange(32) % 16, (256, 32))
    moved = byte - np.repeat(widths // 2, 16, 1)
    first_word = np.where(byte < 8, byte, _PICK_ZERO)
    second_word = np.where((moved >= 0) & (moved < 8), moved + 8, _PICK_ZERO)
    vectors = masks, within_twos, within_fours, half_byte, first_word.astype("u1"), second_word.astype("u1")
    return np.hstack([np.ascontiguousarray(vector).view(np.uint8) for vector in vectors]).tobytes()


_packing_recipes_address = aligned_constant(_packing_recipes())


@inline
def pack_pair(numbers: Vector, widths: int, out: Span, at: int) -> int:
    """Write a pair from byte `at` on, and return where it ends.

    Neighbouring lanes are merged twice, which leaves each group as two words of four numbers. Two byte shuffles then
    close the gap between those words.
    """
    recipe = span_at(_packing_recipes_address() + widths * _PACKING_RECIPE_SIZE, _PACKING_RECIPE_SIZE, np.uint8)
    twos = reinterpret(numbers & load(cast(recipe, np.int16), 0, 16), np.uint32)
    fours = reinterpret(twos & 0xFFFF | twos >> 16 << load(cast(recipe, np.uint32), 8, 8), np.int64)
    fours = fours & 0xFFFFFFFF | fours >> 32 << load(cast(recipe, np.int64), 8, 4)
    words = reinterpret(fours << load(cast(recipe, np.int64), 12, 4), np.uint8)
    groups = shuffle_bytes(words, load(recipe, 128, 32)) | shuffle_bytes(words, load(recipe, 160, 32))
    store(out, at, piece(groups, 0, 16))
    store(out, at + (widths & 15), piece(groups, 16, 16))
    return at + pair_size(widths)
