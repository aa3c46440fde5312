"""The plane decoder of sample tiles: it decodes the tiles under a crop, one row of them at a time.

A row of decoded tiles is a band as the resize takes it. Only the header, the offsets of those tiles and the tiles
themselves are read and checked, so the cost of a crop does not depend on the size of the image.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...dataset_format.common.errors import CorruptDatasetError
from ...pipeline.imaging.decoding import OPEN, Area, add_plane, decoding_at, stored_value, strip_of
from ...pipeline.imaging.filters import ALL
from ...pipeline.jit.kernels import inline
from ...pipeline.jit.linking import linked
from ...pipeline.parts import ValueInParts, check_parts
from ...pipeline.simd.access import prefetch
from ...pipeline.simd.span import Span, address_of, cast
from .sample_decoder import DAMAGED, WRONG_SIZE, unpack_tile
from .sample_layout import HEADER, HEADER_SIZE, OFFSET_SIZE, TILE_COLUMNS, TILE_ROWS

_CACHE_LINE = 64
#: The bytes that are prefetched for each channel of a tile. A photo's take 280 on average.
_PREFETCHED = 5 * _CACHE_LINE


@linked
def decode_sample_tiles(address: int, step: int) -> int:
    if step == OPEN:
        _open(decoding_at(address))
    else:
        _decode_row(decoding_at(address))
    return 0


@inline
def _open(job: Any) -> None:
    """Check the header, and declare the tiles that overlap the crop."""
    check_header(stored_value(job), job.height, job.width, job.channels, 1)
    if job.transposed:
        raise CorruptDatasetError(WRONG_SIZE)
    top, left = job.top - job.top % TILE_ROWS, job.left - job.left % TILE_COLUMNS
    rows, columns = job.bottom - top + -job.bottom % TILE_ROWS, job.right - left + -job.right % TILE_COLUMNS
    add_plane(job, Area(top, left, rows, columns), job.channels, TILE_ROWS, 1, 1, ALL)


@inline
def _decode_row(job: Any) -> None:
    value, plane, across = stored_value(job), job.planes[0], _tiles_across(job.width)
    count, out = plane.columns // TILE_COLUMNS, strip_of(plane)
    offsets = checked_offsets(value, job.width, plane.row, plane.left, count)
    is_last = plane.row + TILE_ROWS >= job.bottom
    for n in range(count):
        if not is_last:  # The CPU cannot foresee the jump to the next row. Any address is safe to prefetch.
            for line in range(0, _PREFETCHED * job.channels, _CACHE_LINE):
                prefetch(address_of(value.data) + offsets[n + across] + line)
        tile = out[n * TILE_COLUMNS * job.channels * TILE_ROWS :]
        if not unpack_tile(value.data, offsets[n], offsets[n + 1], job.channels, 1, tile):
            raise CorruptDatasetError(DAMAGED)


@inline
def check_header(value: ValueInParts, height: int, width: int, channels: int, item_size: int) -> None:
    """Refuse a value that is not an image of this kind, or that has no room for its table of offsets."""
    check_parts(value, 0, HEADER_SIZE)
    if len(value.data) < HEADER_SIZE + OFFSET_SIZE * (_tiles_across(width) * -(-height // TILE_ROWS) + 1):
        raise CorruptDatasetError(DAMAGED)
    header = cast(value.data, HEADER)[0]
    has_size = header.height == height and header.width == width
    if not (has_size and header.channels == channels and header.item_size == item_size):
        raise CorruptDatasetError(WRONG_SIZE)


@inline
def checked_offsets(value: ValueInParts, width: int, top: int, left: int, count: int) -> Span:
    """The offsets from the tile at pixel (top, left) on. The checksums of `count` tiles from there are verified."""
    start = HEADER_SIZE + OFFSET_SIZE * (top // TILE_ROWS * _tiles_across(width) + left // TILE_COLUMNS)
    check_parts(value, start, start + OFFSET_SIZE * (count + 1))
    offsets = cast(value.data[start:], np.int64)
    # `unpack_tile` refuses offsets that decrease, so the tiles that are used all lie in this range.
    check_parts(value, offsets[0], offsets[count])
    return offsets


@inline
def _tiles_across(width: int) -> int:
    return -(-width // TILE_COLUMNS)
