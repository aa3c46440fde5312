"""What the indexer and the decoder both need to read a scan: its grid of MCUs, and its bytes without stuffing.

A JPEG puts a zero byte after each 0xFF in its scan, to tell data from markers. Removing those zeros first lets the
Huffman loops read bits without any checks.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ...pipeline.jit.kernels import inline
from ...pipeline.simd.access import load, store
from ...pipeline.simd.lanewise import first_true
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span
from ...pipeline.simd.target import LANES

#: The bytes that `unstuff` copies at a time. Its target needs this much room beyond the length of the data.
STRIDE = 4 * LANES


class Grid(NamedTuple):
    """The MCUs of a JPEG, and the spacing of its index entries."""

    rows: int
    columns: int
    luma_blocks: int  # In one MCU. Its Cb and Cr blocks come after them.
    blocks: int  # In one MCU.
    step: int  # MCUs from one index entry to the next.
    entries_per_row: int
    restart_interval: int


@inline
def grid_of(header: Any) -> Grid:
    across, down, step = i64(header.sampling_x), i64(header.sampling_y), i64(header.step)
    rows, columns = -(-i64(header.height) // (8 * down)), -(-i64(header.width) // (8 * across))
    blocks = across * down + i64(header.components) - 1
    return Grid(rows, columns, across * down, blocks, step, -(-columns // step), i64(header.restart_interval))


@inline
def component_of(block: int, luma_blocks: int) -> int:
    """Which of Y, Cb and Cr a block of an MCU belongs to."""
    return max(block - luma_blocks + 1, 0)


@inline
def unstuff(jpeg: Span, start: int, stop: int, target: Span) -> tuple[int, int]:
    """Copy the scan from `start` to `target`, without the zero after each 0xFF.

    Copying ends at a marker, when `target` is full, or at `stop` (which it may pass by less than `STRIDE`).
    Returns the number of bytes written and the position in the JPEG at which reading ended.
    """
    at, length, stop = start, 0, min(stop, len(jpeg) - 1)
    while at < stop and length + STRIDE <= len(target):
        if at + STRIDE < len(jpeg):
            chunk = load(jpeg, at, STRIDE)
            store(target, length, chunk)
            plain = first_true(chunk == 0xFF)
            if plain == STRIDE:  # A constant step, so that the next load need not wait for this one.
                at, length = at + STRIDE, length + STRIDE
                continue
            at, length = at + plain, length + plain
        else:
            target[length] = jpeg[at]
            if jpeg[at] != 0xFF:
                at, length = at + 1, length + 1
                continue
        if jpeg[at + 1] != 0:
            break
        at, length = at + 2, length + 1
    return length, at
