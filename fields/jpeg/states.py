"""The state machine that lets the Huffman loop in `entropy.py` follow blocks and MCUs without branching.

A state stands for one coefficient of one block in a run of MCUs. Its table entry (`STATE`) says where that coefficient
is stored, which Huffman table decodes the next symbol, and which state comes next. The loop adds the symbol's run of
zeros to that next state, so DC symbols, AC symbols and ends of blocks all take the same instructions.
"""

from __future__ import annotations

import numpy as np

from ...pipeline.imaging.filters import ALL
from ...pipeline.jit.kernels import inline, routine
from ...pipeline.simd.span import Span, cast, span_of
from ...pipeline.simd.target import LANES
from .huffman import LAST_MULTI_SYMBOL, MULTI_SYMBOL_OFFSET, NUM_TABLES, TABLE_LENGTH, symbol_word
from .scan import Grid
from .workspace import (
    COEFFICIENTS_LENGTH,
    GROUP,
    GROUP_LENGTH,
    NUM_STATES,
    STATES_PER_BLOCK,
    arrangement_in,
    states_in,
    symbols_in,
)

#: A reader that has no run left stays in this state, consuming one bit a turn, until the other readers finish.
IDLE_STATE = 0
START_STATE = STATES_PER_BLOCK - 1

# The unused slot of the coefficient buffer, which receives the values that nobody needs.
_NOWHERE = COEFFICIENTS_LENGTH - 1
_IDLE_TABLE = NUM_TABLES * TABLE_LENGTH

_ZIGZAG = np.array(sorted(range(64), key=lambda n: (n // 8 + n % 8, n // 8 if (n // 8 + n % 8) % 2 else n % 8)))


@inline
def block_start(block: int) -> int:
    """Where a block starts in a reader's coefficient buffer. The block's eight rows are `LANES` elements apart."""
    return block // GROUP * GROUP_LENGTH + block % GROUP * 8


@inline
def place_of(zigzag_number: int, transposed: bool) -> tuple[int, int]:
    """A coefficient's row and column. Transposing the coefficients transposes the pixels."""
    natural = span_of(_ZIGZAG)[zigzag_number]
    return (natural & 7, natural >> 3) if transposed else (natural >> 3, natural & 7)


@inline
def last_state(blocks: int) -> int:
    """The lowest state in which a reader has finished that many blocks."""
    return blocks * STATES_PER_BLOCK + 63


@routine
def build_states(workspace: Span, grid: Grid, transposed: bool, luma_kept: int, chroma_kept: int) -> None:
    """Fill the table of states for this layout of MCU, unless the previous image had the same layout.

    Only the lowest `kept` × `kept` frequencies of a block are stored; the states send all others to an unused slot.
    """
    arrangement = 1 + transposed + 2 * grid.blocks + 16 * grid.luma_blocks + 128 * luma_kept + 2048 * chroma_kept
    if arrangement_in(workspace)[0] == arrangement:
        return
    arrangement_in(workspace)[0] = arrangement
    states = cast(states_in(workspace), np.int64)
    states[IDLE_STATE] = _state(_NOWHERE, IDLE_STATE, _IDLE_TABLE)
    states[START_STATE] = _state(_NOWHERE, STATES_PER_BLOCK, 0)
    idle_table = cast(symbols_in(workspace)[_IDLE_TABLE:], np.uint32)
    for position in range(TABLE_LENGTH):
        idle_table[position] = symbol_word(1, 0, 0)
    for block in range(NUM_STATES // STATES_PER_BLOCK - 1):
        first = (block + 1) * STATES_PER_BLOCK
        ac_table, next_dc_table = _dc_table(grid, block) + TABLE_LENGTH, _dc_table(grid, block + 1)
        kept = luma_kept if _is_luma(grid, block) else chroma_kept
        last_kept = 2 * kept * (kept - 1) if kept < ALL else 63  # As a zigzag number.
        for k in range(64):
            row, column = place_of(k, transposed)
            slot = block_start(block) + row * LANES + column if max(row, column) < kept else _NOWHERE
            table = ac_table + MULTI_SYMBOL_OFFSET * (last_kept <= k <= LAST_MULTI_SYMBOL)
            following, table = (first + k + 1, table) if k < 63 else (first + STATES_PER_BLOCK, next_dc_table)
            states[first + k] = _state(slot, following, table)
            states[first + 64 + k] = _state(_NOWHERE, first + STATES_PER_BLOCK, next_dc_table)


@inline
def _is_luma(grid: Grid, block: int) -> bool:
    return block % grid.blocks < grid.luma_blocks


@inline
def _dc_table(grid: Grid, block: int) -> int:
    return 0 if _is_luma(grid, block) else 2 * TABLE_LENGTH


@inline
def _state(slot: int, following: int, table: int) -> int:
    return slot | table << 16 | following << 32
