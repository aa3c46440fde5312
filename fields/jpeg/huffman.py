"""Huffman tables in which one look-up gives a symbol's length, its run of zeros and its value.

The AC tables also have multi-symbol versions, in which one entry covers several symbols and gives no value. The decoder
uses them to pass quickly over the high frequencies that it drops when it decodes at a reduced size. Their entries have
the same form, with the total length and run of all their symbols, so the hot loop treats both kinds alike.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from ...pipeline.jit.kernels import inline, routine
from ...pipeline.simd.access import load_big_endian_word
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, cast

Bits: TypeAlias = Any  # An np.uint64 whose most significant bit is the next bit of the stream.

PEEK_BITS = 10
TABLE_LENGTH = 1 << PEEK_BITS
NUM_TABLES = 4  # Luma DC, luma AC, chroma DC, chroma AC.

#: A table entry. A symbol's code and value together take `length` bits. Reading those bits as one number and adding
#: `bias` gives the coefficient: the bias subtracts the code and handles negative values, which is possible because the
#: value's sign bit is part of the look-up. A length of zero marks a symbol that is too long for the table.
SYMBOL = np.dtype([("bias", "i2"), ("length", "u1"), ("run", "u1")])
END_OF_BLOCK = 64  # As a run of zeros, this passes the end of the block from any coefficient.
BAD_CODE = 65

SYMBOLS_PER_LOAD = 3
#: Each load gives the hot loop at least 56 bits, which must last for `SYMBOLS_PER_LOAD` symbols.
LONGEST_IN_TABLE = 56 // SYMBOLS_PER_LOAD

#: The canonical form of a Huffman code, for symbols that are too long for the table. Codes of length `n`, padded to
#: 16 bits, are below `limits[n]`, and such a code plus `offsets[n]` is its position in `symbols`.
CODE = np.dtype([("limits", "i4", 18), ("offsets", "i4", 18), ("symbols", "u1", 256)])

#: The distance from an AC table to its multi-symbol version.
MULTI_SYMBOL_OFFSET = NUM_TABLES * TABLE_LENGTH
_MOST_BEFORE_LAST = 8  # The most coefficients that a multi-symbol entry passes before its last symbol.
#: The last coefficient from which a multi-symbol table may be used. A block whose 64th coefficient is not zero has no
#: end-of-block symbol, so from a later one an entry could run on into the next block.
LAST_MULTI_SYMBOL = 62 - _MOST_BEFORE_LAST


@inline
def peek(stream: Span, position: int) -> Bits:
    return load_big_endian_word(stream, position >> 3) << np.uint64(position & 7)


@inline
def value_of(bits: Bits, length: int, bias: int) -> int:
    """The value of the symbol that the bits start with, in the low 16 bits."""
    return i64(bits >> np.uint64(-length & 63)) + bias


@inline
def symbol_word(length: int, run: int, bias: int) -> int:
    return bias & 0xFFFF | length << 16 | run << 24


@routine
def build_tables(jpeg: Span, header: Any, symbols: Span, codes: Span) -> bool:
    """Build the JPEG's four tables. Returns False if one lies outside the JPEG or is not a valid Huffman code."""
    for number in range(NUM_TABLES):
        start = i64(header.huffman_tables[number])
        table = cast(symbols[number * TABLE_LENGTH : (number + 1) * TABLE_LENGTH], np.uint32)
        if start + 16 > len(jpeg) or not _build_table(jpeg[start:], number & 1 == 1, table, codes[number]):
            return False
    return True


@inline
def _build_table(definition: Span, is_ac: bool, table: Span, canonical: Any) -> bool:
    code = count = filled = 0
    for length in range(1, 17):
        canonical.offsets[length] = count - code
        with_length = definition[length - 1]
        if count + with_length > min(256, len(definition) - 16) or code + with_length >= 1 << length:
            return False
        for _ in range(with_length):
            symbol = definition[16 + count]
            if not is_ac and symbol > 15:
                return False
            canonical.symbols[count] = symbol
            if length <= PEEK_BITS:
                filled = _fill_entries(table, code, length, symbol, is_ac)
            code, count = code + 1, count + 1
        canonical.limits[length] = code << 16 - length
        code <<= 1
    canonical.limits[17] = 1 << 16
    fill(table[filled:], 0)
    return True


@inline
def _fill_entries(table: Span, code: int, length: int, symbol: int, is_ac: bool) -> int:
    size, width = symbol & 15, 1 << PEEK_BITS - length
    entries = table[code * width : (code + 1) * width]
    if (size and width == 1) or length + size > LONGEST_IN_TABLE:
        fill(entries, 0)
    else:
        run = run_of(symbol, is_ac)
        fill(entries[: width // 2], symbol_word(length + size, run, _bias_of(code, size, False)))
        fill(entries[width // 2 :], symbol_word(length + size, run, _bias_of(code, size, True)))
    return (code + 1) * width


@inline
def fill(entries: Span, entry: int) -> None:
    for position in range(len(entries)):
        entries[position] = entry


@inline
def run_of(symbol: int, is_ac: bool) -> int:
    return END_OF_BLOCK if is_ac and symbol & 15 == 0 and symbol != 0xF0 else symbol >> 4


@inline
def _bias_of(code: int, size: int, is_positive: bool) -> int:
    return -(code << size) - (0 if is_positive else (1 << size) - 1)


@inline
def long_symbol(canonical: Any, is_ac: bool, bits: Bits) -> tuple[int, int, int]:
    """The length, run and bias of a symbol that the table does not hold."""
    top, length = i64(bits >> np.uint64(48)), 5  # The table holds every code of up to four bits.
    while top >= canonical.limits[length]:
        length += 1
    if length > 16:
        return 16, BAD_CODE, 0
    code = top >> 16 - length
    symbol = i64(canonical.symbols[code + canonical.offsets[length] & 255])
    is_positive = i64(bits << np.uint64(length)) < 0
    return length + (symbol & 15), run_of(symbol, is_ac), _bias_of(code, symbol & 15, is_positive)


@routine
def build_multi_symbol_tables(symbols: Span, codes: Span) -> None:
    for number in range(1, NUM_TABLES, 2):
        table = symbols[number * TABLE_LENGTH :]
        entries = cast(table[MULTI_SYMBOL_OFFSET:], np.uint32)
        for bits in range(TABLE_LENGTH):
            entries[bits] = _multi_symbol_entry(table, codes[number], bits)


@inline
def _multi_symbol_entry(table: Span, canonical: Any, bits: int) -> int:
    """The entry that covers as many symbols as have their whole codes within `bits`."""
    length, run = i64(table[bits].length), i64(table[bits].run)
    while 0 < length < PEEK_BITS and run < _MOST_BEFORE_LAST:
        rest = bits << length & TABLE_LENGTH - 1
        symbol, is_whole_code = table[rest], rest << 16 - PEEK_BITS < canonical.limits[PEEK_BITS - length]
        if not (is_whole_code and 0 < symbol.length <= LONGEST_IN_TABLE - length):
            break
        length, run = length + symbol.length, min(run + 1 + symbol.run, END_OF_BLOCK)
    return symbol_word(length, run, 0)
