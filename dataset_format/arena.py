"""The values of one sample, while its fields are encoded."""

from __future__ import annotations

import operator
import struct
import zlib
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .errors import UsageError
from .layout import ALIGNMENT, POINTER_OFFSET_BITS, POINTER_OFFSET_MASK, POINTER_TAG, VALUE_HEADER, Array, Buffer, align

#: `zlib.crc32`, or a faster equal.
Crc32: TypeAlias = Callable[[Any, int], int]

_CHECKED_HEADER = struct.Struct("<QI")


class Arena:
    """It is the `malloc` that fields are given."""

    def __init__(self) -> None:
        self.field_number = 0
        self.size = 0
        self.payload_size = 0
        self._values: list[tuple[int, Array, Crc32]] = []

    def __call__(self, size: int) -> tuple[int, Array]:
        size = operator.index(size)
        if not 0 <= size <= POINTER_OFFSET_MASK - self.size:
            raise UsageError(f"malloc({size}): a size is not negative, and a sample holds at most 1 TiB")
        data = np.zeros(size, np.uint8)
        return self.adopt(data), data

    def adopt(self, data: Array, crc32: Crc32 = zlib.crc32) -> int:
        """The pointer to a flat array of bytes, which is not copied. Nothing may change it once the sample is done."""
        pointer, size = POINTER_TAG << POINTER_OFFSET_BITS | self.size, len(data)
        self._values.append((self.field_number, data, crc32))
        self.size += VALUE_HEADER.size + align(size)
        self.payload_size += size
        return pointer

    def seal(self) -> tuple[list[Buffer], int]:
        """The sample's bytes, and the checksum of its values' headers."""
        pieces: list[Buffer] = []
        headers_checksum = 0
        for field_number, data, crc32 in self._values:
            checksum = crc32(data, zlib.crc32(_CHECKED_HEADER.pack(data.size, field_number)))
            header = VALUE_HEADER.pack(data.size, field_number, checksum)
            headers_checksum = zlib.crc32(header, headers_checksum)
            pieces += [header, data.data, bytes(-data.size % ALIGNMENT)]
        return pieces, headers_checksum
