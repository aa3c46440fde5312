"""The hot loop: Huffman decoding of four runs of blocks at once.

Decoding one stream is a chain of dependent loads, and every block ends in a mispredicted branch. The
index gives independent streams, so four chains overlap; and the cells make DC, AC and end of block
the same instructions, so nothing is left to mispredict.
"""

from __future__ import annotations

import numpy as np

from ...pipeline.kernels import inline, routine
from ...pipeline.simd.control import unlikely
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, cast
from .huffman import END_OF_BLOCK, NUM_TABLES, PEEK_BITS, Bits, consume, long_symbol, peek
from .workspace import cells_in, codes_in, coefficients_in, readers_in, stream_in, symbols_in


@routine
def read_until_one_stops(workspace: Span) -> None:
    readers = readers_in(workspace)
    a, b, c, d = readers[0], readers[1], readers[2], readers[3]
    at_a, at_b, at_c, at_d = a.position, b.position, c.position, d.position
    cell_a, cell_b, cell_c, cell_d = a.cell, b.cell, c.cell, d.cell
    while cell_a < a.stop and cell_b < b.stop and cell_c < c.stop and cell_d < d.stop:
        at_a, cell_a = _read_three(workspace, 0, at_a, cell_a)
        at_b, cell_b = _read_three(workspace, 1, at_b, cell_b)
        at_c, cell_c = _read_three(workspace, 2, at_c, cell_c)
        at_d, cell_d = _read_three(workspace, 3, at_d, cell_d)
    a.position, b.position, c.position, d.position = at_a, at_b, at_c, at_d
    a.cell, b.cell, c.cell, d.cell = cell_a, cell_b, cell_c, cell_d


@inline
def _read_three(workspace: Span, reader: int, position: int, cell: int) -> tuple[int, int]:
    bits = peek(stream_in(workspace, reader), position)
    bits, position, cell = _read_one(workspace, reader, bits, position, cell)
    bits, position, cell = _read_one(workspace, reader, bits, position, cell)
    bits, position, cell = _read_one(workspace, reader, bits, position, cell)
    return position, cell


@inline
def _read_one(workspace: Span, reader: int, bits: Bits, position: int, cell: int) -> tuple[Bits, int, int]:
    cells, stream, symbols = cells_in(workspace), stream_in(workspace, reader), symbols_in(workspace)
    table = i64(cells[cell].table)
    entry = table + i64(bits >> np.uint64(64 - PEEK_BITS))
    length, run = i64(symbols[entry].length), i64(symbols[entry].run)
    if unlikely(length == 0):
        number, bits = (table >> PEEK_BITS) % NUM_TABLES, peek(stream, position)
        length, run, bias = long_symbol(codes_in(workspace)[number], number & 1 == 1, bits)
        # The writer refused scans with bad codes, so one here is in the padding after a run.
        value, run, bits = consume(bits, length, bias)[1], min(run, END_OF_BLOCK), peek(stream, position + length)
    else:
        bits, value = consume(bits, length, cast(symbols, np.uint32)[entry])  # The bias is its low half.
    cell = i64(np.uint32(cells[cell].following + run))
    coefficients_in(workspace, reader)[i64(cells[cell].slot)] = value
    return bits, position + length, cell
