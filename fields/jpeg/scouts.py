"""Finding where blocks end, in several parts of a scan at once.

Walking a scan is one chain of dependent loads. So a stretch is cut in parts, and a scout sets out from each cut as
if an MCU began there. The guess is wrong, but Huffman codes soon fall into step. Each scout leaves a trail of
*marks*: its cursor at the end of every block. The true walk goes block by block until it stands on a mark, and
from there the trail is the very walk that it would take. A trail that it never meets only costs time.

Walking a scan without branches. A cursor is one integer, and a step adds two table entries to it.

From the top, a cursor holds a count of blocks, a position in bits, a block of the MCU, and a coefficient of that
block. The last two are its *state*, which chooses the next table of skips. From a coefficient of 64 on, the block
is over, and the next step enters the following one.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...pipeline.jit.kernels import inline, routine
from ...pipeline.simd.control import unlikely
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, cast, copy, stack_span
from .huffman import BAD_CODE, PEEK_BITS, TABLE_LENGTH, Bits, long_symbol, peek
from .scan import Grid
from .skips import (
    ENDS_BLOCK,
    FROM_DC,
    LENGTH_SHIFT,
    LONGEST_STRETCH,
    MOST_ADVANCE,
    NUM_SCOUTS,
    NUM_STATES,
    SEVERAL,
    SINGLE,
    SKIP_BITS,
    SKIPS_LENGTH,
    STEPS_PER_LOAD,
    advance_of,
    changes_in,
    codes_in,
    ends_in,
    marks_in,
    scouts_in,
    skips_in,
    stream_in,
    symbols_in,
    tables_in,
    trail_start,
)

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


#: In fewer bits, such as those between close restart markers, the scouts would hardly fall into step.
_SHORTEST_STRETCH = 4096

_WALKER = np.dtype([("scout", "i8"), ("cursor", "i8"), ("stop", "i8"), ("bits", "u8"), ("is_stuck", "?")], align=True)
_WALKERS_SIZE = NUM_SCOUTS * _WALKER.itemsize


@routine
def find_ends(workspace: Span, previous_end: int, stop: int, blocks: int) -> Span:
    """The end of an MCU of `blocks` blocks, then those of the blocks after it, sound or not.

    These make one or more whole MCUs, of which at most the last few blocks start past the position `stop`.
    """
    ends, count, start = ends_in(workspace), 0, position_of(previous_end)
    ends[0] = previous_end
    if stop - start >= _SHORTEST_STRETCH:
        _scout(workspace, previous_end, min(stop - start, LONGEST_STRETCH) // NUM_SCOUTS)
        for number in range(NUM_SCOUTS):
            trail = marks_in(workspace)[trail_start(number) : scouts_in(workspace)[number].cursor >> COUNT_SHIFT]
            count = _follow(workspace, trail, count)
    while count == 0 or count % blocks:
        ends[count + 1] = pass_block(workspace, ends[count])
        count += 1
    return ends[: count + 1]


@inline
def _follow(workspace: Span, trail: Span, count: int) -> int:
    """Extend the ends as far as the trail goes. Returns the number of the last."""
    ends = ends_in(workspace)
    for mark in range(len(trail)):
        while place_of(ends[count]) < place_of(trail[mark]):
            ends[count + 1] = pass_block(workspace, ends[count])
            count += 1
        if place_of(ends[count]) == place_of(trail[mark]):
            copy(trail[mark + 1 :], ends[count + 1 :])
            return count + len(trail) - mark - 1
    return count


@inline
def _scout(workspace: Span, previous_end: int, share: int) -> None:
    scouts = scouts_in(workspace)
    for number in range(NUM_SCOUTS):
        start = place_of(previous_end) + cursor_at(number * share, 0, FULL)
        scouts[number].cursor = trail_start(number) << COUNT_SHIFT | start
        scouts[number].stop = position_of(start) + share
    for number in range(NUM_SCOUTS):
        while _is_busy(scouts[number]):
            _walk_until_one_stops(workspace, number)


@inline
def _is_busy(scout: Any) -> bool:
    return bool(position_of(scout.cursor) < scout.stop)


@routine
def _walk_until_one_stops(workspace: Span, busy: int) -> None:
    """A scout that has arrived doubles the one numbered `busy`, whose marks it only writes again."""
    scouts, walkers = scouts_in(workspace), cast(stack_span(_WALKERS_SIZE), _WALKER)
    for number in range(NUM_SCOUTS):
        walker = walkers[number]
        walker.scout = number if _is_busy(scouts[number]) else busy
        walker.cursor, walker.stop = scouts[walker.scout].cursor, scouts[walker.scout].stop
    while _walk_a_round(workspace, walkers):
        pass
    for number in range(NUM_SCOUTS):
        scouts[walkers[number].scout].cursor = walkers[number].cursor


@inline
def _walk_a_round(workspace: Span, walkers: Span) -> bool:
    """Returns whether all are still busy. The loops are unrolled, so the walkers lie in registers."""
    for number in range(NUM_SCOUTS):
        walkers[number].bits = bits_at(workspace, walkers[number].cursor)
    for _ in range(STEPS_PER_LOAD):
        for number in range(NUM_SCOUTS):
            walker = walkers[number]
            # The mark stays only if a block is over, since only then does the step raise the count.
            marks_in(workspace)[walker.cursor >> COUNT_SHIFT] = walker.cursor
            walker.cursor, walker.bits, walker.is_stuck = step(workspace, walker.cursor, walker.bits)
    are_busy = True
    for number in range(NUM_SCOUTS):
        walker = walkers[number]
        if unlikely(walker.is_stuck):
            walker.cursor = pass_long_symbol(workspace, walker.cursor)
        are_busy &= _is_busy(walker)
    return are_busy
