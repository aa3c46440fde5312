"""Removing the zero that a JPEG's scan puts after each 0xFF, so that bits can be read without checks.

A JPEG's grid of MCUs.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ...pipeline.jit.kernels import inline
from ...pipeline.simd.access import load, store
from ...pipeline.simd.lanewise import first_true
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span
from ...pipeline.simd.target import LANES


class Grid(NamedTuple):
    rows: int
    columns: int
    luma_blocks: int  # In an MCU. Cb and Cr follow them.
    blocks: int
    step: int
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


#: Bytes taken at a time, and so the room that the target needs beyond the source's length.
STRIDE = 4 * LANES


@inline
def unstuff(jpeg: Span, start: int, stop: int, target: Span) -> tuple[int, int]:
    """Copy at least up to `stop`, or to a marker before it, while there is room.

    Returns the bytes written and where reading ended.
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
