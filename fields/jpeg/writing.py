"""Writing DCT coefficients as a sequential JPEG. `Dataset` and `--export` get a tiled JPEG back this way."""

from __future__ import annotations

import functools
import struct

import numpy as np

from ...dataset_format.common.memory import Array
from ...pipeline.jit.kernels import inline, kernel
from ...pipeline.simd.scalars import i64
from ...pipeline.simd.span import Span, cast, span_of, stack_span
from ..tiles.coefficients import Coefficients
from . import reading
from .scan_layout import COLUMN_STEP, COMPONENT, FIRST, MOST_BLOCKS_PER_MCU, ROW_STEP, CoefficientBuffer

_JFIF_HEADER = b"JFIF\0\1\1\0\0\1\0\1\0\0"
# The standard tables have no codes for values over 10 bits, which some encoders write all the same. These tables have a
# code of one length for every symbol.
_FLAT_DC = bytes(16 * (length == 5) for length in range(1, 17)) + bytes(range(16))
_FLAT_AC = bytes(255 * (length == 9) for length in range(1, 17)) + bytes(range(255))
_FLAT_TABLES = {0: _FLAT_DC, reading.AC: _FLAT_AC, 1: _FLAT_DC, reading.AC | 1: _FLAT_AC}
_END_OF_BLOCK, _SIXTEEN_ZEROS = 0x00, 0xF0
# A coefficient takes at most a code of 16 bits and a value of 16.
_MOST_BLOCK_BYTES = 64 * 4
# The state of a scan that is being written, after the DC predictors of the three components.
_BITS, _BIT_COUNT, _LENGTH, _HAS_FAILED = range(3, 7)


def write_jpeg(coefficients: Coefficients, exif: bytes = b"", comment: bytes = b"") -> bytes | None:
    """A JPEG file with exactly these coefficients, or None if one of them is too large for any JPEG."""
    buffer = CoefficientBuffer(coefficients.height, coefficients.width, coefficients.sampling)
    for plane, blocks in zip(buffer.planes, coefficients.blocks, strict=True):
        rows, columns = min(len(plane), len(blocks)), min(plane.shape[1], blocks.shape[1])
        plane[:rows, :columns] = blocks[:rows, :columns]
    for tables in (reading.standard_tables(), _FLAT_TABLES):
        if scans := _scans(buffer, tables):
            extras = [
                _segment(marker, body) for marker, body in ((reading.EXIF, exif), (reading.COMMENT, comment)) if body
            ]
            start = bytes([0xFF, reading.START]) + _segment(reading.JFIF, _JFIF_HEADER)
            return b"".join([start, *extras, _frame(coefficients, tables), scans, bytes([0xFF, reading.END])])
    return None


def _segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def _frame(coefficients: Coefficients, tables: dict[int, bytes]) -> bytes:
    """The segments that define the quantisers, the image's size and sampling, and the Huffman tables."""
    is_wide = int(coefficients.quantisers.max() > 255)
    quantisers = [
        bytes([is_wide << 4 | number]) + own.astype(">u2" if is_wide else "u1").tobytes()
        for number, own in enumerate(coefficients.quantisers)
    ]
    header = struct.pack(">BHHB", 8, coefficients.height, coefficients.width, len(quantisers))
    for number, (across, down) in enumerate(coefficients.sampling):
        header += bytes([number + 1, across << 4 | down, number])
    return (
        _segment(reading.QUANTISERS, b"".join(quantisers))
        + _segment(reading.EXTENDED if is_wide else reading.BASELINE, header)
        + _segment(reading.HUFFMAN_TABLES, b"".join(bytes([key]) + definition for key, definition in tables.items()))
    )


def _scans(buffer: CoefficientBuffer, tables: dict[int, bytes]) -> bytes | None:
    """One scan of all components if an MCU can hold them, and otherwise a scan of each. None if a code is missing."""
    numbers = list(range(len(buffer.planes)))
    is_interleaved = len(buffer.layout(numbers).blocks) <= MOST_BLOCKS_PER_MCU
    codes = np.array([_codes(tables[kind | min(number, 1)]) for number in numbers for kind in (0, reading.AC)])
    # Most of this is never touched, and so takes no memory.
    out, scans = np.empty(buffer.flat.size // 64 * _MOST_BLOCK_BYTES + 8, np.uint8), b""
    for group in [numbers] if is_interleaved else [[number] for number in numbers]:
        length = _write_scan(buffer.flat, *buffer.layout(group), codes, out)
        if length < 0:
            return None
        selectors = b"".join(bytes([number + 1, 0x11 * min(number, 1)]) for number in group)
        scans += _segment(reading.SCAN, bytes([len(group)]) + selectors + bytes([0, 63, 0]))
        scans += out[:length].tobytes().replace(b"\xff", b"\xff\0")  # The zero tells data from a marker.
    return scans


@functools.cache
def _codes(definition: bytes) -> Array:
    """For each symbol, `code << 8 | length`, or zero if it has no code."""
    codes, symbols, code = np.zeros(256, np.int64), iter(definition[16:]), 0
    for length, count in enumerate(definition[:16], 1):
        for own in range(code, code + count):
            codes[next(symbols)] = own << 8 | length
        code = 2 * (code + count)
    return codes


@kernel
def _write_scan(flat: Array, rows: int, columns: int, layout: Array, all_codes: Array, out_bytes: Array) -> int:
    """Returns the number of bytes written, or -1 if a symbol has no code."""
    coefficients, out, state = span_of(flat), span_of(out_bytes), cast(stack_span(56), np.int64)
    for mcu in range(rows * columns):
        row, column = divmod(mcu, columns)
        for number in range(len(layout)):
            start = layout[number, FIRST] + row * layout[number, ROW_STEP] + column * layout[number, COLUMN_STEP]
            component = layout[number, COMPONENT]
            _write_block(coefficients[start : start + 64], component, span_of(all_codes)[512 * component :], state, out)
    _put_bits(127, 7, state, out)  # The last byte is filled up with ones.
    return -1 if state[_HAS_FAILED] else int(state[_LENGTH])


@inline
def _write_block(block: Span, component: int, codes: Span, state: Span, out: Span) -> None:
    _put_symbol(codes, 0, i64(block[0]) - state[component], state, out)
    state[component], ac_codes, run = block[0], codes[256:], 0
    for index in range(1, 64):
        if block[index] == 0:
            run += 1
            continue
        for _ in range(run >> 4):
            _put_symbol(ac_codes, _SIXTEEN_ZEROS, 0, state, out)
        _put_symbol(ac_codes, (run & 15) << 4, i64(block[index]), state, out)
        run = 0
    if run:
        _put_symbol(ac_codes, _END_OF_BLOCK, 0, state, out)


@inline
def _put_symbol(codes: Span, high_bits: int, value: int, state: Span, out: Span) -> None:
    """Write the code for a run of zeros (`high_bits`) and the size of `value`, and then the value's bits."""
    size = 0
    while abs(value) >> size:
        size += 1
    code = codes[high_bits | size] if size < 16 else 0
    if code == 0:
        state[_HAS_FAILED] = 1
    else:
        _put_bits(code >> 8 << size | (value - (value < 0)) & (1 << size) - 1, (code & 255) + size, state, out)


@inline
def _put_bits(bits: int, count: int, state: Span, out: Span) -> None:
    state[_BITS], state[_BIT_COUNT] = state[_BITS] << count | bits, state[_BIT_COUNT] + count
    while state[_BIT_COUNT] >= 8:
        state[_BIT_COUNT] -= 8
        out[state[_LENGTH]] = state[_BITS] >> state[_BIT_COUNT] & 255
        state[_LENGTH] += 1
