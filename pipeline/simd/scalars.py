"""Scalars in compiled code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba import types
from numba.core import cgutils

from .emit import primitive

#: Widens any integer to int64. numba's own `int` keeps a narrow or unsigned type, which then spreads.
i64 = cast(Callable[[Any], int], np.int64)


@primitive
def trailing_zeros(word: Any) -> Any:
    """Of a 64-bit word that is not zero."""
    return types.int64, lambda context, builder, value: builder.cttz(value, cgutils.true_bit)
