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
from ...pipeline.simd.span import Span
from .huffman import END_OF_BLOCK, PEEK_BITS, Bits, long_symbol, peek, value_of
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
    cells, stream = cells_in(workspace), stream_in(workspace, reader)
    table = i64(cells[cell].table)
    symbol = symbols_in(workspace)[table + i64(bits >> np.uint64(64 - PEEK_BITS))]
    shift, run = i64(symbol.shift), i64(symbol.run)
    if unlikely(shift == 0):
        number, bits = table >> PEEK_BITS, peek(stream, position)
        shift, run, bias = long_symbol(codes_in(workspace)[number], number & 1 == 1, bits)
        # The writer refused scans with bad codes, so this one is in the padding after a run.
        value, run, bits = value_of(bits, shift, bias), min(run, END_OF_BLOCK), peek(stream, position - shift)
    else:
        value, bits = value_of(bits, shift, i64(symbol.bias)), bits << np.uint64(-shift & 63)
    cell = i64(cells[cell].following) + run
    coefficients_in(workspace, reader)[i64(cells[cell].slot)] = value
    return bits, position - shift, cell
