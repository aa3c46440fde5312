"""Which bytes of a sample to read when only some of its fields are wanted.

A sample keeps its layout in memory, because pointers are offsets within it. The large values of other fields are left
as *gaps*: address space that is never written, and so takes no memory. Their 16-byte headers are read all the same,
since the checksum over all headers is what ties a sample's values to its index row.

The gaps are first estimated from the pointers in the index row, so that a sample usually takes one or two reads. Then
the headers are followed, and anything wanted that turns out to lie in a gap is read too. The result is therefore right
for any field, even a custom one that keeps pointers inside its values.
"""

from __future__ import annotations

import mmap
import re
from bisect import bisect_right
from collections.abc import Callable, Collection
from itertools import pairwise
from typing import TypeAlias

from ..common.memory import Array, reserve
from ..description import Description, FieldEntry
from ..layout import (
    ALIGNMENT,
    KEY_FIELD,
    PART_SIZE,
    PARTS_FIELD,
    POINTER_OFFSET_BITS,
    POINTER_TAG,
    VALUE_HEADER,
    VALUE_HEADER_SIZE,
    Buffer,
    align,
)

#: The offsets at which a stretch of bytes starts and stops.
ByteRange: TypeAlias = tuple[int, int]

_OFFSET_BYTES = POINTER_OFFSET_BITS // 8
_TAG = re.compile(re.escape(POINTER_TAG.to_bytes(8 - _OFFSET_BYTES, "little")))
# No pointer leads to a sample's key or to a value's part checksums, either of which may follow a large value. So a gap
# ends early by the size of those checksums and this many bytes, which nearly always saves a further read.
_GAP_MARGIN = 512
# A gap takes address space and page tables, and Windows limits both. So this share of it counts as memory in use.
_GAP_SHARE = 1 / 32


class Selection:
    """The wanted fields of a dataset. Values of other fields are skipped if they have `smallest_skip` bytes or more."""

    def __init__(self, description: Description, fields: Collection[int], smallest_skip: int) -> None:
        self.fields, self.smallest_skip = frozenset(fields), smallest_skip
        #: Text that differs between selections that read different bytes, for the keys of a cache.
        self.key = f"{sorted(self.fields)} {smallest_skip}"
        #: False if the index rows hold all that is wanted, as for labels. No byte of any sample is then read.
        self.has_values = any(number == KEY_FIELD or stores_values(description.fields[number]) for number in fields)
        others = [entry for number, entry in enumerate(description.fields) if number not in self.fields]
        least = smallest_skip if self.has_values else 1
        #: Whether any sample has bytes to skip.
        self.skips = any(entry.size_range.high >= least for entry in others)
        means = [entry.total_size // max(description.num_samples, 1) for entry in others]
        #: Estimates, from the description, of the sizes of a mean sample's gaps.
        self.mean_gaps = [mean for mean in means if mean >= least]
        self._record_offsets = [description.record_offset(number) for number in range(len(description.fields))]
        self._may_have_parts = [entry.may_have_parts for entry in description.fields]
        self._zeros = reserve(0)

    def gaps(self, row: Buffer, size: int) -> list[ByteRange]:
        """The stretches of a sample of `size` bytes that, going by its row, hold only unwanted values."""
        owners = {}
        for tag in _TAG.finditer(row, self._record_offsets[0] + _OFFSET_BYTES):
            place = tag.start() - _OFFSET_BYTES
            offset = int.from_bytes(row[place : tag.start()], "little")
            if offset < size and offset % ALIGNMENT == 0:
                owners[offset] = bisect_right(self._record_offsets, place) - 1
        return [
            (start + VALUE_HEADER_SIZE, stop - _GAP_MARGIN - align(4 * (stop - start) // PART_SIZE) * has_parts)
            for start, stop in pairwise([*sorted(owners), size])
            if owners[start] not in self.fields and stop - start >= self.smallest_skip
            for has_parts in [self._may_have_parts[owners[start]]]
        ]

    def complete(self, sample: memoryview, gaps: list[ByteRange], read: Callable[[int, int], object]) -> None:
        """Follow a sample's headers, and call `read(start, stop)` for each header or wanted value that is in a gap."""
        unread = list(gaps)

        def require(start: int, stop: int, extra: int = 0) -> None:
            for number, (low, high) in enumerate(unread):
                if max(start, low) < min(stop, high):
                    unread[number] = min(stop + extra, high), high
                    read(max(start, low), unread[number][0])

        offset, is_wanted, size = 0, True, self.smallest_skip
        while offset + VALUE_HEADER_SIZE <= len(sample):
            # Small values tend to come in numbers, and a read for each header would cost more than their bytes.
            require(offset, offset + VALUE_HEADER_SIZE, self.smallest_skip if size < self.smallest_skip else 0)
            size, field_number, _ = VALUE_HEADER.unpack_from(sample, offset)
            offset += VALUE_HEADER_SIZE
            if size > len(sample) - offset:
                return  # The header is damaged, which is reported when the sample is checked.
            if field_number != PARTS_FIELD:
                is_wanted = field_number in self.fields or field_number == KEY_FIELD
            if is_wanted:
                require(offset, offset + size)
            offset += align(size)

    def zeros(self, size: int) -> Array:
        """What stands in for samples of which nothing is read. Compiled code may follow a bad pointer into it."""
        zeros = self._zeros
        if len(zeros) < size:
            self._zeros = zeros = reserve(2 * size)
        return zeros[:size]


def stores_values(entry: FieldEntry) -> bool:
    """Whether any sample has a value of this field. Empty values show only by the pointers to them."""
    has_pointers = any(bounds.high >> POINTER_OFFSET_BITS == POINTER_TAG for bounds in entry.ranges.values())
    return has_pointers or entry.size_range.high != 0


def memory_saved(gap_size: int) -> int:
    """The memory that a gap saves. The pages at its two ends are shared with bytes that are read."""
    return max(int(gap_size * (1 - _GAP_SHARE)) - 2 * mmap.PAGESIZE, 0)
