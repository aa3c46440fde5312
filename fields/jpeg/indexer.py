"""Building a JPEG's index at write time. Reading the whole scan also proves that it is sound."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.layout import Array
from ...pipeline.kernels import inline, kernel
from ...pipeline.simd.control import unlikely
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, cast, span_of
from .grid import Grid, component_of, grid_of
from .huffman import (
    CODE,
    END_OF_BLOCK,
    NUM_TABLES,
    PEEK_BITS,
    SYMBOL,
    TABLE_LENGTH,
    Bits,
    build_tables,
    consume,
    long_symbol,
    peek,
)
from .index_layout import ENTRY, ENTRY_SIZE, HEADER, HEADER_SIZE, MOST_BLOCKS_PER_STEP
from .markers import parse_frame
from .skips import ENDS_BLOCK, SKIP_BITS, SKIPS_LENGTH, build_skips, look_up
from .unstuff import STRIDE, unstuff

# Closer entries skip more of what lies left of a crop. They are as close as this share of the JPEG allows.
_INDEX_SHARE = 0.045
_CLOSEST_ENTRIES = 32  # Pixels.

_BLOCK_BYTES = 64 * 4  # More than one block can take.
_FIRST_RESTART, _END_OF_IMAGE = 0xD0, 0xD9
_UNSOUND = -1


class _Tables(NamedTuple):
    symbols: Span
    codes: Span
    skips: Span  # Luma's, then chroma's.


def build_index(jpeg: bytes) -> Array | None:
    """The index as bytes, or None if the JPEG must be left to Pillow."""
    frame = parse_frame(jpeg)
    if frame is None:
        return None
    height, width, components, across, down = frame.header[0].item()[:5]
    rows, columns, blocks = -(-height // (8 * down)), -(-width // (8 * across)), across * down + components - 1
    if rows * columns * blocks > 4 * len(jpeg):  # A block takes at least two bits.
        return None
    most_entries = len(jpeg) * _INDEX_SHARE / ENTRY_SIZE
    steps = range(_CLOSEST_ENTRIES // (8 * across), MOST_BLOCKS_PER_STEP // blocks + 1)
    step = next((step for step in steps if rows * -(-columns // step) <= most_entries), steps[-1])
    frame.header["step"] = step
    index = np.zeros(HEADER_SIZE + ENTRY_SIZE * rows * -(-columns // step), np.uint8)
    index[:HEADER_SIZE] = frame.header.view(np.uint8)
    stream = np.zeros(len(jpeg) + STRIDE + 2 * _BLOCK_BYTES, np.uint8)
    tables = np.empty(NUM_TABLES * TABLE_LENGTH, SYMBOL), np.empty(NUM_TABLES, CODE), np.empty(2 * SKIPS_LENGTH, "u2")
    is_sound = _fill_index(np.frombuffer(bytes(jpeg), np.uint8), frame.scan_start, index, stream, *tables)
    return index if is_sound else None


@kernel
def _fill_index(
    jpeg_bytes: Array, start: int, index: Array, buffer: Array, symbols: Array, codes: Array, skips: Array
) -> bool:
    jpeg, stream = span_of(jpeg_bytes), span_of(buffer)
    header, entries = cast(span_of(index), HEADER)[0], cast(span_of(index)[HEADER_SIZE:], ENTRY)
    grid, tables = grid_of(header), _Tables(span_of(symbols), span_of(codes), span_of(skips))
    if not build_tables(jpeg, header, tables.symbols, tables.codes):
        return False
    for is_chroma in range(2):
        build_skips(jpeg[i64(header.huffman_tables[2 * is_chroma + 1]) :], tables.skips[is_chroma * SKIPS_LENGTH :])
    total = grid.rows * grid.columns
    interval, end = grid.restart_interval or total, start
    for number in range(-(-total // interval)):
        if number:
            if end + 2 > len(jpeg) or jpeg[end] != 0xFF or jpeg[end + 1] != _FIRST_RESTART + (number - 1) % 8:
                return False
            start = end + 2
        length, end = unstuff(jpeg, start, len(jpeg), stream)
        first, last = number * interval, min((number + 1) * interval, total)
        used = _index_interval(stream, length, start, first, last, grid, tables, entries)
        if used == _UNSOUND or (last < total and 8 * length - used >= 8):
            return False
    header.scan_end = end
    while end < len(jpeg) and jpeg[end] == 0xFF:
        end += 1
    return bool(header.scan_end < end < len(jpeg) and jpeg[end] == _END_OF_IMAGE)


@inline
def _index_interval(
    stream: Span, length: int, start: int, first: int, last: int, grid: Grid, tables: _Tables, entries: Span
) -> int:
    """Read the MCUs between two restart markers. Returns the bits that they took."""
    position = luma = blue = red = counted = stuffed = 0
    row, column = divmod(first, grid.columns)
    for _ in range(first, last):
        if column % grid.step == 0:
            for byte in range(counted, position >> 3):
                stuffed += stream[byte] == 0xFF
            entry, counted = entries[row * grid.entries_per_row + column // grid.step], position >> 3
            entry.position = 8 * (start + stuffed) + position
            entry.predictors[0], entry.predictors[1], entry.predictors[2] = luma, blue, red
        for block in range(grid.blocks):
            component = component_of(block, grid.luma_blocks)
            position, change = _skip_block(stream, position, min(component, 1), tables)
            luma, blue, red = (
                luma + change * (component == 0),
                blue + change * (component == 1),
                red + change * (component == 2),
            )
            if not 0 <= position <= 8 * length or max(abs(luma), abs(blue), abs(red)) >= 1 << 15:
                return _UNSOUND
        row, column = (row + 1, 0) if column + 1 == grid.columns else (row, column + 1)
    return position


@inline
def _skip_block(stream: Span, position: int, is_chroma: int, tables: _Tables) -> tuple[int, int]:
    """The position after a block, or _UNSOUND, and the block's change of DC."""
    skips, bits = tables.skips[is_chroma * SKIPS_LENGTH :], peek(stream, position)
    length, run, bias = _read_symbol(bits, 2 * is_chroma, tables)
    change, coefficient = i64(np.int16(consume(bits, length, bias)[1])), 1
    while run < END_OF_BLOCK and coefficient < 64:
        # The look-up needs only the top of the word, which the last load already holds.
        top = peek(stream, position) << np.uint64(length) >> np.uint64(64 - SKIP_BITS)
        position += length
        length, advance = look_up(skips, i64(top))
        if unlikely(coefficient + advance > 64):
            if advance > ENDS_BLOCK and coefficient + advance <= ENDS_BLOCK + 64:
                return position + length, change
            # A long code, or symbols that reach past a block that is full and so has no end marker.
            length, run, _ = _read_symbol(peek(stream, position), 2 * is_chroma + 1, tables)
            advance = run + 1
        coefficient += advance
    is_sound = run == END_OF_BLOCK or (run < END_OF_BLOCK and coefficient == 64)
    return position + length if is_sound else _UNSOUND, change


@inline
def _read_symbol(bits: Bits, table: int, tables: _Tables) -> tuple[Any, ...]:
    symbol = tables.symbols[table * TABLE_LENGTH + i64(bits >> np.uint64(64 - PEEK_BITS))]
    if unlikely(symbol.length == 0):
        return long_symbol(tables.codes[table], table & 1 == 1, bits)
    return i64(symbol.length), i64(symbol.run), i64(symbol.bias)
