"""The indexer's working memory.

Every part lies at a constant offset from one address, so the hot loop needs one register for them all.
"""

from __future__ import annotations

import numpy as np

from ...dataset_format.layout import align
from ...pipeline.kernels import inline
from ...pipeline.simd.span import Span, cast
from .huffman import CODE, NUM_TABLES, SYMBOL, TABLE_LENGTH
from .skips import LENGTH_SHIFT, SKIPS_LENGTH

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
