"""The layout of the decoder's working memory, which has the same size for every image.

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
#: A reader decodes up to two symbols too many before it is stopped. Their values go into these extra blocks.
SPARE_BLOCKS = 2
COEFFICIENTS_LENGTH = 64 * (MOST_BLOCKS + 2 * SPARE_BLOCKS)
#: A reader's buffer of unstuffed bytes. Each symbol covers at least one coefficient and takes fewer than four bytes,
#: so even a damaged scan fills the coefficients before the reader passes the end of this buffer.
STREAM_LENGTH = 4 * COEFFICIENTS_LENGTH + STRIDE

#: An entry of the state machine in `states.py`. After reading the coefficient with zigzag number k of a block, a reader
#: is in state `STATES_PER_BLOCK * (block + 1) + k`. The entry gives that coefficient's place in the buffer, the Huffman
#: table for the next symbol, and the state that follows if that symbol has no run of zeros.
STATE = np.dtype([("slot", "u2"), ("table", "u2"), ("following", "u4")])
#: Twice the coefficients, so that the run of 64 in an end-of-block symbol leads to a state of the same block.
STATES_PER_BLOCK = 128
NUM_STATES = STATES_PER_BLOCK * (MOST_BLOCKS + SPARE_BLOCKS + 2)

READER = np.dtype(
    [
        (name, "i8")
        for name in (
            "position",  # In bits, within the reader's stream.
            "state",
            "stop",  # The state in which it is done.
            "row",  # Its run: a row of MCUs, a column to start from and a number of MCUs.
            "column",
            "count",
            "done",  # The MCUs that it will have read at `stop`: fewer than `count` if a restart marker comes first.
            "source",  # The bytes of the JPEG that it has yet to read.
            "source_end",
            "stream_length",
        )
    ]
)

#: Where a block's pixels go: their offset in the planes, the distance between columns, and their number each way.
TARGET = np.dtype([("offset", "i8"), ("step", "i4"), ("kept", "i4")])

_SIZES = (
    # The JPEG's Huffman tables, the idle readers' table and the multi-symbol tables. At offset zero, a look-up in them
    # needs one addition less.
    2 * NUM_TABLES * TABLE_LENGTH * SYMBOL.itemsize,
    8,  # A number that identifies the layout of MCU for which the states were built.
    NUM_READERS * READER.itemsize,
    NUM_TABLES * CODE.itemsize,
    NUM_STATES * STATE.itemsize,
    NUM_READERS * COEFFICIENTS_LENGTH * 2,
    NUM_READERS * STREAM_LENGTH,
    6 * GROUP_LENGTH * 4,
    (MOST_BLOCKS + GROUP) * TARGET.itemsize,
)
_SYMBOLS, _ARRANGEMENT, _READERS, _CODES, _STATES, _COEFFICIENTS, _STREAMS, _SCALES, _TARGETS, WORKSPACE_SIZE = (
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
    return cast(workspace[_CODES:_STATES], CODE)


@inline
def states_in(workspace: Span) -> Span:
    return cast(workspace[_STATES:_COEFFICIENTS], STATE)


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
