"""CRC-32 in compiled code: the same function as `zlib.crc32`, which the rest of Stoker uses."""

from __future__ import annotations

import numpy as np

from ...dataset_format.common.memory import Array
from ..simd.access import load, load_word
from ..simd.lanewise import reinterpret, select
from ..simd.scalars import crc_instruction, fold, i64
from ..simd.shuffles import lane
from ..simd.span import Span, span_of
from ..simd.target import HAS_CARRYLESS_MULTIPLY, HAS_CRC_INSTRUCTION
from ..simd.vector import Vector, ramp, splat
from .kernels import inline, routine

_POLYNOMIAL = 0xEDB88320
_ALL_ONES = 0xFFFFFFFF


def _shifted(state: int, bits: int) -> int:
    """The CRC's state after `bits` more zero bits."""
    for _ in range(bits):
        state = state >> 1 ^ (_POLYNOMIAL if state & 1 else 0)
    return state


def _byte_tables() -> Array:
    """Eight tables of 256 entries. Table `n` gives the CRC of a byte that is followed by `n` zero bytes."""
    rows = [np.array([_shifted(byte, 8) for byte in range(256)], np.uint32)]
    for _ in range(7):
        rows.append(rows[-1] >> 8 ^ rows[0][rows[-1] & 255])
    return np.concatenate(rows)


def _fold_factors(distance: int) -> Array:
    """Multiplied by these two factors, the halves of a 128-bit block can be added to the one `distance` bits later."""
    return np.array([_shifted(1 << 31, distance + extra) << 1 for extra in (32, -32)], np.uint64)


_TABLES = _byte_tables()
_BY_64_BYTES, _BY_16_BYTES = _fold_factors(512), _fold_factors(128)


@routine
def crc32(data: Span, initial: int) -> int:
    state, done = initial & _ALL_ONES ^ _ALL_ONES, 0
    if HAS_CARRYLESS_MULTIPLY and len(data) >= 128:
        done = len(data) & ~63
        state = _fold_all(data[:done], state)
    while done + 8 <= len(data):
        state = _advance(state, load_word(data, done))
        done += 8
    tables = span_of(_TABLES)
    while done < len(data):
        state = state >> 8 ^ tables[(state ^ data[done]) & 255]
        done += 1
    return state ^ _ALL_ONES


if HAS_CRC_INSTRUCTION:
    _advance = crc_instruction
else:

    @inline
    def _advance(state: int, word: int) -> int:
        tables, mixed, result = span_of(_TABLES), i64(word) ^ state, 0
        for byte in range(8):
            result ^= tables[(7 - byte) * 256 + (mixed >> 8 * byte & 255)]
        return result


if HAS_CARRYLESS_MULTIPLY:

    @inline
    def _fold_all(data: Span, state: int) -> int:
        """Reduce a multiple of 64 bytes to 16 that have the same CRC, in four independent chains."""
        start = select(ramp(np.int64, 2) == 0, splat(state, np.uint64, 2), 0)
        a, b, c, d = _words(data, 0) ^ start, _words(data, 16), _words(data, 32), _words(data, 48)
        far, near = load(span_of(_BY_64_BYTES), 0, 2), load(span_of(_BY_16_BYTES), 0, 2)
        for at in range(64, len(data), 64):
            a, b = fold(a, far) ^ _words(data, at), fold(b, far) ^ _words(data, at + 16)
            c, d = fold(c, far) ^ _words(data, at + 32), fold(d, far) ^ _words(data, at + 48)
        rest = fold(fold(fold(a, near) ^ b, near) ^ c, near) ^ d
        return int(_advance(_advance(0, lane(rest, 0)), lane(rest, 1)))

    @inline
    def _words(data: Span, offset: int) -> Vector:
        return reinterpret(load(data, offset, 16), np.uint64)
else:

    @inline
    def _fold_all(data: Span, state: int) -> int:
        return state
