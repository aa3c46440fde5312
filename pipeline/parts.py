"""Reading a little of a very large value, and verifying only the checksums of that little.

A field may store a large value *in parts*: it is then followed by a checksum for each 4096 of its bytes. If every
decoder of the field sets `_checks_parts`, the loader does not check such a value before the decoders run. Each must
instead call `check_parts` for every range of bytes before it uses them.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..dataset_format.common.errors import CorruptDatasetError
from ..dataset_format.common.memory import Array
from ..dataset_format.layout import (
    ALIGNMENT,
    PART_SIZE,
    PARTS_FIELD,
    POINTER_OFFSET_BITS,
    POINTER_TAG,
    VALUE_HEADER_SIZE,
)
from .jit.checksum import crc32
from .jit.kernels import inline, routine
from .memory import DATA, DATA_SIZE, PART_FLAGS, value_span
from .simd.access import load_word
from .simd.scalars import i64
from .simd.span import Span, address_of, cast, span_at


class ValueInParts(NamedTuple):
    data: Span
    #: One uint32 for each part. It is empty if the whole value has been checked already.
    checksums: Span
    #: The whole value's checksum, from which those of its parts start.
    seed: int
    #: The address of the sample's bits, one for each part that has been checked, and the number of this value's first.
    flags: int
    first_flag: int


@inline
def has_parts(sample: Span, next_offset: int) -> bool:
    """Whether the value that ends before `next_offset` is followed by the checksums of its parts."""
    return next_offset < len(sample) and i64(cast(sample[next_offset:], np.uint32)[2]) == PARTS_FIELD


@inline
def value_in_parts(pointer: int, storage_state: Array) -> ValueInParts:
    """The value behind a pointer, whether or not it was stored in parts."""
    data, tag = value_span(pointer, storage_state), i64(np.uint64(pointer) >> np.uint64(POINTER_OFFSET_BITS))
    row = 0 if tag == POINTER_TAG else tag - 1
    sample = span_at(storage_state[row, DATA], storage_state[row, DATA_SIZE], np.uint8)
    start, flags = address_of(data) - address_of(sample), i64(storage_state[row, PART_FLAGS])
    header, count = start + len(data) + -len(data) % ALIGNMENT, 0
    if flags != 0 and has_parts(sample, header):
        count = -(-len(data) // PART_SIZE)
        if i64(load_word(sample, header)) != 4 * count or 4 * count > len(sample) - header - VALUE_HEADER_SIZE:
            raise CorruptDatasetError("a value has the wrong number of checksums for its parts")
    checksums = span_at(address_of(sample) + header + VALUE_HEADER_SIZE, count, np.uint32)
    seed = i64(cast(sample[start - 4 :], np.uint32)[0])
    return ValueInParts(data, checksums, seed, flags, start // PART_SIZE)


@inline
def check_parts(value: ValueInParts, start: int, stop: int) -> None:
    """Raise `CorruptDatasetError` unless `value.data[start:stop]` is intact. The range may reach outside the value."""
    if len(value.checksums) and not _are_intact(value, max(i64(start), 0), min(i64(stop), len(value.data))):
        raise CorruptDatasetError("a part of a value fails its checksum")


@routine
def _are_intact(value: ValueInParts, start: int, stop: int) -> bool:
    if start >= stop:
        return True
    for part in range(start // PART_SIZE, (stop - 1) // PART_SIZE + 1):
        data = value.data[part * PART_SIZE : min((part + 1) * PART_SIZE, len(value.data))]
        flag = value.first_flag + part
        byte = span_at(value.flags + (flag >> 3), 1, np.uint8)
        # A short last part has no bit, because the next value's first part may have the same number.
        bit = 1 << (flag & 7) if len(data) == PART_SIZE else 0
        if not byte[0] & bit:
            if crc32(data, value.seed + part) != value.checksums[part]:
                return False
            byte[0] |= bit  # A race can lose another part's bit, but that part is then only checked again.
    return True
