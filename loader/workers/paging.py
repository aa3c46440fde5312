"""Telling the system exactly which pages of a mapped video a batch needs.

Left alone, it reads 128 kB or more around each page that is touched, which is several times a frame. It also reads
them one after another, where these requests are all in flight at once.
"""

from __future__ import annotations

import ctypes
import functools
import mmap

from ...dataset_format.common.memory import Array
from ...dataset_format.layout import ROW_PREFIX
from ...pipeline.jit.kernels import inline, kernel
from ...pipeline.simd.control import call_c
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import span_at

# Linux reads no more than its read-ahead size for one request, and 128 kB is the usual one.
_REQUEST_BYTES = 128 << 10


def request_pages(segments: Array, row_size: int) -> None:
    """Start reading the row and the bytes of each of these segments of one sample."""
    if hasattr(mmap, "MADV_WILLNEED"):
        _request_pages(segments, row_size, (_madvise_address(), mmap.MADV_WILLNEED, mmap.PAGESIZE))


@functools.cache
def _madvise_address() -> int:
    return ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value or 0


@kernel
def _request_pages(segments: Array, row_size: int, system: tuple[int, int, int]) -> None:
    low = high = 0
    for number in range(len(segments)):
        low, high = _request(segments[number].rows, segments[number].rows + row_size, low, high, system)
    for number in range(len(segments)):
        segment = segments[number]
        row = span_at(segment.rows, 1, ROW_PREFIX)[0]  # It is not checked yet, so it may only point within the segment.
        offset, size = i64(row["offset"]), i64(row["size"])
        if 0 <= size <= segment.stop and segment.start <= offset <= segment.stop - size:
            start = segment.data + offset - segment.start
            low, high = _request(start, start + size, low, high, system)


@inline
def _request(start: int, stop: int, low: int, high: int, system: tuple[int, int, int]) -> tuple[int, int]:
    """Ask for the pages from `start` to `stop`, but not again for those from `low` to `high`. Returns the new two."""
    madvise, advice, page = system
    start, stop = start & -page, stop + page - 1 & -page
    if not low <= start <= high:
        low = high = start
    for address in range(high, stop, _REQUEST_BYTES):
        call_c(madvise, address, min(stop - address, _REQUEST_BYTES), advice)
    return low, max(high, stop)
