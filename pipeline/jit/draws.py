"""Random numbers that depend only on a key and the number of the draw, and so not on threads or timing.

A sample's key comes from the seed, the epoch, its index and its occurrence; an operation's key for
that sample is the sample's key XOR the operation's stream. So one operation can replay the draws of
another, given the XOR of their streams. The bits are mixed as in the SplitMix64 generator.
"""

from __future__ import annotations

import hashlib
import math
import random
from typing import Any, TypeAlias

import numpy as np

from ...dataset_format.common.memory import Array
from ..simd.scalars import i64
from .kernels import brief_kernel, inline

Key: TypeAlias = Any  # np.uint64

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def derive_key(*parts: int | str) -> int:
    """A 64-bit key for a tuple of names and numbers, the same in every process."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest(), "little")


@inline
def random_bits(key: Key, draw: int) -> Key:
    bits = np.uint64(key) + (np.uint64(draw) + np.uint64(1)) * _GOLDEN
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


@brief_kernel
def uniform(key: Key, draw: int) -> float:
    """A float in [0, 1)."""
    return float(i64(random_bits(key, draw) >> np.uint64(11))) * 2.0**-53


@brief_kernel
def integer(key: Key, draw: int, low: int, high: int) -> int:
    """An integer in [low, high)."""
    return low + int(uniform(key, draw) * (high - low))


@brief_kernel
def normal(key: Key, draw: int) -> float:
    inner = random_bits(key, draw)
    return math.sqrt(-2 * math.log(1 - uniform(inner, 0))) * math.cos(2 * math.pi * uniform(inner, 1))


@brief_kernel
def fill_sample_keys(epoch_key: Key, indices: Array, occurrences: Array, keys: Array) -> None:
    for i in range(len(keys)):
        keys[i] = random_bits(random_bits(epoch_key, indices[i]), occurrences[i])


@brief_kernel
def fill_uniforms(keys: Array, draws: Array) -> None:
    for sample in range(len(keys)):
        for draw in range(draws.shape[1]):
            draws[sample, draw] = uniform(keys[sample], draw)


@brief_kernel
def seed_generators(key: Key) -> None:
    """Seed the generators behind `np.random` and `random` in compiled code. numba keeps them for each thread."""
    bits = random_bits(key, 0)
    np.random.seed(np.uint32(bits))
    random.seed(np.uint32(bits >> np.uint64(32)))  # type: ignore[arg-type]
