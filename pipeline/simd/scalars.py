"""Operations on single integers, and the CPU instructions that speed up a CRC."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba import types
from numba.core import cgutils

from .emit import I8, I32, I64, as_index, call_llvm, primitive

#: Widens any integer to int64. numba's own `int` keeps a narrow or unsigned type, and so would the results.
i64 = cast(Callable[[Any], int], np.int64)


@primitive
def trailing_zeros(word: Any) -> Any:
    """The number of zero bits below the lowest set bit of a 64-bit word, which must not be zero."""
    return types.int64, lambda context, builder, value: builder.cttz(value, cgutils.true_bit)


@primitive
def fold(vector: Any, factors: Any) -> Any:
    """The sum of the carry-less products of two pairs of 64-bit lanes. Needs `HAS_CARRYLESS_MULTIPLY`."""

    def emit(context: Any, builder: Any, left: Any, right: Any) -> Any:
        low, high = (call_llvm(builder, "llvm.x86.pclmulqdq", left.type, [left, right, I8(half)]) for half in (0, 17))
        return builder.xor(low, high)

    return vector, emit


@primitive
def crc_instruction(state: Any, word: Any) -> Any:
    """Advance a CRC-32 by eight bytes. Needs `HAS_CRC_INSTRUCTION`."""

    def emit(context: Any, builder: Any, crc: Any, data: Any) -> Any:
        narrow = builder.trunc(as_index(context, builder, crc, state), I32)
        return builder.zext(call_llvm(builder, "llvm.aarch64.crc32x", I32, [narrow, data]), I64)

    return types.int64, emit
