"""Walking a scan without branches. A cursor is one integer, and a step adds two table entries to it.

From the top, a cursor holds a count of blocks, a position in bits, a block of the MCU, and a coefficient of that
block. The last two are its *state*, which chooses the next table of skips. From a coefficient of 64 on, the block
is over, and the next step enters the following one.
"""

from __future__ import annotations

import numpy as np

from ...pipeline.kernels import inline, routine
from ...pipeline.simd.control import unlikely
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span
from .grid import Grid
from .huffman import BAD_CODE, PEEK_BITS, TABLE_LENGTH, Bits, long_symbol, peek
from .index_workspace import NUM_STATES, changes_in, codes_in, skips_in, stream_in, symbols_in, tables_in
from .skips import ENDS_BLOCK, FROM_DC, LENGTH_SHIFT, MOST_ADVANCE, SEVERAL, SINGLE, SKIP_BITS, SKIPS_LENGTH, advance_of

COUNT_SHIFT = 44
_STATES_PER_BLOCK = 256

#: A sound block ends at this coefficient, or beyond `ENDS_BLOCK`. In between it overflowed, or had a bad code.
FULL = 64


@inline
def cursor_at(position: int, block: int, coefficient: int) -> int:
    return position << LENGTH_SHIFT | block * _STATES_PER_BLOCK | coefficient


@inline
def position_of(cursor: int) -> int:
    return (cursor & (1 << COUNT_SHIFT) - 1) >> LENGTH_SHIFT


@inline
def place_of(cursor: int) -> int:
    """The position and the block. Once a block is over, they alone decide all that follows."""
    return cursor & (1 << COUNT_SHIFT) - _STATES_PER_BLOCK


@inline
def coefficient_of(cursor: int) -> int:
    return cursor & _STATES_PER_BLOCK - 1


@inline
def bits_at(workspace: Span, cursor: int) -> Bits:
    return peek(stream_in(workspace), position_of(cursor))


@inline
def is_unsound(cursor: int) -> bool:
    return coefficient_of(cursor - FULL - 1) < ENDS_BLOCK - FULL


@routine
def arrange_states(workspace: Span, grid: Grid) -> None:
    changes, tables = changes_in(workspace), tables_in(workspace)
    for block in range(grid.blocks):
        first, following = block * _STATES_PER_BLOCK, (block + 1) % grid.blocks
        own, next_own = (block >= grid.luma_blocks) * SKIPS_LENGTH, (following >= grid.luma_blocks) * SKIPS_LENGTH
        for state in range(first, first + _STATES_PER_BLOCK):
            coefficient = state - first
            table = FROM_DC if coefficient == 0 else SEVERAL if coefficient + MOST_ADVANCE <= FULL else SINGLE
            tables[state] = own + table if coefficient < FULL else next_own + FROM_DC
            changes[state] = 0 if coefficient < FULL else (1 << COUNT_SHIFT) + following * _STATES_PER_BLOCK - state


@inline
def step(workspace: Span, cursor: int, bits: Bits) -> tuple[int, Bits, bool]:
    """The cursor and the bits after one look-up, and whether it is stuck before a symbol that the table lacks."""
    state = cursor & NUM_STATES - 1
    skip = skips_in(workspace)[tables_in(workspace)[state] + i64(bits >> np.uint64(64 - SKIP_BITS))]
    return cursor + changes_in(workspace)[state] + skip, bits << np.uint64(skip >> LENGTH_SHIFT), skip == 0


@inline
def read_symbol(workspace: Span, table: int, bits: Bits) -> tuple[int, int, int]:
    """The length, run and bias of one symbol, from the decoder's own tables."""
    symbol = symbols_in(workspace)[table * TABLE_LENGTH + i64(bits >> np.uint64(64 - PEEK_BITS))]
    if unlikely(symbol.length == 0):
        return long_symbol(codes_in(workspace)[table], table & 1 == 1, bits)
    return i64(symbol.length), i64(symbol.run), i64(symbol.bias)


@routine
def pass_long_symbol(workspace: Span, cursor: int) -> int:
    """Free a cursor that is stuck."""
    is_ac, is_chroma = coefficient_of(cursor) > 0, tables_in(workspace)[cursor & NUM_STATES - 1] >= SKIPS_LENGTH
    length, run, _ = read_symbol(workspace, 2 * is_chroma + is_ac, bits_at(workspace, cursor))
    advance = FULL + 1 if run == BAD_CODE else advance_of(run)
    return cursor + cursor_at(length, 0, advance)


@routine
def pass_block(workspace: Span, end: int) -> int:
    """From the end of one block to that of the next."""
    cursor = place_of(end) + FULL
    while True:
        cursor, _, is_stuck = step(workspace, cursor, bits_at(workspace, cursor))
        if is_stuck:
            cursor = pass_long_symbol(workspace, cursor)
        if coefficient_of(cursor) >= FULL:
            return cursor
