"""Decoding one Huffman-coded scan, sequential or progressive, into coefficients. The writer does this to make tiles.

It follows annexes F and G of the JPEG standard (ITU-T T.81). Where libjpeg would repair damage by guessing, this
gives up, and the image is stored from Pillow's pixels instead.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...dataset_format.common.memory import Array
from ...pipeline.jit.kernels import inline, kernel, routine
from ...pipeline.simd.access import load_big_endian_word
from ...pipeline.simd.control import unlikely
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, cast, clear, span_of, stack_span
from .huffman import fill
from .scan import STRIDE, unstuff
from .scan_layout import COLUMN_STEP, COMPONENT, FIRST, ROW_STEP

#: What a scan holds: whole blocks, or the first or a further bit of the DC coefficient or of some AC coefficients.
SEQUENTIAL, DC_FIRST, DC_REFINEMENT, AC_FIRST, AC_REFINEMENT = range(5)
#: The work buffer needs this many bytes more than the JPEG. The position is checked only after each block, and a block
#: takes at most 64 symbols of 31 bits.
MARGIN = 512 + STRIDE

# A table starts with an entry for each value of the next `_QUICK_BITS` bits, which is zero if the code is longer. An
# entry is `symbol << 16 | bits of the code and its value together`. For longer codes there follow,
# for each length, the first code that is too high and the offset from a code to its entry, and then those entries.
_QUICK_BITS = 11
_LIMITS = 1 << _QUICK_BITS
_OFFSETS, _ENTRIES = _LIMITS + 17, _LIMITS + 34
# Last come the *steps* that `_read_all_ac` takes, again one for each value of the next `_QUICK_BITS` bits. A step is
# `bias << 16 | coefficients that it advances by << 8 | bits`, and those bits plus the bias are the coefficient. It is
# zero unless the look-up covers both the code and the value's first bit, which is its sign.
_STEPS = _ENTRIES + 256
TABLE_SIZE = _STEPS + (1 << _QUICK_BITS)
_END_OF_BLOCK = 128  # As an advance, this is more than any run of zeros can reach.
# Every reader below returns this bit position after a fault. It lies beyond the end of any data.
_FAULT = 1 << 60
_RESTART_MARKER = 0xD0


class Scan(NamedTuple):
    kind: int
    #: The first and the last coefficient in zigzag order, and the lowest bit of them that the scan holds.
    first: int
    last: int
    shift: int
    restart_interval: int
    rows: int
    columns: int


@kernel
def build_table(definition: Array, table: Array) -> bool:
    """Fill a table from 16 counts of codes and their symbols. Returns False if the codes do not fit their lengths."""
    given, entries = span_of(definition), span_of(table)
    clear(entries)
    code = number = 0
    for length in range(1, 17):
        count = i64(given[length - 1])
        if code + count >= 1 << length or number + count > min(len(given) - 16, 256):
            return False
        entries[_OFFSETS + length] = _ENTRIES + number - code
        for _ in range(count):
            symbol = i64(given[16 + number])
            entry = entries[_ENTRIES + number] = symbol << 16 | length + (symbol & 15)
            start, stop = code << _QUICK_BITS >> length, code + 1 << _QUICK_BITS >> length
            if length <= _QUICK_BITS:
                fill(entries[start:stop], entry)
            if length < _QUICK_BITS:
                middle = start + stop >> 1
                fill(entries[_STEPS + start : _STEPS + middle], _step(entry, code, False))
                fill(entries[_STEPS + middle : _STEPS + stop], _step(entry, code, True))
            code, number = code + 1, number + 1
        entries[_LIMITS + length] = code
        code *= 2
    return True


@inline
def _step(entry: int, code: int, is_positive: bool) -> int:
    """The bias takes the code out of the bits, and gives a value whose first bit is zero its negative meaning."""
    run, size = entry >> 20, entry >> 16 & 15
    bias = -(code << size) - (0 if is_positive else (1 << size) - 1)
    return bias << 16 | (run + 1 if size or run == 15 else _END_OF_BLOCK) << 8 | entry & 63


@kernel
def read_scan(jpeg_bytes: Array, at: int, members: Any, layout: Array, tables: Array, work: Array, out: Array) -> int:
    """Decode the scan whose data starts at `at`. Returns the position after it, or -1 if it is damaged.

    `members` is a `Scan` as a plain tuple, which numba takes much faster. `layout` is a `ScanLayout`'s blocks, and
    `tables` has each component's DC table and AC table.
    """
    jpeg, bits, coefficients, all_tables = span_of(jpeg_bytes), span_of(work), span_of(out), span_of(tables)
    scan = Scan(*members)
    state = cast(stack_span(32), np.int64)  # Each component's DC predictor, and the number of empty blocks to come.
    position = end = until_restart = restarts = 0
    for mcu in range(scan.rows * scan.columns):
        if until_restart == 0:
            at = _after_restart_marker(jpeg, at, restarts - 1) if mcu else at
            if at < 0:
                return -1
            length, at = unstuff(jpeg, at, len(jpeg), bits)
            position, end, until_restart, restarts = 0, 8 * length, scan.restart_interval or -1, restarts + 1
            clear(state)
        until_restart -= 1
        row, column = divmod(mcu, scan.columns)
        for number in range(len(layout)):
            start = layout[number, FIRST] + row * layout[number, ROW_STEP] + column * layout[number, COLUMN_STEP]
            component = layout[number, COMPONENT]
            own_tables = all_tables[2 * component * TABLE_SIZE :]
            position = _read_block(scan, bits, position, own_tables, state, component, coefficients[start : start + 64])
            if position > end:
                return -1
    return at


@inline
def _after_restart_marker(jpeg: Span, at: int, number: int) -> int:
    while at + 1 < len(jpeg) and jpeg[at + 1] == 0xFF:  # Any marker may have fill bytes before it.
        at += 1
    return at + 2 if at + 1 < len(jpeg) and jpeg[at + 1] == _RESTART_MARKER + number % 8 else -1


@inline
def _read_block(scan: Scan, bits: Span, position: int, tables: Span, state: Span, component: int, block: Span) -> int:
    """Returns the bit position after the block."""
    if scan.kind == DC_REFINEMENT:
        block[0] |= (_peek(bits, position) >> 63 & 1) << scan.shift
        return position + 1
    if scan.kind == AC_FIRST:
        return _read_first_ac(scan, bits, position, tables[TABLE_SIZE:], state[3:], block)
    if scan.kind == AC_REFINEMENT:
        return _refine_ac(scan, bits, position, tables[TABLE_SIZE:], state[3:], block)
    word = _peek(bits, position)
    entry = _entry(tables, word)
    if entry == 0 or entry >> 16 > 15:
        return _FAULT
    state[component] += _value(word, entry)
    block[0], position = state[component] << scan.shift, position + (entry & 63)
    return position if scan.kind == DC_FIRST else _read_all_ac(bits, position, tables[TABLE_SIZE:], block)


@inline
def _peek(bits: Span, position: int) -> int:
    """At least the next 57 bits, from the top of an integer."""
    return i64(load_big_endian_word(bits, position >> 3)) << (position & 7)


@inline
def _top(word: int, count: int) -> int:
    """The top 0 to 63 bits of a word."""
    return word >> 1 >> 63 - count & (1 << count) - 1


@inline
def _entry(table: Span, word: int) -> int:
    """The entry for the code at the top of `word`, or zero if there is no such code."""
    entry = i64(table[_top(word, _QUICK_BITS)])
    return _long_entry(table, word) if unlikely(entry == 0) else entry


@inline
def _long_entry(table: Span, word: int) -> int:
    for length in range(_QUICK_BITS + 1, 17):
        if _top(word, length) < table[_LIMITS + length]:
            return i64(table[table[_OFFSETS + length] + _top(word, length)])
    return 0


@inline
def _value(word: int, entry: int) -> int:
    """The number that follows a code. It is negative if its first bit is zero."""
    mask = (1 << (entry >> 16 & 15)) - 1
    bits = word >> (-entry & 63) & mask
    return bits - mask if bits <= mask >> 1 else bits


@routine
def _read_all_ac(bits: Span, position: int, table: Span, block: Span) -> int:
    """The AC coefficients of a sequential block. Most of the writer's time is spent here."""
    word, index, steps = _peek(bits, position), 0, table[_STEPS:]
    step = i64(steps[_top(word, _QUICK_BITS)])
    value = i64(block[0])
    while True:
        if unlikely(step == 0):
            entry = _entry(table, word)
            if entry == 0:
                return _FAULT
            length = (entry & 63) - (entry >> 16 & 15)
            step = _step(entry, _top(word, length), word << length < 0)
        position += step & 255
        # The next code is looked up in the bits at hand, so that the look-up does not wait for the next load.
        next_step, next_word = i64(steps[_top(word << (step & 63), _QUICK_BITS)]), _peek(bits, position)
        # Each value is stored a turn late, because a store whose address is not yet known delays the loads after it.
        block[index] = value
        index += step >> 8 & 255
        value = i64(np.uint64(word) >> np.uint64(-step & 63)) + (step >> 16)  # Only its low 16 bits count.
        if index >= 63:
            break
        step, word = next_step, next_word
    if index == 63:
        block[63] = value
    # As in libjpeg, sixteen zeros may pass the end of the block.
    return _FAULT if 63 < index < _END_OF_BLOCK and value & 0xFFFF else position


@routine
def _read_first_ac(scan: Scan, bits: Span, position: int, table: Span, empty_blocks: Span, block: Span) -> int:
    index = scan.first
    while index <= scan.last and empty_blocks[0] == 0:
        word = _peek(bits, position)
        entry = _entry(table, word)
        run, size, position = entry >> 20, entry >> 16 & 15, position + (entry & 63)
        if entry == 0 or (size and index + run > 63):
            return _FAULT
        if size:
            block[index + run] = _value(word, entry) << scan.shift
        elif run != 15:  # The rest of this block is empty, and so are some blocks after it.
            empty_blocks[0], position = (1 << run) + _top(_peek(bits, position), run), position + run
        index += run + 1
    empty_blocks[0] = max(empty_blocks[0] - 1, 0)
    return position


@routine
def _refine_ac(scan: Scan, bits: Span, position: int, table: Span, empty_blocks: Span, block: Span) -> int:
    """One more bit of each coefficient. Symbols place those that stop being zero, and the others get a bit each."""
    index, bit = scan.first, 1 << scan.shift
    while index <= scan.last:
        run, value = 64, 0  # In an empty block, nothing new comes before the end.
        if empty_blocks[0] == 0:
            word = _peek(bits, position)
            entry = _entry(table, word)
            run, size, position = entry >> 20, entry >> 16 & 15, position + (entry & 63)
            if entry == 0 or size > 1:
                return _FAULT
            value = _value(word, entry) * bit
            if size == 0 and run != 15:
                empty_blocks[0], position, run = (1 << run) + _top(_peek(bits, position), run), position + run, 64
        while index <= scan.last and (block[index] != 0 or run > 0):  # Pass `run` zeros, and stop at the next.
            old = i64(block[index])
            is_refined = (old != 0) & (_peek(bits, position) < 0) & (old & bit == 0)
            block[index] = old + is_refined * (bit if old > 0 else -bit)
            position, run, index = position + (old != 0), run - (old == 0), index + 1
        if value:
            if index > scan.last:
                return _FAULT
            block[index] = value
        index += 1
    empty_blocks[0] = max(empty_blocks[0] - 1, 0)
    return position
