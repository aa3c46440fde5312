"""Finding where each block of a scan ends, by reading several parts of the scan at once.

Reading Huffman codes in order is slow, because each look-up waits for the one before. So a stretch of the scan is
divided into parts, and each part is read speculatively, as if an MCU began at its first bit. That guess is usually
wrong, but Huffman codes resynchronise: after a few blocks the reading agrees with the true one. Each part records a
*mark* at the end of every block. The true reading then goes block by block only until it reaches one of a part's marks,
and copies the rest of them. If it reaches none, it reads that part itself, so a wrong guess costs only time.

A place in the scan is one integer, called a *cursor*, so that a step is two additions and has no branch:

    bits 44 and up   the number of blocks that are finished, which is where the next mark is written
    bits 11 to 43    the position in the scan, in bits
    bits 8 to 10     the block within its MCU
    bits 0 to 7      the next coefficient of that block; 64 or more means that the block has ended

The lowest 11 bits are the cursor's *state*. It chooses which table of `skips.py` the next step uses.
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
    NUM_PARTS,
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
    first_mark,
    marks_in,
    parts_in,
    skips_in,
    stream_in,
    symbols_in,
    tables_in,
)

COUNT_SHIFT = 44
_STATES_PER_BLOCK = 256

#: After a valid block, a cursor's coefficient is this (all 64 were coded) or above `ENDS_BLOCK` (an end-of-block
#: symbol came). A value in between means that a run passed the end of the block, or that a code was invalid.
FULL = 64

#: Shorter data, such as that between close restart markers, is read in order: its parts would hardly resynchronise.
_SHORTEST_STRETCH = 4096

#: The copy of a part's progress that the hot loop keeps in registers.
_WALKER = np.dtype([("part", "i8"), ("cursor", "i8"), ("stop", "i8"), ("bits", "u8"), ("is_stuck", "?")], align=True)
_WALKERS_SIZE = NUM_PARTS * _WALKER.itemsize


@inline
def cursor_at(position: int, block: int, coefficient: int) -> int:
    return position << LENGTH_SHIFT | block * _STATES_PER_BLOCK | coefficient


@inline
def position_of(cursor: int) -> int:
    return (cursor & (1 << COUNT_SHIFT) - 1) >> LENGTH_SHIFT


@inline
def place_of(cursor: int) -> int:
    """The cursor's position and block. Two ends of blocks that agree in these read the same from there on."""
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
    """Record for each state which table of skips it uses, and whether a step from it enters the next block."""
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
    """One look-up. Returns the new cursor, the remaining bits, and whether the symbol was too long for the table."""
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
    """Move the cursor over a symbol that was too long for `step`."""
    is_ac, is_chroma = coefficient_of(cursor) > 0, tables_in(workspace)[cursor & NUM_STATES - 1] >= SKIPS_LENGTH
    length, run, _ = read_symbol(workspace, 2 * is_chroma + is_ac, bits_at(workspace, cursor))
    advance = FULL + 1 if run == BAD_CODE else advance_of(run)
    return cursor + cursor_at(length, 0, advance)


@routine
def pass_block(workspace: Span, end: int) -> int:
    """Given the cursor at the end of one block, return the cursor at the end of the next."""
    cursor = place_of(end) + FULL
    while True:
        cursor, _, is_stuck = step(workspace, cursor, bits_at(workspace, cursor))
        if is_stuck:
            cursor = pass_long_symbol(workspace, cursor)
        if coefficient_of(cursor) >= FULL:
            return cursor


@routine
def find_ends(workspace: Span, previous_end: int, stop: int, blocks: int) -> Span:
    """Read on from `previous_end`, the cursor at the end of an MCU, for one or more whole MCUs of `blocks` blocks.

    Returns `previous_end` followed by the cursor at the end of each block, which the caller must check with
    `is_unsound`. Only the last few blocks can start beyond the bit position `stop`.
    """
    ends, count, start = ends_in(workspace), 0, position_of(previous_end)
    ends[0] = previous_end
    if stop - start >= _SHORTEST_STRETCH:
        _read_parts(workspace, previous_end, min(stop - start, LONGEST_STRETCH) // NUM_PARTS)
        for number in range(NUM_PARTS):
            marks = marks_in(workspace)[first_mark(number) : parts_in(workspace)[number].cursor >> COUNT_SHIFT]
            count = _join_part(workspace, marks, count)
    while count == 0 or count % blocks:
        ends[count + 1] = pass_block(workspace, ends[count])
        count += 1
    return ends[: count + 1]


@inline
def _join_part(workspace: Span, marks: Span, count: int) -> int:
    """Extend the true ends, of which `count` is the last so far, through one part. Returns the new last number."""
    ends = ends_in(workspace)
    for mark in range(len(marks)):
        while place_of(ends[count]) < place_of(marks[mark]):
            ends[count + 1] = pass_block(workspace, ends[count])
            count += 1
        if place_of(ends[count]) == place_of(marks[mark]):
            copy(marks[mark + 1 :], ends[count + 1 :])
            return count + len(marks) - mark - 1
    return count


@inline
def _read_parts(workspace: Span, previous_end: int, share: int) -> None:
    """Read all the parts, of `share` bits each, and record their marks."""
    parts = parts_in(workspace)
    for number in range(NUM_PARTS):
        start = place_of(previous_end) + cursor_at(number * share, 0, FULL)
        parts[number].cursor = first_mark(number) << COUNT_SHIFT | start
        parts[number].stop = position_of(start) + share
    for number in range(NUM_PARTS):
        while _is_busy(parts[number]):
            _walk_until_one_stops(workspace, number)


@inline
def _is_busy(part: Any) -> bool:
    return bool(position_of(part.cursor) < part.stop)


@routine
def _walk_until_one_stops(workspace: Span, busy: int) -> None:
    """Read all parts in turn until one of them reaches its end.

    The loop always has the same number of walkers. One whose part is finished repeats the work of the unfinished part
    numbered `busy`, which is harmless because it writes the same marks.
    """
    parts, walkers = parts_in(workspace), cast(stack_span(_WALKERS_SIZE), _WALKER)
    for number in range(NUM_PARTS):
        walker = walkers[number]
        walker.part = number if _is_busy(parts[number]) else busy
        walker.cursor, walker.stop = parts[walker.part].cursor, parts[walker.part].stop
    while _walk_a_round(workspace, walkers):
        pass
    for number in range(NUM_PARTS):
        parts[walkers[number].part].cursor = walkers[number].cursor


@inline
def _walk_a_round(workspace: Span, walkers: Span) -> bool:
    """Take a few steps in each part, and return whether all have more to read. LLVM unrolls these loops."""
    for number in range(NUM_PARTS):
        walkers[number].bits = bits_at(workspace, walkers[number].cursor)
    for _ in range(STEPS_PER_LOAD):
        for number in range(NUM_PARTS):
            walker = walkers[number]
            # The next step overwrites this mark unless a block has ended, since only that raises the count.
            marks_in(workspace)[walker.cursor >> COUNT_SHIFT] = walker.cursor
            walker.cursor, walker.bits, walker.is_stuck = step(workspace, walker.cursor, walker.bits)
    are_busy = True
    for number in range(NUM_PARTS):
        walker = walkers[number]
        if unlikely(walker.is_stuck):
            walker.cursor = pass_long_symbol(workspace, walker.cursor)
        are_busy &= _is_busy(walker)
    return are_busy
