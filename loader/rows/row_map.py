"""`RowMap`: which documents make up each row. It follows from the documents' lengths alone.

A *position* counts tokens through all rows, so row `r` starts at position `r * length`. A map has *entries* in order of
position, and a row belongs to the last entry that starts at or before it. One more entry, with the totals, closes it.

End to end, there is an entry (position, document) for each document in which a row starts. So there are never more
entries than rows, nor more than documents.

With whole documents, an entry is (position, document, member). It is one row, whose documents are `document` plus each
of `members[member : next member]`. If that list is empty, it is all the rows that `document` fills by itself.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ...dataset_format.common.memory import Array
from ...pipeline.jit.kernels import brief_kernel, inline
from ...pipeline.simd.span import Span, clear, span_of
from .packing import pack_documents

#: In place of a row's start: each of its documents gives only what is left after the rows that it fills by itself.
RESTS = -1
_POSITION, _DOCUMENT, _MEMBER = range(3)
# As bytes, a map is its entries, its members, and this. Its last member, the seal, is a checksum of all before it.
_FOOTER = np.dtype([(name, "<i8") for name in ("num_entries", "checksum", "sizes_checksum", "seal")])
_SEAL_SIZE = 8


class RowContents(NamedTuple):
    """The documents of some rows. Row `n` has `indices[bounds[n] : bounds[n + 1]]`, the first from `starts[n]` on."""

    indices: Array
    bounds: Array
    starts: Array


def map_parts(slices: Iterable[Array], length: int, whole_documents: bool) -> list[Array]:
    """The bytes of a map, in parts. `slices` gives the documents' sizes in tokens, with any separator counted."""
    checksum = sizes_checksum = 0

    def summed(sizes: Array) -> Array:
        nonlocal sizes_checksum
        sizes_checksum = zlib.crc32(sizes.data, sizes_checksum)
        return sizes

    if whole_documents:
        entries, members = zip(*pack_documents(map(summed, slices), length), strict=True)
    else:
        entries, members = tuple(_row_starts(map(summed, slices), length)), ()
    parts = [part.reshape(-1).view(np.uint8) for part in (*entries, *members)]
    for part in parts:
        checksum = zlib.crc32(part.data, checksum)
    footer = np.array([(sum(map(len, entries)), checksum, sizes_checksum, 0)], _FOOTER)
    footer["seal"] = zlib.crc32(footer.tobytes()[:-_SEAL_SIZE], checksum)
    return [*parts, footer.view(np.uint8)]


def _row_starts(slices: Iterable[Array], length: int) -> Iterator[Array]:
    position = document = 0
    for sizes in slices:
        bounds = np.concatenate([[position], sizes]).cumsum()
        holders = np.flatnonzero(np.diff(-bounds // length))  # The number of rows that have started changes in these.
        yield np.stack([bounds[holders], holders + document], axis=1)
        position, document = int(bounds[-1]), document + len(sizes)
    yield np.array([[position, document]], np.int64)


def is_intact(data: Array) -> bool:
    seal = int.from_bytes(data[-_SEAL_SIZE:].data, "little")
    return len(data) > _FOOTER.itemsize and zlib.crc32(data[:-_SEAL_SIZE].data) == seal


class RowMap:
    """A view of the bytes that `map_parts` gave."""

    def __init__(self, data: Array, length: int, whole_documents: bool) -> None:
        data = data.view()
        data.flags.writeable = False  # A mapped file is read-only, and the kernels are compiled for one kind of array.
        #: The checksum tells apart two maps of the same documents.
        count, self.checksum, sizes_checksum, _ = data[-_FOOTER.itemsize :].view(_FOOTER)[0].tolist()
        #: This also differs if documents meet at other places within a row, which the entries do not show.
        self.cuts_checksum: int = self.checksum << 32 | sizes_checksum
        width = 3 if whole_documents else 2
        self._entries = data[: 8 * width * count].view(np.int64).reshape(count, width)
        self._members = data[8 * width * count : -_FOOTER.itemsize].view(np.uint16)
        self._length = length
        #: The position after the last token, or with whole documents after the last row.
        self.end = int(self._entries[-1, _POSITION])

    def contents(self, rows: Array) -> RowContents:
        bounds, starts, found = (np.empty(len(rows) + extra, np.int64) for extra in (1, 0, 0))
        _find_rows(self._entries, self._length, rows, bounds, starts, found)
        indices = np.empty(bounds[-1], np.int64)
        _list_documents(self._entries, self._members, bounds, starts, found, indices)
        return RowContents(indices, bounds, starts)


@inline
def _find_entries(table: Span, width: int, length: int, rows: Span, found: Span) -> None:
    """A binary search for each row. They all take each step together, so that their reads of memory overlap."""
    clear(found)
    count = len(table) // width
    while count > 1:
        half = count // 2
        for row in range(len(rows)):
            found[row] += half * (table[(found[row] + half) * width + _POSITION] <= rows[row] * length)
        count -= half


@brief_kernel
def _find_rows(entries: Array, length: int, rows: Array, bounds: Array, starts: Array, found: Array) -> None:
    """For each row, find its entry, the number of its documents, and where it starts in the first."""
    table, width = span_of(entries), entries.shape[1]
    _find_entries(table, width, length, span_of(rows), span_of(found))
    bounds[0] = 0
    for row in range(len(rows)):
        position, number = rows[row] * length, found[row]
        if position < 0 or number + 1 == len(entries):
            raise IndexError("there is no such row")
        entry, following = table[number * width :], table[(number + 1) * width :]
        starts[row], count = position - entry[_POSITION], 1
        if width > _MEMBER:
            if following[_MEMBER] > entry[_MEMBER]:
                starts[row], count = RESTS, following[_MEMBER] - entry[_MEMBER]
        elif following[_POSITION] <= position + length:
            # The next row starts in the next entry's document. This row has a part of it, unless it starts just there.
            is_shared = following[_POSITION] < position + length and number + 2 < len(entries)
            count = following[_DOCUMENT] - entry[_DOCUMENT] + is_shared
        bounds[row + 1] = bounds[row] + count


@brief_kernel
def _list_documents(entries: Array, members: Array, bounds: Array, starts: Array, found: Array, indices: Array) -> None:
    table, width, listed = span_of(entries), entries.shape[1], span_of(indices)
    for row in range(len(found)):
        entry, own = table[found[row] * width :], listed[bounds[row] : bounds[row + 1]]
        for place in range(len(own)):
            step = span_of(members)[entry[_MEMBER] + place] if starts[row] == RESTS else place
            own[place] = entry[_DOCUMENT] + step
