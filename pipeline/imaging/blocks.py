"""Walking over bytes in blocks of whole vectors. A short last block is worked on in a spare buffer."""

from __future__ import annotations

from ..jit.kernels import inline
from ..simd.control import unlikely
from ..simd.span import Span, copy
from ..simd.target import LANES

#: The bytes in a vector.
BYTES = 4 * LANES
#: A `spill` of this size serves blocks of three vectors.
SPILL_SIZE = 3 * BYTES


@inline
def open_block(data: Span, at: int, size: int, spill: Span) -> Span:
    """`size` bytes that may be read and written, starting with those of `data` from `at` on."""
    if unlikely(at + size > len(data)):
        copy(data[at:], spill)
        return spill
    return data[at:]


@inline
def close_block(data: Span, at: int, size: int, spill: Span) -> None:
    if unlikely(at + size > len(data)):
        copy(spill[: len(data) - at], data[at:])
