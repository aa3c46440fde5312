"""Checking many consecutive index rows with one call of `zlib.crc32`, which is much faster than a call for each.

A row's checksum is the CRC of the rest of the row, started from the row's position. In a copy of the rows, each
checksum is replaced by four bytes that take the CRC from the previous row's checksum to this row's position. If all
rows are intact, the CRC of the whole copy is then the last row's checksum. A CRC is linear, so damage anywhere carries
through to the end, and is missed no more often than by the rows' own checksums.
"""

from __future__ import annotations

import functools
import zlib

import numpy as np

from .common.memory import Array
from .layout import Buffer

_POLYNOMIAL = 0xEDB88320
_ALL_ONES = 0xFFFFFFFF


def are_intact(rows: Buffer, first_position: int, row_size: int) -> bool:
    """Whether all of one or more rows pass their checksums."""
    words = np.frombuffer(rows, "<u4").reshape(-1, row_size // 4).copy()
    checksums = words[:, 0].copy()
    # zlib inverts the bits of its state when it starts and when it ends.
    states = ~np.arange(first_position, first_position + len(words)).astype(np.uint32)
    low, high = _rewinding_tables()
    links = low.take(states & 0xFFFF) ^ high.take(states >> 16) ^ np.uint32(_ALL_ONES)
    links[1:] ^= checksums[:-1]
    words[:, 0] = links
    return bool(zlib.crc32(words.data) == checksums[-1])


@functools.cache
def _rewinding_tables() -> tuple[Array, Array]:
    """For the low and the high half of a CRC's state: the state that four zero bytes would have turned into it."""
    states = np.arange(1 << 16, dtype=np.uint32) << np.array([[0], [16]], np.uint32)
    for _ in range(32):
        top = states >> 31
        states = (states ^ top * np.uint32(_POLYNOMIAL)) << 1 | top
    return states[0], states[1]
