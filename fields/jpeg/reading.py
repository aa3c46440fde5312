"""Reading the DCT coefficients of any 8-bit Huffman-coded JPEG, gray or YCbCr, as libjpeg would.

This file goes through the marker segments, and `scan_reader.py` decodes each scan.
"""

from __future__ import annotations

import functools
import io
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from ...dataset_format.common.limits import LONGEST_JPEG_SIDE, check_image_size
from ...dataset_format.common.memory import Array
from ..tiles.coefficients import Coefficients
from . import scan_reader
from .scan_layout import MOST_BLOCKS_PER_MCU, CoefficientBuffer

BASELINE, EXTENDED, PROGRESSIVE, HUFFMAN_TABLES = 0xC0, 0xC1, 0xC2, 0xC4
START, END, SCAN, QUANTISERS, RESTART_INTERVAL = 0xD8, 0xD9, 0xDA, 0xDB, 0xDD
JFIF, EXIF, ADOBE, COMMENT = 0xE0, 0xE1, 0xEE, 0xFE
#: The first byte of an AC table's definition is this plus the table's number. A DC table's is its number alone.
AC = 0x10

# The next marker that has a meaning. Like libjpeg, this passes over fill bytes, stray bytes and restart markers.
_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd7\xff])")
# Encoders write about ten scans. Each costs a pass over all blocks, however few bytes it has.
_MOST_SCANS = 256
# If bits of this many lowest frequencies are missing, libjpeg makes them up from the neighbouring blocks.
_SMOOTHED_FREQUENCIES = 10


class _UnreadableError(Exception):
    """The JPEG is damaged, or of a kind that tiles do not hold."""


class _Component(NamedTuple):
    identifier: int
    sampling: tuple[int, int]
    quantiser: int


def read_coefficients(jpeg: bytes) -> Coefficients | None:
    """The coefficients, or None if they are damaged or would not give the pixels that libjpeg gives."""
    try:
        return _JpegReader(jpeg).read()
    except (_UnreadableError, struct.error, IndexError, KeyError):  # The last three: a short segment, a missing table.
        return None


@functools.cache
def standard_tables() -> dict[int, bytes]:
    """The Huffman tables that the JPEG standard suggests, which frames of motion JPEG use without defining them.

    They are taken from a file that Pillow writes with them.
    """
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "JPEG")
    segments = (body for marker, body in _JpegReader(file.getvalue()).segments() if marker == HUFFMAN_TABLES)
    return {key: definition for body in segments for key, definition in _huffman_definitions(body)}


class _JpegReader:
    def __init__(self, jpeg: bytes) -> None:
        self._jpeg, self._at = jpeg, 2
        self._huffman: dict[int, bytes] = {}
        self._quantisers: dict[int, Array] = {}
        self._restart_interval = self._num_scans = 0
        self._has_jfif, self._adobe_transform = False, -1
        self._components: list[_Component] = []

    def segments(self) -> Iterator[tuple[int, bytes]]:
        """Each marker with its segment's content, up to the end of the image or of the file."""
        while (found := _MARKER.search(self._jpeg, self._at)) and found[1][0] != END:
            (length,) = struct.unpack_from(">H", self._jpeg, found.end())
            self._at = found.end() + length
            _require(length >= 2 and self._at <= len(self._jpeg))
            yield found[1][0], self._jpeg[found.end() + 2 : self._at]

    def read(self) -> Coefficients:
        _require(self._jpeg.startswith(bytes([0xFF, START])))
        for marker, body in self.segments():
            if marker == SCAN:
                self._read_scan(body)
                if not self._is_progressive and self._has_all(64):
                    break
            else:
                self._read_definitions(marker, body)
        _require(self._num_scans > 0)
        # A file that was cut between two scans has no end marker, and Pillow refuses it.
        is_ended = _MARKER.search(self._jpeg, self._at) is not None
        _require(self._has_all(_SMOOTHED_FREQUENCIES if is_ended else 64))
        quantisers = np.array([self._own_quantisers[number] for number in range(len(self._components))], np.uint16)
        sampling = tuple(component.sampling for component in self._components)
        return Coefficients(self._height, self._width, sampling, quantisers, self._buffer.planes)

    def _read_definitions(self, marker: int, body: bytes) -> None:
        if marker in (BASELINE, EXTENDED, PROGRESSIVE):
            self._read_frame(body, marker == PROGRESSIVE)
        elif marker == HUFFMAN_TABLES:
            self._huffman.update(_huffman_definitions(body))
        elif marker == QUANTISERS:
            while body:
                size = 128 if body[0] >> 4 else 64
                _require(body[0] & 15 < 4 and len(body) > size)
                self._quantisers[body[0] & 15] = np.frombuffer(body, ">u2" if body[0] >> 4 else "u1", 64, 1)
                body = body[1 + size :]
        elif marker == RESTART_INTERVAL:
            (self._restart_interval,) = struct.unpack(">H", body)
        elif marker == JFIF:
            self._has_jfif |= body.startswith(b"JFIF\0") and len(body) >= 14
        elif marker == ADOBE and body.startswith(b"Adobe") and len(body) >= 12:
            self._adobe_transform = body[11]
        else:
            _require(JFIF <= marker <= 0xEF or marker == COMMENT)

    def _read_frame(self, body: bytes, is_progressive: bool) -> None:
        precision, self._height, self._width, count = struct.unpack_from(">BHHB", body)
        _require(not self._components and precision == 8 and count in (1, 3) and len(body) == 6 + 3 * count)
        _require(0 < self._height <= LONGEST_JPEG_SIDE and 0 < self._width <= LONGEST_JPEG_SIDE)
        check_image_size(self._height, self._width)
        for identifier, factors, quantiser in struct.iter_unpack("BBB", body[6:]):
            _require(1 <= factors >> 4 <= 4 and 1 <= factors & 15 <= 4)
            self._components.append(_Component(identifier, divmod(factors, 16) if count > 1 else (1, 1), quantiser))
        self._is_progressive = is_progressive
        self._buffer = CoefficientBuffer(self._height, self._width, [each.sampling for each in self._components])
        self._work = np.empty(len(self._jpeg) + scan_reader.MARGIN, np.uint8)
        self._own_quantisers: dict[int, Array] = {}
        # For each component and frequency, how many of the lowest bits no scan has given yet.
        self._missing_bits = [bytearray([16]) * 64 for _ in range(count)]

    def _read_scan(self, body: bytes) -> None:
        self._num_scans += 1
        _require(bool(self._components) and self._num_scans <= _MOST_SCANS and len(body) == 4 + 2 * body[0])
        _require(self._num_scans > 1 or self._is_gray_or_ycbcr())
        kind, first, last, shift = self._scan_kind(body)
        definitions = [b""] * (2 * len(self._components))
        numbers: list[int] = []
        for identifier, selectors in struct.iter_unpack("BB", body[1:-3]):
            # Some encoders give all components one identifier. They are then taken in turn.
            matching = [
                n for n, own in enumerate(self._components) if own.identifier == identifier and n not in numbers
            ]
            numbers.append(number := matching[0])
            # A component keeps the quantiser of its first scan, even if that table is defined anew later.
            self._own_quantisers.setdefault(number, self._quantisers[self._components[number].quantiser])
            if kind in (scan_reader.SEQUENTIAL, scan_reader.DC_FIRST):
                definitions[2 * number] = self._definition(selectors >> 4)
            if last:
                definitions[2 * number + 1] = self._definition(AC | selectors & 15)
        _require(bool(numbers))
        rows, columns, layout = self._buffer.layout(numbers)
        _require(len(layout) <= MOST_BLOCKS_PER_MCU)
        scan = tuple(scan_reader.Scan(kind, first, last, shift, self._restart_interval, rows, columns))
        jpeg, tables = np.frombuffer(self._jpeg, np.uint8), _tables(tuple(definitions))
        self._at = scan_reader.read_scan(jpeg, self._at, scan, layout, tables, self._work, self._buffer.flat)
        _require(self._at >= 0)
        for number in numbers:
            self._missing_bits[number][first : last + 1] = bytes([shift]) * (last + 1 - first)

    def _scan_kind(self, body: bytes) -> tuple[int, int, int, int]:
        """The kind of a scan, its first and last coefficients, and their lowest bit."""
        if not self._is_progressive:  # Some encoders write zeros for the three. libjpeg warns, and ignores them.
            return scan_reader.SEQUENTIAL, 0, 63, 0
        first, last, (earlier_shift, shift) = body[-3], body[-2], divmod(body[-1], 16)
        _require(last == 0 if first == 0 else first <= last <= 63 and body[0] == 1)
        _require(earlier_shift in (0, shift + 1) and shift <= 13)
        kind = scan_reader.AC_FIRST if first else scan_reader.DC_FIRST
        return kind + (earlier_shift > 0), first, last, shift

    def _definition(self, key: int) -> bytes:
        return self._huffman.get(key) or standard_tables()[key]

    def _has_all(self, count: int) -> bool:
        """Whether every bit of the `count` lowest frequencies has been read."""
        return all(own[:count] == bytes(count) for own in self._missing_bits)

    def _is_gray_or_ycbcr(self) -> bool:
        """JPEG has no field that names the colour space. These are libjpeg's rules for guessing it."""
        if len(self._components) == 1 or self._has_jfif:
            return True
        is_named_rgb = bytes(component.identifier for component in self._components) == b"RGB"
        return self._adobe_transform > 0 if self._adobe_transform >= 0 else not is_named_rgb


@functools.lru_cache(8)  # Many files use the standard's tables.
def _tables(definitions: tuple[bytes, ...]) -> tuple[Array, Array]:
    """The look-up tables for each component's DC and AC definition, in the form that `read_scan` takes.

    Cb and Cr usually share theirs, which saves room in the CPU's cache. The table of an empty definition is not used.
    """
    rows: dict[tuple[bytes, bool], int] = {}
    numbers = [rows.setdefault((definition, n % 2 == 1), len(rows)) for n, definition in enumerate(definitions)]
    tables = np.empty((len(rows), scan_reader.TABLE_SIZE), np.int32)
    for (definition, is_ac), table in zip(rows, tables, strict=True):
        _require(not definition or scan_reader.build_table(np.frombuffer(definition, np.uint8), is_ac, table))
    return tables, np.array([number * scan_reader.TABLE_SIZE for number in numbers])


def _huffman_definitions(body: bytes) -> Iterator[tuple[int, bytes]]:
    """Each table in a segment: the byte that gives its class and number, and its 16 counts with their symbols."""
    while body:
        size = 17 + sum(body[1:17])
        _require(size <= len(body) and not body[0] & ~(AC | 3))
        yield body[0], body[1:size]
        body = body[size:]


def _require(condition: bool) -> None:
    if not condition:
        raise _UnreadableError
