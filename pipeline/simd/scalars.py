"""Scalars in compiled code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba import types

from .emit import I64, as_index, call_llvm, primitive

#: Widens any integer to int64. numba's own `int` keeps a narrow or unsigned type, which then spreads.
i64 = cast(Callable[[Any], int], np.int64)


@primitive
def rotate_left(word: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, value: Any, amount: Any) -> Any:
        return call_llvm(builder, "llvm.fshl.i64", I64, [value, value, as_index(context, builder, amount, count)])

    return types.uint64, emit
