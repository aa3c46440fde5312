"""The kernels that find the chosen frames of a batch's videos. Each frame becomes a segment of one sample."""

from __future__ import annotations

import ctypes
import functools
import mmap

import numpy as np

from ...dataset_format.common.memory import Array
from ...dataset_format.layout import member_offset
from ...fields.video.record import FRAME_ROW, IMAGE, PACKETS, TIMING
from ...pipeline.jit.kernels import brief_kernel, inline, kernel
from ...pipeline.simd.control import call_c
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import span_at

# Linux reads no more than its read-ahead size for one request, and 128 kB is the usual one.
_REQUEST_BYTES = 128 << 10
# The system reads most of a smaller video at the first touch anyway.
_SMALLEST_PAGED = 256 << 10

_ROW_SIZE = FRAME_ROW.itemsize
#: The members of a frame's row that are read before its checksum is.
_ROW = np.dtype(
    {
        "names": ["offset", "size", "height", "width", "codec", "time"],
        "formats": ["<i8", "<i8", "<u4", "<u4", "u1", "<f8"],
        "offsets": [
            *(member_offset(FRAME_ROW, name) for name in ("offset", "size")),
            *(
                member_offset(FRAME_ROW, IMAGE) + member_offset(FRAME_ROW[IMAGE], n)
                for n in ("height", "width", "codec")
            ),
            member_offset(FRAME_ROW, TIMING),
        ],
        "itemsize": _ROW_SIZE,
    }
)


@brief_kernel
def point_at_frames(
    segments: Array, numbers: Array, indices: Array, records: Array, addresses: Array, flags: int
) -> None:
    """Fill in a segment for each number. The videos are at `addresses`, and `flags` has a byte for each frame."""
    for sample in range(len(records)):
        record = records[sample]
        for place in range(numbers.shape[1]):
            segment, number = segments[sample, place], numbers[sample, place]
            segment.first_index, segment.first_position, segment.count = indices[sample], record.seed + number, 1
            segment.data, segment.stop = addresses[sample], i64(record.rows_offset)
            segment.rows = segment.data + segment.stop + number * _ROW_SIZE
            # Frames share their packets, which are checked once for all of them, when they are decoded.
            segment.verified = 0 if record.codec == PACKETS else flags + sample * numbers.shape[1] + place


@brief_kernel
def inspect_rows(segments: Array, records: Array, times: Array) -> int:
    """Copy the frames' times. Returns the first sample with a frame that its video's record does not describe, or -1.

    Crops are chosen by the record's size, so a frame of another size must never reach a decoder.
    """
    for sample in range(len(records)):
        record = records[sample]
        for place in range(times.shape[1]):
            row = span_at(segments[sample, place].rows, 1, _ROW)[0]
            is_alike = (row.codec == PACKETS) == (record.codec == PACKETS)
            if not (is_alike & (row.height == record.height) & (row.width == record.width)):
                return sample
            times[sample, place] = row.time
    return -1


def request_pages(segments: Array) -> None:
    """Tell the system exactly which pages of mapped videos these frames need.

    Left alone, it reads 128 kB or more around each page that is touched, which is several times a frame. It also reads
    them one after another, where these requests are all in flight at once.
    """
    if hasattr(mmap, "MADV_WILLNEED"):
        _request_pages(segments, (_madvise_address(), mmap.MADV_WILLNEED, mmap.PAGESIZE))


@functools.cache
def _madvise_address() -> int:
    return ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value or 0


@kernel
def _request_pages(segments: Array, system: tuple[int, int, int]) -> None:
    low = high = 0
    for number in range(len(segments)):
        if segments[number].stop >= _SMALLEST_PAGED:
            low, high = _request(segments[number].rows, segments[number].rows + _ROW_SIZE, low, high, system)
    for number in range(len(segments)):
        segment = segments[number]
        row = span_at(segment.rows, 1, _ROW)[0]  # It is not checked yet, so it may only point within the segment.
        offset, size = row["offset"], row["size"]
        if segment.stop >= _SMALLEST_PAGED and 0 <= size <= segment.stop and 0 <= offset <= segment.stop - size:
            start = segment.data + offset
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
