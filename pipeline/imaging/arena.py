"""An arena: a simple allocator that hands out consecutive pieces of one scratch buffer.

The buffer is sized for the largest image in the file. Allocating from its start for each image means that a small
image touches only a small part of it, which stays in cache.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ..jit.kernels import inline, routine
from ..simd.span import Span, cast

#: Allocations are rounded up to this many bytes. Allow this much extra for each, and once more for the arena's header.
OVERHEAD = 64


@inline
def round_up(size: int, step: int) -> int:
    """Round `size` up to a multiple of `step`, which must be a power of two."""
    return size + step - 1 & -step


@inline
def open_arena(scratch: Span) -> Span:
    """Make `scratch` an empty arena. Its first eight bytes hold the offset of the next free byte."""
    cast(scratch, np.int64)[0] = OVERHEAD
    return scratch


@inline
def take(arena: Span, nbytes: int, dtype: Any) -> Span:
    """Allocate `nbytes` of uninitialised memory, starting on a cache line, and view them as `dtype`."""
    return cast(_take_bytes(arena, nbytes), dtype)


@routine
def _take_bytes(arena: Span, nbytes: int) -> Span:
    cursor = cast(arena, np.int64)
    start = cursor[0]
    if not 0 <= nbytes <= len(arena) - start:
        raise CorruptDatasetError("the image is larger than the file's description allows")
    cursor[0] = start + round_up(nbytes, OVERHEAD)
    return arena[start : start + nbytes]
