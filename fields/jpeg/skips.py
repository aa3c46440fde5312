"""Tables that pass over several symbols in one look-up. The indexer needs their lengths but not their values.

The indexer's working memory.

Every part lies at a constant offset from one address, so the hot loop needs one register for them all.
"""

from __future__ import annotations

import numpy as np

from ...dataset_format.layout import align
from ...pipeline.jit.kernels import inline, routine
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, cast
from .huffman import CODE, END_OF_BLOCK, NUM_TABLES, SYMBOL, TABLE_LENGTH, fill, run_of

#: Wider tables take longer to build than they save on a photo of 100 kB.
SKIP_BITS = 12
#: The look-ups that one load of 57 bits serves, and so how far a symbol's value may end past its look-up.
STEPS_PER_LOAD = 3
_OVERHANG = (57 - SKIP_BITS) // (STEPS_PER_LOAD - 1) - SKIP_BITS

#: Where the tables of luma lie, and `SKIPS_LENGTH` later those of chroma: for AC symbols, for exactly one AC
#: symbol, and for a DC symbol and what follows. The first is built from narrower ones, of `n` bits at `2**n`.
SEVERAL, SINGLE, FROM_DC, SKIPS_LENGTH = (number << SKIP_BITS for number in range(1, 5))

#: A skip is a uint16: the coefficients that its symbols advance by, and from this bit on the bits that they take.
#: So the skip of several symbols is the sum of theirs. Zero stands for a symbol that is too long for the table.
LENGTH_SHIFT = 11
#: Added to the advance of an end of block, which counts as one coefficient.
ENDS_BLOCK = 128
#: Of several symbols together. A block with less room may fill up, and then has no end marker to stop them.
MOST_ADVANCE = 8


@inline
def advance_of(run: int) -> int:
    return 1 + (ENDS_BLOCK if run == END_OF_BLOCK else run)


@routine
def build_skips(dc_definition: Span, ac_definition: Span, skips: Span) -> None:
    """The definitions start at the code counts of tables that `build_tables` has accepted."""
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


NUM_STATES = 1 << LENGTH_SHIFT
#: Fewer wait for their loads, and more run out of registers.
NUM_SCOUTS = 5
SCOUT = np.dtype([("cursor", "i8"), ("stop", "i8")])

#: The bits that the scouts share at a time. Each new stretch costs the blocks in which they fall into step.
#: With more, the workspace would reach the 4 MiB from which NumPy asks for huge pages at every allocation.
LONGEST_STRETCH = 3 << 17
#: A block takes at least two bits. The rest is for the blocks that follow a scout's stop.
_TRAIL_LENGTH = LONGEST_STRETCH // NUM_SCOUTS // 2 + 64

#: The stream comes last, and needs this much after the scan: more than the blocks that are read past its end.
STREAM_PADDING = 8 * 256

_SIZES = (
    NUM_SCOUTS * SCOUT.itemsize,
    NUM_STATES * 8,
    NUM_STATES * 8,
    2 * SKIPS_LENGTH * 2,
    NUM_TABLES * TABLE_LENGTH * SYMBOL.itemsize,
    NUM_TABLES * CODE.itemsize,
    NUM_SCOUTS * _TRAIL_LENGTH * 8,
    NUM_SCOUTS * _TRAIL_LENGTH * 8,
)
_SCOUTS, _CHANGES, _TABLES, _SKIPS, _SYMBOLS, _CODES, _MARKS, _ENDS, STREAM_START = np.cumsum(
    [0, *(align(size, 64) for size in _SIZES)]
).tolist()


@inline
def scouts_in(workspace: Span) -> Span:
    return cast(workspace[_SCOUTS:_CHANGES], SCOUT)


@inline
def changes_in(workspace: Span) -> Span:
    """For each state, what a step from it adds to the cursor beside a skip."""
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
def trail_start(scout: int) -> int:
    """Where a scout's marks start."""
    return scout * _TRAIL_LENGTH


@inline
def ends_in(workspace: Span) -> Span:
    return cast(workspace[_ENDS:STREAM_START], np.int64)


@inline
def stream_in(workspace: Span) -> Span:
    return workspace[STREAM_START:]
