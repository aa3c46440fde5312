"""The hot loop: Huffman decoding of several runs of blocks at once.

Decoding one stream is a chain of dependent loads, and every block ends in a mispredicted branch. The
index gives independent streams, so the readers take a symbol each in turn and their chains overlap; and
the cells make DC, AC and end of block the same instructions, so nothing is left to mispredict.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...pipeline.jit.kernels import inline, routine
from ...pipeline.simd.access import load_big_endian_word
from ...pipeline.simd.control import unlikely
from ...pipeline.simd.scalars import i64, trailing_zeros
from ...pipeline.simd.span import Span, cast, stack_span
from .huffman import END_OF_BLOCK, NUM_TABLES, PEEK_BITS, SYMBOLS_PER_LOAD, Bits, long_symbol, peek, value_of
from .workspace import NUM_READERS, cells_in, codes_in, coefficients_in, readers_in, stream_in, symbols_in

#: What the loop holds of a reader. `value` belongs to `cell`, and is stored only at the reader's next turn:
#: a store whose address is still being loaded holds up the other readers' loads.
_HELD = np.dtype([("bits", "u8"), ("cell", "i8"), ("value", "i8")])
_HELD_SIZE = NUM_READERS * _HELD.itemsize


@routine
def read_until_one_stops(workspace: Span) -> None:
    readers, held = readers_in(workspace), cast(stack_span(_HELD_SIZE), _HELD)
    for number in range(NUM_READERS):
        held[number].cell = cell = readers[number].cell
        held[number].value = coefficients_in(workspace, number)[i64(cells_in(workspace)[cell].slot)]
    while _all_busy(readers, held):
        _read_a_round(workspace, held)
    for number in range(NUM_READERS):
        _store_value(workspace, number, held[number])
        readers[number].cell = held[number].cell


@inline
def _all_busy(readers: Span, held: Span) -> bool:
    for number in range(NUM_READERS):  # noqa: SIM110 - numba has no generator expressions.
        if held[number].cell >= readers[number].stop:
            return False
    return True


@inline
def _read_a_round(workspace: Span, held: Span) -> None:
    """The loops are unrolled, so what is held lies in registers."""
    readers = readers_in(workspace)
    for number in range(NUM_READERS):
        held[number].bits = _load_bits(workspace, number)
    for _ in range(SYMBOLS_PER_LOAD):
        for number in range(NUM_READERS):
            _store_value(workspace, number, held[number])
            _read_symbol(workspace, number, held[number])
    for number in range(NUM_READERS):
        _update_position(readers[number], held[number].bits)


@inline
def _load_bits(workspace: Span, number: int) -> Bits:
    """The bits end in a one. How far it has moved up tells what was read, which saves counting that."""
    position = readers_in(workspace)[number].position
    word = load_big_endian_word(stream_in(workspace, number), position >> 3)
    return (word | np.uint64(1)) << np.uint64(position & 7)


@inline
def _update_position(reader: Any, bits: Bits) -> None:
    reader.position = (reader.position & -8) + trailing_zeros(bits)


@inline
def _store_value(workspace: Span, number: int, held: Any) -> None:
    coefficients_in(workspace, number)[i64(cells_in(workspace)[held.cell].slot)] = held.value


@inline
def _read_symbol(workspace: Span, number: int, held: Any) -> None:
    cell, symbols = cells_in(workspace)[held.cell], symbols_in(workspace)
    entry = i64(cell.table) + i64(held.bits >> np.uint64(64 - PEEK_BITS))
    length, run = i64(symbols[entry].length), i64(symbols[entry].run)
    if unlikely(length == 0):
        run = _read_long_symbol(workspace, number, held, (entry >> PEEK_BITS) % NUM_TABLES)
    else:
        held.value = value_of(held.bits, length, cast(symbols, np.uint32)[entry])  # The bias is its low half.
        held.bits <<= np.uint64(length)
    held.cell = np.uint32(cell.following + run)


@inline
def _read_long_symbol(workspace: Span, number: int, held: Any, table: int) -> int:
    """Returns its run."""
    reader = readers_in(workspace)[number]
    _update_position(reader, held.bits)
    bits = peek(stream_in(workspace, number), reader.position)
    length, run, bias = long_symbol(codes_in(workspace)[table], table & 1 == 1, bits)
    reader.position += length
    held.value, held.bits = value_of(bits, length, bias), _load_bits(workspace, number)
    # The writer refused scans with bad codes, so one here is in the padding after a run.
    return min(run, END_OF_BLOCK)
