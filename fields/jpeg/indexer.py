"""Building a JPEG's index when it is written. The writer imports all its compiled JPEG code from here.

The indexer reads the whole scan, which also proves that the decoder can handle the file. `block_ends.py` finds where
each block ends; this file checks those ends, sums the DC differences and records an entry every few MCUs.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...dataset_format.common.memory import Array
from ...pipeline.jit.checksum import crc32
from ...pipeline.jit.kernels import inline, kernel, routine
from ...pipeline.simd.access import load
from ...pipeline.simd.lanewise import reinterpret, select
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.shuffles import lane
from ...pipeline.simd.span import Span, cast, span_of
from ...pipeline.simd.target import LANES
from ...pipeline.simd.vector import ramp, splat
from .block_ends import FULL, arrange_states, bits_at, cursor_at, find_ends, is_unsound, position_of, read_symbol
from .huffman import build_tables, value_of
from .markers import ENTRY, ENTRY_SIZE, HEADER, HEADER_SIZE, MOST_BLOCKS_PER_STEP, Frame, parse_frame
from .scan import STRIDE, Grid, grid_of, unstuff
from .skips import SKIPS_LENGTH, STREAM_PADDING, STREAM_START, build_skips, codes_in, skips_in, stream_in, symbols_in

__all__ = ["build_index", "crc32_of", "parse_frame"]

# The closer the entries, the less the decoder must read to the left of a crop. They are placed as closely as is
# possible while the index stays below this share of the JPEG's size.
_INDEX_SHARE = 0.045
_CLOSEST_ENTRIES = 32  # Pixels.

_FIRST_RESTART, _END_OF_IMAGE = 0xD0, 0xD9
_LUMA_DC, _CHROMA_DC = 0, 2
_UNSOUND = -1


def build_index(jpeg: bytes, frame: Frame | None = None) -> Array | None:
    """The index as bytes, or None if the JPEG must be left to Pillow. Pass `frame` if the header is parsed already."""
    frame = frame or parse_frame(jpeg)
    if frame is None:
        return None
    # Two bounds on the number of entries: a block takes at least two bits, and a row of MCUs, which is at least eight
    # pixels tall, has at most one entry for every 32 pixels.
    width, height = frame.size
    most_entries = min(4 * len(jpeg), -(-height // 8) * -(-width // _CLOSEST_ENTRIES))
    index = np.empty(HEADER_SIZE + ENTRY_SIZE * most_entries, np.uint8)
    index[:HEADER_SIZE] = frame.header
    workspace = np.empty(STREAM_START + len(jpeg) + STREAM_PADDING, np.uint8)
    size = _fill_index(np.frombuffer(jpeg, np.uint8), frame.scan_start, index, workspace)
    return index[:size] if size else None


@kernel
def _fill_index(jpeg_bytes: Array, start: int, index: Array, memory: Array) -> int:
    """Returns the size of the index in bytes, or zero if the scan is not valid."""
    jpeg, workspace = span_of(jpeg_bytes), span_of(memory)
    header, entries = cast(span_of(index), HEADER)[0], cast(span_of(index)[HEADER_SIZE:], ENTRY)
    grid = _grid_with_step(header, len(jpeg))
    if grid.rows * grid.columns * grid.blocks > 4 * len(jpeg):
        return 0
    if not build_tables(jpeg, header, symbols_in(workspace), codes_in(workspace)):
        return 0
    for is_chroma in range(2):
        dc, ac = i64(header.huffman_tables[2 * is_chroma]), i64(header.huffman_tables[2 * is_chroma + 1])
        build_skips(jpeg[dc:], jpeg[ac:], skips_in(workspace)[is_chroma * SKIPS_LENGTH :])
    arrange_states(workspace, grid)
    is_sound = _index_scan(workspace, jpeg, start, header, grid, entries)
    return HEADER_SIZE + ENTRY_SIZE * grid.rows * grid.entries_per_row if is_sound else 0


@inline
def _grid_with_step(header: Any, jpeg_size: int) -> Grid:
    header.step = _CLOSEST_ENTRIES // (8 * header.sampling_x)
    while True:
        grid = grid_of(header)
        is_small = grid.rows * grid.entries_per_row <= jpeg_size * _INDEX_SHARE / ENTRY_SIZE
        if is_small or grid.step == MOST_BLOCKS_PER_STEP // grid.blocks:
            return grid
        header.step += 1


@inline
def _index_scan(workspace: Span, jpeg: Span, start: int, header: Any, grid: Grid, entries: Span) -> bool:
    total = grid.rows * grid.columns
    interval, end = grid.restart_interval or total, start
    for number in range(-(-total // interval)):
        if number:
            if end + 2 > len(jpeg) or jpeg[end] != 0xFF or jpeg[end + 1] != _FIRST_RESTART + (number - 1) % 8:
                return False
            start = end + 2
        length, end = unstuff(jpeg, start, len(jpeg), stream_in(workspace))
        first, last = number * interval, min((number + 1) * interval, total)
        used = _index_interval(workspace, length, start, first, last, grid, entries)
        if used == _UNSOUND or (last < total and 8 * length - used >= 8):
            return False
    header.scan_end = end
    while end < len(jpeg) and jpeg[end] == 0xFF:
        end += 1
    return bool(header.scan_end < end < len(jpeg) and jpeg[end] == _END_OF_IMAGE)


@routine
def _index_interval(workspace: Span, length: int, start: int, first: int, last: int, grid: Grid, entries: Span) -> int:
    """Index MCUs `first` to `last`, which lie between two restart markers. Returns their bits, or `_UNSOUND`."""
    luma = blue = red = counted = stuffed = 0
    row, column = divmod(first, grid.columns)
    entry_number, entry_column = row * grid.entries_per_row - (-column // grid.step), column + -column % grid.step
    end, left = cursor_at(0, grid.blocks - 1, FULL), (last - first) * grid.blocks
    while left:
        ends = find_ends(workspace, end, 8 * length, grid.blocks)
        count = min(len(ends) - 1, left)
        end, left = ends[count], left - count
        if position_of(end) > 8 * length or _any_unsound(ends[: count + 1]):
            return _UNSOUND
        for mcu in range(0, count, grid.blocks):
            if column == entry_column:
                position, entry = position_of(ends[mcu]), entries[entry_number]
                stuffed, counted = stuffed + _count_stuffed(stream_in(workspace), counted, position >> 3), position >> 3
                entry.position = 8 * (start + stuffed) + position
                entry.predictors[0], entry.predictors[1], entry.predictors[2] = luma, blue, red
                entry_number, entry_column = entry_number + 1, column + grid.step
            for block in range(mcu, mcu + grid.luma_blocks):
                luma += _dc_change(workspace, ends[block], _LUMA_DC)
                if _overflows(luma):
                    return _UNSOUND
            if grid.blocks > grid.luma_blocks:
                blue += _dc_change(workspace, ends[mcu + grid.luma_blocks], _CHROMA_DC)
                red += _dc_change(workspace, ends[mcu + grid.luma_blocks + 1], _CHROMA_DC)
                if _overflows(blue) | _overflows(red):
                    return _UNSOUND
            column += 1
            if column == grid.columns:
                column = entry_column = 0
    return position_of(end)


@inline
def _any_unsound(ends: Span) -> bool:
    count = 0
    for number in range(len(ends)):  # No early exit, so that LLVM can vectorise the loop.
        count += is_unsound(ends[number])
    return count > 0


@inline
def _overflows(predictor: int) -> bool:
    return not -(1 << 15) < predictor < 1 << 15


@inline
def _dc_change(workspace: Span, start: int, table: int) -> int:
    bits = bits_at(workspace, start)
    length, _, bias = read_symbol(workspace, table, bits)
    return i64(np.int16(value_of(bits, length, bias)))


@inline
def _count_stuffed(stream: Span, start: int, stop: int) -> int:
    """How many of these bytes are 0xFF, and so are followed in the JPEG by a zero that `unstuff` has removed."""
    counts, total = splat(0, np.uint32, LANES), 0
    for at in range(start, stop, STRIDE):
        found = (load(stream, at, STRIDE) == 0xFF) & (ramp(np.uint8, STRIDE) < min(stop - at, STRIDE))
        counts += reinterpret(select(found, splat(1, np.uint8, STRIDE), 0), np.uint32) * 0x01010101 >> 24
    for number in range(LANES):
        total += i64(lane(counts, number))
    return total


@kernel
def crc32_of(data: Array, initial: int) -> int:
    """The same result as `zlib.crc32`, which is slow enough to add a fifth to the time of indexing a JPEG."""
    return crc32(span_of(data), initial)
