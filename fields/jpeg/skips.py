"""The indexer's look-up tables, and the layout of its working memory.

The indexer needs the lengths of symbols but not their values, so one table entry, called a *skip*, can pass over
several symbols. Every part of the working memory lies at a constant offset from one address, so the hot loop in
`block_ends.py` needs one register for them all.
"""

from __future__ import annotations

import numpy as np

from ...dataset_format.layout import align
from ...pipeline.jit.kernels import inline, routine
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, cast
from .huffman import CODE, END_OF_BLOCK, NUM_TABLES, SYMBOL, TABLE_LENGTH, fill, run_of

#: The bits that index a table. Wider tables take longer to build than they save on a photo of 100 kB.
SKIP_BITS = 12
#: The look-ups that one load of 57 bits must serve.
STEPS_PER_LOAD = 3
# How many bits a symbol's value may extend beyond the `SKIP_BITS` of its look-up, for that load to suffice.
_OVERHANG = (57 - SKIP_BITS) // (STEPS_PER_LOAD - 1) - SKIP_BITS

#: The offsets of luma's three tables: for several AC symbols, for exactly one AC symbol, and for a DC symbol with the
#: AC symbols after it. Chroma's follow `SKIPS_LENGTH` later. The space before `SEVERAL` holds the narrower tables from
#: which it is built: the one indexed by `n` bits is at offset `2**n`.
SEVERAL, SINGLE, FROM_DC, SKIPS_LENGTH = (number << SKIP_BITS for number in range(1, 5))

#: A skip is a uint16. Below this bit it counts the coefficients that its symbols cover, and from this bit up it counts
#: their bits, so the skip of several symbols is the sum of their skips. Zero marks a symbol too long for the table.
LENGTH_SHIFT = 11
#: An end-of-block symbol counts as this many coefficients, plus one.
ENDS_BLOCK = 128
#: The most coefficients that a skip of several symbols covers. Nearer than this to the end of a block, symbols are
#: read singly, because a block that fills up has no end-of-block symbol to stop a skip from entering the next.
MOST_ADVANCE = 8

NUM_STATES = 1 << LENGTH_SHIFT
#: The parts of a scan that are read at once. With fewer the CPU waits for loads; with more it runs out of registers.
NUM_PARTS = 5
PART = np.dtype([("cursor", "i8"), ("stop", "i8")])

#: The most bits that are divided into parts at a time. Longer stretches resynchronise less often, but the workspace
#: would reach 4 MiB, from which size NumPy asks the system for huge pages at every allocation.
LONGEST_STRETCH = 3 << 17
#: The most marks that one part records. A block takes at least two bits, and a few blocks are read past the part's end.
_MOST_MARKS = LONGEST_STRETCH // NUM_PARTS // 2 + 64

#: The unstuffed scan comes last in the workspace. These bytes after it cover the blocks that are read past its end.
STREAM_PADDING = 8 * 256

_SIZES = (
    NUM_PARTS * PART.itemsize,
    NUM_STATES * 8,
    NUM_STATES * 8,
    2 * SKIPS_LENGTH * 2,
    NUM_TABLES * TABLE_LENGTH * SYMBOL.itemsize,
    NUM_TABLES * CODE.itemsize,
    NUM_PARTS * _MOST_MARKS * 8,
    NUM_PARTS * _MOST_MARKS * 8,
)
_PARTS, _CHANGES, _TABLES, _SKIPS, _SYMBOLS, _CODES, _MARKS, _ENDS, STREAM_START = np.cumsum(
    [0, *(align(size, 64) for size in _SIZES)]
).tolist()


@inline
def advance_of(run: int) -> int:
    return 1 + (ENDS_BLOCK if run == END_OF_BLOCK else run)


@routine
def build_skips(dc_definition: Span, ac_definition: Span, skips: Span) -> None:
    """Build one component's tables from the JPEG's definitions, which `build_tables` must have accepted."""
    for width in range(SKIP_BITS + 1):
        _fill_table(skips, 1 << width, width, ac_definition, True, MOST_ADVANCE)
    _fill_table(skips, SINGLE, SKIP_BITS, ac_definition, True, 0)
    _fill_table(skips, FROM_DC, SKIP_BITS, dc_definition, False, MOST_ADVANCE)


@routine
def _fill_table(skips: Span, start: int, width: int, definition: Span, is_ac: bool, most_advance: int) -> None:
    at, count = start, 0
    for length in range(1, width + 1):
        for _ in range(definition[length - 1]):
            symbol, stop = i64(definition[16 + count]), at + (1 << width - length)
            taken, run = length + (symbol & 15), run_of(symbol, is_ac)
            skip = taken << LENGTH_SHIFT | advance_of(run)
            rest = 1 << (0 if run == END_OF_BLOCK else max(width - taken, 0))  # The table for the bits that are left.
            _fill_code(skips[at:stop], skip if taken <= width + _OVERHANG else 0, skips[rest : 2 * rest], most_advance)
            at, count = stop, count + 1
    fill(skips[at : start + (1 << width)], 0)


@inline
def _fill_code(entries: Span, skip: int, followers: Span, most_advance: int) -> None:
    if len(followers) == 1 or most_advance == 0:
        fill(entries, skip)
        return
    for start in range(0, len(entries), len(followers)):  # Once for each of the symbol's values.
        for position in range(len(followers)):
            joined = np.uint16(skip + followers[position])
            entries[start + position] = joined if joined & ENDS_BLOCK - 1 <= most_advance else np.uint16(skip)


@inline
def parts_in(workspace: Span) -> Span:
    return cast(workspace[_PARTS:_CHANGES], PART)


@inline
def changes_in(workspace: Span) -> Span:
    """For each state, what a step adds to the cursor besides the skip: zero, or the move to the next block."""
    return cast(workspace[_CHANGES:_TABLES], np.int64)


@inline
def tables_in(workspace: Span) -> Span:
    """For each state, where its table starts among the skips."""
    return cast(workspace[_TABLES:_SKIPS], np.int64)


@inline
def skips_in(workspace: Span) -> Span:
    return cast(workspace[_SKIPS:_SYMBOLS], np.uint16)


@inline
def symbols_in(workspace: Span) -> Span:
    return cast(workspace[_SYMBOLS:_CODES], SYMBOL)


@inline
def codes_in(workspace: Span) -> Span:
    return cast(workspace[_CODES:_MARKS], CODE)


@inline
def marks_in(workspace: Span) -> Span:
    return cast(workspace[_MARKS:_ENDS], np.int64)


@inline
def first_mark(part: int) -> int:
    """Where a part's marks start in `marks_in`."""
    return part * _MOST_MARKS


@inline
def ends_in(workspace: Span) -> Span:
    return cast(workspace[_ENDS:STREAM_START], np.int64)


@inline
def stream_in(workspace: Span) -> Span:
    return workspace[STREAM_START:]
