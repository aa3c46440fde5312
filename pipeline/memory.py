"""How decoders reach stored values: `memory_read`, `memcpy`, and the `storage_state` behind them.

`storage_state` has a row for each sample of a call, with that sample's addresses in memory. A stored pointer
holds a fixed tag in its high bits and an offset within its own sample in the rest. That is enough for a per-sample
decoder, which gets one row. For a decoder that sees a whole batch, the loader replaces each pointer's tag with the
number of its sample's row, plus one.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from ..dataset_format.common.errors import CorruptDatasetError
from ..dataset_format.common.memory import Array, bytes_at
from ..dataset_format.layout import ALIGNMENT, POINTER_OFFSET_BITS, POINTER_OFFSET_MASK, POINTER_TAG, VALUE_HEADER_SIZE
from .jit.kernels import brief_kernel, inline
from .simd.access import load_word
from .simd.arrays import readonly_array
from .simd.scalars import i64
from .simd.span import Span, address_of, copy, span_at

# The columns of `storage_state`: the address and the size of the sample's values, the address of its row in the
# file's index, and the address and the size of what `BuiltinOperation._prepare_sample` returned. Then comes the
# address of the bits that say which parts of the sample's large values have been checked, or 0. The last is the address
# of the sample's frames (sizes.py), or 0.
DATA, DATA_SIZE, ROW, PREPARED, PREPARED_SIZE, PART_FLAGS, FRAMES = range(7)
STATE_COLUMNS = 7


@inline
def value_span(pointer: int, storage_state: Array) -> Span:
    """The bytes behind a pointer, after checking that they lie within the pointer's sample."""
    tag, offset = i64(np.uint64(pointer) >> np.uint64(POINTER_OFFSET_BITS)), i64(pointer) & POINTER_OFFSET_MASK
    if tag == POINTER_TAG and len(storage_state) > 1:
        raise ValueError(
            "a pointer stored inside a value can only be followed by a decoder that sets per_sample = True"
        )
    row = 0 if tag == POINTER_TAG else tag - 1
    if not 0 <= row < len(storage_state):
        raise CorruptDatasetError("memory_read was given something that is not a pointer from malloc")
    sample = span_at(storage_state[row, DATA], storage_state[row, DATA_SIZE], np.uint8)
    start = offset + VALUE_HEADER_SIZE
    if offset % ALIGNMENT or start > len(sample) or load_word(sample, offset) > np.uint64(len(sample) - start):
        raise CorruptDatasetError("a pointer leads outside its sample")
    return sample[start : start + i64(load_word(sample, offset))]


@inline
def prepared_span(storage_state: Array, sample: int) -> Span:
    """What `_prepare_sample` returned for this sample. It is empty if that method has not run."""
    return span_at(storage_state[sample, PREPARED], storage_state[sample, PREPARED_SIZE], np.uint8)


def memory_read(pointer: int, storage_state: Array) -> Array:
    """The read-only bytes behind a pointer from `malloc`. They are valid until the decoder returns."""
    address, size = _find_value(int(pointer), storage_state)
    view = bytes_at(address, size)
    view.flags.writeable = False
    return view


def memcpy(source: Array, destination: Array) -> None:
    """Copy the bytes of one contiguous array to the start of another, which must have room for them."""
    if not (source.flags.c_contiguous and destination.flags.c_contiguous):
        raise ValueError("memcpy needs contiguous arrays")
    if source.nbytes > destination.nbytes:
        raise ValueError(f"memcpy of {source.nbytes} bytes into a destination of {destination.nbytes}")
    destination.reshape(-1).view(np.uint8)[: source.nbytes] = source.reshape(-1).view(np.uint8)


@brief_kernel
def _find_value(pointer: int, storage_state: Array) -> tuple[int, int]:
    value = value_span(pointer, storage_state)
    return address_of(value), len(value)


@overload(memory_read, strict=False)  # type: ignore[untyped-decorator]
def _compiled_memory_read(pointer: Any, storage_state: Any) -> Any:
    return lambda pointer, storage_state: readonly_array(value_span(pointer, storage_state))


@overload(memcpy, strict=False)  # type: ignore[untyped-decorator]
def _compiled_memcpy(source: Any, destination: Any) -> Any:
    if not (isinstance(source, types.Array) and isinstance(destination, types.Array) and destination.mutable):
        return None

    def checked_copy(source: Array, destination: Array) -> None:
        if not (source.flags.c_contiguous and destination.flags.c_contiguous):
            raise ValueError("memcpy needs contiguous arrays")
        if source.nbytes > destination.nbytes:
            raise ValueError("memcpy was given more bytes than its destination holds")
        target = span_at(destination.ctypes.data, destination.nbytes, np.uint8)
        copy(span_at(source.ctypes.data, source.nbytes, np.uint8), target)

    return checked_copy
