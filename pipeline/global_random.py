"""Seeding the generators behind `np.random` and `random` in compiled code. numba keeps them per thread."""

from __future__ import annotations

import random

import numpy as np

from .draws import Key, random_bits
from .kernels import brief_kernel


@brief_kernel
def seed_generators(key: Key) -> None:
    bits = random_bits(key, 0)
    np.random.seed(np.uint32(bits))
    random.seed(np.uint32(bits >> np.uint64(32)))  # type: ignore[arg-type]
