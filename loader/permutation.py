"""A random permutation that is computed, not stored: any position costs the same, at any length."""

from __future__ import annotations

import numpy as np

from ..dataset_format.layout import Array
from ..pipeline.draws import Key, random_bits
from ..pipeline.kernels import brief_kernel, inline
from ..pipeline.simd.scalars import i64

# A Feistel network on a few bits needs many rounds and a domain of some size to look uniform.
_ROUNDS = 8
_FEWEST_BITS = 8


def permute(positions: Array, length: int, key: int) -> Array:
    """Where the permutation of `range(length)` that `key` names takes each position."""
    result = np.array(positions, np.int64)
    _permute_in_place(result, length, max((length - 1).bit_length(), _FEWEST_BITS), np.uint64(key))
    return result


@inline
def _encrypt(value: int, bits: int, key: Key) -> int:
    """A bijection on integers of `bits` bits."""
    low_bits = bits // 2
    for round_number in range(_ROUNDS):
        low, high, high_bits = value & (1 << low_bits) - 1, value >> low_bits, bits - low_bits
        noise = i64(random_bits(key, low * _ROUNDS + round_number))
        value, low_bits = low << high_bits | (high + noise) & (1 << high_bits) - 1, high_bits
    return value


@brief_kernel
def _permute_in_place(positions: Array, length: int, bits: int, key: Key) -> None:
    for i in range(len(positions)):
        value = _encrypt(positions[i], bits, key)
        while value >= length:  # Its cycle leads back into the range.
            value = _encrypt(value, bits, key)
        positions[i] = value
