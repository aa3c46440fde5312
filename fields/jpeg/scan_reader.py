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
from .scan_layout import COLUMN_STEP, COMPONENT, FIRST, LAYOUT_WIDTH, ROW_STEP

#: What a scan holds: whole blocks, or the first or a further bit of the DC coefficient or of some AC coefficients.
SEQUENTIAL, DC_FIRST, DC_REFINEMENT, AC_FIRST, AC_REFINEMENT = range(5)
#: The work buffer needs this many bytes more than the JPEG. The position is checked only after each block, and a block
#: takes at most 64 symbols of 31 bits.
MARGIN = 512 + STRIDE

# A table starts with an entry for each value of the next `_QUICK_BITS` bits, which is zero if the code is longer. An
# entry is `symbol << 16 | bits of the code and its value together`. For longer codes there follow,
# for each length, the first code that is too high and the offset from a code to its entry, and then those entries.
_QUICK_BITS = 10  # With more, the tables of luma and chroma would not both stay in the CPU's first cache.
_LIMITS = 1 << _QUICK_BITS
_OFFSETS, _ENTRIES = _LIMITS + 17, _LIMITS + 34
# Last come the *pairs of steps* that `_read_all_ac` takes, as one int64 for each value of the next `_QUICK_BITS` bits.
# A step is `bias << 16 | coefficients that it advances by << 8 | bits`, and those bits plus the bias are the
# coefficient. A pair is `first step << 32 | second step`, and the second step's bits include those of the first. The
# look-up must cover a step's code and its value's first bit, which is the sign. If it does so only for the first step,
# the second repeats it without advancing, and if not even for the first, the pair is zero.
_PAIRS = _ENTRIES + 256
TABLE_SIZE = _PAIRS + 2 * (1 << _QUICK_BITS)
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
def build_table(definition: Array, is_ac: bool, table: Array) -> bool:
    """Fill a table from 16 counts of codes and their symbols. Returns False if the codes do not fit their lengths."""
    given, entries = span_of(definition), span_of(table)
    clear(entries[:_PAIRS])
    code = number = 0
    for length in range(1, 17):
        count = i64(given[length - 1])
        if code + count >= 1 << length or number + count > min(len(given) - 16, 256):
            return False
        entries[_OFFSETS + length] = _ENTRIES + number - code
        for _ in range(count):
            symbol = i64(given[16 + number])
            entry = entries[_ENTRIES + number] = symbol << 16 | length + (symbol & 15)
            if length <= _QUICK_BITS:
                fill(entries[code << _QUICK_BITS - length : code + 1 << _QUICK_BITS - length], entry)
            code, number = code + 1, number + 1
        entries[_LIMITS + length] = code
        code *= 2
    pairs = cast(entries[_PAIRS:], np.int64)
    for bits in range(len(pairs) * is_ac):
        pairs[bits] = _pair(entries, bits << 64 - _QUICK_BITS)
    return True


@inline
def _pair(table: Span, word: int) -> int:
    """The pair of steps for a word of which only the top `_QUICK_BITS` are known."""
    entry = i64(table[_top(word, _QUICK_BITS)])
    if entry == 0 or _code_length(entry) >= _QUICK_BITS:
        return 0
    first, passed = _step(entry, word, 0), entry & 63
    entry = i64(table[_top(word << passed, _QUICK_BITS)])
    if first & _END_OF_BLOCK << 8 or entry == 0 or passed + _code_length(entry) >= _QUICK_BITS:
        return _alone(first)
    return first << 32 | _step(entry, word, passed)


@inline
def _code_length(entry: int) -> int:
    return (entry & 63) - (entry >> 16 & 15)


@inline
def _step(entry: int, word: int, passed: int) -> int:
    """The step for the symbol that follows the first `passed` bits of a word.

    The bias takes out all that precedes the value, and gives a value whose first bit is zero its negative meaning.
    """
    run, size, before = entry >> 20, entry >> 16 & 15, passed + _code_length(entry)
    bias = -(_top(word, before) << size) - (0 if word << before < 0 else (1 << size) - 1)
    return (bias & 0xFFFF) << 16 | (run + 1 if size or run == 15 else _END_OF_BLOCK) << 8 | before + size


@inline
def _alone(step: int) -> int:
    return step << 32 | step & ~0xFF00


@kernel
def read_scan(jpeg_bytes: Array, at: int, members: Any, layout: Array, tables: Any, work: Array, out: Array) -> int:
    """Decode the scan whose data starts at `at`. Returns the position after it, or -1 if it is damaged.

    `members` is a `Scan` as a plain tuple, which numba takes much faster. `layout` is a `ScanLayout`'s blocks, and
    `tables` is the distinct look-up tables, and where each component's DC table and AC table start in them.
    """
    jpeg, bits, coefficients, all_tables = span_of(jpeg_bytes), span_of(work), span_of(out), span_of(tables[0])
    scan, starts, blocks = Scan(*members), span_of(tables[1]), span_of(layout)
    state = cast(stack_span(32), np.int64)  # Each component's DC predictor, and the number of empty blocks to come.
    position = end = until_restart = restarts = row = column = 0
    for mcu in range(scan.rows * scan.columns):
        if until_restart == 0:
            at = _after_restart_marker(jpeg, at, restarts - 1) if mcu else at
            if at < 0:
                return -1
            length, at = unstuff(jpeg, at, len(jpeg), bits)
            position, end, until_restart, restarts = 0, 8 * length, scan.restart_interval or -1, restarts + 1
            clear(state)
        until_restart -= 1
        for own in range(0, len(blocks), LAYOUT_WIDTH):
            start = blocks[own + FIRST] + row * blocks[own + ROW_STEP] + column * blocks[own + COLUMN_STEP]
            component = blocks[own + COMPONENT]
            dc, ac = all_tables[starts[2 * component] :], all_tables[starts[2 * component + 1] :]
            position = _read_block(scan, bits, position, dc, ac, state, component, coefficients[start : start + 64])
            if position > end:
                return -1
        row, column = (row, column + 1) if column + 1 < scan.columns else (row + 1, 0)
    return at


@inline
def _after_restart_marker(jpeg: Span, at: int, number: int) -> int:
    while at + 1 < len(jpeg) and jpeg[at + 1] == 0xFF:  # Any marker may have fill bytes before it.
        at += 1
    return at + 2 if at + 1 < len(jpeg) and jpeg[at + 1] == _RESTART_MARKER + number % 8 else -1


@inline
def _read_block(
    scan: Scan, bits: Span, position: int, dc: Span, ac: Span, state: Span, component: int, block: Span
) -> int:
    """Returns the bit position after the block."""
    if scan.kind == DC_REFINEMENT:
        block[0] |= (_peek(bits, position) >> 63 & 1) << scan.shift
        return position + 1
    if scan.kind == AC_FIRST:
        return _read_first_ac(scan, bits, position, ac, state[3:], block)
    if scan.kind == AC_REFINEMENT:
        return _refine_ac(scan, bits, position, ac, state[3:], block)
    word = _peek(bits, position)
    entry = _entry(dc, word)
    if entry == 0 or entry >> 16 > 15:
        return _FAULT
    state[component] += _value(word, entry)
    block[0], position = state[component] << scan.shift, position + (entry & 63)
    return position if scan.kind == DC_FIRST else _read_all_ac(bits, position, ac, block)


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
    word, pairs = _peek(bits, position), cast(table[_PAIRS:], np.int64)
    pair = pairs[_top(word, _QUICK_BITS)]
    first_index = index = 0
    first_value = value = i64(block[0])
    while True:
        if unlikely(pair == 0):
            entry = _entry(table, word)
            if entry == 0:
                return _FAULT
            pair = _alone(_step(entry, word, 0))
        position += pair & 255
        # The next code is looked up in the bits at hand, so that the look-up does not wait for the next load.
        next_pair, next_word = pairs[_top(word << (pair & 63), _QUICK_BITS)], _peek(bits, position)
        # Values are stored a turn late, because a store whose address is not yet known delays the loads after it.
        block[first_index], block[index] = first_value, value
        first_index = index + (pair >> 40 & 255)
        index = first_index + (pair >> 8 & 255)
        first_value, value = _coefficient(word, pair >> 32), _coefficient(word, pair)
        if index >= 63:
            break
        pair, word = next_pair, next_word
    if first_index < 63:
        block[first_index] = first_value
    else:  # The first step has ended the block, so the second is not part of it.
        index, value, position = first_index, first_value, position - (pair & 255) + (pair >> 32 & 255)
    if index == 63:
        block[63] = value
    # As in libjpeg, sixteen zeros may pass the end of the block.
    return _FAULT if 63 < index < _END_OF_BLOCK and value & 0xFFFF else position


@inline
def _coefficient(word: int, step: int) -> int:
    """Only the low 16 bits of the result count."""
    return i64(np.uint64(word) >> np.uint64(-step & 63)) + (step >> 16)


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
