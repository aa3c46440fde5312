"""The table of cells, which turns the structure of blocks and MCUs into look-ups without branches."""

from __future__ import annotations

import numpy as np

from ...pipeline.imaging.filters import ALL
from ...pipeline.jit.kernels import inline, routine
from ...pipeline.simd.span import Span, cast, span_of
from ...pipeline.simd.target import LANES
from .huffman import LAST_LEAP, LEAPING, NUM_TABLES, TABLE_LENGTH, symbol_word
from .scan import Grid
from .workspace import (
    CELLS_PER_BLOCK,
    COEFFICIENTS_LENGTH,
    GROUP,
    GROUP_LENGTH,
    NUM_CELLS,
    arrangement_in,
    cells_in,
    symbols_in,
)

#: An idle reader circles here, a bit at a time, while the others finish.
IDLE_CELL = 0
START_CELL = CELLS_PER_BLOCK - 1

_NOWHERE = COEFFICIENTS_LENGTH - 1
_IDLE_TABLE = NUM_TABLES * TABLE_LENGTH

_ZIGZAG = np.array(sorted(range(64), key=lambda n: (n // 8 + n % 8, n // 8 if (n // 8 + n % 8) % 2 else n % 8)))


@inline
def block_start(block: int) -> int:
    """The slot of a block's DC coefficient. Its rows are `LANES` apart."""
    return block // GROUP * GROUP_LENGTH + block % GROUP * 8


@inline
def place_of(zigzag_number: int, transposed: bool) -> tuple[int, int]:
    """A coefficient's row and column. Transposing the coefficients transposes the pixels."""
    natural = span_of(_ZIGZAG)[zigzag_number]
    return (natural & 7, natural >> 3) if transposed else (natural >> 3, natural & 7)


@inline
def last_cell(blocks: int) -> int:
    """The lowest cell at which that many blocks are complete."""
    return blocks * CELLS_PER_BLOCK + 63


@routine
def arrange_cells(workspace: Span, grid: Grid, transposed: bool, luma_kept: int, chroma_kept: int) -> None:
    """Make the cells for this kind of MCU, unless the last image left them."""
    arrangement = 1 + transposed + 2 * grid.blocks + 16 * grid.luma_blocks + 128 * luma_kept + 2048 * chroma_kept
    if arrangement_in(workspace)[0] == arrangement:
        return
    arrangement_in(workspace)[0] = arrangement
    cells = cast(cells_in(workspace), np.int64)
    cells[IDLE_CELL], cells[START_CELL] = _cell(_NOWHERE, IDLE_CELL, _IDLE_TABLE), _cell(_NOWHERE, CELLS_PER_BLOCK, 0)
    idle_table = cast(symbols_in(workspace)[_IDLE_TABLE:], np.uint32)
    for position in range(TABLE_LENGTH):
        idle_table[position] = symbol_word(1, 0, 0)
    for block in range(NUM_CELLS // CELLS_PER_BLOCK - 1):
        first = (block + 1) * CELLS_PER_BLOCK
        ac_table, next_dc_table = _dc_table(grid, block) + TABLE_LENGTH, _dc_table(grid, block + 1)
        kept = luma_kept if _is_luma(grid, block) else chroma_kept
        last_kept = 2 * kept * (kept - 1) if kept < ALL else 63  # The zigzag number of the kept square's far corner.
        for k in range(64):
            row, column = place_of(k, transposed)
            slot = block_start(block) + row * LANES + column if max(row, column) < kept else _NOWHERE
            table = ac_table + LEAPING * (last_kept <= k <= LAST_LEAP)
            following, table = (first + k + 1, table) if k < 63 else (first + CELLS_PER_BLOCK, next_dc_table)
            cells[first + k] = _cell(slot, following, table)
            cells[first + 64 + k] = _cell(_NOWHERE, first + CELLS_PER_BLOCK, next_dc_table)


@inline
def _is_luma(grid: Grid, block: int) -> bool:
    return block % grid.blocks < grid.luma_blocks


@inline
def _dc_table(grid: Grid, block: int) -> int:
    return 0 if _is_luma(grid, block) else 2 * TABLE_LENGTH


@inline
def _cell(slot: int, following: int, table: int) -> int:
    return slot | table << 16 | following << 32
