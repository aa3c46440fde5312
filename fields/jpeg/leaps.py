"""Huffman tables that leap over several AC symbols at once, for the coefficients that a reduced block drops.

An entry is an ordinary `SYMBOL`, whose length and run are those of all its symbols, so the hot loop is the same.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...pipeline.kernels import inline, routine
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, cast
from .huffman import END_OF_BLOCK, LONGEST_IN_TABLE, NUM_TABLES, PEEK_BITS, TABLE_LENGTH, symbol_word

#: From an AC table to its leaping one.
LEAPING = NUM_TABLES * TABLE_LENGTH

_MOST_BEFORE_LAST = 8  # Coefficients that a leap passes before its last symbol.
#: A full block has no end marker, so a leap from a later coefficient could run on into the next block.
LAST_LEAP = 62 - _MOST_BEFORE_LAST


@routine
def build_leaping_tables(symbols: Span, codes: Span) -> None:
    for number in range(1, NUM_TABLES, 2):
        table = symbols[number * TABLE_LENGTH :]
        leaps = cast(table[LEAPING:], np.uint32)
        for bits in range(TABLE_LENGTH):
            leaps[bits] = _leap(table, codes[number], bits)


@inline
def _leap(table: Span, canonical: Any, bits: int) -> int:
    length, run = i64(table[bits].length), i64(table[bits].run)
    while 0 < length < PEEK_BITS and run < _MOST_BEFORE_LAST:
        rest = bits << length & TABLE_LENGTH - 1
        symbol, is_whole_code = table[rest], rest << 16 - PEEK_BITS < canonical.limits[PEEK_BITS - length]
        if not (is_whole_code and 0 < symbol.length <= LONGEST_IN_TABLE - length):
            break
        length, run = length + symbol.length, min(run + 1 + symbol.run, END_OF_BLOCK)
    return symbol_word(length, run, 0)
