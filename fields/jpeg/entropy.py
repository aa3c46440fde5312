"""The decoder's hot loop: Huffman decoding of several runs of blocks at once.

In a single stream each table look-up must wait for the one before, and the end of every block is a mispredicted branch.
The index provides independent streams, so the readers decode one symbol each in turn and the CPU overlaps their waits.
The state machine in `states.py` removes the branches.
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
from .workspace import NUM_READERS, codes_in, coefficients_in, readers_in, states_in, stream_in, symbols_in

#: The part of a reader that the loop keeps in registers. `value` is the coefficient just decoded. It is stored only at
#: the reader's next turn, because a store whose address is not yet known delays the other readers' loads.
_HELD = np.dtype([("bits", "u8"), ("state", "i8"), ("value", "i8")])
_HELD_SIZE = NUM_READERS * _HELD.itemsize


@routine
def read_until_one_stops(workspace: Span) -> None:
    readers, held = readers_in(workspace), cast(stack_span(_HELD_SIZE), _HELD)
    for number in range(NUM_READERS):
        held[number].state = state = readers[number].state
        held[number].value = coefficients_in(workspace, number)[i64(states_in(workspace)[state].slot)]
    while _all_busy(readers, held):
        _read_a_round(workspace, held)
    for number in range(NUM_READERS):
        _store_value(workspace, number, held[number])
        readers[number].state = held[number].state


@inline
def _all_busy(readers: Span, held: Span) -> bool:
    for number in range(NUM_READERS):  # noqa: SIM110 - numba has no generator expressions.
        if held[number].state >= readers[number].stop:
            return False
    return True


@inline
def _read_a_round(workspace: Span, held: Span) -> None:
    """Decode a few symbols for each reader. LLVM unrolls these loops, which lets it keep `held` in registers."""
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
    """The reader's next bits, followed by a single 1 as a sentinel.

    Consuming bits shifts the sentinel left, so its position tells how many were consumed without a running count.
    """
    position = readers_in(workspace)[number].position
    word = load_big_endian_word(stream_in(workspace, number), position >> 3)
    return (word | np.uint64(1)) << np.uint64(position & 7)


@inline
def _update_position(reader: Any, bits: Bits) -> None:
    reader.position = (reader.position & -8) + trailing_zeros(bits)


@inline
def _store_value(workspace: Span, number: int, held: Any) -> None:
    coefficients_in(workspace, number)[i64(states_in(workspace)[held.state].slot)] = held.value


@inline
def _read_symbol(workspace: Span, number: int, held: Any) -> None:
    state, symbols = states_in(workspace)[held.state], symbols_in(workspace)
    entry = i64(state.table) + i64(held.bits >> np.uint64(64 - PEEK_BITS))
    length, run = i64(symbols[entry].length), i64(symbols[entry].run)
    if unlikely(length == 0):
        run = _read_long_symbol(workspace, number, held, (entry >> PEEK_BITS) % NUM_TABLES)
    else:
        held.value = value_of(held.bits, length, cast(symbols, np.uint32)[entry])  # Its low 16 bits are the bias.
        held.bits <<= np.uint64(length)
    held.state = np.uint32(state.following + run)


@inline
def _read_long_symbol(workspace: Span, number: int, held: Any, table: int) -> int:
    """Decode a symbol that is too long for the look-up table, and return its run of zeros."""
    reader = readers_in(workspace)[number]
    _update_position(reader, held.bits)
    bits = peek(stream_in(workspace, number), reader.position)
    length, run, bias = long_symbol(codes_in(workspace)[table], table & 1 == 1, bits)
    reader.position += length
    held.value, held.bits = value_of(bits, length, bias), _load_bits(workspace, number)
    # The writer indexes no scan that has an invalid code, so one found here lies in the bytes after the run's end.
    return min(run, END_OF_BLOCK)
