"""A JPEG's grid of MCUs."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...pipeline.kernels import inline
from ...pipeline.simd.scalars import i64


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
