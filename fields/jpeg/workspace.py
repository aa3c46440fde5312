"""The decoder's fixed working memory.

Every part lies at a constant offset from one address, so the hot loop needs one register for them all.
"""

from __future__ import annotations

import numpy as np

from ...dataset_format.layout import align
from ...pipeline.jit.kernels import inline
from ...pipeline.simd.span import Span, cast
from ...pipeline.simd.target import LANES
from .huffman import CODE, NUM_TABLES, SYMBOL, TABLE_LENGTH
from .markers import MOST_BLOCKS_PER_STEP
from .scan import STRIDE

#: Runs of blocks that are decoded at once.
NUM_READERS = 4
#: Blocks that one IDCT transforms, side by side in its vectors.
GROUP = LANES // 8
GROUP_LENGTH = 64 * GROUP

MOST_BLOCKS = MOST_BLOCKS_PER_STEP
#: A reader takes up to two symbols too many before it is stopped. These blocks catch them.
SPARE_BLOCKS = 2
COEFFICIENTS_LENGTH = 64 * (MOST_BLOCKS + 2 * SPARE_BLOCKS)
#: Each symbol moves on by a coefficient at least and takes under four bytes, so no stream can outrun this.
STREAM_LENGTH = 4 * COEFFICIENTS_LENGTH + STRIDE

#: A reader's place in its run is a cell: `CELLS_PER_BLOCK * (block + 1) + k` once it has read the
#: coefficient with zigzag number k. A cell says where that coefficient goes and how the next is read.
CELL = np.dtype([("slot", "u2"), ("table", "u2"), ("following", "u4")])
CELLS_PER_BLOCK = 128  # So that an end of block, from any coefficient, stays within its block's cells.
NUM_CELLS = CELLS_PER_BLOCK * (MOST_BLOCKS + SPARE_BLOCKS + 2)

READER = np.dtype(
    [
        (name, "i8")
        for name in (
            "position",  # In bits, within the reader's stream.
            "cell",
            "stop",  # The cell at which it is done.
            "row",  # Its run: a row of MCUs, a column to start from and a number of MCUs.
            "column",
            "count",
            "done",  # MCUs that it will have read at `stop`. A restart marker ends them early.
            "source",  # The bytes of the JPEG that it has yet to read.
            "source_end",
            "stream_length",
        )
    ]
)

#: Where a block's pixels go: their offset in the planes, the distance between columns, and their number each way.
TARGET = np.dtype([("offset", "i8"), ("step", "i4"), ("kept", "i4")])

_SIZES = (
    # The JPEG's Huffman tables, the idle one and the leaping ones. Coming first saves each look-up an addition.
    2 * NUM_TABLES * TABLE_LENGTH * SYMBOL.itemsize,
    8,  # The arrangement that the cells were made for.
    NUM_READERS * READER.itemsize,
    NUM_TABLES * CODE.itemsize,
    NUM_CELLS * CELL.itemsize,
    NUM_READERS * COEFFICIENTS_LENGTH * 2,
    NUM_READERS * STREAM_LENGTH,
    6 * GROUP_LENGTH * 4,
    (MOST_BLOCKS + GROUP) * TARGET.itemsize,
)
_SYMBOLS, _ARRANGEMENT, _READERS, _CODES, _CELLS, _COEFFICIENTS, _STREAMS, _SCALES, _TARGETS, WORKSPACE_SIZE = (
    np.cumsum([0, *(align(size, 64) for size in _SIZES)]).tolist()
)


@inline
def arrangement_in(workspace: Span) -> Span:
    return cast(workspace[_ARRANGEMENT:_READERS], np.int64)


@inline
def readers_in(workspace: Span) -> Span:
    return cast(workspace[_READERS:_CODES], READER)


@inline
def symbols_in(workspace: Span) -> Span:
    return cast(workspace[_SYMBOLS:_ARRANGEMENT], SYMBOL)


@inline
def codes_in(workspace: Span) -> Span:
    return cast(workspace[_CODES:_CELLS], CODE)


@inline
def cells_in(workspace: Span) -> Span:
    return cast(workspace[_CELLS:_COEFFICIENTS], CELL)


@inline
def coefficients_in(workspace: Span, reader: int) -> Span:
    start = reader * COEFFICIENTS_LENGTH
    return cast(workspace[_COEFFICIENTS:_STREAMS], np.int16)[start : start + COEFFICIENTS_LENGTH]


@inline
def stream_in(workspace: Span, reader: int) -> Span:
    start = _STREAMS + reader * STREAM_LENGTH
    return workspace[start : start + STREAM_LENGTH]


@inline
def scales_in(workspace: Span) -> Span:
    return cast(workspace[_SCALES:_TARGETS], np.float32)


@inline
def targets_in(workspace: Span) -> Span:
    return cast(workspace[_TARGETS:WORKSPACE_SIZE], TARGET)
