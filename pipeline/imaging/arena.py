"""Cutting a kernel's working memory out of one scratch buffer, so that it touches only what an image needs."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ..jit.kernels import inline
from ..simd.span import Span, cast

#: The most that one `take` wastes. An arena's own cursor takes as much.
OVERHEAD = 64


@inline
def round_up(size: int, step: int) -> int:
    """`step` is a power of two."""
    return size + step - 1 & -step


@inline
def open_arena(scratch: Span) -> Span:
    cast(scratch, np.int64)[0] = OVERHEAD
    return scratch


@inline
def take(arena: Span, nbytes: int, dtype: Any) -> Span:
    """Uninitialised memory, on a cache line of its own."""
    cursor = cast(arena, np.int64)
    start = cursor[0]
    if not 0 <= nbytes <= len(arena) - start:
        raise CorruptDatasetError("the image is larger than the file's description allows")
    cursor[0] = start + round_up(nbytes, OVERHEAD)
    return cast(arena[start : start + nbytes], dtype)
