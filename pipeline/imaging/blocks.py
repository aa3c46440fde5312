"""Processing a buffer in fixed-size blocks when its length is not a multiple of the block size.

Vector code always reads and writes whole blocks. The last, partial block is therefore copied to a small `spill`
buffer, processed there, and copied back.
"""

from __future__ import annotations

from ..jit.kernels import inline
from ..simd.control import unlikely
from ..simd.span import Span, copy
from ..simd.target import LANES

#: The size of one vector register, in bytes.
BYTES = 4 * LANES
#: A `spill` buffer of this size is enough for blocks of up to three vectors.
SPILL_SIZE = 3 * BYTES


@inline
def open_block(data: Span, at: int, size: int, spill: Span) -> Span:
    """Return `size` bytes that are safe to read and write: `data[at:]` itself, or a copy of its end in `spill`."""
    if unlikely(at + size > len(data)):
        copy(data[at:], spill)
        return spill
    return data[at:]


@inline
def close_block(data: Span, at: int, size: int, spill: Span) -> None:
    """Copy the block back into `data`, if `open_block` placed it in `spill`."""
    if unlikely(at + size > len(data)):
        copy(spill[: len(data) - at], data[at:])
